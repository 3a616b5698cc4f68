"""Launches that each serve a list of matrices. No size chooses their tiles, so a new one seldom needs a new kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nbkern.kernels.gemm.plan import Batching, Gemm, Load
from nbkern.kernels.gemm.plan.portable import PortableGemm
from nbkern.kernels.gemm.plan.sm80 import AmpereGemm
from nbkern.kernels.repack.plan import ListedRepack
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import closer_major
from nbkern.plan.arithmetic import MAX_COUNT, ceil_div
from nbkern.plan.dtypes import DType
from nbkern.plan.listed import ENTRIES, by_launch, matrices_argument, tiles_argument
from nbkern.plan.program import NOWHERE, Work, numbered, table_argument
from nbkern.plan.schedule import Tiling
from nbkern.plan.strided import StridedAccess, has_vectors
from nbkern.plan.view import View

_LISTED = Batching("listed", is_static=False)


class Copy(NamedTuple):
    source: View
    target: View


class Product(NamedTuple):
    a: View
    b: View
    c: View


class Kind(NamedTuple):
    """What the products of one launch share."""

    path: str
    a: Load
    b: Load
    result_dtype: DType


def launch_copies(program: ProgramBuilder, copies: Sequence[Copy], purpose: str) -> None:
    """No copy may read what another writes."""
    by_plan: dict[ListedRepack, list[Copy]] = defaultdict(list)
    for source, target in copies:
        accesses = [StridedAccess.of(source), StridedAccess.of(target)]
        if source.dtype == target.dtype:  # one kernel serves all dtypes of a size
            accesses = [replace(it, dtype=it.dtype.unsigned) for it in accesses]
        copy = Copy(source, target) if closer_major(target) == "row" else Copy(source.mT, target.mT)
        by_plan[ListedRepack(*accesses)].append(copy)
    for plan, alike in by_plan.items():
        for some in by_launch(alike):
            sources, targets = zip(*some, strict=True)
            tiles = tiles_argument(targets, plan.ROWS, plan.COLUMNS)
            arguments = {"sources": matrices_argument(sources), "targets": matrices_argument(targets), "tiles": tiles}
            work = Work(bytes_moved=sum(map(_bytes, (*sources, *targets))))
            program.launch("repack.listed", plan, tiles["count"], arguments, purpose, work)


def launch_products(program: ProgramBuilder, kind: Kind, products: Sequence[Product]) -> None:
    """None has an empty result. The deepest go first, so that the blocks end at about the same time."""
    kernel, card = _kernel(kind, products), program.card
    tiling, room = kernel.tiling, card.sms * kernel.block.resident_on(card)
    program.reasons.append(
        f"{len(products):,} products of {kind.a.major}-major {kind.a.dtype} and {kind.b.major}-major {kind.b.dtype} "
        f"share tiles of {tiling.rows} x {tiling.columns} on the {kind.path} path, up to {ENTRIES} products a launch."
    )
    for some in by_launch(sorted(products, key=lambda it: -it.a.shape[1])):
        a, b, c = zip(*some, strict=True)
        tiles = tiles_argument(c, tiling.rows, tiling.columns)
        if tiles["count"] > MAX_COUNT:
            raise ValueError(f"The results would take more than {MAX_COUNT:,} tiles; split the products.")
        steps = [max(ceil_div(it.shape[1], tiling.depth), 1) for it in a]  # with no terms, one step reads zeros
        arguments = {
            "a": matrices_argument(a),
            "b": matrices_argument(b),
            "results": {"targets": numbered([matrices_argument(c)])},
            "partials": {"pointer": NOWHERE},
            "schedule": {"tiles": tiles, "steps": table_argument(steps)},
        }
        terms = tiling.depth * sum(tiling.count(it.shape) * count for it, count in zip(c, steps, strict=True))
        moved = kernel.dtype.bytes_of(terms * (tiling.rows + tiling.columns)) + sum(map(_bytes, c))
        work = Work.on_path(kind.path, terms * tiling.rows * tiling.columns, moved)
        program.launch(f"gemm.{kind.path}", kernel, min(tiles["count"], room), arguments, "multiply", work)


def _kernel(kind: Kind, products: Sequence[Product]) -> Gemm:
    common = replace(kind.a, kind="listed"), replace(kind.b, kind="listed"), kind.result_dtype
    size = kind.a.dtype.itemsize
    if kind.path == "sm80":
        tiling = Tiling(64, 64, 16) if size == 8 else Tiling(128, 128, 64 // size)
        vectorized = all(has_vectors(it.c, AmpereGemm.VEC) for it in products)
        return AmpereGemm(*common, tiling, 4, vectorized, batching=_LISTED)
    majors = kind.a.major, kind.b.major, "row"
    lines = (it if major == "row" else it.mT for views in products for it, major in zip(views, majors, strict=True))
    vectorized = all(has_vectors(it, PortableGemm.VEC) for it in lines if it.layout.size)
    return PortableGemm(
        *common, Tiling(64, 64, 8) if size == 8 else Tiling(128, 64, 16), 2, vectorized, batching=_LISTED
    )


def _bytes(view: View) -> int:
    return view.dtype.bytes_of(view.layout.size)
