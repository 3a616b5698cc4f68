"""Tables among a kernel's parameters. They travel with the launch, so they need no upload, and a graph keeps them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.compiler.promotion import LLVM
from nbkern.compiler.shapes import flatten, rebuild
from nbkern.compiler.storage import Parameter
from nbkern.compiler.tracing import builder, trace
from nbkern.compiler.values import Scalar, Value, convert, undefined
from nbkern.plan.dtypes import DType, int64


@dataclass(frozen=True)
class ParameterTable:
    """A kernel parameter, filled by `table_argument`: rows of one record of numbers and pointers, indexed at run time.

    Rows that the launch does not give are zeros. All of a kernel's parameters can take 32,764 bytes.
    """

    columns: Any  # the record, with the address of a column for each of its parameters
    _dtypes: tuple[DType, ...]

    @classmethod
    def describe(cls, row: Any, length: int) -> ParameterTable:
        fields: list[Parameter] = []
        shape, columns = flatten(row, fields), (Parameter(it.kind, length) for it in fields)
        return cls(rebuild(shape, lambda _: next(columns)), tuple(it.dtype for it in fields))

    def __getitem__(self, index: Scalar) -> Any:
        addresses: list[Value] = []
        shape = flatten(self.columns, addresses)
        values = (_load(address, dtype, index) for address, dtype in zip(addresses, self._dtypes, strict=True))
        return rebuild(shape, lambda _: next(values))


def _load(column: Value, dtype: DType, index: Scalar) -> Value:
    """By indexing a pointer, which NVVM often follows back to the parameters, and then reads as constant memory."""
    if trace().lowering is None:
        return undefined(dtype)
    code = builder()
    first = code.inttoptr(column.llvm, LLVM[dtype].as_pointer())
    return Value(dtype, code.load(code.gep(first, [convert(index, int64).llvm], inbounds=True), align=dtype.itemsize))
