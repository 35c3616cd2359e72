"""A ridge that is straight in the unknowns, as where only a sum is seen, is curved in their logs or probits.

No shear can follow it there. So its transforms get a knee, about as long as the ridge is wide: they are even up to that
distance from a bound, which leaves only the ridge's two ends curved.
"""

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.filters.grid.still.layout import Spacing, Thrift, build, grown, thinned
from seqbayes.numerics.lattice import Lattice, lower_inverse

_THIN = 10.0  # a ridge is worth straightening if it is this many times longer than wide
_GAIN = 1.5  # and if that makes it this many times thinner, or its knee is this many times too long
_MOST_KNEES = 1e8  # between two bounds; with more, the coordinate beside a bound would lose too many digits
_STEP = 0.45  # in sds across the ridge, which is fine enough with some rows to spare


def straightened(lattice: Lattice, logs: Array, thrift: Thrift, most: int) -> Lattice | None:
    """A first lattice on transforms with new knees, if they would help."""
    index = np.nonzero(grown(logs > logs.max() - thrift.depth) & (logs > -np.inf))
    values, weights = lattice.values_at(index), np.exp(logs[index] - logs.max())
    sds, across = _widths(values, weights)
    long, wide = _widths(np.array(lattice.coordinates(index)), weights)
    transforms = list(lattice.transforms)
    for k, transform in enumerate(transforms):
        better = (
            transform.softness > _GAIN * across[k]
            if transform.softness
            else sds[k] / across[k] > _GAIN * long[k] / wide[k]
        )
        fits = (
            transform.high - transform.low < _MOST_KNEES * across[k]
            if all(transform.bounded)
            else any(transform.bounded)
        )
        if better and fits and sds[k] > _THIN * across[k] > 0 and not transform.within:
            transforms[k] = attrs.evolve(transform, softness=float(across[k]))
    if tuple(transforms) == lattice.transforms:
        return None
    u = Lattice.chart(transforms).index_of(values)
    finite = np.isfinite(u).all(axis=0)
    root = np.linalg.cholesky(np.cov(u[:, finite], aweights=weights[finite], ddof=0))
    shear = root / np.diag(root)
    places = lower_inverse(shear) @ u[:, finite]
    steps = _STEP * np.minimum(np.diag(root), [1 if transform.softness else np.inf for transform in transforms])
    sides = zip(places.min(axis=1).tolist(), places.max(axis=1).tolist(), steps.tolist(), strict=True)
    spacings = [Spacing(low, high, max(thrift.fewest, (high - low) / step)) for low, high, step in sides]
    return build(transforms, thinned(spacings, most, thrift.fewest), shear)


def _widths(rows: Array, weights: Array) -> tuple[Array, Array]:
    """The sd of each row, and what is left of it by a linear fit to the others."""
    cov = np.atleast_2d(np.cov(rows, aweights=weights, ddof=0))
    sds = np.sqrt(np.diag(cov))
    correlation = cov / sds / sds[:, None]
    if not np.linalg.det(correlation) > 1e-12:  # lost to rounding
        return sds, sds
    return sds, sds / np.sqrt(np.diag(np.linalg.inv(correlation)))
