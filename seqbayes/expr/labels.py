"""Values that may be text: the states of a discrete unknown, or the cells of a column.

Labels match whatever their case and outer spaces, and those that read as numbers act as numbers.
"""

import functools
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers

Label: TypeAlias = float | str

Value: TypeAlias = Any
"""What an expression yields: numbers (a condition is 1 or 0, a blank is NaN), one text, or `Labels`."""

Scope: TypeAlias = Mapping[str, Value]
"""The values of names. Arrays broadcast against each other."""

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?")
_TRUTHS = {"true": 1.0, "false": 0.0}


def label_key(label: Any) -> Label:
    """The form in which equal labels are identical.

    >>> label_key(" Fire"), label_key("07"), label_key(True)
    ('fire', 7.0, 1.0)
    """
    if isinstance(label, (float, int, np.number, np.bool_)):
        return float(label)
    return _text_key(str(label))


@functools.lru_cache(maxsize=2**13)
def _text_key(label: str) -> Label:
    text = composed(label.strip().casefold())
    return float(text) if _NUMBER.fullmatch(text) else _TRUTHS.get(text, text)


def composed(text: str) -> str:
    """Text as a table gives it, with its accents composed and its spaces plain."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def label_text(label: Any) -> str:
    """A label as people write it: whole numbers have no decimal point."""
    return repr(float(label)).removesuffix(".0") if isinstance(label, float) else str(label)


@attrs.frozen(eq=False)
class Labels:
    """An array of labels, each held as its position in `levels`. Position -1 is a blank."""

    codes: Array
    levels: tuple[Label, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "Labels":
        return Labels(np.asarray(self.codes[index]), self.levels)

    def reshape(self, *shape: Any) -> "Labels":
        return Labels(self.codes.reshape(*shape), self.levels)

    def positions(self, among: Mapping[Label, int]) -> Array:
        """Where each label stands among the given keys, or -1."""
        return np.asarray(np.array([*(among.get(label_key(level), -1) for level in self.levels), -1])[self.codes])


def as_numbers(value: Value) -> Numbers:
    """The value as numbers; text is NaN."""
    if isinstance(value, Labels):
        return np.array([*map(as_numbers, value.levels), math.nan])[value.codes]
    if isinstance(value, str):
        key = label_key(value)
        return math.nan if isinstance(key, str) else key
    return value


def as_labels(value: Value) -> Labels:
    if isinstance(value, Labels):
        return value
    if isinstance(value, str):
        return Labels(np.array(0), (value,))
    numbers = np.asarray(value, float)
    blank = np.isnan(numbers)
    levels = np.unique(numbers[~blank])
    return Labels(np.where(blank, -1, np.searchsorted(levels, numbers)), tuple(levels.tolist()))


def pack(labels: Iterable[Any]) -> Value:
    """Labels as one array: of floats if they all read as numbers. None and NaN are blanks."""
    labels, positions = list(labels), dict[Any, int]()
    if set(map(type, labels)) <= {float}:
        return np.array(labels, float)
    codes = [-1 if label is None or label != label else positions.setdefault(label, len(positions)) for label in labels]
    packed = Labels(np.array(codes, int), tuple(p if isinstance(p, str) else label_key(p) for p in positions))
    return packed if any(isinstance(label_key(level), str) for level in packed.levels) else as_numbers(packed)


def spread(values: Numbers, shape: tuple[int, ...]) -> Array:
    """As `np.broadcast_to`, which is slow to start, even when there is nothing to repeat."""
    array = np.asarray(values)
    padded = (1,) * (len(shape) - array.ndim) + array.shape
    return array.reshape(shape) if padded == shape else np.broadcast_to(array, shape)


def pick(value: Value, shape: tuple[int, ...], index: Any) -> Label:
    """One element of a value, once that is broadcast to `shape`."""
    if isinstance(value, Labels):
        code = np.broadcast_to(value.codes, shape)[index]
        return math.nan if code < 0 else value.levels[code]
    return value if isinstance(value, str) else float(spread(value, shape)[index])
