"""Exact filters on still particles. The particles do not wear down, since their moves can take all the rows again."""

import functools
from collections.abc import Callable, Mapping
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.expr import Expr
from seqbayes.filters.nested.filter import Nested
from seqbayes.filters.nested.inner import Inner, Points
from seqbayes.filters.nested.likelihoods import Integrated
from seqbayes.filters.nested.smoothing import Hindsight
from seqbayes.filters.particle.checks import CheckedLaws
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.particle.tails import count_moments
from seqbayes.filters.protocol import USUAL, Filter, Record, Sampling
from seqbayes.likelihoods import Moments
from seqbayes.marginals.univariate import Checking, Univariate


@attrs.frozen(eq=False)
class NestedParticles(Nested[StillParticles]):
    kind, form = "particle", "nested-particles"

    @classmethod
    def start(cls, inner: Inner, log_evidence: float, sampling: Sampling) -> Self:
        outer = StillParticles.start(inner.split.outer_priors, sampling.particles, sampling.seed)
        drawn = outer.layout.scope(outer.rows) | dict.fromkeys(inner.split.inner, 0.0)
        for name in inner.split.inner:
            inner.split.priors[name].law(drawn)  # which refuses a parameter outside its domain
        outer = outer.update(Integrated(inner)) if inner.past.blocks else outer
        return cls(outer.going_on_from(log_evidence), inner)

    @property
    def ess(self) -> float:
        return self.outer.ess

    def points(self) -> tuple[Points, Array]:
        outer = self.outer
        rows = np.hstack([outer.cloud.without_dead().rows, *([outer.probes.rows] if outer.probes else [])])
        return Points(outer.layout.scope(rows)), outer.cloud.log_weights

    def _orders(self, residuals: Array, sds: Array, weights: Array) -> Array:
        if not self.outer.finite_moments:
            return np.full(len(sds), 2)
        return np.array([count_moments(each, weights, 0.0) for each in np.hypot(residuals, sds)])

    def _smoothed_rows(self, hindsight: Hindsight) -> tuple[Moments, Array]:
        points, _, log_weights = self._kept()
        alike = np.zeros(len(log_weights), int)
        moments, are_enough = hindsight.moments(points, np.exp(log_weights), alike, alike > 0)
        return moments, np.full(len(are_enough), not self.outer.finite_moments)

    def _as_particles(self, sampling: Sampling) -> StillParticles:
        return self.outer

    def marginal(self, quantity: Expr) -> Univariate:
        found = super().marginal(quantity)
        if not isinstance(found, CheckedLaws) or quantity.names.isdisjoint(self.split.inner):
            return found

        def drawn() -> Univariate:
            joint, own, _ = self._reduced(quantity)
            return joint.marginal(own)

        return _FarQuantiles(found, drawn)

    def holding(self, quantities: Mapping[str, Expr]) -> Filter:
        return self.as_particles(quantities, USUAL)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls._from_record(record, StillParticles)


class _FarQuantiles(Checking):
    """Particles search for a far quantile only of their own values. So the quantity is drawn, if one is asked for."""

    def __init__(self, inner: Univariate, drawn: Callable[[], Univariate]) -> None:
        super().__init__(inner)
        self._drawn, self._placing = functools.cache(drawn), inner

    def check_levels(self, levels: Array) -> None:
        self.warnings += self._inner.take_warnings()
        self._inner.check_levels(levels)
        self._placing = self._drawn() if self._inner.take_warnings() else self._inner
        if self._placing is not self._inner:
            self._placing.check_levels(levels)
            self.warnings += self._placing.take_warnings()

    def quantile(self, p: Array) -> Array:
        return self._placing.quantile(p)
