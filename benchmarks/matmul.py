"""nbkern.matmul against cuBLAS, through torch.matmul. Ratios are cuBLAS's time over nbkern's."""

import argparse
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import nbkern
from benchmarks import harness, shapes
from benchmarks.shapes import LAYOUTS, Shape

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}
DTYPES["complex128"] = torch.complex128
LARGE = {
    (2048, 2048, 2048): 0.90,
    (4096, 4096, 4096): 0.95,
    (8192, 8192, 8192): 0.95,
    (8192, 8192, 512): 0.95,
    (4096, 14336, 4096): 0.95,
}
FLOAT32_SIDES, FLOAT32_TARGET = (4096, 8192), 1.75
MEAN_TARGETS = {"large": 1.0, "models": 1.02, "float32": None, "types": None}
OURS = {"nbkern": nbkern.matmul}


def case(shape: Shape, dtype: str, contenders: Mapping[str, harness.Contender], **fields: Any) -> harness.Case:
    """With cuBLAS as the peer of the contenders. `fields` override the case's."""
    count, m, n, k, layout = shape
    batch, (a_form, b_form) = (count,) * (count > 1), layout.split("@")

    def matrix(rows: int, columns: int, form: str) -> torch.Tensor:
        if form.endswith(".T"):
            return matrix(columns, rows, "").mT
        return torch.randn(*batch, rows, columns, dtype=DTYPES[dtype], device="cuda")

    usual = {
        "name": f"{dtype} {layout} {'x'.join(map(str, (*batch, m, n, k)))}",
        "make_inputs": lambda: (matrix(m, k, a_form), matrix(k, n, b_form)),
        "make_output": lambda: torch.empty(*batch, m, n, dtype=DTYPES[dtype], device="cuda"),
        "reference": harness.exact_product if dtype in ("fp64", "complex128") else torch.matmul,
        "contenders": {"cuBLAS": torch.matmul, **contenders},
        "flops": (8 if DTYPES[dtype].is_complex else 2) * count * m * n * k,
    }
    return harness.Case(**usual | fields)


def on_path(arch: str) -> dict[str, harness.Contender]:
    def ours(*arrays: torch.Tensor, out: torch.Tensor) -> None:
        with nbkern.options(arch=arch):
            nbkern.matmul(*arrays, out=out)

    return {"nbkern": ours}


def complex_case(side: int) -> harness.Case:
    """The harness sees each number as its two parts."""

    def by_parts(function: harness.Contender) -> harness.Contender:
        def call(*arrays: torch.Tensor, out: torch.Tensor) -> None:
            function(*map(torch.view_as_complex, arrays), out=torch.view_as_complex(out))

        return call

    return harness.Case(
        f"complex64 a@b {side}³",
        lambda: torch.randn(2, side, side, 2, device="cuda").unbind(),
        lambda: torch.empty(side, side, 2, device="cuda"),
        lambda a, b: torch.view_as_real(torch.view_as_complex(a) @ torch.view_as_complex(b)),
        {"cuBLAS": by_parts(torch.matmul), "nbkern": by_parts(nbkern.matmul)},
        flops=8 * side**3,
        target=FLOAT32_TARGET,
    )


def cublas_tf32(*arrays: torch.Tensor, out: torch.Tensor) -> None:
    torch.set_float32_matmul_precision("high")
    try:
        torch.matmul(*arrays, out=out)
    finally:
        torch.set_float32_matmul_precision("highest")


def suite(name: str) -> Iterator[harness.Case]:
    if name == "large":
        for sizes, dtype, layout in itertools.product(LARGE, ("bf16", "fp16"), LAYOUTS[:2]):
            yield case((1, *sizes, layout), dtype, OURS, target=LARGE[sizes])
    elif name == "models":
        yield from (case(shape, "bf16", OURS, target=0.9) for shape in itertools.chain(*shapes.MODELS.values()))
    elif name == "float32":
        for side in FLOAT32_SIDES:
            yield case((1, side, side, side, "a@b"), "fp32", OURS, target=FLOAT32_TARGET)
            yield complex_case(side)
    else:
        cube = (1, 4096, 4096, 4096)
        yield case((1, 4095, 4093, 4097, "a@b"), "fp16", OURS, target=2.5)
        yield case((*cube, "a@b"), "fp16", on_path("sm80"), name="fp16 a@b 4096³, sm80 path", target=0.5)
        yield case((*cube, "a@b"), "fp32", on_path("portable"), name="fp32 a@b 4096³, portable path", target=0.8)
        yield case((*cube, "a@b"), "fp64", OURS, target=0.7, tolerance=1e-13)
        both = {"cuBLAS": cublas_tf32, "nbkern": functools.partial(nbkern.matmul, tf32=True)}
        yield case((*cube, "a@b.T"), "fp32", both, name="TF32 a@b.T 4096³", target=0.9, tolerance=2e-3)
        yield from (case(shape, "fp32", OURS) for shape in ((1, 16, 8192, 8192, "a@b"), (4096, 32, 32, 32, "a@b")))


def rehearsals(name: str) -> list[harness.Rehearsal]:
    return harness.rehearsals_of(suite(name))


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.split("x")
    if len(sizes) not in (3, 4) or not all(size.isdigit() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not MxNxK or BATCHxMxNxK, such as 8192x8192x512")
    return (1, *map(int, sizes))[-4:]


def main() -> int:
    parser = harness.argument_parser(__doc__, MEAN_TARGETS)
    parser.add_argument("--shapes", nargs="+", type=parse_shape, metavar="MxNxK", help="instead of the suites")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["bf16"], help="for --shapes")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS[:2], help="for --shapes")
    parser.add_argument("--seconds", type=float, default=0.8, help="of timing for each case")
    chosen = parser.parse_args()
    run = functools.partial(harness.run, seconds=chosen.seconds)
    if chosen.shapes:
        grid = itertools.product(chosen.shapes, chosen.dtypes, chosen.layouts)
        cases = (case((*sizes, layout), dtype, OURS) for sizes, dtype, layout in grid)
        return run(cases, error_target=harness.ERROR_TARGET, json_path=chosen.json)
    status = 0
    for name, path in harness.each_suite(chosen):
        target = None if name == "types" else harness.ERROR_TARGET
        status |= run(suite(name), error_target=target, mean_target=MEAN_TARGETS[name], json_path=path)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
