"""The estimate with the least expected loss, for losses that have no formula.

Both searches work on an outline of the distribution: many sorted values, each with its probability.
"""

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.errors import AccuracyWarning, ModelError, shorten
from seqbayes.marginals.thresholds import LOSS_MISSES, LOSS_TAIL
from seqbayes.numerics.roots import find_root, peak

_FAR_LOSS = "the expected loss comes from the farthest tails, and may be infinite. Use a loss that grows more slowly."


def _check_delta(_: object, __: object, delta: Any) -> None:
    if not (isinstance(delta, float | int | np.number) and 0 < delta < math.inf):
        raise ModelError(f"Huber's delta is {shorten(repr(delta))}. Give a finite number, more than 0.")


@attrs.frozen
class Huber:
    """A loss that is squared for a miss of up to `delta`, and grows in a straight line beyond.

    >>> float(Huber(1)(3))
    2.5
    """

    delta: float = attrs.field(validator=_check_delta)

    def __call__(self, miss: Any) -> Any:
        pull = np.clip(miss, -self.delta, self.delta)
        return pull * (miss - pull / 2)


@quiet
def huber_estimate(delta: float, values: Array, weights: Array) -> float:
    """Where the clipped misses balance."""

    def pull(estimates: Array, _: object = None) -> Array:
        return np.asarray(np.clip(estimates[..., None] - values, -delta, delta) @ weights)

    reach = np.abs(values[np.isfinite(values)]).max(initial=0) + delta
    ends = values[[0, -1], None].clip(-reach, reach)
    low, high = pulls = pull(ends)
    if low > 0 or high < 0:  # most of the probability is at an infinity
        return -math.inf if low > 0 else math.inf
    return float(find_root(pull, ends, pulls, resolution=1e-12 * delta)[0])


@quiet
def least_loss(
    loss: Callable[[Any], Any], values: Array, weights: Array, warnings: list[AccuracyWarning], *, smooth: bool
) -> float:
    """The estimate that minimises the expectation of `loss(estimate - value)`."""
    below = np.cumsum(weights) - weights / 2
    places = np.unique(values[np.minimum(np.searchsorted(below, np.linspace(0, 1, 65)), len(values) - 1)])
    width = values[-1] - values[0] or 1.0
    places = np.unique(np.r_[values[0] - width, places, values if len(values) < 200 else [], values[-1] + width])
    if smooth:
        # The misses stay put and the distribution slides over them, so a jump in the loss leaves the risk smooth.
        unit = np.diff(np.interp([0.45, 0.55], below, values))[0] or width * 1e-6
        edges = unit * np.sinh(np.linspace(-1, 1, LOSS_MISSES) * np.arcsinh(2 * width / unit))
        losses = _apply(loss, (edges[1:] + edges[:-1]) / 2)
        if losses.min() == losses.max():
            raise ModelError('the loss is the same for every miss, so no estimate is best. Use "hit-or-miss".')

    def risk(estimate: float) -> float:
        if smooth:
            return _expect(losses, -np.diff(np.interp(estimate - edges, values, below)))
        return _expect(_apply(loss, estimate - values), weights)

    best = peak(lambda estimates: -np.array([risk(e) for e in estimates]), places, rounds=14)
    if best in (places[0], places[-1]) or not math.isfinite(risk(best)):
        raise ModelError(
            "the expected loss has no minimum near the likely values. Give a loss that grows with the miss."
        )
    shares = weights * np.abs(_apply(loss, best - values))
    if smooth and shares[(below < LOSS_TAIL) | (below > 1 - LOSS_TAIL)].sum() > 1e-3 * shares.sum():
        warnings.append(AccuracyWarning(_FAR_LOSS))
    return best + 0.0


def _expect(losses: Array, weights: Array) -> float:
    return float(np.where(weights > 0, losses, 0.0) @ weights)


def _apply(loss: Callable[[Any], Any], misses: Array) -> Array:
    try:
        losses = np.asarray(loss(misses), float)
    except (TypeError, ValueError):  # written for one number at a time
        losses = np.empty(0)
    if losses.shape != misses.shape:
        try:
            losses = np.array([float(loss(miss)) for miss in misses.tolist()])
        except (TypeError, ValueError, ArithmeticError) as error:
            raise ModelError(f"the loss failed ({shorten(error)}). Give a function from a miss to a number.") from error
    if np.isnan(losses).any():
        raise ModelError(f"the loss is NaN for a miss of {misses[np.isnan(losses)][0]:.6g}. Define it for every miss.")
    return losses
