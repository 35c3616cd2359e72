"""Keys on other cores or machines. No key depends on another, so each Dask task is a smaller job of whole keys."""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import attrs
import numpy as np
import polars as pl

from seqbayes.beliefs.belief import filter_of
from seqbayes.errors import SeqbayesError
from seqbayes.inference.timeline import Timeline
from seqbayes.monitor import cluster
from seqbayes.monitor.results import stacked
from seqbayes.saving.cache import stamp
from seqbayes.scenario.execution import Checkpoint, Job

_SHARES_PER_THREAD = 8  # enough to even out slow keys, and to lose little with a worker


class Runner(Protocol):
    """`Job.run`, or something that gives the same timeline."""

    def __call__(
        self,
        job: Job,
        /,
        *,
        latest: bool = False,
        smooth: bool = False,
        on_checkpoint: Callable[[int, Checkpoint], None] | None = None,
    ) -> Timeline: ...


@contextlib.contextmanager
def runner(workers: int | None = None, address: str | None = None) -> Iterator[Runner]:
    """A runner on a local cluster of so many workers, on the cluster at an address, or else in this process."""
    if workers is None and address is None:
        yield functools.partial(Job.run, progress=True)
        return
    with cluster.client_of(workers, address) as client:
        yield functools.partial(spread, client)


def spread(
    client: Any,
    job: Job,
    /,
    *,
    latest: bool = False,
    smooth: bool = False,
    on_checkpoint: Callable[[int, Checkpoint], None] | None = None,
) -> Timeline:
    """As `job.run`, on a Dask client. Dask gives the share of a worker that dies to another."""
    starts = job.rows.starts
    with cluster.explaining():
        shares = _SHARES_PER_THREAD * cluster.await_threads(client)
    cuts = np.unique(
        np.r_[np.searchsorted(starts, np.linspace(0, starts[-1], shares, endpoint=False)), len(starts) - 1]
    )
    if len(cuts) == 2:
        return job.run(latest=latest, smooth=smooth, progress=True, on_checkpoint=on_checkpoint)
    plan = attrs.evolve(job.plan, source=attrs.evolve(job.plan.source))  # without the join, which the rows carry
    futures = []
    for first, last in itertools.pairwise(cuts.tolist()):
        share = plan, job.rows.take(np.arange(starts[first], starts[last])), job.resumed[first:last], job.horizon
        with cluster.explaining():
            task = _work, stamp(), pickle.dumps(share), latest, smooth, bool(on_checkpoint)
            futures.append(client.submit(*task, pure=False))
    tables = []
    for first in cuts[:-1].tolist():
        table, checkpoints, final = _result(futures.pop(0))
        tables.append(table)
        for key, checkpoint in checkpoints if on_checkpoint else ():
            on_checkpoint(first + key, checkpoint)  # type: ignore[misc]
    return Timeline(stacked(plan, tables, job.horizon), final, job.series, smooth, job.notes)


def _work(version: str, share: bytes, latest: bool, smooth: bool, keep: bool) -> bytes:
    """An error is returned, so that the one raised is the first key's, as it would be alone."""
    if version != stamp():
        return pickle.dumps(cluster.other_version("a worker that joined during the run"))
    checkpoints: list[tuple[int, Checkpoint]] = []
    try:
        timeline = Job.prepare(*pickle.loads(share)).run(
            latest=latest, smooth=smooth, on_checkpoint=(lambda *pair: checkpoints.append(pair)) if keep else None
        )
    except SeqbayesError as error:
        return pickle.dumps(error)
    return pickle.dumps((timeline.table, checkpoints, filter_of(timeline.final)))


def _result(future: Any) -> tuple[pl.DataFrame, list[tuple[int, Checkpoint]], Any]:
    with cluster.explaining():
        outcome = pickle.loads(cluster.await_result(future))
    if isinstance(outcome, SeqbayesError):
        raise outcome
    return outcome  # type: ignore[no-any-return]
