"""The next observation, given a lattice.

The sum over cells is accurate as long as the observation's law changes little from one cell to the next. Each answer
checks that it does. If not, a finer lattice is tried, and then lines that are cut finely wherever the law changes fast.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.law import Law
from seqbayes.errors import Answer
from seqbayes.expr import Scope
from seqbayes.marginals import integrals, thresholds
from seqbayes.marginals.densities import LatticeDensity
from seqbayes.marginals.derived import FAR_QUANTILE
from seqbayes.marginals.integrals import LineQuadrature, pool
from seqbayes.marginals.mixtures import Formula, MixedLaws, chances_by, flatten, take
from seqbayes.marginals.points import in_blocks
from seqbayes.marginals.segments import Segments
from seqbayes.marginals.thresholds import CERTAIN, LOGIT_STEP, QUANTILE_MARGIN, SMOOTH_RIPPLE
from seqbayes.numerics.lattice import EIGHTH_DIFFERENCE

_EIGHTH = EIGHTH_DIFFERENCE / 256  # passes a ripple from cell to cell, and little else


class Predictive(MixedLaws):
    def __init__(self, joint: LatticeDensity, distribution: Distribution, kept: Array) -> None:
        scope, mass = flatten(joint.points, distribution.names, joint.mass.shape), joint.mass.ravel()[kept]
        super().__init__(distribution, take(scope, kept), mass / mass.sum())
        self._joint = joint
        exprs, most = distribution.expressions, thresholds.MOST_PREDICTIVE_SEGMENTS
        self._quadrature = LineQuadrature(joint, exprs, self.warnings, self._centre, monotone=True, most=most)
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
    def _moments(self) -> tuple[Answer, Answer]:
        quadrature = LineQuadrature(self._joint, self._distribution.expressions, [], self._centre)
        return integrals.moments(quadrature, self._conditional)

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        scope = self._joint.draw(n, rng)
        valid = np.broadcast_to(self._distribution.bind(scope)[1], n)  # the cells, all valid, make up for the others
        kept = self._draws(take(scope, valid), int(valid.sum()), rng)
        return rng.permutation(np.r_[kept, super().sample(n - len(kept), rng)])

    def check_levels(self, levels: Array) -> None:
        tails = np.minimum(levels, 1 - levels)
        for level in levels[(tails > 0) & (tails < QUANTILE_MARGIN * self._joint.unseen)]:
            terms = self._cells.terms("cdf" if level < 0.5 else "sf", self.quantile(np.array([level])))[0]
            if QUANTILE_MARGIN * self._joint.beyond(terms * self._cells.weights) > min(level, 1 - level):
                return self.warn(FAR_QUANTILE)
        return None

    def _average(self, formula: Formula, x: Array) -> Array:
        answers = self._cells.average(formula, x)
        if (rough := np.isnan(answers)).any() and self._finer_cells:
            answers[rough] = self._finer_cells.average(formula, x[rough])
        for row in np.flatnonzero(np.isnan(answers)):
            answers[row] = self._quadrature.settle(functools.partial(self._along_lines, formula, x[row]))
        return answers

    @functools.cached_property
    def _finer_cells(self) -> "Cells | None":
        joint = self._joint
        fineness = 8 if joint.mass.ndim == 1 else 2
        if joint.mass.size * fineness**joint.mass.ndim > thresholds.MOST_FINER_CELLS:
            return None
        cells = np.indices([fineness * size for size in joint.mass.shape], float, sparse=True)
        index = [(i + 0.5) / fineness - 0.5 for i in cells]
        return Cells(self._distribution, joint.values(index), np.exp(joint.log_density(index)))

    @quiet
    def _along_lines(self, formula: Formula, x: float, level: int) -> tuple[float, float]:
        def log_odds(scope: Scope) -> Numbers:
            law, valid = self._distribution.bind(scope)
            return np.where(valid, special.logit(np.clip(law.cdf(x), CERTAIN, 1 - CERTAIN)), np.nan)

        def sums(segments: Segments) -> Array:
            law, valid = self._distribution.bind(self._joint.values(segments.index(segments.nodes)))
            weights = np.where(valid, segments.weights, 0.0)
            terms = np.where(weights > 0, weights * chances_by(formula, law, x), 0.0)
            return np.hstack([segments.by_group(part.sum(axis=0)) for part in (terms, weights)])

        segments, done = self._quadrature[level], []
        for _ in range(12):  # eight-fold splits, down to what floats can tell apart
            change = np.abs(np.diff(segments.read(log_odds, segments.ends), axis=0)[0])
            steep = change > LOGIT_STEP
            done.append(segments.take(~steep))
            segments = segments.take(steep).split(np.minimum(np.ceil(change[steep] / LOGIT_STEP), 8).astype(int))
            if not len(segments):
                break
        total = sums(segments := segments.joined(done))
        if total[:, 0].sum() < thresholds.SMALL * total[:, 1].sum() and (formula != "pdf" or self.discrete):
            total = sums(segments.for_tails())
        answer, deviation = (float(part[0]) for part in pool(total[:, :1], total[:, 1:]))
        if formula == "pdf":
            return answer, deviation if self.discrete else deviation * (np.ptp(self.sketch()[[16, 48]]) / 10)
        return answer, max(deviation, integrals.relative_disagreement(deviation, answer)) if level == 0 else deviation


class Cells:
    """A distribution's law on every cell of a lattice."""

    def __init__(self, distribution: Distribution, points: Scope, mass: Array) -> None:
        self._law, self._valid = distribution.bind(points)
        self.weights = np.where(self._valid, mass, 0.0)
        self.weights /= self.weights.sum()

    @quiet
    def terms(self, formula: Formula, x: Array) -> Array:
        terms = chances_by(formula, self._law, x.reshape(-1, *[1] * self.weights.ndim))
        terms = terms if np.all(self._valid) else np.where(self._valid, terms, 0.0)
        return np.broadcast_to(terms, (len(x), *self.weights.shape))

    @quiet
    def average(self, formula: Formula, x: Array) -> Array:
        """NaN where the terms ripple too much for their sum to be trusted."""

        def mean(terms: Array) -> Array:
            return np.asarray(terms.reshape(len(terms), self.weights.size) @ self.weights.ravel())

        def block(x: Array) -> Array:
            answers = mean(terms := self.terms(formula, x))
            smooth = is_smooth(formula, self._law, x, terms, answers, mean)
            return np.where(smooth | (answers == math.inf), answers, np.nan)

        return in_blocks(block, x, self.weights.size)


def is_smooth(
    formula: Formula, law: Law, x: Array, terms: Array, answers: Array, mean: Callable[[Array], Array]
) -> Array:
    """Whether a law's terms at each `x`, over a lattice's cells, ripple little enough to trust their mean."""
    from scipy import ndimage

    ripples = (ndimage.correlate1d(terms, _EIGHTH, axis, mode="nearest") for axis in range(1, terms.ndim))
    ripple = sum(mean(np.abs(each)) for each in ripples)
    if formula == "pdf":
        return np.asarray(ripple < 1e-3 * answers)
    smaller = np.minimum(answers, np.maximum(1 - answers, 1e-3))  # nearer to 1, the other tail is asked
    smooth: Array = ripple <= np.minimum(SMOOTH_RIPPLE, thresholds.RIPPLE_SHARE * smaller)
    if (vanished := answers == 0).any():
        smooth &= ~vanished | _stays_negligible(formula, law, x.reshape(-1, *[1] * (terms.ndim - 1)))
    return smooth


def _stays_negligible(formula: Formula, law: Law, x: Array) -> Array:
    """Terms that have all underflowed show no ripple. Their logs still show whether they could peak between cells."""
    logs = np.asarray(getattr(law, f"log_{formula}")(x))
    cells = tuple(range(1, logs.ndim))
    bends = sum(np.abs(np.diff(logs, 2, axis)).max(cells, initial=0) for axis in cells)
    low, high = law.support()
    outside = x <= np.min(low) if formula == "cdf" else x >= np.max(high)
    return np.asarray(outside.ravel() | (logs.max(cells) + bends < math.log(thresholds.TINY)))
