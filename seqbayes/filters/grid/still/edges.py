"""Where a likelihood falls to zero at one value of one unknown, that value becomes a bound of the lattice.

`Uniform(low=0, high=x)` does so, and `Poisson(mean=x)` under a normal prior. Across such a cliff a sum converges
slowly; against a bound, the coordinates make it smooth again.
"""

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.filters.grid.still.layout import THRIFT, Spacing, build, grown
from seqbayes.filters.grid.still.probes import index_of, values_at
from seqbayes.filters.grid.still.target import Target
from seqbayes.numerics.lattice import Axis, Lattice

_PROBES = 16  # lines of cells on which a cliff must be at the same value
_SECTIONS = 33  # each round of the search narrows the gap by this factor
_ROUNDS = 24
_DEPTH = 25.0  # a cliff this many nats below the peak does no harm


def between_cliffs(target: Target, lattice: Lattice, logs: Array, elsewhere: Array) -> Lattice | None:
    """A first lattice on axes that end at the cliffs, if there are new ones.

    `elsewhere` holds other values at which the density is not zero.
    """
    if (axes := _cut_axes(target, lattice, logs, elsewhere)) == lattice.axes:
        return None
    thrift = THRIFT[len(axes)]
    kept = values_at(lattice, np.nonzero(grown(logs > np.nanmax(logs) - thrift.depth) & (logs > -np.inf)))
    u = np.nan_to_num(index_of(Lattice.chart(axes), kept), posinf=0, neginf=0)
    spacings = []
    for k, (low, high) in enumerate(zip(u.min(axis=1), u.max(axis=1), strict=True)):
        margin = 4.0 if axes[k] != lattice.axes[k] else (high - low) / 8 or lattice.basis[k, k]
        spacings.append(Spacing(low - margin, high + margin, thrift.fewest))
    return build(axes, np.zeros(len(axes)), np.eye(len(axes)), spacings)


def _cut_axes(target: Target, lattice: Lattice, logs: Array, elsewhere: Array) -> tuple[Axis, ...]:
    gone, axes = logs == -np.inf, list(lattice.axes)
    if not gone.any():
        return lattice.axes
    alive, matters = logs > -np.inf, logs > np.nanmax(logs) - _DEPTH
    if not (grown(gone) & matters).any():
        return lattice.axes
    living = values_at(lattice, np.nonzero(alive))
    heavy = values_at(lattice, np.nonzero(matters))
    heavy = heavy[:, np.linspace(0, heavy.shape[1] - 1, _PROBES).astype(int)]
    dead = values_at(lattice, np.nonzero(gone & grown(alive)))
    for k, axis in enumerate(lattice.axes):
        for side in -1, 1:
            last = int(np.argmax(side * living[k]))
            past = side * dead[k][side * dead[k] > side * living[k, last]]
            if axis.within or not len(past):
                continue
            probes = np.hstack([living[:, [last]], heavy])
            cliff = _search(target, probes, k, living[k, last], side * past.min())
            if cliff is not None and not np.any(side * elsewhere[k] > side * cliff):
                axes[k] = attrs.evolve(axes[k], low=cliff) if side < 0 else attrs.evolve(axes[k], high=cliff)
    return tuple(axes)


def _search(target: Target, probes: Array, k: int, inside: float, outside: float) -> float | None:
    """The value of unknown `k` at which every probe dies, if most of them live right up to it."""

    def lives(trials: Array) -> Array:
        at = {axis.name: trials[:, None] if j == k else probes[j] for j, axis in enumerate(target.support)}
        return np.asarray(target.log_density(at) > -np.inf)

    gap = inside - outside
    if lives(np.array([outside])).any():
        return None
    for _ in range(_ROUNDS):
        trials = np.linspace(inside, outside, _SECTIONS + 1)
        last = min(int(np.max(np.flatnonzero(lives(trials).any(axis=1)), initial=0)), _SECTIONS - 1)
        if (inside, outside) == (inside := trials[last], outside := trials[last + 1]):
            break
    cliff = 0.0 if abs(outside) < 1e-25 * abs(gap) else float(outside)
    return cliff if lives(np.array([inside + 1e-9 * gap])).mean() > 0.8 else None
