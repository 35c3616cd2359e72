"""`time_until`: the first time ahead at which a probability reaches a level, for many rows at once.

A probability may rise and fall, so times are tried in order until one reaches the level. Then the last gap is halved.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from scipy import special

from seqbayes.arrays import Array, quiet
from seqbayes.errors import ModelError

_EVEN = 64  # times tried over the whole span, at least
_PER_WAVE = 12  # and in each period of the quickest season, which lets a parabola find its peak
_OCTAVES = 12  # before the first of those, times that double, for what comes and goes early in a long span
_MOST = 20_000
_HALVINGS, _TOLERANCE = 60, 1e-6


@quiet
def first_passage(
    chance_at: Callable[[Array, Array], Array], level: Array, within: Array, asked: Array, wave: float, *, whole: bool
) -> Array:
    """NaN where the level is not reached. `chance_at` takes a time for each row, and the rows that are wanted.

    `wave` is the shortest period that the chance is known to have. With `whole`, only whole times count.
    """
    low, high = np.zeros(len(level)), np.full(len(level), np.nan)
    recent = np.full((2, 2, len(level)), np.nan)  # the time before last and the last, each with its chance's probit

    def attempt(times: Array, rows: Array, since: Array) -> Array:
        chances = chance_at(np.where(rows, times, 0.0), rows) if rows.any() else np.full(len(rows), np.nan)
        reached = rows & (chances >= level)
        low[reached], high[reached] = since[reached], times[reached]
        return chances

    for times in _trials(within, wave, whole=whole):
        if not (seeking := asked & np.isnan(high) & ~(recent[1, 0] >= within)).any():
            break
        rows = seeking & ~(recent[1, 0] >= times)
        latest = np.array([times, special.ndtri(attempt(times, rows, np.nan_to_num(recent[1, 0])))])
        peaks = _peak(recent[0], recent[1], latest)
        attempt(np.rint(peaks) if whole else peaks, rows & np.isfinite(peaks), recent[0, 0])
        recent = np.where(rows, [recent[1], latest], recent)
    for _ in range(_HALVINGS):
        if not (rows := high - low > (1 if whole else _TOLERANCE * high)).any():
            break
        middle = np.floor((low + high) / 2) if whole else (low + high) / 2
        short = rows & ~(attempt(middle, rows, low) >= level)
        low[short] = middle[short]
    return high


def _trials(within: Array, wave: float, *, whole: bool) -> Iterator[Array]:
    stride = np.minimum(within / _EVEN, wave / _PER_WAVE)
    for multiple in itertools.chain([0.0], 0.5 ** np.arange(_OCTAVES, 0, -1), range(1, _MOST)):
        yield np.minimum(np.ceil(multiple * stride) if whole else multiple * stride, within)
    raise ModelError(f"time_until would search more than {_MOST // _PER_WAVE:,} seasons. Give a shorter within.")


def _peak(before: Array, middle: Array, after: Array) -> Array:
    """Where a parabola through three points `(time, height)` peaks, if the middle one is the highest; or else NaN."""
    (back, rise), (on, fall) = middle - before, (after - middle) * [[1], [-1]]
    shift = (on**2 * rise - back**2 * fall) / (on * rise + back * fall) / 2
    return np.where((rise > 0) & (fall > 0), middle[0] + shift, np.nan)
