"""Many rows at once, for one unknown.

While its cells stay where they are, a filter's step is a product of plain masses. So a block of rows is run with no
checks at all, the checks are then made on every row together, and the rows before the first failure are kept.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.filters.grid.moving import thresholds
from seqbayes.filters.grid.moving.draws import is_outgrown, is_worth_resolving
from seqbayes.filters.grid.moving.placing import line_fits
from seqbayes.filters.grid.moving.point_mass import PointMassFilter, Twins, distance, meets_edge, missed_mass
from seqbayes.filters.grid.moving.quadrature import Convolution, Operator, walk_operator
from seqbayes.filters.grid.moving.schedule import Schedule
from seqbayes.filters.grid.moving.stages import stages_of
from seqbayes.filters.grid.moving.thresholds import Quality
from seqbayes.kernels.line import TAPS_AT_ONCE, filter_line
from seqbayes.likelihoods import Likelihood
from seqbayes.numerics.lattice import EIGHTH_DIFFERENCE, Lattice, Masses, moments
from seqbayes.transitions import Move

_MOST_NUMBERS = 2**19  # masses held for one block
_RESCALE = 8  # moves and updates: so few cannot take the masses anywhere near underflow
_LOOKS = frozenset({2, 4, 8, 16, 64})  # after so many, since cells that fail mostly do so at once
_PLAIN_SECONDS = 1e-5  # for one move or update


class Block(NamedTuple):
    """The twins after some moves and updates, how many those were, and what the fine filter said on each row."""

    twins: Twins
    length: int
    moments: tuple[Array, Array]
    log_evidences: Array
    evidence_gaps: Array
    masses: Callable[[], Array]


class _Run(NamedTuple):
    """One filter's way through the steps that its cells can take. All but the gains begin with where it stood."""

    history: Array
    means: Array
    sds: Array
    gains: Array


def most_steps(twins: Twins, quality: Quality) -> int:
    """How many moves and updates a block can hold: none, unless plain masses on even cells will do."""
    (fine,), (coarse,) = twins.fine.lattice.axes, twins.coarse.lattice.axes
    return 0 if fine.bend or coarse.bend or not quality.is_shallow else _MOST_NUMBERS // fine.size


def scan_block(twins: Twins, schedule: Schedule, quality: Quality, limit: float, old_gap: float) -> Block | None:
    """The first rows on which no discrepancy passes the limit."""
    codes, ends = schedule.codes[schedule.happens], schedule.happens.sum(1).cumsum()
    fine = _run(twins.fine.masses, schedule, codes, quality)
    coarse = _run(twins.coarse.masses, schedule, codes[: len(fine.gains)], quality.coarse)

    length = len(coarse.gains)
    gains, beyond = fine.gains[:length], schedule.probes(twins.fine.lattice[0]).take(codes[:length], 1)
    sums = np.column_stack([twins.cusums, np.maximum(beyond - gains, -1e4)]).cumsum(1)
    cusums = sums - np.minimum(np.minimum.accumulate(sums, 1), 0)
    evidence_gaps = np.concatenate([[twins.evidence_gap], gains - coarse.gains]).cumsum()
    holds = distance((fine.means[: length + 1], fine.sds[: length + 1]), (coarse.means, coarse.sds)) <= limit
    holds &= (np.abs(evidence_gaps - old_gap) <= limit) & (missed_mass(cusums.max(0), twins.fine.masses.depth) <= limit)
    ends = ends[: ends.searchsorted(_first_false(holds[1:]), "right")]
    if not len(ends) or not (length := int(ends[-1])):
        return None

    log_evidences, latest = np.concatenate([[twins.log_evidence], gains]).cumsum(), _latest(schedule, len(ends))
    states = _state_after(twins.fine, fine, latest, length), _state_after(twins.coarse, coarse, latest, length)
    low, high = cusums[:, length].tolist()
    final = Twins(*states, float(log_evidences[length]), float(evidence_gaps[length]), (low, high))
    said = (fine.means[ends], fine.sds[ends]), log_evidences[ends], evidence_gaps[ends]
    return Block(final, length, *said, lambda: fine.history[ends])


def _first_false(flags: Array) -> int:
    return len(flags) if flags.all() else int(flags.argmin())


@functools.lru_cache(maxsize=4)  # for successive blocks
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


def _run(masses: Masses, schedule: Schedule, codes: Array, quality: Quality) -> _Run:
    (axis,), depth, moves = masses.lattice.axes, min(masses.depth, quality.depth), len(schedule.moves)
    operators: dict[int, Operator] = {}
    for code in dict.fromkeys(codes[codes < moves].tolist()):
        if (operator := _operator(schedule.moves[code], masses.lattice, quality)) is None:
            codes = codes[: np.argmax(codes == code)]
            break
        operators[code] = operator
    logs, peaks, weights, everywhere = schedule.table(axis)

    history, summaries = np.empty((len(codes) + 1, axis.size)), np.empty((len(codes) + 1, 3))
    history[0], summaries[0, 1:] = masses.mass, masses.moments[0]
    walks = {code: operator for code, operator in operators.items() if isinstance(operator, Convolution)}
    is_plain = len(walks) == len(operators) and everywhere and quality.finer <= 1 and axis.size <= thresholds.SMALL
    if is_plain and (compiled := filter_line.choose(len(codes) * _PLAIN_SECONDS)) is not filter_line.plain:
        taps = np.zeros((moves, max((walk.reach for walk in walks.values()), default=0) + TAPS_AT_ONCE))
        for code, walk in walks.items():
            taps[code, : walk.reach + 1] = walk.taps[walk.reach :]
        limits = EIGHTH_DIFFERENCE, quality.most_variation, math.exp(-depth)
        length = compiled(history, codes, taps, weights[moves:], axis.values, *limits, summaries)
    elif length := len(codes):
        totals = _filter(history, codes, operators, weights, lambda mass: line_fits(mass, depth, quality))
        history, summaries, codes = history[: len(totals) + 1], summaries[: len(totals) + 1], codes[: len(totals)]
        summaries[1:] = np.transpose([totals, *moments(history[1:], axis.values)])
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


def _filter(
    history: Array, codes: Array, operators: dict[int, Operator], weights: Array, fits: Callable[[Array], Numbers]
) -> Array:
    """Fill in the masses after each step. Returns the totals that they had before they were scaled to 1.

    A move can be dear, so it looks now and then whether the cells still fit, and stops if they do not.
    """
    mass, scales, count = history[0], np.ones(len(codes)), 0
    for count, (code, out) in enumerate(zip(codes.tolist(), history[1:], strict=True), 1):
        if code in operators:
            mass = out[:] = operators[code](mass)
        else:
            mass = np.multiply(mass, weights[code], out)
        if count % _RESCALE == 0 or count in _LOOKS:
            scales[count - 1] = mass.sum()
            mass = np.divide(mass, scales[count - 1], out)
            if count in _LOOKS and not fits(mass):
                break
    sums = history[: count + 1].sum(1)
    history[: count + 1] /= sums[:, None]
    return np.asarray(sums[1:] * scales[:count] / sums[:-1])


def _latest(schedule: Schedule, rows: int) -> list[Likelihood | None]:
    """The steps of the first rows from their last move on, with None for that."""
    steps, (on, slots) = schedule.steps, schedule.happens[:rows].nonzero()
    slots = slots - len(steps.moves)
    counts = range((slots < 0).nonzero()[0].max(initial=0), len(slots))
    return [steps.likelihoods[slots[k]].take(on[k : k + 1]) if slots[k] >= 0 else None for k in counts]


def _state_after(state: PointMassFilter, run: _Run, latest: list[Likelihood | None], length: int) -> PointMassFilter:
    """The filter as it would stand after taking so many steps one by one."""
    for count, likelihood in enumerate(latest, length - len(latest)):
        masses = Masses(state.lattice, np.log(run.history[count + 1]), state.masses.depth)
        if likelihood is None:
            state = PointMassFilter.of(masses, state.mass_error)
        else:
            state = state.given(likelihood, float(run.gains[count]), masses, state.mass_error)
    return state
