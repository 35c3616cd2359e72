"""`seqbayes run` with `--state` or `--data -`: the runs that go on from where they were."""

import collections
import contextlib
import select
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from seqbayes.cli.display import describe_rows, describe_standing, tell_unjudged, tell_warnings
from seqbayes.cli.options import STANDARD_INPUT
from seqbayes.cli.output import Output
from seqbayes.cli.terminal import tell
from seqbayes.errors import DataError, SeqbayesError
from seqbayes.monitor.pooled import PooledSynchroniser, synchroniser_of
from seqbayes.monitor.results import stacked
from seqbayes.monitor.stream import Computed, Follower, answers
from seqbayes.monitor.synchroniser import Synchroniser
from seqbayes.monitor.workers import Runner
from seqbayes.runner.future import Horizon, joined, marked
from seqbayes.scenario.execution import Job
from seqbayes.scenario.page import ReportFile
from seqbayes.scenario.plan import Plan
from seqbayes.scenario.rows import Source
from seqbayes.tables import MissingColumnError, Table, stream_tables

_MOST_REMEMBERED = 1000  # messages that are not said twice
_WAIT_SECONDS = 0.5


def watch(
    plan: Plan,
    data: str | None,
    state: Path | None,
    run: Runner,
    output: Output,
    page: ReportFile | None,
    latest: bool,
    horizon: Horizon | None,
) -> pl.DataFrame:
    """Take the rows and show those computed. This returns the last row of every key, computed now or not."""
    with contextlib.ExitStack() as stack:
        if state is None and plan.shared:  # every row is needed at the end
            state = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "stream"
        # A look at the last rows leaves any undelivered ones for a run that shows them.
        synchroniser = (
            Follower(plan, run, forecasting=bool(horizon))
            if state is None
            else synchroniser_of(plan, state, run, sparse=latest, redeliver=not latest)
        )
        stack.callback(synchroniser.close)
        if isinstance(synchroniser, Synchroniser) and data != STANDARD_INPUT:
            return _snapshot(synchroniser, data, output, page, latest, horizon)
        return _stream(synchroniser, output, latest, horizon)


def _snapshot(
    synchroniser: Synchroniser,
    data: str | None,
    output: Output,
    page: ReportFile | None,
    latest: bool,
    horizon: Horizon | None,
) -> pl.DataFrame:
    """Bring the state up to date with a file. If none is named, the state's own rows are all there are."""
    own = synchroniser.plan.source.data
    has_data = data is not None or own.path is not None or own.rows is not None
    batch = synchroniser.sync(data) if has_data or not synchroniser.has_rows() else synchroniser.refresh()
    lasts = synchroniser.latest()
    ahead = _forecast(synchroniser, lasts, horizon)
    table = _write(synchroniser, lasts if latest else batch.table, lasts, ahead, output)
    synchroniser.acknowledge()
    for note in batch.notes:
        tell(f"Note: {note}")
    tell_warnings(synchroniser.plan, table)
    # A key's last row sets the exit code, even if it was not computed now.
    shown = stacked(synchroniser.plan, [table, lasts])
    tell_unjudged(synchroniser.plan, shown.unique([*own.key, "step"], maintain_order=True))
    if page is not None:
        job = Job.prepare(synchroniser.plan, synchroniser.all_rows(), horizon=horizon)
        page.write(job, _with(lasts, ahead) if own.key else None, smooth=False)
    return lasts


def _stream(
    synchroniser: Synchroniser | Follower, output: Output, latest: bool, horizon: Horizon | None
) -> pl.DataFrame:
    """Answer standard input until it ends, or a signal comes."""
    with _StoppableInput() as given:
        tables = _telling(synchroniser.plan, _batches(synchroniser, given))
        if latest:
            collections.deque(tables, maxlen=0)
            lasts = synchroniser.latest()
            _write(synchroniser, lasts, lasts, ahead := _forecast(synchroniser, lasts, horizon), output)
        else:
            lasts, ahead = _flow(synchroniser, tables, output, horizon)
    if ahead is not None:
        tell_warnings(synchroniser.plan, ahead)
        tell_unjudged(synchroniser.plan, ahead)
    if isinstance(synchroniser, Synchroniser):  # some of these may be from an earlier run
        tell_unjudged(synchroniser.plan, lasts)
    return lasts


def _flow(
    synchroniser: Synchroniser | Follower, tables: Iterator[pl.DataFrame], output: Output, horizon: Horizon | None
) -> tuple[pl.DataFrame, pl.DataFrame | None]:
    """Write each batch as it comes, and then any forecast. This returns each key's last row, and the forecast.

    A file holds its rows only once it is finished.
    """
    refusal, saved = None, False
    with output.flowing(
        synchroniser.plan, lambda: "\n" + _standing(synchroniser, lasts, ahead), bool(horizon)
    ) as write:
        while True:
            try:
                table = next(tables)
            except StopIteration:
                break
            except SeqbayesError as error:
                if not (saved and output.path):
                    raise
                refusal = error  # the rows before it have been saved, so their file is finished first
                break
            write(marked(table, False) if horizon else table)
            saved |= isinstance(synchroniser, Synchroniser) and table.height > 0
            if output.path is None:
                synchroniser.acknowledge()
        lasts = synchroniser.latest()
        if (ahead := _forecast(synchroniser, lasts, None if refusal else horizon)) is not None:
            write(marked(ahead, True))
    synchroniser.acknowledge()
    if refusal:
        raise refusal
    return lasts, ahead


def _forecast(
    synchroniser: Synchroniser | Follower, lasts: pl.DataFrame, horizon: Horizon | None
) -> pl.DataFrame | None:
    """Of every key, computed now or not."""
    if horizon is None:
        return None
    return synchroniser.forecast(horizon, lasts) if lasts.height else lasts


def _with(table: pl.DataFrame, ahead: pl.DataFrame | None) -> pl.DataFrame:
    return table if ahead is None else joined(table, ahead)


def _write(
    synchroniser: Synchroniser | Follower,
    table: pl.DataFrame,
    lasts: pl.DataFrame,
    ahead: pl.DataFrame | None,
    output: Output,
) -> pl.DataFrame:
    table = _with(table, ahead)
    output.write(table, lambda: describe_rows(synchroniser.plan, table) + _standing(synchroniser, lasts, ahead))
    return table


def _standing(synchroniser: Synchroniser | Follower, lasts: pl.DataFrame, ahead: pl.DataFrame | None) -> str:
    final = None if synchroniser.plan.source.data.key else synchroniser.belief(())
    return describe_standing(synchroniser.plan, lasts, final, ahead)


def _batches(synchroniser: Synchroniser | Follower, given: Any) -> Iterator[Computed]:
    if isinstance(synchroniser, Synchroniser) and synchroniser.plan.source.data.id is None and synchroniser.has_rows():
        tell("Note: the scenario has no data.id, so every row that is sent counts, even if it was sent before.")
    if isinstance(synchroniser, PooledSynchroniser):
        yield synchroniser.add_all(_tables(synchroniser.plan.source, given))
        return
    if isinstance(synchroniser, Synchroniser):
        yield synchroniser.refresh()
    for table in _tables(synchroniser.plan.source, given):
        yield from answers(synchroniser.add, table)


def _tables(source: Source, given: Any) -> Iterator[Table]:
    def warn(message: str) -> None:
        tell(f"Warning: {message}")

    def skip_or_refuse(error: DataError) -> None:
        if source.data.on_bad != "skip":
            raise error
        warn(f"Skipped: {error}")

    tables = stream_tables(
        given, source.needed, source.options, optional=source.optional, on_torn=warn, on_malformed=skip_or_refuse
    )
    try:
        with contextlib.suppress(_Stopped):
            yield from tables
    except MissingColumnError as error:
        raise source.explain(error) from None


def _telling(plan: Plan, batches: Iterator[Computed]) -> Iterator[pl.DataFrame]:
    """The batches' rows. Each note and warning goes to standard error when it first appears."""
    said: set[str] = set()
    for batch in batches:
        yield batch.table
        for note in dict.fromkeys(note for note in batch.notes if note not in said):
            tell(f"Note: {note}")
        said.update(batch.notes)
        tell_unjudged(plan, batch.table)
        if warnings := set(batch.table["warning"].drop_nulls()) - said:
            tell_warnings(plan, batch.table.filter(batch.table["warning"].is_in(list(warnings))))
        said = (said if len(said) < _MOST_REMEMBERED else set()) | warnings


class _Stopped(Exception):
    pass


class _StoppableInput:
    """Standard input, which Ctrl-C or SIGTERM ends once the rows in hand are answered. A second one does not wait."""

    def __init__(self) -> None:
        self._waiting = self._stopping = False

    def __enter__(self) -> "_StoppableInput":
        self._handlers = {number: signal.signal(number, self._stop) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _stop(self, *_: object) -> None:
        if self._stopping:
            raise KeyboardInterrupt
        self._stopping = True
        if self._waiting:
            raise _Stopped

    def read(self, size: int) -> bytes:
        try:
            self._waiting = True
            if self._stopping:
                raise _Stopped
            # A signal that comes just before a wait does not end it, so no wait is long. Windows has no such call.
            with contextlib.suppress(OSError):
                while not select.select([sys.stdin], [], [], _WAIT_SECONDS)[0]:
                    pass
            return sys.stdin.buffer.read1(size)  # type: ignore[attr-defined,no-any-return,union-attr,unused-ignore]
        finally:
            self._waiting = False
