"""Calls that give a tuple: on host arrays, on device arrays, repeated, and through the staging threads."""

import numpy as np
import pytest
from support.arrays import Guarded, place_of
from support.frameworks import WITH_ALLOCATORS, everywhere, framework
from support.products import random_matrices

import nbkern
from nbkern.launch import entry
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import copy, repacked
from nbkern.plan.layout import Layout


def _plan(request):
    a, b = (Layout.contiguous(layout.shape, layout.dtype) for layout in request.inputs)
    program = ProgramBuilder(request, request.out or a, (b, Layout.contiguous(a.shape[::-1], a.dtype)))
    first, second = program.inputs
    copy(program, first, program.result, "copy a")
    copy(program, repacked(program, second, b.dtype, "column", "copy b to scratch"), program.further[0], "copy b")
    copy(program, first.mT, program.further[1], "transpose a")
    return program.finish("portable")


_COPIES = entry.Operation("copies", ("a", "b"), _plan)


def copies(a, b, out=None):
    return entry.run(_COPIES, (a, b), out, (), None)


def assert_copies(results, a, b, kind=np.ndarray, get=np.asarray):
    assert type(results) is tuple
    for got, expected in zip(results, (a, b, a.T), strict=True):
        assert type(got) is kind
        np.testing.assert_array_equal(get(got), expected, strict=True)


@pytest.mark.parametrize("name", everywhere(*WITH_ALLOCATORS))
@pytest.mark.parametrize("gives_out", [False, True])
def test_repeated_calls_give_new_results_the_short_way(device, monkeypatch, name, gives_out):
    arrays, kept = framework(name), []
    for seed in range(3):
        a, b = random_matrices(seed)
        out = arrays.put(np.zeros_like(a)) if gives_out else None
        kept.append((copies(arrays.put(a), arrays.put(b), out), a, b))
        assert (kept[-1][0][0] is out) == gives_out
        if seed == 1 and name != "numba":  # a framework's first call loads its adapter; Numba has no short way
            monkeypatch.setattr(entry, "Call", lambda *_: pytest.fail("the call took the long way"))
    for results, a, b in kept:
        assert_copies(results, a, b, arrays.result_type, arrays.get)


@pytest.mark.parametrize("staged", [False, True])
def test_all_results_are_of_one_kind(device, request, staged):
    if staged:
        request.getfixturevalue("small_buffers")
    a, b = random_matrices()
    assert_copies(copies(a, b), a, b)
    assert_copies(copies(nbkern.to_device(a), b, np.zeros_like(a)), a, b)
    for results in (copies(a, nbkern.to_device(b)), copies(a, b, Guarded(a.shape, a.dtype).array)):
        assert {place_of(result) for result in results} == {device}
        assert_copies(results, a, b, nbkern.DeviceArray, nbkern.to_host)


def test_cpu_tensors_come_back_as_such(device):
    torch = pytest.importorskip("torch")
    a, b = random_matrices()
    assert_copies(copies(torch.from_numpy(a), b), a, b, torch.Tensor, torch.Tensor.numpy)
    assert_copies(copies(a, b, torch.from_numpy(np.zeros_like(a))), a, b, torch.Tensor, torch.Tensor.numpy)


@pytest.mark.parametrize("on_host", [False, True])
def test_further_results_count_against_the_memory_limit(device, on_host):
    a, b = random_matrices(m=64, k=64, n=64)
    operands = (a, b) if on_host else (nbkern.to_device(a), nbkern.to_device(b))
    needed = a.nbytes * (4 + 2 * on_host)
    with nbkern.options(memory_limit=needed):
        assert len(copies(*operands)) == 3
    with nbkern.options(memory_limit=needed - 1), pytest.raises(MemoryError, match=f"needs {needed:,} bytes"):
        copies(*operands)


def test_explain_lists_every_result(device):
    assert "float16 (24, 40), float16 (40, 16), float16 (40, 24)" in str(nbkern.explain(copies, *random_matrices()))
