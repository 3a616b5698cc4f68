"""The package's own files: where its PTX lies, and a digest of all that a kernel is made from."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent

# The parts that only call kernels. No other part imports them, so editing one leaves every cached kernel valid.
HOST_ONLY = frozenset({"__main__", "cli", "emulator", "experimental", "launch", "ops", "pictures", "runtime", "torch"})


def ptx_folder() -> Path:
    """Inside the package in a wheel; beside it in a checkout, which an editable install runs from too."""
    installed = PACKAGE / "ptx"
    return installed if installed.is_dir() else PACKAGE.parent / "ptx"


def covers(module: str) -> bool:
    """Whether `digest` changes with this module's code."""
    package, _, rest = module.partition(".")
    return package == "nbkern" and rest != "" and rest.partition(".")[0] not in HOST_ONLY


def digest() -> str:
    """The same for the same files, wherever and however they are installed. Reads them and imports none."""
    files = {name: path for name, path in _files(PACKAGE, ".py") if covers("nbkern." + name.replace(os.sep, "."))}
    files |= {f"ptx/{name}": path for name, path in _files(ptx_folder(), ".ptx")}
    total = hashlib.sha256()
    for name, path in sorted(files.items()):
        # An editor's lock file is a dangling link.
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            total.update(name.encode() + b"\0" + hashlib.sha256(file.read()).digest())
    return total.hexdigest()


def _files(root: Path, suffix: str) -> Iterator[tuple[str, str]]:
    """Each one's name below the root, and its path. Every import pays for this, and pathlib is far slower."""
    start = len(str(root)) + 1
    for folder, folders, names in os.walk(root):
        folders[:] = (name for name in folders if name != "__pycache__")
        paths = (folder + os.sep + name for name in names if name.endswith(suffix))
        yield from ((path[start:], path) for path in paths)
