"""FP8, int8 and grouped products against PyTorch's. Ratios are the peer's time over nbkern's."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

import nbkern
from benchmarks import harness

SIZES = (4096, 4096, 4096), (8192, 8192, 8192), (128, 8192, 8192)
FEW_TILES = {  # the groups' sizes, N and K
    "of rank 16": ([5, 30, 1, 12, 44, 9, 0, 27], 16, 4096),
    "of rank 64": ([90, 17, 200, 45], 64, 8192),
    "deep experts": ([3, 5], 512, 14336),
}
MEAN_TARGETS = {"fp8": 1.0, "int8": 1.0, "blocks": None, "grouped": None, "moe": None, "few": None}
BLOCKS = {"block_a": (1, 128), "block_b": (128, 128)}


def fp8(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda").to(torch.float8_e4m3fn)


def scales(*shape: int) -> torch.Tensor:
    return torch.rand(shape, device="cuda") + 0.5


def product_case(name: str, sizes: tuple[int, int, int], **fields: Any) -> harness.Case:
    m, n, k = sizes
    usual = {"make_output": lambda: torch.empty(m, n, dtype=torch.bfloat16, device="cuda"), "flops": 2 * m * n * k}
    return harness.Case(f"{name} {m}x{n}x{k}", **usual | fields)


def fp8_case(sizes: tuple[int, int, int], by: str, is_fast: bool) -> harness.Case:
    m, n, k = sizes
    shapes = ((m, 1), (1, n)) if by == "rows" else ((), ())
    peer = functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=is_fast)
    return product_case(
        f"{by}{', fast' * is_fast}",
        sizes,
        make_inputs=lambda: (fp8(m, k), fp8(n, k).T, *(scales(*shape) for shape in shapes)),
        reference=lambda a, b, scale_a, scale_b: (a * scale_a) @ (b * scale_b),
        contenders={"_scaled_mm": peer, "nbkern": functools.partial(nbkern.scaled_matmul, fast_accumulate=is_fast)},
    )


def int8_case(sizes: tuple[int, int, int]) -> harness.Case:
    m, n, k = sizes
    draw = functools.partial(torch.randint, -128, 128, dtype=torch.int8, device="cuda")
    return product_case(
        "int8",
        sizes,
        make_inputs=lambda: (draw((m, k)), draw((n, k)).T),
        make_output=lambda: torch.empty(m, n, dtype=torch.int32, device="cuda"),
        reference=lambda a, b: a.double() @ b.double(),
        contenders={"_int_mm": torch._int_mm, "nbkern": nbkern.matmul},
        tolerance=0.0,
    )


def block_case(sizes: tuple[int, int, int]) -> harness.Case:
    m, n, k = sizes
    across, deep = (math.ceil(size / 128) for size in (n, k))

    def by_tensor(a: torch.Tensor, b: torch.Tensor, *given: torch.Tensor, out: torch.Tensor) -> None:
        nbkern.scaled_matmul(a, b, given[0][0, 0], given[1][0, 0], out=out)

    def dequantized(a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor) -> torch.Tensor:
        by_row = scale_b.repeat_interleave(128, 1)[:, :n]
        return (a * scale_a.repeat_interleave(128, 1)[:, :k]) @ (b * by_row.repeat_interleave(128, 0)[:k])

    return product_case(
        "blocks",
        sizes,
        make_inputs=lambda: (fp8(m, k), fp8(n, k).T, scales(m, deep), scales(deep, across)),
        reference=dequantized,
        own_references={"by tensor": lambda a, b, scale_a, scale_b: a @ b * scale_a[0, 0] * scale_b[0, 0]},
        contenders={"by tensor": by_tensor, "nbkern": functools.partial(nbkern.scaled_matmul, **BLOCKS)},
        target=0.85,
    )


def group_sizes(kind: str) -> list[int]:
    if kind in FEW_TILES:
        return FEW_TILES[kind][0]
    drawn = torch.randint(0, 601, (64,), generator=torch.Generator().manual_seed(0))
    return [1024] * 32 if kind == "even" else drawn.tolist()


def grouped_case(kind: str, is_indexed: bool) -> harness.Case:
    """With indices, each row of `a` goes to two groups, as a token goes to two experts."""
    sizes, (n, k) = group_sizes(kind), FEW_TILES[kind][1:] if kind in FEW_TILES else (2048, 4096)
    rows, draw = sum(sizes), functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    counts = torch.tensor(sizes, dtype=torch.int32, device="cuda")
    ends, scatter = counts.cumsum(0, dtype=torch.int32), torch.randperm(rows, device="cuda")
    indices = {"gather": scatter // 2, "scatter": scatter} if is_indexed else {}
    unscatter = scatter.argsort()  # selecting rows is faster in PyTorch than scattering them

    def peer(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        if not is_indexed:
            return torch._grouped_mm(a, b, ends)
        return torch.index_select(
            torch._grouped_mm(a.index_select(0, indices["gather"]), b, ends), 0, unscatter, out=out
        )

    def reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        groups = (a[indices["gather"]] if is_indexed else a).split(sizes)
        product = torch.cat([group @ weights for group, weights in zip(groups, b, strict=True)])
        return product[unscatter] if is_indexed else product

    return product_case(
        f"{len(sizes)} {kind}{', indexed' * is_indexed}",
        (rows, n, k),
        make_inputs=lambda: (draw((rows + 1) // 2 if is_indexed else rows, k), draw(len(sizes), n, k).mT),
        reference=reference,
        contenders={
            "_grouped_mm": peer,
            "nbkern": functools.partial(nbkern.grouped_matmul, group_sizes=counts, **indices),
        },
        target=1.15 if is_indexed else 1.05,
    )


def few_tiles_case(kind: str) -> harness.Case:
    case = grouped_case(kind, is_indexed=False)
    whole = functools.partial(case.contenders["nbkern"], config=nbkern.GemmConfig(schedule="tiles"))
    contenders = {**case.contenders, "nbkern, K whole": whole}
    return dataclasses.replace(case, contenders=contenders, other_peers={"nbkern, K whole": 0.02}, target=1.0)


def suite(name: str) -> Iterator[harness.Case]:
    if name == "fp8":
        yield from itertools.starmap(fp8_case, itertools.product(SIZES, ("tensor", "rows"), (False, True)))
    elif name in ("int8", "blocks"):
        yield from map(int8_case if name == "int8" else block_case, SIZES)
    elif name == "few":
        yield from map(few_tiles_case, FEW_TILES)
    else:
        yield from (grouped_case(kind, is_indexed=name == "moe") for kind in ("even", "uneven"))


def rehearsals(name: str) -> list[harness.Rehearsal]:
    return harness.rehearsals_of(suite(name))


def main() -> int:
    parser = harness.argument_parser(__doc__, MEAN_TARGETS)
    parser.add_argument("--seconds", type=float, default=0.8, help="of timing for each case")
    chosen, status = parser.parse_args(), 0
    for name, path in harness.each_suite(chosen):
        status |= harness.run(suite(name), seconds=chosen.seconds, mean_target=MEAN_TARGETS[name], json_path=path)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
