"""A table of probabilities or rates, by row and column label, as Categorical and Markov take it."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import attrs
import numpy as np

from seqbayes.arrays import Array, frozen_array, quiet
from seqbayes.dist.domains import NON_NEGATIVE, REAL
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import (
    Expr,
    Label,
    Scope,
    as_expr,
    evaluate_numbers,
    label_key,
    label_text,
    substitute,
    table_entries,
)

MAX_STATES = 5000
SUM_TOLERANCE = 1e-6  # what rounding in a typed table may leave; such a row is then scaled to sum to 1


def entries_of(table: Any, what: str) -> dict[Any, Any]:
    """The entries of a mapping, or of a table written in the expression language."""
    entries = table if isinstance(table, Mapping) else table_entries(as_expr(table))
    if not entries:
        raise ModelError(f"{what} must be a table such as {{'a': 0.3, 'b': 0.7}}, not {shorten(table)}.")
    if len(entries) > MAX_STATES:
        raise ModelError(f"{what} has {len(entries):,} states; the limit is {MAX_STATES:,}. Merge some.")
    if len(set(map(label_key, entries))) < len(entries):
        raise ModelError(f"{what} lists a label twice (case and outer spaces do not count). Remove one.")
    return dict(entries)


def is_table(value: Any) -> bool:
    return isinstance(value, Mapping) or table_entries(value) is not None


@attrs.frozen(slots=False)
class ChanceTable:
    """Entries that are left out are zero. Most are numbers; a few may be expressions."""

    rows: tuple[Label, ...]
    columns: tuple[Label, ...]
    numbers: Array = attrs.field(eq=lambda numbers: numbers.tobytes())
    formulas: tuple[tuple[int, int, Expr], ...] = ()

    @classmethod
    def read(cls, table: Mapping[Any, Any], what: str, *, square: bool = False, rates: bool = False) -> Self:
        """From `{row: {column: entry}}`. A square table has every label as a row and as a column, in one order.

        Among `rates`, the diagonal may be negative.
        """
        rows = {
            row: entries_of(cells, _row_name(what, row)) if cells and table_entries(cells) != {} else {}
            for row, cells in table.items()
        }
        labels = [*(rows if square else ()), *(column for cells in rows.values() for column in cells)]
        columns: dict[Label, Label] = {}
        for label in dict.fromkeys(labels):
            columns.setdefault(label_key(label), _stored(label))
        if len(columns) > MAX_STATES:
            raise ModelError(f"{what} has {len(columns):,} states; the limit is {MAX_STATES:,}. Merge some.")
        order = {key: position for position, key in enumerate(columns)}
        positions = {label: order[label_key(label)] for label in dict.fromkeys(labels)}
        numbers, formulas = np.zeros((len(columns) if square else len(rows), len(columns))), []
        for i, (row, cells) in enumerate(rows.items()):
            for column, cell in cells.items():
                domain = REAL if rates and positions[column] == i else NON_NEGATIVE
                if isinstance(plain := getattr(cell, "value", cell), float | int) and 0 <= plain < np.inf:
                    numbers[i, positions[column]] = plain
                elif (expr := domain.read(f'in {_row_name(what, row)}, "{label_text(column)}"', cell)).names:
                    formulas.append((i, positions[column], expr))
                else:
                    numbers[i, positions[column]] = evaluate_numbers(expr, {})
        row_labels = tuple(columns.values()) if square else tuple(map(_stored, rows))
        return cls(row_labels, tuple(columns.values()), frozen_array(numbers), tuple(formulas))

    def summing_to_one(self, what: str) -> Self:
        """The table, once each row of plain numbers has been checked, and cleared of rounding."""
        sums = self.numbers.sum(axis=1)
        sums[[row for row, _, _ in self.formulas]] = 1
        for row in np.flatnonzero(np.abs(sums - 1) > SUM_TOLERANCE):
            name = _row_name(what, self.rows[row])
            raise ModelError(f"{name} sums to {sums[row]:.8g}, not 1. Correct its probabilities.")
        return attrs.evolve(self, numbers=frozen_array(self.numbers / sums[:, None]))

    def summing_to_zero(self, what: str) -> Self:
        """The rates, once each row of plain numbers has been checked, and cleared of its diagonal."""
        plain = np.ones(len(self.rows), bool)
        plain[[row for row, _, _ in self.formulas]] = False
        for row in np.flatnonzero(plain & ~are_rates(self.numbers)):
            raise ModelError(
                f"{_row_name(what, self.rows[row])} has a rate from the state to itself, but sums to "
                f"{self.numbers[row].sum():.8g}, not 0. Correct it, or list only the rates to other states."
            )
        return attrs.evolve(self, numbers=frozen_array(self.numbers - np.diag(np.diag(self.numbers) * plain)))

    @property
    def entries(self) -> list[list[Any]]:
        """A list for each row, of numbers and expressions."""
        entries: list[list[Any]] = self.numbers.tolist()
        for row, column, formula in self.formulas:
            entries[row][column] = formula
        return entries

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(expr for _, _, expr in self.formulas)

    @functools.cached_property
    def row_positions(self) -> dict[Label, int]:
        return {label_key(row): position for position, row in enumerate(self.rows)}

    def substitute(self, replacements: Mapping[str, Expr]) -> Self:
        return attrs.evolve(self, formulas=tuple((i, j, substitute(e, replacements)) for i, j, e in self.formulas))

    def matrix(self, scope: Scope) -> Array:
        """The entries, in the shape `(*points, rows, columns)`; with no points if all of them are numbers."""
        if not self.formulas:
            return self.numbers
        values = [evaluate_numbers(expr, scope) for expr in self.expressions]
        matrix = np.tile(self.numbers, (*np.broadcast_shapes(*map(np.shape, values)), 1, 1))
        for (row, column, _), value in zip(self.formulas, values, strict=True):
            matrix[..., row, column] = value
        return matrix


def sums_to_one(chances: Array) -> Array:
    """Which rows, along the last axis, are probabilities."""
    return np.asarray((chances >= 0).all(axis=-1) & (np.abs(chances.sum(axis=-1) - 1) <= SUM_TOLERANCE))


@quiet
def are_rates(matrix: Array) -> Array:
    """Which rows hold rates to other states, and on the diagonal either 0 or minus their sum."""
    own, others = np.diagonal(matrix, axis1=-2, axis2=-1), off_diagonal(matrix)
    leaving = others.sum(axis=-1)
    balanced = (own == 0) | (np.abs(own + leaving) <= SUM_TOLERANCE * leaving)
    return np.asarray((others >= 0).all(axis=-1) & (leaving < np.inf) & balanced)


def off_diagonal(matrix: Array) -> Array:
    return np.where(np.eye(matrix.shape[-1], dtype=bool), 0.0, matrix)


def _stored(label: Any) -> Label:
    return label.strip() if isinstance(label, str) else label_key(label)


def _row_name(what: str, row: Any) -> str:
    return what if row == "" else f'the row "{shorten(label_text(row))}" of {what}'
