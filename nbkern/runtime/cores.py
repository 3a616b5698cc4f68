"""How many compilers the host has room for."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

VARIABLE = "NBKERN_COMPILE_CORES"
_BYTES_FOR_EACH = 300 * 2**20  # a worker with its ptxas
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def cores_for_compiling(outlives_call: bool = False) -> int:
    """A fork that outlives the call keeps the old copy of each page that this process writes, so that needs room."""
    if chosen := os.environ.get(VARIABLE):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise ValueError(f"{VARIABLE} is {chosen!r}; it must be an integer, 1 or more.")
        return int(chosen)
    cores, free = [float(len(os.sched_getaffinity(0)))], [_sum_of(_PROC / "meminfo", "MemAvailable:") * 1024]
    for group in _cgroups():  # each has the files of version 2, or some of version 1
        match _words(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case quota, period if quota.isdecimal():
                cores.append(int(quota) / int(period))
        for limit in filter(str.isdecimal, _words(group / "memory.max", group / "memory.limit_in_bytes")):
            free.append(int(limit) - _sum_of(group / "memory.stat", "anon", "shmem", "total_rss"))
    resident = sum(map(int, _words(_PROC / "self/statm")[1:2])) * mmap.PAGESIZE
    return max(1, math.floor(min(*cores, (min(free) - resident * outlives_call) / _BYTES_FOR_EACH)))


def _cgroups() -> Iterator[Path]:
    """This process's, and all above them, whose limits hold too."""
    for line in _words(_PROC / "self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":/")
        yield from (_CGROUPS / controllers / it for it in (Path(path), *Path(path).parents))


def _sum_of(table: Path, *names: str) -> int:
    words = _words(table)
    return sum(int(words[words.index(name) + 1]) for name in names if name in words)


def _words(*files: Path) -> list[str]:
    """Of those that can be read."""
    words: list[str] = []
    for file in files:
        with suppress(OSError):
            words += os.fsdecode(file.read_bytes()).split()
    return words
