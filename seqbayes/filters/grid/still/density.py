"""A still grid's density, for queries. It can be evaluated anywhere, so it can place a lattice for a rare event.

That lattice is placed for the posterior times a likelihood that leans toward the event: each comparison becomes a
normal cdf of its margin. Those are made steeper until the event holds a fair share of the mass.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, log_sum_exp, quiet
from seqbayes.expr import Expr, Scope, evaluate_numbers
from seqbayes.filters.grid.still import thresholds
from seqbayes.filters.grid.still.error import ErrorEstimator
from seqbayes.filters.grid.still.layout import curvature
from seqbayes.filters.grid.still.placing import Impossible, Search
from seqbayes.filters.grid.still.target import Target
from seqbayes.likelihoods import Likelihood, shape_of
from seqbayes.marginals.conditions import joined, margins_of
from seqbayes.marginals.densities import LatticeDensity
from seqbayes.numerics.lattice import Masses


@attrs.frozen(eq=False)
class Tilt(Likelihood):
    event: Expr
    margins: list[Expr]
    scales: Array
    level: bool = False
    """Whether it is exactly 1 throughout the event. Otherwise it is smooth, as placing needs, and at least a half."""

    def check(self, unknowns: tuple[str, ...]) -> None:
        return

    @quiet
    def log_rows(self, at: Scope) -> Array:
        scores = (evaluate_numbers(each, at) / scale for each, scale in zip(self.margins, self.scales, strict=True))
        logs = (-np.square(np.minimum(z, 0)) / 2 if self.level else special.log_ndtr(z) for z in scores)
        either = np.maximum if self.level else np.logaddexp
        total = joined(self.event, (np.fmax(each, -np.inf) for each in logs), np.add, either)
        return np.broadcast_to(total, (1, *shape_of(at)))

    @quiet
    def steeper(self, density: LatticeDensity) -> "Tilt":
        """Each comparison that mostly fails under this density gets a scale well under its typical shortfall."""
        scales = []
        for margin, scale in zip(self.margins, self.scales, strict=True):
            values = np.broadcast_to(evaluate_numbers(margin, density.points), density.mass.shape)
            weights = np.where(np.isfinite(values), density.mass, 0.0)
            weights = weights * special.ndtr(values / scale) if scale < np.inf else weights
            low, middle, high = _quartiles(np.nan_to_num(values), np.nan_to_num(weights))
            wanted = thresholds.TILT_SHARE * -middle
            if scale == np.inf:
                scales.append(max(wanted, (high - low) / 2) or 1.0)
            else:
                scales.append(scale if high > 0 else np.clip(wanted, scale / thresholds.ZOOM, scale / 2))
        return attrs.evolve(self, scales=np.array(scales))


def _quartiles(values: Array, weights: Array) -> Array:
    kept = weights >= 1e-6 * weights.max()
    values, weights = values[kept], weights[kept] + 1e-300
    return np.asarray(np.quantile(values, [0.25, 0.5, 0.75], weights=weights, method="inverted_cdf"))


class StillDensity(LatticeDensity):
    """Between the cells it is interpolated, unless that fits badly: then it is `exact`."""

    is_focused = False
    """Whether its lattice was placed for an event."""

    def __init__(
        self, masses: Masses, target: Target, estimator: ErrorEstimator, logs: Array, log_total: float
    ) -> None:
        """`logs` are of the cells and then the probes, and `log_total` has been taken off them."""
        super().__init__(masses)
        self.target, self.estimator, self.logs, self.log_total = target, estimator, logs, log_total

    @functools.cached_property
    def exact(self) -> bool:
        return self.is_focused or float(np.vdot(self.mass, self.misfit)) > thresholds.MOST_MISFIT

    @functools.cached_property
    @quiet
    def live(self) -> Array:
        """A thin ridge may leap many cells from one slice to the next. A sum can bear that, but lines must follow it.

        Between the cells, a parabola can peak an eighth of its second difference above them. This allows twice that.
        """
        logs = self.masses.log_mass
        bends = (curvature(logs, axis) for axis in range(logs.ndim))
        return np.asarray(logs + sum(np.where(is_top, bent / 4, 0.0) for bent, is_top in bends) > np.log(self.floor))

    def log_density(self, index: Sequence[Numbers]) -> Array:
        if not self.exact:
            return super().log_density(index)
        return np.asarray(np.fmax(self.target.log_mass(self.masses.lattice, index), -np.inf) - self.log_total)

    @functools.cached_property
    def _strays(self) -> tuple[Scope, Array]:
        """The probes that lie off the lattice, and their masses."""
        lattice, probes = self.masses.lattice, self.estimator.probes
        off = np.isfinite(probes.ceilings)
        return dict(zip(lattice.names, probes.values[:, off], strict=True)), np.exp(self.logs[lattice.size :][off])

    def lacks(self, chance: Callable[[Scope], Numbers], enough: float) -> float:
        points, masses = self._strays
        far = float(np.nansum(masses * chance(points))) if masses.sum() > enough / 4 else float(masses.sum())
        # Lines can step over a ridge that is too thin to interpolate, unless the lattice was placed for their event.
        between = 0.0 if self.is_focused else float(np.nansum(self.mass * self.misfit * chance(self.points)))
        return super().lacks(chance, enough / 4) + far + between

    def _placed(self, likelihood: Likelihood, near: "StillDensity") -> "StillDensity | None":
        """The posterior times a likelihood, from a search that starts at another lattice. None if that fails."""
        target, lattice = self.target.given(likelihood).folded(), near.masses.lattice
        rivals = self.estimator.probes.values[:, : self.estimator.probes.rivals]
        estimator, logs, warning = Search(target, 0, (near.estimator, target.log_mass(lattice)), rivals).run()
        if warning and not estimator.estimate(logs[None]).error[0] < thresholds.TAIL_ERROR:
            return None
        return self._of(target, estimator, logs)

    @classmethod
    def _of(cls, target: Target, estimator: ErrorEstimator, logs: Array) -> "StillDensity":
        lattice = estimator.lattice
        logs = logs - (log_total := float(log_sum_exp(logs[: lattice.size])))
        return cls(Masses(lattice, logs[: lattice.size].reshape(lattice.shape)), target, estimator, logs, log_total)

    @quiet
    def evidence(self, likelihood: Likelihood) -> float | None:
        try:
            placed = self._placed(likelihood, self)
        except Impossible:
            return 0.0
        return None if placed is None else float(np.exp(placed.log_total - self.log_total))

    def focused_on(self, event: Expr) -> Iterator[tuple[LatticeDensity | None, float]]:
        margins = list(margins_of(event))
        if None in margins:
            return
        tilt, placed = Tilt(event, list(filter(None, margins)), np.full(len(margins), np.inf)), self
        share = 0.0
        for _ in range(thresholds.MOST_TILTS):
            before, tilt = tilt.scales, tilt.steeper(placed)
            if np.array_equal(before, tilt.scales):
                if share > thresholds.FAIR_SHARE:
                    return
                tilt = attrs.evolve(tilt, scales=before / 2)  # each comparison holds often, but not yet all together
            with np.errstate(all="ignore"):
                if (later := self._placed(tilt, placed)) is None:
                    return
                placed, level, points = later, attrs.evolve(tilt, level=True), later.estimator.points
                logs = np.fmax(placed.logs - tilt.log_value(points) + level.log_value(points), -np.inf)
            focused = self._of(self.target.given(level).folded(), placed.estimator, logs + placed.log_total)
            focused.is_focused, focused.floor = True, thresholds.TAIL_FLOOR * focused.mass.max()
            share = np.nansum(focused.mass * evaluate_numbers(event, focused.points))
            yield focused if share > thresholds.FAIR_SHARE else None, np.exp(focused.log_total - self.log_total)
