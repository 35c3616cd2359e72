"""The result of a run."""

import functools
from typing import TYPE_CHECKING

import attrs

from seqbayes.beliefs.belief import Belief
from seqbayes.errors import warn
from seqbayes.inference.series import Series

if TYPE_CHECKING:
    import polars as pl


@attrs.frozen(eq=False, repr=False, slots=False)
class Timeline:
    """A belief's summary after every row."""

    table: "pl.DataFrame"
    _last: Belief
    _series: Series
    smoothed: bool = False
    """Whether each row's summary rests on the later rows too."""
    notes: tuple[str, ...] = ()
    """What was left out of the data, such as how many blank values."""

    @functools.cached_property
    def final(self) -> Belief:
        """The belief after the last row; in a fleet, that of the last key."""
        key = len(self._series.starts) - 2
        steps = self._series.first_steps.take(self._series.rows_of(key))
        return self._last._having_seen(self._series.prior(key)._seen + steps.checksum())

    def _announce(self) -> "Timeline":
        """Raise the first warning in Python too, so that it cannot go unread in a column."""
        flagged = self.table["warning"].drop_nulls()
        if len(flagged):
            warn(f"{len(flagged):,} of {self.table.height:,} rows carry a warning. The first: {flagged[0]}")
        return self

    def __repr__(self) -> str:
        kind = "smoothed" if self.smoothed else "filtered"
        return f"Timeline({self.table.height:,} rows, {kind}, final={self._last!r})"
