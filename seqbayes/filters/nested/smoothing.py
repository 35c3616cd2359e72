"""The inner unknowns on an earlier row, given all the rows: an exact smoother at each of the outer points."""

import attrs
import numpy as np

from seqbayes.arrays import quiet
from seqbayes.dist.base import Observed
from seqbayes.errors import ModelError
from seqbayes.filters.nested.inner import Filters, Inner, Points
from seqbayes.filters.steps import Steps
from seqbayes.marginals.mixtures import take

_WINDOW = 2**24  # numbers in the smoothed filters that are kept, of some rows at every point
_TILE = 2**21  # numbers in those that are worked out at once, of every row at some points


@attrs.define(eq=False)
class Hindsight:
    start: Inner
    steps: Steps
    final: Inner
    window: tuple[Points, range, Filters] | None = None
    """At the points that the final filter keeps. Rows are asked for in order, so most are in it."""

    def at(self, points: Points, row: int) -> Filters:
        kept = self.final.memo.kept
        if kept is None or (where := kept[0].find(points)) is None:
            return self._smoothed(points, range(row, row + 1))
        if (window := self.window) is None or row not in window[1]:
            count = max(1, _WINDOW // (len(kept[0]) * self.start.split.numbers))
            rows = range(len(self.steps))[row : row + count]
            window = self.window = kept[0], rows, self._smoothed(kept[0], rows)
        return window[2].take(np.arange(len(kept[0]))[where] * len(window[1]) + row - window[1].start)

    @quiet
    def _smoothed(self, points: Points, rows: range) -> Filters:
        """These rows at the first point, then at the second, and so on. Each has the likelihood of all the rows."""
        final, length = self.final.at(points), len(self.steps)
        alive = np.flatnonzero(final.log_likelihoods > -np.inf)
        size, parts = max(1, _TILE // (length * self.start.split.numbers)), [final]
        for some in (points.take(alive[first : first + size]) for first in range(0, len(alive), size)):
            starts = np.arange(len(some) + 1) * length
            if (batch := self.start.at(some).batch.smooth(self._for_each(some), starts)) is None:
                raise ModelError("smoothing overflowed. Use narrower priors, or units that keep the unknowns nearer 1.")
            wanted = (starts[:-1, None] + rows).ravel()
            parts.append(Filters(batch.take(wanted), np.zeros(len(wanted))))
        places = np.repeat(np.arange(len(points))[:, None], len(rows), axis=1)  # a dead filter stays as it is
        places[alive] = len(points) + np.arange(len(alive) * len(rows)).reshape(-1, len(rows))
        batch, log_likelihoods = (
            Filters.joined(parts).batch.take(places.ravel()),
            final.log_likelihoods.repeat(len(rows)),
        )
        return Filters(batch, np.where(log_likelihoods > -np.inf, log_likelihoods - batch.log_likelihoods, -np.inf))

    def _for_each(self, points: Points) -> Steps:
        """The rows once for each point, as a fleet has them for each key."""
        steps, inner = self.steps.take(np.tile(np.arange(len(self.steps)), len(points))), self.start.split.inner
        given = take(points.scope, np.repeat(np.arange(len(points)), len(self.steps)))
        moves = (attrs.evolve(move, covariates=move.covariates | given) for move in steps.moves)
        seen = (each for each in steps.likelihoods if isinstance(each, Observed) and each.among(inner))
        return Steps(len(steps), tuple(moves), tuple(attrs.evolve(o, covariates=o.covariates | given) for o in seen))


@attrs.frozen(eq=False)
class Smoothed(Inner):
    """It starts from a smoothed row, in place of the priors."""

    hindsight: Hindsight = attrs.field(kw_only=True)
    row: int = attrs.field(kw_only=True)

    def start(self, points: Points) -> Filters:
        return self.hindsight.at(points, self.row)
