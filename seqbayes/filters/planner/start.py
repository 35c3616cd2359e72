"""The filter to start a model on, and why."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeAlias

import attrs
import numpy as np

from seqbayes.dist import Distribution
from seqbayes.errors import SeqbayesError, shorten
from seqbayes.expr import Expr, Scope
from seqbayes.filters.exact.chain.filter import ChainBatch
from seqbayes.filters.exact.conjugate.beta import BetaFilter
from seqbayes.filters.exact.conjugate.gamma import GammaFilter
from seqbayes.filters.exact.conjugate.normal import NormalInverseGammaFilter
from seqbayes.filters.exact.kalman.filter import KalmanBatch
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.nested.grid import NestedGrid
from seqbayes.filters.nested.inner import Inner
from seqbayes.filters.nested.particles import NestedParticles
from seqbayes.filters.nested.queries import has_closed_form
from seqbayes.filters.nested.split import Split
from seqbayes.filters.nested.switching.filter import Switching
from seqbayes.filters.nested.switching.regimes import Regimes
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.protocol import MOST_UNKNOWNS, USUAL, Batch, Declined, Filter, Sampling
from seqbayes.filters.steps import Step, Steps
from seqbayes.hidden import shown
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
    queries: Sequence[Expr | Distribution] = ()
    """What will be asked about on every row."""

    def batch(self, covariates: Scope, count: int) -> Batch | None:
        """An exact filter for each entry of the covariates that the priors use, if there is a closed form."""
        if self.asked != "auto" or self._best_split:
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
            if not split.is_closed(self.steps):
                yield "That closed form does not hold for a bound, so from the first one on every unknown is numerical."
                if self.choice[0] == "grid" and len(self.priors) == MOST_UNKNOWNS and self.steps.acting_moves:
                    yield "A grid of three unknowns can then take seconds a row; --belief particle is far quicker."
        elif regimes := self._regimes:
            yield (
                f"Exact: {_listed(regimes.gaussians)}, by a Kalman filter on each particle, until any reading that is "
                f"a bound. Only the paths of {_listed(regimes.states)} are drawn."
            )
        elif self._exact is not None:
            for step in _first_of_each(self.steps):
                if _has_no_closed_form(self._exact, step):
                    yield f"That form does not hold for {describe(step)}."
        elif moving := dict.fromkeys(name for move in self.steps.acting_moves for name in move.transitions):
            yield f"The state moves ({_listed(moving)}), so it is carried from row to row."
        else:
            yield "Nothing moves, so the posterior is kept true to the priors and all the rows."

    @functools.cached_property
    def _split(self) -> Split | None:
        """A query with no closed form would place a new lattice on every row, where a plain still grid keeps one."""
        split = self._best_split
        if split and self.asked != "particle" and fit_a_grid(self.priors) and not self.steps.acting_moves:
            return split if all(has_closed_form(split, query) for query in self.queries) else None
        return split

    @functools.cached_property
    def _best_split(self) -> Split | None:
        """Without the steps, only for priors that no plain filter of the kind could hold."""
        if len(self.steps):
            split = Split.best(self.priors, [self.steps])
            split = split if split and split.pays([self.steps]) else None
        elif self.asked == "grid" or not all(prior.proper for prior in self.priors.values()):
            split = None if fit_a_grid(self.priors) else Split.best(self.priors, [])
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
        if not (fit_a_grid(self.priors) or len(self.steps)) and (exact := _closed_form(self.priors, {}, 1)):
            return exact[0]  # until a step shows which of them a grid must hold
        still = StillGrid.of(self.priors)
        provisional = self.asked == "auto" and KalmanBatch.for_each(self.priors, {}, 1) is not None
        return attrs.evolve(still, target=attrs.evolve(still.target, provisional=provisional))


def fit_a_grid(priors: dict[str, Distribution]) -> bool:
    return len(priors) <= MOST_UNKNOWNS and not any(prior.discrete for prior in priors.values())


def _closed_form(priors: dict[str, Distribution], covariates: Scope, count: int) -> Batch | None:
    return next((batch for form in _CLOSED_FORMS if (batch := form(priors, covariates, count)) is not None), None)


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


def describe(step: Move | Likelihood) -> str:
    if isinstance(step, Move):
        return shorten(", ".join(map(str, dict.fromkeys(step.transitions.values()))), 100)
    return shorten(step.describe(int(np.argmax(step.weights > 0))), 100)
