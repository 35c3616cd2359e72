"""Rare events, while the posterior can be evaluated anywhere: subset simulation (Au and Beck).

A copy of the cloud is walked into the event. At each level the particles that are nearest are kept, copied, and moved
within that level; the probability is the product of the shares that were kept. Bridge sampling then gives it again, from
the last level alone and more precisely. An answer needs the two to agree, and a second run to agree with the first.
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
from seqbayes.expr import Expr, Scope, evaluate_numbers
from seqbayes.filters.particle import thresholds
from seqbayes.filters.particle.checks import Draws
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.conditions import HOLDS, Margin
from seqbayes.filters.particle.still.bridge import importance_draws, log_integral
from seqbayes.filters.particle.still.metropolis import Chains, run_until_mixed
from seqbayes.filters.particle.still.target import LogDensity, Target
from seqbayes.filters.particle.thresholds import AGREEMENT, LEVEL_SHARE, RUN_SIZES, VANISHING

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
    _starts: dict[int, tuple[Cloud, float, float]] = attrs.field(factory=dict)

    @functools.cached_property
    def _posterior(self) -> LogDensity:
        return self.target.posterior()

    @quiet
    def draws_within(self, cases: list[Expr]) -> Draws | None:
        """Draws from the union of these events, or None if its probability cannot be confirmed."""
        margins, runs, floor = list(map(Margin, cases)), list[Run](), VANISHING / len(cases)
        for margin in margins:
            if (run := self._confirmed(margin, floor)) is None:
                return None
            runs.append(run)
            floor = max(floor, thresholds.MINOR_CASE * math.exp(run.log_chance))
        rows = np.hstack([run.rows for run in runs])
        scope, sizes = self.target.scope(rows), [run.rows.shape[1] for run in runs]
        overlaps = np.maximum(sum(margin(scope) >= HOLDS for margin in margins), 1)
        chances, errors = np.exp([run.log_chance for run in runs]), np.array([run.error for run in runs])
        weights = np.repeat(chances / sizes, sizes) / overlaps
        mass, error = float(weights.sum()), float(chances @ errors / chances.sum())
        if self._missed(margins, mass):
            return None
        return Draws(scope, weights / mass, np.arange(len(weights)), min(mass, 1.0), error)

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
        start, log_whole, whole_error = self._start(attempt)
        for height, cloud, density in self._levels(margin, start, HOLDS):
            shares = np.bincount(cloud.genealogy.ancestors) / len(cloud)
            log_chance, error = cloud.log_evidence, math.sqrt(shares @ shares)
            if log_chance < math.log(floor):
                return Run(log_chance, 0.0 if error < thresholds.FEW_ANCESTORS else 1.0, cloud.rows)
            if height == HOLDS:
                log_part, part_error = log_integral(self.target, density, cloud, self.rng)
                bridged, bridge_error = log_part - log_whole, math.hypot(part_error, whole_error)
                if (gap := abs(bridged - log_chance)) > AGREEMENT * math.hypot(error, bridge_error):
                    return Run(bridged, gap, cloud.rows)
                return Run(*((bridged, bridge_error) if bridge_error < error else (log_chance, error)), cloud.rows)
        return None

    def _start(self, attempt: int) -> tuple[Cloud, float, float]:
        """A copy of the cloud for a run, and the log of the posterior's integral with its error."""
        if attempt not in self._starts:
            size = min(RUN_SIZES[attempt], thresholds.MOST_NUMBERS // len(self.cloud.rows))
            cloud = attrs.evolve(self._renewed(self.cloud, self._posterior, size), log_evidence=0.0)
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
            yield Level(least, cloud := self._renewed(kept, density, len(cloud)), density)

    def _heights(self, height: Height, rows: Array) -> Array:
        return np.broadcast_to(height(self.target.scope(rows)), rows.shape[1])

    def _log_density_above(self, height: Height, least: float, rows: Array, spare: Array) -> tuple[Array, Array]:
        logs, rows = self._posterior(rows, spare)
        return np.where(self._heights(height, rows) >= least, logs, -np.inf), rows

    def _renewed(self, cloud: Cloud, density: LogDensity, size: int) -> Cloud:
        copies = cloud.resampled(self.rng.random(), size)
        chains = Chains(self.target, density, copies.rows, copies.weights, self.rng)
        run_until_mixed(chains, copies.weights)
        return attrs.evolve(copies, rows=chains.rows)

    def _missed(self, margins: list[Margin], chance: float) -> bool:
        """Whether the cloud, or draws scattered far around it, show a part of the event that the levels led away from."""
        start, log_whole, error = self._start(0)
        scouts = [(self.cloud.log_weights, self.cloud.rows)]
        with contextlib.suppress(SeqbayesError):  # the model need not make sense so far out
            many = start.resampled(self.rng.random(), thresholds.SCOUTS)
            chains = Chains(self.target, self._posterior, many.rows, many.weights, self.rng)
            for scale in thresholds.SCOUT_SCALES if math.isfinite(error) else ():
                logs, rows = importance_draws(chains, scale)
                scouts.append((logs - log_whole - math.log(len(logs)), rows))
        for logs, rows in scouts:
            inside = np.any([self._heights(margin, rows) >= HOLDS for margin in margins], axis=0)
            surely = np.r_[-np.inf, np.sort(logs[inside])[: -thresholds.LUCKY_SCOUTS]]
            if special.logsumexp(surely) > math.log(thresholds.MISSED * max(chance, 100 * VANISHING)):
                return True
        return False
