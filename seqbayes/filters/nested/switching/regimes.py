"""The discrete unknowns as one regime, and what a step is in each regime."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.dist import Distribution, Normal
from seqbayes.dist.base import Observed
from seqbayes.dist.counts import states_of
from seqbayes.expr import Label, Scope, pack
from seqbayes.filters.exact.tiles import depends_on
from seqbayes.filters.nested.split import Split
from seqbayes.filters.nested.switching.thresholds import MOST_NUMBERS, MOST_REGIMES
from seqbayes.filters.protocol import Declined, Reason
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Likelihood, Readings
from seqbayes.transitions import LinearStep, Move


@attrs.frozen(eq=False, slots=False)
class Regimes:
    """A regime is a combination of states, one of each discrete unknown."""

    unknowns: tuple[str, ...]
    states: dict[str, tuple[Label, ...]]

    @classmethod
    def suiting(cls, priors: dict[str, Distribution], series: Sequence[Steps]) -> Self | None:
        """If a discrete unknown moves, and all the others are linear-Gaussian given the regimes on every step."""
        regimes = cls(tuple(priors), states_of(priors))
        gaussians, states = regimes.gaussians, regimes.states
        switches = [
            (k, step) for each in series for m in each.moves for k, step in m.transitions.items() if k in states
        ]
        if not (gaussians and switches) or regimes.count > MOST_REGIMES or regimes.numbers > MOST_NUMBERS:
            return None
        fine = all(isinstance(priors[name], Normal) for name in gaussians) and all(
            Split(priors, (name,)).takes_move(name, step) and not depends_on(step.expressions, gaussians)
            for name, step in switches
        )
        rest = [attrs.evolve(steps, moves=tuple(map(regimes._of_gaussians, steps.moves))) for steps in series]
        return regimes if fine and Split(priors, gaussians).holds(rest) else None

    @functools.cached_property
    def count(self) -> int:
        return math.prod(map(len, self.states.values()))

    @property
    def numbers(self) -> int:
        """That the filters of one particle's children hold."""
        return self.count * (len(self.gaussians) + 1) ** 2

    @functools.cached_property
    def gaussians(self) -> tuple[str, ...]:
        return tuple(name for name in self.unknowns if name not in self.states)

    @functools.cached_property
    def codes(self) -> dict[str, Array]:
        """The position of each discrete unknown's state, in each regime."""
        grids = np.indices(tuple(map(len, self.states.values())))
        return dict(zip(self.states, grids.reshape(-1, self.count), strict=True))

    @functools.cached_property
    def scope(self) -> Scope:
        return {name: pack(states)[self.codes[name]] for name, states in self.states.items()}

    def log_priors(self, priors: Mapping[str, Distribution]) -> Array:
        return np.asarray(sum(priors[name].log_density(value, self.scope) for name, value in self.scope.items()))

    def of_move(self, move: Move) -> tuple[LinearStep | None, Array | None]:
        """The step of the Gaussian unknowns from each regime, and `log P(to | from)`. Either is None if it is idle."""
        linear = self._of_gaussians(move)
        step = attrs.evolve(linear, covariates={**move.covariates, **self.scope}).as_linear(self.gaussians)
        if step is None:
            raise Declined(Reason.NO_CLOSED_FORM)
        if len(linear.transitions) == len(move.transitions):
            return step, None
        return step if linear.transitions else None, np.sum([self._log_matrix(k, move) for k in self.states], axis=0)

    def _of_gaussians(self, move: Move) -> Move:
        return attrs.evolve(move, transitions={k: step for k, step in move.transitions.items() if k not in self.states})

    @quiet
    def _log_matrix(self, name: str, move: Move) -> Array:
        states, codes, logs = self.states[name], self.codes[name], None
        if (step := move.transitions.get(name)) is None:
            logs = np.log(np.eye(len(states)))
        elif not depends_on(step.expressions, self.gaussians):
            logs = step.as_log_matrix(name, states, {**move.scope, **self.scope})
        if logs is None:
            raise Declined(Reason.NO_CLOSED_FORM)
        return np.broadcast_to(logs, (self.count, len(states), len(states)))[np.arange(self.count), codes][:, codes]

    def of_likelihood(self, likelihood: Likelihood) -> tuple[list[Readings], Array]:
        """Each row as a reading in each regime, and each regime's log likelihood of what uses no Gaussian unknown."""
        if not likelihood.among(self.gaussians):
            return [], likelihood.log_value(self.scope)
        if not isinstance(likelihood, Observed):
            raise Declined(Reason.NO_CLOSED_FORM)
        found = []
        for row in np.flatnonzero(likelihood.weights):
            seen = likelihood.take(np.full(self.count, row))
            readings = attrs.evolve(seen, covariates={**seen.covariates, **self.scope}).as_readings(self.gaussians)
            if readings is None or not np.all(readings.fits & (readings.sd > 0) & (readings.sd < np.inf)):
                raise Declined(Reason.NO_CLOSED_FORM)
            found.append(readings)
        return found, np.zeros(self.count)
