"""Which float64 products Hopper's kernel takes. The others stay on the sm80 path."""

from nbkern.ops.gemm.batches import Batch
from nbkern.ops.gemm.operands import Operand
from nbkern.ops.gemm.operands.complex_numbers import ComplexOperand
from nbkern.ops.gemm.problem import Problem


def suits(problem: Problem) -> bool:
    """Plain matrices, with no reduction: the planners of those count on the sm80 kernel's warps."""
    are_plain = {type(problem.a), type(problem.b)} <= {Operand, ComplexOperand} and type(problem.batching) is Batch
    return are_plain and not (problem.epilogue and (problem.epilogue.reduced or problem.epilogue.normalizes))
