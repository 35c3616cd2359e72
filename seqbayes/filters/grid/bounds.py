"""`UpperBound` and `LowerBound`: a tail probability of the belief becomes the prior of a new grid."""

import math
from collections.abc import Callable

import numpy as np

from seqbayes.arrays import Array
from seqbayes.errors import ModelError
from seqbayes.filters.grid.still.tail import Tail
from seqbayes.filters.grid.still.target import Target
from seqbayes.numerics.lattice import Axis, Masses
from seqbayes.transitions import LowerBound, Move, UpperBound


def side_of(move: Move, unknowns: tuple[str, ...]) -> int:
    """1 for an upper bound, -1 for a lower one, and 0 for any other move."""
    for name, step in move.transitions.items():
        if isinstance(step, UpperBound | LowerBound):
            if len(unknowns) > 1:
                raise ModelError(
                    f"{step} needs a belief about one unknown, since a bound on {name} does not say what becomes of "
                    f"its link to the others. Give the new {name} a distribution, such as Uniform(low=0, high={name})."
                )
            return 1 if isinstance(step, UpperBound) else -1
    return 0


def bounded(masses: Masses, log_density: Callable[[Array], Array], support: Axis, side: int) -> Target:
    """The new prior. It is improper if the support has no end on the side to which the unknown may have gone.

    `log_density` is that of the old belief, in the coordinate of its lattice.
    """
    ends = support.bounded[::side]
    proper = ends[0] and (ends[1] or masses.orders.get(support.name) != 0)
    cells = np.searchsorted(np.cumsum(masses.mass), [0.16, 0.5, 0.84]) + np.array([-0.5, 0.0, 0.5])
    low, centre, high = support.coordinate(masses.lattice.values([cells])[support.name]).tolist()
    width = 1.0 if any(support.bounded) or not math.isfinite(high - low) else (high - low) / 2
    tail = Tail.of(masses.lattice, log_density, side, proper=proper)
    return Target((support,), (tail,), ((centre, width),))
