"""Reduces some axes of an array, in an order that only its layout and the card decide.

A *team* of threads makes one result, or one vector of them, or a part of that for a later launch to finish. The host
picks which bits of a thread's index count a team's members, so that a warp reads neighbours whatever the axes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.kernels.arrays.folds import Fold
from nbkern.kernels.arrays.plan import TEAM_BITS, Operand, Reduce
from nbkern.kernels.arrays.walk import Array, Walk
from nbkern.tile import block_index, int32, int64, minimum, select, sync_block, thread_index, when
from nbkern.tile.experimental import WARP, Divisor, Kernel, Parameter, PlannedBlock, Scalar, elements


@dataclass(frozen=True)
class Teams:
    """A kernel parameter."""

    tiles: Divisor = Divisor()  # the blocks that make one part of all results
    parts: Scalar = Parameter(int32)
    member_bits: Scalar = Parameter(int32)  # how many
    member_shift: Scalar = Parameter(int32)  # and the lowest; those that count teams lie all above or all below


@dataclass(frozen=True)
class Member:
    """A thread's share of the work."""

    plan: Reduce
    sources: tuple[Array, ...]  # the values and, if it resumes, their positions
    reduced: Walk
    place: tuple[Scalar, ...]  # of its result, and then its part
    is_inside: Scalar
    rank: Scalar
    members: Scalar
    apart: Scalar  # threads from one member to the next
    first: Scalar  # vector
    step: Scalar

    @classmethod
    def of(cls, plan: Reduce, sources: tuple[Array, ...], kept: Walk, reduced: Walk, teams: Teams) -> Member:
        part, tile = teams.tiles.divide(block_index())
        thread, members, apart = thread_index(), 1 << teams.member_bits, 1 << teams.member_shift
        team = thread & apart - 1 | thread >> teams.member_shift + teams.member_bits
        index, rank = (tile << TEAM_BITS - teams.member_bits) + team, thread >> teams.member_shift & members - 1
        place, stretch = kept.at(index), members * plan.vectors_for(plan.vec)
        moved = tuple(source.moved(place) for source in sources)
        course = part * stretch + rank, teams.parts * stretch
        return cls(plan, moved, reduced, (*place, part), index < kept.count, rank, members, apart, *course)

    @property
    def end(self) -> Scalar:
        return select(self.is_inside, self.reduced.count, 0)

    @property
    def tail(self) -> Scalar:
        """The first part takes it."""
        has_tail = self.plan.reduced_axes == 1 < self.plan.vec and not self.plan.is_across
        return select(self.is_inside & (self.place[-1] == 0), self.reduced.tail, 0) if has_tail else 0

    def add_vectors(self, fold: Fold, first: Scalar) -> Fold:
        plan, vectors = self.plan, []
        indices = [first + at * self.members for at in range(plan.vectors_for(plan.vec))]
        tests = [True, *(index < self.reduced.count for index in indices[1:])]
        loads = [
            [source.moved(self.reduced.at(index)).load(active) for source in self.sources]
            for index, active in zip(indices, tests, strict=True)
        ]
        for index, active, loaded in zip(indices, tests, loads, strict=True):
            values, *given = (source.unpack(words) for source, words in zip(self.sources, loaded, strict=True))
            places = [index if plan.is_across else index * plan.vec + at for at in range(plan.vec)]
            vectors.append((values, given[0] if given else places, active))
        return fold.add(vectors)

    def add_tail(self, fold: Fold, at: Scalar) -> Fold:
        if self.plan.is_across or self.plan.vec == 1:
            return fold
        element = self.sources[0].moved(self.reduced.at(self.reduced.count)).element(at)
        return fold.add([(element.unpack(element.load(True)), [self.reduced.count * self.plan.vec + at], True)])

    def store(self, fold: Fold, targets: tuple[Any, Any], count: Scalar, origin: Scalar) -> None:
        with when(self.is_inside & (self.rank == 0)):
            values, places = (target and target.moved(self.place) for target in targets)
            fold.store(values, places, count, origin)


def build(plan: Reduce) -> Kernel:
    block = PlannedBlock(plan.block)

    def with_lane(fold: Fold, mask: Scalar) -> Fold:
        return fold.merge(lambda value, *_: elements.exchange(value, mask))

    def post(fold: Fold) -> None:
        for at, entry in enumerate(fold.entries):
            for field, value in enumerate(entry):
                block.scratch(f"held {field}")[at].store_run(thread_index(), (value,))
        sync_block()

    def with_posted(fold: Fold, thread: Scalar) -> Fold:
        return fold.merge(lambda _, at, field: block.scratch(f"held {field}")[at].read(thread, 1)[0])

    def start(sources: tuple[Array, ...], kept: Walk, reduced: Walk, teams: Teams) -> tuple[Member, Fold]:
        return Member.of(plan, sources, kept, reduced, teams), Fold.start(plan)

    def reduce(
        sources: tuple[Array, ...],
        targets: tuple[Any, Any],
        kept: Walk,
        reduced: Walk,
        teams: Teams,
        count: int,
        origin: int,
    ) -> None:
        block.enter()
        member, fold = start(sources, kept, reduced, teams)
        first = member.first
        while first < member.end:
            fold = member.add_vectors(fold, first)
            first += member.step
        first = member.rank
        while first < member.tail:
            fold = member.add_tail(fold, first)
            first += member.members
        apart, span = member.apart, member.apart * member.members
        while apart < minimum(span, WARP):
            fold = with_lane(fold, apart)
            apart *= 2
        if apart < span:
            post(fold)
            if member.rank == 0:
                for further in range(apart, span, apart):
                    fold = with_posted(fold, thread_index() + further)
        member.store(fold, targets, count, origin)

    read = (plan.source, Operand(int64, int64, "strided"))[: 1 + plan.resumes]
    written = plan.values, plan.places
    return Kernel(
        reduce,
        block.plan,
        {
            "sources": tuple(Array.describe(it, plan.vec, plan.kept_axes + plan.reduced_axes) for it in read),
            "targets": tuple(it and Array.describe(it, plan.width, plan.kept_axes + 1) for it in written),
            "kept": Walk.describe(plan.kept_axes),
            "reduced": Walk.describe(plan.reduced_axes),
            "teams": Teams(),
            "count": Parameter(int64),  # of a mean's elements
            "origin": Parameter(int64),  # the position of the first element
        },
    )
