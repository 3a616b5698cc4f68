"""In a user's function, NumPy's scalars are Python's numbers, and its elementwise functions are plain ones."""

from __future__ import annotations

import math
import types
from typing import Any

import numpy as np
from numba.cuda.core import ir as numba_ir
from numba.cuda.core.compiler_machinery import register_pass
from numba.cuda.core.ir_utils import get_definition, guard

from nbkern.compiler.folding import Folding
from nbkern.compiler.python_numbers import ceil, floor, rounded, trunc


def maximum(x: float, y: float) -> float:
    return x if (x > y) | (x != x) else y


def minimum(x: float, y: float) -> float:
    return x if (x < y) | (x != x) else y


def clip(x: float, low: float | None, high: float | None) -> float:
    raised = x if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


def _where(test: bool, x: float, y: float) -> float:
    return x if test else y


def sign(x: float) -> float:
    return 1 if x > 0 else -1 if x < 0 else x


def fmod(x: float, y: float) -> float:
    return math.copysign(abs(x) % abs(y), x)  # `math.fmod` would round integers first


def _square(x: float) -> float:
    return x * x


_ALIKE = "copysign exp exp2 expm1 fabs hypot isfinite isinf isnan log log10 log1p log2 sqrt"
_ANGULAR = "sin", "cos", "tan", "sinh", "cosh", "tanh"
_PLAIN: dict[Any, Any] = {getattr(np, name): getattr(math, name) for name in (*_ALIKE.split(), *_ANGULAR)}
_PLAIN |= {getattr(np, f"arc{name}"): getattr(math, f"a{name}") for name in (*_ANGULAR, "tan2")}
_PLAIN |= {np.absolute: abs, np.power: pow, np.sign: sign, np.square: _square}
_PLAIN |= {np.floor: floor, np.ceil: ceil, np.trunc: trunc, np.rint: rounded, np.round: rounded}
_PLAIN |= {np.maximum: maximum, np.minimum: minimum, np.clip: clip, np.where: _where, np.fmod: fmod}


def _plain(value: Any) -> Any:
    if isinstance(value, np.integer | np.floating | np.bool_):
        return float(value) if isinstance(value, np.floating) else value.item()
    if isinstance(value, np.ndarray) and not value.ndim:
        return _plain(value[()])
    return next((plain for known, plain in _PLAIN.items() if known is value), value)


@register_pass(mutates_CFG=False, analysis_only=False)
class ReplaceNumpyNames(Folding):
    """Numba would take `np.sqrt(2)` for a float64, which widens all that it meets, and has few ufuncs on a GPU."""

    _name = "nbkern_replace_numpy_names"

    def folded(self, function: Any, expr: Any) -> tuple[str, Any] | None:
        name, value = _named_value(function, expr)
        plain = _plain(value)
        is_attribute = isinstance(value, np.ndarray) and getattr(expr, "op", None)  # Numba would type it as its own
        return None if plain is value and not is_attribute else (name, plain)


def _named_value(function: Any, expr: Any) -> tuple[str, Any]:
    """Of a global, a closure or a module's attribute. The value is None for any other expression."""
    if isinstance(expr, numba_ir.global_types + numba_ir.freevar_types):
        return expr.name, expr.value
    if getattr(expr, "op", None) == "getattr":
        name, owner = _named_value(function, guard(get_definition, function, expr.value))
        if isinstance(owner, types.ModuleType):
            return f"{name}.{expr.attr}", getattr(owner, expr.attr, None)
    return "", None
