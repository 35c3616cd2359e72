"""The job names its columns, so the header is the first row that has them."""

import difflib
import functools
import itertools
import re
from collections.abc import Iterable, Sequence

import attrs
import polars as pl

from seqbayes.errors import DataError, shorten
from seqbayes.tables.dates import in_doubt, parse_dates
from seqbayes.tables.header import Candidate, folded, missing_column
from seqbayes.tables.numbers import parse_numbers
from seqbayes.tables.options import ReadOptions, joint_name

_TITLE_ROWS = 30  # How far above the header a title may be that is just a column's name.
_MOST_COMPARED = 30_000  # Cells searched for a near match, which is slow, so that a wide file is refused quickly.


@attrs.frozen
class Wanted:
    """The columns that a job must have, and those that it uses if they are there."""

    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()
    options: ReadOptions = attrs.field(factory=ReadOptions)

    @classmethod
    def of(cls, needed: Sequence[str], optional: Sequence[str], options: ReadOptions) -> "Wanted":
        """What a file must have, for its table to have these columns once it is unpivoted and its times are joined."""
        made, names = [], list(needed)
        if len(options.time) > 1:
            made, names = [joint_name(options.time)], [*names, *options.time]
        if unpivot := options.unpivot:
            made += [unpivot.names, unpivot.values]
        kept = dict.fromkeys(name for name in names if folded(name) not in map(folded, made))
        return cls(tuple(kept), tuple(optional), options)

    @property
    def listed(self) -> tuple[str, ...]:
        """The columns to unpivot, if they are given by name."""
        return (self.options.unpivot and self.options.unpivot.columns) or ()

    def may_unpivot(self, name: str) -> bool:
        """A quick test that every header passes which is unpivoted for being a number or a date."""
        return (
            self.options.unpivot is not None and not self.listed and bool(re.fullmatch(r"[^;|\t\d]*\d[^;|\t]*", name))
        )

    def unpivoted(self, source: str, header: Sequence[str]) -> list[int]:
        """Where each column that becomes rows is in the header."""
        names = self.listed or _numbers_and_dates(tuple(filter(self.may_unpivot, header)), self.options.date_format)
        return list(Wanted(names).positions(source, header).values()) if names else []

    def columns(self, source: str, header: Sequence[str]) -> list[int]:
        """Every position in the header whose cells are to be read."""
        return sorted({*self.positions(source, header).values(), *self.unpivoted(source, header)})

    def lacking(self, names: Iterable[str]) -> list[str]:
        present = set(map(folded, names))
        return [name for name in (*self.needed, *self.listed) if folded(name) not in present]

    def positions(self, source: str, header: Sequence[str]) -> dict[str, int]:
        """Where each wanted column is in the header."""
        keys = [folded(name) for name in header]
        positions = {}
        for name in (*self.needed, *self.optional):
            key = folded(name)
            alike = [at for at, other in enumerate(keys) if other == key]
            matches = [at for at in alike if header[at].strip() == name.strip()] or alike
            if not key and matches[:1] == [0]:  # separators that end the header also make columns with no name
                matches = [0]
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
            if best and all(best_rank[:2]) and candidate.row > best.row + (0 if best_rank[2] > 1 else _TITLE_ROWS):
                break
            if not candidate.width or self.lacking(candidate.names):
                continue
            named = bool(self.needed) or not optional or not optional.isdisjoint(map(folded, candidate.names))
            width = candidate.width
            if self.options.unpivot and not (self.needed or self.listed):  # only these can show the header
                width = sum(map(self.may_unpivot, candidate.names))
            rank = (named, not candidate.commented, min(width, 2))
            wider = best is not None and candidate.row == best.row and candidate.width > best.width
            if best is None or rank > best_rank or (rank == best_rank and wider):
                best, best_rank = candidate, rank
        return best

    def not_found(self, source: str, candidates: Iterable[Candidate]) -> DataError:
        """The error for a file with no header, which looks for near matches in the row that is most like one."""
        if not (needed := (*self.needed, *self.listed)):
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
        return missing_column(source, (self.lacking(best.names) or needed)[0], best.names)


@functools.lru_cache(maxsize=16)  # A stream asks again for each batch.
def _numbers_and_dates(names: tuple[str, ...], date_format: str | None) -> tuple[str, ...]:
    if not names:
        return ()
    text = pl.Series(names)
    numbers = parse_numbers(text, {".": ".", ",": ","}, None).is_not_null() & text.str.contains(r"^[^<>=≤⩽≥⩾]")
    return tuple(text.filter(numbers | in_doubt(text) | parse_dates(text, frozenset(), date_format).is_not_null()))
