"""The times of rows, as numbers or as dates, and the gaps between them."""

from typing import TYPE_CHECKING

import attrs
import numpy as np

from seqbayes.arrays import Array

if TYPE_CHECKING:
    import polars as pl

SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 7 * 86_400, "year": 365.25 * 86_400}


@attrs.frozen(eq=False)
class Clock:
    ticks: Array
    """Floats: the times themselves or, for dates, microseconds since 1970. NaN where a time could not be read."""
    dated: bool

    @classmethod
    def of(cls, times: Array) -> "Clock":
        if times.dtype.kind != "M":
            return cls(times, dated=False)
        return cls(np.where(np.isnat(times), np.nan, times.astype("datetime64[us]").astype(float)), dated=True)

    def take(self, rows: slice | Array) -> "Clock":
        return Clock(self.ticks[rows], self.dated)

    def gaps(self, starts: Array, before: Array | float = np.nan, unit: str = "day") -> Array:
        """The time since the key's previous row. `before` is when each key's prior holds; NaN: at its first row."""
        previous = np.roll(self.ticks, 1)
        previous[starts[:-1]] = np.nan
        if (unknown := np.flatnonzero(np.isnan(previous))).size:
            previous[unknown] = np.broadcast_to(before, len(starts) - 1)[np.searchsorted(starts, unknown, "right") - 1]
        gaps: Array = np.fmax(self.ticks - previous, 0.0)
        return gaps / (SECONDS[unit] * 1e6) if self.dated else gaps

    def column(self) -> "pl.Series":
        """Numbers, whole if they all are; or ISO text, with no time of day at midnight."""
        import polars as pl

        ticks = pl.Series("time", self.ticks, nan_to_null=True)
        if self.dated:
            text = ticks.cast(pl.Int64).cast(pl.Datetime("us")).dt.to_string("%Y-%m-%dT%H:%M:%S%.f")
            return text.str.strip_suffix("T00:00:00")
        whole = not ((np.abs(self.ticks) > 2**53) | (np.floor(self.ticks) < self.ticks)).any()
        return ticks.cast(pl.Int64) if whole else ticks
