"""Which integrals are infinite: those whose tail is still heavy at the farthest that a lattice may reach.

If that is the mass, the posterior is improper. If it is a moment, the error estimate stops asking for it. Either way
the heaviest point out there is kept as a probe, so that the verdict is looked at again once a row has lowered it.
"""

import numpy as np

from seqbayes.arrays import Array
from seqbayes.filters.grid.still import thresholds
from seqbayes.filters.grid.still.error import ErrorEstimator, Estimate, along
from seqbayes.filters.grid.still.layout import Spacing, build
from seqbayes.filters.grid.still.probes import heaviest
from seqbayes.filters.grid.still.target import Target
from seqbayes.numerics.lattice import Lattice


class DivergenceTest:
    """The verdicts of one search."""

    def __init__(self, target: Target) -> None:
        self.target, size = target, len(target.support)
        self.improper, self.looked_far = False, False
        self.orders = [2] * (size + (target.inner.shape[0] if target.inner else 0))
        self.tail_points = np.zeros((size, 0))
        """The heaviest point at the far end of each tail that diverges."""

    def reached(self, lattice: Lattice) -> Array:
        """Which ends of which axes can go no further."""
        ends = np.array(lattice.offsets([np.array([0.0, count - 1]) for count in lattice.shape]))
        steps = np.array([[axis.finest_step] for axis in lattice.axes])
        ended = (lattice.origin[:, None] + ends) / self.target.limits(lattice.transforms) > 0.99
        drift = np.abs(np.tril(lattice.shear, -1) / steps).max(axis=0)
        return np.asarray(ended | (np.abs(ends) * drift[:, None] > thresholds.LONGEST_RIDGE))

    def look_far(self, estimator: ErrorEstimator, logs: Array, estimate: Estimate) -> None:
        """Judge by one coarse lattice that reaches the limits on every side."""
        self.looked_far = True
        lattice, size, top = estimator.lattice, logs.ndim, heaviest(logs)
        centres = np.array(lattice.coordinates(top))[:, 0]
        widths = 5 * (np.diag(np.array(lattice.coordinates(top + np.eye(size)))) - centres) + 1e-300
        sides = zip(self.target.limits(lattice.transforms).tolist(), centres, widths, strict=True)
        spacings = [
            Spacing(low, high, thresholds.FAR_CELLS[size], centre, width) for (low, high), centre, width in sides
        ]
        far = build(lattice.transforms, spacings)
        far_logs = np.fmax(self.target.log_mass(far), -np.inf)
        far_logs -= max(estimate.log_total[0], far_logs.max()) + thresholds.FAR_LIMITS[size]
        faces = np.ones((size, 2), bool)
        if not self.target.proper and _on_faces(far_logs, faces).max() > 0:
            self.improper = True
            self._watch(far, far_logs, faces)
            return
        for k, z in enumerate(self._distances(estimator, estimate, far)):
            while self.orders[k] and _on_faces(far_logs + self.orders[k] * np.log(z), faces).max() > 0:
                self._give_up(k, far, far_logs, z, faces)

    def judge(self, estimator: ErrorEstimator, logs: Array, estimate: Estimate, heavy: Array) -> bool:
        """Judge by a lattice's heavy faces at the limits, as along a thin ridge. Says whether a verdict is new."""
        if heavy[..., 0].any() and not self.target.proper:
            self.improper = True
            self._watch(estimator.lattice, logs, heavy[..., 0])
            return True
        lost = [k for k, order in enumerate(self.orders) if order and heavy[..., 1 + k].any()]
        for k in lost:
            z = self._distances(estimator, estimate, estimator.lattice)[k]
            self._give_up(k, estimator.lattice, logs, z, heavy[..., 1 + k])
        return bool(lost)

    def _distances(self, estimator: ErrorEstimator, estimate: Estimate, lattice: Lattice) -> list[Array]:
        return estimator.distances(estimate, lattice.points.values(), self.target.inner_moments(lattice.points))

    def _give_up(self, k: int, lattice: Lattice, logs: Array, z: Array, faces: Array) -> None:
        self._watch(lattice, logs + self.orders[k] * np.log(z), faces)
        self.orders[k] -= 1

    def _watch(self, lattice: Lattice, logs: Array, faces: Array) -> None:
        self.tail_points = np.hstack([self.tail_points, lattice.values_at(heaviest(_on_faces(logs, faces)))])


def _on_faces(logs: Array, faces: Array) -> Array:
    """The log masses on these ends of these axes, and nothing elsewhere."""
    mask = np.zeros(logs.shape, bool)
    for axis, side in zip(*np.nonzero(faces), strict=True):
        mask[along(axis, -side)] = True
    return np.where(mask, logs, -np.inf)
