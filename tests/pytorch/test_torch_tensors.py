"""The plain functions and users' kernels keep PyTorch's rules for a tensor's memory."""

import pytest
from support.pytorch import torch

import nbkern
import nbkern.torch as nt
from nbkern import tile
from nbkern.runtime.operands.base import GLANCES


@nbkern.kernel(tile.Block(warps=1))
def double(x: tile.Input(tile.float32), out: tile.Output(tile.float32)):
    row, column = tile.block_index(), tile.thread_index()
    out[row, column] = 2 * x[row, column]


def by_matmul(x, out):
    nbkern.matmul(x, 2 * torch.eye(8, device=out.device), out)


def by_kernel(x, out):
    double[8](x, out)


VIEWS = {
    "whole": lambda place: torch.ones(8, 8, device=place),
    "at an offset": lambda place: torch.ones(3, 8, 8, device=place)[2],
    "with gaps": lambda place: torch.ones(8, 16, device=place)[:, :8],
}


def end_of(view):
    return (view.storage_offset() + 7 * view.stride(0) + 8) * 4


@pytest.mark.parametrize("call", [by_matmul, by_kernel])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("at", [0, 1], ids=["input", "output"])
def test_storage_that_was_freed_or_shrunk_is_refused(place, call, view, at):
    for size in (0, 256 - 4, end_of(view(place)) - 4):
        tensors = [view(place), view(place)]
        call(*tensors)  # so that the next may take the short way
        assert (tensors[1] == 2).all()
        tensors = [view(place), view(place)]
        tensors[at].untyped_storage().resize_(size)
        with pytest.raises(ValueError, match=f"^{'out' if at else '[ax]'} needs .* which has {size}: that was freed"):
            call(*tensors)
        assert (tensors[1 - at] == 1).all()
    tensors[at].untyped_storage().resize_(end_of(tensors[at]))
    tensors[0].fill_(3)
    call(*tensors)
    assert (tensors[1] == 6).all()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_repeated_call_sees_that_storage_has_shrunk(view):
    glance, tensor = GLANCES[torch.Tensor], view("cpu")
    signature, _ = glance(tensor)
    assert glance(view("cpu"))[0] == signature
    for size in (end_of(tensor) - 4, min(256, end_of(tensor) - 4), 0):
        tensor.untyped_storage().resize_(size)
        assert glance(tensor)[0] != signature


def test_the_adapter_and_the_copies_refuse_freed_storage_too(place):
    x, freed = VIEWS["whole"](place), VIEWS["at an offset"](place).requires_grad_()
    nt.matmul(x, freed)
    freed.untyped_storage().resize_(0)
    calls = [lambda: nt.matmul(x, freed), lambda: nbkern.to_host(freed.detach()), lambda: nbkern.to_device(freed.data)]
    for call in calls:
        with pytest.raises(ValueError, match="that was freed"):
            call()


@pytest.mark.parametrize("call", [by_matmul, by_kernel])
def test_an_inference_tensor_is_written_only_in_inference_mode(place, call):
    with torch.inference_mode():
        x, out = torch.ones(8, 8, device=place), torch.zeros(8, 8, device=place)
        for _ in range(2):
            call(x, out)
    assert (out == 2).all()
    with pytest.raises(ValueError, match="inference tensor"):
        call(3 * x, out)
    assert (out == 2).all()
    call(out, ordinary := torch.zeros(8, 8, device=place))
    assert (ordinary == 4).all()


@pytest.mark.parametrize("call", [by_matmul, by_kernel])
def test_autograd_notices_that_a_saved_tensor_was_written_and_not_that_one_was_read(place, call):
    for _ in range(3):  # a repeat takes the short way
        x, out = torch.ones(8, 8, device=place), torch.ones(8, 8, device=place)
        weight = torch.ones(8, 8, device=place, requires_grad=True)
        of_input, of_output = (weight * x).sum(), (weight * out).sum()
        call(x, out)
        of_input.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            of_output.backward()


def test_a_cpu_tensor_that_went_in_or_came_out_can_grow(device):
    x, out, written, copied = (torch.ones(8, 8) for _ in range(4))
    result = nbkern.matmul(x, x)
    nbkern.matmul(x, x, out)
    by_kernel(x, written)
    nbkern.to_device(copied)
    for tensor, value in [(x, 1), (result, 8), (out, 8), (written, 2), (copied, 1)]:
        assert (tensor.resize_(100, 8)[:8] == value).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_view_that_to_host_gives_keeps_its_memory_in_place(dtype):
    x = torch.ones(8, 8, dtype=dtype)
    view = nbkern.to_host(x.T)
    with pytest.raises(RuntimeError, match="not resizable"):
        x.untyped_storage().resize_(0)
    x[0, 1] = 5
    assert view[1, 0] == 5
