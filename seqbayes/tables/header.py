"""Headers: how their names are compared, and what to say when one is not there."""

import functools
import unicodedata
from collections.abc import Iterable
from typing import Any

import attrs

from seqbayes.errors import DataError, shorten, suggest

HEADER_ROWS = 1000
"""How far down the header may be. The longest agency preambles have a few hundred lines."""


class MissingColumnError(DataError):
    """No row of a file names a column that is needed."""

    def __init__(self, message: str, column: str = "", header: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.column, self.header = column, tuple(header)


@functools.lru_cache(maxsize=256)
def folded(name: str) -> str:
    """A name without its case and spacing, and with one spelling for each character (there are two of µ)."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "").casefold().split())


def missing_column(source: str, column: str, header: Iterable[str]) -> MissingColumnError:
    if not column:
        return MissingColumnError(f"{source} has no first column without a header. Give the column's name.", column)
    names = [name for name in header if name]
    # difflib sees little likeness between "y" and "y (mg/L)".
    longer = [name for name in names if folded(name).startswith((f"{folded(column)} ", f"{folded(column)}("))]
    hint = f'Did you mean "{shorten(longer[0], 100)}"?' if longer else suggest(column, names) or "It is empty."
    if not column.isascii() and not all(name.isascii() for name in names):
        hint += " If letters are garbled, set data.encoding."
    return MissingColumnError(f'{source} has no column "{shorten(column, 100)}". {hint}', column, names)


@attrs.frozen
class Candidate:
    """A row that might be the header. `where` is whatever its reader needs to go on from it."""

    row: int
    names: list[str]
    where: Any = None
    commented: bool = False

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))
