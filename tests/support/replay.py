"""Calls that can be handed to other processes, to compile their kernels in parallel or to run under a tool.

Such a process imports neither pytest nor a framework.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import nbkern
from nbkern.runtime.device_array import array_in
from nbkern.runtime.devices import choose_device
from nbkern.runtime.options import current_options
from support.arrays import Guarded, uninitialised
from support.packed import Codes, Sparse
from support.processes import environment

STARTING, FINISHED = "starting: ", "finished"


@dataclass(frozen=True)
class Recipe:
    """A call by keywords, whose arrays are NumPy's until they are placed."""

    name: str
    function: Callable
    keywords: dict
    options: dict = field(default_factory=dict)
    layouts: dict = field(default_factory=dict)  # by keyword: one of LAYOUTS or "host". The others are "padded"

    def placed(self, on_host=False, **more):
        def place(name, x):
            layout = self.layouts.get(name, "padded")
            if isinstance(x, Codes | Sparse):
                with nbkern.options(**self.options):
                    return x.packed()
            if not isinstance(x, np.ndarray) or layout == "host":
                return x
            return Guarded.holding(x, layout, on_host=on_host, **more).array

        return {name: place(name, x) for name, x in self.keywords.items()}

    def run(self, placed, **more):
        """Gives a tuple of results."""
        with nbkern.options(**self.options):
            results = self.function(**placed, **more)
        return results if isinstance(results, tuple) else (results,)

    def __str__(self):
        shapes = (f"{name} {x.shape}" for name, x in self.keywords.items() if isinstance(x, np.ndarray))
        return f"{self.name} ({', '.join(shapes)})"


def command_for(folder, job, *arguments):
    """Of a process that calls one of this module's functions."""
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        pickle.dump((job, arguments), file)
    return [sys.executable, "-c", "from support import replay; replay.serve()", file.name]


def serve():
    job, arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
    job(*arguments)
    assert not {"pytest", "torch"} & sys.modules.keys()
    print(FINISHED, flush=True)


def warm(groups, from_host=False):
    """Compiles the recipes' kernels for the current device. Those of a group share most, so one process takes them."""
    card = choose_device(current_options(), {})[0].card
    count = min(len(groups), len(os.sched_getaffinity(0)), 16)

    def compile_share(first):
        recipes = [recipe for group in groups[first::count] for recipe in group]
        command = command_for(folder, compile_for, card, recipes, from_host)
        done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=1200)
        assert done.returncode == 0, done.stderr

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(count) as pool:
        list(pool.map(compile_share, range(count)))


def compile_for(card, recipes, from_host):
    """The emulator stands for the card, so this needs no context on the GPU."""
    with nbkern.options(device="emulator", card=card):
        for recipe in recipes:
            for on_host in {False, from_host}:
                nbkern.explain(recipe.run, recipe.placed(on_host))


def run_each(device, recipes):
    _allocate_exactly()
    with nbkern.options(device=device):
        for recipe in recipes:
            print(STARTING + recipe.name, flush=True)
            for result in recipe.run(recipe.placed(band=0)):
                nbkern.to_host(result)


def overrun(device, recipe):
    """Runs a product whose `a` claims a row more than was allocated, which a check of addresses must find."""
    _allocate_exactly()
    with nbkern.options(device=device):
        placed = recipe.placed(band=0)
        a = placed["a"]
        short = uninitialised((a.shape[0] - 1, a.shape[1]), a.strides, a.dtype)
        nbkern.to_host(*recipe.run(placed | {"a": array_in(short._allocation, a._layout, short._address)}))


def _allocate_exactly():
    """Every array and scratch buffer becomes an allocation of its own, where a pool would lay them side by side."""
    from cuda.bindings import driver as cu

    from nbkern.runtime.driver import check
    from nbkern.runtime.gpu import Gpu

    def free(self, address, stream):
        with self.current():
            check(cu.cuCtxSynchronize())
            check(cu.cuMemFree(address))

    Gpu.allocate = lambda self, size, stream: int(check(cu.cuMemAlloc(size)))
    Gpu.free = free
