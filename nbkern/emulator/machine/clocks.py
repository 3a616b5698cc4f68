"""Happens-before within a cluster, as vector clocks.

An agent is a warp, or something asynchronous: a warp's cp.async copies, a warp's bulk stores, a warpgroup's wgmmas, or
the TMA loads that complete on one mbarrier. Every access is stamped with its agent's time. Each warp keeps a clock with
an entry per agent, and an access is ordered before the warp's next one if its stamp is less than that entry.
"""

from __future__ import annotations

import numpy as np

# A stamp is time + instruction + thread, so that it compares as a time and still says who made the access.
THREAD_BITS, PC_BITS = 14, 20
THREAD_MASK = 2**THREAD_BITS - 1
TICK = 2 ** (THREAD_BITS + PC_BITS)
NEVER = 2**62  # the time of a TMA load until it lands

Clock = np.ndarray | None


def origin(stamp: int) -> tuple[int, int]:
    """The instruction and the thread of the cluster that made a stamp."""
    return (stamp % TICK) >> THREAD_BITS, stamp & THREAD_MASK


def join(first: Clock, second: Clock) -> Clock:
    """A clock taken before an agent was added is shorter."""
    if first is None or second is None:
        return second if first is None else first
    if first.size == second.size:
        return np.maximum(first, second)
    short, long = sorted((first, second), key=len)
    return np.concatenate([np.maximum(short, long[: short.size]), long[short.size :]])


class Clocks:
    def __init__(self, warps: int) -> None:
        self.warps = warps
        # Where each run of entries starts. Warps and cp.async write through the generic proxy, so they have a second
        # entry each, which says how much of that a proxy fence has passed on to TMA and wgmma.
        self.copies, self.fenced, self.bulk_stores, self.wgmmas = warps, 2 * warps, 4 * warps, 5 * warps
        self.first_mbarrier = 6 * warps
        self.table = np.full((warps, self.first_mbarrier), TICK, np.int64)
        self.loads_used = np.zeros(warps, np.int64)  # by warp: the time before which its loads have surely returned
        self._agents = self.first_mbarrier
        self.has_fenced_memory = False  # until then, a relaxed store has nothing to pass on
        self._issued: dict[int, int] = {}
        self._at_fence: dict[int, np.ndarray] = {}
        self._awaiting_fence: dict[int, Clock] = {}

    def new_agent(self) -> int:
        if self._agents == self.table.shape[1]:
            self.table = np.hstack([self.table, np.full((self.warps, 32), TICK, np.int64)])
        self._agents += 1
        return self._agents - 1

    def issue(self, agent: int) -> int:
        """The time of an asynchronous agent's next operation."""
        self._issued[agent] = self._issued.get(agent, 0) + TICK
        return self._issued[agent]

    def complete(self, warp: int, agent: int, time: int) -> None:
        """The warp has waited for the agent's operations up to this one."""
        self.table[warp, agent] = max(self.table[warp, agent], time + TICK)

    def tick(self, warps: list[int]) -> None:
        """Orders what each warp's threads have done before what any of them does next."""
        for warp in warps:
            self.table[warp, warp] += TICK

    def release(self, warps: list[int], relaxed: bool = False) -> Clock:
        """What the warps pass on. A relaxed operation passes on only what came before their last fence."""
        if relaxed:
            clock = None
            for warp in warps:
                clock = join(clock, self._at_fence.get(warp))
            return clock
        self.tick(warps)
        return self.table[warps[0]].copy() if len(warps) == 1 else self.table[warps].max(axis=0)

    def acquire(self, warps: list[int], clock: Clock, relaxed: bool = False) -> None:
        """A relaxed operation takes effect at the warp's next fence."""
        if clock is None:
            return
        for warp in warps:
            if relaxed:
                self._awaiting_fence[warp] = join(self._awaiting_fence.get(warp), clock)
            else:
                row = self.table[warp, : clock.size]
                np.maximum(row, clock, out=row)

    def fence(self, warps: list[int], only_mbarriers: bool) -> None:
        self.has_fenced_memory |= not only_mbarriers
        self.tick(warps)
        for warp in warps:
            self.acquire([warp], self._awaiting_fence.pop(warp, None))
            self._at_fence[warp] = self.table[warp].copy()

    def use_loads(self, warps: list[int]) -> None:
        """A wgmma with `a` or metadata in registers is taken to need all that its warps have loaded."""
        self.tick(warps)
        self.loads_used[warps] = self.table[warps, warps]

    def proxy_fence(self, warps: list[int]) -> None:
        self.tick(warps)
        for warp in warps:
            self.table[warp, self.fenced : self.bulk_stores] = self.table[warp, : self.fenced]
