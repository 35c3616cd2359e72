"""What a whole fleet says about its shared unknowns: the sum of its keys' log likelihoods."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self, TypeAlias

import attrs
import numpy as np

from seqbayes.arrays import Array, dot, quiet
from seqbayes.dist.base import Observed
from seqbayes.expr import Scope, pack
from seqbayes.filters.nested.conjugate import split_of_keys
from seqbayes.filters.nested.inner import Inner, Points
from seqbayes.filters.nested.likelihoods import Integrated, observed_rows
from seqbayes.filters.nested.past import Past
from seqbayes.filters.pooled.fleet import Fleet, Paths
from seqbayes.filters.protocol import Record
from seqbayes.likelihoods import Likelihood, shape_of
from seqbayes.threads import cores
from seqbayes.transitions import Move

_BLOCKS, _FEWEST_ROWS, _MOST_ROWS = 16, 2**11, 2**16  # enough blocks to share out, each worth setting up
_FEWEST_KEYS = 16  # in a sample, to show how keys differ
_WORTH_THREADS = 2**17  # rows times points


class Block(NamedTuple):
    """Blocks are cut by the data alone and summed in order, so the result is the same wherever they are worked on."""

    fleet: Fleet
    counts: Array

    @quiet
    def log_value(self, points: Points) -> Array:
        parts = (self.fleet.log_likelihoods(some).T for some in self.fleet.paths.tiles(points))
        return np.concatenate([dot(np.ascontiguousarray(logs), self.counts) for logs in parts])


Summer: TypeAlias = Callable[[Points], Iterable[Array]]
"""It gives each block's log value at some points."""


@attrs.define(eq=False)
class Shortcuts:
    """They save time, and change no result."""

    summer: Summer | None = None
    kept: tuple[Points, Array] | None = None


@attrs.frozen(eq=False, slots=False)
class Pooled(Likelihood):
    fleet: Fleet
    scale: float = 1.0
    """How many keys each stands for, if they are a sample."""
    others: tuple[Likelihood, ...] = attrs.field()
    """The observations that use only shared unknowns."""
    shortcuts: Shortcuts = attrs.field(init=False, factory=Shortcuts)

    @others.default
    def _of_shared_alone(self) -> tuple[Likelihood, ...]:
        seen = (each for each in self.fleet.paths.steps.likelihoods if not each.is_empty)
        return tuple(part for each in seen if not each.among(self.fleet.split.inner) for part in each.merged([]))

    @functools.cached_property
    def blocks(self) -> Sequence[Block]:
        keys, counts = self.fleet.distinct
        ends = np.cumsum(np.diff(self.fleet.paths.starts)[keys])
        cuts = np.flatnonzero(np.diff(ends // np.clip(ends[-1] // _BLOCKS + 1, _FEWEST_ROWS, _MOST_ROWS))) + 1
        parts = zip(np.split(keys, cuts), np.split(counts * self.scale, cuts), strict=True)
        return [Block(self.fleet.take(some), own) for some, own in parts]

    @property
    def rows(self) -> int:
        """That each point is taken through."""
        return sum(len(block.fleet.paths.steps) for block in self.blocks)

    def sample(self, rows: int, *, scaled: bool) -> "Pooled":
        """Of some keys, with about so many rows; or itself, if it has not many more. `scaled`, they stand for all."""
        fleet = self.fleet
        size = max(len(fleet) * rows // len(fleet.paths.steps), _FEWEST_KEYS)
        if self.rows <= 4 * rows or len(fleet) <= 4 * size:
            return self
        keys = np.sort(np.random.default_rng(0).permutation(len(fleet))[:size])
        return Pooled(fleet.take(keys), self.scale * len(fleet) / size if scaled else 1.0, self.others)

    def with_gaps_rounded(self) -> Self:
        """To a few values, if rates move the keys over many: each gap needs a matrix of its own at each point."""

        def rounded(move: Move) -> Move:
            if not any(getattr(step, "continuous", False) for step in move.transitions.values()):
                return move
            fractions, powers = np.frexp(move.dt)
            dt = np.ldexp(np.round(fractions * 4) / 4, powers)
            return attrs.evolve(move, dt=dt) if 2 * len(np.unique(dt)) < len(np.unique(move.dt)) else move

        paths = self.fleet.paths
        if (moves := tuple(map(rounded, paths.steps.moves))) == paths.steps.moves:
            return self
        paths = Paths(attrs.evolve(paths.steps, moves=moves), paths.starts)
        return attrs.evolve(self, fleet=attrs.evolve(self.fleet, paths=paths))

    def check(self, unknowns: tuple[str, ...]) -> None:
        return

    @contextlib.contextmanager
    def summed_by(self, summer: Summer) -> Iterator[None]:
        self.shortcuts.summer = summer
        try:
            yield
        finally:
            self.shortcuts.summer = None

    def keep(self, points: Points) -> None:
        """Every key will ask for these."""
        self.shortcuts.kept = points, self.at(points)

    def at(self, points: Points) -> Array:
        kept = self.shortcuts.kept
        where = kept and kept[0].find(points)
        return self.summed(points) if kept is None or where is None else kept[1][where]

    @quiet
    def summed(self, points: Points) -> Array:
        parts = [each.log_value(points.scope, or_nan=True) for each in self.others]
        return np.asarray(sum([*parts, *(self.shortcuts.summer or self._each_block)(points)]))

    def _each_block(self, points: Points) -> Iterable[Array]:
        if self.rows * len(points) < _WORTH_THREADS:
            return [block.log_value(points) for block in self.blocks]
        tiles = [block.fleet.paths.tiles(points) for block in self.blocks]
        with ThreadPoolExecutor(cores()) as threads:
            parts = [threads.map(block.log_value, own) for block, own in zip(self.blocks, tiles, strict=True)]
            return [np.concatenate(list(each)) for each in parts]

    def log_rows_or_nan(self, at: Scope) -> Array:
        points, shape = Points.of(at, self.fleet.split.outer)
        return np.broadcast_to(self.at(points).reshape(shape), (1, *shape_of(at)))

    def log_rows(self, at: Scope) -> Array:
        if (undefined := np.isnan(logs := self.log_rows_or_nan(at))).any():
            point = Points.of(at, self.fleet.split.outer)[0].take(np.flatnonzero(undefined)[:1])
            key = int(np.isnan(self.fleet.log_likelihoods(point)).argmax())
            for each in *self.others, Integrated(self.fleet.alone(key)):
                each.log_rows(point.scope)  # which says what is not a number
        return logs

    def record(self) -> Record:
        fleet = self.fleet
        keys = {"starts": fleet.paths.starts, "covariates": [*fleet.covariates.items()]}
        return {**Inner(fleet.split, Past((fleet.paths.steps,))).record(), **keys}

    @classmethod
    def from_record(cls, record: Record) -> "Pooled":
        inner, covariates = Inner.from_record(record), {name: pack(column) for name, column in record["covariates"]}
        paths = Paths(inner.past.blocks[0], np.array(record["starts"], int))
        return Pooled(Fleet(split_of_keys(inner.split.priors, inner.split.inner), paths, covariates))

    @property
    def weights(self) -> Array:
        return np.array([observed_rows(self.fleet.paths.steps).sum()], float)

    @property
    def may_round(self) -> bool:
        return self.fleet.paths.steps.may_round

    def rounding_warning(self, at: Scope, weights: Array) -> str | None:
        split = self.fleet.split
        states = [{split.inner[0]: state} for state in split.states] or [{}]
        seen = (each for each in self.fleet.paths.steps.likelihoods if isinstance(each, Observed) and each.may_round)
        seen = (each for each in seen if split.is_chain or not each.among(split.inner))
        return next(filter(None, (each.rounding_warning({**at, **s}, weights) for each in seen for s in states)), None)
