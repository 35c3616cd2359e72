"""A condition as the margins of its comparisons, which say how near it is to holding where it does not."""

import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.expr import Call, Expr, call, evaluate_numbers
from seqbayes.marginals.densities import Density

Join: TypeAlias = Callable[[Numbers, Numbers], Numbers]


def margins_of(condition: Expr, sense: bool = True) -> Iterator[Expr | None]:
    """For each comparison, what is positive where it helps the condition to have this truth; or else None."""
    match condition:
        case Call("not", (inner,)):
            yield from margins_of(inner, not sense)
        case Call("and" | "or", parts):
            for part in parts:
                yield from margins_of(part, sense)
        case Call("<" | "<=", (small, large)) | Call(">" | ">=", (large, small)):
            yield call("-", large, small) if sense else call("-", small, large)
        case _:
            yield None


def joined(condition: Expr, parts: Iterator[Numbers], both: Join, either: Join, sense: bool = True) -> Numbers:
    """A number for each comparison, in the order of `margins_of`, joined as the condition joins those."""
    match condition:
        case Call("not", (inner,)):
            return joined(inner, parts, both, either, not sense)
        case Call("and" | "or" as word, arguments):
            join = both if (word == "and") == sense else either
            return functools.reduce(join, [joined(each, parts, both, either, sense) for each in arguments])
    return next(parts)


@quiet
def hideouts(joint: Density, event: Expr) -> Array:
    """The cells beside which a region of an event may be small enough to lie between lines.

    At each, the event comes nearest to holding, and near enough to hold within a cell.
    """
    margins = list(margins_of(event))
    if None in margins:
        return np.zeros(joint.mass.shape, bool)
    values = [np.broadcast_to(evaluate_numbers(each, joint.points), joint.mass.shape) for each in filter(None, margins)]
    nearness = joined(event, (each / _change(each) for each in values), np.minimum, np.maximum)
    suspect, margin = nearness > -1, joined(event, iter(values), np.minimum, np.maximum)
    for axis in range(suspect.ndim):
        rises = np.diff(margin, axis=axis)
        inner, wide = np.delete(rises, -1, axis) >= 0, [(k == axis,) * 2 for k in range(suspect.ndim)]
        suspect &= np.pad(inner & (np.delete(rises, 0, axis) <= 0), np.array(wide, int))
    return np.asarray(suspect)


def _change(values: Array) -> Array:
    """About the most that a function changes within a cell of each cell."""
    total = np.zeros(values.shape)
    for axis in range(values.ndim):
        steps = np.abs(np.diff(values, axis=axis, prepend=np.nan, append=np.nan))
        total += np.fmax(np.delete(steps, 0, axis), np.delete(steps, -1, axis))
    return total
