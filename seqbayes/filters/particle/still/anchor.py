"""One search for a rare event serves every row until the particles next move: its draws are reweighed as they are.

The search is always made at the row on which they last moved, so an answer does not depend on what was asked before.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import attrs
import numpy as np

from seqbayes.arrays import Array, dot, quiet
from seqbayes.errors import SeqbayesError
from seqbayes.expr import Expr
from seqbayes.filters.particle.checks import Draws
from seqbayes.filters.particle.cloud import Cloud, relative_error
from seqbayes.filters.particle.drawing import Stream
from seqbayes.filters.particle.still.rare import Search
from seqbayes.filters.particle.still.target import Target
from seqbayes.filters.particle.thresholds import MOST_REMEMBERED, NEGLIGIBLE, SECURE, TRUSTED_BOUND
from seqbayes.likelihoods import History

Found = TypeVar("Found")


@attrs.frozen(eq=False)
class Anchor:
    target: Target
    cloud: Cloud
    key: int
    counter: int
    _found: dict[tuple[Any, ...], Any] = attrs.field(factory=dict, init=False)
    _gains: dict[Draws, tuple[History, Array]] = attrs.field(factory=dict, init=False)
    """At some draws, the log likelihood of what a later history has added. Neither of these changes a result."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Anchor, (self.target, self.cloud, self.key, self.counter)

    def sought(self, method: Callable[..., Found], *given: Any) -> Found | None:
        """What a method of `Search` gives. Its stream is thrown away, so the filter's counter stays."""
        key, rng, found = (method, *given), Stream(self.key, self.counter, 0).generator(), None
        with contextlib.suppress(KeyError):
            return cast(Found | None, self._found[key])
        with contextlib.suppress(SeqbayesError):  # the model need not make sense so far out
            found = method(Search(self.target, self.cloud.without_dead(), rng, self.target.scope), *given)
        if len(self._found) >= MOST_REMEMBERED:
            self._found.clear()
            self._gains.clear()
        self._found[key] = found
        return found

    @quiet
    def carried(self, condition: Expr, history: History, log_evidence: float) -> Draws | None:
        """Draws within an event, given a later history that has this evidence; if they still confirm it."""
        if (draws := self.sought(Search.draws_within, condition)) is None:
            return None
        try:
            gains = np.exp(self._log_gains(draws, history) - (log_evidence - self.cloud.log_evidence))
        except SeqbayesError:
            return None
        gain, error = float(dot(draws.weights, gains)), relative_error(gains, draws.weights, draws.ancestors)
        weights, error = draws.weights * gains / gain, math.hypot(error, draws.error)
        outside = 1 - dot(weights, draws.values(condition))  # where the search stopped at a bound
        if error + outside < SECURE or (draws.mass * gain < NEGLIGIBLE and error < TRUSTED_BOUND):
            return attrs.evolve(draws, weights=weights, mass=draws.mass * gain, error=error)
        return None

    def _log_gains(self, draws: Draws, history: History) -> Array:
        """Only what is new since the last time is evaluated, unless the history has been folded."""
        known, before = self._gains.get(draws, (self.target.history, 0.0))
        logs, link = np.zeros(len(draws.weights)), history
        while link is not known:
            logs += sum(each.log_value(draws.scope) for each in link.newest)
            if link.earlier is None:
                before = -self.target.history.log_value(draws.scope)
                break
            link = link.earlier
        logs += before
        self._gains[draws] = history, logs
        return logs
