"""A belief about a probability. Each success adds one to `a`, and each failure one to `b`."""

from typing import ClassVar

import attrs
import numpy as np

from seqbayes import dist, marginals
from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.beliefs.belief import Belief
from seqbayes.dist.beta import BetaLaw
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.counts import BinomialLaw
from seqbayes.dist.domains import COUNT, POSITIVE
from seqbayes.dist.law import Law
from seqbayes.expr import Constant, Name, Scope, call, check_name, evaluate_numbers
from seqbayes.filters.exact.conjugate.filter import Conjugate, Parameters, Priors, Rows, known_law, read_number
from seqbayes.kernels.conjugate import BETA
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals import Marginal

_MOST_CHANCES = 2**22  # a table of every count's chance: 32 MB
_MOST_LISTED_TRIALS = 1000  # past this, a table for each row of a timeline is slower than a belief at a time


@attrs.frozen(init=False, eq=False, repr=False)
class Beta(Conjugate):
    """A probability, with a density proportional to `x**(a - 1) * (1 - x)**(b - 1)`. Exact for Bernoulli and Binomial.

    >>> belief = Beta(1, 1).update(dist.Binomial(n=10, p="x").observe(7))
    >>> belief.a, belief.b
    (8.0, 4.0)
    """

    kind: ClassVar[str] = "beta"
    _family: ClassVar[int] = BETA

    def __init__(self, a: float, b: float, *, name: str = "x") -> None:
        state = 0.0, read_number(POSITIVE, "Beta's a", a), read_number(POSITIVE, "Beta's b", b)
        self._set(_unknowns=(check_name(name),), _roles=(name,), _state=state)

    @property
    def a(self) -> float:
        return self._state[1]

    @property
    def b(self) -> float:
        return self._state[2]

    @classmethod
    def _recognise(cls, priors: Priors, covariates: Scope) -> tuple[tuple[str, ...], Parameters] | None:
        match list(priors.values()):
            case [dist.Beta() as prior] if law := known_law(prior, covariates):
                return tuple(priors), (law.a, law.b)
            case [prior] if prior in (dist.Uniform(low=0, high=1), dist.Flat()):
                return tuple(priors), (1.0, 1.0)
        return None

    def _rows(self, likelihood: Likelihood) -> Rows | None:
        counts = likelihood.as_counts(*self._roles)
        return (counts.fits, counts.log_constant, counts.successes, counts.failures) if counts else None

    def _laws(self, parameters: Parameters) -> dict[str, Law]:
        return {self._roles[0]: BetaLaw(*parameters)}

    def _as_grid(self) -> Belief:
        return self._handing_over({self._roles[0]: dist.Beta(a=self.a, b=self.b)})

    def _trials(self, parameters: Parameters, distribution: dist.Distribution, covariates: Scope) -> Parameters | None:
        """The `n`, `a` and `b` of the beta-binomial that the next observation has, if it has one."""
        if not isinstance(distribution, dist.Bernoulli | dist.Binomial):
            return None
        x, p, trials = Name(*self._roles), distribution.parameters["p"], distribution.parameters.get("n", Constant(1.0))
        if p not in (x, call("-", Constant(1.0), x)) or x.name in trials.names:
            return None
        n = evaluate_numbers(trials, covariates)
        return (n, *parameters[:: 1 if p == x else -1]) if np.all(COUNT.holds(n)) else None

    def _next(self, parameters: Parameters, distribution: dist.Distribution, covariates: Scope) -> Law | None:
        if (found := self._trials(parameters, distribution, covariates)) is None:
            return None
        n, a, b = found
        if (most := int(np.max(n, initial=0))) <= 1:
            return BinomialLaw(n, a / (a + b))
        if most > _MOST_LISTED_TRIALS or most * np.size(a) > _MOST_CHANCES:
            return None
        return TableLaw(tuple(map(float, range(most + 1))), _beta_binomial(n, a, b))

    def _predictive(self, distribution: dist.Distribution) -> Marginal:
        found = self._trials(self._state[1:], distribution, {})
        if found is None or not _MOST_LISTED_TRIALS < found[0] <= _MOST_CHANCES:
            return super()._predictive(distribution)
        chances = _beta_binomial(*found)
        counts = np.flatnonzero(chances)
        return marginals.of_points(counts.astype(float), chances[counts], True)


@quiet
def _beta_binomial(n: Numbers, a: Numbers, b: Numbers) -> Array:
    """The chance of 0, 1, 2, ... successes, along the last axis. Each comes from the one before it, by their ratio."""
    n, a, b = (np.expand_dims(value, -1) for value in np.broadcast_arrays(n, a, b))
    k = np.arange(n.max())
    log_ratios = np.where(k < n, np.log((n - k) / (k + 1) * (a + k) / (b + (n - k - 1))), -np.inf)
    logs = np.cumulative_sum(log_ratios, axis=-1, include_initial=True)
    chances = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return np.asarray(chances / chances.sum(axis=-1, keepdims=True))
