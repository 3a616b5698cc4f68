"""A kernel decoded into steps, one per instruction."""

import numpy as np

from nbkern.emulator.faults import UnsupportedPtx
from nbkern.emulator.instructions import decode
from nbkern.emulator.memory import POISON
from nbkern.emulator.text.flow import arrange
from nbkern.emulator.text.linker import SHARED_START, Linked
from nbkern.emulator.text.syntax import parse
from nbkern.plan.arithmetic import round_up
from nbkern.toolchain import source_files

_LARGEST_CLUSTER = 16  # that any card has


class Program:
    def __init__(self, ptx: str, cluster: int = 1) -> None:
        source = parse(ptx)
        try:
            linked = Linked(source)
            lines = arrange(linked.items)
        except RecursionError:
            raise UnsupportedPtx("The PTX nests its scopes, calls, loops or brackets too deeply.") from None
        self.name, self.target, self.files = linked.entry.name, source.target, source_files(ptx)
        self.directives = linked.entry.directives
        self.cluster_size = self.directives.get("reqnctapercluster", cluster)
        if not 1 <= self.cluster_size <= _LARGEST_CLUSTER:
            raise UnsupportedPtx(f"The PTX's clusters must have 1 to {_LARGEST_CLUSTER} blocks.")
        self.parameter_bytes, self.variables = linked.parameter_bytes, bytes(linked.variables)
        self.local_bytes, self.local_stride = linked.local_bytes, round_up(linked.local_bytes, 32)
        self.dynamic_shared_start = linked.dynamic_shared.address
        self.static_shared_bytes = self.dynamic_shared_start - SHARED_START
        poison = {bits: np.full(bits // 8, POISON, np.uint8).view(f"u{bits // 8}") for bits in (8, 16, 32, 64)}
        poison[1] = np.ones(1, bool)
        self.fresh_registers = [poison[bits] for bits in linked.register_bits]
        self.statements = [line.statement for line in lines]
        # Decoding an instruction may change these two.
        self.has_wgmma = False
        self.narrowest_shared_store = 16
        self.steps = [decode(line, self) for line in lines]
