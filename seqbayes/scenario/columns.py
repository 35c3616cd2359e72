"""The ways in which expressions use the data's columns.

A column is mostly wanted for its cells. But `present(c)` asks only which are blank, `c >= '2024-01-31'` reads them as
dates, and `key == '007'` as text. Each such view gets a plain name of its own, so evaluation knows nothing of them.
"""

import re
from collections.abc import Collection

import attrs
import numpy as np

from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Call, Constant, Expr, Name, label_key, table_entries
from seqbayes.expr.tree import COMPARISONS
from seqbayes.tables.header import folded

ELAPSED = "elapsed"
"""The time since the prior held, unless the data has a column of this name."""
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d)?)?")


@attrs.frozen
class Use:
    header: str
    view: str
    """One of `cells`, `present`, `dates` and `text`."""
    place: str
    """The key in the scenario that uses it first."""
    labels: tuple[str, ...] = ()
    """The text that the scenario expects there."""
    observed: bool = False
    """Whether an update's value uses it."""


def expect_labels(uses: dict[str, Use], column: Expr, labels: Collection[object]) -> None:
    if isinstance(column, Name) and (use := uses.get(column.name)):
        words = (label for label in labels if isinstance(label, str))
        uses[column.name] = attrs.evolve(use, labels=(*use.labels, *words))


def quoted(text: str) -> str:
    """Text in a form that no longer reads as a number, so that 007 is not 7."""
    return f"<{text.strip()}>"


@attrs.frozen
class ColumnFinder:
    """Finds the columns in the expression at one place, and notes them in `uses`."""

    uses: dict[str, Use]
    place: str
    others: Collection[str]
    """The names that are not columns."""
    keys: Collection[str]
    """The columns that are text even where they look like numbers."""
    time: str | None
    """The column that the name `time` stands for, if any."""

    def replace(self, part: Expr) -> Expr | None:
        """What stands for this part, if it is a use of a column."""
        match part:
            case _ if self._is_column(part):
                return self._view(part, "cells")
            case Call("present", (inner,), ()):
                return self._view(inner, "present")
            case Call("lookup", (table, key)) if self._is_column(key):
                expect_labels(self.uses, self._view(key, "cells"), table_entries(table) or ())
            case Call(sign, (side, Constant(str(word)))) if sign in COMPARISONS and self._is_column(side):
                return Call(sign, self._comparable(side, sign, word))
            case Call(sign, (Constant(str(word)), side)) if sign in COMPARISONS and self._is_column(side):
                return Call(sign, self._comparable(side, sign, word)[::-1])
        return None

    def _is_column(self, part: Expr) -> bool:
        return part.name not in self.others if isinstance(part, Name) else getattr(part, "function", "") == "col"

    def _header(self, part: Expr) -> tuple[str, str]:
        """A column's name in expressions, and its header."""
        match part:
            case Call("col", (Constant(str(header)),), ()):
                return str(part), header
            case Name("time") if self.time is not None:
                return f"col({self.time!r})", self.time
            case Name(header) if self._is_column(part):
                return header, header
        raise ModelError(f"\"{shorten(part)}\" is not a column. Write its header, or col('Its header').")

    def _view(self, part: Expr, view: str) -> Name:
        name, header = self._header(part)
        name = name if view == "cells" else f"{view}({name})"
        self.uses.setdefault(name, Use(header, view, self.place))
        return Name(name)

    def _comparable(self, column: Expr, sign: str, word: str) -> tuple[Expr, Expr]:
        """A column and some quoted text, in the terms in which they are to be compared."""
        if not word.strip():
            raise ModelError(f"a blank equals nothing, not even ''. Write present({column}), or not present({column}).")
        as_text = sign in ("==", "!=") and folded(self._header(column)[1]) in map(folded, self.keys)
        if as_text and isinstance(label_key(word), float):
            return self._view(column, "text"), Constant(quoted(word))
        if not as_text and _ISO_DATE.fullmatch(word):
            return self._view(column, "dates"), Constant(_microseconds(word))
        cells = self._view(column, "cells")
        expect_labels(self.uses, cells, [word])
        return cells, Constant(word)


def _microseconds(text: str) -> float:
    try:
        return float(np.datetime64(text, "us").astype(float))
    except ValueError:
        raise ModelError(f'"{text}" is not a date. Correct it.') from None
