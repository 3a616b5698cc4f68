"""Random codes, and the weights that they mean in float64."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

import nbkern
from support.arrays import Guarded, place_of
from support.checking import assert_product, kernels_of, random_array

FORMATS = ("int4", "int8", "fp8", "mxfp4")
READERS = ("gptq", "awq", "compressed_tensors", "mxfp4")
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True, eq=False)
class Codes:
    format: str
    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None = None
    group: int | None = None
    g_idx: np.ndarray | None = None

    def packed(self):
        keywords = {"format": self.format, "group": self.group, "g_idx": self.g_idx}
        return nbkern.PackedWeight.from_codes(self.codes, self.scales, self.zeros, **keywords)

    @property
    def weights(self):
        terms = self.codes.shape[-1]
        groups = np.arange(terms) // (self.group or terms) if self.g_idx is None else self.g_idx
        scales = self.scales[..., groups].astype(np.float64)
        if self.format == "mxfp4":
            return E2M1[self.codes] * 2 ** (scales - 127)
        zeros = {"int4": 8, "int8": 128, "fp8": 0}[self.format] if self.zeros is None else self.zeros[..., groups]
        return (self.codes.astype(np.float64) - zeros) * scales

    def seen_by(self, path, dtype):
        """The tensor cores get each weight rounded to the activations' type."""
        return self.weights if path == "portable" else self.weights.astype(dtype)

    def reordered(self, rng):
        terms = self.codes.shape[-1]
        return replace(self, group=None, g_idx=rng.permutation(terms) // self.group)


@dataclass(frozen=True, eq=False)
class Sparse:
    codes: np.ndarray

    def packed(self):
        return nbkern.pack_weight(self.codes, "2:4")

    def seen_by(self, path, dtype):
        return self.codes


def random_sparse(shape, dtype=np.float16, seed=0):
    """Some fours have fewer than two. In 8 bits the values are small integers, so that FP8's coarse sums are exact."""
    rng, fours = np.random.default_rng(seed), (*shape[:-1], -(-shape[-1] // 4), 4)
    is_kept = (rng.random(fours).argsort() < 2) & (rng.random(fours) < 0.9)
    values = rng.standard_normal(shape) if np.dtype(dtype).itemsize > 1 else rng.integers(-4, 5, shape)
    return Sparse((values * is_kept.reshape(*shape[:-1], -1)[..., : shape[-1]]).astype(dtype))


def random_codes(shape, format="int4", group=128, *, scales=np.float16, has_zeros=False, seed=0):
    """The scales have few bits, so that a weight's rounding is never in doubt."""
    rng, group, count = np.random.default_rng(seed), 32 if format == "mxfp4" else group, 16 if "4" in format else 256
    codes, of_groups = (
        rng.integers(count, size=shape, dtype=np.uint8),
        (*shape[:-1], -(-shape[-1] // (group or shape[-1]))),
    )
    if format == "mxfp4":
        return Codes(format, codes, rng.integers(120, 128, of_groups, np.uint8), None, group)
    if format == "fp8":
        codes = np.where(codes & 0x7F == 0x7F, 0, codes).view(ml_dtypes.float8_e4m3fn)
    sizes = (rng.integers(64, 512, of_groups) * rng.choice([-1, 1], of_groups) / (128 * count)).astype(scales)
    return Codes(format, codes, sizes, rng.integers(count, size=of_groups) if has_zeros else None, group)


def check_linear(device, path, codes, rows, dtype=np.float16, *, result=None, layouts=("padded",) * 2, **keywords):
    """Gives `explain`'s report."""
    (count, terms), rows = codes.codes.shape, rows if isinstance(rows, tuple) else (rows,)
    x, weight = random_array(np.random.default_rng(1), (*rows, terms), dtype), codes.packed()
    given, out = Guarded.holding(x, layouts[0]), Guarded((*rows, count), result or dtype, layouts[1])
    with nbkern.options(arch=keywords.pop("arch", path)):
        report = nbkern.explain(nbkern.linear, given.array, weight, out=out.array, **keywords)
        nbkern.linear(given.array, weight, out=out.array, **keywords)
    assert (report.device, place_of(out.array), report.path) == (device, device, path)
    packing = weight._storage.packing
    scales_sums = kernels_of(report)[-1] == "gemv" and packing.span * packing.format.bits >= 512
    assert_product(out.read(), x, (codes.weights if scales_sums else codes.seen_by(path, dtype)).T)
    given.assert_untouched()
    return report


def in_words(values, bits, axis):
    """As checkpoints have them: the first lowest, and zeros after the last."""
    count, values = 32 // bits, np.moveaxis(values, axis, -1).astype(np.uint32)
    values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % count)])
    fields = values.reshape(*values.shape[:-1], -1, count) << np.arange(0, 32, bits, dtype=np.uint32)
    return np.moveaxis(fields.sum(-1, np.uint32).view(np.int32), -1, axis)


def random_checkpoint(rng, reader, shape, format="int4", group=64):
    """Codes that the reader's format can hold."""
    is_mx = reader == "mxfp4"
    codes = random_codes(shape, "mxfp4" if is_mx else format, group, has_zeros=not is_mx, seed=rng.integers(2**31))
    return codes.reordered(rng) if reader == "gptq" else codes


def as_checkpoint(codes, reader):
    """The keywords of `PackedWeight.from_<reader>`, for one matrix."""
    rows, bits = len(codes.codes), int(codes.format[-1])
    if reader == "mxfp4":
        blocks = codes.codes[:, ::2] | codes.codes[:, 1::2] << 4
        return {"blocks": blocks.reshape(rows, -1, 16), "scales": codes.scales}
    if reader == "awq":
        order = np.arange(rows).reshape(-1, 4, 2).mT.ravel()
        qweight, qzeros = (in_words(it[order].T, bits, 1) for it in (codes.codes, codes.zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": codes.scales.T, "group": codes.group}
    words, zeros = in_words(codes.codes, bits, 1), in_words(codes.zeros, bits, 0)
    if reader == "gptq":
        return {"qweight": words.T, "qzeros": zeros.T, "scales": codes.scales.T, "g_idx": codes.g_idx, "version": 2}
    arrays = {"packed": words, "scale": codes.scales, "shape": np.array(codes.codes.shape), "zero_point": zeros}
    return {f"weight_{name}": it for name, it in arrays.items()} | {"group": codes.group}


def loaded(reader, stream=None, **keywords):
    return getattr(nbkern.PackedWeight, f"from_{reader}")(**keywords).unpack()


def through_experts(a, b, **keywords):
    return nbkern.grouped_matmul(a, b.mT, **keywords)


def there_and_back(weight, stream=None):
    return nbkern.pack_weight(weight, "int8").unpack()


def from_arrays(codes, scales, stream=None):
    return Codes("int4", codes, scales, group=128).packed().unpack()


def unpacked(weight, stream=None):
    return weight.unpack()


def codes_of(weight, stream=None):
    return weight.to_codes()[:2]


def compressed(weight, stream=None):
    return Sparse(weight).packed().unpack()
