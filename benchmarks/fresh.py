"""Calls a function in a new interpreter, for what a process that has already worked cannot show."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def command(function: str, *arguments: Any) -> list[str]:
    """To be run in ROOT. The function is "package.module.name", and its arguments and result travel as JSON."""
    return [sys.executable, "-m", "benchmarks.fresh", function, json.dumps(arguments)]


def call(function: str, *arguments: Any, kernel_cache: str) -> Any:
    """The interpreter keeps its bytecode, since a package that pip has installed has that."""
    variables = {**os.environ, "NBKERN_CACHE_DIR": kernel_cache, "PYTHONDONTWRITEBYTECODE": ""}
    printed = subprocess.check_output(command(function, *arguments), cwd=ROOT, env=variables, text=True)
    return json.loads(printed.splitlines()[-1])


if __name__ == "__main__":
    module, _, name = sys.argv[1].rpartition(".")
    print(json.dumps(getattr(importlib.import_module(module), name)(*json.loads(sys.argv[2]))))
