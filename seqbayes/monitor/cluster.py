"""A Dask cluster that can be relied on: it answers, it runs this very code, and it fails with one message."""

import contextlib
import logging
import signal
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

from seqbayes.errors import DataError, shorten
from seqbayes.hangs import within
from seqbayes.saving.cache import stamp

_CONNECT_SECONDS, _WORKER_SECONDS = 10, 60
_LOOPBACK = "127.0.0.1"


class ClusterError(DataError):
    """No row is to blame."""


@contextlib.contextmanager
def client_of(workers: int | None, address: str | None) -> Iterator[Any]:
    """A client of the cluster at an address, or else of so many new local workers."""
    try:
        import distributed
    except ImportError:
        raise DataError('workers need Dask. Install it with: pip install "seqbayes[cluster]"') from None

    class Client(distributed.Client):  # type: ignore[misc]
        def __del__(self) -> None:
            """One that failed to connect would try again here, only to say goodbye."""

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Sending large graph")  # scattered rows would be lost with their worker
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()  # Dask logs each lost connection with a traceback. What matters becomes a ClusterError
        # Workers take after the thread that starts them. On Ctrl-C the pool lets it finish, so that they are closed.
        with ThreadPoolExecutor(1, initializer=_block_ctrl_c) as thread:
            cluster = address or thread.submit(lambda: stack.enter_context(local_cluster(workers))).result()
        try:
            # Dask's own timeout does not cover a port that accepts the connection, and then says nothing.
            client = within(
                1.5 * _CONNECT_SECONDS, lambda: Client(cluster, timeout=_CONNECT_SECONDS, set_as_default=False)
            )
            stack.callback(_close, client)
            await_threads(client)
            stamps = within(_WORKER_SECONDS, lambda: client.run(stamp, on_error="return"))
        except Exception as error:  # what is at the address may be any program, and may send anything
            raise ClusterError(
                f"the cluster at {shorten(address or _LOOPBACK)} cannot be used ({_cause(error)}). Give the address "
                "of a running Dask scheduler that has workers, as in tcp://host:8786, and not that of its dashboard."
            ) from None
        if others := [worker for worker, theirs in stamps.items() if theirs != stamp()]:
            raise other_version(f"the worker at {others[0]}")
        yield client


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


def _block_ctrl_c() -> None:
    """A terminal signals every process of the run. Only the first should hear, and it stops the others in order."""
    if sys.platform != "win32":
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # starting it would lift the block
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def _close(client: Any) -> None:
    with contextlib.suppress(OSError):  # a scheduler that has gone must not hide the run's own outcome
        client.close(timeout=_CONNECT_SECONDS)


def await_threads(client: Any) -> int:
    """How many threads the cluster has, once it has any."""

    def count() -> int:
        if not (threads := sum(client.nthreads().values())):
            client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        return threads or 1

    return within(_WORKER_SECONDS + _CONNECT_SECONDS, count)


def await_result(future: Any) -> Any:
    """A task may take hours, but only while the scheduler answers and has a worker for it."""
    while not future.done():
        try:
            return future.result(timeout=_CONNECT_SECONDS)
        except TimeoutError:
            await_threads(future.client)
    return future.result()


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    from distributed import KilledWorker

    try:
        yield
    except (KilledWorker, CancelledError, ImportError, OSError) as error:
        raise ClusterError(
            f"the cluster could not finish the run ({_cause(error)}). Check that its scheduler is up, "
            "and that its workers have enough memory and this version of seqbayes."
        ) from None


def other_version(worker: str) -> ClusterError:
    return ClusterError(
        f"{worker} does not run this version of seqbayes, so its results could differ. "
        "Install this very version on the scheduler and on every worker, and restart them."
    )


def _cause(error: BaseException) -> str:
    if isinstance(error, MemoryError):  # another program's reply, read as the length of a message
        return "its reply is not Dask's"
    return shorten(error, 150) or "it does not answer"
