"""What `Flat` priors add to a Kalman filter, until the readings have determined them: de Jong's augmented filter.

The state is `x + slopes @ u`, where `x` is filtered as usual and `u` holds the values that were flat. Each reading is
then a row of a regression on `u`, which is kept as the factors of its information, by Gentleman's rotations. Those are
sound however little the first rows say. Once `u` is well determined it is settled: folded into `x`, and forgotten.

After the state of `x` comes a state one larger, whose `d` and `L` factor the information about `u`, with the readings
as their last row. In place of its first mean is a flag: 1 until it is settled. Then come the slopes, by rows.

A negative `d` stands for an infinite one: `-d` times a kappa that grows without bound, of which only the leading order
is kept. So an exact reading has a negative weight, and a variance that is not yet determined is negative.
"""

import math
from typing import Any

from seqbayes.arrays import Array
from seqbayes.kernels.compiler import helper
from seqbayes.kernels.elementary import log
from seqbayes.kernels.lanes import ROUNDING, Real, anywhere, ratio, snap, where
from seqbayes.kernels.square_root import column, state_size

DETERMINED = 1e-12
"""A column of the regression is new if this part of it is not explained by those before it."""
_WELL_DETERMINED = 1e-6  # the same part of its sum of squares, from which the covariance loses no digits that matter


@helper(forceinline=True)
def parts(size: int) -> tuple[int, int, int]:
    """Where the information and the slopes start in a state, and where they end."""
    information = state_size(size)
    slopes = information + state_size(size + 1)
    return information, slopes, slopes + size * size


@helper(forceinline=True)
def _explained(factors: Array, j: int, sign: Real, size: int) -> Real:
    """The part of the `j`-th diagonal entry that comes from the earlier `d` with this sign."""
    total = 0.0
    for k in range(j):
        entry, d = factors[column(k, size) + j], factors[size + k]
        total = total + where(sign * d > 0, entry * abs(d) * entry, 0.0)
    return total


@helper()
def _add(factors: Array, vector: Array, weight: Real, pivots: int, size: int) -> tuple[Real, Real]:
    """Add `weight * outer(vector, vector)` to `L @ diag(d) @ L.T`, in its first columns.

    What is left stays in the vector. Returns the weight of that; and the entry that filled a `d` of zero, if one did.
    """
    filling = math.inf
    for j in range(pivots):
        entry, old, sign = vector[j], factors[size + j], where(weight < 0, -1.0, 1.0)
        is_trace = entry * abs(weight) * entry <= DETERMINED**2 * _explained(factors, j, sign, size)
        entry = where(is_trace & ((old == 0) | ((weight < 0) & (old > 0))), 0.0, entry)
        # Beside an infinite term, a finite one counts for nothing.
        share = where((old < 0) & (weight > 0), 0.0, weight * entry)
        kept = where((share * entry < 0) & (old > 0), 0.0, old)
        factors[size + j] = new = kept + share * entry
        stay, gain = ratio(kept, new, 1.0), ratio(share, new, 0.0)
        weight, filling = weight * ratio(old, new, 1.0), where((old == 0) & (new != 0), entry, filling)
        for i in range(j + 1, size):
            own, other = factors[column(j, size) + i], vector[i]
            factors[column(j, size) + i] = snap(stay * own + gain * other, ROUNDING * stay * own)
            vector[i] = snap(other - entry * own, ROUNDING * other)
    return weight, filling


@helper()
def move(state: Array, matrix: Array, work: Array, size: int) -> None:
    slopes = state[parts(size)[1] :]
    for j in range(size):
        for i in range(size):
            total, bulk = 0.0, 0.0
            for k in range(size):
                if anywhere(matrix[i * size + k] != 0):
                    term = matrix[i * size + k] * slopes[k * size + j]
                    total, bulk = total + term, bulk + abs(term)
            work[i] = snap(total, ROUNDING * bulk)
        for i in range(size):
            slopes[i * size + j] = work[i]


@helper()
def widen(state: Array, factor: Real, size: int) -> None:
    precisions = state[parts(size)[0] + size + 1 :]
    for j in range(size):
        state[size + j] = state[size + j] * factor
        precisions[j] = where(precisions[j] > 0, precisions[j] / factor, precisions[j])


@helper()
def read(state: Array, value: Real, loadings: Array, residual: Real, variance: Real, work: Array, size: int) -> Real:
    """Finish a reading that has this residual and variance where `u` is 0, and the gain times that variance in `work`.

    Returns the log evidence, with a density of 1 for `u`.
    """
    information, slopes, row = state[parts(size)[0] :], state[parts(size)[1] :], work[size:]
    for i in range(size):
        work[i] = ratio(work[i], variance, 0.0)
        state[i] = state[i] + work[i] * residual
    for j in range(size):
        total, bulk = 0.0, 0.0
        for i in range(size):
            term = loadings[i] * slopes[i * size + j]
            total, bulk = total + term, bulk + abs(term)
        row[j] = snap(total, ROUNDING * bulk)
        for i in range(size):
            slopes[i * size + j] = snap(slopes[i * size + j] - work[i] * row[j], ROUNDING * slopes[i * size + j])
    row[size] = residual
    weight, filling = _add(information, row, ratio(1.0, variance, -1.0), size, size + 1)
    left = row[size]
    agrees = where(abs(left) <= DETERMINED * (abs(value) + abs(residual)), 0.0, -math.inf)
    log_density = 0.5 * (log(abs(weight) / (2 * math.pi)) - left * weight * left)
    return where(weight > 0, log_density, where(weight < 0, agrees, 0.0 - log(abs(filling))))


@helper()
def is_ready(state: Array, size: int) -> Any:
    """Whether `u` is known well enough to be settled."""
    information = state[parts(size)[0] :]
    ready = information[0] != 0
    for j in range(size):
        d = information[size + 1 + j]
        ready = ready & ((d < 0) | (d > _WELL_DETERMINED * _explained(information, j, 1.0, size + 1)))
    return ready


@helper()
def settle(state: Array, ready: Any, work: Array, size: int) -> None:
    """Fold `u` into the state of `x`, one independent part at a time. One that is not determined is diffuse."""
    information, slopes, vector = state[parts(size)[0] :], state[parts(size)[1] :], work[size * size :]
    for j in range(size):
        d = information[size + 1 + j]
        trace = where(d == 0, DETERMINED**2 * _explained(information, j, 1.0, size + 1), 0.0)
        for i in range(size):
            total = slopes[i * size + j]
            bulk = abs(total)
            for k in range(j):
                precision, factor = information[size + 1 + k], information[column(k, size + 1) + j]
                is_trace = (precision > 0) & (factor * precision * factor < trace)
                term = where(is_trace, 0.0, work[i * size + k] * factor)
                total, bulk = total - term, bulk + abs(term)
            work[i * size + j] = vector[i] = where(ready, snap(total, where(d == 0, DETERMINED, ROUNDING) * bulk), 0.0)
            slopes[i * size + j] = where(ready, 0.0, slopes[i * size + j])
            state[i] = state[i] + vector[i] * information[column(j, size + 1) + size]
        _add(state, vector, where(d < 0, 0.0, ratio(1.0, d, -1.0)), size, size)
    information[0] = where(ready, 0.0, information[0])
