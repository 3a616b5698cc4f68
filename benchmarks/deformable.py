"""nbkern.deformable_attention and its backward pass against deformops 3.0.1. Ratios are the peer's time over nbkern's.

deformops takes float32 locations beside 16-bit values, but only weights of the values' dtype, so both sides get those.
"""

import functools
import importlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import nbkern
from benchmarks import harness
from benchmarks.figures import Figure, Figures

LEVELS = ((100, 167), (50, 84), (25, 42), (13, 21))  # of an 800 x 1333 image
PEER, NARROW_PEER = "query_tiled_fp32acc", "query_tiled"  # the second sums the value gradient in the values' dtype
NARROW_TOLERANCE = 0.1  # a pixel of the last level sums 1,300 terms
KINK_DISTANCE = 2**-9  # in pixels

Levels = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Call:
    batch: int = 2
    queries: int | None = None  # by default the pyramid's pixels, as in an encoder
    dtype: str = "float16"
    spread: float | None = 2.0  # of the samples around their query, in pixels of their level; None for uniform ones
    backward: bool = False
    levels: Levels = LEVELS
    heads: int = 8
    channels: int = 32
    points: int = 4
    algorithm: str = "auto"
    stages: int | None = None
    arch: str = "auto"
    target: float | None = None

    @property
    def name(self) -> str:
        kind = "encoder" if self.queries is None else "decoder"
        samples = "uniform" if self.spread is None else "local"
        return f"{kind} {self.dtype.replace('float', 'f')} {samples}{' backward' * self.backward}"

    @property
    def pixels(self) -> int:
        return sum(height * width for height, width in self.levels)

    @property
    def weights_shape(self) -> tuple[int, ...]:
        return (self.batch, self.queries or self.pixels, self.heads, len(self.levels), self.points)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.weights_shape[:2], self.heads * self.channels)

    @property
    def operands(self) -> list[tuple[tuple[int, ...], str]]:
        """The shapes and dtypes of the values, locations, weights and, going backward, the result's gradient."""
        value = ((self.batch, self.pixels, self.heads, self.channels), self.dtype)
        sampling = [((*self.weights_shape, 2), "float32"), (self.weights_shape, self.dtype)]
        return [value, *sampling, *[(self.result_shape, self.dtype)] * self.backward]

    def reference_points(self) -> torch.Tensor:
        """(batch or 1, queries, 2)"""
        if self.queries is not None:
            return torch.rand(self.batch, self.queries, 2, device="cuda")
        centres = [[(torch.arange(side, device="cuda") + 0.5) / side for side in level] for level in self.levels]
        return torch.cat([torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).view(1, -1, 2) for y, x in centres], 1)

    def locations(self) -> torch.Tensor:
        shape = (*self.weights_shape, 2)
        sides = torch.tensor(self.levels, device="cuda").flip(1)[:, None]
        if self.spread is None:
            pixel = torch.rand(shape, device="cuda") * sides - 0.5
        else:
            centre = self.reference_points()[:, :, None, None, None] * sides - 0.5
            pixel = centre + self.spread * torch.randn(shape, device="cuda")
        # A location's gradient jumps at each pixel's centre, where float32 and float64 could take different sides.
        corner = pixel.floor()
        return (corner + (pixel - corner).clamp(KINK_DISTANCE, 1 - KINK_DISTANCE) + 0.5) / sides

    def inputs(self) -> list[torch.Tensor]:
        value, _, _, *grad_out = (shape for shape, _ in self.operands)
        normal = functools.partial(torch.randn, dtype=getattr(torch, self.dtype), device="cuda")
        weights = normal(self.weights_shape).flatten(3).softmax(-1).view(self.weights_shape)
        return [normal(value), self.locations(), weights, *map(normal, grad_out)]

    def output(self) -> torch.Tensor:
        """The backward passes allocate their own."""
        return torch.empty(0 if self.backward else self.result_shape, dtype=getattr(torch, self.dtype), device="cuda")

    def ours(self, value: Any, locations: Any, weights: Any, grad_out: Any = None, *, out: Any = None) -> Any:
        with nbkern.options(arch=self.arch):
            if self.backward:
                return nbkern.deformable_attention_backward(grad_out, value, self.levels, locations, weights)
            return nbkern.deformable_attention(
                value, self.levels, locations, weights, algorithm=self.algorithm, stages=self.stages, out=out
            )

    def theirs(self, peer: str, *arrays: torch.Tensor, out: Any = None) -> harness.Result:
        """deformops takes no `out`, and is not charged for a copy into it, nor for its tables of levels."""
        value, locations, weights, *grad_out = arrays
        operands = (value, *level_tables(self.levels), locations, weights)
        if not self.backward:
            return importlib.import_module(f"deformops.backends.triton.msda_{peer}").forward(*operands)
        # Its operator would also round the locations' gradient to the values' dtype, for autograd to widen again.
        kernels = importlib.import_module("deformops.backends.triton._kernels.msda_query_tiled")
        launch = kernels.float32_backward_launch if peer == PEER else kernels.atomic_backward_launch
        grad_value, *others = launch(grad_out[0].unflatten(2, value.shape[2:]), *operands)
        return (grad_value.to(value.dtype), *others)

    def reference(self, *arrays: torch.Tensor) -> harness.Result:
        if not self.backward:
            return by_grid_sample(self.levels, *arrays)
        leaves = [array.detach().requires_grad_() for array in arrays[:3]]
        return torch.autograd.grad(by_grid_sample(self.levels, *leaves), leaves, arrays[3])

    def case(self, contenders: Mapping[str, harness.Contender] | None = None) -> harness.Case:
        """Against deformops, unless other contenders are given."""
        other_peers = {NARROW_PEER: NARROW_TOLERANCE} if self.backward and self.dtype != "float32" else {}
        peers = [PEER, *other_peers] if self.backward else [NARROW_PEER]  # the two share their forward kernel
        return harness.Case(
            name=self.name,
            make_inputs=self.inputs,
            make_output=self.output,
            reference=self.reference,
            contenders=contenders or {it: functools.partial(self.theirs, it) for it in peers} | {"nbkern": self.ours},
            target=self.target,
            other_peers=other_peers,
        )

    def algorithms(self) -> dict[str, "Call"]:
        pipelines = {f"tma, stages={n}": replace(self, algorithm="tma", stages=n) for n in (1, 2, 3, 4)}
        return {"gather": replace(self, algorithm="gather"), **pipelines}

    def case_of_algorithms(self) -> harness.Case:
        return self.case({name: call.ours for name, call in self.algorithms().items()})


@functools.cache
def level_tables(levels: Levels) -> tuple[torch.Tensor, ...]:
    """Their sizes and first pixels, in the int32 that deformops would otherwise convert them to in every call."""
    starts = [0, *itertools.accumulate(height * width for height, width in levels[:-1])]
    return tuple(torch.tensor(table, dtype=torch.int32, device="cuda") for table in (levels, starts))


def by_grid_sample(levels: Levels, value: torch.Tensor, locations: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    terms = []
    for index, pixels in enumerate(value.split([height * width for height, width in levels], 1)):
        maps = pixels.permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, levels[index])
        grid = 2 * locations[:, :, :, index].transpose(1, 2).flatten(0, 1) - 1
        samples = torch.nn.functional.grid_sample(maps, grid, align_corners=False).unflatten(0, (len(value), -1))
        terms.append((samples * weights[:, :, :, index].transpose(1, 2)[:, :, None]).sum(-1))
    return sum(terms).permute(0, 3, 1, 2).flatten(2)


def local_and_uniform(*calls: Call) -> list[Call]:
    return [it for call in calls for it in (call, replace(call, spread=None))]


ENCODER, WIDE_ENCODER, DECODER = Call(), Call(dtype="float32"), Call(batch=4, queries=900)
SUITES = {
    "forward": local_and_uniform(replace(ENCODER, target=1.4), replace(WIDE_ENCODER, target=1.1)),
    "backward": local_and_uniform(Call(backward=True, target=1.3), replace(WIDE_ENCODER, backward=True, target=1.1)),
    "decoder": local_and_uniform(replace(DECODER, target=1.3)),
    "algorithms": local_and_uniform(ENCODER, WIDE_ENCODER, DECODER),
    "memory": [replace(call, backward=backward) for call in (ENCODER, WIDE_ENCODER) for backward in (False, True)],
}


def conclude_backward(scores: harness.Scores) -> Figures:
    found = {}
    for name, its in scores.items():
        if NARROW_PEER in its:
            ours, theirs = its["nbkern"], its[NARROW_PEER]
            found[f"{name}, against fp16 sums"] = Figure(theirs.median / ours.median, peer=NARROW_PEER)
            found[f"{name}, error over fp16 sums'"] = Figure(ours.error / theirs.error, "times")
    return found


def conclude_algorithms(scores: harness.Scores) -> Figures:
    return {f"{name}, gather": Figure(its["gather"].median * 1e6, "µs") for name, its in scores.items()}


def extra_bytes(call: Call) -> int:
    """The most that a call asks of PyTorch's allocator, which lends all of its scratch, less its results."""
    inputs = call.inputs()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = harness.parts(call.ours(*inputs))
    torch.cuda.synchronize()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - sum(result.nbytes for result in results)


def report_memory(json_path: Path | None) -> None:
    facts, found = harness.environment(), {}
    for call in SUITES["memory"]:
        allowed = 4 * call.batch * call.pixels * call.heads * call.channels * call.backward  # a float32 value gradient
        found[f"{call.name}, beside operands and results"] = Figure(extra_bytes(call), "bytes", allowed)
    harness.publish(json_path, facts, found)


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    calls = [call for call in SUITES[suite] if call.spread is not None]  # the samples choose no kernel
    if suite == "algorithms":
        calls = [it for call in calls for it in call.algorithms().values()]
    return [harness.rehearsal(call.inputs, call.output, call.ours) for call in calls]


def main() -> int:
    parser = harness.argument_parser(__doc__, SUITES)
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each case")
    chosen = parser.parse_args()
    status = 0
    for name, path in harness.each_suite(chosen):
        if name == "memory":
            report_memory(path)
            continue
        cases = map(Call.case_of_algorithms if name == "algorithms" else Call.case, SUITES[name])
        conclude = {"backward": conclude_backward, "algorithms": conclude_algorithms}.get(name)
        status |= harness.run(cases, seconds=chosen.seconds, json_path=path, conclude=conclude)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
