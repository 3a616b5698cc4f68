"""mlp against two calls of linear, in bfloat16, at widths drawn from a seed. Ratios are their time over mlp's."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import nbkern
from benchmarks import harness
from benchmarks.draws import Dice

ROWS, WIDTHS, COUNT, MEAN_TARGET = 500_000, (64, 256), 24, 1.6
CHECKED = 61  # one row in so many is, which reaches every place in a tile
TOLERANCE = 0.03  # of the largest result; the hidden values are rounded too

normal = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")


class Call(NamedTuple):
    rows: int
    inputs: int
    hidden: int
    outputs: int
    activation: str = "relu"
    adds_x: bool = False  # as the residual

    def make_inputs(self) -> list[Tensor]:
        shapes = (self.hidden, self.inputs), (self.outputs, self.hidden)
        weights = [normal(shape) * shape[1] ** -0.5 for shape in shapes]
        return [normal(self.rows, self.inputs), *weights, normal(self.hidden), normal(self.outputs)]

    def ours(self, x: Tensor, *others: Tensor, out: Tensor) -> Tensor:
        return nbkern.mlp(x, *others, activation=self.activation, residual=x if self.adds_x else None, out=out)

    def linears(self, x: Tensor, weight0: Tensor, weight1: Tensor, bias0: Tensor, bias1: Tensor, out: Tensor) -> Tensor:
        hidden = nbkern.linear(x, weight0, bias0, activation=self.activation)
        return nbkern.linear(hidden, weight1, bias1, residual=x if self.adds_x else None, out=out)

    def eager(
        self, x: Tensor, weight0: Tensor, weight1: Tensor, bias0: Tensor, bias1: Tensor, out: Tensor | None = None
    ) -> Tensor:
        hidden = getattr(functional, self.activation)(functional.linear(x, weight0, bias0))
        result = functional.linear(hidden, weight1, bias1)
        return result + x if self.adds_x else result

    def case(self) -> harness.Case:
        return harness.Case(
            "{}x{}-{}-{} {}".format(*self) + " + x" * self.adds_x,
            self.make_inputs,
            functools.partial(normal, self.rows, self.outputs),
            lambda x, *others: self.eager(x[::CHECKED], *others),
            {"two linears": self.linears, "nbkern": self.ours, "PyTorch": self.eager},
            flops=2 * self.rows * self.hidden * (self.inputs + self.outputs),
            tolerance=TOLERANCE,
            sample=lambda result: result[::CHECKED],
            other_peers={"PyTorch": TOLERANCE},
        )


def narrow(dice: Dice) -> Call:
    """The largest of three widths is the hidden one."""
    *outer, hidden = sorted(dice.size(*WIDTHS, 8) for _ in range(3))
    inputs, outputs = dice.sample(outer, 2)
    return Call(ROWS, inputs, hidden, outputs)


def block(dice: Dice) -> Call:
    """A transformer's, with any number of rows. It shows whether the right calls are fused."""
    width = dice.size(32, WIDTHS[1], 8)
    return Call(dice.size(256, ROWS), width, 4 * width, width, dice.choice(("relu", "gelu", "silu")), adds_x=True)


SUITES = {"narrow": narrow, "blocks": block}


def cases(suite: str, seed: int) -> list[harness.Case]:
    dice = Dice(f"mlp {suite} {seed}")
    return [call.case() for call in dict.fromkeys(SUITES[suite](dice) for _ in range(COUNT))]


def rehearsals(suite: str, seed: int = 0) -> list[harness.Rehearsal]:
    return harness.rehearsals_of(cases(suite, seed))


def main(arguments: Sequence[str] | None = None) -> int:
    chosen, status = harness.seeded_parser(__doc__, SUITES).parse_args(arguments), 0
    for name, path in harness.each_suite(chosen):
        status |= harness.run(
            cases(name, chosen.seed),
            seconds=chosen.seconds,
            mean_target=MEAN_TARGET if name == "narrow" else None,
            error_target=harness.ERROR_TARGET,
            json_path=path,
            notes={"mlp's seed": str(chosen.seed)},
        )
    return status


if __name__ == "__main__":
    raise SystemExit(main())
