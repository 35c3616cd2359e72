"""The data's columns as values in expressions, and what to say when a cell will not do."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.errors import DataError
from seqbayes.expr import Expr, Labels, Value, as_numbers, culprit, evaluate_numbers, explain_nan, gaps, pick, spread
from seqbayes.runner.series import Clock
from seqbayes.scenario.columns import Use, quoted
from seqbayes.tables import Column, Table


@attrs.define(eq=False)
class Cells(Mapping[str, Value]):
    """The scope of a table's rows. Each column is converted when an expression first uses it."""

    table: Table
    uses: Mapping[str, Use]
    joined: Table | None = None
    """The row of `data.join` that goes with each row."""
    _values: dict[str, Value] = attrs.field(factory=dict)

    def __len__(self) -> int:
        return len(self.uses)

    def __iter__(self) -> Iterator[str]:
        return iter(self.uses)

    def __contains__(self, name: object) -> bool:
        return name in self.uses

    def __getitem__(self, name: str) -> Value:
        if name not in self._values:
            self._values[name] = _VIEWS[self.uses[name].view](self.column(name))
        return self._values[name]

    def take(self, rows: Array) -> "Cells":
        return Cells(self.table.take(rows), self.uses, None if self.joined is None else self.joined.take(rows))

    def with_infinities(self, names: Iterable[str]) -> "Cells":
        """The same, but in these columns `Inf` and `-Inf` are numbers."""
        values = dict(self._values)
        for name in names:
            if self.uses[name].view == "cells" and (infinities := self.column(name).infinities).any():
                values[name] = np.where(infinities, infinities, as_numbers(self[name]))
        return Cells(self.table, self.uses, self.joined, values)

    def source(self, name: str) -> Table:
        return self.table if self.joined is None or self.uses[name].header in self.table else self.joined

    def column(self, name: str) -> Column:
        return self.source(name)[self.uses[name].header]

    def only(self, names: Iterable[str]) -> dict[str, Value]:
        return {name: self[name] for name in sorted(names)}

    def numbers(self, expr: Expr) -> Array:
        return spread(evaluate_numbers(expr, self), (len(self.table),))

    def any_blank(self, expr: Expr) -> Numbers:
        return np.any([self.column(name).blank for name in expr.names if name in self.uses], axis=0)

    def any_text(self, expr: Expr) -> Numbers:
        texts = [self[name] for name in expr.names if name in self.uses and isinstance(self[name], Labels)]
        return np.any([np.isnan(as_numbers(text)) & (text.codes >= 0) for text in texts], axis=0)

    def complaint(self, name: str, row: int) -> str:
        column = self.column(name)
        complaint = column.time_complaint(row) if self.uses[name].view == "dates" else column.complaint(row)
        if (word := column.cell(row)).lower() in ("yes", "no"):
            complaint = f"\"{word}\" is not a number. Write 1 and 0, or look it up: {{'yes': 1, 'no': 0}}[{name}]."
        return f"{self.source(name).place(row, self.uses[name].header)}: {complaint}"

    def explain(self, expr: Expr, row: int) -> str:
        """Where and why an expression is not a number on a row."""
        point = {name: pick(self[name], (len(self.table),), row) for name in expr.names}
        if (name := str(culprit(expr, point))) in point:
            return self.complaint(name, row)
        return f"{self.table.place(row)}: {explain_nan(expr, point)}"


def _cell_values(column: Column) -> Value:
    """Floats if every cell is a plain number or blank. Otherwise labels, in which such a number is still a number."""
    numbers = column.numbers if column.relations is None else np.where(column.relations, np.nan, column.numbers)
    if not (np.isnan(numbers) & ~column.blank).any():
        return numbers
    codes, texts = column.labels()
    by_level = np.empty(len(texts) + 1)
    by_level[codes] = numbers
    # A cell that the table finds ambiguous must not come to life as a number here.
    levels = (text if math.isnan(as_numbers(text)) else f"{text}?" for text in texts)
    return Labels(codes, tuple(t if math.isnan(n) else n for t, n in zip(levels, by_level.tolist(), strict=False)))


def _dates(column: Column) -> Array:
    clock = Clock.of(column.readable_times)
    if not clock.dated and not column.blank.all():
        raise DataError(
            f'the column "{column.name}" is compared with a date, but holds numbers. Compare with a number.'
        )
    return clock.ticks


def _text(column: Column) -> Labels:
    codes, texts = column.labels()
    return Labels(codes, tuple(map(quoted, texts)))


_VIEWS: dict[str, Callable[[Column], Value]] = {
    "cells": _cell_values,
    "present": lambda column: 1.0 - column.blank,
    "dates": _dates,
    "text": _text,
}


@attrs.define(eq=False)
class Inspector:
    """Finds the rows that cannot be used. It stops at the first, or under `on_bad = "skip"` notes them all."""

    cells: Cells
    skip: bool
    flags: dict[int, str] = attrs.field(factory=dict)

    def unflagged(self) -> Array:
        rows = np.ones(len(self.cells.table), bool)
        if self.flags:
            rows[list(self.flags)] = False
        return rows

    def reject(self, rows: Numbers, say: Callable[[int], str], outcome: str = "Skipped") -> Array:
        """The rows that remain."""
        rejected = spread(rows, (len(self.cells.table),))
        (bad,) = rejected.nonzero()
        if len(bad) and not self.skip:
            raise DataError(say(int(bad[np.argmin(self.cells.table.lines[bad])])))
        for row in bad.tolist():
            if row not in self.flags:
                self.flags[row] = f"{outcome}: {say(row)}"
        return ~rejected

    def require(self, expr: Expr, rows: Array) -> Array:
        """Those of the rows on which the expression has every number that it needs from the data."""
        for part, lacking in gaps(expr, self.cells, rows):
            rows = rows & self.reject(lacking & rows, functools.partial(self.cells.explain, part))
        return rows

    def matching(self, condition: Expr | None, rows: Array) -> Array:
        """Those of the rows on which a condition holds."""
        if condition is None:
            return rows
        return np.asarray(self.require(condition, rows) & (self.cells.numbers(condition) != 0))
