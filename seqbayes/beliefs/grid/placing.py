"""Finding a lattice that holds a posterior: evaluate, read the gauge, lay out a better one, and repeat.

Every pass evaluates the priors and the whole history afresh. Nothing is interpolated, so no error builds up.
"""

import enum
import math

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.beliefs.grid.cliffs import bounded_by_cliffs
from seqbayes.beliefs.grid.gauge import FACE_LIMIT, Gauge, Reading, Scouts
from seqbayes.beliefs.grid.layout import THRIFT, Draft, Spacing, build, grown, is_blind
from seqbayes.beliefs.grid.scouting import SURVEY_CELLS, around_summit, crests, index_of, is_inside, rival_modes, survey, values_at
from seqbayes.beliefs.grid.target import Target
from seqbayes.beliefs.lattice import Axis, Lattice
from seqbayes.dist.law import quiet

MAX_CELLS = 2_500_000
"""With the arrays that are made along the way, this stays under 1 GB."""

NEGLIGIBLE = math.log(1e-9)
"""The log of the mass below which it does not matter that a model is undefined there."""

_PASSES = 90
_PROBE_CELLS = {1: 1000, 2: 120, 3: 40}
_PROBE_LIMITS = {1: -14.0, 2: -25.0, 3: -40.0}  # coarser cells can miss the crest of a tail by more nats
_SCOUT_CEILING = math.log(1e-6)
_ROUNDING = 1e-12  # a ridge this much thinner than it is long is lost to rounding


class Doubt(enum.StrEnum):
    IMPROPER = "the posterior is improper so far, so it has no answers. Add observations, or use proper priors."
    CAP = (
        f"the grid cannot resolve this posterior with its limit of {MAX_CELLS:,} cells. If it is a thin curved ridge, "
        "make what the data measure (a product or a ratio, say) an unknown of its own. Otherwise use Particle."
    )
    ROUNDING = (
        "the posterior is too narrow for floating-point numbers of its size. "
        "Subtract a typical value from the unknown and from the data."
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
def place(target: Target, start: tuple[Lattice, Array] | None = None, rivals: Array | None = None) -> Placement:
    """From a survey of the priors, or from a lattice and its log masses. `rivals` are values worth climbing from."""
    return _Search(target, rivals).run(start)


class _Search:
    def __init__(self, target: Target, rivals: Array | None) -> None:
        self.target, self.size = target, len(target.support)
        self.survey = survey(target, SURVEY_CELLS[self.size])
        self.survey_logs = np.fmax(target.log_mass(self.survey), -np.inf)
        alive = np.nonzero(self.survey_logs > -np.inf)
        self.scouts = values_at(self.survey, alive), self.survey_logs[alive]
        self.starts = [crests(self.survey, self.survey_logs), *([] if rivals is None else [rivals])]
        self.orders = [2] * self.size
        self.witnesses = np.zeros((self.size, 0))
        self.anchors, self.anchor_steps = np.zeros((self.size, 0)), np.zeros((self.size, 0))

    def run(self, start: tuple[Lattice, Array] | None) -> Placement:
        lattice, logs = start if start and start[1].max() > -np.inf else self._first_sight(start)
        reach, misses, sighted, probed = np.zeros((self.size, 2)), 0, False, False
        alias, setbacks, least = math.inf, 0, None
        for turn in range(_PASSES):
            axes = bounded_by_cliffs(self.target, lattice, logs, self.scouts[0])
            logs = self._defined(lattice, logs)
            if axes != lattice.axes and turn < _PASSES // 2:
                lattice, logs = self._evaluate(self._cut(lattice, logs, axes), lattice, logs)
                reach[:], self.anchor_steps[:] = 0, np.inf
                continue
            gauge = Gauge.around(lattice, logs, tuple(self.orders))
            reading = gauge.read(logs.reshape(1, -1))
            blind, heavy, ended = is_blind(reading), ~(reading.faces[0] < FACE_LIMIT), self._at_horizon(lattice)
            sighted |= not blind
            moments = sighted and bool(np.all(reading.sds != 0))  # until then, they say nothing
            heavy[..., 1:] &= moments
            if turn and moments and heavy.any() and not probed:
                probed = True
                if self._probe(gauge, logs, reading):
                    return self._finish(gauge, logs, reading, Doubt.IMPROPER)
                continue
            if heavy[ended].any() and not heavy[~ended][:, 0].any():
                if heavy[ended][:, 0].any() and not self.target.proper:
                    self._witness(lattice, logs, ended)
                    return self._finish(gauge, logs, reading, Doubt.IMPROPER)
                if self._lower_orders(gauge, logs, heavy & ended[..., None]):
                    continue
            if lattice is self.survey and not self.target.proper:
                lattice, logs = self._evaluate(around_summit(self.target, lattice, logs), lattice, logs)
                continue
            faces = heavy.any(axis=2) & ~ended
            if reading.fine[0] and turn:
                placement = self._finish(gauge, logs, reading, None)
                if not self._missed(placement, reading):
                    return placement
                misses += 1
            draft = Draft.of(lattice, logs, reading, _log_moments(gauge, reading) if moments else 0.0)
            if blind:
                self.starts.append(crests(lattice, logs))
            reach = np.where(faces, np.clip(reach * reach + 2 * reach, 0.5, 1e6), reach / 4)
            if turn and not blind and not faces.any():
                setbacks = setbacks + 1 if reading.aliases.max() > alias / 2 else 0
                stalled = not draft.is_strained or setbacks > 1
                alias, least = reading.aliases.max(), THRIFT[self.size].rung if stalled else least and 1.0
            else:
                alias, least = math.inf, None
            most = min(MAX_CELLS, max(THRIFT[self.size].searching, lattice.size * (1.0 if faces.any() else 6.0)))
            anchors = index_of(Lattice.chart(lattice.axes), self.anchors), self.anchor_steps
            better = draft.next_lattice(reach * faces, anchors, self.target.horizon(lattice.axes), most, least)
            if doubt := self._dead_end(lattice, better, heavy[ended][:, 0].any(), faces.any() or reading.fine[0]):
                return self._finish(gauge, logs, reading, doubt)
            if misses > 4 or turn == _PASSES - 1:
                break
            lattice, logs = self._evaluate(better, lattice, logs)
        gauge = Gauge.around(lattice, logs, tuple(self.orders))
        return self._finish(gauge, logs, gauge.read(logs.reshape(1, -1)), Doubt.CAP)

    def _evaluate(self, lattice: Lattice, before: Lattice, logs_before: Array) -> tuple[Lattice, Array]:
        """The lattice and its log masses; or, if it has stepped over all that was alive, one around the best cell."""
        logs = self.target.log_mass(lattice)
        if np.any(logs > -np.inf):
            return lattice, logs
        best = np.array(np.unravel_index(np.argmax(logs_before), before.shape), float)
        half = THRIFT[self.size].fewest // 2
        stretch = [math.exp(bend.log_stretch(i)) if bend else 1.0 for bend, i in zip(before.bends, best, strict=True)]
        basis = before.basis * stretch / half
        origin = np.array(before.coordinates(list(best))) - basis.sum(axis=1) * half
        lattice = Lattice(before.axes, origin, basis, (2 * half + 1,) * self.size)
        return lattice, self.target.log_mass(lattice)

    def _first_sight(self, start: tuple[Lattice, Array] | None) -> tuple[Lattice, Array]:
        """A lattice on which the posterior is not zero everywhere."""
        if self.survey_logs.max() > -np.inf:
            return self.survey, self.target.log_mass(self.survey)
        cells = round(2 ** (20 / self.size))
        lattices = [survey(self.target, cells, reach) for reach in (6.0, math.inf)]
        if start:
            lattices.insert(0, _refined(start[0], cells))
        for lattice in lattices:
            if np.any((logs := self.target.log_mass(lattice)) > -np.inf):
                return lattice, logs
            if np.isnan(logs).all():
                self.target.refuse_undefined(lattice.values([np.array([count / 2]) for count in lattice.shape]))
        raise Impossible

    def _defined(self, lattice: Lattice, logs: Array) -> Array:
        """The log masses with NaN as zero mass, which is harmless unless resolved mass lies right beside it."""
        if not (undefined := np.isnan(logs)).any():
            return logs
        logs = np.where(undefined, -np.inf, logs)
        matters = logs > logs.max() + NEGLIGIBLE / 2
        if (beside := undefined & grown(matters)).any() and matters.sum() > 8**self.size:
            self.target.refuse_undefined(lattice.values([i[:1] for i in np.nonzero(beside)]))
        return logs

    def _cut(self, lattice: Lattice, logs: Array, axes: tuple[Axis, ...]) -> Lattice:
        """A first lattice on axes that end at cliffs."""
        kept = values_at(lattice, np.nonzero(grown(logs > logs.max() - THRIFT[self.size].depth) & (logs > -np.inf)))
        u = np.nan_to_num(index_of(Lattice.chart(axes), kept), posinf=0, neginf=0)
        spacings = []
        for axis, old, low, high in zip(axes, lattice.axes, u.min(axis=1), u.max(axis=1), strict=True):
            margin = 4.0 if axis != old else (high - low) / 8 or abs(lattice.basis).max()
            spacings.append(Spacing(low - margin, high + margin, THRIFT[self.size].fewest))
        return build(axes, np.zeros(self.size), np.eye(self.size), spacings)

    def _at_horizon(self, lattice: Lattice) -> Array:
        """Which ends of which axes can go no further."""
        ends = np.array(lattice.offsets([np.array([0.0, count - 1]) for count in lattice.shape]))
        steps = np.diag(lattice.basis)
        ended = (lattice.origin[:, None] + ends * steps[:, None]) / self.target.horizon(lattice.axes) > 0.99
        drift = np.abs(np.tril(lattice.basis, -1) / steps[:, None]).max(axis=0)
        return np.asarray(ended | (np.abs(ends) * drift[:, None] * _ROUNDING > 1))

    def _probe(self, gauge: Gauge, logs: Array, reading: Reading) -> bool:
        """Look at the horizon once, coarsely, to see which integrals are infinite. Says whether the mass is."""
        lattice, cells = gauge.lattice, _PROBE_CELLS[self.size]
        top = np.array(np.unravel_index(np.argmax(logs), logs.shape), float)
        centres = np.array(lattice.coordinates(list(top)))
        widths = 5 * np.abs(
            [lattice.coordinates(list(top + step))[k] - centres[k] for k, step in enumerate(np.eye(self.size))]
        )
        sides = zip(self.target.horizon(lattice.axes).tolist(), centres, widths + 1e-300, strict=True)
        spacings = [Spacing(low, high, cells, centre, width) for (low, high), centre, width in sides]
        far = build(lattice.axes, np.zeros(self.size), np.eye(self.size), spacings)
        far_logs = np.fmax(self.target.log_mass(far), -np.inf)
        far_logs -= max(reading.log_total[0], far_logs.max())
        faces, limit = np.ones((self.size, 2), bool), _PROBE_LIMITS[self.size]
        on_face = _on_faces(far.shape, faces)
        if not self.target.proper and far_logs[on_face].max() > limit:
            self._witness(far, far_logs, faces)
            return True
        for k, z in enumerate(gauge.standard(list(far.points.values()))):
            while self.orders[k] and (weighed := far_logs + self.orders[k] * np.log(np.abs(z)))[on_face].max() > limit:
                self._witness(far, weighed, faces)
                self.orders[k] -= 1
        return False

    def _lower_orders(self, gauge: Gauge, logs: Array, heavy: Array) -> bool:
        """Give up each moment that is still heavy at the horizon. Says whether there was one."""
        lost = [k for k in range(self.size) if self.orders[k] and heavy[..., 1 + k].any()]
        for k in lost:
            z = gauge.standard(list(gauge.lattice.points.values()))[k]
            self._witness(gauge.lattice, logs + self.orders[k] * np.log(np.abs(z)), heavy[..., 1 + k])
            self.orders[k] -= 1
        return bool(lost)

    def _witness(self, lattice: Lattice, logs: Array, faces: Array) -> None:
        """Remember the heaviest cell on these faces."""
        cell = np.unravel_index([np.argmax(np.where(_on_faces(lattice.shape, faces), logs, -np.inf))], lattice.shape)
        self.witnesses = np.hstack([self.witnesses, values_at(lattice, cell)])

    def _dead_end(self, lattice: Lattice, better: Lattice, beyond_horizon: bool, hopeful: bool) -> Doubt | None:
        if beyond_horizon and not hopeful and lattice.size > THRIFT[self.size].searching:
            return Doubt.HORIZON
        middle = [
            np.array([bend.middle if bend else 0.5 * n]) for bend, n in zip(better.bends, better.shape, strict=True)
        ]
        here, there = (values_at(better, np.array(middle) + shift) for shift in (0, np.eye(self.size)))
        unbounded = np.abs(better.origin) * 4e-16 > np.diag(better.basis)
        flat = (np.abs(np.diag(there) - here[:, 0]) < np.abs(here[:, 0]) * 4e-16) & (np.diag(better.basis) < 1e-3)
        if not hopeful and np.any(unbounded | (flat & ~self._against_bound(better, here[:, 0]))):
            return Doubt.ROUNDING
        if lattice.size > 0.9 * MAX_CELLS and better.size > 0.9 * MAX_CELLS and not hopeful:
            return Doubt.CAP
        return None

    def _against_bound(self, lattice: Lattice, values: Array) -> Array:
        bounds = np.array([(axis.low, axis.high) for axis in lattice.axes])
        return np.asarray(np.isclose(values[:, None], bounds, rtol=1e-12, atol=0).any(axis=1))

    def _finish(self, gauge: Gauge, logs: Array, reading: Reading, doubt: Doubt | None) -> Placement:
        """Post scouts outside the lattice: the survey's cells, the rival modes, and the witnesses."""
        lattice, (values, masses) = gauge.lattice, self.scouts
        if doubt is None:
            top = values_at(lattice, np.unravel_index([np.argmax(logs)], lattice.shape))
            self.rivals = rival_modes(self.target, lattice.axes, np.hstack(self.starts), top)
            values, masses = np.hstack([self.rivals[0], values]), np.r_[self.rivals[1], masses]
        outside = ~is_inside(lattice, index_of(lattice, values)) & (doubt is None)
        values, masses = values[:, outside], masses[outside]
        rivals = int(outside[: len(outside) - len(self.scouts[1])].sum())
        scouts = Scouts(values, _SCOUT_CEILING - _log_moments(gauge, reading, values), np.zeros(0), rivals)
        if self.witnesses.size:
            seen = self.target.log_density(dict(zip(lattice.names, self.witnesses, strict=True)))
            scouts, masses = scouts.with_witnesses(self.witnesses, seen - reading.log_total), np.r_[masses, seen]
        return Placement(attrs.evolve(gauge, scouts=scouts), np.r_[logs.ravel(), masses], doubt)

    def _missed(self, placement: Placement, reading: Reading) -> bool:
        """Whether a scout is heavy, or a rival mode lies between the cells. If so, the next lattice must hold it."""
        gauge, lattice = placement.gauge, placement.gauge.lattice
        # A little stricter than the gauge, so that the very next row does not call for another lattice.
        heavy = placement.logs[lattice.size :] - reading.log_total > gauge.scouts.ceilings - 1
        values, masses, widths = self.rivals
        matters = masses - reading.log_total + _log_moments(gauge, reading, values) > _SCOUT_CEILING - 1
        index = index_of(lattice, values[:, matters])
        if index.size:
            nearest = np.clip(np.round(np.nan_to_num(index)), 0, np.array(lattice.shape)[:, None] - 1)
            held = (
                self.target.log_mass(lattice, list(index))
                < placement.logs[: lattice.size].reshape(lattice.shape)[tuple(nearest.astype(int))] + 2
            )
            matters[matters] = ~(held & is_inside(lattice, index))
        self.anchors = np.hstack([self.anchors, gauge.scouts.values[:, heavy], values[:, matters]])
        unknown = np.full((self.size, heavy.sum()), np.inf)
        self.anchor_steps = np.hstack([self.anchor_steps, unknown, widths[:, matters]])
        return bool(heavy.any() or matters.any())


def _on_faces(shape: tuple[int, ...], faces: Array) -> Array:
    mask = np.zeros(shape, bool)
    for axis, side in zip(*np.nonzero(faces), strict=True):
        mask[(*[slice(None)] * axis, -side)] = True
    return mask


def _log_moments(gauge: Gauge, reading: Reading, values: Array | None = None) -> Array:
    """How much more a point counts toward some moment than toward the mass, as a log: at every cell, or at values."""
    z = gauge.standard(list(gauge.lattice.points.values()) if values is None else values)
    units = np.where(np.isfinite(reading.sds[0]) & (reading.sds[0] > 0), reading.sds[0] / gauge.scales, 1.0)
    parts = (np.abs(each / unit) ** order for each, unit, order in zip(z, units, gauge.orders, strict=True) if order)
    return np.asarray(np.log1p(sum(parts, 0.0 * z[0])))


def _refined(lattice: Lattice, cells: int) -> Lattice:
    """The same window with this many cells on each axis."""
    factors = cells / np.array(lattice.shape)
    bends = zip(lattice.bends, factors.tolist(), strict=True)
    finer = tuple(bend and attrs.evolve(bend, middle=bend.middle * f, length=bend.length * f) for bend, f in bends)
    return Lattice(lattice.axes, lattice.origin, lattice.basis / factors, (cells,) * len(factors), finer)
