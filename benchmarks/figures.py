"""The figures that the docs publish: their file, their summary, and what they have lost since an earlier run.

A file holds {"environment": {...}, "figures": {name: figure}}. A figure is a `Figure`'s fields, less those that have
their default, and its name is "benchmark-suite/case". benchmarks/published.json holds the ones in the docs.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PUBLISHED = Path(__file__).with_name("published.json")
OVER_ALL = MEAN, TENTH, LEAST, ERROR = "geometric mean", "tenth percentile", "least", "error over peer's"  # of a suite
RATIO = "ratio"
ALLOWED_LOSS = 0.03
LONG_SUITE = 8  # cases; of more, the summary shows those figures, the worst cases and those that miss
WORST = 5


@dataclass(frozen=True)
class Figure:
    value: float
    unit: str = RATIO  # the peer's time over nbkern's; in any other unit, a target is the most allowed
    target: float | None = None
    peer: str | None = None
    microseconds: float | None = None  # of nbkern's call
    tflops: float | None = None

    @property
    def is_missed(self) -> bool:
        if self.target is None:
            return False
        return not (self.value >= self.target if self.unit == RATIO else self.value <= self.target)

    def __str__(self) -> str:
        text = f"{self.value:.3f}" if self.unit == RATIO else f"{self.value:.4g} {self.unit}".strip()
        notes = self.microseconds and f"{self.microseconds:,.1f} µs", self.tflops and f"{self.tflops:.0f} TFLOP/s"
        if any(notes):
            text += f" ({', '.join(filter(None, notes))})"
        return text if self.target is None else f"{text}, target {self.target:.4g} {verdict(not self.is_missed)}"


Figures = dict[str, Figure]


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def describe(environment: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in environment.items())


def show(figures: Figures) -> Figures:
    for name, figure in figures.items():
        print(f"{name}: {figure}", flush=True)
    return figures


def suite_of(name: str) -> str:
    return name.partition("/")[0]


def case_of(name: str) -> str:
    return name.partition("/")[2]


def as_json(figures: Mapping[str, Figure]) -> dict[str, dict[str, Any]]:
    def fields(figure: Figure) -> Iterator[tuple[str, Any]]:
        for field in dataclasses.fields(figure):
            if (value := getattr(figure, field.name)) != field.default:
                yield field.name, float(f"{value:.5g}") if isinstance(value, float) else value

    return {name: dict(fields(figure)) for name, figure in figures.items()}


def read(path: Path) -> tuple[dict[str, str], Figures]:
    """The environment and the figures, of such a file or of one suite's."""
    content = json.loads(path.read_text(encoding="utf-8"))
    return content["environment"], {name: Figure(**fields) for name, fields in content["figures"].items()}


def write(path: Path, environment: Mapping[str, str], figures: Mapping[str, Figure]) -> None:
    """A line for each figure, so that a change is easy to read."""
    lines = ",\n".join(json.dumps({name: it}, ensure_ascii=False)[1:-1] for name, it in as_json(figures).items())
    path.write_text(f'{{"environment": {json.dumps(environment)},\n"figures": {{\n{lines}\n}}}}\n', encoding="utf-8")


def gather(folder: Path, suites: Iterable[str]) -> tuple[dict[str, str], Figures]:
    """From those of the suites that have left a whole file in the folder."""
    environment, figures = {}, {}
    for suite in suites:
        try:
            facts, its = read(folder / f"{suite}.json")
        except (FileNotFoundError, json.JSONDecodeError):
            continue
        environment |= facts
        figures |= {f"{suite}/{case}": figure for case, figure in its.items()}
    return environment, figures


def worst(figures: Mapping[str, Figure]) -> Figures:
    """Of the cases against a peer."""
    cases = [(name, it) for name, it in figures.items() if it.unit == RATIO and it.peer]
    return dict(sorted(cases, key=lambda case: case[1].value)[:WORST])


def summary(figures: Mapping[str, Figure]) -> Iterator[str]:
    for suite, group in itertools.groupby(figures, suite_of):
        its = {case_of(name): figures[name] for name in group}
        over_all = [f"{name} {its.pop(name)}" for name in OVER_ALL if name in its]
        yield f"{suite}: {'; '.join(over_all)}" if over_all else suite
        if over_all and len(its) > LONG_SUITE:
            its = worst(its) | {case: figure for case, figure in its.items() if figure.is_missed}
        yield from (f"  {case}: {figure}" for case, figure in its.items())
    targeted = [figure for figure in figures.values() if figure.target is not None]
    yield f"{len(figures)} figures; {sum(it.is_missed for it in targeted)} of {len(targeted)} targets missed"


def losses(earlier: Mapping[str, Figure], now: Mapping[str, Figure]) -> dict[str, float]:
    """The share that each ratio has lost, where that is more than is allowed."""
    ratios = (name for name, figure in earlier.items() if figure.unit == RATIO and name in now)
    lost = {name: 1 - now[name].value / earlier[name].value for name in ratios}
    return {name: share for name, share in lost.items() if not share <= ALLOWED_LOSS}


def comparison(earlier: Mapping[str, Figure], now: Mapping[str, Figure], host_timed: Collection[str]) -> Iterator[str]:
    """`host_timed` names suites."""
    lost = losses(earlier, now)
    compared = [name for name, figure in earlier.items() if figure.unit == RATIO and name in now]
    if not compared:
        yield "No ratio was measured both then and now"
    for clock, is_host in (("on the GPU", False), ("by the host's clock, which vary much between hosts,", True)):
        if its := [name for name in compared if (suite_of(name) in host_timed) == is_host]:
            losers = [name for name in its if name in lost]
            yield f"{len(losers)} of {len(its)} ratios timed {clock} have lost more than {ALLOWED_LOSS:.0%}"
            for name in losers:
                yield f"  {name}: {earlier[name].value:.3f} to {now[name].value:.3f} ({-lost[name]:+.1%})"
    for suite, names in itertools.groupby((name for name in earlier if name not in now), suite_of):
        first, *others = map(case_of, names)
        yield f"NOT MEASURED in {suite}: {first}" + f" and {len(others)} more" * bool(others)
