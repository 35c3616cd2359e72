"""The state of a fleet that shares unknowns. A row of any key changes every key, so all are computed again, or none.

The state holds the rows and each key's last result, but no beliefs: those depend on the whole fleet.
"""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs
import polars as pl

from seqbayes.beliefs.belief import Belief, belief_of
from seqbayes.monitor import results
from seqbayes.monitor.entries import compact, digest_of, joined_meanings, key_names
from seqbayes.monitor.store import Entry, Standing
from seqbayes.monitor.stream import Computed
from seqbayes.monitor.synchroniser import Changes, Synchroniser
from seqbayes.runner.future import Horizon, parted
from seqbayes.scenario.execution import Job
from seqbayes.scenario.plan import Plan
from seqbayes.scenario.rows import Rows
from seqbayes.tables import Table


def synchroniser_of(plan: Plan, path: Path, *arguments: Any, **options: Any) -> Synchroniser:
    return (PooledSynchroniser if plan.shared else Synchroniser)(plan, path, *arguments, **options)


class PooledSynchroniser(Synchroniser):
    def add(self, table: Table) -> Computed:
        return self.add_all([table])

    def add_all(self, tables: Iterable[Table]) -> Computed:
        """Add some batches of rows, and only then compute. All are saved, or none."""
        with self.store.transaction():
            notes, stale = self._adopt_scenario(snapshot=False) or Changes()
            for table in tables:
                notes += self._store(table).notes
            return self._catch_up(Changes(tuple(dict.fromkeys(notes)), stale), self._undelivered())

    def belief(self, key: Sequence[str]) -> Belief | None:
        names = key_names(rows := self.all_rows())
        if (name := compact(list(key))) not in names:
            return None
        pooling = (job := Job.prepare(self.plan, rows)).pooling
        assert pooling is not None
        return belief_of(pooling.pool.member(index := names.index(name)), job.series.checksum(index))

    def forecast(self, horizon: Horizon, lasts: pl.DataFrame) -> pl.DataFrame:
        return parted(self.run(Job.prepare(self.plan, self.all_rows(), horizon=horizon)).table, horizon)[1]

    def _catch_up(self, changes: Changes | None, delivered: dict[str, int]) -> Computed:
        """Every key is settled, even if only some have undelivered rows."""
        return super()._catch_up(changes or Changes(), delivered)

    def _settle(
        self,
        rows: Rows,
        entries: list[Entry],
        standings: dict[str, Standing],
        delivered: dict[str, int],
        stale: bool = False,
        arriving: bool = False,
    ) -> Computed:
        keys, starts = key_names(rows), rows.starts.tolist()
        spans = [entries[start:end] for start, end in itertools.pairwise(starts)]
        digests = dict(zip(keys, map(digest_of, joined_meanings(self.plan.source, rows), spans), strict=True))
        changed = digests != {key: each.digest for key, each in standings.items()}
        if not (changed or stale or delivered):
            return self._nothing()
        self.store.forget(standings)
        if not len(rows):
            return self._nothing()
        timeline = self.run(Job.prepare(self.plan, attrs.evolve(rows, notes=())))
        lasts = zip(keys, spans, timeline.table.iter_rows(named=True), strict=True)
        self.store.put_standings(
            [Standing(k, len(own), None, digests[k], own[-1].place, compact(r)) for k, own, r in lasts]
        )
        if self.redeliver and changed:
            self.store.put_undelivered(dict.fromkeys(keys, 0))
        return Computed(timeline.table if changed or delivered else results.no_rows(self.plan), timeline.notes)
