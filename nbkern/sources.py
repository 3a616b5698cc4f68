"""The package's own files: where its PTX lies, and a digest of all that a kernel is made from."""

import hashlib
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
    python = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    files = {name: path for name, path in python.items() if covers("nbkern." + name.replace("/", "."))}
    ptx = ptx_folder()
    files |= {f"ptx/{path.relative_to(ptx).as_posix()}": path for path in ptx.rglob("*.ptx")}
    total = hashlib.sha256()
    for name, path in sorted(files.items()):
        if path.is_file():  # an editor's lock file is a dangling link
            total.update(name.encode() + b"\0" + hashlib.sha256(path.read_bytes()).digest())
    return total.hexdigest()
