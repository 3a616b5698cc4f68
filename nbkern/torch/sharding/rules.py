"""Each operator's sharding rule, from its inputs by name. A rule also gives the inputs back, and may change them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from nbkern.torch.sharding.axes import Axes, Rule

Given = dict[str, Any]
Ruled = tuple[Rule, Given]

_BIAS, _RESIDUAL = Axes("n", is_added=True), Axes("...n", broadcasts=True, is_added=True)


def _rule(given: Given, results: str, splits: str, **operands: Axes | str) -> Ruled:
    axes = {name: Axes(it) if isinstance(it, str) else it for name, it in operands.items()}
    return Rule(axes, tuple(results.split()), splits), given


def _matmul(given: Given) -> Ruled:
    m, n = "m" * (given["a"].ndim > 1), "n" * (given["b"].ndim > 1)
    return _rule(given, f"...{m}{n}", "nkm...", a=f"...{m}k", b=f"...k{n}")


def _linear(given: Given) -> Ruled:
    splits = "n..." if given["activation"] else "nk..."  # an activation needs the whole sum
    return _rule(given, "...n", splits, x="...k", weight="nk", bias=_BIAS, residual=_RESIDUAL)


def _first_layer(given: Given) -> Ruled:
    return _rule(given, "...h", "h...", x="..._", weight="h_", gate_weight="h_", up_weight="h_", bias="h")


def _second_layer(given: Given) -> Ruled:
    return _rule(given, "...n", "nh...", hidden="...h", a="...h", b="...h", weight="nh", bias=_BIAS, skip=_RESIDUAL)


def _mlp(given: Given) -> Ruled:
    return _rule(given, "...n", "hn...", x="..._", a="h_", b="nh", c="h", d=_BIAS, skip=_RESIDUAL)


def _norm(given: Given) -> Ruled:
    return _rule(given, "..._", "...", x="..._", weight="_", bias="_", residual=Axes("..._", broadcasts=True))


def _rope(given: Given) -> Ruled:
    """With no positions, a shard of the sequence takes its own rows of the tables."""
    x, cos, sin = given["x"], given["cos"], given["sin"]
    letters = "l_" if x.ndim == 2 else "...lh_" if given["layout"] == "bshd" else "...hl_"
    table, positions = Axes("__", is_table=True), Axes("...l", broadcasts=True, is_table=True)
    if given["positions"] is None:
        table = Axes("l_", is_table=True)
        if x.ndim >= 2 and cos.ndim == 2 and cos.shape == sin.shape:
            length = x.shape[letters.index("l") - len(letters)]
            given = given | {"cos": cos[:length], "sin": sin[:length]}
    return _rule(given, letters, "hl...", x=letters, cos=table, sin=table, positions=positions)


def _attention(given: Given) -> Ruled:
    letters = "..._h_" if given["layout"] == "bshd" else "...h__"
    keys, offsets = Axes(letters, is_grouped=True), Axes("_", is_table=True)
    return _rule(
        given,
        f"{letters} ...h_",
        "h...",
        q=letters,
        k=keys,
        v=keys,
        attn_mask=Axes("...h__", broadcasts=True, is_table=True),
        sinks=Axes("h", is_table=True),
        seed=Axes("_", broadcasts=True, is_table=True, is_seed=True),
        kv_lengths=Axes("..." if given["cu_seqlens_q"] is None else "_", broadcasts=True, is_table=True),
        cu_seqlens_q=offsets,
        cu_seqlens_k=offsets,
    )


def _convolution(given: Given) -> Ruled:
    image = "_" * (given["weight"].ndim - 1)
    residual = Axes(f"...{image}", broadcasts=True)
    return _rule(given, f"...{image}", "...", x=f"...{image}", weight=f"_{image}", bias="_", residual=residual)


def _deformable(given: Given) -> Ruled:
    samples = {name: "b" + "_" * (given[name].ndim - 1) for name in ("value", "locations", "weights")}
    return _rule(given, "b__", "b", shapes=Axes("__", is_table=True), **samples)


def _elementwise(given: Given) -> Ruled:
    return _rule(given, "...", "...", **{name: "..." for name, it in given.items() if isinstance(it, Tensor)})


RULES: dict[str, Callable[[Given], Ruled]] = {
    "matmul": _matmul,
    "linear": _linear,
    "fp8_linear": _linear,
    "gated_linear": _first_layer,
    "hidden": _first_layer,
    "gated_hidden": _first_layer,
    "after_hidden": _second_layer,
    "mlp": _mlp,
    "norm": _norm,
    "norm_of_sum": _norm,
    "rope": _rope,
    "attention": _attention,
    "convolution": _convolution,
    "deformable_attention": _deformable,
    "elementwise": _elementwise,
}
