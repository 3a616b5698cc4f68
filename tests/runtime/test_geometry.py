import itertools
import random

import numpy as np
import pytest

from nbkern.plan import dtypes
from nbkern.plan.layout import Layout
from nbkern.runtime.geometry import alignment_of, meeting_distances, overlaps_itself, uploaded_layout
from nbkern.runtime.operands import adopt
from nbkern.runtime.transfers import packed_bytes

CUBE = np.arange(2 * 3 * 4, dtype=np.int16).reshape(2, 3, 4)


def bytes_of(layout):
    starts = (np.dot(index, layout.strides) for index in itertools.product(*map(range, layout.shape)))
    return [int(start) + byte for start in starts for byte in range(layout.dtype.itemsize)]


def random_layout(generator):
    rank = generator.randint(0, 3)
    shape = tuple(generator.randint(0, 4) for _ in range(rank))
    return Layout(shape, tuple(generator.randint(-12, 12) for _ in range(rank)), dtypes.float16)


def test_self_overlap_is_decided_exactly():
    generator = random.Random(0)
    layouts = [random_layout(generator) for _ in range(2000)]
    expected = [len(set(bytes_of(layout))) < len(bytes_of(layout)) for layout in layouts]
    assert [overlaps_itself(layout) for layout in layouts] == expected
    assert 200 < sum(expected) < 1800


def test_huge_ordinary_layouts_do_not_overlap():
    assert not overlaps_itself(Layout((70_000, 50_000, 3), (2, 140_016, -(2**40)), dtypes.float16))


def test_spans_meet_when_their_extents_share_a_byte():
    generator = random.Random(1)
    for _ in range(2000):
        first, second, distance = random_layout(generator), random_layout(generator), generator.randint(-30, 30)
        mine, theirs = bytes_of(first), [byte + distance for byte in bytes_of(second)]
        expected = bool(mine and theirs) and min(mine) <= max(theirs) and min(theirs) <= max(mine)
        assert (distance in range(*meeting_distances(first, second))) == expected


def test_alignment_stops_at_sixteen():
    assert [alignment_of(address) for address in (0, 1, 6, 12, 24, 48, 4096)] == [16, 1, 2, 4, 8, 16, 16]


@pytest.mark.parametrize(
    ("values", "strides", "is_copied"),
    [
        (CUBE, (24, 8, 2), False),
        (CUBE.transpose(2, 0, 1), (2, 24, 8), False),
        (np.broadcast_to(CUBE[0].T, (5, 4, 3)), (0, 2, 8), False),
        (CUBE[:, None], (24, 24, 8, 2), False),
        (CUBE[:, ::-1, ::2], (12, 4, 2), True),
        (CUBE[0, :, 1:].T, (2, 6), True),
        (CUBE.astype(">i2"), (24, 8, 2), True),
        (CUBE[0, 0, 1, ...], (), False),
    ],
)
def test_host_arrays_go_up_dense_in_their_own_order(values, strides, is_copied):
    layout = uploaded_layout(adopt(values, "a").layout)
    packed = packed_bytes(values, layout)
    assert (layout.strides, layout.byte_swapped, layout.alignment) == (strides, False, 16)
    assert packed.size == layout.span[1]
    assert np.shares_memory(packed, values) != is_copied
    np.testing.assert_array_equal(np.ndarray(layout.shape, np.int16, packed, 0, layout.strides), values)
