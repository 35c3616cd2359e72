"""The probability of a condition on the next observation, such as `strength < 38 or strength > 50`.

The limits in the condition cut the line into intervals, on each of which it is wholly true or wholly false.
"""

import itertools
from collections.abc import Callable
from typing import TypeAlias

import attrs
import numpy as np

from seqbayes.arrays import Numbers
from seqbayes.dist.law import Law
from seqbayes.expr import Expr, Label, Scope, evaluate_numbers
from seqbayes.filters.pooled.mixtures import Mixtures
from seqbayes.marginals import Univariate
from seqbayes.marginals.snapshots.base import Predictions
from seqbayes.scenario.language import parts
from seqbayes.scenario.reports import NEXT

_Probability: TypeAlias = Callable[..., Numbers]


@attrs.frozen
class Tails:
    """What is needed of the next observation's distribution, whether that is one marginal or an array of laws."""

    at_most: Callable[[Numbers], Numbers]
    above: Callable[[Numbers], Numbers]
    between: Callable[[Numbers, Numbers], Numbers]
    exactly: Callable[[Numbers], Numbers] | None
    """None if it is continuous."""

    @classmethod
    def of(cls, source: Law | Univariate | Predictions | Mixtures) -> "Tails":
        if not isinstance(source, Law):
            return cls(source.cdf, source.sf, source.between, source.pmf if source.discrete else None)
        exactly = source.pdf if source.discrete else None
        return cls(source.cdf, source.sf, lambda low, high: np.exp(source.log_between(low, high)), exactly)

    def below(self, y: Numbers) -> Numbers:
        return self.at_most(self._just_below(y))

    def inside(self, low: Numbers, high: Numbers) -> Numbers:
        return self.between(low, np.maximum(low, self._just_below(high)))

    def _just_below(self, y: Numbers) -> Numbers:
        return y if self.exactly is None else np.nextafter(y, -np.inf)


def chance(condition: Expr, tails: Tails, labels: tuple[Label, ...], scope: Scope) -> Numbers:
    def share(value: Numbers, probability: _Probability, *limits: Numbers) -> Numbers:
        holds = evaluate_numbers(condition, {**scope, NEXT.name: value})
        return holds * probability(*limits) if np.count_nonzero(holds) else 0.0

    if labels and tails.exactly:
        return sum(share(label, tails.exactly, label) for label in labels)
    others = [side for part in parts(condition) if NEXT in part.arguments for side in part.arguments if side != NEXT]
    sides = [evaluate_numbers(side, scope) for side in others]
    limits: Numbers = sides if len(sides) == 1 else np.sort(np.broadcast_arrays(*sides), axis=0)
    shares = [share(-np.inf, tails.below, limits[0]), share(np.inf, tails.above, limits[-1])]
    shares += [share((low + high) / 2, tails.inside, low, high) for low, high in itertools.pairwise(limits)]
    if tails.exactly:
        shares += [share(y, tails.exactly, y) * (i == 0 or y != limits[i - 1]) for i, y in enumerate(limits)]
    return sum(shares)
