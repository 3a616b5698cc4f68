"""One of GPT-2's attention layers through nbkern.torch's scaled_dot_product_attention, against PyTorch's own.

The time on the GPU and on the host are measured apart. Ratios are PyTorch's time over nbkern's.
"""

import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import nbkern.torch
from benchmarks import harness
from benchmarks.attention_backward import TOLERANCE
from benchmarks.figures import Figure, Figures
from benchmarks.overhead import host_microseconds

BATCH, HEADS, LENGTH, DIM = 8, 12, 1024, 64
BURST, BURSTS = 30, 15
NEW_LENGTHS = 7
CONTENDERS = {"PyTorch": functional.scaled_dot_product_attention, "nbkern": nbkern.torch.scaled_dot_product_attention}

Attend = Callable[..., Tensor]
Task = Callable[[], harness.Result]


def in_float64(q: Tensor, k: Tensor, v: Tensor, *mask: Tensor, **keywords: Any) -> Tensor:
    return functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), *mask, **keywords)


def draw(count: int, length: int) -> list[Tensor]:
    return [torch.randn(BATCH, HEADS, length, DIM, dtype=torch.bfloat16, device="cuda") for _ in range(count)]


def left_padded() -> Tensor:
    """Causal, and the lengths fall evenly towards a half. Padding sees itself, since back ends differ on empty rows."""
    keys = torch.arange(LENGTH, device="cuda")
    queries, starts = keys[:, None], torch.arange(BATCH, device="cuda").view(-1, 1, 1, 1) * LENGTH // (2 * BATCH)
    return (keys == queries) | (starts <= keys) & (keys <= queries)


def both_passes(attend: Attend, grad_out: Tensor, *operands: Tensor, out: Any = None) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in operands[:3]]
    return torch.autograd.grad(attend(*leaves, *operands[3:]), leaves, grad_out)


def masked_case() -> harness.Case:
    return harness.Case(
        name="both passes, left-padded",
        make_inputs=lambda: [*draw(4, LENGTH), left_padded()],
        make_output=lambda: torch.empty(0, device="cuda"),  # autograd allocates the gradients
        reference=functools.partial(both_passes, in_float64),
        contenders={name: functools.partial(both_passes, attend) for name, attend in CONTENDERS.items()},
        tolerance=TOLERANCE,
    )


def forward(attend: Attend) -> Task:
    return functools.partial(attend, *draw(3, LENGTH), is_causal=True)


def forward_and_backward(attend: Attend) -> Task:
    grad_out, *leaves = (x.requires_grad_(index > 0) for index, x in enumerate(draw(4, LENGTH)))
    return lambda: torch.autograd.grad(attend(*leaves, is_causal=True), leaves, grad_out)


def decoding(attend: Attend, lengths: range) -> Task:
    """Each call takes the next of the lengths, in a ring."""
    steps = itertools.cycle(
        [(*draw(1, 1), *draw(2, n), torch.ones(BATCH, 1, 1, n, dtype=torch.bool, device="cuda")) for n in lengths]
    )
    return lambda: attend(*next(steps))


def known_length(attend: Attend) -> Task:
    return decoding(attend, range(LENGTH + 1, LENGTH + 2))


def new_length(attend: Attend) -> Task:
    """The first is for the check."""
    return decoding(attend, range(LENGTH + 2, LENGTH + 3 + NEW_LENGTHS))


# With the calls in a burst, and the bursts
HOST_TASKS = {
    "forward and backward": (forward_and_backward, BURST, BURSTS),
    "forward": (forward, BURST, BURSTS),
    "decoding at a known length": (known_length, BURST, BURSTS),
    "decoding at a new length": (new_length, 1, NEW_LENGTHS),
}


def checked(make_task: Callable[[Attend], Task]) -> dict[str, Task]:
    """Each contender's task, on the same data, once its first call has agreed with float64."""

    def seeded(attend: Attend) -> Task:
        torch.manual_seed(0)
        return make_task(attend)

    expected = harness.parts(seeded(in_float64)())
    tasks = {name: seeded(attend) for name, attend in CONTENDERS.items()}
    for task in tasks.values():
        for result, right in zip(harness.parts(task()), expected, strict=True):
            limit = TOLERANCE * right.abs().max().item()
            torch.testing.assert_close(result.double(), right.double(), rtol=0, atol=limit)
    return tasks


def host_time() -> Figures:
    found = {}
    for title, (make_task, burst, bursts) in HOST_TASKS.items():
        theirs, ours = map(statistics.median, host_microseconds(checked(make_task), burst, bursts).values())
        found[title] = Figure(theirs / ours, peer="PyTorch", microseconds=ours)
    return found


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    if suite == "gpu-time":
        case = masked_case()
        return [harness.rehearsal(case.make_inputs, case.make_output, case.contenders["nbkern"])]

    def rehearse(make_task: Callable[[Attend], Task]) -> None:
        task = make_task(CONTENDERS["nbkern"])
        for _ in range(1 + NEW_LENGTHS * (make_task is new_length)):
            task()

    return [functools.partial(rehearse, make_task) for make_task, *_ in HOST_TASKS.values()]


def main() -> int:
    parser = harness.argument_parser(__doc__, ["host-time", "gpu-time"])
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing on the GPU")
    chosen, status = parser.parse_args(), 0
    for name, path in harness.each_suite(chosen):
        if name == "host-time":
            harness.publish(path, harness.environment(), host_time())
        else:
            status |= harness.run([masked_case()], seconds=chosen.seconds, json_path=path)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
