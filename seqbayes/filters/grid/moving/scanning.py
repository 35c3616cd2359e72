"""Many rows at once, for one unknown.

While its cells stay where they are, a filter's step is a product of plain masses. So a block of rows is run with no
checks at all, the checks are then made on every row together, and the rows before the first failure are kept.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist.base import Observed
from seqbayes.filters.grid.moving import thresholds
from seqbayes.filters.grid.moving.draws import is_outgrown, is_worth_resolving
from seqbayes.filters.grid.moving.placing import line_fits
from seqbayes.filters.grid.moving.point_mass import PointMassFilter, Twins, distance, meets_edge, missed_mass, probed
from seqbayes.filters.grid.moving.quadrature import Convolution, Operator, walk_operator
from seqbayes.filters.grid.moving.stages import stages_of
from seqbayes.filters.grid.moving.thresholds import Quality
from seqbayes.filters.steps import Steps
from seqbayes.kernels.line import filter_line
from seqbayes.likelihoods import Likelihood
from seqbayes.numerics.lattice import EIGHTH_DIFFERENCE, Lattice, Masses, Transform, moments
from seqbayes.transitions import Move

_MOST_NUMBERS = 2**19  # masses held for one block
_RESCALE = 8  # moves and updates: so few cannot take the masses anywhere near underflow
_PLAIN_SECONDS = 1e-5  # for one move or update


class Block(NamedTuple):
    """The twins after some moves and updates, how many those were, and what the fine filter said on each row."""

    twins: Twins
    length: int
    moments: tuple[Array, Array]
    log_evidences: Array
    evidence_gaps: Array
    masses: Callable[[], Array]


@attrs.frozen(eq=False)
class _Schedule:
    """The moves and updates of some rows in order, each as a code: first the distinct moves, then the readings."""

    codes: Array
    moves: list[Move | float]
    """A random walk is given by its sd alone, so that rows at irregular gaps need no analysis of their own."""
    likelihoods: list[Likelihood]

    @classmethod
    def of(cls, steps: Steps, happens: Array, transform: Transform) -> "_Schedule":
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
        return cls(np.transpose(columns)[happens], moves, likelihoods)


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
    """Counts and rounded readings repeat, so each is evaluated once."""
    if isinstance(likelihood, Observed) and not likelihood.covariates:
        seen = likelihood.observations
        if isinstance(seen.values, np.ndarray) and seen.relations is None and seen.counts is None:
            return np.unique(seen.values, return_index=True, return_inverse=True)[1:]
    return np.arange(len(likelihood)), np.arange(len(likelihood))


class _Run(NamedTuple):
    """One filter's way through the steps that its cells can take. All but the gains begin with where it stood."""

    history: Array
    means: Array
    sds: Array
    gains: Array


def scan_block(twins: Twins, steps: Steps, quality: Quality, room: int, limit: float, old_gap: float) -> Block | None:
    """The first rows on which no discrepancy passes the limit, with at most `room` moves and updates among them."""
    (axis,) = twins.fine.lattice.axes
    happens = np.transpose([m.dt != 0 for m in steps.moves] + [each.weights > 0 for each in steps.likelihoods])
    is_bent = axis.bend or twins.coarse.lattice[0].bend
    if is_bent or not quality.is_shallow or twins.fine.mass_error > limit or not happens.size:
        return None
    ends = np.cumsum(happens.sum(1))
    rows = int(np.searchsorted(ends, min(room, _MOST_NUMBERS // axis.size), "right"))
    if not rows or not ends[rows - 1]:
        return None
    schedule = _Schedule.of(steps.take(slice(rows)), happens[:rows], axis.transform)
    fine = _run(twins.fine.masses, schedule, len(schedule.codes), quality)
    coarse = _run(twins.coarse.masses, schedule, len(fine.gains), quality.coarse)

    length = len(coarse.gains)
    probes = np.vstack([np.zeros((len(schedule.moves), 2)), *(probed(each, axis) for each in schedule.likelihoods)])
    gains, beyond = fine.gains[:length], probes[schedule.codes[:length]]
    sums = np.cumsum(np.vstack([twins.cusums, np.maximum(beyond - gains[:, None], -1e4)]), 0)
    cusums = sums - np.minimum(np.minimum.accumulate(sums), 0)
    evidence_gaps = np.cumsum(np.concatenate([[twins.evidence_gap], gains - coarse.gains]))
    discrepancies = [
        distance((fine.means[: length + 1], fine.sds[: length + 1]), (coarse.means, coarse.sds)),
        np.abs(evidence_gaps - old_gap),
        missed_mass(cusums.max(1), twins.fine.masses.depth),
    ]
    ends = ends[: np.searchsorted(ends, _first_false(np.max(discrepancies, 0)[1:] <= limit), "right")]
    if not len(ends) or not (length := int(ends[-1])):
        return None

    log_evidences, order = np.cumsum(np.concatenate([[twins.log_evidence], gains])), np.nonzero(happens[: len(ends)])
    states = _state_after(twins.fine, fine, steps, order), _state_after(twins.coarse, coarse, steps, order)
    final = Twins(*states, float(log_evidences[length]), float(evidence_gaps[length]), tuple(cusums[length].tolist()))
    said = (fine.means[ends], fine.sds[ends]), log_evidences[ends], evidence_gaps[ends]
    return Block(final, length, *said, lambda: fine.history[ends])


def _first_false(flags: Array) -> int:
    return len(flags) if flags.all() else int(np.argmin(flags))


def _operator(move: Move | float, lattice: Lattice, quality: Quality) -> Operator | None:
    """None if the move cannot be taken on these cells."""
    if isinstance(move, Move):
        stages = stages_of(move, lattice.names)
        stays = len(stages) == 1 and stages[0].prepared(lattice) == lattice
        return stages[0].operator(lattice, quality) if stays else None
    (axis,) = lattice.axes
    if not (width := move / axis.step) or is_outgrown(axis, width) or is_worth_resolving(axis, width):
        return None
    return walk_operator(width, axis.size, quality)


def _run(masses: Masses, schedule: _Schedule, length: int, quality: Quality) -> _Run:
    (axis,), depth, moves = masses.lattice.axes, min(masses.depth, quality.depth), len(schedule.moves)
    operators: dict[int, Operator] = {}
    codes = schedule.codes[:length]
    for code in dict.fromkeys(codes[codes < moves].tolist()):
        if (operator := _operator(schedule.moves[code], masses.lattice, quality)) is None:
            codes = codes[: np.argmax(codes == code)]
            break
        operators[code] = operator
    rows = [likelihood.log_rows_or_nan(masses.lattice.points) for likelihood in schedule.likelihoods]
    logs = np.vstack([np.zeros((moves, axis.size)), *rows])
    peaks = np.fmax.reduce(logs, 1, initial=-1e300)
    weights, everywhere = np.exp(np.fmax(logs - peaks[:, None], -np.inf)), np.isfinite(logs).all()

    history, summaries = np.empty((len(codes) + 1, axis.size)), np.empty((len(codes) + 1, 3))
    history[0], summaries[0, 1:] = masses.mass, masses.moments[0]
    walks = {code: operator for code, operator in operators.items() if isinstance(operator, Convolution)}
    is_plain = len(walks) == len(operators) and everywhere and quality.finer <= 1 and axis.size <= thresholds.SMALL
    if is_plain and (compiled := filter_line.choose(len(codes) * _PLAIN_SECONDS)) is not filter_line.plain:
        taps = np.zeros((moves, max((walk.reach + 1 for walk in walks.values()), default=1)))
        for code, walk in walks.items():
            taps[code, : walk.reach + 1] = walk.taps[walk.reach :]
        limits = EIGHTH_DIFFERENCE, quality.most_variation, math.exp(-depth)
        length = compiled(history, codes, taps, weights[moves:], axis.values, *limits, summaries)
    elif length := len(codes):
        summaries[1:, 0] = _filter(history, codes, operators, weights)
        summaries[1:, 1], summaries[1:, 2] = moments(history[1:], axis.values)
        fits = line_fits(history[1:], depth, quality)
        if not everywhere:
            fits &= ~meets_edge(history[1:], ~np.isfinite(logs)[codes])
            fits &= ~(np.isnan(logs)[codes] & (history[:-1] > thresholds.NEGLIGIBLE)).any(1)
        length = _first_false(fits)
    updates, log_totals = codes[:length] >= moves, np.log(summaries[1 : length + 1, 0])
    sound = np.where(updates, log_totals > math.log(thresholds.LEAST_TOTAL), np.abs(log_totals) <= thresholds.MOST_LEAK)
    length = _first_false(sound)
    gains = np.where(updates, log_totals + peaks[codes[: len(updates)]], 0.0)[:length]
    return _Run(history, summaries[: length + 1, 1], summaries[: length + 1, 2], gains)


def _filter(history: Array, codes: Array, operators: dict[int, Operator], weights: Array) -> Array:
    """Fill in the masses after each step. Returns the totals that they had before they were scaled to 1."""
    mass, scales = history[0], np.ones(len(codes))
    for count, (code, out) in enumerate(zip(codes.tolist(), history[1:], strict=True)):
        if code in operators:
            mass = out[:] = operators[code](mass)
        else:
            mass = np.multiply(mass, weights[code], out)
        if count % _RESCALE == 0:
            scales[count] = mass.sum()
            mass = np.divide(mass, scales[count], out)
    sums = history.sum(1)
    history /= sums[:, None]
    return np.asarray(sums[1:] * scales / sums[:-1])


def _state_after(state: PointMassFilter, run: _Run, steps: Steps, order: tuple[Array, ...]) -> PointMassFilter:
    """The filter as it would stand after taking these moves and updates, given by row and position, one by one."""
    moves = len(steps.moves)
    for count in range(int(np.flatnonzero(order[1] < moves).max(initial=0)), len(order[0])):
        row, slot = order[0][count : count + 1], order[1][count]
        masses = Masses(state.lattice, np.log(run.history[count + 1]), state.masses.depth)
        if slot < moves:
            state = PointMassFilter.of(masses, state.mass_error)
        else:
            likelihood = steps.likelihoods[slot - moves].take(row)
            state = state.given(likelihood, float(run.gains[count]), masses, state.mass_error)
    return state
