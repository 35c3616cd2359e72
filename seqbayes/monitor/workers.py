"""Keys on other cores or machines. Each Dask task is a smaller job of whole keys.

Where keys share unknowns, a task is instead the log likelihood of a block of keys, at some values of those.
"""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.beliefs.belief import filter_of
from seqbayes.errors import SeqbayesError
from seqbayes.filters.nested.inner import Points
from seqbayes.filters.pooled.likelihood import Block, Summer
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
    if job.pooling:
        with job.pooling.likelihood.summed_by(_summer(client, job.pooling.likelihood.blocks)):
            return job.run(latest=latest, smooth=smooth, progress=True)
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
        if on_checkpoint:
            for key, checkpoint in checkpoints:
                on_checkpoint(first + key, checkpoint)
    return Timeline(stacked(plan, tables, job.horizon), final, job.series, smooth, job.notes)


def _summer(client: Any, blocks: Sequence[Block]) -> Summer:
    """Each block stays with the worker that first takes it. Dask sends it again if that one dies."""
    with cluster.explaining():
        held = [client.submit(_unpack, stamp(), pickle.dumps(block), pure=False) for block in blocks]

    def each_block(points: Points) -> list[Array]:
        with cluster.explaining():
            message = pickle.dumps(Points(points.scope))
            futures = [client.submit(_log_value, stamp(), block, message, pure=False) for block in held]
        return list(map(_result, futures))

    return each_block


def _unpack(version: str, block: bytes) -> Block | None:
    return pickle.loads(block) if version == stamp() else None


def _log_value(version: str, block: Block | None, points: bytes) -> bytes:
    if block is None or version != stamp():
        return pickle.dumps(cluster.other_version("a worker that joined during the run"))
    try:
        return pickle.dumps(block.log_value(pickle.loads(points)))
    except SeqbayesError as error:
        return pickle.dumps(error)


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


def _result(future: Any) -> Any:
    with cluster.explaining():
        outcome = pickle.loads(cluster.await_result(future))
    if isinstance(outcome, SeqbayesError):
        raise outcome
    return outcome
