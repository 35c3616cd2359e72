"""The density between a lattice's cells.

The lattice is first made finer, an axis at a time, by whichever of two rules is locally the more accurate: a polynomial
through the log density, which is exact for a normal and keeps far tails, or a sinc series through the density itself,
which is the better between two modes. A cubic spline then joins the finer cells.
"""

from collections.abc import Sequence

import numpy as np

from seqbayes.arrays import Array, quiet

_DEPTH = 700.0  # nats below the peak at which a cell counts as empty: the range of a float
_BESSEL = (-1 / 8, 3 / 128, -5 / 1024, 35 / 32768)  # the share of each even difference in a value at a midpoint
_TAPS = np.arange(-15, 17)
_WINDOW = np.kaiser(len(_TAPS), 9.0)
_SINC = np.sinc(_TAPS - 0.5) * _WINDOW / (np.sinc(_TAPS - 0.5) @ _WINDOW)
_RIPPLE = 4 * (-1.0) ** _TAPS * _WINDOW / _WINDOW.sum()  # what is too fine for the series, and so about its error
_SHARPEST = 8.0  # a second difference beyond this is a wall, which a spline would overshoot
_MOST_CELLS = 2_500_000


class Surface:
    """The log of the mass per cell, at any index."""

    @quiet
    def __init__(self, log_mass: Array) -> None:
        from scipy import ndimage

        self._peak = log_mass.max()
        alive = log_mass > self._peak - _DEPTH
        self._alive = np.pad(alive, 1)
        logs = np.where(alive, log_mass - self._peak, np.nan)
        doublings = 3 if logs.ndim == 1 else 1
        while doublings and logs.size * 2 ** (doublings * logs.ndim) > _MOST_CELLS:
            doublings -= 1
        self.fineness = 2**doublings
        for axis in range(logs.ndim):
            logs = _extended(np.moveaxis(logs, axis, 0))
            for _ in range(doublings):
                logs = _doubled(logs)
            logs = np.moveaxis(logs, 0, axis)
        for axis in range(logs.ndim):
            logs = np.moveaxis(_sharpened(np.moveaxis(logs, axis, 0)), 0, axis)
        if (empty := np.isnan(logs)).any():  # level ground beyond a support edge keeps the spline from eroding it
            logs = np.where(empty, ndimage.maximum_filter(np.fmax(logs, -_DEPTH), 5), logs)
        self._controls = np.ascontiguousarray(logs)

    def __call__(self, index: Sequence[Array]) -> Array:
        from scipy import ndimage

        padded = np.nan_to_num(np.array(np.broadcast_arrays(*index), float), nan=-1, posinf=-1, neginf=-1) + 1
        places = padded.reshape(len(padded), -1)
        nearest = np.clip(places + 0.5, 0, np.array(self._alive.shape)[:, None] - 1).astype(np.intp)
        alive, logs = self._alive[tuple(nearest)], np.full(places.shape[1], -np.inf)
        fine = places[:, alive] * self.fineness
        logs[alive] = ndimage.map_coordinates(self._controls, fine, prefilter=False, mode="nearest") + self._peak
        return logs.reshape(padded.shape[1:])

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        """Random indices, by rejection: a spline never rises above its nearest control points."""
        from scipy import ndimage

        roof = ndimage.maximum_filter(self._controls, 5)
        totals = np.cumsum(np.exp(roof))
        cost = totals[-1] / np.exp(self._controls).sum()
        draws = [np.empty((roof.ndim, 0))]
        while (wanted := n - sum(draw.shape[1] for draw in draws)) > 0:
            count = min(int(1.1 * cost * wanted) + 16, 2**18)
            cells = np.unravel_index(np.searchsorted(totals, rng.random(count) * totals[-1]), roof.shape)
            index = (np.array(cells) + rng.random((roof.ndim, count)) - 0.5) / self.fineness - 1
            draws.append(index[:, rng.random(count) < np.exp(self(list(index)) - self._peak - roof[cells])])
        return np.concatenate(draws, axis=1)[:, :n]


@quiet
def misfit(logs: Array) -> Array:
    """About how far a `Surface` is off beside each cell, in nats up to 1: the smallest term of Bessel's series."""
    total = np.zeros(logs.shape)
    for axis in range(logs.ndim):
        difference = _second_difference(np.moveaxis(logs, axis, 0))
        wall, least = np.abs(difference) > _SHARPEST, np.full(difference.shape, np.nan)
        for share in _BESSEL[1:]:
            difference = _second_difference(difference)
            np.fmin(least, np.abs(share * difference), out=least)
        total += np.moveaxis(np.where(wall, 1.0, np.fmax(least, 0)), 0, axis)
    return np.minimum(total, 1)


def _extended(logs: Array) -> Array:
    """One more cell at each end of the first axis, falling away as the last few do."""

    def beyond(edge: Array) -> Array:
        bend = np.fmin(edge[0] - 2 * edge[1] + edge[2], 0)
        return np.asarray(edge[0] + np.fmin(edge[0] - edge[1] + bend, 0))[None]

    return np.concatenate(
        [beyond(logs.take([0, 1, 2], 0, mode="clip")), logs, beyond(logs[::-1].take([0, 1, 2], 0, mode="clip"))]
    )


def _second_difference(values: Array) -> Array:
    difference = np.full_like(values, np.nan)
    difference[1:-1] = values[2:] + values[:-2] - 2 * values[1:-1]
    return difference


def _doubled(logs: Array) -> Array:
    """The logs with a new one midway between each two along the first axis. NaN is an empty cell."""
    from scipy import ndimage

    # Bessel's series, stopped at its smallest term, which is then about its error.
    higher = np.fmax(logs[1:], logs[:-1])
    total = (logs[1:] + logs[:-1]) / 2
    middle, error, difference = np.where(np.isnan(total), higher, total), np.ones_like(total), logs
    for share in _BESSEL:
        difference = _second_difference(difference)
        total = total + share / 2 * (difference[1:] + difference[:-1])
        size = abs(share) * np.maximum(np.abs(difference[1:]), np.abs(difference[:-1]))
        middle, error = np.where(size < error, total, middle), np.fmin(size, error)
    error = np.where(np.isnan(total), 0.0, error * np.exp(higher))
    if error.max() > 1e-7:
        density = np.exp(np.fmax(logs, -np.inf))
        series, ripple = (ndimage.correlate1d(density, w, 0, mode="constant")[1:] for w in (_SINC, _RIPPLE))
        better = (np.abs(ripple) < error) & (series > 10 * np.abs(ripple)) & (error > 1e-7)
        middle = np.where(better, np.log(series), middle)
    finer = np.empty((2 * len(logs) - 1, *logs.shape[1:]))
    finer[::2], finer[1::2] = logs, middle
    return finer


def _sharpened(logs: Array) -> Array:
    """Control points whose spline passes through the logs along the first axis."""
    second = _second_difference(logs)
    second[0], second[-1] = second[1], second[-2]
    fourth = _second_difference(second)
    correction = second / 6 - np.where(np.abs(fourth) < 1, fourth / 36, 0.0)
    return logs - np.where(np.abs(second) < _SHARPEST, correction, 0.0)
