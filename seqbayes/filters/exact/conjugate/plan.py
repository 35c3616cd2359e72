"""Turn steps into the tables of the conjugate kernel, once for each value of some parameters."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.base import Observed
from seqbayes.dist.domains import PROBABILITY
from seqbayes.expr import Scope, evaluate_numbers
from seqbayes.filters.exact.tiles import log_fates
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Forget

HUGE = 1e290  # an exposure of which many can still be summed


class Rows(NamedTuple):
    """A likelihood's closed-form shape, in the terms that `absorb` takes."""

    fits: Array
    log_constant: Array
    u: Array
    """Successes, events, or the size of a sample."""
    v: Array
    """Failures, exposure, or the mean of that sample."""


@quiet
def plan_each(
    steps: Steps,
    name: str,
    parameters: Scope,
    count: int,
    rows_of: Callable[[Likelihood], Rows | None],
    state_of: Callable[[Distribution, Scope], Sequence[Numbers]],
) -> tuple[Array, Array, Array]:
    """The kernel's `kept`, `toward` and `data`: all the rows at the first value, then at the second, and so on."""
    across, moves = {key: values[:, None] for key, values in parameters.items()}, steps.acting_moves
    shape, length = (count, len(steps)), count * len(steps)
    kept, toward = np.ones((len(moves), *shape)), np.zeros((len(moves), *shape, 2))
    data = np.zeros((len(moves) + len(steps.likelihoods), 3, *shape))
    for i, move in enumerate(moves):
        step, scope = move.transitions[name], {**move.scope, **across}
        assert isinstance(step, Forget)
        fates, toward[i, ..., 0], toward[i, ..., 1] = state_of(step.toward_of(name), scope)
        sound = PROBABILITY.holds(keep := evaluate_numbers(step.keep, scope))
        kept[i] = np.where(sound, np.maximum(keep**move.dt, math.ulp(0.0)), 1.0)
        _kill(data[i], np.where(move.dt != 0, fates + log_fates(sound, [step.keep], scope), 0.0))
    for columns, seen in zip(data[len(moves) :], steps.likelihoods, strict=True):
        assert isinstance(seen, Observed)
        rows = rows_of(attrs.evolve(seen, covariates={**seen.covariates, **across}))
        assert rows is not None
        fits, columns[0], columns[1], columns[2] = rows
        if not (fits := fits & (columns[2] < HUGE)).all():
            _kill(columns, log_fates(fits, seen.distribution.expressions, {**seen.covariates, **across, name: 0.5}))
    return kept.reshape(len(moves), length), toward.reshape(len(moves), length, 2), data.reshape(len(data), 3, length)


def _kill(columns: Array, fates: Array) -> None:
    """Where there is a fate, put a harmless observation that has it as its log constant."""
    dead = (fates := np.broadcast_to(fates, columns.shape[1:])) != 0
    columns[0, dead], columns[1, dead], columns[2, dead] = fates[dead], 0.0, 1.0
