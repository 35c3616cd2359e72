"""A slower filter that holds the far tails as well as the body: splitting and Russian roulette.

A plain cloud has nothing beyond 1 in n. Here a particle is split as it goes out into the tail of any unknown, and is
let go by chance as it comes back, so that every depth keeps a share of the particles (a weighted ensemble). Each move
is also made a second time with wider noise, for what only a long step can reach. Ancestors are never renewed, so the
genealogy tells the error of a tail as it does that of a mean.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Numbers, dot, quiet
from seqbayes.dist.law import Law
from seqbayes.expr import Value
from seqbayes.filters.particle import thresholds
from seqbayes.filters.particle.bootstrap.tracing import Trace
from seqbayes.filters.particle.cloud import Cloud, Layout, for_kernel, relative_error
from seqbayes.filters.particle.drawing import Stream, moved_rows
from seqbayes.filters.particle.thresholds import BODY_SHARE, MIDDLE_DEPTH, NEAR_BOUND, WIDE_NOISE
from seqbayes.kernels.splitting import Shares, split
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Move

Children: TypeAlias = Callable[[Cloud, Stream], Cloud | None]

_DEEP = Shares(BODY_SHARE, MIDDLE_DEPTH, 1e-300, NEAR_BOUND, thresholds.WEIGHT_WINDOW)
_SHALLOW = _DEEP._replace(body=0.0, rarest=thresholds.SHALLOW)
_SPLIT_SECONDS = 5e-8  # about what NumPy needs for each particle and unknown
_SCORES = np.linspace(-12, 12, 801)


def advanced(cloud: Cloud, children: Children, stream: Stream, size: int, *, deep: bool) -> Cloud | None:
    """The children of its particles, once those are split. If they fit too badly, it is split into more."""

    def attempt(count: int) -> Cloud | None:
        run = split.choose(cloud.rows.size * _SPLIT_SECONDS)
        arrays = for_kernel(cloud.rows), for_kernel(cloud.log_weights)
        parents, log_weights = run(*arrays, count, stream.fraction(), _DEEP if deep else _SHALLOW)
        genealogy = attrs.evolve(cloud.genealogy, ancestors=cloud.genealogy.ancestors[parents])
        copies = Cloud(cloud.rows.take(parents, axis=1), log_weights, math.nan, cloud.log_evidence, genealogy)
        return children(copies, stream.branch(len(parents)))

    first = attempt(size)
    shortfall = first.concentration * size * thresholds.SPLIT_RETRY_SHARE if first else math.inf
    if shortfall <= 1:
        return first
    most = max(size, thresholds.RETRY_NUMBERS // (2 * len(cloud.rows)))
    return attempt(int(min(size * min(2 * shortfall, thresholds.MOST_SPLIT_RETRIES), most)))


@quiet
def twins(move: Move, likelihood: Likelihood | None, layout: Layout, cloud: Cloud, stream: Stream) -> Cloud | None:
    """Pairs of them, after a move and any observation that follows it."""
    rows = moved_rows(move, layout, cloud.rows, noise := TwinNoise(stream))
    weights = cloud.weights / noise.excess
    moved = Cloud(rows, np.log(weights / weights.sum()), math.nan, cloud.log_evidence, cloud.genealogy)
    return moved.weighed(0.0 if likelihood is None else likelihood.log_value(layout.scope(rows)))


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


@attrs.define
class TwinNoise:
    """For pairs of children, one ordinary and one wide, which are weighed as draws from the mixture of the two."""

    source: Stream | Trace
    log_ratios: Numbers = 0.0
    """Of the density of the wide noise to that of the ordinary, at the numbers drawn so far."""

    @property
    def excess(self) -> Numbers:
        """What each child's weight is to be divided by."""
        return 1 + np.exp(self.log_ratios)

    def normal(self) -> Numbers:
        scores: Numbers = self.source.twins(-WIDE_NOISE)
        self.log_ratios = np.square(scores) * ((1 - WIDE_NOISE**-2) / 2) + (self.log_ratios - math.log(WIDE_NOISE))
        return scores

    def uniform(self) -> Numbers:
        return np.minimum(np.maximum(special.ndtr(self.normal()), 2**-53), 1 - 2**-53)

    def sample(self, law: Law) -> Value:
        """A sampler cannot be widened, so by quantiles. They are slow, and one law for all is read off a table."""
        if isinstance(self.source, Trace):
            self.source.sample(law)  # which refuses
        if law.discrete or np.ndim(law.mean() + law.var()):
            return law.from_normal(self.normal())
        return np.interp(self.normal(), _SCORES, law.from_normal(_SCORES))
