"""A pair of tracks, with enough of the recent past to take it again more carefully."""

import functools
import math
from collections.abc import Generator, Iterator, Sequence

import attrs
import numpy as np

from seqbayes.arrays import quiet
from seqbayes.errors import ImpossibleObservationError, SeqbayesError
from seqbayes.filters.grid.filter import GridFilter, Inherited, side_of
from seqbayes.filters.grid.moving.pair import Pair
from seqbayes.filters.grid.moving.placing import MOST_CELLS, Quality, cropped
from seqbayes.filters.grid.moving.scanning import glide
from seqbayes.filters.grid.moving.smoothing import smoothed_tracks
from seqbayes.filters.grid.moving.track import Track
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.protocol import Declined, Reason, Record, Scan
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Likelihood
from seqbayes.numerics.lattice import Axis, Bend, Lattice, Masses, Transform
from seqbayes.transitions import Move

PROMISE = 1e-4
"""In nats of log evidence, and in sds."""

SUSPECT = PROMISE / 5
"""A doubt that is worth a replay."""

ALARMING = PROMISE / 2
"""A doubt that is worth a warning. Where cells converge slowly, the tracks differ by less than either is off."""

_CHAPTER = 400  # moves and updates; two chapters are kept, so a replay reaches back 200 to 400 rows
_PREFACE = 24  # moves and updates, after which most cells that the prior needed can go
_SMOOTHING_STRIDE = 200  # rows filtered at once: too few for the depth that an outlier called for to be let go unseen
_GROSS = 5e-3
_QUERY_DEPTH = 60.0

DOUBT = (
    "the grid could not confirm its accuracy after the state moved: the data may hold an extreme outlier or shift, or "
    "the model a sharp edge or very long tails. Check the data, allow for it with StudentT errors or a Jump, "
    "give a Jump's target the same bounds as the prior, or compare with Particle."
)
CAPPED = (
    "the grid reached its cap of {cells:,} cells and may be inaccurate. Use less vague priors, or Particle; "
    "or Gaussian, if the model is linear and normal."
)

Step = Move | Likelihood


@attrs.frozen(eq=False)
class Chapter:
    """Where the tracks stood, and what has happened since."""

    opening: Pair
    entries: tuple[Step | Steps, ...] = ()
    length: int = 0
    troubled: bool = False

    def adding(self, entry: Step | Steps, length: int = 1) -> "Chapter":
        return Chapter(self.opening, (*self.entries, entry), self.length + length, self.troubled)

    def steps(self) -> Iterator[Step]:
        for entry in self.entries:
            if isinstance(entry, Steps):
                yield from (step for row in range(len(entry)) for step in entry.own_on(row))
            else:
                yield entry


@attrs.frozen(eq=False)
class MovingGrid(GridFilter):
    form = "moving-grid"

    pair: Pair
    quality: Quality
    chapters: tuple[Chapter, ...]
    unsettled: float = 0.0
    """The worst doubt that no replay could clear. It is in the log evidence for good."""

    @classmethod
    @quiet
    def start(cls, still: StillGrid) -> "MovingGrid":
        quality = Quality(len(still.masses.lattice.axes))
        pair = Pair(Track.start(still, quality), Track.start(still, quality.twin), still.log_evidence)
        return cls(pair, quality, (Chapter(pair),), inherited=Inherited(still.error, still.warning))

    @functools.cached_property
    def masses(self) -> Masses:
        return cropped(self.pair.main.masses, _QUERY_DEPTH)

    @property
    def support(self) -> tuple[Transform, ...]:
        """They follow the moves: a walk leaves its prior's bounds behind."""
        return self.pair.main.masses.lattice.transforms

    @property
    def log_evidence(self) -> float:
        return self.pair.log_evidence

    @property
    def error(self) -> float:
        return self.inherited.error + max(abs(self.pair.drift), self.unsettled)

    @property
    @quiet
    def warning(self) -> str | None:
        if max(self.unsettled, self.pair.disagreement, self.pair.main.flaw, abs(self.pair.drift) / 2) <= ALARMING:
            return self.inherited.warning
        capped = self.pair.main.flaw == 1
        return self.inherited.warning or (
            CAPPED.format(cells=MOST_CELLS[self.quality.unknowns - 1]) if capped else DOUBT
        )

    @quiet
    def summary(self) -> dict[str, float]:
        columns: dict[str, float] = {}
        for name, (mean, sd) in zip(self.pair.unknowns, self.pair.main.masses.moments, strict=True):
            columns |= {f"{name}_mean": float(mean), f"{name}_sd": float(sd)}
        return columns | {"log_evidence": self.log_evidence, "error": self.error}

    def predict(self, move: Move) -> "MovingGrid":
        if side_of(move, self.unknowns):
            raise Declined(Reason.BOUND)
        return self._taking(move)

    def update(self, likelihood: Likelihood) -> "MovingGrid":
        return self._taking(likelihood)

    @quiet
    def _taking(self, step: Step) -> "MovingGrid":
        grid = self.with_room()
        try:
            pair = grid.pair.after(step, grid.quality)
        except ImpossibleObservationError:  # it may only lie deeper than the cells reach
            grid = grid.replayed(grid.quality.deepened(2))
            pair = grid.pair.after(step, grid.quality)
        grid = grid.having(pair, step)
        if grid.doubt <= grid.tolerated:
            return grid
        if isinstance(step, Move) and pair.twin.masses.depth < grid.quality.twin.depth and pair.main.flaw <= SUSPECT:
            return grid  # tails too long to hold: the warning lasts until a reading shortens them
        return grid.settled()

    def having(self, pair: Pair, entry: Step | Steps, length: int = 1) -> "MovingGrid":
        chapters = (*self.chapters[:-1], self.chapters[-1].adding(entry, length))
        return MovingGrid(pair, self.quality, chapters, self.unsettled, inherited=self.inherited)

    @property
    def _is_young(self) -> bool:
        return len(self.chapters) == 1

    def with_room(self) -> "MovingGrid":
        """When a chapter is full, let go of the one before. After two quiet ones, ease back toward the usual depth."""
        if (length := self.chapters[-1].length) < _CHAPTER:
            return attrs.evolve(self, pair=self.pair.cropped()) if length == _PREFACE and self._is_young else self
        quality, pair = self.quality, self.pair.cropped()
        if not any(chapter.troubled for chapter in self.chapters):
            quality = quality.deepened(-1)
        return attrs.evolve(self, pair=pair, quality=quality, chapters=(self.chapters[-1], Chapter(pair)))

    @property
    def discord(self) -> float:
        """How far apart the tracks are, as far as a replay might mend it."""
        return max(self.pair.disagreement, abs(self.pair.drift - self.chapters[0].opening.drift))

    @property
    def doubt(self) -> float:
        return max(self.discord, self.pair.main.flaw, self.pair.revival)

    @property
    def tolerated(self) -> float:
        return math.inf if self.unsettled > ALARMING else min(max(SUSPECT, 2 * self.unsettled), ALARMING)

    def settled(self) -> "MovingGrid":
        """Replay on deeper or finer cells, for as long as either helps."""
        best = latest = self
        while latest.doubt > SUSPECT and (better := latest.bettered()):
            latest = better
            best = latest if latest.doubt <= best.doubt or best.doubt > _GROSS else best
        if best.doubt > _GROSS:  # nothing helped, so do not go on paying for it
            best = attrs.evolve(best, quality=self.quality)
        return attrs.evolve(best, unsettled=max(self.unsettled, best.doubt if best.doubt > SUSPECT else 0.0))

    def bettered(self) -> "MovingGrid | None":
        """A peak that came up from far down needs depth, and the doubt may not shrink at all until there is enough."""
        quality, pair, trials = self.quality, self.pair, []
        from_below = pair.main.lift > quality.twin.depth / 2 or pair.revival > SUSPECT
        candidates = [quality.deepened(), quality.refined()][:: 1 if from_below or quality.finer > 1 else -1]
        if quality.unknowns > 1:  # a lack of depth can hide behind coarse cells, and the reverse
            candidates.append(quality.deepened().refined())
        for candidate in dict.fromkeys(candidates):
            if candidate == quality or self._is_capped:
                continue
            trial = self.replayed(candidate)
            deepened = trial.pair.main.masses.depth > 1.5 * pair.main.masses.depth and trial.pair.main.flaw < 1
            converging = trial.discord < self.discord / 4 and self.discord > SUSPECT
            if converging or trial.doubt < self.doubt / 4 or (from_below and deepened):
                return trial
            trials.append(trial)
        return min((t for t in trials if t.doubt < self.doubt / 1.5), key=lambda t: t.doubt, default=None)

    @property
    def _is_capped(self) -> bool:
        """Whether a replay would be both dear and hopeless."""
        return self.pair.main.masses.lattice.size > self.quality.most_cells / 4

    def replayed(self, quality: Quality) -> "MovingGrid":
        pair, chapters = self.chapters[0].opening.at(quality), []
        for chapter in self.chapters:
            chapters.append(attrs.evolve(chapter, opening=pair, troubled=True))
            for step in chapter.steps():
                pair = pair.after(step, quality)
        return attrs.evolve(self, pair=pair, quality=quality, chapters=tuple(chapters))

    @quiet
    def scan(self, steps: Steps) -> Scan | None:
        return Scan.joined(self._scans(steps)) if self.quality.unknowns == 1 else None

    def _scans(self, steps: Steps) -> Generator[Scan, None, None]:
        """Glide over the rows on which the cells can stay as they are, and take the others one by one."""
        grid, row, stride, misses = self, 0, 16, 0
        while row < len(steps):
            due = misses % 64 in (0, 1, 2, 4, 8, 16, 32)  # where gliding keeps failing, it is tried more seldom
            try:
                glided = grid.with_room().glided(steps.take(slice(row, row + stride))) if due else None
            except SeqbayesError:
                glided = None
            yield (scan := glided or Scan.of_row(grid, steps, row))
            stride, misses = max(16, 2 * len(scan), stride * 3 // 4), 0 if glided else misses + 1
            grid, row = scan.final, row + len(scan)

    def glided(self, steps: Steps) -> Scan | None:
        opening, length = self.chapters[0].opening, self.chapters[-1].length
        room = (_PREFACE if self._is_young and length < _PREFACE else _CHAPTER) - length
        if not (run := glide(self.pair, steps, self.quality, room, self.tolerated, opening.drift)):
            return None
        (name,), error = self.pair.unknowns, self.inherited.error + np.maximum(np.abs(run.drifts), self.unsettled)
        if np.any((np.abs(run.drifts) > PROMISE) != (abs(self.pair.drift) > PROMISE)):  # the warning would change
            return None
        columns = {f"{name}_mean": run.means, f"{name}_sd": run.sds, "log_evidence": run.log_evidences, "error": error}
        return Scan(columns, self.having(run.pair, steps.take(np.arange(len(error))), run.length))

    @quiet
    def smooth_over_moves(self, steps: Steps) -> Sequence["MovingGrid"]:
        """Each row's density is smoothed, and its log evidence is as filtered."""
        grid, rows, deeper = self, [list(steps.own_on(row)) for row in range(len(steps))], self.quality.deeper
        evidences: list[float] = []
        while (done := len(evidences)) < len(rows):
            scan = grid.scan(steps.take(slice(done, done + _SMOOTHING_STRIDE))) or Scan.of_row(grid, steps, done)
            evidences += scan.columns["log_evidence"].tolist()
            grid, deeper = scan.final, max(deeper, scan.final.quality.deeper)
        quality = attrs.evolve(grid.quality, deeper=deeper)
        for deeper, finer in (1, 1), (2, 1.5), (4, 2.2):
            better = attrs.evolve(quality, deeper=quality.deeper * deeper, finer=quality.finer * finer)
            opening = self.pair.at(better)
            mains = smoothed_tracks(opening.main, rows, self.unknowns, better)
            twins = smoothed_tracks(opening.twin, rows, self.unknowns, better.twin)
            pairs = [Pair(*each, grid.pair.drift) for each in zip(mains, twins, evidences, strict=True)]
            if grid.warning or all(pair.disagreement <= SUSPECT for pair in pairs):
                break
        return [attrs.evolve(grid, pair=pair, chapters=(Chapter(pair),)) for pair in pairs]

    def record(self) -> Record:
        masses = self.pair.main.masses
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
        """The twin keeps only its own shallower cells, so a reading that lies beyond the record's makes them differ."""
        lattice, quality = Lattice(tuple(map(_recorded_axis, record["axes"]))), Quality(len(record["axes"]))
        logs = np.array(record["log_masses"])
        faces = max(np.take(logs, end, axis).max() for axis in range(logs.ndim) for end in (0, -1))
        masses = Masses(lattice, logs, min(quality.depth, float(logs.max() - faces)))
        twin = Track(masses, masses).coarsened(quality.twin)
        pair = Pair(Track(masses, masses), twin, record["log_evidence"])
        return cls(pair, quality, (Chapter(pair),), inherited=Inherited(record["error"], record["warning"]))


def _axis_record(axis: Axis) -> Record:
    support = {"unknown": axis.name, "low": axis.transform.low, "high": axis.transform.high}
    bend = {"centre": axis.bend.centre, "scale": axis.bend.scale} if axis.bend else {}
    return {**support, **bend, "start": axis.start, "step": axis.step, "count": axis.size}


def _recorded_axis(record: Record) -> Axis:
    transform = Transform(record["unknown"], record["low"], record["high"])
    bend = Bend(record["centre"], record["scale"]) if "centre" in record else None
    return Axis(transform, record["start"], record["step"], int(record["count"]), bend)
