"""Whether the fused kernel takes a call, and its launch."""

from __future__ import annotations

import math

from nbkern.kernels.mlp.plan import STEP, WIDEST, HopperMlp
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.cost import RATES
from nbkern.ops.gemm.dispatch import Method
from nbkern.ops.mlp.layers import Layers
from nbkern.ops.repack import deliver, repacked
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div
from nbkern.plan.card import Card
from nbkern.plan.dtypes import DType
from nbkern.plan.program import Work
from nbkern.plan.schedule import Division
from nbkern.plan.tiles import BATCH_AXES, aligned_major, suits_tma_stores
from nbkern.plan.traced import pinned
from nbkern.plan.view import View

_MULTIPLY_ADDS = 2048  # of an SM's tensor cores in a cycle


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
    kernel = _kernel(layers, method.dtype)
    tiles = kernel.tiling.count(layers.result.shape[-2 - BATCH_AXES :])
    if tiles > MAX_COUNT:
        return "there are too many tiles for one launch"
    # One SM walks a tile's whole hidden width. Two products share that out, for a launch and the trip through memory.
    walk = _multiply_adds(kernel, hidden) / _MULTIPLY_ADDS
    trip = 2 * math.prod(layers.x.shape[:-1]) * hidden * method.dtype.itemsize / (RATES.memory_bytes * card.sms)
    if walk * (card.sms - tiles) / card.sms > RATES.extra_launch + RATES.latency + trip:
        return "with so few rows, the fused kernel would leave too many SMs idle"
    return None


def plan(program: ProgramBuilder, layers: Layers, dtype: DType) -> None:
    def loadable(view: View, name: str) -> View:
        if view.dtype == dtype and aligned_major(view, "row"):
            return view
        return repacked(program, view, dtype, "row", f"repack {name}")

    weights = {"weight0": loadable(layers.weight0, "weight0"), "weight1": loadable(layers.weight1, "weight1")}
    layers = layers.merged()
    with program.over_batches(layers.views, len(layers.x.shape) - 2, BATCH_AXES) as views:
        layers = layers.with_views(views)
        kernel, wanted, hidden = _kernel(layers, dtype), layers.result, layers.widths[1]
        made = wanted if suits_tma_stores(wanted) else program.matrices(wanted.shape, wanted.dtype)
        arrays = {"x": loadable(layers.x, "x"), **weights, "result": made}
        arguments = {name: access.argument(arrays[name]) for name, access in kernel.accesses.items()}
        tiles = kernel.tiling.count(made.shape)
        division = Division.by_tiles(tiles, ceil_div(hidden, STEP), program.card.sms)
        arguments["hidden"] = {"function": layers.activation.argument(), "width": hidden}
        arguments["out"] = {"function": layers.epilogue.argument(), "target": arguments.pop("result")}
        arguments["schedule"] = division.argument(kernel.tiling, made.shape)
        program.reasons.append(
            "It is one fused kernel, and the hidden values stay in registers. The weights stay in shared memory up to "
            f"a hidden width of {kernel.weight_stages * STEP}; wider ones come from L2 for each {kernel.tiling.rows} rows."
        )
        program.launch("mlp.sm90", kernel, division.workers, arguments, "run both layers", _work(kernel, tiles, hidden))
        deliver(program, [made], [wanted])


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
