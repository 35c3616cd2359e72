"""Weighted particles, and what their genealogy says about their accuracy.

Resampling copies heavy particles and drops light ones. The weights then look perfect, but the copies are not
independent. So each particle remembers its ancestor, and errors are summed over the descendants of each ancestor (as
Chan and Lai do). Once moves have decorrelated those descendants, every particle becomes an ancestor afresh.
"""

import math
from collections.abc import Mapping
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, dot, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.categorical import positions_among
from seqbayes.dist.counts import states_of
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Label, Value, as_numbers, label_text, pack, pick
from seqbayes.filters.particle.thresholds import (
    COLLAPSE_BELOW,
    DECORRELATED,
    FAR_RESOLVED,
    FAR_TAIL,
    HEAVIEST,
    LIGHT,
    RESAMPLE_BELOW,
    RESOLVED,
    SLIGHT,
)
from seqbayes.filters.protocol import MOST_UNKNOWNS
from seqbayes.kernels import weighted
from seqbayes.kernels.genealogy import assess, parents_of

_SUM_SECONDS, _SORT_SECONDS = 2e-8, 4e-8  # about what NumPy needs for each weight


def relative_error(terms: Array, weights: Array, ancestors: Array, light_below: float = 0.0) -> float:
    """The standard error of a weighted average of terms, none of them negative, as a share of that average."""
    return float(averages(terms[None], weights[None], ancestors[None], light_below)[1][0])


def averages(
    terms: Array, weights: Array, ancestors: Array, light_below: float, *, smaller: bool = False
) -> tuple[Array, Array]:
    """That average and that error, for each row of weights. The error may be that of the `smaller` of `p` and `1 - p`.

    In an average under `light_below`, light particles count as one family, so a tail that only they hold is in doubt.
    """
    run = weighted.averages.choose(weights.size * _SUM_SECONDS)
    arrays = for_kernel(terms), for_kernel(weights), for_kernel(ancestors, np.intp)
    means, judged, squares, most = run(*arrays, (LIGHT / weights.shape[1], light_below), smaller)
    return means, np.where(judged > 1e-300, np.hypot(np.sqrt(squares), HEAVIEST * most), np.inf)


def are_resolved(chances: Numbers, errors: Numbers) -> Array:
    """Whether probabilities with these relative errors are known in proportion to their size."""
    return np.asarray(errors <= np.where(chances < FAR_TAIL, FAR_RESOLVED, RESOLVED))


def quantiles(values: Array, weights: Array, levels: Array) -> Array:
    """On each row, the least value at which the weights up to it reach the level."""
    if len(values) < len(weights):  # one sort serves all the rows
        order = np.argsort(values[0])
        np.cumsum(totals := weights.take(order[:-1], axis=1), axis=1, out=totals)
        return np.asarray(values[0, order[list(map(np.searchsorted, totals, levels))]])
    kernel = weighted.quantiles
    run = kernel.choose(weights.size * _SORT_SECONDS) if np.isfinite(values.sum()) else kernel.plain
    return run(for_kernel(values), for_kernel(weights), for_kernel(levels))


def for_kernel(array: Array, kind: type = float) -> Array:
    """Any other kind of array would be compiled for afresh."""
    return array if array.flags.carray and array.dtype == kind else np.array(array, kind, order="C")


@attrs.frozen(eq=False)
class Layout:
    """Particles are one array of floats, with a row for each unknown. A listed state is held as its position."""

    names: tuple[str, ...]
    states: dict[str, tuple[Label, ...]]
    counts: tuple[str, ...]
    """The unknowns that are whole numbers, with no list of states."""
    heavy: tuple[str, ...] = ()
    """The unknowns whose priors have no variance."""

    @classmethod
    def of(cls, priors: Mapping[str, Distribution]) -> Self:
        states = states_of(priors)
        return cls(tuple(priors), states, tuple(k for k, prior in priors.items() if prior.discrete and k not in states))

    def is_discrete(self, name: str) -> bool:
        return name in self.states or name in self.counts

    @property
    def or_a_grid(self) -> str:
        """The end of a remedy, if a grid can hold these unknowns."""
        return "" if len(self.names) > MOST_UNKNOWNS or self.states or self.counts else ", or a Grid"

    def has_sd(self, count: int) -> Array:
        """Which of so many rows have an sd worth judging: not that of a rare state, nor one that may be infinite."""
        judged = [not (self.is_discrete(name) or name in self.heavy) for name in self.names]
        return np.array(judged + [False] * (count - len(judged)))

    def value(self, name: str, row: Array) -> Value:
        """A row as expressions see it."""
        return pack(self.states[name])[row.astype(np.intp)] if name in self.states else row

    def scope(self, rows: Array) -> dict[str, Value]:
        return {name: self.value(name, row) for name, row in zip(self.names, rows, strict=True)}

    def row(self, name: str, value: Value) -> Numbers:
        """Drawn values as they are held."""
        if name not in self.states:
            return as_numbers(value)
        positions = positions_among(self.states[name], value)
        if (positions < 0).any():
            stray = shorten(label_text(pick(value, positions.shape, np.argmin(positions))))
            raise ModelError(
                f'{name} can reach "{stray}", which is not one of its states. '
                "Add every such state to the prior, with probability 0 if need be."
            )
        return positions.astype(float)

    def summaries(self, rows: Array, weights: Array) -> dict[str, Array]:
        """A timeline's columns, with an entry for each set of normalised weights."""
        columns: dict[str, Array] = {}
        for name, row in zip(self.names, rows, strict=True):
            if states := self.states.get(name):
                codes = row.astype(np.intp)
                shares = np.array([np.bincount(codes, each, len(states)) for each in weights])
                columns |= {f"{name}_{label_text(s)}": share for s, share in zip(states, shares.T, strict=True)}
            else:
                centre = dot(weights[0], row)  # residuals, since the values may be far from zero
                residuals = row - centre
                shift, square = dot(weights, residuals), dot(weights, np.square(residuals))
                columns |= {f"{name}_mean": centre + shift, f"{name}_sd": np.sqrt(np.maximum(square - shift**2, 0))}
        return columns


@attrs.frozen(eq=False)
class Genealogy:
    """What the latest assessment of the ancestry found."""

    ancestors: Array
    """For each particle, in rising order."""
    settled: float = 0.0
    """The variance of the log evidence that is due to earlier ancestors."""
    current: float = 0.0
    """The variance that is due to these ancestors, beyond what the weights show."""
    independent: float = math.inf
    """How many independent draws would give a mean as accurately as the worst unknown's mean or sd is known."""
    worst: int = 0
    """The row of that unknown."""
    collapsed: bool = False
    """Whether a handful of ancestors ever held all the weight. Nothing later can mend that."""
    renewals: int = 0
    """How often every particle has become an ancestor afresh."""
    resampled: bool = False
    """Whether the weights have been made even since the unknowns began to move, which leaves no defensive samples."""


@attrs.frozen(eq=False)
class Cloud:
    rows: Array
    """A row for each unknown, and a column for each particle."""
    log_weights: Array
    """Normalised."""
    concentration: float
    """The sum of the squared weights: one over their effective number."""
    log_evidence: float
    genealogy: Genealogy

    @classmethod
    def of(cls, rows: Array) -> Self:
        """Independent draws of equal weight."""
        size = rows.shape[1]
        return cls(rows, np.full(size, -math.log(size)), 1 / size, 0.0, Genealogy(np.arange(size)))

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
        variance = concentration + (self.genealogy.settled + self.genealogy.current - even)
        return (variance * (variance > 1e-9 * even)) ** 0.5  # less than that is rounding

    def without_dead(self) -> "Cloud":
        """Particles of no weight take another's values, since the model need not make sense at their own."""
        if self.log_weights.min() > -np.inf:
            return self
        spare = self.rows[:, [self.log_weights.argmax()]]
        return attrs.evolve(self, rows=np.where(self.log_weights > -np.inf, self.rows, spare))

    def weighed(self, logs: Numbers) -> "Cloud | None":
        """With each weight multiplied by a likelihood, or None if that leaves no weight."""
        log_weights = self.log_weights + logs
        if (peak := log_weights.max()) == -np.inf:
            return None
        log_weights -= peak
        weights = np.exp(log_weights)
        total = float(weights.sum())
        log_weights -= math.log(total)
        log_evidence = self.log_evidence + float(peak) + math.log(total)
        return Cloud(self.rows, log_weights, float(dot(weights, weights)) / total**2, log_evidence, self.genealogy)

    def tilted(self, logs: Array) -> "Cloud":
        """With each weight multiplied by a positive factor that is no evidence."""
        weighed = self.weighed(logs)
        assert weighed is not None
        return attrs.evolve(weighed, log_evidence=self.log_evidence)

    def as_collapsed(self) -> "Cloud":
        return attrs.evolve(self, genealogy=attrs.evolve(self.genealogy, collapsed=True))

    def moments(self) -> tuple[Array, Array]:
        """Each row's mean and variance. That of a constant row is its rounding."""
        weights = self.weights
        means = dot(self.rows, weights)
        return means, dot(np.square(self.rows - means[:, None]), weights) + np.square(1e-14 * means)

    @quiet
    def shortfall(self, other: "Cloud") -> float:
        """The most by which another's mean differs, or its sd is greater, in sds."""
        (means, variances), (other_means, other_variances) = self.moments(), other.moments()
        sds, other_sds = np.sqrt(variances), np.sqrt(other_variances)
        gaps = np.maximum(np.abs(means - other_means), other_sds - sds)
        return float(np.max(gaps / np.maximum(sds, other_sds), where=gaps > 0, initial=0.0))

    def resampled(self, offset: float, size: int | None = None, *, compiled: bool = False) -> "Cloud":
        """Equal weights, by systematic resampling. The offset is a uniform random number."""
        size, old = size or len(self), self.genealogy
        parents = (parents_of.compiled if compiled else parents_of.plain)(self.log_weights, offset, size)
        current = old.current + self.concentration - 1 / size
        found = old.independent, old.worst, old.collapsed
        genealogy = Genealogy(old.ancestors[parents], old.settled, current, *found, old.renewals, resampled=True)
        log_weights = np.full(size, -math.log(size))
        return Cloud(self.rows.take(parents, axis=1), log_weights, 1 / size, self.log_evidence, genealogy)

    def assessed(self, layout: Layout, size: int = 0, *, mixed: bool = False, compiled: bool = False) -> "Cloud":
        """With the genealogy brought up to date. A collapse is judged as for a cloud of this size, or of its own.

        Particles become ancestors only when the cloud has just been `mixed`, or is about to be resampled.
        """
        old, run = self.genealogy, assess.compiled if compiled else assess.plain
        has_sd = layout.has_sd(len(self.rows))
        concentration, variance, worst, correlation = run(self.rows, self.log_weights, old.ancestors, has_sd)
        collapse = concentration * min(COLLAPSE_BELOW, max(1.5, (size or len(self)) / 100)) > 1
        excess = concentration - self.concentration
        found = 1 / max(variance, self.concentration), int(worst), old.collapsed or bool(collapse)
        decorrelated = correlation < DECORRELATED and correlation * excess < max(self.concentration, SLIGHT)
        if not (collapse or (decorrelated and (mixed or self.is_uneven))):
            genealogy = Genealogy(old.ancestors, old.settled, excess, *found, old.renewals, old.resampled)
            return Cloud(self.rows, self.log_weights, self.concentration, self.log_evidence, genealogy)
        rows, log_weights, ancestors, current = self.rows, self.log_weights, np.arange(len(self)), 0.0
        alive, has_density = log_weights > -np.inf, not all(map(layout.is_discrete, layout.names))
        if has_density and not (mixed or collapse) and (~_differ(rows) & alive[1:] & alive[:-1]).any():
            # Copies that no move has parted stay one family. They matter more and more as the belief narrows.
            order = np.lexsort((*rows, old.ancestors))
            rows, log_weights = rows.take(order, axis=1), log_weights[order]
            ancestors = np.r_[0, _differ(np.vstack([rows, old.ancestors])).cumsum()]
            current = float(np.square(np.bincount(ancestors, np.exp(log_weights))).sum()) - self.concentration
        genealogy = Genealogy(
            ancestors, old.settled + excess - current, current, *found, old.renewals + 1, old.resampled
        )
        return Cloud(rows, log_weights, self.concentration, self.log_evidence, genealogy)


def _differ(rows: Array) -> Array:
    """Whether each particle differs from the next."""
    return np.asarray((rows[:, 1:] != rows[:, :-1]).any(axis=0))
