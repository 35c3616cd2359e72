"""The moves and updates of many rows, each as a code.

Gaps, counts and rounded readings repeat, so each distinct one is worked out once for as long as the cells stay.
"""

from typing import NamedTuple

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist.base import Observed
from seqbayes.filters.grid.moving.point_mass import probed
from seqbayes.filters.grid.moving.thresholds import SMALL
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Likelihood
from seqbayes.numerics.lattice import Axis, Transform
from seqbayes.transitions import Move

_WINDOW = 4096  # rows that are looked through at once for steps that repeat
_FEW = 128  # distinct steps: to work out so many costs little more than to work out one


class Table(NamedTuple):
    """The likelihood on a line of cells, with a row for each code. A move's is 1."""

    logs: Array
    peaks: Array
    weights: Array
    """In proportion to the peak."""
    is_finite: bool


@attrs.frozen(eq=False)
class Schedule:
    steps: Steps
    transform: Transform
    happens: Array
    """For each row, which of its moves and then of its updates do anything."""
    codes: Array
    """Likewise, a position among the distinct moves and then the distinct readings."""
    moves: list[Move | float]
    """A random walk is given by its sd alone, so that rows at irregular gaps need no analysis of their own."""
    likelihoods: list[Likelihood]
    _tables: dict[Axis, Table] = attrs.field(factory=dict)
    _probes: dict[Axis, Array] = attrs.field(factory=dict)

    @classmethod
    def of(cls, steps: Steps, happens: Array, transform: Transform) -> "Schedule":
        moves: list[Move | float] = []
        likelihoods: list[Likelihood] = []
        columns = []
        for move, on in zip(steps.moves, happens.T, strict=False):
            distinct, codes = _distinct_moves(move, on, transform)
            columns.append(codes + len(moves))
            moves += distinct
        for likelihood in steps.likelihoods:
            rows, codes = _distinct_rows(likelihood)
            columns.append(codes + len(moves) + sum(map(len, likelihoods)))
            likelihoods.append(likelihood.take(rows))
            likelihoods[-1].refuse_impossible()
        return cls(steps, transform, happens, np.transpose(columns), moves, likelihoods)

    def take(self, rows: slice) -> "Schedule":
        """It shares the codes, and what has been worked out for them."""
        return attrs.evolve(self, steps=self.steps.take(rows), happens=self.happens[rows], codes=self.codes[rows])

    def table(self, axis: Axis) -> Table:
        if axis not in self._tables:
            for stale in list(self._tables)[:-2]:  # all but the twins' latest
                del self._tables[stale]
            rows = [likelihood.log_rows_or_nan({axis.name: axis.values}) for likelihood in self.likelihoods]
            logs = np.vstack([np.zeros((len(self.moves), axis.size)), *rows])
            peaks = np.fmax.reduce(logs, 1, initial=-1e300)
            weights = np.exp(np.fmax(logs - peaks[:, None], -np.inf))
            self._tables[axis] = Table(logs, peaks, weights, bool(np.isfinite(logs).all()))
        return self._tables[axis]

    def probes(self, axis: Axis) -> Array:
        """As `probed`, with a column for each code."""
        if axis not in self._probes:
            rows = [probed(likelihood, axis) for likelihood in self.likelihoods]
            self._probes[axis] = np.vstack([np.zeros((len(self.moves), 2)), *rows]).T
        return self._probes[axis]


class Schedules:
    """Those of a series' blocks, in order. Where few steps are distinct, they are parts of one for a whole window."""

    def __init__(self, steps: Steps) -> None:
        self._steps, self._first, self._happens = steps, 0, np.zeros(0, bool)
        self._shared: Schedule | None = None

    def at(self, row: int, rows: int, room: int, axis: Axis) -> Schedule | None:
        """From a row on, with no more rows than these, and `room` for so many moves and updates."""
        if room <= 0 or not (self._steps.moves or self._steps.likelihoods):
            return None
        if row >= self._first + len(self._happens):
            self._look_ahead(row, axis.transform)
        first = row - self._first
        ends = self._happens[first : first + rows].sum(1).cumsum()
        if not (rows := int(ends.searchsorted(room, "right"))) or not ends[rows - 1]:
            return None
        if self._shared and self._shared.transform == axis.transform and axis.size <= SMALL:
            return self._shared.take(slice(first, first + rows))
        steps = self._steps.take(slice(row, row + rows))
        return Schedule.of(steps, self._happens[first : first + rows], axis.transform)

    def stop_sharing(self) -> None:
        """Until the next window, since a row that cannot be evaluated would fail every block before it."""
        self._shared = None

    def _look_ahead(self, row: int, transform: Transform) -> None:
        steps = self._steps.take(slice(row, row + _WINDOW))
        flags = [move.dt != 0 for move in steps.moves] + [each.weights > 0 for each in steps.likelihoods]
        self._first, self._happens, self._shared = row, np.transpose(flags), None
        distinct = [len(steps) if move.covariates else len(np.unique(move.dt)) for move in steps.moves]
        if sum(distinct) + sum(len(_distinct_rows(each)[0]) for each in steps.likelihoods) <= _FEW:
            self._shared = Schedule.of(steps, self._happens, transform)


def _distinct_moves(move: Move, happens: Array, transform: Transform) -> tuple[list[Move | float], Array]:
    rows = np.flatnonzero(happens)
    _, firsts, kinds = np.unique(rows if move.covariates else move.dt[rows], return_index=True, return_inverse=True)
    codes, firsts = np.zeros(len(happens), int), rows[firsts]
    codes[rows] = kinds
    if len(firsts) > 2 and transform == Transform(transform.name):
        linear = move.take(firsts).as_linear((transform.name,))
        if linear and np.all(linear.matrix == 1) and np.all(linear.offset == 0):
            return np.broadcast_to(linear.noise_root[..., 0, 0], len(firsts)).tolist(), codes
    return [move.row(row) for row in firsts], codes


def _distinct_rows(likelihood: Likelihood) -> tuple[Array, Array]:
    if isinstance(likelihood, Observed) and not likelihood.covariates:
        seen = likelihood.observations
        if isinstance(seen.values, np.ndarray) and seen.relations is None and seen.counts is None:
            return np.unique(seen.values, return_index=True, return_inverse=True)[1:]
    return np.arange(len(likelihood)), np.arange(len(likelihood))
