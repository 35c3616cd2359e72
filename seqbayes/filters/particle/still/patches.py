"""A mixture of Student's t that can be drawn from and evaluated, and be fitted to a cloud of any shape.

The fit cuts the cloud in two for as long as two normals suit it better than one. So separate regions each get a patch,
and a curved ridge gets a chain of short straight ones.
"""

import math
from collections.abc import Iterator
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, dot, log_sum_exp, quiet
from seqbayes.filters.particle.thresholds import MOST_FITTED, PATCH_DF, WIDE_SHARE


@attrs.frozen(eq=False)
class Patches:
    """The first axis of each field is the patch."""

    shares: Array
    centres: Array
    roots: Array
    """Of the scale matrices."""

    @classmethod
    def round(cls, centres: Array, scales: Array) -> Self:
        """In equal shares."""
        return cls(np.full(len(scales), 1 / len(scales)), centres, scales[:, None, None] * np.eye(centres.shape[1]))

    @classmethod
    @quiet
    def fit(cls, points: Array, weights: Array, axes: Array) -> Self:
        """To whitened points, by cuts across these axes. One more patch spans them all, lest any be out of reach."""
        some = np.flatnonzero(weights)
        some = some[:: -(-len(some) // MOST_FITTED)]
        _, firsts, copies = np.unique(points[0, some], return_index=True, return_inverse=True)
        distinct, shares = points[:, some[firsts]], np.bincount(copies, weights[some]) / weights[some].sum()
        pieces = list(_pieces(distinct, shares, axes, np.eye(len(points))))
        whole = np.zeros(len(points)), np.eye(len(points))
        pieces = [(WIDE_SHARE, *whole), *pieces] if len(pieces) > 1 else [(1.0, *whole)]
        shares, centres, covariances = map(np.array, zip(*pieces, strict=True))
        return cls(shares / shares.sum(), centres, np.linalg.cholesky(covariances))

    def draws(self, rng: np.random.Generator, size: int) -> Array:
        scores = rng.standard_normal((self.centres.shape[1], size)) * np.sqrt(PATCH_DF / rng.chisquare(PATCH_DF, size))
        parts = np.split(scores, rng.multinomial(size, self.shares).cumsum()[:-1], axis=1)
        points = np.hstack([c[:, None] + r @ part for c, r, part in zip(self.centres, self.roots, parts, strict=True)])
        return points[:, rng.permutation(size)]

    def log_density(self, points: Array) -> Array:
        power = (PATCH_DF + len(points)) / 2
        constant = math.lgamma(power) - math.lgamma(PATCH_DF / 2) - len(points) / 2 * math.log(PATCH_DF * math.pi)
        squares = np.square(np.linalg.inv(self.roots) @ (points - self.centres[:, :, None])).sum(axis=1)
        peaks = constant + np.log(self.shares) - np.linalg.slogdet(self.roots)[1]
        return np.asarray(log_sum_exp(peaks[:, None] - power * np.log1p(squares / PATCH_DF), axis=0))


def _pieces(points: Array, weights: Array, axes: Array, covariance: Array) -> Iterator[tuple[float, Array, Array]]:
    """The share, mean and covariance of each piece of some points that have this covariance."""
    share, parameters = float(weights.sum()), (len(points) + 1) * (len(points) + 2) / 2
    centre = dot(points, weights) / share
    if len(weights) > 4 * parameters:
        residuals = points - centre[:, None]
        above = axes @ residuals > 0
        halves = np.array([above, ~above]) * weights
        shares = halves.sum(axis=2)
        halves /= shares[..., None]
        means = halves @ residuals.T
        covariances = (halves[:, :, None] * residuals) @ residuals.T - means[..., None] * means[:, :, None]
        covariances += 1e-12 * np.eye(len(points))  # a thinner patch is lost in rounding
        signs, log_volumes = np.linalg.slogdet(np.nan_to_num(covariances))
        flattery = parameters * dot(halves, halves)  # by which a fit to so few points looks better than it is
        misfits = shares / share * (log_volumes / 2 - np.log(shares / share) + flattery)
        misfits = np.where((signs > 0) & (flattery < 0.5), misfits, np.inf).sum(axis=0)
        if misfits[best := misfits.argmin()] < np.linalg.slogdet(covariance)[1] / 2:
            for side, each in zip((above[best], ~above[best]), covariances[:, best], strict=True):
                yield from _pieces(points[:, side], weights[side], axes, each)
            return
    yield share, centre, covariance
