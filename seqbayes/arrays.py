"""Array types and the few helpers that every layer needs."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]

Numbers: TypeAlias = Any
"""A float, an array of floats, or anything else that NumPy's ufuncs take. Shapes broadcast."""

# Overflow and log(0) are how a formula reaches its limits, so they are no cause for a warning.
quiet = np.errstate(all="ignore")


def is_whole(value: Any) -> bool:
    return isinstance(value, int | np.integer) or (isinstance(value, float) and value.is_integer())


def frozen_array(values: ArrayLike) -> Array:
    """A read-only copy, so that neither the caller nor a later step can change it."""
    array = np.array(values, float)
    array.setflags(write=False)
    return array


def compact(values: Numbers) -> Numbers:
    """One row, if the array is that row broadcast down its first axis. Work on it then costs nothing."""
    return values[:1] if getattr(values, "strides", ())[:1] == (0,) else values


def side_by_side(parts: Sequence[Numbers]) -> Array:
    """Numbers or arrays, broadcast against each other and laid along a new last axis."""
    if not (arrays := {i: part for i, part in enumerate(parts) if getattr(part, "ndim", 0)}):
        return np.array(parts, float)
    whole = np.empty((*np.broadcast_shapes(*(part.shape for part in arrays.values())), len(parts)))
    if len(arrays) < len(parts):  # one pass for all the plain numbers, which are most of a large matrix
        whole[...] = [0.0 if i in arrays else part for i, part in enumerate(parts)]
    for i, part in arrays.items():
        whole[..., i] = part
    return whole


def dot(a: Array, b: Array) -> Numbers:
    """The sum of products along the last axis. Unlike `@`, it rounds alike on any number of threads."""
    return np.einsum("...i,...i->...", a, b)


def everywhere(holds: Numbers) -> bool:
    """`np.all`, which takes longer to start than to read a few thousand values."""
    return holds is True or bool(np.count_nonzero(holds) == holds.size if type(holds) is np.ndarray else np.all(holds))


def log_complement(log_p: Numbers) -> Numbers:
    """`log(1 - p)` from `log(p)`."""
    return np.where(log_p > -np.log(2), np.log(-np.expm1(log_p)), np.log1p(-np.exp(log_p)))


def log_sum_exp(logs: Array, axis: int | None = None) -> Numbers:
    """`log(sum(exp(logs)))`. Many times quicker than SciPy's on the small arrays of one step."""
    peak = np.max(logs, axis=axis, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0.0)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(logs - peak).sum(axis=axis)) + np.squeeze(peak, axis=axis)
