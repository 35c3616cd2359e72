"""Finding a lattice that holds a posterior: evaluate, read the gauge, lay out a better one, and repeat.

Every pass evaluates the priors and the whole history afresh. Nothing is interpolated, so no error builds up.
"""

import enum
import math

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.filters.grid.filter import IMPROPER
from seqbayes.filters.grid.still.divergence import Horizon
from seqbayes.filters.grid.still.edges import between_cliffs
from seqbayes.filters.grid.still.error import FACE_LIMIT, Gauge, Reading, Scouts
from seqbayes.filters.grid.still.layout import Draft, grown, is_blind, thrift_for
from seqbayes.filters.grid.still.probes import (
    SURVEY_CELLS,
    around,
    around_summit,
    crests,
    crests_in_line,
    densest,
    heaviest,
    is_inside,
    last_resorts,
    rival_modes,
    survey,
)
from seqbayes.filters.grid.still.ridges import straightened
from seqbayes.filters.grid.still.target import Target
from seqbayes.numerics.lattice import Lattice

MAX_CELLS = 2_500_000
"""With the arrays that are made along the way, this stays under 1 GB."""

_PASSES = 90
_MOST_TRIES = 4  # at the cap, or at taking in a mode that was missed
_MOST_SPENT = 5 * MAX_CELLS  # over all the passes
_SCOUT_CEILING = math.log(1e-6)
_BESIDE_NAN = 10.0  # a cell within this many nats of the peak must not have a neighbour where the model is undefined


class Doubt(enum.StrEnum):
    IMPROPER = IMPROPER
    CAP = (
        f"the grid cannot resolve this posterior within its cap of {MAX_CELLS:,} cells. If identical readings let a "
        "scatter shrink to zero, give their distribution some noise=. If the data fix only a product or a ratio, make "
        "that an unknown of its own. Otherwise use Particle."
    )
    ROUNDING = (
        "the posterior is too narrow for floating-point numbers of its size. Subtract a typical value from the unknown "
        "and the data; or, if identical readings let a scatter shrink to zero, give their distribution some noise=."
    )
    HORIZON = "the posterior has mass beyond 1e100, where the grid ends. Use a narrower prior, or other units."


class Impossible(Exception):
    """The posterior is zero wherever it was sought."""


@attrs.frozen(eq=False)
class Placement:
    gauge: Gauge
    logs: Array
    """The log masses of the cells and then of the scouts, not normalised."""
    doubt: Doubt | None


@quiet
def place(
    target: Target, rows: int = 0, start: tuple[Gauge, Array] | None = None, rivals: Array | None = None
) -> Placement:
    """From a survey of the priors, or a gauge and its log masses. `rivals` are values worth climbing from."""
    return _Search(target, rows, start, rivals).run()


class _Search:
    def __init__(self, target: Target, rows: int, start: tuple[Gauge, Array] | None, rivals: Array | None) -> None:
        self.target, self.rows, self.size, self.horizon = target, rows, len(target.support), Horizon(target)
        self.survey = survey(target, SURVEY_CELLS[self.size])
        surveyed = target.log_mass(self.survey)
        alive = np.nonzero(surveyed > -np.inf)
        self.scouts = self.survey.values_at(alive), surveyed[alive]
        self.starts = [crests(self.survey, surveyed), *([] if rivals is None else [rivals])]
        self.anchors, self.anchor_steps = np.zeros((2, self.size, 0))
        """Values that the next lattice must hold, and the longest step that each will bear."""
        self.reach = np.zeros((self.size, 2))
        self.straightened = False
        self.sighted = False
        """Whether any pass has shown the posterior's shape."""
        self.alias, self.setbacks, self.tries, self.spent = math.inf, 0, 0, 0
        self.least: float | None = None
        self.gauge = start[0].with_scouts(Scouts.none(self.size)) if start else None
        if start and start[1].max() > -np.inf:
            self.lattice, self.logs = start[0].lattice, start[1]
        else:
            self.lattice, self.logs = (self.survey, surveyed) if len(alive[0]) else self._first_sight()

    def run(self) -> Placement:
        for turn in range(_PASSES):
            cut = between_cliffs(self.target, self.lattice, self.logs, self.scouts[0]) if turn < _PASSES / 2 else None
            self._clear_nan()
            if cut:
                self._change_axes(cut)
            elif placement := self._pass(first=not turn):
                return placement
        self._clear_nan()
        return self._placement(*self._read(), Doubt.CAP)

    def _read(self) -> tuple[Gauge, Reading]:
        gauge, orders, logs = self.gauge, tuple(self.horizon.orders), self.logs.reshape(1, -1)
        # The last gauge will do while the mass is still about where its units were chosen.
        if gauge and gauge.lattice is self.lattice and gauge.orders == orders:
            reading = gauge.read(logs)
            if np.all(np.abs(reading.means - gauge.centres) + gauge.scales < 4 * reading.sds):
                return gauge, reading
        self.gauge = gauge = Gauge.around(self.lattice, self.logs, orders)
        return gauge, gauge.read(logs)

    def _pass(self, *, first: bool) -> Placement | None:
        """End the search, reach a verdict on a tail, or move to a better lattice."""
        (gauge, reading), horizon = self._read(), self.horizon
        self.sighted |= not is_blind(reading)
        moments = self.sighted and bool(np.all(reading.sds != 0))  # until then, they say nothing
        heavy, ended = ~(reading.faces[0] < FACE_LIMIT), horizon.reached(self.lattice)
        heavy[..., 1:] &= moments
        if moments and heavy.any() and not (first or horizon.probed):
            horizon.probe(gauge, self.logs, reading.log_total[0])
        elif heavy[~ended][:, 0].any() or not horizon.judge(gauge, self.logs, heavy & ended[..., None]):
            if reading.fine[0] and not first:
                return self._unless_missed(gauge, reading, moments)
            if heavy[ended][:, 0].any() and not (heavy[~ended].any() or is_blind(reading)):
                return self._placement(gauge, reading, Doubt.HORIZON)
            return self._improve(gauge, reading, moments, heavy.any(axis=2) & ~ended, first=first)
        return self._placement(gauge, reading, Doubt.IMPROPER) if horizon.improper else None

    def _improve(self, gauge: Gauge, reading: Reading, moments: bool, faces: Array, *, first: bool) -> Placement | None:
        lattice, thrift = self.lattice, thrift_for(self.size, self.rows)
        if lattice is self.survey and not self.target.proper:
            self._move_to(around_summit(self.target, lattice, self.logs))
            return None
        draft = Draft.of(lattice, thrift, self.logs, reading, gauge.log_moments(reading) if moments else 0.0)
        if lattice is not self.survey:  # a mode that the next lattice leaves out must not be forgotten
            self.starts.append(crests(lattice, self.logs))
        self.reach = np.where(faces, np.clip(self.reach * (self.reach + 2), 0.5, 1e6), self.reach / 4)
        if first or is_blind(reading) or faces.any():
            self.alias, self.least = math.inf, None
        else:
            # Where refining by curvature makes no headway, refine all along, and from then on never coarsen.
            self.setbacks = self.setbacks + 1 if reading.aliases.max() > self.alias / 2 else 0
            stalled = self.setbacks > 1 or not draft.is_strained
            self.alias, self.least = reading.aliases.max(), thrift.rung if stalled else self.least and 1.0
        most = min(MAX_CELLS, max(thrift.searching, lattice.size * (1 if faces.any() else 6)))
        anchors = Lattice.chart(lattice.transforms).index_of(self.anchors), self.anchor_steps
        better = draft.next_lattice(
            self.reach * faces, anchors, self.target.horizon(lattice.transforms), most, self.least
        )
        if better.size > thrift.searching and moments and not is_blind(reading) and self._straighten():
            return None
        if not (faces.any() or reading.fine[0]) and _is_below_rounding(better):
            return self._placement(gauge, reading, Doubt.ROUNDING)
        if not first and min(lattice.size, better.size) > 0.9 * MAX_CELLS:
            self.tries += 1 if faces.any() else 2
        if self.tries >= _MOST_TRIES or self.spent > _MOST_SPENT:
            return self._placement(gauge, reading, Doubt.CAP)
        self._move_to(better)
        return None

    def _straighten(self) -> bool:
        """Move to axes on which a thin ridge is straight, if there are such. Once in a search is enough."""
        if self.straightened or not self.target.proper:
            return False
        if straight := straightened(self.lattice, self.logs, thrift_for(self.size, self.rows), MAX_CELLS):
            self.straightened = True
            self._change_axes(straight)
        return self.straightened

    def _change_axes(self, lattice: Lattice) -> None:
        """What was learnt about steps in the old coordinates no longer holds."""
        self.alias, self.least, self.reach[:], self.anchor_steps[:] = math.inf, None, 0, np.inf
        self._move_to(lattice)

    def _move_to(self, lattice: Lattice) -> None:
        logs = self.target.log_mass(lattice)
        if not np.any(logs > -np.inf):  # it has stepped over all that was alive
            lattice = around(self.lattice, heaviest(self.logs)[:, 0])
            logs = self.target.log_mass(lattice)
        self.lattice, self.logs, self.spent = lattice, logs, self.spent + lattice.size

    def _first_sight(self) -> tuple[Lattice, Array]:
        """A lattice on which the posterior is not zero everywhere, though the survey has found nothing."""
        for lattice in last_resorts(self.target, self.gauge.lattice if self.gauge else None):
            if np.any((logs := self.target.log_mass(lattice)) > -np.inf):
                return lattice, logs
            if np.isnan(logs).all():
                self.target.refuse_undefined(lattice.values([np.array([count / 2]) for count in lattice.shape]))
        raise Impossible

    def _clear_nan(self) -> None:
        """Count NaN as no mass, which is harmless unless resolved mass lies right beside it."""
        if (undefined := np.isnan(self.logs)).any():
            self.logs = np.where(undefined, -np.inf, self.logs)
            matters = self.logs > self.logs.max() - _BESIDE_NAN
            if (beside := undefined & grown(matters)).any() and matters.sum() > 8**self.size:
                self.target.refuse_undefined(self.lattice.values([i[:1] for i in np.nonzero(beside)]))

    def _unless_missed(self, gauge: Gauge, reading: Reading, moments: bool) -> Placement | None:
        """End here, unless a scout is heavy or a rival mode lies between the cells. Those become anchors."""
        lattice, log_total = self.lattice, reading.log_total[0]
        top = densest(lattice, self.logs)
        if self.size > 1:
            self.starts.append(crests_in_line(self.target, self.survey, lattice, top))
        modes, masses, widths = rival_modes(self.target, lattice, np.hstack(self.starts), lattice.values_at(top))
        placement = self._placement(gauge, reading, None, (modes, masses))
        scouts = placement.gauge.scouts
        # A little stricter than the gauge, so that the very next row does not call for another lattice.
        heavy = placement.logs[lattice.size :] - log_total > scouts.ceilings - 1
        missed = masses - log_total + gauge.log_moments(reading, modes) > _SCOUT_CEILING - 1
        if missed.any():
            index = lattice.index_of(modes[:, missed])
            nearest = np.clip(np.round(np.nan_to_num(index)), 0, np.array(lattice.shape)[:, None] - 1).astype(int)
            seen = self.target.log_mass(lattice, index) < self.logs[tuple(nearest)] + 2
            missed[missed] = ~(seen & is_inside(lattice, index))
        if not (heavy.any() or missed.any()):
            return placement
        self.anchors = np.hstack([self.anchors, scouts.values[:, heavy], modes[:, missed]])
        self.anchor_steps = np.hstack([self.anchor_steps, np.full((self.size, heavy.sum()), np.inf), widths[:, missed]])
        self.tries += 1
        return self._improve(gauge, reading, moments, np.zeros((self.size, 2), bool), first=True)

    def _placement(
        self, gauge: Gauge, reading: Reading, doubt: Doubt | None, rivals: tuple[Array, Array] | None = None
    ) -> Placement:
        """The lattice with its scouts: the rival modes, the survey's cells, and the witnesses."""
        lattice, witnesses, scouts, masses = self.lattice, self.horizon.witnesses, gauge.scouts, np.zeros(0)
        if rivals:
            heaviest_first = np.argsort(-self.scouts[1], kind="stable")[: thrift_for(self.size, self.rows).scouts]
            values = np.hstack([rivals[0], self.scouts[0][:, heaviest_first]])
            masses = np.r_[rivals[1], self.scouts[1][heaviest_first]]
            inside = is_inside(lattice, lattice.index_of(values))
            ceilings = np.where(inside, np.inf, _SCOUT_CEILING - gauge.log_moments(reading, values))
            scouts = Scouts(values, ceilings, np.zeros(0), len(rivals[1]))
        if witnesses.size:
            seen = self.target.log_density(dict(zip(lattice.names, witnesses, strict=True)))
            scouts, masses = scouts.with_witnesses(witnesses, seen - reading.log_total), np.r_[masses, seen]
        return Placement(gauge.with_scouts(scouts), np.concatenate([self.logs.ravel(), masses]), doubt)


def _is_below_rounding(lattice: Lattice) -> bool:
    """Whether the finest cells are nearer to each other than floats can be. Against a bound, they may be."""
    steps = np.array([axis.finest_step for axis in lattice.axes])
    middle = np.array([[axis.index(0.0) if axis.bend else axis.size / 2] for axis in lattice.axes])
    here, there = lattice.values_at(middle)[:, 0], np.diag(lattice.values_at(middle + np.eye(len(steps))))
    bounds = np.array([(each.low, each.high) for each in lattice.transforms])
    free = np.all(np.abs(bounds - here[:, None]) > 1e-12 * np.abs(here[:, None]), axis=1)
    merged = free & (np.abs(there - here) < 2 * np.spacing(np.abs(here)))
    return bool(np.any(merged | (steps < 2 * np.spacing(np.abs(lattice.origin)))))
