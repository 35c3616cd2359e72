"""A condition as the margins of its comparisons, which say how near it is to holding where it does not."""

import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.expr import Call, Expr, Scope, call, evaluate_numbers
from seqbayes.marginals.densities import Density
from seqbayes.marginals.thresholds import HIDING_PARTS, LEAST_HIDING_WIDTH, MOST_SEGMENTS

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
def hidden_mass(joint: Density, event: Expr, unmet: Array) -> float:
    """The most mass that an event can have in the cells where no line met it.

    It can hide there only around a peak of its margin, in cells that are near enough to holding. Those are divided, and
    their parts again, and what is still near enough then is counted.
    """
    from scipy import ndimage

    margins, size = list(margins_of(event)), joint.mass.ndim
    if None in margins:
        return 0.0

    def read(points: Scope, shape: tuple[int, ...]) -> tuple[Numbers, Array]:
        values = [np.broadcast_to(evaluate_numbers(each, points), shape) for each in filter(None, margins)]
        nearness = joined(event, (each / _change(each, size) for each in values), np.minimum, np.maximum)
        return joined(event, iter(values), np.minimum, np.maximum), np.greater(nearness, -1)

    margin, near = read(joint.points, joint.mass.shape)
    near &= unmet & joint.live
    peaks = near.copy()
    for axis in range(size):
        rises = np.diff(margin, axis=axis, prepend=np.nan, append=np.nan)
        peaks &= (np.delete(rises, -1, axis) >= 0) & (np.delete(rises, 0, axis) <= 0)
    places, width = np.argwhere(ndimage.binary_propagation(peaks, np.ones([3] * size), near)).T, 1.0
    while 0 < places.shape[1] * HIDING_PARTS**size <= MOST_SEGMENTS and width > LEAST_HIDING_WIDTH:
        width /= HIDING_PARTS
        offsets = (np.indices([HIDING_PARTS] * size) - (HIDING_PARTS - 1) / 2) * width
        parts = places.reshape(size, -1, *[1] * size) + offsets[:, None]
        places = parts[:, read(joint.values(list(parts)), parts.shape[1:])[1]]
    return float(np.exp(joint.log_density(list(places))).sum() * width**size) if places.size else 0.0


def _change(values: Array, size: int) -> Array:
    """About the most that a function changes within a cell of each cell, along the last few axes."""
    total = np.zeros(values.shape)
    for axis in range(-size, 0):
        steps = np.abs(np.diff(values, axis=axis, prepend=np.nan, append=np.nan))
        total += np.fmax(np.delete(steps, 0, axis), np.delete(steps, -1, axis))
    return total
