"""The posterior of unknowns that stay still, as a density that can be evaluated anywhere: prior times history.

A series often opens with a move, before anything has been observed. That need not end the stillness: the random numbers
of that first move become unknowns too, each a standard normal, in rows below those of the unknowns themselves.
"""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, everywhere, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.law import Law
from seqbayes.dist.normal import NormalLaw
from seqbayes.errors import ModelError
from seqbayes.expr import Value
from seqbayes.filters.particle.cloud import Cloud, Layout
from seqbayes.filters.particle.conditions import Supports
from seqbayes.filters.particle.drawing import Stream, draw, moved, stacked
from seqbayes.likelihoods import History, Likelihood
from seqbayes.transitions import Move

LogDensity: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]
"""As `Target.log_joint`: from points and spare points, the log density and the points at which it was taken."""

_LARGEST = 1e150  # a draw from the vaguest prior is cut back to this, so that its square is finite


class NeedsSampler(Exception):
    """A move draws from a law whose values are not a quick function of one random number."""


@attrs.define
class Scores:
    """Noise that is read from given rows of normal scores, and then, if there is a stream, drawn and recorded."""

    rows: list[Array]
    stream: Stream | None = None
    used: int = 0

    def normal(self) -> Array:
        if self.stream and self.used == len(self.rows):
            self.rows.append(self.stream.normal())
        self.used += 1
        return self.rows[self.used - 1]

    def uniform(self) -> Numbers:
        return special.ndtr(self.normal())

    def sample(self, law: Law) -> Value:
        raise NeedsSampler


@quiet
def draw_jointly(distributions: Mapping[str, Distribution], layout: Layout, stream: Stream) -> Array:
    """A row for each unknown, drawn given the earlier ones."""
    rows: list[Array] = []
    scope: dict[str, Value] = {}
    for name, distribution in distributions.items():
        law = distribution.law(scope)
        row = layout.row(name, draw(law, stream))
        if not law.discrete:  # rounding may put a draw on the very edge, where the density can be infinite
            low, high = law.support()
            low, high = np.nextafter(low, high), np.nextafter(high, low)
            row = np.clip(row, np.maximum(low, -_LARGEST), np.minimum(high, _LARGEST))
        rows.append(row)
        scope[name] = layout.value(name, row)
    return stacked(rows, stream.size)


@attrs.frozen(eq=False)
class Target:
    layout: Layout
    priors: dict[str, Distribution]
    proposal: dict[str, Distribution] | None = None
    """What the particles were drawn from in place of the priors, for as long as they are those first draws."""
    first_move: Move | None = None
    history: History = attrs.field(factory=History)
    log_scale: float = math.nan
    """The log evidence less the log of the posterior's integral, if that is known: the evidence at the start."""

    def unknowns_at(self, rows: Array) -> Array:
        """The rows of the unknowns as they are now."""
        count = len(self.layout.names)
        if self.first_move is None:
            return rows[:count]
        return stacked(moved(self.first_move, self.layout, rows[:count], Scores(list(rows[count:]))), rows.shape[1])

    def scope(self, rows: Array) -> dict[str, Value]:
        return self.layout.scope(self.unknowns_at(rows))

    @quiet
    def log_joint(self, distributions: Mapping[str, Distribution], rows: Array, spare: Array) -> tuple[Array, Array]:
        """The log density at each point, and the points with the spare ones wherever that density is zero.

        Nothing is evaluated at an impossible point, where the model need not make sense.
        """
        logs = np.zeros(rows.shape[1])
        scope: dict[str, Value] = {}
        for index, (name, distribution) in enumerate(distributions.items()):
            scope[name] = self.layout.value(name, rows[index])
            logs += distribution.log_density(scope[name], scope)
            if not everywhere(possible := np.isfinite(logs)):
                logs, rows = np.where(possible, logs, -np.inf), np.where(possible, rows, spare)
                scope = {known: self.layout.value(known, row) for known, row in zip(scope, rows, strict=False)}
        for scores in rows[len(distributions) :]:
            logs += NormalLaw(0.0, 1.0).log_pdf(scores)
        return logs, rows

    def given(self, likelihood: Likelihood) -> "Target":
        return attrs.evolve(self, history=self.history.add(likelihood))

    def folded(self) -> "Target":
        return attrs.evolve(self, history=self.history.folded())

    def posterior(self) -> LogDensity:
        history = self.history.folded()

        def log_posterior(rows: Array, spare: Array) -> tuple[Array, Array]:
            logs, rows = self.log_joint(self.priors, rows, spare)
            return logs + history.log_value(self.scope(rows)), rows

        return log_posterior

    def bounds(self, count: int) -> list[tuple[float, float]]:
        """The fixed ends of each row's range."""
        ends = [(-math.inf, math.inf)] * count
        unset = dict.fromkeys(self.layout.names, np.full(1, np.nan))
        for index, (name, prior) in enumerate(self.priors.items()):
            if name not in self.layout.states:
                low, high = (prior.bind(unset)[0] if prior.names else prior.constant_law).support()
                ends[index] = (-math.inf if np.ndim(low) else float(low), math.inf if np.ndim(high) else float(high))
        return ends

    def supports(self) -> Supports:
        """What the priors allow, of the unknowns that have not moved."""
        layout, moving = self.layout, self.first_move.transitions if self.first_move else {}
        ends = dict(zip(layout.names, self.bounds(len(layout.names)), strict=True))
        states = dict(layout.states)
        for name, labels in layout.states.items():
            if name not in moving and not (prior := self.priors[name]).names:
                states[name] = tuple(label for label in labels if prior.log_density(label, {}) > -np.inf)
        return Supports(states, layout.counts, {name: pair for name, pair in ends.items() if name not in moving})


def importance_weighted(target: Target, proposal: dict[str, Distribution], cloud: Cloud) -> Cloud:
    """Draws from the proposal, weighted to stand for the priors. An impossible draw becomes a weightless copy."""
    possible = np.ones(len(cloud), bool)
    for count, (name, prior) in enumerate(target.priors.items(), 1):
        alive = np.flatnonzero(possible)
        scope = {
            known: target.layout.value(known, row[alive])
            for known, row in zip(target.priors, cloud.rows[:count], strict=False)
        }
        possible[alive] = np.isfinite(prior.log_density(scope[name], scope))
        if not possible.any():
            raise ModelError(f'no draw from the proposal is possible under the prior of "{name}". Make them overlap.')
    spare = cloud.rows[:, [np.argmax(possible)]]
    log_prior, rows = target.log_joint(target.priors, cloud.rows, spare)
    weighed = attrs.evolve(cloud, rows=rows).weighed(log_prior - target.log_joint(proposal, rows, rows)[0])
    assert weighed is not None
    return weighed
