"""A contraction of two tensors as one GEMM. Modes fold by their strides into M, N, K and the batch axes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from nbkern.ops.arrays.contractions.subscripts import Modes
from nbkern.ops.arrays.contractions.tensors import Lengths, Tensor, among, size_of, without
from nbkern.ops.arrays.mapping import convert
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.dispatch import Method, Outcome, multiply
from nbkern.ops.gemm.problem import Problem
from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.tiles import BATCH_AXES
from nbkern.plan.traced import most

_SHORTEST_SIDE = 64  # of matrices that are only a part of M or N. With less, most of each tile would be empty
_COPIES = ["".join(names) for count in range(4) for names in itertools.combinations("abc", count)]


class _Folding(NamedTuple):
    """Each axis of the GEMM is a run of modes."""

    copied: str  # which of a, b and c are laid out anew
    batch: list[Modes]  # with the runs of M and N that are not `rows` and `columns`
    rows: Modes
    columns: Modes
    terms: Modes


def contract(program: ProgramBuilder, a: Tensor, b: Tensor, c: Tensor, lengths: Lengths, method: Method) -> Outcome:
    """Each mode is in at least two of them."""
    tensors = {"a": a, "b": b, "c": c}
    found = filter(None, (_folding(tensors, copied, lengths) for copied in _COPIES))
    best = next(found)
    if best.copied:
        best = min([best, *found], key=lambda it: sum(tensors[name].view.layout.size for name in it.copied))
    copied, batch, rows, columns, terms = best
    outer = sum(batch, ())
    sizes = [size_of(run, lengths) for run in (outer, rows, columns, terms)]
    title = "{:,} of {:,} x {:,} x {:,}".format(*sizes)
    if most(*sizes) > MAX_LENGTH:
        raise ValueError(f"The matrix products would be {title}; each number can be {MAX_LENGTH:,} at most.")
    program.reasons.append(f"The axes fold into matrix products: {title}.")

    sides = {"a": (rows, terms), "b": (terms, columns), "c": (rows, columns)}
    for name in copied:
        given, (first, second) = tensors[name], sides[name]
        converts = name != "c" and not method.dtype.is_integer  # 8-bit integers reach the tensor cores as they are
        nearest = among(given.modes, first + second)[-1:]  # stays so, which keeps the copy's reads and writes together
        groups = among(outer, given.modes), *((second, first) if among(first, nearest) else (first, second))
        tensors[name] = made = Tensor.scratch(program, groups, lengths, method.dtype if converts else given.view.dtype)
        if name != "c":
            convert(program, given.along(made.modes, lengths), made.view, "permute an operand whose axes do not fold")
    problem = Problem.dense(*(tensors[name].folded([*batch, *sides[name]], lengths) for name in "abc"))
    is_by_columns = columns and among(rows, tensors["c"].modes[-1:])  # and kernels store rows best
    outcome = multiply(program, problem.T if is_by_columns else problem, method)
    if "c" in copied:
        convert(program, tensors["c"].along(c.modes, lengths), c.view, "permute the product")
    return outcome


def _folding(tensors: dict[str, Tensor], copied: str, lengths: Lengths) -> _Folding | None:
    """None if those that are not copied do not suit a GEMM as they lie. To copy all three always serves."""
    a, b, c = (it.modes for it in tensors.values())
    fixed = {name: it for name, it in tensors.items() if name not in copied}
    nearest = {name: it.modes[-1:] for name, it in fixed.items()}

    def runs(modes: Modes, names: str) -> list[Modes]:
        return _runs(modes, [fixed[name] for name in names if name in fixed], lengths)

    terms, batch, sides = runs(without(a, c), "ab"), runs(among(among(c, a), b), "abc"), []
    if len(terms) > 1:
        return None
    for modes, names in (without(a, b), "ac"), (without(b, a), "bc"):
        found, wanted = runs(modes, names) or [()], sum((nearest.get(name, ()) for name in names), ())
        side = max(found, key=lambda run: (bool(among(run, wanted)), size_of(run, lengths)))
        if len(found) > 1 and size_of(side, lengths) < _SHORTEST_SIDE:
            return None
        batch += [run for run in found if run != side]
        sides.append(side)
    # Tiles are moved along their lines. Dot products are not: neighbouring threads take neighbouring ones.
    is_scattered = any(sides) and any(among(run, mode) for run in batch for mode in nearest.values())
    if is_scattered or len(batch) > BATCH_AXES:
        return None
    return _Folding(copied, batch, sides[0], sides[1], terms[0])


def _runs(modes: Modes, tensors: Sequence[Tensor], lengths: Lengths) -> list[Modes]:
    """Cuts the modes into as few runs as can be, each of which is one axis in all these tensors."""
    runs: list[Modes] = []
    for mode in among(tensors[0].modes, modes) if tensors else modes:
        if runs and all(it.stride(runs[-1][-1]) == it.stride(mode) * lengths[mode] for it in tensors):
            runs[-1] += (mode,)
        else:
            runs.append((mode,))
    return runs
