"""Take each key's filter through its rows, by the quickest way that it offers.

A closed-form fleet goes through its kernel as one batch. Any other filter scans as many rows at a time as it can, and a
row that no quick way will take goes through the planner, step by step. No mathematics happens here.
"""

import bisect
import itertools
import time
from collections.abc import Callable, Iterator

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.errors import DataError, SeqbayesError
from seqbayes.filters import planner
from seqbayes.filters.exact.blocks import rows_taken
from seqbayes.filters.protocol import Batch, Filter, Sampling, Scan
from seqbayes.filters.steps import Steps
from seqbayes.runner.series import Series

_FLEET_ROWS = 2**21  # rows of a fleet taken at once, which bounds the working memory
_LEAST_WINDOW, _MOST_WINDOW = 64, 2**16
_PATIENCE_SECONDS = 1.5


@attrs.frozen(eq=False)
class Piece(Scan):
    """A scan, and its rows in the series, which rise."""

    rows: range | Array
    skipped: tuple[tuple[int, str], ...] = ()
    """For a single row: the position of each update that was left out, and why."""

    def __len__(self) -> int:
        return len(self.rows)


@attrs.frozen
class Needs:
    """What the caller wants. The less that is, the quicker the run."""

    latest: bool = False
    """Only each key's last row matters, so pieces for the others may be left out."""
    filters: bool = False
    """The filter itself is wanted on each row that matters, not just its summary."""
    skip_bad: bool = False
    """An observation that cannot be taken is left out, not an error."""


def follow(series: Series, needs: Needs) -> Iterator[Piece]:
    """The filtered beliefs. An error carries the row on which it arose."""
    if not isinstance(series.priors, Batch):
        for key in range(len(series.starts) - 1):
            yield from _follow_key(series.prior(key), series, series.rows_of(key), needs)
    elif len(series.steps) == 1:  # as a live feed has: a kernel takes longer to set up than one step does
        piece = _one_row(series.prior(0), series.steps, 0, needs, series.sampling_at(0))
        yield attrs.evolve(piece, filters=piece.final.batch() or piece.final)  # a forecast then goes by the kernels
    else:
        for keys, steps, starts in _blocks(series):
            yield from _follow_batch(series, series.priors.take(keys), steps, starts, needs)


def _blocks(series: Series) -> Iterator[tuple[slice, Steps, Array]]:
    """Ranges of keys to take at once, with their own steps, and the rows of the series at which they start."""
    starts = series.starts
    cuts = {bisect.bisect_left(starts, row) for row in range(0, starts[-1], _FLEET_ROWS)}
    for first, last in itertools.pairwise(sorted(cuts | {len(starts) - 1})):
        yield slice(first, last), series.steps.take(slice(starts[first], starts[last])), starts[first : last + 1]


def _follow_batch(series: Series, priors: Batch, steps: Steps, starts: Array, needs: Needs) -> Iterator[Piece]:
    batch, taken = priors.scan(steps, starts - starts[0], latest=needs.latest)
    finished = taken == starts[1:] - starts[:-1]
    if needs.latest:
        ends, rows = np.arange(len(taken)), starts[1:][finished] - 1
        done = batch if finished.all() else batch.take(np.flatnonzero(finished))
    else:
        ends, span, done = taken.cumsum() - 1, rows_taken(starts, taken), batch
        rows = range(span.start, span.stop) if isinstance(span, slice) else span
    if len(rows):
        yield Piece(done.summaries(), done, rows)
    for k in (~finished).nonzero()[0].tolist():
        reached = batch[int(ends[k])] if taken[k] else priors[k]
        yield from _follow_key(reached, series, slice(int(starts[k] + taken[k]), int(starts[k + 1])), needs)


def _follow_key(current: Filter, series: Series, rows: slice, needs: Needs) -> Iterator[Piece]:
    steps, sampling, row, window = series.steps, series.sampling_at(rows.start), rows.start, _MOST_WINDOW
    keep = needs.filters and not needs.latest
    _keep_freed_memory()
    while row < rows.stop:
        # A window that follows the recent progress keeps the cost linear, however often a scan stops short.
        if scan := current.scan(steps.take(slice(row, min(row + window, rows.stop))), keep=keep):
            replay = scan.replay or (_replayer(current, series, row, needs) if scan.snapshots else None)
            piece = Piece(
                scan.columns, scan.filters, range(row, row + len(scan)), snapshots=scan.snapshots, replay=replay
            )
        else:
            piece = _one_row(current, steps, row, needs, sampling)
        row, current = row + len(piece), piece.final
        window = min(max(_LEAST_WINDOW, window // 2, 2 * len(piece)), _MOST_WINDOW)
        yield piece


def _keep_freed_memory() -> None:
    """Once it has freed this much in one piece, glibc stops returning each block's arrays to the system."""
    np.empty(4_000_000)  # just under the most that it heeds


def _replayer(start: Filter, series: Series, first: int, needs: Needs) -> Callable[[int], Filter]:
    """The filter on any row from `first` on, taken there afresh from the nearest one that is known."""
    known, positions = {-1: start}, [-1]

    def filter_at(position: int) -> Filter:
        before = positions[bisect.bisect_right(positions, position) - 1]
        if before == position - 1:
            known[position] = Scan.of_row(known[before], series.steps, first + position).final
        elif before < position:
            rows = slice(first + before + 1, first + position + 1)
            *_, last = _follow_key(known[before], series, rows, attrs.evolve(needs, latest=True))
            known[position] = last.final
        if before < position:
            bisect.insort(positions, position)
        return known[position]

    return filter_at


def _one_row(current: Filter, steps: Steps, row: int, needs: Needs, sampling: Sampling) -> Piece:
    """The plain way. Every quicker way must agree with this one, wherever a series is split."""
    first, *updates = steps.in_parts() if needs.skip_bad else [steps]
    skipped = []
    try:
        current = planner.advance_all(current, first.on(row), sampling)
        for position, update in enumerate(updates):
            try:
                current = planner.advance_all(current, update.on(row), sampling)
            except DataError as error:
                skipped.append((position, str(error)))
    except SeqbayesError as error:
        error.row = row
        raise
    return Piece(current.summary(), current, range(row, row + 1), tuple(skipped))


def smooth(series: Series, needs: Needs) -> Iterator[Piece]:
    """The belief on each row given all the rows of its key. The evidence stays as filtered."""
    for keys, steps, starts in _blocks(series):
        priors = series.priors.take(np.arange(keys.start, keys.stop)) if isinstance(series.priors, Batch) else None
        if priors is None or (batch := priors.smooth(steps, starts - starts[0])) is None:
            yield from _smooth_each(series, range(keys.start, keys.stop), needs)
        else:
            yield Piece(batch.summaries(), batch, range(starts[0], starts[-1]))


def _smooth_each(series: Series, keys: range, needs: Needs) -> Iterator[Piece]:
    for key in keys:
        rows, prior = series.rows_of(key), series.prior(key)
        filtered = {name: np.empty(rows.stop - rows.start) for name in ("log_evidence", "error")}
        skipped: dict[int, tuple[tuple[int, str], ...]] = {}
        for piece in _follow_key(prior, series, rows, Needs(skip_bad=needs.skip_bad)):
            for name, column in filtered.items():
                column[np.asarray(piece.rows) - rows.start] = piece.columns[name]
            if piece.skipped:
                skipped[int(piece.rows[0]) - rows.start] = piece.skipped
        left_out = [(row, position) for row, updates in skipped.items() for position, _ in updates]
        smoothed = planner.smooth(prior, series.steps.take(rows).leaving_out(left_out))
        if isinstance(smoothed, Batch) and not skipped:
            yield Piece(smoothed.summaries() | filtered, smoothed, range(rows.start, rows.stop))
            continue
        for i, row in enumerate(range(rows.start, rows.stop)):
            columns = (current := smoothed[i]).summary() | {name: column[i] for name, column in filtered.items()}
            yield Piece(columns, current, range(row, row + 1), skipped.get(i, ()))


def with_progress(pieces: Iterator[Piece], rows: int) -> Iterator[Piece]:
    started = time.monotonic()
    for piece in pieces:
        yield piece
        if time.monotonic() - started > _PATIENCE_SECONDS and piece.rows[-1] < rows - 1:
            yield from _with_bar(pieces, int(piece.rows[-1]), rows)


def _with_bar(pieces: Iterator[Piece], done: int, rows: int) -> Iterator[Piece]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Rows", total=rows, completed=done)
        for piece in pieces:
            bar.update(task, completed=int(piece.rows[-1]) + 1)
            yield piece
