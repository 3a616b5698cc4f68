"""Failures other than a bad argument (TypeError, ValueError) or a full GPU (MemoryError)."""


class Error(Exception):
    """The base of nbkern's own errors."""


class DeviceError(Error):
    """There is no device that can run the call, or its driver failed."""


class ToolchainError(Error):
    """A part of the compiler is missing or too old."""


class CompileError(Error):
    """A kernel has a mistake."""


class KernelFault(Error):
    """A running kernel hung, raced or reached outside its memory."""
