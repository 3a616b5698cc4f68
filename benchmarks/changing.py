"""Shapes that change at every call: the host time of one never seen, against PyTorch's, and host memory over many.

Ratios are PyTorch's time over nbkern's. The kernels are compiled, but the process starts with nothing else known.
"""

import functools
import gc
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import astuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import nbkern
from benchmarks import fresh, harness, overhead
from benchmarks.figures import Figure, Figures
from nbkern.launch import cache

TARGET = 45.0  # µs
WIDTH, SPAN = 4096, 1000  # of the model; the shapes that one figure covers
BURST = 50  # calls between waits: too few to fill the launch queue
MEMORY_WIDTH, MEMORY_SHAPES, MEMORY_READINGS = 512, 100_000, 10
HEAD, GROUPED_HEADS, PARTS = 128, 4, 8  # PARTS are a batch's sequences, or experts
TOLERANCE = 0.03  # of the largest result

Call = Callable[[], Tensor]
Calls = Callable[[int], dict[str, Call]]  # for a size, the peer's call and then nbkern's


def pool(count: int) -> Callable[..., Tensor]:
    """Gives contiguous tensors of any shape, so that strides change with the sizes, as those of new tensors do."""
    values = torch.randn(count, dtype=torch.bfloat16, device="cuda")
    return lambda *shape: values[: math.prod(shape)].view(shape)


def cuts(total: int) -> list[int]:
    """Where PARTS uneven parts start, then where the last ends."""
    return [0, *sorted(random.Random(total).sample(range(1, total), PARTS - 1)), total]


def indices(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def linear(width: int, most: int) -> Calls:
    inputs, weight = pool(most * width), pool(width * width)(width, width)

    def calls(rows: int) -> dict[str, Call]:
        x = inputs(rows, width)
        return {"linear": lambda: functional.linear(x, weight), "nbkern": lambda: nbkern.linear(x, weight)}

    return calls


def decoding(width: int, most: int) -> Calls:
    heads = width // HEAD
    q = pool(PARTS * width)(PARTS, 1, heads, HEAD).transpose(1, 2)
    pools = [pool(PARTS * most * width // GROUPED_HEADS) for _ in "kv"]

    def calls(keys: int) -> dict[str, Call]:
        k, v = (it(PARTS, heads // GROUPED_HEADS, keys, HEAD) for it in pools)
        return {
            "FlashAttention-2": lambda: functional.scaled_dot_product_attention(q, k, v, enable_gqa=True),
            "nbkern": lambda: nbkern.attention(q, k, v),
        }

    return calls


def projections(width: int, most: int) -> Callable[[int], list[Tensor]]:
    """q, k and v of so many tokens."""
    pools = [(pool(most * it), it // HEAD) for it in (width, width // GROUPED_HEADS, width // GROUPED_HEADS)]
    return lambda tokens: [it(tokens, heads, HEAD) for it, heads in pools]


def prompts(width: int, most: int) -> Calls:
    project = projections(width, most)

    def calls(tokens: int) -> dict[str, Call]:
        q, k, v = (x.unsqueeze(0).transpose(1, 2) for x in project(tokens))
        attend = functional.scaled_dot_product_attention
        return {
            "FlashAttention-2": lambda: attend(q, k, v, is_causal=True, enable_gqa=True),
            "nbkern": lambda: nbkern.attention(q, k, v, is_causal=True),
        }

    return calls


def varlen(width: int, most: int) -> Calls:
    project, attend = projections(width, most), torch.ops.aten._flash_attention_forward.default

    def calls(tokens: int) -> dict[str, Call]:
        (q, k, v), ends = project(tokens), cuts(tokens)
        offsets, longest = indices(ends), max(b - a for a, b in itertools.pairwise(ends))
        keywords = {"max_seqlen_q": longest, "max_seqlen_k": longest, "is_causal": True, "causal_align": "top_left"}
        return {
            "FlashAttention-2": lambda: attend(q, k, v, offsets, offsets, longest, longest, 0.0, True, False)[0],
            "nbkern": lambda: nbkern.attention_varlen(q, k, v, offsets, offsets, **keywords),
        }

    return calls


def grouped(width: int, most: int) -> Calls:
    inputs, weights = pool(most * width), pool(PARTS * width * width // 2)(PARTS, width // 2, width).mT

    def calls(rows: int) -> dict[str, Call]:
        x, edges = inputs(rows, width), cuts(rows)
        ends, sizes = indices(edges[1:]), indices([b - a for a, b in itertools.pairwise(edges)])
        return {
            "_grouped_mm": lambda: torch._grouped_mm(x, weights, ends),
            "nbkern": lambda: nbkern.grouped_matmul(x, weights, sizes),
        }

    return calls


# With the sizes that they are drawn from
FAMILIES = {
    "linear": (linear, range(1, 8193)),
    "decoding": (decoding, range(1, 8193)),
    "prompts": (prompts, range(16, 4097)),
    "varlen": (varlen, range(16, 8193)),
    "grouped": (grouped, range(16, 8193)),
}
MEMORY_FAMILIES = linear, decoding, varlen, grouped
MEMORY_SIZES = range(16, 16 + MEMORY_SHAPES // len(MEMORY_FAMILIES))


def drawn(name: str) -> tuple[Calls, list[int]]:
    """No size comes twice. The first only starts the libraries."""
    family, sizes = FAMILIES[name]
    return family(WIDTH, sizes[-1]), random.Random(0).sample(sizes, 1 + 3 * SPAN)


def check(results: Iterable[Tensor]) -> None:
    first, second = (it.float() for it in results)
    torch.testing.assert_close(first, second, rtol=0, atol=TOLERANCE * first.abs().max().item())


def host_time(name: str) -> Figures:
    calls, (first, *sizes) = drawn(name)
    torch.empty(2**30, dtype=torch.uint8, device="cuda")  # the allocator keeps it, so no result waits for cudaMalloc
    microseconds: dict[str, list[float]] = {contender: [] for contender in calls(first)}
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would take milliseconds to plan each shape
        check(call() for call in calls(first).values())
        for start in range(0, len(sizes), BURST):
            burst, last = [calls(size) for size in sizes[start : start + BURST]], {}
            for contender in random.sample(list(microseconds), 2):
                torch.cuda.synchronize()
                for call in [it[contender] for it in burst]:
                    before = time.perf_counter()
                    last[contender] = call()
                    microseconds[contender].append((time.perf_counter() - before) * 1e6)
            check(last.values())
    found, peer = {}, next(iter(microseconds))
    for title, span in (("first", slice(SPAN)), ("third", slice(-SPAN, None))):
        for statistic in (statistics.median, statistics.mean):
            theirs, ours = (statistic(times[span]) for times in microseconds.values())
            case = f"{statistic.__name__} of the {title} {SPAN:,}"
            found[case] = Figure(ours, "µs", TARGET)
            found[f"{case}, against PyTorch"] = Figure(theirs / ours, target=1.0, peer=peer)
    return found


def memory() -> Figures:
    families = [family(MEMORY_WIDTH, MEMORY_SIZES[-1]) for family in MEMORY_FAMILIES]
    sizes, readings = random.Random(0).sample(MEMORY_SIZES, len(MEMORY_SIZES)), []
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    for part in range(MEMORY_READINGS):
        for size, calls in itertools.product(sizes[part::MEMORY_READINGS], families):
            calls(size)["nbkern"]()
        torch.cuda.synchronize()
        gc.collect()
        readings.append(overhead.resident_mib())
        print(f"{readings[-1]:.1f} MiB after {(part + 1) * MEMORY_SHAPES // MEMORY_READINGS:,} shapes", flush=True)
    return {
        "growth after the first tenth": Figure(readings[-1] - readings[0], "MiB"),
        "growth over the second half": Figure(
            readings[-1] - readings[len(readings) // 2 - 1], "MiB", overhead.FLAT_MIB
        ),
    }


SUITES = {**{name: functools.partial(host_time, name) for name in FAMILIES}, "memory": memory}


def measure(suite: str) -> dict[str, tuple]:
    return {name: astuple(figure) for name, figure in SUITES[suite]().items()}


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    def rehearse(calls: Calls, sizes: Iterable[int]) -> None:
        nbkern.precompile(lambda size: calls(size)["nbkern"](), zip(sizes))

    if suite != "memory":
        return [lambda: rehearse(*drawn(suite))]
    sizes = *MEMORY_SIZES[:512], *MEMORY_SIZES[512::32]
    return [lambda it=it: rehearse(it(MEMORY_WIDTH, MEMORY_SIZES[-1]), sizes) for it in MEMORY_FAMILIES]


def main() -> None:
    parser = harness.argument_parser(__doc__, SUITES)
    chosen, facts = parser.parse_args(), harness.environment()
    for name, path in harness.each_suite(chosen):
        kernels, found = cache.count(), measure(name)
        if cache.count() != kernels:
            print("Kernels were compiled meanwhile, so a new process measures again.")
            found = fresh.call("benchmarks.changing.measure", name, kernel_cache=str(cache.folder()))
        harness.publish(path, facts, {case: Figure(*fields) for case, fields in found.items()})


if __name__ == "__main__":
    main()
