"""Many rows at once, for one unknown.

While its cells stay where they are, a track's step is a product of plain masses. So a block of rows is run with no
checks at all, the checks are then made on every row together, and the rows before the first failure are kept.
"""

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.beliefs.grid.moving.draws import is_outgrown, is_worth_resolving
from seqbayes.beliefs.grid.moving.pair import Pair, apart, revival, scouted
from seqbayes.beliefs.grid.moving.placing import Quality, line_fits
from seqbayes.beliefs.grid.moving.quadrature import Operator, walk_operator
from seqbayes.beliefs.grid.moving.sheet import Box, Ruler, Sheet, moments, points_of
from seqbayes.beliefs.grid.moving.stages import stages_of
from seqbayes.beliefs.grid.moving.track import MOST_LEAK, MOST_PENDING, NEGLIGIBLE, Track, meets_cliff
from seqbayes.beliefs.lattice import Axis
from seqbayes.beliefs.steps import Steps
from seqbayes.transitions import Move

_MOST_NUMBERS = 2**18
_RESCALE = 8  # moves and updates: so few cannot take the masses anywhere near underflow
_LEAST_TOTAL = 1e-12  # under it, a reading is so surprising that it needs logs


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
class _Run:
    """One track's way through a block. The first axis counts the moves and updates, after the start."""

    masses: Array
    gains: Array
    fits: Array


def glide(pair: Pair, steps: Steps, quality: Quality, room: int, tolerated: float, old_drift: float) -> Glide | None:
    """The first rows on which nothing is in doubt, with at most `room` moves and updates among them."""
    (ruler,), moves = pair.main.sheet.box, len(steps.moves)
    if not quality.is_shallow or pair.main.flaw > tolerated:
        return None
    happens = np.transpose([m.dt != 0 for m in steps.moves] + [each.weights > 0 for each in steps.likelihoods])
    if not happens.size:
        return None
    ends = np.cumsum(happens.sum(1))
    rows = int(np.searchsorted(ends, min(room, _MOST_NUMBERS // ruler.size), "right"))
    operators = [
        [_operators(move.take(slice(rows)), track.sheet.box, own) for move in steps.moves]
        for track, own in ((pair.main, quality), (pair.twin, quality.twin))
    ]
    rows = min([rows, *(len(each) for both in operators for each in both)])
    if not rows or not ends[rows - 1]:
        return None
    steps, order = steps.take(slice(rows)), np.nonzero(happens[:rows])
    for likelihood in steps.likelihoods:
        likelihood.refuse_impossible()
    main = _run(pair.main.sheet, steps, order, operators[0], quality)
    twin = _run(pair.twin.sheet, steps, order, operators[1], quality.twin)

    means, sds = moments(main.masses, ruler.values)
    drifts = np.cumsum(np.r_[pair.drift, main.gains - twin.gains])
    rises = np.zeros((len(main.gains), 2))
    for slot, likelihood in enumerate(steps.likelihoods, moves):
        at = order[1] == slot
        rises[at] = np.maximum(scouted(likelihood, ruler)[order[0][at]] - main.gains[at, None], -1e4)
    sums = np.cumsum(np.vstack([pair.pulls, rises]), 0)
    pulls = sums - np.minimum(np.minimum.accumulate(sums), 0)
    doubts = [
        apart((means, sds), moments(twin.masses, pair.twin.sheet.box[0].values)),
        np.abs(drifts - old_drift),
        revival(pulls.max(1), pair.main.sheet.depth),
    ]
    fine = main.fits & twin.fits & (np.max(doubts, 0)[1:] <= tolerated)
    rows = min(rows, int(np.searchsorted(ends, np.argmin(np.r_[fine, False]), "right")))
    if not rows or not (length := int(ends[rows - 1])):
        return None

    log_evidences, ends = np.cumsum(np.r_[pair.log_evidence, main.gains]), ends[:rows]
    tracks = (_track(track, run, steps, order, length) for track, run in ((pair.main, main), (pair.twin, twin)))
    low, high = pulls[length].tolist()
    final = Pair(next(tracks), next(tracks), float(log_evidences[length]), float(drifts[length]), (low, high))
    return Glide(final, length, means[ends], sds[ends], log_evidences[ends], drifts[ends])


def _operators(move: Move, box: Box, quality: Quality) -> list[Operator | None]:
    """One for each row, up to the first row whose move cannot be taken on these cells."""
    (ruler,), happens = box, move.dt != 0
    linear = move.as_linear((ruler.axis.name,)) if ruler.axis == Axis(ruler.axis.name) else None
    is_walk = linear is not None and bool(np.all(linear.matrix == 1) and np.all(linear.offset == 0))
    if linear and is_walk:  # its width is all that matters, so rows at irregular gaps need no analysis of their own
        kinds = np.where(happens, linear.noise_root[..., 0, 0] / ruler.step, np.nan)
    else:
        kinds = np.where(happens, np.arange(len(happens)) if move.covariates else move.dt, np.nan)
    operators: list[Operator | None] = []
    known: dict[float, Operator] = {}
    for row, kind in enumerate(kinds.tolist()):
        if kind not in known and happens[row]:
            found = _walk(kind, ruler, quality) if is_walk else _any_move(move.row(row), box, quality)
            if found is None:
                break
            known[kind] = found
        operators.append(known.get(kind))
    return operators


def _walk(width: float, ruler: Ruler, quality: Quality) -> Operator | None:
    if not width or is_outgrown(ruler, width) or is_worth_resolving(ruler, width):
        return None
    return walk_operator(width, ruler.size, quality)


def _any_move(move: Move, box: Box, quality: Quality) -> Operator | None:
    stages = stages_of(move, (box[0].axis.name,))
    return stages[0].operator(box, quality) if len(stages) == 1 and stages[0].prepared(box) == box else None


def _run(
    sheet: Sheet, steps: Steps, order: tuple[Array, ...], operators: list[list[Operator | None]], quality: Quality
) -> _Run:
    (rows, slots), size = order, sheet.box[0].size
    updates = slots >= len(operators)
    logs = np.array([each.log_rows_or_nan(points_of(sheet.box)) for each in steps.likelihoods]).reshape(
        -1, len(steps), size
    )
    logs = logs[slots[updates] - len(operators), rows[updates]]
    undefined = np.isnan(logs) if np.isnan(logs.sum()) else None
    logs = logs if undefined is None else np.fmax(logs, -np.inf)
    peaks = logs.max(1, initial=-1e300)
    weights = iter(np.exp(logs - peaks[:, None]))
    masses, scales = np.empty((len(rows) + 1, size)), np.ones(len(rows))
    mass = masses[0] = sheet.mass
    for count, (row, slot, out) in enumerate(zip(rows.tolist(), slots.tolist(), masses[1:], strict=True)):
        if slot < len(operators) and (operator := operators[slot][row]):
            mass = out[:] = operator(mass)
        else:
            mass = np.multiply(mass, next(weights), out)
        if count % _RESCALE == 0:
            scales[count] = mass.sum()
            mass = np.divide(mass, scales[count], out)
    sums = masses.sum(1)
    masses /= sums[:, None]
    totals = sums[1:] * scales / sums[:-1]
    gains = np.where(updates, np.log(totals), 0.0)
    gains[updates] += peaks
    fits = np.where(updates, totals > _LEAST_TOTAL, np.abs(np.log(totals)) <= MOST_LEAK)
    fits &= line_fits(masses[1:], min(sheet.depth, quality.depth), quality)
    if logs.min(initial=0) == -np.inf:
        fits[updates] &= ~meets_cliff(masses[1:][updates], logs == -np.inf)
    if undefined is not None:
        fits[updates] &= ~(undefined & (masses[:-1][updates] > NEGLIGIBLE)).any(1)
    return _Run(masses, gains, fits)


def _track(track: Track, run: _Run, steps: Steps, order: tuple[Array, ...], length: int) -> Track:
    """The track as it would stand after taking so many moves and updates one by one."""
    box, depth, moves = track.sheet.box, track.sheet.depth, len(steps.moves)
    base, likelihoods, log_scale = track.base, track.likelihoods, track.log_scale
    for count in range(int(np.flatnonzero(order[1][:length] < moves).max(initial=0)), length):
        row, slot = order[0][count : count + 1], order[1][count]
        if slot < moves or len(likelihoods) >= MOST_PENDING:
            base, likelihoods, log_scale = Sheet(box, np.log(run.masses[count + 1]), depth), (), 0.0
        else:
            likelihoods += (steps.likelihoods[slot - moves].take(row),)
            log_scale += float(run.gains[count])
    return Track(Sheet(box, np.log(run.masses[length]), depth), base, likelihoods, log_scale, track.flaw)
