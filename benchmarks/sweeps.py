"""Each family against its peer, on shapes and layouts drawn from a seed. Ratios are the peer's time over nbkern's."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import nbkern
from benchmarks import attention, attention_backward, deformable, draws, fusion, harness, matmul, scaled
from benchmarks.figures import Figure, Figures
from benchmarks.harness import Case

PUBLISHED_SEED = 0  # nothing may be fitted to it
LARGE_BLOCKS, LARGE_BLOCKS_TFLOPS = (4096, 4096, 7168), 1200


class Trial(NamedTuple):
    """Neither touches the GPU until it is called."""

    case: Callable[[], Case]
    rehearsal: harness.Rehearsal

    @classmethod
    def of(cls, case: Case) -> "Trial":
        return cls(lambda: case, *harness.rehearsals_of([case]))


class Sweep(NamedTuple):
    trials: Callable[[int, int], Iterator[Trial]]  # given the count and the seed
    count: int
    mean_target: float | None = None
    least_target: float | None = None
    conclude: Callable[[harness.Scores], Figures] | None = None
    error_target: float | None = harness.ERROR_TARGET


def products(count: int, seed: int) -> Iterator[Trial]:
    return (Trial.of(matmul.case(shape, "bf16", matmul.OURS)) for shape in draws.PRODUCTS.drawn(count, seed))


def wide_products(ranges: draws.Products, dtype: str, tolerance: float, count: int, seed: int) -> Iterator[Trial]:
    return (Trial.of(matmul.case(it, dtype, matmul.OURS, tolerance=tolerance)) for it in ranges.drawn(count, seed))


def fused(kind: type[fusion.Call], ranges: draws.Products, peer: str, count: int, seed: int) -> Iterator[Trial]:
    for _, m, n, k, layout in ranges.drawn(count, seed):
        case = kind(m, n, k, b_is_transposed=kind is not fusion.Linear and layout == "a@b.T").case()
        yield Trial.of(replace(case, contenders={it: case.contenders[it] for it in (peer, "nbkern")}, target=None))


def fp8(count: int, seed: int) -> Iterator[Trial]:
    for place, (_, m, n, k, _) in enumerate(draws.FP8.drawn(count, seed)):
        case = scaled.fp8_case((m, n, k), ("tensor", "rows")[place % 2], is_fast := place % 4 > 1)
        # Without promotion, the tensor cores cut a little off the sum at every step.
        yield Trial.of(replace(case, tolerance=max(k, 4096) / 2**18) if is_fast else case)


def blocks(count: int, seed: int) -> Iterator[Trial]:
    return (Trial.of(replace(scaled.block_case(shape[1:4]), target=None)) for shape in draws.FP8.drawn(count, seed))


def large_blocks(count: int, seed: int) -> Iterator[Trial]:
    yield Trial.of(replace(scaled.block_case(LARGE_BLOCKS), target=None))


def conclude_large_blocks(scores: harness.Scores) -> Figures:
    (seconds,), flops = (its["nbkern"].median for its in scores.values()), scaled.block_case(LARGE_BLOCKS).flops
    allowed = flops / LARGE_BLOCKS_TFLOPS / 1e6
    return {"time": Figure(seconds * 1e6, "µs", allowed, tflops=flops / seconds / 1e12)}


class AttentionCall(attention.Call):
    @property
    def name(self) -> str:
        key_heads = self.shapes[1][1]
        return super().name + f" GQA {key_heads}" * (key_heads < self.heads)


def rehearse_with_peers(call: attention.Call | attention_backward.Call) -> None:
    """Of PyTorch's back ends, only cuDNN compiles. It refuses with warnings and a RuntimeError."""
    call.rehearsal()()
    with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        call.rehearsal("cuDNN")()


def attentions(is_backward: bool, count: int, seed: int) -> Iterator[Trial]:
    for batch, heads, key_heads, queries, keys, dim, is_causal, layout in draws.attentions(count, seed):
        cache = None if (key_heads, keys) == (heads, queries) else (key_heads, keys)
        forward = AttentionCall(
            batch, heads, queries, dim, is_causal, cache, layout=layout, peers=tuple(attention.BACK_ENDS)
        )
        call = attention_backward.Call(forward) if is_backward else forward
        yield Trial(call.case, functools.partial(rehearse_with_peers, call))


def pyramids(count: int, seed: int) -> Iterator[Trial]:
    for it in draws.pyramids(count, seed):
        call = deformable.Call(**it._asdict())
        sizes = "x".join(map(str, (*call.weights_shape, it.channels)))
        yield Trial.of(replace(call.case(), name="{} {} on {}x{}".format(call.name, sizes, *it.levels[0])))


SWEEPS = {
    "products": Sweep(products, 200, 1.06, 0.92),
    "float32": Sweep(functools.partial(wide_products, draws.FLOAT32, "fp32", 2e-5), 60, 1.5, 0.95),
    "float64": Sweep(functools.partial(wide_products, draws.FLOAT64, "fp64", 1e-13), 60, 1.0, 0.85, error_target=None),
    "complex128": Sweep(
        functools.partial(wide_products, draws.COMPLEX128, "complex128", 1e-13), 60, 1.0, 0.85, error_target=None
    ),
    "linear": Sweep(functools.partial(fused, fusion.Linear, draws.LINEARS, "cuBLASLt"), 40, 1.20, 1.0),
    "fp8": Sweep(fp8, 40, 1.05, 0.92),
    "blocks": Sweep(blocks, 40, 0.92),
    "large-blocks": Sweep(large_blocks, 1, conclude=conclude_large_blocks),
    "attention": Sweep(functools.partial(attentions, False), 60, 1.15, 1.0),
    "backward": Sweep(functools.partial(attentions, True), 60, 1.15, 1.0),
    "deformable": Sweep(pyramids, 20, 1.4),
    "softmax": Sweep(functools.partial(fused, fusion.Softmax, draws.SOFTMAXES, "eager"), 20, least_target=1.1),
    "prologue": Sweep(functools.partial(fused, fusion.OwnPrologue, draws.PROLOGUES, "eager"), 20, least_target=1.1),
}


def trials(name: str, seed: int = PUBLISHED_SEED, most: int | None = None) -> list[Trial]:
    sweep = SWEEPS[name]
    return list(sweep.trials(min(sweep.count, most or sweep.count), seed))


def rehearsals(name: str, seed: int = PUBLISHED_SEED) -> list[harness.Rehearsal]:
    """With the peers, none of which tunes itself: what cuDNN and Triton compile, they keep on disk."""
    return [trial.rehearsal for trial in trials(name, seed)]


def rehearse(trial: Trial) -> None:
    with contextlib.suppress(RuntimeError, ValueError):  # the measurement reports it, and goes on to the next case
        trial.rehearsal()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = harness.argument_parser(__doc__, SWEEPS)
    parser.add_argument("--seed", type=int, default=PUBLISHED_SEED, help="tune on others than the default")
    parser.add_argument("--first", type=int, metavar="COUNT", help="only so many cases of each sweep")
    parser.add_argument("--seconds", type=float, default=0.1, help="of timing for each case")
    chosen, status = parser.parse_args(arguments), 0
    if chosen.first is not None and chosen.first < 1:
        parser.error("--first must be positive")
    harness.environment()
    drawn = {name: trials(name, chosen.seed, chosen.first) for name in chosen.suites}
    nbkern.precompile(rehearse, [(trial,) for its in drawn.values() for trial in its])
    for name, path in harness.each_suite(chosen):
        sweep = SWEEPS[name]
        status |= harness.run(
            (trial.case() for trial in drawn[name]),
            seconds=chosen.seconds,
            mean_target=sweep.mean_target,
            least_target=sweep.least_target,
            error_target=sweep.error_target,
            json_path=path,
            conclude=sweep.conclude,
            notes={"sweeps' seed": str(chosen.seed)},
        )
    return status


if __name__ == "__main__":
    raise SystemExit(main())
