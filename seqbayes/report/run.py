"""What a page says of a run besides its timeline. A scenario fills in every field, and `sb.run` the first three."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from seqbayes.dist.counts import states_of
from seqbayes.errors import shorten
from seqbayes.expr import Label
from seqbayes.filters.pooled.pool import Pool
from seqbayes.plots.text import Glossary
from seqbayes.report.stamp import Stamp
from seqbayes.runner.series import Series

if TYPE_CHECKING:
    import polars as pl


@attrs.frozen(eq=False)
class Run:
    series: Series
    title: str
    place: Callable[[int], str]
    """Where a row is in the user's data."""
    keys: "Sequence[pl.Series]" = ()
    """The key's columns, with an entry for each key."""
    reports: Mapping[str, str] = attrs.field(factory=dict)
    """Each one's definition."""
    countdowns: Sequence[str] = ()
    """The reports that are a `time_until`, of which the lowest is the most pressing."""
    told: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """A row of the timeline, with words for the nulls that have a meaning."""
    alerts: Mapping[str, str] = attrs.field(factory=dict)
    """Each one's rule, in a sentence."""
    notes: Sequence[str] = ()
    flags: Mapping[int, str] = attrs.field(factory=dict)
    """The rows that could not be read, and why."""
    rerun: "Callable[[int, bool], pl.DataFrame] | None" = None
    """A key's whole timeline, smoothed or not, for when only its last row was kept."""
    pool: Pool | None = None
    """If the keys share unknowns."""
    particles: str = ""
    """How many there are and their seed, if any were used."""
    scenario: str = ""
    stamps: Sequence[Stamp] = ()
    """Of the files that were read."""
    inputs: Sequence[Path] = ()
    """The files that the page must not replace."""

    def __len__(self) -> int:
        return len(self.series.steps)

    @property
    def labels(self) -> Glossary:
        return self.series.captions.labels

    @property
    def shared(self) -> tuple[str, ...]:
        return self.pool.fleet.split.outer if self.pool else ()

    @property
    def own_unknowns(self) -> tuple[str, ...]:
        return self.pool.fleet.split.inner if self.pool else self.series.prior(0).unknowns

    @property
    def states(self) -> Mapping[str, tuple[Label, ...]]:
        return states_of(self.pool.fleet.split.priors) if self.pool else self.series.prior(0).states

    @property
    def key_heading(self) -> str:
        return " / ".join(self.labels[column.name] for column in self.keys)

    def key_of(self, row: int) -> int:
        return int(np.searchsorted(self.series.starts, row, "right")) - 1

    def key_name(self, key: int) -> str:
        return shorten(" / ".join(column[key] for column in self.keys), 80)

    def time_of(self, row: int) -> str:
        clock = self.series.captions.clock
        time = None if clock is None else clock.take(slice(row, row + 1)).column()[0]
        return "" if time is None else str(time).replace("T", " ")
