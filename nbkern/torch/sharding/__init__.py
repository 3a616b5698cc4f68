"""Operations on DTensors. Each process makes an ordinary call on its shards, so no backward pass needs a rule.

Some builds of PyTorch lack torch.distributed, so only the first DTensor imports this package.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from nbkern.torch.refusals import UnsupportedError
from nbkern.torch.sharding.rules import RULES
from nbkern.torch.sharding.split import Split


def call_on_shards(name: str, call: Callable[..., Any], parameters: Sequence[str], inputs: Sequence[Any]) -> Any:
    given = dict(zip(parameters, inputs, strict=True))
    tensors = given.pop("tensors", ())  # of a ListOperator
    if name not in RULES:
        raise UnsupportedError(
            f"nbkern::{name} has no sharding rule, and an operand is a DTensor. Call it on each process's own tensors, "
            "as by to_local() or local_map."
        )
    given = {f"operand {at}": it for at, it in enumerate(tensors)} | given
    rule, given = RULES[name](given)
    split = Split(name, rule, given)
    own = [split.local(parameter, it) if isinstance(it, Tensor) else it for parameter, it in given.items()]
    results = call(own[: len(tensors)], *own[len(tensors) :]) if tensors else call(*own)
    if isinstance(results, Tensor):
        return split.joined(results, rule.results[0])
    return tuple(split.joined(it, rule.results[min(at, len(rule.results) - 1)]) for at, it in enumerate(results))
