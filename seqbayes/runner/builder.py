"""Gather the pieces of a run into the columns of its timeline."""

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from seqbayes.arrays import Array
from seqbayes.expr import label_text
from seqbayes.filters.protocol import Batch
from seqbayes.hidden import is_hidden
from seqbayes.runner.engine import Piece
from seqbayes.threads import shared_out

if TYPE_CHECKING:
    import polars as pl

_FEW_ROWS = 1000  # up to here a list is written before polars has planned a query


class _Texts:
    """A column of text with few distinct values, held as codes. Those are not written while all are the first."""

    def __init__(self, height: int) -> None:
        self.height = height
        self.texts: list[str | None] = []
        self.known: dict[str | None, int] = {}

    @functools.cached_property
    def codes(self) -> Array:
        return np.zeros(self.height, np.uint32)

    def put(self, places: slice | Array | int, text: str | None) -> None:
        if text not in self.known:
            self.known[text] = len(self.texts)
            self.texts.append(text)
        if len(self.texts) > 1:
            self.codes[places] = self.known[text]

    def add(self, place: int, text: str) -> None:
        before = self.texts[self.codes[place]]
        if before is None or text not in before:
            self.put(place, text if before is None else f"{before} {text}")

    def column(self, name: str) -> "pl.Expr | pl.Series":
        import polars as pl

        if self.height <= _FEW_ROWS:
            return pl.Series(name, [self.texts[code] for code in self.codes.tolist()], pl.String)
        if len(self.texts) == 1:
            return pl.lit(self.texts[0], pl.String).alias(name)
        return pl.Series(name, self.texts, pl.String).gather(self.codes)


class TimelineBuilder:
    """Holds the results on the `shown` rows (all of them, if None), and lets each filter go once it is summarised."""

    def __init__(self, rows: int, shown: Array | None = None) -> None:
        self.shown = shown
        self.height = rows if shown is None else len(shown)
        self.columns: dict[str, Array] = {}
        self._kinds = _Texts(self.height)
        self._warnings = _Texts(self.height)

    def trim(self, piece: Piece) -> Piece | None:
        """The part of a piece that is shown."""
        if self.shown is None:
            return piece
        rows = np.asarray(piece.rows)
        kept = np.flatnonzero(self.shown[np.minimum(np.searchsorted(self.shown, rows), self.height - 1)] == rows)
        if len(kept) in (0, len(rows)):
            return piece if len(kept) else None
        filters = piece.filters.take(kept) if isinstance(piece.filters, Batch) else piece.filters
        return Piece({name: column[kept] for name, column in piece.columns.items()}, filters, rows[kept])

    def record(self, piece: Piece, more: Mapping[str, Any] | None = None) -> None:
        """Write down a trimmed piece, with any more columns for the same rows."""
        places, last = self._places(piece.rows), piece.typical
        self._kinds.put(places, last.kind)
        self._warnings.put(places, last.warning)
        summaries = {name: values for name, values in piece.columns.items() if not is_hidden(name)}
        for name, values in {**summaries, **(more or {})}.items():
            if len(piece) == self.height and np.shape(values) == (self.height,):
                self.columns[name] = values
                continue
            if name not in self.columns:
                self.columns[name] = np.full(self.height, np.nan)
            if getattr(values, "dtype", None) == np.object_:
                self.columns[name] = self.columns[name].astype(object, copy=False)
            self.columns[name][places] = values

    def _places(self, rows: range | Array) -> slice | Array:
        if self.shown is not None:
            return np.searchsorted(self.shown, np.asarray(rows))
        return slice(rows.start, rows.stop) if isinstance(rows, range) else rows

    def flag(self, row: int, warning: str) -> None:
        """Add to the warning of one row, after it has been recorded."""
        place = row if self.shown is None else int(np.searchsorted(self.shown, row))
        if self.shown is None or self.shown[min(place, self.height - 1)] == row:
            self._warnings.add(place, warning)

    def frame(self, leading: "list[pl.Series]", flags: frozenset[str] = frozenset()) -> "pl.DataFrame":
        """The table. The columns named in `flags` hold 1 or 0, and become true or false."""
        import polars as pl

        names = [name for name in self.columns if name not in _CLOSING] + list(_CLOSING)
        numbers = self.height * len(names)
        columns = shared_out(lambda name: _column(name, self.columns[name], name in flags), names, numbers)
        columns = [*leading, self._kinds.column("belief"), *columns, self._warnings.column("warning")]
        frame = pl.DataFrame([each for each in columns if isinstance(each, pl.Series)])
        if frame.width == len(columns):
            return frame
        frame = frame.with_columns(each for each in columns if isinstance(each, pl.Expr))
        return frame[[*(series.name for series in leading), "belief", *names, "warning"]]


_CLOSING = ("log_evidence", "error")


def _column(name: str, values: Array, flag: bool) -> "pl.Expr | pl.Series":
    import polars as pl

    if values.dtype == np.object_:
        return pl.Series(name, [None if value != value else label_text(value) for value in values], pl.String)
    if not flag and len(values) > _FEW_ROWS and values.strides == (0,) and np.isfinite(values[0]):  # left unwritten
        return pl.lit(float(values[0]), pl.Float64).alias(name)
    series = pl.Series(name, np.asarray(values, float))
    if not math.isfinite(series.sum()):  # one quick pass clears nearly every column
        series = series.set(~series.is_finite(), None)
    return series.cast(pl.Boolean) if flag else series
