"""The cells that a reader found become the table that the job asked for: long, and with its times in one column."""

import re
from collections.abc import Mapping, Sequence

import attrs
import numpy as np
import polars as pl

from seqbayes.errors import DataError, shorten
from seqbayes.tables.column import Cells, Column, Origin, as_text
from seqbayes.tables.dates import AT
from seqbayes.tables.header import folded
from seqbayes.tables.options import ReadOptions, Unpivot, joint_name
from seqbayes.tables.table import Table
from seqbayes.tables.wanted import Wanted

_MONTH = re.compile(r"m|mm|mo|mon|mth|mes|mês|mese|mois|maand|.*(?:month|monat).*")


def build_table(
    origin: Origin,
    header: Sequence[str],
    wanted: Wanted,
    cells: Mapping[int, Cells],
    *,
    separator: str | None = None,
    nearby: pl.Series | None = None,
    notes: Sequence[str] = (),
) -> Table:
    """A table from the cells at each of the header's `wanted.columns`."""
    options, positions = wanted.options, wanted.positions(origin.name, header)
    read = {at: Column.read(header[at], cells[at], origin, options, separator, nearby) for at in {*positions.values()}}
    table = Table(tuple(header), origin, {name: read[at] for name, at in positions.items()}, tuple(notes))
    if options.unpivot:
        wide = {header[at]: cells[at] for at in wanted.unpivoted(origin.name, header)}
        table = _unpivoted(table, wide, options, options.unpivot, separator, nearby)
    if len(options.time) > 1:
        name, text = joint_name(options.time), _joined_times(table, options)
        times = Column.read(name, Cells(text), table.origin, options, None, None)
        table = attrs.evolve(table, columns={**table.columns, name: times})
    return table


@attrs.frozen(eq=False)
class _Unpivoted(Origin):
    """Rows that were cells. Each needs a number of its own, which counts cells where a line's counts lines."""

    headers: Sequence[str]
    made: tuple[str, str]

    def place(self, row: int, column: str | None = None) -> str:
        line, at = divmod(self.lines[row : row + 1], len(self.headers))
        return Origin(self.name, self.unit, line).place(0, self.headers[at[0]] if column in self.made else column)


def _unpivoted(
    table: Table,
    wide: Mapping[str, Cells],
    options: ReadOptions,
    unpivot: Unpivot,
    separator: str | None,
    nearby: pl.Series | None,
) -> Table:
    """A row for each cell of the wide columns that is not blank."""
    made = unpivot.names, unpivot.values
    if not wide and len(table):
        raise DataError(
            f"{table.name} has no column to unpivot, as no header is a number or a date. List them in "
            "data.unpivot.columns, or set data.date_format."
        )
    for name in (name for name in made if folded(name) in map(folded, table.header)):
        raise DataError(f'{table.name} already has a column "{shorten(name)}". Choose another name in data.unpivot.')
    headers, height = list(wide), len(table)
    names = Column.read(
        unpivot.names, Cells(pl.Series(headers, dtype=pl.String)), table.origin, options, separator, None
    )
    values = Column.read(unpivot.values, _stacked(list(wide.values())), table.origin, options, separator, nearby)
    order = np.arange(len(headers))
    if height and list(map(folded, options.time)) == [
        folded(unpivot.names)
    ]:  # a stream needs each row's cells in order
        top = _Unpivoted(table.name, table.origin.unit, table.lines[0] * len(headers) + order, headers, made)
        order = np.argsort(names.take(order, top).readable_times, kind="stable")
    rows, places = np.nonzero(~values.blank.reshape(len(headers), height)[order].T)
    lines = table.lines[rows].astype(np.int64) * len(headers) + places
    origin = _Unpivoted(table.name, table.origin.unit, lines, [headers[at] for at in order], made)
    columns = {name: column.take(rows, origin) for name, column in table.columns.items()}
    columns[unpivot.names] = names.take(order[places], origin)
    columns[unpivot.values] = values.take(order[places] * height + rows, origin)
    left = [
        name for name in table.header if re.match(r"(?:19|20)\d\d", name) and name not in wide and name not in table
    ]
    notes = [
        f'The column "{shorten(name)}" of {table.name} was not unpivoted, as its header is no number or date.'
        for name in left[: unpivot.columns is None]
    ]
    return Table((*table.header, *made), origin, columns, (*table.notes, *notes))


def _stacked(parts: Sequence[Cells]) -> Cells:
    """Columns end to end. Where their types differ, they become text with the numbers stored beside it."""
    if len({part.values.dtype for part in parts}) == 1 and all(part.stored is None for part in parts):
        return Cells(pl.concat(part.values for part in parts))
    texts, numbers = [pl.Series(dtype=pl.String)], [pl.Series(dtype=pl.Float64)]
    for part in parts:
        texts.append(text := as_text(part.values))
        own = text if part.values.dtype.is_numeric() else text.clear(len(text))
        numbers.append(own.cast(pl.Float64) if part.stored is None else part.stored)
    return Cells(pl.concat(texts), pl.concat(numbers))


def _joined_times(table: Table, options: ReadOptions) -> pl.Series:
    """The parts of each time written as one, to be read like any other. It is blank if a part is."""
    parts = [table[name].text().str.replace(r"^(\d+)\.0$", "${1}") for name in options.time]
    if len(parts) > 2:
        year, month, day, *clock = parts
        date = year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2)
    else:
        date, *clock = parts
        date = date.str.replace(r"[T ]00:00(?::00(?:\.0+)?)?$", "")
        if date.str.contains(r"^\d{4}$").any() and not clock[0].str.contains(":").any():
            return date + (" " if options.date_format else _before_month(table, options.time[1])) + clock[0]
    if not clock:
        return date
    time = clock[0]
    for part in clock[1:]:
        time = time.str.zfill(2) + ":" + part.str.replace(r"^(\d(?:[.,]\d+)?)$", "0${1}")
    time = time.str.replace(r"(?i)^(\d\d?) *([ap]\.?m\.?)$", "${1}:00 ${2}")
    return pl.select(
        date + pl.when(time.str.contains(r"^\d+$")).then(pl.lit(AT)).otherwise(pl.lit(" ")) + time
    ).to_series()


def _before_month(table: Table, name: str) -> str:
    """What joins a year to the next part, if that is sure to be a month."""
    if not _MONTH.fullmatch(folded(name)) and table[name].text().str.contains(r"^\d").any():
        raise DataError(
            f'{table.name}: after a year, "{shorten(name)}" could be a month, a week or a day. '
            'Set data.date_format to "%Y %m", "%G %V" or "%Y %j".'
        )
    return "-"
