"""Beta and Gamma, to whose two parameters a row only adds. A key that stays still needs just its totals."""

from abc import abstractmethod

import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.dist.base import Observed
from seqbayes.expr import Scope
from seqbayes.filters.exact.conjugate.filter import ConjugateFilter
from seqbayes.filters.exact.conjugate.plan import HUGE
from seqbayes.filters.exact.tiles import log_fates
from seqbayes.filters.steps import Steps
from seqbayes.kernels.conjugate import BETA

_MOST_SUMMED = 1e6  # counts for which log-gammas are still right to 1e-8


class AdditiveFilter(ConjugateFilter):
    __slots__ = ()

    @abstractmethod
    def _log_offsets(self, u: Array, v: Array) -> Array:
        """What each row's log likelihood has, besides its log peak, that does not depend on the unknown."""

    @abstractmethod
    def _log_gains(self, first: Array, second: Array, u: Array, v: Array) -> Array:
        """The log of the prior mean of the rest of the likelihood, for each key's parameters and totals."""

    @quiet
    def given_totals(self, states: Array, steps: Steps, parameters: Scope, firsts: Array) -> Array | None:
        """None if the totals are so large that the textbook formula cancels."""
        log_evidence, first, second = np.moveaxis(states.reshape(len(firsts), -1, 3), -1, 0)
        for seen in steps.likelihoods:
            assert isinstance(seen, Observed)
            rows = self.rows(across := seen.across(parameters))
            assert rows is not None
            fits, log_peak, u, v = rows
            logs = log_peak + self._log_offsets(u, v)
            if not (fits := fits & (v < HUGE)).all():
                scope = {**across.covariates, self.unknowns[0]: 0.5}
                logs = np.where(fits, logs, log_fates(fits, seen.distribution.expressions, scope))
                u, v = np.where(fits, u, 0.0), np.where(fits, v, 0.0)
            logs, u, v = (each if len(firsts) == len(each) else np.add.reduceat(each, firsts) for each in (logs, u, v))
            if not (u + v * (self.family == BETA)).max() < _MOST_SUMMED:  # an exposure is no count
                return None
            log_evidence = log_evidence + logs + self._log_gains(first, second, u, v)
            first, second = first + u, second + v
        return np.stack([log_evidence, first, second], axis=-1).reshape(-1, 3)
