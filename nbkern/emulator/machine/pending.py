"""Register values that a wgmma has yet to deliver.

The compiler copies accumulators from register to register while their wgmma is in flight, and ptxas removes the copies.
So a `mov` passes these placeholders on, and only an instruction that needs the value finds out whether it is there.
"""

from __future__ import annotations

from typing import Protocol

import numpy as np

from nbkern.emulator.faults import Fault
from nbkern.emulator.machine.lanes import Lanes, lanes_of


class Producer(Protocol):
    in_flight: bool

    def matrix(self) -> np.ndarray: ...

    def registers(self) -> np.ndarray: ...

    def touched(self, verb: str) -> Fault: ...


class Pending:
    __slots__ = ("producer", "row")
    dtype = None

    def __init__(self, producer: Producer, row: int) -> None:
        self.producer, self.row = producer, row

    def view(self, dtype: np.dtype) -> np.ndarray:
        if self.producer.in_flight:
            raise self.producer.touched("reads an accumulator")
        return self.producer.registers()[self.row].view(dtype)


class Blend:
    """Different values in different lanes, at least one of them pending."""

    dtype = None

    def __init__(self, parts: list[tuple[int, np.ndarray | Pending]], width: int) -> None:
        self.parts, self.width = parts, width

    def view(self, dtype: np.dtype) -> np.ndarray:
        return self.combine([value.view(dtype) for _, value in self.parts])

    def combine(self, values: list[np.ndarray]) -> np.ndarray:
        result = values[0]
        for (bits, _), value in zip(self.parts, values, strict=True):
            result = np.where(lanes_of(bits, self.width).mask, value, result)
        return result


Value = np.ndarray | Pending | Blend


def blend(lanes: Lanes, new: Value, old: Value) -> Value:
    """`new` in these lanes and `old` in the others."""
    if isinstance(new, np.ndarray) and isinstance(old, np.ndarray):
        return np.where(lanes.mask, new, old if old.dtype is new.dtype else old.view(new.dtype))
    parts: dict[int, tuple[int, np.ndarray | Pending]] = {}
    for chosen, source in ((lanes.bits, new), (2**lanes.width - 1 - lanes.bits, old)):
        for bits, value in source.parts if isinstance(source, Blend) else [(chosen, source)]:
            if bits & chosen:
                parts[id(value)] = (bits & chosen | parts.get(id(value), (0,))[0], value)
    merged = list(parts.values())
    return merged[0][1] if len(merged) == 1 else Blend(merged, lanes.width)


def eventual(value: Value, dtype: np.dtype) -> np.ndarray:
    """The value as a later wgmma sees it, which needs no wait."""
    if isinstance(value, Pending):
        return value.producer.registers()[value.row].view(dtype)
    if isinstance(value, Blend):
        return value.combine([eventual(part, dtype) for _, part in value.parts])
    return value.view(dtype)
