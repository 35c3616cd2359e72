"""What the steps say about the outer unknowns. A still grid or still particles take these like any other likelihood."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.base import Observed
from seqbayes.dist.categorical import positions_among
from seqbayes.dist.normal import NormalLaw
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Expr, Name, Scope, pack, pick
from seqbayes.filters.exact.chain.filter import ChainBatch
from seqbayes.filters.exact.conjugate.filter import ConjugateBatch
from seqbayes.filters.nested.inner import Inner, Points, moments_of
from seqbayes.filters.nested.member import inner_from_record
from seqbayes.filters.nested.split import Exact
from seqbayes.filters.protocol import Record
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Integrating, Likelihood, Moments, shape_of

_ROUNDING = 1e-10  # of a mean: a lattice cannot be asked to resolve an sd that is smaller


class _OfInner(Likelihood):
    inner: Inner

    def check(self, unknowns: tuple[str, ...]) -> None:
        return

    def log_rows(self, at: Scope) -> Array:
        if (undefined := np.isnan(logs := self.log_rows_or_nan(at))).any():
            index = np.unravel_index(np.argmax(undefined), shape := logs.shape[1:])
            point = {name: pick(at[name], shape, index) for name in self.inner.split.outer}
            _refuse_undefined(self.inner, point)
        return logs


@attrs.frozen(eq=False)
class Integrated(_OfInner, Integrating):
    """The likelihood of all the steps, with the inner unknowns integrated out; or of the latest, given the earlier."""

    inner: Inner
    earlier: Inner | None = None
    latest: Steps | None = None

    @quiet
    def log_rows_or_nan(self, at: Scope) -> Array:
        (points, shape), latest = self.inner.points(at), self.latest
        if self.earlier is None:
            logs = self.inner.at(points).log_likelihoods
        else:
            before = self.earlier.at(points)
            logs = self.inner.at(
                points, None if latest is None else lambda: before.after(latest, points)
            ).log_likelihoods
            logs = np.where(before.log_likelihoods == -np.inf, -np.inf, logs - before.log_likelihoods)
        return np.broadcast_to(logs.reshape(shape), (1, *shape_of(at)))

    def moments(self, at: Scope) -> Moments:
        points, shape = self.inner.points(at)
        means, sds = watched(*moments_of(self.inner.at(points).batch))
        return means.reshape(len(means), *shape), sds.reshape(len(sds), *shape)

    @property
    def shape(self) -> tuple[int, int]:
        split = self.inner.split
        return split.numbers if split.is_chain else len(split.inner), split.numbers

    @property
    def weights(self) -> Array:
        blocks = self.inner.past.blocks if self.earlier is None else [self.latest or Steps(0)]
        return np.array([sum(observed_rows(steps).sum() for steps in blocks)], float)

    def describe(self, row: int) -> str:
        seen = (each for each in (self.latest or Steps(0)).likelihoods if len(each) == 1 and not each.is_empty)
        return " and ".join(each.describe(0) for each in seen) or super().describe(row)

    @property
    def may_round(self) -> bool:
        return self.inner.past.may_round

    def rounding_warning(self, at: Scope, weights: Array) -> str | None:
        split = self.inner.split
        states = [{split.inner[0]: state} for state in split.states] or [{}]
        seen = (each for each in self.inner.past.likelihoods if each.may_round)
        return next(filter(None, (each.rounding_warning({**at, **s}, weights) for each in seen for s in states)), None)

    @property
    def batch_key(self) -> Hashable:
        return id(self.inner.split)

    def merged(self, others: Sequence[Any]) -> list[Likelihood]:
        """Each of the others goes on from the one before."""
        return [Integrated(others[-1].inner) if others and self.earlier is None else self]


@attrs.frozen(eq=False)
class Joint(_OfInner):
    """As `Integrated`, but with some inner quantities brought back as unknowns, for a filter that holds them all.

    Each of those has a stand-in for a prior, which this divides out again. So the unknowns can be in any order.
    """

    inner: Inner
    quantities: Mapping[str, Expr]
    stand_ins: Mapping[str, Distribution]

    @quiet
    def log_rows_or_nan(self, at: Scope) -> Array:
        points, shape = self.inner.points(at)
        filters = self.inner.at(points)
        total = filters.log_likelihoods.reshape(shape) + self._log_density(filters.batch, points, shape, at)
        for name, stand_in in self.stand_ins.items():
            total = np.where((logs := stand_in.log_density(at[name], {})) > -np.inf, total - logs, -np.inf)
        return np.broadcast_to(total, (1, *shape_of(at)))

    def record(self) -> Record:
        """Only a belief that has handed over is saved, and its quantities are the inner unknowns themselves."""
        return {**self.inner.record(), "stand_ins": [*self.stand_ins.items()]}

    @classmethod
    def from_record(cls, record: Record) -> "Joint":
        stand_ins = dict(record["stand_ins"])
        return cls(inner_from_record(record), {name: Name(name) for name in stand_ins}, stand_ins)

    def _log_density(self, batch: Exact, points: Points, shape: tuple[int, ...], at: Scope) -> Array:
        """Of the quantities, given the outer unknowns. Normal ones are made independent by Gram-Schmidt."""
        if isinstance(batch, ChainBatch):
            states = positions_among(batch.states, at[batch.name])
            return np.asarray(batch.log_chances[states, np.arange(len(batch)).reshape(shape)])
        if isinstance(batch, ConjugateBatch):
            ((name, law),) = batch.take(np.arange(len(batch)).reshape(shape)).laws.items()
            return np.asarray(law.log_pdf(at[name]))
        total, basis = np.zeros(()), list[tuple[Array, Array]]()
        for name, quantity in self.quantities.items():
            mean, deviations = batch.loadings(quantity, points.scope)
            residual, deviations = at[name] - mean.reshape(shape), deviations.reshape(len(deviations), *shape)
            for direction, score in basis:
                share = (deviations * direction).sum(axis=0)
                residual, deviations = residual - share * score, deviations - share * direction
            sd = np.linalg.norm(deviations, axis=0)
            basis.append((np.nan_to_num(deviations / sd), np.where(sd > 0, residual / sd, 0.0)))
            is_met = (sd == 0) & (residual == 0)  # only particles take over a quantity that is known exactly
            total = total + np.where(is_met, 0.0, np.fmax(NormalLaw(0.0, sd).log_pdf(residual), -np.inf))
        return total


@attrs.frozen(eq=False)
class InStates(_OfInner):
    """The probability that an inner discrete unknown is in one of some states."""

    inner: Inner
    states: Array

    @quiet
    def log_rows_or_nan(self, at: Scope) -> Array:
        points, shape = self.inner.points(at)
        batch = self.inner.at(points).batch
        assert isinstance(batch, ChainBatch)
        return np.broadcast_to(np.log(batch.chances[self.states].sum(axis=0)).reshape(shape), (1, *shape_of(at)))


@quiet
def watched(means: Array, sds: Array) -> Moments:
    """The moments as a lattice can watch them: not below rounding, and not where they are not yet determined."""
    if np.all(sds > _ROUNDING * np.abs(means)):
        return means, sds
    sds = np.maximum(sds, _ROUNDING * np.abs(means))
    judged, points = sds > 0, tuple(range(1, sds.ndim))
    return np.where(judged, means, 0.0), np.where(judged, sds, 1.0 * ~judged.any(axis=points, keepdims=True))


def observed_rows(steps: Steps) -> Array:
    return np.asarray(np.any([np.zeros(len(steps)), *(each.weights for each in steps.likelihoods)], axis=0))


def _refuse_undefined(inner: Inner, point: Scope) -> None:
    split = inner.split
    at = {**point, **dict.fromkeys(split.inner, pack(split.states) if split.is_chain else np.ones(1))}
    for name in split.inner:
        split.priors[name].refuse_nan(at)
    for each in (each for each in inner.past.likelihoods if isinstance(each, Observed)):
        each.log_value(at)
    where = ", ".join(f"{name} = {value}" for name, value in point.items())
    raise ModelError(f"a step is not a number at {shorten(where, 200)}. Narrow the priors, or correct the model.")
