"""nbkern.attention against PyTorch's back ends. Ratios are the peer's time over nbkern's."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import nbkern
from benchmarks import harness, timing
from benchmarks.figures import Figure, Figures

BACK_ENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}
TOKENS, HIDDEN = 16384, 2048  # in each call of the grid, as in FlashAttention-3's benchmark
CHECKED_ROWS = 128  # of each head, unless it has only a few hundred
SMALL_SECONDS, SMALL_ERROR, DECODE_GROWTH = 5.5e-6, 2e-3, 1.3  # targets on an H200, each the most


@nbkern.score_mod
def alibi(score: float, batch: int, head: int, i: int, j: int, slope: nbkern.PerHead) -> float:
    return score + slope * (j - i)


@dataclass(frozen=True)
class Call:
    batch: int
    heads: int
    queries: int
    dim: int
    is_causal: bool = False
    cache: tuple[int, int] | None = None  # key heads and keys, where they differ from the queries'
    mask: str | None = None  # "padding" or "bias"
    dtype: str = "bfloat16"
    layout: str = "bhsd"  # in memory; the arrays' axes are always in this order
    arch: str = "auto"
    in_l2: bool = False
    peers: tuple[str, ...] = ("cuDNN",)  # the fastest counts
    target: float | None = None

    @property
    def name(self) -> str:
        notes = ("causal" * self.is_causal, self.mask, self.cache and f"on {self.cache[1]} keys", "in L2" * self.in_l2)
        return " ".join(filter(None, ("x".join(map(str, self.shapes[0])), *notes, "bshd" * (self.layout == "bshd"))))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of q, k, v and the mask, if any."""
        keys = (self.batch, *(self.cache or (self.heads, self.queries)), self.dim)
        masks = {None: [], "padding": [(self.batch, 1, 1, keys[2])], "bias": [(1, self.heads, self.queries, keys[2])]}
        return [(self.batch, self.heads, self.queries, self.dim), keys, keys, *masks[self.mask]]

    @property
    def checked_rows(self) -> slice:
        """Up to the last. An odd step meets every place in a tile."""
        step = 1 if self.queries <= 4 * CHECKED_ROWS else self.queries // CHECKED_ROWS | 1
        return slice((self.queries - 1) % step, None, step)

    def array(self, shape: tuple[int, ...], make: Callable[..., torch.Tensor] | None = None) -> torch.Tensor:
        """Normal numbers, unless `make` gives others."""
        order = (0, 2, 1, 3) if self.layout == "bshd" else (0, 1, 2, 3)
        made = (make or torch.randn)([shape[axis] for axis in order], dtype=getattr(torch, self.dtype), device="cuda")
        return made.permute(order)

    def inputs(self) -> list[torch.Tensor]:
        shapes = self.shapes[:3] if self.mask == "padding" else self.shapes
        arrays = list(map(self.array, shapes))
        if self.mask == "padding":
            keys = shapes[1][2]
            lengths = torch.randint(keys // 2, keys + 1, (self.batch, 1, 1, 1), device="cuda")
            arrays.append(torch.arange(keys, device="cuda") < lengths)
        return arrays

    def output(self) -> torch.Tensor:
        return self.array(self.shapes[0], torch.empty)

    def ours(self, *arrays: Any, out: Any) -> Any:
        with nbkern.options(arch=self.arch):
            return nbkern.attention(*arrays, is_causal=self.is_causal, out=out)

    def theirs(self, peer: str, *arrays: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """PyTorch takes no `out`, and is not charged for a copy into it."""
        with sdpa_kernel(BACK_ENDS[peer]):
            return torch.nn.functional.scaled_dot_product_attention(
                *arrays, is_causal=self.is_causal, enable_gqa=self.shapes[1][1] < self.heads
            )

    def reference(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *extras: Any) -> torch.Tensor:
        """Of the checked rows."""
        q, (_, key_heads, keys, _) = q[:, :, self.checked_rows], k.shape
        scores = (q.reshape(self.batch, key_heads, -1, self.dim) @ k.mT).reshape(*q.shape[:3], keys)
        scores /= math.sqrt(self.dim)
        if self.mask == "padding":
            scores.masked_fill_(~extras[0], -math.inf)
        elif self.mask == "bias":
            scores += extras[0][:, :, self.checked_rows]
        if self.is_causal:
            places = torch.arange(keys, device=q.device)
            scores.masked_fill_(places > places[self.checked_rows, None], -math.inf)
        return (scores.softmax(-1).reshape(self.batch, key_heads, -1, keys) @ v).reshape(q.shape)

    @property
    def flops(self) -> int:
        return math.prod(self.shapes[0]) * self.shapes[1][2] * (2 if self.is_causal else 4)

    def rehearsal(self, peer: str | None = None) -> harness.Rehearsal:
        """Of a peer's call, or of ours."""
        return harness.rehearsal(self.inputs, self.output, functools.partial(self.theirs, peer) if peer else self.ours)

    def case(self) -> harness.Case:
        peers = {name: functools.partial(self.theirs, name) for name in self.peers}
        peer = timing.fastest(peers, (self.inputs(), self.output()))
        if peer is None:
            raise RuntimeError(f"{self.name}: PyTorch refuses it with {' and '.join(self.peers)}")
        return harness.Case(
            name=self.name,
            make_inputs=self.inputs,
            make_output=self.output,
            reference=self.reference,
            contenders={peer: peers[peer], "nbkern": self.ours},
            flops=self.flops,
            target=self.target,
            sample=lambda result: result[:, :, self.checked_rows],
            in_l2=self.in_l2,
        )


@dataclass(frozen=True)
class Alibi(Call):
    """Causal. Its inputs end with the dense bias, which only PyTorch reads, and the slopes, which only nbkern does."""

    @property
    def name(self) -> str:
        return f"{super().name} ALiBi"

    def bias(self, slopes: torch.Tensor, rows: slice = slice(None)) -> torch.Tensor:
        places = torch.arange(self.queries, device=slopes.device)
        ahead = places - places[rows, None]
        return (slopes[None, :, None, None] * ahead).masked_fill_(ahead > 0, -math.inf)

    def inputs(self) -> list[torch.Tensor]:
        slopes = torch.exp2(-8 / self.heads * torch.arange(1, self.heads + 1, device="cuda"))
        return [*super().inputs(), self.bias(slopes).to(getattr(torch, self.dtype)), slopes]

    def ours(self, *arrays: Any, out: Any) -> Any:
        return nbkern.attention(*arrays[:3], is_causal=True, score_mod=alibi(slope=arrays[4]), out=out)

    def theirs(self, peer: str, *arrays: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """PyTorch documents `is_causal` beside a mask as an error, so the bias holds the causality."""
        with sdpa_kernel(BACK_ENDS[peer]):
            return torch.nn.functional.scaled_dot_product_attention(*arrays[:4])

    def reference(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *extras: Any) -> torch.Tensor:
        scores = q[:, :, self.checked_rows] @ k.mT / math.sqrt(self.dim) + self.bias(extras[1], self.checked_rows)
        return scores.softmax(-1) @ v


def grid(lengths: tuple[int, ...], **fields: Any) -> list[Call]:
    sizes = itertools.product((64, 128, 256), (False, True), lengths)
    return [Call(TOKENS // n, HIDDEN // dim, n, dim, is_causal, **fields) for dim, is_causal, n in sizes]


FLOAT32: dict[str, Any] = {"dtype": "float32", "peers": ("memory-efficient",)}  # PyTorch's one fused back end for it
SMALL = Call(1, 8, 512, 64, dtype="float16")
SUITES: dict[str, list[Call]] = {
    "small": [replace(SMALL, in_l2=True, target=1.6), SMALL],
    "grid": grid((1024, 4096, 16384), target=0.95),
    "masks": [Call(4, 16, 4096, 128, mask=mask, peers=tuple(BACK_ENDS), target=1.3) for mask in ("padding", "bias")],
    "alibi": [Alibi(4, 16, 4096, 128, is_causal=True, peers=tuple(BACK_ENDS))],
    "decode": [Call(16, 32, 1, 128, cache=(8, 8192), target=0.95), Call(16, 32, 8, 128, cache=(8, 8192))],
    "sm80": grid((4096,), arch="sm80", peers=("FlashAttention-2",), target=0.85),
    "float32": [it for it in grid((1024, 4096), **FLOAT32, target=1.4) if it.dim <= 128],
    "memory": [Call(1, 8, length, 128, is_causal=True) for length in (2**15, 2**16, 2**17)],
}


def conclude_small(scores: harness.Scores) -> Figures:
    hot = scores[SUITES["small"][0].name]["nbkern"]
    print(nbkern.explain(SMALL.ours, *SMALL.inputs(), out=SMALL.output()))
    return {
        "time in L2": Figure(hot.median * 1e6, "µs", SMALL_SECONDS * 1e6),
        "largest error": Figure(hot.largest_error, "", SMALL_ERROR),
    }


def conclude_decode(scores: harness.Scores) -> Figures:
    one, eight = (scores[call.name]["nbkern"].median for call in SUITES["decode"])
    return {"time of 8 queries over 1": Figure(eight / one, "times", DECODE_GROWTH)}


def extra_bytes() -> Iterator[tuple[int, int]]:
    """For each length, the most that a call takes from PyTorch's allocator, which lends all of its scratch."""
    for call in SUITES["memory"]:
        inputs, out = call.inputs(), call.output()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call.ours(*inputs, out=out)
        torch.cuda.synchronize()
        yield call.queries, torch.cuda.max_memory_allocated() - before


def report_memory(json_path: Path | None) -> None:
    facts, extra = harness.environment(), dict(extra_bytes())
    shortest = min(extra)
    found = {
        f"beside {length:,} keys": Figure(size, "bytes", 1.01 * extra[shortest] * length / shortest)
        for length, size in extra.items()
    }
    harness.publish(json_path, facts, found)


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    return [call.rehearsal() for call in SUITES[suite]]


def main() -> int:
    parser = harness.argument_parser(__doc__, SUITES)
    parser.add_argument("--lengths", nargs="+", type=int, help="of grid and sm80, only the calls with these lengths")
    parser.add_argument("--dims", nargs="+", type=int, help="of grid and sm80, only the calls with these head sizes")
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each case")
    chosen = parser.parse_args()
    suites = {name: SUITES[name] for name in chosen.suites}
    for name in {"grid", "sm80"} & suites.keys():
        wanted = (it for it in suites[name] if it.queries in (chosen.lengths or [it.queries]))
        suites[name] = [it for it in wanted if it.dim in (chosen.dims or [it.dim])]
    if not any(suites.values()):
        parser.error("no call has those lengths and head sizes")
    status = 0
    for name, path in harness.each_suite(chosen):
        if name == "memory":
            report_memory(path)
            continue
        status |= harness.run(
            map(Call.case, suites[name]),
            seconds=chosen.seconds,
            mean_target=1.10 if name == "grid" else None,
            error_target=1.0 if name == "float32" else harness.ERROR_TARGET,
            json_path=path,
            conclude={"small": conclude_small, "decode": conclude_decode}.get(name),
        )
    return status


if __name__ == "__main__":
    raise SystemExit(main())
