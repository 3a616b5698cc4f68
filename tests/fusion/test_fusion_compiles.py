"""At a model's sizes, ptxas finds nothing to slow the fused kernels, and they fit cards with little shared memory."""

import pytest
from support.cards import RTX_3090, RTX_5090, assert_compiles_cleanly, unfilled
from support.fusion_functions import scaled_relu

import nbkern
from nbkern.plan.card import H100, T4

pytestmark = pytest.mark.full


def own_epilogue(a, b, shift, gain, skip):
    return nbkern.matmul(a, b, epilogue=scaled_relu(shift=shift, gain=gain, skip=skip, floor=0.0))


def gelu_layer(x, weight, bias):
    return nbkern.linear(x, weight, bias, activation="gelu_tanh")


@nbkern.prologue
def normalized(x, scale: nbkern.PerRow, gain: nbkern.PerColumn):
    return x * scale * gain


def decoding_layer(x, weight, scale, gain, config):
    return nbkern.matmul(x, weight.T, prologue=normalized(scale=scale, gain=gain), config=config)


CALLS = {
    gelu_layer: [(32768, 768), (3072, 768), (3072,)],
    own_epilogue: [(4096, 4096), (4096, 4096), (4096,), (4096,), (4096, 4096)],
    nbkern.gated_linear: [(8192, 1024), (4096, 1024), (4096, 1024)],
    nbkern.gemm_layernorm_gemm: [(32768, 768), (768, 768), (768,), (768,), (768, 3072)],
    nbkern.gemm_softmax: [(16384, 128), (128, 4096)],
}


@pytest.mark.parametrize("card", [H100, RTX_3090], ids=lambda card: card.target)
@pytest.mark.parametrize("columns", [16, 32])
@pytest.mark.parametrize("swap", [True, False], ids=["rewritten", "in registers"])
def test_a_prologue_on_narrow_tiles(card, columns, swap):
    arrays = [(columns, 4096), (14336, 4096), (columns,), (4096,)]
    config = nbkern.GemmConfig(tile=(64, columns), swap=swap)
    assert_compiles_cleanly(card, lambda: decoding_layer(*(unfilled(it, "bfloat16") for it in arrays), config))


def compile_for(card, function):
    def call():
        return function(*(unfilled(shape, "bfloat16") for shape in CALLS[function]))

    # ptxas parks a few registers outside the main loop, and more where a user's products may not be fused.
    assert_compiles_cleanly(card, call, spare_bytes=36 if (card, function) == (H100, own_epilogue) else 8)


@pytest.mark.parametrize("function", CALLS)
def test_on_hopper(function):
    compile_for(H100, function)


@pytest.mark.parametrize(("m", "n", "k"), [(16384, 256, 128), (3496, 1024, 352), (32768, 1024, 2048)])
def test_a_softmax_on_the_widest_tiles(m, n, k):
    def call():
        return nbkern.gemm_softmax(unfilled((m, k), "bfloat16"), unfilled((k, n), "bfloat16"))

    assert_compiles_cleanly(H100, call, spare_bytes=8)


@pytest.mark.parametrize("card", [T4, RTX_3090, RTX_5090], ids=lambda card: card.target)
def test_on_other_cards(card):
    compile_for(card, own_epilogue)
