"""The inner unknowns on an earlier row, given all the rows: an exact smoother at each of the outer points.

Memory may not hold every row at every point. So summaries are summed over a few points at a time, and queries get
their filters from a window of rows.
"""

from collections.abc import Collection, Iterator
from typing import TypeVar

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.dist.base import Observed
from seqbayes.errors import ModelError
from seqbayes.expr import Scope
from seqbayes.filters.grid.still.thresholds import ALIAS_LIMIT
from seqbayes.filters.nested.inner import Filters, Inner, Points, moments_of
from seqbayes.filters.nested.split import Exact
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Moments
from seqbayes.marginals.mixtures import take
from seqbayes.transitions import Move

Step = TypeVar("Step", Move, Observed)

_WINDOW = 2**25  # numbers in the smoothed filters that are kept, of some rows at every point
_TILE = 2**19  # numbers in those that are worked out at once, of every row at some points
_WIDEST = 1e70  # an sd that only a grid's far probes reach; the smoother's products of variances overflow from 1e77
_LEFT_OUT, _RIM = 1e-10, 1e-7  # the probability of the lightest points, and of those that show if they would matter


@attrs.define(eq=False)
class Hindsight:
    start: Inner
    steps: Steps
    final: Inner
    window: tuple[Points, range, Filters] | None = None
    """At the points that the final filter keeps. Rows are asked for in order, so most are in it."""

    @quiet
    def moments(self, points: Points, weights: Array, classes: Array, on_face: Array) -> tuple[Moments, Array]:
        """Those of the inner unknowns on every row, and the rows on which the points are enough for them.

        They are if each class of points gives the same, and little of a variance comes from the faces or the rim.
        """
        order = np.argsort(weights)
        lighter = np.cumsum(weights[order])
        order, lighter = order[lighter > _LEFT_OUT][::-1], lighter[lighter > _LEFT_OUT][::-1]
        groups = np.column_stack([np.eye(classes.max() + 1)[classes[order]], on_face[order] | (lighter < _RIM)])
        groups, centres, sums = groups * weights[order, None], None, np.zeros(())
        for some, batch in self._tiles(points.take(order)):
            means, sds = (each.reshape(len(each), -1, len(self.steps)).swapaxes(1, 2) for each in moments_of(batch))
            centres = means[..., :1] if centres is None else centres
            sums = sums + np.array([means - centres, np.square(means - centres) + sds * sds]) @ groups[some]
        assert centres is not None
        masses = groups[:, :-1].sum(axis=0)
        shift, square = sums[..., :-1].sum(axis=-1, keepdims=True) / masses.sum()
        variance = square - shift * shift
        firsts, seconds = sums[..., :-1] / masses
        strays = np.maximum(np.abs(firsts - shift) / np.sqrt(variance), np.abs(seconds - square) / variance / 2)
        doubt = np.maximum(strays.max(axis=-1), sums[1, ..., -1] / variance[..., 0])
        return ((centres + shift)[..., 0], np.sqrt(variance[..., 0])), ~(doubt > ALIAS_LIMIT).any(axis=0)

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
        final = self.final.at(points)
        alive = np.flatnonzero(final.log_likelihoods > -np.inf)
        try:
            parts = [final, *self._on_rows(points.take(alive), rows)]
        except ModelError:  # a probe only watches for a heavy tail, which its last row shows as well
            sds = moments_of(final.batch)[1][:, alive]
            alive = alive[~((sds > _WIDEST) & (sds < np.inf)).any(axis=0)]
            parts = [final, *self._on_rows(points.take(alive), rows)]
        places = np.repeat(np.arange(len(points))[:, None], len(rows), axis=1)  # the others stay as they are
        places[alive] = len(points) + np.arange(len(alive) * len(rows)).reshape(-1, len(rows))
        batch, logs = Filters.joined(parts).batch.take(places.ravel()), final.log_likelihoods.repeat(len(rows))
        return Filters(batch, np.where(logs > -np.inf, logs - batch.log_likelihoods, -np.inf))

    def _on_rows(self, points: Points, rows: range) -> Iterator[Filters]:
        for _, batch in self._tiles(points):
            wanted = (np.arange(0, len(batch), len(self.steps))[:, None] + rows).ravel()
            yield Filters(batch.take(wanted), np.zeros(len(wanted)))

    def _tiles(self, points: Points) -> Iterator[tuple[slice, Exact]]:
        """Some of the points, and every row at the first of those, then at the second, and so on."""
        length = len(self.steps)
        size = max(1, _TILE // (length * self.start.split.numbers))
        for part in (slice(first, first + size) for first in range(0, len(points), size)):
            some = points.take(part)
            yield part, smooth_each(self.start.at(some).batch, self.steps, np.array([0, length]), some)


def with_given(steps: Steps, given: Scope) -> Steps:
    """With values of the outer unknowns as covariates, which have an entry for each row."""

    def with_own(step: Step, names: Collection[str]) -> Step:
        return attrs.evolve(step, covariates=step.covariates | {k: v for k, v in given.items() if k in names})

    seen = (with_own(each, each.distribution.names) for each in steps.likelihoods if isinstance(each, Observed))
    return Steps(len(steps), tuple(with_own(move, move.names) for move in steps.moves), tuple(seen))


def smooth_each(batch: Exact, steps: Steps, starts: Array, points: Points) -> Exact:
    """From a filter for each key at the first point, then at the second, and so on: those on each row, likewise."""
    length = len(steps)
    rows = steps.take(np.tile(np.arange(length), len(points)))
    rows = attrs.evolve(rows, likelihoods=tuple(each for each in rows.likelihoods if each.among(batch.unknowns)))
    rows = with_given(rows, take(points.scope, np.repeat(np.arange(len(points)), length)))
    firsts = np.add.outer(np.arange(len(points)) * length, starts[:-1])
    if (smoothed := batch.smooth(rows, np.append(firsts, len(rows)))) is None:
        raise ModelError("smoothing overflowed. Use narrower priors, or units that keep the unknowns nearer 1.")
    return smoothed


@attrs.frozen(eq=False)
class Smoothed(Inner):
    """It starts from a smoothed row, in place of the priors."""

    from_priors = False

    hindsight: Hindsight = attrs.field(kw_only=True)
    row: int = attrs.field(kw_only=True)

    def start(self, points: Points) -> Filters:
        return self.hindsight.at(points, self.row)
