"""The instructions, a module per family.

To add one, write a decoder in its family's module and mark it with `@instruction`. The decoder takes the modifiers that
it understands and returns the step that runs the instruction; any modifier left over makes the instruction unknown.

Add a case to tests/emulator/ too. Tests of correct PTX also run under `pytest --gpu`, which holds them to the hardware.
"""

from nbkern.emulator.instructions import (  # noqa: F401 (importing a family registers it)
    atomics,
    barriers,
    bits,
    compare,
    control,
    convert,
    cp_async,
    floating,
    integer,
    loads,
    matrix,
    mbarrier,
    moves,
    tma,
    warp,
    wgmma,
)
from nbkern.emulator.instructions.decoding import decode

__all__ = ["decode"]
