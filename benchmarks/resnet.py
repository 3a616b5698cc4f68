"""examples/resnet.py as a ResNet-50, captured, against the same folded layers in PyTorch in a CUDA graph.

PyTorch has channels-last tensors, `cudnn.benchmark`, and cuDNN's fused bias, residual and ReLU where they are quicker.
"""

import runpy
import statistics
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import nbkern
from benchmarks import harness, timing
from benchmarks.figures import Figure

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "resnet.py"))
IMAGES, SIDE, BLOCKS, WIDTH, TARGET, ROUNDS = 128, 224, (3, 4, 6, 3), 64, 1.4, 30


def random_weights(blocks: tuple[int, ...], width: int) -> dict[str, np.ndarray]:
    """Of a ResNet with bottlenecks, by timm's names."""
    rng, weights, channels = np.random.default_rng(0), {}, width

    def add(name: str, norm: str, filters: int, inputs: int, taps: int) -> None:
        weights[f"{name}.weight"] = rng.standard_normal((filters, inputs, taps, taps), np.float32) / taps / inputs**0.5
        for part, middle in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            weights[f"{norm}.{part}"] = rng.uniform(middle - 0.2, middle + 0.2, filters).astype(np.float32)

    add("conv1", "bn1", width, 3, 7)
    for stage, count in enumerate(blocks):
        narrow = width << stage
        for name in (f"layer{stage + 1}.{block}" for block in range(count)):
            for at, shape in enumerate(((narrow, channels, 1), (narrow, narrow, 3), (4 * narrow, narrow, 1)), 1):
                add(f"{name}.conv{at}", f"{name}.bn{at}", *shape)
            if channels != 4 * narrow:
                add(f"{name}.downsample.0", f"{name}.downsample.1", 4 * narrow, channels, 1)
            channels = 4 * narrow
    head = rng.standard_normal((1000, channels), np.float32) / channels**0.5
    return weights | {"fc.weight": head, "fc.bias": rng.standard_normal(1000, np.float32)}


def in_place(x: Tensor, weight: Tensor, bias: Tensor, stride: int, residual: Tensor | None, out: Any = None) -> Tensor:
    y = functional.conv2d(x, weight, bias, stride, weight.shape[-1] // 2)
    return (y if residual is None else y.add_(residual)).relu_()


def fused(x: Tensor, weight: Tensor, bias: Tensor, stride: int, residual: Tensor | None, out: Any = None) -> Tensor:
    """By cuDNN."""
    geometry = [stride] * 2, [weight.shape[-1] // 2] * 2, [1, 1], 1
    if residual is None:
        return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
    return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *geometry)


class InPyTorch(EXAMPLE["ResNet"]):
    """The example's layers, on channels-last tensors."""

    def __init__(self, weights: dict[str, np.ndarray], dtype: torch.dtype, place: str) -> None:
        self.upload = lambda array: torch.from_numpy(array).to(place, dtype)
        super().__init__(weights, np.float32)
        for name in [it.removesuffix(".downsample.0") for it in self.layers if "downsample" in it]:
            last = f"{name}.conv3" if f"{name}.conv3" in self.layers else f"{name}.conv2"
            self.layers[last][1] += self.layers[f"{name}.downsample.0"].pop()  # which saves a pass
        self.ways: dict[tuple[Any, ...], Callable[..., Tensor]] = {}

    def conv(
        self, name: str, x: Tensor, stride: int = 1, activation: str | None = "relu", residual: Any = None
    ) -> Tensor:
        """On a GPU, each kind of layer takes the quicker way, which is found at its first call."""
        weight, *bias = self.layers[name]
        if not activation:
            return functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        operands, kind = (x, weight, *bias, stride, residual), (x.shape, weight.shape, stride, residual is None)
        if x.is_cuda and kind not in self.ways:
            ways = {"in place": in_place, "fused": fused}
            self.ways[kind] = ways[timing.fastest(ways, (operands, x)) or "in place"]
        return self.ways.get(kind, in_place)(*operands)

    def pool(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(x, 3, 2, 1)

    def classify(self, x: Tensor) -> Tensor:
        return functional.linear(x.mean((2, 3)), *self.layers["fc"])


def networks(place: str) -> tuple[Callable[[], Tensor], nbkern.Graph]:
    weights, x = (
        random_weights(BLOCKS, WIDTH),
        np.random.default_rng(1).standard_normal((IMAGES, SIDE, SIDE, 3), np.float32),
    )
    theirs = InPyTorch(weights, torch.bfloat16, place)
    given = theirs.upload(x).permute(0, 3, 1, 2)
    ours = nbkern.capture(
        EXAMPLE["ResNet"](weights, ml_dtypes.bfloat16), nbkern.to_device(x.astype(ml_dtypes.bfloat16))
    )
    return lambda: theirs(given), ours


def assert_alike(ours: nbkern.Graph, expected: Tensor) -> None:
    wide = expected.float().cpu().numpy()
    np.testing.assert_allclose(nbkern.to_host(ours()), wide, atol=0.05 * np.abs(wide).max())


def rehearsals(suite: None = None) -> list[harness.Rehearsal]:
    return [lambda: networks("cuda")]


def main() -> None:
    chosen, facts = harness.argument_parser(__doc__).parse_args(), harness.environment()
    torch.backends.cudnn.benchmark = True
    (infer, ours), theirs = networks("cuda"), torch.cuda.CUDAGraph()
    infer()
    with torch.cuda.graph(theirs):
        expected = infer()
    times = timing.take_turns({"PyTorch": theirs, "nbkern": SimpleNamespace(replay=ours)}, ROUNDS)
    assert_alike(ours, expected)
    peer, seconds = map(statistics.median, times.values())
    figure = Figure(peer / seconds, target=TARGET, peer="PyTorch", microseconds=seconds * 1e6)
    harness.publish(chosen.json, facts, {f"ResNet-50, {IMAGES} images": figure})


if __name__ == "__main__":
    main()
