"""One key that is impossible makes the whole fleet so. This finds the row that is to blame, and says why."""

from collections.abc import Iterator

import attrs
import numpy as np

from seqbayes.arrays import quiet
from seqbayes.dist.base import Observed
from seqbayes.errors import ImpossibleObservationError, SeqbayesError
from seqbayes.expr import Scope, pick
from seqbayes.filters.nested.inner import Points
from seqbayes.filters.pooled import thresholds
from seqbayes.filters.pooled.draws import axes_of
from seqbayes.filters.pooled.fleet import Fleet
from seqbayes.filters.protocol import Declined, Filter, Reason
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals.mixtures import take

Fault = tuple[int, int, SeqbayesError | Declined]
"""A row; the position of its update, or -1 if the fault comes before those; and what the plain way raised."""

_AT_ONCE = 256  # keys that are tried at all the points


def first_faults(fleet: Fleet, draws: Scope) -> Iterator[Fault]:
    """The first in each key that is dead at some draws of the shared unknowns, and at others far beyond them."""
    steps, points, split = fleet.paths.steps, _stretched(fleet, draws), fleet.split
    if (row := split.closed_rows(steps)) < len(steps):
        alone = (attrs.evolve(steps, likelihoods=(each,)).take(slice(row, row + 1)) for each in steps.likelihoods)
        yield row, [*map(split.is_closed, alone)].index(False), Declined(Reason.NO_CLOSED_FORM)
        return
    first = fleet.take(np.arange(min(len(fleet), 8)))
    best = points.take((first.log_likelihoods(points) > -np.inf).sum(axis=0).argmax(keepdims=True))
    dead = np.concatenate([keys[~(fleet.take(keys).log_likelihoods(best)[:, 0] > -np.inf)] for keys in fleet.chunks()])
    for keys in (dead[start : start + _AT_ONCE] for start in range(0, len(dead), _AT_ONCE)):
        for key in keys[~(fleet.take(keys).log_likelihoods(points) > -np.inf).any(axis=1)].tolist():
            yield from _fault_of(fleet, key, best)
    for position, seen in enumerate(steps.likelihoods):
        if not seen.among(split.inner):
            yield from ((row, position, _impossible(seen, row)) for row in _impossible_rows(seen, points))


@quiet
def _stretched(fleet: Fleet, draws: Scope) -> Points:
    """The draws, ever further out, since a row may be possible only in a prior's tail.

    Then again, ever nearer to values of about 1, since every draw of a vague prior may overflow.
    """
    count = len(Points(dict(draws)))
    scope = take(draws, np.tile(np.arange(count), 2))
    outward, inward = (np.geomspace(1, most, count) for most in (thresholds.MOST_STRETCH, thresholds.MOST_SHRINK))
    for name, axis in axes_of(fleet.split.outer_priors, draws).items():
        coordinates = np.nan_to_num(axis.coordinate(draws[name]), posinf=0.0, neginf=0.0)  # rounded to a bound
        centre = np.median(coordinates)
        scope[name] = axis.value(np.r_[centre + outward * (coordinates - centre), coordinates / inward])
    return Points(scope)


def _impossible_rows(seen: Likelihood, points: Points) -> list[int]:
    """Of observations that use only shared unknowns."""
    rows = np.flatnonzero(seen.weights)
    for point in (points.take(slice(i, i + 1)) for i in range(len(points))):
        if len(rows):
            rows = rows[seen.take(rows).log_rows_or_nan(point.scope)[:, 0] == -np.inf]
    return list(rows.tolist())


def _impossible(seen: Likelihood, row: int) -> ImpossibleObservationError:
    return ImpossibleObservationError(
        f"observing {seen.describe(row)} is impossible at any value that the priors allow. "
        "Correct the value, or give the model a small chance of it."
    )


def _fault_of(fleet: Fleet, key: int, point: Points) -> Iterator[Fault]:
    given = {name: pick(values, (1,), 0) for name, values in point.scope.items()}
    inner, steps, row, position = fleet.alone(key), fleet.paths.steps, int(fleet.paths.starts[key]), -1
    try:
        for prior in inner.split.priors_of(inner.split.inner).values():
            prior.law({**point.scope, **dict.fromkeys(inner.split.inner, 0.0)})
        current: Filter = inner.start(point).batch[0]
        for row in range(*fleet.paths.starts[key : key + 2].tolist()):
            position = -1
            for move in (each.row(row) for each in steps.acting_moves if each.dt[row]):
                current = current.predict(attrs.evolve(move, covariates=move.covariates | given))
            for position, each in enumerate(steps.likelihoods):  # noqa: B007 (an error reports it)
                assert isinstance(each, Observed)
                if each.among(inner.split.inner) and not (seen := each.take(slice(row, row + 1))).is_empty:
                    current = current.after(seen := attrs.evolve(seen, covariates=seen.covariates | point.scope))
    except SeqbayesError as trouble:
        yield row, position, trouble
    except Declined as trouble:  # which a Gamma or a Beta does with an impossible value too
        anywhere = dict.fromkeys(inner.split.inner, np.array([0.5]))
        is_impossible = position >= 0 and seen.log_value(anywhere, or_nan=True) == -np.inf
        yield row, position, _impossible(steps.likelihoods[position], row) if is_impossible else trouble
