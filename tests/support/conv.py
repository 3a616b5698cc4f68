"""A float64 convolution, tap by tap, and calls between guard bands that are judged against it."""

import itertools
import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

import nbkern
from support.arrays import Guarded, place_of
from support.checking import random_array

HOPPER = nbkern.GemmConfig(tile=(64, 64), cluster=(1, 1), schedule="tiles", swap=False)


@dataclass(frozen=True)
class Layer:
    images: int
    channels: int
    filters: int  # the result's channels
    size: tuple
    taps: int | tuple = 3
    stride: int | tuple = 1
    padding: int | tuple = 1  # or a pair for each axis
    dilation: int | tuple = 1
    groups: int = 1
    transposed: bool = False
    output_padding: int | tuple = 0

    def each(self, name):
        value = getattr(self, name)
        return value if isinstance(value, tuple) else (value,) * len(self.size)

    @property
    def function(self):
        return getattr(nbkern, f"conv{'_transpose' * self.transposed}{len(self.size)}d")

    @property
    def keywords(self):
        return {name: getattr(self, name) for name in ("stride", "padding", "output_padding", "dilation", "groups")}

    @property
    def pads(self):
        return [it if isinstance(it, tuple) else (it, it) for it in self.each("padding")]

    @property
    def shapes(self):
        """Of x, the weight and the result."""
        whole, part = (self.channels, self.filters) if self.transposed else (self.filters, self.channels)
        sizes = []
        for axis, (size, pad) in enumerate(zip(self.size, map(sum, self.pads), strict=True)):
            taps, stride, dilation, extra = (
                self.each(it)[axis] for it in ("taps", "stride", "dilation", "output_padding")
            )
            span = (taps - 1) * dilation + 1
            sizes.append(
                (size - 1) * stride + span + extra - pad if self.transposed else (size + pad - span) // stride + 1
            )
        weight = (whole, part // self.groups, *self.each("taps"))
        return (self.images, self.channels, *self.size), weight, (self.images, self.filters, *sizes)

    def drawn(self, dtype=np.float16, seed=0):
        """x, the weight, and a gradient of the result."""
        rng = np.random.default_rng(seed)
        return [random_array(rng, shape, dtype) for shape in self.shapes]

    def forward(self, x, weight):
        return self._scattered(x, weight) if self.transposed else self._gathered(x, weight)

    def gradients(self, grad, x, weight):
        if self.transposed:
            of_x, of_weight = self._gathered(grad, weight), self._of_weight(grad, x)
        else:
            of_x, of_weight = self._scattered(grad, weight), self._of_weight(x, grad)
        return of_x, of_weight, grad.astype(np.float64).sum((0, *range(2, grad.ndim)))

    def _sides(self):
        """The shapes of what the taps slide over, and of what has a pixel for each place of theirs."""
        x, _, result = self.shapes
        return (result, x) if self.transposed else (x, result)

    def _grouped(self, array, axis=1):
        shape = array.shape
        return array.astype(np.float64).reshape(
            *shape[:axis], self.groups, shape[axis] // self.groups, *shape[axis + 1 :]
        )

    def _padded(self, array):
        return np.pad(self._grouped(array), [(0, 0)] * 3 + self.pads)

    def _taps(self):
        for tap in itertools.product(*map(range, self.each("taps"))):
            axes = zip(tap, self._sides()[1][2:], self.each("stride"), self.each("dilation"), strict=True)
            yield (..., *tap), (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in axes))

    def _gathered(self, array, weight):
        padded, filters = self._padded(array), self._grouped(weight, 0)
        terms = (np.einsum("ngc...,gkc->ngk...", padded[seen], filters[tap]) for tap, seen in self._taps())
        return sum(terms).reshape(self._sides()[1])

    def _scattered(self, array, weight):
        shape, filters = self._sides()[0], self._grouped(weight, 0)
        padded = self._padded(np.zeros(shape))
        for tap, seen in self._taps():
            padded[seen] += np.einsum("ngk...,gkc->ngc...", self._grouped(array), filters[tap])
        return padded[..., *(slice(pad[0], pad[0] + n) for pad, n in zip(self.pads, shape[2:], strict=True))].reshape(
            shape
        )

    def _of_weight(self, slid, other):
        padded, other, axes = self._padded(slid), self._grouped(other), "dhw"[: len(self.size)]
        result = self._grouped(np.zeros(self.shapes[1]), 0)
        for tap, seen in self._taps():
            result[tap] = np.einsum(f"ngk{axes},ngc{axes}->gkc", other, padded[seen])
        return result.reshape(self.shapes[1])


def assert_close(got, expected, magnitude, terms, input_error=0.0):
    """Off by the result's rounding, and by what a sum of so many terms can lose. What is not finite must not be."""
    assert got.shape == expected.shape
    result, got = ml_dtypes.finfo(got.dtype), got.astype(np.float64)
    slack = magnitude * (input_error + (4 + math.sqrt(terms)) * min(float(result.eps), 2.0**-23))
    with np.errstate(invalid="ignore"):
        is_near = np.abs(got - expected) <= np.abs(expected) * float(result.eps) * 0.71 + slack + float(
            result.smallest_subnormal
        )
    wrong = np.argwhere(~np.where(np.isfinite(expected), is_near, ~np.isfinite(got)))
    assert not len(wrong), (
        f"{len(wrong)} of {got.size} are wrong; at {wrong[0]}: {got[*wrong[0]]}, not {expected[*wrong[0]]}"
    )


def channels_last(shape, dtype):
    """The strides of an array with its channels second."""
    moved = np.empty([max(length, 1) for length in (shape[0], *shape[2:], shape[1])], np.uint8)
    return tuple(np.dtype(dtype).itemsize * stride for stride in np.moveaxis(moved, -1, 1).strides)


def guarded(shape, dtype, layout, **keywords):
    return Guarded(shape, dtype, channels_last(shape, dtype) if layout == "last" else layout, **keywords)


def held(array, layout="last"):
    return guarded(array.shape, array.dtype, layout, values=array)


def _magnitudes(*arrays):
    return [np.abs(it.astype(np.float64)) for it in arrays]


def _input_error(keywords, dtype):
    return 2.0**-9 if keywords.get("tf32") else float(ml_dtypes.finfo(dtype).eps) * ("prologue" in keywords)


def check_forward(
    device, layer, dtype=np.float16, layouts=("last",) * 3, *, arrays=None, seen=None, after=None, **keywords
):
    """`seen` is x after the prologue, and `after` the epilogue in float64. Gives `explain`'s report and the result."""
    x, weight = (arrays or layer.drawn(dtype))[:2]
    given = [held(*it) for it in zip((x, weight), layouts[:2], strict=True)]
    out = guarded(layer.shapes[2], keywords.get("dtype", weight.dtype), layouts[2])
    arguments, keywords = [it.array for it in given], layer.keywords | keywords | {"out": out.array}
    report = nbkern.explain(layer.function, *arguments, **keywords)
    assert layer.function(*arguments, **keywords) is out.array and report.device == place_of(out.array) == device
    x, got = x if seen is None else seen, out.read()
    expected, magnitude = layer.forward(x, weight), layer.forward(*_magnitudes(x, weight))
    if after:
        expected, magnitude = after(expected), 2 * magnitude + 16
    assert_close(got, expected, magnitude, weight.size / max(layer.filters, 1), _input_error(keywords, weight.dtype))
    for it in given:
        it.assert_untouched()
    return report, got


def check_backward(device, layer, dtype=np.float16, layouts=("last",) * 3, *, arrays=None, seen=None, **keywords):
    """`layouts` are those of x, the weight and the upstream gradient. Gives `explain`'s report and the gradients."""
    x, weight, grad = arrays or layer.drawn(dtype)
    given = [held(*it) for it in zip((grad, x, weight), (layouts[2], *layouts[:2]), strict=True)]
    first = ("x", "weight", "bias").index(keywords.get("wanted", "x")[0])
    out = guarded((x.shape, weight.shape, (layer.filters,))[first], weight.dtype, (*layouts[:2], "stepped")[first])
    arguments = [it.array for it in given]
    keywords = layer.keywords | keywords | {"out": out.array, "transposed": layer.transposed}
    report = nbkern.explain(nbkern.conv_backward, *arguments, **keywords)
    results = nbkern.conv_backward(*arguments, **keywords)
    assert results[first] is out.array and report.device == device
    results = [out.read() if it is out.array else it if it is None else nbkern.to_host(it) for it in results]
    x = x if seen is None else seen
    bounds = layer.gradients(grad, x, weight), layer.gradients(*_magnitudes(grad, x, weight))
    terms = weight.size / max(layer.channels, 1), *[max(grad.size / max(layer.filters, 1), math.prod(layer.size))] * 2
    for name, got, *expected in zip(("x", "weight", "bias"), results, *bounds, terms, strict=True):
        assert (got is not None) == (name in keywords.get("wanted", [name]))
        if got is not None:
            assert_close(got, *expected, _input_error(keywords, weight.dtype))
    for it in given:
        it.assert_untouched()
    return report, results


def uses_im2col_mode(report):
    return ".im2col." in report.ptx


def drawn_layer(rng, widths):
    """Any arguments that go together. `widths` are the channels that a group may have."""
    while True:
        rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 1, 2, 3, 4]))

        def each(choices, rank=rank):
            return tuple(int(it) for it in rng.choice(choices, rank))

        channels, filters = (groups * int(it) for it in rng.choice(widths, 2))
        layer = Layer(
            int(rng.integers(1, 4)),
            channels,
            channels if rng.random() < 0.4 else filters,
            each(range(1, (40, 12, 6)[rank - 1])),
            each([1, 1, 2, 3, 3, 4, 5][: 9 - rank - rank // 3]),
            each([1, 1, 1, 2, 2, 3, 9]),
            tuple(zip(each([0, 0, 1, 1, 2, 4]), each([0, 0, 1, 1, 3]), strict=True)),
            each([1, 1, 1, 2, 3]),
            groups,
        )
        if rng.random() < 0.3:
            extras = (int(rng.integers(max(it))) for it in zip(layer.stride, layer.dilation, strict=True))
            layer = replace(layer, transposed=True, output_padding=tuple(extras))
        if min(layer.shapes[2]) > 0 and math.prod(layer.shapes[2]) < 60_000:
            return layer
