"""What the two nested filters share. Outside is a still grid or still particles; inside, an exact filter at each point.

To the outer filter the steps are one more likelihood, so it places, tempers and checks as it always does.
"""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

import attrs
import numpy as np

from seqbayes import dist
from seqbayes.arrays import Array, Numbers, dot, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.counts import states_of
from seqbayes.errors import ImpossibleObservationError, ModelError, SeqbayesError
from seqbayes.expr import Expr, Label, Name, evaluate, label_text
from seqbayes.filters.exact.conjugate.filter import ConjugateBatch
from seqbayes.filters.exact.kalman.filter import UNDETERMINED, KalmanBatch
from seqbayes.filters.grid.filter import IMPROPER
from seqbayes.filters.grid.still.error import existing
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.grid.still.thresholds import NEGLIGIBLE
from seqbayes.filters.nested.conjugate import widened
from seqbayes.filters.nested.inner import Filters, Inner, Points, moments_of
from seqbayes.filters.nested.likelihoods import Integrated, Joint
from seqbayes.filters.nested.member import inner_from_record
from seqbayes.filters.nested.queries import NestedQueries
from seqbayes.filters.nested.smoothing import Hindsight, Smoothed
from seqbayes.filters.nested.split import Split
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.particle.thresholds import RESAMPLE_BELOW
from seqbayes.filters.protocol import MOST_UNKNOWNS, Declined, Filter, LazyRows, Reason, Record, Sampling, Scan
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import History, Likelihood, Moments
from seqbayes.transitions import Move

Outer = TypeVar("Outer", bound=StillGrid | StillParticles)


@attrs.frozen(eq=False)
class Nested(NestedQueries, Generic[Outer]):
    outer: Outer
    inner: Inner
    smoothed_moments: Moments | None = None
    """Those of a smoothed row, which are found for all the rows at once."""

    # What the outer filter provides.

    @abstractmethod
    def points(self) -> tuple[Points, Array]:
        """Where each update is evaluated, and the log weights of the first of those points. The rest are probes."""

    @abstractmethod
    def _orders(self, residuals: Array, sds: Array, weights: Array) -> Array:
        """How many finite moments each inner unknown has, from its moments at the points."""

    @abstractmethod
    def _smoothed_rows(self, hindsight: Hindsight) -> tuple[Moments, Array]:
        """As `Hindsight.moments`."""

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
    def numerical(self) -> tuple[str, ...]:
        return self.split.outer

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

    def why_undefined(self, *expressions: Expr) -> str | None:
        if self.outer.improper or not math.isnan(self._log_offset):
            return IMPROPER if self.outer.improper else None
        points, filters, log_weights = self._kept()
        batch, point = filters.batch.take(top := np.array([log_weights.argmax()])), points.take(top).scope
        return UNDETERMINED if isinstance(batch, KalmanBatch) and batch.lacks(expressions, point) else None

    def _kept(self) -> tuple[Points, Filters, Array]:
        where = self.points()
        return *self.inner.keep(where[0], len(where[1])), where[1]

    def summary(self) -> dict[str, float]:
        if (moments := self.smoothed_moments) is None:
            _, filters, log_weights = self._kept()
            moments = self._averaged(moments_of(filters.batch), np.exp(log_weights)[None])
        columns = self._columns(self.outer.summary(), moments)
        return {name: float(np.ravel(column)[0]) for name, column in columns.items()}

    @quiet
    def _averaged(self, given: Moments, weights: Array) -> Moments:
        """The inner moments on some rows: from those at the points, a row at a time, and each row's weights."""
        rows, size = weights.shape
        means, sds = (each.reshape(len(each), rows, -1)[..., :size] for each in given)
        if self.split.is_chain:
            return dot(means, weights), sds[..., 0]
        centres = means[:, np.arange(rows), weights.argmax(axis=1)]
        residuals = means - centres[..., None]
        if not weights.all():
            residuals, sds = np.where(weights > 0, residuals, 0.0), np.where(weights > 0, sds, 0.0)
        shifts, squares = dot(residuals, weights), dot(np.square(residuals) + np.square(sds), weights)
        orders = self._orders(residuals[:, 0], sds[:, 0], weights[0])[:, None]
        return existing(orders, centres + shifts, np.sqrt(np.maximum(squares - shifts * shifts, 0)))

    def _columns(self, outer: Mapping[str, Numbers], inner: Moments) -> dict[str, Numbers]:
        split, columns, states = self.split, dict[str, Numbers](), self.states
        means, sds = (each * math.nan for each in inner) if self.outer.improper else inner
        for name in self.unknowns:
            own = [f"{name}_{end}" for end in (map(label_text, states[name]) if name in states else ("mean", "sd"))]
            if name not in split.inner:
                columns |= {column: outer[column] for column in own}
            else:
                i = split.inner.index(name)
                columns.update(zip(own, means if split.is_chain else (means[i], sds[i]), strict=True))
        return columns | {"log_evidence": outer["log_evidence"] + self._log_offset, "error": outer["error"]}

    # Steps.

    def update(self, likelihood: Likelihood) -> Self:
        steps = Steps.of_step(likelihood)
        try:
            return self.taking(steps)
        except ImpossibleObservationError:
            if len(steps) > 1:
                self._blame_a_row(steps)
            raise

    def _blame_a_row(self, steps: Steps) -> None:
        """The outer filter sees all the rows as one, so it cannot say which is impossible."""
        nested = self
        for row in range(len(steps)):
            try:
                nested = nested.taking(steps.take(slice(row, row + 1)))
            except ImpossibleObservationError as error:
                raise ImpossibleObservationError(str(error), row) from None

    def predict(self, move: Move) -> Self:
        return self.taking(Steps.of_step(move))

    def taking(self, steps: Steps) -> Self:
        """Any number of rows as one step of the outer filter."""
        if not self.split.is_closed(steps):
            raise Declined(Reason.NO_CLOSED_FORM)
        points, _, log_weights = self._kept()
        later = self.inner.following(steps)
        if steps.acting_moves:
            dead = ~(later.at(points).log_likelihoods > -np.inf)[: len(log_weights)]
            if (lost := np.where(dead, log_weights, -np.inf)).max() > NEGLIGIBLE:
                self.inner.refuse_moves(points.take(np.array([lost.argmax()])), steps)
        return self._with(self.outer.update(Integrated(later, self.inner, steps)), later)

    def with_inner(self, inner: Inner) -> Self:
        """With other exact filters in place of its own. The outer filter checks that its points serve those."""
        return self._with(self.outer.update(Integrated(inner, self.inner)), inner)

    def _with(self, outer: Any, inner: Inner) -> Self:
        """The outer filter's history is one likelihood, so it holds no filters of earlier rows."""
        target = attrs.evolve(outer.target, history=History((Integrated(inner),)))
        return type(self)(attrs.evolve(outer, target=target), inner)

    def scan(self, steps: Steps, *, keep: bool = False) -> Scan | None:
        """A row is one step of the outer filter."""
        scans = self._scans(steps.take(slice(self.split.closed_rows(steps))))
        if not keep:
            return Scan.joined(scans)
        with contextlib.suppress(SeqbayesError):  # the runner meets it again
            return next(scans, None)
        return None

    def _scans(self, steps: Steps) -> Generator[Scan, None, None]:
        nested = self
        for row in range(len(steps)):
            yield (scan := nested.one_row(steps, row))
            nested = scan.final

    def one_row(self, steps: Steps, row: int) -> Scan:
        later = self.taking(steps.take(slice(row, row + 1)))
        return Scan({name: np.array([value]) for name, value in later.summary().items()}, later)

    def smooth(self, steps: Steps) -> Sequence[Filter]:
        if not self.split.is_closed(steps):
            raise Declined(Reason.NO_CLOSED_FORM)
        final, done = self, 0
        while done < len(steps):
            scan = final.scan(steps.take(slice(done, None))) or final.one_row(steps, done)
            final, done = scan.final, done + len(scan)
        if not steps.acting_moves:
            return [final] * len(steps)
        return LazyRows(final.with_hindsight(Hindsight(self.inner, steps, final.inner)), len(steps))

    def with_hindsight(self, hindsight: Hindsight) -> Callable[[int], Filter]:
        """The filter on any row, given all the rows. The outer filter checks one that its points may not serve."""
        (means, sds), are_enough = self._smoothed_rows(hindsight)

        def on(row: int) -> Filter:
            if row == len(hindsight.steps) - 1:
                return self
            inner = Smoothed(self.split, hindsight=hindsight, row=row)
            if not are_enough[row]:
                return self.with_inner(inner)
            return attrs.evolve(self._with(self.outer, inner), smoothed_moments=(means[:, [row]], sds[:, [row]]))

        return on

    # Handing over.

    def as_priors(self) -> tuple[dict[str, Distribution], list[Likelihood]]:
        inner = self.inner
        if len(self.unknowns) <= MOST_UNKNOWNS and inner.from_priors and not inner.past.has_moved:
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
        if isinstance(filters.batch, ConjugateBatch):
            (typical,) = filters.batch[int(log_weights.argmax())].as_priors()[0].values()
            return widened(typical)
        assert isinstance(filters.batch, KalmanBatch)
        mean, deviations = filters.batch.loadings(quantity, points.scope)
        mean, sd, weights = mean[: len(log_weights)], np.linalg.norm(deviations, axis=0), np.exp(log_weights)
        centre = mean[top := weights.argmax()]
        if not (0 < sd[top] < np.inf or (sd[top] == 0 and self.kind == "particle")):
            known = "known exactly" if sd[top] == 0 else "not yet determined"
            raise ModelError(
                f'there is no closed form for this, and no other belief can take over "{name}", which is {known}. '
                "Give it a Normal prior with an sd above 0."
            )
        spread = np.quantile(
            np.nan_to_num(np.hypot(mean - centre, sd[: len(mean)])), 0.7, weights=weights, method="inverted_cdf"
        )
        return dist.StudentT(df=5, loc=float(centre), scale=float(spread) or 1.0)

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
            anchor=None,
        )

    # Saving.

    def record(self) -> Record:
        outer = {key: value for key, value in self.outer.record().items() if key != "observations"}
        return {**outer, **self.inner.record()}

    @classmethod
    def _from_record(cls, record: Record, kind: type[Outer]) -> Self:
        inner = inner_from_record(record)
        own = {"priors": [*inner.split.outer_priors.items()], "observations": [Integrated(inner)]}
        outer: Any = kind.from_record({**record, **own})
        return cls(outer, inner)
