"""Which integrals are infinite: those whose tail is still heavy at the farthest that a lattice may reach.

If that is the mass, the posterior is improper. If it is a moment, the error estimate stops asking for it. Either way
the heaviest point out there is kept as a probe, so that the verdict is looked at again once a row has lowered it.
"""

import numpy as np

from seqbayes.arrays import Array, log_sum_exp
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
        self.orders = [2] * (size + (target.history.inner.shape[0] if target.history.inner else 0))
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
            self._watch(far, _on_faces(far_logs, faces))
            return
        for k, z in enumerate(self._distances(estimator, estimate, far)):
            while self.orders[k] and _on_faces(far_logs + self.orders[k] * np.log(z), faces).max() > 0:
                self._give_up(k, far, _on_faces(far_logs, faces), z)

    def judge(self, estimator: ErrorEstimator, logs: Array, estimate: Estimate, heavy: Array) -> bool:
        """Judge by a lattice's heavy faces at the limits, as along a thin ridge. Says whether a verdict is new."""
        if heavy[..., 0].any() and not self.target.proper:
            self.improper = True
            self._watch(estimator.lattice, _on_faces(logs, heavy[..., 0]))
            return True
        before = list(self.orders)
        for k in (k for k, order in enumerate(before) if order and heavy[..., 1 + k].any()):
            z, tail = self._distances(estimator, estimate, estimator.lattice)[k], _on_faces(logs, heavy[..., 1 + k])
            # The estimate gives every cell a least mass, which alone can make a face heavy if it is far enough out.
            if tail.max() > logs.max() + thresholds.EMPTY_FACE:
                self._give_up(k, estimator.lattice, tail, z)
        return self.orders != before

    def judge_inner(self, estimator: ErrorEstimator, logs: Array, estimate: Estimate) -> bool:
        """Judge by the cells where an inner unknown is past the limit, as its filter overflows short of a face."""
        lattice, before = estimator.lattice, list(self.orders)
        if (inner := self.target.history.inner_moments(lattice.points)) is None:
            return False
        for k, is_far in enumerate(np.hypot(*inner) > thresholds.FARTHEST, lattice.ndim):
            if self.orders[k] and is_far.any():
                z = self._distances(estimator, estimate, lattice)[k]
                terms = logs + self.orders[k] * np.log(z)
                if terms[is_far].max() > log_sum_exp(terms) + np.log(thresholds.FACE_LIMIT):
                    self._give_up(k, lattice, np.where(is_far, logs, -np.inf), z)
        return self.orders != before

    def _distances(self, estimator: ErrorEstimator, estimate: Estimate, lattice: Lattice) -> list[Array]:
        return estimator.distances(estimate, lattice.points.values(), self.target.history.inner_moments(lattice.points))

    def _give_up(self, k: int, lattice: Lattice, tail: Array, z: Array) -> None:
        self._watch(lattice, tail + self.orders[k] * np.log(z))
        self.orders[k] -= 1

    def _watch(self, lattice: Lattice, tail: Array) -> None:
        self.tail_points = np.hstack([self.tail_points, lattice.values_at(heaviest(tail))])


def _on_faces(logs: Array, faces: Array) -> Array:
    """The log masses on these ends of these axes, and nothing elsewhere."""
    mask = np.zeros(logs.shape, bool)
    for axis, side in zip(*np.nonzero(faces), strict=True):
        mask[along(axis, -side)] = True
    return np.where(mask, logs, -np.inf)
