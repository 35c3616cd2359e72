"""A state file, from Python."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from seqbayes.beliefs.belief import Belief
from seqbayes.errors import DataError, shorten
from seqbayes.expr.labels import composed
from seqbayes.hangs import refuse_broken_fork
from seqbayes.inference.timeline import announce
from seqbayes.scenario.scenario import Scenario, plan_of

if TYPE_CHECKING:
    import polars as pl

    from seqbayes.monitor.stream import Computed


class Monitor:
    """A scenario whose rows and beliefs are kept in a file. The result depends only on the scenario and the rows.

    Each call is saved whole before it returns, or not at all if it raises. The file is locked until `close`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder, Monitor("plant-qc", f"{folder}/plant.db") as plant:
    ...     test = {"test": "T1", "cast": "2025-03-03", "mix": "C30-B", "strength_mpa": 40.0}
    ...     plant.add(test).height, plant.add(test).height, plant.latest()["step"].item()
    (1, 0, 1)
    """

    def __init__(self, scenario: Scenario | str | os.PathLike[str], state: str | os.PathLike[str]) -> None:
        from seqbayes.monitor.pooled import synchroniser_of  # it loads polars, which `import seqbayes` must not

        refuse_broken_fork()
        self._synchroniser = synchroniser_of(plan_of(scenario), Path(state))
        self.notes: tuple[str, ...] = ()
        """What the last call had to say besides its rows: that the model has changed, say."""

    def add(self, rows: Any) -> "pl.DataFrame":
        """Add rows, or replace them by `id`: a dict, a list of dicts, a frame or a path. Gives the rows computed."""
        if rows is None:
            raise DataError("add needs rows. To read the scenario's own data, call sync().")
        refuse_broken_fork()
        table = self._synchroniser.plan.source.read([rows] if isinstance(rows, Mapping) else rows)
        return self._announce(self._synchroniser.add(table))

    def sync(self, data: Any = None) -> "pl.DataFrame":
        """Take a snapshot of all rows, by default the scenario's own data. Others vanish. Gives the rows computed."""
        return self._announce(self._synchroniser.sync(data))

    def latest(self) -> "pl.DataFrame":
        """Each key's last row."""
        self.notes = self._synchroniser.refresh().notes
        return self._synchroniser.latest()

    def belief(self, *key: object) -> Belief:
        """A key's belief after its last row. Give a value for each column of `data.key`."""
        self.notes = self._synchroniser.refresh().notes
        if (belief := self._synchroniser.belief([composed(str(part)) for part in key])) is None:
            raise DataError(
                f"{self._synchroniser.store.path} has no rows of the key {shorten(key)}. latest() lists the keys."
            )
        return belief

    def close(self) -> None:
        self._synchroniser.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Monitor({self._synchroniser.plan.title!r}, {str(self._synchroniser.store.path)!r})"

    def _announce(self, batch: "Computed") -> "pl.DataFrame":
        self.notes = batch.notes
        announce(batch.table)
        return batch.table
