"""Whether the fused kernel takes a call, and its launch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from nbkern.kernels.mlp.plan import STEP, WIDEST, HopperMlp
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.dispatch import Method
from nbkern.ops.gemm.rates import RATES
from nbkern.ops.mlp.layers import Layers
from nbkern.ops.repack import deliver, repacked
from nbkern.plan.arithmetic import ceil_div, round_up
from nbkern.plan.card import Card
from nbkern.plan.dtypes import DType
from nbkern.plan.program import Work
from nbkern.plan.schedule import Division
from nbkern.plan.tiles import aligned_major, suits_tma_stores
from nbkern.plan.traced import most, pinned
from nbkern.plan.view import View

IN_PLACE = "x", "residual"  # a row is read by one warpgroup, before that writes it
_MULTIPLY_ADDS = 2048  # of an SM's tensor cores in a cycle
_ROUNDING = 4  # instructions for a hidden value, beside its activation's


def obstacle(layers: Layers, method: Method, card: Card) -> str | None:
    """Why the call is better made as two products, if it is."""
    inputs, hidden, outputs = layers.widths
    if method.dtype.bits != 16:
        return f"the fused kernel takes float16 and bfloat16, not {method.dtype}"
    if card.highest_path(method.arch) != "sm90":
        return "only the sm90 path has a fused kernel"
    if 0 in (*layers.x.shape, hidden, outputs):
        return "an array is empty"
    if inputs > WIDEST or outputs > WIDEST:
        return f"the fused kernel holds {WIDEST} inputs and {WIDEST} outputs at most"
    layers = layers.merged()
    if len(layers.x.shape) > 2:
        return "the arrays' leading axes do not follow each other as one axis of rows"
    if _is_slower(layers, _kernel(layers, method.dtype), card.sms):
        return "with so few rows, the fused kernel would leave too many SMs idle"
    return None


def _is_slower(layers: Layers, kernel: HopperMlp, sms: int) -> bool:
    """One SM walks a tile's whole hidden width. Two products share that out, for a launch and a trip through memory."""
    (inputs, hidden, outputs), rows = layers.widths, layers.x.shape[0]
    # In cycles, for a tile. They hardly overlap.
    multiplying = _multiply_adds(kernel, hidden) / _MULTIPLY_ADDS
    activating = kernel.tiling.rows * round_up(hidden, STEP) * (kernel.activation.cost + _ROUNDING) / RATES.instructions
    tiles = kernel.tiling.count(layers.result.shape)
    moving = rows * (inputs + 2 * hidden + 2 * outputs) * kernel.dtype.itemsize / RATES.memory_bytes
    launch = RATES.extra_launch - RATES.overlapped_launch
    apart = launch + (tiles * activating + most(tiles * multiplying, moving)) / sms
    return ceil_div(tiles, sms) * (multiplying + activating) > apart


def plan(program: ProgramBuilder, layers: Layers, dtype: DType, spoils_input: bool) -> None:
    """If writing the result `spoils_input`, it is made in scratch."""
    layers = layers.merged()
    activation, epilogue = (
        function.map_views(lambda view: _with_adjacent_columns(program, view))
        for function in (layers.activation, layers.epilogue)
    )
    kernel = _kernel(replace(layers, activation=activation, epilogue=epilogue), dtype)
    program.reasons.append(
        "It is one fused kernel, with the hidden values in registers. Its shared memory keeps the weights up to a "
        f"hidden width of {kernel.weight_stages * STEP}; wider ones come from L2 for every {kernel.tiling.rows} rows."
    )
    arguments: dict[str, Any] = {}
    for name, view in {"x": layers.x, "weight0": layers.weight0, "weight1": layers.weight1}.items():
        if view.dtype != dtype or not aligned_major(view, "row"):
            view = repacked(program, view, dtype, "row", f"repack {name}")
        arguments[name] = kernel.accesses[name].argument(view)

    wanted, hidden = layers.result, layers.widths[1]
    made = wanted
    if spoils_input or not suits_tma_stores(wanted):
        program.reasons.append("The result is made in scratch, since it overlaps an input or TMA cannot store it.")
        made = program.matrices(wanted.shape, wanted.dtype)
    tiles = kernel.tiling.count(made.shape)
    division = Division.by_tiles(tiles, ceil_div(hidden, STEP), program.card.sms)
    arguments["hidden"] = {"function": activation.argument(), "width": hidden}
    arguments["out"] = {"function": epilogue.argument(), "target": kernel.accesses["result"].argument(made)}
    arguments["schedule"] = division.argument(kernel.tiling, made.shape)
    program.launch("mlp.sm90", kernel, division.workers, arguments, "run both layers", _work(kernel, tiles, hidden))
    deliver(program, [made], [wanted])


def _with_adjacent_columns(program: ProgramBuilder, operand: View) -> View:
    rows, columns = operand.shape
    if columns == 1 or operand.strides[1] in (0, operand.dtype.itemsize):
        return operand
    distinct = operand.restrided((rows if operand.strides[0] else 1, columns), operand.strides)
    copy = repacked(program, distinct, operand.dtype, "row", "repack a bias or the residual")
    return copy.broadcast_to(operand.shape)


def _kernel(layers: Layers, dtype: DType) -> HopperMlp:
    inputs, outputs = (STEP * pinned(ceil_div(width, STEP)) for width in layers.widths[::2])
    functions = layers.activation.as_epilogue(), layers.epilogue.as_epilogue()
    return HopperMlp(dtype, layers.result.dtype, inputs, outputs, *functions)


def _multiply_adds(kernel: HopperMlp, hidden: int) -> int:
    """Of a tile."""
    return kernel.tiling.rows * ceil_div(hidden, STEP) * STEP * (kernel.inputs + kernel.outputs)


def _work(kernel: HopperMlp, tiles: int, hidden: int) -> Work:
    rows = tiles * kernel.tiling.rows
    moved = (rows + tiles * hidden) * (kernel.inputs + kernel.outputs) * kernel.dtype.itemsize
    functions = rows * (hidden * kernel.activation.cost + kernel.outputs * kernel.epilogue.cost)
    return Work.on_path("sm90", tiles * _multiply_adds(kernel, hidden), moved, functions)
