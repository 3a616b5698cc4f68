"""Custom operations that run marked functions. A graph holds a function's key, and its operands in two lists."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbkern.ops.functions.marked import MarkedFunction, version_of, with_key
from nbkern.torch.operators import ListOperator
from nbkern.torch.refusals import UnsupportedError, check_no_tangents, check_tensors, refuse_second_derivatives

Values = list[Any]  # tensors, numbers and None

_TENSOR, _NUMBER, _NONE = "tn-"
_PACKED = "Tensor[] tensors, Scalar[]? numbers, str kinds"
_in_graphs: set[MarkedFunction] = set()  # kept, since a compiled backward pass may outlive the user's name for one


def checked(named: Iterable[tuple[str, Any]]) -> Values:
    values = []
    for name, value in named:
        value = value.item() if isinstance(value, np.generic) else value
        if not (value is None or isinstance(value, int | float | torch.SymInt | torch.SymFloat)):
            check_tensors(**{name: value})
        values.append(value)
    return values


def _packed(values: Values) -> tuple[list[Tensor], list[Any] | None, str]:
    tensors = [it for it in values if isinstance(it, Tensor)]
    numbers = [it for it in values if it is not None and not isinstance(it, Tensor)]
    kinds = [_TENSOR if isinstance(it, Tensor) else _NONE if it is None else _NUMBER for it in values]
    return tensors, numbers or None, "".join(kinds)


def unpacked(tensors: Sequence[Tensor], numbers: Sequence[Any] | None, kinds: str) -> Values:
    sources = {_TENSOR: iter(tensors), _NUMBER: iter(numbers or ())}
    return [None if kind == _NONE else next(sources[kind]) for kind in kinds]


class FunctionOperator:
    """`torch.ops.nbkern.<name>`, and `<name>_backward`. The first `functions` of its settings are keys, or None.

    `compute(values, *settings)` gives the results, and `describe` empty ones. `differentiate(values, grads, wanted,
    *settings)` gives the gradients of the values at the `wanted` places. These three get functions in place of keys.
    """

    def __init__(
        self,
        name: str,
        settings: str,
        functions: int,
        compute: Callable[..., list[Tensor]],
        describe: Callable[..., list[Tensor]],
        differentiate: Callable[..., list[Tensor]],
    ) -> None:
        self._functions = functions

        def forward(tensors: list[Tensor], numbers: Any, kinds: str, *settings: Any) -> list[Tensor]:
            check_no_tangents(tuple(tensors))
            return compute(unpacked(tensors, numbers, kinds), *self._resolved(settings))

        def forward_results(tensors: list[Tensor], numbers: Any, kinds: str, *settings: Any) -> list[Tensor]:
            _in_graphs.update(self._functions_in(settings))
            return describe(unpacked(tensors, numbers, kinds), *self._resolved(settings))

        def backward(
            tensors: list[Tensor], numbers: Any, kinds: str, count: int, wanted: list[int], *settings: Any
        ) -> list[Tensor]:
            """The first `count` values are the forward pass's, and the rest the gradients of its results."""
            check_no_tangents(tuple(tensors))
            values = unpacked([it.detach() for it in tensors], numbers, kinds)
            found = differentiate(values[:count], values[count:], wanted, *self._resolved(settings))
            return [it.reshape(values[at].shape).to(values[at]) for at, it in zip(wanted, found, strict=True)]

        def backward_results(
            tensors: list[Tensor], numbers: Any, kinds: str, count: int, wanted: list[int], *_: Any
        ) -> list[Tensor]:
            values = unpacked(tensors, numbers, kinds)
            return [values[at].new_empty(values[at].shape) for at in wanted]

        self._forward = ListOperator(name, f"({_PACKED}, {settings}) -> Tensor[]", forward)
        self._forward.register_fake(forward_results)
        self._forward.register_gradient(self._save, self._gradients)
        schema = f"({_PACKED}, int count, int[] wanted, {settings}) -> Tensor[]"
        self._backward = ListOperator(f"{name}_backward", schema, backward)
        self._backward.register_fake(backward_results)
        refuse_second_derivatives(self._backward, "a marked function")

    def __call__(self, values: Values, *settings: Any) -> list[Tensor]:
        return self._forward(*_packed(values), *settings)

    def _resolved(self, settings: Sequence[Any]) -> list[Any]:
        return [*(key and with_key(key) for key in settings[: self._functions]), *settings[self._functions :]]

    def _functions_in(self, settings: Sequence[Any]) -> list[MarkedFunction]:
        return [with_key(key) for key in settings[: self._functions] if key]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors, ctx.numbers, ctx.kinds, *ctx.settings = inputs
        ctx.versions = {it: version_of(it).version for it in self._functions_in(ctx.settings)}
        ctx.set_materialize_grads(False)  # zeros would be read, and would turn an infinite slope into NaN
        ctx.save_for_backward(*tensors, *self._kept(output))

    def _kept(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        return ()

    def _gradients(self, ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
        for marked, version in ctx.versions.items():
            if version_of(marked).version != version:
                raise UnsupportedError(
                    f"Something that {marked.signature.name} reads has changed since the forward pass, so its gradient "
                    "would be that of another function. Pass what changes as an operand."
                )
        places, saved = [at for at, kind in enumerate(ctx.kinds) if kind == _TENSOR], ctx.saved_tensors
        values, found = [*unpacked(saved, ctx.numbers, ctx.kinds), *saved[len(places) :]], {}
        wanted = list(itertools.compress(places, ListOperator.needs_gradients(ctx)))
        if wanted and any(it is not None for it in grads):
            made = self._backward(*_packed([*values, *grads]), len(values), wanted, *ctx.settings)
            found = dict(zip(wanted, made, strict=True))
        return list(map(found.get, places)), None, None, *(None for _ in ctx.settings)


class ResultKeepingOperator(FunctionOperator):
    """Its results follow the values that `differentiate` gets."""

    def _kept(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        return results
