"""nbkern.matmul against cuBLAS, through torch.mm. Ratios are cuBLAS's time over nbkern's."""

import argparse
import itertools
from collections.abc import Mapping

import torch

import nbkern
from benchmarks import harness

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
LAYOUTS = ("a@b", "a@b.T", "a.T@b", "a.T@b.T")
TARGETS = {
    (2048, 2048, 2048): 0.90,
    (4096, 4096, 4096): 0.95,
    (8192, 8192, 8192): 0.95,
    (8192, 8192, 512): 0.95,
    (4096, 14336, 4096): 0.95,
}


def case(shape: tuple[int, ...], dtype: str, layout: str, contenders: Mapping[str, harness.Contender]) -> harness.Case:
    """The product of shape M, N, K, with cuBLAS as the peer of the given contenders."""
    m, n, k = shape
    a_form, b_form = layout.split("@")

    def matrix(rows: int, columns: int, form: str) -> torch.Tensor:
        if form.endswith(".T"):
            return torch.randn(columns, rows, dtype=DTYPES[dtype], device="cuda").T
        return torch.randn(rows, columns, dtype=DTYPES[dtype], device="cuda")

    return harness.Case(
        name=f"{dtype} {layout} {m}x{n}x{k}",
        make_inputs=lambda: (matrix(m, k, a_form), matrix(k, n, b_form)),
        make_output=lambda: torch.empty(m, n, dtype=DTYPES[dtype], device="cuda"),
        reference=torch.mm,
        contenders={"cuBLAS": torch.mm, **contenders},
        flops=2 * m * n * k,
        target=TARGETS.get((m, n, k)),
    )


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.split("x")
    if len(sizes) != 3 or not all(size.isdigit() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not MxNxK, such as 8192x8192x512")
    return tuple(map(int, sizes))


def main() -> int:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=list(TARGETS), metavar="MxNxK")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS[:2]))
    parser.add_argument("--seconds", type=float, default=0.8, help="of timing for each case")
    chosen = parser.parse_args()
    grid = itertools.product(chosen.shapes, chosen.dtypes, chosen.layouts)
    whole_table = (chosen.shapes, chosen.dtypes, chosen.layouts) == (list(TARGETS), list(DTYPES), list(LAYOUTS[:2]))
    return harness.run(
        (case(*point, {"nbkern": nbkern.matmul}) for point in grid),
        seconds=chosen.seconds,
        mean_target=1.0 if whole_table else None,
        error_target=2.0,
        json_path=chosen.json,
    )


if __name__ == "__main__":
    raise SystemExit(main())
