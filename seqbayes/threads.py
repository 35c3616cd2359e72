"""Work on large arrays, shared among threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_WORTH_A_THREAD = 2**21  # numbers, which take about a millisecond to read


def shared_out(function: Callable[[Item], Result], items: Sequence[Item], numbers: int) -> list[Result]:
    """The function of each item. A second thread takes half of them, if they hold enough numbers to repay it."""
    if numbers < _WORTH_A_THREAD:
        return list(map(function, items))
    with ThreadPoolExecutor(1) as helper:
        later = helper.submit(lambda: list(map(function, items[len(items) // 2 :])))
        return [*map(function, items[: len(items) // 2]), *later.result()]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
