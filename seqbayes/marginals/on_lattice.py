"""Every query that a belief answers, for a distribution on a lattice."""

import functools
import math

import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.distribution import Family
from seqbayes.errors import UndefinedWarning, shorten, warn
from seqbayes.expr import Constant, Expr, Scope, call
from seqbayes.marginals import integrals
from seqbayes.marginals.densities import LatticeField
from seqbayes.marginals.derived import of_expression
from seqbayes.marginals.laws import lacks_scatter, of_law
from seqbayes.marginals.mixtures import flatten, usable
from seqbayes.marginals.points import of_points
from seqbayes.marginals.predictive import Predictive
from seqbayes.marginals.univariate import Marginal
from seqbayes.numerics.lattice import Masses

# A row of a timeline asks several things of one lattice, or of one for each rival model; none is kept for longer.
_field = functools.lru_cache(maxsize=4)(LatticeField)


def marginal(masses: Masses, expr: Expr) -> Marginal:
    return of_expression(_field(masses), expr)


def prob(masses: Masses, condition: Expr) -> float:
    return float(marginal(masses, condition).pmf(1))


def predictive(masses: Masses, distribution: Distribution) -> Marginal:
    if not distribution.names:
        return of_law(distribution.law())
    field = _field(masses)
    kept = usable(distribution, flatten(field.points, distribution.names, field.mass.shape), field.mass.ravel())
    law = distribution.bind(field.points)[0]
    if isinstance(law, TableLaw):
        return of_points(law.values, _chances(field, distribution), discrete=True)
    if lacks_scatter(law) and isinstance(distribution, Family):
        given = distribution.parameters
        return marginal(masses, given["mean"] if "mean" in given else call("exp", given["log_mean"]))
    return Predictive(field, distribution, kept)


def _chances(field: LatticeField, distribution: Distribution) -> Array:
    """The mean probability of each label."""
    cover = integrals.Cover(field, distribution.expressions, lambda scope: table(scope)[..., 0])

    def table(scope: Scope) -> Array:
        law, valid = distribution.bind(scope)
        assert isinstance(law, TableLaw)
        return np.where(np.expand_dims(valid, -1), law.chances, 0.0)

    def average(scope: Scope, weights: Array, groups: Array) -> tuple[Array, float]:
        terms = (weights[..., None] * table(scope)).reshape(weights.size, -1)
        sums = np.transpose([np.bincount(np.broadcast_to(groups, weights.shape).ravel(), column) for column in terms.T])
        chances, strays = integrals.pool(sums, sums.sum(axis=1, keepdims=True))
        return chances, strays.max()

    def attempt(level: int) -> tuple[Array, float]:
        segments = integrals.straighten(cover[level], lambda scope: table(scope)[..., 0], for_mean=True)[0]
        return average(field.values(segments.index(segments.nodes)), segments.weights, segments.groups)

    chances, disagreement = average(field.points, field.mass, field.classes)
    return integrals.settle(len(cover), attempt) if cover.needed or disagreement > integrals.SETTLED else chances


def corr(masses: Masses, a: Expr, b: Expr) -> float:
    """From the variances of the sum and the difference, so that it is as accurate as they are."""
    scaled = []
    for quantity in a, b:
        if not 0 < (sd := math.sqrt(marginal(masses, quantity)._var())) < math.inf:
            warn(f'the sd of "{shorten(quantity)}" is {sd:g}, so it has no correlation.', UndefinedWarning)
            return math.nan
        scaled.append(call("/", quantity, Constant(sd)))
    together, apart = (marginal(masses, call(sign, *scaled))._var() for sign in "+-")
    return (together - apart) / (together + apart)


def sample(masses: Masses, n: int, rng: np.random.Generator) -> dict[str, Array]:
    return masses.lattice.values(list(_field(masses).surface.draw(n, rng)))


@quiet
def log_density(masses: Masses, values: Scope) -> Numbers:
    """The log density at any values of the unknowns, in their own units; `-inf` off the lattice."""
    index = masses.lattice.index(values)
    logs = _field(masses).surface(index)
    return np.where(logs > -np.inf, logs - masses.lattice.log_volume(index), -np.inf)
