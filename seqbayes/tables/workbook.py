"""Spreadsheet workbooks. The data are on the one sheet that has the needed columns, whatever stands before it."""

import io
import re
import zipfile
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import fastexcel
import polars as pl

from seqbayes.errors import DataError, shorten, suggest
from seqbayes.tables.column import Cells, Origin
from seqbayes.tables.dates import as_digits
from seqbayes.tables.footer import count_data_rows
from seqbayes.tables.header import HEADER_ROWS, Candidate, Wanted, folded
from seqbayes.tables.options import ReadOptions
from seqbayes.tables.table import Table, build_table

_INDEX_PARTS = ("workbook.xml", "_rels/workbook.xml.rels")
_ERROR_CELL = re.compile(r'<c r="([A-Z]+)([0-9]+)"[^>]* t="e"[^>]*(?<!/)>(?:<f[^<]*(?:</f>)?)?<v>([^<]*)</v>')


def read_workbook(content: bytes, name: str, wanted: Wanted, options: ReadOptions) -> Table:
    try:
        return _read(content, name, wanted, options)
    except (fastexcel.FastExcelError, pl.exceptions.PanicException, zipfile.BadZipFile, ElementTree.ParseError):
        raise DataError(f"{name} cannot be read as a workbook. Save it again as xlsx, with no password.") from None


def _read(content: bytes, name: str, wanted: Wanted, options: ReadOptions) -> Table:
    book = fastexcel.read_excel(content)
    sheets = {title: _load(book, title, "string") for title in _titles(book, name, options.sheet)}
    texts = {title: sheet.to_polars() for title, sheet in sheets.items()}
    headers = {title: header for title, text in texts.items() if (header := wanted.find_header(_candidates(text)))}
    if not headers:
        raise wanted.not_found(name, (row for text in texts.values() for row in _candidates(text)))

    # A hidden sheet, an empty form, or a cover that only mentions a column is no rival.
    def rank(title: str) -> tuple[bool, bool, bool]:
        header = headers[title]
        return len(texts[title]) > header.row + 1, sheets[title].visible == "visible", header.width > 1

    best = max(map(rank, headers))
    title, *rivals = (title for title in headers if rank(title) == best)
    if rivals:
        listed = shorten(", ".join(f'"{each}"' for each in (title, *rivals)), 300)
        raise DataError(f"{name}: the sheets {listed} all have the needed columns. Choose one with data.sheet.")

    source, header = f'{name}, sheet "{title}"', headers[title]
    text = _with_errors(texts[title], _sheet_xml(content, title))
    positions = wanted.positions(source, header.names)
    filled = text.select(pl.any_horizontal(pl.all().str.strip_chars() != "").fill_null(False)).to_series()
    repeated_header = text.select(pl.all_horizontal(pl.all().eq_missing(pl.all().get(header.row)))).to_series()
    rows = (filled & ~repeated_header).arg_true().cast(pl.Int64)
    rows = rows.filter(rows > header.row)
    leftmost = next(at for at, heading in enumerate(header.names) if heading)
    written = {at: text.to_series(at).gather(rows) for at in (leftmost, *positions.values())}
    rows = rows.head(count_data_rows(Origin(source, "row", rows.to_numpy() + 1), written, positions.values()))
    origin = Origin(source, "row", rows.to_numpy() + 1)
    readings = [text, _load(book, title, "float").to_polars(), _load(book, title, "boolean").to_polars()]
    cells = {at: _cells(*(each.to_series(at).gather(rows) for each in readings)) for at in positions.values()}
    return build_table(origin, header.names, positions, cells, options)


def _titles(book: fastexcel.ExcelReader, name: str, sheet: str | int | None) -> list[str]:
    """The sheets to look in. A number that is no sheet's title counts from 1."""
    titles = book.sheet_names
    if sheet is None:
        return titles
    if named := [title for title in titles if folded(title) == folded(str(sheet))]:
        return named
    if isinstance(sheet, int) and 1 <= sheet <= len(titles):
        return [titles[sheet - 1]]
    raise DataError(f'{name} has no sheet "{shorten(sheet)}" (data.sheet). {suggest(sheet, titles)}')


def _load(book: fastexcel.ExcelReader, title: str, kind: Any) -> fastexcel.ExcelSheet:
    # Without skip_rows=0, empty rows at the top are dropped and the row numbers shift.
    return book.load_sheet(title, header_row=None, skip_rows=0, dtypes=kind)


def _sheet_xml(content: bytes, title: str) -> str:
    """A sheet of an xlsx file as it is stored; nothing for the other kinds of workbook."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return ""
    with zipfile.ZipFile(io.BytesIO(content)) as package:
        try:
            book, links = (ElementTree.fromstring(package.read(f"xl/{part}")) for part in _INDEX_PARTS)
            (sheet,) = (each for each in book.iterfind(".//{*}sheet") if each.get("name") == title)
            (link,) = (value for key, value in sheet.items() if key.endswith("}id"))
            (target,) = (each.attrib["Target"] for each in links if each.get("Id") == link)
            return package.read(target[1:] if target.startswith("/") else f"xl/{target}").decode(errors="replace")
        except (KeyError, ValueError):
            return ""


def _with_errors(text: pl.DataFrame, xml: str) -> pl.DataFrame:
    """The reader gives a blank for #VALUE! and its kin, which would hide a non-detect that a formula choked on."""
    if ' t="e"' not in xml:
        return text
    # The reader also drops the empty columns on the left.
    left = min(map(_column_number, set(re.findall(r'<c r="([A-Z]+)[0-9]+"[^>]*(?<!/)><(?!/)', xml))), default=0)
    by_column: dict[int, dict[int, str]] = {}
    for letters, row, error in _ERROR_CELL.findall(xml):
        if 0 <= (at := _column_number(letters) - left) < text.width and int(row) <= text.height:
            by_column.setdefault(at, {})[int(row) - 1] = error
    return text.with_columns(text[:, at].scatter([*cells], [*cells.values()]) for at, cells in by_column.items())


def _column_number(letters: str) -> int:
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _candidates(text: pl.DataFrame) -> Iterator[Candidate]:
    for row, cells in enumerate(text.head(HEADER_ROWS).iter_rows()):
        yield Candidate(row, [(cell or "").strip() for cell in cells])


def _cells(text: pl.Series, numbers: pl.Series, truths: pl.Series) -> Cells:
    """Join three readings of a column. As text, numbers lose digits; as floats, text is parsed; only true numbers
    and logical cells have a truth value."""
    written, number = pl.col("text"), pl.col("number")
    frame = pl.DataFrame({"text": text, "number": numbers, "digits": as_digits(numbers), "truth": truths})
    is_number = pl.col("truth").is_not_null() & ~written.is_in(["true", "false"])
    undated = written.str.replace(r"^(\d{4}-\d\d-\d\d) 00:00:00$", "${1}").str.replace(r"^1899-12-3[01] ", "")
    cells = frame.select(
        text=pl.when(is_number).then("digits").otherwise(undated), number=pl.when(is_number).then(number)
    )
    return Cells(cells["text"], cells["number"])
