"""An operation made with `nbkern.experimental` uses the present value of all that it reads."""

import sys

import numpy as np
import pytest

import nbkern
from nbkern import experimental as host
from nbkern import tile
from nbkern.experimental import run
from nbkern.tile import experimental as low

GAIN, BIAS, SHIFT = 2.0, 1.0, 0.0


def shifted(x):
    return x + SHIFT


def build(function):
    block = low.PlannedBlock(low.BlockPlan.uniform(threads=32, resident_blocks=1))

    def affine(x, y, bias):
        block.enter()
        column = tile.thread_index()
        y[0, 0, 0].store(0, column, function(x[0, 0, 0].load(0, column) * GAIN + bias))

    array = low.StridedArray.describe(low.StridedAccess(tile.float32))
    return low.Kernel(affine, block.plan, {"x": array, "y": array, "bias": low.Parameter(tile.float32)})


def plan(request):
    program = host.ProgramBuilder(request, request.inputs[0])
    arguments = {"x": host.strided(program.inputs[0]), "y": host.strided(program.result), "bias": BIAS}
    program.launch(build, request.settings[0], 1, arguments, "transform", host.Work(bytes_moved=256))
    return program.finish("portable")


@pytest.mark.filterwarnings("error")
def test_a_builder_a_planner_and_a_setting_are_all_watched(device, monkeypatch):
    operation, x = host.Operation("affine", ("x",), plan), np.arange(32, dtype=np.float32)[None]
    on_device = nbkern.to_device(x)
    for name, value in (("GAIN", 2.0), ("GAIN", 5.0), ("BIAS", 3.0), ("SHIFT", 0.5), ("SHIFT", 0.0)):
        monkeypatch.setattr(sys.modules[__name__], name, value)
        for array in (x, on_device, on_device):
            assert (nbkern.to_host(run(operation, (array,), settings=(shifted,))) == x * GAIN + BIAS + SHIFT).all()


def test_a_repeated_call_is_not_planned_again(device):
    operation, x = host.Operation("affine", ("x",), plan), nbkern.to_device(np.ones((1, 32), np.float32))
    run(operation, (x,), settings=(shifted,))
    called = set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code))
    try:
        run(operation, (x,), settings=(shifted,))
    finally:
        sys.setprofile(None)
    assert run.__code__ in called and plan.__code__ not in called
