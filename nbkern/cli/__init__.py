"""The command line. Each command prints its findings and returns the exit status."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import nbkern
from nbkern.cli.demo import demo
from nbkern.cli.info import info
from nbkern.launch import cache
from nbkern.runtime.options import current_options


def main(arguments: Sequence[str] | None = None) -> int:
    command = _parser().parse_args(arguments).run
    try:
        current_options()
    except ValueError as error:  # in an environment variable; from anywhere else it is a bug, and keeps its traceback
        return _fail(error)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            return command()
        except (nbkern.Error, MemoryError) as error:
            return _fail(error)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nbkern", description="GPU kernels in Numba CUDA Python and PTX.")
    parser.add_argument("--version", action="version", version=f"nbkern {nbkern.__version__}")
    commands = parser.add_subparsers(title="commands", required=True)
    commands.add_parser("demo", help="run each operation and check it against NumPy").set_defaults(run=demo)
    commands.add_parser("info", help="show the GPU, the toolchain and the cache").set_defaults(run=info)
    actions = commands.add_parser("cache", help="manage the compiled kernels").add_subparsers(required=True)
    actions.add_parser("clear", help="remove them all, and the tuned choices").set_defaults(run=_clear_cache)
    return parser


def _clear_cache() -> int:
    print(f"Kernels removed from {cache.folder()}: {cache.clear()}")
    return 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _fail(error: Exception) -> int:
    print(f"error: {error}", file=sys.stderr)
    return 1
