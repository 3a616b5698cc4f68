"""Up to one of a row's candidates for each thread of a block, in shared memory. All find their places at once."""

from __future__ import annotations

from dataclasses import dataclass

from nbkern.kernels.gemm.topk.candidates import Candidate
from nbkern.kernels.gemm.topk.plan import THREADS
from nbkern.tile import convert, device_function, int32, sync_block, thread_index, when
from nbkern.tile.experimental import CHUNK, Scalar, Scratch

_AT_A_TIME = 32
_BOUND = THREADS  # its place, after the list


@dataclass(frozen=True)
class Shortlist:
    ranks: Scratch
    columns: Scratch
    counter: Scratch

    def start(self, own: Candidate, k: Scalar) -> Candidate:
        """Gives the k-th of the threads' own best. None of the row's k best comes after it."""
        self._put(thread_index(), own)
        sync_block()
        with when(self.place_of(own, THREADS) == k - 1):
            self._put(_BOUND, own)
            self.counter[0].store_run(0, (convert(0, int32),))
        sync_block()
        self._put(thread_index(), Candidate.none(own.rank.dtype))
        sync_block()
        return self[_BOUND]

    def add(self, candidate: Candidate, is_wanted: Scalar) -> None:
        """Those for which there is no room are only counted."""
        with when(is_wanted):
            at = self.counter[0].fetch_add(0, 1)
            with when(at < THREADS):
                self._put(at, candidate)

    def close(self) -> Scalar:
        """Gives how many were added."""
        sync_block()
        return self.counter[0].read(0, 1)[0]

    def __getitem__(self, at: Scalar) -> Candidate:
        return Candidate(*self.ranks[0].read(at, 1), *self.columns[0].read(at, 1))

    def place_of(self, candidate: Candidate, length: Scalar) -> Scalar:
        return _place_of(self, candidate, length)

    def count_before(self, candidate: Candidate, first: Scalar) -> Scalar:
        """Among the next few."""
        vec, counts = CHUNK // candidate.rank.dtype.itemsize, []
        for start in range(0, _AT_A_TIME, vec):
            others = map(Candidate, *(it[0].read(first + start, vec) for it in (self.ranks, self.columns)))
            counts.append(sum(convert(other.precedes(candidate), int32) for other in others))
        return sum(counts)

    def _put(self, at: Scalar, candidate: Candidate) -> None:
        self.ranks[0].store_run(at, (candidate.rank,))
        self.columns[0].store_run(at, (candidate.column,))


@device_function
def _place_of(shortlist: Shortlist, candidate: Candidate, length: int) -> Scalar:
    place = convert(0, int32)
    for first in range(0, length, _AT_A_TIME):
        place += shortlist.count_before(candidate, first)
    return place
