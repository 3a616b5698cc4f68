"""What the pictures share. The colours are Okabe and Ito's, which most colour-blind people can tell apart."""

from typing import Any

from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, PINK = "#0072B2", "#E69F00", "#009E73", "#CC79A7"
SKY, VERMILION, YELLOW, GREY = "#56B4E9", "#D55E00", "#F0E442", "#999999"
PALETTE = BLUE, ORANGE, GREEN, PINK, SKY, VERMILION, YELLOW, GREY
INK, FAINT = "#222222", "#666666"


def tint(colour: str, strength: float) -> tuple[float, float, float]:
    red, green, blue = (1 - strength * (1 - part) for part in to_rgb(colour))
    return red, green, blue


def titled_figure(width: float, height: float, title: str) -> Figure:
    """It belongs to no window, so it needs no display."""
    figure = Figure((width, height), dpi=110, layout="constrained", facecolor="white")
    figure.get_layout_engine().set(w_pad=0.1, h_pad=0.07, wspace=0.03)  # type: ignore[union-attr, call-arg]
    figure.suptitle(title, fontsize=13, fontweight="bold", color=INK)
    return figure


def bare(axes: Any) -> None:
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelcolor=INK)
