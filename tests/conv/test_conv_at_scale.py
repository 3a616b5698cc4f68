"""Layers of real sizes: compiled for every card, and run on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
from support.arrays import uninitialised
from support.cards import CARDS, assert_clean, compiled_for
from support.checking import bfloat16
from support.conv import Layer, assert_close, channels_last, check_backward, check_forward
from support.marks import full

import nbkern
from nbkern.plan.card import H100

LAYERS = {
    "3x3": Layer(32, 256, 256, (14, 14)),
    "strided": Layer(8, 128, 128, (28, 28), 3, 2),
    "stem": Layer(4, 3, 64, (112, 112), 7, 2, 3),
    "odd channels": Layer(16, 40, 136, (28, 28)),
    "3-D": Layer(2, 64, 128, (8, 14, 14)),
    "3-D, odd channels": Layer(2, 40, 136, (8, 14, 14)),
    "groups of 4": Layer(8, 128, 128, (28, 28), groups=32),
    "groups of 16": Layer(8, 512, 512, (14, 14), groups=32),
    "depthwise": Layer(8, 96, 96, (28, 28), 7, 1, 3, groups=96),
}


def unfilled(layer, dtype):
    return [uninitialised(shape, channels_last(shape, dtype), dtype) for shape in layer.shapes]


@pytest.mark.parametrize("card", [it if it is H100 else full(it) for it in CARDS], ids=lambda card: card.name)
@pytest.mark.parametrize("name", [it if it == "odd channels" else full(it) for it in LAYERS])
def test_no_kernel_spills(card, name):
    layer = LAYERS[name]

    def forward():
        x, weight, other = unfilled(layer, np.float16)
        layer.function(
            x, weight, other[0, :, *[0] * len(layer.size)], residual=other, activation="silu", **layer.keywords
        )

    def backward():
        x, weight, grad = unfilled(layer, np.float16)
        nbkern.conv_backward(grad, x, weight, **layer.keywords)

    for call, spare_bytes in ((forward, 8), (backward, 0)):  # a word or two of an epilogue's, outside the main loop
        for image in compiled_for(card, call)[1]:
            assert_clean(image, card, spare_bytes)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [bfloat16, full(np.float32)])
@pytest.mark.parametrize("layout", ["last", "contiguous"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("check", [check_forward, check_backward])
def test_real_layers(device, check, name, layout, dtype):
    check(device, replace(LAYERS[name], images=2), dtype, (layout,) * 3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layer", [Layer(1, 64, 64, (96, 97)), Layer(1, 40, 64, (96, 97)), Layer(1, 64, 64, (96, 97), groups=64)], ids=str
)
def test_more_than_two_to_the_31_elements(device, layer):
    """Only the last image has values, so the gradients are its own."""
    x, weight, grad = layer.drawn()
    images = 2**31 // x.size + 2
    many_x, many_grad = (
        nbkern.zeros((images, *np.moveaxis(it, 1, -1).shape[1:]), np.float16).transpose(0, 3, 1, 2) for it in (x, grad)
    )
    many_x[-1], many_grad[-1] = x[0], grad[0]
    result = layer.function(many_x, weight, **layer.keywords)
    assert_close(
        nbkern.to_host(result[-1:]), layer.forward(x, weight), layer.forward(abs(x), abs(weight)), weight[0].size
    )
    assert not result[:-1].any().item()
    del result
    grad_x, *others = nbkern.conv_backward(many_grad, many_x, weight, **layer.keywords)
    bounds = layer.gradients(grad, x, weight), layer.gradients(abs(grad), abs(x), abs(weight))
    for got, *expected in zip((grad_x[-1:], *others), *bounds, strict=True):
        assert_close(nbkern.to_host(got), *expected, x[0, 0].size)
