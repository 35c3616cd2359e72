"""Pictures of one moment: densities, the chances of states, two unknowns together, and the keys of a fleet."""

from typing import TYPE_CHECKING, Literal

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.plots import style
from seqbayes.plots.text import literal, percent, rounded, wrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FLAT = 0.03  # a prior this far below the posterior's peak looks like the axis, so the legend explains it


@attrs.frozen(eq=False)
class Absent:
    name: str
    caption: str

    def draw(self, axes: "Axes") -> None:
        style.note(axes, f"{wrapped(self.name, 40)}:\n{self.caption}")


@attrs.frozen(eq=False)
class Density:
    """On a log axis the heights are per unit of the logarithm, so that areas are still probabilities."""

    name: str
    x: Array
    posterior: Array
    prior: Array | None
    interval: tuple[float, float]
    support: tuple[float, float]
    log: bool = False
    discrete: bool = False

    @property
    def caption(self) -> str:
        return "the final belief" if self.prior is None else "before and after the data"

    def draw(self, axes: "Axes") -> None:
        step: Literal["mid"] | None = "mid" if self.discrete else None
        line = "steps-mid" if self.discrete else "default"
        if self.prior is not None:
            flat = self.prior.max() < _FLAT * self.posterior.max()
            label = "prior (near zero)" if flat else "prior"
            axes.plot(self.x, self.prior, "--", color=style.MUTED, lw=1.3, drawstyle=line, label=label, zorder=3)
        label = "belief" if self.prior is None else "posterior"
        axes.plot(self.x, self.posterior, color=style.BLUE, lw=1.8, drawstyle=line, label=label)
        inside = (self.x >= self.interval[0]) & (self.x <= self.interval[1])
        axes.fill_between(
            self.x[inside], self.posterior[inside], step=step, color=style.PALE_BLUE, lw=0, label="90% interval"
        )
        # A prior's density may be infinite at a bound, and must not flatten the posterior.
        peak = self.posterior.max()
        top = peak if self.prior is None else np.clip(self.prior.max(), peak, 4 * peak)
        axes.set(xscale="log" if self.log else "linear", xlim=self.x[[0, -1]], ylim=(0, 1.05 * top), yticks=[])
        style.name_axis(axes.xaxis, self.name, log=self.log)


@attrs.frozen(eq=False)
class Chances:
    name: str
    labels: tuple[str, ...]
    posterior: Array
    prior: Array | None

    @property
    def caption(self) -> str:
        return "the probability of each state" + ("" if self.prior is None else ", before and after the data")

    def draw(self, axes: "Axes") -> None:
        places = np.arange(len(self.labels))
        bars = [(self.posterior, 0.0, 0.6, style.BLUE, "")]
        if self.prior is not None:
            bars = [(self.prior, -0.2, 0.36, style.GREY, "prior"), (self.posterior, 0.2, 0.36, style.BLUE, "posterior")]
        for chances, shift, height, colour, label in bars:
            drawn = axes.barh(places + shift, chances, height, color=colour, label=label)
            if len(places) * len(bars) <= 12 or colour == style.BLUE:
                axes.bar_label(drawn, list(map(percent, chances)), padding=3, fontsize=style.SMALL, color=style.MUTED)
        _name_rows(axes, self.labels)
        axes.set(xlim=(0, 1.25 * max(chances.max() for chances, *_ in bars)), xticks=[])
        style.label_axis(axes.xaxis, self.name, "(probability)")


@attrs.frozen(eq=False)
class Side:
    """One of the two unknowns of a joint picture, with its value at each point of a mesh."""

    name: str
    mesh: Array
    limits: Array
    log: bool


@attrs.frozen(eq=False)
class Joint:
    """`share` is the probability of all the places that are denser than each point of the mesh."""

    x: Side
    y: Side
    share: Array
    caption = "the pairs of values that fit"

    @property
    def name(self) -> str:
        return f"{self.x.name} and {self.y.name}"

    def draw(self, axes: "Axes") -> None:
        x, y, colours = self.x, self.y, [style.MID_BLUE, style.PALE_BLUE]
        axes.contourf(x.mesh, y.mesh, self.share, [-1, 0.5, 0.9], colors=colours)
        axes.contour(x.mesh, y.mesh, self.share, [0.5, 0.9], colors=style.BLUE, linewidths=[1.2, 0.7])
        for colour, label in zip(colours, ("50% region", "90% region"), strict=True):
            axes.fill([], [], color=colour, label=label)
        axes.set(xscale="log" if x.log else "linear", yscale="log" if y.log else "linear", xlim=x.limits, ylim=y.limits)
        axes.grid(color=style.RULE, lw=0.6)
        style.name_axis(axes.xaxis, x.name, log=x.log)
        style.name_axis(axes.yaxis, y.name, log=y.log)


@attrs.frozen(eq=False)
class Ranking:
    name: str
    labels: tuple[str, ...]
    values: Array
    alerted: Array
    caption = "the top of the ranking"

    def draw(self, axes: "Axes") -> None:
        places = np.arange(len(self.labels))
        for rows, colour, label in ((self.alerted, style.RED, "alert raised"), (~self.alerted, style.BLUE, "")):
            if (rows := rows & np.isfinite(self.values)).any():
                drawn = axes.barh(places[rows], self.values[rows], 0.62, color=colour, label=label)
                texts = list(map(rounded, self.values[rows]))
                axes.bar_label(drawn, texts, padding=3, fontsize=style.SMALL, color=style.MUTED)
        _name_rows(axes, self.labels)
        axes.margins(x=0.25)
        style.name_axis(axes.xaxis, self.name)


@attrs.frozen(eq=False)
class Intervals:
    name: str
    labels: tuple[str, ...]
    quantiles: Array
    """A row of low ends, one of medians and one of high ends."""
    caption = "medians and 90% intervals, in the order of the ranking"

    def draw(self, axes: "Axes") -> None:
        places, (low, middle, high) = np.arange(len(self.labels)), self.quantiles
        axes.hlines(places, low, high, color=style.MID_BLUE, lw=3)
        axes.plot(middle, places, "o", color=style.BLUE, ms=5)
        _name_rows(axes, self.labels)
        axes.set_xscale("log" if (log := spans_decades(self.quantiles.ravel())) else "linear")
        axes.grid(axis="x", color=style.RULE, lw=0.6)
        style.name_axis(axes.xaxis, self.name, log=log)


@attrs.frozen(eq=False)
class Histogram:
    name: str
    values: Array
    caption = "how the keys are spread"

    def draw(self, axes: "Axes") -> None:
        from matplotlib.ticker import MaxNLocator

        log = spans_decades(self.values)
        low, high = self.values.min(), self.values.max()
        counts, edges = np.histogram(self.values, (np.geomspace if log else np.linspace)(low, high, 31))
        axes.stairs(counts, edges, fill=True, color=style.MID_BLUE)
        axes.set_xscale("log" if log else "linear")
        axes.grid(axis="y", color=style.RULE, lw=0.6)
        style.name_axis(axes.xaxis, self.name, log=log)
        style.name_axis(axes.yaxis, "keys")
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def spans_decades(values: Array) -> bool:
    """Whether positive values differ so much that a plain axis would crush most of them against zero."""
    values = values[np.isfinite(values)]
    return bool(len(values) and values.min() > 0 and values.max() > 50 * np.median(values))


def _name_rows(axes: "Axes", labels: tuple[str, ...]) -> None:
    axes.set_yticks(range(len(labels)), [literal(label, 18) for label in labels], color=style.INK)
    axes.set_ylim(len(labels) - 0.4, -0.6)
