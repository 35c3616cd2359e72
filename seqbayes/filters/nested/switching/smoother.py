"""A two-filter smoother, whose backward filter is the mirror image of the forward one.

A backward particle is a path of the regimes from here to the end. Given that, the likelihood of the later rows is
`exp(-|b - A @ x|**2 / 2)`, held as the square-root information matrix `[A, b]`. On each row, every backward particle
is paired with every forward particle of its group. The pairs are the smoothed belief, and say which backward particles
to keep. A path is thus never traced through its ancestors, which on a long series would all be the same.
"""

import functools
from typing import Any, Self

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.filters.exact.blocks import unrolled
from seqbayes.filters.exact.kalman.factors import plain_seconds
from seqbayes.filters.exact.kalman.plan import Operation, moving
from seqbayes.filters.nested.switching.particles import Particles, branches, log_excess
from seqbayes.filters.nested.switching.regimes import Regimes
from seqbayes.filters.nested.switching.resampling import importance_of, log_totals, resample
from seqbayes.filters.nested.switching.thresholds import ISLANDS, TEMPERED
from seqbayes.filters.particle.drawing import Stream
from seqbayes.kernels import kalman
from seqbayes.likelihoods import Likelihood, Readings
from seqbayes.transitions import LinearStep, Move


@attrs.frozen(eq=False)
class Futures:
    """The backward particles."""

    information: Array
    log_weights: Array
    groups: Array

    @classmethod
    def at_the_end(cls, regimes: Regimes) -> Self:
        count, size = regimes.count * ISLANDS, len(regimes.gaussians)
        return cls(np.zeros((count, size, size + 1)), np.zeros(count), np.arange(count))

    def take(self, indices: Array) -> Self:
        return type(self)(self.information[indices], self.log_weights[indices], self.groups[indices])

    def before(self, step: Move | Likelihood, regimes: Regimes) -> Self:
        if isinstance(step, Likelihood):
            readings, log_factors = regimes.of_likelihood(step)
            futures = attrs.evolve(self, log_weights=self.log_weights + log_factors[self.groups // ISLANDS])
            return functools.reduce(type(self).before_reading, readings, futures)
        futures, (linear, log_matrix) = self, regimes.of_move(step)
        if log_matrix is not None:
            parents, groups, logs = branches(self.groups, log_matrix.T)
            futures = type(self)(self.information[parents], self.log_weights[parents] + logs, groups)
        return futures if linear is None else futures.before_move(linear)

    def before_reading(self, readings: Readings) -> Self:
        """One more row of `[A, b]`. Made triangular again, it leaves a residual that no state can explain."""
        own = self.groups // ISLANDS
        rows = np.column_stack([readings.slopes, readings.value]) / readings.sd[:, None]
        upper: Any = np.linalg.qr(np.concatenate([self.information, rows[own, None]], axis=1), mode="r")
        gains = (readings.log_constant - np.log(readings.sd))[own] - upper[:, -1, -1] ** 2 / 2
        return type(self)(upper[:, :-1], self.log_weights + gains, self.groups)

    def before_move(self, step: LinearStep) -> Self:
        """In terms of the step's noise and the old state. Made triangular, the noise can be integrated out."""
        matrix, offset, noise_root = moving(step, True).take(self.groups // ISLANDS).arguments
        slopes, size = self.information[..., :-1], offset.shape[-1]
        values = self.information[..., -1:] - slopes @ offset[..., None]
        rows = np.concatenate([slopes @ noise_root, slopes @ matrix, values], axis=2)
        noise = np.broadcast_to(np.eye(size, 2 * size + 1), rows.shape)
        upper: Any = np.linalg.qr(np.concatenate([rows, noise], axis=1), mode="r")
        gains = -np.log(np.abs(upper[:, :size].diagonal(axis1=1, axis2=2))).sum(axis=1)
        return type(self)(upper[:, size:, size:], self.log_weights + gains, self.groups)


def meet(past: Particles, futures: Futures, sizes: tuple[int, int], stream: Stream) -> tuple[Particles, Futures]:
    """The smoothed particles, and the futures that are worth following further back: about so many of each."""
    futures = futures.take(np.flatnonzero(np.isin(futures.groups, past.groups) & (futures.log_weights > -np.inf)))
    firsts, lasts = (np.searchsorted(past.groups, futures.groups, side) for side in ("left", "right"))
    counts, size = lasts - firsts, len(past.normals.unknowns)
    starts, groups = np.cumsum(counts) - counts, futures.groups.repeat(counts)

    logs, work = np.empty(len(groups)), (np.empty(len(past.normals.columns)), np.empty(size))
    pair = kalman.pair.choose(len(logs) * size * plain_seconds(size, 0), unrolled(size))
    pair(unrolled(size), size, past.normals.columns.T.copy(), futures.information.copy(), firsts, counts, logs, *work)
    worth = log_totals(logs, starts, counts)
    own = futures.log_weights - log_excess(worth + futures.log_weights, futures.groups)[futures.groups % ISLANDS]

    chosen, logs = _tempered(logs + own.repeat(counts), groups, sizes[0], stream)
    partners = np.searchsorted(starts, chosen, "right") - 1
    pairs, rows = past.take(chosen + (firsts - starts)[partners], logs), futures.information[partners].swapaxes(0, 1)
    pulls = [Operation(kalman.PULL, row[:, -1], (row[:, :-1], np.ones(1), np.zeros(1))) for row in rows]
    kept, logs = _tempered(worth + own, futures.groups, sizes[1], stream)
    futures = attrs.evolve(futures.take(kept), log_weights=logs - worth[kept])
    return Particles(pairs.normals.apply(pulls)[0], pairs.groups), futures


def _tempered(log_weights: Array, groups: Array, size: int, stream: Stream) -> tuple[Array, Array]:
    return resample(log_weights, groups, importance_of(log_weights, groups, power=TEMPERED), size, stream)
