"""What the two nested filters share. Outside is a still grid or still particles; inside, an exact filter at each point.

To the outer filter the steps are one more likelihood, so it places, tempers and checks as it always does.
"""

import math
from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

import attrs
import numpy as np

from seqbayes import dist
from seqbayes.arrays import Array, Numbers, dot, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.counts import states_of
from seqbayes.errors import ModelError
from seqbayes.expr import Expr, Label, Name, evaluate, label_text
from seqbayes.filters.exact.chain.filter import ChainBatch
from seqbayes.filters.exact.kalman.filter import KalmanBatch
from seqbayes.filters.grid.still.error import existing
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.grid.still.thresholds import NEGLIGIBLE
from seqbayes.filters.nested.inner import Filters, Inner, Points
from seqbayes.filters.nested.likelihoods import Integrated, Joint
from seqbayes.filters.nested.queries import NestedQueries
from seqbayes.filters.nested.smoothing import Hindsight, Smoothed
from seqbayes.filters.nested.split import Split
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.particle.thresholds import RESAMPLE_BELOW
from seqbayes.filters.protocol import MOST_UNKNOWNS, Declined, Filter, Reason, Record, Sampling, Scan
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import History, Likelihood
from seqbayes.transitions import Move

Outer = TypeVar("Outer", bound=StillGrid | StillParticles)


@attrs.frozen(eq=False)
class Nested(NestedQueries, Generic[Outer]):
    outer: Outer
    inner: Inner

    # What the outer filter provides.

    @abstractmethod
    def _points(self) -> tuple[Points, Array]:
        """Where each update is evaluated, and the log weights of the first of those points. The rest are probes."""

    @abstractmethod
    def _orders(self, means: Array, sds: Array, weights: Array) -> Array:
        """How many finite moments each inner unknown has, from its moments at the points."""

    @abstractmethod
    def _as_particles(self, sampling: Sampling) -> StillParticles:
        """The outer unknowns as particles."""

    # What it believes.

    @property
    def split(self) -> Split:
        return self.inner.split

    @property
    def unknowns(self) -> tuple[str, ...]:
        return tuple(self.split.priors)

    @property
    def states(self) -> Mapping[str, tuple[Label, ...]]:
        return states_of(self.split.priors)

    @property
    def priors(self) -> Mapping[str, Distribution]:
        return self.split.priors

    @property
    def log_evidence(self) -> float:
        return float(self.outer.log_evidence + self._log_offset)

    @property
    def _log_offset(self) -> float:
        return 0.0 if all(prior.proper for prior in self.split.priors.values()) else math.nan

    @property
    def error(self) -> float:
        return float(self.outer.error)

    @property
    def warning(self) -> str | None:
        return self.outer.warning

    def _kept(self) -> tuple[Points, Filters, Array]:
        where = self._points()
        return *self.inner.keep(where[0], len(where[1])), where[1]

    def summary(self) -> dict[str, float]:
        _, filters, log_weights = self._kept()
        columns = self._columns(self.outer.summary(), filters, np.exp(log_weights)[None])
        return {name: float(np.ravel(column)[0]) for name, column in columns.items()}

    @quiet
    def _columns(self, outer: Mapping[str, Numbers], filters: Filters, weights: Array) -> dict[str, Numbers]:
        """From the outer filter's columns, the filters a row at a time, and a row of weights for each."""
        batch, (rows, size) = filters.batch, weights.shape
        by_name: dict[str, dict[str, Numbers]] = {}

        def at_points(values: Array) -> Array:
            return np.where(weights > 0, values.reshape(len(values), rows, -1)[..., :size], 0.0)

        if isinstance(batch, ChainBatch):
            chances = dot(at_points(batch.chances), weights)
            by_name[batch.name] = {
                f"{batch.name}_{label_text(s)}": p for s, p in zip(batch.states, chances, strict=True)
            }
        else:
            means, sds = at_points(batch.means), at_points(np.array(list(map(batch.sds, range(len(batch.unknowns))))))
            centres = means[:, np.arange(rows), weights.argmax(axis=1)]
            residuals = means - centres[..., None]
            shifts = dot(residuals, weights)
            spreads = np.sqrt(dot(np.square(residuals - shifts[..., None]) + np.square(sds), weights))
            found = existing(self._orders(means[:, 0], sds[:, 0], weights[0])[:, None], centres + shifts, spreads)
            for name, mean, sd in zip(batch.unknowns, *found, strict=True):
                by_name[name] = {f"{name}_mean": mean, f"{name}_sd": sd}
        columns, states = dict[str, Numbers](), self.states
        for name in self.unknowns:
            ends = map(label_text, states[name]) if name in states else ("mean", "sd")
            own = by_name.get(name) or {column: outer[column] for column in (f"{name}_{end}" for end in ends)}
            columns |= {column: values * math.nan for column, values in own.items()} if self.outer.improper else own
        return columns | {"log_evidence": outer["log_evidence"] + self._log_offset, "error": outer["error"]}

    # Steps.

    def update(self, likelihood: Likelihood) -> Self:
        return self.taking(Steps.of_step(likelihood))

    def predict(self, move: Move) -> Self:
        return self.taking(Steps.of_step(move))

    def taking(self, steps: Steps) -> Self:
        """Any number of rows as one step of the outer filter."""
        if self.split.closed_rows(steps) < len(steps):
            raise Declined(Reason.NO_CLOSED_FORM)
        points, _, log_weights = self._kept()
        later = self.inner.following(steps)
        if steps.acting_moves:
            dead = ~(later.at(points).log_likelihoods > -np.inf)[: len(log_weights)]
            if (lost := np.where(dead, log_weights, -np.inf)).max() > NEGLIGIBLE:
                self.inner.refuse_moves(points.take(np.array([lost.argmax()])), steps)
        return self._with(self.outer.update(Integrated(later, self.inner, steps)), later)

    def _with(self, outer: Any, inner: Inner) -> Self:
        """The outer filter's history is one likelihood, so it holds no filters of earlier rows."""
        target = attrs.evolve(outer.target, history=History((Integrated(inner),)))
        return type(self)(attrs.evolve(outer, target=target), inner)

    def scan(self, steps: Steps, *, keep: bool = False) -> Scan | None:
        """A row is one step of the outer filter."""
        if not (count := self.split.closed_rows(steps.take(slice(1)) if keep else steps)):
            return None
        return Scan.joined(self._scans(steps.take(slice(count))))

    def _scans(self, steps: Steps) -> Generator[Scan, None, None]:
        nested = self
        for row in range(len(steps)):
            yield (scan := nested.one_row(steps, row))
            nested = scan.final

    def one_row(self, steps: Steps, row: int) -> Scan:
        later = self.taking(steps.take(slice(row, row + 1)))
        return Scan({name: np.array([value]) for name, value in later.summary().items()}, later)

    def smooth(self, steps: Steps) -> Sequence[Filter]:
        if self.split.closed_rows(steps) < len(steps):
            raise Declined(Reason.NO_CLOSED_FORM)
        final, done = self, 0
        while done < len(steps):
            scan = final.scan(steps.take(slice(done, None))) or final.one_row(steps, done)
            final, done = scan.final, done + len(scan)
        return _Rows(final, Hindsight(self.inner, steps, final.inner))

    def with_hindsight(self, inner: Smoothed) -> Self:
        """The outer unknowns stay as they are, but their points must serve these other inner moments too."""
        inner.keep(points := self._points()[0], len(points))
        return self._with(self.outer.update(Integrated(inner, self.inner)), inner)

    # Handing over.

    def as_priors(self) -> tuple[dict[str, Distribution], list[Likelihood]]:
        inner = self.inner
        if len(self.unknowns) <= MOST_UNKNOWNS and not (inner.past.has_moved or isinstance(inner, Smoothed)):
            return self.split.priors, inner.past.likelihoods
        priors, joint = self._joint({name: Name(name) for name in self.split.inner})
        return priors, [joint]

    def _joint(self, quantities: Mapping[str, Expr]) -> tuple[dict[str, Distribution], Joint]:
        """Priors of the outer unknowns and these inner quantities, and the likelihood that makes them this belief."""
        stand_ins = {name: self._stand_in(name, quantity) for name, quantity in quantities.items()}
        outer = self.split.outer_priors
        priors = {name: outer.get(name) or stand_ins[name] for name in self.unknowns if name in outer | stand_ins}
        return priors | stand_ins, Joint(self.inner, dict(quantities), stand_ins)

    def _stand_in(self, name: str, quantity: Expr) -> Distribution:
        """About as wide as the quantity, with tails long enough for its density to be divided out without rounding."""
        if states := self.split.states:
            return dist.Categorical(dict.fromkeys(states, 1 / len(states)))
        points, filters, log_weights = self._kept()
        assert isinstance(filters.batch, KalmanBatch)
        mean, deviations = filters.batch.loadings(quantity, points.scope)
        mean, sd, weights = mean[: len(log_weights)], np.linalg.norm(deviations, axis=0), np.exp(log_weights)
        centre = mean[top := weights.argmax()]
        if not 0 < sd[top] < np.inf:
            known = "known exactly" if sd[top] == 0 else "not yet determined"
            raise ModelError(
                f'there is no closed form for this, and no other belief can take over "{name}", which is {known}. '
                "Give it a Normal prior with an sd above 0."
            )
        spread = np.quantile(
            np.nan_to_num(np.hypot(mean - centre, sd[: len(mean)])), 0.7, weights=weights, method="inverted_cdf"
        )
        return dist.StudentT(df=5, loc=float(centre), scale=float(spread))

    def as_particles(self, quantities: Mapping[str, Expr], sampling: Sampling) -> StillParticles:
        """Plain particles of the outer unknowns and of these inner quantities, drawn as this belief has them."""
        priors, joint = self._joint(quantities)
        stream = (drawn := self._as_particles(sampling)).stream()
        scope = drawn.layout.scope(drawn.cloud.without_dead().rows)
        scope |= self.draws_given(scope, stream.generator())
        plain = StillParticles.start(priors, drawn.asked, 0)
        rows = np.array([plain.layout.row(name, evaluate(quantities.get(name, Name(name)), scope)) for name in priors])
        target = attrs.evolve(plain.target, log_scale=drawn.target.log_scale).given(joint).folded()
        cloud = attrs.evolve(drawn.cloud, rows=rows, genealogy=attrs.evolve(drawn.cloud.genealogy, worst=0))
        return attrs.evolve(
            drawn,
            layout=plain.layout,
            cloud=cloud,
            counter=stream.counter,
            has_evidence=not math.isnan(self.log_evidence),
            target=target,
            limit=1 / (len(cloud) * RESAMPLE_BELOW),
            probes=None,
        )

    # Saving.

    def record(self) -> Record:
        outer = {key: value for key, value in self.outer.record().items() if key != "observations"}
        return {**outer, **self.inner.record()}

    @classmethod
    def _from_record(cls, record: Record, kind: type[Outer]) -> Self:
        inner = Inner.from_record(record)
        own = {"priors": [*inner.split.outer_priors.items()], "observations": [Integrated(inner)]}
        return cls(kind.from_record({**record, **own}), inner)


class _Rows(Sequence[Filter]):
    """The smoothed filter on each row, made when it is asked for."""

    def __init__(self, final: Nested[Any], hindsight: Hindsight) -> None:
        self._final, self._hindsight = final, hindsight

    def __len__(self) -> int:
        return len(self._hindsight.steps)

    def __getitem__(self, row: Any) -> Any:
        if (row := range(len(self))[row]) == len(self) - 1:
            return self._final
        return self._final.with_hindsight(Smoothed(self._final.split, hindsight=self._hindsight, row=row))
