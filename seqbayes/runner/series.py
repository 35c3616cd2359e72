"""What is to be run: rows sorted by key and time, their times, their steps, and a prior for each key."""

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Generic, TypeVar

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.filters.protocol import USUAL, Batch, Filter, Sampling
from seqbayes.filters.steps import Steps
from seqbayes.plots.text import Glossary

if TYPE_CHECKING:
    import polars as pl

MONTHS = {"month": 1, "year": 12}
SECONDS: dict[str, float] = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 7 * 86_400}
SECONDS |= {unit: months * 365.25 / 12 * 86_400 for unit, months in MONTHS.items()}

T = TypeVar("T")


@attrs.frozen
class Always(Generic[T]):
    """The same for every key. Unlike a lambda, it lets a timeline be pickled."""

    value: T

    def __call__(self, key: int) -> T:
        return self.value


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

    @property
    def times(self) -> Array:
        return self.ticks.astype("datetime64[us]") if self.dated else self.ticks

    def take(self, rows: slice | Array) -> "Clock":
        return Clock(self.ticks[rows], self.dated)

    def gaps(self, starts: Array, before: Array | float = np.nan, unit: str = "day") -> Array:
        """The time since the key's previous row. `before` is when each key's prior holds; NaN: at its first row."""
        previous = np.empty(len(self.ticks))
        previous[1:], previous[starts[:-1]] = self.ticks[:-1], before
        if (unknown := np.isnan(previous).nonzero()[0]).size:
            previous[unknown] = np.broadcast_to(before, len(starts) - 1)[np.searchsorted(starts, unknown, "right") - 1]
        return self.since(previous, unit)

    def since(self, earlier: Array, unit: str) -> Array:
        """The time from an earlier tick for each row, or 0 if either is not known."""
        gaps: Array = np.fmax(self.ticks - earlier, 0.0)
        return gaps / (SECONDS[unit] * 1e6) if self.dated else gaps

    def column(self) -> "pl.Series":
        """Numbers, whole if they all are; or ISO text, with no time of day at midnight."""
        import polars as pl

        if self.dated and len(self.ticks) == 1 and not np.isnan(self.ticks[0]):  # a live feed: polars is slow to start
            # As with `%.f` below, a second has 0, 3 or 6 decimals.
            return pl.Series("time", [re.sub(r"(T00:00:00)?\.0{6}$|000$", "", str(self.times[0]))], pl.String)
        ticks = pl.Series("time", self.ticks, nan_to_null=True)
        if self.dated:
            text = ticks.cast(pl.Int64).cast(pl.Datetime("us")).dt.to_string("%Y-%m-%dT%H:%M:%S%.f")
            return text.str.strip_suffix("T00:00:00")
        whole = not ((np.abs(self.ticks) > 2**53) | (np.floor(self.ticks) < self.ticks)).any()
        return ticks.cast(pl.Int64) if whole else ticks


@attrs.frozen(eq=False)
class Captions:
    """What a picture says about the rows. No result depends on it."""

    clock: Clock | None = None
    time: str = "time"
    sensors: tuple[str, ...] = ()
    """What each update observes."""
    events: Mapping[str, Array] = attrs.field(factory=dict)
    """For each event, an array that is not zero on the rows where it happens."""
    alerts: tuple[str, ...] = ()
    labels: Glossary = attrs.field(factory=Glossary)


@attrs.frozen(eq=False)
class Future:
    """The `count` rows that follow each key's last, of which every `stride`th is shown."""

    steps: Steps
    """Only the moves are taken. The likelihoods say how an observation would be distributed."""
    count: int
    stride: int
    clock: Clock | None
    sampling: Callable[[int], Sampling]

    def rows_of(self, keys: Array) -> Array:
        return np.asarray(keys[:, None] * self.count + np.arange(self.count)).ravel()

    def shown(self, table: "pl.DataFrame") -> "pl.DataFrame":
        return table.gather_every(self.stride, self.stride - 1)


@attrs.frozen(eq=False)
class Series:
    steps: Steps
    starts: Array
    """Key `k` has the rows from `starts[k]` up to `starts[k + 1]`, and at least one."""
    priors: Batch | Callable[[int], Filter]
    """A batch of them if they have a closed form; otherwise each is made when its turn comes."""
    captions: Captions = Captions()
    sampling: Callable[[int], Sampling] | None = None
    """For each key, in case a closed form hands over to particles."""
    future: Future | None = None

    @classmethod
    def alone(cls, prior: Filter, steps: Steps, captions: Captions | None = None) -> "Series":
        """One key."""
        return cls(steps, np.array([0, len(steps)]), prior.batch() or Always(prior), captions or Captions())

    def prior(self, key: int) -> Filter:
        return self.priors[key] if isinstance(self.priors, Batch) else self.priors(key)

    def sampling_at(self, row: int) -> Sampling:
        return self.sampling(int(self.starts.searchsorted(row, "right")) - 1) if self.sampling else USUAL

    def rows_of(self, key: int) -> slice:
        return slice(int(self.starts[key]), int(self.starts[key + 1]))

    def checksum(self, key: int) -> int:
        """Of a key's observations."""
        return self.steps.take(self.rows_of(key)).checksum()
