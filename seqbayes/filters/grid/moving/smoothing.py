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
from seqbayes.filters.grid.moving.stages import stages_of
from seqbayes.filters.grid.moving.track import Track, log_likelihood
from seqbayes.likelihoods import Likelihood
from seqbayes.numerics.lattice import Lattice, Masses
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
    masses, flaw, smoothed = track.masses, track.flaw, []
    message = np.zeros(masses.log_mass.shape)
    while trail:
        smoothed.append(Track(masses, masses, flaw=flaw))
        entries = trail.pop()
        for entry in reversed(entries) if trail else ():
            if isinstance(entry, Likelihood):
                message = message + log_likelihood(entry, masses.lattice.points)
            else:
                masses, message, resolved = _step_back(*entry, masses, message, quality)
                flaw = flaw if resolved else 1.0
    return smoothed[::-1]


def _step_back(
    track: Track, stage: Stage, later: Masses, message: Array, quality: Quality
) -> tuple[Masses, Array, bool]:
    messages: dict[Lattice, Array] = {}

    def log_mass_on(lattice: Lattice) -> Array:
        messages[lattice] = stage.backward(message, later, lattice, quality)
        return np.asarray(track.log_mass_on(lattice) + messages[lattice])

    # No reading is still to come, so the smoothed density needs no more than the usual depth.
    usual = attrs.evolve(quality, deeper=min(quality.deeper, quality.share**2))
    if (placed := place(log_mass_on, track.masses.lattice, track.masses.depth, usual)) is None:
        raise ModelError("the grid lost the state while looking back. Smooth with a Gaussian belief, or do not smooth.")
    return placed.masses, messages[placed.masses.lattice] - placed.log_total, placed.resolved
