"""Rare events, while the posterior can be evaluated anywhere: subset simulation (Au and Beck).

A copy of the cloud is walked into the event. At each level the particles that are nearest are kept, copied, and moved
within that level; the probability is the product of the shares that were kept. Bridge sampling then gives it again,
from the last level alone. An answer needs the two to agree, and a second run to agree with the first.

Levels lead toward whatever looks nearest at first. So scouts come at the event from outside: they spread along a root
of the posterior, and those that land in the event are tempered back, to find any part of it that lies another way.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.errors import SeqbayesError
from seqbayes.expr import Constant, Expr, Name, Scope, call, evaluate_numbers
from seqbayes.filters.particle import conditions, thresholds
from seqbayes.filters.particle.checks import Draws
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.conditions import HOLDS, Margin
from seqbayes.filters.particle.still.bridge import log_integral
from seqbayes.filters.particle.still.metropolis import Chains, RowTransform, row_transforms, run_until_levelled
from seqbayes.filters.particle.still.target import LogDensity, Target
from seqbayes.filters.particle.still.tempering import share_to_take
from seqbayes.filters.particle.thresholds import AGREEMENT, CONFIRMED, HEAT, LEVEL_SHARE, MISSED, RUN_SIZES, VANISHING

Height: TypeAlias = Callable[[Scope], Array]


class Level(NamedTuple):
    """The part of the posterior at or above a height. The cloud's evidence is the probability of that part."""

    height: float
    cloud: Cloud
    density: LogDensity


class Run(NamedTuple):
    log_chance: float
    error: float
    """Zero for a bound."""
    cloud: Cloud


@attrs.define
class Search:
    target: Target
    cloud: Cloud
    rng: np.random.Generator
    scope: Callable[[Array], Scope]
    """What an event can read at some points."""
    _starts: dict[int, tuple[Cloud, float, float]] = attrs.field(factory=dict)

    @functools.cached_property
    def _posterior(self) -> LogDensity:
        return self.target.posterior()

    @quiet
    def draws_within(self, condition: Expr) -> Draws | None:
        """None if the event's probability cannot be confirmed."""
        supports = self.target.supports()
        cases = [case for case in conditions.cases(condition) if not supports.rule_out(case)] or [condition]
        margins, runs, floor = list(map(Margin, cases)), list[Run](), VANISHING / len(cases)
        for margin in margins:
            run = _confirmed(self._runs(margin, floor))
            with contextlib.suppress(SeqbayesError):  # the model need not make sense so far out
                run = self._cross_checked(margin, run)
            if run is None or not run.error < CONFIRMED:
                return None
            runs.append(run)
            floor = max(floor, thresholds.MINOR_CASE * math.exp(run.log_chance))
        scope = self.scope(np.hstack([run.cloud.rows for run in runs]))
        overlaps = np.maximum(sum(margin(scope) >= HOLDS for margin in margins), 1)
        chances, errors = np.exp([run.log_chance for run in runs]), np.array([run.error for run in runs])
        weights = np.hstack([chance * run.cloud.weights for chance, run in zip(chances, runs, strict=True)]) / overlaps
        mass, error = float(weights.sum()), float(chances @ errors / chances.sum())
        return Draws(scope, weights / mass, np.arange(len(weights)), min(mass, 1.0), error)

    def average(self, chances: Height) -> float | None:
        """The mean of a chance is the probability that one more unknown, a standard normal, is under its probit."""

        def scope(rows: Array) -> Scope:
            probits = special.ndtri(np.clip(chances(self.scope(rows)), 1e-300, 1 - 2**-53))
            return {"(margin)": probits - rows[-1]}  # a name that no unknown has

        cloud = attrs.evolve(self.cloud, rows=np.vstack([self.cloud.rows, self.rng.standard_normal(len(self.cloud))]))
        within = Search(self.target, cloud, self.rng, scope).draws_within(call(">", Name("(margin)"), Constant(0.0)))
        return None if within is None else within.mass

    @quiet
    def threshold(self, quantity: Expr, chance: float) -> float | None:
        """Roughly the value that a quantity reaches with this probability."""

        def height(scope: Scope) -> Array:
            return np.asarray(np.fmax(evaluate_numbers(quantity, scope), -np.inf))

        for level in self._levels(height, self._start(0)[0], math.inf):
            heights, share = self._heights(height, level.cloud.rows), chance / math.exp(level.cloud.log_evidence)
            if share > LEVEL_SHARE or np.mean(heights == heights.max()) > LEVEL_SHARE:
                return float(np.quantile(heights, max(1 - share, 0), method="inverted_cdf"))
        return None

    def _runs(self, margin: Margin, floor: float) -> Iterator[Run]:
        """Under the floor, one ends with a bound. On a plateau, there is no way forward."""
        for attempt in range(len(RUN_SIZES)):
            for height, cloud, density in self._levels(margin, self._start(attempt)[0], HOLDS):
                if height == HOLDS or cloud.log_evidence < math.log(floor):
                    run = self._bridged(density, cloud, math.sqrt(_shared(cloud)), attempt)
                    is_bound = height < HOLDS and run.error < thresholds.TRUSTED_BOUND
                    yield run if height == HOLDS else Run(cloud.log_evidence, 0.0 if is_bound else 1.0, cloud)
                    break
            else:
                return

    def _bridged(self, density: LogDensity, cloud: Cloud, error: float, attempt: int) -> Run:
        """The more precise of the cloud's own estimate and the bridge's. If they disagree, the gap is the error."""
        _, log_whole, whole_error = self._start(attempt)
        log_part, part_error = log_integral(self.target, density, cloud, self.rng)
        bridged, bridge_error = log_part - log_whole, math.hypot(part_error, whole_error)
        if (gap := abs(bridged - cloud.log_evidence)) > AGREEMENT * math.hypot(error, bridge_error):
            return Run(bridged, gap, cloud)
        return Run(bridged, bridge_error, cloud) if bridge_error < error else Run(cloud.log_evidence, error, cloud)

    def _start(self, attempt: int) -> tuple[Cloud, float, float]:
        """A copy of the cloud for a run, and the log of the posterior's integral with its error."""
        if attempt not in self._starts:
            cloud = self._renewed(attrs.evolve(self.cloud, log_evidence=0.0), self._posterior, RUN_SIZES[attempt])
            self._starts[attempt] = cloud, *log_integral(self.target, self._posterior, cloud, self.rng)
        return self._starts[attempt]

    def _levels(self, height: Height, cloud: Cloud, goal: float) -> Iterator[Level]:
        yield Level(-math.inf, cloud, self._posterior)
        for _ in range(thresholds.MOST_LEVELS):
            heights = self._heights(height, cloud.rows)
            least = min(goal, float(np.quantile(heights, 1 - LEVEL_SHARE, method="inverted_cdf")))
            if least == heights.min() < goal:  # most of them tie
                least = min(goal, heights.min(where=heights > least, initial=math.inf))
            if (kept := cloud.weighed(np.where(heights >= least, 0.0, -np.inf))) is None:
                return
            density = functools.partial(self._log_density_above, height, least)
            yield Level(least, cloud := self._renewed(kept, density, len(cloud), height), density)

    def _heights(self, height: Height, rows: Array) -> Array:
        return np.broadcast_to(height(self.scope(rows)), rows.shape[1])

    def _log_density_above(self, height: Height, least: float, rows: Array, spare: Array) -> tuple[Array, Array]:
        logs, rows = self._posterior(rows, spare)
        return np.where(self._heights(height, rows) >= least, logs, -np.inf), rows

    def _renewed(self, cloud: Cloud, density: LogDensity, size: int, height: Height | None = None) -> Cloud:
        """Resampled, and moved until they have forgotten their order of height, or else of density."""
        copies = cloud.resampled(self.rng.random(), min(size, thresholds.MOST_NUMBERS // len(cloud.rows)))
        chains = Chains(self.target, density, copies.rows, copies.weights, self.rng)
        run_until_levelled(chains, lambda: self._heights(height, chains.rows) if height else chains.logs)
        return attrs.evolve(copies, rows=chains.rows)

    def _cross_checked(self, margin: Margin, run: Run | None) -> Run | None:
        """The run, unless its particles and the scouts together show more of the event, or can settle a doubt.

        Either way its cloud is then a warm one, which holds the lesser parts too: later data may favour those.
        """
        density, parts = functools.partial(self._log_density_above, margin, HOLDS), []
        warmth = 1 - min(0.5, len(self.cloud.rows) ** -0.5)  # so that over half of its particles stay effective
        if (inside := self._heights(margin, self._scouts.rows) >= HOLDS).any():
            parts.append(self._cooled(Cloud.of(self._scouts.rows[:, inside]), density, HEAT, warmth))
        if arrived := run and (self._heights(margin, run.cloud.rows) >= HOLDS).all():
            parts.append(run.cloud)
        if not parts:
            return run
        pooled = np.hstack([part.resampled(self.rng.random(), RUN_SIZES[0]).rows for part in parts])
        warm = self._cooled(Cloud.of(pooled), density, warmth, 1.0)
        least = math.log(VANISHING)
        if run and arrived:
            least = run.log_chance + (MISSED if run.error < CONFIRMED else -MISSED)
            run = run._replace(cloud=warm)
        runs = self._settled(density, warm)
        if (first := next(runs)).log_chance - first.error > least:
            again = _confirmed(itertools.chain([first], runs))
            return again._replace(cloud=warm) if again and again.log_chance > least else run
        return run

    @functools.cached_property
    def _scouts(self) -> Cloud:
        """They start from all the particles alike, since light ones may be all that hold a faint mode."""
        cloud = Cloud.of(self.cloud.rows).resampled(self.rng.random(), len(self._start(0)[0]))
        density = functools.partial(self._raised, self._posterior, HEAT)
        for _ in range(thresholds.MOST_SORTIES):
            # Moves alone are slow to go along a thin ridge, so those at the ends of each row are copied most.
            ranks, sds = cloud.rows.argsort().argsort() + 0.5, cloud.rows.std(axis=1)
            ends = cloud.tilted(np.log(np.sum(1 / (ranks * (len(cloud) - ranks)), axis=0)))
            cloud = self._renewed(ends, density, len(cloud))
            if not (cloud.rows.std(axis=1) > thresholds.SPREADING * sds).any():
                break
        return cloud

    def _cooled(self, cloud: Cloud, density: LogDensity, power: float, goal: float) -> Cloud:
        """Weighted draws from a higher power of a density, by tempering from points that are near a lower one."""
        for _ in range(thresholds.MOST_LEVELS):
            size = max(len(cloud), RUN_SIZES[0])
            cloud = self._renewed(cloud, functools.partial(self._raised, density, power), size)
            logs = density(cloud.rows, cloud.rows)[0] + self._log_stretch(cloud.rows)
            rise = (share := share_to_take(cloud, logs, goal - power)) * (goal - power)
            cloud, power = cloud.tilted(rise * logs), power + rise
            if share == 1:
                break
        return cloud

    def _raised(self, density: LogDensity, power: float, rows: Array, spare: Array) -> tuple[Array, Array]:
        """A power of the density on scales that have no bounds, so that it spreads toward a bound as well as away."""
        logs, rows = density(rows, spare)
        return power * logs + (power - 1) * self._log_stretch(rows), rows

    def _log_stretch(self, rows: Array) -> Numbers:
        return sum(each.log_jacobian(row, row) for each, row in zip(self._stretches, rows, strict=True))

    @functools.cached_property
    def _stretches(self) -> list[RowTransform]:
        return row_transforms(self.target, len(self.cloud.rows))[1]

    def _settled(self, density: LogDensity, cloud: Cloud) -> Iterator[Run]:
        """Estimates from points within the event, as moves share them out among its parts."""
        for attempt, size in enumerate(RUN_SIZES):
            cloud = Cloud.of(self._renewed(cloud, density, size).rows)
            yield self._bridged(density, attrs.evolve(cloud, log_evidence=-math.inf), math.inf, attempt)


def _confirmed(runs: Iterator[Run]) -> Run | None:
    """The mean of the first two successive runs that agree, and are precise enough. Or else the greatest, in doubt."""
    earlier: list[Run] = []
    for run in runs:
        if not run.error:
            return run
        for previous in earlier[-1:]:
            gap, spread = run.log_chance - previous.log_chance, math.hypot(run.error, previous.error)
            error = run.error * previous.error / spread
            if abs(gap) < AGREEMENT * spread and error < CONFIRMED:
                return Run(run.log_chance - gap * (run.error / spread) ** 2, error, run.cloud)
        earlier.append(run)
    return max(earlier, key=lambda run: run.log_chance)._replace(error=math.inf) if earlier else None


def _shared(cloud: Cloud) -> float:
    """The chance that two draws have one ancestor, which is about the variance of the log evidence."""
    return float(np.square(np.bincount(cloud.genealogy.ancestors, cloud.weights)).sum())
