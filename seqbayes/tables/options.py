"""What a user can say about a file that does not speak for itself."""

from collections.abc import Iterable, Sequence

import attrs

from seqbayes.errors import DataError, shorten
from seqbayes.tables.header import folded

# Case matters here, since Na is sodium. A dash and "none" are left out: in a lab report they may be non-detects.
BLANK_WORDS = ["NA", "na", "N/A", "n/a", "N/a", "n.a.", "N.A.", "#N/A", "#NA", "#NV", "<NA>", "NaT", r"\N"]
BLANK_WORDS += ["NaN", "nan", "NAN", "-nan", "null", "NULL", "Null", "(null)"]


def joint_name(columns: Sequence[str]) -> str:
    """The name of the one column that several make."""
    return " + ".join(columns)


def _spellings(values: Iterable[object]) -> tuple[str, ...]:
    return tuple(str(value).strip() for value in ([values] if isinstance(values, str) else values))


@attrs.frozen
class Unpivot:
    """Columns that become rows: by default, each whose header is a number or a date."""

    names: str
    values: str
    columns: tuple[str, ...] | None = None


@attrs.frozen
class ReadOptions:
    """The keys of a scenario's `[data]` that settle how cells are read."""

    sheet: str | int | None = None
    encoding: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    missing: tuple[str, ...] = attrs.field(default=(), converter=_spellings)
    keys: tuple[str, ...] = ()
    """Columns of names, in which only an empty cell is blank: NA may be North America."""
    worded: tuple[str, ...] = ()
    """Columns in which the job expects a word such as NA as a label, so that only `missing` can make it a blank."""
    coded: tuple[str, ...] = ()
    """Columns in which the job expects a code such as 2U as a label, so that it is no non-detect."""
    observed: tuple[str, ...] = ()
    """Columns of results, each of which must count just once."""
    time: tuple[str, ...] = ()
    """The columns of the time. If there are several, the table has one more, under their `joint_name`."""
    unpivot: Unpivot | None = None

    def blanks_in(self, column: str) -> tuple[list[str], tuple[str, ...]]:
        """The usual spellings of a blank that hold in a column, and the user's own."""
        if folded(column) in map(folded, self.keys):
            return [""], ()
        return [""] if folded(column) in map(folded, self.worded) else ["", *BLANK_WORDS], self.missing

    def __attrs_post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise DataError(f'data.decimal is "{shorten(self.decimal)}". Write "." or ",".')
        if self.date_format is not None and "%" not in self.date_format:
            raise DataError(f'data.date_format is "{shorten(self.date_format)}". Use strftime codes, as in "%d/%m/%Y".')
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise DataError(
                f'data.encoding: "{shorten(self.encoding)}" is not known. Try "utf-8", "utf-16" or "cp1252".'
            ) from None
