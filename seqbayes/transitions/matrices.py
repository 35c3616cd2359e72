"""Transition matrices in log space, so that a chance of 1e-400 is kept and a chance of zero stays zero.

Leading axes hold many matrices at once. No term is ever negative, so small chances keep their relative accuracy.
"""

import numpy as np

from seqbayes.arrays import Array, Numbers, log_sum_exp, quiet
from seqbayes.errors import ModelError

_LOG_TRUSTED = -650.0  # a plain sum above this has lost nothing that matters to underflow, which starts at -708
_TERMS = 18  # with one jump expected, more than this many have a chance under 1e-17
_BLOCK = 2**20  # terms summed at once


@quiet
def log_product(first: Array, second: Array) -> Array:
    """One transition and then another. Rows are scaled to sum to 1, so that rounding does not build up."""
    product = np.exp(first) @ np.exp(second)
    logs: Array = np.log(product / product.sum(axis=-1, keepdims=True))
    faint = logs < _LOG_TRUSTED
    if faint.any():
        faint &= np.isfinite(first).astype(np.float32) @ np.isfinite(second).astype(np.float32) > 0
        rows, columns = np.broadcast_arrays(first, second.swapaxes(-1, -2))
        places = np.argwhere(faint)
        for part in np.array_split(places, 1 + len(places) * logs.shape[-1] // _BLOCK):
            *points, i, j = part.T
            logs[(*points, i, j)] = log_sum_exp(rows[(*points, i)] + columns[(*points, j)], axis=-1)
    return logs


@quiet
def log_power(table: Array, times: Numbers) -> Array:
    """A table of probabilities to a whole power, by repeated squaring."""
    square, left = np.log(table), np.asarray(times, float)[..., None, None]
    logs = np.where(left % 2 == 1, square, np.log(np.eye(table.shape[-1])))
    while (left := left // 2).any():
        square = log_product(square, square)
        if (odd := left % 2 == 1).any():
            logs = np.where(odd, log_product(logs, square), logs)
    return logs


@quiet
def log_exponential(rates: Array, dt: Numbers) -> Array:
    """Where off-diagonal rates lead in a time `dt`: a series for a short time (uniformisation), squared up to `dt`."""
    identity, expected = np.eye(rates.shape[-1]), rates * np.asarray(dt)[..., None, None]
    leaving = expected.sum(axis=-1, keepdims=True)
    fastest = leaving.max(axis=-2, keepdims=True)
    if fastest.max() == np.inf:
        raise ModelError("Markov's rates times the gap overflow. Check the rates and the unit of time.")
    # Short enough for one jump at most to be expected, even on the way to the farthest state.
    halvings = int(np.frexp(fastest.max() + len(identity) - 1)[1])
    step = np.ldexp(expected + identity * (fastest - leaving), -halvings)
    matrix = identity + step / _TERMS
    for order in range(_TERMS - 1, 0, -1):
        matrix = identity + step @ matrix / order
    logs: Array = np.log(matrix / matrix.sum(axis=-1, keepdims=True))
    for _ in range(halvings):
        logs = log_product(logs, logs)
    return logs
