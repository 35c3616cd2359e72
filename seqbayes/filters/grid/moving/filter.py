"""A filter and its coarse twin, with enough of the recent past to take it again more carefully."""

import functools
import math
from collections.abc import Generator, Iterator, Sequence

import attrs
import numpy as np

from seqbayes.arrays import quiet
from seqbayes.errors import ImpossibleObservationError, SeqbayesError
from seqbayes.filters.grid.filter import GridFilter, Inherited, side_of
from seqbayes.filters.grid.moving import thresholds
from seqbayes.filters.grid.moving.axes import cropped
from seqbayes.filters.grid.moving.point_mass import PointMassFilter, Twins, smoothed
from seqbayes.filters.grid.moving.scanning import most_steps, scan_block
from seqbayes.filters.grid.moving.schedule import Schedule, Schedules
from seqbayes.filters.grid.moving.thresholds import Quality
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.protocol import Declined, Reason, Record, Scan
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals.snapshots.lattice import LatticeSnapshots
from seqbayes.numerics.lattice import Axis, Bend, Lattice, Masses, Transform
from seqbayes.transitions import Move

UNCONFIRMED = (
    "the grid could not confirm its accuracy after the state moved: the data may hold an extreme outlier or shift, or "
    "the model a sharp edge or very long tails. Check the data, allow for it with StudentT errors or a Jump, "
    "give a Jump's target the same bounds as the prior, or compare with Particle."
)
CAPPED = (
    "the grid reached its cap on cells and may be inaccurate. Use less vague priors, or Particle; "
    "or Gaussian, if the model is linear and normal."
)

Step = Move | Likelihood


@attrs.frozen(eq=False)
class Checkpoint:
    """Where the twins stood, and what has happened since."""

    start: Twins
    entries: tuple[Step | Steps, ...] = ()
    length: int = 0
    was_replayed: bool = False

    def adding(self, entry: Step | Steps, length: int = 1) -> "Checkpoint":
        return Checkpoint(self.start, (*self.entries, entry), self.length + length, self.was_replayed)

    def steps(self) -> Iterator[Step]:
        for entry in self.entries:
            if isinstance(entry, Steps):
                yield from (step for row in range(len(entry)) for step in entry.own_on(row))
            else:
                yield entry


@attrs.frozen(eq=False)
class MovingGrid(GridFilter):
    form = "moving-grid"

    twins: Twins
    quality: Quality
    checkpoints: tuple[Checkpoint, ...]
    unresolved: float = 0.0
    """The worst discrepancy that no replay could clear. It is in the log evidence for good."""

    @classmethod
    @quiet
    def start(cls, still: StillGrid) -> "MovingGrid":
        quality = Quality(len(still.support))
        fine, coarse = (PointMassFilter.start(still, each) for each in (quality, quality.coarse))
        twins = Twins(fine, coarse, still.log_evidence)
        return cls(twins, quality, (Checkpoint(twins),), inherited=Inherited(still.error, still.warning))

    @functools.cached_property
    def masses(self) -> Masses:
        return cropped(self.twins.fine.masses, thresholds.QUERY_DEPTH)

    @property
    def support(self) -> tuple[Transform, ...]:
        """They follow the moves: a walk leaves its prior's bounds behind."""
        return self.twins.fine.lattice.transforms

    @property
    def log_evidence(self) -> float:
        return self.twins.log_evidence

    @property
    def error(self) -> float:
        return self.inherited.error + max(abs(self.twins.evidence_gap), self.unresolved)

    @property
    @quiet
    def warning(self) -> str | None:
        twins = self.twins
        worst = max(self.unresolved, twins.disagreement, twins.fine.mass_error, abs(twins.evidence_gap) / 2)
        if self.inherited.warning or worst <= thresholds.ALARMING:
            return self.inherited.warning
        return CAPPED if twins.fine.mass_error == 1 else UNCONFIRMED

    @quiet
    def summary(self) -> dict[str, float]:
        columns = self.columns(self.twins.fine.masses.moments, self.log_evidence, self.error)
        return {name: float(value) for name, value in columns.items()}

    def predict(self, move: Move) -> "MovingGrid":
        if side_of(move, self.unknowns):
            raise Declined(Reason.BOUND)
        return self._taking(move)

    def update(self, likelihood: Likelihood) -> "MovingGrid":
        grid = self._taking(likelihood)
        if likelihood.may_round and not grid.inherited.warning:
            warning = likelihood.rounding_warning(grid.masses.lattice.points, grid.masses.mass)
            return attrs.evolve(grid, inherited=Inherited(grid.inherited.error, warning))
        return grid

    @quiet
    def _taking(self, step: Step) -> "MovingGrid":
        grid = self.with_room()
        try:
            twins = grid.twins.after(step, grid.quality)
        except ImpossibleObservationError:  # it may only lie deeper than the cells reach
            grid = grid.replayed(grid.quality.deepened(2))
            twins = grid.twins.after(step, grid.quality)
        grid = grid.having(twins, step)
        if grid.discrepancy <= grid.tolerated:
            return grid
        cut_short = isinstance(step, Move) and twins.coarse.masses.depth < grid.quality.coarse.depth
        if cut_short and twins.fine.mass_error <= thresholds.SUSPECT:
            return grid  # tails too long to hold: the warning lasts until a reading shortens them
        if isinstance(step, Move) and twins.fine.is_capped_by(step, grid.quality):
            return attrs.evolve(grid, unresolved=1.0)  # a replay would need yet more cells
        return grid.resolved()

    def having(self, twins: Twins, entry: Step | Steps, length: int = 1) -> "MovingGrid":
        checkpoints = (*self.checkpoints[:-1], self.checkpoints[-1].adding(entry, length))
        return MovingGrid(twins, self.quality, checkpoints, self.unresolved, inherited=self.inherited)

    def with_room(self) -> "MovingGrid":
        """When a checkpoint is due, drop the last but one. After two with no replay, ease toward the usual depth."""
        if (length := self.checkpoints[-1].length) < thresholds.CHECKPOINT_STEPS:
            is_first_trim = len(self.checkpoints) == 1 and length == thresholds.FIRST_TRIM
            return attrs.evolve(self, twins=self.twins.trimmed()) if is_first_trim else self
        quality, twins = self.quality, self.twins.trimmed()
        if not any(checkpoint.was_replayed for checkpoint in self.checkpoints):
            quality = quality.deepened(-1)
        return attrs.evolve(self, twins=twins, quality=quality, checkpoints=(self.checkpoints[-1], Checkpoint(twins)))

    @property
    def twin_gap(self) -> float:
        """How far apart the twins are, as far as a replay might mend it."""
        return max(self.twins.disagreement, abs(self.twins.evidence_gap - self.checkpoints[0].start.evidence_gap))

    @property
    def discrepancy(self) -> float:
        return max(self.twin_gap, self.twins.fine.mass_error, self.twins.missed_mass)

    @property
    def tolerated(self) -> float:
        limit = min(max(thresholds.SUSPECT, 2 * self.unresolved), thresholds.ALARMING)
        return math.inf if self.unresolved > thresholds.ALARMING else limit

    def resolved(self) -> "MovingGrid":
        """Replay on deeper or finer cells, for as long as either helps."""
        best = latest = self
        while latest.discrepancy > thresholds.SUSPECT and (better := latest.improved()):
            latest = better
            best = latest if latest.discrepancy <= best.discrepancy or best.discrepancy > thresholds.GROSS else best
        if best.discrepancy > thresholds.GROSS:  # nothing helped, so do not go on paying for it
            best = attrs.evolve(best, quality=self.quality)
        left = best.discrepancy if best.discrepancy > thresholds.SUSPECT else 0.0
        return attrs.evolve(best, unresolved=max(self.unresolved, left))

    def improved(self) -> "MovingGrid | None":
        """A peak that came up from far down needs depth, and the discrepancy may not shrink until there is enough."""
        quality, twins, trials = self.quality, self.twins, []
        if twins.fine.lattice.size > quality.most_cells / 4:
            return None  # a replay would be both dear and hopeless
        from_below = twins.fine.peak_gain > quality.coarse.depth / 2 or twins.missed_mass > thresholds.SUSPECT
        candidates = [quality.deepened(), quality.refined()][:: 1 if from_below or quality.finer > 1 else -1]
        if quality.unknowns > 1:  # a lack of depth can hide behind coarse cells, and the reverse
            candidates.append(quality.deepened().refined())
        for candidate in dict.fromkeys(each for each in candidates if each != quality):
            trial = self.replayed(candidate)
            deepened = trial.twins.fine.masses.depth > 1.5 * twins.fine.masses.depth and trial.twins.fine.mass_error < 1
            converging = trial.twin_gap < self.twin_gap / thresholds.CLEAR_GAIN and self.twin_gap > thresholds.SUSPECT
            if converging or trial.discrepancy < self.discrepancy / thresholds.CLEAR_GAIN or (from_below and deepened):
                return trial
            trials.append(trial)
        best = min(trials, key=lambda trial: trial.discrepancy, default=None)
        return best if best and best.discrepancy < self.discrepancy / thresholds.LEAST_GAIN else None

    def replayed(self, quality: Quality) -> "MovingGrid":
        twins, checkpoints = self.checkpoints[0].start.at(quality), []
        for checkpoint in self.checkpoints:
            checkpoints.append(attrs.evolve(checkpoint, start=twins, was_replayed=True))
            for step in checkpoint.steps():
                twins = twins.after(step, quality)
        return attrs.evolve(self, twins=twins, quality=quality, checkpoints=tuple(checkpoints))

    @quiet
    def scan(self, steps: Steps, *, keep: bool = False) -> Scan | None:
        if self.quality.unknowns > 1 or steps.may_round or len(steps) < 2:
            return None
        return Scan.joined(self._scans(steps, keep=keep), keep=keep)

    def snapshot(self) -> LatticeSnapshots:
        return LatticeSnapshots(self.twins.fine.lattice, self.twins.fine.masses.mass[None])

    def _scans(self, steps: Steps, *, keep: bool) -> Generator[Scan, None, None]:
        """Take in blocks the rows on which the cells can stay as they are, and the others one by one."""
        grid, row, stride, misses, schedules = self, 0, 16, 0, Schedules(steps)
        while row < len(steps):
            block, asked = None, 0
            if misses % 64 in (0, 1, 2, 4, 8, 16, 32):  # where blocks keep failing, they are tried more seldom
                try:
                    roomy = grid.with_room()
                    if schedule := schedules.at(row, stride, roomy.room, roomy.twins.fine.lattice[0]):
                        block, asked = roomy.scanned_block(schedule, keep=keep), len(schedule.steps)
                except SeqbayesError:
                    schedules.stop_sharing()
            if block:
                yield block
                grid, row, stride, misses = block.final, row + len(block), max(stride, 4 * len(block)), 0
            if not block or len(block) < asked:  # another block would stop at the same row
                yield (scan := Scan.of_row(grid, steps, row))
                grid, row, stride, misses = scan.final, row + 1, max(16, stride * 3 // 4), misses + (not block)

    @property
    def room(self) -> int:
        """How many moves and updates the next block may have."""
        length = self.checkpoints[-1].length
        is_young = len(self.checkpoints) == 1 and length < thresholds.FIRST_TRIM
        room = (thresholds.FIRST_TRIM if is_young else thresholds.CHECKPOINT_STEPS) - length
        return 0 if self.twins.fine.mass_error > self.tolerated else min(room, most_steps(self.twins, self.quality))

    def scanned_block(self, schedule: Schedule, *, keep: bool) -> Scan | None:
        old_gap = self.checkpoints[0].start.evidence_gap
        if not (block := scan_block(self.twins, schedule, self.quality, self.tolerated, old_gap)):
            return None
        gaps = np.abs(block.evidence_gaps)
        if np.any((gaps > thresholds.PROMISE) != (abs(self.twins.evidence_gap) > thresholds.PROMISE)):
            return None  # the warning would change
        errors = self.inherited.error + np.maximum(gaps, self.unresolved)
        columns = self.columns([block.moments], block.log_evidences, errors)
        final = self.having(block.twins, schedule.steps.take(np.arange(len(gaps))), block.length)
        snapshots = [LatticeSnapshots(self.twins.fine.lattice, block.masses())] if keep else []
        return Scan(columns, final, snapshots=snapshots)

    @quiet
    def smooth_over_moves(self, steps: Steps) -> Sequence["MovingGrid"]:
        """Each row's density is smoothed, and its log evidence is as filtered."""
        grid, rows, deeper = self, [list(steps.own_on(row)) for row in range(len(steps))], self.quality.deeper
        evidences: list[float] = []
        while (done := len(evidences)) < len(rows):
            scan = grid.scan(steps.take(slice(done, done + thresholds.SMOOTHING_STRIDE))) or Scan.of_row(
                grid, steps, done
            )
            evidences += scan.columns["log_evidence"].tolist()
            grid, deeper = scan.final, max(deeper, scan.final.quality.deeper)
        quality = attrs.evolve(grid.quality, deeper=deeper)
        for deeper, finer in thresholds.SMOOTHING_TRIES:
            better = attrs.evolve(quality, deeper=quality.deeper * deeper, finer=quality.finer * finer)
            start = self.twins.at(better)
            fine, coarse = smoothed(start.fine, rows, better), smoothed(start.coarse, rows, better.coarse)
            each_row = [Twins(*each, grid.twins.evidence_gap) for each in zip(fine, coarse, evidences, strict=True)]
            if grid.warning or all(twins.disagreement <= thresholds.SUSPECT for twins in each_row):
                break
        return [attrs.evolve(grid, twins=twins, checkpoints=(Checkpoint(twins),)) for twins in each_row]

    def record(self) -> Record:
        masses = self.twins.fine.masses
        return {
            "axes": [_axis_record(axis) for axis in masses.lattice.axes],
            "log_masses": masses.log_mass,
            "log_evidence": self.log_evidence,
            "error": self.error,
            "warning": self.warning,
        }

    @classmethod
    @quiet
    def from_record(cls, record: Record) -> "MovingGrid":
        """The coarse twin keeps only its own shallower cells, so a reading beyond the record's makes the two differ."""
        lattice, quality = Lattice(tuple(map(_recorded_axis, record["axes"]))), Quality(len(record["axes"]))
        logs = np.array(record["log_masses"])
        faces = max(np.take(logs, end, axis).max() for axis in range(logs.ndim) for end in (0, -1))
        fine = PointMassFilter.of(Masses(lattice, logs, min(quality.depth, float(logs.max() - faces))))
        twins = Twins(fine, fine.coarsened(quality.coarse), record["log_evidence"])
        return cls(twins, quality, (Checkpoint(twins),), inherited=Inherited(record["error"], record["warning"]))


def _axis_record(axis: Axis) -> Record:
    support = {"unknown": axis.name, "low": axis.transform.low, "high": axis.transform.high}
    bend = {"centre": axis.bend.centre, "scale": axis.bend.scale} if axis.bend else {}
    return {**support, **bend, "start": axis.start, "step": axis.step, "count": axis.size}


def _recorded_axis(record: Record) -> Axis:
    transform = Transform(record["unknown"], record["low"], record["high"])
    bend = Bend(record["centre"], record["scale"]) if "centre" in record else None
    return Axis(transform, record["start"], record["step"], int(record["count"]), bend)
