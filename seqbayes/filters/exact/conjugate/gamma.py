"""A belief about a rate. Each event adds one to `shape`, and the exposure adds to `rate`."""

from typing import ClassVar

import attrs
import numpy as np

from seqbayes import dist
from seqbayes.beliefs.belief import Belief
from seqbayes.dist.counts import NegativeBinomialLaw
from seqbayes.dist.domains import NON_NEGATIVE, POSITIVE
from seqbayes.dist.gamma import GammaLaw, exposure_in
from seqbayes.dist.law import Law
from seqbayes.expr import Scope, check_name
from seqbayes.filters.exact.conjugate.filter import Conjugate, Parameters, Priors, Rows, known_law, read_number
from seqbayes.filters.exact.conjugate.laws import LomaxLaw
from seqbayes.kernels.conjugate import GAMMA
from seqbayes.likelihoods import Likelihood


@attrs.frozen(init=False, eq=False, repr=False)
class Gamma(Conjugate):
    """A rate, with a density proportional to `x**(shape - 1) * exp(-rate * x)`.

    Exact for Poisson counts with any exposure, and for Exponential lives, ended or not.

    >>> belief = Gamma(2, 4).update(dist.Poisson(mean="x * years").observe(3, years=2))
    >>> belief.shape, belief.rate
    (5.0, 6.0)
    """

    kind: ClassVar[str] = "gamma"
    _family: ClassVar[int] = GAMMA

    def __init__(self, shape: float, rate: float, *, name: str = "x") -> None:
        state = 0.0, read_number(POSITIVE, "Gamma's shape", shape), read_number(POSITIVE, "Gamma's rate", rate)
        self._set(_unknowns=(check_name(name),), _roles=(name,), _state=state)

    @property
    def shape(self) -> float:
        return self._state[1]

    @property
    def rate(self) -> float:
        return self._state[2]

    @classmethod
    def _recognise(cls, priors: Priors, covariates: Scope) -> tuple[tuple[str, ...], Parameters] | None:
        match list(priors.values()):
            case [dist.Gamma() | dist.Exponential() as prior] if law := known_law(prior, covariates):
                return tuple(priors), (law.shape, law.rate)
            case [dist.Flat()]:
                return tuple(priors), (1.0, 0.0)
            case [dist.LogFlat()]:
                return tuple(priors), (0.0, 0.0)
        return None

    def _rows(self, likelihood: Likelihood) -> Rows | None:
        events = likelihood.as_events(*self._roles)
        return (events.fits, events.log_constant, events.events, events.exposure) if events else None

    def _laws(self, parameters: Parameters) -> dict[str, Law]:
        return {self._roles[0]: GammaLaw(*parameters)}

    def _as_grid(self) -> Belief:
        return self._handing_over({self._roles[0]: dist.Gamma(shape=self.shape, rate=self.rate)})

    def _next(self, parameters: Parameters, distribution: dist.Distribution, covariates: Scope) -> Law | None:
        if not isinstance(distribution, dist.Poisson | dist.Exponential):
            return None
        if (exposure := exposure_in(distribution.expressions[0], self._roles[0], covariates)) is None:
            return None
        shape, rate = parameters
        if isinstance(distribution, dist.Poisson):
            return NegativeBinomialLaw(shape * exposure / rate, shape) if np.all(NON_NEGATIVE.holds(exposure)) else None
        return LomaxLaw(shape, rate / exposure) if np.all(POSITIVE.holds(exposure)) else None
