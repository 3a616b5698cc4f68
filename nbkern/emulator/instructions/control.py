"""Branches, exits, and instructions that only steer the hardware."""

from nbkern.emulator.faults import Fault
from nbkern.emulator.instructions.decoding import Instruction, Step, do_nothing, instruction
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.lanes import WARP, WARPGROUP
from nbkern.emulator.machine.waits import Wait
from nbkern.emulator.text.operands import Label
from nbkern.plan.arithmetic import round_up
from nbkern.plan.block import REGISTERS_PER_SM


def _label(it: Instruction, index: int) -> Label:
    it.ignore("uni")
    label = it.operands[index]
    if not isinstance(label, Label):
        raise ValueError("its target is not a label")
    return label


@instruction("bra")
def branch(it: Instruction) -> Step:
    target = _label(it, 0).pc
    return lambda crew: (crew.jump if target > crew.pc else crew.loop)(crew.active.bits, target)


@instruction("brx.idx")
def branch_by_index(it: Instruction) -> Step:
    index, targets = it.source(0, "u32"), _label(it, 1).table

    def step(crew: Crew) -> None:
        for choice, bits in crew.active.by_value(index(crew)):
            if choice >= len(targets):
                raise Fault("operand", f"A branch takes entry {choice} of a table of {len(targets)}.")
            crew.jump(bits, targets[choice].pc)

    return step


@instruction("exit")
def leave(it: Instruction) -> Step:
    return lambda crew: crew.exit(crew.active.bits)


@instruction("trap")
def trap(it: Instruction) -> Step:
    def step(crew: Crew) -> None:
        raise Fault("trap", "The kernel trapped: it raised an exception or failed a check of its own.")

    return step


@instruction("nanosleep.u32", "griddepcontrol.wait", "griddepcontrol.launch_dependents", "prefetch", "prefetchu")
def hint(it: Instruction) -> Step:
    """Launches run one after another, and there are no caches."""
    it.space()
    it.ignore("tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal")
    return do_nothing


@instruction("setmaxnreg.inc.sync.aligned.u32", "setmaxnreg.dec.sync.aligned.u32")
def set_register_count(it: Instruction) -> Step:
    """ptxas gives such a kernel all the registers that its bounds allow. A warp can take only what others gave."""
    count, directives = it.constant(0), it.program.directives
    if count % 8 or not 24 <= count <= 256:
        raise ValueError("the count must be a multiple of 8 from 24 to 256")

    def step(crew: Crew) -> None:
        if not crew.gather():
            return
        block, held = crew.block, crew.block.registers_held
        bound = round_up(directives.get("maxntid", crew.grid.threads), WARPGROUP)
        share = REGISTERS_PER_SM // (bound * directives.get("minnctapersm", 1))
        at_launch = min(share, directives.get("maxnreg", 256)) // 8 * 8
        wanted = dict.fromkeys(crew.warps(crew.active.bits), count)

        def shortfall() -> int:
            alive = [warp for warp in range(block.warps) if block.live >> WARP * warp & 2**WARP - 1]
            after = held | wanted
            return WARP * (
                sum(after.get(block.first_warp + warp, at_launch) for warp in alive) - block.warps * at_launch
            )

        if shortfall() <= 0:
            held.update(wanted)
        else:
            wait = Wait(lambda: shortfall() <= 0, lambda: f"for {shortfall()} registers that no other warp gives up")
            crew.park(crew.active.bits, wait, retry=True)

    return step
