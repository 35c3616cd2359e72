"""What a user can say about a file that does not speak for itself."""

from collections.abc import Iterable, Sequence

import attrs

from seqbayes.errors import DataError, shorten
from seqbayes.tables.header import folded
from seqbayes.tables.numbers import has_limit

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
    labels: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Columns, each with text that the job expects there. Then NA is no blank, 2U no non-detect, and F no unit."""
    observed: tuple[str, ...] = ()
    """Columns of results, each of which must count just once."""
    time: tuple[str, ...] = ()
    """The columns of the time. If there are several, the table has one more, under their `joint_name`."""
    unpivot: Unpivot | None = None
    gaps_matter: bool = True
    """If times only put the rows in order, then weeks such as 202352 may as well be numbers."""

    def blanks_in(self, column: str) -> tuple[list[str], tuple[str, ...]]:
        """The usual spellings of a blank that hold in a column, and the user's own."""
        if folded(column) in map(folded, self.keys):
            return [""], ()
        return ["", *BLANK_WORDS] if {*BLANK_WORDS}.isdisjoint(self.labels_in(column)) else [""], self.missing

    def labels_in(self, column: str) -> list[str]:
        return [label for name, labels in self.labels if folded(name) == folded(column) for label in labels]

    def holds_codes(self, column: str) -> bool:
        """Whether a cell such as 2U or ND5 is a label, and no non-detect. Among results, the job must expect one."""
        labels = self.labels_in(column)
        if folded(column) in map(folded, self.observed):
            return any(has_limit(label.upper()) for label in labels)
        return bool(labels)

    def keeps_quotes(self, column: str) -> bool:
        """Whether single quotes are part of a column's text, as the job expects them there."""
        return any(label[:1] == label[-1:] == "'" for label in self.labels_in(column))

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
