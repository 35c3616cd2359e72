"""Look back: each row's belief given all the rows.

That is the filtered density times a message, the likelihood of all later rows as a function of the state. The message
is passed backward on the cells of the smoothed density, since only there does it matter. Both tracks do this.
"""

import functools
from collections.abc import Sequence

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.errors import ModelError
from seqbayes.filters.grid.moving.draws import Stage
from seqbayes.filters.grid.moving.filter import SUSPECT, Chapter, Moving, Step, steps_on
from seqbayes.filters.grid.moving.pair import Pair
from seqbayes.filters.grid.moving.placing import Quality, place
from seqbayes.filters.grid.moving.sheet import Box, Sheet, points_of
from seqbayes.filters.grid.moving.stages import stages_of
from seqbayes.filters.grid.moving.track import Exact, Track, log_likelihood
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Move

_STRIDE = 200  # rows filtered at once: too few for the depth that an outlier called for to be let go unseen


@quiet
def smooth(start: Moving | Exact, steps: Steps) -> Sequence[Moving]:
    """An engine for each row. Its density is smoothed; its log evidence is as filtered."""
    first = engine = start if isinstance(start, Moving) else Moving.start(start)
    rows = [list(steps_on(steps, row)) for row in range(len(steps))]
    evidences: list[float] = []
    deeper = engine.quality.deeper
    while len(evidences) < len(rows):
        if scanned := engine.scan(steps.take(slice(len(evidences), len(evidences) + _STRIDE))):
            columns, engine = scanned
            evidences += columns["log_evidence"].tolist()
        else:
            engine = functools.reduce(Moving.after, rows[len(evidences)], engine)
            evidences.append(engine.log_evidence)
        deeper = max(deeper, engine.quality.deeper)
    quality = attrs.evolve(engine.quality, deeper=deeper)
    for deeper, finer in (1, 1), (2, 1.5), (4, 2.2):
        better = attrs.evolve(quality, deeper=quality.deeper * deeper, finer=quality.finer * finer)
        opening = first.pair.at(better)
        mains = _smoothed(opening.main, rows, first.pair.unknowns, better)
        twins = _smoothed(opening.twin, rows, first.pair.unknowns, better.twin)
        pairs = [Pair(*each, engine.pair.drift) for each in zip(mains, twins, evidences, strict=True)]
        if engine.warning or all(pair.disagreement <= SUSPECT for pair in pairs):
            break
    return [attrs.evolve(engine, pair=pair, chapters=(Chapter(pair),)) for pair in pairs]


def _smoothed(track: Track, rows: list[list[Step]], unknowns: tuple[str, ...], quality: Quality) -> list[Track]:
    trail: list[list[tuple[Track, Stage] | Likelihood]] = []
    for row in rows:
        trail.append([])
        for step in row:
            if isinstance(step, Move):
                for stage in stages_of(step, unknowns):
                    trail[-1].append((track, stage))
                    track = track.moved(stage, quality)
            else:
                trail[-1].append(step)
                track, _ = track.updated(step, quality)
    sheet, flaw, smoothed = track.sheet, track.flaw, []
    message = np.zeros(sheet.log_mass.shape)
    while trail:
        smoothed.append(Track(sheet, sheet, flaw=flaw))
        entries = trail.pop()
        for entry in reversed(entries) if trail else ():
            if isinstance(entry, Likelihood):
                message = message + log_likelihood(entry, points_of(sheet.box))
            else:
                sheet, message, resolved = _step_back(*entry, sheet, message, quality)
                flaw = flaw if resolved else 1.0
    return smoothed[::-1]


def _step_back(track: Track, stage: Stage, later: Sheet, message: Array, quality: Quality) -> tuple[Sheet, Array, bool]:
    messages: dict[Box, Array] = {}

    def log_mass_on(box: Box) -> Array:
        messages[box] = stage.backward(message, later, box, quality)
        return np.asarray(track.log_mass_on(box) + messages[box])

    # No reading is still to come, so the smoothed density needs no more than the usual depth.
    usual = attrs.evolve(quality, deeper=min(quality.deeper, quality.share**2))
    if (placed := place(log_mass_on, track.sheet.box, track.sheet.depth, usual)) is None:
        raise ModelError("the grid lost the state while looking back. Smooth with a Gaussian belief, or do not smooth.")
    return placed.sheet, messages[placed.sheet.box] - placed.log_total, placed.resolved
