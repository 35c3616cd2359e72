"""One key's forecast as the arrays of its fans. Only some of its rows are looked at closely."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist import Normal
from seqbayes.dist.base import Observed
from seqbayes.errors import AccuracyWarning
from seqbayes.expr import evaluate_numbers
from seqbayes.filters.protocol import Filter
from seqbayes.plots.timed import LEVELS
from seqbayes.runner.series import Series
from seqbayes.views import replay
from seqbayes.views.predictions import expected

if TYPE_CHECKING:
    import polars as pl

_LEAST_ROWS = 30  # however dear they are
_ROUGH = 0.05  # a line through a sample misleads if it misses, on average, by this share of the series' own sd


@attrs.frozen(eq=False)
class Fan:
    table: "pl.DataFrame"
    """The key's rows of the forecast."""
    x: Array
    """Their times, or else their steps."""
    places: Array
    """Those that were looked at."""
    profiles: list[dict[str, Array]]
    sensors: dict[int, tuple[Array, Array]]
    """For each sensor that can be predicted, some of the rows and the quantiles of its observation on those."""

    @classmethod
    def of(
        cls,
        series: Series,
        key: int,
        ahead: "pl.DataFrame",
        last: Filter,
        profile: Callable[[Filter], dict[str, Array]],
        sensors: Sequence[int],
        warnings: list[AccuracyWarning],
    ) -> "Fan":
        """`ahead` has every key's rows, and `last` is this key's belief before them."""
        future = series.future
        assert future is not None
        rows = future.rows_of(np.array([key]))[future.stride - 1 :: future.stride]
        table, most = ahead.slice(key * len(rows), len(rows)), replay.most_rows(series, key, last.kind) // 2
        places = np.unique(np.linspace(0, len(rows) - 1, max(most, _LEAST_ROWS)).round().astype(int))
        profiles, found = [], {sensor: list[Array]() for sensor in sensors}
        for row, belief in zip(rows[places], replay.onward(series, key, last, places), strict=True):
            profiles.append(profile(belief))
            for sensor in sensors:
                found[sensor].append(expected(future.steps, row, sensor, belief, LEVELS, warnings))
        predicted = {}
        for sensor in (sensor for sensor in sensors if np.isfinite(found[sensor]).any()):
            coming, quantiles = future.steps.likelihoods[sensor].take(rows), np.array(found[sensor]).T
            assert isinstance(coming, Observed)
            full = filled(quantiles, places, _centre(coming, table), np.ones(len(rows)))
            predicted[sensor] = (places, quantiles) if full is None else (np.arange(len(rows)), full)
        clock = future.clock and future.clock.take(rows)
        x = clock.times if clock and not np.isnan(clock.ticks).any() else table["step"].to_numpy().astype(float)
        return cls(table, x, places, profiles, predicted)


def alert_outlook(now: bool | None, ahead: "pl.Series", moment: Callable[[int], str]) -> str:
    """What would first become of an alert, from how it stands `now`. `moment` names a row of the forecast."""
    if len(changes := (ahead != bool(now)).arg_true()):
        return f"would {'clear' if now else 'be raised'} at {moment(changes[0])}"
    return "could not be judged" if ahead.has_nulls() else "would stay raised" if now else "would not be raised"


def _centre(coming: Observed, table: "pl.DataFrame") -> Array:
    """A normal observation's mean, at the unknowns' means; or NaN."""
    means = {name.removesuffix("_mean"): table[name].to_numpy() for name in table.columns if name.endswith("_mean")}
    scope, normal = means | coming.covariates, coming.distribution
    if not isinstance(normal, Normal) or not normal.parameters["mean"].names <= scope.keys():
        return np.full(table.height, np.nan)
    return np.broadcast_to(evaluate_numbers(normal.parameters["mean"], scope), table.height)


def filled(quantiles: Array, seen: Array, centre: Array, scale: Array) -> Array | None:
    """Quantiles on every row, from those on the rows that were `seen`; or None if a line through those would do.

    Only their shape about the centre is interpolated, so for a normal belief they are exact.
    """
    shapes, rows = (quantiles - centre[seen]) / scale[seen], np.arange(len(centre))
    if len(seen) == len(rows) or not (known := np.isfinite(shapes).all(axis=0)).any():
        return None
    misses = np.abs(centre - np.interp(rows, seen[known], centre[seen[known]]))
    if not np.nanmean(misses) > _ROUGH * np.nanstd(centre):
        return None
    return np.asarray(centre + scale * np.array([np.interp(rows, seen[known], shape[known]) for shape in shapes]))
