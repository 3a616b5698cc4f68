"""The instructions behind `nbkern.fast`."""

from __future__ import annotations

from nbkern import fast
from nbkern.compiler.binder import bind
from nbkern.compiler.floats import as_floats
from nbkern.compiler.python_numbers import PythonNumber, as_python
from nbkern.compiler.values import Scalar, Value, convert, libdevice
from nbkern.plan.dtypes import float32

_math = bind("math")


def _emit(name: str, *operands: Scalar) -> Value:
    if python := next((x.arithmetic for x in operands if isinstance(x, PythonNumber)), None):
        return as_python(_emit(name, *(convert(x, python.float_type(*operands)) for x in operands)), python)
    x, *others = as_floats(*operands)
    if name != "fma" and x.dtype == float32:
        return getattr(_math, name)(x)
    return 1 / x if name == "reciprocal" else libdevice(name, x, *others)


fast.emitter_for.register(Value, lambda operand: _emit)
