"""Attention on paged and FP8 caches, in bfloat16, with 32 heads of 128 on 8 key heads unless a case says otherwise.

The peer is our attention on a dense cache, a plain read of the same bytes, a cache of bfloat16, or two bmms.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import nbkern
from benchmarks import harness, reading
from benchmarks.draws import Dice

KEY_HEADS, SCALE, CHECKED_ROWS = 8, 0.5, 64
CAUSAL: dict[str, Any] = {"is_causal": True, "causal_align": "bottom_right"}


class Call(NamedTuple):
    lengths: tuple[int, ...]
    queries: int = 1
    page_size: int = 16
    dim: int = 128
    heads: int = 32

    @property
    def name(self) -> str:
        keys = "-".join(map(str, sorted({min(self.lengths), max(self.lengths)})))
        return f"{len(self.lengths)}x{self.heads}x{self.queries}x{self.dim} on {keys}, pages of {self.page_size}"

    @property
    def checked(self) -> slice:
        step = self.queries // CHECKED_ROWS | 1
        return slice((self.queries - 1) % step, None, step)

    def queries_like(self) -> Tensor:
        return torch.randn(len(self.lengths), self.heads, self.queries, self.dim, dtype=torch.bfloat16, device="cuda")

    def inputs(self) -> list[Tensor]:
        """Both pools, whose pages are shuffled and whose values FP8 holds exactly; q, the table and the lengths."""
        counts = [math.ceil(length / self.page_size) for length in self.lengths]
        shape = 2, sum(counts), KEY_HEADS, self.page_size, self.dim
        pools = torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(torch.float8_e4m3fn).bfloat16() * SCALE
        pages = torch.randperm(sum(counts), dtype=torch.int32, device="cuda").split(counts)
        table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True, padding_value=-1)
        return [pools, self.queries_like(), table, torch.tensor(self.lengths, dtype=torch.int32, device="cuda")]

    def gathered(self, pools: Tensor, pages: Tensor, length: int) -> Tensor:
        """One sequence's keys and values, (2, key heads, length, dim)."""
        return pools[:, pages[: math.ceil(length / self.page_size)]].transpose(1, 2).flatten(2, 3)[:, :, :length]

    def reference(self, pools: Tensor, q: Tensor, table: Tensor, *_: Tensor) -> Tensor:
        results = []
        for own, pages, length in zip(q[:, :, self.checked], table, self.lengths, strict=True):
            k, v = self.gathered(pools, pages, length)
            scores = (own.reshape(KEY_HEADS, -1, self.dim) @ k.mT).reshape(self.heads, -1, length) / self.dim**0.5
            places = torch.arange(length, device=q.device)
            scores.masked_fill_(places > places[-self.queries :][self.checked, None], -math.inf)
            results.append((scores.softmax(-1).reshape(KEY_HEADS, -1, length) @ v).reshape(own.shape))
        return torch.stack(results)

    def paged(self, pools: Tensor, q: Tensor, table: Tensor, lengths: Tensor, *_: Tensor, out: Tensor) -> Tensor:
        return nbkern.attention(q, *pools, page_table=table, kv_lengths=lengths, out=out, **CAUSAL)

    def case(self, make_inputs: Any, contenders: dict[str, harness.Contender], **fields: Any) -> harness.Case:
        flops = sum(4 * self.heads * self.dim * self.queries * (it - (self.queries - 1) / 2) for it in self.lengths)
        fields |= {"flops": flops, "sample": lambda result: result[:, :, self.checked] if result.ndim else result}
        return harness.Case(self.name, make_inputs, self.queries_like, self.reference, contenders, **fields)

    def against_dense(self, target: float) -> harness.Case:
        def inputs() -> list[Tensor]:
            pools, _, table, _ = made = self.inputs()
            return [*made, torch.stack([self.gathered(pools, pages, self.lengths[0]) for pages in table], 1)]

        def dense(_: Tensor, q: Tensor, *others: Tensor, out: Tensor) -> Tensor:
            return nbkern.attention(q, *others[-1], out=out, **CAUSAL)

        return self.case(inputs, {"dense": dense, "nbkern": self.paged}, target=target, least_share=0.5)

    def against_a_read(self) -> harness.Case:
        contenders = {"a plain read": reading.plain_read(self.inputs()[0]), "nbkern": self.paged}
        return self.case(self.inputs, contenders, target=0.85, own_references={"a plain read": lambda x, *_: x.amax()})

    def in_fp8(self) -> harness.Case:
        def inputs() -> list[Tensor]:
            made = self.inputs()
            return [*made, (made[0] / SCALE).to(torch.float8_e4m3fn)]

        def ours(_: Tensor, q: Tensor, table: Tensor, lengths: Tensor, pools: Tensor, out: Tensor) -> Tensor:
            scales = {"k_scale": SCALE, "v_scale": SCALE}
            return nbkern.attention(q, *pools, page_table=table, kv_lengths=lengths, out=out, **scales, **CAUSAL)

        return self.case(inputs, {"bfloat16": self.paged, "nbkern": ours}, target=1.6, least_share=0.33)


def mla_case(batch: int = 8, heads: int = 128, keys: int = 4096, dims: tuple[int, int] = (576, 512)) -> harness.Case:
    """The peer is charged for no softmax."""
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")

    def two_products(q: Tensor, cache: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.bmm(torch.bmm(q, cache.mT), cache[..., : dims[1]], out=out)

    def ours(q: Tensor, cache: Tensor, out: Tensor) -> Tensor:
        nbkern.attention(q[:, :, None], cache[:, None], cache[:, None, :, : dims[1]], out=out[:, :, None])
        return out

    return harness.Case(
        f"{batch}x{heads}x1x{dims[0]} on {keys}",
        lambda: [normal(batch, heads, dims[0]), normal(batch, keys, dims[0])],
        lambda: normal(batch, heads, dims[1]),
        lambda q, cache: (q @ cache.mT / dims[0] ** 0.5).softmax(-1) @ cache[..., : dims[1]],
        {"two bmms": two_products, "nbkern": ours},
        flops=2 * batch * heads * keys * sum(dims),
        target=1.2,
        own_references={"two bmms": two_products},
    )


def _ragged(dice: Dice) -> list[Call]:
    return [Call(tuple(dice.size(100, 30_000) for _ in range(64))) for _ in range(3)]


def _even(dice: Dice, count: int, batches: tuple[int, int], keys: tuple[int, int]) -> list[tuple[int, ...]]:
    return [(dice.size(*keys),) * dice.size(*batches) for _ in range(count)]


def cases(suite: str, seed: int) -> list[harness.Case]:
    dice = Dice(f"paged {'ragged' if suite == 'fp8' else suite} {seed}")
    if suite == "mla":
        return [mla_case()]
    if suite == "decoding":
        return [Call(it).against_dense(0.97) for it in _even(dice, 8, (4, 128), (1024, 16384))]
    if suite == "prompts":
        calls = [Call(it, it[0], dim=dice.choice((64, 128))) for it in _even(dice, 5, (1, 4), (1024, 8192))]
        return [it._replace(page_size=n).against_dense(least) for it in calls for n, least in ((16, 0.9), (256, 0.97))]
    return [call.in_fp8() if suite == "fp8" else call.against_a_read() for call in _ragged(dice)]


def rehearsals(suite: str, seed: int = 0) -> list[harness.Rehearsal]:
    return harness.rehearsals_of(cases(suite, seed))


def main(arguments: Sequence[str] | None = None) -> int:
    chosen, status = (
        harness.seeded_parser(__doc__, ("decoding", "prompts", "ragged", "fp8", "mla")).parse_args(arguments),
        0,
    )
    for name, path in harness.each_suite(chosen):
        notes = {"the caches' seed": str(chosen.seed)}
        status |= harness.run(cases(name, chosen.seed), seconds=chosen.seconds, json_path=path, notes=notes)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
