"""Taking a step by whichever filter can: the present one, or the nearest that can take over from it."""

import functools
from collections.abc import Sequence
from typing import Any, cast

from seqbayes.dist import Distribution
from seqbayes.errors import ModelError
from seqbayes.expr import Constant, Name
from seqbayes.filters.exact.kalman.filter import KalmanBatch
from seqbayes.filters.grid.bounds import after_bound
from seqbayes.filters.grid.filter import GridFilter
from seqbayes.filters.grid.moving.filter import MovingGrid
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.nested.filter import Nested
from seqbayes.filters.nested.switching.filter import Switching
from seqbayes.filters.particle.bootstrap.filter import Bootstrap
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.planner.nesting import reconsidered, replanned
from seqbayes.filters.planner.start import describe, fit_a_grid
from seqbayes.filters.protocol import MOST_UNKNOWNS, USUAL, Batch, Declined, Filter, Reason, Sampling
from seqbayes.filters.steps import Step, Steps
from seqbayes.hidden import owner_of
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Move

_STILL = {StillGrid, StillParticles}


def advance(current: Filter, step: Step, sampling: Sampling = USUAL) -> Filter:
    """The filter after a step, which is another one if this one declines it."""
    if type(current) in _STILL and not sampling.planned:  # a Python loop would feel an isinstance
        current = reconsidered(cast(StillGrid | StillParticles, current), step, sampling)
    try:
        return current.after(step, sampling)
    except Declined as declined:
        reason, (current, rest) = declined.reason, declined.progress or (current, cast(Any, step))
    return _by_successor(current, rest, reason, sampling)


def _by_successor(current: Filter, step: Move | Likelihood, reason: Reason, sampling: Sampling) -> Filter:
    """After a step that was declined. The nearer a successor is, the sooner it is tried."""
    if isinstance(current, Switching):
        return current.handed_over(step)
    if reason is Reason.BOUND and isinstance(current, GridFilter):
        assert isinstance(step, Move)
        return after_bound(current, step)
    if reason is Reason.MOVES and (moving := _moving(current)):
        return advance(moving, step)
    if (nested := replanned(current, Steps.of_step(step), sampling)) is not current:
        return advance(nested, step, sampling)
    if isinstance(step, Move) and not isinstance(current, Nested):
        for each in (each for each in step.transitions.values() if each.between_states):
            raise each.refusal(current.kind.title().replace("-", ""))
        if priors := _drawn_from_a_point(current, step):
            return _numerical(priors, (), current.log_evidence, sampling)
    return advance(hand_over(current, describe(step), sampling), step, sampling._replace(planned=True))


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
    if isinstance(exact, Nested) and (exact.kind == "particle" or not fit_a_grid(exact.split.priors)):
        return exact.as_particles({name: Name(name) for name in exact.split.inner}, sampling)
    priors, history = exact.as_priors()
    for name in (name for name, prior in priors.items() if prior.lacks_density({})):
        raise ModelError(
            f"a {exact.kind.title()} belief has no closed form for {what}, and no other can take over "
            f'"{owner_of(name)}", which is known exactly. Give it an sd above 0.'
        )
    plain = _numerical(priors, history, exact.log_evidence, sampling)
    return plain.in_place_of(exact.outer) if isinstance(plain, StillGrid) and isinstance(exact, Nested) else plain


def _numerical(
    priors: dict[str, Distribution], history: Sequence[Likelihood], log_evidence: float, sampling: Sampling
) -> Filter:
    """A grid if one can hold the unknowns, or else particles. It goes on from this evidence."""
    if len(priors) <= MOST_UNKNOWNS:
        return StillGrid.of(priors, history, log_evidence)
    drawn = StillParticles.start(priors, sampling.particles, sampling.seed)
    return functools.reduce(StillParticles.update, history, drawn).going_on_from(log_evidence)


def _moving(still: Filter) -> Filter | None:
    """The same belief, in the filter of its kind for unknowns that move."""
    if isinstance(still, StillGrid) and still.improper:  # which declines a move only if it is provisional
        diffuse = KalmanBatch.from_priors(still.target.distributions, {}, 1)
        return None if diffuse is None else advance_all(diffuse[0], still.target.history.batches)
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
