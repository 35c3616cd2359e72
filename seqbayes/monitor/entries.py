"""Rows by what they mean, not by how they were spelt, so that `41,5` in a sheet and `41.5` in JSON are one row.

A cell is null, a number, text, a bound (`{"<": 5}`) or a date (`{"date": "2025-03-03T00:00:00"}`). A table rebuilt
from such cells reads just as the original did, whichever other rows are with it.
"""

import contextlib
import datetime
import functools
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.errors import DataError, shorten
from seqbayes.monitor.store import Entry, Store
from seqbayes.runner.series import Clock
from seqbayes.scenario.rows import Rows, Source
from seqbayes.tables import Column, Table
from seqbayes.tables.column import Cells, Origin
from seqbayes.tables.header import folded

_SIGNS = ("", "<", "<=", ">", ">=")  # in the order of `Column.relations`
compact = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False).encode
_key_name = functools.lru_cache(maxsize=2**14)(compact)


def positions_in(table: Table, rows: Rows) -> Array:
    """Where each of the arranged rows is in the table, whose lines rise."""
    return np.searchsorted(table.lines, rows.cells.table.lines)


def key_names(rows: Rows) -> list[str]:
    """Each key as the state names it: a JSON list of texts."""
    return _key_names(rows.keys, len(rows.starts) - 1)


def _key_names(columns: Sequence[pl.Series], count: int) -> list[str]:
    keys = zip(*(column.to_list() for column in columns), strict=True) if columns else [()] * count
    return list(map(_key_name, keys))


def entries_of(source: Source, table: Table, kept: Array) -> list[Entry]:
    """The table's rows, at positions from 1. `kept` lists those that will be run."""
    data, count = source.data, len(table)
    keys = _key_names([table[name].text() for name in data.key], count)
    ids = [None] * count if data.id is None else table[data.id].text().to_list()
    cells = meanings(source, table, source.held_by(table), kept)
    return list(map(Entry, range(1, count + 1), keys, ids, cells, map(table.place, range(count))))


def digest_of(digest: str, entries: Iterable[Entry]) -> str:
    """A chain, so that more rows extend it without the earlier ones being read."""
    for entry in entries:
        digest = hashlib.blake2b((digest + entry.cells).encode(), digest_size=16).hexdigest()
    return digest


def joined_meanings(source: Source, rows: Rows) -> list[str]:
    """Each key's row of the join."""
    count, joined = len(rows.starts) - 1, rows.cells.joined
    if joined is None:
        return [""] * count
    return meanings(source, joined.take(rows.starts[:-1]), source.joined, np.arange(count))


def meanings(source: Source, table: Table, names: Sequence[str], kept: Array) -> list[str]:
    """Each row as a JSON object."""
    labels = _labels(source)
    times = {use.header for use in source.uses.values() if use.view == "dates"} | {source.data.time}
    columns = {}
    for name in sorted(names, key=folded):
        if name in times:
            columns[folded(name)] = _times(table, name, kept)
        else:
            columns.setdefault(folded(name), table[name].text().to_list() if name in labels else _values(table[name]))
    if not columns:
        return ["{}"] * len(table)
    return [compact(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


def _labels(source: Source) -> set[str | None]:
    """The columns that are text even where they look like numbers."""
    return {*source.data.key, source.data.id}


def _values(column: Column) -> list[Any]:
    values: list[Any] = (column.numbers + 0.0).tolist()  # -0.0 becomes 0.0
    if (others := np.isnan(column.numbers).nonzero()[0]).size:
        for row, text in zip(others.tolist(), column.text().gather(others).to_list(), strict=True):
            values[row] = text
    if column.relations is not None:
        for row in np.flatnonzero(column.relations).tolist():
            values[row] = {_SIGNS[column.relations[row]]: values[row]}
    return values


def _times(table: Table, name: str, kept: Array) -> list[Any]:
    """Rows that are left out are read apart, since their times need not make sense. What is unreadable stays text."""
    values: list[Any] = table[name].text().to_list()
    is_kept = np.bincount(kept, minlength=len(table)) > 0
    for part in filter(len, (*is_kept.nonzero(), *(~is_kept).nonzero())):
        with contextlib.suppress(DataError):
            clock = Clock.of(table.take(part)[name].readable_times)
            read = ~np.isnan(clock.ticks)
            times = clock.ticks[read].tolist()
            if clock.dated:
                times = [{"date": each.isoformat()} for each in clock.ticks[read].astype("datetime64[us]").tolist()]
            for row, time in zip(part[read].tolist(), times, strict=True):
                values[row] = time
    return values


@attrs.frozen(eq=False)
class _Remembered(Origin):
    """Rows that came from many sources. Their lines are their positions in the state."""

    places: Mapping[int, str]

    def place(self, row: int, column: str | None = None) -> str:
        place = self.places[int(self.lines[row])]
        return place if column is None else f'{place}, column "{shorten(column, 100)}"'


def stored_rows(source: Source, store: Store, keys: Iterable[str] | None) -> tuple[Rows, list[Entry]]:
    """Those of some keys, or of all, arranged; and the entry of each."""
    entries = store.entries("key", keys)
    table = rebuild(source, entries, str(store.path))
    rows = _with_unread_times(source, source.arrange(table), entries)
    return rows, [entries[at] for at in positions_in(table, rows).tolist()]


def rebuild(source: Source, entries: Sequence[Entry], name: str) -> Table:
    """The table of stored rows. `name` is the state's."""
    places = {entry.position: entry.place for entry in entries}
    origin = _Remembered(name, "row", np.array(list(places), np.int64), places)
    rows, columns = json.loads(f"[{','.join(entry.cells for entry in entries)}]"), {}
    for header in [*source.needed, *(name for name in source.optional if any(name in row for row in rows))]:
        try:
            values = [row[folded(header)] for row in rows]
        except KeyError:
            raise DataError(
                f'{name} holds rows without the column "{header}", which the scenario did not use when they came. '
                "Run once with a file of all the rows, or undo the change to the scenario."
            ) from None
        options = source.options
        if header == source.data.time:
            cells, options = _time_cells(values), attrs.evolve(options, decimal=".", date_format=None, missing=())
        else:
            cells = _cells(values, unread=None if options.decimal or header in _labels(source) else np.nan)
        columns[header] = Column.read(header, cells, origin, options, None, None)
    return Table(tuple(columns), origin, columns)


def _cells(values: list[Any], unread: float | None) -> Cells:
    """`unread` is the number of a text cell: NaN keeps it from being read anew, among other rows than its own."""
    if set(map(type, values)) <= {float, type(None)}:
        return Cells(pl.Series(values, dtype=pl.Float64))
    texts, numbers = [], []
    for value in values:
        sign, content = next(iter(value.items())) if isinstance(value, dict) else ("", value)
        is_number = isinstance(content, float)
        texts.append(f"{sign}{content!r}".removesuffix(".0") if is_number else content)
        numbers.append(content if is_number else unread)
    return Cells(pl.Series(texts, dtype=pl.String), pl.Series(numbers, dtype=pl.Float64))


def _time_cells(values: list[Any]) -> Cells:
    """A time that could not be read is blank."""
    if any(isinstance(value, dict) for value in values):
        dates = [datetime.datetime.fromisoformat(each["date"]) if isinstance(each, dict) else None for each in values]
        return Cells(pl.Series(dates, dtype=pl.Datetime("us")))
    return Cells(pl.Series([value if isinstance(value, float) else None for value in values], dtype=pl.Float64))


def _with_unread_times(source: Source, rows: Rows, entries: Sequence[Entry]) -> Rows:
    """Rebuilt rows, whose flags say what stood in a time that `rebuild` made blank."""
    time, table, flags = source.data.time, rows.cells.table, dict(rows.flags)
    if time is None or not flags:
        return rows
    cells = {entry.position: entry.cells for entry in entries}
    for row in flags:
        if isinstance(text := json.loads(cells[int(table.lines[row])])[folded(time)], str):
            flags[row] = (
                f'Skipped: {table.place(row, time)}: "{shorten(text)}" could not be read as a time. Correct it.'
            )
    return attrs.evolve(rows, flags=flags)
