"""`UpperBound` and `LowerBound`: a tail probability of the belief becomes the prior of a new grid."""

import math

import attrs
import numpy as np

from seqbayes.filters.grid.filter import GridFilter, Inherited, side_of
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.grid.still.target import Tail, Target
from seqbayes.numerics.lattice import Lattice
from seqbayes.transitions import Move


def after_bound(grid: GridFilter, move: Move) -> StillGrid:
    """The new prior is improper if the support has no end on the side to which the unknown may have gone."""
    masses, (support,), side = grid.proper_masses("move"), grid.support, side_of(move, grid.unknowns)
    ends = support.bounded[::side]
    proper = ends[0] and (ends[1] or masses.orders.get(support.name) != 0)
    cells = np.searchsorted(np.cumsum(masses.mass), [0.16, 0.5, 0.84]) + np.array([-0.5, 0.0, 0.5])
    low, centre, high = support.coordinate(masses.lattice.values([cells])[support.name]).tolist()
    width = 1.0 if any(support.bounded) or not math.isfinite(high - low) else (high - low) / 2
    chart = Lattice.chart(masses.lattice.transforms)
    tail = Tail.of(masses.lattice, lambda u: grid.log_mass(chart, [u]), side, proper=proper)
    still = StillGrid.start(Target((support,), (tail,), ((centre, width),)), grid.log_evidence)
    return attrs.evolve(still, inherited=Inherited(grid.error, grid.warning or still.inherited.warning))
