"""A grid over unknowns that stay still.

An update adds the log likelihood to every cell and reads the gauge. Only when that fails is a new lattice placed,
from the priors and the history. Since a posterior narrows as the root of the rows, that happens ever more rarely.
"""

import functools
import itertools
import math
from collections.abc import Generator, Mapping, Sequence

import attrs
import numpy as np

from seqbayes.arrays import Array, log_sum_exp, quiet
from seqbayes.dist import Distribution
from seqbayes.errors import ImpossibleObservationError, ModelError
from seqbayes.expr import Scope
from seqbayes.filters.grid.filter import MOST_UNKNOWNS, GridFilter, side_of
from seqbayes.filters.grid.still.error import Gauge, Reading, stirring
from seqbayes.filters.grid.still.layout import next_review
from seqbayes.filters.grid.still.placing import Doubt, Impossible, Placement, place
from seqbayes.filters.grid.still.probes import around
from seqbayes.filters.grid.still.target import Target
from seqbayes.filters.protocol import Batch, Declined, Filter, Reason, Record, Scan
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Likelihood
from seqbayes.numerics.lattice import Lattice, Masses, Transform
from seqbayes.transitions import Move

_BLOCK = 2**17  # log masses handled at once: few enough to stay in the processor's cache
_NEGLIGIBLE = math.log(1e-9)  # where there is less mass than this, it does not matter that a model is undefined
_MOST_LOST = 2e-4  # nats of the integral that two placements may differ by, when both keep the promise
_LOST = "the grid was rebuilt from its record, and did not find all of the posterior again. Run the rows anew."
_PATIENCE = 1.25  # after a placement has failed, the rows grow by this factor before it is tried again


@attrs.frozen(eq=False)
class StillGrid(GridFilter):
    form = "still-grid"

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
    def start(cls, target: Target, log_evidence: float = 0.0) -> "StillGrid":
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
    def of(
        cls, priors: Mapping[str, Distribution], history: Sequence[Likelihood] = (), log_evidence: float = 0.0
    ) -> "StillGrid":
        """The priors times the history, with the log evidence so far."""
        _require_room(priors)
        return cls.start(functools.reduce(Target.given, history, Target.of(priors)).folded(), log_evidence)

    @classmethod
    def _placed(cls, target: Target, placement: Placement, rows: int) -> "StillGrid":
        lattice, doubt = placement.gauge.lattice, placement.doubt and placement.doubt.value
        log_total = float(log_sum_exp(placement.logs[: lattice.size]))
        review_at = _PATIENCE * rows if doubt else next_review(lattice, rows)
        return cls(target, placement.gauge, placement.logs - log_total, log_total, 0.0, doubt, rows, review_at)

    @property
    def support(self) -> tuple[Transform, ...]:
        return self.target.support

    @property
    def improper(self) -> bool:
        return self.doubt == Doubt.IMPROPER

    @functools.cached_property
    def masses(self) -> Masses:
        lattice = self.gauge.lattice
        orders = {name: order for name, order in zip(lattice.names, self.gauge.orders, strict=True) if order < 2}
        return Masses(lattice, self.logs[: lattice.size].reshape(lattice.shape), orders=orders)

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
        for k, transform in enumerate(self.support):
            columns[f"{transform.name}_mean"], columns[f"{transform.name}_sd"] = reading.means[:, k], reading.sds[:, k]
        columns |= {"log_evidence": self.log_evidence + gains, "error": reading.error + self.inherited_error}
        return {name: np.full(len(gains), np.nan) for name in columns} if self.improper else columns

    @quiet
    def log_density(self, values: Scope) -> Array:
        """The log density of the posterior in the unknowns' own units, exact at any points."""
        return np.fmax(self.target.log_density(values), -np.inf) - self.log_total

    def log_mass(self, lattice: Lattice, index: Sequence[Array]) -> Array:
        return self.target.log_mass(lattice, index)

    @property
    def priors(self) -> Mapping[str, Distribution]:
        pairs = zip(self.unknowns, self.target.priors, strict=True)
        return {name: prior for name, prior in pairs if isinstance(prior, Distribution)}

    def predict(self, move: Move) -> "StillGrid":
        if self.target.is_unchanged_by(move):
            return self
        reason = Reason.BOUND if side_of(move, self.unknowns) else Reason.MOVES
        self.proper_masses("move")
        raise Declined(reason)

    def smooth_over_moves(self, steps: Steps) -> Batch | Sequence[Filter]:
        if self.improper and (rest := steps.with_first_row_idle()):  # the first row may settle a vague prior
            first = Scan.of_row(self, steps, 0).final
            if not first.improper:
                raise Declined(Reason.MOVES, (first, rest))
        self.proper_masses("smooth over moves")
        raise Declined(Reason.MOVES)

    @quiet
    def update(self, likelihood: Likelihood) -> "StillGrid":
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

    def _advanced(self, target: Target, logs: Array, gain: float, rows: int, troughs: Array) -> "StillGrid":
        return attrs.evolve(self, target=target, logs=logs, log_total=self.log_total + gain, rows=rows, troughs=troughs)

    def _replaced(self, target: Target, logs: Array, rows: int) -> "StillGrid":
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

    def scan(self, steps: Steps) -> Scan | None:
        """The first rows on which nothing moves, a block at a time, with the decisions that `update` would make."""
        # Once it has freed this much in one piece, glibc stops returning each block's arrays to the system.
        np.empty(16 * _BLOCK)
        return Scan.joined(self._scans(steps.before(steps.moves)))

    def _scans(self, steps: Steps) -> Generator[Scan, None, None]:
        still, done = self, 0
        while done < len(steps):
            yield (scan := still.rows_held(steps, done) or Scan.of_row(still, steps, done))
            still, done = scan.final, done + len(scan)

    @quiet
    def rows_held(self, steps: Steps, first: int) -> Scan | None:
        """The rows from `first` on that this lattice holds."""
        each, logs, gain, rows, end = len(steps.likelihoods), self.logs, 0.0, self.rows, first
        if not each:
            return Scan({name: np.full(len(steps) - first, value) for name, value in self.summary().items()}, self)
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
            return None
        target = self.target
        for likelihood in steps.likelihoods:
            if not (seen := likelihood.take(slice(first, end))).is_empty:
                target = target.given(seen)
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return Scan(columns, self._advanced(target, logs, gain, rows, troughs))

    def record(self) -> Record:
        return {
            "priors": self.target.recorded_priors(),
            "observations": self.target.history.batches,
            "near": np.transpose([self.gauge.centres, self.gauge.scales]),
            "log_integral": self.log_total,
            "log_evidence": self.log_evidence,
            "error": self.inherited_error,
            "warning": self.inherited_warning,
        }

    @classmethod
    def from_record(cls, record: Record) -> "StillGrid":
        """Placed afresh, starting where the posterior was. It must find as much mass as was found then."""
        target = functools.reduce(Target.given, record["observations"], Target.from_priors(record["priors"])).folded()
        rows = int(sum(each.weights.sum() for each in record["observations"]))
        start = _first_lattice(target, *np.transpose(record["near"])) if rows else None
        still = cls._placed(target, place(target, rows, start), rows)
        lost = _LOST if still.log_total < record["log_integral"] - _MOST_LOST and not still.doubt else None
        return attrs.evolve(
            still,
            log_offset=record["log_evidence"] - still.log_total,
            inherited_error=record["error"],
            inherited_warning=record["warning"] or lost,
        )


@quiet
def _first_lattice(target: Target, centres: Array, scales: Array) -> tuple[Gauge, Array] | None:
    """Cells about some values of the unknowns, each a fraction of a scale wide."""
    chart, size = Lattice.chart(target.support), len(centres)
    middle = chart.index_of(centres[:, None])[:, 0]
    sides = [np.diag(chart.index_of(centres[:, None] + side * np.diag(scales))) for side in (-1, 1)]
    steps = np.fmin.reduce([*np.abs(sides - middle), np.where(middle == centres, np.inf, 1.0)])
    if not np.all(np.isfinite(middle + steps) & (steps > 0)):
        return None
    lattice = around(chart, middle, 6 * steps)
    logs = np.fmax(target.log_mass(lattice), -np.inf)
    return Gauge.around(lattice, logs, (2,) * size), logs


def _require_room(priors: Mapping[str, Distribution]) -> None:
    if len(priors) > MOST_UNKNOWNS:
        raise ModelError(f"a Grid holds at most {MOST_UNKNOWNS} unknowns, and this has {len(priors)}. Use Particle.")
    for name, prior in priors.items():
        if prior.discrete:
            raise ModelError(
                f'a Grid holds continuous unknowns, but "{name}" is discrete. Use Categorical or Particle.'
            )
        if np.any(prior.lacks_density({})):
            raise ModelError(
                f'the prior of "{name}" has no spread. Give it an sd above 0, or write the number instead.'
            )
