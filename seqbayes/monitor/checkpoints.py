"""Each key's belief, in the state or on its way there.

A cloud of particles takes ten times as long to write and read back as to update. So while rows come a few at a time,
the latest keys' beliefs wait in memory. The one in the file is then some rows behind, and those rows are there too.
"""

import json
from collections.abc import Collection

import attrs

from seqbayes.beliefs.belief import belief_of, checksum_of, filter_of
from seqbayes.monitor.entries import compact
from seqbayes.monitor.store import Store
from seqbayes.saving.cache import read_cache, write_cache
from seqbayes.scenario.execution import Checkpoint

_MOST_BEHIND = 256
"""Rows of a key that may have to be taken again, if the state was not closed."""
_MOST_WAITING = 16


def read(store: Store, keys: Collection[str]) -> dict[str, Checkpoint]:
    points = {key: store.waiting[key] for key in keys if key in store.waiting}
    for key, text, belief in store.beliefs(key for key in keys if key not in store.waiting):
        carried = json.loads(text)
        held, alerts = belief_of(read_cache(belief), carried.pop("seen")), tuple(carried.pop("alerts"))
        points[key] = Checkpoint(belief=held, alerts=alerts, **carried)
    if len(points) < len(keys):
        raise store.damaged("a key has no belief")
    return points


def keep(store: Store, key: str, before: Checkpoint | None, after: Checkpoint, rows: int) -> None:
    """Where a key stands after a batch of so many rows, of all keys together.

    One that started afresh is written at once, since the belief in the file is then of other rows. So is one from a
    long batch, whose arrays it may hold on to.
    """
    store.waiting.pop(key, None)
    if before is None or rows >= _MOST_BEHIND:
        _write(store, key, after)
        return
    if after.step // _MOST_BEHIND > before.step // _MOST_BEHIND:
        _write(store, key, after)
    store.waiting[key] = after
    flush(store, leaving=_MOST_WAITING)


def flush(store: Store, leaving: int = 0) -> None:
    """Write those that have waited longest."""
    while len(store.waiting) > leaving:
        _write(store, key := next(iter(store.waiting)), store.waiting.pop(key))


def _write(store: Store, key: str, point: Checkpoint) -> None:
    carried = attrs.asdict(point, recurse=False)
    carried["seen"] = checksum_of(belief := carried.pop("belief"))
    store.put_belief(key, compact(carried), write_cache(filter_of(belief), fold=True))
