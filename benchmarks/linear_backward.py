"""`linear_backward` against its two products alone. Ratios are their time over its time."""

from collections.abc import Iterator

import torch
from torch import Tensor

import nbkern
from benchmarks import draws, harness

COUNT, TARGET = 20, 1 / 1.03
LAYERS = draws.Products("backward layers", (512, 65536), (256, 16384), (256, 16384), slowness=2)


def gradients(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return grad @ weight, grad.T @ x, grad.sum(0)


def products(grad: Tensor, x: Tensor, weight: Tensor, out: Tensor) -> tuple[Tensor, ...]:
    return nbkern.matmul(grad, weight, out), nbkern.matmul(grad.T, x)


def case(rows: int, outputs: int, inputs: int) -> harness.Case:
    def matrix(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    return harness.Case(
        f"bf16 {rows}x{outputs}x{inputs}",
        lambda: (matrix(rows, outputs), matrix(rows, inputs), matrix(outputs, inputs)),
        lambda: matrix(rows, inputs),
        gradients,
        {"its two products": products, "nbkern": nbkern.linear_backward},
        flops=4 * rows * outputs * inputs,
        own_references={"its two products": lambda *inputs: gradients(*inputs)[:2]},
    )


def cases(seed: int = 0) -> Iterator[harness.Case]:
    return (case(*shape[1:4]) for shape in LAYERS.drawn(COUNT, seed))


def rehearsals(suite: None = None, seed: int = 0) -> list[harness.Rehearsal]:
    return harness.rehearsals_of(cases(seed))


def main() -> int:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0, help="tune on others than the default")
    parser.add_argument("--seconds", type=float, default=0.2, help="of timing for each case")
    chosen = parser.parse_args()
    return harness.run(cases(chosen.seed), seconds=chosen.seconds, mean_target=TARGET, json_path=chosen.json)


if __name__ == "__main__":
    raise SystemExit(main())
