"""A sample always has a mean and an sd, even when the distribution has none. This keeps track of which exist.

An unknown has two, one or none of those finite moments. They are counted only for an unknown whose prior lacks one, and
only until the data have cut its tails.
"""

import math
from collections.abc import Mapping

import numpy as np

from seqbayes.arrays import Array, Numbers, dot, quiet
from seqbayes.dist import Distribution
from seqbayes.expr import Call, Expr
from seqbayes.filters.particle.cloud import Cloud, Layout
from seqbayes.filters.particle.thresholds import HEAVINESS_LIMITS, LONG_KURTOSIS, TAIL_POINTS, TAIL_SHARE
from seqbayes.marginals.mixtures import MixedLaws
from seqbayes.marginals.points import Points


@quiet
def are_long(cloud: Cloud, layout: Layout) -> bool:
    """Whether some sd exists but rests on a long tail."""
    means, variances = cloud.moments()
    kurtoses = dot(np.square(np.square(cloud.rows - means[:, None]) / variances[:, None]), cloud.weights)
    return bool(np.any(layout.has_sd(len(kurtoses)) & (kurtoses > LONG_KURTOSIS)))


@quiet
def moments_of_priors(priors: Mapping[str, Distribution], layout: Layout, rows: Array) -> dict[str, int]:
    """The unknowns whose priors lack a moment, or may inherit that lack."""
    scope, weights = layout.scope(rows[:, :8]), np.full(rows.shape[1], 1 / rows.shape[1])
    counts: dict[str, int] = {}
    for (name, prior), row in zip(priors.items(), rows, strict=True):
        if not layout.is_discrete(name):
            law, _ = prior.bind(scope)
            count = 2 if np.isfinite(law.var()).all() else int(np.isfinite(law.mean()).all())
            if not prior.names.isdisjoint(counts):
                count = min(count, count_moments(row, weights))
            if count < 2:
                counts[name] = count
    return counts


@quiet
def count_moments(values: Array, weights: Array, centre: float | None = None) -> int:
    """By Hill's estimate from the values farthest from a centre, which is the median unless it is given."""
    if centre is None:
        centre = float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
    distances = np.abs(values - centre)
    share = min(0.25, max(TAIL_SHARE, TAIL_POINTS / len(values)))
    edge = np.quantile(distances, 1 - share, weights=weights, method="inverted_cdf")
    far = distances > edge
    heaviness = weights[far] @ np.log(distances[far] / edge) / weights[far].sum() if edge else 0.0
    return sum(not heaviness > limit for limit in HEAVINESS_LIMITS)


def revised(counts: Mapping[str, int], layout: Layout, rows: Array, weights: Array) -> dict[str, int]:
    found = {name: max(old, count_moments(rows[layout.names.index(name)], weights)) for name, old in counts.items()}
    return {name: count for name, count in found.items() if count < 2}


def may_have_pole(expr: Expr) -> bool:
    """Whether it divides by an unknown or takes a power of one, which can give heavy tails to any distribution."""
    if not isinstance(expr, Call):
        return False
    divisor = {"/": expr.arguments[1:], "**": expr.arguments[:1]}.get(expr.function, ())
    return any(part.names for part in divisor) or any(map(may_have_pole, expr.children))


def _moment_warning(order: int, values: Numbers, weights: Array, centre: float | None = None) -> str | None:
    """If the values, one for each particle, are so heavy-tailed that they may lack the moment of this order."""
    if not (np.ndim(values) and np.isfinite(values).all() and count_moments(values, weights, centre) < order):
        return None
    what = "mean" if order == 1 else "sd"
    return f"the {what} rests on a few far particles, and may be off or infinite. Use the median and an interval."


class TailCheckedPoints(Points):
    """Draws of a quantity that may lack a moment."""

    moments = 2
    """How many of the two it can have."""
    suspect = False
    """Whether to check those when they are asked for."""

    def mean(self) -> float:
        self.warn(_moment_warning(1, *self.given) if self.suspect else None)
        return super().mean() if self.moments else math.nan

    def var(self) -> float:
        self.warn(_moment_warning(2, *self.given) if self.suspect else None)
        return super().var() if self.moments == 2 else math.inf if self.moments else math.nan


class TailCheckedLaws(MixedLaws):
    """A law at each particle, likewise."""

    suspect = False

    @quiet
    def mean(self) -> float:
        self.warn(_moment_warning(1, self.law.mean(), self._weights) if self.suspect else None)
        return super().mean()

    @quiet
    def var(self) -> float:
        if self.suspect:
            self.warn(_moment_warning(2, np.hypot(self.law.mean() - super().mean(), self.law.sd()), self._weights, 0.0))
        return super().var()
