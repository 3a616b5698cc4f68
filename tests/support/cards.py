"""A card for each target, and what a kernel compiled for one must satisfy."""

import re
from dataclasses import replace

import pytest

import nbkern
from nbkern.launch import cache
from nbkern.plan.card import A100, H100, RTX_4090, T4, Card
from nbkern.plan.layout import Layout
from nbkern.runtime.dtypes import as_dtype
from support.arrays import uninitialised

RTX_3090 = replace(RTX_4090, name="RTX 3090", capability=(8, 6), sms=82)
B200 = Card("B200", (10, 0), 148, 227 * 1024, 228 * 1024, 2048, 126 * 2**20)
RTX_5090 = replace(RTX_4090, name="RTX 5090", capability=(12, 0), sms=170)
CARDS = [T4, A100, RTX_3090, RTX_4090, H100, B200, RTX_5090]


def assert_clean(image, card, spare_bytes=0):
    """ptxas reports lost performance as mere information. `spare_bytes` of stack and spills are allowed."""
    assert "C75" not in image.ptxas_log
    spilled = re.findall(r"(\d+) bytes (?:stack frame|spill)", image.ptxas_log)
    assert max(map(int, spilled)) <= spare_bytes, image.ptxas_log
    static = sum(map(int, re.findall(r"(\d+) bytes smem", image.ptxas_log)))
    assert image.shared_bytes + static <= card.shared_per_block
    assert image.registers * image.threads <= 65536


def unfilled(shape, dtype):
    """A contiguous array on the current device, with nothing uploaded."""
    return uninitialised(shape, Layout.contiguous(shape, as_dtype(dtype, "dtype")).strides, dtype)


def compiled_for(card, call):
    """`explain`'s report, and the image of each kernel that the call would launch on that card."""
    images, get_image = [], cache.get_image
    with pytest.MonkeyPatch.context() as patch, nbkern.options(device="emulator", card=card):
        patch.setattr(cache, "get_image", lambda *key: images.append(get_image(*key)) or images[-1])
        report = nbkern.explain(call)
    assert images
    return report, images


def assert_compiles_cleanly(card, call, spare_bytes=0):
    report, images = compiled_for(card, call)
    assert report.path == card.highest_path("auto")
    for image in images:
        assert_clean(image, card, spare_bytes)
