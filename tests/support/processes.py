"""Scripts in a process of their own, for what happens once per process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run_script(script, **variables):
    """What the script printed. It fails the test unless it ends well."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("NBKERN_DEVICE", "NBKERN_ARCH")}
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**inherited, "PYTHONPATH": paths, **variables},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    assert "Exception ignored" not in done.stderr, done.stderr
    return done.stdout.strip()
