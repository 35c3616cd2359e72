"""One key that is impossible makes the whole fleet so. This finds the row that is to blame, and says why."""

from collections.abc import Iterator

import attrs
import numpy as np

from seqbayes.dist.base import Observed
from seqbayes.errors import SeqbayesError
from seqbayes.expr import Scope, pick
from seqbayes.filters.nested.inner import Points
from seqbayes.filters.pooled.fleet import Fleet
from seqbayes.filters.protocol import Declined, Filter, Reason

Fault = tuple[int, int, SeqbayesError | Declined]
"""A row; the position of its update, or -1 if the fault comes before those; and what the plain way raised."""


def first_faults(fleet: Fleet, draws: Scope) -> Iterator[Fault]:
    """The first in each key that is dead at every one of some values of the shared unknowns."""
    steps, points, split = fleet.paths.steps, Points(dict(draws)), fleet.split
    if (row := split.closed_rows(steps)) < len(steps):
        alone = (attrs.evolve(steps, likelihoods=(each,)).take(slice(row, row + 1)) for each in steps.likelihoods)
        yield row, [*map(split.is_closed, alone)].index(False), Declined(Reason.NO_CLOSED_FORM)
        return
    first = fleet.take(np.arange(min(len(fleet), 8)))
    best = points.take((first.log_likelihoods(points) > -np.inf).sum(axis=0).argmax(keepdims=True))
    dead = np.concatenate([keys[~(fleet.take(keys).log_likelihoods(best)[:, 0] > -np.inf)] for keys in fleet.chunks()])
    for keys in np.split(dead, np.arange(256, len(dead), 256)) if len(dead) else ():
        for key in keys[~(fleet.take(keys).log_likelihoods(points) > -np.inf).any(axis=1)].tolist():
            yield from _fault_of(fleet, key, best)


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
                    current = current.after(attrs.evolve(seen, covariates=seen.covariates | point.scope))
    except (SeqbayesError, Declined) as trouble:
        yield row, position, trouble
