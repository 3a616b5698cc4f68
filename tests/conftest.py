"""One test body serves the GPU and the emulator: `pytest` runs it on the emulator, and `pytest --gpu` on the GPU."""

import gc
import os
import signal

import pytest

import nbkern
from nbkern.runtime.devices import list_gpus

FEW_SMS = 4  # so that at small sizes each block takes several tiles

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # else JAX takes most of the GPU from other workers
os.environ.setdefault("NBKERN_COMPILE_CORES", "2")  # so that nothing is compiled in the background
pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run kernels on the GPU, and the tests marked gpu")
    parser.addoption("--full", action="store_true", help="run the tests marked full too")


def pytest_configure(config):
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # as in a shell's background job; some tests press Ctrl-C
        signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "gpu: makes sense only on hardware; selected by --gpu")
    config.addinivalue_line("markers", "full: too slow for every run; selected by --full")
    if config.getoption("--gpu"):
        try:
            absence = list_gpus().absence
        except nbkern.Error as error:
            raise pytest.UsageError(f"--gpu needs a working GPU. {error}") from None
        if absence:
            raise pytest.UsageError(f"--gpu needs a GPU, but {absence}.")


def pytest_collection_modifyitems(config, items):
    unwanted = [marker for marker in ("gpu", "full") if not config.getoption(f"--{marker}")]
    dropped = {item: None for item in items if any(map(item.get_closest_marker, unwanted))}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """What earlier modules left alive is mostly libraries and kernels, which each collection would walk for seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def traces_must_work(monkeypatch):
    """A planner that cannot be traced only makes new sizes slow, so nothing else would show it."""

    def fail(plans, reason):
        raise reason

    monkeypatch.setattr("nbkern.launch.plans.Plans._give_up", fail)


@pytest.fixture
def device(request):
    """Makes calls in the test's thread run on the device that the command line chose, and gives its name.

    A test marked `gpu` gets the whole card.
    """
    name = "gpu" if request.config.getoption("--gpu") else "emulator"
    with nbkern.options(device=name, sms=None if request.node.get_closest_marker("gpu") else FEW_SMS):
        yield name


@pytest.fixture
def nothing_is_loaded(device, monkeypatch):
    monkeypatch.setattr("nbkern.launch.plans.load", lambda *_: pytest.fail("the call was accepted"))
