"""Censored values: all that is known is that the value lay beyond a limit, or between two."""

import enum
import math
import re

import attrs

from seqbayes.errors import DataError, shorten
from seqbayes.expr import label_key, label_text


class Relation(enum.IntEnum):
    """How the true value stands to the recorded one. Table columns use the same codes."""

    EXACT = 0
    BELOW = 1
    AT_MOST = 2
    ABOVE = 3
    AT_LEAST = 4
    BETWEEN = 5


_SIGNS = {"<": Relation.BELOW, "<=": Relation.AT_MOST, ">": Relation.ABOVE, ">=": Relation.AT_LEAST}
_SIGNS |= {"≤": Relation.AT_MOST, "≥": Relation.AT_LEAST}
_WRITTEN = re.compile(r"\s*([<>]=?|[≤≥])(.*)", re.DOTALL)


@attrs.frozen(repr=False)
class Bound:
    relation: Relation
    limit: float
    upper: float = attrs.field(default=math.nan, eq=repr)  # as a number, NaN would make no two bounds equal

    def __repr__(self) -> str:
        limits = [self.limit, self.upper] if self.relation == Relation.BETWEEN else [self.limit]
        return f"{self.relation.name.lower()}({', '.join(map(label_text, limits))})"


def read_limit(value: object) -> float:
    number = label_key(value)
    if isinstance(number, str) or math.isnan(number):
        raise DataError(f'a bound needs a number as its limit, not "{shorten(value)}". Give the limit.')
    return number


def read_bound(text: str) -> Bound | None:
    """The bound that text such as "<5" spells, if it spells one."""
    match = _WRITTEN.fullmatch(text)
    return Bound(_SIGNS[match[1]], read_limit(match[2])) if match else None


def below(limit: float) -> Bound:
    """A value known only to be less than the limit, such as a non-detect."""
    return Bound(Relation.BELOW, read_limit(limit))


def at_most(limit: float) -> Bound:
    """A value known only to be the limit or less."""
    return Bound(Relation.AT_MOST, read_limit(limit))


def above(limit: float) -> Bound:
    """A value known only to be more than the limit, such as the life of a part that still works."""
    return Bound(Relation.ABOVE, read_limit(limit))


def at_least(limit: float) -> Bound:
    """A value known only to be the limit or more."""
    return Bound(Relation.AT_LEAST, read_limit(limit))


def between(low: float, high: float) -> Bound:
    """A value known only to lie from `low` to `high`, both included. Either may be infinite, or they may be equal."""
    bound = Bound(Relation.BETWEEN, read_limit(low), read_limit(high))
    if bound.limit > bound.upper:
        raise DataError(f"{bound} has its ends the wrong way round. Give the lower one first.")
    return bound
