"""Captures contenders in CUDA graphs, and times their replays in turns."""

from __future__ import annotations

import contextlib
import functools
import random
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

TURN_SECONDS = 0.005  # or less, where the time allowed would give too few
MAX_CALLS_PER_TURN = 1024
SHORT_SECONDS = 1e-4  # a turn of one such call would show the host's pace

Result = torch.Tensor | tuple[torch.Tensor, ...]  # each of several is checked by itself, and the worst counts
# Called as contender(*inputs, out=output). One that has no way to fill `out` returns a result of its own.
Contender = Callable[..., Result | None]
Operands = tuple[Sequence[torch.Tensor], torch.Tensor]


def fastest(contenders: Mapping[str, Contender], operands: Operands) -> str | None:
    """Of those that accept the operands, by a few calls each. PyTorch refuses with warnings and a RuntimeError."""
    graphs = {}
    with torch.cuda.stream(stream()), warnings.catch_warnings(action="ignore"):
        torch.cuda.synchronize()  # the operands were made on another stream
        for name, contender in contenders.items():
            with contextlib.suppress(RuntimeError):
                graphs[name], _ = capture(contender, [operands], 1)
        times = take_turns(graphs, 3)
        if times and min(map(min, times.values())) < SHORT_SECONDS:
            times = take_turns({name: capture(contenders[name], [operands], 16)[0] for name in graphs}, 3)
    return min(times, key=lambda name: min(times[name]), default=None)


def limit_cache() -> None:
    """PyTorch keeps the memory of dead graphs, and cannot give it back when it runs short during a capture."""
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory / 4:
        torch.cuda.empty_cache()


@functools.cache
def stream() -> torch.cuda.Stream:
    """The default stream cannot be captured. One serves every case, as cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()


def passes_per_turn(peer: Contender, operands: list[Operands], seconds: float) -> int:
    one_pass = min(take_turns({"peer": capture(peer, operands, 1)[0]}, 2)["peer"])
    return max(1, min(round(min(seconds, TURN_SECONDS) / one_pass), MAX_CALLS_PER_TURN // len(operands)))


def capture(contender: Contender, operands: list[Operands], passes: int) -> tuple[torch.cuda.CUDAGraph, Result]:
    """The graph, and where its last call's result lies."""
    # Results that a contender allocates live for a whole pass, or each would be written over the last, in L2.
    results: deque[Result] = deque(maxlen=len(operands))
    inputs, output = operands[0]
    contender(*inputs, out=output)  # compiling, loading and making workspaces are not for a capture
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()  # torch.cuda.graph would empty the allocator's cache each time, which is slow
    try:
        for inputs, output in operands * passes:
            result = contender(*inputs, out=output)
            results.append(output if result is None else result)
    finally:
        graph.capture_end()
    return graph, results[-1]


def take_turns(graphs: Mapping[str, Any], rounds: int) -> dict[str, list[float]]:
    """The seconds of each replay. All are queued before any is awaited, so the card never idles and cools."""
    shuffler = random.Random()
    order = [name for _ in range(rounds) for name in shuffler.sample(list(graphs), len(graphs))]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
    events[0].record()
    for name, end in zip(order, events[1:], strict=True):
        graphs[name].replay()
        end.record()
    torch.cuda.synchronize()
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for name, start, end in zip(order, events[:-1], events[1:], strict=True):
        times[name].append(start.elapsed_time(end) / 1e3)
    return times
