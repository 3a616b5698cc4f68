"""Where and how calls run: `options(...)` first, then the environment, then the defaults."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
import os
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from nbkern.plan.arithmetic import is_integer
from nbkern.plan.card import CARDS, H100, Card

DEVICES = ("auto", "gpu", "emulator")
ARCHS = ("auto", "sm90", "sm80", "portable")
DEFAULT_TIME_LIMIT = 60.0  # seconds


class Overrides(NamedTuple):
    """What the enclosing `with` blocks have set. A tuple, because every call hashes it."""

    device: str | None = None
    arch: str | None = None
    debug: bool | None = None
    card: Card | None = None
    sms: int | None = None
    seed: int | None = None
    time_limit: float | None = None
    memory_limit: int | None = None
    tune: bool | None = None
    plan_only: bool = False
    check_only: bool = False  # a call then stops after its planner, and compiles nothing
    note_kernel: Callable[[Any], None] | None = None  # calls then give it their kernels, and launch none
    recording: Any = None  # of a capture, which then takes the calls' launches


@dataclasses.dataclass(frozen=True)
class Options:
    device: str  # one of DEVICES
    ordinal: int | None  # of the GPU, if the options name one
    arch: str
    debug: bool
    card: Card  # the emulator's
    sms: int | None
    seed: int
    time_limit: float
    memory_limit: int | None
    tune: bool
    plan_only: bool
    check_only: bool
    note_kernel: Callable[[Any], None] | None
    recording: Any

    def check_memory(self, needed: int) -> None:
        if self.memory_limit is not None and needed > self.memory_limit:
            raise too_little_memory(needed, self.memory_limit)


class MemoryLimitError(MemoryError):
    """Unlike a full GPU, it is known before anything is allocated or run."""


def too_little_memory(needed: int, limit: int) -> MemoryError:
    return MemoryLimitError(f"This call needs {needed:,} bytes of device memory, and memory_limit is {limit:,}.")


_overrides = ContextVar("nbkern.options", default=Overrides())  # noqa: B039  (immutable)
current_overrides = _overrides.get
# Asking os.environ for a name that is not set raises and catches KeyError, and so is far slower than its dict.
_raw_variable: Callable[[bytes], bytes | None] = getattr(os.environb, "_data", os.environb).get


def options(
    *,
    device: str | None = None,
    arch: str | None = None,
    debug: bool | None = None,
    card: Card | str | None = None,
    sms: int | None = None,
    seed: int | None = None,
    time_limit: float | None = None,
    memory_limit: int | None = None,
    tune: bool | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Sets where and how calls run inside a `with` block, for this thread or task.

    Blocks nest, and None keeps the enclosing value. A block overrides an environment variable, which is read at each
    call. A GPU ignores `card`, `seed` and `time_limit`.

    Args:
        device: "auto", "gpu", "emulator", or one GPU of several by its number, as in "gpu:1". By default
            `NBKERN_DEVICE`, or else "auto".
        arch: The highest path allowed, which is "sm90", "sm80", "portable" or "auto". By default `NBKERN_ARCH`, or else
            "auto".
        debug: Whether kernels' waits time out and each launch is waited for, so that a hang raises an error.
        card: The GPU that the emulator stands for, which is "H100" (the default), "A100", "RTX 4090" or "T4".
        sms: The most SMs that a call is planned for, to leave the rest to other kernels. It bounds the grid of a tiled
            product, while repacking and dot products still spread over the card. On the emulator, it is the card's
            number of SMs.
        seed: Picks the order in which the emulator runs warps and copies. By default 0.
        time_limit: The emulator refuses a call that it expects to take more seconds than this, and `inf` lifts the
            limit. By default `NBKERN_TIME_LIMIT`, or else 60.
        memory_limit: The most bytes of device memory that one call allocates, for copies of host arrays, scratch and a
            new result. Arrays that are there already do not count, nor does an allocator's rounding. A call that cannot
            keep to it raises `MemoryError`.
        tune: Whether to time the best few kernels for each class of sizes on this GPU, once, and keep the winner in the
            cache. A call stays untuned if its host arrays go through the device in panels, or if the timing would not
            fit in memory: it takes twice the L2's size, a copy of the results, and scratch. A `config` still holds, and
            only its unset fields are tuned. Graph captures, `debug` and `nbkern.explain` time nothing and use the known
            winners, and `nbkern.precompile` only compiles the candidates.
    """
    for name, flag in (("debug", debug), ("tune", tune)):
        if flag is not None and not isinstance(flag, bool):
            raise ValueError(f"{name} is {flag!r}; it must be True or False.")
    changes = {
        "device": None if device is None else _device(device, "device"),
        "arch": None if arch is None else _one_of(ARCHS, arch, "arch"),
        "debug": debug,
        "tune": tune,
        "card": card if card is None or isinstance(card, Card) else CARDS[_one_of(tuple(CARDS), card, "card")],
        "sms": None if sms is None else _integer_from(1, sms, "sms"),
        "seed": None if seed is None else _integer_from(0, seed, "seed"),
        "time_limit": None if time_limit is None else _seconds(time_limit, "time_limit"),
        "memory_limit": None if memory_limit is None else _integer_from(1, memory_limit, "memory_limit"),
    }
    return overriding(**{name: value for name, value in changes.items() if value is not None})


@contextlib.contextmanager
def overriding(**changes: Any) -> Iterator[None]:
    token = _overrides.set(_overrides.get()._replace(**changes))
    try:
        yield
    finally:
        _overrides.reset(token)


def options_key() -> tuple[Any, ...]:
    """A cheap value that differs whenever `current_options()` could."""
    return (
        _overrides.get(),
        _raw_variable(b"NBKERN_DEVICE"),
        _raw_variable(b"NBKERN_ARCH"),
        _raw_variable(b"NBKERN_TIME_LIMIT"),
    )


def current_options() -> Options:
    chosen, *raw = options_key()
    # The cache would keep a capture's memory alive, or the kernels that a rehearsal has noted.
    return (_resolved.__wrapped__ if chosen.recording or chosen.note_kernel else _resolved)(chosen, *raw)


@functools.lru_cache(64)
def _resolved(chosen: Overrides, *raw: bytes | None) -> Options:
    device, arch, time_limit = (os.fsdecode(value) if value else None for value in raw)
    card = chosen.card or H100
    device, _, ordinal = (chosen.device or _device(device or "auto", "NBKERN_DEVICE")).partition(":")
    return Options(
        device=device,
        ordinal=int(ordinal) if ordinal else None,
        arch=chosen.arch or _one_of(ARCHS, arch or "auto", "NBKERN_ARCH"),
        debug=bool(chosen.debug),
        card=dataclasses.replace(card, sms=chosen.sms) if chosen.sms else card,
        sms=chosen.sms,
        seed=chosen.seed or 0,
        time_limit=chosen.time_limit or (_parse_time_limit(time_limit) if time_limit else DEFAULT_TIME_LIMIT),
        memory_limit=chosen.memory_limit,
        tune=bool(chosen.tune),
        plan_only=chosen.plan_only,
        check_only=chosen.check_only,
        note_kernel=chosen.note_kernel,
        recording=chosen.recording,
    )


def _device(value: object, name: str) -> str:
    if not isinstance(value, str) or not (value in DEVICES or re.fullmatch("gpu:[0-9]{1,9}", value)):
        choices = ", ".join(map(repr, DEVICES))
        raise ValueError(f"{name} is {value!r}; it must be one of {choices}, or a GPU's number as in 'gpu:1'.")
    return value


def _one_of(choices: tuple[str, ...], value: object, name: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}.")
    return value


def _integer_from(least: int, value: Any, name: str) -> int:
    if not is_integer(value, least):
        raise ValueError(f"{name} is {value!r}; it must be an integer, {least} or more.")
    return int(value)


def _seconds(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"{name} is {value!r}; it must be a positive number of seconds, or inf for no limit.")
    return float(value)


def _parse_time_limit(text: str) -> float:
    value: float | str = text
    with contextlib.suppress(ValueError):
        value = float(text)
    return _seconds(value, "NBKERN_TIME_LIMIT")
