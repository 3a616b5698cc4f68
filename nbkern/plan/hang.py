"""The report that a kernel compiled for debugging leaves when its waits time out.

It is 32-bit words. The first names the first cluster that timed out, plus one. Then each warp of that cluster has an
entry: the offset of the barrier it waited on plus one, the phase, and the kernel's line.
"""

import re

import numpy as np

from nbkern.plan.block import MAX_CLUSTER, MAX_THREADS, WARP
from nbkern.plan.image import KernelImage
from nbkern.toolchain import source_files

PARAMETER = "hang_report"
PATIENCE_NS = 2_000_000_000
PATIENCE_AFTER_HANG_NS = 20_000_000  # or a grid of many waves would wait for each in turn
ENTRY_WORDS = 3
WARPS = MAX_THREADS // WARP
REPORT_BYTES = 4 * (1 + MAX_CLUSTER * WARPS * ENTRY_WORDS)


def describe(report: bytes, image: KernelImage) -> str | None:
    words = np.frombuffer(report, np.int32)
    if words[0] == 0:
        return None
    first_block = (int(words[0]) - 1) * image.cluster
    lines: dict[str, None] = {}  # ordered and distinct: a role's warps usually wait together
    for index, (barrier, phase, line) in enumerate(words[1:].reshape(-1, ENTRY_WORDS).tolist()):
        name = image.names.mbarrier_at(barrier - 1)
        if name is not None:
            rank, warp = divmod(index, WARPS)
            who = f"block {first_block + rank}, {image.names.role_of(warp * WARP)}"
            what = f"stage {name.stage} of pipeline {name.pipeline!r} to be {name.end} (phase {phase})"
            lines[f"  {who}: waits for {what} at {_place(line, image.ptx)}"] = None
    return "\n".join([f"kernel {image.name} hung, and was stopped after {PATIENCE_NS / 1e9:g} s:", *lines])


def _place(line: int, ptx: str) -> str:
    """The file is the one that has a timed wait on that line."""
    location = re.search(rf"\.loc\s+(\d+) {line} (?:(?!\.loc).)*wait_at_most", ptx, re.DOTALL)
    return f"{source_files(ptx)[int(location[1])]}:{line}" if location else f"line {line}"
