"""How a column spells its numbers and dates.

This is decided once, from the whole column as it was read, so that a row means the same alone, after a filter and on
a worker. The clues are gathered on first use: most columns never need them.
"""

from functools import cached_property
from typing import Any

import polars as pl

from seqbayes.tables.dates import date_clues
from seqbayes.tables.numbers import decimal_marks, number_clues
from seqbayes.tables.options import ReadOptions


class Spelling:
    """The clues in one column. `nearby` is a sample of the file's other cells; `separator` is a text file's."""

    def __init__(
        self, cells: pl.Series, options: ReadOptions, separator: str | None = None, nearby: pl.Series | None = None
    ) -> None:
        self._cells, self._nearby = cells, nearby
        self.options, self.separator = options, separator

    @cached_property
    def number_clues(self) -> frozenset[str]:
        return number_clues(self._cells) if self._cells.dtype == pl.String else frozenset()

    @cached_property
    def date_clues(self) -> frozenset[str]:
        return frozenset() if self._cells.dtype.is_temporal() else date_clues(self._cells)

    @cached_property
    def marks(self) -> dict[str, str]:
        """The decimal mark with which to read `1.234` and `1,234`."""
        if self.options.decimal:
            return dict.fromkeys(".,", self.options.decimal)
        settled = self.number_clues & {".", ","}
        nearby = frozenset[str]() if settled or self._nearby is None else number_clues(self._nearby)
        return decimal_marks(self.number_clues, nearby, self.separator)

    def follow(self, earlier: "Spelling") -> None:
        """Add what the earlier rows of a stream have shown."""
        self.number_clues |= earlier.number_clues
        self.date_clues |= earlier.date_clues

    def __getstate__(self) -> dict[str, Any]:
        # A part of a table travels with the decisions, and without the whole column.
        decided = {name: getattr(self, name) for name in ("number_clues", "date_clues", "marks")}
        return decided | {"options": self.options, "separator": self.separator}
