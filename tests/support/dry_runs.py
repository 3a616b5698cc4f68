"""Calls on arrays with no memory, of kernels that are never compiled, to see what would be launched."""

import itertools
from types import SimpleNamespace

import nbkern
from nbkern.launch import loaded, packing
from nbkern.launch.memo import Memo
from nbkern.plan.arithmetic import round_up
from nbkern.plan.dtypes import bfloat16
from nbkern.plan.image import POINTER, TENSOR_MAP, KernelImage, ParameterSlot
from nbkern.plan.layout import Layout
from nbkern.plan.names import Names
from nbkern.plan.program import ALIGNMENT, Pointer
from nbkern.runtime.device_array import array_in
from nbkern.runtime.emulated import EmulatedDevice

TABLES = ("plans._plans", "entry._repeats", "entry._by_form")
_KINDS = {Pointer: POINTER, bool: "bool", int: "int64", float: "float64"}
_places = itertools.count(2**50, 2**44)


def phantom(*shape, dtype=bfloat16):
    allocation = SimpleNamespace(device=EmulatedDevice, is_away=False, before_use=_nothing, after_use=_nothing)
    return array_in(allocation, Layout.contiguous(shape, dtype), next(_places))


def _nothing(*_):
    pass


def _pack_every_argument(launch, spec, card):
    slots, end = [], 0
    for name, value in packing.flatten(launch.arguments):
        if value is not None:
            first, length = (value[0], len(value)) if type(value) is list else (value, 0)
            is_table = name.endswith(("sharers", "first_lines"))  # of bytes, which may set the sign bit
            kind = "uint64" if is_table else _KINDS.get(first.__class__, TENSOR_MAP)
            slots.append(ParameterSlot(name, kind, end, length))
            end += 8 * (length or 1)
    image = spec if isinstance(spec, KernelImage) else None
    image = image or KernelImage(repr(spec), "", "", b"", "", 0, 32, 1, 0, False, tuple(slots), end, Names())
    return packing.pack(launch, image, card)


class DryRuns:
    def __init__(self, monkeypatch):
        self._monkeypatch, self._events, self.long_ways = monkeypatch, [], 0
        perform = nbkern.launch.entry.perform

        def count(call):
            self.long_ways += 1
            return perform(call)

        monkeypatch.setattr("nbkern.launch.entry.perform", count)
        monkeypatch.setattr("nbkern.launch.cache.get_image", lambda spec, *_: spec)
        monkeypatch.setattr(loaded, "pack", _pack_every_argument)
        monkeypatch.setattr(EmulatedDevice, "allocate", self._allocate)
        monkeypatch.setattr(EmulatedDevice, "free", _nothing)
        monkeypatch.setattr(EmulatedDevice, "check_affordable", _nothing)
        monkeypatch.setattr(EmulatedDevice, "launcher", lambda *_: self._launch)
        for table in TABLES:
            monkeypatch.setattr(f"nbkern.launch.{table}", Memo(1024))

    def _allocate(self, size, stream):
        """Buffers follow each other, so it does not show whether they are one allocation or several."""
        self._end += round_up(size, ALIGNMENT)
        return self._end - round_up(size, ALIGNMENT)

    def _launch(self, packed, addresses, stream):
        self._events.append((packed, tuple(addresses), self._end))

    def events_of(self, call):
        """Its launches, and then its results' layouts or its refusal."""
        self._events, self._end = [], 4096
        try:
            results = call()
        except (TypeError, ValueError) as refusal:
            return [*self._events, repr(refusal)]
        made = [it._layout for it in (results if isinstance(results, tuple | list) else [results]) if it is not None]
        for result in results if isinstance(results, tuple | list) else [results]:
            if result is not None and not isinstance(result._allocation, SimpleNamespace):
                result._allocation._is_ours = False  # it may outlive the patches
        return [*self._events, made]

    def events_when_new(self, call):
        """In a process that has made no other call."""
        with self._monkeypatch.context() as patch:
            for table in TABLES:
                patch.setattr(f"nbkern.launch.{table}", Memo(1))
            patch.setattr(self, "long_ways", 0)
            return self.events_of(call)
