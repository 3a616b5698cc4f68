"""Custom operations with no gradient, for the Transformers adapter. A backward pass through one is refused by name."""

from typing import Any, NoReturn

from torch import Tensor

import nbkern
from nbkern.torch.attention_ops import ARRAYS, SETTINGS, attention_results, call_either
from nbkern.torch.operators import Operator, operator
from nbkern.torch.refusals import UnsupportedError


def _refuse_gradients(operation: Operator, of: str, instead: str) -> None:
    def refuse(*_: Any) -> NoReturn:
        raise UnsupportedError(f"nbkern does not compute the gradients of {of}; to train, {instead}.")

    operation.register_gradient(lambda *_: None, refuse)


@operator(
    "served_attention",
    schema=f"(Tensor q, Tensor k, Tensor v, Tensor? page_table, {ARRAYS}, {SETTINGS}) -> Tensor",
)
def served_attention_op(q: Tensor, k: Tensor, v: Tensor, page_table: Any, *others: Any) -> Tensor:
    return call_either(nbkern.attention, nbkern.attention_varlen, (q, k, v), others, page_table=page_table)


@served_attention_op.register_fake
def _served_attention_result(q: Tensor, k: Tensor, v: Tensor, page_table: Any, *others: Any) -> Tensor:
    return attention_results(q, k, v, *others)[0] if page_table is None else q.new_empty((*q.shape[:-1], v.shape[-1]))


_refuse_gradients(served_attention_op, "attention with a paged cache", "choose another attn_implementation")
