"""What a posterior makes of each observation that it has seen: the numbers behind DIC, WAIC and leave-one-out.

Leaving an observation out divides the posterior by its likelihood `p`, so its density given the others is
`1 / E[1 / p]`. For most rows, reweighting the belief's own points gives that. A row with much influence leaves a
posterior that is wider than those points, and there the belief is updated by `1 / p`, which places them anew.
"""

import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from seqbayes.arrays import Array, log_sum_exp
from seqbayes.dist.base import Observed
from seqbayes.dist.normal import NormalLaw
from seqbayes.errors import ModelError
from seqbayes.expr import Scope, pack
from seqbayes.filters import planner
from seqbayes.filters.exact.chain.filter import ChainFilter
from seqbayes.filters.exact.conjugate.beta import BetaFilter
from seqbayes.filters.exact.conjugate.filter import ConjugateFilter
from seqbayes.filters.exact.conjugate.gamma import GammaFilter
from seqbayes.filters.exact.kalman.filter import KalmanFilter
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.nested.filter import Nested
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.protocol import MOST_UNKNOWNS, Filter
from seqbayes.likelihoods import Likelihood, Readings
from seqbayes.likelihoods.observations import CHECKSUM_MODULUS
from seqbayes.marginals.densities import on_faces
from seqbayes.marginals.mixtures import flatten, take

_BLOCK = 2**18
_DRAWS = 2**15
_ALWAYS_REFITTED = 12  # the most influential rows: without one of them, a mode far from every cell may come back
_HEAVY_FACE = 1e-6
_LEAST_SHARE = 0.3  # of the particles' effective number that reweighting may leave
_LARGEST_LOG = 1e11  # past this, dividing a likelihood out again leaves more rounding than answer

_UNSURE = "one observation has so much influence that loo could not be worked out well. Use waic, or add data."
_NARROWED = (
    "an observation rules some values of the unknowns out, so loo may be too low. Refit without each to be sure."
)
_IMPROPER = "without one of the observations the posterior is improper, so loo is undefined. Add data."
_MOVED = "criteria are for unknowns that stay still. Compare moving models by their log_evidence."
_SLACK = 1e-3  # for rounding, where a belief knows just what the observations say and no more
_DRAWN = "with so many unknowns these criteria come from random draws, and are rough. Use Particle."


@attrs.frozen(eq=False)
class Pointwise:
    """An entry for each row that holds observations. The scores are for one of them."""

    counts: Array
    mean: Array
    variance: Array
    """With `mean`, of the log likelihood."""
    log_fit: Array
    """The log of the mean likelihood."""
    log_left_out: Array
    warning: str | None


def pointwise(belief: Filter, likelihoods: Sequence[Likelihood], checksum: int) -> Pointwise:
    counts = np.concatenate([each.weights[each.weights > 0] for each in likelihoods])
    singles = [_single(each) for each in likelihoods]
    if _has_forgotten(belief, likelihoods, checksum):
        raise ModelError(f"this belief knows less than these observations say, as if it had moved: {_MOVED}")
    if isinstance(belief, KalmanFilter):
        readings = [each.as_readings(belief.unknowns) for each in singles]
        if all(each and each.fits.all() and each.sd.all() for each in readings):
            mean, variance, log_fit, log_left_out = np.hstack([_of_readings(belief, r) for r in readings if r])
            warning = _UNSURE if np.isnan(log_left_out).any() else None
            return Pointwise(counts, mean, variance, log_fit, log_left_out, warning)
    kind, is_still = belief.kind, isinstance(belief, Nested) and not belief.inner.past.has_moved
    if is_still or (isinstance(belief, KalmanFilter | ConjugateFilter) and len(belief.unknowns) <= MOST_UNKNOWNS):
        belief = planner.hand_over(belief, "these observations")
    scope, log_weights, faces = _points(belief)
    mean, variance, log_fit, log_left_out, at_faces, share = np.hstack([*_scores(singles, scope, log_weights, faces)])
    if not np.isfinite(mean).all():
        raise ModelError("this belief allows values that an observation rules out. Give the posterior after them all.")
    warning = _DRAWN if kind != "particle" and len(belief.unknowns) > MOST_UNKNOWNS else belief.warning
    if isinstance(belief, StillGrid | StillParticles):
        suspects = share < _LEAST_SHARE if isinstance(belief, StillParticles) else at_faces > _HEAVY_FACE
        suspects[np.argsort(-variance)[: _ALWAYS_REFITTED * isinstance(belief, StillGrid)]] = True
        firsts = np.cumsum([0, *map(len, singles)])
        for row in np.flatnonzero(suspects):
            part = np.searchsorted(firsts, row, side="right") - 1
            log_left_out[row], trouble = _left_out(belief, singles[part].take(np.array([row - firsts[part]])))
            warning = warning or trouble
    if _hides_values(belief, singles, scope, counts):
        warning = warning or _NARROWED
    return Pointwise(counts, mean, variance, log_fit, log_left_out, warning)


def saw_only(checksum: int, likelihoods: Sequence[Likelihood]) -> bool | None:
    """Whether the checksum is of these observations and no others; None if a function hides its values."""
    if not all(isinstance(each, Observed) for each in likelihoods):
        return None
    return sum(each.checksum() for each in likelihoods) % CHECKSUM_MODULUS == checksum


def _has_forgotten(belief: Filter, likelihoods: Sequence[Likelihood], checksum: int) -> bool:
    """A closed-form belief keeps no record of its moves. But dividing the observations out must leave a prior."""
    if isinstance(belief, KalmanFilter):
        size, root = len(belief.unknowns), belief.batch().roots[0]
        explained = np.zeros((size, size))  # the share of the belief's precision that the readings account for
        for readings in filter(None, (each.as_readings(belief.unknowns) for each in likelihoods)):
            rows = readings.fits & ~np.isnan(readings.value) & (readings.sd > 0)
            scaled = readings.slopes[rows] @ root / readings.sd[rows, None]
            explained += scaled.T @ scaled
        return bool(np.linalg.eigvalsh(explained)[-1] > 1 + _SLACK)
    if isinstance(belief, ChainFilter) and saw_only(checksum, likelihoods):
        logs = belief.batch().log_chances.ravel()
        states = {belief.unknowns[0]: pack(belief.labels)[logs > -np.inf]}
        log_prior = logs[logs > -np.inf] + belief.log_evidence - sum(each.log_value(states) for each in likelihoods)
        return bool(log_sum_exp(log_prior) > _SLACK)
    if isinstance(belief, BetaFilter | GammaFilter):
        shapes = filter(None, map(belief.rows, likelihoods))
        added = sum((np.array([u[fits].sum(), v[fits].sum()]) for fits, _, u, v in shapes), np.zeros(2))
        return bool((added > (1 + _SLACK) * np.array(belief.state[1:])).any())
    return False


def _single(likelihood: Likelihood) -> Likelihood:
    """The rows that hold observations, each standing for one."""
    if not isinstance(likelihood, Observed):
        return likelihood
    return likelihood.take(np.flatnonzero(likelihood.weights)).counting(None)


def _of_readings(belief: KalmanFilter, readings: Readings) -> Array:
    """The scores in closed form, for linear readings of normal unknowns."""
    batch, sd = belief.batch(), readings.sd
    residual = readings.value - readings.slopes @ batch.means[:, 0]
    leverage = np.square(readings.slopes @ batch.lower[..., 0]) @ batch.variances[:, 0] / np.square(sd)
    rest = np.where(leverage < 1 - 1e-10, 1 - leverage, np.nan)
    mean = NormalLaw(0.0, sd).log_pdf(residual) - leverage / 2
    log_fit = NormalLaw(0.0, sd * np.sqrt(1 + leverage)).log_pdf(residual)
    log_left_out = NormalLaw(0.0, sd / np.sqrt(rest)).log_pdf(residual / rest)
    variance, constant = leverage * (leverage / 2 + np.square(residual / sd)), readings.log_constant
    return np.array([mean + constant, variance, log_fit + constant, log_left_out + constant])


def _points(belief: Filter) -> tuple[Scope, Array, Array]:
    """Points that stand for the belief, their log weights, and which of them are on the face of a lattice."""
    scope: Scope
    faces = None
    if isinstance(belief, StillGrid):
        masses = belief.proper_masses("be scored")
        scope = flatten(masses.lattice.points, frozenset(belief.unknowns), masses.mass.shape)
        weights = masses.mass.ravel()
        faces = on_faces(masses.mass.shape).ravel()
    elif isinstance(belief, StillParticles | ChainFilter):
        scope, weights = belief.points()
    elif isinstance(belief, KalmanFilter):
        scope, weights = belief.sample(_DRAWS, np.random.default_rng(0)), np.ones(_DRAWS)
    else:
        raise ModelError(_MOVED)
    kept = weights > 0
    return take(scope, kept), np.log(weights[kept] / weights.sum()), (~kept if faces is None else faces)[kept]


def _scores(singles: Sequence[Likelihood], scope: Scope, log_weights: Array, faces: Array) -> Iterator[Array]:
    """A block of rows at a time: the four scores, and two signs of how well reweighting went."""
    weights, step = np.exp(log_weights), max(1, _BLOCK // len(log_weights))
    for single in singles:
        for start in range(0, len(single), step):
            logs = single.take(slice(start, start + step)).log_rows(scope)
            mean, log_inverse = logs @ weights, log_sum_exp(log_weights - logs, axis=1)
            left_out = np.exp(log_weights - logs - log_inverse[:, None])
            variance, log_fit = np.square(logs - mean[:, None]) @ weights, log_sum_exp(log_weights + logs, axis=1)
            share = weights @ weights / np.vecdot(left_out, left_out)
            yield np.array([mean, variance, log_fit, -log_inverse, left_out @ faces, share])


@attrs.frozen(eq=False)
class Without(Likelihood):
    """Takes one observation back out of a belief."""

    row: Likelihood

    def check(self, unknowns: tuple[str, ...]) -> None:
        self.row.check(unknowns)

    def log_rows(self, at: Scope) -> Array:
        logs = self.row.log_value(at, or_nan=True)[None]
        return np.where(logs > -_LARGEST_LOG, -logs, -np.inf)


def _left_out(belief: StillGrid | StillParticles, row: Likelihood) -> tuple[float, str | None]:
    """The log density of one row given the others, and any warning about it."""
    rest = belief.update(Without(row))
    if isinstance(rest, StillGrid) and rest.improper:
        return math.nan, _IMPROPER
    scope, log_weights, _ = _points(rest)
    was_cut_short = np.exp(log_weights) @ (row.log_value(scope) < -_LARGEST_LOG / 10) > _HEAVY_FACE
    return belief.log_integral - rest.log_integral, _UNSURE if was_cut_short or rest.warning else None


def _hides_values(belief: Filter, singles: Sequence[Likelihood], scope: Scope, counts: Array) -> bool:
    """Whether one observation alone may have made some values impossible, which no reweighting can bring back."""
    if isinstance(belief, ChainFilter):
        states = {belief.unknowns[0]: pack(belief.labels)}
        return bool((counts @ np.concatenate([np.isinf(each.log_rows(states)) for each in singles]) == 1).any())
    for each in singles:
        if isinstance(each, Observed) and not each.distribution.labels:
            covariates = take(each.covariates, slice(1))
            if any(np.min(end) < np.max(end) for end in each.distribution.bind({**scope, **covariates})[0].support()):
                return True
    return False
