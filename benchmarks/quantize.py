"""nbkern.quantize against a copy on the device that moves as many bytes. Ratios are shares of the copy's bandwidth."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch

import nbkern
from benchmarks import harness, timing
from benchmarks.figures import Figure, Figures

Block = tuple[int | None, int | None] | None
SOURCES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
TARGETS = {"e4m3": (torch.float8_e4m3fn, 448), "e5m2": (torch.float8_e5m2, 57344), "int8": (torch.int8, 127)}
SMALL_BLOCKS, WHOLE_AXES = ((1, 128), (128, 128), (128, 1)), ((1, None), (None, 1), None)
SQUARE = 8192, 8192


def block_sizes(shape: tuple[int, ...], block: Block) -> list[int]:
    return [size or length for size, length in zip(block or (None, None), shape, strict=True)]


def bytes_moved(shape: tuple[int, int], block: Block, source: str) -> int:
    """If x is read once."""
    scales = math.prod(shape) // math.prod(block_sizes(shape, block))
    return math.prod(shape) * (SOURCES[source].itemsize + 1) + 4 * scales


def reference(x: torch.Tensor, target: str, block: Block) -> tuple[torch.Tensor, torch.Tensor]:
    (dtype, largest), (rows, columns) = TARGETS[target], block_sizes(x.shape, block)
    blocks = x.reshape(x.shape[0] // rows, rows, -1, columns)
    scales = (blocks.abs().amax((1, 3), keepdim=True) / largest).float().double()
    quotients = (blocks / scales).float().reshape(x.shape)
    values = quotients.round() if dtype == torch.int8 else quotients.to(dtype)
    return values.double(), scales[:, 0, :, 0] if block else scales.reshape(())


def case(
    shape: tuple[int, int], block: Block, source: str = "bf16", target: str = "e4m3", transposed: bool = False
) -> harness.Case:
    dtype, _ = TARGETS[target]
    name = f"{source}{'.T' * transposed} {target} {shape[0]}x{shape[1]} {str(block).replace(' ', '')}"
    copied = bytes_moved(shape, block, source) // (2 * SOURCES[source].itemsize)

    def make_inputs() -> tuple[torch.Tensor]:
        x = torch.randn(shape[::-1] if transposed else shape, dtype=SOURCES[source], device="cuda")
        return (x.mT if transposed else x,)

    def start_of(x: torch.Tensor) -> torch.Tensor:
        return (x.mT if transposed else x).reshape(-1)[:copied]

    def ours(x: torch.Tensor, out: torch.Tensor) -> harness.Result:
        _, scales = nbkern.quantize(x, dtype, block=block, out=out.view(dtype))
        return out, scales

    # The harness poisons results with NaN, so even int8 values lie in a tensor of FP8.
    make_output = functools.partial(torch.empty, shape, dtype=torch.float8_e4m3fn, device="cuda")
    copies = {"memcpy": lambda x, out: start_of(x).clone(), "copy kernel": lambda x, out: start_of(x) * 1}
    peer = timing.fastest(copies, (make_inputs(), make_output())) or "memcpy"
    return harness.Case(
        name,
        make_inputs,
        make_output,
        functools.partial(reference, target=target, block=block),
        {peer: copies[peer], "nbkern": ours},
        target=0.8 if block in SMALL_BLOCKS else None,
        tolerance=0.0,
        sample=lambda result: result.view(dtype) if result.element_size() == 1 else result,
        own_references={peer: start_of},
    )


def cases() -> Iterator[Callable[[], harness.Case]]:
    """Not yet made, since making one times its peers."""
    for transposed, block in itertools.product((False, True), SMALL_BLOCKS + WHOLE_AXES):
        yield functools.partial(case, SQUARE, block, transposed=transposed)
    for block in (*SMALL_BLOCKS[:2], (1, None)):
        yield functools.partial(case, (4096, 7168), block)
        yield functools.partial(case, SQUARE, block, "fp32", "e5m2")
        yield functools.partial(case, SQUARE, block, "fp16", "int8")


def rehearsals(_: None) -> list[harness.Rehearsal]:
    return [lambda make=make: harness.rehearsals_of([make()])[0]() for make in cases()]


def conclude(scores: harness.Scores) -> Figures:
    """From the first case."""
    copy, _ = next(iter(scores.values())).values()
    return {"the copy's bandwidth": Figure(bytes_moved(SQUARE, SMALL_BLOCKS[0], "bf16") / copy.median / 1e12, "TB/s")}


def main() -> int:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each case")
    chosen = parser.parse_args()
    made = (make() for make in cases())
    return harness.run(made, seconds=chosen.seconds, json_path=chosen.json, conclude=conclude)


if __name__ == "__main__":
    raise SystemExit(main())
