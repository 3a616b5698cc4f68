"""Compiles in the background the kernels that other sizes would take, once a process has missed two of them.

No call waits for this, or chooses a kernel by it: it only fills the cache on disk.
"""

from __future__ import annotations

from threading import Thread

from nbkern.launch.cache import Build
from nbkern.launch.memo import Memo
from nbkern.runtime.cores import cores_for_compiling

_FEWEST_CORES = 4  # with fewer, none is likely to be idle
_MOST_AT_WORK = 4  # families; each holds a fork until its turn

_missed: Memo[bool] = Memo(64)  # by family
_at_work: dict[frozenset[Build], Thread] = {}


def note_miss(missed: Build) -> None:
    global _at_work
    if missed.spec.siblings is None:
        return
    builds = dict.fromkeys(missed._replace(spec=spec) for spec in missed.spec.siblings())
    if not _missed.get(family := frozenset(builds)):
        _missed.put(family, True)
        return
    _at_work = {its: work for its, work in _at_work.copy().items() if work.is_alive()}
    cores = cores_for_compiling(outlives_call=True)
    if cores >= _FEWEST_CORES and family not in _at_work and len(_at_work) < _MOST_AT_WORK:
        from nbkern.launch.cache.workers import compile_in_background  # slow to import

        if work := compile_in_background([build for build in builds if build != missed], cores - 1):
            _at_work[family] = work
