"""How long work will take, and the limit on that."""

from collections.abc import Iterable

from nbkern.emulator.faults import TooMuchWork
from nbkern.plan.program import Work

# Rates a second, on one core with every check on.
TENSOR_MULTIPLY_ADDS = 5e8
WARP_MULTIPLY_ADDS = 5e7
SCALAR_MULTIPLY_ADDS = 6e6
BYTES_BY_TMA, BYTES_BY_THREADS = 2e7, 5e6


def estimate_seconds(work: Work) -> float:
    return (
        work.tensor_multiply_adds / TENSOR_MULTIPLY_ADDS
        + work.warp_multiply_adds / WARP_MULTIPLY_ADDS
        + work.scalar_multiply_adds / SCALAR_MULTIPLY_ADDS
        + work.bytes_moved / (BYTES_BY_TMA if work.tensor_multiply_adds else BYTES_BY_THREADS)
    )


def check_time_limit(launches: Iterable[Work], time_limit: float) -> None:
    """Refuse a call whose launches would together take more than `time_limit` seconds."""
    seconds = sum(map(estimate_seconds, launches))
    if seconds > time_limit:
        raise TooMuchWork(
            f"This call would take about {_duration(seconds)} on the emulator, which runs GPU code on the CPU, and the "
            f"limit is {_duration(time_limit)}. Use a GPU or smaller arrays, or lift the limit with "
            "nbkern.options(time_limit=seconds) or NBKERN_TIME_LIMIT=seconds."
        )


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.3g} s"
