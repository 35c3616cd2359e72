"""`elapsed`, the time since the prior held: one more column, unless the data has its own of that name."""

import attrs
import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.errors import DataError
from seqbayes.scenario.cells import Cells
from seqbayes.scenario.columns import ELAPSED
from seqbayes.scenario.rows import Rows, Source
from seqbayes.tables import Column, ReadOptions, column


def origins_of(source: Source, rows: Rows, earlier: dict[int, float | None]) -> Array | None:
    """The tick at which each key's prior held, or None if nothing counts from it.

    `earlier` has the same for each key that began before these rows.
    """
    table, joined, count = rows.cells.table, rows.cells.joined, len(rows.starts) - 1
    counted = ELAPSED in source.uses and ELAPSED not in table and (joined is None or ELAPSED not in joined)
    if any((origin is not None) != counted for origin in earlier.values()):
        raise DataError(
            f'{table.name} {"lacks" if counted else "has"} a column "{ELAPSED}", unlike the earlier rows. '
            "Give it on every row or on none."
        )
    if not counted:
        return None
    firsts = np.zeros(count) if rows.clock is None else np.fmin.reduceat(rows.clock.ticks, rows.starts[:-1])
    origins: Array = np.fmin(firsts, source.start)
    origins[list(earlier)] = np.fmin(origins[list(earlier)], np.array(list(earlier.values()), float))
    return origins


def with_elapsed(source: Source, rows: Rows, origins: Array, steps: Array) -> Cells:
    """Without times, each row is one unit after the last, so it is the row's step."""
    table, clock = rows.cells.table, rows.clock
    times = steps if clock is None else clock.since(np.repeat(origins, np.diff(rows.starts)), source.data.unit)
    cells = column.Cells(pl.Series(times, dtype=pl.Float64))
    added = Column.read(ELAPSED, cells, table.origin, ReadOptions(), None, None)
    return attrs.evolve(rows.cells, table=attrs.evolve(table, columns={**table.columns, ELAPSED: added}))
