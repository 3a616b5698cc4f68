"""What limits the main kernels on Hopper, from their hardware counters. It needs Nsight Compute's `ncu`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from benchmarks import attention, deformable, fresh, harness, matmul, ncu, scaled
from benchmarks.figures import Figure

Counters = Mapping[str, tuple[str, str]]  # each one's metric and unit

TENSOR_PIPE = {"tensor pipe": ("sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active", "%")}
SCALED = TENSOR_PIPE | {
    "short-scoreboard stalls": ("smsp__average_warps_issue_stalled_short_scoreboard_per_issue_active.ratio", "warps")
}
ATTENTION = TENSOR_PIPE | {
    "special-function pipe": ("sm__inst_executed_pipe_xu.avg.pct_of_peak_sustained_active", "%"),
    "achieved occupancy": ("sm__warps_active.avg.pct_of_peak_sustained_active", "%"),
    "possible occupancy": ("sm__maximum_warps_per_active_cycle_pct", "%"),
    "blocks": ("launch__grid_size", ""),
    "threads": ("launch__block_size", ""),
    "registers": ("launch__registers_per_thread", ""),
}
DEFORMABLE = {
    "issuing instructions": ("sm__issue_active.avg.pct_of_peak_sustained_elapsed", "%"),
    "L1's data path": ("l1tex__data_pipe_lsu_wavefronts.avg.pct_of_peak_sustained_elapsed", "%"),
    "L2's tag look-ups": ("lts__t_tag_requests.avg.pct_of_peak_sustained_elapsed", "%"),
    "the way from the SMs to L2": ("lts__xbar2lts_cycles_active.avg.pct_of_peak_sustained_elapsed", "%"),
}


class Launch(NamedTuple):
    name: str
    kernel: str  # the one of the call's that is profiled
    counters: Counters
    call: harness.Rehearsal


def launches() -> Iterator[Launch]:
    for path in ("sm90", "sm80"):
        cube = matmul.case((1, 4096, 4096, 4096, "a@b"), "fp16", matmul.on_path(path))
        call = harness.rehearsal(cube.make_inputs, cube.make_output, cube.contenders["nbkern"])
        yield Launch(f"{cube.name} {path}", f"gemm_{path}", TENSOR_PIPE, call)
    for case in map(scaled.block_case, ((4096, 4096, 4096), (128, 8192, 8192))):
        for name, contender in case.contenders.items():
            call = harness.rehearsal(case.make_inputs, case.make_output, contender)
            yield Launch(f"{case.name} {name}", "gemm_sm90", SCALED, call)
    for it in (attention.SMALL, attention.Call(16, 32, 1024, 64, is_causal=True), attention.Call(4, 16, 4096, 128)):
        yield Launch(it.name, "attention_sm90", ATTENTION, harness.rehearsal(it.inputs, it.output, it.ours))
    encoder = deformable.ENCODER
    for kernel, calls in {
        "deformable_gather": (encoder, replace(encoder, spread=None), deformable.WIDE_ENCODER, deformable.DECODER),
        "deformable_tma": (replace(encoder, algorithm="tma"),),
        "deformable_backward": (replace(encoder, backward=True),),
    }.items():
        for it in calls:
            yield Launch(f"{kernel} {it.name}", kernel, DEFORMABLE, harness.rehearsal(it.inputs, it.output, it.ours))


def launch_all() -> None:
    for launch in launches():
        launch.call()


def rehearsals(_: None) -> list[harness.Rehearsal]:
    return [launch.call for launch in launches()]


def main() -> None:
    chosen, facts = harness.argument_parser(__doc__).parse_args(), harness.environment()
    wanted = list(launches())
    metrics = dict.fromkeys(metric for launch in wanted for metric, _ in launch.counters.values())
    command = fresh.command("benchmarks.counters.launch_all")
    readings = ncu.profile(command, [launch.kernel for launch in wanted], list(metrics))
    found = {
        f"{launch.name}, {name}": Figure(reading[metric], unit)
        for launch, reading in zip(wanted, readings, strict=True)
        for name, (metric, unit) in launch.counters.items()
    }
    harness.publish(chosen.json, facts, found)


if __name__ == "__main__":
    main()
