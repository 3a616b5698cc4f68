"""Draws the README's charts from a file of figures. It needs matplotlib, and no GPU."""

import argparse
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure as Picture
from matplotlib.lines import Line2D

from benchmarks import figures
from benchmarks.figures import Figure
from nbkern.pictures import style

IMAGES = Path(__file__).parents[1] / "docs" / "images"
# A label, the peer, and a pattern for the names of the figures
ROWS = (
    ("matmul, large, fp16 and bf16", "cuBLAS", "matmul-large/"),
    ("matmul, shapes from models", "cuBLAS", "matmul-models/"),
    ("matmul, random shapes", "cuBLAS", "sweeps-products/"),
    ("matmul, TF32, float32 and float64", "cuBLAS", "matmul-types/(TF32|fp32|fp64)"),
    ("matmul, the Ampere path on Hopper", "cuBLAS", "matmul-types/.*sm80"),
    ("matmul, FP8", "PyTorch's _scaled_mm", "scaled-fp8/"),
    ("matmul, FP8 with block scales", "nbkern with one scale", "scaled-blocks/"),
    ("matmul, int8", "PyTorch's _int_mm", "scaled-int8/"),
    ("grouped_matmul", "PyTorch's _grouped_mm", "scaled-(grouped|moe)/"),
    ("quantize", "a copy's bandwidth", "quantize/"),
    ("linear with bias and GELU", "cuBLASLt", "fusion-speed/linear [^,]*$"),
    ("other fusions", "eager PyTorch", "fusion-s.*/((gated|softmax) [^,]*|(?!linear).*against eager)$"),
    ("attention", "cuDNN", "attention-grid/"),
    ("attention, small and decoding", "cuDNN", "attention-(small|decode)/"),
    ("attention with masks", "PyTorch's fastest", "attention-masks/"),
    ("attention, backward", "cuDNN", "attention_backward-grid/"),
    ("attention, backward, heads of 256", "FlashAttention-2", "attention_backward-wide/"),
    ("deformable attention", "deformops", "deformable-(forward|decoder)/"),
    ("deformable attention, backward", "deformops", "deformable-backward/[^,]*$"),
    ("linear with bias and GELU, random shapes", "cuBLASLt", "sweeps-linear/"),
    ("FP8, random shapes", "PyTorch's _scaled_mm", "sweeps-fp8/"),
    ("FP8 with block scales, random shapes", "nbkern with one scale", "sweeps-blocks/"),
    ("gemm_softmax and prologues, random shapes", "eager PyTorch", "sweeps-(softmax|prologue)/"),
    ("attention, random shapes", "PyTorch's fastest", "sweeps-attention/"),
    ("attention, backward, random shapes", "PyTorch's fastest", "sweeps-backward/"),
    ("deformable attention, random pyramids", "deformops", "sweeps-deformable/"),
    ("float32, random shapes", "cuBLAS", "sweeps-float32/"),
    ("float64, random shapes", "cuBLAS", "sweeps-float64/"),
    ("complex128, random shapes", "cuBLAS", "sweeps-complex128/"),
    ("convolutions from models", "cuDNN", "conv-models/"),
    ("convolutions, random shapes", "cuDNN", "conv-random/"),
    ("int4 weights", "cuBLAS in bf16", "packed-int4/"),
    ("mixture_of_experts", "Transformers", "experts-"),
    ("a Llama's decoding step", "PyTorch in a graph", "generation-.*/batch"),
    ("MLA decoding", "two bmms", "paged-mla/"),
    ("Deformable DETR, training step", "Transformers", "models-detr/"),
    ("language models, only attention swapped", "sdpa", "models-(gpt2|llama|gemma2)/"),
    ("training steps after swap_layers", "sdpa", "training-.*/sdpa$"),
)
TICKS = 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6


class Row(NamedTuple):
    label: str
    peer: str
    ratios: list[float]
    mean: float


def rows(found: Mapping[str, Figure]) -> Iterator[Row]:
    """Those that have figures."""
    cases = {name: it.value for name, it in found.items() if it.unit == figures.RATIO and it.peer}
    for label, peer, pattern in ROWS:
        if ratios := [ratio for name, ratio in cases.items() if re.match(pattern, name)]:
            yield Row(label, peer, ratios, statistics.geometric_mean(ratios))


def speed(card: str, found: Mapping[str, Figure]) -> Picture:
    shown = list(rows(found))
    picture = style.titled_figure(10.5, 1.6 + 0.33 * len(shown), f"nbkern against each case's peer ({card})")
    axes = picture.subplots()
    for y, row in enumerate(shown):
        axes.axhspan(y - 0.5, y + 0.5, color="white" if y % 2 else "#F4F4F4", zorder=0, linewidth=0)
        colours = [style.BLUE if ratio >= 1 else style.VERMILION for ratio in row.ratios]
        heights = [y + (index % 5 - 2) * 0.11 * (len(row.ratios) > 4) for index in range(len(row.ratios))]
        axes.scatter(row.ratios, heights, 24, colours, alpha=0.75, linewidths=0, zorder=3)
        axes.vlines(row.mean, y - 0.4, y + 0.4, color=style.INK, linewidth=2.2, zorder=2.5)
        beside = {"transform": axes.get_yaxis_transform(), "va": "center"}
        axes.text(1.015, y, f"{row.mean:.2f}", fontweight="bold", color=style.INK, **beside)
        axes.text(1.095, y, f"x {row.peer}", color=style.FAINT, **beside)
    every = [1.0, *(ratio for row in shown for ratio in row.ratios)]
    axes.axvline(1, color=style.FAINT, linewidth=1, zorder=2)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.set_yticks(range(len(shown)), [row.label for row in shown])
    axes.set(xlim=(min(every) / 1.1, max(every) * 1.1), ylim=(len(shown) - 0.5, -0.5))
    axes.set_xlabel("the peer's time over nbkern's (logarithmic)")
    axes.minorticks_off()
    style.bare(axes)
    dots = (("a slower case", style.VERMILION), ("a faster case", style.BLUE))
    keys = [Line2D([], [], marker="o", linestyle="", color=colour, label=label) for label, colour in dots]
    keys.append(Line2D([], [], marker="|", linestyle="", color=style.INK, ms=13, mew=2.2, label="geometric mean"))
    picture.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    return picture


def attention(card: str, found: Mapping[str, Figure]) -> Picture:
    picture = style.titled_figure(10.5, 6, f"Attention in bf16 against cuDNN by sequence length ({card})")
    panels = picture.subplots(2, 1, sharey=True)
    for axes, suite, title in zip(panels, ("attention", "attention_backward"), ("forward", "backward"), strict=True):
        grid = re.compile(rf"{suite}-grid/\d+x\d+x(\d+)x(\d+)( causal)?")
        _draw_rates(axes, {match.groups(""): it for name, it in found.items() if (match := grid.fullmatch(name))})
        axes.set_ylabel(f"{title}, TFLOP/s")
    picture.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return picture


def _draw_rates(axes: Any, cases: Mapping[tuple[str, ...], Figure]) -> None:
    """The cases are by length, head size and causality."""
    groups = list(dict.fromkeys(key[1:] for key in cases))
    places = [at + 0.7 * groups.index(key[1:]) for at, key in enumerate(cases)]
    theirs = [it.tflops / it.value for it in cases.values()]
    axes.bar([x - 0.2 for x in places], theirs, 0.4, color=style.tint(style.GREY, 0.7), label="cuDNN")
    axes.bar([x + 0.2 for x in places], [it.tflops for it in cases.values()], 0.4, color=style.BLUE, label="nbkern")
    for x, it, other in zip(places, cases.values(), theirs, strict=True):
        colour = style.INK if it.value >= 1 else style.VERMILION
        axes.text(x, max(it.tflops, other) + 10, f"{it.value:.2f}x", ha="center", fontsize=8.5, color=colour)
    axes.set_xticks(places, [f"{int(length) // 1024}k" for length, *_ in cases])
    for dim, causal in groups:
        middle = statistics.mean(x for x, key in zip(places, cases, strict=True) if key[1:] == (dim, causal))
        label = f"head size {dim}{causal.replace(' ', ', ')}"
        axes.text(middle, -0.16, label, ha="center", fontsize=9, transform=axes.get_xaxis_transform())
    axes.margins(0.01, 0.1)
    axes.grid(axis="y", color="#E5E5E5")
    axes.set_axisbelow(True)
    style.bare(axes)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=figures.PUBLISHED)
    parser.add_argument("--out", type=Path, default=IMAGES, help="the folder for speed.png and attention.png")
    chosen = parser.parse_args(arguments)
    environment, found = figures.read(chosen.file)
    chosen.out.mkdir(parents=True, exist_ok=True)
    for chart in (speed, attention):
        chart(environment["card"], found).savefig(chosen.out / f"{chart.__name__}.png")


if __name__ == "__main__":
    main()
