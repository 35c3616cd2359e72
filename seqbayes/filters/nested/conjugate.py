"""A Beta or Gamma unknown as the inner one. Only a pooled fleet needs that: alone, it is as quick on a plain grid."""

import attrs
import numpy as np

from seqbayes import dist
from seqbayes.dist import Distribution
from seqbayes.dist.base import Observed
from seqbayes.dist.categorical import TableLaw
from seqbayes.expr import Expr, Scope
from seqbayes.filters.exact.conjugate.beta import BetaFilter
from seqbayes.filters.exact.conjugate.filter import ConjugateBatch, ConjugateFilter
from seqbayes.filters.exact.conjugate.gamma import GammaFilter
from seqbayes.filters.nested.split import Split
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Forget, Transition

_MOST_LISTED = 10


def family_of(prior: Distribution) -> type[ConjugateFilter] | None:
    if isinstance(prior, dist.Gamma | dist.Exponential):
        return GammaFilter
    return BetaFilter if isinstance(prior, dist.Beta) or prior == dist.Uniform(low=0, high=1) else None


def widened(typical: Distribution) -> Distribution:
    """With the same range and a like centre, but tails so long that it can stand in for any of its family."""
    if isinstance(typical, dist.Beta):
        return dist.Uniform(low=0, high=1)
    return dist.LogNormal(log_mean=float(np.log(typical.law().mean())), log_sd=2)


@attrs.frozen(eq=False)
class ConjugateSplit(Split):
    @property
    def _template(self) -> ConjugateFilter:
        family = family_of(self.priors[self.inner[0]])
        assert family is not None
        return family(self.inner, self.inner, (0.0, 1.0, 1.0))

    @property
    def _anywhere(self) -> Scope:
        """Only a form is asked about, so any values of the outer unknowns will do."""
        return dict.fromkeys(self.outer, np.array([0.618]))

    @property
    def takes_bounds(self) -> bool:
        return True

    def start(self, parameters: Scope, count: int) -> ConjugateBatch:
        return ConjugateBatch.for_each(self._template, self.priors[self.inner[0]], parameters, count)

    def takes_prior(self, prior: Distribution) -> bool:
        return True

    def takes_move(self, name: str, step: Transition) -> bool:
        if not isinstance(step, Forget) or self._uses_inner(step.expressions):
            return False
        toward = step.toward_of(name)
        return family_of(toward) is type(self._template) or self._template.recognise({name: toward}, {}) is not None

    def takes(self, likelihood: Likelihood) -> bool:
        if not isinstance(likelihood, Observed) or not likelihood.among(self.inner):
            return not likelihood.among(self.inner)
        none = likelihood.take(slice(0))
        return self._template.rows(attrs.evolve(none, covariates={**none.covariates, **self._anywhere})) is not None

    def has_law(self, target: Expr | Distribution) -> bool:
        """The table of a count of successes has an entry for each count, so it fits a lattice only if they are few."""
        law = self._template.batch().law(target, self._anywhere)
        return law is not None and not (isinstance(law, TableLaw) and len(law.labels) > _MOST_LISTED)


def split_of_keys(priors: dict[str, Distribution], own: tuple[str, ...]) -> Split:
    return (ConjugateSplit if len(own) == 1 and family_of(priors[own[0]]) else Split)(priors, own)
