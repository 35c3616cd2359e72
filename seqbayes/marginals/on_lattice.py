"""Every query that a belief answers, for a distribution on a lattice."""

import functools

import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.distribution import Family
from seqbayes.errors import AccuracyWarning
from seqbayes.expr import Expr, Scope, call
from seqbayes.marginals import integrals, tails
from seqbayes.marginals.densities import LatticeDensity
from seqbayes.marginals.derived import Derived
from seqbayes.marginals.laws import lacks_scatter, of_law
from seqbayes.marginals.mixtures import flatten, usable
from seqbayes.marginals.points import of_points
from seqbayes.marginals.predictive import Predictive
from seqbayes.marginals.thresholds import SETTLED, SMALL
from seqbayes.marginals.univariate import Univariate
from seqbayes.numerics.lattice import Masses

# A row of a timeline asks several things of one lattice, or of one for each rival model; none is kept for longer.
_interpolated = functools.lru_cache(maxsize=4)(LatticeDensity)


def _joint(masses: Masses | LatticeDensity) -> LatticeDensity:
    return _interpolated(masses) if isinstance(masses, Masses) else masses


def marginal(masses: Masses | LatticeDensity, expr: Expr) -> Univariate:
    joint = _joint(masses)
    if integrals.is_stepwise(expr):
        return (tails.stepwise if expr.names else integrals.stepwise)(joint, expr)
    return tails.Confirmed(Derived(joint, expr), joint, expr)


def predictive(masses: Masses | LatticeDensity, distribution: Distribution) -> Univariate:
    if not distribution.names:
        return of_law(distribution.law())
    joint = _joint(masses)
    kept, warnings = usable(
        distribution, flatten(joint.points, distribution.names, joint.mass.shape), joint.mass.ravel()
    )
    law = distribution.bind(joint.points)[0]
    if isinstance(law, TableLaw):
        chances = _chances(joint, distribution, warnings)
        for k in np.flatnonzero(chances < SMALL):
            chances[k], found = tails.of_observation(joint, distribution.observe(law.labels[k]), chances[k])
            warnings += found
        answer = of_points(law.values, chances, discrete=True)
    elif lacks_scatter(law) and isinstance(distribution, Family):
        given = distribution.parameters
        answer = marginal(masses, given["mean"] if "mean" in given else call("exp", given["log_mean"]))
    else:
        answer = tails.Confirmed(Predictive(joint, distribution, kept), joint, distribution)
    return answer.with_warnings(warnings)


def _chances(joint: LatticeDensity, distribution: Distribution, warnings: list[AccuracyWarning]) -> Array:
    """The mean probability of each label."""
    quadrature = integrals.LineQuadrature(joint, distribution.expressions, warnings, lambda scope: table(scope)[..., 0])

    def table(scope: Scope) -> Array:
        law, valid = distribution.bind(scope)
        assert isinstance(law, TableLaw)
        return np.where(np.expand_dims(valid, -1), law.chances, 0.0)

    def average(scope: Scope, weights: Array, groups: Array) -> tuple[Array, float]:
        terms = (weights[..., None] * table(scope)).reshape(weights.size, -1)
        sums = np.transpose([np.bincount(np.broadcast_to(groups, weights.shape).ravel(), column) for column in terms.T])
        chances, strays = integrals.pool(sums, sums.sum(axis=1, keepdims=True))
        return chances, max(strays.max(), integrals.relative_disagreement(strays, chances))

    def attempt(level: int) -> tuple[Array, float]:
        segments = integrals.straighten(quadrature, level, lambda scope: table(scope)[..., 0], for_mean=True)[0]
        segments = segments.for_tails() if chances.min() < SMALL else segments
        return average(joint.values(segments.index(segments.nodes)), segments.weights, segments.groups)

    chances, disagreement = average(joint.points, joint.mass, joint.classes)
    return quadrature.settle(attempt) if quadrature.needed or disagreement > SETTLED else chances


def sample(masses: Masses, n: int, rng: np.random.Generator) -> dict[str, Array]:
    return dict(_joint(masses).draw(n, rng))


@quiet
def log_density(masses: Masses, values: Scope) -> Numbers:
    """The log density at any values of the unknowns, in their own units; `-inf` off the lattice."""
    index = masses.lattice.index(values)
    logs = _joint(masses).surface(index)
    return np.where(logs > -np.inf, logs - masses.lattice.log_volume(index), -np.inf)
