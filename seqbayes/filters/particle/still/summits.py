"""Look for a mode at another order of magnitude than the cloud's.

Under a vague prior, `1 - exp(-k * t)` is 1 at nearly every draw of `k`. The cloud settles on that plateau, which has no
slope toward a peak that is a million times narrower. So values are also tried far nearer to zero, or to their bounds.
"""

import math

import numpy as np

from seqbayes.arrays import Array, log_sum_exp, quiet
from seqbayes.errors import SeqbayesError
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.still.bridge import log_integral
from seqbayes.filters.particle.still.metropolis import RowTransform, row_transforms
from seqbayes.filters.particle.still.target import Target
from seqbayes.numerics.newton import maximise

_MOST_ROWS = 8  # with more, a scattered point has no hope of being right in all
_TRIES = 2000  # half the work of one Metropolis step
_DECADES = 16.0  # by which a value may shrink; small shrinkings are tried more often
_DENSER = 1.0  # nats over the densest particle, where a sound cloud leaves next to no probability
_LOG_MOST_MISSED = math.log(0.1)  # of the cloud's own probability


@quiet
def missed_summit(target: Target, cloud: Cloud, rng: np.random.Generator) -> tuple[Array, float] | None:
    """A place denser than any particle, as a column; and the nats that it may gain before the cloud is lost."""
    cloud, target = cloud.without_dead(), target.folded()
    transforms = row_transforms(target, len(cloud.rows))[1]
    if target.proposal or len(transforms) > _MOST_ROWS or any(each.whole for each in transforms):
        return None

    def rows_at(lines: Array) -> Array:
        return np.array([each.from_line(line) for each, line in zip(transforms, lines.T, strict=True)])

    def lines_at(rows: Array) -> Array:
        return np.transpose([each.to_line(row, rng) for each, row in zip(transforms, rows, strict=True)])

    def heights_at(rows: Array) -> Array:
        """The log density in the unknowns' own units, and on the whole line. A peak may stand out in only one."""
        logs, rows = target.log_joint(target.priors, rows, cloud.rows[:, :1])
        logs = logs + target.history.log_value(target.scope(rows), or_nan=True)
        return np.fmax([logs, logs + sum(map(RowTransform.log_jacobian, transforms, rows, rows))], -np.inf)

    def height(lines: Array) -> Array:
        return np.asarray(heights_at(rows_at(lines))[1])

    try:
        rows = cloud.rows[:, rng.integers(len(cloud), size=_TRIES)]
        heights = heights_at(tried := _shrunk(rows, transforms, rng))
        for some in rows[:, :100], cloud.rows:  # a few particles spare most searches the cost of all
            levels = heights_at(some).max(axis=1) + _DENSER
            if not (higher := heights.max(axis=1) > levels).any():
                return None
        starts = lines_at(tried[:, np.unique(heights.argmax(axis=1)[higher])])
        top = max((maximise(height, start) for start in starts), key=lambda each: each.height)
        scores = rng.standard_cauchy((_TRIES, len(transforms)))
        heights = height(top.point + scores @ top.root)
        log_weights = heights + np.log(math.pi * (1 + np.square(scores))).sum(axis=1) + np.linalg.slogdet(top.root)[1]
        log_missed = log_sum_exp(np.where(heights > levels[1], log_weights, -np.inf)) - math.log(_TRIES)
        if math.isnan(log_held := cloud.log_evidence - target.log_scale):
            log_held = log_integral(target, target.posterior(), cloud, rng)[0]
    except SeqbayesError:  # the model need not make sense there
        return None
    slack = float(_LOG_MOST_MISSED + log_held - log_missed)
    return (rows_at(top.point[None]), slack) if math.isfinite(slack) else None


def _shrunk(rows: Array, transforms: list[RowTransform], rng: np.random.Generator) -> Array:
    """Each value as it is, or nearer to zero by some orders of magnitude, or to the bound that keeps it from zero."""
    homes = np.array([[np.clip(0.0, each.low, each.high)] for each in transforms])
    factors = 10 ** (-_DECADES * rng.random(rows.shape) ** 2)
    signs = np.where(np.array([[each.low < 0 < each.high] for each in transforms]), rng.choice([-1, 1], rows.shape), 1)
    return np.where(rng.random(rows.shape) < 0.5, rows, homes + (rows - homes) * factors * signs)
