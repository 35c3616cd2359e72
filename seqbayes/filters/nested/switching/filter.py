"""A Rao-Blackwellised particle filter: only the path of the regimes is sampled, and given that the rest is exact.

A move gives each particle a child in every regime that it can reach. The children are not resampled until the next
such move, by when the readings have weighed them. So a rare shock is never missed, and a short series is exact.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from seqbayes.arrays import Array, log_sum_exp
from seqbayes.dist import Distribution, Flat
from seqbayes.errors import ImpossibleObservationError, ModelError, shorten
from seqbayes.expr import Expr, Label, Name, evaluate, label_text
from seqbayes.filters.exact.kalman.filter import KalmanBatch
from seqbayes.filters.exact.kalman.plan import moving, reading
from seqbayes.filters.nested.queries import NestedQueries
from seqbayes.filters.nested.split import Split
from seqbayes.filters.nested.switching import thresholds
from seqbayes.filters.nested.switching.outer import NUMBER, Numbered, Outer
from seqbayes.filters.nested.switching.particles import Particles, standard_error
from seqbayes.filters.nested.switching.regimes import Regimes
from seqbayes.filters.nested.switching.smoother import Futures, meet
from seqbayes.filters.nested.switching.thresholds import DRAWS, ISLANDS
from seqbayes.filters.particle import sizes
from seqbayes.filters.particle.bootstrap.filter import Bootstrap
from seqbayes.filters.particle.cloud import Cloud, Genealogy, Layout
from seqbayes.filters.particle.drawing import Stream, key_of
from seqbayes.filters.particle.thresholds import RETRY_NUMBERS, WARN_MOVING_BELOW
from seqbayes.filters.protocol import Declined, Filter, LazyRows, Record, Sampling
from seqbayes.filters.steps import Step, Steps
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals.points import pick_evenly
from seqbayes.transitions import Move

ROUGH = (
    "the particles are worth too few independent draws of the regimes, so estimates are rough. Use more particles. "
    "An unknown that stays still wears them down unless given a RandomWalk."
)


@attrs.frozen(eq=False, slots=False)
class Switching(NestedQueries):
    kind, form = "particle", "switching"

    regimes: Regimes
    particles: Particles
    log_evidences: Array
    """Of each island."""
    asked: int
    key: int
    counter: int = 0
    is_smoothed: bool = False

    @classmethod
    def start(cls, regimes: Regimes, priors: dict[str, Distribution], sampling: Sampling) -> Self:
        normals = KalmanBatch.from_priors({k: priors[k] for k in regimes.gaussians}, regimes.scope, regimes.count)
        assert normals is not None
        groups = np.arange(regimes.count * ISLANDS)
        every = Particles(normals, groups).take(groups // ISLANDS, np.zeros(len(groups)), groups)
        particles, _ = every.weighed(regimes.log_priors(priors))
        asked = sizes.checked(sampling.particles, len(priors))
        return cls(regimes, particles, np.zeros(ISLANDS), asked, key_of(sampling.seed))

    # What it believes.

    @property
    def unknowns(self) -> tuple[str, ...]:
        return self.regimes.unknowns

    @property
    def states(self) -> Mapping[str, tuple[Label, ...]]:
        return self.regimes.states

    @property
    def log_evidence(self) -> float:
        return float(log_sum_exp(self.log_evidences) - math.log(ISLANDS))

    @property
    def error(self) -> float:
        return standard_error(self.log_evidences)

    @functools.cached_property
    def ess(self) -> float:
        """From the islands' worst error of a mean, an sd or a regime's probability, whose sd is taken as one half."""
        averages, errors = self.particles.averages, [2 * standard_error(each) for each in self._chances]
        for _, sd, distances, sds in (each for each in self.particles.spreads.values() if each.sd):
            errors.append(standard_error(averages(distances / sd)))
            errors.append(standard_error(averages((distances**2 + sds**2) / sd**2)) / 2)
        return float(self.asked / max(1, self.asked * max(errors) ** 2))

    @property
    def warning(self) -> str | None:
        return ROUGH if self.ess < min(WARN_MOVING_BELOW, self.asked / ISLANDS) else None

    @functools.cached_property
    def _chances(self) -> Array:
        """Of each regime, on each island."""
        weights = np.bincount(self.particles.groups, self.particles.weights, self.regimes.count * ISLANDS)
        return ISLANDS * weights.reshape(-1, ISLANDS)

    def summary(self) -> dict[str, float]:
        columns: dict[str, float] = {}
        for name in self.unknowns:
            if states := self.states.get(name):
                shares = np.bincount(self.regimes.codes[name], self._chances.sum(axis=1))
                columns |= {f"{name}_{label_text(s)}": p for s, p in zip(states, shares / shares.sum(), strict=True)}
            else:
                columns[f"{name}_mean"], columns[f"{name}_sd"], *_ = self.particles.spreads[name]
        return {name: float(x) for name, x in columns.items()} | {
            "log_evidence": self.log_evidence,
            "error": self.error,
        }

    # Steps.

    def _size(self, share: float = 1.0) -> int:
        most = min(self.asked, sizes.MAX_NUMBERS // self.regimes.numbers)
        return max(int(most * share), thresholds.LEAST_PER_GROUP * ISLANDS * self.regimes.count)

    def predict(self, move: Move) -> Self:
        step, log_matrix = self.regimes.of_move(move)
        stream = Stream(self.key, self.counter, 0)
        particles = self.particles if log_matrix is None else self.particles.resampled(self._size(), stream)
        if step is not None and (particles := particles.after(moving(step, True))).log_weights.min() == -np.inf:
            steps = shorten(", ".join(map(str, dict.fromkeys(move.transitions.values()))))
            raise ModelError(f"after {steps}, a mean or a variance is not finite. Check the transition, or its units.")
        particles = particles if log_matrix is None else particles.children(log_matrix)
        return attrs.evolve(self, particles=particles, counter=stream.counter)

    def update(self, likelihood: Likelihood) -> Self:
        readings, log_factors = self.regimes.of_likelihood(likelihood)
        particles, gains = functools.reduce(Particles.after, map(reading, readings), self.particles).weighed(
            log_factors
        )
        if not np.isfinite(gains).all():
            seen = likelihood.describe(int(np.argmax(likelihood.weights > 0)))
            raise ImpossibleObservationError(
                f"observing {seen} is impossible in every regime that is left. Correct the value, or widen the model."
            )
        return attrs.evolve(self, particles=particles, log_evidences=self.log_evidences + gains)

    def through(self, steps: Steps, rows: range) -> Iterator[Self]:
        """The filter after each row."""
        current: Any = self
        for row in rows:
            yield (current := functools.reduce(Filter.after, steps.own_on(row), current))

    def smooth(self, steps: Steps) -> Sequence[Filter]:
        """Only every so many filters are kept on the way forward. The rest are made again on the way back."""
        rows, stride, stream = range(len(steps)), math.isqrt(len(steps)) + 1, Stream(self.key ^ 1, self.counter, 0)
        try:
            marks = [self, *itertools.islice(self.through(steps, rows), stride - 1, None, stride)]
        except Declined:
            raise ModelError(
                "regimes can be smoothed only while every reading is normal with an sd above 0, and none is a bound. "
                "Run it without smoothing."
            ) from None
        part = min(1.0, math.sqrt(sizes.DEFAULT / self.asked))  # so that the pairs grow only as the particles do
        shares = self._size(thresholds.SMOOTHED_SHARE), self._size(part * thresholds.BACKWARD_SHARE)
        futures, found = Futures.at_the_end(self.regimes), list[Switching]()
        while marks:
            stretch = rows[(len(marks) - 1) * stride :][:stride]
            for row, filtered in zip(stretch[::-1], [*marks.pop().through(steps, stretch)][::-1], strict=True):
                past = filtered.particles.resampled(self._size(part), stream)
                particles, futures = meet(past, futures, shares, stream)
                smoothed = attrs.evolve(filtered, particles=particles, is_smoothed=True)
                found.append(smoothed if found else filtered)
                for step in [*steps.own_on(row)][::-1]:
                    futures = futures.before(step, self.regimes)
        found.reverse()
        # Each row is given as a copy, so that what its queries work out is let go again.
        return LazyRows(lambda row: attrs.evolve(found[row], particles=attrs.evolve(found[row].particles)), len(found))

    # Queries, and handing over.

    @functools.cached_property
    def inner(self) -> Numbered:  # type: ignore[override]
        split = Split(dict.fromkeys((*self.unknowns, NUMBER), Flat()), self.regimes.gaussians)
        return Numbered(split, normals=self.particles.normals)

    @functools.cached_property
    def outer(self) -> Outer:  # type: ignore[override]
        particles, layout = self.particles, Layout((*self.states, NUMBER), self.regimes.states, ())
        rows = np.array([*(codes[particles.regimes] for codes in self.regimes.codes.values()), range(len(particles))])
        cloud = Cloud(rows.astype(float), particles.log_weights, 0.0, 0.0, Genealogy(particles.islands))
        doubtful = thresholds.DOUBTFUL_REGIMES if self.is_smoothed else None
        return Outer(layout, cloud, self.asked, self.key, self.counter, True, {}, None, doubtful=doubtful)

    def holding(self, quantities: Mapping[str, Expr], times: int = DRAWS[0]) -> Bootstrap:
        """Independent draws. They go by importance, so that a rare regime has its share of them."""
        names = (name for name in self.unknowns if name in self.states or name in quantities)
        layout = Layout(tuple(dict.fromkeys([*names, *quantities])), self.regimes.states, ())
        size = max(self.asked, min(times * self.asked, RETRY_NUMBERS // len(self.unknowns)))
        rng, chances = (stream := Stream(self.key, self.counter, size)).generator(), self.particles.importance()
        chosen = pick_evenly(chances := chances / chances.sum(), (np.arange(size) + rng.random()) / size)
        scope = self.outer.layout.scope(self.outer.rows[:, chosen])
        scope |= self.draws_given(scope, rng)
        rows = np.array([layout.row(name, evaluate(quantities.get(name, Name(name)), scope)) for name in layout.names])
        cloud = Cloud.of(rows).tilted(self.particles.log_weights[chosen] - np.log(chances[chosen]))
        genealogy = Genealogy(np.arange(size), settled=self.error**2)
        cloud = attrs.evolve(cloud, log_evidence=self.log_evidence, genealogy=genealogy)
        return Bootstrap(layout, cloud, self.asked, self.key, stream.counter, True, {}, self.warning)

    def handed_over(self, step: Step) -> Filter:
        """Plain particles, after a step that has no closed form."""
        tries = (self.holding({k: Name(k) for k in self.regimes.gaussians}, times).after(step) for times in DRAWS)
        return first if (first := next(tries)).warning == self.warning else next(tries)

    # Saving.

    def record(self) -> Record:
        particles, normals = self.particles, self.particles.normals
        return {
            "unknowns": [{"name": name, "states": self.states.get(name)} for name in self.unknowns],
            "n": self.asked,
            "random": {"key": str(self.key), "counter": self.counter},
            "regimes": particles.regimes,
            "islands": particles.islands,
            "log_weights": particles.log_weights,
            "means": normals.means,
            "variances": normals.variances,
            "lower": normals.lower,
            "log_evidence": self.log_evidence,
            "log_evidences": self.log_evidences,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        unknowns = {each["name"]: each["states"] for each in record["unknowns"]}
        regimes = Regimes(tuple(unknowns), {name: tuple(states) for name, states in unknowns.items() if states})
        factors = (np.array(record[key]) for key in ("means", "variances", "lower"))
        normals = KalmanBatch.from_factors(regimes.gaussians, *factors)
        normals.columns[-1] = record["log_weights"]
        groups = np.array(record["regimes"], np.intp) * ISLANDS + np.array(record["islands"], np.intp)
        random = int(record["random"]["key"]), int(record["random"]["counter"])
        return cls(regimes, Particles(normals, groups), np.array(record["log_evidences"]), int(record["n"]), *random)
