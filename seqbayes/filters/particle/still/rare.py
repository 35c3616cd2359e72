"""Rare events, while the posterior can be evaluated anywhere: subset simulation (Au and Beck).

A copy of the cloud is walked into the event. At each level the particles that are nearest are kept, copied, and moved
within that level; the probability is the product of the shares that were kept. Bridge sampling then gives it again,
from the last level alone. An answer needs the two to agree, and a second run to agree with the first. Since levels lead
toward whatever looks nearest at first, wide draws are made too, to find any part of the event that lies another way.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, quiet
from seqbayes.errors import SeqbayesError
from seqbayes.expr import Constant, Expr, Name, Scope, call, evaluate_numbers
from seqbayes.filters.particle import thresholds
from seqbayes.filters.particle.checks import Draws
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.conditions import HOLDS, Margin
from seqbayes.filters.particle.still.bridge import importance_draws, log_integral
from seqbayes.filters.particle.still.metropolis import Chains, run_until_levelled
from seqbayes.filters.particle.still.target import LogDensity, Target
from seqbayes.filters.particle.thresholds import AGREEMENT, LEVEL_SHARE, MISSED, RUN_SIZES, VANISHING

Height: TypeAlias = Callable[[Scope], Array]


class Level(NamedTuple):
    """The part of the posterior at or above a height. The cloud's evidence is the probability of that part."""

    height: float
    cloud: Cloud
    density: LogDensity


class Run(NamedTuple):
    log_chance: float
    error: float
    rows: Array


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
    def draws_within(self, cases: list[Expr]) -> Draws | None:
        """Draws from the union of these events, or None if its probability cannot be confirmed."""
        margins, runs, floor = list(map(Margin, cases)), list[Run](), VANISHING / len(cases)
        for margin in margins:
            if (run := self._cross_checked(margin, self._confirmed(margin, floor))) is None:
                return None
            runs.append(run)
            floor = max(floor, thresholds.MINOR_CASE * math.exp(run.log_chance))
        rows = np.hstack([run.rows for run in runs])
        scope, sizes = self.scope(rows), [run.rows.shape[1] for run in runs]
        overlaps = np.maximum(sum(margin(scope) >= HOLDS for margin in margins), 1)
        chances, errors = np.exp([run.log_chance for run in runs]), np.array([run.error for run in runs])
        weights = np.repeat(chances / sizes, sizes) / overlaps
        mass, error = float(weights.sum()), float(chances @ errors / chances.sum())
        return Draws(scope, weights / mass, np.arange(len(weights)), min(mass, 1.0), error)

    def average(self, chances: Height) -> float | None:
        """The mean of a chance is the probability that one more unknown, a standard normal, is under its probit."""

        def scope(rows: Array) -> Scope:
            probits = special.ndtri(np.clip(chances(self.scope(rows)), 1e-300, 1 - 2**-53))
            return {"margin": probits - rows[-1]}

        cloud = attrs.evolve(self.cloud, rows=np.vstack([self.cloud.rows, self.rng.standard_normal(len(self.cloud))]))
        within = Search(self.target, cloud, self.rng, scope).draws_within([call(">", Name("margin"), Constant(0.0))])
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

    def _confirmed(self, margin: Margin, floor: float) -> Run | None:
        """The mean of the first two successive runs that agree, and are precise enough together."""
        previous = None
        for attempt in range(len(RUN_SIZES)):
            if (run := self._run(margin, attempt, floor)) is None:
                return None
            if not run.error:
                return run
            if previous:
                gap, spread = run.log_chance - previous.log_chance, math.hypot(run.error, previous.error)
                error = run.error * previous.error / spread
                if abs(gap) < AGREEMENT * spread and error < thresholds.CONFIRMED:
                    mean = run.log_chance - gap * (run.error / spread) ** 2
                    return Run(mean, error, np.hstack([previous.rows, run.rows]))
            previous = run
        return None

    def _run(self, margin: Margin, attempt: int, floor: float) -> Run | None:
        """Under the floor, it ends with a bound, which has no error. On a plateau, there is no way forward."""
        for height, cloud, density in self._levels(margin, self._start(attempt)[0], HOLDS):
            if height == HOLDS or cloud.log_evidence < math.log(floor):
                run = self._bridged(density, cloud, math.sqrt(_shared(cloud)), attempt)
                is_bound = height < HOLDS and run.error < thresholds.TRUSTED_BOUND
                return run if height == HOLDS else Run(cloud.log_evidence, 0.0 if is_bound else 1.0, cloud.rows)
        return None

    def _bridged(self, density: LogDensity, cloud: Cloud, error: float, attempt: int) -> Run:
        """The more precise of the cloud's own estimate and the bridge's. If they disagree, the gap is the error."""
        _, log_whole, whole_error = self._start(attempt)
        log_part, part_error = log_integral(self.target, density, cloud, self.rng)
        bridged, bridge_error = log_part - log_whole, math.hypot(part_error, whole_error)
        if (gap := abs(bridged - cloud.log_evidence)) > AGREEMENT * math.hypot(error, bridge_error):
            return Run(bridged, gap, cloud.rows)
        return (
            Run(bridged, bridge_error, cloud.rows)
            if bridge_error < error
            else Run(cloud.log_evidence, error, cloud.rows)
        )

    def _start(self, attempt: int) -> tuple[Cloud, float, float]:
        """A copy of the cloud for a run, and the log of the posterior's integral with its error."""
        if attempt not in self._starts:
            density, start = self._posterior, attrs.evolve(self.cloud, log_evidence=0.0)
            cloud = self._renewed(start, density, RUN_SIZES[attempt], lambda rows: density(rows, rows)[0])
            self._starts[attempt] = cloud, *log_integral(self.target, density, cloud, self.rng)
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
            yield Level(
                least,
                cloud := self._renewed(kept, density, len(cloud), functools.partial(self._heights, height)),
                density,
            )

    def _heights(self, height: Height, rows: Array) -> Array:
        return np.broadcast_to(height(self.scope(rows)), rows.shape[1])

    def _log_density_above(self, height: Height, least: float, rows: Array, spare: Array) -> tuple[Array, Array]:
        logs, rows = self._posterior(rows, spare)
        return np.where(self._heights(height, rows) >= least, logs, -np.inf), rows

    def _renewed(self, cloud: Cloud, density: LogDensity, size: int, height: Callable[[Array], Array]) -> Cloud:
        copies = cloud.resampled(self.rng.random(), min(size, thresholds.MOST_NUMBERS // len(cloud.rows)))
        chains = Chains(self.target, density, copies.rows, copies.weights, self.rng)
        run_until_levelled(chains, height)
        return attrs.evolve(copies, rows=chains.rows)

    def _cross_checked(self, margin: Margin, run: Run | None) -> Run | None:
        """The run, unless wide draws show a part of the event that the levels led away from. Then it starts there."""
        found = max(run.log_chance if run else -math.inf, math.log(VANISHING))
        for wide in self._wide_draws(margin, found + 2 * MISSED):
            error = math.sqrt(_shared(wide))
            if wide.log_evidence + np.log(1 - 2 * error) > found + MISSED:
                density = functools.partial(self._log_density_above, margin, HOLDS)
                cloud = self._renewed(wide, density, RUN_SIZES[-1], functools.partial(self._heights, margin))
                run = self._bridged(density, cloud, error, 2)
                found = run.log_chance
        return run if run and run.error < thresholds.RESOLVED else None

    def _wide_draws(self, margin: Margin, suspicious: float) -> Iterator[Cloud]:
        """Importance samples of the event that make it suspiciously likely: the cloud, and draws from far around it."""

        def inside(cloud: Cloud, logs: Array | float) -> Cloud | None:
            kept = cloud.weighed(np.where(self._heights(margin, cloud.rows) >= HOLDS, logs, -np.inf))
            return kept if kept and kept.log_evidence > suspicious else None

        def scattered(widths: tuple[float, float], times: int) -> Cloud | None:
            logs, rows = map(np.hstack, zip(*(importance_draws(chains, *widths) for _ in range(times)), strict=True))
            return inside(Cloud.of(rows), logs - log_whole)

        if own := inside(self.cloud, -self.cloud.log_evidence):
            yield own
        start, log_whole, error = self._start(0)
        many = start.resampled(self.rng.random(), thresholds.WIDE_DRAWS)
        chains = Chains(self.target, self._posterior, many.rows, many.weights, self.rng)
        for widths in thresholds.DRAW_WIDTHS if math.isfinite(error) else ():
            with contextlib.suppress(SeqbayesError):  # the model need not make sense so far out
                if scattered(widths, 1) and (wide := scattered(widths, thresholds.MORE_WIDE_DRAWS)):
                    yield wide


def _shared(cloud: Cloud) -> float:
    """The chance that two draws have one ancestor, which is about the variance of the log evidence."""
    return float(np.square(np.bincount(cloud.genealogy.ancestors, cloud.weights)).sum())
