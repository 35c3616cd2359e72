"""Spreadsheet workbooks. The data are on the one sheet that has the needed columns, whatever stands before it."""

import bisect
import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from seqbayes.errors import DataError, shorten, suggest
from seqbayes.tables.assembly import build_table
from seqbayes.tables.column import Cells, Origin
from seqbayes.tables.dates import as_digits
from seqbayes.tables.footer import count_data_rows
from seqbayes.tables.header import HEADER_ROWS, Candidate, folded
from seqbayes.tables.sheets import Bound, Merge, Row, Sheet, other_sheets, xlsx_sheets
from seqbayes.tables.table import Table
from seqbayes.tables.units import SAMPLE_ROWS, count_unit_rows, is_value, skipped_units, without_labels
from seqbayes.tables.wanted import Wanted


class _Unreadable(Exception):
    """A library gave up on the file. They raise errors of every kind."""


@contextlib.contextmanager
def _guarded() -> Iterator[None]:
    try:
        yield
    except (Exception, pl.exceptions.PanicException) as error:
        raise _Unreadable from error


def read_workbook(content: bytes, name: str, wanted: Wanted) -> Table:
    bare = (
        f"Only the values of {name} could be read. If it has merged cells, error cells, or formats that show a bound, "
        "save it again as xlsx."
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of what openpyxl could not write back
        with contextlib.suppress(_Unreadable):
            return _read(xlsx_sheets, content, name, wanted, [])
        with contextlib.suppress(_Unreadable):
            return _read(other_sheets, content, name, wanted, [bare])
    raise DataError(f"{name} cannot be read as a workbook. Save it again as xlsx, with no password.")


def _read(load: Callable[[bytes], list[Sheet]], content: bytes, name: str, wanted: Wanted, notes: list[str]) -> Table:
    with _guarded():
        sheets = {sheet.title: sheet for sheet in load(content)}
    if not sheets:
        raise _Unreadable
    rows = {title: _filled(sheets[title]) for title in _titles(list(sheets), name, wanted.options.sheet)}
    heads = {title: list(itertools.islice(filled, HEADER_ROWS + 1)) for title, filled in rows.items()}
    headers = {title: header for title, head in heads.items() if (header := wanted.find_header(_candidates(head)))}
    if not headers:
        raise wanted.not_found(name, (row for head in heads.values() for row in _candidates(head)))

    # A hidden sheet, an empty form, or a cover that only mentions a column is no rival.
    def rank(title: str) -> tuple[bool, bool, bool]:
        return heads[title][-1][0] > headers[title].row, sheets[title].visible, headers[title].width > 1

    best = max(map(rank, headers))
    title, *rivals = (title for title in headers if rank(title) == best)
    if rivals:
        listed = shorten(", ".join(f'"{each}"' for each in (title, *rivals)), 300)
        raise DataError(f"{name}: the sheets {listed} all have the needed columns. Choose one with data.sheet.")
    below = _below(headers[title], itertools.chain(heads[title], rows[title]))
    return _table(f'{name}, sheet "{title}"', headers[title], below, sheets[title].merges(), wanted, notes)


def _titles(titles: list[str], name: str, sheet: str | int | None) -> list[str]:
    """The sheets to look in. A number that is no sheet's title counts from 1."""
    if sheet is None:
        return titles
    if named := [title for title in titles if folded(title) == folded(str(sheet))]:
        return named
    if isinstance(sheet, int) and 1 <= sheet <= len(titles):
        return [titles[sheet - 1]]
    raise DataError(f'{name} has no sheet "{shorten(sheet)}" (data.sheet). {suggest(sheet, titles)}')


def _filled(sheet: Sheet) -> Iterator[Row]:
    with _guarded():
        yield from (row for row in sheet.rows if any(map(_text, row[1].values())))


def _text(cell: Any) -> str:
    if isinstance(cell, Bound):
        return cell.sign + _text(cell.limit)
    return cell.strip() if isinstance(cell, str) else repr(cell).removesuffix(".0")


def _candidates(head: Sequence[Row]) -> Iterator[Candidate]:
    """`where` is the column of each name. Columns with nothing in them from the row down are left out."""
    last = {column: number for number, cells in head for column in cells}
    for number, cells in head[:HEADER_ROWS]:
        columns = sorted(column for column, bottom in last.items() if bottom >= number)
        yield Candidate(number, [_text(cells.get(column, "")) for column in columns], columns)


def _below(header: Candidate, rows: Iterable[Row]) -> list[Row]:
    """The rows under the header, but for repeats of it, and stray cells that are below them and to one side."""
    (_, names), *below = (row for row in rows if row[0] >= header.row)
    below = [row for row in below if row[1] != names]
    while len(below) > 1 and below[-1][0] > below[-2][0] + 1 and names.keys().isdisjoint(below[-1][1]):
        below.pop()
    return below


def _table(
    name: str, header: Candidate, rows: list[Row], merges: list[Merge], wanted: Wanted, notes: list[str]
) -> Table:
    sample = [[_text(cells.get(column, "")) for column in header.where] for _, cells in rows[:SAMPLE_ROWS]]
    units = count_unit_rows(without_labels(sample, header.names, wanted.options))
    notes = notes + [skipped_units(f"{name}, row {rows[at][0]}", sample[at]) for at in range(units)]
    rows, read = rows[units:], wanted.columns(name, header.names)
    leftmost = next(at for at, heading in enumerate(header.names) if heading)
    lines = np.array([number for number, _ in rows], np.int64)
    written = {at: _cells(rows, header.where[at]).values for at in (leftmost, *read)}
    count = count_data_rows(Origin(name, "row", lines), written, read)
    rows, origin = rows[:count], Origin(name, "row", lines[:count])
    observed = {*map(folded, wanted.options.observed)}
    results = {at for at in read if folded(header.names[at]) in observed} | {*wanted.unpivoted(name, header.names)}
    for at in read:
        _unmerge(rows, merges, origin, header.where[at], header.names[at], at in results)
    return build_table(origin, header.names, wanted, {at: _cells(rows, header.where[at]) for at in read}, notes=notes)


def _unmerge(rows: list[Row], merges: list[Merge], origin: Origin, column: int, name: str, result: bool) -> None:
    """Give each row of a merged cell its content. But a result may be one observation or several."""
    for left, top, right, bottom in merges:
        if not left <= column <= right:
            continue
        first, end = bisect.bisect_left(origin.lines, top), bisect.bisect_right(origin.lines, bottom)
        if first == end or rows[first][0] != top or (cell := rows[first][1].get(left)) is None:
            continue
        if (result and end > first + 1) if left == column else is_value(_text(cell)):
            raise DataError(
                f'{origin.place(first, name)}: "{shorten(_text(cell))}" is in a merged cell, so it could count once or '
                "several times. Unmerge it, and write it wherever it counts."
            )
        for _, cells in rows[first:end] if left == column else ():
            cells[column] = cell


def _cells(rows: Sequence[Row], column: int) -> Cells:
    """A column's text, with its true numbers stored beside it."""
    cells = [row.get(column) for _, row in rows]
    numbers = [cell.limit if isinstance(cell, Bound) else cell if isinstance(cell, float) else None for cell in cells]
    stored = pl.Series(numbers, dtype=pl.Float64)
    text = pl.Series(
        [None if cell is None or isinstance(cell, float) else _text(cell) for cell in cells], dtype=pl.String
    )
    return Cells(text.fill_null(as_digits(stored)), stored)
