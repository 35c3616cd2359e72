"""Each key's belief, given every row of every key: its exact filter, averaged over the shared unknowns."""

from collections.abc import Callable, Iterator
from typing import Any, Self, cast

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist import Distribution
from seqbayes.errors import inaccuracies
from seqbayes.expr import Constant, Expr, Label, Name, Scope, call, evaluate_numbers, label_text
from seqbayes.filters.nested.inner import Points, joined, moments_of
from seqbayes.filters.nested.split import Exact
from seqbayes.filters.particle.checks import TOO_RARE
from seqbayes.filters.pooled.averages import Averages
from seqbayes.filters.pooled.fleet import Fleet, Paths, View, entries_at
from seqbayes.filters.pooled.mixtures import Mixtures
from seqbayes.filters.pooled.rules import Ladder, Rule
from seqbayes.filters.pooled.thresholds import FAR_SHORT, TOLERANCES
from seqbayes.filters.protocol import Batch, Filter
from seqbayes.filters.steps import Steps
from seqbayes.marginals.thresholds import TINY

_MOST_KEPT = 2**19  # filters, of all a stage's entries at one rule's points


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

    outer: Filter
    fleet: Fleet
    ladder: Ladder
    stage: Stage
    entries: Array = attrs.Factory(lambda self: np.arange(len(self.stage)), takes_self=True)
    negligible: float = TINY

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Filter:
        found = self.stage.filter_at(entry := int(self.entries[index]))
        if found.warning and found.warning != self.typical.warning:
            self.stage.warnings[entry] = found.warning
        return found

    @property
    def typical(self) -> Filter:
        return self.outer

    @property
    def warnings(self) -> Iterator[tuple[int, str]]:
        for entry, warning in self.stage.warnings.items():
            yield from ((index, warning) for index in np.flatnonzero(self.entries == entry).tolist())

    def take(self, indices: slice | Array) -> Self:
        return attrs.evolve(self, entries=self.entries[indices])

    def only_comparing(self, p: Array) -> Self:
        """For probabilities of which it only matters on which side of `p` they are."""
        return attrs.evolve(self, negligible=max(TINY, FAR_SHORT * np.minimum(p, 1 - p).min()))

    @property
    def _averages(self) -> Averages:
        averages = Averages(len(self), self._at, self.ladder, TOLERANCES[self.outer.kind], self.fleet.split)
        return attrs.evolve(averages, negligible=self.negligible).asking(self.fleet.parts)

    def _at(self, indices: Array, points: Points) -> Exact:
        return self.stage.at(self.entries[indices], points)

    def summaries(self) -> dict[str, Array]:
        split, shared = self.fleet.split, self.outer.summary()
        endings = list(map(label_text, split.states)) or ["mean", "sd"]
        names = [f"{name}_{ending}" for name in split.inner for ending in endings]
        for name, states in self.outer.states.items():  # the added draws reach a state that hardly a particle is in
            for state in states:
                holds = evaluate_numbers(_being(name, state), self.ladder.points.scope)
                shared[f"{name}_{label_text(state)}"] = float(np.average(holds, weights=self.ladder.weights))
        own = self._of_states(names) if split.is_chain else self._moments(names)
        evidence = {"log_evidence": shared.pop("log_evidence"), "error": shared.pop("error")}
        columns = shared | dict(zip(names, own.T, strict=True)) | evidence
        return {name: np.broadcast_to(values, len(self)) for name, values in columns.items()}

    def _moments(self, names: list[str]) -> Array:
        own = self._averages.moments(lambda terms: moments_of(terms.batch), len(names) // 2).reshape(len(self), -1)
        for index in np.flatnonzero(np.isnan(own).any(axis=1)).tolist():
            own[index] = [*map(self[index].summary().get, names)]
        return own

    def _of_states(self, names: list[str]) -> Array:
        """Each in proportion to its size. On particles, a search for a rare one could take minutes for each key."""
        split = self.fleet.split
        own = self._averages.chances(
            lambda terms: terms.table(np.log(moments_of(terms.batch)[0])), len(names), has_zeros=True, floor=TINY
        )
        for index in np.flatnonzero(np.isnan(own).any(axis=1)).tolist():
            alone, said = self[index], [TOO_RARE]
            if alone.kind == "particle":
                own[index] = [*map(alone.summary().get, names)]
            else:
                answers = [alone.prob(_being(split.inner[0], state)) for state in split.states]
                own[index] = [answer.value for answer in answers]
                said = [str(each) for answer in answers for each in inaccuracies(answer.warnings)]
            if said:
                self.stage.warnings.setdefault(int(self.entries[index]), said[0])
        return np.asarray(own / own.sum(axis=1, keepdims=True))

    def scan(self, steps: Steps, starts: Array, *, latest: bool) -> tuple[Self, Array]:
        """Only moves, since an observation would change every key."""
        paths, reached = Paths(steps, starts), list[tuple[Any, int]]()

        def filter_at(entry: int) -> Filter:
            """Rows are asked for in order, so it goes on from the last one, if that was of the same key."""
            key = entry if latest else int(paths.key_of(np.array(entry)))
            first, stop = int(starts[key]), int(starts[key + 1]) if latest else entry + 1
            before, row = reached[0] if reached and first < reached[0][1] <= stop else (cast(Any, self[key]), first)
            later: Filter = before.taking(steps.take(slice(row, stop))) if row < stop else before
            reached[:] = [(later, stop)]
            return later

        stage = Stage(self._at, paths, "latest" if latest else "filtered", filter_at)
        return type(self)(self.outer, self.fleet, self.ladder, stage), np.diff(starts)

    def law(self, target: Expr | Distribution, covariates: Scope) -> Any:
        return Mixtures(self._averages.asking([target]), target, covariates)

    def prob(self, condition: Expr, covariates: Scope) -> Array | None:
        return self._averages.prob(condition, covariates)


def _being(name: str, state: Label) -> Expr:
    return call("==", Name(name), Constant(state))
