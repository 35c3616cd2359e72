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
from seqbayes.beliefs.belief import Belief
from seqbayes.dist.normal import NormalLaw
from seqbayes.dist.observed import Observed
from seqbayes.errors import ModelError
from seqbayes.expr import Scope, pack
from seqbayes.filters.exact.chain import Categorical
from seqbayes.filters.exact.conjugate import Beta, Gamma
from seqbayes.filters.exact.conjugate.filter import Conjugate
from seqbayes.filters.exact.kalman import Gaussian
from seqbayes.filters.grid import Grid
from seqbayes.filters.grid.filter import MOST_UNKNOWNS
from seqbayes.filters.grid.still.filter import Still
from seqbayes.filters.particle import Particle
from seqbayes.likelihoods import Likelihood, Readings
from seqbayes.likelihoods.observations import CHECKSUM_MODULUS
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
    doubt: str | None


def pointwise(belief: Belief, likelihoods: Sequence[Likelihood]) -> Pointwise:
    counts = np.concatenate([each.weights[each.weights > 0] for each in likelihoods])
    singles = [_single(each) for each in likelihoods]
    if _has_forgotten(belief, likelihoods):
        raise ModelError(f"this belief knows less than these observations say, as if it had moved: {_MOVED}")
    if isinstance(belief, Gaussian):
        readings = [each.as_readings(belief.unknowns) for each in singles]
        if all(each and each.fits.all() and each.sd.all() for each in readings):
            mean, variance, log_fit, log_left_out = np.hstack([_of_readings(belief, r) for r in readings if r])
            doubt = _UNSURE if np.isnan(log_left_out).any() else None
            return Pointwise(counts, mean, variance, log_fit, log_left_out, doubt)
        belief = belief._as_grid("these observations") if len(belief.unknowns) <= MOST_UNKNOWNS else belief
    if isinstance(belief, Conjugate):
        belief = belief._as_grid()
    scope, log_weights, faces = _points(belief)
    mean, variance, log_fit, log_left_out, at_faces, share = np.hstack([*_scores(singles, scope, log_weights, faces)])
    if not np.isfinite(mean).all():
        raise ModelError("this belief allows values that an observation rules out. Give the posterior after them all.")
    doubt = _DRAWN if isinstance(belief, Gaussian) else belief.warning
    if isinstance(belief, Grid | Particle):
        suspects = share < _LEAST_SHARE if isinstance(belief, Particle) else at_faces > _HEAVY_FACE
        suspects[np.argsort(-variance)[: _ALWAYS_REFITTED * isinstance(belief, Grid)]] = True
        firsts = np.cumsum([0, *map(len, singles)])
        for row in np.flatnonzero(suspects):
            part = np.searchsorted(firsts, row, side="right") - 1
            log_left_out[row], trouble = _left_out(belief, singles[part].take(np.array([row - firsts[part]])))
            doubt = doubt or trouble
    if _hides_values(belief, singles, scope, counts):
        doubt = doubt or _NARROWED
    return Pointwise(counts, mean, variance, log_fit, log_left_out, doubt)


def saw_only(belief: Belief, likelihoods: Sequence[Likelihood]) -> bool | None:
    """Whether these are all the observations that it saw, and no others; None if a function hides its values."""
    if not all(isinstance(each, Observed) for each in likelihoods):
        return None
    return sum(each.checksum() for each in likelihoods) % CHECKSUM_MODULUS == belief._seen


def _has_forgotten(belief: Belief, likelihoods: Sequence[Likelihood]) -> bool:
    """A closed-form belief keeps no record of its moves. But dividing the observations out must leave a prior."""
    if isinstance(belief, Gaussian):
        size, root = len(belief.unknowns), belief._stack().roots[0]
        explained = np.zeros((size, size))  # the share of the belief's precision that the readings account for
        for readings in filter(None, (each.as_readings(belief.unknowns) for each in likelihoods)):
            rows = readings.fits & ~np.isnan(readings.value) & (readings.sd > 0)
            scaled = readings.slopes[rows] @ root / readings.sd[rows, None]
            explained += scaled.T @ scaled
        return bool(np.linalg.eigvalsh(explained)[-1] > 1 + _SLACK)
    if isinstance(belief, Categorical) and saw_only(belief, likelihoods):
        logs = belief._stack().log_chances.ravel()
        states = {belief.unknowns[0]: pack(belief._labels)[logs > -np.inf]}
        log_prior = logs[logs > -np.inf] + belief.log_evidence - sum(each.log_value(states) for each in likelihoods)
        return bool(log_sum_exp(log_prior) > _SLACK)
    if isinstance(belief, Beta | Gamma):
        shapes = filter(None, map(belief._rows, likelihoods))
        added = sum((np.array([u[fits].sum(), v[fits].sum()]) for fits, _, u, v in shapes), np.zeros(2))
        return bool((added > (1 + _SLACK) * np.array(belief._state[1:])).any())
    return False


def _single(likelihood: Likelihood) -> Likelihood:
    """The rows that hold observations, each standing for one."""
    if not isinstance(likelihood, Observed):
        return likelihood
    present = likelihood.take(np.flatnonzero(likelihood.weights))
    return attrs.evolve(present, observations=attrs.evolve(present.observations, counts=None))


def _of_readings(belief: Gaussian, readings: Readings) -> Array:
    """The scores in closed form, for linear readings of normal unknowns."""
    stack, sd = belief._stack(), readings.sd
    residual = readings.value - readings.slopes @ stack.means[:, 0]
    leverage = np.square(readings.slopes @ stack.lower[..., 0]) @ stack.variances[:, 0] / np.square(sd)
    rest = np.where(leverage < 1 - 1e-10, 1 - leverage, np.nan)
    mean = NormalLaw(0.0, sd).log_pdf(residual) - leverage / 2
    log_fit = NormalLaw(0.0, sd * np.sqrt(1 + leverage)).log_pdf(residual)
    log_left_out = NormalLaw(0.0, sd / np.sqrt(rest)).log_pdf(residual / rest)
    variance, constant = leverage * (leverage / 2 + np.square(residual / sd)), readings.log_constant
    return np.array([mean + constant, variance, log_fit + constant, log_left_out + constant])


def _points(belief: Belief) -> tuple[Scope, Array, Array]:
    """Points that stand for the belief, their log weights, and which of them are on the face of a lattice."""
    scope: Scope
    faces = None
    if isinstance(belief, Grid):
        if not isinstance(belief._engine, Still):
            raise ModelError(_MOVED)
        masses = belief._proper("be scored")
        scope = flatten(masses.lattice.points, frozenset(belief.unknowns), masses.mass.shape)
        weights = masses.mass.ravel()
        faces = np.pad(np.zeros(np.subtract(masses.mass.shape, 2), bool), 1, constant_values=True).ravel()
    elif isinstance(belief, Particle):
        if belief._source is None:
            raise ModelError(_MOVED)
        scope, weights = belief._weighted_scope()
    elif isinstance(belief, Categorical):
        scope, weights = belief._possible
    else:
        scope, weights = belief._sample(_DRAWS, np.random.default_rng(0)), np.ones(_DRAWS)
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


def _left_out(belief: Grid | Particle, row: Likelihood) -> tuple[float, str | None]:
    """The log density of one row given the others, and any doubt about it."""
    rest = belief._update(Without(row))
    if isinstance(rest, Grid) and rest._masses is None:
        return math.nan, _IMPROPER
    assert isinstance(rest, Grid | Particle)
    scope, log_weights, _ = _points(rest)
    was_cut_short = np.exp(log_weights) @ (row.log_value(scope) < -_LARGEST_LOG / 10) > _HEAVY_FACE
    return _log_total(belief) - _log_total(rest), _UNSURE if was_cut_short or rest.warning else None


def _log_total(belief: Grid | Particle) -> float:
    """The log evidence but for a constant, which improper priors have too."""
    if isinstance(belief, Particle):
        return belief._cloud.log_evidence
    assert isinstance(belief._engine, Still)
    return belief._engine.log_total


def _hides_values(belief: Belief, singles: Sequence[Likelihood], scope: Scope, counts: Array) -> bool:
    """Whether one observation alone may have made some values impossible, which no reweighting can bring back."""
    if isinstance(belief, Categorical):
        states = {belief.unknowns[0]: pack(belief._labels)}
        return bool((counts @ np.concatenate([np.isinf(each.log_rows(states)) for each in singles]) == 1).any())
    for each in singles:
        if isinstance(each, Observed) and not each.distribution.labels:
            covariates = take(each.covariates, slice(1))
            if any(np.min(end) < np.max(end) for end in each.distribution.bind({**scope, **covariates})[0].support()):
                return True
    return False
