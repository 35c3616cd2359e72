"""A whole series from Python."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from seqbayes.arrays import Array
from seqbayes.beliefs.arguments import as_list, read_likelihood, transitions_by_model
from seqbayes.beliefs.belief import AnyTransition, Belief, filter_of, require_belief
from seqbayes.errors import DataError, SeqbayesError
from seqbayes.filters import planner
from seqbayes.filters.protocol import Sampling
from seqbayes.filters.rivals import for_each, live_models
from seqbayes.filters.steps import Steps
from seqbayes.hangs import refuse_broken_fork
from seqbayes.inference.timeline import Timeline, announce
from seqbayes.likelihoods import Likelihood
from seqbayes.report.run import Run
from seqbayes.runner import engine
from seqbayes.runner.builder import TimelineBuilder
from seqbayes.runner.engine import with_progress
from seqbayes.runner.series import Captions, Clock, Series
from seqbayes.transitions import Move


def run(
    belief: Belief,
    observed: Likelihood | Sequence[Likelihood] | Mapping[str, Any],
    *,
    transition: AnyTransition | Mapping[Any, Any] | None = None,
    times: ArrayLike | None = None,
    smooth: bool = False,
    progress: bool = False,
) -> Timeline:
    """Take an observed sequence, or a list of them with one for each sensor, a step at a time.

    With `times` (numbers, or dates counted in days), the rows are sorted by them and the belief holds at the first.
    Without, each row is one unit after the last, and the first is one unit after the belief.

    >>> import seqbayes as sb
    >>> sb.run(sb.Beta(1, 1), sb.dist.Bernoulli(p="x").observe([1, 1, 0])).table["x_mean"].round(2).to_list()
    [0.67, 0.75, 0.6]
    """
    import polars as pl

    refuse_broken_fork()
    start = filter_of(require_belief(belief, "the first argument of run"))
    members, observed_in, moving_in = (
        live_models(start),
        for_each(start, observed),
        transitions_by_model(start, transition),
    )
    sensors = {k: [read_likelihood(one, each, k) for one in as_list(observed_in[k])] for k, each in members.items()}
    rows = _count_rows([each for listed in sensors.values() for each in listed])
    starts = np.array([0, rows])
    order, leading, gaps = None, [pl.int_range(1, rows + 1, eager=True).alias("step")], np.broadcast_to(1.0, rows)
    clock = None
    if times is not None:
        clock = _read_times(times, rows)
        order = np.argsort(clock.ticks, kind="stable")
        clock = clock.take(order)
        leading, gaps = [*leading, clock.column()], clock.gaps(starts)
    by_model = {}
    for name, member in members.items():
        moving = moving_in[name]
        moves = () if moving is None else (Move.read(moving, member.unknowns, gaps),)
        by_model[name] = Steps(rows, moves, tuple(s if order is None else s.take(order) for s in sensors[name]))
    steps = Steps.of_models(by_model)
    series = Series.alone(planner.replanned(start, steps), steps, Captions(clock))
    series = attrs.evolve(series, sampling=lambda _: Sampling(planned=not steps.rivals))
    pieces = (engine.smooth if smooth else engine.follow)(series, engine.Needs())
    builder = TimelineBuilder(rows)
    try:
        for piece in with_progress(pieces, rows) if progress else pieces:
            builder.record(piece)
    except SeqbayesError as error:
        if error.row is None:
            raise
        row = error.row if order is None else int(order[error.row])
        raise type(error)(f"observation {row + 1}: {error}", row) from None
    described = Run(series, f"The belief about {', '.join(belief.unknowns)}", functools.partial(_place, order))
    timeline = Timeline(builder.frame(leading), piece.final, series, smooth, prior=belief, run=described)
    announce(timeline.table)
    return timeline


def _place(order: Array | None, row: int) -> str:
    return f"observation {(row if order is None else order[row]) + 1}"


def _count_rows(sensors: list[Likelihood]) -> int:
    lengths = sorted({len(sensor) for sensor in sensors})
    if len(lengths) > 1:
        raise DataError(f"the sensors have {lengths[0]} and {lengths[-1]} values. Pad the shorter with None.")
    if not any(lengths):
        raise DataError("there are no observations to run. Give distribution.observe(values) with at least one.")
    return lengths[0]


def _read_times(times: Any, rows: int) -> Clock:
    if np.ma.is_masked(times) or (isinstance(times, list | tuple) and type(np.ma.masked) in set(map(type, times))):
        raise DataError("a time is masked. Give every observation a time.")
    try:
        values: Array = np.asarray(times)
    except ValueError:
        raise DataError("the times are not one flat sequence. Give a number or a date for each observation.") from None
    if values.shape != (rows,):
        raise DataError(f"there are {values.size} times for {rows} observations. Give one for each.")
    if values.dtype.kind in "fiu":
        clock = Clock.of(values.astype(float))
    elif values.dtype.kind == "m":
        clock = Clock.of(values / np.timedelta64(1, "D"))
    elif values.dtype.kind == "M":
        clock = Clock.of(values)
    else:
        from seqbayes.tables import ReadOptions, read_table

        table = read_table([{"time": time} for time in values.tolist()], ["time"], ReadOptions(), name="times")
        clock = Clock.of(table["time"].times())
    if len(clock.ticks) < rows or not np.isfinite(clock.ticks).all():
        raise DataError("a time is blank or infinite. Give every observation a time.")
    return clock
