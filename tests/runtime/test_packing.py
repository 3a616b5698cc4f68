import dataclasses
import struct

import numpy as np
import pytest

from nbkern.launch.occupancy import occupancy_of
from nbkern.launch.packing import pack
from nbkern.plan import dtypes
from nbkern.plan.card import H100, T4
from nbkern.plan.image import POINTER, TENSOR_MAP, KernelImage, KernelSpec, ParameterSlot
from nbkern.plan.names import Names
from nbkern.plan.program import Launch, Pointer, TensorMap, table_argument

IMAGE = KernelImage("kernel", "sm_90a", "", b"", "", 32, 128, 1, 0, False, (), 256, Names())


def packed(slots, arguments, blocks=2, **changes):
    image = dataclasses.replace(IMAGE, parameters=tuple(ParameterSlot(*slot) for slot in slots), **changes)
    return pack(Launch(KernelSpec("unused:unused"), blocks, arguments, "a test"), image, H100)


def test_fields_go_by_dotted_name_and_extras_are_ignored():
    tensor_map = TensorMap(Pointer(1), dtypes.float16, (64,), (), (64,), 0)
    slots = [("a", TENSOR_MAP, 0), ("c.base", POINTER, 128), ("c.size.rows", "int32", 136), ("alpha", "float32", 140)]
    arguments = {
        "a": tensor_map,
        "c": {"base": Pointer(0, 6), "size": {"rows": -5, "unread": 1}},
        "alpha": 0.5,
        "z": "",
    }
    launch = packed(slots, arguments)
    assert launch.parameters == bytes(136) + struct.pack("<if", -5, 0.5) + bytes(112)
    assert (launch.pointers, launch.tensor_maps) == (((128, Pointer(0, 6)),), ((0, tensor_map),))


def test_a_table_is_packed_by_columns():
    slots = [("t.columns.at", POINTER, 0, 3), ("t.columns.size.rows", "int32", 24, 3)]
    rows = [{"at": Pointer(at), "size": {"rows": 7 + at}} for at in range(4)]
    launch = packed(slots, {"t": table_argument(rows[:2])})
    assert launch.parameters[24:36] == struct.pack("<3i", 7, 8, 0)
    assert launch.pointers == ((0, Pointer(0)), (8, Pointer(1)))
    with pytest.raises(ValueError, match="has room for 3 rows, not 4"):
        packed(slots, {"t": table_argument(rows)})
    with pytest.raises(ValueError, match="has type int32, which cannot hold"):
        packed(slots, {"t": table_argument([{"at": Pointer(0), "size": {"rows": 2**31}}])})


@pytest.mark.parametrize(
    ("kind", "value", "form"),
    [
        ("int32", 2**31 - 1, "i"),
        ("int32", np.int64(-(2**31)), "i"),
        ("uint32", 2**32 - 1, "I"),
        ("int64", -(2**63), "q"),
        ("uint64", 2**64 - 1, "Q"),
        ("bool", True, "?"),
        ("float32", 0.1, "f"),
        ("float32", -np.inf, "f"),
        ("float32", 2**24, "f"),
        ("float16", 65504.0, "e"),
    ],
)
def test_a_number_that_fits_is_stored(kind, value, form):
    assert packed([("n", kind, 0)], {"n": value}).parameters.startswith(struct.pack("<" + form, value))


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("int32", 2**31),
        ("int32", np.int64(2**31)),
        ("uint32", -1),
        ("uint32", np.int32(-1)),
        ("int64", 2**63),
        ("bool", 2),
        ("float32", 1e39),
        ("float32", 2**24 + 1),
        ("float64", 10**400),
        ("bfloat16", 1e39),
    ],
)
def test_a_number_that_does_not_fit_is_refused(kind, value):
    with pytest.raises(ValueError, match=f"kernel's parameter n has type {kind}, which cannot hold"):
        packed([("n", kind, 0)], {"n": value})


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("int32", {"n": 1.0}),
        ("float32", {"n": 1j}),
        ("int64", {"n": Pointer(0)}),
        (POINTER, {"n": 4096}),
        (TENSOR_MAP, {"n": Pointer(0)}),
        ("int32", {"m": 1}),
    ],
)
def test_a_missing_or_mistyped_argument_is_named(kind, arguments):
    with pytest.raises(TypeError, match="kernel's parameter n "):
        packed([("n", kind, 0)], arguments)


@pytest.mark.parametrize("blocks", [0, 3, 2**31, 2.0])
def test_blocks_come_in_whole_clusters(blocks):
    with pytest.raises(ValueError, match="cannot run as"):
        packed([], {}, blocks, cluster=2)


def test_shared_memory_must_fit_the_card():
    packed([], {}, shared_bytes=H100.shared_per_block)
    with pytest.raises(ValueError, match="bytes of shared memory"):
        packed([], {}, shared_bytes=H100.shared_per_block + 1)


@pytest.mark.parametrize(
    ("card", "threads", "registers", "shared", "blocks", "limit"),
    [
        (H100, 256, 16, 0, 8, "threads"),
        (H100, 32, 16, 0, 32, "block slots"),
        (H100, 128, 65, 0, 7, "registers"),
        (H100, 128, 32, 113 * 1024, 2, "shared memory"),
        (H100, 128, 32, 113 * 1024 + 1, 1, "shared memory"),
        (T4, 32, 16, 0, 16, "block slots"),
    ],
)
def test_occupancy(card, threads, registers, shared, blocks, limit):
    found = occupancy_of(dataclasses.replace(IMAGE, threads=threads, registers=registers, shared_bytes=shared), card)
    assert (found.blocks_per_sm, found.limited_by) == (blocks, (limit,))
    assert found.fraction == blocks * threads / card.threads_per_sm
