"""Errors against float64 that the timed cases do not show: of long sums, and attention's over many seeds."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
import torch

import nbkern
from benchmarks import attention, harness
from benchmarks.figures import Figure, Figures

TERMS = 16384
UNSPLIT = nbkern.GemmConfig(tile=(64, 64), schedule="tiles")  # splitting K would shorten the sums
SEEDS = 100
PEER = "FlashAttention-2"


def long_sum_error(fast_accumulate: bool) -> float:
    """The largest relative error of sums of positive terms."""
    torch.manual_seed(0)
    a, b = (torch.empty(rows, TERMS, device="cuda").uniform_(0.5, 2).to(torch.float8_e4m3fn) for rows in (16, 64))
    result = nbkern.scaled_matmul(a, b.T, 1.0, 1.0, dtype="float32", fast_accumulate=fast_accumulate, config=UNSPLIT)
    return (result / (a.double() @ b.double().T) - 1).abs().max().item()


def fp8_sums() -> Figures:
    ways = {"promoted": False, "with fast_accumulate": True}
    return {f"{TERMS:,} terms, {way}": Figure(100 * long_sum_error(is_fast), "%") for way, is_fast in ways.items()}


FLOAT32_SIDE, FLOAT32_TERMS = 2048, (16, 64, 256, 4096, 32768, 100_000)
FLOAT32_DATA = {
    "normal": torch.randn_like,
    "positive": torch.rand_like,
    "wide-ranging": lambda like: torch.randn_like(like) * 10 ** (8 * torch.rand_like(like) - 4),
}


def float32_error_over_peers(kind: str, terms: int) -> float:
    """Root mean squares, with each error over the sum of its terms' magnitudes."""
    torch.manual_seed(0)
    a, b = (FLOAT32_DATA[kind](torch.empty(FLOAT32_SIDE, terms, device="cuda")) for _ in range(2))
    exact, magnitude = a.double() @ b.double().T, a.double().abs() @ b.double().abs().T
    ours, theirs = (((result - exact) / magnitude).norm() for result in (nbkern.matmul(a, b.T), a @ b.T))
    return (ours / theirs).item()


def float32_errors() -> Figures:
    return {
        f"{kind}, {terms:,} terms": Figure(float32_error_over_peers(kind, terms), "times", 1.0, "cuBLAS")
        for kind, terms in itertools.product(FLOAT32_DATA, FLOAT32_TERMS)
    }


@dataclass(frozen=True)
class WholeCall(attention.Call):
    @property
    def checked_rows(self) -> slice:
        return slice(None)

    def largest_error_over_peers(self, seed: int) -> float:
        torch.manual_seed(seed)
        inputs, out = self.inputs(), self.output().fill_(torch.nan)
        expected = self.reference(*(x.double() for x in inputs))
        results = self.ours(*inputs, out=out), self.theirs(PEER, *inputs, out=out)
        ours, theirs = ((result - expected).abs().max() for result in results)
        return (ours / theirs).item()


CALLS = [
    WholeCall(2, 8, 1100, dim, is_causal, dtype=dtype)
    for dtype, dim in (("float16", 64), ("bfloat16", 128), ("float16", 256))
    for is_causal in (False, True)
]


def attention_errors() -> Figures:
    ratios = [call.largest_error_over_peers(seed) for call, seed in itertools.product(CALLS, range(SEEDS))]
    return {
        "largest error over the peer's, median": Figure(float(np.median(ratios)), "times", peer=PEER),
        "largest error over the peer's, most": Figure(float(np.max(ratios)), "times", harness.ERROR_TARGET, PEER),
    }


SUITES = {"fp8": fp8_sums, "float32": float32_errors, "attention": attention_errors}


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    if suite == "fp8":
        return [functools.partial(long_sum_error, is_fast) for is_fast in (False, True)]
    if suite == "float32":
        return [functools.partial(float32_error_over_peers, "normal", terms) for terms in FLOAT32_TERMS]
    return [harness.rehearsal(call.inputs, call.output, call.ours) for call in CALLS]


def main() -> int:
    parser = harness.argument_parser(__doc__, SUITES)
    chosen, facts, all_finite = parser.parse_args(), harness.environment(), True
    for name, path in harness.each_suite(chosen):
        found = SUITES[name]()
        harness.publish(path, facts, found)
        all_finite &= all(np.isfinite(figure.value) for figure in found.values())
    return int(not all_finite)


if __name__ == "__main__":
    raise SystemExit(main())
