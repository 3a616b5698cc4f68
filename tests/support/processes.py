"""Scripts in a process of their own, for what happens once per process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def environment(**variables):
    """For a process that imports this checkout and its test support, and inherits no choice of device or path."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("NBKERN_DEVICE", "NBKERN_ARCH")}
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {**inherited, "PYTHONPATH": paths, **variables}


def run_script(script, status=0, **variables):
    """What the script printed. It fails the test unless it ends quietly, with that status."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == status, done.stderr
    assert "Exception ignored" not in done.stderr, done.stderr
    return done.stdout.strip()
