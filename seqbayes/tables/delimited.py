"""CSV and its kin.

The top of the file gives the layout: the separator and the header. The rest is cut into records and fields a block at
a time, by regular expressions that run inside polars. Unlike a ready-made CSV reader, that keeps each row's own line
number, counts its fields, and takes an inch mark in a cell for what it is.
"""

import csv
import re
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from seqbayes.errors import DataError, shorten
from seqbayes.tables.column import Cells, Origin
from seqbayes.tables.header import HEADER_ROWS, Candidate, Wanted
from seqbayes.tables.options import ReadOptions
from seqbayes.tables.table import Table, build_table

SEPARATORS = (",", ";", "\t", "|")
SPACES = " "
LONGEST_ROW = 1_000_000
"""In characters: far above any real row, and a bound on what a stream or an unclosed quote can pile up."""

_BLOCK = 4_000_000  # Characters cut up at once: the fields of unwanted columns live no longer than their block.
_HEADER_LINES = 10  # A spreadsheet's header cells may hold line breaks.
_SAMPLE_ROWS = 200
_QUOTED = r'"(?:[^"]|"")*"'
# A whole number and then bare digits, as when a comma inside a number is taken for a separator.
_SPLIT_NUMBER = r"(?:^|,)[-+<>= ]*\d+,\d+(?:\.\d+)? *(?:,|$)"


def read_delimited(text: str, name: str, wanted: Wanted, options: ReadOptions) -> Table:
    """The table in a whole file's text, whose lines end in a line feed."""
    head = top_lines(text)
    header = find_header(head, wanted) or _find_spaced_header(head, wanted)
    if header is None:
        raise wanted.not_found(name, candidates(head))
    reader = Reader(name, header, wanted, options)
    start = sum(len(line) for line in head[: reader.line - 1])
    parts = [reader.feed(block) for block in blocks(text, start)]
    reader.finish()
    return reader.table(pl.concat(parts) if parts else reader.feed(""))


def top_lines(text: str) -> list[str]:
    return [line[0] for _, line in zip(range(HEADER_ROWS), re.finditer(r".*\n", text), strict=False)]


def blocks(text: str, start: int = 0) -> Iterator[str]:
    """The text in pieces of whole lines."""
    while start < len(text):
        end = text.find("\n", start + _BLOCK) + 1 or len(text)
        yield text[start:end]
        start = end


def candidates(head: Sequence[str], separators: Sequence[str] = SEPARATORS) -> Iterator[Candidate]:
    """Each line, split in each way that it could be."""
    stated = re.fullmatch(r'(?i)"?sep=(.)"?[,;\t]*\s*', head[0]) if head else None
    if stated and stated[1] != '"':
        separators = [stated[1]]
    for row, line in enumerate(head):
        if (stated and row == 0) or len(line) > LONGEST_ROW:
            continue
        commented = line.startswith("#")
        # In a file of one column a comma is a decimal mark, so the separator is taken to be something else.
        for separator in [mark for mark in separators if stated or mark in line or line.count('"') % 2] or ["\t"]:
            lines = head[row : row + _HEADER_LINES]
            rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            try:
                names = [name.strip() for name in next(rows)]
            except csv.Error:
                continue
            where = (separator, row + rows.line_num)
            yield Candidate(row, names, where, commented and names[0] != "#" and line[1] in " #")
            if commented:
                yield Candidate(row, [names[0].lstrip("# "), *names[1:]], where, commented=True)


def find_header(head: Sequence[str], wanted: Wanted) -> Candidate | None:
    return wanted.find_header(candidates(head))


def _find_spaced_header(head: Sequence[str], wanted: Wanted) -> Candidate | None:
    """Columns set apart by spaces. Any sentence looks like that, so the next row must line up with it."""
    rows = [(row, re.findall(r'"[^"]*"|\S+', line.lstrip("# "))) for row, line in enumerate(head) if line.strip()]
    return wanted.find_header(
        Candidate(row, [name.strip('"') for name in names], (SPACES, row + 1), head[row].startswith("#"))
        for (row, names), (_, below) in zip(rows, rows[1:], strict=False)
        if len(names) == len(below) and not any(mark in head[row] for mark in ",;|")
    )


class Reader:
    """Cuts the text below a header into rows, block after block."""

    def __init__(self, name: str, header: Candidate, wanted: Wanted, options: ReadOptions) -> None:
        self.name, self.options = name, options
        self.separator: str = header.where[0]
        self.line: int = header.where[1] + 1
        self.fields = len(header.names)
        self.header = header.names[: max(at for at, name in enumerate(header.names) if name) + 1]
        self.positions = wanted.positions(name, self.header)
        self.unfinished = ""
        self.usual_count: int | None = None
        self.nearby = pl.Series(dtype=pl.String)
        mark = f"\\x{{{ord(self.separator):x}}}"
        self.mark = mark
        self.field = rf' *(?:{_QUOTED}(?:[^"{mark}\n][^{mark}\n]*)?|[^ "{mark}\n][^{mark}\n]*|)'

    def feed(self, block: str) -> pl.DataFrame:
        """The line and the wanted cells of each row that is complete once these whole lines are added."""
        block, self.unfinished = self.unfinished + block, ""
        quoted = '"' in block
        rows = self._records(block, quoted)
        rows = rows.with_columns(fields=self._split(quoted)).with_columns(count=pl.col("fields").list.len())
        rows = rows.filter(self._is_data())
        self._check(rows, quoted)
        if len(self.nearby) < _SAMPLE_ROWS * self.fields:
            sample = (
                rows.head(_SAMPLE_ROWS)["fields"].explode().str.strip_chars(f'" {self.separator}' if quoted else None)
            )
            self.nearby = pl.concat([self.nearby, sample])
        return rows.select("line", *(self._cell(at, quoted).alias(str(at)) for at in set(self.positions.values())))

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

    def _is_data(self) -> pl.Expr:
        """False for empty rows, comments, rules, a repeated header, and the row of formats in a USGS RDB file."""
        record, mark, width = pl.col("record"), self.mark, len(self.header)
        # A lone "" is how a file of one column writes a blank.
        skipped = [rf"[\s,;{mark}\x1a]*" if width == 1 else rf'(?:[\s{mark}\x1a]|"\s*")*']
        if width > 1:
            skipped += [rf"\d+[sdn](?:\t\d+[sdn])+", rf"[ +{mark}]*[-=]{{3}}[-=+ {mark}]*"]
            repeated = record.str.strip_chars(f"\ufeff {self.separator}").str.replace_all('"', "", literal=True)
            is_header = repeated == self.separator.join(self.header).strip(self.separator)
        else:
            is_header = pl.lit(False)
        comment = (
            record.str.contains(r"^#(?:\s|$)")
            if width == 1
            else record.str.starts_with("#")
            & ((pl.col("count") == 1) | (record.str.contains(r"^#+\s") & (pl.col("count") != self.fields)))
        )
        return ~(record.str.contains(f"^(?:{'|'.join(skipped)})$") | comment | is_header)

    def _check(self, rows: pl.DataFrame, quoted: bool) -> None:
        """Refuse a row whose cells may have slipped out from under their headers."""
        if rows.is_empty():
            return
        if self.usual_count is None:
            self.usual_count = rows["count"][0]
        record, count, width = pl.col("record"), pl.col("count"), len(self.header)
        odd = rows.filter((count != width) | (pl.col("span") > 1) | (self.usual_count != width))
        if odd.is_empty():
            return

        def filled(start: int) -> pl.Expr:
            return pl.col("fields").list.slice(start).list.join("").str.contains(rf'[^\s"{self.mark}]')

        too_many = filled(self.fields)
        if self.separator == ",":
            uneven = (count != self.usual_count) & (pl.max_horizontal(count, self.usual_count) > self.fields)
            unnamed = self._cell(width, quoted).str.contains(r"^\d+(\.\d+)?$")
            too_many |= (uneven | unnamed) & record.str.contains(_SPLIT_NUMBER)
        too_few = count < width
        if self.separator != SPACES:
            others = (record.str.count_matches(mark, literal=True) == width - 1 for mark in SEPARATORS[1:] + (",",))
            too_few &= (count == 1) & pl.any_horizontal(others) & record.str.contains(r"\d[,;\t|]|[,;\t|]\d")
        like_a_row = (
            rf"[^{self.mark}\n]*(?:{self.mark}(?:[^ {self.mark}\n][^{self.mark}\n]*)?){{{min(width, 300) - 1}}}"
        )
        swallowed = (pl.col("span") > 1) & (width > 1) & record.str.contains(rf"\A{like_a_row}(?:\n+{like_a_row})+\z")
        faults = {
            f"has more cells than the header's {width}. Put quotes around a cell that holds the separator, such as a "
            "number with a comma, or name the extra column.": too_many,
            f"has fewer cells than the header's {width}. Use the header's separator, and write NA for a blank.": too_few,
            'opens a quote (") that takes in the rows below it. Close or remove the quote.': swallowed,
        }
        fault = pl.coalesce(pl.when(test).then(pl.lit(complaint)) for complaint, test in faults.items())
        for line, text, complaint in odd.select("line", "record", fault).drop_nulls().head(1).rows():
            raise DataError(f'{self.name}, line {line}: "{shorten(text.splitlines()[0])}" {complaint}')
