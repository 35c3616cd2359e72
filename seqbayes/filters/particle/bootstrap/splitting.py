"""A slower filter that holds the far tails as well as the body: splitting and Russian roulette.

A plain cloud has nothing beyond 1 in n. Here a particle is split as it goes out into the tail of any unknown, and is
let go by chance as it comes back, so that every depth keeps a share of the particles (a weighted ensemble). Each move
is also made a second time with wider noise, for what only a long step can reach. Ancestors are never renewed, so the
genealogy tells the error of a tail as it does that of a mean.
"""

import math

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, dot, quiet
from seqbayes.dist.law import Law
from seqbayes.expr import Value
from seqbayes.filters.particle import thresholds
from seqbayes.filters.particle.cloud import Cloud, Layout, relative_error
from seqbayes.filters.particle.drawing import Stream, moved_rows
from seqbayes.filters.particle.thresholds import BODY_SHARE, MIDDLE_DEPTH, WEIGHT_WINDOW, WIDE_NOISE
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Move

_SCORES = np.linspace(-12, 12, 801)


def advanced(
    cloud: Cloud, move: Move, likelihood: Likelihood | None, layout: Layout, stream: Stream, size: int
) -> Cloud | None:
    """After a move and any observation that follows it. If that is too sharp, the move is made from more particles."""

    def attempt(count: int) -> Cloud | None:
        moved = _moved(_split(cloud, layout, count, stream.fraction()), move, layout, stream)
        return moved.weighed(likelihood.log_value(layout.scope(moved.rows))) if likelihood is not None else moved

    first = attempt(size)
    shortfall = first.concentration * size * thresholds.SPLIT_RETRY_SHARE if first else math.inf
    if shortfall <= 1:
        return first
    most = max(size, thresholds.RETRY_NUMBERS // (2 * len(cloud.rows)))
    return attempt(int(min(size * min(2 * shortfall, thresholds.MOST_SPLIT_RETRIES), most)))


@quiet
def assessed(cloud: Cloud, layout: Layout) -> Cloud:
    """It is worth nothing while a far mode grows from a few ancestors, since that may be far larger than it looks."""
    weights, (means, variances), later = cloud.weights, cloud.moments(), cloud.assessed(layout)
    for squares in (np.square(cloud.rows - means[:, None]) / variances[:, None])[layout.has_sd(len(means))]:
        far = np.where(squares > thresholds.FAR**2, squares, 0.0)
        rough = relative_error(far, weights, cloud.genealogy.ancestors) > thresholds.TRUSTED_BOUND
        if rough and dot(weights, far) > thresholds.FAINT:
            return attrs.evolve(later, genealogy=attrs.evolve(later.genealogy, independent=1.0))
    return later


@quiet
def _split(cloud: Cloud, layout: Layout, size: int, offset: float) -> Cloud:
    """About so many particles. One that is near the weight for its place is left alone, which adds no noise."""
    weights = cloud.weights
    deep = [_shares_by_depth(row, weights) for row in cloud.rows]
    copies = size * (BODY_SHARE * weights + (1 - BODY_SHARE) * np.mean(deep, axis=0))
    copies[(copies < WEIGHT_WINDOW) & (copies > 1 / WEIGHT_WINDOW)] = 1.0
    parents = np.repeat(np.arange(len(cloud)), np.diff(np.floor(np.cumsum(copies) + offset), prepend=0).astype(np.intp))
    return _descendants(cloud, parents, cloud.rows[:, parents], -np.log(copies[parents]))


def _shares_by_depth(row: Array, weights: Array) -> Array:
    """Shares that fall off slowly with depth, which is minus the log of the probability that lies farther out."""
    order, beyond = np.argsort(row), np.empty(len(row))
    ranked = weights[order]
    beyond[order] = np.minimum(np.cumsum(ranked), np.cumsum(ranked[::-1])[::-1]) + 1e-300
    shares: Array = weights / beyond / np.square(MIDDLE_DEPTH - np.log(beyond))
    return shares / float(shares.sum())


@attrs.define
class _WidenedNoise:
    """Each particle's noise has its own scale, and that of the wide ones is weighed against the ordinary."""

    stream: Stream
    scales: Array
    log_ratios: Numbers = 0.0
    """Of the density of the wide noise to that of the ordinary, at the numbers drawn so far."""

    def normal(self) -> Array:
        scores: Array = self.stream.normal() * self.scales
        self.log_ratios += np.square(scores) * ((1 - WIDE_NOISE**-2) / 2) - math.log(WIDE_NOISE)
        return scores

    def uniform(self) -> Numbers:
        return np.clip(special.ndtr(self.normal()), 2**-53, 1 - 2**-53)

    def sample(self, law: Law) -> Value:
        """A sampler cannot be widened, so by quantiles. They are slow, and one law for all is read off a table."""
        if law.discrete or np.ndim(law.mean() + law.var()):
            return law.from_normal(self.normal())
        return np.interp(self.normal(), _SCORES, law.from_normal(_SCORES))


@quiet
def _moved(cloud: Cloud, move: Move, layout: Layout, stream: Stream) -> Cloud:
    """Two children each, one ordinary and one wide, weighed as draws from the mixture of the two."""
    parents, stream.size = np.arange(len(cloud)).repeat(2), 2 * len(cloud)
    noise = _WidenedNoise(stream, np.tile([1.0, WIDE_NOISE], len(cloud)))
    rows = moved_rows(move, layout, cloud.rows.repeat(2, axis=1), noise)
    return _descendants(cloud, parents, rows, -np.log1p(np.exp(noise.log_ratios)))


def _descendants(cloud: Cloud, parents: Array, rows: Array, log_shares: Numbers) -> Cloud:
    genealogy = attrs.evolve(cloud.genealogy, ancestors=cloud.genealogy.ancestors[parents])
    return attrs.evolve(cloud, rows=rows, log_weights=cloud.log_weights[parents], genealogy=genealogy).tilted(
        log_shares
    )
