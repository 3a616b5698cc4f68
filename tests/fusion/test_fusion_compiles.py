"""At a model's sizes, ptxas finds nothing to slow the fused kernels, and they fit cards with little shared memory."""

import pytest
from support.arrays import uninitialised
from support.cards import RTX_3090, RTX_5090, assert_clean
from support.fusion_functions import scaled_relu

import nbkern
from nbkern.launch import cache
from nbkern.plan.card import H100, T4
from nbkern.plan.dtypes import bfloat16
from nbkern.plan.layout import Layout

pytestmark = pytest.mark.full


def own_epilogue(a, b, shift, gain, skip):
    return nbkern.matmul(a, b, epilogue=scaled_relu(shift=shift, gain=gain, skip=skip, floor=0.0))


def gelu_layer(x, weight, bias):
    return nbkern.linear(x, weight, bias, activation="gelu_tanh")


CALLS = {
    gelu_layer: [(32768, 768), (3072, 768), (3072,)],
    own_epilogue: [(4096, 4096), (4096, 4096), (4096,), (4096,), (4096, 4096)],
    nbkern.gated_linear: [(8192, 1024), (4096, 1024), (4096, 1024)],
    nbkern.gemm_layernorm_gemm: [(32768, 768), (768, 768), (768,), (768,), (768, 3072)],
    nbkern.gemm_softmax: [(16384, 128), (128, 4096)],
}


@pytest.fixture
def assert_compiles_cleanly(monkeypatch):
    images, get_image = [], cache.get_image
    monkeypatch.setattr(cache, "get_image", lambda *key: images.append(get_image(*key)) or images[-1])

    def compile_for(card, function):
        with nbkern.options(device="emulator", card=card):
            arrays = (uninitialised(it, Layout.contiguous(it, bfloat16).strides, "bfloat16") for it in CALLS[function])
            assert nbkern.explain(function, *arrays).path == card.highest_path("auto")
        assert images
        for image in images:
            assert_clean(image, card, spare_bytes=8)  # ptxas parks up to two registers outside the main loop

    return compile_for


@pytest.mark.parametrize("function", CALLS)
def test_on_hopper(assert_compiles_cleanly, function):
    assert_compiles_cleanly(H100, function)


@pytest.mark.parametrize("card", [T4, RTX_3090, RTX_5090], ids=lambda card: card.target)
def test_on_other_cards(assert_compiles_cleanly, card):
    assert_compiles_cleanly(card, own_epilogue)
