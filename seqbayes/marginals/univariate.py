"""The distribution of one quantity. This class checks what users pass in, and derives what a subclass leaves out.

A subclass gives two moments, the two tails, the density and a rough sketch. Quantiles, the mode and the estimate for
any loss follow from those.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers
from seqbayes.errors import ModelError, UndefinedWarning, shorten, suggest, warn
from seqbayes.marginals.losses import Huber, huber_estimate, least_loss
from seqbayes.numerics.roots import invert, peak

SKETCH_LEVELS = (np.arange(64) + 0.5) / 64
NEGLIGIBLE = 1e-6
"""A probability that can be left out without moving any answer by its stated accuracy."""

_OUTLINE_TAIL = 1e-12
_OUTLINE_TOLERANCE = 1e-5
_MOST_COUNTS = 500  # whole numbers that spread wider than this are outlined as if they were continuous


class Marginal(ABC):
    """The distribution of one quantity, in its own units. Get one from `belief.marginal` or `belief.predictive`."""

    _discrete = False
    _whole = False
    """Whether every value is a whole number."""

    def mean(self) -> float:
        return self._defined("mean", self._mean())

    def var(self) -> float:
        return self._defined("variance", self._var())

    def sd(self) -> float:
        return math.sqrt(self._defined("sd", self._var()))

    def median(self) -> float:
        return float(self.quantile(0.5))

    def mode(self) -> Any:
        """The value with the highest density, or the most probable one."""
        return self._mode()

    def quantile(self, p: Numbers) -> Numbers:
        """The least value with a probability of at least `p` at or below it."""
        levels = _read("the quantile's level", p)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise ModelError(f"the quantile's level is {shorten(p)}. Give a fraction from 0 to 1, such as 0.05.")
        self._check_levels(levels)
        return _shaped(self._quantile(levels.ravel()), levels)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The central interval that holds this much of the probability."""
        if not (isinstance(level, float | int | np.number) and 0 <= level <= 1):
            raise ModelError(f"the interval's level is {shorten(level)}. Give a fraction from 0 to 1, such as 0.95.")
        low, high = self.quantile([(1 - level) / 2, (1 + level) / 2])
        return float(low), float(high)

    def cdf(self, x: Numbers) -> Numbers:
        """The probability of `x` or less."""
        values = _read("the argument of cdf", x)
        return _shaped(self._tail(values.ravel(), upper=False), values)

    def pdf(self, x: Numbers) -> Numbers:
        """The density of a continuous quantity."""
        if self._discrete:
            raise ModelError("this quantity is discrete, so it has no density. Use pmf.")
        values = _read("the argument of pdf", x)
        return _shaped(self._density(values.ravel()), values)

    def pmf(self, x: Any) -> Numbers:
        """The probability of one value of a discrete quantity."""
        if not self._discrete:
            raise ModelError("this quantity is continuous, so no one value has a probability. Use pdf or cdf.")
        values = _read("the argument of pmf", x)
        return _shaped(self._density(values.ravel()), values)

    def estimate(self, loss: str | Callable[[Any], Any] = "squared") -> Any:
        """The number to report if a miss costs `loss(estimate - truth)`.

        "squared" gives the mean, "absolute" the median and "hit-or-miss" the mode. `Huber(delta)` lies between the
        first two. Any other function should take an array of misses.
        """
        named = {"squared": self.mean, "absolute": self.median, "hit-or-miss": self.mode}
        if isinstance(loss, str) and loss in named:
            return named[loss]()
        if not callable(loss) or loss is Huber:
            raise ModelError(
                f"{shorten(repr(loss))} is not a loss. {suggest(loss, named)} "
                "Or give sb.Huber(delta), or a function of estimate - truth."
            )
        return self._least_loss(loss)

    def __repr__(self) -> str:
        low, median, high = self._quantile(np.array([0.025, 0.5, 0.975]))
        return f"Marginal(median={median:.6g}, 95% from {low:.6g} to {high:.6g})"

    def _sf(self, x: Numbers) -> Numbers:
        """The probability of more than `x`, accurate where `1 - cdf(x)` would round to 0."""
        values = _read("the limit", x)
        return _shaped(self._tail(values.ravel(), upper=True), values)

    # What a subclass supplies. Arrays have one dimension.

    @abstractmethod
    def _mean(self) -> float: ...

    @abstractmethod
    def _var(self) -> float: ...

    @abstractmethod
    def _tail(self, x: Array, *, upper: bool) -> Array:
        """`P(X > x)` if `upper`, or else `P(X <= x)`."""

    @abstractmethod
    def _density(self, x: Array) -> Array:
        """The density, or for a discrete quantity the probability."""

    @abstractmethod
    def _support(self) -> tuple[float, float]: ...

    @abstractmethod
    def _sketch(self) -> Array:
        """Roughly the quantiles at `SKETCH_LEVELS`, at little cost: where searches begin."""

    # What a subclass may know better.

    def _check_levels(self, levels: Array) -> None:
        """Warn of quantiles that lie too far out to be trusted."""
        return

    def _chance(self, x: float) -> float:
        """The probability of exactly this value."""
        return float(self._density(np.array([x]))[0]) if self._discrete else 0.0

    def _quantile(self, p: Array) -> Array:
        low, high = self._support()
        values, inside = np.where(p < 0.5, low, high), (p > 0) & (p < 1) & (low < high)
        if inside.any():
            near = np.clip(p[inside] * len(SKETCH_LEVELS), 2, len(SKETCH_LEVELS) - 3).astype(int)
            starts = np.unique(self._sketch()[np.r_[near - 2, near + 2]])
            known = starts, self._score(starts)
            values[inside] = invert(self._score, special.ndtri(p[inside]), known, whole=self._whole)
        return values

    def _mode(self) -> Any:
        ends = self._quantile(np.array([NEGLIGIBLE, 1 - NEGLIGIBLE]))
        places = np.unique(np.r_[ends, self._sketch()])
        return peak(self._density, places, whole=self._whole, rounds=30 if self._whole else 7)

    def _least_loss(self, loss: Callable[[Any], Any]) -> float:
        values, weights, smooth = self._outline()
        if isinstance(loss, Huber):
            return huber_estimate(loss.delta, values, weights)
        return least_loss(loss, values, weights, smooth=smooth)

    def _outline(self) -> tuple[Array, Array, bool]:
        """Sorted values with their probabilities, and whether they stand for a continuum."""
        from scipy.interpolate import PchipInterpolator

        low, high = self._quantile(np.array([_OUTLINE_TAIL, 1 - _OUTLINE_TAIL]))
        if low == high:
            return np.array([low]), np.ones(1), False
        if self._whole and np.ptp(self._sketch()) < _MOST_COUNTS:
            # Every count in the body; further out, one count stands for each short run of them.
            middle, reach = np.round(self._sketch()[32]), np.geomspace(_MOST_COUNTS, high - low + _MOST_COUNTS, 1000)
            steps = np.r_[np.arange(_MOST_COUNTS), np.round(reach)]
            edges = np.unique(np.clip(np.r_[middle - steps, middle + steps], low - 1, high))
            return np.ceil((edges[1:] + edges[:-1]) / 2), np.maximum(-np.diff(self._tail(edges, upper=True)), 0), False

        def score(x: Array) -> Array:
            return self._score(x).clip(special.ndtri(_OUTLINE_TAIL), -special.ndtri(_OUTLINE_TAIL))

        knots = np.unique(np.r_[low - 1e-9 * (high - low), low, self._sketch()[1::4], high])
        scores, doubtful = score(knots), np.arange(len(knots) - 1)
        for _ in range(40):  # halve each interval until the curve through the knots foretells its middle
            middles = (knots[doubtful] + knots[doubtful + 1]) / 2
            found, foretold = score(middles), PchipInterpolator(knots, scores)(middles)
            wrong = (np.abs(special.ndtr(found) - special.ndtr(foretold)) > _OUTLINE_TOLERANCE) | (
                np.abs(found - foretold) > 0.01
            )
            knots, order = np.unique(np.r_[knots, middles], return_index=True)
            scores, at = np.r_[scores, found][order], np.searchsorted(knots, middles[wrong])
            doubtful = np.unique(np.clip(np.r_[at - 1, at], 0, len(knots) - 2))
            if not 0 < len(doubtful) < 500:
                break
        edges = np.interp(np.arange(64 * len(knots) - 63) / 64, np.arange(len(knots)), knots)
        weights = np.maximum(np.diff(special.ndtr(PchipInterpolator(knots, scores)(edges))), 0)
        return (edges[1:] + edges[:-1]) / 2, weights / weights.sum(), True

    def _score(self, x: Array) -> Array:
        """The standard normal value with the same tail as `x`."""
        below = self._tail(x, upper=False)
        scores = special.ndtri(below)
        if (far := below > 0.999).any():
            scores[far] = -special.ndtri(self._tail(x[far], upper=True))
        return np.asarray(scores)

    def _defined(self, what: str, value: float) -> float:
        if not math.isfinite(value):
            state = "does not exist" if math.isnan(value) else "is infinite"
            warn(f"the {what} {state}: the tails are too heavy. Use the median and an interval.", UndefinedWarning)
        return float(value)


def _read(what: str, given: Any) -> Array:
    try:
        values = np.asarray(given, float)
    except (TypeError, ValueError):
        values = np.array(math.nan)
    if np.isnan(values).any():
        raise ModelError(f"{what} is {shorten(repr(given))}. Give a number, or an array of numbers.")
    return values


def _shaped(answers: Array, like: Array) -> Numbers:
    return answers.reshape(like.shape) if like.ndim else float(answers[0])


class Undefined(Marginal):
    """Every answer is NaN, and comes with the reason."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _nan(self, *_: Any, **__: Any) -> float:
        warn(self._reason, UndefinedWarning)
        return math.nan

    _mean = _var = _mode = _least_loss = _nan

    def _density(self, x: Array) -> Array:
        return np.full(x.shape, self._nan())

    def _quantile(self, p: Array) -> Array:
        return self._density(p)

    def _tail(self, x: Array, *, upper: bool) -> Array:
        return self._density(x)

    def _support(self) -> tuple[float, float]:
        return -math.inf, math.inf

    def _sketch(self) -> Array:
        return self._density(SKETCH_LEVELS)

    def _defined(self, what: str, value: float) -> float:
        return value

    def pmf(self, x: Any) -> Numbers:
        return np.full(np.shape(x), self._nan())[()]

    def __repr__(self) -> str:
        return f"Marginal(undefined: {self._reason})"


def undefined(reason: str) -> Marginal:
    """The marginal of a quantity that has no distribution, as under an improper belief."""
    return Undefined(reason)
