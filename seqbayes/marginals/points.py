"""Weighted points as a distribution: the states of a discrete unknown, or particles that stand for a continuum."""

import functools
import math
from typing import Any

import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist.law import TIE
from seqbayes.errors import ModelError, shorten, suggest
from seqbayes.expr import Label, Labels, Value, as_labels, as_numbers, label_key, label_text
from seqbayes.marginals.thresholds import NEGLIGIBLE, WEIGHT_TIE
from seqbayes.marginals.univariate import SKETCH_LEVELS, Univariate
from seqbayes.numerics.roots import peak

_MOST_KERNELS = 4096
_NORMAL_QUARTER = 0.637  # the width, in sds, of the narrowest interval with a quarter of a normal distribution


def in_blocks(function: Any, x: Array, width: int, most: int = 2**16) -> Array:
    """`function(x)`, a few values at a time, where each value needs an array of this width and `most` fit."""
    rows = max(most // width, 1)
    return np.concatenate([function(x[start : start + rows]) for start in range(0, len(x) or 1, rows)])


def pick_evenly(weights: Array, levels: Array) -> Array:
    """The positions at which the running total of the weights reaches these fractions."""
    totals = np.cumsum(weights)
    return np.searchsorted(totals[:-1], np.asarray(levels * totals[-1]))


@quiet
def pooled_moments(weights: Array, means: Numbers, variances: Numbers = 0.0) -> tuple[float, float]:
    """The mean and variance of a mixture, from those of its parts."""
    means = np.broadcast_to(means, weights.shape)
    centre = np.nan_to_num(means[weights.argmax()], posinf=0, neginf=0)  # so that a large offset costs no precision
    mean = float(centre + weights @ (means - centre))
    spread = np.square(np.sqrt(weights) * (means - mean)) + weights * variances  # in this order, nothing overflows
    return mean, math.inf if math.isinf(mean) else float(spread.sum())


class Points(Univariate):
    """Numbers with weights. If they stand for a continuum, the density is a smoothed one."""

    def __init__(self, values: Array, weights: Array, *, discrete: bool) -> None:
        self.given = values, weights
        self.discrete = discrete
        self.whole = discrete and bool((np.floor(values) == values).all())

    @functools.cached_property
    def table(self) -> tuple[Array, Array]:
        values, positions = np.unique(self.given[0], return_inverse=True)
        return values, np.bincount(positions, self.given[1])

    def mean(self) -> float:
        return pooled_moments(*self.given[::-1])[0]

    def var(self) -> float:
        return pooled_moments(*self.given[::-1])[1]

    def tail(self, x: Array, *, upper: bool) -> Array:
        values, weights = self.table
        totals = np.r_[np.cumsum(weights[::-1])[::-1], 0] if upper else np.r_[0, np.cumsum(weights)]
        return np.asarray(totals[np.searchsorted(values, x, "right")] / totals.max())

    def quantile(self, p: Array) -> Array:
        values, weights = self.table
        return np.where(
            p == 1, values[-1], values[pick_evenly(weights, p * (1 - (TIE if self.discrete else WEIGHT_TIE)))]
        )

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        return Points.quantile(self, rng.random(n))  # not a subclass's, which may check each level

    def support(self) -> tuple[float, float]:
        return self.table[0][0], self.table[0][-1]

    def sketch(self) -> Array:
        return self.quantile(SKETCH_LEVELS)

    def outline(self) -> tuple[Array, Array, bool]:
        return *self.table, False

    def mode(self) -> float:
        values, weights = self.table
        if self.discrete or len(values) == 1:
            return float(values[weights.argmax()])
        return peak(self.density, np.unique(np.r_[self.support(), self.sketch()]), rounds=4)

    @quiet
    def density(self, x: Array) -> Array:
        values, weights = self.table
        if self.discrete or len(values) == 1:
            at = np.minimum(np.searchsorted(values, x), len(values) - 1)
            return np.where(values[at] == x, weights[at] if self.discrete else np.inf, 0.0)
        centres, weights, width = self._kernels

        def smoothed(x: Array) -> Array:
            return np.asarray(np.exp(-0.5 * np.square((x[:, None] - centres) / width)) @ weights)

        density = in_blocks(smoothed, x, len(centres)) / (width * math.sqrt(2 * math.pi))
        return np.where((x < values[0]) | (x > values[-1]), 0.0, density)

    @functools.cached_property
    def _kernels(self) -> tuple[Array, Array, float]:
        """Silverman's rule, on the scale of the densest quarter, so that separate modes are not run together."""
        values, weights = self.table
        quarters = self.sketch()[16:] - self.sketch()[:-16]
        scale = min(math.sqrt(Points.var(self)), 1.2 * quarters.min() / _NORMAL_QUARTER or math.inf)
        width = 0.9 * scale * float(weights @ weights) ** 0.2
        bins = np.floor((values - values[0]) / (width / 8))
        if len(values) > _MOST_KERNELS:
            starts = np.flatnonzero(np.r_[True, bins[1:] != bins[:-1]])
            sums, weights = np.add.reduceat(weights * values, starts), np.add.reduceat(weights, starts)
            values = sums / weights
        # Mirror images at both ends keep the density from sagging at a bound.
        low, high = self.support()
        left, right = values < low + 6 * width, values > high - 6 * width
        centres = np.r_[values, 2 * low - values[left], 2 * high - values[right]]
        return centres, np.r_[weights, weights[left], weights[right]], width


class Labelled(Univariate):
    """States that are not all numbers. They have probabilities and a mode, but no order and no moments."""

    discrete = True

    def __init__(self, labels: tuple[Label, ...], chances: Array) -> None:
        self._labels, self._chances = self.table = labels, chances

    def pmf(self, x: Any) -> Numbers:
        chances = dict(zip(map(label_key, self._labels), self._chances.tolist(), strict=True))
        asked = np.asarray(x, object)
        for label in asked.flat:
            if label_key(label) not in chances:
                raise ModelError(f'"{shorten(label)}" is not a state. {suggest(label, map(label_text, self._labels))}')
        found = [chances[label_key(label)] for label in asked.flat]
        return np.reshape(found, asked.shape) if asked.ndim else found[0]

    def mode(self) -> Label:
        return self._labels[self._chances.argmax()]

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        return rng.choice(np.array(self._labels), n, p=self._chances)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        listed = shorten(", ".join(map(label_text, self._labels)))
        raise ModelError(f"the states {listed} are not all numbers. Ask for a state's probability, or for the mode.")

    mean = var = tail = density = support = sketch = _refuse

    def describe(self) -> str:
        pairs = (f"{label_text(label)}: {chance:.6g}" for label, chance in zip(*self.table, strict=True))
        return shorten(", ".join(pairs), 400)


def of_points(values: Value, weights: Array, discrete: bool) -> Univariate:
    """The distribution of weighted values, which may be `Labels`, or one value for all the weights."""
    shape, weights = np.shape(weights), np.ravel(weights) / np.sum(weights)
    if isinstance(values, Labels | str):
        labels = as_labels(values)
        if any(isinstance(label_key(level), str) for level in labels.levels):
            return _of_labels(labels.levels, np.broadcast_to(labels.codes, shape).ravel(), weights)
    numbers = np.broadcast_to(np.asarray(as_numbers(values), float), shape).ravel()
    kept = _without(np.isnan(numbers), weights)
    return Points(numbers[kept], weights[kept] / weights[kept].sum(), discrete=discrete)


def _of_labels(levels: tuple[Label, ...], codes: Array, weights: Array) -> Univariate:
    kept = _without(codes < 0, weights)
    spellings: dict[Label, Label] = {}
    for level in levels:
        spellings.setdefault(label_key(level), level)
    positions = Labels(codes[kept], levels).positions({key: i for i, key in enumerate(spellings)})
    chances = np.bincount(positions, weights[kept], len(spellings))
    return Labelled(tuple(spellings.values()), chances / chances.sum())


def _without(blank: Array, weights: Array) -> Array:
    if (share := weights[blank].sum()) > NEGLIGIBLE:
        raise ModelError(f"the quantity is not a number (NaN) with probability {share:.3g}. Rewrite it so that it is.")
    return np.asarray(~blank & (weights > 0))
