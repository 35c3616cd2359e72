"""Searches over one variable: where a function crosses zero, where a condition stops holding, and where a peak is.

The first two narrow many brackets at once. They bisect over the floats, of which there are fewer than 2**64, so they
end soon at any scale and need no absolute tolerance.
"""

import itertools
from collections.abc import Callable

import numpy as np

from seqbayes.arrays import Array, Numbers, quiet

_SECANT_STEPS = 8  # a smooth function needs fewer; after these, every other step is a bisection
_MOST_STEPS = 200
_CLOSE = 1e6  # secants converge so fast that the last two points are usually this many resolutions apart, or fewer
_ZOOM = np.linspace(0, 1, 9)  # each round narrows the search for a peak to a quarter
_RIVAL_PEAKS = 3


@quiet
def find_root(
    function: Callable[[Array, Array], Array],
    ends: Array,
    values: Array,
    *,
    resolution: float = 0.0,
    near: float = 0.0,
    whole: bool = False,
    open_ends: bool = False,
) -> Array:
    """Where each of many functions crosses zero, by secants that are safeguarded by bisection.

    `ends` has a row of low ends and a row of high ones, and `values` has the functions there. `function(x, which)`
    evaluates those that are still unsolved. With `open_ends` they all rise, and a root may lie beyond either end.

    A search stops at a bracket as narrow as `resolution`, or at a value as small as `near`. Failing both, it gives the
    first float, or the first `whole` number, at which the function has crossed.

    >>> find_root(lambda x, which: x * x - 2, np.array([[0.0], [2.0]]), np.array([[-2.0], [2.0]]))
    array([1.41421356])
    """
    (a, b), signs = ends, np.where(values[0] > values[1], -1.0, 1.0)
    (at_a, at_b), low, high = signs * values, a, b
    if open_ends:
        low = np.where(at_b < 0, b, np.where(at_a < 0, a, -np.inf))
        high = np.where(at_a >= 0, a, np.where(at_b >= 0, b, np.inf))
    # Keeping a margin from the ends makes the last step overshoot the root, which closes the bracket.
    resolution, margin, near = (1.0, 1.0, -1.0) if whole else (resolution, resolution / 2, near)
    roots, which, secant = np.empty(len(a)), np.arange(len(a)), b - at_b * (b - a) / (at_b - at_a)
    for step in itertools.count():
        if step == _SECANT_STEPS and not margin:  # in a search to the last float, this finds a jump at the high end
            secant = np.where(high < np.inf, np.nextafter(high, low), np.nan)
        elif step > _SECANT_STEPS and step % 2:
            secant = np.full(len(which), np.nan)
        x = np.minimum(np.maximum(np.ceil(secant) if whole else secant, low + margin), high - margin)
        if not (trusted := (low < x) & (x < high) & (np.abs(x - secant) <= 2 * margin)).all():
            x = np.where(trusted, x, _fallback(low, high, np.abs(b - a), resolution, whole=whole))
        a, at_a, b, at_b = b, at_b, x, signs * function(x, which)
        short, secant = at_b < 0, b - at_b * (b - a) / (at_b - at_a)
        low, high, hit = np.where(short, x, low), np.where(short, high, x), np.abs(at_b) <= near
        if margin and not whole and step < _SECANT_STEPS:  # a secant through two close points needs no trial
            hit |= (np.abs(secant - b) < margin) & (np.abs(b - a) < _CLOSE * margin)
        unsolved = ~hit & (low + resolution < high)
        if step > _SECANT_STEPS or not margin:  # the floats may run out first, but looking is slow
            unsolved &= (np.nextafter(low, high) < high) & (step < _MOST_STEPS)
        if len(rest := unsolved.nonzero()[0]) < len(which):
            roots[which] = high if whole else np.where((low < secant) & (secant < high), secant, np.where(hit, x, high))
        if not len(rest):
            break
        if len(rest) < len(which):
            which, signs, low, high = which[rest], signs[rest], low[rest], high[rest]
            a, b, at_b, secant = a[rest], b[rest], at_b[rest], secant[rest]
    return roots + 0.0


def _fallback(low: Array, high: Array, stride: Array, resolution: float, *, whole: bool) -> Array:
    """The next place to try when a secant is no help: a longer stride into the open, or else the middle."""
    width = high - low
    if (width < 2.0**64 * resolution).all():  # halving the width is then quicker than halving the floats
        return np.asarray(low + (width // 2 if whole else width / 2))
    x = np.where(np.isinf(high), low + 4 * stride, high - 4 * stride)
    x = np.where(np.isinf(width) & (low < x) & (x < high), x, _float(_part_way(_rank(low), _rank(high), 1, 2)))
    return np.asarray(np.clip(np.floor(x), low + 1, high - 1) if whole else x)


def find_edge(
    holds: Callable[[Array], Numbers], inside: Numbers, outside: Numbers, *, whole: bool = False, sections: int = 2
) -> tuple[Numbers, Numbers]:
    """The last float, or `whole` number, at which a condition holds on the way from inside to outside; and the next.

    A yes or a no gives no secant, so this only bisects. The ends are numbers or arrays, in either order. `holds` is
    given `sections - 1` places in each bracket, along a new first axis: ask for many where a call costs more than a
    place does.

    >>> [float(end) for end in find_edge(lambda x: x > 3, 10.0, -np.inf, sections=128)]
    [3.0000000000000004, 3.0]
    """
    ends = np.array(np.broadcast_arrays(inside, outside), float)
    first, last = ends.astype(np.int64) if whole else _rank(ends)
    number = (lambda ranks: np.asarray(ranks, float)) if whole else _float
    parts = np.arange(1, sections).reshape(-1, *[1] * np.ndim(first))
    while ((first + 1 < last) | (last + 1 < first)).any():
        places = _part_way(first, last, parts, sections)
        held = holds(number(places))
        if sections == 2:  # the same, and much quicker for many brackets
            first, last = np.where(held, places, first)[0], np.where(held, last, places)[0]
        else:
            first, last = _part_way(first, last, np.add.outer([0, 1], (held * parts).max(axis=0)), sections)
    return number(first)[()], number(last)[()]


def _rank(floats: Array) -> Array:
    """Integers that count the floats in order."""
    return _flip_negatives(np.asarray(floats, float).view(np.int64))


def _float(ranks: Array) -> Array:
    return _flip_negatives(ranks).view(float)


def _flip_negatives(bits: Array) -> Array:
    return np.asarray(bits ^ ((bits >> 63) & np.int64(2**63 - 1)))


def _part_way(first: Array, last: Array, part: Numbers, parts: int) -> Array:
    """The integer that is `part / parts` of the way between two, rounded up. Their difference might overflow."""
    a, b = first // parts, last // parts
    remainder = (last - b * parts) - (first - a * parts)
    return np.asarray(first + (b - a) * part + (remainder * part + parts - 1) // parts)


def peak(height: Callable[[Array], Array], places: Array, *, whole: bool = False, rounds: int = 8) -> float:
    """Where a function is highest, found by closing in on the best few of its peaks among some sorted places."""
    heights = np.r_[-np.inf, height(places), -np.inf]
    tops = np.flatnonzero((heights[1:-1] >= heights[:-2]) & (heights[1:-1] >= heights[2:]))
    tops = tops[np.argsort(-heights[1:-1][tops], kind="stable")[:_RIVAL_PEAKS]]
    best, record, rows = places[tops], heights[1:-1][tops], np.arange(len(tops))
    low, high = places[np.maximum(tops - 1, 0)], places[np.minimum(tops + 1, len(places) - 1)]
    for _ in range(rounds):
        tried = low[:, None] + (high - low)[:, None] * _ZOOM
        tried = np.round(tried) if whole else tried
        found = height(tried.ravel()).reshape(tried.shape)
        top = found.argmax(axis=1)
        best, record = np.where(found[rows, top] > record, tried[rows, top], best), np.fmax(record, found[rows, top])
        step = (high - low) * _ZOOM[1]
        if whole and step.max() <= 1:
            break
        low, high = np.maximum(best - step, low), np.minimum(best + step, high)
    return float(best[record.argmax()])
