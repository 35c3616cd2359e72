"""The columns that a job needs, with the place that each row came from."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from seqbayes.arrays import Array
from seqbayes.tables.column import Cells, Column, Origin
from seqbayes.tables.header import folded, missing_column
from seqbayes.tables.options import ReadOptions


@attrs.frozen(eq=False)
class Table:
    """Rows of a file. `header` lists all of the file's columns, though only those asked for are held."""

    header: tuple[str, ...]
    _origin: Origin
    columns: Mapping[str, Column]

    @property
    def name(self) -> str:
        return self._origin.name

    @property
    def lines(self) -> Array:
        """The file's own line, or the sheet's own row, on which each row starts."""
        return self._origin.lines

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
        return self._origin.place(row, column if found is None else found.name)

    def take(self, indices: ArrayLike) -> "Table":
        """These rows, in this order. Each keeps its line and its meaning."""
        rows = np.asarray(indices)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64, copy=False)
        origin = attrs.evolve(self._origin, lines=self.lines[rows])
        return Table(self.header, origin, {name: column.take(rows, origin) for name, column in self.columns.items()})


def build_table(
    origin: Origin,
    header: Sequence[str],
    positions: Mapping[str, int],
    cells: Mapping[int, Cells],
    options: ReadOptions,
    separator: str | None = None,
    nearby: pl.Series | None = None,
) -> Table:
    """A table from the position of each name asked for, and the cells found at those positions."""
    columns = {at: Column.read(header[at], found, origin, options, separator, nearby) for at, found in cells.items()}
    return Table(tuple(header), origin, {name: columns[at] for name, at in positions.items()})
