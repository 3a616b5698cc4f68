"""A packed weight. Nothing writes it, so it needs no ordering between streams, and goes with any framework's arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable

from nbkern.plan.layout import Layout
from nbkern.runtime.device import Device
from nbkern.runtime.device_array import DeviceArray
from nbkern.runtime.operands.base import FORMS, GLANCES, IN_ORDER, plain_form
from nbkern.runtime.operands.native import NativeOperand


class PackedArray:
    """Its memory must be finished, and exported, so that it outlives the work of every stream."""

    def __init_subclass__(cls) -> None:
        GLANCES[cls], FORMS[cls] = _glance, plain_form

    def _hold(self, memory: DeviceArray, layout: Layout) -> None:
        self._memory, self._layout = memory, layout
        self._signature = layout.shape, layout.strides, layout.dtype.name, memory._allocation.device.ordinal


class PackedOperand(NativeOperand):
    def __init__(self, array: PackedArray, name: str) -> None:
        super().__init__(array._memory, name)
        self.layout = array._layout

    def used_on(self, device: Device, stream: int, writes: bool) -> contextlib.AbstractContextManager[None]:
        return IN_ORDER


def _glance(array: PackedArray) -> tuple[Hashable, int]:
    return array._signature, array._memory._address
