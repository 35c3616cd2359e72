"""Many rows at once, for one unknown.

While its cells stay where they are, a track's step is a product of plain masses. So a block of rows is run with no
checks at all, the checks are then made on every row together, and the rows before the first failure are kept.
"""

import math

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist.base import Observed
from seqbayes.filters.grid.moving.draws import is_outgrown, is_worth_resolving
from seqbayes.filters.grid.moving.pair import Pair, apart, revival, scouted
from seqbayes.filters.grid.moving.placing import EIGHTH_DIFFERENCE, SMALL, Quality, line_fits
from seqbayes.filters.grid.moving.quadrature import Convolution, Operator, walk_operator
from seqbayes.filters.grid.moving.stages import stages_of
from seqbayes.filters.grid.moving.track import MOST_LEAK, MOST_PENDING, NEGLIGIBLE, Track, meets_cliff
from seqbayes.filters.steps import Steps
from seqbayes.kernels.line import filter_line
from seqbayes.likelihoods import Likelihood
from seqbayes.numerics.lattice import Lattice, Masses, Transform, moments
from seqbayes.transitions import Move

_MOST_NUMBERS = 2**19
_RESCALE = 8  # moves and updates: so few cannot take the masses anywhere near underflow
_LEAST_TOTAL = 1e-12  # under it, a reading is so surprising that it needs logs
_PLAIN_SECONDS = 1e-5  # for one move or update


@attrs.frozen(eq=False)
class Glide:
    pair: Pair
    length: int
    """How many moves and updates were taken."""
    means: Array
    sds: Array
    log_evidences: Array
    drifts: Array


@attrs.frozen(eq=False)
class _Script:
    """The moves and updates of some rows in order, each as a code: first the distinct moves, then the readings."""

    codes: Array
    moves: list[Move | float]
    """A random walk is given by its sd alone, so that rows at irregular gaps need no analysis of their own."""
    likelihoods: list[Likelihood]

    @classmethod
    def of(cls, steps: Steps, happens: Array, transform: Transform) -> "_Script":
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


@attrs.frozen(eq=False)
class _Run:
    """One track's way through the steps that its cells can take. All but the gains begin with where it stood."""

    history: Array
    means: Array
    sds: Array
    gains: Array


def glide(pair: Pair, steps: Steps, quality: Quality, room: int, tolerated: float, old_drift: float) -> Glide | None:
    """The first rows on which nothing is in doubt, with at most `room` moves and updates among them."""
    (axis,) = pair.main.masses.lattice.axes
    happens = np.transpose([m.dt != 0 for m in steps.moves] + [each.weights > 0 for each in steps.likelihoods])
    if (
        not quality.is_shallow
        or axis.bend
        or pair.twin.masses.lattice[0].bend
        or pair.main.flaw > tolerated
        or not happens.size
    ):
        return None
    ends = np.cumsum(happens.sum(1))
    rows = int(np.searchsorted(ends, min(room, _MOST_NUMBERS // axis.size), "right"))
    if not rows or not ends[rows - 1]:
        return None
    script = _Script.of(steps.take(slice(rows)), happens[:rows], axis.transform)
    main = _run(pair.main.masses, script, len(script.codes), quality)
    twin = _run(pair.twin.masses, script, len(main.gains), quality.twin)

    length, scouts = len(twin.gains), [scouted(likelihood, axis) for likelihood in script.likelihoods]
    gains, beyond = main.gains[:length], np.vstack([np.zeros((len(script.moves), 2)), *scouts])[script.codes[:length]]
    sums = np.cumsum(np.vstack([pair.pulls, np.maximum(beyond - gains[:, None], -1e4)]), 0)
    pulls = sums - np.minimum(np.minimum.accumulate(sums), 0)
    drifts = np.cumsum(np.concatenate([[pair.drift], gains - twin.gains]))
    doubts = [
        apart((main.means[: length + 1], main.sds[: length + 1]), (twin.means, twin.sds)),
        np.abs(drifts - old_drift),
        revival(pulls.max(1), pair.main.masses.depth),
    ]
    ends = ends[: np.searchsorted(ends, _first_false(np.max(doubts, 0)[1:] <= tolerated), "right")]
    if not len(ends) or not (length := int(ends[-1])):
        return None

    log_evidences, order = np.cumsum(np.concatenate([[pair.log_evidence], gains])), np.nonzero(happens[: len(ends)])
    tracks = _track(pair.main, main, steps, order), _track(pair.twin, twin, steps, order)
    final = Pair(*tracks, float(log_evidences[length]), float(drifts[length]), tuple(pulls[length].tolist()))
    return Glide(final, length, main.means[ends], main.sds[ends], log_evidences[ends], drifts[ends])


def _first_false(flags: Array) -> int:
    return len(flags) if flags.all() else int(np.argmin(flags))


def _operator(move: Move | float, lattice: Lattice, quality: Quality) -> Operator | None:
    """None if the move cannot be taken on these cells."""
    if isinstance(move, Move):
        stages = stages_of(move, lattice.names)
        return (
            stages[0].operator(lattice, quality)
            if len(stages) == 1 and stages[0].prepared(lattice) == lattice
            else None
        )
    (axis,) = lattice.axes
    if not (width := move / axis.step) or is_outgrown(axis, width) or is_worth_resolving(axis, width):
        return None
    return walk_operator(width, axis.size, quality)


def _run(masses: Masses, script: _Script, length: int, quality: Quality) -> _Run:
    (axis,), depth, moves = masses.lattice.axes, min(masses.depth, quality.depth), len(script.moves)
    operators: dict[int, Operator] = {}
    codes = script.codes[:length]
    for code in dict.fromkeys(codes[codes < moves].tolist()):
        if (operator := _operator(script.moves[code], masses.lattice, quality)) is None:
            codes = codes[: np.argmax(codes == code)]
            break
        operators[code] = operator
    rows = [likelihood.log_rows_or_nan({axis.name: axis.values}) for likelihood in script.likelihoods]
    logs = np.vstack([np.zeros((moves, axis.size)), *rows])
    peaks = np.fmax.reduce(logs, 1, initial=-1e300)
    weights, everywhere = np.exp(np.fmax(logs - peaks[:, None], -np.inf)), np.isfinite(logs).all()

    history, summaries = np.empty((len(codes) + 1, axis.size)), np.empty((len(codes) + 1, 3))
    history[0], summaries[0, 1:] = masses.mass, masses.moments[0]
    walks = {code: operator for code, operator in operators.items() if isinstance(operator, Convolution)}
    is_plain = len(walks) == len(operators) and everywhere and quality.finer <= 1 and axis.size <= SMALL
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
            fits &= ~meets_cliff(history[1:], ~np.isfinite(logs)[codes])
            fits &= ~(np.isnan(logs)[codes] & (history[:-1] > NEGLIGIBLE)).any(1)
        length = _first_false(fits)
    updates, log_totals = codes[:length] >= moves, np.log(summaries[1 : length + 1, 0])
    length = _first_false(np.where(updates, log_totals > math.log(_LEAST_TOTAL), np.abs(log_totals) <= MOST_LEAK))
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


def _track(track: Track, run: _Run, steps: Steps, order: tuple[Array, ...]) -> Track:
    """The track as it would stand after taking these moves and updates, given by row and position, one by one."""
    lattice, depth, moves, length = track.masses.lattice, track.masses.depth, len(steps.moves), len(order[0])
    base, likelihoods, log_scale = track.base, track.likelihoods, track.log_scale
    for count in range(int(np.flatnonzero(order[1] < moves).max(initial=0)), length):
        row, slot = order[0][count : count + 1], order[1][count]
        if slot < moves or len(likelihoods) >= MOST_PENDING:
            base, likelihoods, log_scale = Masses(lattice, np.log(run.history[count + 1]), depth), (), 0.0
        else:
            likelihoods += (steps.likelihoods[slot - moves].take(row),)
            log_scale += float(run.gains[count])
    return Track(Masses(lattice, np.log(run.history[length]), depth), base, likelihoods, log_scale, track.flaw)
