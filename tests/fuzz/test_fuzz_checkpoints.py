"""A checkpoint's arrays give the weights that they mean, or a refusal that names one of them."""

import re

import ml_dtypes
import numpy as np
import pytest
from support.fuzz import promptly, rounds
from support.marks import full
from support.packed import E2M1, READERS, as_checkpoint, random_checkpoint, random_codes

import nbkern
from nbkern import PackedWeight, to_host
from nbkern.runtime.options import overriding

TYPES = bool, np.int8, np.uint8, np.uint32, np.int64, np.uint64, np.float32, np.float64, np.complex64, object, ">i4"
ODD = (
    None,
    0,
    1,
    -1,
    32,
    33,
    2**70,
    True,
    64.0,
    np.nan,
    "int4",
    [],
    [[]],
    [1, [2]],
    {},
    np.int64(64),
    np.array([64, 64]),
)

OPTIONAL = {"codes": ["g_idx"], "gptq": ["group"], "compressed_tensors": ["weight_g_idx"]}


def drawn(rng, reader):
    numbers, rows = np.random.default_rng(rng.randrange(2**30)), 8 * rng.randint(1, 2)
    codes = random_checkpoint(numbers, reader, (rows, 64 * rng.randint(1, 4)))
    if reader == "codes":
        return {"codes": codes.codes, "scales": codes.scales, "zeros": codes.zeros, "format": "int4", "group": 64}
    return as_checkpoint(codes, reader)


def reshaped(rng, x):
    axis = rng.randrange(x.ndim)
    with np.errstate(all="ignore"):
        return rng.choice(
            [
                lambda: x.astype(rng.choice(TYPES)),
                lambda: x.take(range(rng.randrange(x.shape[axis])), axis),
                lambda: x.repeat(2, axis),
                lambda: np.broadcast_to(x, (rng.choice((0, 1, 2, 2**25)), *x.shape)),
                lambda: np.broadcast_to(x.flat[0], [rng.choice((it, 2 ** (50 // x.ndim))) for it in x.shape]),
                lambda: x.T,
                lambda: x[0],
                lambda: np.full_like(x, rng.choice((0, 1, 127))),
                x.ravel,
                x.tolist,
            ]
        )()


@pytest.mark.parametrize("reader", ["codes", *READERS])
@rounds(60, 1000)
def test_arguments_of_any_shape_and_kind(reader, rng, count):
    refused = 0
    for _ in range(count):
        given = drawn(rng, reader) | dict.fromkeys(OPTIONAL.get(reader, ()))
        for name in rng.sample(list(given), rng.choice((1, 1, 2))):
            is_array = isinstance(given[name], np.ndarray) and rng.random() < 0.8
            given[name] = reshaped(rng, given[name]) if is_array else rng.choice(ODD)
        shown = {name: (it.shape, it.dtype) if isinstance(it, np.ndarray) else it for name, it in given.items()}
        with overriding(device="emulator", note_kernel=lambda build: None), promptly(shown, ()):
            try:
                getattr(PackedWeight, f"from_{reader}")(**given)
            except (TypeError, ValueError) as refusal:
                assert re.search(rf"\b({'|'.join(given)}|A row|The shape)\b", str(refusal)), refusal
                refused += 1
    assert count / 2 < refused < count


def fields(words, axis, order=range(8)):
    nibbles = np.stack([words.view(np.uint32) >> 4 * at & 15 for at in order], axis + 1)
    return nibbles.reshape([-1 if at == axis else length for at, length in enumerate(words.shape)]).astype(np.float64)


def decoded(reader, given):
    """Independently of `as_checkpoint`, and in float64."""
    if reader == "mxfp4":
        codes = np.stack([given["blocks"] & 15, given["blocks"] >> 4], -1).reshape(*given["scales"].shape, 32)
        return (E2M1[codes] * 2.0 ** (given["scales"][..., None] - 127.0)).reshape(len(codes), -1)
    if reader == "compressed_tensors":
        codes, zeros = fields(given["weight_packed"], 1), fields(given["weight_zero_point"], 0)
        return (codes - zeros.repeat(64, 1)) * given["weight_scale"].repeat(64, 1)
    if reader == "awq":
        codes, zeros = (fields(given[it], 1, (0, 4, 1, 5, 2, 6, 3, 7)) for it in ("qweight", "qzeros"))
        return ((codes - zeros.repeat(64, 0)) * given["scales"].repeat(64, 0)).T
    groups = given["g_idx"]
    return ((fields(given["qweight"], 0) - fields(given["qzeros"], 1)[groups]) * given["scales"][groups]).T


@pytest.mark.parametrize("reader", [*map(full, READERS[:-1]), "mxfp4"])
@rounds(3, 15)
def test_arrays_of_any_bits(device, reader, rng, count):
    for _ in range(count):
        given = {name: it.copy() if np.ndim(it) else it for name, it in drawn(rng, reader).items()}
        for array in (it for name, it in given.items() if np.ndim(it) and name not in ("g_idx", "weight_shape")):
            for _ in range(4):
                array.view(np.uint8).flat[rng.randrange(array.nbytes)] = rng.randrange(256)
        if reader == "gptq":  # groups of any sizes, and empty ones
            used = [rng.randrange(len(given["scales"])) for _ in range(3)]
            given["g_idx"][:] = rng.choices(used, (1, 5, 25), k=len(given["g_idx"]))
        with np.errstate(all="ignore"):
            meant = decoded(reader, given).astype(np.float32)
        try:
            weight = getattr(PackedWeight, f"from_{reader}")(**given)
        except ValueError as refusal:
            assert "scale" in str(refusal) and (not np.isfinite(meant).all() or reader == "mxfp4")
            assert reader != "mxfp4" or 255 in given["scales"]
        else:
            np.testing.assert_array_equal(to_host(weight.unpack()), meant)
            if reader == "gptq":
                again = PackedWeight.from_codes(
                    *weight.to_codes(), format="int4", group=weight.group, g_idx=weight.g_idx
                )
                np.testing.assert_array_equal(to_host(again.unpack()), meant)


@pytest.mark.parametrize("dtype", [np.float16, *map(full, (ml_dtypes.bfloat16, np.float32, np.float64))])
@pytest.mark.parametrize("place", [np.array, nbkern.to_device])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_scale_that_is_not_finite_is_refused(device, dtype, place, value):
    """It is a damaged checkpoint's mark, and would spoil a whole row of every product."""
    codes = random_codes((8, 256), scales=dtype)
    codes.scales[7, 1] = value
    with pytest.raises(ValueError, match=rf"scales\[7, 1\] is {value}"):
        PackedWeight.from_codes(codes.codes, place(codes.scales), format="int4", group=128)
