"""gemm_topk in bfloat16 against PyTorch's product and topk, for nearest neighbours and for routers."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

import nbkern
from benchmarks import harness
from benchmarks.draws import Dice
from benchmarks.sweeps import PUBLISHED_SEED

SUITES, DRAWS = ["target", "neighbours", "routers"], 12
CHECKED_ROWS = 64
MOST_SCORES = 2**30  # PyTorch stores them


class Search(NamedTuple):
    rows: int
    columns: int
    terms: int
    k: int
    softmax: bool = False
    is_sorted: bool = False  # each row's scores rise

    def make_inputs(self) -> list[torch.Tensor]:
        a, b = (torch.randn(lines, self.terms, device="cuda") for lines in (self.rows, self.columns))
        if self.is_sorted:
            a, b = a.abs(), torch.linspace(0, 1, self.columns, device="cuda")[:, None].expand_as(b)
        return [a.bfloat16(), (b / self.terms**0.5).bfloat16()]

    def theirs(self, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        values = (a @ b.T).topk(self.k).values
        return values.softmax(-1) if self.softmax else values

    def ours(self, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return nbkern.gemm_topk(a, b.T, self.k, softmax=self.softmax, out=out)[0]

    def case(self, target: float) -> harness.Case:
        return harness.Case(
            f"{self.rows}x{self.columns}x{self.terms}, k = {self.k}{', sorted' * self.is_sorted}",
            self.make_inputs,
            functools.partial(torch.empty, self.rows, self.k, device="cuda"),
            lambda a, b: self.theirs(a[:CHECKED_ROWS], b),
            {"PyTorch": self.theirs, "nbkern": self.ours},
            flops=2 * self.rows * self.columns * self.terms,
            target=target,
            sample=lambda values: values[:CHECKED_ROWS],
            other_peers={"PyTorch": 0.05},  # it rounds the scores to bfloat16
        )


def drawn(suite: str, seed: int) -> Iterator[Search]:
    dice = Dice(f"topk {suite} {seed}")
    while True:
        if suite == "routers":
            yield Search(dice.size(16, 32768), dice.size(8, 256, 8), dice.size(512, 8192, 64), dice.size(2, 8), True)
            continue
        search = Search(dice.size(1, 16384), dice.size(4096, 2**21), dice.size(32, 1024, 8), dice.size(1, 128))
        if search.columns * max(search.rows, 4 * search.terms) <= MOST_SCORES:
            yield search


def cases(suite: str, seed: int) -> list[harness.Case]:
    if suite == "target":
        search = Search(4096, 262_144, 128, 16)
        return [search.case(6.0), search._replace(is_sorted=True).case(6.0)]
    return [search.case(1.0) for search, _ in zip(drawn(suite, seed), range(DRAWS), strict=False)]


def rehearsals(suite: str, seed: int = PUBLISHED_SEED) -> list[harness.Rehearsal]:
    return [harness.rehearsal(it.make_inputs, it.make_output, it.contenders["nbkern"]) for it in cases(suite, seed)]


def main() -> int:
    parser = harness.argument_parser(__doc__, SUITES)
    parser.add_argument("--seed", type=int, default=PUBLISHED_SEED, help="of the shapes")
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each case")
    chosen, status = parser.parse_args(), 0
    for name, path in harness.each_suite(chosen):
        status |= harness.run(cases(name, chosen.seed), seconds=chosen.seconds, json_path=path)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
