"""One look for every picture. It is set on each axes, so that the user's own matplotlib settings stay as they are."""

from typing import TYPE_CHECKING, Protocol

import numpy as np

from seqbayes.plots.text import tick, wrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

INK, MUTED, RULE = "#1c2530", "#5b6673", "#e3e7ec"
BLUE, MID_BLUE, PALE_BLUE = "#1b5e9e", "#93b9dd", "#d5e4f3"
TEAL, MID_TEAL, PALE_TEAL, SHADE = "#14796b", "#8ccbbf", "#cde8e2", "#f4f5f7"
"""For a forecast, and behind it."""
GREY, RED, AMBER, PURPLE = "#9aa3ad", "#c0392b", "#e0a030", "#7b4fa3"
STATES = ("#2f6fae", "#9fd0bd", "#eeaa44", "#c9573f", "#8d72b5", "#9cc7e8", "#8c6d52", "#c4c9cf")
"""Neighbours differ in lightness too, so that they stay apart on a grey printer."""
SMALL, NORMAL = 9, 10
_LETTERS_ACROSS, _LETTERS_UP = 44, 28  # what fits along the smallest panel


class Panel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def caption(self) -> str:
        """What is shown, in a phrase that can follow the name."""

    def draw(self, axes: "Axes") -> None: ...


def prepare(axes: "Axes") -> None:
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(GREY)
    axes.tick_params(which="both", color=GREY, labelcolor=MUTED, labelsize=SMALL)
    axes.tick_params(axis="y", which="both", length=0)
    axes.set_axisbelow(True)


def label_axis(axis: "Axis", name: str, remark: str = "") -> None:
    width = _LETTERS_ACROSS if axis is axis.axes.xaxis else _LETTERS_UP
    gap = " " if len(name) + len(remark) < width else "\n"
    axis.set_label_text(wrapped(name, width) + (remark and gap + remark), color=INK, fontsize=NORMAL)


def name_axis(axis: "Axis", name: str, *, log: bool = False) -> None:
    """Label an axis, once its scale and limits are set."""
    from matplotlib import ticker

    label_axis(axis, name, "(log scale)" if log else "")
    low, high = sorted(axis.get_view_interval())
    size = max(abs(low), abs(high))
    if log:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,), numticks=7))
        axis.set_minor_locator(ticker.NullLocator())
    else:
        long = axis is axis.axes.xaxis and not 1e-2 < size < 1e4
        axis.set_major_locator(ticker.MaxNLocator(3 if long else 5, steps=[1, 2, 5, 10], min_n_ticks=3))
    if log or high - low > 1e-5 * size:  # else matplotlib's own labels, which take out an offset
        powers = size > 1e7 or (low < 1e-5 if log else size < 2e-4)
        axis.set_major_formatter(lambda value, _: tick(value if log or abs(value) > 1e-9 * size else 0, powers=powers))


def add_legend(axes: "Axes", inches: float) -> None:
    """Above the picture, where it hides nothing, in as many columns as fit."""
    handles, labels = axes.get_legend_handles_labels()
    if not labels:
        return

    def width(columns: int) -> float:
        letters = np.array_split([len(label) for label in labels], columns)  # as matplotlib shares them out
        return float(sum(0.42 + 0.066 * column.max() for column in letters))

    columns = max((n for n in range(1, len(labels) + 1) if width(n) < inches - 0.7), default=1)
    axes.legend(
        handles,
        labels,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=columns,
        frameon=False,
        fontsize=SMALL,
        labelcolor=MUTED,
        handlelength=1.3,
        handletextpad=0.5,
        columnspacing=1.2,
        borderpad=0,
        borderaxespad=0.4,
    )


def note(axes: "Axes", text: str) -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, text, ha="center", va="center", color=MUTED, fontsize=NORMAL, transform=axes.transAxes)
