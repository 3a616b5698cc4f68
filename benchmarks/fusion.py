"""Fused products against PyTorch. Ratios are the time of each case's first contender over another's.

To compare configs:

    calls = {str(config): Linear(config=config) for config in configs}
    harness.run([Linear().case({name: call.ours for name, call in calls.items()})])
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

import nbkern
from benchmarks import harness
from benchmarks.figures import Figure, Figures

UNFUSED_TOLERANCE = 0.1  # PyTorch rounds after each step, and a softmax magnifies that
BARE_CUBLAS, BARE_NBKERN = "bare cuBLAS", "bare nbkern"

Operand = tuple[tuple[int, ...], float]  # a shape, and the spread of its random values
Contenders = Mapping[str, harness.Contender]


def bare_cublas(a: Tensor, b: Tensor, *_: Tensor, out: Tensor) -> Tensor:
    return torch.mm(a, b, out=out)


@dataclass(frozen=True)
class Call:
    """A plain product. Each fusion overrides its operands, its formula, our call and the peers."""

    m: int = 4096
    n: int = 4096
    k: int = 4096
    dtype: str = "bfloat16"
    config: nbkern.GemmConfig | None = None
    b_is_transposed: bool = False  # in memory

    title: ClassVar[str] = "matmul"
    target: ClassVar[float | None] = None  # the least ratio to the first peer
    products: ClassVar[int] = 1

    @property
    def name(self) -> str:
        notes = f" {self.dtype}" * (self.dtype != "bfloat16") + " a@b.T" * self.b_is_transposed
        return f"{self.title} {self.m}x{self.n}x{self.k}{notes}"

    @property
    def flops(self) -> float:
        return 2 * self.products * self.m * self.n * self.k

    @property
    def operands(self) -> list[Operand]:
        return [((self.m, self.k), 1.0), ((self.k, self.n), self.k**-0.5)]

    @staticmethod
    def formula(a: Tensor, b: Tensor) -> Tensor:
        """The unfused chain, and in float64 the reference."""
        return a @ b

    def ours(self, a: Any, b: Any, *_: Any, out: Any = None) -> Any:
        return nbkern.matmul(a, b, out, config=self.config)

    def bare_reference(self, a: Tensor, b: Tensor, *_: Tensor) -> Tensor:
        return a @ b

    def peers(self) -> Contenders:
        """Those before eager PyTorch."""
        return {}

    def inputs(self) -> list[Tensor]:
        dtype = getattr(torch, self.dtype)
        a, b, *others = ((spread * torch.randn(shape, device="cuda")).to(dtype) for shape, spread in self.operands)
        return [a, b.mT.contiguous().mT if self.b_is_transposed else b, *others]

    def output(self) -> Tensor:
        return torch.empty(self.m, self.n, dtype=getattr(torch, self.dtype), device="cuda")

    def case(self, ours: Contenders | None = None, *, compiled: bool = False) -> harness.Case:
        """`ours` take the place of the one call of nbkern. PyTorch's chains are not charged for a copy into `out`."""
        peers = {**self.peers(), "eager": lambda *arrays, out: self.formula(*arrays)}
        if compiled:  # the harness makes the graph
            tuned = torch.compile(self.formula, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True)
            peers["torch.compile"] = lambda *arrays, out: tuned(*arrays)
        return harness.Case(
            name=self.name,
            make_inputs=self.inputs,
            make_output=self.output,
            reference=self.formula,
            contenders=peers | dict(ours or {"nbkern": self.ours}),
            flops=self.flops,
            target=self.target,
            other_peers=dict.fromkeys(peers, UNFUSED_TOLERANCE),
            own_references=dict.fromkeys((BARE_CUBLAS, BARE_NBKERN), self.bare_reference),
        )


@dataclass(frozen=True)
class Linear(Call):
    m: int = 32768
    n: int = 3072
    k: int = 768

    title = "linear"
    target = 1.15

    @property
    def operands(self) -> list[Operand]:
        return [((self.m, self.k), 1.0), ((self.n, self.k), self.k**-0.5), ((self.n,), 1.0)]

    @staticmethod
    def formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.gelu(functional.linear(x, weight, bias), approximate="tanh")

    def ours(self, x: Any, weight: Any, bias: Any, *, out: Any = None) -> Any:
        return nbkern.linear(x, weight, bias, activation="gelu_tanh", out=out, config=self.config)

    def peers(self) -> Contenders:
        return {"cuBLASLt": lambda x, weight, bias, out: torch._addmm_activation(bias, x, weight.T, use_gelu=True)}


@nbkern.epilogue
def scaled_relu(acc: float, shift: nbkern.PerColumn, gain: nbkern.PerRow, skip: nbkern.PerElement) -> nbkern.PerElement:
    return max(acc + shift, 0) * gain + skip


@dataclass(frozen=True)
class OwnEpilogue(Call):
    title = "epilogue"
    target = 1 / 1.05

    @property
    def operands(self) -> list[Operand]:
        return [*super().operands, ((self.n,), 1.0), ((self.m,), 1.0), ((self.m, self.n), 1.0)]

    @staticmethod
    def formula(a: Tensor, b: Tensor, shift: Tensor, gain: Tensor, skip: Tensor) -> Tensor:
        return torch.addcmul(skip, torch.addmm(shift, a, b).relu(), gain[:, None])

    def ours(self, a: Any, b: Any, shift: Any, gain: Any, skip: Any, *, out: Any = None) -> Any:
        return nbkern.matmul(a, b, out, epilogue=scaled_relu(shift=shift, gain=gain, skip=skip), config=self.config)

    @property
    def bare(self) -> Call:
        return Call(self.m, self.n, self.k, self.dtype)

    def peers(self) -> Contenders:
        return {BARE_CUBLAS: bare_cublas, BARE_NBKERN: self.bare.ours}


@nbkern.prologue
def normalised(x: float, gain: nbkern.PerColumn, mean: nbkern.PerRow) -> float:
    return (x - mean) * gain


@dataclass(frozen=True)
class OwnPrologue(Call):
    title = "prologue"

    @property
    def operands(self) -> list[Operand]:
        return [*super().operands, ((self.k,), 1.0), ((self.m,), 1.0)]

    @staticmethod
    def formula(a: Tensor, b: Tensor, gain: Tensor, mean: Tensor) -> Tensor:
        return ((a - mean[:, None]) * gain) @ b

    def ours(self, a: Any, b: Any, gain: Any, mean: Any, *, out: Any = None) -> Any:
        return nbkern.matmul(a, b, out, prologue=normalised(gain=gain, mean=mean), config=self.config)

    def peers(self) -> Contenders:
        return {BARE_CUBLAS: bare_cublas}


@dataclass(frozen=True)
class GatedLinear(Call):
    m: int = 8192
    k: int = 1024

    title = "gated"
    target = 1.2
    products = 2

    @property
    def operands(self) -> list[Operand]:
        return [((self.m, self.k), 1.0), *[((self.n, self.k), self.k**-0.5)] * 2]

    @staticmethod
    def formula(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)

    def ours(self, x: Any, gate: Any, up: Any, *, out: Any = None) -> Any:
        return nbkern.gated_linear(x, gate, up, out=out, config=self.config)


@dataclass(frozen=True)
class Softmax(Call):
    """With no scale, for which eager PyTorch would make one more pass."""

    m: int = 16384
    k: int = 128

    title = "softmax"
    target = 1.5

    @staticmethod
    def formula(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b).softmax(-1)

    def ours(self, a: Any, b: Any, *, out: Any = None) -> Any:
        return nbkern.gemm_softmax(a, b, out=out, config=self.config)


@dataclass(frozen=True)
class LayerNorm(Call):
    m: int = 32768
    n: int = 3072
    k: int = 768
    hidden: int = 768
    mean: float = 0.0  # of each hidden row, in spreads, with a random sign
    source: str = "the product"  # of the mean; or "the residual"

    title = "layernorm"
    target = 1 / 1.08

    @property
    def flops(self) -> float:
        return 2 * self.m * self.hidden * (self.k + self.n)

    @property
    def operands(self) -> list[Operand]:
        first = [((self.m, self.k), 1.0), ((self.k, self.hidden), self.k**-0.5)]
        second = [((self.hidden,), 1.0), ((self.hidden,), 1.0), ((self.hidden, self.n), self.hidden**-0.5)]
        return [*first, *second, *[((self.m, self.hidden), 0.1)] * (self.source == "the residual")]

    def inputs(self) -> list[Tensor]:
        arrays = super().inputs()
        means = self.mean * torch.randn(self.m, 1, device="cuda").sign()
        if self.source == "the residual":
            arrays[-1] += means
        elif self.mean:
            arrays[0][:, -1:], arrays[1][-1] = means, 1
        return arrays

    @staticmethod
    def formula(a: Tensor, b0: Tensor, gamma: Tensor, beta: Tensor, b1: Tensor, skip: Tensor | None = None) -> Tensor:
        hidden = a @ b0 if skip is None else torch.addmm(skip, a, b0)
        return functional.layer_norm(hidden, gamma.shape, gamma, beta) @ b1

    def ours(self, a: Any, b0: Any, gamma: Any, beta: Any, b1: Any, skip: Any = None, *, out: Any = None) -> Any:
        return nbkern.gemm_layernorm_gemm(a, b0, gamma, beta, b1, residual=skip, out=out, config=self.config)

    def bare_reference(self, a: Tensor, b0: Tensor, gamma: Tensor, beta: Tensor, b1: Tensor, *_: Tensor) -> Tensor:
        return a @ b0 @ b1

    def peers(self) -> Contenders:
        return {BARE_CUBLAS: lambda a, b0, gamma, beta, b1, *_, out: torch.mm(a @ b0, b1, out=out)}


TIMED = [Linear(), OwnEpilogue(), GatedLinear(), LayerNorm(), Softmax()]
OFF_CENTRE = [
    LayerNorm(dtype=dtype, mean=mean, source=source)
    for source in ("the product", "the residual")
    for dtype, mean in (("bfloat16", 0), ("bfloat16", 10), ("bfloat16", 30), ("float32", 1000))
]
SUITES = {
    "speed": TIMED,
    "slower": [  # sizes and types that have no target
        LayerNorm(dtype="float16"),
        OwnPrologue(),
        *(Softmax(n=width) for width in (256, 512, 1024, 2048)),
        Softmax(8192, 1024, 1024),
    ],
    "error": [call for call in TIMED if not isinstance(call, LayerNorm)] + OFF_CENTRE,
    "compiled": TIMED,  # adds torch.compile, whose tuning takes minutes
}


def conclude(scores: harness.Scores) -> Figures:
    """The ratios to each case's further peers."""
    return {
        f"{name}, against {peer}": Figure(its[peer].median / its["nbkern"].median, peer=peer)
        for name, its in scores.items()
        for peer in list(its)[1:-1]
    }


def row_error_ratios(call: Call) -> Tensor:
    """Each row's distance from float64's, over the unfused chain's."""
    torch.manual_seed(0)
    inputs = call.inputs()
    expected = call.formula(*(x.double() for x in inputs))
    results = call.ours(*inputs, out=call.output().fill_(math.nan)), call.formula(*inputs)
    ours, theirs = ((result - expected).norm(dim=1) for result in results)
    return ours / theirs


def report_errors(calls: Iterable[Call], json_path: Path | None) -> int:
    """Returns an exit status: 1 if a row was not finite."""
    facts, found = harness.environment(), {}
    for call in calls:
        detail = f", mean {call.mean:g} from {call.source}" if isinstance(call, LayerNorm) else ""
        name, ratios = f"{call.title} {call.dtype}{detail}", row_error_ratios(call)
        found[f"{name}, worst row"] = Figure(ratios.max().item(), "times", harness.ERROR_TARGET)
        found[f"{name}, median row"] = Figure(ratios.median().item(), "times")
    harness.publish(json_path, facts, found)
    return int(not all(math.isfinite(figure.value) for figure in found.values()))


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    calls = [replace(call, mean=0.0) if isinstance(call, LayerNorm) else call for call in SUITES[suite]]
    calls += [call.bare for call in calls if isinstance(call, OwnEpilogue)]
    return [harness.rehearsal(call.inputs, call.output, call.ours) for call in dict.fromkeys(calls)]


def main() -> int:
    parser = harness.argument_parser(__doc__.partition("\n")[0])
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["speed", "slower", "error"])
    parser.add_argument(
        "--only", nargs="+", choices=[call.title for call in (*TIMED, OwnPrologue)], help="of the operations"
    )
    parser.add_argument("--seconds", type=float, default=0.8, help="of timing for each case")
    chosen = parser.parse_args()
    status = 0
    for name, path in harness.each_suite(chosen):
        calls = [call for call in SUITES[name] if not chosen.only or call.title in chosen.only]
        if name == "error":
            status |= report_errors(calls, path)
            continue
        cases = (call.case(compiled=name == "compiled") for call in calls)
        cases = (replace(case, target=None) if name == "slower" else case for case in cases)
        status |= harness.run(cases, seconds=chosen.seconds, json_path=path, conclude=conclude)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
