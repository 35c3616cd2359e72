"""A forecast: rows with no data after each key's last. They go on from its last belief, so they change no real row."""

import math
import numbers
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.errors import DataError, SeqbayesError, shorten
from seqbayes.filters.protocol import Batch, Filter
from seqbayes.runner import engine
from seqbayes.runner.series import MONTHS, SECONDS, Clock, Future, Series

if TYPE_CHECKING:
    import polars as pl

FORECAST = "forecast"
"""The column that is true on these rows."""
_MOST_STEPS, _MOST_IN_ALL = 100_000, 10_000_000  # for one key, and for a fleet: about a gigabyte of results
_LAST_DATE = float(np.datetime64("9999-12-31", "us").astype(float))


@attrs.frozen
class Horizon:
    """The `count` steps to take, `gap` apart. Every `stride`th is shown, since without times a gap is always 1."""

    count: int
    gap: float
    stride: int

    @classmethod
    def read(cls, rows: Any, every: Any, *, timed: bool) -> "Horizon | None":
        if not _is_number(rows) or rows < 0 or rows % 1:
            raise DataError(
                f"forecast is {shorten(repr(rows))}. Give the number of rows to add: a whole number, 0 or more."
            )
        if not _is_number(every) or every <= 0:
            raise DataError(f"every is {shorten(repr(every))}. Give the time between forecast rows: a number above 0.")
        if not rows and every != 1:
            raise DataError("every is the time between forecast rows, but there are none. Give forecast too.")
        if not timed and every % 1:
            raise DataError(f"every is {every:g}, but without times it counts steps. Give a whole number, or times.")
        stride = 1 if timed else int(every)
        if int(rows) * stride > _MOST_STEPS:
            raise DataError(f"the forecast takes over {_MOST_STEPS:,} steps, which is the limit. Look less far.")
        return cls(int(rows) * stride, float(every) / stride, stride) if rows else None

    def sources(self, keys: int) -> Array:
        """The key of each step."""
        if keys * self.count > _MOST_IN_ALL:
            raise DataError(
                f"the forecast takes {self.count:,} steps for each of {keys:,} keys; the limit is {_MOST_IN_ALL:,} "
                "in all. Ask for fewer rows."
            )
        return np.repeat(np.arange(keys), self.count)

    def clock(self, last: Clock, unit: str = "day") -> Clock:
        """Each step's time, from that of each key's last row."""
        with np.errstate(over="ignore", invalid="ignore"):
            ahead = np.arange(self.count + 1) * self.gap
            ticks = last.ticks[:, None] + (np.round(ahead * SECONDS[unit] * 1e6) if last.dated else ahead)
        if (ticks >= (_LAST_DATE if last.dated else np.inf)).any():
            raise DataError("the forecast runs past the last time that can be written. Look less far.")
        if (np.diff(ticks) <= 0).any():
            raise DataError(f"every is {self.gap:g}, which is too small to change the time. Give a longer gap.")
        return Clock(ticks[:, 1:].ravel(), last.dated)

    def calendar(self, last: Clock, unit: str) -> Clock | None:
        """For steps of whole months: the last row's day and hour in each month, or the last day of a shorter one."""
        months = self.gap * MONTHS.get(unit, 0)
        if not (last.dated and months and math.isclose(months, round(months))):
            return None
        times = last.times[:, None]
        day, month = times.astype("datetime64[D]"), times.astype("datetime64[M]")
        later = month + np.arange(1, self.count + 1) * round(months)
        days = np.minimum(later + (day - month), (later + 1).astype("datetime64[D]") - 1)
        return Clock.of((days + (times - day)).ravel())


def _is_number(value: Any) -> bool:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return False
    return abs(value) < 2**1023 if isinstance(value, int) else math.isfinite(value)  # an int may not fit a float


def endings(piece: engine.Piece, ends: Array) -> tuple[Array, Batch | Filter] | None:
    """The keys whose last rows are in a piece, if any, and their filters. `ends` has every key's last row."""
    keys = np.arange(*np.searchsorted(ends, [piece.rows[0], piece.rows[-1] + 1]))
    if not len(keys):
        return None
    places = np.searchsorted(rows := np.asarray(piece.rows), ends[keys])
    if not (found := rows[places] == ends[keys]).any():
        return None
    return keys[found], piece.filters.take(places[found]) if isinstance(piece.filters, Batch) else piece.final


def onward(future: Future, keys: Array, last: Batch | Filter, needs: engine.Needs) -> Iterator[engine.Piece]:
    """Take some keys, which rise, through their rows of the future. Closed forms go as one batch."""
    rows = future.rows_of(keys)
    try:
        for piece in engine.follow(series_of(future, keys, last), needs):
            yield attrs.evolve(piece, rows=rows[piece.rows])
    except SeqbayesError as error:
        error.row = int(rows[error.row or 0])
        raise


def series_of(future: Future, keys: Array, last: Batch | Filter) -> Series:
    priors: Batch | Callable[[int], Filter] = last if isinstance(last, Batch) else last.batch() or (lambda _: last)
    steps, starts = future.steps.in_parts()[0].take(future.rows_of(keys)), np.arange(len(keys) + 1) * future.count
    return Series(steps, starts, priors, sampling=lambda key: future.sampling(int(keys[key])))


def marked(table: "pl.DataFrame", ahead: bool) -> "pl.DataFrame":
    import polars as pl

    at = table.columns.index("belief")
    return table.select(*table[:, :at], pl.repeat(ahead, table.height).alias(FORECAST), *table[:, at:])


def joined(past: "pl.DataFrame", ahead: "pl.DataFrame") -> "pl.DataFrame":
    """One table, in which each key's forecast follows its real rows."""
    import polars as pl

    table = pl.concat([marked(past, False), marked(ahead, True)], how="diagonal_relaxed")
    keys = [table[name] for name in table.columns[: table.columns.index("step")]]
    return table.sort([pl.lit(key) for key in keys], maintain_order=True) if keys else table


def parted(table: "pl.DataFrame", forecasting: object) -> "tuple[pl.DataFrame, pl.DataFrame]":
    """The real rows, and the others. Unless `forecasting`, a column of that name is the user's own."""
    if not forecasting:
        return table, table.clear()
    return table.filter(~table[FORECAST]).drop(FORECAST), table.filter(table[FORECAST]).drop(FORECAST)
