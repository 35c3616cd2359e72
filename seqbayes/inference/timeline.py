"""The result of a run."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from seqbayes.beliefs.belief import Belief, belief_of, checksum_of, class_after
from seqbayes.errors import AccuracyWarning, DataError, inaccuracies, raise_warnings, shorten, suggest
from seqbayes.filters.protocol import Filter
from seqbayes.hangs import refuse_broken_fork
from seqbayes.plots.text import counted
from seqbayes.report.run import Run
from seqbayes.runner.future import parted
from seqbayes.runner.series import Series

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure

_END_ROWS, _MOST_COLUMNS = 5, 30  # what a notebook shows


@attrs.frozen(eq=False, repr=False, slots=False)
class Timeline:
    """A belief's summary after every row."""

    table: "pl.DataFrame"
    _last: Filter
    _series: Series
    smoothed: bool = False
    """Whether each row's summary rests on the later rows too."""
    notes: tuple[str, ...] = ()
    """What was left out of the data, such as how many blank values."""
    _prior: Belief | None = None
    """If it was given as a belief, which may have seen observations already."""
    _run: Run | None = None
    """For the report. Every timeline that reaches a user has it."""

    @functools.cached_property
    def final(self) -> Belief:
        """The belief after the last real row; in a fleet, that of the last key, or of any shared unknowns."""
        seen = self._series.checksum(len(self._series.starts) - 2) + (checksum_of(self._prior) if self._prior else 0)
        return belief_of(self._last, seen, class_after(self._prior, self._last), self._series.captions.labels)

    def plot(self, key: object = None) -> "Figure":
        """A matplotlib figure of the belief over time, the observations and the reports. A fleet shows one key.

        The key is a value, or a tuple with one for each of the key's columns. It is the last key unless given.
        """
        from seqbayes.plots.figures import figure, require_extra
        from seqbayes.views.timeline_figure import TimelineFigure

        require_extra("matplotlib")
        refuse_broken_fork()
        index, name = self._find(key)
        rows = self._series.rows_of(index)
        table = self._past[rows] if self._complete else self._past[index]
        found, (_, ahead) = list[AccuracyWarning](), parted(self.table, self._series.future)
        content = TimelineFigure.of(self._series, index, table, found, smooth=self.smoothed, ahead=ahead)
        raise_warnings(inaccuracies(found))
        drawn = f" ({len(content.rows):,} of {content.length:,} rows drawn)" if content.sampled else ""
        heading = (f"{name}: {self._view}" if name else self._view.capitalize()) + drawn
        tables = [table, content.fan.table] if content.fan else [table]
        warnings = [text for each in tables for text in each["warning"].drop_nulls()[:1]]
        panels = [*content.beliefs, *content.outlooks(), *content.checks(unless_shown=True), *content.columns()]
        return figure(panels, heading, warnings[0] if warnings else None, stacked=True)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report: one page that stands alone. It is written whole or not at all, and never over an input."""
        from seqbayes.report.page import write_page

        refuse_broken_fork()
        assert self._run is not None
        write_page(Path(path), self._run, self.table, smooth=self.smoothed)

    @functools.cached_property
    def _past(self) -> "pl.DataFrame":
        return parted(self.table, self._series.future)[0]

    @property
    def _complete(self) -> bool:
        """Whether the table has every row, and not only each key's last."""
        return self._past.height == len(self._series.steps)

    @property
    def _view(self) -> str:
        return (
            "smoothed, so each row uses all the data" if self.smoothed else "filtered, so each row uses the data so far"
        )

    def _find(self, key: object) -> tuple[int, str]:
        """The position of a key, and its name."""
        columns = self.table.columns[: self.table.columns.index("step")]
        if not columns:
            if key is not None:
                raise DataError(f'this timeline has no keys, so it has no "{shorten(key)}". Leave the key out.')
            return 0, ""
        keys = (self._past[self._series.starts[:-1]] if self._complete else self._past)[columns].rows()
        wanted = keys[-1] if key is None else tuple(map(str, key if isinstance(key, tuple | list) else [key]))
        if wanted not in keys:
            near = suggest(", ".join(wanted), map(", ".join, keys[:10_000]))
            raise DataError(f'"{shorten(", ".join(wanted))}" is not a key of this timeline. {near}')
        parts = (f"{self._series.captions.labels[column]} {part}" for column, part in zip(columns, wanted, strict=True))
        return keys.index(wanted), ", ".join(parts)

    def _repr_html_(self) -> str:
        from seqbayes.views.card import html_table

        def cells(row: tuple[object, ...]) -> list[str]:
            return ["" if v is None else f"{v:.6g}" if isinstance(v, float) else shorten(v, 40) for v in row]

        table, cut = self.table[:, :_MOST_COLUMNS], self.table.height > 2 * _END_ROWS
        rows = list(map(cells, (table.head(_END_ROWS).vstack(table.tail(_END_ROWS)) if cut else table).rows()))
        rows[_END_ROWS:_END_ROWS] = [["\N{VERTICAL ELLIPSIS}"] * table.width] * cut
        flagged = self.table["warning"].count()
        warned = f"; <b>a warning on {counted(flagged, 'row')}</b>" * bool(flagged)
        heading = f"<p><b>Timeline</b> of {counted(self.table.height, 'row')}, {self._view}{warned}</p>"
        return f"<div>{heading}{html_table(table.columns, rows)}</div>"

    def __repr__(self) -> str:
        kind = "smoothed" if self.smoothed else "filtered"
        return f"Timeline({self.table.height:,} rows, {kind}, final={belief_of(self._last)!r})"


def announce(table: "pl.DataFrame") -> None:
    """Raise the first warning in Python too, so that it cannot go unread in a column."""
    if table.null_count()["warning"][0] < table.height:  # which writes out no column
        flagged = table["warning"].drop_nulls()
        message = f"{len(flagged):,} of {table.height:,} rows carry a warning. The first: {flagged[0]}"
        raise_warnings([AccuracyWarning(message)])
