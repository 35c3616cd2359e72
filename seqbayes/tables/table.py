"""The columns that a job needs, with the place that each row came from."""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from seqbayes.arrays import Array
from seqbayes.tables.column import Column, Origin
from seqbayes.tables.header import folded, missing_column
from seqbayes.threads import shared_out

_MOST_SINGLES = 1000  # some kilobytes each


def is_every_row(rows: Array, count: int) -> bool:
    """Whether taking these positions changes nothing."""
    return len(rows) == count and (count < 2 or bool((rows[1:] > rows[:-1]).all()))


@attrs.frozen(eq=False)
class Table:
    """Rows of a file. `header` lists all of the file's columns, though only those asked for are held."""

    header: tuple[str, ...]
    origin: Origin
    columns: Mapping[str, Column]
    notes: tuple[str, ...] = ()
    """What the reader assumed, or left out."""
    _singles: dict[int, "Table"] = attrs.field(init=False, factory=dict, repr=False)
    """Rows that were taken alone. A live feed asks a join for the same ones again and again."""

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def lines(self) -> Array:
        """A number for each row, rising through the file: unless it was unpivoted, the line on which it starts."""
        return self.origin.lines

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def __getitem__(self, name: str) -> Column:
        column = self._find(name)
        if column is None:
            raise missing_column(self.name, name, self.header)
        return column

    def _find(self, name: str) -> Column | None:
        if name in self.columns:
            return self.columns[name]
        return next((column for asked, column in self.columns.items() if folded(asked) == folded(name)), None)

    def place(self, row: int, column: str | None = None) -> str:
        """Where a row or a cell is, for a message: `breaks.csv, line 14, column "strength"`."""
        found = None if column is None else self._find(column)
        return self.origin.place(row, column if found is None else found.name)

    def take(self, indices: ArrayLike) -> "Table":
        """These rows, in this order. Each keeps its line and its meaning."""
        rows = np.asarray(indices)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64, copy=False)
        if is_every_row(rows, len(self)):
            return self  # with the views that its columns have made
        if len(rows) != 1 or len(self._singles) >= _MOST_SINGLES:
            return self._gathered(rows)
        if (row := rows.item()) not in self._singles:
            self._singles[row] = self._gathered(rows)
        return self._singles[row]

    def _gathered(self, rows: Array) -> "Table":
        origin = attrs.evolve(self.origin, lines=np.empty(len(rows), self.lines.dtype))
        # The lines are filled in while the columns are gathered. In its default mode, `take` would copy them twice.
        jobs: list[Callable[[], Any]] = [partial(self.lines.take, rows, out=origin.lines, mode="wrap")]
        jobs += (partial(column.take, rows, origin) for column in self.columns.values())
        _, *columns = shared_out(operator.call, jobs, len(rows) * len(jobs))
        return Table(self.header, origin, dict(zip(self.columns, columns, strict=True)), self.notes)
