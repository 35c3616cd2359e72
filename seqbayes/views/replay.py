"""A timeline keeps no beliefs, only the steps. To look at some rows closely, take the steps again and stop there."""

from collections.abc import Iterator

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.filters import planner
from seqbayes.filters.protocol import Filter, Sampling
from seqbayes.filters.steps import Steps
from seqbayes.runner import engine
from seqbayes.runner.future import series_of
from seqbayes.runner.series import Series

# A run that got to its end either met no bad row or skipped it, so skipping repeats both kinds.
AS_BEFORE = engine.Needs(skip_bad=True)
_MOST_ROWS = 400  # about what a picture can show
_MOST_DEAR_ROWS = (150, 100, 40)  # what a grid of one, two or three unknowns answers in some seconds
_MOST_EVENTS = 20


@attrs.frozen(eq=False)
class Moment:
    row: int
    expecting: Filter
    """The belief after the row's moves, which predicts its observations."""
    belief: Filter


def most_rows(series: Series, key: int, kind: str) -> int:
    if kind in ("grid", "mixture"):
        return _MOST_DEAR_ROWS[min(len(series.prior(key).numerical), len(_MOST_DEAR_ROWS)) - 1]
    return _MOST_DEAR_ROWS[0] if kind == "particle" else _MOST_ROWS


def spread(series: Series, key: int, most: int) -> Array:
    """All of a key's rows or else an even sample, with more at the start, where a belief changes fastest."""
    rows = series.rows_of(key)
    count = rows.stop - rows.start
    if count <= most:
        return np.arange(rows.start, rows.stop)
    chosen = [np.linspace(0, count - 1, most - 10), np.geomspace(1, count / most * 4, 10) - 1]
    for happens in series.captions.events.values():
        if len(events := np.flatnonzero(happens[rows])) <= _MOST_EVENTS:
            chosen += [events, np.maximum(events - 1, 0)]
    return np.asarray(rows.start + np.unique(np.round(np.concatenate(chosen)).astype(int)))


def revisit(series: Series, key: int, rows: Array) -> Iterator[Moment]:
    """The filtered beliefs on some of a key's rows, which rise."""
    belief, done, moves = series.prior(key), series.rows_of(key).start, series.steps.in_parts()[0]
    sampling = series.sampling_at(done)
    for row in rows.tolist():
        belief = _advanced(belief, series.steps.take(slice(done, row)), sampling)
        expecting = planner.advance_all(belief, moves.on(row), sampling)
        belief, done = _advanced(belief, series.steps.take(slice(row, row + 1)), sampling), row + 1
        yield Moment(row, expecting, belief)


def onward(series: Series, key: int, last: Filter, most: int) -> Iterator[tuple[int, Filter]]:
    """The beliefs on some rows of a key's forecast, the last among them, each with its position among those shown."""
    if (future := series.future) is not None:
        shown, done = future.count // future.stride, 0
        steps = series_of(future, np.array([key]), last).steps
        for place in np.unique(np.linspace(0, shown - 1, most).round().astype(int)).tolist():
            last = _advanced(last, steps.take(slice(done, done := (place + 1) * future.stride)), future.sampling(key))
            yield place, last


def smoothed(series: Series, key: int, rows: Array) -> Iterator[Filter]:
    """The beliefs on some of a key's rows, given all of them."""
    wanted = rows - series.rows_of(key).start
    for piece in engine.smooth(Series.alone(series.prior(key), series.steps.take(series.rows_of(key))), AS_BEFORE):
        first, last = np.searchsorted(wanted, [piece.rows[0], piece.rows[-1] + 1])
        yield from (piece.filter_at(int(row - piece.rows[0])) for row in wanted[first:last])


def _advanced(belief: Filter, steps: Steps, sampling: Sampling) -> Filter:
    if len(steps):
        alone = attrs.evolve(Series.alone(belief, steps), sampling=lambda _: sampling)
        for piece in engine.follow(alone, attrs.evolve(AS_BEFORE, latest=True)):
            belief = piece.final
    return belief
