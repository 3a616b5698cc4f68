"""Device functions: Python with run-time control flow, compiled by Numba under the kernel's rules and inlined."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

from numba.cuda.descriptor import cuda_target

from nbkern.compiler.bridge import from_numba, shape_of, to_numba, type_of
from nbkern.compiler.conventions import DeviceConvention
from nbkern.compiler.mistakes import mistake
from nbkern.compiler.shapes import NumbaValue, flatten
from nbkern.compiler.tracing import compilation, trace
from nbkern.errors import CompileError
from nbkern.plan.dtypes import DType


@dataclass(frozen=True)
class DeviceFunction:
    function: Callable[..., Any]
    float_type: DType | None = None  # given for a plain function, whose numbers are Python's
    results: int | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        expected = signature(self.function)
        try:
            bound = expected.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.function.__name__}({', '.join(expected.parameters)}): {error}") from None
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

    def refusal(self, reason: str) -> CompileError:
        """For a caller that cannot use the result. It names the function's line, and not the kernel's."""
        compilation().plain_mistakes.append(error := mistake(self.function, None, reason))
        return error

    def _compile(self, kinds: tuple[Any, ...]) -> Any:
        from nbkern.compiler.pipeline import compile_function  # which needs this module to type a call

        known, key = compilation().device_functions, (self, kinds)
        if known.get(key, True) is None:
            raise TypeError(f"{self.function.__name__} calls itself, so it cannot be inlined")
        if key not in known:
            known[key] = None
            name = f"nbkern_device_function_{next(compilation().serial_numbers)}"
            try:
                convention = DeviceConvention(cuda_target.target_context, name)
                compiled = compile_function(self.function, kinds, convention, self.float_type)
                self._check_results(compiled.signature.return_type)
                known[key] = compiled
            except CompileError as error:
                if self.float_type:
                    compilation().plain_mistakes.append(error)
                raise
            finally:
                if known[key] is None:
                    del known[key]
        return known[key]

    def _check_results(self, kind: Any) -> None:
        shape = shape_of(kind)
        parts = shape.parts if shape and shape.kind == "tuple" else (shape,)
        if self.results and not (len(parts) == self.results and all(part and part.is_scalar for part in parts)):
            wanted = "a number" if self.results == 1 else f"{self.results} numbers"
            advice = (
                "A tuple of another length needs a return annotation, such as tuple[nbkern.PerElement, nbkern.RowSum]."
            )
            raise mistake(self.function, None, f"It must return {wanted} on every path, not {kind}. {advice}")


def device_function(function: Any) -> DeviceFunction:
    """Marks a helper whose `if` and `for` run on the GPU. It is inlined, and kernels and other helpers can call it."""
    return function if isinstance(function, DeviceFunction) else DeviceFunction(getattr(function, "py_func", function))


def plain_function(function: Any, float_type: DType, results: int | None = None) -> DeviceFunction:
    """A user's function of numbers, which must return so many. It computes as Python does, with floats of this type."""
    return DeviceFunction(getattr(function, "py_func", function), float_type, results)
