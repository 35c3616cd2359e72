"""A column of observed values: exact, censored or missing."""

import math
import struct
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.errors import DataError, shorten
from seqbayes.expr import Labels, Value, label_key, label_text, pack, pick
from seqbayes.likelihoods.bounds import Bound, Relation, read_bound, read_limit

CHECKSUM_MODULUS = 2**64
_LOW_BITS = CHECKSUM_MODULUS - 1
_pack_float, _read_bits = struct.Struct("<d").pack, struct.Struct("<Q").unpack


@attrs.define(eq=False)  # never changed, but a frozen class is slow to make
class Observations:
    """One entry for each row. An array that is None has its usual value on every row."""

    values: Value
    """Floats or `Labels`: the value, or a bound's (lower) limit. A blank is a missing value."""
    relations: Array | None = None
    uppers: Array | None = None
    """The upper limits of the `BETWEEN` rows."""
    counts: Array | None = None
    """How many identical observations each row stands for."""
    single: float | None = attrs.field(init=False, default=None, repr=False)
    """The value, if this is one plain number or NaN: a Python loop's usual case, which needs no array work."""

    def __attrs_post_init__(self) -> None:
        """An interval with an infinite end is a bound, with two it says nothing, and with equal ends it is exact."""
        if self.relations is None and self.counts is None and type(self.values) is np.ndarray and self.values.size == 1:
            self.single = self.values.item()
        if self.uppers is None or self.relations is None or isinstance(self.values, Labels):
            return
        cases = [self.values == self.uppers, self.values == -np.inf, self.uppers == np.inf]
        _, no_low, no_high = cases = [case & (self.relations == Relation.BETWEEN) for case in cases]
        if np.any(cases):
            relations = np.select(cases, [Relation.EXACT, Relation.AT_MOST, Relation.AT_LEAST], self.relations)
            self.relations = relations.astype(np.int8)
            self.values = np.select([no_low & no_high, no_low], [np.nan, self.uppers], self.values)

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Any) -> "Observations":
        parts = self.relations, self.uppers, self.counts
        return Observations(self.values[rows], *(None if part is None else part[rows] for part in parts))

    @property
    def present(self) -> Array:
        given: Array = self.values.codes >= 0 if isinstance(self.values, Labels) else self.values == self.values
        return given if self.counts is None else given & (self.counts > 0)

    @property
    def weights(self) -> Array:
        """The count on each row, and zero where the value is missing."""
        return self.present * (1.0 if self.counts is None else self.counts)

    def having(self, relation: Relation) -> Array:
        """Which rows hold a value in this relation."""
        if self.relations is None:
            return self.present if relation == Relation.EXACT else np.zeros(len(self), bool)
        having: Array = self.present & (self.relations == relation)
        return having

    def describe(self, row: int) -> str:
        value = pick(self.values, (len(self),), row)
        if self.relations is None or self.relations[row] == Relation.EXACT:
            return shorten(label_text(value))
        upper = math.nan if self.uppers is None else float(self.uppers[row])
        return repr(Bound(Relation(self.relations[row]), float(value), upper))

    def checksum(self) -> int:
        """A sum that is the same for the same observations, in any order and any grouping."""
        if (value := self.single) is not None:
            return _scramble(_read_bits(_pack_float(value + 0.0))[0]) & _LOW_BITS if value == value else 0
        values = self.values
        if isinstance(values, Labels):
            keys = map(label_key, values.levels)
            values = np.array([*(zlib.crc32(k.encode()) if isinstance(k, str) else k for k in keys), math.nan])
            values = values[self.values.codes]
        bits = (values + 0.0).view(np.uint64)  # adding zero makes -0 the same as 0
        if self.relations is not None:
            bits = bits + self.relations.astype(np.uint64)
        if self.uppers is not None:
            bits = bits + 3 * np.where(self.relations == Relation.BETWEEN, self.uppers, 0.0).view(np.uint64)
        return int(_scramble(bits) @ (self.present if self.counts is None else self.weights).astype(np.uint64))


def _scramble(bits: Any) -> Any:
    return ((bits ^ (bits >> 31)) + 1) * ((bits >> 40) | 1)


def _is_sequence(value: Any) -> bool:
    return (
        isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) and getattr(value, "ndim", 1) > 0
    )


def _entries(value: Any) -> Array | list[Any]:
    """A fresh array of floats if the value is plainly numeric, or else a list."""
    if isinstance(value, Mapping | set | frozenset):
        raise DataError(f"{shorten(value)} is not a value or a sequence of values. Give a number, a label or a list.")
    if getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M"):  # they would pass for counts of nanoseconds
        raise DataError("dates and durations have no unit that a model could know. Give numbers, such as of days.")
    if not _is_sequence(value):
        return [value.tolist() if isinstance(value, np.ndarray) else value]  # None if it is masked
    if isinstance(value, np.ma.MaskedArray):
        return list(value.tolist())
    if not hasattr(value, "__array__"):
        entries = list(value)
        return np.array(entries, float) if set(map(type, entries)) <= {float, int, np.float64} else entries
    array = np.asarray(value)
    if array.ndim != 1:
        raise DataError(f"values come one for each row, not in the shape {array.shape}. Give a flat sequence.")
    return array.astype(float) if array.dtype.kind in "fiub" else array.tolist()


def _plain(entry: Any, row: int) -> Any:
    """A number, a label or None."""
    if type(entry) is float:
        return entry
    if entry is None or type(entry).__name__ == "NAType" or (isinstance(entry, str) and not entry.strip()):
        return None
    if isinstance(entry, str):
        return entry
    if np.ma.is_masked(entry):
        return None
    try:
        return float(entry)
    except (TypeError, ValueError):
        raise DataError(f"{shorten(repr(entry))} is not a number, a label or a bound. Give one.", row) from None


def read_observations(value: Any, labels: Iterable[Any] = ()) -> Observations:
    """What a user passed to `observe`. Text that is one of the `labels` is never taken for a bound."""
    if isinstance(value, (float, int)):
        return Observations(np.array([float(value)]))
    if isinstance(value, Observations):
        return value
    entries = _entries(value)
    if isinstance(entries, np.ndarray):
        return Observations(entries)
    known = set(map(label_key, labels))
    bounds: dict[int, Bound] = {}
    for row, entry in enumerate(entries):
        if isinstance(entry, str) and label_key(entry) not in known:
            entry = read_bound(entry) or entry
        if isinstance(entry, Bound):
            bounds[row], entry = entry, entry.limit
        entries[row] = _plain(entry, row)
    if not bounds:
        return Observations(pack(entries))
    relations, uppers = np.zeros(len(entries), np.int8), np.full(len(entries), math.nan)
    for row, bound in bounds.items():
        relations[row], uppers[row] = bound.relation, bound.upper
    return Observations(pack(entries), relations, uppers)


def censored(
    values: Iterable[Any], below: Iterable[Any] | bool = False, above: Iterable[Any] | bool = False
) -> list[float | str | Bound | None]:
    """A sequence for `observe`, in which each flagged value is the limit of a bound. A blank flag is not set.

    >>> censored([1.5, 0.5, 3], below=[False, True, False], above=[0, 0, 1])
    [1.5, below(0.5), above(3)]
    """
    read = [entry if isinstance(entry, Bound) else _plain(entry, row) for row, entry in enumerate(_entries(values))]
    lower, higher = _flags("below", below, len(read)), _flags("above", above, len(read))
    for row in np.flatnonzero(lower | higher).tolist():
        if lower[row] and higher[row]:
            raise DataError(f"observation {row + 1} is flagged both below and above its value. Clear one flag.", row)
        try:
            read[row] = Bound(Relation.BELOW if lower[row] else Relation.ABOVE, read_limit(read[row]))
        except DataError as error:
            raise DataError(f"observation {row + 1} is flagged, but {error}", row) from None
    return read


def _flags(name: str, given: Any, rows: int) -> Array:
    entries = _entries(given)
    if _is_sequence(given) and len(entries) != rows:
        raise DataError(f"{name} has {len(entries)} flags for {rows} values. Give True or False for each.")
    flags = entries if isinstance(entries, np.ndarray) else [_plain(entry, row) for row, entry in enumerate(entries)]
    for row, flag in enumerate(flags):
        if flag not in (0, 1, None) and flag == flag:  # any text, "no" too, would pass for true
            remedy = f'Give True or False, as in {name}=(flags == "{"<" if name == "below" else ">"}").'
            raise DataError(f'observation {row + 1}: {name} is "{shorten(label_text(flag))}". {remedy}', row)
    return np.broadcast_to(np.array(flags, float) == 1, rows)


def read_covariate(name: str, value: Any, rows: int, needed: Numbers = True) -> Value:
    """A covariate, with one entry for each row. It must not be masked on the rows that are `needed`."""
    if isinstance(value, Labels):
        return value
    entries = _entries(value)
    column = entries if isinstance(entries, np.ndarray) else pack(_plain(e, row) for row, e in enumerate(entries))
    if not _is_sequence(value):
        column = column[np.zeros(rows, int)]
    if len(column) != rows:
        raise DataError(f'the covariate "{name}" has {len(column)} values for {rows} observations. Give one for each.')
    if not isinstance(entries, np.ndarray):
        masked = value.mask if isinstance(value, np.ma.MaskedArray) else list(map(np.ma.is_masked, entries))
        for row in np.flatnonzero(np.logical_and(masked, needed)).tolist():
            where = f"observation {row + 1}: " * (rows > 1)
            raise DataError(f'{where}the covariate "{name}" is masked, but a value is needed. Fill it in.', row)
    return column
