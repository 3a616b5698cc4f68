"""Ctrl-C, held back to the points at which stopping loses nothing."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")


class Interrupts:
    """Inside the block, SIGINT's handler runs only in `deliver`, in `allowing`, and on leaving.

    Otherwise it could raise between an allocation and the note to free it, or while threads still use that memory.
    With `holds_only_one`, a second Ctrl-C is handled at once, for a block that might never end.
    """

    def __init__(self, holds_only_one: bool = False) -> None:
        self._holds_only_one = holds_only_one
        self._handler: Any = None
        self._pending: tuple[int, FrameType | None] | None = None
        self._is_allowed = False
        self._process = os.getpid()  # a child that another thread forks meanwhile never leaves the block

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._handler = signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            self.deliver()

    def deliver(self) -> None:
        if pending := self._pending:
            self._pending = None
            self._handler(*pending)

    def allowing(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls a function that may be slow, and is safe to stop."""
        try:
            self._is_allowed = True
            self.deliver()
            return function(*arguments)
        finally:
            self._is_allowed = False

    def _note(self, number: int, frame: FrameType | None) -> None:
        is_insisted_on = self._holds_only_one and self._pending is not None
        self._pending = number, frame
        if self._is_allowed or is_insisted_on or os.getpid() != self._process:
            self._is_allowed = False  # a second one must not break into the cleaning up
            self.deliver()
