"""The look that all charts share, and their way into a page."""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from numpy.typing import ArrayLike, NDArray

from lockstep.report.numerals import number

P = ParamSpec("P")
Array = NDArray[Any]
Legend = Sequence[tuple[str, str]]  # labels and their colours

BLUE, ORANGE, GREEN, RED, VIOLET = "#2f6fde", "#ee8a2b", "#1f9d78", "#d6404e", "#8a5cd6"
PALETTE = (BLUE, ORANGE, GREEN, VIOLET, "#d8589f", "#35b2cf", "#b5a018", "#8c6247", RED, "#566274")
INK, GREY, FAINT = "#1c2430", "#8b95a5", "#e9ecf1"
# Sizes that give text one height all over a page.
WIDE, HALF, FLAT, SQUARE = (10.9, 3.0), (5.2, 3.0), (5.2, 1.9), (5.2, 4.7)

_STYLE = {
    "svg.fonttype": "none",  # the browser sets the text, so it may be in any script
    "svg.hashsalt": "lockstep",
    "text.parse_math": False,
    "font.size": 9,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": "#c9cfd9",
    "axes.labelcolor": "#5d6879",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.titley": 1.0,  # spares matplotlib a search for the place
    "grid.color": FAINT,
    "xtick.color": "#5d6879",
    "ytick.color": "#5d6879",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 5,
    "lines.linewidth": 1.6,
    "lines.markersize": 4,
    "lines.markeredgewidth": 0,
}
_LEFT, _BOTTOM, _EDGE = 0.72, 0.5, 0.2  # inches around the axes; a layout engine would double the time
_NUMBERS = FuncFormatter(lambda value, _: number(float(value), 5))
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


@dataclass(frozen=True)
class Chart:
    svg: Markup
    legend: Legend


def chart(width: float, height: float) -> Callable[[Callable[Concatenate[Axes, P], Legend]], Callable[P, Chart]]:
    """Turns a function that draws on axes into one that gives a chart of this size, in inches."""

    def decorate(draw: Callable[Concatenate[Axes, P], Legend]) -> Callable[P, Chart]:
        def drawn(*args: P.args, **kwargs: P.kwargs) -> Chart:
            with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(Glyph .* missing|Matplotlib currently does not support)")
                figure = Figure((width, height))
                box = _LEFT / width, _BOTTOM / height, 1 - (_LEFT + _EDGE) / width, 1 - (_BOTTOM + _EDGE / 2) / height
                axes = figure.add_axes(box)
                for axis in axes.xaxis, axes.yaxis:
                    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
                    axis.set_major_formatter(_NUMBERS)
                legend = draw(axes, *args, **kwargs)
                text = io.StringIO()
                figure.savefig(text, format="svg", transparent=True, metadata=_NO_METADATA)
            svg = text.getvalue()
            # Every chart numbers its groups from 1, and a page may use an id once.
            return Chart(Markup(re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])), legend)

        return drawn

    return decorate


def in_percent(axis: Axis) -> None:
    axis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.4g}%"))


def in_whole_numbers(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def logarithmic_if_wide(axes: Axes, direction: str, values: ArrayLike, ratio: float = 30) -> None:
    """Give `x` or `y` a logarithmic scale if the values are positive and span more than `ratio`."""
    finite = np.asarray(values)[np.isfinite(values)]
    if len(finite) and 0 < ratio * finite.min() < finite.max():
        axes.set(**{f"{direction}scale": "log"})
        axis: Axis = getattr(axes, f"{direction}axis")
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if finite.max() < 100 * finite.min() else (1,), numticks=7))
        axis.set_major_formatter(_NUMBERS)
        axis.set_minor_locator(NullLocator())


def as_scores(axes: Axes, name: str, values: ArrayLike) -> None:
    """Give the y axis the form that suits the score of this name."""
    if name.endswith("accuracy"):
        in_percent(axes.yaxis)
    else:
        logarithmic_if_wide(axes, "y", values)


def label(text: str, longest: int = 18) -> str:
    """Someone's text, made fit for an axis."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= longest else "\N{HORIZONTAL ELLIPSIS}" + text[1 - longest :]
