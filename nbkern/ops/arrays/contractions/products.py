"""A contraction of two tensors as one GEMM."""

from __future__ import annotations

from dataclasses import replace

from nbkern.ops.arrays.contractions.folding import Folding, Nests, Tensors, best_folding
from nbkern.ops.arrays.contractions.tensors import Lengths, Tensor, among, size_of, without
from nbkern.ops.arrays.mapping import convert
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.gemm.batches import NestedResults
from nbkern.ops.gemm.dispatch import Method, Outcome, multiply, multiply_reals
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.operands.nested import Nested
from nbkern.ops.gemm.problem import Problem
from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.card import Card
from nbkern.plan.traced import most


def contract(program: ProgramBuilder, a: Tensor, b: Tensor, c: Tensor, lengths: Lengths, method: Method) -> Outcome:
    """Each mode is in at least two of them."""
    tensors = {"a": a, "b": b, "c": c}
    folding = best_folding(tensors, lengths, _nests(a, b, c, method, program.card))
    copied, batch, rows, columns, terms, outer_terms, outer_in_c = folding
    outer = sum(batch, ())
    sizes = [size_of(run, lengths) for run in (outer, rows, columns, outer_terms + terms)]
    title = "{:,} of {:,} x {:,} x {:,}".format(*sizes)
    if most(*sizes) > MAX_LENGTH:
        raise ValueError(f"The matrix products would be {title}; each number can be {MAX_LENGTH:,} at most.")
    program.reasons.append(f"The axes fold into matrix products: {title}.")
    program.reasons += ["K runs over two axes, which the loads walk in turn."] * bool(outer_terms)
    program.reasons += ["M or N runs over two axes of the result, which the stores follow."] * bool(outer_in_c)

    sides = {"a": (rows, terms), "b": (terms, columns), "c": (rows, columns)}
    for name in copied:
        given, (first, second) = tensors[name], sides[name]
        converts = name != "c" and not method.dtype.is_integer  # 8-bit integers reach the tensor cores as they are
        nearest = among(given.modes, first + second)[-1:]  # stays so, which keeps the copy's reads and writes together
        groups = among(outer, given.modes), *((second, first) if among(first, nearest) else (first, second))
        tensors[name] = made = Tensor.scratch(program, groups, lengths, method.dtype if converts else given.view.dtype)
        if name != "c":
            convert(program, given.along(made.modes, lengths), made.view, "permute an operand whose axes do not fold")
    # `multiply` merges axes by their strides, which do not tell all of a nested result.
    outcome = (multiply_reals if outer_in_c else multiply)(program, _problem(tensors, folding, lengths), method)
    if "c" in copied:
        convert(program, tensors["c"].along(c.modes, lengths), c.view, "permute the product")
    return outcome


def _nests(a: Tensor, b: Tensor, c: Tensor, method: Method, card: Card) -> Nests:
    """Only the 16-bit tensor cores' kernels can."""
    path, dtype = method.on(card)
    of_terms = path != "portable" and dtype.bits == 16 and a.view.dtype == b.view.dtype == dtype
    return Nests(of_terms, NestedResults.pays(c.view.layout.size, path, dtype, method.config, card))


def _problem(tensors: Tensors, folding: Folding, lengths: Lengths) -> Problem:
    """Transposed, if the result's closest elements lie along M: kernels store rows best."""
    _, batch, rows, columns, terms, outer_terms, outer_in_c = folding
    a, b, c = tensors.values()
    if columns and among(rows, c.modes[-1:]):
        a, b, rows, columns = b, a, columns, rows
    left, right = (
        Nested.of(it.folded([*batch, outer_terms, side, terms], lengths))
        if outer_terms
        else Operand(it.folded([*batch, side, terms], lengths))
        for it, side in ((a, rows), (b, columns))
    )
    problem = Problem(left, right.T, c.folded([*batch, rows, columns], lengths))
    if not outer_in_c:
        return problem
    inner = c.folded([without(side, outer_in_c) for side in (rows, columns)], lengths)
    outer = c.folded([among(side, outer_in_c) for side in (rows, columns)], lengths)
    return replace(problem, batching=NestedResults(inner.shape, outer.strides))
