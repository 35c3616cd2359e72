"""The distribution of one quantity, as a filter gives it. The public `Marginal` wraps one.

A subclass gives two moments, the two tails, the density and a rough sketch. Quantiles, the mode and the estimate for
any loss follow from those.
"""

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers
from seqbayes.errors import AccuracyWarning, Answer, ModelError, UndefinedWarning, shorten
from seqbayes.marginals import thresholds
from seqbayes.marginals.losses import Huber, huber_estimate, least_loss
from seqbayes.marginals.thresholds import NEAR_SCORE, NEGLIGIBLE, OUTLINE_COUNTS, OUTLINE_TAIL, OUTLINE_TOLERANCE
from seqbayes.numerics.roots import find_root, peak

SKETCH_LEVELS = (np.arange(64) + 0.5) / 64


class Univariate(ABC):
    """An answer that may be inaccurate adds to `warnings`, and whoever asked for it takes them."""

    discrete = False
    whole = False
    """Whether every value is a whole number."""

    @functools.cached_property
    def warnings(self) -> list[AccuracyWarning]:
        """Those that its answers have called for, and that nobody has taken yet."""
        return []

    def warn(self, message: str | None) -> None:
        if message:
            self.warnings.append(AccuracyWarning(message))

    def take_warnings(self) -> list[AccuracyWarning]:
        taken = list({str(each): each for each in self.warnings}.values())
        self.warnings.clear()  # in place, since its integrators add to the same list
        return taken

    def with_warnings(self, found: Iterable[AccuracyWarning]) -> Self:
        self.warnings += found
        return self

    def sd(self) -> float:
        return math.sqrt(self.var())

    def cdf(self, x: Numbers) -> Numbers:
        return at_each(functools.partial(self.tail, upper=False), x, "the argument of cdf")

    def sf(self, x: Numbers) -> Numbers:
        """The probability of more than `x`, accurate where `1 - cdf(x)` would round to 0."""
        return at_each(functools.partial(self.tail, upper=True), x, "the limit")

    def between(self, low: float, high: float) -> float:
        """`P(low < X <= high)`"""
        return float(tail_difference(self.cdf, self.sf, low, high))

    def pmf(self, x: Any) -> Numbers:
        if not self.discrete:
            raise ModelError("this quantity is continuous, so no one value has a probability. Use pdf or cdf.")
        return at_each(self.density, x, "the argument of pmf")

    def truth(self) -> Answer:
        """The probability that a condition holds, if this is its distribution."""
        return Answer(float(self.pmf(1)), self.take_warnings())

    def describe(self) -> str:
        low, median, high = self.quantile(np.array([0.025, 0.5, 0.975]))
        return f"median={median:.6g}, 95% from {low:.6g} to {high:.6g}"

    # What a subclass supplies. Arrays have one dimension.

    @abstractmethod
    def mean(self) -> float: ...

    @abstractmethod
    def var(self) -> float: ...

    @abstractmethod
    def tail(self, x: Array, *, upper: bool) -> Array:
        """`P(X > x)` if `upper`, or else `P(X <= x)`."""

    @abstractmethod
    def density(self, x: Array) -> Array:
        """The density, or for a discrete quantity the probability."""

    @abstractmethod
    def support(self) -> tuple[float, float]: ...

    @abstractmethod
    def sketch(self) -> Array:
        """Roughly the quantiles at `SKETCH_LEVELS`, at little cost: where searches begin."""

    # What a subclass may know better.

    def check_levels(self, levels: Array) -> None:
        """Warn of quantiles that lie too far out to be trusted."""
        return

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        return self.quantile(rng.random(n))

    def chance(self, x: float) -> float:
        """The probability of exactly this value."""
        return float(self.density(np.array([x]))[0]) if self.discrete else 0.0

    def quantile(self, p: Array) -> Array:
        low, high = self.support()
        values, inside = np.where(p < 0.5, low, high), (p > 0) & (p < 1) & (low < high)
        if inside.any():
            values[inside] = self._invert(p[inside])
        return values

    def _invert(self, p: Array) -> Array:
        """Search on the normal score of the cdf. That is nearly straight, so secants converge quickly."""
        near = np.clip(p * len(SKETCH_LEVELS), 2, len(SKETCH_LEVELS) - 3).astype(int)
        starts, targets = np.unique(self.sketch()[np.r_[near - 2, near + 2]]), special.ndtri(p) - thresholds.SCORE_TIE
        starts, scores = np.r_[-np.inf, starts], np.r_[-np.inf, np.maximum.accumulate(self._score(starts))]
        pairs = np.clip(np.searchsorted(scores, targets), 2, len(starts) - 1) - np.array([[1], [0]])

        def miss(x: Array, which: Array) -> Array:
            return np.asarray(self._score(x) - targets[which])

        misses = scores[pairs] - targets
        return find_root(miss, starts[pairs], misses, near=NEAR_SCORE, whole=self.whole, open_ends=True)

    def mode(self) -> Any:
        return self._peak_among(self.quantile(np.array([NEGLIGIBLE, 1 - NEGLIGIBLE])))

    def _peak_among(self, places: Array) -> float:
        """The highest point of the density, sought from the sketch and these other places."""
        places = np.unique(np.r_[places, self.sketch()])
        return peak(self.density, places, whole=self.whole, rounds=30 if self.whole else 7)

    def least_loss(self, loss: Callable[[Any], Any]) -> float:
        values, weights, smooth = self.outline()
        if isinstance(loss, Huber):
            return huber_estimate(loss.delta, values, weights)
        return least_loss(loss, values, weights, self.warnings, smooth=smooth)

    def outline(self) -> tuple[Array, Array, bool]:
        """Sorted values with their probabilities, and whether they stand for a continuum."""
        from scipy.interpolate import PchipInterpolator

        low, high = self.quantile(np.array([OUTLINE_TAIL, 1 - OUTLINE_TAIL]))
        if low == high:
            return np.array([low]), np.ones(1), False
        if self.whole and np.ptp(self.sketch()) < OUTLINE_COUNTS:
            # Every count in the body; further out, one count stands for each short run of them.
            middle, reach = np.round(self.sketch()[32]), np.geomspace(OUTLINE_COUNTS, high - low + OUTLINE_COUNTS, 1000)
            steps = np.r_[np.arange(OUTLINE_COUNTS), np.round(reach)]
            edges = np.unique(np.clip(np.r_[middle - steps, middle + steps], low - 1, high))
            return np.ceil((edges[1:] + edges[:-1]) / 2), np.maximum(-np.diff(self.tail(edges, upper=True)), 0), False

        def score(x: Array) -> Array:
            return self._score(x).clip(special.ndtri(OUTLINE_TAIL), -special.ndtri(OUTLINE_TAIL))

        knots = np.unique(np.r_[low - 1e-9 * (high - low), low, self.sketch()[1::4], high])
        scores, unsettled = score(knots), np.arange(len(knots) - 1)
        for _ in range(40):  # halve each interval until the curve through the knots predicts its middle
            middles = (knots[unsettled] + knots[unsettled + 1]) / 2
            found, predicted = score(middles), PchipInterpolator(knots, scores)(middles)
            misplaced = np.abs(special.ndtr(found) - special.ndtr(predicted))
            wrong = (misplaced > OUTLINE_TOLERANCE) | (np.abs(found - predicted) > 0.01)
            knots, order = np.unique(np.r_[knots, middles], return_index=True)
            scores, at = np.r_[scores, found][order], np.searchsorted(knots, middles[wrong])
            unsettled = np.unique(np.clip(np.r_[at - 1, at], 0, len(knots) - 2))
            if not 0 < len(unsettled) < 500:
                break
        edges = np.interp(np.arange(64 * len(knots) - 63) / 64, np.arange(len(knots)), knots)
        weights = np.maximum(np.diff(special.ndtr(PchipInterpolator(knots, scores)(edges))), 0)
        return (edges[1:] + edges[:-1]) / 2, weights / weights.sum(), True

    def _score(self, x: Array) -> Array:
        """The standard normal value with the same tail as `x`."""
        below = self.tail(x, upper=False)
        scores = special.ndtri(below)
        if (far := below > 0.999).any():
            scores[far] = -special.ndtri(self.tail(x[far], upper=True))
        return np.asarray(scores)


class Integrated(Univariate):
    """A marginal whose two moments are worked out once. Their warnings come with every answer that uses them."""

    @functools.cached_property
    @abstractmethod
    def _moments(self) -> tuple[Answer, Answer]: ...

    def mean(self) -> float:
        self.warnings += self._moments[0].warnings
        return self._moments[0].value

    def var(self) -> float:
        self.warnings += self._moments[1].warnings
        return self._moments[1].value


def tail_difference(
    cdf: Callable[[Numbers], Numbers], sf: Callable[[Numbers], Numbers], low: Numbers, high: Numbers
) -> Numbers:
    """From the nearer tail, so that a far interval is not a difference of two numbers that round to 1."""
    under = cdf(low)
    is_upper = np.greater(under, 0.5)
    from_below = 0.0 if is_upper.all() else cdf(high) - under
    from_above = sf(low) - sf(high) if is_upper.any() else 0.0
    return np.maximum(np.where(is_upper, from_above, from_below), 0)


def at_each(function: Callable[[Array], Array], given: Any, what: str) -> Numbers:
    """A function of a flat array, applied to a number or to an array of any shape."""
    try:
        values = np.asarray(math.nan if np.ma.is_masked(given) else given, float)
    except (TypeError, ValueError):
        values = np.array(math.nan)
    if np.isnan(values).any():
        raise ModelError(f"{what} is {shorten(repr(given))}. Give a number, or an array of numbers.")
    answers = function(values.ravel())
    return answers.reshape(values.shape) if values.ndim else float(answers[0])


class Undefined(Univariate):
    """Every answer is NaN, and comes with the reason."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _nan(self, *_: Any, **__: Any) -> float:
        self.warnings.append(UndefinedWarning(self._reason))
        return math.nan

    mean = var = mode = least_loss = _nan

    def density(self, x: Array) -> Array:
        return np.full(x.shape, self._nan())

    def quantile(self, p: Array) -> Array:
        return self.density(p)

    def tail(self, x: Array, *, upper: bool) -> Array:
        return self.density(x)

    def support(self) -> tuple[float, float]:
        return -math.inf, math.inf

    def sketch(self) -> Array:
        return self.density(SKETCH_LEVELS)

    def pmf(self, x: Any) -> Numbers:
        return np.full(np.shape(x), self._nan())[()]

    def describe(self) -> str:
        return f"undefined: {self._reason}"


def _of_inner(method: str) -> Any:
    return property(operator.attrgetter(f"_inner.{method}"))


class Delegating(Univariate):
    """Another marginal's answers, but for those that a subclass overrides."""

    def __init__(self, inner: Univariate) -> None:
        self._inner, self.discrete, self.whole = inner, inner.discrete, inner.whole

    mean = _of_inner("mean")
    var = _of_inner("var")
    tail = _of_inner("tail")
    density = _of_inner("density")
    chance = _of_inner("chance")
    quantile = _of_inner("quantile")
    check_levels = _of_inner("check_levels")
    mode = _of_inner("mode")
    sample = _of_inner("sample")
    support = _of_inner("support")
    sketch = _of_inner("sketch")
    outline = _of_inner("outline")

    def take_warnings(self) -> list[AccuracyWarning]:
        return super().take_warnings() + self._inner.take_warnings()


class Checking(Delegating):
    """The same for an inner marginal that checks the answers which users ask for, as those of particles do."""

    cdf, sf, pmf, between, describe = map(_of_inner, ("cdf", "sf", "pmf", "between", "describe"))


class MomentsFirst(Checking):
    """The moments of a marginal that is quick to make, and all else from a better one that is made if it is needed."""

    def __init__(self, quick: Univariate, make: Callable[[], Univariate]) -> None:
        self._quick, self._make, self.discrete, self.whole = quick, make, quick.discrete, quick.whole

    @functools.cached_property
    def _inner(self) -> Univariate:  # type: ignore[override]
        return self._make()

    def mean(self) -> float:
        return self._quick.mean()

    def var(self) -> float:
        return self._quick.var()

    def take_warnings(self) -> list[AccuracyWarning]:
        own = super().take_warnings() if "_inner" in vars(self) else Univariate.take_warnings(self)
        return own + self._quick.take_warnings()


class Heavy(Delegating):
    """A marginal whose tails are known to be too heavy for a variance, whatever its cells or its draws suggest."""

    def __init__(self, inner: Univariate, mean: float | None, var: float = math.inf) -> None:
        """`mean` is None if there is a finite one."""
        super().__init__(inner)
        self._infinite_mean, self._infinite_var = mean, var

    def mean(self) -> float:
        return self._inner.mean() if self._infinite_mean is None else self._infinite_mean

    def var(self) -> float:
        return self._infinite_var
