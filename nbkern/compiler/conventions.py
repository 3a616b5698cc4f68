"""How a kernel and its device functions are entered and left."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.callconv import CUDACallConv

from nbkern.compiler.storage import FRAME


class TrappingConvention(CUDACallConv):
    """An exception stops the whole kernel. Returning from one thread would leave the others waiting for it."""

    frame: ir.Value  # the thread's cells
    rules: Any  # those that typed the function; Numba hands its lowering nothing else of ours

    def __init__(self, context: Any, name: str) -> None:
        super().__init__(context)
        self.name = name

    def mangler(self, name: str, *args: Any, **kwargs: Any) -> str:
        if name.startswith(".numba"):  # one of Numba's helpers, such as the one for a float's `%`
            return super().mangler(name, *args, **kwargs)
        return self.name  # Numba's own names count its compilations, which would make the PTX differ between runs

    def _trap(self, builder: ir.IRBuilder, *args: Any, **kwargs: Any) -> None:
        trap = cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.VoidType(), []), "llvm.trap")
        builder.call(trap, [])
        builder.unreachable()

    return_user_exc = return_dynamic_user_exc = return_status_propagate = return_exc = _trap


class DeviceConvention(TrappingConvention):
    """Takes the caller's cells first, and returns the result itself."""

    def get_function_type(self, result: types.Type, arguments: Sequence[types.Type]) -> ir.FunctionType:
        value_type, returned = self.context.get_value_type, self.context.data_model_manager[result].get_return_type()
        return ir.FunctionType(returned, [FRAME.as_pointer(), *map(value_type, arguments)])

    def decorate_function(self, function: ir.Function, *args: Any, **kwargs: Any) -> None:
        function.attributes.add("alwaysinline")  # ptxas serializes a wgmma in a function that is really called
        function.attributes.add("convergent")

    def decode_arguments(self, builder: ir.IRBuilder, kinds: Any, function: ir.Function) -> list[ir.Value]:
        self.frame, *arguments = function.args
        return arguments

    def return_value(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        builder.ret(value)
