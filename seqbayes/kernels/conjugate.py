"""Conjugate updates, one row at a time. A belief and a scan over a whole fleet call the same few functions.

A state is a vector that is changed in place. It holds the log evidence, and then the parameters:

    BETA    a, b
    GAMMA   shape, rate
    NORMAL  n, df, mean, squares, for sigma**-(df + 2) * exp(-(squares + n * (mu - mean)**2) / (2 * sigma**2))
"""

import math
from typing import Any, TypeAlias

from seqbayes.arrays import Array
from seqbayes.kernels.compiler import helper, kernel

BETA, GAMMA, NORMAL = range(3)

Vector: TypeAlias = Any
"""A list of floats, or a row of an array."""

PLAIN_SECONDS_PER_ROW = 6e-6
_STIRLING_FROM = 1e3  # from here the series below is exact to rounding, and a difference of log-gammas loses digits
_VANISHED = 1e-300  # faded this far toward an improper prior, a parameter is too small to carry the evidence

# Residuals stay accurate only if the sums are taken in the order written.
in_order = helper(fastmath=False)


@in_order
def log_rising(x: float, k: float) -> float:
    """`log(gamma(x + k) / gamma(x))`, accurate however large `x` is."""
    if x < _STIRLING_FROM:
        return math.lgamma(x + k) - math.lgamma(x)
    return (x - 0.5) * math.log1p(k / x) + k * (math.log(x + k) - 1) - k / (x + k) / (12 * x)


@in_order
def _stirling(x: float) -> float:
    """What is left of `log(gamma(x))` without its large terms, `x * log(x) - x`."""
    if x < _STIRLING_FROM:
        return math.lgamma(x) - x * math.log(x) + x
    return math.log(2 * math.pi / x) / 2 + (1 - 1 / 30 / x / x) / 12 / x


@in_order
def _deviance(k: float, gap: float, log_mean: float) -> float:
    """`k * log(k / mean) + gap`, where `gap = mean - k`. Evidence is a sum of these, so no large terms cancel."""
    if k == 0:
        return gap
    return gap - k * (math.log1p(gap / k) if abs(gap) < k / 2 else log_mean - math.log(k))


@in_order
def _times_log(count: float, total: float) -> float:
    return count * math.log(count / total) if count else 0.0


@in_order
def _log_growth(x: float, step: float) -> float:
    """`log((x + step) / x)`, even where the ratio would overflow."""
    return math.log1p(step / x) if step < x else math.log(x + step) - math.log(x)


@in_order
def _absorb_counts(state: Vector, successes: float, failures: float) -> float:
    a, b = state[1], state[2]
    state[1], state[2] = a + successes, b + failures
    before, trials = a + b, successes + failures
    if trials < _STIRLING_FROM:  # too few for much to cancel, and this is quicker
        peak = _times_log(successes, trials) + _times_log(failures, trials)
        return log_rising(a, successes) + log_rising(b, failures) - log_rising(before, trials) - peak
    total = before + trials
    # The prior and the data each fall short of their own peak at the posterior mean.
    gap = failures * (a / total) - successes * (b / total)
    log_p, log_q = math.log(state[1]) - math.log(total), math.log(state[2]) - math.log(total)
    lost = _deviance(successes, gap, math.log(trials) + log_p) + _deviance(failures, -gap, math.log(trials) + log_q)
    lost += _deviance(a, -gap, math.log(before) + log_p) + _deviance(b, gap, math.log(before) + log_q)
    widths = (_stirling(state[1]) - _stirling(a)) + (_stirling(state[2]) - _stirling(b))
    return float(widths - (_stirling(total) - _stirling(before)) - lost)


@in_order
def _absorb_events(state: Vector, events: float, exposure: float) -> float:
    shape, rate = state[1], state[2]
    state[1], state[2] = shape + events, rate + exposure
    gap, log_mean = shape * (exposure / state[2]) - events * (rate / state[2]), math.log(state[1]) - math.log(state[2])
    lost = _deviance(events, gap, log_mean + (math.log(exposure) if exposure > 0 else 0.0))
    return float(_stirling(state[1]) - _stirling(shape) - lost - _deviance(shape, -gap, log_mean + math.log(rate)))


@in_order
def _pool(state: Vector, count: float, mean: float, squares: float) -> float:
    """Pool a sample with the state's `n`, `mean` and `squares`, by residuals. Returns what `squares` gains."""
    n, residual = state[1], mean - state[3]
    if count > 0:
        share = count / (n + count)
        squares += n * share * residual * residual
        # Step from the heavier side, so that a prior mean with no weight leaves no rounding behind.
        state[3] = state[3] + share * residual if share < 0.5 else mean - n / (n + count) * residual
    state[1] = n + count
    state[4] += squares
    return squares


@in_order
def _absorb_sample(state: Vector, count: float, mean: float, squares: float) -> float:
    n, df, before, proper = state[1], state[2], state[4], is_proper(NORMAL, state)
    gained = _pool(state, count, mean, squares)
    state[2] = df + count
    if not proper:
        return math.nan
    spread = df * _log_growth(before, gained) + count * math.log(math.pi * state[4]) + _log_growth(n, count)
    return float(log_rising(df / 2, count / 2) - spread / 2)


@in_order
def is_proper(family: int, state: Vector) -> bool:
    return bool(state[1] > 0 and state[2] > 0 and (family != NORMAL or state[4] > 0))


@in_order
def absorb(family: int, state: Vector, log_constant: float, u: float, v: float, squares: float) -> None:
    """Update on successes and failures; on events and exposure; or on a sample's count, mean and `squares`.

    For the first two, `log_constant` is the log of the likelihood's peak.
    """
    if family == BETA:
        state[0] += log_constant + _absorb_counts(state, u, v)
    elif family == GAMMA:
        state[0] += log_constant + _absorb_events(state, u, v)
    else:
        state[0] += log_constant + _absorb_sample(state, u, v, squares)


@in_order
def fade(family: int, state: Vector, kept: float, toward: Vector) -> bool:
    """`density**kept * toward**(1 - kept)`. Declines, and changes nothing, if the family cannot hold the result."""
    rest = 1 - kept
    first, second = kept * state[1] + rest * toward[0], kept * state[2] + rest * toward[1]
    if family == NORMAL:
        state[1], state[2], state[4] = kept * state[1], second, kept * state[4]
        _pool(state, rest * toward[0], toward[2], rest * toward[3])
        if not is_proper(family, state):
            state[0] = math.nan
    elif kept > 0 or min(first, second) > 0:
        state[1], state[2] = max(first, _VANISHED), max(second, _VANISHED)
        if min(first, second) < _VANISHED:
            state[0] = math.nan
    else:
        return False
    return True


@kernel(fastmath=False)
def scan(
    family: int,
    states: Array,
    starts: Array,
    usable: Array,
    kept: Array,
    toward: Array,
    data: Array,
    taken: Array,
    trail: Array,
) -> None:
    """Take each key's state through its rows, up to the first that is not usable.

    `kept` is `(moves, rows)`, `toward` is `(moves, rows or 1, parameters)` and `data` is `(likelihoods, 3, rows)`.
    Unless `trail` is empty, it receives the state after each row that was taken.
    """
    width, written = states.shape[1], 0
    state = states[0].copy()
    for key in range(len(states)):
        for i in range(width):
            state[i] = states[key, i]
        for row in range(starts[key], starts[key + 1]):
            going = usable[row]
            for move in range(len(kept)):
                if going and kept[move, row] != 1:
                    going = fade(family, state, kept[move, row], toward[move, min(row, toward.shape[1] - 1)])
            if not going:
                break
            for j in range(len(data)):
                if data[j, 1, row] != 0 or data[j, 2, row] != 0:
                    absorb(family, state, data[j, 0, row], data[j, 1, row], data[j, 2, row], 0.0)
            if not math.isfinite(state[width - 1]):
                break
            for i in range(width):
                states[key, i] = state[i]
                if len(trail):
                    trail[written, i] = state[i]
            taken[key] += 1
            written += 1
