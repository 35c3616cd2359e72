"""A fleet with the posterior of its shared unknowns, from which each key's belief follows."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.nested.filter import Nested
from seqbayes.filters.nested.grid import NestedGrid
from seqbayes.filters.nested.inner import Points
from seqbayes.filters.nested.member import Member
from seqbayes.filters.nested.particles import NestedParticles
from seqbayes.filters.nested.past import Past
from seqbayes.filters.nested.smoothing import Hindsight
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.pooled.draws import ladder_of
from seqbayes.filters.pooled.fleet import Fleet, Paths, View
from seqbayes.filters.pooled.likelihood import Pooled
from seqbayes.filters.pooled.members import Members, Stage
from seqbayes.filters.pooled.rules import Ladder
from seqbayes.filters.protocol import Filter

_IMPROPER = "the posterior of the shared unknowns is improper, so no key has answers. Add data, or use proper priors."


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
            return Ladder.of_lattice(Points(outer.estimator.points), outer.masses.mass)
        return ladder_of(outer, self.likelihood)

    @property
    def likeliest(self) -> Points:
        """The cell or the particle that is nearest the centre of the posterior."""
        return self.ladder.rim.take(slice(1))

    def members(self, keys: Array, view: View) -> Members:
        fleet = self.fleet.take(keys)
        stage = Stage(fleet.start, fleet.paths, view, self._filters(keys, fleet.paths, view))
        if self.outer.improper:
            stage.warnings.update(dict.fromkeys(range(len(stage)), _IMPROPER))
        return Members(self.outer, fleet, self.ladder, stage)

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

        def filter_at(entry: int) -> Filter:
            key = entry if view == "latest" else int(paths.key_of(np.array(entry)))
            return rows_of(key)(entry - int(paths.starts[key]))

        return filter_at
