"""The exact filters inside a nested one, as a function of the outer unknowns.

They can be had at any points, by taking all the steps again. But those at a grid's cells or a cloud's particles are
kept from row to row, so that the steps are only taken again when the points change.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.expr import Labels, Scope, Value, pick
from seqbayes.filters.exact.chain.filter import ChainBatch
from seqbayes.filters.exact.conjugate.filter import ConjugateBatch
from seqbayes.filters.nested.past import Past
from seqbayes.filters.nested.split import Exact, Split
from seqbayes.filters.protocol import Filter, Record
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Moments, shape_of
from seqbayes.marginals.mixtures import flatten, take

_RECENT, _FEW = 3, 90  # sets of points that are remembered; and under so many points, only the last set is
_GOLDEN = 0x9E3779B97F4A7C15  # the usual multiplier of a hash
_MOST_REMEMBERED = 2**23  # numbers in one such set


@attrs.frozen(eq=False, slots=False)
class Points:
    """Values of the outer unknowns, laid out flat."""

    scope: dict[str, Value]

    @classmethod
    def of(cls, at: Scope, names: Sequence[str]) -> tuple[Self, tuple[int, ...]]:
        """With the shape that they had."""
        shape = shape_of(own := {name: at[name] for name in names})
        return cls(flatten(own, frozenset(names), shape)), shape

    def __len__(self) -> int:
        return int(self.bits.shape[1])

    def take(self, which: slice | Array) -> "Points":
        return Points(take(self.scope, which))

    @functools.cached_property
    def bits(self) -> Array:
        rows = [v.codes if isinstance(v, Labels) else v for v in self.scope.values()]
        return np.array(rows or [[0]], float).view(np.uint64)  # with no outer unknowns, there is one point

    @functools.cached_property
    def hashes(self) -> Array:
        return np.asarray(functools.reduce(lambda total, bits: (total ^ total >> 29) * _GOLDEN + bits, self.bits))

    @functools.cached_property
    def _index(self) -> tuple[Array, Array]:
        return (order := np.argsort(self.hashes)), self.hashes[order]

    def start_with(self, others: "Points") -> slice | None:
        first = slice(len(others))
        return first if others is self or np.array_equal(self.bits[:, first], others.bits) else None

    def find(self, others: "Points") -> slice | Array | None:
        """Where the others are among these, if all of them are."""
        if (first := self.start_with(others)) is not None:
            return first
        order, hashes = self._index
        where = order[np.searchsorted(hashes, others.hashes).clip(max=len(order) - 1)]
        return where if np.array_equal(self.bits[:, where], others.bits) else None


@attrs.frozen(eq=False)
class Filters:
    """An exact filter at each of some points."""

    batch: Exact
    log_others: Array
    """The log likelihood that the batch does not hold: of the observations that use no inner unknown."""

    @classmethod
    def joined(cls, parts: Sequence["Filters"]) -> "Filters":
        return cls(joined([part.batch for part in parts]), np.concatenate([part.log_others for part in parts]))

    @property
    @quiet
    def log_likelihoods(self) -> Array:
        """`-inf` where the steps are impossible, and NaN where they are undefined."""
        return np.asarray(self.batch.log_likelihoods + self.log_others)

    def take(self, which: slice | Array) -> "Filters":
        return Filters(self.batch.take(which), self.log_others[which])

    @quiet
    def after(self, steps: Steps, points: Points, *, latest: bool = True) -> "Filters":
        """After the last row; or after each, a row at a time."""
        batch, others = self.batch, self.log_others[None]
        names = batch.unknowns
        seen = [each for each in steps.likelihoods if not each.is_empty]
        for each in (each for each in seen if not each.among(names)):
            at = points.scope
            others = others + (each.log_value(at, or_nan=True) if latest else each.log_rows_or_nan(at).cumsum(axis=0))
        own = Steps(len(steps), tuple(steps.acting_moves), tuple(each for each in seen if each.among(names)))
        others = np.broadcast_to(others, (1 if latest else len(steps), len(points)))
        return Filters(batch.scan_each(own, points.scope, np.array([0, len(own)]), latest=latest), others.ravel())


def joined(batches: Sequence[Exact]) -> Exact:
    first: Any = batches[0]
    axis = 0 if isinstance(first, ConjugateBatch) else -1
    arrays = {
        name: np.concatenate([getattr(batch, name) for batch in batches], axis=axis)
        for name, value in attrs.asdict(first, recurse=False).items()
        if isinstance(value, np.ndarray)
    }
    whole: Exact = attrs.evolve(first, **arrays)
    return whole


@quiet
def moments_of(batch: Exact) -> Moments:
    """Of each unknown, or of each state's probability. That gets an sd of 1, which makes its errors absolute."""
    if isinstance(batch, ChainBatch):
        return batch.chances, np.broadcast_to(1.0, batch.weights.shape)
    means, sds = zip(*map(batch.moments, range(len(batch.unknowns))), strict=True)
    return np.array(means), np.array(sds)


@attrs.define(eq=False)
class Memo:
    kept: tuple[Points, Filters] | None = None
    large: deque[tuple[Points, Filters]] = attrs.Factory(lambda: deque(maxlen=_RECENT))
    small: deque[tuple[Points, Filters]] = attrs.Factory(lambda: deque(maxlen=1))

    def find(self, points: Points) -> Filters | None:
        for known, filters in (*self.small, *self.large):
            if (first := known.start_with(points)) is not None:
                return filters.take(first)
        where = self.kept and self.kept[0].find(points)
        return None if self.kept is None or where is None else self.kept[1].take(where)


@attrs.frozen(eq=False)
class Inner:
    from_priors: ClassVar[bool] = True
    """Whether the priors and the past are all that it knows, so that another filter could start over from those."""

    split: Split
    past: Past = attrs.Factory(Past)
    memo: Memo = attrs.field(init=False, factory=Memo)
    """It saves work, and changes no result."""

    def points(self, at: Scope) -> tuple[Points, tuple[int, ...]]:
        return Points.of(at, self.split.outer)

    def at(self, points: Points, shortcut: Callable[[], Filters] | None = None) -> Filters:
        if (filters := self.memo.find(points)) is None:
            filters = shortcut() if shortcut else self._replayed(points)
            if len(points) * self.split.numbers <= _MOST_REMEMBERED:
                (self.memo.small if len(points) < _FEW else self.memo.large).append((points, filters))
        return filters

    def laws_at(self, points: Points) -> Filters:
        """As `at`, where a log likelihood need only say whether a filter is alive."""
        return self.at(points)

    def start(self, points: Points) -> Filters:
        return Filters(self.split.start(points.scope, len(points)), np.zeros(len(points)))

    def _replayed(self, points: Points) -> Filters:
        return functools.reduce(lambda so_far, steps: so_far.after(steps, points), self.past.blocks, self.start(points))

    def keep(self, points: Points, cut: int) -> tuple[Points, Filters]:
        """Keep the filters at these points from now on. Those before and after the cut may have been met apart."""
        memo = self.memo
        if memo.kept is None or len(memo.kept[0]) != len(points) or memo.kept[0].start_with(points) is None:
            parts = [points.take(part) for part in (slice(cut), slice(cut, None))[: 1 + (cut < len(points))]]
            memo.kept = points, Filters.joined([self.at(part) for part in parts])
        memo.large.clear()
        memo.small.clear()
        return memo.kept

    def following(self, steps: Steps, kept: Filters | None = None) -> Self:
        """After some more steps. The filters that it keeps then may be known already."""
        later = attrs.evolve(self, past=self.past.add(steps))
        if self.memo.kept:
            points, filters = self.memo.kept
            later.memo.kept = points, kept or filters.after(steps, points)
        return later

    def record(self) -> Record:
        return {"priors": [*self.split.priors.items()], "exact": self.split.inner, "steps": self.past.record()}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(Split(dict(record["priors"]), tuple(record["exact"])), Past.from_record(record["steps"]))

    def refuse_moves(self, point: Points, steps: Steps) -> None:
        """Raise the error that says why a move cannot be made at one point, if one cannot."""
        given = {name: pick(values, (1,), 0) for name, values in point.scope.items()}
        alone: Filter = self.at(point).batch[0]
        for move in (each.row(row) for each in steps.acting_moves for row in np.flatnonzero(each.dt).tolist()):
            alone.predict(attrs.evolve(move, covariates=move.covariates | given))
