"""Waits that would never end become errors."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from seqbayes.errors import SeqbayesError

Result = TypeVar("Result")

_IMPORTING_PROCESS = os.getpid()
_POLARS_SECONDS = 5  # for a millisecond's work


def within(seconds: float, call: Callable[[], Result]) -> Result:
    """The call's result, or a `TimeoutError`. A call that hangs is left on a thread that does not hold up the exit."""
    outcome = Future[Result]()

    def attempt() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return outcome.result(seconds)


def refuse_broken_fork() -> None:
    """A fork copies no threads. If the parent had started those of polars, the child would wait for them for ever."""
    from multiprocessing import parent_process

    if (os.getpid() != _IMPORTING_PROCESS or parent_process()) and not _polars_answers(os.getpid()):
        raise SeqbayesError(
            "this process was forked from one that had used polars, which makes seqbayes's tables and cannot work "
            'after a fork. Start processes with multiprocessing.get_context("spawn"), or use threads.'
        )


@functools.cache
def _polars_answers(process: int) -> bool:
    """Asked once in each process. A child whose parent had only imported polars is sound."""
    import polars as pl

    try:
        within(_POLARS_SECONDS, lambda: pl.DataFrame({"a": [1]}).with_columns(b=pl.col("a") + 1, c=1))
    except TimeoutError:
        return False
    return True
