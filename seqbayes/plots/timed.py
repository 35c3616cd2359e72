"""Pictures over time: credible bands, predictions beside what was observed, states, and a timeline's own columns."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.plots import style
from seqbayes.plots.still import spans_decades
from seqbayes.plots.text import literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
"""The quantiles that make a band."""
_FEW = 30  # up to this many rows, each is drawn as a thing of its own
_VAGUE = 5  # a band this many times as wide as the usual one may run off the picture
_BINS = 500  # a long column is drawn as its least and greatest value in each of this many stretches
_BLUES, _TEALS = (style.BLUE, style.MID_BLUE, style.PALE_BLUE), (style.TEAL, style.MID_TEAL, style.PALE_TEAL)


@attrs.frozen(eq=False)
class Times:
    """The horizontal axis, and what is marked along it. Times are floats, or else `datetime64`."""

    name: str
    ends: Array
    events: Mapping[str, Array] = attrs.field(factory=dict)
    warned: Array = attrs.field(factory=lambda: np.empty(0))
    """The times of rows that carry a warning."""
    now: Any = None
    """The time of the last real row, if a forecast follows."""

    def draw(self, axes: "Axes") -> None:
        from matplotlib import dates, ticker

        along = axes.get_xaxis_transform()
        for (label, times), dashes in zip(self.events.items(), ("--", ":", "-."), strict=False):
            look: dict[str, Any] = {"colors": style.PURPLE, "linestyles": dashes, "lw": 1.2, "zorder": 4}
            axes.vlines(times, 0, 1 if len(times) <= _FEW else 0.06, transform=along, label=literal(label), **look)
        if len(self.warned):
            top = np.full(len(self.warned), 0.98)
            axes.plot(self.warned, top, "s", ms=3.5, color=style.AMBER, transform=along, label="warning")
        first, last = self.ends
        if self.ends.dtype.kind == "M":
            margin = (last - first) / 30 or np.timedelta64(1, "D")
            locator = dates.AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
            axes.xaxis.set_major_locator(locator)
            axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
            axes.xaxis.get_offset_text().set(color=style.MUTED, fontsize=style.SMALL)
        else:
            whole = first % 1 == last % 1 == 0
            margin = max((last - first) / 30, 0.5 * whole) or 0.5
            bins = 7 if max(abs(first), abs(last)) < 1e4 else 4
            axes.xaxis.set_major_locator(ticker.MaxNLocator(bins, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1))
            axes.xaxis.set_major_formatter(lambda value, _: f"{value:{',' if last >= 1e4 else ''}.12g}")
        if self.now is not None:
            axes.axvspan(self.now, last + margin, color=style.SHADE, lw=0, zorder=0)
            axes.axvline(self.now, color=style.GREY, lw=0.8, zorder=2.5)
            if (last - self.now) * 5 > last - first:  # there is room
                axes.text(
                    self.now, 0.98, "\xa0forecast", transform=along, va="top", color=style.MUTED, size=style.SMALL
                )
        axes.set_xlim(first - margin, last + margin)
        style.label_axis(axes.xaxis, self.name)
        axes.grid(axis="y", color=style.RULE, lw=0.6)


@attrs.frozen(eq=False)
class Marks:
    """Observations. Each lay from `low` to `high`, which are equal if it is exact. A bound has an infinite end."""

    label: str
    x: Array
    low: Array
    high: Array

    @property
    def values(self) -> Array:
        ends = np.r_[self.low, self.high]
        return np.asarray(ends[np.isfinite(ends)])

    def take(self, rows: Array) -> "Marks":
        return Marks(self.label, self.x[rows], self.low[rows], self.high[rows])

    def draw(self, axes: "Axes", colour: str, crowd: int, *, explain: bool = True) -> None:
        size = 4.5 if crowd <= _FEW else 3.2 if crowd <= 200 else 2.0
        look: dict[str, Any] = {"ls": "", "color": colour, "zorder": 5}
        exact, below, above = self.low == self.high, self.low == -np.inf, self.high == np.inf
        if exact.any():
            axes.plot(self.x[exact], self.low[exact], marker="o", ms=size, mew=0, label=literal(self.label), **look)
        for rows, y, marker, label in (
            (below, self.high, "v", "below a limit"),
            (above, self.low, "^", "above a limit"),
        ):
            if rows.any():
                axes.plot(self.x[rows], y[rows], marker=marker, ms=size + 2, mfc="none", label=label * explain, **look)
        if (rows := ~(exact | below | above)).any():
            label = "within a range" * explain
            axes.vlines(self.x[rows], self.low[rows], self.high[rows], color=colour, lw=1.2, zorder=5, label=label)


@attrs.frozen(eq=False)
class Band:
    """`quantiles` has a row for each of the `LEVELS`, and NaN where the belief is undefined."""

    name: str
    times: Times
    x: Array
    quantiles: Array
    positive: bool
    """Whether the quantity cannot be negative."""
    marks: tuple[Marks, ...] = ()
    ahead: int = 0
    """How many of the last times are those of a forecast."""
    caption: str = "the belief over time"

    def draw(self, axes: "Axes") -> None:
        real = len(self.x) - self.ahead
        if real:
            _ribbon(axes, self.x[:real], self.quantiles[:, :real], _BLUES, ("median", "50%", "90%"))
        if self.ahead:  # it opens from the last real row
            fan, labels = slice(max(real - 1, 0), None), ("forecast", "", "") if real else ("forecast", "50%", "90%")
            _ribbon(axes, self.x[fan], self.quantiles[:, fan], _TEALS, labels, few=1)
        for position, marks in enumerate(self.marks):
            colour = (style.INK, style.AMBER, style.RED, style.PURPLE)[position % 4]
            marks.draw(axes, colour, len(marks.x), explain=not position)
        _frame(axes, self.name, self.quantiles, self.marks, positive=self.positive, ahead=self.ahead)
        self.times.draw(axes)


@attrs.frozen(eq=False)
class Forecast:
    """Each observation, beside the range that was predicted for it. `quantiles` has the 5%, 50% and 95% rows."""

    name: str
    times: Times
    marks: Marks
    quantiles: Array
    caption = "each observation against its one-step prediction"

    def draw(self, axes: "Axes") -> None:
        name, marks, quantiles = self.name, self.marks, self.quantiles
        if 25 * np.median(quantiles[2] - quantiles[0]) < np.ptp(quantiles[1]) and np.all(quantiles[2] > quantiles[0]):
            # The series wanders so far that its predictions would be too thin to see.
            marks = attrs.evolve(marks, low=marks.low - quantiles[1], high=marks.high - quantiles[1])
            name, quantiles = "observed minus predicted", quantiles - quantiles[1]
        (low, median, high), x = quantiles, marks.x
        width = float(np.clip(0.42 * axes.bbox.width * 72 / axes.figure.dpi / len(x) + 0.6, 0.8, 9))
        _bars(axes, x, low, high, style.PALE_BLUE if width > 5 else "#c3d8ec", width, "90% prediction", 1)
        axes.plot(x, median, "_", ms=max(width, 2), mew=1.2, color=style.BLUE, zorder=2)
        outside = (marks.high < low) | (marks.low > high)
        attrs.evolve(marks.take(~outside), label="observed").draw(axes, style.INK, len(x))
        attrs.evolve(marks.take(outside), label="outside").draw(axes, style.RED, len(x), explain=bool(outside.all()))
        _frame(axes, name, quantiles, [marks], positive=not (low < 0).any())
        self.times.draw(axes)


@attrs.frozen(eq=False)
class Outcomes:
    """Observed labels, each at the probability that it had been given."""

    name: str
    times: Times
    x: Array
    labels: Array
    chances: Array
    known: tuple[str, ...]
    """All that could have been observed, so that a label has the same colour in every picture."""
    caption = "the chance that each observation had been given"

    def draw(self, axes: "Axes") -> None:
        names = list(dict.fromkeys([*self.known, *self.labels.tolist()]))
        groups = {name: self.labels == name for name in names} if len(names) <= len(style.STATES) else {"": ...}
        if len(self.x) <= _FEW:
            axes.vlines(self.x, 0, self.chances, color=style.GREY, lw=0.8)
        for (label, rows), colour, marker in zip(groups.items(), style.STATES, "osD^vPX*", strict=False):
            size = 6 if len(self.x) <= _FEW else 3
            look: dict[str, Any] = {"color": colour, "ms": size, "clip_on": False, "zorder": 3}
            if len(self.x[rows]):
                axes.plot(self.x[rows], self.chances[rows], marker, label=literal(label, 20), **look)
        _as_chances(axes, self.name)
        self.times.draw(axes)


@attrs.frozen(eq=False)
class Shares:
    """`chances` has a row for each state."""

    name: str
    times: Times
    x: Array
    labels: tuple[str, ...]
    chances: Array
    caption = "the probability of each state over time"

    def draw(self, axes: "Axes") -> None:
        kept = np.r_[self.x[1:] != self.x[:-1], True] & ~np.isnan(self.x)  # of rows at one time, the last
        x, shares = self.x[kept], self.chances[:, kept]
        tops, gaps = np.cumsum(shares, axis=0), np.diff(x)
        apart = len(x) <= 12 and (not len(gaps) or gaps.min() * 30 > gaps.sum())
        for label, top, chances, colour in zip(self.labels, tops, shares, style.STATES, strict=False):
            look: dict[str, Any] = {"color": colour, "lw": 0, "label": literal(label, 20)}
            if apart:
                axes.bar(x, chances, 0.7 * (gaps.min() if len(gaps) else 1), top - chances, **look)
            else:
                axes.fill_between(x, top - chances, top, **look)
        if self.times.now is not None and not apart:  # the shading behind a forecast would be hidden
            axes.axvspan(self.times.now, x[-1], color="white", alpha=0.4, lw=0, zorder=2)
        _as_chances(axes, self.name)
        bars = axes.get_xlim()
        self.times.draw(axes)
        if apart:
            axes.set_xlim(min(bars[0], axes.get_xlim()[0]), max(bars[1], axes.get_xlim()[1]))


@attrs.frozen(eq=False)
class Trace:
    """A column of the timeline, with the rows on which each alert is true."""

    name: str
    times: Times
    x: Array
    values: Array
    alerts: Mapping[str, Array] = attrs.field(factory=dict)
    flag: bool = False
    caption = "after each row"

    def draw(self, axes: "Axes") -> None:
        if len(self.x) > 4 * _BINS:
            starts = np.linspace(0, len(self.x), _BINS, endpoint=False).astype(int)
            low, high = np.fmin.reduceat(self.values, starts), np.fmax.reduceat(self.values, starts)
            axes.fill_between(self.x[starts], low, high, color=style.BLUE, lw=1)
        else:
            starts, marker = np.arange(len(self.x)), "o" * (len(self.x) <= _FEW)
            line = "steps-post" if self.flag else "default"
            axes.plot(self.x, self.values, marker=marker, ms=3.5, color=style.BLUE, lw=1.6, drawstyle=line)
        for (name, rows), colour in zip(self.alerts.items(), (style.RED, style.AMBER, style.PURPLE), strict=False):
            if (raised := np.logical_or.reduceat(rows, starts)).any():
                y, size = np.fmax.reduceat(self.values, starts)[raised], 5 if len(starts) <= 100 else 2.5
                axes.plot(self.x[starts][raised], y, "D", ms=size, color=colour, label=f"alert: {literal(name)}")
        # A probability that has fallen to 1e-30 is plainly zero, and needs no thirty decades.
        log = spans_decades(self.values) and np.nanmax(self.values) < 1e9 * np.nanmin(self.values)
        axes.set_yscale("log" if log else "linear")
        style.name_axis(axes.yaxis, self.name, log=log)
        if self.flag:
            axes.set_yticks([0, 1], ["no", "yes"])
            axes.set_ylim(-0.15, 1.15)
        self.times.draw(axes)


def _ribbon(
    axes: "Axes", x: Array, quantiles: Array, colours: Sequence[str], labels: Sequence[str], few: int = 3
) -> None:
    """The median, the central 50% and the central 90%; as bars, if there are only a `few`."""
    lone = np.isfinite(quantiles[2]).sum() <= few
    look: dict[str, Any] = {"color": colours[0], "zorder": 3, "label": labels[0]}
    places, lows, highs = x, quantiles, quantiles
    if len(x) > 2 * _BINS:  # which keeps a page small
        starts = np.linspace(0, len(x) - 1, _BINS).astype(int)
        places, lows, highs = x[starts], *(pick.reduceat(quantiles, starts, axis=1) for pick in (np.fmin, np.fmax))
    if len(x) > 8 * _BINS:  # the median may swing faster than the picture can show
        axes.fill_between(places, lows[2], highs[2], lw=0.8, **look)
    else:
        axes.plot(x, quantiles[2], "_" if lone else "-", ms=16, mew=2, lw=1.8 if len(x) <= _BINS else 0.8, **look)
    for i in 1, 2:
        low, high = lows[2 - i], highs[2 + i]
        if lone:
            _bars(axes, places, low, high, colours[i], 16, labels[i], 3 - i)
        else:
            axes.fill_between(places, low, high, color=colours[i], lw=0, label=labels[i], zorder=3 - i)


def _bars(axes: "Axes", x: Array, low: Array, high: Array, colour: str, width: float, label: str, order: int) -> None:
    axes.vlines(x, low, high, color=colour, lw=width, zorder=order)
    axes.fill_between(x[:0], [], [], color=colour, lw=0, label=label)


def _as_chances(axes: "Axes", name: str) -> None:
    axes.set_ylim(0, 1)
    style.label_axis(axes.yaxis, name, "(probability)")
    axes.set_yticks(np.linspace(0, 1, 5), ["0%", "25%", "50%", "75%", "100%"])


def _frame(
    axes: "Axes", name: str, quantiles: Array, marks: Sequence[Marks], *, positive: bool, ahead: int = 0
) -> None:
    """Choose the scale and the limits. All that was observed or forecast is shown, but not all of a vague belief."""
    known = np.asarray(np.isfinite(quantiles).all(axis=0))
    low, median, high = quantiles[[0, len(quantiles) // 2, -1]][:, known]
    forecast = np.flatnonzero(known) >= len(known) - ahead
    seen = np.concatenate([np.empty(0), *(each.values for each in marks)])
    log = positive and len(low) > 0 and low.min() > 0 and not (seen < 0).any()
    if log := log and (median.max() > 100 * median.min() or spans_decades(seen) or is_skewed(low, median, high)):
        low, high, seen = np.log(low), np.log(high), np.log(seen[seen > 0])
        if marks and len(zeros := np.concatenate([each.x[each.high == 0] for each in marks])):
            along = axes.get_xaxis_transform()  # a log axis has no zero, so they stand on its floor
            axes.plot(zeros, np.full(len(zeros), 0.02), "x", ms=4, color=style.INK, transform=along, label="zero")
    usual = forecast | (high - low <= _VAGUE * np.quantile(high - low, 0.6, method="lower")) if len(low) else forecast
    if len(shown := np.r_[low[usual], high[usual], seen]):
        least, most = shown.min(), shown.max()
        margin = 0.06 * (most - least) or 0.05 * abs(most) or 1
        floor = -margin / 3 if positive and not log and least >= 0 else -np.inf
        limits = np.array([max(least - margin, floor), most + margin])
        axes.set(yscale="log" if log else "linear", ylim=np.exp(limits) if log else limits)
    style.name_axis(axes.yaxis, name, log=log)


def is_skewed(low: Array, median: Array, high: Array) -> bool:
    """Whether the upper tail is usually so much the longer that a log axis shows more. An exponential's is not."""
    return bool(np.mean(high - median > 5 * (median - low)) > 0.5)
