"""The names that reports give to a block's threads, shared memory and barriers."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RoleName:
    name: str
    first_thread: int
    threads: int


@dataclass(frozen=True)
class RegionName:
    """Bytes of dynamic shared memory: a tile in one stage of a pipeline, or scratch (no pipeline, no stage)."""

    name: str
    offset: int
    size: int
    pipeline: str | None = None
    stage: int | None = None


@dataclass(frozen=True)
class MbarrierName:
    """One end of one stage. Consumers wait on `full` and the producer on `empty`."""

    offset: int
    pipeline: str
    stage: int
    end: Literal["full", "empty"]


@dataclass(frozen=True)
class BarrierName:
    number: int
    name: str


@dataclass(frozen=True)
class Names:
    """Offsets count from the start of dynamic shared memory."""

    roles: tuple[RoleName, ...] = ()
    regions: tuple[RegionName, ...] = ()
    mbarriers: tuple[MbarrierName, ...] = ()
    barriers: tuple[BarrierName, ...] = ()

    def role_of(self, thread: int) -> str | None:
        return next((r.name for r in self.roles if 0 <= thread - r.first_thread < r.threads), None)

    def region_at(self, offset: int) -> RegionName | None:
        return next((r for r in self.regions if 0 <= offset - r.offset < r.size), None)

    def mbarrier_at(self, offset: int) -> MbarrierName | None:
        return next((b for b in self.mbarriers if b.offset == offset), None)
