"""A block's roles and stages, through one launch on the emulator."""

from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

import nbkern
from nbkern.emulator.machine.recording import Recording, record
from nbkern.pictures import spans, style
from nbkern.plan.toolkit import check_count

STATES: dict[Any, Any] = {
    spans.EMPTY: "#EEEEEE",
    spans.FILLING: style.tint(style.ORANGE, 0.85),
    spans.FULL: style.tint(style.SKY, 0.7),
    spans.READING: style.BLUE,
}
UNTIL_FULL, UNTIL_EMPTY, FOR_TURN = "waits for a full stage", "waits for an empty stage", "waits its turn"
WAITS = {UNTIL_FULL: style.VERMILION, UNTIL_EMPTY: "#444444", FOR_TURN: style.GREEN}
WIDTH, LANE_INCHES, BAR, GAP = 12.0, 0.3, 0.78, 0.6  # the last two in lanes
LETTERS_ACROSS = 135  # of a wait's label, in the whole width


def recording_of(call: Callable[[], Any], block: int = 0, launch: int | None = None) -> Recording:
    if not callable(call):
        raise TypeError(f"call is a {type(call).__name__}; pass a function, as in lambda: nbkern.matmul(a, b).")
    check_count("block", block, 0)
    if launch is not None:
        check_count("launch", launch, 0)
    with nbkern.options(device="emulator"), record(block) as recordings:
        call()
    if launch is not None and launch >= len(recordings):
        raise ValueError(f"launch is {launch}, but the call made only {len(recordings)}; they count from 0.")
    chosen = recordings if launch is None else [recordings[launch]]
    if found := next((recording for recording in chosen if recording.events), None):
        return found
    launched = ", ".join(f"{it.kernel} on {it.blocks} blocks" for it in chosen) or "nothing"
    raise ValueError(f"Block {block} used no pipeline, so it has no timeline. The emulator ran {launched}.")


def timeline(call: Callable[[], Any], *, block: int = 0, launch: int | None = None) -> Figure:
    """Runs `call()` on the emulator, and draws when one block's roles wait and what each of its stages is doing.

    A role, or each of its warpgroups, has a lane. That shows a wait while any of its warps waits on a pipeline, and
    names the stage: `ring[2]`, or `r2` where there is no room. Waits at other barriers and for a wgmma are not shown. A
    stage is being filled from its first load, and is then:

    - in a `TmaPipeline`, full once its last byte lands, being read from the first warp's return from `wait()`, and
      empty from the last warp's `release()`;
    - in a `CpAsyncPipeline`, full from the `wait()` that covers its loads, being read from its first read, and empty
      from its last.

    Args:
        call: A function of no arguments, which launches operations or your own kernels on small host arrays.
        block: The block to draw.
        launch: Which of the call's launches, from 0. By default, the first in which the block uses a pipeline.

    Returns:
        A matplotlib `Figure`. To see part of a long run, call `figure.axes[0].set_xlim(first, last)`.
    """
    recording = recording_of(call, block, launch)
    lanes = spans.lanes_of(recording)
    pipelines = list(dict.fromkeys(pipeline for pipeline, _ in lanes.stages))
    gaps = [0.0] * len(lanes.roles) + [GAP * (1 + pipelines.index(pipeline)) for pipeline, _ in lanes.stages]
    places = [at + gap for at, gap in enumerate(gaps)]
    title = f"{recording.kernel}, block {block}: its roles and the stages of its pipelines"
    figure = style.titled_figure(WIDTH, 1.8 + LANE_INCHES * (places[-1] + 1), title)
    axes, reasons = figure.subplots(), set()
    for y, its in zip(places, lanes.roles.values(), strict=False):
        reasons |= _draw_role(axes, y, its, lanes)
    for y, its in zip(places[len(lanes.roles) :], lanes.stages.values(), strict=True):
        _draw_bars(axes, y, its, [STATES[span.state] for span in its])
    axes.set_yticks(places, [*lanes.roles, *(f"{pipeline}[{stage}]" for pipeline, stage in lanes.stages)])
    axes.set(xlim=(0, lanes.steps), ylim=(places[-1] + 0.6, -0.6))
    axes.set_xlabel("events, in the emulator's order: one legal schedule, and not the GPU's time")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    style.bare(axes)
    keys: list[Any] = [Line2D([], [], color=style.GREY, label="not waiting")]
    waiting = [Patch(color=colour, label=reason) for reason, colour in WAITS.items() if reason in reasons]
    states = [Patch(color=colour, label=state) for state, colour in STATES.items()]
    keys += (*waiting, *states)
    figure.legend(
        handles=keys, loc="outside lower center", ncols=len(keys), frameon=False, columnspacing=1.2, handlelength=1.4
    )
    return figure


def _draw_role(axes: Any, y: float, its: list[spans.Span], lanes: spans.Lanes) -> set[str]:
    """Gives the reasons for its waits. A pipeline with no tiles only orders the warps."""
    axes.axhline(y, color=style.GREY, linewidth=1.5, zorder=0)
    waits = [(span, span.state) for span in its if isinstance(span.state, spans.Waiting)]
    reasons = [
        (UNTIL_FULL if end == "full" else UNTIL_EMPTY) if stage in lanes.stages else FOR_TURN
        for _, (stage, end) in waits
    ]
    _draw_bars(axes, y, [span for span, _ in waits], [WAITS[reason] for reason in reasons])
    for span, ((pipeline, stage), _) in waits:
        room = (span.stop - span.start) / lanes.steps * LETTERS_ACROSS
        label = next((it for it in (f"{pipeline}[{stage}]", f"{pipeline[0]}{stage}") if len(it) <= room), "")
        axes.text((span.start + span.stop) / 2, y, label, ha="center", va="center", color="w", size=8, clip_on=True)
    return set(reasons)


def _draw_bars(axes: Any, y: float, its: list[spans.Span], colours: list[Any]) -> None:
    widths = [(span.start, span.stop - span.start) for span in its]
    axes.broken_barh(widths, (y - BAR / 2, BAR), facecolors=colours, edgecolor="white", linewidth=0.5)
