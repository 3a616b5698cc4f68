"""How the modes of a contraction fold by their strides into a GEMM's M, N, K and batch axes, with the least copying.

It tries each subset of the three arrays as those to copy, and takes the smallest that serves. A copy is needed if the
summed modes are not neighbours in the same order in both operands ("akl,lkc->ac"), if an array's closest elements lie
along a batch axis ("ikc,jkc->ijc"), if the part of M or N that folds is short, or if over three batch axes remain. On
the 16-bit tensor cores, K ("bhsd,hdm->bsm") or the result's M and N ("sic,sjd->ijcd") may instead be nested.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nbkern.kernels.gemm.plan import NARROW_TILE
from nbkern.ops.arrays.contractions.subscripts import Modes
from nbkern.ops.arrays.contractions.tensors import Lengths, Tensor, among, size_of, without
from nbkern.ops.gemm.operands.nested import DEEPEST
from nbkern.plan.arithmetic import round_up
from nbkern.plan.tiles import BATCH_AXES, aligned_major, suits_tma_stores

SHORTEST_SIDE = 64  # of matrices that are only a part of M or N. With less, most of each tile would be empty
_MOST_PADDING = 8  # a nested K may grow by one part in so many, which costs about what a copy would
_COPIES = ["".join(names) for count in range(4) for names in itertools.combinations("abc", count)]

Tensors = Mapping[str, Tensor]  # a, b and c. Each mode is in at least two of them


class Folding(NamedTuple):
    """Each axis of the GEMM is a run of modes. A nested one is two runs, the outer and the inner."""

    copied: str  # which of a, b and c are laid out anew
    batch: list[Modes]  # with the runs of M and N that are not `rows` and `columns`
    rows: Modes
    columns: Modes
    terms: Modes  # the inner run, if K is nested
    outer_terms: Modes = ()
    outer_in_c: Modes = ()  # of `rows` and `columns`, the outer runs of those that are nested there


class Nests(NamedTuple):
    """What the kernels of this product can take nested."""

    terms: bool
    result: bool


def best_folding(tensors: Tensors, lengths: Lengths, nests: Nests) -> Folding:
    found = (it for copied in _COPIES for it in _foldings(tensors, copied, lengths, nests))
    if not (first := next(found)).copied:
        return first
    return min([first, *found], key=lambda it: sum(tensors[name].view.layout.size for name in it.copied))


def _foldings(tensors: Tensors, copied: str, lengths: Lengths, nests: Nests) -> Iterator[Folding]:
    """None if those that are not copied do not suit a GEMM as they lie. To copy all three always serves."""
    a, b, c = (it.modes for it in tensors.values())
    fixed = {name: it for name, it in tensors.items() if name not in copied}
    nearest = {name: it.modes[-1:] for name, it in fixed.items()}

    def runs(modes: Modes, names: str) -> list[Modes]:
        holders = [fixed[name] for name in names if name in fixed]
        return runs_of(among(holders[0].modes, modes) if holders else modes, holders, lengths)

    terms, batch, sides = runs(without(a, c), "ab"), runs(among(among(c, a), b), "abc"), []
    if len(terms) > 1 + (nests.terms and copied in ("", "c")):
        return
    for modes, names in (without(a, b), "ac"), (without(b, a), "bc"):
        found, wanted = runs(modes, names) or [()], sum((nearest.get(name, ()) for name in names), ())
        side = max(found, key=lambda run: (bool(among(run, wanted)), size_of(run, lengths)))
        if len(found) > 1 and size_of(side, lengths) < SHORTEST_SIDE:
            return
        batch += [run for run in found if run != side]
        sides.append(side)
    # Tiles are moved along their lines. Dot products are not: neighbouring threads take neighbouring ones.
    is_scattered = any(sides) and any(among(run, mode) for run in batch for mode in nearest.values())
    if is_scattered or len(batch) > BATCH_AXES:
        return
    plain = Folding(copied, batch, sides[0], sides[1], terms[0])
    nested = _nested_in_c(plain, tensors["c"], lengths) if nests.result and "c" in copied else None
    for folding in filter(None, (nested, plain)):
        yield from [folding] if len(terms) == 1 else _nested_in_k(folding, terms, tensors, lengths)


def _nested_in_k(folding: Folding, runs: list[Modes], tensors: Tensors, lengths: Lengths) -> Iterator[Folding]:
    """The outer of the two runs takes the place of a batch axis in the operands' loads."""
    if len(folding.batch) == BATCH_AXES or not _is_wide(folding, lengths):
        return
    for outer, inner in runs, runs[::-1]:
        count, sides = size_of(inner, lengths), {"a": folding.rows, "b": folding.columns}
        parts = (tensors[name].folded([*folding.batch, outer, side, inner], lengths) for name, side in sides.items())
        if (round_up(count, DEEPEST) - count) * _MOST_PADDING <= count and all(map(aligned_major, parts)):
            yield folding._replace(terms=inner, outer_terms=outer)


def _nested_in_c(folding: Folding, c: Tensor, lengths: Lengths) -> Folding | None:
    """The same with no copy of the result, if M and N are at most two runs each there."""
    batch = [part for run in folding.batch for part in runs_of(run, [c], lengths)]
    sides = [runs_of(side, [c], lengths) for side in (folding.rows, folding.columns)]
    if len(batch) > BATCH_AXES or max(map(len, sides)) > 2 or not _is_wide(folding, lengths):
        return None
    outer = [run for runs in sides for run in runs[:-1]]
    parts = c.folded([*batch, *outer, *(runs[-1] for runs in sides)], lengths)
    if not suits_tma_stores(parts.mT if c.modes[-1] in folding.rows else parts):
        return None
    return folding._replace(copied=folding.copied.removesuffix("c"), batch=batch, outer_in_c=sum(outer, ()))


def _is_wide(folding: Folding, lengths: Lengths) -> bool:
    """A thin product needs the narrow tiles, deep and swapped, or dot products. Those take nothing nested."""
    return all(size_of(side, lengths) > NARROW_TILE for side in (folding.rows, folding.columns))


def runs_of(modes: Modes, tensors: Sequence[Tensor], lengths: Lengths) -> list[Modes]:
    """Cuts the modes, in this order, into as few runs as can be, each of which is one axis in all these tensors."""
    runs: list[Modes] = []
    for mode in modes:
        if runs and all(it.stride(runs[-1][-1]) == it.stride(mode) * lengths[mode] for it in tensors):
            runs[-1] += (mode,)
        else:
            runs.append((mode,))
    return runs
