"""Calls of `mlp`, and what they should give."""

import numpy as np

import nbkern
from support import fusion_reference
from support.arrays import Guarded, place_of
from support.checking import bfloat16, kernels_of
from support.fusion import Call, Draw
from support.fusion_reference import Bounded, mapped, product, wide

FUSED = "mlp_sm90"


def reference(x, weight0, weight1, bias0=None, bias1=None, *, activation="relu", residual=None, tf32=False):
    """The hidden values are rounded to weight1's type. One that is close to a tie may round either way."""
    hidden = fusion_reference.linear(x, weight0, bias0, activation=activation, tf32=tf32)
    low, nearest, high = ((hidden.value + side * hidden.slack).astype(weight1.dtype) for side in (-1, 0, 1))
    sums = product(nearest, weight1.T, tf32)
    sums = Bounded(sums.value, sums.slack + (wide(high) - wide(low)) @ np.abs(wide(weight1.T)), sums.sum_dtype)
    return mapped(lambda total: total + wide(bias1) + wide(residual), sums)


def mlp_call(rows, widths, dtype=bfloat16, activation="relu", seed=0):
    """With both biases and a residual. `rows` are the leading axes."""
    (inputs, hidden, outputs), draw = widths, Draw(dtype, seed)
    weights = {
        "weight0": draw.weights(hidden, inputs, terms=inputs),
        "weight1": draw.weights(outputs, hidden, terms=hidden),
    }
    added = {"bias0": draw(hidden), "bias1": draw(outputs), "residual": draw(*rows, outputs)}
    return Call(nbkern.mlp, reference, {"x": draw(*rows, inputs), **weights, **added, "activation": activation})


def check(device, call, *, fused=True, layouts=None, dtype=None, tf32=False):
    """Between guard bands. Returns `explain`'s report and the result. `layouts` are "padded" by default."""
    layouts = layouts or {}
    inputs = {name: Guarded.holding(x, layouts.get(name, "padded")) for name, x in call.arrays.items()}
    shape = (*call.operands["x"].shape[:-1], len(call.operands["weight1"]))
    dtype = dtype or call.operands["weight1"].dtype
    out = Guarded(shape, dtype, layouts.get("out", "padded"))
    placed = call.but(**{name: x.array for name, x in inputs.items()}, out=out.array, tf32=tf32)
    report = placed.explain()
    assert placed.run() is out.array
    assert (report.device, place_of(out.array)) == (device, device)
    assert (FUSED in kernels_of(report)) == fused
    got = out.read()
    call.assert_gives(got, dtype=dtype, tf32=tf32)
    for x in inputs.values():
        x.assert_untouched()
    return report, got
