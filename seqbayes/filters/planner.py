"""The one place that picks a filter: at the start, from the whole model, and again whenever one declines a step."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, TypeAlias, cast

import attrs
import numpy as np

from seqbayes.dist import Distribution
from seqbayes.errors import ModelError, SeqbayesError, shorten
from seqbayes.expr import Constant, Name, Scope
from seqbayes.filters.exact.chain.filter import ChainBatch
from seqbayes.filters.exact.conjugate.beta import BetaFilter
from seqbayes.filters.exact.conjugate.gamma import GammaFilter
from seqbayes.filters.exact.conjugate.normal import NormalInverseGammaFilter
from seqbayes.filters.exact.kalman.filter import KalmanBatch, KalmanFilter
from seqbayes.filters.grid.bounds import after_bound
from seqbayes.filters.grid.filter import GridFilter
from seqbayes.filters.grid.moving.filter import MovingGrid
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.nested.filter import Nested
from seqbayes.filters.nested.grid import NestedGrid
from seqbayes.filters.nested.inner import Inner
from seqbayes.filters.nested.particles import NestedParticles
from seqbayes.filters.nested.past import Past
from seqbayes.filters.nested.smoothing import Smoothed
from seqbayes.filters.nested.split import Split
from seqbayes.filters.nested.switching.filter import Switching
from seqbayes.filters.nested.switching.regimes import Regimes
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
        if self.asked != "auto" or self._split:
            return None
        batch = _closed_form(self.priors, covariates, count)
        return None if isinstance(batch, KalmanBatch) and not (batch.proper or self._starts_diffuse) else batch

    @property
    def _starts_diffuse(self) -> bool:
        """Flat priors that fit a grid go on one, unless the steps are known to be linear."""
        is_known, whole = bool(self.steps.moves or self.steps.likelihoods), Split(self.priors, tuple(self.priors))
        return len(self.priors) > MOST_UNKNOWNS or (is_known and whole.holds([self.steps]))

    @functools.cached_property
    def choice(self) -> tuple[str, str]:
        """The kind of belief, and why."""
        if self.asked != "auto":
            return self.asked, "it was asked for"
        if self._exact is not None:
            return self._exact.kind, "the priors have that closed form, which is exact"
        numerical = self._split.outer_priors if self._split else self.priors
        if len(numerical) > MOST_UNKNOWNS:
            return "particle", f"a grid cannot hold {len(numerical)} unknowns"
        if any(prior.discrete for prior in numerical.values()):
            return "particle", "a grid cannot hold a discrete unknown"
        if self._split and not self._split.fits_a_grid:
            return "particle", "a grid has no room for so large an exact filter in each of its cells"
        what = "some unknowns have" if self._split else "the priors have"
        return "grid", f"{what} no closed form, and a grid holds up to three continuous unknowns"

    def start(self, sampling: Sampling = USUAL) -> Filter:
        kind, _ = self.choice
        if kind == "particle" and self._split:
            return NestedParticles.start(Inner(self._split), 0.0, sampling)
        if self._regimes:
            return Switching.start(self._regimes, self.priors, sampling)
        if kind == "particle":
            return StillParticles.start(self.priors, sampling.particles, sampling.seed)
        if kind == "grid":
            return self._grid
        assert self._exact is not None, f"the planner has no way to start a {kind} filter"
        return self._exact

    def remarks(self) -> Iterator[str]:
        """What the transitions and the likelihoods mean for that choice."""
        if split := self._split:
            how = "a sum over its states" if split.is_chain else "a Kalman filter"
            yield f"Exact: {_listed(split.inner)}, by {how} at each value of what is numerical: {_listed(split.outer)}."
            if split.closed_rows(self.steps) < len(self.steps):
                yield "That closed form does not hold for a bound, so from the first one on every unknown is numerical."
        elif regimes := self._regimes:
            yield (
                f"Exact: {_listed(regimes.gaussians)}, by a Kalman filter on each particle, until any reading that is "
                f"a bound. Only the paths of {_listed(regimes.states)} are drawn."
            )
        elif self._exact is not None:
            for step in _first_of_each(self.steps):
                if _has_no_closed_form(self._exact, step):
                    yield f"That form does not hold for {_describe(step)}."
        elif moving := dict.fromkeys(name for move in self.steps.acting_moves for name in move.transitions):
            yield f"The state moves ({_listed(moving)}), so it is carried from row to row."
        else:
            yield "Nothing moves, so the posterior is kept true to the priors and all the rows."

    @functools.cached_property
    def _split(self) -> Split | None:
        """Without the steps, only for priors that no plain filter of the kind could hold."""
        if len(self.steps):
            split = Split.best(self.priors, [self.steps])
            split = split if split and split.pays([self.steps]) else None
        elif self.asked == "grid" or not all(prior.proper for prior in self.priors.values()):
            split = None if _fit_a_grid(self.priors) else Split.best(self.priors, [])
        else:
            return None
        return split if split and split.outer and (split.fits_a_grid or self.asked != "grid") else None

    @functools.cached_property
    def _regimes(self) -> Regimes | None:
        return None if self._split or self.asked == "grid" else Regimes.suiting(self.priors, [self.steps])

    @functools.cached_property
    def _exact(self) -> Filter | None:
        return None if (batch := self.batch({}, 1)) is None else batch[0]

    @functools.cached_property
    def _grid(self) -> Filter:
        """It draws no random numbers, so any number of keys can share it."""
        if self._split:
            return NestedGrid.start(Inner(self._split), 0.0)
        if not (_fit_a_grid(self.priors) or len(self.steps)) and (exact := _closed_form(self.priors, {}, 1)):
            return exact[0]  # until a step shows which of them a grid must hold
        still = StillGrid.of(self.priors)
        provisional = self.asked == "auto" and KalmanBatch.for_each(self.priors, {}, 1) is not None
        return attrs.evolve(still, target=attrs.evolve(still.target, provisional=provisional))


def _fit_a_grid(priors: dict[str, Distribution]) -> bool:
    return len(priors) <= MOST_UNKNOWNS and not any(prior.discrete for prior in priors.values())


def _closed_form(priors: dict[str, Distribution], covariates: Scope, count: int) -> Batch | None:
    return next((batch for form in _CLOSED_FORMS if (batch := form(priors, covariates, count)) is not None), None)


def replanned(current: Filter, steps: Steps, sampling: Sampling = USUAL) -> Filter:
    """The same belief as a nested filter, if that suits it and these steps best."""
    if (model := _model_of(current)) is None:
        return current
    priors, past = model
    split = Split.best(priors, series := [*past, steps])
    if split is None or not split.pays(series):
        return _switching(current, priors, past, steps, sampling) or current
    if any(split.closed_rows(each) < len(each) for each in past):
        return current
    if split.closed_rows(steps) < min(1, len(steps)) or (
        isinstance(current, Nested) and split.inner == current.split.inner
    ):
        return current
    inner, drawn = Inner(split, functools.reduce(Past.add, past, Past())), getattr(current, "outer", current)
    if isinstance(drawn, StillParticles):
        return NestedParticles.start(inner, current.log_evidence, Sampling(drawn.asked, drawn.key))
    if split.fits_a_grid:
        return NestedGrid.start(inner, current.log_evidence)
    return NestedParticles.start(inner, current.log_evidence, sampling)


def _switching(
    current: Filter, priors: dict[str, Distribution], past: list[Steps], steps: Steps, sampling: Sampling
) -> Filter | None:
    """An opening move is left to still particles, which can then temper a first reading that has no closed form."""
    if not (past or steps.likelihoods) and isinstance(current, StillParticles):
        return None
    if (regimes := Regimes.suiting(priors, [*past, steps])) is None:
        return None
    if isinstance(drawn := getattr(current, "outer", current), StillParticles):
        sampling = Sampling(drawn.asked, drawn.key)
    later: Filter = Switching.start(regimes, priors, sampling)
    with contextlib.suppress(Declined):
        for step in (step for each in past for row in range(len(each)) for step in each.own_on(row)):
            later = later.after(step)
        return later
    return None


def _model_of(current: Filter) -> tuple[dict[str, Distribution], list[Steps]] | None:
    """Priors, and the steps since, that make this belief; if it knows any."""
    steps: Sequence[Move | Likelihood]
    match current:
        case Nested() if not isinstance(current.inner, Smoothed):
            return current.split.priors, list(current.inner.past.blocks)
        case StillGrid() if current.target.distributions and not current.inherited.warning:
            priors, steps = current.target.distributions, [*current.target.history.batches]
        case StillParticles(target=target) if not target.proposal:
            priors, steps = target.priors, [*filter(None, [target.first_move]), *target.history.batches]
        case KalmanFilter() | NormalInverseGammaFilter():
            priors, steps = current.as_priors()
        case _:
            return None
    return priors, list(map(Steps.of_step, steps))


def advance(current: Filter, step: Step, sampling: Sampling = USUAL) -> Filter:
    """The filter after a step, which is another one if this one declines it."""
    if not sampling.planned and isinstance(current, StillGrid | StillParticles):
        current = _reconsidered(current, step, sampling)
    try:
        return current.after(step, sampling)
    except Declined as declined:
        reason, rest = declined.reason, cast(Any, step)
        current, rest = declined.progress or (current, rest)
    if isinstance(current, Switching):
        return current.handed_over(rest)
    if reason is Reason.BOUND and isinstance(current, GridFilter):
        return after_bound(current, rest)
    if reason is Reason.MOVES and (moving := _moving(current)):
        return advance(moving, rest)
    if (nested := replanned(current, Steps.of_step(rest), sampling)) is not current:
        return advance(nested, rest, sampling)
    if isinstance(rest, Move) and not isinstance(current, Nested):  # with no nearer successor, a grid or particles
        for each in (each for each in rest.transitions.values() if each.between_states):
            raise each.refusal(current.kind.title().replace("-", ""))
        if priors := _drawn_from_a_point(current, rest):
            return _numerical(priors, (), current.log_evidence, sampling)
    return advance(hand_over(current, _describe(rest), sampling), rest, sampling._replace(planned=True))


def _reconsidered(still: StillGrid | StillParticles, step: Step, sampling: Sampling) -> Filter:
    """A filter that was chosen from the priors alone learns the rest of the model from its first update, or a move."""
    if isinstance(step, Move) and isinstance(still, StillGrid) and still.target.is_unchanged_by(step):
        return still
    if isinstance(step, Move) or (isinstance(step, Likelihood) and not still.target.history.newest):
        return replanned(still, Steps.of_step(step), sampling)
    return still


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
    if isinstance(exact, Nested) and (exact.kind == "particle" or not _fit_a_grid(exact.split.priors)):
        return exact.as_particles({name: Name(name) for name in exact.split.inner}, sampling)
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


def _listed(names: Iterable[str]) -> str:
    return shorten(", ".join(shown(names)), 200)


def _describe(step: Move | Likelihood) -> str:
    if isinstance(step, Move):
        return shorten(", ".join(map(str, dict.fromkeys(step.transitions.values()))), 100)
    return shorten(step.describe(int(np.argmax(step.weights > 0))), 100)
