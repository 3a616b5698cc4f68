"""Failures other than a bad argument (TypeError, ValueError) or a full GPU (MemoryError)."""


class Error(Exception):
    """The base class of nbkern's own errors: no usable device, a missing compiler, or a mistake in a kernel.

    A bad argument raises `TypeError` or `ValueError` instead, and a full GPU `MemoryError`. An error that the emulator
    finds in a running kernel has a `kind`, such as "race" or "deadlock": see `docs/debugging.md`.
    """


class DeviceError(Error):
    """There is no device that can run the call, or its driver failed."""


class ToolchainError(Error):
    """A part of the compiler is missing or too old."""


class CompileError(Error):
    """A kernel has a mistake."""


class KernelFault(Error):
    """A running kernel hung, raced or reached outside its memory."""
