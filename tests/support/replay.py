"""Calls that can be handed to other processes, to run under a tool.

Such a process imports neither pytest nor a framework.
"""

import itertools
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np

import nbkern
from nbkern.runtime import cores
from nbkern.runtime.device_array import array_in
from support.arrays import Guarded, uninitialised
from support.packed import Codes, Sparse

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


def warm(recipes, from_host=False):
    """Compiles the recipes' kernels for the current device, on all cores."""
    calls = itertools.product(recipes, {False, from_host})
    with mock.patch.dict(os.environ, {cores.VARIABLE: ""}):
        nbkern.precompile(lambda recipe, on_host: recipe.run(recipe.placed(on_host)), calls)


def run_unclaimed(device, recipes, claims):
    """Processes that share the folder of claims share the recipes, each taking the next when it is free."""
    _allocate_exactly()
    with nbkern.options(device=device):
        for at, recipe in enumerate(recipes):
            try:
                Path(claims, str(at)).touch(exist_ok=False)
            except FileExistsError:
                continue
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
