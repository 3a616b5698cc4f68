"""What `explain` returns."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field, replace
from typing import Any

from nbkern.launch.call import Call
from nbkern.launch.loaded import compile_and_pack
from nbkern.launch.occupancy import Occupancy, occupancy_of
from nbkern.launch.panels.plan import PanelPlan
from nbkern.plan.layout import Layout
from nbkern.plan.program import Launch, Program
from nbkern.runtime.operands.base import HostOperand


@dataclass(frozen=True)
class LaunchReport:
    purpose: str
    kernel: str
    blocks: int
    threads: int
    cluster: int
    registers: int  # per thread, at launch
    shared_bytes: int
    occupancy: Occupancy
    ptx: str = field(repr=False)

    def __str__(self) -> str:
        clusters = f", in clusters of {self.cluster}" if self.cluster > 1 else ""
        return (
            f"{self.purpose} ({self.kernel})\n"
            f"  {self.blocks:,} x {self.threads} threads{clusters}; "
            f"{self.registers} registers; {self.shared_bytes:,} bytes of shared memory\n"
            f"  occupancy {self.occupancy}"
        )


@dataclass(frozen=True)
class PanelsReport:
    count: int
    lengths: dict[str, int]  # of a panel, along each axis that is cut
    device_bytes: int
    reason: str

    def __str__(self) -> str:
        lengths = ", ".join(f"{name} by {length:,}" for name, length in self.lengths.items())
        return f"{self.count:,} ({lengths}) in {self.device_bytes:,} bytes of device memory, {self.reason}"


@dataclass(frozen=True, repr=False)
class Report:
    """Its fields may change between versions."""

    operation: str
    device: str  # "gpu" or "emulator"
    device_name: str
    device_reason: str
    path: str
    config: Any
    reasons: tuple[str, ...]
    result: Layout
    further: tuple[Layout, ...]  # results after the first
    launches: tuple[LaunchReport, ...]
    scratch: tuple[int, ...]  # bytes
    uploads: dict[str, int]  # bytes, by argument
    panels: PanelsReport | None = None  # with panels, the path, config and launches are those of the first

    @property
    def ptx(self) -> str:
        """Of every launch, in order."""
        return "\n".join(launch.ptx for launch in self.launches)

    def __repr__(self) -> str:
        rows = [
            ("device", f"{self.device_name}, because {self.device_reason}"),
            ("result", ", ".join(f"{it.dtype} {it.shape}" for it in (self.result, *self.further))),
            ("panels", str(self.panels or "")),
            ("path", self.path),
            ("config", "" if self.config is None else str(self.config)),
            ("why", "\n".join(self.reasons)),
            ("uploads", ", ".join(f"{name} ({size:,} bytes)" for name, size in self.uploads.items())),
            ("scratch", " + ".join(f"{size:,}" for size in self.scratch) + " bytes" if self.scratch else ""),
            *((f"launch {number}", str(launch)) for number, launch in enumerate(self.launches, 1)),
        ]
        lines = (f"  {label:<10}{textwrap.indent(text, ' ' * 12).lstrip()}" for label, text in rows if text)
        return "\n".join((self.operation, *lines))


class Planned(BaseException):
    """Stops a call once it is planned. Not an Exception, so that no handler on the way to `explain` takes it."""

    def __init__(self, report: Report) -> None:
        self.report = report


def build_report(call: Call, program: Program) -> Report:
    inputs = zip(call.inputs, call.request.inputs, strict=True)
    result, *further = program.results or [call.request.named[name] for name in call.operation.updates]
    return Report(
        operation=call.operation.name,
        device="emulator" if call.device.ordinal is None else "gpu",
        device_name=str(call.device),
        device_reason=call.device_reason,
        path=program.path,
        config=program.config,
        reasons=program.reasons,
        result=result,
        further=tuple(further),
        launches=tuple(_report_launch(launch, call) for launch in program.launches),
        scratch=program.scratch,
        uploads={operand.name: layout.span[1] for operand, layout in inputs if isinstance(operand, HostOperand)},
    )


def build_panels_report(call: Call, plan: PanelPlan) -> Report:
    split, first = plan.split, next(iter(plan.steps.values()))
    launches = tuple(launch for program in first.programs for launch in program.launches)
    report = build_report(call, replace(first.main, results=plan.results, launches=launches))
    if not split.counts:
        return report
    reason = "because the whole does not fit" if plan.is_forced else "so that transfers and kernels overlap"
    inputs = zip(call.inputs, split.arrays[:-1], strict=True)
    return replace(
        report,
        uploads={operand.name: split.traffic(array) for operand, array in inputs if array.on_host},
        panels=PanelsReport(
            split.step_count, {name: split.lengths[name] for name in split.counts}, plan.device_bytes, reason
        ),
    )


def _report_launch(launch: Launch, call: Call) -> LaunchReport:
    image = compile_and_pack(launch, call.device, call.options.debug).image
    return LaunchReport(
        purpose=launch.purpose,
        kernel=image.name,
        blocks=launch.blocks,
        threads=image.threads,
        cluster=image.cluster,
        registers=image.registers,
        shared_bytes=image.shared_bytes,
        occupancy=occupancy_of(image, call.device.card),
        ptx=image.ptx,
    )
