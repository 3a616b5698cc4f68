"""A stand-in for two linear layers around an activation, gated or not. torch.fx finds them in a module's own code."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from torch import Tensor, fx, jit, nn

from nbkern.torch.hidden import gated_mlp, mlp
from nbkern.torch.kinds import ACTIVATIONS, LINEAR, TRANSPOSED_LINEAR, author_of, kind_of, matrix_of
from nbkern.torch.places import Place, place_of
from nbkern.torch.rebinding import own_class, probe_of
from nbkern.torch.swapping import guards

_METHODS = "feed_forward_chunk", "ff_chunk", "forward"
_SEQUENTIAL, _PLUS_INPUT = "torch.nn.modules.container.Sequential", "+"
_MOST_MODULES = 8  # within one whose `forward` is worth tracing


@dataclass(frozen=True)
class FeedForward:
    """Modules are named by their paths."""

    first: tuple[str, ...]  # a gated layer has two
    activation: str
    second: str
    after: tuple[str, ...]  # what is called on the result, in turn
    skipped: tuple[tuple[str, str], ...]  # each module whose call it leaves out, and its kind
    children: tuple[str, ...]
    twins: tuple[tuple[str, str], ...]  # children that are one module, which a trace knows by its first name alone

    def __call__(self, module: nn.Module, x: Tensor) -> Tensor | None:
        children = module._modules
        if jit.is_tracing():  # it checks its trace against one without gradients, which takes other operations
            return None
        if tuple(children) != self.children or any(children[a] is not children[b] for a, b in self.twins):
            return None
        for path, kind in self.skipped:  # an outer one comes first
            if kind_of(found := module.get_submodule(path)) != kind or not guards.is_unwatched(found):
                return None
        layers: list[Any] = [module.get_submodule(it) for it in (*self.first, self.second)]
        weights, biases = [matrix_of(it) for it in layers], [it.bias for it in layers]
        if not (guards.can_multiply(x, *weights, *biases) and guards.is_large_product(x, len(weights[0]))):
            return None
        if len(self.first) == 1:
            result = mlp(x, *weights, *biases, activation=self.activation)
        elif biases[0] is None and biases[1] is None:
            result = gated_mlp(x, weights[0], weights[1], weights[2], biases[2], self.activation)
        else:
            return None
        for step in self.after:
            result = result + x if step == _PLUS_INPUT else module.get_submodule(step)(result)
        return result


def places(module: nn.Module, fp8: bool) -> Iterator[Place]:
    method = next(it for it in _METHODS if hasattr(module, it))
    is_known = author_of(module, method).startswith(("transformers.models.", _SEQUENTIAL))
    is_small = method != "forward" or len([*module.modules()]) <= _MOST_MODULES
    if not (is_known and is_small and len(inspect.signature(getattr(module, method)).parameters) == 1):
        return
    if sum(map(_is_linear, module.modules())) < 2:
        return
    training, evaluating = (_traced(module, method, mode) for mode in (True, False))
    if training and training == evaluating:
        yield (
            Place(module, "MLP", obstacle="has its layers in FP8, one by one")
            if fp8
            else place_of(module, "MLP", training, method)
        )
    elif type(module).__name__.endswith("MLP"):
        yield Place(module, "MLP", obstacle="is not just linear layers around a known activation")


def _is_linear(module: nn.Module) -> bool:
    return kind_of(module) in (LINEAR, TRANSPOSED_LINEAR)


class _Tracer(fx.Tracer):
    """It goes into Transformers' own containers, and runs no hook."""

    def __init__(self, method: str, is_training: bool) -> None:
        super().__init__()
        self.traced_func_name, self.is_training, self.entered = method, is_training, list[str]()

    def call_module(self, module: nn.Module, forward: Any, arguments: Any, keywords: Any) -> Any:
        path = self.path_of_module(module)
        if not (module._modules and author_of(module).startswith("transformers.models.")):
            return self.create_proxy("call_module", path, arguments, keywords)
        self.entered.append(path)
        return own_class(module).forward(self.probe(module), *arguments, **keywords)

    def probe(self, module: nn.Module) -> nn.Module:
        """Tracing may set attributes."""
        probe = probe_of(module)
        probe.__class__, probe.training = own_class(module), self.is_training
        return probe


def _traced(module: nn.Module, method: str, is_training: bool) -> FeedForward | None:
    tracer = _Tracer(method, is_training)
    try:
        x, *nodes, output = tracer.trace(tracer.probe(module)).nodes
    except Exception:  # its code does something that a trace cannot follow
        return None

    def kind_called(node: Any, on: Any = None) -> str | None:
        is_call = isinstance(node, fx.Node) and node.op == "call_module" and len(node.args) == 1 and not node.kwargs
        return kind_of(module.get_submodule(node.target)) if is_call and on in (None, node.args[0]) else None

    linear, node, after = (LINEAR, TRANSPOSED_LINEAR), output.args[0], list[str]()
    seconds = [it for it in nodes if kind_called(it) in linear and it.args[0] is not x]
    while seconds and node is not seconds[0]:
        if kind_called(node):
            node, after = node.args[0], [node.target, *after]
        elif getattr(node, "target", None) is operator.add and x in node.args:
            node, after = node.args[node.args[0] is x], [_PLUS_INPUT, *after]
        else:
            return None
    if not seconds:
        return None
    hidden = node.args[0]
    factors = hidden.args if hidden.target is operator.mul else (hidden,)
    activated, *others = sorted(factors, key=lambda it: kind_called(it) not in ACTIVATIONS)
    if kind_called(activated) not in ACTIVATIONS:
        return None
    first = [activated.args[0], *others]
    if not all(kind_called(it, on=x) in linear for it in first) or len(nodes) != 1 + 2 * len(first) + len(after):
        return None
    paths = [*tracer.entered, *(it.target for it in (*first, activated, node))]
    skipped = tuple((it, kind_of(module.get_submodule(it))) for it in paths)
    activation = ACTIVATIONS[kind_of(module.get_submodule(activated.target))]
    children = module._modules
    twins = tuple((a, b) for a, b in combinations(children, 2) if children[a] is children[b])
    return FeedForward(
        tuple(it.target for it in first), activation, node.target, tuple(after), skipped, tuple(children), twins
    )
