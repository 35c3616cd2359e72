"""The next observation, given a lattice.

The sum over cells is accurate as long as the observation's law changes little from one cell to the next. Each answer
checks that it does. If not, a finer lattice is tried, and then lines that are cut finely wherever the law changes fast.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.law import Law
from seqbayes.expr import Scope
from seqbayes.marginals import integrals
from seqbayes.marginals.densities import LatticeDensity
from seqbayes.marginals.derived import FAR_QUANTILE, QUANTILE_MARGIN
from seqbayes.marginals.integrals import SETTLED, Cover, pool
from seqbayes.marginals.mixtures import MixedLaws, flatten, take
from seqbayes.marginals.points import in_blocks
from seqbayes.marginals.segments import Segments

Formula: TypeAlias = Callable[[Law, Numbers], Numbers]
"""The log of a tail or of the density, at a value."""

_EIGHTH = np.array([1, -8, 28, -56, 70, -56, 28, -8, 1]) / 256  # passes a ripple from cell to cell, and little else
_SMOOTH = 3e-4  # a ripple this large in a probability means an error of at most a third of it
_MOST_CELLS = 400_000
_MOST_SEGMENTS = 60_000  # fewer than for other queries, since each value is integrated afresh
_LOGIT_STEP = 1.5  # how much the log odds of a tail may change along one segment
_CERTAIN = 1e-8


class Predictive(MixedLaws):
    def __init__(self, joint: LatticeDensity, distribution: Distribution, kept: Array) -> None:
        scope, mass = flatten(joint.points, distribution.names, joint.mass.shape), joint.mass.ravel()[kept]
        super().__init__(distribution, take(scope, kept), mass / mass.sum())
        self._joint = joint
        self._cover = Cover(
            joint, distribution.expressions, self.warnings, self._centre, monotone=True, most=_MOST_SEGMENTS
        )
        self._cells = Cells(distribution, joint.points, joint.mass)

    @quiet
    def _centre(self, scope: Scope) -> Numbers:
        """Something that moves as the law does, in its bulk or in its scatter."""
        law, valid = self._distribution.bind(scope)
        return np.where(valid, law.mean() if law.discrete else law.from_normal(0.3), np.nan)

    @quiet
    def _conditional(self, scope: Scope) -> tuple[Numbers, Numbers]:
        law, valid = self._distribution.bind(scope)
        return np.where(valid, law.mean(), np.nan), np.where(valid, law.var(), 0.0)

    @functools.cached_property
    def _checked_moments(self) -> tuple[float, float, str | None, str | None]:
        return integrals.moments(
            Cover(self._joint, self._distribution.expressions, self.warnings, self._centre), self._conditional
        )

    def mean(self) -> float:
        self.warn(self._checked_moments[2])
        return self._checked_moments[0]

    def var(self) -> float:
        self.warn(self._checked_moments[3])
        return self._checked_moments[1]

    def tail(self, x: Array, *, upper: bool) -> Array:
        return np.minimum(self._mixed(_log_sf if upper else _log_cdf, x), 1)

    def density(self, x: Array) -> Array:
        return self._mixed(_log_pdf, x)

    def check_levels(self, levels: Array) -> None:
        tails = np.minimum(levels, 1 - levels)
        for level in levels[(tails > 0) & (tails < QUANTILE_MARGIN * self._joint.unseen)]:
            terms = self._cells.terms(_log_cdf if level < 0.5 else _log_sf, self.quantile(np.array([level])))[0]
            if QUANTILE_MARGIN * self._joint.beyond(terms * self._cells.weights) > min(level, 1 - level):
                return self.warn(FAR_QUANTILE)
        return None

    def _mixed(self, formula: Formula, x: Array) -> Array:
        answers = self._cells.average(formula, x)
        if (rough := np.isnan(answers)).any() and self._finer_cells:
            answers[rough] = self._finer_cells.average(formula, x[rough])
        for row in np.flatnonzero(np.isnan(answers)):
            answers[row] = self._cover.settle(functools.partial(self._along_lines, formula, x[row]))
        return answers

    @functools.cached_property
    def _finer_cells(self) -> "Cells | None":
        joint = self._joint
        fineness = 8 if joint.mass.ndim == 1 else 2
        if joint.mass.size * fineness**joint.mass.ndim > _MOST_CELLS:
            return None
        cells = np.indices([fineness * size for size in joint.mass.shape], float, sparse=True)
        index = [(i + 0.5) / fineness - 0.5 for i in cells]
        return Cells(self._distribution, joint.values(index), np.exp(joint.log_density(index)))

    @quiet
    def _along_lines(self, formula: Formula, x: float, level: int) -> tuple[float, float]:
        def log_odds(scope: Scope) -> Numbers:
            law, valid = self._distribution.bind(scope)
            return np.where(valid, special.logit(np.clip(np.exp(law.log_cdf(x)), _CERTAIN, 1 - _CERTAIN)), np.nan)

        def sums(segments: Segments) -> Array:
            law, valid = self._distribution.bind(self._joint.values(segments.index(segments.nodes)))
            weights = np.where(valid, segments.weights, 0.0)
            terms = np.where(weights > 0, weights * np.fmax(np.exp(formula(law, x)), 0), 0.0)
            return np.hstack([segments.by_group(part.sum(axis=0)) for part in (terms, weights)])

        segments, done = self._cover[level], []
        for _ in range(12):  # eight-fold splits, down to what floats can tell apart
            change = np.abs(np.diff(segments.read(log_odds, segments.ends), axis=0)[0])
            steep = change > _LOGIT_STEP
            done.append(segments.take(~steep))
            segments = segments.take(steep).split(np.minimum(np.ceil(change[steep] / _LOGIT_STEP), 8).astype(int))
            if not len(segments):
                break
        total = sums(segments.joined(done))
        answer, stray = (float(part[0]) for part in pool(total[:, :1], total[:, 1:]))
        if formula is _log_pdf and not self.discrete:
            stray *= np.ptp(self.sketch()[[16, 48]]) / 10
        return answer, max(
            stray, SETTLED * min(stray / (0.02 * answer + 1e-9), 2) * (formula is not _log_pdf and level == 0)
        )


class Cells:
    """A distribution's law on every cell of a lattice."""

    def __init__(self, distribution: Distribution, points: Scope, mass: Array) -> None:
        self._law, valid = distribution.bind(points)
        self._shape, self.weights = mass.shape, np.where(valid, mass, 0.0)
        self.weights /= self.weights.sum()
        self._valid = valid

    @quiet
    def terms(self, formula: Formula, x: Array) -> Array:
        terms = np.fmax(np.exp(formula(self._law, x.reshape(-1, *[1] * len(self._shape)))), 0)
        return np.broadcast_to(
            terms if np.all(self._valid) else np.where(self._valid, terms, 0.0), (len(x), *self._shape)
        )

    @quiet
    def average(self, formula: Formula, x: Array) -> Array:
        """NaN where the terms ripple too much for their sum to be trusted."""
        from scipy import ndimage

        def block(x: Array) -> Array:
            terms, weights = self.terms(formula, x), self.weights.ravel()
            answers = terms.reshape(len(x), len(weights)) @ weights
            ripples = (ndimage.correlate1d(terms, _EIGHTH, axis, mode="nearest") for axis in range(1, terms.ndim))
            ripple = sum(np.abs(each).reshape(len(x), len(weights)) @ weights for each in ripples)
            smooth = ripple < 1e-3 * answers if formula is _log_pdf else ripple <= np.minimum(_SMOOTH, 0.01 * answers)
            return np.where(smooth | (answers == math.inf), answers, np.nan)

        return in_blocks(block, x, self.weights.size)


def _log_cdf(law: Law, x: Numbers) -> Numbers:
    return law.log_cdf(x)


def _log_sf(law: Law, x: Numbers) -> Numbers:
    return law.log_sf(x)


def _log_pdf(law: Law, x: Numbers) -> Numbers:
    return law.log_pdf(x)
