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


@quiet
def advanced(
    cloud: Cloud, move: Move, likelihood: Likelihood | None, layout: Layout, stream: Stream, size: int
) -> Cloud | None:
    """After a move and any observation that follows it. If that is too sharp, the move is made from more particles."""
    weights, rng = cloud.weights, stream.generator()
    deep = sum(_shares_by_depth(row, weights) for row in cloud.rows)
    shares = BODY_SHARE * weights + (1 - BODY_SHARE) / len(cloud.rows) * deep

    def attempt(count: int) -> Cloud | None:
        copies = count * shares
        # One that is near the weight for its place is left alone, which adds no noise.
        copies = np.where((copies < WEIGHT_WINDOW) & (copies > 1 / WEIGHT_WINDOW), 1.0, copies)
        ends = (np.cumsum(copies) + rng.random()).astype(np.intp)
        parents = np.bincount(ends).cumsum()[:-1].repeat(2)  # systematic resampling, and two children for each copy
        rows = moved_rows(move, layout, cloud.rows.take(parents, axis=1), noise := _TwinNoise(rng, len(parents) // 2))
        own = (weights / copies)[parents] / (1 + np.exp(noise.log_ratios))
        genealogy = attrs.evolve(cloud.genealogy, ancestors=cloud.genealogy.ancestors[parents])
        moved = Cloud(rows, np.log(own / own.sum()), math.nan, cloud.log_evidence, genealogy)
        return moved.weighed(0.0 if likelihood is None else likelihood.log_value(layout.scope(rows)))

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


def _shares_by_depth(row: Array, weights: Array) -> Array:
    """Shares that fall off slowly with depth, which is minus the log of the probability that lies farther out."""
    gaps = row - (mean := dot(weights, row))
    distances, low, high = np.abs(gaps), row.min(), row.max()
    # Against a bound a tail deepens with no gain in distance, so that is divided by the share of its room that is left.
    room = np.fmin((row - low) * (1 / abs(mean - low)), (high - row) * (1 / abs(high - mean)))
    room = np.fmin(room * (1 / thresholds.NEAR_BOUND), 1)
    places = np.copysign(np.log(1 + np.fmin(distances * (4 / dot(weights, distances)) / room, 1e30)), gaps)
    bins = ((places - places.min()) * thresholds.DEPTH_BINS).astype(np.intp)  # quicker than a sort, and ties stay tied
    masses = np.bincount(bins, weights)
    beyond = np.minimum(masses.cumsum(), masses[::-1].cumsum()[::-1]) + 1e-300
    rates = 1 / beyond / np.square(MIDDLE_DEPTH - np.log(beyond))
    return np.asarray(weights * (rates / dot(rates, masses))[bins])


@attrs.define
class _TwinNoise:
    """For pairs of children, one ordinary and one wide, which are weighed as draws from the mixture of the two."""

    rng: np.random.Generator
    pairs: int
    log_ratios: Numbers = 0.0
    """Of the density of the wide noise to that of the ordinary, at the numbers drawn so far."""

    def normal(self) -> Array:
        scores = self.rng.standard_normal(self.pairs).repeat(2)
        scores[1::2] *= -WIDE_NOISE
        self.log_ratios += np.square(scores) * ((1 - WIDE_NOISE**-2) / 2) - math.log(WIDE_NOISE)
        return scores

    def uniform(self) -> Numbers:
        return np.clip(special.ndtr(self.normal()), 2**-53, 1 - 2**-53)

    def sample(self, law: Law) -> Value:
        """A sampler cannot be widened, so by quantiles. They are slow, and one law for all is read off a table."""
        if law.discrete or np.ndim(law.mean() + law.var()):
            return law.from_normal(self.normal())
        return np.interp(self.normal(), _SCORES, law.from_normal(_SCORES))
