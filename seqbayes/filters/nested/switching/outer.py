"""The particles as nested queries see them: points of the discrete unknowns, each with the number of its filter."""

from collections.abc import Callable, Collection

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist import Distribution
from seqbayes.expr import Scope
from seqbayes.filters.exact.kalman.filter import KalmanBatch
from seqbayes.filters.nested.inner import Filters, Inner, Points
from seqbayes.filters.nested.switching.particles import standard_error
from seqbayes.filters.nested.switching.thresholds import AGREED, DOUBTFUL_TAILS, ISLANDS
from seqbayes.filters.particle.bootstrap.filter import Bootstrap
from seqbayes.filters.particle.checks import Draws
from seqbayes.filters.particle.thresholds import VANISHING
from seqbayes.hidden import hidden_name
from seqbayes.marginals import Univariate

NUMBER = hidden_name("", 0)


@attrs.frozen(eq=False)
class Numbered(Inner):
    normals: KalmanBatch = attrs.field(kw_only=True)

    def at(self, points: Points, shortcut: Callable[[], Filters] | None = None) -> Filters:
        return Filters(self.normals.take(points.scope[NUMBER].astype(np.intp)), np.zeros(len(points)))


@attrs.frozen(eq=False)
class IslandDraws(Draws):
    """Their ancestors are their islands. A heavy one is no cause for doubt, since its weight is not due to chance."""

    doubtful: tuple[float, float] = 0.0, 0.0

    def resolve(self, terms: Array) -> bool:
        averages = ISLANDS * np.bincount(self.ancestors, self.weights * terms, ISLANDS)
        mean, (low, high) = float(averages.mean()), self.doubtful
        return not low <= mean < high and (mean < VANISHING or standard_error(averages) <= AGREED * mean)


@attrs.frozen(eq=False)
class Outer(Bootstrap):
    doubtful: tuple[float, float] | None = None
    """If they are smoothed, the probabilities that they cannot confirm."""

    def predictive(self, distribution: Distribution) -> Univariate:
        return Bootstrap.predictive(attrs.evolve(self, doubtful=self.doubtful and DOUBTFUL_TAILS), distribution)

    def _draws(self) -> Draws:
        islands = self.cloud.genealogy.ancestors[self.cloud.weights > 0]
        return IslandDraws(*self.points(), islands, doubtful=self.doubtful or (0.0, 0.0))

    def has_faint_state(self, names: Collection[str]) -> bool:
        """Every regime that is possible has particles."""
        return False

    def may_hide(self, names: Collection[str], chances: Array, terms_at: Callable[[Scope], Array]) -> Array:
        return np.zeros(1, bool)
