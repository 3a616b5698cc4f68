import runpy
import socket
import subprocess
import sys

import pytest
from support.processes import ROOT
from support.pytorch import assert_near, band, plain_attention, random_tensors, torch
from support.ranks import TIMEOUT, on_each_rank, variables_for

EXAMPLE = str(ROOT / "examples" / "ring_attention.py")


def check_ring():
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    *operands, upstream = random_tensors("cpu", torch.float32, *[(2, heads, 6 * size, 16) for heads in (4, 2, 2, 4)])
    own = [it.detach()[:, :, rank::size].clone().requires_grad_() for it in operands]
    exact = [it.detach().double().requires_grad_() for it in operands]
    out, meant = runpy.run_path(EXAMPLE)["ring_attention"](*own), plain_attention(*exact, band(6 * size, 6 * size))
    grads = torch.autograd.grad(out, own, upstream[:, :, rank::size])
    for got, it in zip((out, *grads), (meant, *torch.autograd.grad(meant, exact, upstream.double())), strict=True):
        assert_near(got, it[:, :, rank::size], torch.float32)


@pytest.mark.full
@on_each_rank
def test_on_two_processes(mesh):
    check_ring()


@pytest.mark.full
@on_each_rank
def test_on_four_processes(square):
    check_ring()


@on_each_rank
def test_uneven_shards_are_refused_by_every_process(mesh):
    with pytest.raises(ValueError, match="pad the sequence"):
        runpy.run_path(EXAMPLE)["ring_attention"](*torch.ones(3, 1, 2, 6 - mesh.get_rank(), 16))


@pytest.mark.full
def test_the_example_runs_under_torchrun(device):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    command = [sys.executable, "-m", "torch.distributed.run", *flags, EXAMPLE]
    with subprocess.Popen(command, env=variables_for(device), stdout=subprocess.PIPE, text=True) as launcher:
        try:
            printed = launcher.communicate(timeout=TIMEOUT)[0]
        finally:
            launcher.terminate()  # which ends its workers too, as a kill would not
    assert launcher.returncode == 0
    assert printed.count("agree with attention over the whole sequence") == 2
