"""Keys on other cores or machines. No key depends on another, so each Dask task is a smaller job of whole keys."""

import contextlib
import functools
import itertools
import logging
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import attrs
import numpy as np
import polars as pl

from seqbayes.beliefs.belief import filter_of
from seqbayes.errors import DataError, SeqbayesError, shorten
from seqbayes.inference.timeline import Timeline
from seqbayes.monitor.results import stacked
from seqbayes.scenario.execution import Checkpoint, Job

_SHARES_PER_THREAD = 8  # enough to even out slow keys, and to lose little with a worker
_CONNECT_SECONDS, _WORKER_SECONDS = 10, 60
_LOOPBACK = "127.0.0.1"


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
    try:
        import distributed
    except ImportError:
        raise DataError('workers need Dask. Install it with: pip install "seqbayes[cluster]"') from None
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Sending large graph")  # scattered rows would be lost with their worker
        cluster = address or stack.enter_context(local_cluster(workers))
        try:
            client = distributed.Client(cluster, timeout=_CONNECT_SECONDS, set_as_default=False)
            stack.enter_context(client).wait_for_workers(1, timeout=_WORKER_SECONDS)
        except (OSError, ValueError) as error:
            raise DataError(
                f"the cluster at {shorten(address or _LOOPBACK)} cannot be used ({shorten(error, 150)}). "
                "Give the address of a running Dask scheduler that has workers, as in tcp://host:8786."
            ) from None
        yield functools.partial(spread, client)


def local_cluster(workers: int | None) -> Any:
    import distributed

    # Even with no dashboard, the scheduler and each worker serve a status page, so each is given its address.
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host=_LOOPBACK,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"},
        worker_dashboard_address=None,
        memory_limit=0,
        silence_logs=logging.CRITICAL,
    )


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
    shares = _SHARES_PER_THREAD * max(sum(client.nthreads().values()), 1)
    cuts = np.unique(
        np.r_[np.searchsorted(starts, np.linspace(0, starts[-1], shares, endpoint=False)), len(starts) - 1]
    )
    if len(cuts) == 2:
        return job.run(latest=latest, smooth=smooth, progress=True, on_checkpoint=on_checkpoint)
    plan = attrs.evolve(job.plan, source=attrs.evolve(job.plan.source))  # without the join, which the rows carry
    futures = []
    for first, last in itertools.pairwise(cuts.tolist()):
        share = plan, job.rows.take(np.arange(starts[first], starts[last])), job.resumed[first:last]
        futures.append(client.submit(_work, pickle.dumps(share), latest, smooth, bool(on_checkpoint), pure=False))
    tables = []
    for first in cuts[:-1].tolist():
        table, checkpoints, final = _result(futures.pop(0))
        tables.append(table)
        for key, checkpoint in checkpoints if on_checkpoint else ():
            on_checkpoint(first + key, checkpoint)  # type: ignore[misc]
    return Timeline(stacked(plan, tables), final, job.series, smooth, job.notes)


def _work(share: bytes, latest: bool, smooth: bool, keep: bool) -> bytes:
    """An error is returned, so that the one raised is the first key's, as it would be alone."""
    checkpoints: list[tuple[int, Checkpoint]] = []
    try:
        timeline = Job.prepare(*pickle.loads(share)).run(
            latest=latest, smooth=smooth, on_checkpoint=(lambda *pair: checkpoints.append(pair)) if keep else None
        )
    except SeqbayesError as error:
        return pickle.dumps(error)
    return pickle.dumps((timeline.table, checkpoints, filter_of(timeline.final)))


def _result(future: Any) -> tuple[pl.DataFrame, list[tuple[int, Checkpoint]], Any]:
    from concurrent.futures import CancelledError

    from distributed import KilledWorker

    try:
        outcome = pickle.loads(future.result())
    except (KilledWorker, CancelledError, ImportError) as error:
        raise DataError(
            f"the cluster could not finish the run ({shorten(error, 150)}). Check that its scheduler is up, "
            "and that its workers have enough memory and this version of seqbayes."
        ) from None
    if isinstance(outcome, SeqbayesError):
        raise outcome
    return outcome  # type: ignore[no-any-return]
