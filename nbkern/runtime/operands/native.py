"""nbkern's own DeviceArray."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

from nbkern.runtime.device import Device
from nbkern.runtime.device_array import DeviceArray
from nbkern.runtime.operands.base import FORMS, GLANCES, IN_ORDER, DeviceOperand, plain_form
from nbkern.runtime.streams import DEFAULT_STREAM


class NativeOperand(DeviceOperand):
    def __init__(self, array: DeviceArray, name: str) -> None:
        self.array, self.name = array, name
        self.layout, self.address, self.ordinal = array._layout, array._address, array._allocation.device.ordinal

    def memory_owner(self) -> object:
        return self.array._allocation

    def used_on(self, device: Device, stream: int, writes: bool) -> contextlib.AbstractContextManager[None]:
        is_at_home = stream == DEFAULT_STREAM and not self.array._allocation.is_away
        return IN_ORDER if is_at_home else self._in_turn(stream, writes)

    @contextlib.contextmanager
    def _in_turn(self, stream: int, writes: bool) -> Iterator[None]:
        self.array._allocation.before_use(stream, writes)
        try:
            yield
        finally:
            self.array._allocation.after_use(stream, writes)


def _glance(array: DeviceArray) -> tuple[Hashable, int]:
    if array._allocation.is_away:
        raise LookupError("the array has work on another stream")
    return array._signature, array._address


GLANCES[DeviceArray], FORMS[DeviceArray] = _glance, plain_form
