"""The host time of a repeated call of every operation, of small transfers, and of nbkern.torch.linear in training."""

import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import nbkern
import nbkern.torch
from benchmarks import harness
from benchmarks.figures import Figure, Figures
from benchmarks.overhead import host_microseconds
from nbkern import tile

TARGET = 20.0  # µs
BURST, BURSTS = 50, 41  # a call may be five launches, and a burst must not fill the launch queue
SIZE, HEADS, DIM = 256, 2, 64
LAYER, STEPS, ROUNDS = (8192, 3072, 768), 20, 25
TOLERANCE = 0.03  # of the largest result

Place = Callable[[Tensor], Any]
Call = Callable[[], Any]
PLACES: dict[str, Place] = {"tensors": lambda tensor: tensor, "arrays": nbkern.to_device}


@nbkern.epilogue
def scaled(acc: float, gain: nbkern.Scalar) -> float:
    return acc * gain


@nbkern.kernel(tile.Block(warps=4))
def scale(gain: tile.float32, x: tile.Input(tile.float32, ndim=1), y: tile.Output(tile.float32, ndim=1)) -> None:
    y[tile.thread_index()] = gain * x[tile.thread_index()]


def draw(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def scaling(gain: float, x: Any, y: Any) -> Any:
    scale[1](gain, x, y)
    return y


def products(place: Place) -> dict[str, Call]:
    (a, b, c), row = (place(draw(SIZE, SIZE)) for _ in "abc"), place(draw(SIZE))
    experts, sizes = place(draw(2, SIZE, SIZE).mT), place(torch.full((2,), SIZE // 2, dtype=torch.int32, device="cuda"))
    a8, b8 = (draw(SIZE, SIZE, dtype=torch.float8_e4m3fn) for _ in "ab")
    a8, b8, one = place(a8), place(b8.T), place(torch.ones((), device="cuda"))
    return {
        "matmul": lambda: nbkern.matmul(a, b),
        "matmul with an epilogue": lambda: nbkern.matmul(a, b, epilogue=scaled(gain=0.5)),
        "gemm": lambda: nbkern.gemm(a, b, c, alpha=0.5),
        "linear": lambda: nbkern.linear(a, b),
        "linear with a bias and ReLU": lambda: nbkern.linear(a, b, row, activation="relu"),
        "gated_linear": lambda: nbkern.gated_linear(a, b, c),
        "gemm_softmax": lambda: nbkern.gemm_softmax(a, b),
        "gemm_layernorm_gemm": lambda: nbkern.gemm_layernorm_gemm(a, b, row, row, c),
        "scaled_matmul": lambda: nbkern.scaled_matmul(a8, b8, one, one),
        "grouped_matmul": lambda: nbkern.grouped_matmul(a, experts, sizes),
    }


def attentions(place: Place) -> dict[str, Call]:
    grad, q, k, v = (place(draw(1, HEADS, SIZE, DIM)) for _ in range(4))
    out, lse = nbkern.attention(q, k, v, return_lse=True)
    flat_grad, *flat = (place(draw(SIZE, HEADS, DIM)) for _ in range(4))
    offsets = place(torch.tensor([0, SIZE // 3, SIZE], dtype=torch.int32, device="cuda"))
    saved = nbkern.attention_varlen(*flat, offsets, offsets, return_lse=True)
    return {
        "attention": lambda: nbkern.attention(q, k, v),
        "attention_backward": lambda: nbkern.attention_backward(grad, q, k, v, out, lse),
        "attention_varlen": lambda: nbkern.attention_varlen(*flat, offsets, offsets),
        "attention_varlen_backward": lambda: nbkern.attention_varlen_backward(
            flat_grad, *flat, *saved, offsets, offsets
        ),
    }


def others(place: Place) -> dict[str, Call]:
    levels, points = torch.tensor([[8, 8], [4, 4]], device="cuda"), (1, 80, HEADS, 2, 4)
    sampled = draw(1, 80, HEADS, 32), levels, torch.rand((*points, 2), device="cuda"), torch.rand(points, device="cuda")
    sampled = tuple(map(place, sampled))
    grad, a = place(draw(1, 80, HEADS * 32)), place(draw(SIZE, SIZE))
    x, y = (place(draw(128, dtype=torch.float32)) for _ in "xy")
    return {
        "deformable_attention": lambda: nbkern.deformable_attention(*sampled),
        "deformable_attention_backward": lambda: nbkern.deformable_attention_backward(grad, *sampled),
        "quantize": lambda: nbkern.quantize(a, torch.float8_e4m3fn, block=(1, 128)),
        "a user's kernel": lambda: scaling(0.5, x, y),
    }


GROUPS = products, attentions, others


def on_host(results: Any) -> list[np.ndarray]:
    return [nbkern.to_host(it).astype(np.float64) for it in harness.parts(results)]


def check(results: Any, expected: list[np.ndarray], name: str) -> None:
    for got, right in zip(on_host(results), expected, strict=True):
        np.testing.assert_allclose(got, right, 0, TOLERANCE * np.abs(right).max(), equal_nan=False, err_msg=name)


def timed(calls: dict[str, Call]) -> Figures:
    samples = host_microseconds(calls, BURST, BURSTS)
    return {name: Figure(statistics.median(times), "µs", TARGET) for name, times in samples.items()}


def repeated(place: Place) -> Figures:
    calls = {name: call for group in GROUPS for name, call in group(place).items()}
    first = {name: on_host(call()) for name, call in calls.items()}
    found = timed(calls)
    for name, call in calls.items():
        check(call(), first[name], name)
    return found


def with_numbers() -> dict[str, tuple[Callable[[float], Any], Tensor]]:
    """Each call, and the call's result in float64 for a number of 0.25."""
    a, b, (q, k, v) = draw(SIZE, SIZE), draw(SIZE, SIZE), (draw(1, HEADS, SIZE, DIM) for _ in "qkv")
    x, y = (draw(128, dtype=torch.float32) for _ in "xy")
    product = a.double() @ b.double() / 4
    return {
        "gemm's alpha": (lambda number: nbkern.gemm(a, b, alpha=number), product),
        "an epilogue's Scalar": (lambda number: nbkern.matmul(a, b, epilogue=scaled(gain=number)), product),
        "attention's scale": (
            lambda number: nbkern.attention(q, k, v, scale=number),
            (q.double() @ k.double().mT / 4).softmax(-1) @ v.double(),
        ),
        "a kernel's number": (lambda number: scaling(number, x, y), x.double() / 4),
    }


def scalars() -> Figures:
    cases, numbers = with_numbers(), itertools.count(0.5, 2**-16)
    for call, _ in cases.values():
        call(next(numbers))
    found = timed({name: lambda call=call: call(next(numbers)) for name, (call, _) in cases.items()})
    for name, (call, expected) in cases.items():
        check(call(0.25), on_host(expected), name)
    return found


def transfers() -> Figures:
    """A transfer's time includes its wait for the bus."""
    values = np.arange(SIZE, dtype=np.int32)
    x, target = nbkern.to_device(values), nbkern.to_device(np.zeros((2, SIZE), np.int32))
    calls = {
        "a view": lambda: x[1:],
        "to_device": lambda: nbkern.to_device(values),
        "to_host": lambda: nbkern.to_host(x),
        "item": x[1].item,
        "assigning an array": functools.partial(target.__setitem__, 0, values),
        "assigning a list": functools.partial(target.__setitem__, (1, slice(2)), [1, 2]),
    }
    found = timed(calls)
    assert nbkern.to_host(target).tolist() == [values.tolist(), [1, 2] + [0] * (SIZE - 2)] and calls["item"]() == 1
    return found


def training_steps() -> dict[str, Call]:
    """Each checked against float64."""
    rows, outputs, inputs = LAYER
    grad, operands = draw(rows, outputs), (draw(rows, inputs), draw(outputs, inputs), draw(outputs))

    def step(linear: Callable[..., Tensor], grad: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
        return (out := linear(*leaves)), *torch.autograd.grad(out, leaves, grad)

    expected = step(functional.linear, grad.double(), *(x.double().requires_grad_() for x in operands))
    leaves = [x.requires_grad_() for x in operands]
    steps = {
        name: functools.partial(step, linear, grad, *leaves)
        for name, linear in (("PyTorch", functional.linear), ("nbkern", nbkern.torch.linear))
    }
    for call in steps.values():
        for got, right in zip(call(), expected, strict=True):
            torch.testing.assert_close(got.double(), right, rtol=0, atol=TOLERANCE * right.abs().max().item())
    return steps


def autograd() -> Figures:
    steps = training_steps()
    wall, host = ({name: [] for name in steps} for _ in range(2))
    for _ in range(ROUNDS):
        for name, step in random.sample(list(steps.items()), len(steps)):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(STEPS):
                step()
            host[name].append((time.perf_counter() - start) / STEPS * 1e6)
            torch.cuda.synchronize()
            wall[name].append((time.perf_counter() - start) / STEPS * 1e6)
    found = {}
    for title, samples, target in (("wall time", wall, 1.0), ("host time", host, None)):
        theirs, ours = map(statistics.median, samples.values())
        found[f"linear, both passes, {title}"] = Figure(theirs / ours, target=target, peer="PyTorch", microseconds=ours)
    return found


SUITES = {name: functools.partial(repeated, place) for name, place in PLACES.items()}
SUITES |= {"scalars": scalars, "transfers": transfers, "autograd": autograd}


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    if suite == "transfers":
        return []
    if suite == "autograd":
        return [training_steps]
    if suite == "scalars":
        return [lambda: nbkern.precompile(lambda: [call(0.5) for call, _ in with_numbers().values()], [()])]

    def rehearse(group: Callable[[Place], dict[str, Call]]) -> None:
        nbkern.precompile(lambda: [call() for call in group(PLACES[suite]).values()], [()])

    return [functools.partial(rehearse, group) for group in GROUPS]


def main() -> None:
    parser = harness.argument_parser(__doc__, SUITES)
    chosen, facts = parser.parse_args(), harness.environment()
    for name, path in harness.each_suite(chosen):
        harness.publish(path, facts, SUITES[name]())


if __name__ == "__main__":
    main()
