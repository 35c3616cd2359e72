"""Fearnhead and Clifford's optimal resampling, which never makes a copy.

A particle is kept with the chance `min(1, importance / threshold)`, and its weight is divided by that chance. They
take the weight itself for the importance. But later rows can revive what is unlikely now, and a small probability
lives among light particles. So here each group, and each stratum within it, also has an even share of the importance.

A group is the particles of one regime and one island. They are adjacent.
"""

from collections.abc import Sequence

import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.filters.nested.switching.thresholds import REFUTED
from seqbayes.filters.particle.drawing import Stream


def runs_of(groups: Array) -> tuple[Array, Array]:
    """Where each run of equal numbers starts, and its length."""
    edges = np.flatnonzero(np.concatenate([[True], groups[1:] != groups[:-1], [True]]))
    return edges[:-1], np.diff(edges)


def log_totals(log_weights: Array, starts: Array, lengths: Array) -> Array:
    """Of each run."""
    peaks = np.maximum.reduceat(log_weights, starts)
    return np.asarray(peaks + np.log(np.add.reduceat(np.exp(log_weights - peaks.repeat(lengths)), starts)))


def importance_of(log_weights: Array, groups: Array, strata: Sequence[Array] = (), power: float = 1.0) -> Array:
    """Within a group it follows a power of the weights. Each of `strata` parts the groups in another way."""
    starts, lengths = runs_of(groups)
    shares = np.exp(power * (log_weights - np.maximum.reduceat(log_weights, starts).repeat(lengths)))
    shares /= np.add.reduceat(shares, starts).repeat(lengths)
    importance = shares * (np.add.reduceat(np.exp(log_weights), starts) + 1 / len(starts)).repeat(lengths)
    for codes in strata:
        cells = groups * (codes.max() + 1) + codes
        even = shares / (np.bincount(cells, shares)[cells] + REFUTED)
        importance += even / (even.sum() * len(strata))
    return np.asarray(importance)


def resample(log_weights: Array, groups: Array, importance: Array, size: int, stream: Stream) -> tuple[Array, Array]:
    """The positions of about `size` particles, and their new log weights. Each group keeps its total weight."""
    if len(groups) <= size:
        return np.arange(len(groups)), log_weights
    (starts, lengths), chances = runs_of(groups), _capped(importance, size)
    # Systematic sampling, so that neighbours, which are alike, stand in for each other.
    reach = np.cumsum(chances) + stream.generator().random(len(starts)).repeat(lengths)
    kept = np.flatnonzero((np.floor(reach) > reach - chances) | (chances == 1))
    logs, runs = log_weights[kept] - np.log(chances[kept]), runs_of(groups[kept])
    return kept, logs + (log_totals(log_weights, starts, lengths) - log_totals(logs, *runs)).repeat(runs[1])


@quiet
def _capped(importance: Array, size: int) -> Array:
    """In proportion to the importance but at most 1, with a sum of `size`."""
    rising = np.sort(importance)
    thresholds = np.cumsum(rising)[-size:] / np.arange(1, size + 1)
    threshold = thresholds[rising[-size:] <= thresholds][-1]
    return np.asarray(np.minimum(importance / max(threshold, np.finfo(float).tiny), 1))
