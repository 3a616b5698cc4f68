"""FP8 elements between their bits and registers, by the conversion instructions and by bit arithmetic."""

import ml_dtypes
import numpy as np
from routines.harness import Out, kernel_of, runs, thread, thread_index
from support.fp8 import nearest, ties
from support.kernels import Array
from support.quantize import assert_same_numbers

from nbkern.plan.dtypes import bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, float64, uint8
from nbkern.tile import elements

FP8 = float8_e4m3fn, float8_e5m2
BYTES, THREADS = Array(uint8), 128


def converter(*conversions):
    """For each (source, target, count), an input and an output. A thread converts four elements, `count` at a time."""

    def convert(*arrays):
        first = 4 * (thread.special(register="ctaid.x") * THREADS + thread_index())
        for (source, target, count), given, out in zip(conversions, arrays[::2], arrays[1::2], strict=True):
            for at in range(0, 4, count):
                values = elements.load(given.pointer + (first + at) * source.itemsize, source, count)
                elements.store(out.pointer + (first + at) * target.itemsize, target, values)

    return kernel_of(convert, *[BYTES] * (2 * len(conversions)), warps=THREADS // 32)


WIDENINGS = [(source, *rest) for source in FP8 for rest in ((float32, 1), (float16, 4), (bfloat16, 2))]
NARROWINGS = [(source, target, count) for target in FP8 for source, count in ((float32, 4), (float32, 1), (float64, 2))]
WIDEN, NARROW = converter(*WIDENINGS), converter(*NARROWINGS)
KERNELS = [WIDEN, NARROW]


def test_every_code_widens_exactly(device):
    codes = np.concatenate([np.arange(256), np.roll(np.arange(256), 1)]).astype(np.uint8)
    arrays = [it for _, target, _ in WIDENINGS for it in (codes, Out(codes.shape, target.numpy))]
    for outputs in runs(device, WIDEN, *arrays, same_bits=False):
        for (source, _, _), got in zip(WIDENINGS, outputs, strict=True):
            assert_same_numbers(got, codes.view(source.numpy))


def test_numbers_round_to_the_nearest_finite_code(device):
    inputs = []
    for source, target, _ in NARROWINGS:
        edges, limits = ties(target.numpy).astype(source.numpy), ml_dtypes.finfo(source.numpy)
        special = [0, np.inf, np.nan, limits.max, limits.smallest_subnormal, 464, 480, 61440, 65536]
        exact = np.arange(128, dtype=np.uint8).view(target.numpy)
        parts = edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf), exact[np.isfinite(exact)], special
        numbers = np.concatenate([np.asarray(part, source.numpy) for part in parts])
        inputs.append(np.resize(np.concatenate([numbers, -numbers]), 3 * 4 * THREADS))
    arrays = [it for x, (_, to, _) in zip(inputs, NARROWINGS, strict=True) for it in (x, Out(x.shape, to.numpy))]
    for outputs in runs(device, NARROW, *arrays, blocks=3):
        for x, got in zip(inputs, outputs, strict=True):
            assert_same_numbers(got, nearest(x, got.dtype))
