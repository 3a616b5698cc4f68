"""Compiled kernels by content: in memory, then on disk, and only then from the compiler. A hit imports no Numba.

The key is made of the content of the package's PTX and of the Python that kernels are built from (`nbkern.sources`);
the versions of numba, numba-cuda, llvmlite, NVVM and ptxas; the plan, the target, `debug`, and Numba's variables for
optimisation, bounds checks and debug information; and a user's code, with its line numbers and all that it reads. It
holds no path.

Threads that want the same kernel compile it once. An entry is written whole or not at all, and a damaged one is known
by its checksum and replaced. A kernel is not kept if a value that it reads changes while it compiles.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import logging  # noqa: F401  (see the hooks for a fork)
import os
import pkgutil
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nbkern import sources, toolchain
from nbkern.errors import Error
from nbkern.launch.cache.entries import decode, encode
from nbkern.launch.cache.snapshot import Snapshot
from nbkern.launch.memo import Memo, recall
from nbkern.plan.image import KernelImage, KernelSpec
from nbkern.runtime.interrupts import Interrupts

MAX_IN_MEMORY = 256  # kernels
MAX_DISK_BYTES = 2**30

_FORMAT = 1  # of keys and entries, whose code is not in the digest
_NUMBA_SWITCHES = ("NUMBA_OPT", "NUMBA_BOUNDSCHECK", "NUMBA_DEBUGINFO", "NUMBA_CUDA_DEBUGINFO")  # they change code
_SOURCES = sources.digest()  # taken now, while the files are those that this process has imported

_memory: OrderedDict[bytes, KernelImage] = OrderedDict()
_snapshots: Memo[tuple[tuple[Any, ...], list[Snapshot]]] = Memo(MAX_IN_MEMORY)
_memory_lock = threading.Lock()
_compile_lock = threading.RLock()  # Numba compiles one kernel at a time anyway
_warned = False

# A fork waits for another thread's compiling, or the child would find these locks, and Numba's, taken for ever.
# Later hooks run first, so a fork takes the compiler's lock before this module's other one, and before logging's.
for _lock in (_memory_lock, _compile_lock):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Build(NamedTuple):
    """What `get_image` takes."""

    spec: KernelSpec
    target: str
    debug: bool


def get_image(
    spec: KernelSpec, target: str, debug: bool = False, on_miss: Callable[[Build], None] | None = None
) -> KernelImage:
    """Ctrl-C waits for the kernel, because a Numba that is stopped while it sets itself up never works again."""
    with Interrupts(holds_only_one=True):
        if image := _find(snapshot := _snapshot(spec), target, debug):
            return image
        if on_miss and snapshot.fingerprint:  # or it could never be on disk
            on_miss(Build(spec, target, debug))
        return _find_or_compile(spec, target, debug)


def key_if_missing(spec: KernelSpec, target: str, debug: bool) -> bytes | None:
    """None if `get_image` would not compile."""
    snapshot = _snapshot(spec)
    return None if _find(snapshot, target, debug) else _key(snapshot, target, debug)


def lasting_key(spec: KernelSpec, target: str) -> bytes | None:
    """The same in every process, or None for a kernel that cannot be on disk."""
    snapshot = _snapshot(spec)
    return _key(snapshot, target, False) if snapshot.fingerprint else None


def keeper(spec: KernelSpec, target: str, debug: bool) -> Callable[[KernelImage], object]:
    """Takes the image that a fork made from now on, in case that could not put it on disk."""
    snapshot = _snapshot(spec)

    def keep(image: KernelImage) -> None:
        if snapshot.holds():
            _remember(key := _key(snapshot, target, debug), image)
            if not _load(key):
                _save_if_lasting(snapshot, key, image)

    return keep


def leave_warning_to_parent() -> None:
    """Or each worker would say that the cache cannot be written."""
    global _warned
    _warned = True


def load_compiler() -> None:
    with Interrupts(holds_only_one=True), _compile_lock, _without_collecting():
        from nbkern.compiler.numba_setup import load_numba

        load_numba()


def _find_or_compile(spec: KernelSpec, target: str, debug: bool) -> KernelImage:
    with _compile_lock, _without_collecting():
        snapshot = _snapshot(spec, afresh=True)  # the key must be of what the compiler is about to read
        if image := _find(snapshot, target, debug):  # made by another thread or process while this one waited
            return image
        image, key = _compile(spec, target, debug), _key(snapshot, target, debug)
        if not snapshot.held_while_compiling():  # it may be made of old values and new ones
            return image
        image = _remember(key, image)
    _save_if_lasting(snapshot, key, image)
    return image


def _save_if_lasting(snapshot: Snapshot, key: bytes, image: KernelImage) -> None:
    # After an edit, the kernel may be made of newer files than its key says.
    if snapshot.fingerprint and sources.digest() == _SOURCES:
        _save(key, image)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """A compile makes so many objects that the collector would walk all of the program's again and again."""
    with contextlib.ExitStack() as afterwards:
        if gc.isenabled():
            afterwards.callback(gc.enable)
        gc.disable()
        yield


def _find(snapshot: Snapshot, target: str, debug: bool) -> KernelImage | None:
    key = _key(snapshot, target, debug)
    image = _recall(key) or (_load(key) if snapshot.fingerprint else None)
    return image and _remember(key, image)


def folder() -> Path:
    if chosen := os.environ.get("NBKERN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    # With no home, "~" stays as it is and would become a folder in the working directory.
    return Path(base if os.path.isabs(base) else "/nonexistent", "nbkern")


def count() -> int:
    """The kernels on disk. Raises OSError if the folder cannot be read."""
    return len(_store()) if folder().exists() else 0


def clear() -> int:
    """Removes every kernel and tuned choice, and no other file. Returns how many kernels were on disk."""
    from nbkern.launch.cache import winners  # which builds on this module

    with _memory_lock:
        _memory.clear()
    try:
        if removed := count():
            _store().clear()
        winners.clear()
    except OSError as error:
        raise Error(
            f"The cache in {folder()} could not be cleared ({error.strerror}): check its permissions."
        ) from error
    return removed


def _key(snapshot: Snapshot, target: str, debug: bool) -> bytes:
    switches = [os.environ.get(name) for name in _NUMBA_SWITCHES]
    parts = (_FORMAT, _SOURCES, toolchain.identity(), switches, target, bool(debug), snapshot.version)
    return hashlib.sha256(repr(parts).encode()).digest()


def _snapshot(spec: KernelSpec, afresh: bool = False) -> Snapshot:
    """The package's own plans are immutable, so theirs is kept while a user's function in one does not change."""
    if not (isinstance(spec.builder, str) and sources.covers(spec.builder.partition(":")[0])):
        builder = pkgutil.resolve_name(spec.builder) if isinstance(spec.builder, str) else spec.builder
        return Snapshot((builder, spec.settings))
    kept: list[Snapshot] = recall(_snapshots, spec, spec.settings, list)
    if not kept or not kept[0].holds() or (afresh and kept[0].fingerprint):
        kept[:] = [Snapshot((spec.builder, spec.settings))]
    return kept[0]


def _compile(spec: KernelSpec, target: str, debug: bool) -> KernelImage:
    toolchain.check(target)
    from nbkern.compiler import compile_kernel

    builder = pkgutil.resolve_name(spec.builder) if isinstance(spec.builder, str) else spec.builder
    return compile_kernel(builder(*spec.settings), target, debug)


def _recall(key: bytes) -> KernelImage | None:
    with _memory_lock:
        return _memory.get(key)


def _remember(key: bytes, image: KernelImage) -> KernelImage:
    with _memory_lock:
        image = _memory.setdefault(key, image)
        _memory.move_to_end(key)
        while len(_memory) > MAX_IN_MEMORY:
            _memory.popitem(last=False)
    return image


def _store(max_bytes: int | None = None) -> Any:
    return store_in(folder(), max_bytes)


def store_in(place: Path, max_bytes: int | None) -> Any:
    """A store with a cap measures every entry as it opens, so only writers ask for one."""
    from cuda.core.utils import FileStreamProgramCache

    return FileStreamProgramCache(place, max_size_bytes=max_bytes)


def _load(key: bytes) -> KernelImage | None:
    try:
        entry = _store()[key]
    except (KeyError, OSError):
        return None
    return decode(key, entry)


def _save(key: bytes, image: KernelImage) -> None:
    global _warned
    try:
        _store(MAX_DISK_BYTES)[key] = encode(key, image)
    except OSError as error:
        if not _warned:
            _warned = True
            warnings.warn(
                f"nbkern cannot keep compiled kernels in {folder()} ({error.strerror}), so each process compiles "
                "them anew: set NBKERN_CACHE_DIR to a writable folder.",
                RuntimeWarning,
                stacklevel=2,
            )
