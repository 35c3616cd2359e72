"""Keys and ids. They are text, so "007" is not "7"."""

import functools
from collections.abc import Callable, Sequence

import attrs
import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.errors import DataError, shorten, suggest
from seqbayes.scenario.cells import Cells
from seqbayes.tables import Column, Table
from seqbayes.tables.footer import SUMMARY
from seqbayes.tables.patterns import patterns_in


@attrs.frozen(eq=False)
class Runs:
    """A table's rows, as runs that have one key each."""

    ranks: Array
    """Of each run's key, among the keys."""
    lengths: Array
    keys: list[pl.Series]
    """Sorted as text, a column at a time."""

    @classmethod
    def of(cls, table: Table, names: Sequence[str]) -> "Runs":
        if not names:
            return cls(np.zeros(count := min(len(table), 1), np.int32), np.full(count, len(table)), [])
        return functools.reduce(cls.refined, (cls._of_column(table[name], name) for name in names))

    @classmethod
    def _of_column(cls, column: Column, name: str) -> "Runs":
        positions, lengths, levels = column.runs
        texts = column.text().alias(name) if len(column) == len(levels) else pl.Series(name, levels, pl.String)
        if len(texts) < 2:
            return cls(positions, lengths, [texts])
        order = texts.arg_sort().to_numpy()
        return cls(np.argsort(order).astype(np.int32)[positions], lengths, [texts.gather(order)])

    def refined(self, other: "Runs") -> "Runs":
        """With one more column in the key."""
        (texts,) = other.keys
        pairs, ranks = np.unique(self.by_row().astype(np.int64) * len(texts) + other.by_row(), return_inverse=True)
        keys = [*(column.gather(pairs // len(texts)) for column in self.keys), texts.gather(pairs % len(texts))]
        return Runs(ranks, np.ones(len(ranks), int), keys)

    def by_row(self) -> Array:
        return np.repeat(self.ranks, self.lengths)

    def starts(self) -> Array:
        """Where each key's rows start once they are in order, and where the last ends."""
        return np.bincount(self.ranks + 1, self.lengths, minlength=1).cumsum().astype(int)

    def order(self) -> Array | None:
        """The rows in order of key, or None if they are in it."""
        if (self.ranks[1:] >= self.ranks[:-1]).all():
            return None
        order = np.argsort(self.ranks, kind="stable")
        if len(order) == self.lengths.sum():
            return order
        return ranges((self.lengths.cumsum() - self.lengths)[order], self.lengths[order])


def ranges(firsts: Array, lengths: Array) -> Array:
    """Ranges of whole numbers, end to end.

    >>> ranges(np.array([7, 1]), np.array([2, 3])).tolist()
    [7, 8, 1, 2, 3]
    """
    if len(lengths) == 1:
        return np.arange(firsts[0], firsts[0] + lengths[0])
    if len(lengths) and (lengths == lengths[0]).all():  # a balanced panel
        return np.add.outer(firsts, np.arange(lengths[0])).ravel()
    numbers = np.repeat(firsts - (lengths.cumsum() - lengths), lengths)
    numbers += np.arange(len(numbers))
    return numbers


def _spelt(keys: Sequence[pl.Series]) -> pl.Series:
    """One text for each key."""
    return functools.reduce(lambda text, column: text + "\x1f" + column, keys)


def _shown(key: str) -> str:
    return shorten(key.replace("\x1f", ", "))


def doubtful_keys(keys: Sequence[pl.Series]) -> list[str]:
    """Notes of keys that may not be meant: two that differ only in case, and a row of totals."""
    if not keys:
        return []
    spelt = _spelt(keys)
    alike = spelt.filter(spelt.str.to_lowercase().is_duplicated()) if len(spelt) > 1 else ()
    totals = spelt.filter(keys[0].str.contains(SUMMARY)) if patterns_in(keys[0], {"total": SUMMARY}) else ()
    notes = [
        f'Some keys, such as "{_shown(key)}", differ from another only in case. They are kept apart.'
        for key in alike[:1]
    ]
    return notes + [
        f'"{_shown(key)}" is run as a key. If it sums up the others, leave it out with data.where.'
        for key in totals[:1]
    ]


@attrs.frozen(eq=False)
class Index:
    """The row of a join that has each key."""

    names: Sequence[str]
    exact: dict[str, int]
    lowered: dict[str, int]
    """By the key in lower case; -1 where that is in doubt."""

    @classmethod
    def of(cls, join: Table, names: Sequence[str]) -> "Index":
        listed = _spelt([join[name].text() for name in names])
        if (twice := listed.is_duplicated() & listed.is_not_null()).any():
            row = int(twice.arg_true()[-1])
            raise DataError(f'{join.place(row)}: the key "{_shown(listed[row])}" is listed twice. Keep one row for it.')
        exact, lowered = {key: row for row, key in enumerate(listed.to_list()) if key is not None}, dict[str, int]()
        for key, row in exact.items():
            lowered[key.lower()] = -1 if key.lower() in lowered else row
        return cls(names, exact, lowered)

    def look_up(self, table: Table) -> Array:
        """For each row of the table, the join's row with its key; failing that, with it in another case; or -1."""
        runs, exact = Runs.of(table, self.names), self.exact
        found = [
            exact[key] if key in exact else self.lowered.get(key.lower(), -1) for key in _spelt(runs.keys).to_list()
        ]
        return np.repeat(np.array(found, int)[runs.ranks], runs.lengths)


def not_listed(table: Table, join: Table, names: Sequence[str]) -> Callable[[int], str]:
    """What to say of a row whose key the join lacks. A near match is slow to find, so only one is looked for."""
    hinted = False

    def say(row: int) -> str:
        nonlocal hinted
        key, near = shorten(", ".join(table[name].cell(row) for name in names)), ""
        if not hinted:
            listed = _spelt([join[name].text() for name in names]).drop_nulls().head(10_000)
            near, hinted = suggest(key, map(_shown, listed)), True
        hint = f" {near}" if near.startswith("Did") else ""
        return f'{table.place(row)}: the key "{key}" is not in {join.name}. Add a row for it there.{hint}'

    return say


def each_id_once(cells: Cells, name: str, columns: Sequence[str]) -> Cells:
    """A row that is repeated counts once. Two different rows with one id are an error."""
    table = cells.table
    if (blank := table[name].blank).any():
        raise DataError(f"{table.place(int(blank.argmax()), name)}: the id is blank. Give every row one.")
    ids = table[name].text()
    if len(ids) < 2 or (first := ids.is_first_distinct()).all():
        return cells
    contents = pl.DataFrame({str(i): table[column].text() for i, column in enumerate(columns)})
    if (clash := contents.select(pl.struct(pl.all()).is_first_distinct()).to_series() & ~first).any():
        row = int(clash.arg_true()[0])
        earlier = table.place(int((ids == ids[row]).arg_true()[0]))
        raise DataError(
            f'{table.place(row, name)}: the id "{shorten(ids[row])}" also names a different row ({earlier}). '
            "Remove the outdated one, or give each its own id."
        )
    return cells.take(first.to_numpy())
