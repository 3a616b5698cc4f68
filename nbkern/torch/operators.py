"""A custom operation that eager code reaches without PyTorch's dispatcher, which costs far more than the call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from nbkern.runtime.options import options_key, overriding
from nbkern.torch.refusals import check_no_tangents, refuse_tangents
from nbkern.torch.subclasses import any_sharded

Save = Callable[[Any, tuple[Any, ...], Any], None]

_has_torch_function = torch.overrides.has_torch_function  # a function mode counts too
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transformed = torch._C._are_functorch_transforms_active
_tracing_state = torch._C._get_tracing_state  # of torch.jit
_any_requires_grad: Any = torch._C._any_requires_grad  # type: ignore[attr-defined]


def operator(name: str, schema: str | None = None) -> Callable[[Callable[..., Any]], Operator]:
    """Registers a function as `torch.ops.nbkern.<name>`."""
    return functools.partial(Operator, name, schema)


def is_unobserved(inputs: tuple[Any, ...]) -> bool:
    """Whether no tracer, transform, mode or subclass needs to see an operation on these."""
    return not (
        torch.compiler.is_compiling()
        or _is_transformed()
        or _has_torch_function(inputs)
        or _count_dispatch_modes()
        or _tracing_state()
    )


def _is_functionalized() -> bool:
    """The one transform of torch.func that takes no `autograd.Function`. Nothing could see a tangent under it."""
    functorch = torch._C._functorch
    kinds = [it.key() for it in functorch.get_interpreter_stack()]
    is_functionalized = functorch.TransformType.Functionalize in kinds
    if is_functionalized and functorch.TransformType.Jvp in kinds:
        refuse_tangents()
    return is_functionalized


class Operator:
    _is_unobserved = staticmethod(is_unobserved)
    _is_sharded = staticmethod(any_sharded)

    def __init__(self, name: str, schema: str | None, compute: Callable[..., Any]) -> None:
        @functools.wraps(compute)
        def checked(*inputs: Any) -> Any:
            check_no_tangents(inputs)
            return compute(*inputs)

        self._name, self._compute = name, compute
        self._dispatched = torch.library.custom_op(f"nbkern::{name}", checked, mutates_args=(), schema=schema)
        self.register_fake = self._dispatched.register_fake
        self._parameters = [it.name for it in getattr(torch.ops.nbkern, name).default._schema.arguments]

    def __call__(self, *inputs: Any) -> Any:
        if self._is_unobserved(inputs):
            try:
                if torch.is_grad_enabled() and _any_requires_grad(*inputs):
                    return self._recorded(*inputs)
                return self._compute(*inputs)
            except (TypeError, ValueError) as refusal:
                if not self._is_sharded(inputs):  # asked only now, so that ordinary tensors pay nothing
                    return self._dispatched_after(refusal, inputs)
        if self._is_sharded(inputs):
            from nbkern.torch.sharding import call_on_shards

            return call_on_shards(self._name, self, self._parameters, inputs)
        if not torch.compiler.is_compiling() and _is_transformed() and not _is_functionalized():
            return self._transformable(*inputs)
        return self._dispatched(*inputs)

    def _dispatched_after(self, refusal: Exception, inputs: tuple[Any, ...]) -> Any:
        """Nothing has run. The dispatcher serves meta, lazy and wrapped tensors, and meets other faults again."""
        try:
            return self._dispatched(*inputs)
        except (TypeError, ValueError) as again:
            raise again from None
        except RuntimeError as error:
            if str(error).startswith(f"nbkern::{self._name}() "):  # an option's type does not fit the schema
                raise refusal from None
            raise

    def register_gradient(self, save: Save, backward: Callable[..., Any]) -> None:
        """`backward` runs under the forward pass's `nbkern.options`, which autograd's own threads would not see."""

        def save_with_options(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.overrides = options_key()[0]
            save(ctx, inputs, output)

        def backward_with_options(ctx: Any, *grads: Any) -> Any:
            check_no_tangents(grads)
            if ctx.overrides is options_key()[0]:
                return backward(ctx, *grads)
            with overriding(**ctx.overrides._asdict()):
                return backward(ctx, *grads)

        def compute_and_save(ctx: Any, *inputs: Any) -> Any:
            output = self._compute(*inputs)
            save_with_options(ctx, inputs, output)
            return output

        def function_of(**members: Any) -> Any:
            members["backward"] = backward_with_options
            return self._function_of(members)

        self._dispatched.register_autograd(backward_with_options, setup_context=save_with_options)
        self._recorded = function_of(forward=compute_and_save)
        # torch.func takes only this slower form, and not the gradient of a custom operation.
        self._transformable = function_of(
            forward=lambda *inputs: self._dispatched(*inputs),
            setup_context=save_with_options,
            generate_vmap_rule=True,
            jvp=refuse_tangents,
        )

    def _function_of(self, members: dict[str, Any]) -> Any:
        kind: Any = type(f"nbkern_{self._name}", (torch.autograd.Function,), members)
        below: Any = super(torch.autograd.Function, kind)  # type: ignore[misc]
        return (kind if "setup_context" in members else below).apply  # `Function.apply` only serves torch.func


class ListOperator(Operator):
    """Its tensors come in one list, which is its first input, and it gives a list. `backward` takes one too."""

    def __init__(self, name: str, schema: str | None, compute: Callable[..., Any]) -> None:
        super().__init__(name, schema, compute)
        self._dispatched.register_vmap(self._for_each_entry)  # PyTorch's own loop takes no lists

    @staticmethod
    def needs_gradients(ctx: Any) -> Sequence[bool]:
        """For each of the tensors."""
        first, *rest = ctx.needs_input_grad
        return first if isinstance(first, list) else rest

    def _for_each_entry(self, info: Any, axes: tuple[Any, ...], tensors: list[Any], *others: Any) -> tuple[Any, Any]:
        def entry(index: int) -> list[Any]:
            return [x if axis is None else x.select(axis, index) for x, axis in zip(tensors, axes[0], strict=True)]

        calls = [self._dispatched(entry(index), *others) for index in range(info.batch_size)]
        results = list(map(torch.stack, zip(*calls, strict=True)))
        return results, [0] * len(results)

    @staticmethod
    def _is_unobserved(inputs: tuple[Any, ...]) -> bool:
        return is_unobserved(tuple(inputs[0]))

    @staticmethod
    def _is_sharded(inputs: Iterable[Any]) -> bool:
        return any_sharded(next(iter(inputs)))

    def _function_of(self, members: dict[str, Any]) -> Any:
        """An `autograd.Function` does not look into lists, so it gets the other inputs as one, and then the tensors."""
        forward, backward, save = members["forward"], members["backward"], members.get("setup_context")
        flat: dict[str, Any] = {"backward": lambda ctx, *grads: (None, *backward(ctx, grads)[0])}
        if save:
            flat["forward"] = lambda others, *tensors: tuple(forward(list(tensors), *others()))
            flat["setup_context"] = lambda ctx, inputs, output: save(ctx, (inputs[1:], *inputs[0]()), output)
        else:
            flat["forward"] = lambda ctx, others, *tensors: tuple(forward(ctx, list(tensors), *others()))
        apply = super()._function_of(members | flat)
        return lambda tensors, *others: apply(lambda: others, *tensors)  # torch.func would take a tuple apart
