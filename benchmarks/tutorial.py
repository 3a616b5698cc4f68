"""The GEMM of examples/04_warp_specialization.py against cuBLAS. Ratios are cuBLAS's time over the kernel's."""

import runpy
from pathlib import Path

import torch

from benchmarks import harness
from benchmarks.matmul import OURS, case

TUTORIAL = Path(__file__).parents[1] / "examples" / "04_warp_specialization.py"
TARGETS = {2048: None, 4096: 0.90, 8192: None}


def cases() -> list[harness.Case]:
    matmul = runpy.run_path(str(TUTORIAL))["matmul"]

    def tutorial(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        matmul(a, b, out, out.shape)

    contenders = {"tutorial": tutorial, **OURS}
    return [case((1, n, n, n, "a@b"), "fp16", contenders, target=target) for n, target in TARGETS.items()]


def rehearsals(_: None) -> list[harness.Rehearsal]:
    return harness.rehearsals_of(cases())


def main() -> int:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=0.8, help="of timing for each case")
    chosen = parser.parse_args()
    return harness.run(cases(), seconds=chosen.seconds, error_target=harness.ERROR_TARGET, json_path=chosen.json)


if __name__ == "__main__":
    raise SystemExit(main())
