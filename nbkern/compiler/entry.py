"""A kernel's entry point, and its way from Python to a cubin.

NVVM makes the PTX, and whole-program ptxas the cubin, since the linker behind Numba's own launch ignores `setmaxnreg`.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from cuda.bindings.nvvm import nvvmError
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.cudadrv import nvvm
from numba.cuda.descriptor import cuda_target

from nbkern import sources, toolchain
from nbkern.compiler.bridge import shape_of, to_numba, type_of
from nbkern.compiler.conventions import TrappingConvention
from nbkern.compiler.numba_setup import numba_targeting
from nbkern.compiler.pipeline import compile_function
from nbkern.compiler.promotion import LLVM
from nbkern.compiler.shapes import flatten, rebuild, register_names
from nbkern.compiler.storage import FRAME, Parameter, hang_report
from nbkern.compiler.tracing import Compilation, compilation, compiling, tracing
from nbkern.compiler.values import Value, convert
from nbkern.errors import CompileError
from nbkern.plan import hang
from nbkern.plan.arithmetic import round_up
from nbkern.plan.block import BlockPlan
from nbkern.plan.dtypes import BY_NAME, bool_, int64, uint8
from nbkern.plan.image import POINTER, TENSOR_MAP, TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES, KernelImage, ParameterSlot


@dataclass(frozen=True)
class Kernel:
    """A kernel's body, its block, and for each of its parameters a `Parameter` or a record that holds some."""

    body: Callable[..., None]
    block: BlockPlan
    parameters: Mapping[str, Any]
    # Compile-time Python for every thread. `enter` runs first, and gives the body its arguments; `leave` runs last.
    enter: Callable[[list[Any]], list[Any]] = list
    leave: Callable[[], None] | None = None
    ptxas_options: tuple[str, ...] = ()


class _ParameterBlock:
    """All parameters travel as one block of bytes, in which tensor maps can be addressed where they lie."""

    def __init__(self, named: Sequence[tuple[str, Parameter]]) -> None:
        self.parameters = dict(named)
        self.slots: dict[str, ParameterSlot] = {}
        end = 0
        for name, parameter in sorted(named, key=lambda pair: -self._size(pair[1])):  # so each is aligned
            self.slots[name] = ParameterSlot(name, parameter.kind, end, parameter.length)
            end += self._size(parameter) * (parameter.length or 1)
        self.size = round_up(max(end, 1), 16)  # NVVM widens the last loads to 16 bytes

    @staticmethod
    def _size(parameter: Parameter) -> int:
        return {TENSOR_MAP: TENSOR_MAP_BYTES, POINTER: 8}.get(parameter.kind) or BY_NAME[parameter.kind].itemsize

    def read(self, builder: ir.IRBuilder, block: ir.Value, name: str) -> Value:
        parameter, word = self.parameters[name], ir.IntType(32)
        address = builder.gep(block, [word(0), word(self.slots[name].offset)], inbounds=True)
        if parameter.kind == TENSOR_MAP or parameter.length:
            return Value(int64, builder.ptrtoint(address, LLVM[int64]))
        stored = uint8 if parameter.dtype == bool_ else parameter.dtype
        value = builder.load(builder.bitcast(address, LLVM[stored].as_pointer()), align=stored.itemsize)
        return convert(Value(stored, value), parameter.dtype)


class _EntryConvention(TrappingConvention):
    def __init__(self, kernel: Kernel, block: _ParameterBlock) -> None:
        super().__init__(cuda_target.target_context, _symbol_of(kernel.body))
        self.kernel, self.block = kernel, block

    def _tracing(self, builder: ir.IRBuilder) -> AbstractContextManager[Any]:
        place = SimpleNamespace(line=self.kernel.body.__code__.co_firstlineno)
        return tracing(SimpleNamespace(builder=builder, call_conv=self, loc=place))

    def get_function_type(self, result: types.Type, arguments: Any) -> ir.FunctionType:
        self.result = result
        return ir.FunctionType(ir.VoidType(), [ir.ArrayType(ir.IntType(8), self.block.size).as_pointer()])

    def decorate_function(self, function: ir.Function, *args: Any, **kwargs: Any) -> None:
        # As text: NVVM reads LLVM 7's syntax for targets before Blackwell, and llvmlite writes only the later one.
        by_value = "byval" if compilation().capability < (10, 0) else f"byval({function.args[0].type.pointee})"
        function.args[0].attributes._to_list = lambda *args: [f"{by_value} align {TENSOR_MAP_ALIGNMENT}"]
        function.args[0].attributes.add("byval")

    def decode_arguments(self, builder: ir.IRBuilder, kinds: Any, function: ir.Function) -> list[ir.Value]:
        self.frame = cgutils.alloca_once_value(builder, FRAME(None))
        with self._tracing(builder):
            for cell, compute in compilation().invariants.items():
                cell.write(compute())
            values = {name: self.block.read(builder, function.args[0], name) for name in self.block.parameters}
            if hang.PARAMETER in values:
                hang_report.write(values.pop(hang.PARAMETER))
            in_order = iter(values.values())
            shapes = [shape_of(kind) for kind in kinds]
            objects = [rebuild(shape, lambda dtype: next(in_order)) for shape in shapes if shape is not None]
            return [to_numba(self.context, *pair) for pair in zip(self.kernel.enter(objects), kinds, strict=True)]

    def return_value(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        if self.result != types.none:
            raise TypeError(f"{self.name} is a kernel, so it cannot return a value")
        if self.kernel.leave:
            with self._tracing(builder):
                self.kernel.leave()
        builder.ret_void()


def _annotate(function: ir.Function, block: BlockPlan) -> None:
    module, word = function.module, ir.IntType(32)
    nvvm.set_cuda_kernel(function)
    # The bound on resident blocks sets the register budget. Without one, ptxas ignores setmaxnreg.
    facts = {"maxntidx": word(block.threads), "minctasm": word(block.resident_blocks)}
    facts["grid_constant"] = module.add_metadata([word(1)])
    if block.cluster > 1:
        facts |= {"cluster_dim_x": word(block.cluster), "cluster_dim_y": word(1), "cluster_dim_z": word(1)}
    for name, value in facts.items():
        module.add_named_metadata("nvvm.annotations", [function, name, value])


def _to_ptx(library: Any, target: str) -> str:
    options = {"opt": 3, "arch": target.replace("sm_", "compute_"), "prec_div": True, "prec_sqrt": True}
    unit = nvvm.CompilationUnit(options)
    try:
        for module in library.llvm_strs:
            unit.add_module(nvvm.llvm_replace(module).encode())
        unit.verify()
        unit.lazy_add_module(nvvm.LibDevice().get())
        ptx = unit.compile().decode().strip("\0")
    except nvvmError as error:
        raise CompileError(f"NVVM refused the kernel: {unit.get_log() or error}") from None
    return re.sub(r'(\.file\s+\d+ ")(.*)/(?=nbkern/)', _without_place_of_package, ptx)


def _without_place_of_package(file: re.Match[str]) -> str:
    return file[1] if toolchain.unescaped(file[2]) == str(sources.PACKAGE.parent) else file[0]


def _symbol_of(function: Callable[..., None]) -> str:
    """PTX's names are ASCII, and `_` is not one."""
    symbol = re.sub(r"\W", "_", function.__name__, flags=re.ASCII)
    return "kernel" if symbol == "_" else symbol


def compile_kernel(kernel: Kernel, target: str, debug: bool = False) -> KernelImage:
    """Compile for a target such as "sm_90a". No GPU is needed."""
    name, block = _symbol_of(kernel.body), kernel.block
    wanted = list(inspect.signature(kernel.body).parameters)
    if set(wanted) != set(kernel.parameters):
        raise CompileError(f"{name} takes {wanted}, but {list(kernel.parameters)} are described")
    kinds: list[types.Type] = []
    named: list[tuple[str, Parameter]] = []
    for parameter in wanted:
        leaves: list[Parameter] = []
        shape = flatten(kernel.parameters[parameter], leaves)
        kinds.append(type_of(shape))
        named += zip(register_names(shape, parameter), leaves, strict=True)
    parameters = _ParameterBlock([*named, (hang.PARAMETER, Parameter(POINTER))] if debug else named)

    capability = divmod(int(re.sub(r"\D", "", target)), 10)
    with numba_targeting(capability), compiling(Compilation(capability, debug)):
        try:
            library = compile_function(kernel.body, kinds, _EntryConvention(kernel, parameters)).library
        except CompileError as error:  # the author of a plain function wants their own line, not the kernel's
            raise next(iter(compilation().plain_mistakes), error) from None
        _annotate(library.get_function(name), block)
        ptx = _to_ptx(library, target)
    assembled = toolchain.assemble(ptx, target, kernel.ptxas_options)
    return KernelImage(
        name=name,
        target=target,
        ptx=ptx,
        cubin=assembled.cubin,
        ptxas_log=assembled.log,
        registers=assembled.registers,
        threads=block.threads,
        cluster=block.cluster,
        shared_bytes=block.shared_bytes,
        overlaps_previous=block.overlaps_previous and capability >= (9, 0),
        parameters=tuple(parameters.slots.values()),
        parameter_bytes=parameters.size,
        names=block.names,
    )
