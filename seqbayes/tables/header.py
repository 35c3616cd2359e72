"""Finding the header. The job names its columns, so the header is the first row that has them."""

import difflib
import itertools
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from seqbayes.errors import DataError, shorten, suggest

HEADER_ROWS = 1000
"""How far down the header may be. The longest agency preambles have a few hundred lines."""

_TITLE_ROWS = 30  # How far above the header a title may be that is just a column's name.
_MOST_COMPARED = 30_000  # Cells searched for a near match, which is slow, so that a wide file is refused quickly.


class MissingColumnError(DataError):
    """No row of a file names a column that is needed."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


def folded(name: str) -> str:
    """A name without its case and spacing, and with one spelling for each character (there are two of µ)."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "").casefold().split())


def missing_column(source: str, column: str, header: Iterable[str]) -> MissingColumnError:
    names = [name for name in header if name]
    # difflib sees little likeness between "y" and "y (mg/L)".
    longer = [name for name in names if folded(name).startswith((f"{folded(column)} ", f"{folded(column)}("))]
    hint = f'Did you mean "{shorten(longer[0], 100)}"?' if longer else suggest(column, names) or "It is empty."
    if not column.isascii() and not all(name.isascii() for name in names):
        hint += " If letters are garbled, set data.encoding."
    return MissingColumnError(f'{source} has no column "{shorten(column, 100)}". {hint}', column)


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


@attrs.frozen
class Wanted:
    """The columns that a job must have, and those that it uses if they are there."""

    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()

    def lacking(self, names: Iterable[str]) -> list[str]:
        present = set(map(folded, names))
        return [name for name in self.needed if folded(name) not in present]

    def positions(self, source: str, header: Sequence[str]) -> dict[str, int]:
        """Where each wanted column is in the header."""
        keys = [folded(name) for name in header]
        positions = {}
        for name in (*self.needed, *self.optional):
            key = folded(name)
            alike = [at for at, other in enumerate(keys) if other == key]
            matches = [at for at in alike if header[at].strip() == name.strip()] or alike
            if len(matches) > 1:
                raise DataError(
                    f'{source}: the column "{shorten(name, 100)}" appears twice, as columns {matches[0] + 1} and '
                    f"{matches[1] + 1}. Rename one of them."
                )
            if matches:
                positions[name] = matches[0]
            elif name in self.needed:
                raise missing_column(source, name, header)
        return positions

    def find_header(self, candidates: Iterable[Candidate]) -> Candidate | None:
        """The first row with every needed column, unless it is a title or a comment and a better one follows."""
        optional = set(map(folded, self.optional))
        best, best_rank = None, (False, False, 0)
        for candidate in candidates:
            if best and all(best_rank[:2]) and candidate.row > best.row + (0 if best.width > 1 else _TITLE_ROWS):
                break
            if not candidate.width or self.lacking(candidate.names):
                continue
            named = bool(self.needed) or not optional or not optional.isdisjoint(map(folded, candidate.names))
            rank = (named, not candidate.commented, min(candidate.width, 2))
            wider = best is not None and candidate.row == best.row and candidate.width > best.width
            if best is None or rank > best_rank or (rank == best_rank and wider):
                best, best_rank = candidate, rank
        return best

    def not_found(self, source: str, candidates: Iterable[Candidate]) -> DataError:
        """The error for a file with no header, which looks for near matches in the row that is most like one."""
        if not self.needed:
            return DataError(f"{source} is empty. It needs a header, and a row for each step.")

        def likeness(candidate: Candidate) -> tuple[int, int, int]:
            lacking = self.lacking(candidate.names)
            words = [folded(name[:200]) for name in candidate.names if any(map(str.isalpha, name[:200]))]
            near = sum(bool(difflib.get_close_matches(folded(name[:200]), words, n=1)) for name in lacking)
            return -len(lacking), near, candidate.width if 2 * len(words) > candidate.width else 0

        rows, counted = itertools.tee(candidate for candidate in candidates if candidate.width)
        before = itertools.accumulate((candidate.width for candidate in counted), initial=0)
        affordable = zip(itertools.takewhile(lambda cells: cells < _MOST_COMPARED, before), rows, strict=False)
        best = max((candidate for _, candidate in affordable), key=likeness, default=Candidate(0, []))
        return missing_column(source, (self.lacking(best.names) or self.needed)[0], best.names)
