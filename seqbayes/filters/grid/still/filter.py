"""A grid over unknowns that stay still.

An update adds the log likelihood to every cell and estimates the error. Only when that is too large is a new lattice
placed, from the priors and the history. Since a posterior narrows as the root of the rows, that is ever rarer.
"""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Mapping, Sequence

import attrs
import numpy as np

from seqbayes.arrays import Array, log_sum_exp, quiet
from seqbayes.dist import Distribution
from seqbayes.errors import ImpossibleObservationError, ModelError
from seqbayes.expr import Scope
from seqbayes.filters.grid.filter import IMPROPER, GridFilter, Inherited, side_of
from seqbayes.filters.grid.still import thresholds
from seqbayes.filters.grid.still.density import StillDensity
from seqbayes.filters.grid.still.error import ErrorEstimator, Estimate, as_one_row, rising
from seqbayes.filters.grid.still.layout import next_review
from seqbayes.filters.grid.still.placing import Impossible, Search, Start
from seqbayes.filters.grid.still.probes import around
from seqbayes.filters.grid.still.target import Target
from seqbayes.filters.protocol import MOST_UNKNOWNS, Batch, Declined, Filter, Reason, Record, Scan
from seqbayes.filters.steps import Steps
from seqbayes.hidden import owner_of
from seqbayes.likelihoods import Likelihood, Moments
from seqbayes.marginals.snapshots.lattice import LatticeSnapshots
from seqbayes.numerics.lattice import Lattice, Masses, Transform
from seqbayes.transitions import Move

_BLOCK = 2**17  # log masses handled at once: few enough to stay in the processor's cache
_LOST = "the grid was rebuilt from its record, and did not find all of the posterior again. Run the rows anew."


@attrs.frozen(eq=False)
class StillGrid(GridFilter):
    form = "still-grid"

    target: Target
    estimator: ErrorEstimator
    logs: Array
    """The log masses of the cells, which sum to 1, and then of the probes."""
    log_total: float
    """The log of the target's integral."""
    log_offset: float
    """What `log_evidence` has over `log_total`."""
    own_warning: str | None = None
    rows: int = 0
    review_at: float = math.inf
    """The number of rows at which a lattice that has a warning, or may be needlessly large, is placed afresh."""
    minima: Array = attrs.field(default=attrs.Factory(lambda self: self.logs[self.estimator.lattice.size :], True))
    """The lowest log mass that each probe has had."""

    @classmethod
    def start(cls, target: Target, log_evidence: float = 0.0) -> "StillGrid":
        try:
            still = cls._placed(target, 0, None)
        except Impossible:
            raise ModelError("these priors give no value any probability. Check their parameters.") from None
        if not target.proper:
            return attrs.evolve(still, log_offset=math.nan)
        if still.own_warning and target.is_normalised:
            return attrs.evolve(still, log_offset=log_evidence)
        # Any error in this integral is in the log evidence for good.
        inherited = Inherited(0.0, still.own_warning)
        return attrs.evolve(still, log_offset=log_evidence - still.log_total, inherited=inherited)

    @classmethod
    def of(
        cls, priors: Mapping[str, Distribution], history: Sequence[Likelihood] = (), log_evidence: float = 0.0
    ) -> "StillGrid":
        """The priors times the history, with the log evidence so far."""
        _require_room(priors)
        return cls.start(functools.reduce(Target.given, history, Target.of(priors)).folded(), log_evidence)

    @classmethod
    @quiet
    def _placed(cls, target: Target, rows: int, start: Start | None, rivals: Array | None = None) -> "StillGrid":
        estimator, logs, warning = Search(target, rows, start, rivals).run()
        log_total = float(log_sum_exp(logs[: estimator.lattice.size]))
        review_at = thresholds.PATIENCE * rows if warning else next_review(estimator.lattice, rows)
        return cls(target, estimator, logs - log_total, log_total, 0.0, warning, rows, review_at)

    def in_place_of(self, other: "StillGrid") -> "StillGrid":
        """For a grid of the same integral, whose own error in it is then left behind."""
        log_offset = math.nan if math.isnan(self.log_offset) else other.log_offset
        return attrs.evolve(self, log_offset=log_offset, inherited=other.inherited)

    @property
    def support(self) -> tuple[Transform, ...]:
        return self.target.support

    @property
    def improper(self) -> bool:
        return self.own_warning == IMPROPER

    @functools.cached_property
    def masses(self) -> Masses:
        lattice = self.estimator.lattice
        orders = {name: order for name, order in zip(lattice.names, self.estimator.orders, strict=False) if order < 2}
        return Masses(lattice, self.logs[: lattice.size].reshape(lattice.shape), orders=orders)

    @property
    def density(self) -> StillDensity:
        return _density_of(self)

    @property
    def log_evidence(self) -> float:
        return self.log_total + self.log_offset

    @property
    def log_integral(self) -> float:
        """The log evidence but for a constant, which improper priors have too."""
        return self.log_total

    @property
    def error(self) -> float:
        return self.summary()["error"]

    @property
    def warning(self) -> str | None:
        """An improper posterior needs none, since it gives no answers."""
        return self.inherited.warning or (None if self.improper else self.own_warning or self._rounding_warning)

    @functools.cached_property
    def _rounding_warning(self) -> str | None:
        history = self.target.history
        return history.rounding_warning(self.masses.lattice.points, self.masses.mass) if history.may_round else None

    @functools.cached_property
    def _estimate(self) -> Estimate:
        return self.estimator.estimate(self.logs[None])

    def summary(self) -> dict[str, float]:
        return {name: float(column[0]) for name, column in self._columns(self._estimate, np.zeros(1)).items()}

    def _columns(self, estimate: Estimate, gains: Array) -> dict[str, Array]:
        moments = zip(estimate.means.T, estimate.sds.T, strict=True)
        columns = self.columns(moments, self.log_evidence + gains, estimate.error + self.inherited.error)
        return {name: np.full(len(gains), np.nan) for name in columns} if self.improper else columns

    @quiet
    def log_density(self, values: Scope) -> Array:
        """The log density of the posterior in the unknowns' own units, exact at any points."""
        return np.fmax(self.target.log_density(values), -np.inf) - self.log_total

    def log_mass(self, lattice: Lattice, index: Sequence[Array]) -> Array:
        return self.target.log_mass(lattice, index)

    @property
    def priors(self) -> Mapping[str, Distribution]:
        return self.target.history.real(self.target.distributions)

    def predict(self, move: Move) -> "StillGrid":
        if self.target.is_unchanged_by(move):
            return self
        reason = Reason.BOUND if side_of(move, self.unknowns) else Reason.MOVES
        if reason is Reason.BOUND or not self.target.provisional:
            self.proper_masses("move")
        raise Declined(reason)

    def smooth_over_moves(self, steps: Steps) -> Batch | Sequence[Filter]:
        if self.improper and (rest := steps.with_first_row_idle()):  # the first row may settle a vague prior
            first = Scan.of_row(self, steps, 0).final
            if not first.improper:
                raise Declined(Reason.MOVES, (first, rest))
        if not self.target.provisional:
            self.proper_masses("smooth over moves")
        raise Declined(Reason.MOVES)

    @quiet
    def update(self, likelihood: Likelihood) -> "StillGrid":
        logs = self.logs + likelihood.log_value(self.estimator.points, or_nan=True)
        target, rows = self.target.given(likelihood), self.rows + int(np.count_nonzero(likelihood.weights))
        if (undefined := np.isnan(logs)).any():
            cells = np.flatnonzero(undefined[: self.estimator.lattice.size])
            if len(cells) and not self.improper and log_sum_exp(self.logs[cells]) > thresholds.NEGLIGIBLE:
                worst = cells[[np.argmax(self.logs[cells])]]
                likelihood.log_value({name: values[worst] for name, values in self.estimator.points.items()})
            logs[undefined] = -np.inf
        estimate = self.estimator.estimate(logs[None], as_one_row(target.history.inner_moments(self.estimator.points)))
        holds, minima = self._holds(estimate, logs[None], np.array([rows]), self.minima)
        if holds[0]:
            gain = float(estimate.log_total[0])
            return self._advanced(target, logs - gain, gain, rows, minima[0])
        try:
            return self._replaced(target.folded(), logs, rows)
        except Impossible:
            raise self._impossible(likelihood) from None

    def _holds(self, estimate: Estimate, logs: Array, rows: Array, minima: Array) -> tuple[Array, Array]:
        """On which rows the lattice can stay, and the probes' running minima after each."""
        probed = logs[:, self.estimator.lattice.size :]
        risen, minima = rising(probed - estimate.log_total[:, None], minima)
        if self.own_warning is None:
            return estimate.accurate & ~risen & (rows < self.review_at), minima
        calm = self.estimator.probes.are_quiet(probed, estimate.log_total)
        return calm if self.improper else calm & ~estimate.accurate & (rows < self.review_at), minima

    def _advanced(self, target: Target, logs: Array, gain: float, rows: int, minima: Array) -> "StillGrid":
        return attrs.evolve(self, target=target, logs=logs, log_total=self.log_total + gain, rows=rows, minima=minima)

    def _replaced(self, target: Target, logs: Array, rows: int) -> "StillGrid":
        lattice, probes = self.estimator.lattice, self.estimator.probes
        cells = logs[: lattice.size].reshape(lattice.shape) + self.log_total
        start = None if self.improper else (self.estimator, cells)
        still = self._placed(target, rows, start, probes.values[:, : probes.rivals])
        return attrs.evolve(still, log_offset=self.log_offset, inherited=self.inherited)

    def _impossible(self, likelihood: Likelihood) -> ImpossibleObservationError:
        logs, row = self.logs, 0
        for row in range(len(likelihood)):
            logs = logs + likelihood.take(slice(row, row + 1)).log_value(self.estimator.points, or_nan=True)
            if not np.any(logs > -np.inf):
                break
        return ImpossibleObservationError(
            f"observing {likelihood.describe(row)} is impossible for every value of the unknowns that is left. "
            "Correct the value, or widen the model.",
            row,
        )

    def scan(self, steps: Steps, *, keep: bool = False) -> Scan | None:
        """The first rows on which nothing moves, a block at a time, with the decisions that `update` would make."""
        return Scan.joined(self._scans(steps.before(steps.moves), keep=keep), keep=keep)

    def snapshot(self) -> LatticeSnapshots | None:
        return None if self.improper else self._snapshots(self.logs[None], self._estimate, slice(None))

    def _snapshots(self, logs: Array, estimate: Estimate, rows: slice) -> LatticeSnapshots:
        """Of some rows of the log masses that an estimate was made from."""
        lattice, probes = self.estimator.lattice, self.estimator.probes
        mass, off = estimate.masses(rows), np.isfinite(probes.ceilings)
        strays = probes.values[:, off], logs[rows, lattice.size :][:, off] - estimate.log_total[rows, None]
        return LatticeSnapshots(lattice, mass, frozenset(self.masses.orders), strays)

    def _scans(self, steps: Steps, *, keep: bool) -> Generator[Scan, None, None]:
        still, done, is_due = self, 0, False
        while done < len(steps):
            held = None if is_due else still.rows_held(steps, done, keep=keep)
            # The row that has cut a block short would only fail another.
            is_due = held is not None and (not keep or len(held) < still.rows_at_once(_BLOCK // len(steps.likelihoods)))
            yield (scan := held or Scan.of_row(still, steps, done))
            still, done = scan.final, done + len(scan)

    @quiet
    def rows_held(self, steps: Steps, first: int, *, keep: bool) -> Scan | None:
        """The rows from `first` on that this lattice holds; or, to keep their snapshots, one block of those."""
        each, still, end = len(steps.likelihoods), self, first
        if keep and (self.improper or not each):
            return None
        if not each:
            return Scan({name: np.full(len(steps) - first, value) for name, value in self.summary().items()}, self)
        parts, snapshots = list[dict[str, Array]](), list[LatticeSnapshots]()
        while end < len(steps):
            block = slice(end, end + still.rows_at_once(_BLOCK // each))
            likelihoods = [likelihood.take(block) for likelihood in steps.likelihoods]
            gains = [likelihood.log_rows_or_nan(self.estimator.points) for likelihood in likelihoods]
            stack, before = np.empty((len(gains[0]) * each, len(self.logs))), still.logs
            for row, added in zip(stack, itertools.chain(*zip(*gains, strict=True)), strict=True):
                before = np.add(before, added, out=row)  # quicker than a cumsum down the columns
            counts = np.cumsum(np.column_stack([likelihood.weights for likelihood in likelihoods]) > 0)
            if (held := still.held(stack, counts, each)) is None:
                break
            after, columns, estimate = held
            still = after((rows := len(columns["error"])) - 1)
            parts.append(columns)
            end += rows
            if keep:
                snapshots.append(self._snapshots(stack, estimate, slice(each - 1, rows * each, each)))
            if keep or rows < len(gains[0]):
                break
        if not parts:
            return None
        target = self.target
        for likelihood in steps.likelihoods:
            if not (seen := likelihood.take(slice(first, end))).is_empty:
                target = target.given(seen)
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return Scan(columns, attrs.evolve(still, target=target), snapshots=snapshots)

    def rows_at_once(self, room: int) -> int:
        """With room for so many log masses. A lattice lasts about as long as the series before it."""
        return max(1, min(room // len(self.logs), 4 + self.rows // 2))

    @quiet
    def held(
        self, stack: Array, counts: Array, each: int = 1, inner: Moments | None = None
    ) -> tuple[Callable[[int], "StillGrid"], dict[str, Array], Estimate] | None:
        """From the log masses after every update of a block, `each` to a row, and the observations up to each.

        For as many of the first rows as the lattice holds: the grid after any, but with this target; their columns; and
        the estimate of the whole block.
        """
        stack[:, np.flatnonzero(self.logs == -np.inf)] = -np.inf  # it does not matter if the model is undefined there
        estimate, counts = self.estimator.estimate(stack, inner), self.rows + counts
        holds, lows = self._holds(estimate, stack, counts, self.minima)
        if not (taken := int(np.append(holds, False).argmin()) // each):
            return None

        def after(row: int) -> StillGrid:
            gain = float(estimate.log_total[last := (row + 1) * each - 1])
            return self._advanced(self.target, stack[last] - gain, gain, int(counts[last]), lows[last].copy())

        ends, columns = slice(each - 1, taken * each, each), self._columns(estimate, estimate.log_total)
        return after, {name: column[ends] for name, column in columns.items()}, estimate

    def record(self) -> Record:
        return {
            "priors": self.target.recorded_priors(),
            "observations": self.target.history.batches,
            "near": np.transpose([self.estimator.centres, self.estimator.scales]),
            "log_integral": self.log_total,
            "log_evidence": self.log_evidence,
            "error": self.inherited.error,
            "warning": self.inherited.warning,
        } | ({"provisional": True} if self.target.provisional else {})

    @classmethod
    def from_record(cls, record: Record) -> "StillGrid":
        """Placed afresh, starting where the posterior was. It must find as much mass as was found then."""
        target = functools.reduce(Target.given, record["observations"], Target.from_priors(record["priors"])).folded()
        target = attrs.evolve(target, provisional=bool(record.get("provisional")))
        rows = int(sum(each.weights.sum() for each in record["observations"]))
        start = _first_lattice(target, *np.transpose(record["near"])) if rows else None
        still = cls._placed(target, rows, start)
        lost = still.log_total < record["log_integral"] - thresholds.MOST_LOST and not still.own_warning
        inherited = Inherited(record["error"], record["warning"] or (_LOST if lost else None))
        return attrs.evolve(still, log_offset=record["log_evidence"] - still.log_total, inherited=inherited)


@quiet
def _first_lattice(target: Target, centres: Array, scales: Array) -> Start | None:
    """Cells about some values of the unknowns, each a fraction of a scale wide."""
    chart, size = Lattice.chart(target.support), len(centres)
    middle = chart.index_of(centres[:, None])[:, 0]
    sides = [np.diag(chart.index_of(centres[:, None] + side * np.diag(scales))) for side in (-1, 1)]
    steps = np.fmin.reduce([*np.abs(sides - middle), np.where(middle == centres, np.inf, 1.0)])
    if not np.all(np.isfinite(middle + steps) & (steps > 0)):
        return None
    lattice = around(chart, middle, 6 * steps)
    logs = np.fmax(target.log_mass(lattice), -np.inf)
    return ErrorEstimator.around(lattice, logs, (2,) * size), logs


@functools.lru_cache(maxsize=4)  # a row of a timeline asks several things of one grid, or of one for each rival model
def _density_of(grid: StillGrid) -> StillDensity:
    return StillDensity(grid.masses, grid.target, grid.estimator, grid.logs, grid.log_total)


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
                f'the prior of "{owner_of(name)}" has no spread. Give it an sd above 0, or write the number instead.'
            )
