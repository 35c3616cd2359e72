"""The law of the next observation under many categorical beliefs: that in each state, weighted by its chance."""

from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, log_sum_exp, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.law import Law
from seqbayes.expr import Labels, Scope
from seqbayes.marginals import of_mixed_laws


@attrs.frozen(eq=False)
class Blend(Law):
    """Arrays here have a row for each belief and a column for each state, or broadcast to that."""

    distribution: Distribution
    scope: Scope
    parts: Law
    log_chances: Array

    @property
    def discrete(self) -> bool:
        return self.distribution.discrete

    def support(self) -> tuple[Numbers, Numbers]:
        low, high = self.parts.support()
        possible = self.log_chances > -np.inf
        return np.where(possible, low, np.inf).min(axis=-1), np.where(possible, high, -np.inf).max(axis=-1)

    def _log_average(self, logs: Array) -> Numbers:
        return log_sum_exp(self.log_chances + logs, axis=-1)

    def _log_pdf(self, y: Numbers) -> Numbers:
        return self._log_average(self.parts.log_pdf(np.expand_dims(y, -1)))

    def _log_cdf(self, y: Numbers) -> Numbers:
        return np.minimum(self._log_average(self.parts.log_cdf(np.expand_dims(y, -1))), 0.0)

    def _log_sf(self, y: Numbers) -> Numbers:
        return np.minimum(self._log_average(self.parts.log_sf(np.expand_dims(y, -1))), 0.0)

    def _average(self, values: Numbers) -> Numbers:
        return np.where(self.log_chances > -np.inf, np.exp(self.log_chances) * values, 0.0).sum(axis=-1)

    @quiet
    def mean(self) -> Numbers:
        return self._average(self.parts.mean())

    @quiet
    def var(self) -> Numbers:
        return self._average(self.parts.var() + np.square(self.parts.mean() - self.mean()[:, None]))

    def mode(self) -> Numbers:
        """This has no formula, so it is searched for a belief at a time."""

        def row_of(value: Any, row: int) -> Any:
            return value[row] if isinstance(value, np.ndarray | Labels) and len(value.shape) == 2 else value

        scopes = ({name: row_of(v, row) for name, v in self.scope.items()} for row in range(len(self.log_chances)))
        pairs = zip(scopes, np.exp(self.log_chances), strict=True)
        return np.array([of_mixed_laws(self.distribution, scope, chances).mode() for scope, chances in pairs])
