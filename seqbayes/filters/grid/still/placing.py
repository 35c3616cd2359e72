"""Finding a lattice that holds a posterior: evaluate, estimate the error, lay out a better one, and repeat.

Every pass evaluates the priors and the whole history afresh. Nothing is interpolated, so no error builds up.
"""

import math
from typing import TypeAlias

import numpy as np

from seqbayes.arrays import Array
from seqbayes.filters.grid.filter import IMPROPER
from seqbayes.filters.grid.still import probes, thresholds
from seqbayes.filters.grid.still.divergence import DivergenceTest
from seqbayes.filters.grid.still.error import ErrorEstimator, Estimate, Probes, as_one_row
from seqbayes.filters.grid.still.layout import Refinement, budget_for, grown
from seqbayes.filters.grid.still.target import Target
from seqbayes.filters.grid.still.transforms import straightened, within_edges
from seqbayes.numerics.lattice import Axis, Lattice

CAPPED = (
    f"the grid cannot resolve this posterior within its cap of {thresholds.MOST_CELLS:,} cells. If identical "
    "readings let a scatter shrink to zero, give their distribution some noise=. If the data fix only a product or a "
    "ratio, make that an unknown of its own. Otherwise use Particle."
)
TOO_NARROW = (
    "the posterior is too narrow for floating-point numbers of its size. Subtract a typical value from the unknown "
    "and the data; or, if identical readings let a scatter shrink to zero, give their distribution some noise=."
)
TOO_FAR = "the posterior has mass beyond 1e100, where the grid ends. Use a narrower prior, or other units."

Start: TypeAlias = tuple[ErrorEstimator, Array]
"""A lattice's estimator, and the log masses of its cells."""

Placement: TypeAlias = tuple[ErrorEstimator, Array, str | None]
"""A lattice's estimator; the log masses of its cells and then of its probes, not normalised; and any warning."""


class Impossible(Exception):
    """The posterior is zero wherever it was sought."""


class Search:
    """From a start, or else from a survey of the priors. `rivals` are values worth climbing from."""

    estimator: ErrorEstimator
    estimate: Estimate
    """Both are of the lattice that the pass under way is judging."""

    def __init__(self, target: Target, rows: int, start: Start | None, rivals: Array | None) -> None:
        self.target, self.size, self.divergence = target, len(target.support), DivergenceTest(target)
        self.budget = budget_for(self.size, rows)
        self.most = min(
            thresholds.MOST_CELLS,
            thresholds.MOST_KEPT // (target.history.inner.shape[1] if target.history.inner else 1),
        )
        self.survey = probes.survey(target, thresholds.SURVEY_CELLS[self.size])
        surveyed = target.log_mass(self.survey)
        alive = np.nonzero(surveyed > -np.inf)
        self.living, self.living_logs = self.survey.values_at(alive), surveyed[alive]
        self.starts = [probes.local_maxima(self.survey, surveyed), *([] if rivals is None else [rivals])]
        self.anchors, self.anchor_steps = np.zeros((2, self.size, 0))
        """Values that the next lattice must hold, and the longest step that each will bear."""
        self.reach = np.zeros((self.size, 2))
        self.straightened = False
        self.shape_known = False
        """Whether any pass has shown the posterior's shape."""
        self.alias, self.setbacks, self.tries, self.spent = math.inf, 0, 0, 0
        self.least: float | None = None
        self.last = start[0].with_probes(Probes.none(self.size)) if start else None
        if start and start[1].max() > -np.inf:
            self.lattice, self.logs = start[0].lattice, start[1]
        else:
            self.lattice, self.logs = (self.survey, surveyed) if len(alive[0]) else self._last_resort()

    def run(self) -> Placement:
        for turn in range(thresholds.PASSES):
            early = turn < thresholds.PASSES / 2
            cut = within_edges(self.target, self.lattice, self.logs, self.living) if early else None
            self._clear_nan()
            if cut:
                self._change_transforms(cut)
            elif placement := self._pass(first=not turn):
                return placement
        self._clear_nan()
        self._measure()
        return self._placement(CAPPED)

    def _measure(self) -> None:
        last, orders, logs = self.last, tuple(self.divergence.orders), self.logs.reshape(1, -1)
        inner = as_one_row(self.target.history.inner_moments(self.lattice.points))
        # The last estimator will do while the mass is still about where its units were chosen.
        if last and last.lattice is self.lattice and last.orders == orders:
            self.estimator, self.estimate = last, last.estimate(logs, inner)
            if np.all(np.abs(self.estimate.means - last.centres) + last.scales < 4 * self.estimate.sds):
                return
        self.estimator = self.last = ErrorEstimator.around(self.lattice, self.logs, orders)
        self.estimate = self.estimator.estimate(logs, inner)

    def _log_moments(self, values: Array | None = None) -> Array:
        """At each cell, or at a column of values for each of some points."""
        at = self.lattice.points if values is None else dict(zip(self.lattice.names, values, strict=True))
        return self.estimator.log_moments(self.estimate, at.values(), self.target.history.inner_moments(at))

    @property
    def _has_moments(self) -> bool:
        """Until it has, their errors say nothing."""
        return self.shape_known and bool(np.all(self.estimate.sds != 0))

    def _pass(self, *, first: bool) -> Placement | None:
        """End the search, reach a verdict on a tail, or move to a better lattice."""
        self._measure()
        estimate, divergence = self.estimate, self.divergence
        self.shape_known |= not estimate.is_shapeless
        if (
            self._has_moments
            and not estimate.is_shapeless
            and divergence.judge_inner(self.estimator, self.logs, estimate)
        ):
            return None
        heavy, ended = ~(estimate.faces[0] < thresholds.FACE_LIMIT), divergence.reached(self.lattice)
        heavy[..., 1:] &= self._has_moments
        if self._has_moments and heavy.any() and not (first or divergence.looked_far):
            divergence.look_far(self.estimator, self.logs, estimate)
        elif heavy[~ended][:, 0].any() or not divergence.judge(
            self.estimator, self.logs, estimate, heavy & ended[..., None]
        ):
            if estimate.accurate[0] and not first:
                return self._unless_missed()
            if heavy[ended][:, 0].any() and not (heavy[~ended].any() or estimate.is_shapeless):
                return self._placement(TOO_FAR)
            return self._improve(heavy.any(axis=2) & ~ended, first=first)
        return self._placement(IMPROPER) if divergence.improper else None

    def _improve(self, faces: Array, *, first: bool) -> Placement | None:
        lattice, budget, estimate = self.lattice, self.budget, self.estimate
        if lattice is self.survey and not self.target.proper:
            self._move_to(probes.around_mode(self.target, lattice, self.logs))
            return None
        log_moments = self._log_moments() if self._has_moments else 0.0
        refinement = Refinement.of(lattice, budget, self.logs, estimate, log_moments)
        if lattice is not self.survey:  # a mode that the next lattice leaves out must not be forgotten
            self.starts.append(probes.local_maxima(lattice, self.logs))
        self.reach = np.where(faces, np.clip(self.reach * (self.reach + 2), 0.5, 1e6), self.reach / 4)
        if first or estimate.is_shapeless or faces.any():
            self.alias, self.least = math.inf, None
        else:
            # Where refining by curvature makes no headway, refine all along, and from then on never coarsen.
            self.setbacks = self.setbacks + 1 if estimate.aliases.max() > self.alias / 2 else 0
            stalled = self.setbacks > 1 or not refinement.is_too_curved
            self.alias, self.least = estimate.aliases.max(), budget.refinement if stalled else self.least and 1.0
        most = min(self.most, max(budget.searching, lattice.size * (1 if faces.any() else 6)))
        anchors = Lattice.chart(lattice.transforms).index_of(self.anchors), self.anchor_steps
        limits = self.target.limits(lattice.transforms)
        better = refinement.next_lattice(self.reach * faces, anchors, limits, most, self.least)
        if better.size > budget.searching and self._has_moments and not estimate.is_shapeless and self._straighten():
            return None
        if not (faces.any() or estimate.accurate[0]) and _is_below_rounding(better):
            return self._placement(TOO_NARROW)
        if not first and min(lattice.size, better.size) > 0.9 * self.most:
            self.tries += 1 if faces.any() else 2
        if self.tries >= thresholds.MOST_TRIES or self.spent > thresholds.MOST_SPENT * self.most:
            return self._placement(CAPPED)
        self._move_to(better)
        return None

    def _straighten(self) -> bool:
        """Move to coordinates in which a thin ridge is straight, if there are such. Once in a search is enough."""
        if self.straightened or not self.target.proper:
            return False
        if straight := straightened(self.lattice, self.logs, self.budget):
            self.straightened = True
            self._change_transforms(straight)
        return self.straightened

    def _change_transforms(self, lattice: Lattice) -> None:
        """What was learnt about steps in the old coordinates no longer holds."""
        self.alias, self.least, self.reach[:], self.anchor_steps[:] = math.inf, None, 0, np.inf
        self._move_to(lattice)

    def _move_to(self, lattice: Lattice) -> None:
        logs = self.target.log_mass(lattice)
        if not np.any(logs > -np.inf):  # it has stepped over all that was alive
            lattice = probes.around(self.lattice, probes.heaviest(self.logs)[:, 0])
            logs = self.target.log_mass(lattice)
        self.lattice, self.logs, self.spent = lattice, logs, self.spent + lattice.size

    def _last_resort(self) -> tuple[Lattice, Array]:
        """A lattice on which the posterior is not zero everywhere, though the survey has found nothing."""
        for lattice in probes.last_resorts(self.target, self.last.lattice if self.last else None):
            if np.any((logs := self.target.log_mass(lattice)) > -np.inf):
                return lattice, logs
            if np.isnan(logs).all():
                self.target.refuse_undefined(lattice.values([np.array([count / 2]) for count in lattice.shape]))
        raise Impossible

    def _clear_nan(self) -> None:
        """Count NaN as no mass, which is harmless unless resolved mass lies right beside it."""
        if (undefined := np.isnan(self.logs)).any():
            self.logs = np.where(undefined, -np.inf, self.logs)
            matters = self.logs > self.logs.max() - thresholds.BESIDE_NAN
            if (beside := undefined & grown(matters)).any() and matters.sum() > 8**self.size:
                self.target.refuse_undefined(self.lattice.values([i[:1] for i in np.nonzero(beside)]))

    def _unless_missed(self) -> Placement | None:
        """End here, unless a probe is heavy or a rival mode lies between the cells. Those become anchors."""
        lattice, log_total = self.lattice, self.estimate.log_total[0]
        top = probes.heaviest(self.logs - sum(map(Axis.log_step, lattice.axes, lattice.cells)))  # the densest cell
        if self.size > 1:
            self.starts.append(probes.maxima_in_line(self.target, self.survey, lattice, top))
        modes, masses, widths = probes.rival_modes(self.target, lattice, np.hstack(self.starts), lattice.values_at(top))
        placement = self._placement(None, (modes, masses))
        watched, logs = placement[0].probes, placement[1][lattice.size :]
        # A little stricter than the estimator, so that the very next row does not call for another lattice.
        heavy = logs - log_total > watched.ceilings - 1
        missed = masses - log_total + (self._log_moments(modes) if len(masses) else 0) > thresholds.PROBE_CEILING - 1
        if missed.any():
            index = lattice.index_of(modes[:, missed])
            nearest = np.clip(np.round(np.nan_to_num(index)), 0, np.array(lattice.shape)[:, None] - 1).astype(int)
            seen = self.target.log_mass(lattice, index) < self.logs[tuple(nearest)] + 2
            missed[missed] = ~(seen & probes.is_inside(lattice, index))
        if not (heavy.any() or missed.any()):
            return placement
        self.anchors = np.hstack([self.anchors, watched.values[:, heavy], modes[:, missed]])
        self.anchor_steps = np.hstack([self.anchor_steps, np.full((self.size, heavy.sum()), np.inf), widths[:, missed]])
        self.tries += 1
        return self._improve(np.zeros((self.size, 2), bool), first=True)

    def _placement(self, warning: str | None, rivals: tuple[Array, Array] | None = None) -> Placement:
        """The lattice with its probes: on the rival modes, the survey's cells, and the tails that diverge."""
        lattice, estimator, estimate, tails = self.lattice, self.estimator, self.estimate, self.divergence.tail_points
        values, logs, ceilings = np.zeros((self.size, 0)), np.zeros(0), np.zeros(0)
        if rivals:
            kept = np.argsort(-self.living_logs, kind="stable")[: self.budget.probes]
            values, logs = np.hstack([rivals[0], self.living[:, kept]]), np.append(rivals[1], self.living_logs[kept])
            inside = probes.is_inside(lattice, lattice.index_of(values))
            ceilings = np.where(inside, np.inf, thresholds.PROBE_CEILING - self._log_moments(values))
        far = self.target.log_density(dict(zip(lattice.names, tails, strict=True))) if tails.size else np.zeros(0)
        ceilings, floors = np.append(ceilings, [np.inf] * len(far)), far - estimate.log_total - thresholds.TAIL_FALL
        watched = Probes(np.hstack([values, tails]), ceilings, floors, len(rivals[1]) if rivals else 0)
        return estimator.with_probes(watched), np.concatenate([self.logs.ravel(), logs, far]), warning


def _is_below_rounding(lattice: Lattice) -> bool:
    """Whether the finest cells are nearer to each other than floats can be. Against a bound, they may be."""
    steps = np.array([axis.finest_step for axis in lattice.axes])
    middle = np.array([[axis.index(0.0) if axis.bend else axis.size / 2] for axis in lattice.axes])
    here, there = lattice.values_at(middle)[:, 0], np.diag(lattice.values_at(middle + np.eye(len(steps))))
    bounds = np.array([(each.low, each.high) for each in lattice.transforms])
    free = np.all(np.abs(bounds - here[:, None]) > 1e-12 * np.abs(here[:, None]), axis=1)
    merged = free & (np.abs(there - here) < 2 * np.spacing(np.abs(here)))
    return bool(np.any(merged | (steps < 2 * np.spacing(np.abs(lattice.origin)))))
