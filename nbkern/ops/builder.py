"""Collects a program's scratch buffers, launches and reasons."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from nbkern.ops.outer_axes import OuterAxes
from nbkern.plan.arithmetic import MAX_COUNT, round_up
from nbkern.plan.dtypes import DType
from nbkern.plan.image import KernelSpec, Siblings
from nbkern.plan.layout import Layout
from nbkern.plan.program import Launch, Pointer, Program, Request, Work
from nbkern.plan.strided import array_argument
from nbkern.plan.tiles import CHUNK, Major
from nbkern.plan.traced import least, most
from nbkern.plan.view import View

Part = TypeVar("Part")


class ProgramBuilder:
    def __init__(
        self, request: Request, result: Layout | None, further: Sequence[Layout] = (), keeps_strides: bool = False
    ) -> None:
        """New results are contiguous, unless it `keeps_strides`, which must leave no gaps. `out` stands for the first.

        An operation that only writes its inputs in place has None.
        """
        given = (result, *further) if result else ()
        results = [it if keeps_strides else Layout.contiguous(it.shape, it.dtype) for it in given]
        if request.out:
            _check_out(request.out, results[0])
            results[0] = request.out
        self.card, self.tuning = request.card, request.tuning
        views = [View(Pointer(index), layout) for index, layout in enumerate((*request.inputs, *results))]
        self.inputs, self.results = views[: len(request.inputs)], views[len(request.inputs) :]
        self.named, self.further = dict(zip(request.names, self.inputs, strict=False)), self.results[1:]
        self.reasons: list[str] = []
        self._scratch: list[int] = []
        self._taken: list[int] = []  # places in `_scratch`, in the order in which they were handed out
        self._spare: list[int] = []
        self._launches: list[Launch] = []
        self._memory_limit, self._new_results = request.memory_limit, results[bool(request.out) :]

    @property
    def result(self) -> View:
        return self.results[0]

    def is_out(self, view: View) -> bool:
        """Whether it lies in the caller's `out`."""
        return len(self._new_results) < len(self.results) and view.pointer.buffer == self.result.pointer.buffer

    def buffer(self, size: int) -> Pointer:
        if self._spare:
            self._spare.sort(key=self._scratch.__getitem__)
            place = next((it for it in self._spare if self._scratch[it] >= size), self._spare[-1])
            self._spare.remove(place)
            self._scratch[place] = most(self._scratch[place], size)
        else:
            place = len(self._scratch)
            self._scratch.append(size)
        self._taken.append(place)
        return Pointer(len(self.inputs) + len(self.results) + place)

    @contextmanager
    def temporaries(self) -> Iterator[None]:
        """The scratch that is taken inside is handed out again afterwards: the smallest buffer that fits."""
        first = len(self._taken)
        yield
        self._spare += self._taken[first:]
        del self._taken[first:]

    def in_turn(self, parts: Iterable[Part]) -> Iterator[Part]:
        """What is launched for each has finished before the next begins, so its scratch is then free again."""
        for part in parts:
            with self.temporaries():
                yield part

    @contextmanager
    def beside_last(self, starting_early: Callable[[Launch], Launch]) -> Iterator[None]:
        """What is launched inside needs nothing of the last launch, and takes none of its scratch.

        So the first may start before that has ended. All before it have, once it admits another.
        """
        first, spare, self._spare = len(self._launches), self._spare, []
        yield
        self._spare += spare
        if 0 < first < len(self._launches):
            self._launches[first] = starting_early(self._launches[first])

    def room_for(self, wanted: int) -> int:
        """Bytes of scratch that a call can do without: up to half of what `memory_limit` leaves."""
        if self._memory_limit is None:
            return wanted
        used = sum(self._scratch[it] for it in self._taken) + sum(layout.span[1] for layout in self._new_results)
        return least(wanted, (self._memory_limit - used) // 2)

    def has_room_for(self, wanted: int) -> bool:
        return self._memory_limit is None or self.room_for(wanted) == wanted

    def contiguous(self, shape: Sequence[int], dtype: DType) -> View:
        layout = Layout.contiguous(tuple(shape), dtype)
        return View(self.buffer(layout.size * dtype.itemsize), layout)

    def matrices(self, shape: Sequence[int], dtype: DType, major: Major = "row") -> View:
        """Scratch whose lines each start on 16 bytes, which every kernel can take."""
        if major == "column":
            return self.matrices((*shape[:-2], shape[-1], shape[-2]), dtype).mT
        padded = Layout.contiguous((*shape[:-1], round_up(shape[-1] * dtype.itemsize, CHUNK) // dtype.itemsize), dtype)
        return View(self.buffer(padded.size * dtype.itemsize), Layout(tuple(shape), padded.strides, dtype))

    def launch(
        self,
        kernel: str | Callable[[Any], Any],
        plan: Hashable,
        blocks: int,
        arguments: Mapping[str, Any],
        purpose: str,
        work: Work,
        siblings: Siblings | None = None,
    ) -> None:
        """Adds a launch of the `Kernel` that `kernel(plan)` gives, as `spec_of` takes them.

        `arguments` fills its parameters by name, with a mapping for each record, and a view for a `tile.Input` or
        `tile.Output`. `work` only serves the emulator's time limit.
        """
        filled = {name: array_argument(it) if type(it) is View else it for name, it in arguments.items()}
        self.launch_spec(spec_of(kernel, plan, siblings), blocks, filled, purpose, work)

    def launch_spec(
        self, spec: KernelSpec, blocks: int, arguments: Mapping[str, Any], purpose: str, work: Work, cluster: int = 1
    ) -> None:
        if blocks > MAX_COUNT:
            raise ValueError(
                f"It would take {blocks:,} blocks to {purpose}, and {MAX_COUNT:,} is the most; split the call."
            )
        self._launches.append(Launch(spec, blocks, arguments, purpose, work, cluster))

    @contextmanager
    def over_batches(self, views: Sequence[View], batch_axes: int, kept: int) -> Iterator[list[View]]:
        """Gives the views with `kept` batch axes at most. What is launched inside is repeated over the others."""
        if batch_axes > kept:
            self.reasons.append(f"The strides leave more than {kept} batch axes, so the launches are repeated.")
        outer, first = OuterAxes(views, batch_axes, kept), len(self._launches)
        yield outer.first()
        self._launches[first:] = outer.repeat(self._launches[first:])

    def finish(self, path: str, config: Any = None) -> Program:
        results = tuple(view.layout for view in self.results)
        return Program(results, tuple(self._scratch), tuple(self._launches), path, config, tuple(self.reasons))


def spec_of(kernel: str | Callable[[Any], Any], plan: Hashable, siblings: Siblings | None = None) -> KernelSpec:
    """`kernel` makes a `Kernel` of the plan. A string names a module under nbkern.kernels, whose `build` does."""
    return KernelSpec(f"nbkern.kernels.{kernel}:build" if isinstance(kernel, str) else kernel, (plan,), siblings)


def _check_out(out: Layout, result: Layout) -> None:
    if out.shape != result.shape:
        raise ValueError(f"out has shape {out.shape}; the result has {result.shape}.")
    if out.dtype != result.dtype:
        raise TypeError(f"out has dtype {out.dtype}; the result has {result.dtype}.")
