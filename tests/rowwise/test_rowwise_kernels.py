"""The row kernels fit every card, serve PyTorch, need no Numba once cached, and are what `nbkern.kernel` takes."""

import textwrap

import numpy as np
import pytest
from support.cards import CARDS, assert_clean, compiled_for
from support.checking import bfloat16, random_array
from support.processes import run_script
from support.rowwise import assert_normalized, assert_possible, assert_turned, tables

import nbkern
from nbkern import tile
from nbkern.kernels.rowwise import norm, plan


def calls(dtype):
    def zeros(*shape):
        return np.zeros(shape, dtype)

    return {
        "rms_norm": lambda: nbkern.rms_norm(zeros(9, 128), zeros(128)),
        "layer_norm": lambda: nbkern.layer_norm(zeros(2, 16384), *zeros(2, 16384), residual=zeros(2, 16384)),
        "rope": lambda: nbkern.rope(zeros(2, 8, 4, 128), *tables(4, 64), np.arange(4)),
        "sample": lambda: nbkern.sample(zeros(2, 4096), seed=0),
    }


@pytest.mark.parametrize("name", calls(bfloat16))
@pytest.mark.parametrize(
    ("card", "dtype"),
    [
        pytest.param(
            card, dtype, id=f"{card.target}-{index}", marks=[pytest.mark.full] * (index or card.name != "H100")
        )
        for card in CARDS
        for index, dtype in enumerate((bfloat16, np.float16, np.float32))
    ],
)
def test_no_spills_and_wide_loads(card, dtype, name):
    for image in compiled_for(card, calls(dtype)[name])[1]:
        assert "ld.global.v4" in image.ptx
        assert_clean(image, card, spare_bytes=8 * ((card.name, name) == ("A100", "layer_norm")))


@pytest.mark.full
@pytest.mark.parametrize("card", ["T4", "A100"])
def test_other_cards(card):
    x, (cos, sin) = random_array(np.random.default_rng(0), (3, 2048), bfloat16), tables(3, 64)
    with nbkern.options(device="emulator", card=card):
        assert_normalized(nbkern.layer_norm, [nbkern.layer_norm(x)], x)
        assert_turned(nbkern.rope(x, cos, sin), x, cos, sin)
        assert_possible(nbkern.sample(x, seed=0, top_k=5, top_p=0.5), x, top_k=5, top_p=0.5)


@pytest.mark.full
def test_tensors_in_and_out(device):
    torch = pytest.importorskip("torch")
    x = torch.randn(3, 64, generator=torch.manual_seed(0)).to("cuda" if device == "gpu" else "cpu")
    torch.testing.assert_close(nbkern.layer_norm(x), torch.nn.functional.layer_norm(x, (64,)))
    torch.testing.assert_close(
        nbkern.rope(x, x.new_zeros(3, 32), x.new_ones(3, 32)), torch.cat([-x[:, 32:], x[:, :32]], 1)
    )
    torch.testing.assert_close(nbkern.sample(x, seed=0, top_k=1), x.argmax(1).int())


def test_a_warm_cache_needs_no_numba(device):
    script = f"""
        import sys, numpy as np, nbkern
        x = np.ones((3, 64), np.float32)
        with nbkern.options(device="{device}"):
            nbkern.layer_norm(x), nbkern.rope(x, x[:, :32], x[:, :32]), nbkern.sample(x, seed=0)
        print("numba" in sys.modules)
    """
    exec(textwrap.dedent(script), {})
    assert run_script(script).split() == ["False"]


def test_the_norm_is_a_kernel_as_users_write_them(device, monkeypatch):
    monkeypatch.setattr(norm, "as_kernel", nbkern.kernel)
    kernel = norm.build(plan.Norm(tile.float32, None, None, False, True, 1, vec=4, team=plan.Team(4, 2)))
    x, out = random_array(np.random.default_rng(0), (9, 24), np.float32), np.empty((2, 9, 24), np.float32)
    kernel[1](x, x, x[0], x[0], 1e-5, 0, *out)
    assert_normalized(nbkern.layer_norm, out[:1], x)
