"""CSV and its kin.

The top of the file gives the layout: the separator and the header. The rest is cut into records and fields a block at
a time, by regular expressions that run inside polars. Unlike a ready-made CSV reader, that keeps each row's own line
number, counts its fields, and takes an inch mark in a cell for what it is.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import polars as pl

from seqbayes.errors import DataError, shorten
from seqbayes.tables.column import Cells, Origin
from seqbayes.tables.footer import count_data_rows
from seqbayes.tables.header import Candidate, Wanted
from seqbayes.tables.layout import (
    LONGEST_ROW,
    SEPARATORS,
    SPACES,
    candidates,
    find_header,
    find_spaced_header,
    top_lines,
)
from seqbayes.tables.options import ReadOptions
from seqbayes.tables.table import Table, build_table

_BLOCK = 4_000_000  # Characters cut up at once: the fields of unwanted columns live no longer than their block.
_SAMPLE_ROWS = 200  # Rows whose other cells are asked about the decimal mark.
_WIDEST_PATTERN = 300  # A pattern for more columns than this outgrows the regular expression engine.
_QUOTED = r'"(?:[^"]|"")*"'
# A whole number and then bare digits, as when a comma inside a number is taken for a separator.
_SPLIT_NUMBER = r"(?:^|,)[-+<>= ]*\d+,\d+(?:\.\d+)? *(?:,|$)"


def read_delimited(text: str, name: str, wanted: Wanted, options: ReadOptions) -> Table:
    """The table in a whole file's text, whose lines end in a line feed."""
    head = top_lines(text)
    header = find_header(head, wanted) or find_spaced_header(head, wanted)
    if header is None:
        raise wanted.not_found(name, candidates(head))
    reader = Reader(name, header, wanted, options)
    start = sum(len(line) for line in head[: reader.line - 1])
    parts = [reader.feed(block) for block in blocks(text, start)]
    reader.finish()
    rows = pl.concat(parts) if parts else reader.feed("")
    read = reader.positions.values()
    origin = Origin(name, "line", rows["line"].to_numpy())
    return reader.table(rows.head(count_data_rows(origin, {at: rows[str(at)] for at in (0, *read)}, read)))


def blocks(text: str, start: int = 0) -> Iterator[str]:
    """The text in pieces of whole lines."""
    while start < len(text):
        end = text.find("\n", start + _BLOCK) + 1 or len(text)
        yield text[start:end]
        start = end


class Reader:
    """Cuts the text below a header into rows, block after block."""

    def __init__(self, name: str, header: Candidate, wanted: Wanted, options: ReadOptions) -> None:
        self.name, self.options = name, options
        self.separator: str = header.where[0]
        self.line: int = header.where[1] + 1
        self.header_line: str = header.where[2]
        self.fields = len(header.names)
        self.header = header.names[: max(at for at, name in enumerate(header.names) if name) + 1]
        self.positions = wanted.positions(name, self.header)
        self.unfinished = ""
        self.fewest = LONGEST_ROW  # Fields in the shortest of the full rows so far.
        self.nearby = pl.Series(dtype=pl.String)
        mark = f"\\x{{{ord(self.separator):x}}}"
        self.mark = mark
        self.field = rf' *(?:{_QUOTED}(?:[^"{mark}\n][^{mark}\n]*)?|[^ "{mark}\n][^{mark}\n]*|)'

    def feed(self, block: str) -> pl.DataFrame:
        """The line and the wanted cells of each row that is complete once these whole lines are added."""
        block, self.unfinished = self.unfinished + block, ""
        quoted = '"' in block
        rows = self._records(block, quoted)
        rows = rows.with_columns(fields=self._split(quoted))
        rows = rows.insert_column(0, rows["fields"].list.len().alias("count")).filter(self._is_data)
        self._check(rows, quoted)
        if len(self.nearby) < _SAMPLE_ROWS * self.fields:
            sample = (
                rows.head(_SAMPLE_ROWS)["fields"].explode().str.strip_chars(f'" {self.separator}' if quoted else None)
            )
            self.nearby = pl.concat([self.nearby, sample])
        return rows.select(
            "line", *(self._cell(at, quoted).alias(str(at)) for at in sorted({0, *self.positions.values()}))
        )

    def finish(self) -> None:
        if self.unfinished:
            raise DataError(
                f'{self.name}, line {self.line}: a quote (") is opened and never closed. Close or remove it.'
            )

    def table(self, rows: pl.DataFrame) -> Table:
        origin = Origin(self.name, "line", rows["line"].to_numpy())
        cells = {at: Cells(rows[str(at)]) for at in self.positions.values()}
        return build_table(origin, self.header, self.positions, cells, self.options, self.separator, self.nearby)

    def _records(self, block: str, quoted: bool) -> pl.DataFrame:
        """Lines, joined where a quoted cell runs on, each with the number of its first."""
        if quoted and self.separator != SPACES:
            record = rf"(?:{self.field}{self.mark})*{self.field}\n"
            records = pl.Series([block]).str.extract_all(rf"{record}|(?s:.+)")[0]
            if not records.tail(1).str.contains(rf"\A{record}\z").item():
                records, self.unfinished = records.head(-1), records[-1]
            spans = records.str.count_matches("\n", literal=True).to_numpy().astype(np.int64)
            records = records.str.strip_suffix("\n")
        else:
            records = pl.Series([block]).str.split("\n")[0].head(-1)
            spans = np.ones(len(records), np.int64)
        lines = self.line + np.cumsum(spans) - spans
        self.line += int(spans.sum())
        if len(self.unfinished) > LONGEST_ROW:
            self.finish()
        return pl.DataFrame({"record": records, "line": lines, "span": spans})

    def _split(self, quoted: bool) -> pl.Expr:
        record = pl.col("record")
        if self.separator == SPACES:
            return record.str.extract_all(r'"[^"]*"|\S+')
        if self.fields == 1:
            record = record.str.strip_chars_end(",;")
        if quoted:
            return (record + self.separator).str.extract_all(self.field + self.mark)
        return record.str.split(self.separator)

    def _cell(self, at: int, quoted: bool) -> pl.Expr:
        cell = pl.col("fields").list.get(at, null_on_oob=True)
        if not quoted:
            return cell
        cell = cell.str.strip_suffix(self.separator).str.strip_chars()
        # ="007" is how exports make a spreadsheet keep leading zeros.
        inner = cell.str.strip_prefix("=").str.slice(1).str.strip_suffix('"').str.replace_all('""', '"', literal=True)
        return pl.when(cell.str.contains(rf"^=?{_QUOTED}$")).then(inner).otherwise(cell)

    @cached_property
    def _is_data(self) -> pl.Expr:
        """False for empty rows, comments, rules, a repeated header, and the row of formats in a USGS RDB file."""
        record, count, mark = pl.col("record"), pl.col("count"), self.mark
        if len(self.header) == 1:
            # A lone "" stays: it is how a file of one column writes a blank. So does #N/A.
            return ~record.str.contains(r"^(?:[\s,;\x1a]*$|#+\s|#+$)")
        empty, rule, formats = rf'(?:[\s{mark}\x1a]|"\s*")*', rf"[ +:{mark}]*[-=]{{3}}[-=+: {mark}]*", r"\d+[sdn]"
        furniture = record.str.contains(rf"^(?:{empty}|{rule}|```|{formats}(?:\t{formats})+)$")
        # A cell may start with # too, as sample numbers do, but then its row is as wide as the header.
        comment = record.str.starts_with("#") & (
            (count == 1) | (record.str.contains(r"^#+\s") & (count != self.fields))
        )
        return ~(furniture | comment | (record == self.header_line))

    def _check(self, rows: pl.DataFrame, quoted: bool) -> None:
        """Refuse a row whose cells may have slipped out from under their headers."""
        width, counts = len(self.header), rows["count"].to_numpy()
        self.fewest = int(counts.min(initial=self.fewest, where=counts >= self.fields))
        unusual = (counts != width) | (rows["span"].to_numpy() > 1)
        if not unusual.any():
            return
        complaints = {
            f"has more cells than the header's {width}. Put quotes around a cell that holds the separator, such as a "
            "number with a comma, or name the extra column.": self._overflows(quoted),
            f"has fewer cells than the header's {width}. Use its separator, and NA for a blank.": self._is_short(),
            'opens a quote (") that takes in the rows below it. Close or remove the quote.': self._swallows_rows(),
        }
        complaint = pl.coalesce(pl.when(test).then(pl.lit(words)) for words, test in complaints.items())
        for line, record, words in rows.filter(unusual).select("line", "record", complaint).drop_nulls().head(1).rows():
            raise DataError(f'{self.name}, line {line}: "{shorten(record.splitlines()[0])}" {words}')

    def _overflows(self, quoted: bool) -> pl.Expr:
        """Extra cells are harmless if empty, or under an empty header, unless a number's comma may have made them."""
        count = pl.col("count")
        extra = pl.col("fields").list.slice(self.fields).list.join("").str.contains(rf'[^\s"{self.mark}]')
        if self.separator != ",":
            return extra
        uneven = count > self.fewest
        unnamed = self._cell(len(self.header), quoted).str.contains(r"^\d+(\.\d+)?$")
        return extra | ((uneven | unnamed) & pl.col("record").str.contains(_SPLIT_NUMBER))

    def _is_short(self) -> pl.Expr:
        """Blanks at a row's end may be left out, unless spaces separate cells or the row has another separator."""
        record, count, width = pl.col("record"), pl.col("count"), len(self.header)
        if self.separator == SPACES:
            return count < width
        others = [mark for mark in SEPARATORS if mark != self.separator]
        fits_another = pl.any_horizontal(record.str.count_matches(mark, literal=True) == width - 1 for mark in others)
        return (count < width) & fits_another & record.str.contains(r"\d[,;\t|]|[,;\t|]\d") & (count == 1)

    def _swallows_rows(self) -> pl.Expr:
        """Two stray quotes, such as ditto marks, make one cell of lines that each look like a row."""
        mark, width = self.mark, len(self.header)
        if not 1 < width <= _WIDEST_PATTERN:
            return pl.lit(False)
        row = rf"[^{mark}\n]*(?:{mark}(?:[^ {mark}\n][^{mark}\n]*)?){{{width - 1}}}"
        record = pl.col("record")
        return record.str.contains(r"\n.*\d") & record.str.contains(rf"\A{row}(?:\n+{row})+\z")
