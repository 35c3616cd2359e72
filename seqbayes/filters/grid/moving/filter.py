"""A pair of tracks, with enough of the recent past to take it again more carefully."""

import functools
import math
from collections.abc import Iterator

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.errors import ImpossibleObservationError, SeqbayesError
from seqbayes.filters.grid.moving.pair import Pair
from seqbayes.filters.grid.moving.placing import MOST_CELLS, Quality
from seqbayes.filters.grid.moving.scanning import glide
from seqbayes.filters.grid.moving.sheet import cells_in
from seqbayes.filters.grid.moving.track import Exact, Track
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Likelihood
from seqbayes.numerics.lattice import Axis, Masses
from seqbayes.transitions import Move

PROMISE = 1e-4
"""In nats of log evidence, and in sds."""

SUSPECT = PROMISE / 5
"""A doubt that is worth a replay."""

ALARMING = PROMISE / 2
"""A doubt that is worth a warning. Where cells converge slowly, the tracks differ by less than either is off."""

_CHAPTER = 400  # moves and updates; two chapters are kept, so a replay reaches back 200 to 400 rows
_PREFACE = 24  # moves and updates, after which most cells that the prior needed can go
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
                yield from (step for row in range(len(entry)) for step in steps_on(entry, row))
            else:
                yield entry


def steps_on(steps: Steps, row: int) -> Iterator[Step]:
    """What happens on one row."""
    yield from (move.row(row) for move in steps.moves if move.dt[row] and move.transitions)
    yield from (seen for each in steps.likelihoods if not (seen := each.take(np.array([row]))).is_empty)


@attrs.frozen(eq=False)
class Moving:
    pair: Pair
    quality: Quality
    chapters: tuple[Chapter, ...]
    unsettled: float = 0.0
    """The worst doubt that no replay could clear. It is in the log evidence for good."""
    earlier_error: float = 0.0
    earlier_warning: str | None = None

    @classmethod
    @quiet
    def start(cls, still: Exact) -> "Moving":
        quality = Quality(len(still.masses.lattice.axes))
        pair = Pair(Track.start(still, quality), Track.start(still, quality.twin), still.log_evidence)
        return cls(pair, quality, (Chapter(pair),), 0.0, still.error, still.warning)

    @functools.cached_property
    def masses(self) -> Masses:
        return self.pair.main.sheet.as_masses(_QUERY_DEPTH)

    @property
    def support(self) -> tuple[Axis, ...]:
        """The values that each unknown can take. They follow the moves: a walk leaves its prior's bounds behind."""
        return tuple(ruler.support for ruler in self.pair.main.sheet.box)

    @property
    def log_evidence(self) -> float:
        return self.pair.log_evidence

    @property
    def error(self) -> float:
        return self.earlier_error + max(abs(self.pair.drift), self.unsettled)

    @property
    @quiet
    def warning(self) -> str | None:
        if max(self.unsettled, self.pair.disagreement, self.pair.main.flaw, abs(self.pair.drift) / 2) <= ALARMING:
            return self.earlier_warning
        capped = self.pair.main.flaw == 1
        return self.earlier_warning or (CAPPED.format(cells=MOST_CELLS[self.quality.unknowns - 1]) if capped else DOUBT)

    @quiet
    def summary(self) -> dict[str, float]:
        columns: dict[str, float] = {}
        for name, (mean, sd) in zip(self.pair.unknowns, self.pair.main.sheet.moments, strict=True):
            columns |= {f"{name}_mean": float(mean), f"{name}_sd": float(sd)}
        return columns | {"log_evidence": self.log_evidence, "error": self.error}

    def predict(self, move: Move) -> "Moving":
        return self.after(move)

    def update(self, likelihood: Likelihood) -> "Moving":
        return self.after(likelihood)

    @quiet
    def after(self, step: Step) -> "Moving":
        engine = self._with_room()
        try:
            pair = engine.pair.after(step, engine.quality)
        except ImpossibleObservationError:  # it may only lie deeper than the cells reach
            engine = engine._replayed(engine.quality.deepened(2))
            pair = engine.pair.after(step, engine.quality)
        engine = engine._having(pair, step)
        if engine._doubt <= engine._tolerated:
            return engine
        if isinstance(step, Move) and pair.twin.sheet.depth < engine.quality.twin.depth and pair.main.flaw <= SUSPECT:
            return engine  # tails too long to hold: the warning lasts until a reading shortens them
        return engine._settled()

    def _having(self, pair: Pair, entry: Step | Steps, length: int = 1) -> "Moving":
        chapters = (*self.chapters[:-1], self.chapters[-1].adding(entry, length))
        return Moving(pair, self.quality, chapters, self.unsettled, self.earlier_error, self.earlier_warning)

    @property
    def _is_young(self) -> bool:
        return len(self.chapters) == 1

    def _with_room(self) -> "Moving":
        """When a chapter is full, let go of the one before. After two quiet ones, ease back toward the usual depth."""
        if (length := self.chapters[-1].length) < _CHAPTER:
            return attrs.evolve(self, pair=self.pair.cropped()) if length == _PREFACE and self._is_young else self
        quality, pair = self.quality, self.pair.cropped()
        if not any(chapter.troubled for chapter in self.chapters):
            quality = quality.deepened(-1)
        return attrs.evolve(self, pair=pair, quality=quality, chapters=(self.chapters[-1], Chapter(pair)))

    @property
    def _discord(self) -> float:
        """How far apart the tracks are, as far as a replay might mend it."""
        return max(self.pair.disagreement, abs(self.pair.drift - self.chapters[0].opening.drift))

    @property
    def _doubt(self) -> float:
        return max(self._discord, self.pair.main.flaw, self.pair.revival)

    @property
    def _tolerated(self) -> float:
        return math.inf if self.unsettled > ALARMING else min(max(SUSPECT, 2 * self.unsettled), ALARMING)

    def _settled(self) -> "Moving":
        """Replay on deeper or finer cells, for as long as either helps."""
        best = latest = self
        while latest._doubt > SUSPECT and (better := latest._bettered()):
            latest = better
            best = latest if latest._doubt <= best._doubt or best._doubt > _GROSS else best
        if best._doubt > _GROSS:  # nothing helped, so do not go on paying for it
            best = attrs.evolve(best, quality=self.quality)
        return attrs.evolve(best, unsettled=max(self.unsettled, best._doubt if best._doubt > SUSPECT else 0.0))

    def _bettered(self) -> "Moving | None":
        """A peak that came up from far down needs depth, and the doubt may not shrink at all until there is enough."""
        quality, pair, trials = self.quality, self.pair, []
        from_below = pair.main.lift > quality.twin.depth / 2 or pair.revival > SUSPECT
        candidates = [quality.deepened(), quality.refined()][:: 1 if from_below or quality.finer > 1 else -1]
        if quality.unknowns > 1:  # a lack of depth can hide behind coarse cells, and the reverse
            candidates.append(quality.deepened().refined())
        for candidate in dict.fromkeys(candidates):
            if candidate == quality or self._is_capped:
                continue
            trial = self._replayed(candidate)
            deepened = trial.pair.main.sheet.depth > 1.5 * pair.main.sheet.depth and trial.pair.main.flaw < 1
            converging = trial._discord < self._discord / 4 and self._discord > SUSPECT
            if converging or trial._doubt < self._doubt / 4 or (from_below and deepened):
                return trial
            trials.append(trial)
        return min((t for t in trials if t._doubt < self._doubt / 1.5), key=lambda t: t._doubt, default=None)

    @property
    def _is_capped(self) -> bool:
        """Whether a replay would be both dear and hopeless."""
        return cells_in(self.pair.main.sheet.box) > self.quality.most_cells / 4

    def _replayed(self, quality: Quality) -> "Moving":
        pair, chapters = self.chapters[0].opening.at(quality), []
        for chapter in self.chapters:
            chapters.append(attrs.evolve(chapter, opening=pair, troubled=True))
            for step in chapter.steps():
                pair = pair.after(step, quality)
        return attrs.evolve(self, pair=pair, quality=quality, chapters=tuple(chapters))

    @quiet
    def scan(self, steps: Steps) -> tuple[dict[str, Array], "Moving"] | None:
        """Glide over the rows on which the cells can stay as they are, and take the others one by one."""
        if self.quality.unknowns > 1:
            return None
        engine, warning, row, stride, misses = self, self.warning, 0, 16, 0
        parts: list[dict[str, Array]] = []
        while row < len(steps):
            due = misses % 64 in (0, 1, 2, 4, 8, 16, 32)  # where gliding keeps failing, it is tried more seldom
            try:
                glided = engine._with_room()._glided(steps.take(slice(row, row + stride))) if due else None
            except SeqbayesError:
                glided = None
            try:
                columns, later = glided or engine._stepped(steps, row)
            except SeqbayesError:
                break
            if parts and later.warning != warning:
                break
            taken = len(columns["error"])
            stride, misses = max(16, 2 * taken, stride * 3 // 4), 0 if glided else misses + 1
            engine, warning, row = later, later.warning, row + taken
            parts.append(columns)
        return ({name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, engine) if parts else None

    def _stepped(self, steps: Steps, row: int) -> tuple[dict[str, Array], "Moving"]:
        engine = self
        for step in steps_on(steps, row):
            if isinstance(step, Likelihood):
                step.refuse_impossible()
            engine = engine.after(step)
        return {name: np.array([value]) for name, value in engine.summary().items()}, engine

    def _glided(self, steps: Steps) -> tuple[dict[str, Array], "Moving"] | None:
        opening, length = self.chapters[0].opening, self.chapters[-1].length
        room = (_PREFACE if self._is_young and length < _PREFACE else _CHAPTER) - length
        if not (run := glide(self.pair, steps, self.quality, room, self._tolerated, opening.drift)):
            return None
        (name,), error = self.pair.unknowns, self.earlier_error + np.maximum(np.abs(run.drifts), self.unsettled)
        if np.any((np.abs(run.drifts) > PROMISE) != (abs(self.pair.drift) > PROMISE)):  # the warning would change
            return None
        columns = {f"{name}_mean": run.means, f"{name}_sd": run.sds, "log_evidence": run.log_evidences, "error": error}
        return columns, self._having(run.pair, steps.take(np.arange(len(error))), run.length)
