"""Convolutions against cuDNN through PyTorch, with `cudnn.benchmark` on.

They are in bfloat16 and channels-last, unless a suite's name says otherwise.
"""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import nbkern
from benchmarks import draws, harness
from benchmarks.draws import Layer
from benchmarks.figures import Figure, Figures

COUNT, FUSION_TARGET = 40, 1 / 1.05


def _resnet() -> list[Layer]:
    """ResNet-50's at 128 images, less the stem."""
    layers, channels = [], 64
    for narrow, side in ((64, 56), (128, 28), (256, 14), (512, 7)):
        stride = 1 if narrow == 64 else 2
        first = [(side * stride, channels, narrow, 1, 1), (side * stride, narrow, narrow, 3, stride)]
        first += [(side * stride, channels, 4 * narrow, 1, stride)]
        later = [(side, narrow, 4 * narrow, 1, 1), (side, 4 * narrow, narrow, 1, 1), (side, narrow, narrow, 3, 1)]
        layers, channels = layers + [Layer(128, size, size, *others) for size, *others in first + later], 4 * narrow
    return list(dict.fromkeys(layers))


def _diffusion() -> list[Layer]:
    """The 3x3 layers of Stable Diffusion 1.5 at 512 pixels: the U-Net's for 8 latents, and the decoder's for one."""
    unet = {
        64: ((320, 320), (640, 320), (960, 320), (640, 640)),
        32: ((320, 640), (640, 640), (960, 640), (1280, 640), (1920, 640), (1280, 1280)),
        16: ((640, 1280), (1280, 1280), (1920, 1280), (2560, 1280)),
        8: ((1280, 1280), (2560, 1280)),
    }
    vae = {64: ((512, 512),), 128: ((512, 512),), 256: ((512, 512), (512, 256), (256, 256))}
    vae[512] = (256, 256), (256, 128), (128, 128)
    layers = [Layer(n, side, side, *it) for n, net in ((8, unet), (1, vae)) for side, its in net.items() for it in its]
    return layers + [Layer(8, side, side, it, it, 3, 2) for side, it in ((64, 320), (32, 640), (16, 1280))]


MODELS = _resnet() + _diffusion()
STAGES = (56, 1), (28, 2), (14, 4), (7, 8)
WEAK = {
    Layer(128, 224, 224, 3, 64, 7, 2): 3.0,
    **{Layer(128, side, side, 128 * n, 128 * n, groups=32): 1.5 for side, n in STAGES},
    **{Layer(128, side, side, 96 * n, 96 * n, taps, groups=96 * n): 1.3 for taps in (3, 7) for side, n in STAGES},
}


class Job(NamedTuple):
    layer: Layer
    dtype: torch.dtype = torch.bfloat16
    memory_format: torch.memory_format = torch.channels_last

    def maker(self, *places: int) -> Callable[[], list[Tensor]]:
        """Of some of x, the weight, the result and the bias."""

        def make(place: int) -> Tensor:
            if place == 3:
                return torch.randn(self.layer.filters, dtype=self.dtype, device="cuda")
            made = torch.randn(self.layer.shapes[place], dtype=self.dtype, device="cuda")
            return (made / made[0].numel() ** 0.5 if place == 1 else made).contiguous(memory_format=self.memory_format)

        return lambda: list(map(make, places))

    def case(self, inputs: tuple[int, ...], output: int, theirs: Any, ours: Any, **others: Any) -> harness.Case:
        contenders, flops = {"cuDNN": theirs, "nbkern": ours}, self.layer.flops
        make_output = self.maker(output)
        return harness.Case(
            str(self.layer), self.maker(*inputs), lambda: make_output()[0], theirs, contenders, flops, **others
        )

    def forward(self, target: float | None = None) -> harness.Case:
        def theirs(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
            return functional.conv2d(x, weight, **self.layer.keywords)

        return self.case((0, 1), 2, theirs, functools.partial(nbkern.conv2d, **self.layer.keywords), target=target)

    def fused(self) -> harness.Case:
        bare = self.forward()

        def eager(x: Tensor, weight: Tensor, residual: Tensor, bias: Tensor, out: Tensor | None = None) -> Tensor:
            return functional.silu(functional.conv2d(x, weight, bias, **self.layer.keywords) + residual)

        def ours(x: Tensor, weight: Tensor, residual: Tensor, bias: Tensor, out: Tensor) -> Tensor:
            return nbkern.conv2d(x, weight, bias, residual=residual, activation="silu", out=out, **self.layer.keywords)

        def alone(x: Tensor, weight: Tensor, *_: Tensor, out: Tensor) -> Any:
            return bare.contenders["nbkern"](x, weight, out=out)

        return replace(
            self.case((0, 1, 2, 3), 2, eager, ours, target=1.5),
            contenders={"PyTorch": eager, "nbkern": ours, "bare": alone},
            other_peers={"bare": 2 * torch.finfo(self.dtype).eps},
            own_references={"bare": lambda x, weight, *_: bare.reference(x, weight)},
        )

    def gradient(self, place: int) -> harness.Case:
        keywords, name = self.layer.keywords, ("x", "weight")[place]
        numbers = [[keywords[it]] * 2 for it in ("stride", "padding", "dilation")]

        def theirs(grad: Tensor, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
            mask = [place == 0, place == 1, False]
            return torch.ops.aten.convolution_backward(
                grad, x, weight, None, *numbers, False, [0, 0], self.layer.groups, mask
            )[place]

        def ours(grad: Tensor, x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
            return nbkern.conv_backward(grad, x, weight, wanted=name, out=out, **keywords)[place]

        return self.case((2, 0, 1), place, theirs, ours)


class Suite(NamedTuple):
    cases: Callable[[int], list[harness.Case]]  # from a seed
    mean_target: float | None = None
    least_target: float | None = None


SUITES = {
    "models": Suite(lambda _: [Job(it).forward() for it in MODELS], 1.05, 0.90),
    "random": Suite(lambda seed: [Job(it).forward() for it in draws.convolutions(COUNT, seed)], 1.0, 0.85),
    "fused": Suite(
        lambda _: [Job(it).fused() for it in MODELS if it.taps == 3 and min(it.channels, it.filters) >= 256]
    ),
    "weak": Suite(lambda _: [Job(it).forward(target) for it, target in WEAK.items()]),
    "nchw": Suite(lambda _: [Job(it, memory_format=torch.contiguous_format).forward() for it in MODELS], 1.15),
    "float32": Suite(lambda _: [Job(it, torch.float32).forward() for it in MODELS], 1.5),
    "input-gradient": Suite(lambda _: [Job(it).gradient(0) for it in MODELS], 1.0, 0.80),
    "weight-gradient": Suite(lambda _: [Job(it).gradient(1) for it in MODELS], 1.0, 0.80),
}


def cost_of_fusion(scores: harness.Scores) -> Figures:
    ratios = [its["bare"].median / its["nbkern"].median for its in scores.values()]
    means = {"mean": statistics.geometric_mean(ratios), "least": min(ratios)}
    return {f"against the bare convolution, {name}": Figure(it, target=FUSION_TARGET) for name, it in means.items()}


def rehearsals(suite: str, seed: int = 0) -> list[harness.Rehearsal]:
    return [
        harness.rehearsal(it.make_inputs, it.make_output, *list(it.contenders.values())[1:])
        for it in SUITES[suite].cases(seed)
    ]


def main(arguments: Sequence[str] | None = None) -> int:
    chosen, status = harness.seeded_parser(__doc__, SUITES).parse_args(arguments), 0
    torch.backends.cudnn.benchmark, torch.backends.cudnn.conv.fp32_precision = True, "ieee"
    for name, path in harness.each_suite(chosen):
        suite = SUITES[name]
        status |= harness.run(
            suite.cases(chosen.seed),
            seconds=chosen.seconds,
            mean_target=suite.mean_target,
            least_target=suite.least_target,
            error_target=harness.ERROR_TARGET,
            json_path=path,
            conclude=cost_of_fusion if name == "fused" else None,
            notes={"the convolutions' seed": str(chosen.seed)},
        )
    return status


if __name__ == "__main__":
    raise SystemExit(main())
