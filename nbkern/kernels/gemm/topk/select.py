"""Finds each row's k best scores, in order. Its time does not depend on them.

Each thread of a row's team knows the best of its *stripe*, every team-th score. A round takes the best of those, and
the winner's team, or its warp, then searches that one stripe for its next best. So k is a run-time value.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbkern.kernels.function import ElementFunction, Evaluation
from nbkern.kernels.gemm.topk.candidates import Candidate, Order
from nbkern.kernels.gemm.topk.plan import THREADS, WARPS, Select
from nbkern.kernels.gemm.topk.shortlist import Shortlist
from nbkern.kernels.subtile import Subtile
from nbkern.tile import (
    block_index,
    bool_,
    convert,
    device_function,
    int32,
    lane_index,
    maximum,
    select,
    sync_block,
    thread_index,
    warp_index,
    warp_max,
    warp_sum,
    when,
)
from nbkern.tile.experimental import (
    BATCH_AXES,
    WARP,
    Divisor,
    Kernel,
    Parameter,
    Place,
    PlannedBlock,
    Scalar,
    StridedAccess,
    StridedArray,
    StridedMatrix,
    unravel,
)

Targets = tuple[StridedMatrix, StridedMatrix]  # of a row's values and indices


@dataclass(frozen=True)
class Scores:
    """A kernel parameter. A row of `sums` has some groups of columns side by side, which its row of `groups` names.

    With no `groups`, it has the one group 0.
    """

    function: ElementFunction
    order: Order
    sums: StridedArray
    groups: StridedArray
    group_bits: Scalar = Parameter(int32)  # of a column within its group
    columns: Scalar = Parameter(int32)  # the last group may reach beyond them

    def best(self, so_far: Candidate, row: Place, places: range, first: Scalar, after: Candidate | None) -> Candidate:
        """Among `so_far` and the sums at these places from `first` on, or those of them that come `after` one."""
        for found, exists in self.candidates(row, places, first):
            counts = exists & (after.precedes(found) if after else True)
            so_far = so_far.unless(counts & found.precedes(so_far), found)
        return so_far

    def candidates(self, row: Place, places: range, first: Scalar) -> Iterator[tuple[Candidate, Scalar]]:
        """Each with whether it exists."""
        sums, groups = (array[row.batch].moved(row.row, 0) for array in (self.sums, self.groups))
        sums = sums.with_adjacent_columns().moved(0, first)
        loaded = [(sums.load(0, at), self._column(groups, first + at), at < sums.columns) for at in places]
        for total, column, exists in loaded:
            (scores,) = Evaluation(self.function, row, (0, column)).results([Subtile.vector(0, column, (total,))], {})
            yield Candidate(self.order.rank_of(scores.values[0]), column), exists & (column < self.columns)

    def _column(self, groups: StridedMatrix, place: Scalar) -> Scalar:
        slot = place >> self.group_bits
        return place + (groups.with_adjacent_columns().load(0, slot) - slot << self.group_bits)


def build(plan: Select) -> Kernel:
    block, dtype, team, lanes = PlannedBlock(plan.block), plan.dtype, plan.team, plan.lanes
    at_a_time, has_list = plan.in_flight * team, team > WARP
    shortlist: Any = has_list and Shortlist(*(block.scratch(f"listed {it}") for it in ("ranks", "columns", "count")))

    def scan(scores: Scores, so_far: Candidate, row: Place, first: Scalar) -> Candidate:
        return scores.best(so_far, row, range(0, at_a_time, team), first, None)

    def scan_again(scores: Scores, so_far: Candidate, row: Place, first: Scalar, after: Candidate) -> Candidate:
        return scores.best(so_far, row, range(1), first, after)

    def best_of_team(own: Candidate, turn: Scalar) -> Candidate:
        best = own.best_of(lanes)
        if team <= WARP:
            return best
        ranks, columns = (block.scratch(name)[turn % 2] for name in ("ranks", "columns"))
        with when(lane_index() == 0):
            ranks.store_run(warp_index(), (best.rank,))
            columns.store_run(warp_index(), (best.column,))
        sync_block()
        return Candidate(*ranks.read(lane_index() % WARPS, 1), *columns.read(lane_index() % WARPS, 1)).best_of(WARP)

    def stripe_of(best: Candidate, own: Candidate) -> Scalar:
        """Or -1, in the warps that do not have it."""
        if team <= WARP:  # which divides a group's width
            return best.column % team
        lane = warp_max(select(own.column == best.column, lane_index(), -1))
        return select(lane < 0, -1, warp_index() * WARP + lane)

    def write(scores: Scores, targets: Targets, place: Scalar, found: Candidate) -> None:
        for target, value in zip(targets, (scores.order.score_of(found.rank), found.column), strict=True):
            target.store(0, place, value)

    def enter_all(scores: Scores, row: Place, first: Scalar, bound: Candidate) -> None:
        for found, exists in list(scores.candidates(row, range(0, at_a_time, team), first)):
            shortlist.add(found, exists & ~bound.precedes(found))

    @device_function
    def by_shortlist(scores: Scores, row: Place, own: Candidate, targets: Targets) -> bool:
        """Gives whether the list had room. It has none if the best crowd into few stripes."""
        bound = shortlist.start(own, targets[0].columns)
        for first in range(thread_index(), scores.sums.columns, at_a_time):
            enter_all(scores, row, first, bound)
        length = shortlist.close()
        if thread_index() < length <= THREADS:
            listed = shortlist[thread_index()]
            write(scores, targets, shortlist.place_of(listed, length), listed)
        sync_block()  # for the softmax
        return length <= THREADS

    @device_function
    def by_rounds(scores: Scores, row: Place, own: Candidate, targets: Targets) -> None:
        member, lane, k = thread_index() % team, thread_index() % lanes, targets[0].columns
        for start in range(0, k, lanes):
            kept = own
            for turn in range(min(lanes, k - start)):
                best = best_of_team(own, turn)
                kept, stripe = kept.unless(lane == turn, best), stripe_of(best, own)
                if stripe >= 0:
                    following = Candidate.none(dtype)
                    for first in range(stripe + lane * team, scores.sums.columns, lanes * team):
                        following = scan_again(scores, following, row, first, best)
                    own = own.unless(member == stripe, following.best_of(lanes))
            if member < lanes:
                write(scores, targets, start + lane, kept)

    @device_function
    def normalize(values: StridedMatrix, lane: Scalar) -> None:
        """The softmax of the first row. After rounds, each lane reads only what it wrote."""
        top, total = convert(-math.inf, dtype), convert(0, dtype)
        for place in range(lane, values.columns, lanes):
            top = maximum(top, values.load(0, place))
        top = warp_max(top, lanes)
        for place in range(lane, values.columns, lanes):
            total += math.exp(values.load(0, place) - top)
        total = warp_sum(total, lanes)
        for place in range(lane, values.columns, lanes):
            values.store(0, place, math.exp(values.load(0, place) - top) / total)

    def select_best(
        scores: Scores,
        values: StridedArray,
        indices: StridedArray,
        softmax: bool,
        lists: bool,
        rows: int,
        shape: tuple[Divisor, ...],
    ) -> None:
        block.enter()
        number = block_index() * (THREADS // team) + thread_index() // team
        at, member = unravel(min(number, rows - 1), shape), thread_index() % team
        row, own = Place(at[1:], at[0], 0), Candidate.none(dtype)
        target = row.row if number < rows else indices.rows  # spare teams repeat the last row, and write nothing
        targets = values[row.batch].moved(target, 0), indices[row.batch].moved(target, 0)
        for first in range(member, scores.sums.columns, at_a_time):
            own = scan(scores, own, row, first)
        if not (has_list and lists and by_shortlist(scores, row, own, targets)):
            by_rounds(scores, row, own, targets)
        if softmax and member < lanes:
            normalize(targets[0], member)

    floats, counts = (StridedArray.describe(StridedAccess(it)) for it in (dtype, int32))
    function, order = ElementFunction.describe(plan.function, dtype), Order(dtype, Parameter(dtype.unsigned))
    arrays = {"scores": Scores(function, order, floats, counts), "values": floats, "indices": counts}
    flags = dict.fromkeys(("softmax", "lists"), Parameter(bool_))
    numbers = {"rows": Parameter(int32), "shape": (Divisor(),) * BATCH_AXES}
    return Kernel(select_best, block.plan, {**arrays, **flags, **numbers})
