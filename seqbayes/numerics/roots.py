"""Two searches over one variable: where a distribution function reaches a level, and where a function peaks."""

from collections.abc import Callable

import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.dist.law import midway

_NEAR = 1e-6  # from a score this near its target, one more secant is right to about the square of it
_TIE = 1e-13  # so that rounding cannot push a discrete quantile one step past an exact tie
_SECANT_STEPS = 8  # a smooth score needs fewer; after these, every other step is a bisection
_ZOOM = np.linspace(0, 1, 9)  # each round narrows the search to a quarter
_RIVAL_PEAKS = 3


@quiet
def invert(score: Callable[[Array], Array], targets: Array, known: tuple[Array, Array], *, whole: bool) -> Array:
    """The least `x` at which a rising score reaches each target, given the score at some sorted places.

    The score is the normal score of a distribution function. That is nearly straight, so secants converge quickly.
    """
    xs, scores = np.r_[-np.inf, known[0], np.inf], np.r_[-np.inf, np.maximum.accumulate(known[1]), np.inf]
    targets = targets - _TIE
    above = np.searchsorted(scores, targets)
    low, high = xs[above - 1], xs[above]
    nearest = np.clip(above, 2, len(xs) - 2)
    a, b, miss_a, miss_b = xs[nearest - 1], xs[nearest], scores[nearest - 1] - targets, scores[nearest] - targets
    answers, rows = np.empty(len(targets)), np.arange(len(targets))
    for step in range(200):
        x = b - miss_b * (b - a) / (miss_b - miss_a)
        if whole:
            x = np.clip(np.ceil(x), low + 1, high - 1)
        elif step == _SECANT_STEPS:  # a jump at a known place is found at once
            x = np.nextafter(high, low)
        trusted = (low < x) & (x < high) & (step <= _SECANT_STEPS or step % 2 == 0)
        x = np.where(trusted, x, _between(low, high, np.abs(b - a), whole=whole))
        miss = score(x) - targets[rows]
        low, high = np.where(miss < 0, x, low), np.where(miss < 0, high, x)
        hit = (np.abs(miss) < _NEAR) & (not whole)
        polished = x - miss * (x - b) / (miss - miss_b)
        answers[rows] = np.where(hit, np.where((low < polished) & (polished < high), polished, x), high)
        going = ~hit & (np.maximum(np.nextafter(low, high), low + whole) < high)
        if not going.any():
            break
        rows, low, high, a, b, miss_a, miss_b = (v[going] for v in (rows, low, high, b, x, miss_b, miss))
    return answers + 0.0


def _between(low: Array, high: Array, stride: Array, *, whole: bool) -> Array:
    """The next place to try when a secant is no help: a longer stride into the open, or else the middle."""
    x = np.where(np.isinf(high), low + 4 * stride, high - 4 * stride)
    x = np.where(np.isinf(high - low) & (low < x) & (x < high), x, midway(low, high))
    return np.asarray(np.clip(np.floor(x), low + 1, high - 1) if whole else x)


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
