"""`time_until`: the first time ahead at which something is no longer below zero, for many rows at once.

It may rise and fall, so times are tried in order, as is each peak between them. Then the last gap is halved.
"""

from collections.abc import Callable

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.errors import ModelError

_EVEN = 64  # times tried over the whole span, at least
_PER_WAVE = 12  # and in each period of the quickest season, which lets a parabola find its peak
_OCTAVES = 12  # before the first of those, times that double, for what comes and goes early in a long span
_EARLIEST = 2.0**-8  # and more of them, back to this, since a huge span is how to say that there is no limit
_MOST_WAVES = 100_000
_HALVINGS, _TOLERANCE = 60, 1e-6


@attrs.frozen
class Search:
    excess: Callable[[Array, Array], Array]
    """From some rows, and a time for each."""
    wave: float
    """The shortest period that it is known to have."""
    whole: bool
    """Whether only whole times count."""
    room: int
    """How many times are worth trying at once."""

    @quiet
    def first_times(self, rows: Array, within: Array) -> Array:
        """For each of the rows, NaN if it is not by `within`."""
        low, high = self._bracket(rows, within)
        for _ in range(_HALVINGS):
            if not len(wide := np.flatnonzero(high - low > (1 if self.whole else _TOLERANCE * high))):
                break
            middle = self._rounded((low[wide] + high[wide]) / 2)
            reached = self.excess(rows[wide], middle) >= 0
            low[wide[~reached]], high[wide[reached]] = middle[~reached], middle[reached]
        return high

    def _rounded(self, times: Array) -> Array:
        return np.rint(times) if self.whole else times

    def _bracket(self, rows: Array, within: Array) -> tuple[Array, Array]:
        """The first time tried at which zero is reached, and before it one at which it is not."""
        low, high = np.full((2, len(rows)), np.nan)
        left, tried = np.arange(len(rows)), 0
        times = values = np.full((len(rows), 2), np.nan)  # each round begins with the last two of the one before
        while len(left):
            count = max(min(self.room // len(left), tried), 1)
            fresh = self._trials(np.arange(tried, tried + count), within[left, None])
            found = self.excess(np.repeat(rows[left], count), fresh.ravel()).reshape(fresh.shape)
            times, values = np.hstack([times[:, -2:], fresh]), np.hstack([values[:, -2:], found])
            peaks = self._rounded(_peaks(times, values))
            if (where := np.isfinite(peaks)).any():
                reached = self.excess(rows[left[where.nonzero()[0]]], peaks[where]) >= 0
                peaks[where] = np.where(reached, peaks[where], np.nan)
            high[left] = np.fmin.reduce(np.fmin(peaks, np.where(found >= 0, fresh, np.nan)), axis=1)
            low[left] = np.fmax.reduce(np.where(times < high[left, None], times, np.nan), axis=1)
            going = np.isnan(high[left]) & (fresh[:, -1] < within[left])
            left, times, values, tried = left[going], times[going], values[going], tried + count
        return low, high

    def _trials(self, numbers: Array, within: Array) -> Array:
        if numbers[0] > _MOST_WAVES * _PER_WAVE:
            raise ModelError(f"time_until would search more than {_MOST_WAVES:,} seasons. Give a shorter within.")
        stride = np.minimum(within / _EVEN, self.wave / _PER_WAVE)
        octaves = np.maximum(_OCTAVES, np.ceil(np.log2(stride / _EARLIEST)))
        strides = np.where(numbers > octaves, numbers - octaves, np.sign(numbers) * 2.0 ** (numbers - octaves - 1))
        nearly = within - (1 if self.whole else stride / _EVEN)  # tried too, or a peak in the last gap would not show
        times = np.where((strides - 1) * stride < nearly, np.minimum(strides * stride, nearly), within)
        return np.asarray(np.minimum(np.maximum(np.ceil(times), numbers) if self.whole else times, within))


def _peaks(times: Array, values: Array) -> Array:
    """For each three points in a row, where a parabola through them peaks; NaN unless the middle one is highest."""
    gaps, changes = np.diff(times), np.diff(values)
    back, on, rise, fall = gaps[:, :-1], gaps[:, 1:], changes[:, :-1], -changes[:, 1:]
    shift = (on**2 * rise - back**2 * fall) / (on * rise + back * fall) / 2
    return np.where((rise > 0) & (fall >= 0), times[:, 1:-1] + shift, np.nan)
