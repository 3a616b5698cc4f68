"""Array arithmetic against a copy that moves as many bytes, and against CuPy. Ratios are the peer's time over nbkern's.

The operators and reductions are the functions behind a DeviceArray's, called on the harness's tensors.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import nbkern
from benchmarks import harness
from nbkern.ops import arrays

ELEMENTS = 2**26
WIDTHS = 64, 1024, 16384
MEAN_TARGETS = {"copy": None, "operators": 1.0, "reductions": 1.0, "fused": None}
Shape = tuple[int, ...]


def five_operators(x: Any, y: Any, z: Any) -> Any:
    return (x * y + z) * (x - y) + 1.0


fused = nbkern.elementwise(five_operators)
scaled = nbkern.elementwise(lambda x, gain: x * gain + 1.0)


def case(name: str, shapes: list[Shape], dtype: torch.dtype, reference: Any, **fields: Any) -> harness.Case:
    """The output is like the reference's."""
    like = reference(*(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes))
    return harness.Case(
        f"{name} {str(dtype).removeprefix('torch.')} {'x'.join(map(str, shapes[0]))}",
        lambda: [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes],
        lambda: torch.empty(like.shape, dtype=like.dtype, device="cuda"),
        lambda *inputs: reference(*inputs).double(),
        tolerance=8 * torch.finfo(dtype).eps + 1e-4,
        **fields,
    )


def in_cupy(function: Callable[..., Any]) -> harness.Contender:
    """The function gets CuPy's views of the tensors, `out` too, and runs on PyTorch's stream."""
    import cupy

    def contender(*tensors: torch.Tensor, out: torch.Tensor) -> None:
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            function(*map(cupy.asarray, tensors), out=cupy.asarray(out))

    return contender


def copy_case(width: int, dtype: torch.dtype, gain: str) -> harness.Case:
    shape = ELEMENTS // width, width
    shapes = [shape, {"one gain": (), "column gains": shape[1:], "row gains": (shape[0], 1)}[gain]]
    contenders = {"memcpy": lambda x, _, out: out.copy_(x), "nbkern": scaled}
    own = {"memcpy": lambda x, _: x}
    return case(gain, shapes, dtype, scaled.__wrapped__, contenders=contenders, target=0.9, own_references=own)


def operator_case(name: str, dtype: torch.dtype, second: str) -> harness.Case:
    """`second` says how the second operand lies."""
    ufunc, side = getattr(np, name), int(ELEMENTS**0.5)
    shapes = [(side, side), (side,) if second == "row" else (side, side)][: ufunc.nin]

    def turned(function: Callable[..., Any]) -> Callable[..., Any]:
        return (lambda x, y, **out: function(x, y.T, **out)) if second == "transposed" else function

    def ours(*operands: torch.Tensor, out: torch.Tensor) -> Any:
        return arrays.apply(ufunc, operands, out)

    contenders = {"CuPy": in_cupy(turned(ufunc)), "nbkern": turned(ours)}  # NumPy hands CuPy's arrays to CuPy
    title = f"{name} {second}".strip()
    return case(title, shapes, dtype, turned(getattr(torch, name)), contenders=contenders, target=0.85)


def reduction_case(name: str, width: int, axis: int | None) -> harness.Case:
    def reference(x: torch.Tensor) -> torch.Tensor:
        function = getattr(torch, "amax" if name == "max" else name)
        return function(x.reshape(-1), 0) if axis is None else function(x, axis)

    contenders = {
        "CuPy": in_cupy(lambda x, out: getattr(x, name)(axis, out=out)),
        "nbkern": lambda x, out: arrays.reduce(name, x, axis, out),
    }
    shapes = [(ELEMENTS // width, width)]
    return case(f"{name}({axis})", shapes, torch.float32, reference, contenders=contenders, target=0.85)


def fused_case(dtype: torch.dtype) -> harness.Case:
    peer = in_cupy(lambda x, y, z, out: np.add((x * y + z) * (x - y), 1.0, out=out))
    contenders = {"CuPy": peer, "nbkern": fused}
    return case("five operators", [(ELEMENTS,)] * 3, dtype, five_operators, contenders=contenders, target=3.0)


def suite(name: str) -> Iterator[harness.Case]:
    dtypes = torch.float32, torch.float16
    if name == "copy":
        yield from itertools.starmap(copy_case, itertools.product(WIDTHS, dtypes, ("column gains", "row gains")))
        yield from map(functools.partial(copy_case, WIDTHS[-1], gain="one gain"), dtypes)
    elif name == "operators":
        for dtype in dtypes:
            yield from (operator_case(it, dtype, "") for it in ("add", "multiply", "maximum", "less", "exp", "tanh"))
            yield from (operator_case("add", dtype, second) for second in ("row", "transposed"))
    elif name == "reductions":
        for kind in ("sum", "max", "argmax"):
            yield reduction_case(kind, WIDTHS[-1], None)
            yield from (reduction_case(kind, width, axis) for width in WIDTHS for axis in (0, 1))
    else:
        yield from map(fused_case, dtypes)


def rehearsals(name: str) -> list[harness.Rehearsal]:
    return harness.rehearsals_of(suite(name))


def main() -> int:
    parser = harness.argument_parser(__doc__, MEAN_TARGETS)
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each case")
    chosen, status = parser.parse_args(), 0
    for name, path in harness.each_suite(chosen):
        status |= harness.run(suite(name), seconds=chosen.seconds, mean_target=MEAN_TARGETS[name], json_path=path)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
