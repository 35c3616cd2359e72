"""What the two particle filters share: a cloud, a random counter, and the answers that follow from the cloud."""

import functools
import math
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from seqbayes import marginals
from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.errors import Answer, ModelError
from seqbayes.expr import Expr, Label, Name, Scope
from seqbayes.filters.particle import checks, tails
from seqbayes.filters.particle.cloud import Cloud, Genealogy, Layout
from seqbayes.filters.particle.conditions import Supports
from seqbayes.filters.particle.drawing import Stream
from seqbayes.filters.particle.snapshots import CloudSnapshots
from seqbayes.filters.particle.thresholds import FEW_IN_STATE
from seqbayes.filters.points import PointFilter, values_at
from seqbayes.filters.protocol import MOST_UNKNOWNS, Batch, Filter, Record, Scan, smooth_still
from seqbayes.filters.steps import Steps
from seqbayes.marginals import Undefined, Univariate

IMPROPER = "the belief is still improper, so it has no probabilities. Observe more first, or give proper priors."


@attrs.frozen(eq=False)
class ParticleFilter(PointFilter):
    kind = "particle"

    layout: Layout
    cloud: Cloud
    asked: int
    """The number of particles that the user asked for."""
    key: int
    counter: int
    has_evidence: bool
    """False after an improper prior."""
    finite_moments: dict[str, int]
    """The unknowns that have no variance (1), or no mean either (0)."""
    first_warning: str | None
    """About the first draws."""

    @property
    def unknowns(self) -> tuple[str, ...]:
        return self.layout.names

    @property
    def states(self) -> Mapping[str, tuple[Label, ...]]:
        return self.layout.states

    @property
    def log_evidence(self) -> float:
        return self.cloud.log_evidence if self.has_evidence else math.nan

    @property
    def error(self) -> float:
        """One standard error, estimated from this run alone."""
        return float(self.cloud.error(self.cloud.concentration))

    @property
    def ess(self) -> float:
        return min(self.asked, 1 / self.cloud.concentration, self.cloud.genealogy.independent)

    @property
    def improper(self) -> bool:
        return False

    @property
    def rows(self) -> Array:
        """A row for each unknown, and a column for each particle."""
        return self.cloud.rows

    def stream(self) -> Stream:
        return Stream(self.key, self.counter, len(self.cloud))

    def following(self, stream: Stream, **changes: Any) -> Self:
        """The filter after a step that drew from this stream."""
        later = attrs.evolve(self, counter=stream.counter, **changes)
        if not self.finite_moments or later.improper:
            return later
        revised = tails.revised(self.finite_moments, self.layout, later.rows, later.cloud.weights)
        return attrs.evolve(later, finite_moments=revised)

    def row_by_row(self, steps: Steps) -> Generator[Scan, None, None]:
        particles = self
        for row in range(len(steps)):
            yield (scan := Scan.of_row(particles, steps, row))
            particles = scan.final

    @quiet
    def summary(self) -> dict[str, float]:
        columns = self.layout.summaries(self.rows, self.cloud.weights[None])
        moments = {name: math.nan if self.improper else float(column[0]) for name, column in columns.items()}
        for name, count in self.finite_moments.items():
            moments |= dict.fromkeys([f"{name}_mean", f"{name}_sd"][count:], math.nan)
        return moments | self.evidence_columns(self.cloud.log_evidence, self.error)

    def evidence_columns(self, log_evidence: Numbers, error: Numbers) -> dict[str, Numbers]:
        return {"log_evidence": log_evidence if self.has_evidence else log_evidence * math.nan, "error": error}

    def points(self) -> tuple[Scope, Array]:
        if self.improper:
            raise ModelError(IMPROPER)
        rows, weights = self.rows, self.cloud.weights
        if not weights.all():
            rows, weights = rows[:, weights > 0], weights[weights > 0]
        return self.layout.scope(rows), weights / weights.sum()

    def is_discrete(self, quantity: Expr) -> bool:
        return self.layout.is_discrete(quantity.name) if isinstance(quantity, Name) else super().is_discrete(quantity)

    def marginal(self, quantity: Expr) -> Univariate:
        if self.improper:
            return Undefined(IMPROPER)
        draws = self._draws()
        values = values_at(quantity, draws.scope, len(draws.weights))
        plain = marginals.of_points(values, draws.weights, self.is_discrete(quantity))
        marginal = checks.checked(plain, checks.Quantity(self, draws, quantity))
        if isinstance(marginal, tails.TailCheckedPoints) and not marginal.discrete:
            if not quantity.names.isdisjoint(counts := self.finite_moments):
                named = isinstance(quantity, Name)
                marginal.moments = counts[str(quantity)] if named else tails.count_moments(*marginal.given)
            marginal.suspect = marginal.moments == 2 and tails.may_have_pole(quantity)
        return marginal

    def predictive(self, distribution: Distribution) -> Univariate:
        if self.improper:
            return Undefined(IMPROPER)
        draws = self._draws()
        marginal = marginals.of_mixed_laws(distribution, draws.scope, draws.weights, checks.CheckedLaws)
        if isinstance(marginal, tails.TailCheckedLaws):  # a rare state is not a heavy tail
            marginal.suspect = not any(map(self.layout.is_discrete, distribution.names))
        if not distribution.names:
            return marginal
        blind = self.has_faint_state(distribution.names)
        may_hide = functools.partial(self.may_hide, distribution.names)
        return checks.checked(marginal, checks.NextObservation(self, draws, distribution, blind, may_hide))

    def may_hide(self, names: Collection[str], chances: Array, terms_at: Callable[[Scope], Array]) -> Array:
        snapshot = self.snapshot()
        assert snapshot is not None  # an improper belief predicts nothing
        return snapshot.may_hide(names, chances, lambda scope: terms_at({name: scope[name][0] for name in scope}))

    def prob(self, condition: Expr) -> Answer:
        return Answer.undefined(IMPROPER) if self.improper else checks.probability(self, self._draws(), condition)

    def snapshot(self) -> CloudSnapshots | None:
        if self.improper:
            return None
        arrays = self.rows[:, None], self.cloud.weights[None], self.cloud.genealogy.ancestors[None]
        return CloudSnapshots(self.layout, *arrays, self.caution)

    def _draws(self) -> checks.Draws:
        (scope, weights), ancestors = self.points(), self.cloud.genealogy.ancestors
        ancestors = ancestors[self.cloud.weights > 0] if len(weights) < len(ancestors) else ancestors
        return checks.Draws(scope, weights, ancestors, light_below=self.caution.light_below)

    @property
    def caution(self) -> checks.Caution:
        return checks.Caution()

    @property
    def supports(self) -> Supports:
        return Supports(self.layout.states, self.layout.counts)

    def has_faint_state(self, names: Collection[str]) -> bool:
        """Whether one of these unknowns has a state that it can be in, but that hardly any particle is."""
        for name in self.states.keys() & names:
            codes = self.rows[self.unknowns.index(name), self.cloud.weights > 0].astype(np.intp)
            counts = dict(zip(self.states[name], np.bincount(codes, minlength=len(self.states[name])), strict=True))
            if any(counts[state] < FEW_IN_STATE for state in self.supports.states[name]):
                return True
        return False

    @property
    def can_look_closer(self) -> bool:
        """Neither moves nor splitting can be trusted to find a state that is empty."""
        return not (self.cloud.genealogy.collapsed or self.has_faint_state(self.unknowns))

    @property
    def is_repeatable(self) -> bool:
        """Whether it holds no Python function, whose variables may have changed by the time of a replay."""
        return True

    def best_fit(self) -> tuple[float, float]:
        """Roughly the greatest log likelihood of all that it has observed, if it knows that; and how much that is."""
        return math.nan, 0

    def widened(self, stream: Stream) -> Cloud:
        """The cloud of the unknowns, with as much of their tails as it can give."""
        return self.cloud

    def draws_within(self, condition: Expr) -> checks.Draws | None:
        """Draws from where a rare condition holds, if it can find them and confirm their probability."""
        return None

    def draws_beyond(self, quantity: Expr, chance: float) -> Iterator[checks.Draws]:
        """Draws that may hold the upper tail of a quantity that has this small probability, the cheapest first."""
        yield from ()

    def average(self, chances: Callable[[Scope], Array]) -> float | None:
        """The probability of an event that has these chances given the unknowns, if it can confirm that."""
        return None

    def smooth(self, steps: Steps) -> "Batch | Sequence[Filter]":
        if not steps.acting_moves:
            return smooth_still(self, steps)
        fits = len(self.unknowns) <= MOST_UNKNOWNS and not self.states
        remedy = "Use a Grid" if fits else "A Grid cannot hold these unknowns, so run it without smoothing"
        raise ModelError(f"a particle belief cannot be smoothed while an unknown with no closed form moves. {remedy}.")

    def corr(self, a: Expr, b: Expr) -> Answer:
        return Answer.undefined(IMPROPER) if self.improper else super().corr(a, b)

    def record(self) -> Record:
        cloud, layout = self.cloud, self.layout
        unknowns = [
            {
                "name": name,
                "states": layout.states.get(name),
                "whole": name in layout.counts,
                "moments": self.finite_moments.get(name, 2),
            }
            for name in layout.names
        ]
        return {
            "unknowns": unknowns,
            "n": self.asked,
            "random": {"key": str(self.key), "counter": self.counter},
            "points": cloud.rows,
            "log_weights": cloud.log_weights,
            "ancestors": cloud.genealogy.ancestors,
            "ess": cloud.genealogy.independent,
            "collapsed": cloud.genealogy.collapsed,
            "log_evidence": self.log_evidence,
            "error": self.error,
            "warning": self.first_warning,
        }


def recorded_fields(record: Record) -> tuple[Layout, Cloud, int, int, int, bool, dict[str, int], str | None]:
    """The fields that both particle filters have, from the record of either."""
    unknowns, has_evidence = {each["name"]: each for each in record["unknowns"]}, not math.isnan(record["log_evidence"])
    states = {name: tuple(each["states"]) for name, each in unknowns.items() if each["states"]}
    counts = tuple(name for name, each in unknowns.items() if each["whole"])
    finite_moments = {name: int(each["moments"]) for name, each in unknowns.items() if each["moments"] < 2}
    layout = Layout(tuple(unknowns), states, counts, tuple(finite_moments))
    log_weights, ancestors = np.array(record["log_weights"]), np.array(record["ancestors"], np.intp)
    weights = np.exp(log_weights)
    concentration, of_ancestors = float(weights @ weights), float(np.square(np.bincount(ancestors, weights)).sum())
    settled, current = record["error"] ** 2 + 1 / len(weights) - of_ancestors, of_ancestors - concentration
    genealogy = Genealogy(ancestors, settled, current, record["ess"], len(unknowns), record["collapsed"])
    log_evidence = record["log_evidence"] if has_evidence else 0.0
    cloud = Cloud(np.array(record["points"]), log_weights, concentration, log_evidence, genealogy)
    random = int(record["random"]["key"]), int(record["random"]["counter"])
    return layout, cloud, int(record["n"]), *random, has_evidence, finite_moments, record["warning"]
