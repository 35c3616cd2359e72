"""Exact filters on the cells of a still grid."""

import functools
from collections.abc import Generator, Mapping
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.expr import Expr, Value
from seqbayes.filters.grid.still.error import ErrorEstimator
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.grid.still.thresholds import NEGLIGIBLE
from seqbayes.filters.nested.filter import Nested
from seqbayes.filters.nested.inner import Filters, Inner, Points, moments_of
from seqbayes.filters.nested.likelihoods import Integrated, observed_rows, watched
from seqbayes.filters.nested.smoothing import Hindsight
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.protocol import MOST_UNKNOWNS, USUAL, Filter, Record, Sampling, Scan
from seqbayes.filters.steps import Steps
from seqbayes.kernels.compiler import to_be_repeated
from seqbayes.likelihoods import Moments
from seqbayes.marginals.densities import on_faces, parity_classes

_BLOCK = 2**18  # numbers in the exact filters of a block of rows: few enough to stay in the processor's cache
_FEWEST_ROWS, _LARGEST_BLOCK = 8, 2**23  # on a large lattice a block must still repay its transition matrices


@attrs.frozen(eq=False)
class NestedGrid(Nested[StillGrid]):
    kind, form = "grid", "nested-grid"

    @classmethod
    def start(cls, inner: Inner, log_evidence: float) -> Self:
        return cls(StillGrid.of(inner.split.outer_priors, [Integrated(inner)], log_evidence), inner)

    def points(self) -> tuple[Points, Array]:
        return _points_of(self.outer.estimator), self.outer.logs[: self.outer.estimator.lattice.size]

    def _orders(self, residuals: Array, sds: Array, weights: Array) -> Array:
        return np.array(self.outer.estimator.orders[len(self.split.outer) :])

    def _smoothed_rows(self, hindsight: Hindsight) -> tuple[Moments, Array]:
        (points, _, log_weights), shape = self._kept(), self.outer.estimator.lattice.shape
        return hindsight.moments(points, np.exp(log_weights), parity_classes(shape).ravel(), on_faces(shape).ravel())

    def _as_particles(self, sampling: Sampling) -> StillParticles:
        drawn = StillParticles.start(self.split.outer_priors, sampling.particles, sampling.seed)
        rows = np.array(list(self.outer.sample(drawn.asked, (stream := drawn.stream()).generator()).values()))
        target = attrs.evolve(drawn.target, log_scale=self.outer.log_offset)
        cloud = attrs.evolve(Cloud.of(rows), log_evidence=float(np.nan_to_num(self.outer.log_evidence)))
        return attrs.evolve(drawn, cloud=cloud, counter=stream.counter, target=target, first_warning=self.warning)

    def holding(self, quantities: Mapping[str, Expr]) -> Filter:
        if len(self.split.outer) + len(quantities) > MOST_UNKNOWNS:
            return self.as_particles(quantities, USUAL)
        priors, joint = self._joint(quantities)
        return StillGrid.of(priors, [joint])

    def rough_sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        """The inner unknowns come from the nearest cell's filter, so that no rows are taken again."""
        drawn, lattice = self.outer.sample(n, rng), self.outer.estimator.lattice
        nearest = np.rint(lattice.index_of(np.array(list(drawn.values())))).astype(int)
        cells = self._kept()[0].take(np.ravel_multi_index(tuple(nearest), lattice.shape, mode="clip"))
        return drawn | self.draws_given(cells.scope, rng)

    def _scans(self, steps: Steps) -> Generator[Scan, None, None]:
        nested, done, is_due, numbers = self, 0, len(steps) == 1, self.split.numbers
        while done < len(steps):
            room = max(_BLOCK, min(_FEWEST_ROWS * len(nested.outer.logs) * numbers, _LARGEST_BLOCK)) // numbers
            block = steps.take(slice(done, done + nested.outer.rows_at_once(room)))
            held = None if is_due else nested._held(block, len(steps) - done - len(block))
            yield (scan := held or nested.one_row(steps, done))
            nested, done, is_due = scan.final, done + len(scan), bool(held) and len(scan) < len(block)

    @quiet
    def _held(self, steps: Steps, rows_to_come: int) -> Scan | None:
        """The first rows, as many as the lattice holds. One on which a cell that matters dies goes the plain way."""
        points, before, log_weights = self._kept()
        with to_be_repeated(rows_to_come / len(steps)):
            trail, size = before.after(steps, points, latest=False), len(points)
        stack = trail.log_likelihoods.reshape(-1, size) + (self.outer.logs - before.log_likelihoods)
        cells = stack[:, : len(log_weights)]
        if not cells.min() > -np.inf:
            cells[(~(cells > -np.inf) & (log_weights > NEGLIGIBLE)).any(axis=1)] = np.nan
        means, sds = (each.reshape(len(each), -1, size)[..., : len(log_weights)] for each in moments_of(trail.batch))
        as_watched = watched(means, sds)
        if (held := self.outer.held(stack, np.cumsum(observed_rows(steps)), inner=as_watched)) is None:
            return None
        after, columns, estimate = held

        def on(row: int) -> NestedGrid:
            own = Filters.joined([trail.take(slice(row * size, (row + 1) * size))])  # a copy, which frees the rest
            return self._with(after(row), self.inner.following(steps.take(slice(row + 1)), own))

        rows = len(columns["error"])
        if estimate.inner_moments and as_watched[1] is sds:
            averages = estimate.inner_moments[0][:, :rows], estimate.inner_moments[1][:, :rows]
        else:
            averages = self._averaged((means[:, :rows], sds[:, :rows]), estimate.masses(slice(rows)).reshape(rows, -1))
        return Scan(self._columns(columns, averages), on(rows - 1), replay=functools.cache(on))

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls._from_record(record, StillGrid)


@functools.lru_cache(maxsize=4)
def _points_of(estimator: ErrorEstimator) -> Points:
    return Points(estimator.points)
