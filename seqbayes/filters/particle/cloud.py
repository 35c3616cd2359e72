"""Weighted particles, and what their family tree says about their accuracy.

Resampling copies heavy particles and drops light ones. The weights then look perfect, but the copies are not
independent. So each particle remembers the founder that it descends from, and errors are estimated from whole families
(as Chan and Lai do). Once moves have made relatives as unlike as strangers, every particle founds a new family.
"""

import math
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, dot
from seqbayes.filters.particle.layout import Layout
from seqbayes.kernels.families import parents_of, survey

RESAMPLE_BELOW = 0.5
"""The share of the particles that must be effective for the weights to be left as they are."""

FORGOTTEN = 0.2
"""A correlation between relatives that is low enough for them to count as strangers."""

SLIGHT = 1e-3
"""But large families must also add less than this to the variance of a mean, or less than the weights do."""


@attrs.frozen(eq=False)
class Lineage:
    """What the latest survey of the families found."""

    founders: Array
    """For each particle, in rising order."""
    settled: float = 0.0
    """The variance of the log evidence that is due to earlier families."""
    current: float = 0.0
    """The variance that is due to these families, beyond what the weights show."""
    independent: float = math.inf
    """How many independent draws would give a mean as accurately as the worst unknown's mean or sd is known."""
    worst: int = 0
    """The row of that unknown."""
    collapsed: bool = False
    """Whether a handful of families ever held all the weight. Nothing later can mend that."""


@attrs.frozen(eq=False)
class Cloud:
    rows: Array
    """A row for each unknown, and a column for each particle."""
    log_weights: Array
    """Normalised."""
    concentration: float
    """The sum of the squared weights: one over their effective number."""
    log_evidence: float
    lineage: Lineage

    @classmethod
    def of(cls, rows: Array) -> Self:
        """Independent draws of equal weight."""
        size = rows.shape[1]
        return cls(rows, np.full(size, -math.log(size)), 1 / size, 0.0, Lineage(np.arange(size)))

    def __len__(self) -> int:
        return len(self.log_weights)

    @property
    def weights(self) -> Array:
        return np.exp(self.log_weights)

    @property
    def is_uneven(self) -> bool:
        return self.concentration * len(self) * RESAMPLE_BELOW > 1

    def error(self, concentration: Numbers) -> Numbers:
        """The standard error of the log evidence, when the weights have this concentration."""
        even = 1 / len(self)
        variance = concentration + (self.lineage.settled + self.lineage.current - even)
        return (variance * (variance > 1e-9 * even)) ** 0.5  # less than that is rounding

    def without_dead(self) -> "Cloud":
        """Particles of no weight take another's values, since the model need not make sense at their own."""
        if self.log_weights.min() > -np.inf:
            return self
        spare = self.rows[:, [self.log_weights.argmax()]]
        return attrs.evolve(self, rows=np.where(self.log_weights > -np.inf, self.rows, spare))

    def weighed(self, logs: Array) -> "Cloud | None":
        """With each weight multiplied by a likelihood, or None if that leaves no weight."""
        log_weights = self.log_weights + logs
        if (peak := log_weights.max()) == -np.inf:
            return None
        log_weights -= peak
        weights = np.exp(log_weights)
        total = float(weights.sum())
        log_weights -= math.log(total)
        log_evidence = self.log_evidence + float(peak) + math.log(total)
        return Cloud(self.rows, log_weights, float(dot(weights, weights)) / total**2, log_evidence, self.lineage)

    def tilted(self, logs: Array) -> "Cloud":
        """With each weight multiplied by a positive factor that is no evidence."""
        weighed = self.weighed(logs)
        assert weighed is not None
        return attrs.evolve(weighed, log_evidence=self.log_evidence)

    def as_collapsed(self) -> "Cloud":
        return attrs.evolve(self, lineage=attrs.evolve(self.lineage, collapsed=True))

    def moments(self) -> tuple[Array, Array]:
        """Each row's mean and variance. That of a constant row is its rounding."""
        weights = self.weights
        means = dot(self.rows, weights)
        return means, dot(np.square(self.rows - means[:, None]), weights) + np.square(1e-14 * means)

    def resampled(self, offset: float, size: int | None = None, *, compiled: bool = False) -> "Cloud":
        """Equal weights, by systematic resampling. The offset is a uniform random number."""
        size, old = size or len(self), self.lineage
        parents = (parents_of.compiled if compiled else parents_of.plain)(self.log_weights, offset, size)
        current = old.current + self.concentration - 1 / size
        lineage = Lineage(old.founders[parents], old.settled, current, old.independent, old.worst, old.collapsed)
        log_weights = np.full(size, -math.log(size))
        return Cloud(self.rows.take(parents, axis=1), log_weights, 1 / size, self.log_evidence, lineage)

    def surveyed(self, layout: Layout, fewest: float, *, mixed: bool = False, compiled: bool = False) -> "Cloud":
        """With the lineage brought up to date. Fewer effective families than `fewest` are a collapse.

        New families are founded only when the cloud has just been `mixed`, or is about to be resampled.
        """
        old = self.lineage
        run = survey.compiled if compiled else survey.plain
        spreads = layout.spreads(len(self.rows))
        concentration, variance, worst, likeness = run(self.rows, self.log_weights, old.founders, spreads)
        collapse, excess = concentration * fewest > 1, concentration - self.concentration
        found = 1 / max(variance, self.concentration), int(worst), old.collapsed or bool(collapse)
        forgotten = likeness < FORGOTTEN and likeness * excess < max(self.concentration, SLIGHT)
        if collapse or (forgotten and (mixed or self.is_uneven)):
            lineage = Lineage(np.arange(len(self)), old.settled + excess, 0.0, *found)
        else:
            lineage = Lineage(old.founders, old.settled, excess, *found)
        return Cloud(self.rows, self.log_weights, self.concentration, self.log_evidence, lineage)
