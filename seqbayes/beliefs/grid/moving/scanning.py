"""Many rows at once, for one unknown.

While its cells stay where they are, a track's step is a product of plain masses. So a block of rows is run with no
checks at all, the checks are then made on every row together, and the rows before the first failure are kept.
"""

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.beliefs.grid.moving.draws import Operator
from seqbayes.beliefs.grid.moving.pair import Pair, apart, revival, scouted
from seqbayes.beliefs.grid.moving.placing import Quality, line_fits
from seqbayes.beliefs.grid.moving.sheet import Box, Sheet, moments, points_of
from seqbayes.beliefs.grid.moving.stages import stages_of
from seqbayes.beliefs.grid.moving.track import MOST_LEAK, MOST_PENDING, NEGLIGIBLE, Track, meets_cliff
from seqbayes.beliefs.steps import Steps
from seqbayes.transitions import Move

_MOST_NUMBERS = 2**18
_LEAST_TOTAL = 1e-30  # under it, a reading is so surprising that it needs logs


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
    operators: list[Operator | None] = []
    known: dict[float, Operator] = {}
    for row, dt in enumerate(move.dt.tolist()):
        if dt and (move.covariates or dt not in known):
            stages = stages_of(move.row(row), (box[0].axis.name,))
            if len(stages) != 1 or stages[0].prepared(box) != box or not (found := stages[0].operator(box, quality)):
                break
            known[dt] = found
        operators.append(known.get(dt))
    return operators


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
    masses, totals, ones = np.empty((len(rows) + 1, size)), np.empty(len(rows)), np.ones(size)
    mass = masses[0] = sheet.mass
    for count, (row, slot, out) in enumerate(zip(rows.tolist(), slots.tolist(), masses[1:], strict=True)):
        operator = operators[slot][row] if slot < len(operators) else None
        mass = operator(mass) if operator else mass * next(weights)
        total = totals[count] = mass.dot(ones)
        mass = np.divide(mass, total, out)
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
