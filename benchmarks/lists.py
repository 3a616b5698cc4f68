"""matmul_each on 200 matrices with sides of 64 to 1,024, against a loop of cuBLAS calls. Both run in a CUDA graph."""

import functools
from collections.abc import Iterator, Sequence

import torch

import nbkern
from benchmarks import harness
from benchmarks.draws import Dice

PAIRS, SIDES, TARGET = 200, (64, 1024), 2.0


def case(name: str, sizes: Sequence[Sequence[int]], dtype: torch.dtype, turned: float = 0) -> harness.Case:
    """`sizes` are each pair's M, N and K. The share `turned` of the pairs are `a @ b.T`."""
    normal, count = functools.partial(torch.randn, dtype=dtype, device="cuda"), len(sizes)

    def make_inputs() -> list[torch.Tensor]:
        rights = (normal(n, k).T if at < turned * count else normal(k, n) for at, (_, n, k) in enumerate(sizes))
        return [*(normal(m, k) for m, _, k in sizes), *rights]

    def theirs(*matrices: torch.Tensor, out: torch.Tensor | None = None) -> harness.Result:
        return tuple(map(torch.mm, matrices[:count], matrices[count:]))

    def ours(*matrices: torch.Tensor, out: torch.Tensor) -> harness.Result:
        return tuple(nbkern.matmul_each(matrices[:count], matrices[count:]))

    flops, target = sum(2 * m * n * k for m, n, k in sizes), TARGET if dtype == torch.bfloat16 else None
    contenders = {"cuBLAS": theirs, "nbkern": ours}
    return harness.Case(name, make_inputs, functools.partial(normal, 0), theirs, contenders, flops, target)


def cases(seed: int = 0, pairs: int = PAIRS, sides: tuple[int, int] = SIDES) -> Iterator[harness.Case]:
    dice = Dice(f"lists {seed}")
    aligned, odd = ([[dice.size(*sides, multiple) for _ in "mnk"] for _ in range(pairs)] for multiple in (8, 1))
    uniform = [[dice.randrange(sides[0], sides[1] + 1, 8) for _ in "mnk"] for _ in range(pairs)]
    yield case("bf16 a@b", aligned, torch.bfloat16)
    yield case("bf16 a@b.T", aligned, torch.bfloat16, turned=1)
    yield case("bf16, both layouts", aligned, torch.bfloat16, turned=0.5)
    yield case("bf16, uniform sides", uniform, torch.bfloat16)
    yield case("bf16, sides of any length", odd, torch.bfloat16)
    yield case("float32", aligned, torch.float32)


def rehearsals(_: None) -> list[harness.Rehearsal]:
    return harness.rehearsals_of(cases())


def main() -> int:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each case")
    parser.add_argument("--seed", type=int, default=0, help="of the sizes")
    chosen = parser.parse_args()
    return harness.run(cases(chosen.seed), seconds=chosen.seconds, json_path=chosen.json)


if __name__ == "__main__":
    raise SystemExit(main())
