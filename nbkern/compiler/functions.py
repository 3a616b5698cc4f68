"""Device functions: Python with run-time control flow, compiled by Numba under the kernel's rules and inlined."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

from numba.cuda.descriptor import cuda_target

from nbkern.compiler.bridge import from_numba, to_numba, type_of
from nbkern.compiler.conventions import DeviceConvention
from nbkern.compiler.shapes import NumbaValue, flatten
from nbkern.compiler.tracing import compilation, trace


@dataclass(frozen=True)
class DeviceFunction:
    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = signature(self.function).bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = list(bound.arguments.values())
        kinds = tuple(x.kind if isinstance(x, NumbaValue) else type_of(flatten(x, [])) for x in arguments)
        compiled, state = self._compile(kinds), trace()
        if state.lowering is None:
            return from_numba(compiled.signature.return_type, None)
        context, code, logged = state.lowering.context, state.builder, len(state.log)
        values = [to_numba(context, *pair) for pair in zip(arguments, kinds, strict=True)]
        del state.log[logged:]  # the dry run packed no arguments
        context.add_linking_libs([compiled.library])
        result = code.call(compiled.fndesc.declare_function(code.module), [state.lowering.call_conv.frame, *values])
        kind = compiled.signature.return_type
        return from_numba(kind, context.data_model_manager[kind].from_return(code, result))

    def _compile(self, kinds: tuple[Any, ...]) -> Any:
        from nbkern.compiler.pipeline import compile_function  # which needs this module to type a call

        known, key = compilation().device_functions, (self.function, kinds)
        if known.get(key, True) is None:
            raise TypeError(f"{self.function.__name__} calls itself, so it cannot be inlined")
        if key not in known:
            known[key] = None
            name = f"nbkern_device_function_{next(compilation().serial_numbers)}"
            try:
                known[key] = compile_function(self.function, kinds, DeviceConvention(cuda_target.target_context, name))
            finally:
                if known[key] is None:
                    del known[key]
        return known[key]


def device_function(function: Any) -> DeviceFunction:
    """Marks a function whose `if` and `for` run on the GPU. Kernels and compile-time Python can both call it."""
    return function if isinstance(function, DeviceFunction) else DeviceFunction(getattr(function, "py_func", function))
