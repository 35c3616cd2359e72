"""One column, seen as numbers, labels or times. Each view is made on first use, for all rows at once."""

import math
import re
from collections.abc import Sequence
from functools import cached_property

import attrs
import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.errors import DataError, shorten
from seqbayes.tables.date_formats import MOMENT
from seqbayes.tables.dates import (
    LIKE_NUMBERS,
    NO_OFFSET,
    OFFSETS,
    YEAR_ENDS,
    as_digits,
    few_iso_dates,
    in_doubt,
    parse_dates,
    present,
    what_settles,
)
from seqbayes.tables.numbers import as_bounds, parse_numbers, parse_relations, why_not_a_number
from seqbayes.tables.options import ReadOptions
from seqbayes.tables.patterns import FEW_CELLS, patterns_in
from seqbayes.tables.spelling import Spelling

_LIKE_A_NUMBER = re.compile(r"[-+\u2212]?[\d\s.,']+(?:[eE][-+]?\d+)?")
_DOTTED_DATE = re.compile(r"\d+\. ?\d\d?\. ?\d+\.?")
_PADDING = "\0 \t\n\r\f\v\u00a0\u2007\u2009\u202f\u3000\u200b\ufeff"
_INFINITY = r"(?i)^([-+\u2212\u2013]?)(?:inf|infinity|\u221e)$"
_SAMPLE_ROWS = 101
_COPIED_ROWS = 10_000  # a polars frame can be a view of a live feed's array, which changes while a belief needs it
_ONLY_A_VALUE = (
    "is a bound, but a plain number is needed here. Only an update's value can be a bound, with no arithmetic on it: "
    "move that into its dist, or correct the cell."
)


@attrs.frozen(eq=False)
class Origin:
    """Where rows came from: a source's name, its word for a row, and each row's number in it."""

    name: str
    unit: str
    lines: Array

    def place(self, row: int, column: str | None = None) -> str:
        place = f"{self.name}, {self.unit} {self.lines[row]}"
        return place if column is None else f'{place}, column "{shorten(column, 100)}"'


@attrs.frozen(eq=False)
class Cells:
    """A column as a reader found it. Where text and true numbers mix, as on a sheet, `stored` holds the numbers."""

    values: pl.Series
    stored: pl.Series | None = None


class Column:
    """The cells under one header, with blanks as nulls."""

    def __init__(self, name: str, cells: Cells, origin: Origin, spelling: Spelling) -> None:
        self.name = name
        self._values, self._stored = cells.values, cells.stored
        self._origin, self.spelling, self._is_text = origin, spelling, cells.values.dtype == pl.String

    @classmethod
    def read(
        cls,
        name: str,
        cells: Cells,
        origin: Origin,
        options: ReadOptions,
        separator: str | None,
        nearby: pl.Series | None,
    ) -> "Column":
        values = _without_blanks(cells.values, *options.blanks_in(name))
        stored = None if cells.stored is None else cells.stored.set(values.is_null(), None)
        # A stored fraction has a point whatever the text around it has, so it is no clue.
        written = values if stored is None else values.set((stored != stored.floor()).fill_null(False), None)
        spelling = Spelling(written, options, separator, nearby)
        return cls(name, Cells(values, stored), origin, spelling)

    def take(self, rows: Array, origin: Origin) -> "Column":
        stored = None if self._stored is None else _gather(self._stored, rows)
        return Column(self.name, Cells(_gather(self._values, rows), stored), origin, self.spelling)

    def __len__(self) -> int:
        return len(self._values)

    @cached_property
    def blank(self) -> Array:
        """Which cells hold nothing."""
        return self._values.is_null().to_numpy() if self._values.has_nulls() else np.zeros(len(self), bool)

    @cached_property
    def numbers(self) -> Array:
        """Each cell's number, or its bound's limit. NaN for a blank, and for anything that is not a finite number."""
        values = self._values
        if self._is_text:
            values = parse_numbers(self._figures, self.spelling.marks, self.spelling.options.decimal)
        elif values.dtype == pl.Float32:
            values = values.cast(pl.String)  # widened as it is, 0.1 would be 0.10000000149
        elif values.dtype.is_temporal():
            return np.full(len(self), np.nan)
        if self._stored is not None:
            values = self._stored.fill_null(values)
        numbers = values.cast(pl.Float64).to_numpy(writable=len(self) <= _COPIED_ROWS)
        infinite = np.isinf(numbers)
        return np.where(infinite, np.nan, numbers) if infinite.any() else numbers

    @cached_property
    def _figures(self) -> pl.Series:
        return self._values if self.spelling.options.holds_codes(self.name) else as_bounds(self._values)

    @cached_property
    def infinities(self) -> Array:
        """Plus or minus infinity where a cell says so, and 0 elsewhere."""
        signs = np.zeros(len(self))
        if (others := np.flatnonzero(np.isnan(self.numbers) & ~self.blank)).size:
            sign = as_text(self._values.gather(others)).str.extract(_INFINITY)
            signs[others] = np.where(
                sign.is_null(), 0.0, np.where(sign.is_in(["", "+"]).fill_null(False), np.inf, -np.inf)
            )
        return signs

    @cached_property
    def relations(self) -> Array | None:
        """0 for an exact cell, 1 for `<`, 2 for `<=`, 3 for `>` and 4 for `>=`; None if no cell is a bound."""
        if not self._is_text or str(self._figures.max()) < "<":  # digits and signs sort before any bound
            return None
        if not patterns_in(self._figures, {"bound": "^[<>=≤⩽≥⩾]"}):
            return None
        relations = np.where(np.isnan(self.numbers), np.int8(0), parse_relations(self._figures).to_numpy())
        return relations if relations.any() else None

    def text(self) -> pl.Series:
        """Each cell as it was written, without outer spaces; null for a blank."""
        return self._text

    @cached_property
    def _text(self) -> pl.Series:
        return (self._composed if self._is_text else as_text(self._values)).alias(self.name)

    @cached_property
    def _composed(self) -> pl.Series:
        """Text that looks the same is the same: an é may be one character or two, and a space may be a no-break one."""
        values = self._values
        if not self._is_text or not patterns_in(values, {"unusual": r"[^\x00-\x9f\xa1-\xff]"}):
            return values
        return values.str.normalize("NFC").str.replace_all("\xa0", " ", literal=True)

    def labels(self) -> tuple[Array, tuple[str, ...]]:
        """Each cell's position among the distinct texts (-1 for a blank), and those texts in order of appearance."""
        codes, lengths, texts = self.runs
        return np.repeat(codes, lengths), texts

    @cached_property
    def runs(self) -> tuple[Array, Array, tuple[str, ...]]:
        """As `labels`, with a position and a length for each run of equal cells: a key's rows mostly come together."""
        values = self._composed
        if values.null_count() == len(self):
            return np.full(len(self), -1, np.int32), np.ones(len(self), int), ()
        if len(self) == 1:
            return np.zeros(1, np.int32), np.ones(1, int), (self._text.item(),)
        lengths, heads = values.rle().struct.unnest()
        distinct = heads.drop_nulls().unique(maintain_order=True)
        codes = heads.replace_strict(distinct, np.arange(len(distinct)), default=-1, return_dtype=pl.Int32)
        return codes.to_numpy(), lengths.to_numpy().astype(int), tuple(as_text(distinct).to_list())

    def cell(self, row: int) -> str:
        """One cell's text; empty for a blank."""
        return as_text(self._values.slice(int(row), 1)).item() or ""

    def complaint(self, row: int) -> str:
        """What is wrong with this cell where a plain number is needed, and the remedy."""
        if self.blank[row]:
            return "the cell is blank, but a number is needed. Fill it in, or leave the row out with data.where."
        if self.relations is not None and self.relations[row]:
            return f'"{shorten(self.cell(row))}" {_ONLY_A_VALUE}'
        return why_not_a_number(self.cell(row), self.spelling.options.decimal)

    @property
    def assumption(self) -> str | None:
        """How numbers like 1,234 were read, if the column has some and none of its own cells settles it."""
        if not self._is_text or self.spelling.options.decimal:
            return None
        if self.spelling.number_clues & {".", ","} or not patterns_in(self._figures, {"either": r",[0-9]{3}$"}):
            return None
        if (mark := self.spelling.marks.get(",")) is None:
            return None
        meaning, other = ("thousands", ",") if mark == "." else ("decimals", ".")
        return f'Commas in "{shorten(self.name)}" were taken to mark {meaning}. If not, set data.decimal = "{other}".'

    def times(self) -> Array:
        """The column as floats or, if it holds dates, as `datetime64[us]` in UTC. Every cell must be readable."""
        if (unread := np.isnan(self.readable_times)).any():
            raise self._error(unread, self.time_complaint(int(unread.argmax())))
        return self.readable_times

    @cached_property
    def readable_times(self) -> Array:
        """As `times`, with NaN or NaT for a bad cell. A doubt about the whole column is still an error."""
        if not self._is_text and self._values.dtype in (pl.Date, pl.Datetime):
            return self._values.cast(MOMENT).to_numpy()
        form = self.spelling.options.date_format
        if form is None and self._holds_numbers:
            return self._numeric_times()
        clues = self.spelling.date_clues
        moments = None if form else few_iso_dates(self._text)
        if moments is None:
            moments = parse_dates(self._text, clues, form).to_numpy()
        unread = np.isnat(moments) & ~self.blank
        if form is None and unread.any():
            unread[unread] = in_doubt(self._text.filter(unread), clues)
            if unread.any() and (remedy := what_settles(self.cell(int(unread.argmax())), clues)):
                raise self._error(unread, remedy)
        if OFFSETS in clues:
            return np.where(self._text.str.contains(NO_OFFSET).fill_null(False), np.datetime64("NaT", "us"), moments)
        return moments

    def time_complaint(self, row: int) -> str:
        """What is wrong with a cell that is not among the `readable_times`, and the remedy."""
        if self.blank[row]:
            return "the time is blank. Fill it in, or leave the row out with data.where."
        if self.readable_times.dtype.kind == "f":
            return self.complaint(row)
        shown = f'"{shorten(self.cell(row))}"'
        if OFFSETS in self.spelling.date_clues and re.search(NO_OFFSET, self.cell(row)):
            return f"{shown} has no time zone, though other times do. Add its offset, as in +01:00."
        if form := self.spelling.options.date_format:
            return (
                f'{shown} is not a date of the form "{shorten(form)}", or not in one way only. '
                "Correct it, with any leading zeros, or data.date_format."
            )
        return f"{shown} is not a date that can be read in one way. Write it like 2024-02-13, or set data.date_format."

    @property
    def _holds_numbers(self) -> bool:
        """Whether the first times are mostly numbers, so that an error names the odd one out."""
        if not self._is_text:
            return True
        first = present(self._values).head(_SAMPLE_ROWS).to_list()
        numbers = [bool(_LIKE_A_NUMBER.fullmatch(cell)) and not _DOTTED_DATE.fullmatch(cell) for cell in first]
        return not numbers or 2 * sum(numbers) + numbers[0] > len(numbers)

    def _numeric_times(self) -> Array:
        times = self.numbers if self.relations is None else np.where(self.relations, np.nan, self.numbers)
        harmless = self.spelling.date_clues.union(() if self.spelling.options.gaps_matter else YEAR_ENDS)
        forms = [form for form in LIKE_NUMBERS if form not in harmless]
        if forms and not self.spelling.options.decimal and (read := ~np.isnan(times)).any():
            raise self._error(
                read,
                f'"{self.cell(int(read.argmax()))}" could be a date or a number, like every time in this column. '
                f'Set data.date_format = "{forms[0]}" for dates, or data.decimal ("." or ",") for numbers.',
            )
        return times

    def _error(self, faulty: Array, complaint: str) -> DataError:
        row = int(faulty.argmax())
        return DataError(f"{self._origin.place(row, self.name)}: {complaint}", row)


def _gather(values: pl.Series, rows: Array) -> pl.Series:
    """NumPy gathers plain numbers several times quicker than polars does."""
    if len(rows) == 1:
        return values.slice(int(rows[0]), 1)
    if values.dtype in (pl.Float64, pl.Int64) and not values.has_nulls():
        return pl.Series(values.name, values.to_numpy().take(rows))
    return values.gather(rows)


def _without_blanks(values: pl.Series, usual: list[str], missing: Sequence[str]) -> pl.Series:
    """The cells with outer spaces removed, and with null for each spelling of a blank."""
    if values.dtype.is_float():
        values = values.fill_nan(None) if math.isnan(values.sum()) else values
    elif values.dtype == pl.String and len(values) <= FEW_CELLS:
        written = values.to_list()
        cells = [None if cell in usual else cell for cell in (cell and cell.strip(_PADDING) for cell in written)]
        values = values if cells == written else pl.Series(values.name, cells, pl.String)
    elif values.dtype == pl.String:
        values = values.str.strip_chars(_PADDING)
        blank = values.is_in(usual, nulls_equal=True)
        values = values.set(blank, None) if blank.any() else values
    if not missing:
        return values
    listed = pl.Series(missing).str.to_lowercase()
    # A code such as -999 is also met as -999.0 and -999,00.
    codes = listed.str.replace(r",(\d\d?)$", ".${1}").cast(pl.Float64, strict=False).drop_nulls().to_list()
    if values.dtype.is_numeric():
        kind = values.dtype if values.dtype.is_float() else pl.Float64
        blank = values.cast(kind).is_in(pl.Series(codes, dtype=kind).implode())
    else:
        text = as_text(values)
        blank = text.str.to_lowercase().is_in(listed.to_list())
        if codes:
            decimals = text.str.contains(r"[.,]") & ~text.str.contains(r"^-?\d{1,3},\d{3}$")
            blank |= decimals & text.str.replace(",", ".").cast(pl.Float64, strict=False).is_in(codes)
    return values.to_frame("cell").select(pl.when(~blank.fill_null(False)).then("cell")).to_series()


def as_text(values: pl.Series) -> pl.Series:
    if values.dtype == pl.Datetime:
        return values.dt.to_string("%Y-%m-%dT%H:%M:%S%.f").str.strip_suffix("T00:00:00")
    return as_digits(values)
