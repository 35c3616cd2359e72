"""Take each key's belief through its rows, by the quickest way that it offers.

A closed-form fleet goes through its kernel all at once. Any other belief takes as many rows at a time as it can,
and a row that no quick way will take goes through plain `predict` and `update`. No mathematics happens here.
"""

import itertools
from collections.abc import Iterator, Mapping

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.beliefs.belief import Belief
from seqbayes.errors import DataError, SeqbayesError
from seqbayes.filters.exact.blocks import rows_taken
from seqbayes.filters.mixture import Mixture
from seqbayes.filters.protocol import Stack
from seqbayes.filters.rivals import averaged_columns
from seqbayes.filters.steps import Steps
from seqbayes.runner.series import RivalSteps, Series, in_parts, leaving_out

_FLEET_ROWS = 2**21  # rows of a fleet taken at once, which bounds the working memory
_LEAST_WINDOW, _MOST_WINDOW = 64, 2**16


@attrs.frozen(eq=False)
class Piece:
    """The results on some rows, which rise."""

    rows: range | Array
    columns: Mapping[str, Numbers]
    beliefs: Stack | Belief
    """A stack with the belief on each of the rows, or the belief on the last of them."""
    skipped: tuple[tuple[int, str], ...] = ()
    """For a single row: the position of each update that was left out, and why."""

    def belief(self, position: int) -> Belief:
        return self.beliefs.belief(position % len(self.rows)) if isinstance(self.beliefs, Stack) else self.beliefs


@attrs.frozen
class Needs:
    """What the caller wants. The less that is, the quicker the run."""

    latest: bool = False
    """Only each key's last row matters, so pieces for the others may be left out."""
    beliefs: bool = False
    """The belief itself is wanted on each row that matters, not just its summary."""
    skip_bad: bool = False
    """An observation that cannot be taken is left out, not an error."""


def follow(series: Series, needs: Needs) -> Iterator[Piece]:
    """The filtered beliefs. An error carries the row on which it arose."""
    for first, last in _batches(series.starts):
        yield from _follow_keys(series, first, last, needs)


def _batches(starts: Array) -> Iterator[tuple[int, int]]:
    """Ranges of keys to take at once."""
    cuts = np.unique(np.r_[np.searchsorted(starts, np.arange(0, starts[-1], _FLEET_ROWS)), len(starts) - 1])
    return itertools.pairwise(cuts.tolist())


def _follow_keys(series: Series, first: int, last: int, needs: Needs) -> Iterator[Piece]:
    starts, scanned = series.starts[first : last + 1], None
    if isinstance(series.priors, Stack) and isinstance(series.steps, Steps):
        steps = series.steps.take(slice(int(starts[0]), int(starts[-1])))
        scanned = series.priors.take(slice(first, last)).scan(steps, starts - starts[0], latest=needs.latest)
    if scanned is None:
        for key in range(first, last):
            yield from _follow_key(series.prior(key), series.steps, series.rows_of(key), needs)
        return
    stack, taken = scanned
    finished = taken == np.diff(starts)
    if needs.latest:
        ends, rows = np.arange(len(taken)), starts[1:][finished] - 1
        done = stack if finished.all() else stack.take(np.flatnonzero(finished))
    else:
        ends, span, done = np.cumsum(taken) - 1, rows_taken(starts, taken), stack
        rows = range(span.start, span.stop) if isinstance(span, slice) else span
    if len(rows):
        yield Piece(rows, done.summaries(), done)
    for k in np.flatnonzero(~finished).tolist():
        belief = stack.belief(int(ends[k])) if taken[k] else series.prior(first + k)
        yield from _follow_key(belief, series.steps, slice(int(starts[k] + taken[k]), int(starts[k + 1])), needs)


def _follow_key(belief: Belief, steps: Steps | RivalSteps, rows: slice, needs: Needs) -> Iterator[Piece]:
    row, window = rows.start, _MOST_WINDOW
    while row < rows.stop:
        # A window that follows the recent progress keeps the cost linear, however often a quick way stops short.
        ahead = steps.take(slice(row, min(row + window, rows.stop)))
        piece = _many_rows(belief, ahead, row, needs) or _one_row(belief, steps, row, needs)
        row, belief = row + len(piece.rows), piece.belief(-1)
        window = min(max(_LEAST_WINDOW, window // 2, 2 * len(piece.rows)), _MOST_WINDOW)
        yield piece


def _many_rows(belief: Belief, steps: Steps | RivalSteps, row: int, needs: Needs) -> Piece | None:
    if isinstance(steps, RivalSteps):
        assert isinstance(belief, Mixture)
        return None if needs.beliefs and not needs.latest else _many_rival_rows(belief, steps, row, needs)
    if (prior := belief._stack()) is not None:
        scanned = prior.scan(steps, np.array([0, len(steps)]), latest=False)
        if scanned is None or not len(stack := scanned[0]):
            return None
        return Piece(range(row, row + len(stack)), stack.summaries(), stack)
    stretch = None if needs.beliefs and not needs.latest else belief._scan(steps)
    return None if stretch is None else Piece(range(row, row + len(stretch)), stretch.columns, stretch.final)


def _many_rival_rows(mixture: Mixture, steps: RivalSteps, row: int, needs: Needs) -> Piece | None:
    """As many rows as every model can take at once. A model's warning counts by its weight, which varies by row."""
    pieces: dict[str, Piece] = {}
    for name, member in mixture._live.items():
        piece = _many_rows(member, steps.by_model[name], row, needs)
        if piece is None or piece.belief(-1).warning:
            return None
        if len(piece.rows) < len(steps):
            return _many_rival_rows(mixture, steps.take(slice(len(piece.rows))), row, needs)
        pieces[name] = piece
    seen = {name: mixture._seen + steps.by_model[name].checksum() for name in pieces}
    final = mixture._each(lambda name, _: pieces[name].belief(-1)._having_seen(seen[name]))
    summaries = {name: piece.columns for name, piece in pieces.items()}
    columns = averaged_columns(final.unknowns[1:], final._members, final._log_priors, summaries)
    return Piece(range(row, row + len(steps)), columns, final)


def _one_row(belief: Belief, steps: Steps | RivalSteps, row: int, needs: Needs) -> Piece:
    skipped = []
    try:
        if not needs.skip_bad:
            belief = steps.apply(belief, row)
        else:
            moves, *updates = in_parts(steps)
            belief = moves.apply(belief, row)
            for position, update in enumerate(updates):
                try:
                    belief = update.apply(belief, row)
                except DataError as error:
                    skipped.append((position, str(error)))
    except SeqbayesError as error:
        error.row = row
        raise
    return Piece(range(row, row + 1), belief._summary(), belief, tuple(skipped))


def smooth(series: Series, needs: Needs) -> Iterator[Piece]:
    """The belief on each row given all the rows of its key. The evidence stays as filtered."""
    for first, last in _batches(series.starts):
        starts, stack = series.starts[first : last + 1], None
        if isinstance(series.priors, Stack) and isinstance(series.steps, Steps):
            steps = series.steps.take(slice(int(starts[0]), int(starts[-1])))
            stack = series.priors.take(np.arange(first, last)).smooth(steps, starts - starts[0])
        if stack is None:
            yield from _smooth_each(series, range(first, last), needs)
        else:
            yield Piece(range(starts[0], starts[-1]), stack.summaries(), stack)


def _smooth_each(series: Series, keys: range, needs: Needs) -> Iterator[Piece]:
    for key in keys:
        rows, prior = series.rows_of(key), series.prior(key)
        filtered = {name: np.empty(rows.stop - rows.start) for name in ("log_evidence", "error")}
        skipped: dict[int, tuple[tuple[int, str], ...]] = {}
        for piece in _follow_key(prior, series.steps, rows, Needs(skip_bad=needs.skip_bad)):
            for name, column in filtered.items():
                column[np.asarray(piece.rows) - rows.start] = piece.columns[name]
            if piece.skipped:
                skipped[int(piece.rows[0]) - rows.start] = piece.skipped
        left_out = [(row, position) for row, updates in skipped.items() for position, _ in updates]
        smoothed = prior._smooth(leaving_out(series.first_steps.take(rows), left_out))
        if isinstance(smoothed, Stack) and not skipped:
            yield Piece(range(rows.start, rows.stop), smoothed.summaries() | filtered, smoothed)
            continue
        for i, row in enumerate(range(rows.start, rows.stop)):
            belief = smoothed.belief(i) if isinstance(smoothed, Stack) else smoothed[i]
            columns = belief._summary() | {name: column[i] for name, column in filtered.items()}
            yield Piece(range(row, row + 1), columns, belief, skipped.get(i, ()))
