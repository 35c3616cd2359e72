"""Each key's belief, given every row of every key: its exact filter, averaged over the shared unknowns."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.dist import Distribution
from seqbayes.expr import Expr, Scope, label_text
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.nested.filter import Nested
from seqbayes.filters.nested.grid import NestedGrid
from seqbayes.filters.nested.inner import Filters, Inner, Points, joined, moments_of
from seqbayes.filters.nested.particles import NestedParticles
from seqbayes.filters.nested.past import Past
from seqbayes.filters.nested.smoothing import Hindsight
from seqbayes.filters.nested.split import Exact
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.pooled.averages import Averages, Mixtures, is_kinked
from seqbayes.filters.pooled.fleet import Fleet, Paths, View, entries_at
from seqbayes.filters.pooled.likelihood import Pooled
from seqbayes.filters.pooled.rules import Ladder, Rule
from seqbayes.filters.pooled.thresholds import TOLERANCES
from seqbayes.filters.protocol import Batch, Filter
from seqbayes.filters.steps import Steps

_MOST_KEPT = 2**19  # filters, of all a stage's entries at one rule's points


@attrs.frozen(eq=False, slots=False)
class Member(Inner):
    """One key's exact filters. What the other keys say of the shared unknowns comes with its prior."""

    from_priors = False

    whole: Pooled = attrs.field(kw_only=True)
    alone: Inner = attrs.field(kw_only=True)

    def laws_at(self, points: Points) -> Filters:
        """It spares the other keys' rows."""
        return self.memo.find(points) or self._plain.at(points)

    @functools.cached_property
    def _plain(self) -> Inner:
        return Inner(self.split, self.past)

    @quiet
    def start(self, points: Points) -> Filters:
        own = self.alone.at(points).log_likelihoods
        return Filters(self.alone.start(points).batch, np.where(own > -np.inf, self.whole.at(points) - own, own))


@attrs.frozen(eq=False, slots=False)
class Pool:
    """A fleet, and the posterior of its shared unknowns."""

    likelihood: Pooled
    outer: StillGrid | StillParticles

    @property
    def fleet(self) -> Fleet:
        return self.likelihood.fleet

    @functools.cached_property
    def ladder(self) -> Ladder:
        outer = self.outer
        if outer.improper:
            return Ladder(Points({}), np.zeros(0), np.zeros((0, 0)))
        if isinstance(outer, StillGrid):
            ladder = Ladder.of_lattice(Points(outer.estimator.points), outer.masses.mass)
        else:
            scope, weights = outer.points()
            rows = np.array([outer.layout.row(*each) for each in scope.items()])
            ladder = Ladder.of(Points(dict(scope)), weights, rows)
        return attrs.evolve(ladder, is_smooth=not is_kinked(self.fleet.expressions, self.fleet.split))

    @property
    def likeliest(self) -> Points:
        """The cell or the particle that is nearest the centre of the posterior."""
        return self.ladder.points.take(np.square(self.ladder.scores).sum(axis=0).argmin(keepdims=True))

    def members(self, keys: Array, view: View) -> "Members":
        fleet = self.fleet.take(keys)
        return Members.of_stage(self, Stage(fleet.start, fleet.paths, view, self._filters(keys, fleet.paths, view)))

    def member(self, key: int, *, seen: bool = True) -> Nested[Any]:
        """A key as a nested filter, after its last row. Unless `seen`, before its first, given all the other keys."""
        alone, outer = self.fleet.alone(key), self.outer
        inner = Member(alone.split, alone.past, whole=self.likelihood, alone=alone)
        last = NestedParticles(outer, inner) if isinstance(outer, StillParticles) else NestedGrid(self._watching, inner)
        if self.likelihood.shortcuts.kept is None:
            self.likelihood.keep(last.points()[0])
        return last.with_inner(inner if seen else attrs.evolve(inner, past=Past()))

    @functools.cached_property
    def _watching(self) -> StillGrid:
        """The grid, ready to check its cells for a key's moments too."""
        outer, split = self.outer, self.fleet.split
        assert isinstance(outer, StillGrid)
        orders = outer.estimator.orders + (2,) * len(split.states or split.inner)
        return attrs.evolve(outer, estimator=attrs.evolve(outer.estimator, orders=orders))

    def _filters(self, keys: Array, paths: Paths, view: View) -> Callable[[int], Filter]:
        @functools.lru_cache(maxsize=1)
        def rows_of(key: int) -> Callable[[int], Filter]:
            final, steps = self.member(int(keys[key])), paths.of_key(key)
            if view == "latest" or not steps.acting_moves:
                return lambda _: final
            first = attrs.evolve(final.inner, past=Past())
            return final.with_hindsight(Hindsight(first, steps, final.inner))

        return lambda entry: (
            rows_of(entry)(0)
            if view == "latest"
            else rows_of(key := int(paths.key_of(np.array(entry))))(entry - int(paths.starts[key]))
        )


@attrs.frozen(eq=False)
class Stage:
    """Some keys through some rows. Its entries are those keys if the view is the latest, and otherwise the rows."""

    start: Callable[[Array, Points], Exact]
    paths: Paths
    view: View
    filter_at: Callable[[int], Filter]
    """The plain way, for an entry that no rule confirms."""
    warnings: dict[int, str] = attrs.field(factory=dict, init=False)
    _kept: dict[Points, Exact] = attrs.field(factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.paths if self.view == "latest" else self.paths.steps)

    def at(self, entries: Array, points: Points) -> Exact:
        """The first entry's filter at each point, then the second's, and so on."""
        if points not in self._kept:
            if not isinstance(points, Rule) or len(self) > 8 * len(entries) or len(self) * len(points) > _MOST_KEPT:
                return self._worked_out(entries, points)
            self._kept[points] = self._worked_out(np.arange(len(self)), points)
        return self._kept[points].take(entries_at(entries, len(points)))

    def _worked_out(self, entries: Array, points: Points) -> Exact:
        latest = self.view == "latest"
        keys, places = np.unique(entries if latest else self.paths.key_of(entries), return_inverse=True)
        paths = self.paths if len(keys) == len(self.paths) else self.paths.take(keys)
        places = places if latest else paths.starts[places] + entries - self.paths.starts[keys[places]]
        start, parts, done = self.start(keys, points), [], 0
        for some in paths.tiles(points):
            first = start.take(np.add.outer(np.arange(len(keys)) * len(points), done + np.arange(len(some))).ravel())
            parts.append(paths.follow(first, some, self.view).take(entries_at(places, len(some))))
            done += len(some)
        if len(parts) == 1:
            return parts[0]
        positions = np.split(np.arange(len(entries) * len(points)), np.cumsum(list(map(len, parts)))[:-1])
        return joined(parts).take(np.hstack([each.reshape(len(entries), -1) for each in positions]).ravel())


@attrs.frozen(eq=False)
class Members(Batch):
    is_exact = False

    pool: Pool
    stage: Stage
    entries: Array

    @classmethod
    def of_stage(cls, pool: Pool, stage: Stage) -> Self:
        return cls(pool, stage, np.arange(len(stage)))

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Filter:
        found = self.stage.filter_at(entry := int(self.entries[index]))
        if found.warning and found.warning != self.typical.warning:
            self.stage.warnings[entry] = found.warning
        return found

    @property
    def typical(self) -> Filter:
        return self.pool.outer

    @property
    def warnings(self) -> Iterator[tuple[int, str]]:
        for entry, warning in self.stage.warnings.items():
            yield from ((index, warning) for index in np.flatnonzero(self.entries == entry).tolist())

    def take(self, indices: slice | Array) -> Self:
        return attrs.evolve(self, entries=self.entries[indices])

    @property
    def _averages(self) -> Averages:
        pool = self.pool
        return Averages(len(self), self._at, pool.ladder, TOLERANCES[pool.outer.kind], pool.fleet.split)

    def _at(self, indices: Array, points: Points) -> Exact:
        return self.stage.at(self.entries[indices], points)

    def summaries(self) -> dict[str, Array]:
        split, shared = self.pool.fleet.split, self.pool.outer.summary()
        endings = list(map(label_text, split.states)) or ["mean", "sd"]
        names = [f"{name}_{ending}" for name in split.inner for ending in endings]
        own = self._averages.moments(lambda terms: moments_of(terms.batch), len(split.states or split.inner))
        own = own[:, :, 0] if split.is_chain else own.reshape(len(self), -1)
        for index in np.flatnonzero(np.isnan(own).any(axis=1)).tolist():
            own[index] = [*map(self[index].summary().get, names)]
        evidence = {"log_evidence": shared.pop("log_evidence"), "error": shared.pop("error")}
        columns = shared | dict(zip(names, own.T, strict=True)) | evidence
        return {name: np.broadcast_to(values, len(self)) for name, values in columns.items()}

    def scan(self, steps: Steps, starts: Array, *, latest: bool) -> tuple[Self, Array]:
        """Only moves, since an observation would change every key."""
        paths, last = Paths(steps, starts), dict[str, Any]()

        def filter_at(entry: int) -> Filter:
            key = entry if latest else int(paths.key_of(np.array(entry)))
            stop = starts[key + 1] if latest else entry + 1
            before, row = last["at"] if last and starts[key] < last["at"][1] <= stop else (self[key], starts[key])
            last["at"] = (later := before.taking(steps.take(slice(row, stop))) if row < stop else before), stop
            return later

        stage = Stage(self._at, paths, "latest" if latest else "filtered", filter_at)
        return self.of_stage(self.pool, stage), np.diff(starts)

    def law(self, target: Expr | Distribution, covariates: Scope) -> Any:
        return Mixtures.of(self._averages, target, covariates)

    def prob(self, condition: Expr, covariates: Scope) -> Array | None:
        return self._averages.prob(condition, covariates)
