"""Where a likelihood falls to zero at one value of one unknown, that value becomes a bound of the lattice.

`Uniform(low=0, high=x)` does so, and `Poisson(mean=x)` under a normal prior. Across such a cliff a sum converges
slowly; against a bound, the coordinates make it smooth again.
"""

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.filters.grid.still.layout import THRIFT, Spacing, build, grown
from seqbayes.filters.grid.still.target import Target
from seqbayes.numerics.lattice import Lattice, Transform

_PROBES = 16  # lines of cells on which a cliff must be at the same value
_SECTIONS = 33  # each round of the search narrows the gap by this factor
_ROUNDS = 24
_DEPTH = 25.0  # a cliff this many nats below the peak does no harm


def between_cliffs(target: Target, lattice: Lattice, logs: Array, elsewhere: Array) -> Lattice | None:
    """A first lattice on transforms that end at the cliffs, if there are new ones.

    `elsewhere` holds other values at which the density is not zero.
    """
    if (transforms := _cut(target, lattice, logs, elsewhere)) == lattice.transforms:
        return None
    thrift = THRIFT[len(transforms)]
    kept = lattice.values_at(np.nonzero(grown(logs > np.nanmax(logs) - thrift.depth) & (logs > -np.inf)))
    u = np.nan_to_num(Lattice.chart(transforms).index_of(kept), posinf=0, neginf=0)
    spacings = []
    for k, (low, high) in enumerate(zip(u.min(axis=1), u.max(axis=1), strict=True)):
        margin = 4.0 if transforms[k] != lattice.transforms[k] else (high - low) / 8 or lattice[k].finest_step
        spacings.append(Spacing(low - margin, high + margin, thrift.fewest))
    return build(transforms, spacings)


def _cut(target: Target, lattice: Lattice, logs: Array, elsewhere: Array) -> tuple[Transform, ...]:
    gone, transforms = logs == -np.inf, list(lattice.transforms)
    if not gone.any():
        return lattice.transforms
    alive, matters = logs > -np.inf, logs > np.nanmax(logs) - _DEPTH
    if not (grown(gone) & matters).any():
        return lattice.transforms
    living = lattice.values_at(np.nonzero(alive))
    heavy = lattice.values_at(np.nonzero(matters))
    heavy = heavy[:, np.linspace(0, heavy.shape[1] - 1, _PROBES).astype(int)]
    dead = lattice.values_at(np.nonzero(gone & grown(alive)))
    for k, transform in enumerate(lattice.transforms):
        for side in -1, 1:
            last = int(np.argmax(side * living[k]))
            past = side * dead[k][side * dead[k] > side * living[k, last]]
            if transform.within or not len(past):
                continue
            probes = np.hstack([living[:, [last]], heavy])
            cliff = _search(target, probes, k, living[k, last], side * past.min())
            if cliff is not None and not np.any(side * elsewhere[k] > side * cliff):
                transforms[k] = (
                    attrs.evolve(transforms[k], low=cliff) if side < 0 else attrs.evolve(transforms[k], high=cliff)
                )
    return tuple(transforms)


def _search(target: Target, probes: Array, k: int, inside: float, outside: float) -> float | None:
    """The value of unknown `k` at which every probe dies, if most of them live right up to it."""

    def lives(trials: Array) -> Array:
        at = {transform.name: trials[:, None] if j == k else probes[j] for j, transform in enumerate(target.support)}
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
