"""CSV and its kin.

The top of the file gives the layout: the separator and the header. The rest is split a block at a time. What is
judged here is which records are rows, and whether a row's cells may have slipped from under their headers.
"""

import itertools
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import polars as pl

from seqbayes.errors import DataError, shorten
from seqbayes.tables.assembly import build_table
from seqbayes.tables.column import Cells, Origin
from seqbayes.tables.footer import count_data_rows
from seqbayes.tables.header import HEADER_ROWS, Candidate
from seqbayes.tables.layout import LONGEST_ROW, SEPARATORS, SPLIT_NUMBER, Layout, find_header, not_found
from seqbayes.tables.splitting import SPACES, split_block, unquoted, without_escapes
from seqbayes.tables.table import Table
from seqbayes.tables.units import (
    MOST_UNIT_ROWS,
    SAMPLE_ROWS,
    count_unit_rows,
    may_be_units,
    skipped_units,
    without_labels,
)
from seqbayes.tables.wanted import Wanted

_WIDEST_PATTERN = 300  # A pattern for more columns than this outgrows the regular expression engine.


def read_delimited(blocks: Iterator[str], name: str, wanted: Wanted) -> Table:
    """The table in a whole file's blocks of lines."""
    top = ""
    while top.count("\n") < HEADER_ROWS and (block := next(blocks, None)) is not None:
        top += block
    head = [line + "\n" for line in top.split("\n", HEADER_ROWS)[:-1]]
    if (header := find_header(head, wanted)) is None:
        raise not_found(name, head, wanted)
    reader = Reader(name, header, wanted)
    below = itertools.chain([top[sum(map(len, head[: reader.line - 1])) :]], blocks)
    rows = pl.concat([*map(reader.feed, below), reader.feed("", last=True)])
    reader.finish()
    origin = Origin(name, "line", rows["line"].to_numpy())
    count = count_data_rows(origin, {at: rows[str(at)] for at in (0, *reader.read)}, reader.read)
    return reader.table(rows.head(count))


class Reader:
    """Cuts the text below a header into rows, block after block."""

    def __init__(self, name: str, header: Candidate, wanted: Wanted) -> None:
        self.name, self.wanted = name, wanted
        self.layout: Layout = header.where
        self.separator, self.line = self.layout.separator, self.layout.last_line + 1
        self.mark = f"\\x{{{ord(self.separator):x}}}"
        self.fields = len(header.names)
        self.header = header.names[: max(at for at, name in enumerate(header.names) if name) + 1]
        self.read = wanted.columns(name, self.header)
        self.unfinished = ""
        self.fewest = LONGEST_ROW  # Fields in the shortest of the full rows so far.
        self.nearby = pl.Series(dtype=pl.String)
        self.undecided: list[pl.DataFrame] | None = []  # Rows that may be units; None once the data have begun.
        self.notes: tuple[str, ...] = ()
        if self.layout.row_names:
            self.notes = (
                f"The header of {name} is one cell short, so each row's first was taken for its name, as in R.",
            )

    def feed(self, block: str, last: bool = False) -> pl.DataFrame:
        """The line and the wanted cells of each row that is complete once these whole lines are added."""
        block = self.unfinished + (without_escapes(block) if self.layout.row_names else block)
        rows, self.unfinished = split_block(block, self.separator, self.fields)
        spans = rows["span"].to_numpy().astype(np.int64)
        rows = rows.hstack(
            [pl.Series("line", self.line + spans.cumsum() - spans), rows["cells"].list.len().alias("count")]
        )
        self.line += int(spans.sum())
        if len(self.unfinished) > LONGEST_ROW:
            self.finish()
        quoted = '"' in block or "'" in block or bool(self.undecided)
        rows = self._past_units(rows.filter(self._is_data), last)
        self._check(rows, quoted)
        if len(self.nearby) < SAMPLE_ROWS * self.fields:
            sample = (
                rows.head(SAMPLE_ROWS)["cells"].explode(empty_as_null=False).str.strip_chars().str.strip_chars("\"' ")
            )
            self.nearby = pl.concat([self.nearby, sample])
        return rows.select("line", *(self._cell(at, quoted).alias(str(at)) for at in sorted({0, *self.read})))

    def finish(self) -> None:
        if self.unfinished:
            raise DataError(
                f'{self.name}, line {self.line}: a quote (") is opened and never closed. Close or remove it.'
            )

    def table(self, rows: pl.DataFrame) -> Table:
        origin = Origin(self.name, "line", rows["line"].to_numpy())
        cells = {at: Cells(rows[str(at)]) for at in self.read}
        return build_table(
            origin, self.header, self.wanted, cells, separator=self.separator, nearby=self.nearby, notes=self.notes
        )

    def _past_units(self, rows: pl.DataFrame, last: bool) -> pl.DataFrame:
        """The rows without any of units at the top. What may be units waits for a row below it, which tells."""
        if self.undecided is None:
            return rows
        rows = pl.concat([*self.undecided, rows], how="vertical_relaxed")
        sample = [[cell.strip().strip("\"'") for cell in cells] for cells in rows["cells"].head(SAMPLE_ROWS).to_list()]
        signs = without_labels(sample, self.header, self.wanted.options)
        if not last and len(sample) <= MOST_UNIT_ROWS and all(map(may_be_units, signs)):
            self._check(rows.filter(pl.col("count") > self.fields), quoted=True)
            self.undecided = [rows]
            return rows.clear()
        units, self.undecided = count_unit_rows(signs, aligned=self.separator != SPACES), None
        self.notes += tuple(skipped_units(f"{self.name}, line {rows['line'][at]}", sample[at]) for at in range(units))
        return rows.slice(units)

    def _cell(self, at: int, quoted: bool) -> pl.Expr:
        cell = pl.col("cells").list.get(at, null_on_oob=True)
        keep_single = at in self.read and self.wanted.options.keeps_quotes(self.header[at])
        return unquoted(cell, self.separator, keep_single) if quoted else cell

    @cached_property
    def _is_data(self) -> pl.Expr:
        """False for empty rows, comments, rules, a repeated header, and the row of formats in a USGS RDB file."""
        record, count, mark = pl.col("record"), pl.col("count"), self.mark
        if len(self.header) == 1:
            # A lone "" stays: it is how a file of one column writes a blank. So does #N/A.
            return ~record.str.contains(r"^(?:[\s,;\x1a]*$|#+\s|#+$|```$)")
        empty, rule, formats = rf'(?:[\s{mark}\x1a]|"\s*")*', rf"[ +:{mark}]*[-=]{{3}}[-=+: {mark}]*", r"\d+[sdn]"
        furniture = record.str.contains(rf"^(?:{empty}|{rule}|```|{formats}(?:\t{formats})+)$")
        # A cell may start with # too, as sample numbers do, but then its row is as wide as the header.
        comment = record.str.starts_with("#") & (
            (count == 1) | (record.str.contains(r"^#+\s") & (count != self.fields))
        )
        return ~(furniture | comment | (record == self.layout.header_line))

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
        extra = pl.col("cells").list.slice(self.fields).list.join("").str.contains(rf'[^\s"{self.mark}]')
        if self.separator != ",":
            return extra
        uneven = count > self.fewest
        unnamed = self._cell(len(self.header), quoted).str.contains(r"^\d+(\.\d+)?$")
        return extra | ((uneven | unnamed) & pl.col("record").str.contains(SPLIT_NUMBER))

    def _is_short(self) -> pl.Expr:
        """Blanks at a row's end may be left out, unless spaces separate cells or the row has another separator."""
        record, count, width = pl.col("record"), pl.col("count"), len(self.header)
        if self.separator == SPACES or self.layout.row_names:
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
