"""Panels become a figure, or an image for a page."""

import importlib.util
import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from seqbayes.errors import SeqbayesError
from seqbayes.plots import style
from seqbayes.plots.style import Panel
from seqbayes.plots.text import literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The text is measured in matplotlib's own font, which is wider than any of these.
_PAGE_FONT = 'text{font-family:system-ui,"Segoe UI",Roboto,Helvetica,"Liberation Sans",Arial,sans-serif!important}'


class MissingExtraError(SeqbayesError, ImportError):
    """An optional dependency is not installed."""


def require_extra(*modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(f'pictures need {module}. Install it with: pip install "seqbayes[plot]"')


def figure(panels: Sequence[Panel], heading: str = "", warning: str | None = None, *, stacked: bool) -> "Figure":
    """A pyplot figure, so that `plt.show()` shows it. Panels over time are stacked; others stand side by side."""
    from matplotlib import pyplot

    columns = (1 if len(panels) < 4 else 2) if stacked else 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    width, height = (5.0 if columns > 1 else 8.0, 2.3) if stacked else (4.0 if columns > 1 else 5.5, 2.9)
    drawn = pyplot.figure(figsize=(width * columns, height * rows + 0.5), layout="constrained", facecolor="white")
    for position, panel in enumerate(panels, 1):
        _draw(panel, drawn, (rows, columns, position), width)
    if stacked:
        for axes in drawn.axes[:-columns]:
            axes.set_xlabel("")
        drawn.align_ylabels()
    letters = int(12 * width * columns)
    if heading:
        text = textwrap.fill(literal(heading, 300), letters)
        drawn.suptitle(text, x=0.01, ha="left", color=style.INK, fontsize=style.NORMAL + 1)
    if warning:
        text = textwrap.fill(literal(f"Warning: {warning}", 300), letters)
        drawn.supxlabel(text, x=0.01, ha="left", color=style.RED, fontsize=style.SMALL)
    return drawn


def svg(panel: Panel, width: float, height: float) -> str:
    """The same panel always gives the same text, whatever the user's own matplotlib settings are."""
    import matplotlib.style
    from matplotlib.figure import Figure

    text = io.StringIO()
    with matplotlib.style.context(["default", {"svg.fonttype": "none", "svg.hashsalt": ""}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with fonts of its own
        drawn = Figure(figsize=(width, height), layout="constrained")
        _draw(panel, drawn, (1, 1, 1), width)
        drawn.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue().replace("</style>", _PAGE_FONT + "</style>", 1)


def _draw(panel: Panel, drawn: "Figure", place: tuple[int, int, int], inches: float) -> None:
    axes = drawn.add_subplot(*place, facecolor="white")
    style.prepare(axes)
    panel.draw(axes)
    style.add_legend(axes, inches)
