"""Times two models' eager steps in turns, by the clock, and compares their losses."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from benchmarks.figures import Figure, verdict

WARM_UP = 2  # steps, which count for the loss curves but not for the time
LOSS_TOLERANCE = 0.01  # relative, at every step

Steps = Iterator[torch.Tensor | None]  # each `next` takes a step, and gives its loss if it has one
Comparison = tuple[str, Figure, dict[str, Any]]  # its title, its ratio and the details


def compare(title: str, runs: Mapping[str, Steps], steps: int, target: float | None = None) -> Comparison:
    """The peer comes first. The two take turns, so that both meet the card in the same state."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    losses: dict[str, list[float]] = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(steps), runs.items()):
        torch.cuda.synchronize()
        start = time.perf_counter()
        loss = next(run)
        torch.cuda.synchronize()
        seconds[name].append(time.perf_counter() - start)
        losses[name] += [] if loss is None else [loss.item()]
    theirs, ours = (statistics.median(times[WARM_UP:]) for times in seconds.values())
    their_losses, our_losses = map(np.array, losses.values())
    apart = float(np.abs(our_losses / their_losses - 1).max(initial=0))
    agrees = apart <= LOSS_TOLERANCE
    line = f"{title:<36}{next(iter(runs)):<14}{theirs * 1e3:>9.1f}{ours * 1e3:>11.1f}{theirs / ours:>7.2f}"
    if our_losses.size:
        line += f"  loss {our_losses[0]:.4f} to {our_losses[-1]:.4f}, {apart:.1e} apart{'' if agrees else ': WRONG'}"
    if target is not None:
        line += f"  target {target} {verdict(agrees and theirs / ours >= target)}"
    print(line, flush=True)
    figure = Figure(theirs / ours, target=target, peer=next(iter(runs)), microseconds=ours * 1e6)
    return title, figure, {"seconds": seconds, "losses": losses, "apart": apart, "agrees": agrees}
