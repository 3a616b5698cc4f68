"""Instructions that pass values between the threads of a warp."""

from collections.abc import Callable

import numpy as np

from nbkern.emulator.faults import Fault
from nbkern.emulator.instructions.decoding import Instruction, Step, instruction
from nbkern.emulator.machine.crew import Crew
from nbkern.emulator.machine.lanes import WARP, per_lane

_LANE_BITS = np.uint32(1) << np.arange(WARP, dtype=np.uint32)
REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def require_membership(crew: Crew, members: np.ndarray) -> None:
    if len(members) > 1 or members[0] != 2**WARP - 1:
        outside = crew.active.mask & (members >> crew.lane_numbers % WARP & 1 == 0)
        if outside.any():
            raise Fault("operand", "A thread is not in its own member mask.", lane=int(outside.argmax()))


def _collective(it: Instruction, act: Callable[[Crew, np.ndarray], None]) -> Step:
    """The last operand is the member mask. `act` gets, for each thread, the members that are there."""
    read = it.source(-1, "b32")

    def step(crew: Crew) -> None:
        members = read(crew)
        require_membership(crew, members)
        if crew.gather(members):
            crew.clocks.tick(crew.warps(crew.active.bits))
            act(crew, crew.active.words.repeat(WARP) & members)

    return step


def _warp_mates(crew: Crew, values: np.ndarray) -> np.ndarray:
    """For each thread, a row of its warp's values."""
    return per_lane(values, crew.width).reshape(-1, WARP).repeat(WARP, axis=0)


def _as_word(flags: np.ndarray) -> np.ndarray:
    return np.packbits(flags, bitorder="little").view(np.uint32)


@instruction("shfl.sync")
def shuffle(it: Instruction) -> Step:
    mode, type = it.required("up", "down", "bfly", "idx"), it.required("b32")
    value, *in_range = it.vector(0)
    write, write_in_range = it.writer(value, type), it.writer(in_range[0] if in_range else None, "pred")
    source, amount, bounds = it.source(1, type), it.source(2, "s32"), it.source(3, "s32")

    def act(crew: Crew, members: np.ndarray) -> None:
        lane, b, c = crew.lane_numbers % WARP, amount(crew) & 31, bounds(crew)
        segment = c >> 8 & 31
        limit = lane & segment | c & 31 & ~segment
        if mode == "up":
            other = lane - b
        else:
            other = lane + b if mode == "down" else lane ^ b if mode == "bfly" else lane & segment | b & ~segment
        valid = other >= limit if mode == "up" else other <= limit
        other = np.where(valid, other, lane)
        values = per_lane(source(crew), crew.width)[crew.lane_numbers - lane + other]
        is_there = members >> other & 1
        write(crew, np.where(is_there, values, np.uint32(2**32 - 1)))  # else poison
        write_in_range(crew, valid)

    return _collective(it, act)


@instruction("vote.sync")
def vote(it: Instruction) -> Step:
    outcomes: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
        "ballot": lambda yes, members: yes,
        "all": lambda yes, members: yes == members,
        "any": lambda yes, members: yes != 0,
        "uni": lambda yes, members: (yes == 0) | (yes == members),
    }
    outcome, write, read = outcomes[it.required(*outcomes)], it.target(0, it.type()), it.source(1, "pred")

    def act(crew: Crew, members: np.ndarray) -> None:
        write(crew, outcome(_as_word(per_lane(read(crew), crew.width)).repeat(WARP) & members, members))

    return _collective(it, act)


@instruction("redux.sync", types=("s32", "u32", "b32"))
def reduce(it: Instruction) -> Step:
    name, type = it.required(*REDUCTIONS), it.type()
    write, read = it.target(0, type), it.source(1, type)

    def act(crew: Crew, members: np.ndarray) -> None:
        mates = _warp_mates(crew, read(crew))
        limits = np.iinfo(mates.dtype)
        neutral = {"min": limits.max, "max": limits.min, "and": limits.max}.get(name, 0)
        counted = members[:, None] & _LANE_BITS != 0
        write(crew, REDUCTIONS[name].reduce(mates, axis=1, dtype=mates.dtype, where=counted, initial=neutral))

    return _collective(it, act)


@instruction("match.any.sync")
def match_any(it: Instruction) -> Step:
    write, read = it.target(0, "b32"), it.source(1, it.required("b32", "b64"))

    def act(crew: Crew, members: np.ndarray) -> None:
        write(crew, _as_word(_warp_mates(crew, read(crew)) == read(crew)[:, None]) & members)

    return _collective(it, act)


@instruction("elect.sync")
def elect(it: Instruction) -> Step:
    lane, chosen = it.vector(0, 2)
    write_lane, write_chosen = it.writer(lane, "u32"), it.writer(chosen, "pred")

    def act(crew: Crew, members: np.ndarray) -> None:
        lowest = np.bitwise_count(~members & members - 1).astype(np.uint32)
        write_lane(crew, lowest)
        write_chosen(crew, lowest == crew.lane_numbers % WARP)

    return _collective(it, act)


@instruction("activemask.b32")
def active_mask(it: Instruction) -> Step:
    write = it.target(0, "b32")
    return lambda crew: write(crew, crew.active.words.repeat(WARP))
