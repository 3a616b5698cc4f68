"""Watches the processes that compile."""

import time
from pathlib import Path


def assert_die_with(parent, ids):
    """It kills the parent."""
    workers = [Path("/proc", str(int(it)), "stat") for it in ids]
    assert all(map(_is_alive, workers))
    parent.kill()
    deadline = time.monotonic() + 20
    while any(map(_is_alive, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def _is_alive(status):
    try:
        return status.read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
