"""Observations of one distribution, joined and then written in as few rows as will give the same likelihood."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.expr import Labels, Scope, Value, as_labels, as_numbers
from seqbayes.likelihoods.bounds import Relation
from seqbayes.likelihoods.observations import Observations


def merged_rows(
    parts: Sequence[Observations],
    covariates: Sequence[Scope],
    summarise: Callable[[Array, Array], tuple[Array, Array] | None],
) -> tuple[Observations, dict[str, Value]]:
    """Identical rows become one with a count. Without covariates, `summarise` may stand in for the exact values."""
    columns = [
        joined_columns([part.values for part in parts]),
        np.concatenate([_filled(part.relations, len(part)) for part in parts]),
        np.concatenate([_filled(part.uppers, len(part)) for part in parts]),
        *(joined_columns([each[name] for each in covariates]) for name in covariates[0]),
    ]
    rows, counts = _counted(columns, np.concatenate([part.weights for part in parts]))
    values, relations, uppers, *others = (column[rows] for column in columns)
    exact = relations == Relation.EXACT
    if not others and exact.sum() > 2 and (summary := summarise(as_numbers(values)[exact], counts[exact])):
        few, their_counts = summary
        values, counts = np.r_[few, as_numbers(values)[~exact]], np.r_[their_counts, counts[~exact]]
        relations, uppers = (np.r_[np.zeros(len(few)), rest[~exact]] for rest in (relations, uppers))
    seen = Observations(values, counts=None if (counts == 1).all() else counts)
    seen = seen if exact.all() else attrs.evolve(seen, relations=relations.astype(np.int8), uppers=uppers)
    return seen, dict(zip(covariates[0], others, strict=True))


def _counted(columns: list[Value], weights: Array) -> tuple[Array, Array]:
    """One row of each set of identical rows that have any weight, and the set's total weight."""
    keys = np.array([column.codes if isinstance(column, Labels) else column for column in columns], float)
    order = np.flatnonzero(weights)
    order = order[np.lexsort(keys[:, order])]
    starts = np.flatnonzero(np.diff(keys[:, order], prepend=np.nan).any(axis=0))
    return order[starts], np.add.reduceat(weights[order], starts)


def _filled(values: Array | None, rows: int) -> Array:
    return np.zeros(rows) if values is None else np.nan_to_num(values)


def joined_columns(columns: list[Value]) -> Value:
    """One after another. If any holds labels, all become labels."""
    if not any(isinstance(column, Labels) for column in columns):
        return np.concatenate(columns)
    parts = [as_labels(column) for column in columns]
    positions = {level: i for i, level in enumerate(dict.fromkeys(level for part in parts for level in part.levels))}
    codes = [np.array([*(positions[level] for level in part.levels), -1])[part.codes] for part in parts]
    return Labels(np.concatenate(codes), tuple(positions))
