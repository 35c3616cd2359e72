"""A belief that was started from its priors alone may turn out to nest, once the steps are known."""

import contextlib
import functools
from collections.abc import Sequence

import attrs

from seqbayes.dist import Distribution
from seqbayes.filters.exact.conjugate.normal import NormalInverseGammaFilter
from seqbayes.filters.exact.kalman.filter import KalmanFilter
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.nested.filter import Nested
from seqbayes.filters.nested.grid import NestedGrid
from seqbayes.filters.nested.inner import Inner
from seqbayes.filters.nested.particles import NestedParticles
from seqbayes.filters.nested.past import Past
from seqbayes.filters.nested.split import Split
from seqbayes.filters.nested.switching.filter import Switching
from seqbayes.filters.nested.switching.regimes import Regimes
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.protocol import USUAL, Declined, Filter, Sampling
from seqbayes.filters.steps import Step, Steps
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Move


def replanned(current: Filter, steps: Steps, sampling: Sampling = USUAL) -> Filter:
    """The same belief as a nested filter, if that suits it and these steps best."""
    if (model := _model_of(current)) is None:
        return current
    priors, past = model
    outer = current.outer if isinstance(current, Nested) else current
    if isinstance(outer, StillParticles):
        sampling = Sampling(outer.asked, outer.key)
    split = Split.best(priors, [*past, steps])
    if split is None or not split.pays([*past, steps]):
        return _switching(current, priors, past, steps, sampling) or current
    if isinstance(current, Nested) and current.split.inner == split.inner:
        return current
    if not all(map(split.is_closed, [*past, steps.take(slice(1))])):
        return current
    inner = Inner(split, functools.reduce(Past.add, past, Past()))
    if isinstance(outer, StillParticles) or not split.fits_a_grid:
        return NestedParticles.start(inner, current.log_evidence, sampling)
    grid = NestedGrid.start(inner, current.log_evidence)
    return attrs.evolve(grid, outer=grid.outer.in_place_of(outer)) if isinstance(outer, StillGrid) else grid


def reconsidered(still: StillGrid | StillParticles, step: Step, sampling: Sampling) -> Filter:
    """A filter that was chosen from the priors alone learns the rest of the model from its first update, or a move."""
    if isinstance(step, Move) and isinstance(still, StillGrid) and still.target.is_unchanged_by(step):
        return still
    if isinstance(step, Move) or (isinstance(step, Likelihood) and not still.target.history.newest):
        return replanned(still, Steps.of_step(step), sampling)
    return still


def _switching(
    current: Filter, priors: dict[str, Distribution], past: list[Steps], steps: Steps, sampling: Sampling
) -> Filter | None:
    """An opening move is left to still particles, which can then temper a first reading that has no closed form."""
    if not (past or steps.likelihoods) and isinstance(current, StillParticles):
        return None
    if (regimes := Regimes.suiting(priors, [*past, steps])) is None:
        return None
    later: Filter = Switching.start(regimes, priors, sampling)
    with contextlib.suppress(Declined):
        for step in (step for each in past for row in range(len(each)) for step in each.own_on(row)):
            later = later.after(step)
        return later
    return None


def _model_of(current: Filter) -> tuple[dict[str, Distribution], list[Steps]] | None:
    """Priors, and the steps since, that make this belief; if it knows any, and has no lasting warning to lose."""
    steps: Sequence[Move | Likelihood]
    match current:
        case Nested() if current.inner.from_priors:
            return current.split.priors, list(current.inner.past.blocks)
        case StillGrid() if current.target.distributions and not current.inherited.warning:
            priors, steps = current.target.distributions, [*current.target.history.batches]
        case StillParticles(target=target) if not (target.proposal or current.warning):
            priors, steps = target.priors, [*filter(None, [target.first_move]), *target.history.batches]
        case KalmanFilter() | NormalInverseGammaFilter():
            priors, steps = current.as_priors()
        case _:
            return None
    return priors, list(map(Steps.of_step, steps))
