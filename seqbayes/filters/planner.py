"""Which belief runs a model: an exact one if the priors have its shape, else a Grid, else particles."""

from collections.abc import Mapping

from seqbayes.beliefs.belief import Belief, read_priors
from seqbayes.dist import Distribution
from seqbayes.expr import Scope
from seqbayes.filters.exact.chain import CategoricalStack
from seqbayes.filters.exact.conjugate import Beta, Gamma, NormalInverseGamma
from seqbayes.filters.exact.kalman import GaussianStack
from seqbayes.filters.grid import Grid
from seqbayes.filters.grid.filter import MOST_UNKNOWNS
from seqbayes.filters.particle import Particle
from seqbayes.filters.protocol import Stack


def prior(priors: Mapping[str, Distribution]) -> Belief:
    """The best belief for `{name: distribution}`. A prior may use the unknowns listed before it.

    >>> from seqbayes import dist
    >>> prior({"p": dist.Uniform(low=0, high=1)}).kind
    'beta'
    >>> prior({"mu": dist.Flat(), "sigma": dist.LogFlat()}).kind
    'normal-inverse-gamma'
    """
    priors = read_priors(priors)
    if (stack := exact_stack(priors, {}, 1)) is not None:
        return stack.belief(0)
    fits_a_grid = len(priors) <= MOST_UNKNOWNS and not any(each.discrete for each in priors.values())
    return Grid(priors) if fits_a_grid else Particle(priors)


def exact_stack(priors: dict[str, Distribution], covariates: Scope, count: int) -> Stack | None:
    """A closed-form belief for each of `count` keys, if the priors allow it. Covariates have an entry for each key."""
    conjugates = (family._stack_of for family in (Beta, Gamma, NormalInverseGamma))
    for recognise in CategoricalStack.from_priors, GaussianStack.from_priors, *conjugates:
        if (stack := recognise(priors, covariates, count)) is not None:
            return stack
    return None
