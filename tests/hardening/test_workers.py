"""Whatever befalls the processes that compile, or their cache, the calls are right and nothing is left running.

Their deaths with the parent, and Ctrl-C, are in tests/cache/test_precompile.py and test_siblings.py.
"""

import signal
import textwrap

import pytest
from support.processes import run_script

PRELUDE = """
import errno, multiprocessing, os, signal, sys, time, warnings
import numpy as np
import nbkern
from nbkern.launch import cache
from nbkern.launch.cache import workers

parent, compile = os.getpid(), cache._compile
signal.alarm(60)
sets = [(nbkern.to_device(np.arange(3, dtype=it)),) for it in ("int32", "float32", "float64")]
warnings.showwarning = lambda message, *_: os.getpid() == parent and print(str(message)[:35])

def in_workers(action):
    cache._compile = lambda *build: (os.getpid() == parent or action(), compile(*build))[1]

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

def cut_answers_short():
    multiprocessing.connection.Connection._send = lambda self, data: die(os.write(self.fileno(), data[:100]))

def refuse(number):
    def refusing(*_):
        raise OSError(number, os.strerror(number))
    return refusing

def square():
    nbkern.precompile(np.square, sets)
    cache._compile = None
    assert all(nbkern.to_host(np.square(*it)).tolist() == [0, 1, 4] for it in sets)
    assert not any(os.path.exists(f'/proc/{it.pid}') for it in multiprocessing.active_children())
    print("right")
"""
UNKEPT = "nbkern cannot keep compiled kernels"
TROUBLES = {
    "killed while compiling": ("in_workers(die)", []),
    "killed while saving": ("sync = os.fsync; os.fsync = lambda it: sync(it) if os.getpid() == parent else die()", []),
    "killed at its start": ("workers._start = die", []),
    "killed while answering": ("in_workers(cut_answers_short)", []),
    "out of memory": ("in_workers(lambda: bytearray(2**60))", []),
    "no more processes": ("os.fork = refuse(errno.EAGAIN)", []),
    "one more process": (
        "fork = os.fork; os.fork = lambda: (setattr(os, 'fork', refuse(errno.ENOMEM)), fork())[1]",
        [],
    ),
    "no semaphores": ("multiprocessing.context.BaseContext.Lock = refuse(errno.EROFS)", []),
    "no locks on files": ("import fcntl; fcntl.lockf = refuse(errno.ENOLCK)", []),
    "children reaped by the system": ("signal.signal(signal.SIGCHLD, signal.SIG_IGN)", []),
    "a full cache": ("os.fsync = refuse(errno.ENOSPC)", [UNKEPT]),
    "a read-only cache": ("os.environ['NBKERN_CACHE_DIR'] = '/proc/unwritable'", [UNKEPT]),
}


@pytest.fixture
def run_cold(device, tmp_path):
    def run(script, status=0):
        variables = {"NBKERN_DEVICE": device, "NBKERN_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path)}
        return run_script(PRELUDE + textwrap.dedent(script), status, NBKERN_COMPILE_CORES="2", **variables).splitlines()

    return run


@pytest.mark.parametrize(
    "trouble", [pytest.param(it, marks=[] if it == "one more process" else pytest.mark.full) for it in TROUBLES]
)
def test_precompile_still_compiles_all(run_cold, trouble):
    script, warnings = TROUBLES[trouble]
    assert run_cold(f"{script}\nsquare()") == [*warnings, "right"]


@pytest.mark.full
def test_a_parent_that_dies_among_its_workers_leaves_no_lock_and_no_damage(run_cold):
    script = """
        sync = os.fsync
        os.fsync = lambda it: (sync(it), os.kill(parent, signal.SIGKILL), time.sleep(100))
        square()
    """
    assert run_cold(script, -signal.SIGKILL) == []
    assert run_cold("square()") == ["right"]
    assert run_cold("square(); print('numba' in sys.modules)") == ["right", "False"]
