"""Keys and ids. They are text, so "007" is not "7"."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.errors import DataError, shorten, suggest
from seqbayes.scenario.cells import Cells
from seqbayes.tables import Table
from seqbayes.tables.footer import SUMMARY


def rank_keys(table: Table, names: Sequence[str]) -> tuple[Array, list[pl.Series]]:
    """The rank of each row's key among the keys sorted as text, and those keys, a column at a time."""
    codes: Array = np.zeros(len(table), np.int32)
    keys: list[pl.Series] = []
    for name in names:
        positions, levels = table[name].labels()
        texts = pl.Series(name, levels, pl.String)
        order = texts.arg_sort().to_numpy()
        ranks, texts = np.argsort(order).astype(np.int32)[positions], texts.gather(order)
        if not keys:
            codes, keys = ranks, [texts]
            continue
        pairs, codes = np.unique(codes.astype(np.int64) * len(texts) + ranks, return_inverse=True)
        keys = [*(column.gather(pairs // len(texts)) for column in keys), texts.gather(pairs % len(texts))]
    return codes, keys


def _spelt(keys: Sequence[pl.Series]) -> pl.Series:
    """One text for each key."""
    return pl.select(pl.concat_str([pl.lit(column) for column in keys], separator="\x1f")).to_series()


def _shown(key: str) -> str:
    return shorten(key.replace("\x1f", ", "))


def doubtful_keys(keys: Sequence[pl.Series]) -> list[str]:
    """Notes of keys that may not be meant: two that differ only in case, and a row of totals."""
    if not keys:
        return []
    spelt = _spelt(keys)
    alike, totals = spelt.filter(spelt.str.to_lowercase().is_duplicated()), spelt.filter(keys[0].str.contains(SUMMARY))
    notes = [
        f'Some keys, such as "{_shown(key)}", differ from another only in case. They are kept apart.'
        for key in alike[:1]
    ]
    return notes + [
        f'"{_shown(key)}" is run as a key. If it sums up the others, leave it out with data.where.'
        for key in totals[:1]
    ]


def look_up(table: Table, join: Table, names: Sequence[str]) -> Array:
    """For each row of the table, the row of the join with its key; failing that, with it in another case; or -1."""
    codes, keys = rank_keys(table, names)
    wanted, listed = _spelt(keys), _spelt([join[name].text() for name in names])
    if (twice := listed.is_duplicated() & listed.is_not_null()).any():
        row = int(twice.arg_true()[-1])
        raise DataError(f'{join.place(row)}: the key "{_shown(listed[row])}" is listed twice. Keep one row for it.')
    found = np.full(len(wanted), -1)
    for asked, offered in (wanted.str.to_lowercase(), listed.str.to_lowercase()), (wanted, listed):
        usable = offered.is_unique() & offered.is_not_null()
        rows = asked.replace_strict(offered.filter(usable), usable.arg_true(), default=-1, return_dtype=pl.Int64)
        found = np.where(rows.to_numpy() < 0, found, rows.to_numpy())
    return np.asarray(found[codes])


def not_listed(table: Table, join: Table, names: Sequence[str]) -> Callable[[int], str]:
    """What to say of a row whose key the join lacks. A near match is slow to find, so only one is looked for."""
    hinted = False

    def say(row: int) -> str:
        nonlocal hinted
        key, near = shorten(", ".join(table[name].cell(row) for name in names)), ""
        if not hinted:
            listed = _spelt([join[name].text() for name in names]).drop_nulls().head(10_000)
            near, hinted = suggest(key, map(_shown, listed)), True
        hint = f" {near}" if near.startswith("Did") else ""
        return f'{table.place(row)}: the key "{key}" is not in {join.name}. Add a row for it there.{hint}'

    return say


def each_id_once(cells: Cells, name: str, columns: Sequence[str]) -> Cells:
    """A row that is repeated counts once. Two different rows with one id are an error."""
    table = cells.table
    if (blank := table[name].blank).any():
        raise DataError(f"{table.place(int(blank.argmax()), name)}: the id is blank. Give every row one.")
    ids = table[name].text()
    if (first := ids.is_first_distinct()).all():
        return cells
    contents = pl.DataFrame({str(i): table[column].text() for i, column in enumerate(columns)})
    if (clash := contents.select(pl.struct(pl.all()).is_first_distinct()).to_series() & ~first).any():
        row = int(clash.arg_true()[0])
        earlier = table.place(int((ids == ids[row]).arg_true()[0]))
        raise DataError(
            f'{table.place(row, name)}: the id "{shorten(ids[row])}" also names a different row ({earlier}). '
            "Remove the outdated one, or give each its own id."
        )
    return cells.take(first.to_numpy())
