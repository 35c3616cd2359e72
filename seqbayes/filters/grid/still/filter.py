"""A grid over unknowns that stay still.

An update adds the log likelihood to every cell and reads the gauge. Only when that fails is a new lattice placed,
from the priors and the history. Since a posterior narrows as the root of the rows, that happens ever more rarely.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from seqbayes.arrays import Array, log_sum_exp, quiet
from seqbayes.dist import Distribution
from seqbayes.errors import ImpossibleObservationError, ModelError, SeqbayesError
from seqbayes.expr import Scope
from seqbayes.filters.grid.still.error import Gauge, Reading, stirring
from seqbayes.filters.grid.still.layout import next_review
from seqbayes.filters.grid.still.placing import Doubt, Impossible, Placement, place
from seqbayes.filters.grid.still.target import Target
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Likelihood
from seqbayes.numerics.lattice import Axis, Masses

_BLOCK = 2**17  # log masses handled at once: few enough to stay in the processor's cache
_NEGLIGIBLE = math.log(1e-9)  # where there is less mass than this, it does not matter that a model is undefined
_PATIENCE = 1.25  # after a placement has failed, the rows grow by this factor before it is tried again


@attrs.frozen(eq=False)
class Still:
    target: Target
    gauge: Gauge
    logs: Array
    """The log masses of the cells, which sum to 1, and then of the scouts."""
    log_total: float
    """The log of the target's integral."""
    log_offset: float
    """What `log_evidence` has over `log_total`."""
    doubt: str | None = None
    rows: int = 0
    review_at: float = math.inf
    """The number of rows at which a lattice that is doubtful, or may be needlessly large, is placed afresh."""
    inherited_error: float = 0.0
    inherited_warning: str | None = None
    """From the belief that a bound made this one's prior of."""
    troughs: Array = attrs.field(default=attrs.Factory(lambda self: self.logs[self.gauge.lattice.size :], True))
    """The lowest log mass that each scout has had."""

    @classmethod
    def start(cls, target: Target, log_evidence: float = 0.0) -> "Still":
        try:
            still = cls._placed(target, place(target), 0)
        except Impossible:
            raise ModelError("these priors give no value any probability. Check their parameters.") from None
        if not target.proper:
            return attrs.evolve(still, log_offset=math.nan)
        if still.doubt and target.is_normalised:
            return attrs.evolve(still, log_offset=log_evidence)
        # Any doubt about this integral is in the log evidence for good.
        return attrs.evolve(still, log_offset=log_evidence - still.log_total, inherited_warning=still.doubt)

    @classmethod
    def of(cls, priors: Mapping[str, Distribution], log_evidence: float, history: Sequence[Likelihood]) -> "Still":
        return cls.start(functools.reduce(Target.given, history, Target.of(priors)).folded(), log_evidence)

    @classmethod
    def _placed(cls, target: Target, placement: Placement, rows: int) -> "Still":
        lattice, doubt = placement.gauge.lattice, placement.doubt and placement.doubt.value
        log_total = float(log_sum_exp(placement.logs[: lattice.size]))
        review_at = _PATIENCE * rows if doubt else next_review(lattice, rows)
        return cls(target, placement.gauge, placement.logs - log_total, log_total, 0.0, doubt, rows, review_at)

    @property
    def support(self) -> tuple[Axis, ...]:
        return self.target.support

    @property
    def improper(self) -> bool:
        return self.doubt == Doubt.IMPROPER

    @functools.cached_property
    def masses(self) -> Masses:
        """They mean nothing while the posterior is improper."""
        lattice = self.gauge.lattice
        orders = {name: order for name, order in zip(lattice.names, self.gauge.orders, strict=True) if order < 2}
        return Masses(lattice, self.logs[: lattice.size].reshape(lattice.shape), orders)

    @property
    def log_evidence(self) -> float:
        return self.log_total + self.log_offset

    @property
    def error(self) -> float:
        return self.summary()["error"]

    @property
    def warning(self) -> str | None:
        """An improper posterior needs none, since it gives no answers."""
        return self.inherited_warning or (None if self.improper else self.doubt)

    @functools.cached_property
    def _reading(self) -> Reading:
        return self.gauge.read(self.logs[None])

    def summary(self) -> dict[str, float]:
        return {name: float(column[0]) for name, column in self._columns(self._reading, np.zeros(1)).items()}

    def _columns(self, reading: Reading, gains: Array) -> dict[str, Array]:
        columns = {}
        for k, axis in enumerate(self.support):
            columns[f"{axis.name}_mean"], columns[f"{axis.name}_sd"] = reading.means[:, k], reading.sds[:, k]
        columns |= {"log_evidence": self.log_evidence + gains, "error": reading.error + self.inherited_error}
        return {name: np.full(len(gains), np.nan) for name in columns} if self.improper else columns

    @quiet
    def log_density(self, values: Scope) -> Array:
        """The log density of the posterior in the unknowns' own units, exact at any points."""
        return np.fmax(self.target.log_density(values), -np.inf) - self.log_total

    @quiet
    def update(self, likelihood: Likelihood) -> "Still":
        logs = self.logs + likelihood.log_value(self.gauge.points, or_nan=True)
        target, rows = self.target.given(likelihood), self.rows + int(np.count_nonzero(likelihood.weights))
        if (undefined := np.isnan(logs)).any():
            cells = np.flatnonzero(undefined[: self.gauge.lattice.size])
            if len(cells) and not self.improper and log_sum_exp(self.logs[cells]) > _NEGLIGIBLE:
                worst = cells[[np.argmax(self.logs[cells])]]
                likelihood.log_value({name: values[worst] for name, values in self.gauge.points.items()})
            logs[undefined] = -np.inf
        reading = self.gauge.read(logs[None])
        holds, troughs = self._holds(reading, logs[None], np.array([rows]), self.troughs)
        if holds[0]:
            gain = float(reading.log_total[0])
            return self._advanced(target, logs - gain, gain, rows, troughs[0])
        try:
            return self._replaced(target.folded(), logs, rows)
        except Impossible:
            raise self._impossible(likelihood) from None

    def _holds(self, reading: Reading, logs: Array, rows: Array, troughs: Array) -> tuple[Array, Array]:
        """On which rows the lattice can stay, and the scouts' troughs after each."""
        scouted = logs[:, self.gauge.lattice.size :]
        stirred, troughs = stirring(scouted - reading.log_total[:, None], troughs)
        if self.doubt is None:
            return reading.fine & ~stirred & (rows < self.review_at), troughs
        content = self.gauge.scouts.content(scouted, reading.log_total)
        return content if self.improper else content & ~reading.fine & (rows < self.review_at), troughs

    def _advanced(self, target: Target, logs: Array, gain: float, rows: int, troughs: Array) -> "Still":
        return attrs.evolve(self, target=target, logs=logs, log_total=self.log_total + gain, rows=rows, troughs=troughs)

    def _replaced(self, target: Target, logs: Array, rows: int) -> "Still":
        lattice = self.gauge.lattice
        start = None if self.improper else (self.gauge, logs[: lattice.size].reshape(lattice.shape) + self.log_total)
        scouts = self.gauge.scouts
        still = self._placed(target, place(target, rows, start, scouts.values[:, : scouts.rivals]), rows)
        return attrs.evolve(
            still,
            log_offset=self.log_offset,
            inherited_error=self.inherited_error,
            inherited_warning=self.inherited_warning,
        )

    def _impossible(self, likelihood: Likelihood) -> ImpossibleObservationError:
        logs, row = self.logs, 0
        for row in range(len(likelihood)):
            logs = logs + likelihood.take(slice(row, row + 1)).log_value(self.gauge.points, or_nan=True)
            if not np.any(logs > -np.inf):
                break
        return ImpossibleObservationError(
            f"observing {likelihood.describe(row)} is impossible for every value of the unknowns that is left. "
            "Correct the value, or widen the model.",
            row,
        )

    def scan(self, steps: Steps) -> tuple[dict[str, Array], "Still"] | None:
        """The first rows on which nothing moves, a block at a time, with the decisions that `update` would make."""
        for move in steps.moves:
            if move.transitions and np.any(move.dt):
                steps = steps.take(slice(int(np.argmax(np.not_equal(move.dt, 0)))))
        # Once it has freed this much in one piece, glibc stops returning each block's arrays to the system.
        np.empty(16 * _BLOCK)
        still, done = self, 0
        parts: list[dict[str, Array]] = []
        try:
            while done < len(steps):
                columns, after = still._run(steps, done)
                if not columns:
                    for likelihood in steps.likelihoods:
                        if not (row := likelihood.take(slice(done, done + 1))).is_empty:
                            row.refuse_impossible()
                            after = after.update(row)
                    columns = {name: np.array([value]) for name, value in after.summary().items()}
                if parts and after.warning != still.warning:
                    break
                still, done = after, done + len(columns["error"])
                parts.append(columns)
        except SeqbayesError:
            pass  # the caller meets it again on that row, and knows where the row came from
        return ({name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, still) if parts else None

    @quiet
    def _run(self, steps: Steps, first: int) -> tuple[dict[str, Array], "Still"]:
        """The rows from `first` on that this lattice holds."""
        each, logs, gain, rows, end = len(steps.likelihoods), self.logs, 0.0, self.rows, first
        if not each:
            return {name: np.full(len(steps) - first, value) for name, value in self.summary().items()}, self
        parts: list[dict[str, Array]] = []
        (dead,), troughs = np.nonzero(logs == -np.inf), self.troughs
        while end < len(steps):
            # A lattice lasts about as long as the series before it, so early blocks are short.
            block = max(1, min(_BLOCK // (len(logs) * each), 4 + rows // 2))
            likelihoods = [likelihood.take(slice(end, end + block)) for likelihood in steps.likelihoods]
            gains = [likelihood.log_rows_or_nan(self.gauge.points) for likelihood in likelihoods]
            stack, before = np.empty((len(gains[0]) * each, len(logs))), logs
            for row, added in zip(stack, itertools.chain(*zip(*gains, strict=True)), strict=True):
                before = np.add(before, added, out=row)  # quicker than a cumsum down the columns
            stack[:, dead] = -np.inf  # it does not matter if the model is undefined there
            reading = self.gauge.read(stack)
            counts = rows + np.cumsum(np.column_stack([likelihood.weights for likelihood in likelihoods]) > 0)
            holds, lows = self._holds(reading, stack, counts, troughs)
            taken = (len(holds) if holds.all() else int(np.argmin(holds))) // each
            if taken:
                columns = self._columns(reading, gain + reading.log_total)
                parts.append({name: column[each - 1 : taken * each : each] for name, column in columns.items()})
                last = taken * each - 1
                logs, rows, end = stack[last] - reading.log_total[last], int(counts[last]), end + taken
                gain, troughs = gain + float(reading.log_total[last]), lows[last].copy()
            if not holds.all():
                break
        if not parts:
            return {}, self
        target = self.target
        for likelihood in steps.likelihoods:
            if not (seen := likelihood.take(slice(first, end))).is_empty:
                target = target.given(seen)
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return columns, self._advanced(target, logs, gain, rows, troughs)
