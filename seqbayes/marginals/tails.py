"""Small probabilities on a lattice, which are right in proportion to their size or else come with a warning.

A lattice is placed for the body of a distribution. So a small probability is first checked: that its lines agree, and
that the event has little mass beyond the cells or between them. If that fails, a density that can be evaluated anywhere
places a lattice for the event itself.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.errors import AccuracyWarning, Answer
from seqbayes.expr import Call, Constant, Expr, Scope, call, evaluate_numbers
from seqbayes.likelihoods import Likelihood, above, at_most
from seqbayes.marginals import integrals
from seqbayes.marginals.densities import LatticeDensity
from seqbayes.marginals.derived import Derived
from seqbayes.marginals.points import of_points
from seqbayes.marginals.predictive import Predictive
from seqbayes.marginals.thresholds import LEAST_SHARE, QUANTILE_ACCURACY, SMALL, TAIL_SHARE, TINY
from seqbayes.marginals.univariate import Delegating, Univariate
from seqbayes.numerics.roots import find_root

UNSURE = (
    "a probability or a quantile this far out could not be confirmed, and may be far off in proportion to its size. "
    "Ask for a less extreme one, or compare with Particle."
)


def _is_sure(joint: LatticeDensity, chance: Callable[[Scope], Numbers], p: float, error: float, share: float) -> bool:
    """Whether `p`, the mean of a chance, is right to this share of itself, or is too small for that to matter."""
    allowed = max(share * p, TINY - p)
    return error <= allowed and error + joint.lacks(chance, allowed - error) <= allowed


def stepwise(joint: LatticeDensity, expr: Expr) -> Univariate:
    """As `integrals.stepwise`, with each small chance confirmed."""
    steps = integrals.chances_of_steps(joint, expr)
    chances, warnings = steps.chances.copy(), list(steps.warnings)
    for k in np.flatnonzero(steps.chances < SMALL):
        event = integrals.event_of(expr, steps.labels.levels[k])
        chances[k], found = _of_event(joint, event, TAIL_SHARE, (steps.chances[k], steps.errors[k]))
        warnings += found
    chances[chances.argmax()] += 1 - chances.sum()
    return of_points(steps.labels, chances, True).with_warnings(warnings)


def _on_lines(joint: LatticeDensity, event: Expr, share: float) -> tuple[float, float]:
    steps = integrals.chances_of_steps(joint, event, share, rare=True)
    return steps.chances[1], math.inf if steps.warnings else steps.errors[1]


def _alternatives(event: Expr) -> Iterator[Expr]:
    """Events that exclude each other, and together are this one."""
    match event:
        case Call("or", (a, b)):
            yield from _alternatives(a)
            yield from (call("and", each, call("not", a)) for each in _alternatives(b))
        case Call("not", (Call("not", (inner,)),)):
            yield from _alternatives(inner)
        case Call("not", (Call("and", (a, b)),)):
            yield from _alternatives(call("or", call("not", a), call("not", b)))
        case Call("<" | "<=", (Call("min", parts), limit)) | Call(">" | ">=", (Call("max", parts), limit)):
            each_part = (call(event.function, part, limit) for part in parts)
            yield from _alternatives(functools.reduce(functools.partial(call, "or"), each_part))
        case _:
            yield event


def _of_event(joint: LatticeDensity, event: Expr, share: float, first: tuple[float, float] | None = None) -> Answer:
    """The probability of a condition. `first` is what the lines over this density gave, with its error."""
    if len(parts := list(_alternatives(event))) > 1:  # so that each can have a lattice of its own
        answers = [_of_event(joint, part, share) for part in parts]
        return Answer(sum(each.value for each in answers), [found for each in answers for found in each.warnings])
    holds = functools.partial(evaluate_numbers, event)
    p, error = first or _on_lines(joint, event, share)
    if _is_sure(joint, holds, p, error, share):
        return Answer(p)
    for focused, weight in joint.focused_on(event):
        if weight < TINY:
            return Answer(min(p, weight))
        if focused is not None:
            q, error = _on_lines(focused, event, share)
            if q and _is_sure(focused, holds, q, error, share):
                return Answer(weight * q)
    return Answer(p, [AccuracyWarning(UNSURE)])


def of_observation(joint: LatticeDensity, likelihood: Likelihood, p: float, share: float = TAIL_SHARE) -> Answer:
    """The probability of an observation, which the lattice gave as `p`. It is what that would add to the evidence."""
    if _is_sure(joint, functools.partial(_chance_of, likelihood), p, 0.0, share):
        return Answer(p)
    evidence = joint.evidence(likelihood)
    return Answer(p, [AccuracyWarning(UNSURE)]) if evidence is None else Answer(evidence)


def _chance_of(likelihood: Likelihood, scope: Scope) -> Array:
    return np.exp(likelihood.log_value(scope, or_nan=True))


class Confirmed(Delegating):
    """A marginal whose small tails, and the quantiles that they place, are confirmed."""

    def __init__(self, inner: Derived | Predictive, joint: LatticeDensity, quantity: Expr | Distribution) -> None:
        super().__init__(inner)
        self._joint, self._quantity = joint, quantity

    def _small_tail(self, x: float, p: float, share: float, *, upper: bool) -> float:
        """One tail, given what the inner marginal made of it."""
        low, high = self.support()
        if x >= high if upper else x < low:
            return p
        if isinstance(self._quantity, Distribution):
            answer = of_observation(self._joint, self._quantity.observe((above if upper else at_most)(x)), p, share)
        else:
            # The inner marginal only interpolates the quantity, and a steep tail magnifies what that misses.
            answer = _of_event(self._joint, call(">" if upper else "<=", self._quantity, Constant(x)), share)
        self.warnings += answer.warnings
        return answer.value

    def tail(self, x: Array, *, upper: bool) -> Array:
        tails = self._inner.tail(x, upper=upper)
        for side, small in (upper, tails < SMALL), (not upper, tails > 1 - SMALL):
            if not len(rows := np.flatnonzero(small & np.isfinite(x))):
                continue
            rough = tails[rows] if side == upper else self._inner.tail(x[rows], upper=side)
            for k in np.argsort(x[rows] if side else -x[rows]):
                before = len(self.warnings)
                p = self._small_tail(x[rows[k]], rough[k], TAIL_SHARE, upper=side)
                tails[rows[k]] = p if side == upper else 1 - p
                if p < TINY and len(self.warnings) == before:  # then so is every tail further out
                    break
        return tails

    def pmf(self, x: Any) -> Numbers:
        chances = np.array(super().pmf(x))
        for k in np.flatnonzero(chances < SMALL):
            assert isinstance(self._quantity, Distribution)
            value, (low, high) = np.asarray(x, float).flat[k], self.support()
            if value.is_integer() and low <= value <= high:
                chances.flat[k], found = of_observation(self._joint, self._quantity.observe(value), chances.flat[k])
                self.warnings += found
        return chances if chances.ndim else float(chances)

    def check_levels(self, levels: Array) -> None:
        self._inner.check_levels(levels[np.minimum(levels, 1 - levels) < TINY])

    def quantile(self, p: Array) -> Array:
        values, tails = self._inner.quantile(p), np.minimum(p, 1 - p)
        for k in np.flatnonzero((tails >= TINY) & (tails < SMALL) & np.isfinite(values)):
            values[k] = self._small_quantile(values[k], tails[k], upper=p[k] > 0.5)
        return values

    @quiet
    def _small_quantile(self, x: float, level: float, *, upper: bool) -> float:
        """The inner marginal's `x` if the tail there is right, or else a root of the confirmed tails."""
        sketch = self.sketch()
        step = 1.0 if self.whole else QUANTILE_ACCURACY * max(sketch[53] - sketch[10], abs(x - sketch[32]) / 3) / 2
        places = np.array([x - step, x])
        rough = self._inner.tail(places, upper=upper)
        share = float(np.clip(np.ptp(rough) / level, LEAST_SHARE, TAIL_SHARE))

        def miss(places: Array, _: object = None) -> Array:
            pairs = zip(places, self._inner.tail(places, upper=upper), strict=True)
            tails = np.array([self._small_tail(at, p, share, upper=upper) for at, p in pairs])
            return np.asarray((special.ndtri(tails) - special.ndtri(level)) * (-1 if upper else 1))

        before = len(self.warnings)
        found = self._small_tail(x, rough[1], share, upper=upper)
        if abs(found - rough[1]) <= share * level or len(self.warnings) > before:
            return x
        # The second guess allows for how far off the inner marginal has proved to be.
        nearer = float(np.clip(level * rough[1] / found, level / 1000, 0.5))
        other = self._inner.quantile(np.array([1 - nearer if upper else nearer]))[0]
        ends = np.sort([x, other if other != x else x - step])
        near = share / (1 - special.ndtri(level))
        return float(
            find_root(miss, ends[:, None], miss(ends)[:, None], near=near, whole=self.whole, open_ends=True)[0]
        )
