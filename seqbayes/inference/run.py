"""A whole series from Python."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from seqbayes.beliefs.arguments import as_list, read_likelihood, transitions_by_model
from seqbayes.beliefs.belief import AnyTransition, Belief, filter_of, require_belief
from seqbayes.errors import SeqbayesError
from seqbayes.filters import planner
from seqbayes.filters.mixture import MixtureFilter
from seqbayes.filters.protocol import Filter, Sampling
from seqbayes.filters.rivals import for_each, live_models
from seqbayes.filters.steps import Steps
from seqbayes.hangs import refuse_broken_fork
from seqbayes.inference.schedule import Schedule
from seqbayes.inference.timeline import Timeline, announce
from seqbayes.likelihoods import Likelihood
from seqbayes.report.run import Run
from seqbayes.runner import engine
from seqbayes.runner.builder import TimelineBuilder
from seqbayes.runner.engine import with_progress
from seqbayes.runner.future import Horizon, joined, onward
from seqbayes.runner.series import Always, Captions, Clock, Future, Series

if TYPE_CHECKING:
    import polars as pl


def run(
    belief: Belief,
    observed: Likelihood | Sequence[Likelihood] | Mapping[str, Any],
    *,
    transition: AnyTransition | Mapping[Any, Any] | None = None,
    times: ArrayLike | None = None,
    smooth: bool = False,
    forecast: int = 0,
    every: float = 1,
    progress: bool = False,
) -> Timeline:
    """Take an observed sequence, or a list of them with one for each sensor, a step at a time.

    With `times` (numbers, or dates counted in days), the rows are sorted by them and the belief holds at the first.
    Without, each row is one unit after the last, and the first is one unit after the belief.
    `forecast` adds that many rows with no data after the last, `every` apart.

    >>> import seqbayes as sb
    >>> sb.run(sb.Beta(1, 1), sb.dist.Bernoulli(p="x").observe([1, 1, 0])).table["x_mean"].round(2).to_list()
    [0.67, 0.75, 0.6]
    """
    refuse_broken_fork()
    horizon = Horizon.read(forecast, every, timed=times is not None)
    start = filter_of(require_belief(belief, "the first argument of run"))
    members, observed_in, moving_in = (
        live_models(start),
        for_each(start, observed),
        transitions_by_model(start, transition),
    )
    sensors = {k: [read_likelihood(one, each, k) for one in as_list(observed_in[k])] for k, each in members.items()}
    schedule = Schedule.read([each for listed in sensors.values() for each in listed], times)
    steps = Steps.of_models({k: schedule.steps(sensors[k], moving_in[k], each.unknowns) for k, each in members.items()})
    rows, clock = schedule.rows, schedule.clock
    series, sampling = Series.alone(_planned(start, steps), steps, Captions(clock)), Sampling(planned=True)
    future = _future(horizon, steps, clock, sampling) if horizon else None
    series = attrs.evolve(series, sampling=Always(sampling), future=future)
    pieces = (engine.smooth if smooth else engine.follow)(series, engine.Needs())
    builder = TimelineBuilder(rows)
    with schedule.placing_errors():
        for piece in with_progress(pieces, rows) if progress else pieces:
            builder.record(piece)
    table = _table(builder, 0, clock)
    if future:
        table = joined(table, _forecast(future, piece.final, rows))
    described = Run(series, f"The belief about {', '.join(belief.unknowns)}", schedule.place)
    timeline = Timeline(table, piece.final, series, smooth, prior=belief, run=described)
    announce(timeline.table)
    return timeline


def _planned(start: Filter, steps: Steps) -> Filter:
    """Each model on the filter that suits all of its steps."""
    if not isinstance(start, MixtureFilter):
        return planner.replanned(start, steps) if len(start.unknowns) > 1 else start  # one has nothing to nest in
    members = {name: planner.replanned(start.members[name], own) for name, own in steps.rivals.items()}
    return attrs.evolve(start, members=start.members | members)


def _table(builder: TimelineBuilder, earlier: int, clock: Clock | None) -> "pl.DataFrame":
    import polars as pl

    steps = pl.int_range(earlier + 1, earlier + builder.height + 1, eager=True).alias("step")
    return builder.frame([steps, *([] if clock is None else [clock.column()])])


def _future(horizon: Horizon, steps: Steps, clock: Clock | None, sampling: Sampling) -> Future:
    """The last row again and again, with the forecast's gap."""
    gaps, again = np.full(horizon.count, horizon.gap), steps.take(np.full(horizon.count, len(steps) - 1))
    by_model = {
        model: attrs.evolve(each, moves=tuple(attrs.evolve(move, dt=gaps) for move in each.moves))
        for model, each in again.by_model.items()
    }
    later = clock and horizon.clock(clock.take(slice(-1, None)))
    return Future(Steps.of_models(by_model), horizon.count, horizon.stride, later, Always(sampling))


def _forecast(future: Future, last: Filter, earlier: int) -> "pl.DataFrame":
    builder = TimelineBuilder(future.count)
    try:
        for piece in onward(future, np.array([0]), last, engine.Needs()):
            builder.record(piece)
    except SeqbayesError as error:
        raise type(error)(f"in the forecast: {error}") from None
    return future.shown(_table(builder, earlier, future.clock))
