"""A decoded kernel, and launching it."""

import re
import weakref

import numpy as np

from nbkern.emulator.machine.grid import Grid
from nbkern.emulator.memory import POISON, Allocation, Memory
from nbkern.emulator.program import Program
from nbkern.emulator.progress import progress_bar
from nbkern.emulator.text.linker import PARAMETERS_ADDRESS, VARIABLES_ADDRESS
from nbkern.errors import DeviceError
from nbkern.plan.arithmetic import round_up
from nbkern.plan.block import MAX_CLUSTER, MAX_THREADS, WARP
from nbkern.plan.card import Card
from nbkern.plan.names import Names
from nbkern.plan.program import Work

MAX_BLOCKS_PER_SM = 32
WIDEST_LOAD = 16
NO_NAMES, UNKNOWN_WORK = Names(), Work()


class Module:
    """PTX with one entry. It may be launched many times, and from several threads at once."""

    def __init__(self, ptx: str, names: Names = NO_NAMES, cluster: int = 1) -> None:
        """`cluster` is the blocks of one, unless the PTX declares that."""
        self._program, self.names = Program(ptx, cluster), names
        self._variables: weakref.WeakKeyDictionary[Memory, Allocation] = weakref.WeakKeyDictionary()

    def launch(
        self,
        memory: Memory,
        parameters: bytes,
        *,
        blocks: int,
        threads: int,
        shared_bytes: int,
        card: Card,
        seed: int = 0,
        work: Work = UNKNOWN_WORK,
    ) -> None:
        """Runs the kernel to its end, or raises a Fault. `work` only scales the progress bar."""
        program = self._program
        if refusal := self._refusal(len(parameters), blocks, threads, shared_bytes, card):
            raise DeviceError(f"The emulated {card.name} cannot launch {program.name}: {refusal}.")
        variables = self._variables.setdefault(memory, Allocation.holding(VARIABLES_ADDRESS, program.variables, True))
        # The compiler widens a load of the last fields into the padding after them.
        padded = bytes(parameters).ljust(round_up(len(parameters), WIDEST_LOAD), bytes([POISON]))
        own_memory = (Allocation.holding(PARAMETERS_ADDRESS, padded, False), variables)
        resident = self._resident_clusters(threads, shared_bytes, card)
        grid = Grid(program, self.names, memory, own_memory, blocks, threads, shared_bytes, card.sms, resident, seed)
        # Idle lanes compute on garbage, and a GPU has no floating-point traps.
        with np.errstate(all="ignore"), progress_bar(grid, work) as show_progress:
            grid.run(show_progress)

    def _refusal(self, parameter_bytes: int, blocks: int, threads: int, shared_bytes: int, card: Card) -> str | None:
        program = self._program
        if not _runs_on(program.target, card):
            return f"its PTX is for {program.target}, and the card is {card.target}"
        if parameter_bytes != program.parameter_bytes:
            return f"it takes {program.parameter_bytes} bytes of parameters, not {parameter_bytes}"
        most = min(program.directives.get("maxntid", MAX_THREADS), MAX_THREADS, card.threads_per_sm)
        if not 1 <= threads <= most:
            return f"a block must have 1 to {most} threads, not {threads}"
        if threads != program.directives.get("reqntid", threads):
            return f"a block must have {program.directives['reqntid']} threads, not {threads}"
        if not 1 <= blocks < 2**31:
            return f"a grid must have 1 to 2**31 - 1 blocks, not {blocks}"
        if shared_bytes < 0 or program.static_shared_bytes + shared_bytes > card.shared_per_block:
            total = program.static_shared_bytes + shared_bytes
            return f"a block may have 0 to {card.shared_per_block} bytes of shared memory, not {total}"
        if program.cluster_size > (MAX_CLUSTER if card.capability >= (9, 0) else 1):
            return f"the card has no clusters of {program.cluster_size} blocks"
        if blocks % program.cluster_size:
            return f"{blocks} blocks are not a whole number of clusters of {program.cluster_size}"
        if not self._resident_clusters(threads, shared_bytes, card):
            return f"a cluster of {program.cluster_size} blocks does not fit on {card.sms} SMs"
        return None

    def _resident_clusters(self, threads: int, shared_bytes: int, card: Card) -> int:
        reserved = card.shared_per_sm - card.shared_per_block
        shared = max(self._program.static_shared_bytes + shared_bytes + reserved, 1)
        per_sm = min(MAX_BLOCKS_PER_SM, card.threads_per_sm // round_up(threads, WARP), card.shared_per_sm // shared)
        return card.resident_clusters(self._program.cluster_size, per_sm)


def _runs_on(target: str, card: Card) -> bool:
    match = re.fullmatch(r"sm_(\d+)(\d)([af]?)", target)
    if not match:
        return False
    capability = (int(match[1]), int(match[2]))
    return capability == card.capability if match[3] else capability <= card.capability
