"""Checks the dtypes and shapes of an attention call's arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from nbkern.plan.arithmetic import MAX_LENGTH
from nbkern.plan.dtypes import bfloat16, bool_, float16, float32, float64
from nbkern.plan.layout import Layout, broadcast_shapes, broadcasts
from nbkern.plan.traced import most

FORMS = {"bhsd": "(..., heads, length, dim)", "bshd": "(..., length, heads, dim)"}
POOL_FORMS = {"bhsd": "(pages, key heads, page size, dim)", "bshd": "(pages, page size, key heads, dim)"}


@dataclass(frozen=True)
class Sizes:
    batch: tuple[int, ...]
    heads: int
    key_heads: int
    queries: int
    keys: int
    dim: int
    value_dim: int
    has_heads: bool  # False where q, k and v are all plain matrices
    layout: str
    pool: tuple[int, int] | None = None  # with a page table, the pages and their size. `keys` is then a row's worth

    @classmethod
    def of(cls, inputs: Mapping[str, Layout], layout: str) -> Sizes:
        is_varlen = "cu_seqlens_q" in inputs
        q, k, v = (inputs[name] for name in "qkv")
        _check_dtypes(q, k, v, takes_fp8="grad_out" not in inputs)
        table = inputs.get("page_table")
        form = "(total, heads, dim)" if is_varlen else FORMS[layout]
        for name in "qkv":
            rank = len(inputs[name].shape)
            if table and name != "q":
                check_pool(name, inputs[name], layout)
            elif rank != 3 if is_varlen else rank < (3 if layout == "bshd" else 2):
                raise ValueError(f"{name} has shape {inputs[name].shape}; it must be {form}.")

        def refusal(rule: str) -> ValueError:
            forms = f"read as {form} and {POOL_FORMS[layout]}" if table else f"each read as {form}"
            return ValueError(f"q has shape {q.shape}, k {k.shape} and v {v.shape}, {forms}; {rule}.")

        (heads, queries, dim), (key_heads, keys, key_dim), (value_heads, values, value_dim) = (
            (x.shape[-2], x.shape[-3], x.shape[-1]) if layout == "bshd" else (1, *x.shape)[-3:] for x in (q, k, v)
        )
        if dim != key_dim:
            raise refusal(f"q's dim ({dim}) and k's ({key_dim}) must be equal")
        if not (dim and value_dim):
            raise refusal("each dim must be 1 or more")
        if keys != values:
            raise refusal(f"k's length ({keys}) and v's ({values}) must be equal")
        if key_heads != value_heads:
            raise refusal(f"k and v must have the same number of heads, not {key_heads} and {value_heads}")
        if heads % key_heads if key_heads else heads:
            hint = '. For (batch, length, heads, dim), pass layout="bshd"' * (layout == "bhsd" and queries == keys)
            raise refusal(f"q's heads ({heads}) must be a multiple of k's ({key_heads}){hint}")
        pool = None
        if table:
            if k.shape[0] != v.shape[0]:
                raise refusal("k and v must have the same number of pages")
            pool, keys = (k.shape[0], keys), keys * (0, *table.shape)[-1]
        try:
            batch = broadcast_shapes(*(x.shape[:-3] for x in ((q,) if table else (q, k, v))))
        except ValueError:
            raise refusal("their batch axes must be equal or 1, counted from the last") from None
        rows = math.prod(batch) * heads * queries
        if rows and most(rows, keys, dim, value_dim) > MAX_LENGTH:
            raise refusal(
                f"the keys' length, each dim, and the queries of all heads and batch entries together can each be "
                f"{MAX_LENGTH:,} at most. Split the call"
            )
        has_heads = len(q.shape) > 2 or (not table and any(len(x.shape) > 2 for x in (k, v)))
        return cls(batch, heads, key_heads, queries, keys, dim, value_dim, has_heads, layout, pool)

    @property
    def rows(self) -> tuple[int, ...]:
        """The shape of the log-sum-exp."""
        return (*self.batch, self.heads, self.queries) if self.has_heads else (self.queries,)

    @property
    def result(self) -> tuple[int, ...]:
        rows = (*self.batch, self.queries, self.heads) if self.layout == "bshd" else self.rows
        return (*rows, self.value_dim)


def check_mask(mask: Layout, q: Layout, sizes: Sizes) -> None:
    if mask.dtype not in (bool_, float32, q.dtype):
        floats = " or ".join(dict.fromkeys((q.dtype.name, "float32")))
        hint = " For a mask of ones and zeros, pass attn_mask != 0." * mask.dtype.is_integer
        raise TypeError(
            f"attn_mask has dtype {mask.dtype}; it must be bool (true keeps) or {floats} (added to the scores).{hint}"
        )
    scores = (*sizes.rows, sizes.keys)
    if not broadcasts(mask.shape, scores):
        is_padding = len(sizes.batch) == 1 and mask.shape == (*sizes.batch, sizes.keys)
        raise ValueError(
            f"attn_mask has shape {mask.shape}; it must broadcast to the scores' {scores}, which is (..., heads, L, S) "
            f"in both layouts.{' For a padding mask, pass attn_mask[:, None, None, :].' * is_padding}"
        )


def check_pool(name: str, pool: Layout, layout: str) -> None:
    if len(pool.shape) != 4 or not pool.shape[1 if layout == "bshd" else 2] or pool.shape[0] > MAX_LENGTH:
        raise ValueError(
            f"{name} has shape {pool.shape}; with a page_table it must be {POOL_FORMS[layout]}, with pages of one key "
            f"or more, and {MAX_LENGTH:,} of them at most."
        )


def _check_dtypes(q: Layout, k: Layout, v: Layout, takes_fp8: bool) -> None:
    if takes_fp8 and k.dtype.is_fp8 and k.dtype == v.dtype and q.dtype in (float16, bfloat16):
        return
    for name, array in zip("qkv", (q, k, v), strict=True):
        if array.dtype not in (float16, bfloat16, float32, float64):
            further = ". Beside a 16-bit q, k and v may share an FP8 type" * takes_fp8
            raise TypeError(
                f"{name} has dtype {array.dtype}; attention takes float16, bfloat16, float32 or float64{further}."
            )
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q has dtype {q.dtype}, k {k.dtype} and v {v.dtype}; convert them all to one of these.")
