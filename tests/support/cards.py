"""A card for each target, and what a kernel compiled for one must satisfy."""

import re
from dataclasses import replace

from nbkern.plan.card import A100, H100, RTX_4090, T4, Card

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
