"""Look back: each row's belief given all the rows.

That is the filtered density times a message, the likelihood of all later rows as a function of the state. The message
is passed backward on the cells of the smoothed density, since only there does it matter. Both tracks do this.
"""

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.errors import ModelError
from seqbayes.filters.grid.moving.draws import Stage
from seqbayes.filters.grid.moving.placing import Quality, place
from seqbayes.filters.grid.moving.sheet import Box, Sheet, points_of
from seqbayes.filters.grid.moving.stages import stages_of
from seqbayes.filters.grid.moving.track import Track, log_likelihood
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Move


def smoothed_tracks(
    track: Track, rows: list[list[Move | Likelihood]], unknowns: tuple[str, ...], quality: Quality
) -> list[Track]:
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
