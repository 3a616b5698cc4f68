import os
import subprocess
import sys
import textwrap

import pytest

from nbkern import sources


@pytest.fixture
def python(tmp_path):
    """Starts a script in a new process, in the test's folder and with a cache of its own."""

    def start(script, **variables):
        environment = {
            **os.environ,
            "NBKERN_CACHE_DIR": str(tmp_path / "cache"),
            "PYTHONPATH": str(sources.PACKAGE.parent),
            "PYTHONDONTWRITEBYTECODE": "1",
            **variables,
        }
        command = [sys.executable, "-c", textwrap.dedent(script)]
        return subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True)

    return start


@pytest.fixture
def output_of():
    def wait(process):
        output, _ = process.communicate(timeout=120)
        assert process.returncode == 0
        return output.strip()

    return wait
