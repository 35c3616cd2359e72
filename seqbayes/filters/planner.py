"""The one place that picks a filter: at the start, from the whole model, and again whenever one declines a step."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias, cast

import attrs
import numpy as np

from seqbayes.dist import Distribution
from seqbayes.errors import ModelError, SeqbayesError, shorten
from seqbayes.expr import Constant, Scope
from seqbayes.filters.exact.chain.filter import ChainBatch
from seqbayes.filters.exact.conjugate.beta import BetaFilter
from seqbayes.filters.exact.conjugate.gamma import GammaFilter
from seqbayes.filters.exact.conjugate.normal import NormalInverseGammaFilter
from seqbayes.filters.exact.kalman.filter import KalmanBatch
from seqbayes.filters.grid.bounds import after_bound
from seqbayes.filters.grid.filter import GridFilter
from seqbayes.filters.grid.moving.filter import MovingGrid
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.particle.bootstrap.filter import Bootstrap
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.protocol import MOST_UNKNOWNS, USUAL, Batch, Declined, Filter, Reason, Sampling
from seqbayes.filters.steps import Step, Steps
from seqbayes.hidden import owner_of, shown
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Move

Asked: TypeAlias = Literal["auto", "grid", "particle"]

# Each gives a batch if the priors have its shape. The first that does is taken.
_CLOSED_FORMS = (
    ChainBatch.from_priors,
    KalmanBatch.from_priors,
    BetaFilter.batch_of,
    GammaFilter.batch_of,
    NormalInverseGammaFilter.batch_of,
)


@attrs.frozen(eq=False, slots=False)
class Planner:
    """A model, and the filter to start it on."""

    priors: dict[str, Distribution]
    steps: Steps = attrs.Factory(lambda: Steps(0))
    """Its transitions and likelihoods, where they are known beforehand."""
    asked: Asked = "auto"

    def batch(self, covariates: Scope, count: int) -> Batch | None:
        """An exact filter for each entry of the covariates that the priors use, if there is a closed form."""
        batches = (form(self.priors, covariates, count) for form in _CLOSED_FORMS if self.asked == "auto")
        return next((batch for batch in batches if batch is not None), None)

    @functools.cached_property
    def choice(self) -> tuple[str, str]:
        """The kind of belief, and why."""
        if self.asked != "auto":
            return self.asked, "it was asked for"
        if self._exact is not None:
            return self._exact.kind, "the priors have that closed form, which is exact"
        if len(self.priors) > MOST_UNKNOWNS:
            return "particle", f"a grid cannot hold {len(self.priors)} unknowns"
        if any(prior.discrete for prior in self.priors.values()):
            return "particle", "a grid cannot hold a discrete unknown"
        return "grid", "the priors have no closed form, and a grid holds up to three continuous unknowns"

    def start(self, sampling: Sampling = USUAL) -> Filter:
        kind, _ = self.choice
        if kind == "particle":
            return StillParticles.start(self.priors, *sampling)
        if kind == "grid":
            return self._grid
        assert self._exact is not None, f"the planner has no way to start a {kind} filter"
        return self._exact

    def remarks(self) -> Iterator[str]:
        """What the transitions and the likelihoods mean for that choice."""
        if self._exact is not None:
            for step in _first_of_each(self.steps):
                if _has_no_closed_form(self._exact, step):
                    yield f"That form does not hold for {_describe(step)}."
        elif moving := dict.fromkeys(name for move in self.steps.acting_moves for name in move.transitions):
            yield f"The state moves ({shorten(', '.join(shown(moving)))}), so it is carried from row to row."
        else:
            yield "Nothing moves, so the posterior is kept true to the priors and all the rows."

    @functools.cached_property
    def _exact(self) -> Filter | None:
        return None if (batch := self.batch({}, 1)) is None else batch[0]

    @functools.cached_property
    def _grid(self) -> Filter:
        """It draws no random numbers, so any number of keys can share it."""
        return StillGrid.of(self.priors)


def advance(current: Filter, step: Step, sampling: Sampling = USUAL) -> Filter:
    """The filter after a step, which is another one if this one declines it."""
    try:
        return current.after(step, sampling)
    except Declined as declined:
        reason, rest = declined.reason, cast(Any, step)
        current, rest = declined.progress or (current, rest)
    if reason is Reason.BOUND and isinstance(current, GridFilter):
        return after_bound(current, rest)
    if reason is Reason.MOVES and (moving := _moving(current)):
        return advance(moving, rest)
    if isinstance(rest, Move):  # with no nearer successor, a grid or particles take over
        for each in (each for each in rest.transitions.values() if each.between_states):
            raise each.refusal(current.kind.title().replace("-", ""))
        if priors := _drawn_from_a_point(current, rest):
            return _numerical(priors, (), current.log_evidence, sampling)
    return advance(hand_over(current, _describe(rest), sampling), rest)


def advance_all(current: Filter, steps: Sequence[Step], sampling: Sampling = USUAL) -> Filter:
    for step in steps:
        current = advance(current, step, sampling)
    return current


def smooth(current: Filter, steps: Steps) -> Batch | Sequence[Filter]:
    """The filter on each row given all the rows, by this filter or by one that takes over from it."""
    try:
        return current.smooth(steps)
    except Declined as declined:
        reason, (current, steps) = declined.reason, declined.progress or (current, steps)
    if reason is Reason.MOVES and not steps.acting_moves:
        return smooth(current, steps)
    return smooth((reason is Reason.MOVES and _moving(current)) or hand_over(current, "this series"), steps)


def hand_over(exact: Filter, what: str, sampling: Sampling = USUAL) -> Filter:
    """The same belief in numerical form, for something that has no closed form."""
    priors, history = exact.as_priors()
    for name in (name for name, prior in priors.items() if prior.lacks_density({})):
        raise ModelError(
            f"a {exact.kind.title()} belief has no closed form for {what}, and no other can take over "
            f'"{owner_of(name)}", which is known exactly. Give it an sd above 0.'
        )
    return _numerical(priors, history, exact.log_evidence, sampling)


def _numerical(
    priors: dict[str, Distribution], history: Sequence[Likelihood], log_evidence: float, sampling: Sampling
) -> Filter:
    """A grid if one can hold the unknowns, or else particles. It goes on from this evidence."""
    if len(priors) <= MOST_UNKNOWNS:
        return StillGrid.of(priors, history, log_evidence)
    drawn = functools.reduce(StillParticles.update, history, StillParticles.start(priors, *sampling))
    if math.isnan(log_evidence):
        return attrs.evolve(drawn, has_evidence=False)
    return drawn.with_evidence(log_evidence)


def _moving(still: Filter) -> Filter | None:
    """The same belief, in the filter of its kind for unknowns that move."""
    if isinstance(still, StillGrid):
        return MovingGrid.start(still)
    return Bootstrap.start(still) if isinstance(still, StillParticles) else None


def _drawn_from_a_point(exact: Filter, move: Move) -> dict[str, Distribution] | None:
    """From a state that is known exactly, which no grid can hold, the transitions themselves are the new priors."""
    names, summary = exact.unknowns, exact.summary()
    if any(summary[f"{name}_sd"] for name in names) or len(move.transitions) < len(names):
        return None
    known = move.scope | {name: summary[f"{name}_mean"] for name in names}
    priors = {}
    for name in names:
        if (draw := move.transitions[name].as_distribution(name)) is None or draw.discrete:
            return None
        priors[name] = draw.substitute({key: Constant(value) for key, value in known.items()})
    return priors


def _first_of_each(steps: Steps) -> Iterator[Move | Likelihood]:
    """Each transition and each likelihood, on the first row where it acts."""
    yield from (move.row(int(np.argmax(move.dt != 0))) for move in steps.acting_moves)
    yield from (each.take(np.flatnonzero(each.weights)[:1]) for each in steps.likelihoods if not each.is_empty)


def _has_no_closed_form(exact: Filter, step: Step) -> bool:
    try:
        exact.after(step)
    except (Declined, SeqbayesError) as trouble:  # an error is for the run to report, on its own row
        return isinstance(trouble, Declined)
    return False


def _describe(step: Move | Likelihood) -> str:
    if isinstance(step, Move):
        return shorten(", ".join(map(str, dict.fromkeys(step.transitions.values()))), 100)
    return shorten(step.describe(int(np.argmax(step.weights > 0))), 100)
