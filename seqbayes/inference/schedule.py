"""What `transition=` and `times=` mean: the order of a series' rows, and the gaps between them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import ArrayLike

from seqbayes.arrays import Array
from seqbayes.errors import DataError, SeqbayesError
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Likelihood
from seqbayes.runner.series import Clock
from seqbayes.transitions import Move


@attrs.frozen(eq=False)
class Schedule:
    rows: int
    order: Array | None = None
    """Where each row was among the observations, if there are times to sort them by."""
    clock: Clock | None = None

    @classmethod
    def read(cls, sensors: Sequence[Likelihood], times: ArrayLike | None) -> Self:
        rows = _count_rows(sensors)
        if times is None:
            return cls(rows)
        clock = _read_times(times, rows)
        return cls(rows, order := np.argsort(clock.ticks, kind="stable"), clock.take(order))

    def steps(self, sensors: Sequence[Likelihood], transition: Any, unknowns: tuple[str, ...]) -> Steps:
        gaps = np.broadcast_to(1.0, self.rows) if self.clock is None else self.clock.gaps(np.array([0, self.rows]))
        moves = () if transition is None else (Move.read(transition, unknowns, gaps),)
        return Steps(self.rows, moves, tuple(s if self.order is None else s.take(self.order) for s in sensors))

    def place(self, row: int) -> str:
        return f"observation {self._given(row) + 1}"

    def _given(self, row: int) -> int:
        return row if self.order is None else int(self.order[row])

    @contextlib.contextmanager
    def placing_errors(self) -> Iterator[None]:
        """Give an error that blames a row its place among the observations as they were given."""
        try:
            yield
        except SeqbayesError as error:
            if error.row is None:
                raise
            raise type(error)(f"{self.place(error.row)}: {error}", self._given(error.row)) from None


def _count_rows(sensors: Sequence[Likelihood]) -> int:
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
