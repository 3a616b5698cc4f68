"""The instructions behind `nbkern.fast`."""

from __future__ import annotations

from nbkern import fast
from nbkern.compiler.binder import bind
from nbkern.compiler.duals import Dual, WithSlopes
from nbkern.compiler.floats import as_floats
from nbkern.compiler.python_numbers import PythonNumber, as_python
from nbkern.compiler.values import Scalar, Value, convert, libdevice, select
from nbkern.plan.dtypes import float32

_math = bind("math")

_NO_TAIL = 40.0  # beyond which it is 0 even in float64
# A polynomial, from its highest power. It falls all the way, and its worst error in the tail itself is least: 2e-8.
_LOG2_OF_TAIL = (
    *(-1.59336388e-6, 2.62789081e-5, -1.32152663e-4, -2.48154669e-4, 7.18426942e-3),
    *(-5.25634302e-2, -0.459191264, -1.15110658, -1.0),
)


def _emit(name: str, *operands: Scalar) -> Value:
    if any(isinstance(x, Dual) for x in operands):
        return WithSlopes(getattr(fast, name), getattr(fast, name))(*operands)
    if python := next((x.arithmetic for x in operands if isinstance(x, PythonNumber)), None):
        return as_python(_emit(name, *(convert(x, python.float_type(*operands)) for x in operands)), python)
    x, *others = as_floats(*operands)
    if name == "gelu":
        return _gelu(x)
    if name != "fma" and x.dtype == float32:
        return getattr(_math, name)(x)
    return 1 / x if name == "reciprocal" else libdevice(name, x, *others)


def _gelu(x: Value) -> Value:
    """max(x, 0), less |x| times the normal distribution's tail beyond |x|. In float32 it is half the work of erf."""
    distance = libdevice("fmin", abs(x), convert(_NO_TAIL, x.dtype))
    if x.dtype == float32:
        exponent: Scalar = _LOG2_OF_TAIL[0]
        for coefficient in _LOG2_OF_TAIL[1:]:
            exponent = _emit("fma", distance, exponent, coefficient)
        tail = _math.exp2(exponent)
    else:
        tail = 0.5 * libdevice("erfc", distance * 0.5**0.5)
    return _emit("fma", -distance, tail, select(x < 0, 0.0, x))


fast.emitter_for.register(Value | Dual, lambda operand: _emit)
