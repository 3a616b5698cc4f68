"""Packed weights of Llama-8B's and 70B's sizes, cold, against dense bfloat16. Ratios are its time over nbkern's.

Where Humming is installed (humming-kernels 0.1.21), the int4 suite times it too, on the same codes and scales.
"""

import dataclasses
import functools
import importlib.util
import json
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import nbkern
from benchmarks import harness
from benchmarks.draws import Dice
from benchmarks.figures import Figure, Figures
from nbkern.ops.packed import unpack_columns
from nbkern.plan.dtypes import bfloat16

# Outputs and inputs: of q, k and v together, the attention's result, the gate, and the way down.
WEIGHTS = [(6144, 4096), (4096, 4096), (14336, 4096), (4096, 14336)]
WEIGHTS += [(10240, 8192), (8192, 8192), (28672, 8192), (8192, 28672)]
SQUARES = 4096, 8192
EXPERTS, CHOSEN, EXPERT = 32, 4, (5760, 2880)  # as in GPT-OSS 20B
GROUP = 128  # of int4
HUMMING, HUMMING_TARGET, HUMMING_TOLERANCE = "Humming", 1.1, 0.03
CHECKED = 61  # one output in so many is

normal = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def weights(shape: tuple[int, ...], format: str, group: int | None) -> list[Any]:
    """The same numbers for both contenders."""
    dense = normal(shape) * shape[-1] ** -0.5
    packed = nbkern.pack_weight(dense, format, group=group, prune=format == "2:4")
    return [unpack_columns(packed, bfloat16, range(shape[-1]), out=dense), packed]


def layer(rows: int, shape: tuple[int, int], format: str, target: float) -> harness.Case:
    return harness.Case(
        "{}x{}x{} {}".format(rows, *shape, format),
        lambda: [normal(rows, shape[1]), *weights(shape, format, GROUP if format == "int4" else None)],
        functools.partial(normal, rows, shape[0]),
        lambda x, dense, *_: x @ dense[::CHECKED].T,
        {
            "cuBLAS": lambda x, dense, *_, out: torch.mm(x, dense.T, out=out),
            "nbkern": lambda x, _, packed, *__, out: nbkern.linear(x, packed, out=out),
        },
        flops=2 * rows * shape[0] * shape[1],
        target=target,
        sample=lambda result: result[:, ::CHECKED],
        least_share=1 / 6,
    )


class Humming:
    """Its layer, with its own choice of kernel for so many rows. Left to itself, it would compile one for any."""

    def __init__(self, packed: nbkern.PackedWeight, rows: int) -> None:
        codes, scales = map(torch.from_dlpack, packed.to_codes()[:2])
        words, config = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32), {"dtype": "int4", "group_size": GROUP}
        made = importlib.import_module("humming.layer").HummingLayer(*packed.shape, config, torch_dtype=scales.dtype)
        made.cuda()
        made.load_from_tensors({"weight": words, "weight_scale": scales})
        made.transform()
        choice = importlib.import_module("humming.tune").get_heuristics_config(made.humming_config, shape_m=rows)
        self.multiply, self.nbytes = functools.partial(made, tuning_config=json.dumps(choice)), packed.nbytes


def with_humming(case: harness.Case) -> harness.Case:
    def make_inputs() -> list[Any]:
        x, dense, packed = case.make_inputs()
        return [x, dense, packed, Humming(packed, len(x))]

    def theirs(x: Tensor, dense: Tensor, packed: Any, humming: Humming, out: Tensor) -> Tensor:
        return humming.multiply(x, outputs=out)

    return dataclasses.replace(
        case,
        make_inputs=make_inputs,
        contenders={**case.contenders, HUMMING: theirs},
        other_peers={HUMMING: HUMMING_TOLERANCE},
    )


def conclude(scores: harness.Scores) -> Figures:
    ratios = [its[HUMMING].median / its["nbkern"].median for its in scores.values() if HUMMING in its]
    if not ratios:
        return {}
    return {"against Humming": Figure(statistics.geometric_mean(ratios), target=HUMMING_TARGET)}


def against_cusparselt(side: int) -> harness.Case:
    """With the best of its algorithms. Its result lies by columns, which is its quick way."""

    def make_inputs() -> list[Any]:
        dense, packed = weights((side, side), "2:4", None)
        return [normal(side, side), dense, packed, torch._cslt_compress(dense)]

    @functools.cache
    def algorithm() -> int:
        x, _, _, compressed = make_inputs()
        return torch._cslt_sparse_mm_search(compressed, x.T)

    def theirs(x: Tensor, dense: Tensor, _: Any, compressed: Tensor, out: Tensor) -> Tensor:
        return torch._cslt_sparse_mm(compressed, x.T, alg_id=algorithm()).T

    return dataclasses.replace(
        layer(side, (side, side), "2:4", 1.05),
        make_inputs=make_inputs,
        contenders={"cuSPARSELt": theirs, "nbkern": lambda x, _, packed, __, out: nbkern.linear(x, packed, out=out)},
    )


class Experts(NamedTuple):
    tokens: int

    def make_inputs(self) -> list[Any]:
        chosen = torch.rand(self.tokens, EXPERTS, device="cuda").topk(CHOSEN).indices
        sizes = chosen.flatten().bincount(minlength=EXPERTS).int()
        rows = normal(self.tokens * CHOSEN, EXPERT[1])
        return [rows, *weights((EXPERTS, *EXPERT), "mxfp4", None), sizes, sizes.cumsum(0, dtype=torch.int32)]

    def case(self) -> harness.Case:
        def reference(x: Tensor, dense: Tensor, _: Any, sizes: Tensor, ends: Tensor) -> Tensor:
            return torch.cat([rows @ it[::CHECKED].T for rows, it in zip(x.split(sizes.tolist()), dense, strict=True)])

        return harness.Case(
            f"{self.tokens} tokens",
            self.make_inputs,
            functools.partial(normal, self.tokens * CHOSEN, EXPERT[0]),
            reference,
            {
                "PyTorch": lambda x, dense, _, sizes, ends, out: torch._grouped_mm(x, dense.mT, ends),
                "nbkern": lambda x, _, packed, sizes, ends, out: nbkern.grouped_matmul(x, packed.mT, sizes, out=out),
            },
            flops=2 * self.tokens * CHOSEN * EXPERT[0] * EXPERT[1],
            target=2.5,
            sample=lambda result: result[:, ::CHECKED],
            least_share=CHOSEN / EXPERTS / 6,
        )


def cases(suite: str, seed: int) -> list[harness.Case]:
    dice = Dice(f"packed {suite} {seed}")
    if suite == "experts":
        return [Experts(tokens).case() for tokens in sorted({1, 64, *(dice.size(2, 63) for _ in range(4))})]
    if suite == "sparse":
        return [*map(against_cusparselt, SQUARES), *(layer(dice.size(1, 16), it, "2:4", 1.5) for it in WEIGHTS)]
    if suite == "bytes":
        return [layer(dice.size(1, 16), shape, format, 1.75) for format in ("int8", "fp8") for shape in WEIGHTS]
    found = [layer(dice.size(1, 16), shape, "int4", 3.0) for shape in WEIGHTS]
    found += [layer(rows, shape, "int4", it) for rows, it in ((64, 2.1), (256, 1.15), (2048, 1.0)) for shape in WEIGHTS]
    return list(map(with_humming, found)) if importlib.util.find_spec("humming") else found


SUITES = "int4", "bytes", "experts", "sparse"


def rehearsals(suite: str, seed: int = 0) -> list[harness.Rehearsal]:
    return harness.rehearsals_of(cases(suite, seed))


def main(arguments: Sequence[str] | None = None) -> int:
    chosen, status = harness.seeded_parser(__doc__, SUITES).parse_args(arguments), 0
    for name, path in harness.each_suite(chosen):
        keywords: dict[str, Any] = {"seconds": chosen.seconds, "notes": {"packed's seed": str(chosen.seed)}}
        keywords["conclude"] = conclude
        status |= harness.run(cases(name, chosen.seed), error_target=harness.ERROR_TARGET, json_path=path, **keywords)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
