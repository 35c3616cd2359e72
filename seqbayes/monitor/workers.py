"""Keys on other cores or machines. No key depends on another, so each Dask task is a smaller job of whole keys."""

import contextlib
import functools
import itertools
import logging
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, Protocol

import attrs
import numpy as np
import polars as pl

from seqbayes.beliefs.belief import filter_of
from seqbayes.errors import DataError, SeqbayesError, shorten
from seqbayes.hangs import within
from seqbayes.inference.timeline import Timeline
from seqbayes.monitor.results import stacked
from seqbayes.saving.cache import stamp
from seqbayes.scenario.execution import Checkpoint, Job

_SHARES_PER_THREAD = 8  # enough to even out slow keys, and to lose little with a worker
_CONNECT_SECONDS, _WORKER_SECONDS = 10, 60
_LOOPBACK = "127.0.0.1"


class ClusterError(DataError):
    """No row is to blame."""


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
        # Workers take after the thread that starts them. On Ctrl-C the pool lets it finish, so that they are closed.
        with ThreadPoolExecutor(1, initializer=_block_ctrl_c) as thread:
            cluster = address or thread.submit(lambda: stack.enter_context(local_cluster(workers))).result()
        try:
            # Dask's own timeout does not cover a port that accepts the connection, and then says nothing.
            connect = functools.partial(distributed.Client, cluster, timeout=_CONNECT_SECONDS, set_as_default=False)
            client = within(_CONNECT_SECONDS * 1.5, connect)
            stack.callback(_close, client)
            _await_workers(client)
            stamps = within(_WORKER_SECONDS, lambda: client.run(stamp, on_error="return"))
        except (OSError, ValueError, ImportError) as error:
            raise ClusterError(
                f"the cluster at {shorten(address or _LOOPBACK)} cannot be used ({_cause(error)}). "
                "Give the address of a running Dask scheduler that has workers, as in tcp://host:8786."
            ) from None
        if others := [worker for worker, theirs in stamps.items() if theirs != stamp()]:
            raise _other_version(f"the worker at {others[0]}")
        yield functools.partial(spread, client)


def _block_ctrl_c() -> None:
    """A terminal signals every process of the run. Only the first should hear, and it stops the others in order."""
    if sys.platform != "win32":
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # starting it would lift the block
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def _await_workers(client: Any) -> int:
    """How many threads the cluster has, once it has any."""

    def count() -> int:
        if not client.nthreads():
            client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        return max(sum(client.nthreads().values()), 1)

    return within(_WORKER_SECONDS + _CONNECT_SECONDS, count)


def _close(client: Any) -> None:
    with contextlib.suppress(OSError):  # a scheduler that has gone must not hide the run's own outcome
        client.close(timeout=_CONNECT_SECONDS)


def _cause(error: BaseException) -> str:
    return shorten(error, 150) or "it does not answer"


def _other_version(worker: str) -> ClusterError:
    return ClusterError(
        f"{worker} does not run this version of seqbayes, so its results could differ. "
        "Install this very version on the scheduler and on every worker, and restart them."
    )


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
    with _explaining():
        shares = _SHARES_PER_THREAD * _await_workers(client)
    cuts = np.unique(
        np.r_[np.searchsorted(starts, np.linspace(0, starts[-1], shares, endpoint=False)), len(starts) - 1]
    )
    if len(cuts) == 2:
        return job.run(latest=latest, smooth=smooth, progress=True, on_checkpoint=on_checkpoint)
    plan = attrs.evolve(job.plan, source=attrs.evolve(job.plan.source))  # without the join, which the rows carry
    futures = []
    for first, last in itertools.pairwise(cuts.tolist()):
        share = plan, job.rows.take(np.arange(starts[first], starts[last])), job.resumed[first:last]
        with _explaining():
            task = _work, stamp(), pickle.dumps(share), latest, smooth, bool(on_checkpoint)
            futures.append(client.submit(*task, pure=False))
    tables = []
    for first in cuts[:-1].tolist():
        table, checkpoints, final = _result(futures.pop(0))
        tables.append(table)
        for key, checkpoint in checkpoints if on_checkpoint else ():
            on_checkpoint(first + key, checkpoint)  # type: ignore[misc]
    return Timeline(stacked(plan, tables), final, job.series, smooth, job.notes)


def _work(version: str, share: bytes, latest: bool, smooth: bool, keep: bool) -> bytes:
    """An error is returned, so that the one raised is the first key's, as it would be alone."""
    if version != stamp():
        return pickle.dumps(_other_version("a worker that joined during the run"))
    checkpoints: list[tuple[int, Checkpoint]] = []
    try:
        timeline = Job.prepare(*pickle.loads(share)).run(
            latest=latest, smooth=smooth, on_checkpoint=(lambda *pair: checkpoints.append(pair)) if keep else None
        )
    except SeqbayesError as error:
        return pickle.dumps(error)
    return pickle.dumps((timeline.table, checkpoints, filter_of(timeline.final)))


def _result(future: Any) -> tuple[pl.DataFrame, list[tuple[int, Checkpoint]], Any]:
    with _explaining():
        while (pickled := _poll(future)) is None:
            _await_workers(future.client)  # a share may take hours, but only while there is someone to work on it
    if isinstance(outcome := pickle.loads(pickled), SeqbayesError):
        raise outcome
    return outcome  # type: ignore[no-any-return]


def _poll(future: Any) -> Any:
    with contextlib.suppress(TimeoutError):
        return future.result(timeout=_CONNECT_SECONDS)
    return None


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    from distributed import KilledWorker

    try:
        yield
    except (KilledWorker, CancelledError, ImportError, OSError) as error:
        raise ClusterError(
            f"the cluster could not finish the run ({_cause(error)}). Check that its scheduler is up, "
            "and that its workers have enough memory and this version of seqbayes."
        ) from None
