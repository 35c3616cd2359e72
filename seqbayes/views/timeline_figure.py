"""One key's timeline as the arrays of its pictures."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.dist import Binomial
from seqbayes.dist.base import Observed
from seqbayes.dist.counts import outcomes
from seqbayes.errors import AccuracyWarning, ModelError
from seqbayes.expr import Label, Name, as_affine, as_numbers, evaluate_numbers, label_text
from seqbayes.filters.protocol import Batch, Filter
from seqbayes.hidden import shown
from seqbayes.plots.still import Absent
from seqbayes.plots.style import STATES, Panel
from seqbayes.plots.timed import LEVELS, Band, Forecast, Marks, Outcomes, Shares, Times, Trace
from seqbayes.runner.series import Clock, Series
from seqbayes.views import replay
from seqbayes.views.belief_figure import MOST_UNKNOWNS, chances_of, likeliest, listed_states
from seqbayes.views.fan import Fan, filled
from seqbayes.views.predictions import Prediction, ends, predictions
from seqbayes.views.surprise import search

if TYPE_CHECKING:
    import polars as pl

_MOST_MARKS, _MOST_TICKS = 1000, 200
_MOST_COLUMNS, _MOST_SENSORS = 8, 6
_LOOK_BACK, _LEAST_BACK = 3, 12  # a forecast of observations follows so many times its own span, and so many rows
_DRAWS = 20_000
_CENTRES = ("mean", "loc", "p", "log_mean")  # the parameters that an observation is a noisy reading of


@attrs.frozen(eq=False)
class TimelineFigure:
    series: Series
    key: int
    table: "pl.DataFrame | None"
    """The key's own rows of the timeline, if all of them were kept."""
    rows: Array
    """The rows that were looked at closely: all of the key's, or a sample."""
    beliefs: list[Panel]
    """One for each of the first unknowns, in their order."""
    predictions: list[Prediction]
    final: Filter
    fan: Fan | None
    suspects: list[Prediction]
    """Of surprising rows that are not drawn, which spares the check of the model another pass through the series."""

    @classmethod
    @quiet
    def of(
        cls,
        series: Series,
        key: int,
        table: "pl.DataFrame",
        warnings: list[AccuracyWarning],
        *,
        smooth: bool,
        ahead: "pl.DataFrame | None" = None,
    ) -> "TimelineFigure":
        """The table has the key's own rows of the timeline, or only its last. `ahead` has every key's forecast."""
        rows, prior = replay.spread(series, key, table["belief"][-1]), series.prior(key)
        complete = table.height == series.starts[key + 1] - series.starts[key]
        states = {name: listed_states(prior, name) for name in shown(prior.unknowns)[:MOST_UNKNOWNS]}
        profile = functools.partial(_profile, states=states, warnings=warnings)
        profiles: list[dict[str, Array]] = []
        predicted: list[Prediction] = []
        later = replay.smoothed(series, key, rows)
        stops, suspects = rows, list[Prediction]()
        if table.height == len(series.steps) > len(rows) and not isinstance(series.priors, Batch):
            stops = np.union1d(rows, search(series, table["log_evidence"].to_numpy()).rows)
        for moment in replay.revisit(series, key, stops):
            if moment.row not in rows:
                suspects += predictions(series, moment, warnings)
                continue
            predicted += predictions(series, moment, warnings)
            profiles.append(profile(belief := next(later) if smooth else moment.belief))
        sensors, fan = sorted({each.sensor for each in predicted if each.quantiles})[:_MOST_SENSORS], None
        if ahead is not None and ahead.height:
            fan = Fan.of(series, key, ahead, moment.belief, profile, sensors, warnings)
            profiles += fan.profiles
        figure = cls(series, key, table if complete else None, rows, [], predicted, moment.belief, fan, suspects)
        times, x = figure._times(), figure._x_and_fan[figure._seen]
        for name, listed in states.items():
            values, title = np.array([each[name] for each in profiles]).T, series.captions.labels[name]
            if listed:
                figure.beliefs.append(Shares(title, times, x, *likeliest(listed, values, len(STATES))))
            elif not np.isfinite(values).any():
                figure.beliefs.append(Absent(title, "no probabilities yet"))
            else:
                values[:, ~np.isfinite(values).all(axis=0)] = np.nan
                marks = tuple(marks for _, marks in figure._readings(name))
                low, high = belief.marginal(Name(name)).support()
                band = Band(title, times, x, values, low >= 0, marks, len(profiles) - len(rows))
                figure.beliefs.append(figure._in_full(band, name) if low == -high == -np.inf else band)
        return figure

    @property
    def length(self) -> int:
        return len(self._all_rows)

    @property
    def sampled(self) -> bool:
        return len(self.rows) < self.length

    @quiet
    def checks(self, *, unless_shown: bool = False) -> list[Panel]:
        """The observations against their predictions; if `unless_shown`, only those that no band has drawn on it."""
        drawn = zip(shown(self.series.prior(self.key).unknowns), self.beliefs, strict=False) if unless_shown else ()
        bands = [name for name, panel in drawn if isinstance(panel, Band)]
        drawn_on = {sensor for name in bands for sensor, _ in self._readings(name)}
        panels: list[Panel] = []
        times = self._times(ahead=unless_shown)  # beside the bands, it keeps their axis
        for sensor in sorted({each.sensor for each in self.predictions} - drawn_on)[:_MOST_SENSORS]:
            own = [each for each in self.predictions if each.sensor == sensor]
            name, rows = sensor_name(self.series, sensor), np.array([each.row for each in own])
            observed = self.series.steps.likelihoods[sensor].take(rows)
            assert isinstance(observed, Observed)
            if own[0].quantiles:
                marks = Marks(name, self._x(rows), *ends(observed.observations))
                panels.append(Forecast(name, times, marks, np.array([each.quantiles for each in own]).T))
            else:
                labels, chances = np.array([each.observed for each in own]), np.array([each.chance for each in own])
                known = tuple(map(label_text, outcomes(observed.distribution)))
                panels.append(Outcomes(name, times, self._x(rows), labels, chances, known))
        return panels

    def columns(self) -> list[Panel]:
        """The reports, with the alerts marked on the first; with no report to carry them, the alerts themselves."""
        import polars as pl

        if (table := self._whole) is None:
            return []
        # Reports follow the summaries, and are followed by the evidence, its error and the warning.
        columns, summaries = table.columns[:-3], {"belief", *self.final.summary()}
        names = columns[max(i for i, name in enumerate(columns) if name in summaries) + 1 :]
        names = [name for name in names if table[name].dtype != pl.String and table[name].is_not_null().any()]
        alerts = {
            name: table[name].fill_null(False).to_numpy() for name in names if name in self.series.captions.alerts
        }
        names = [name for name in names if name not in alerts] or names
        x, times, labels = self._x_and_fan, self._times(), self.series.captions.labels
        raised = {labels[name]: rows for name, rows in alerts.items()}
        panels: list[Panel] = []
        for name in names[:_MOST_COLUMNS]:
            values, marked = table[name].cast(pl.Float64).to_numpy(), {} if panels or name in alerts else raised
            panels.append(Trace(labels[name], times, x, values, marked, table[name].dtype == pl.Boolean))
        return panels

    def outlooks(self) -> list[Panel]:
        """Each sensor's fan, after only its latest observations, so that it shows however long the series is."""
        panels: list[Panel] = []
        if (fan := self.fan) is None:
            return panels
        times, caption = self._times(), "the latest observations, and the forecast of the next"
        for sensor, (places, quantiles) in fan.sensors.items():
            likelihood, name = self.series.steps.likelihoods[sensor], sensor_name(self.series, sensor)
            assert isinstance(likelihood, Observed)
            rows = self._all_rows[likelihood.take(self.series.rows_of(self.key)).weights > 0]
            recent = np.count_nonzero(times.now - self._x(rows) <= _LOOK_BACK * (fan.x[-1] - times.now))
            rows = _thinned(rows[-max(int(recent), _LEAST_BACK) :], 2 * _MOST_MARKS)
            marks = Marks(name, self._x(rows), *ends(likelihood.take(rows).observations))
            close, positive = attrs.evolve(times, ends=np.r_[marks.x[0], fan.x[-1]]), not (quantiles < 0).any()
            panels.append(Band(name, close, fan.x[places], quantiles, positive, (marks,), len(places), caption))
        return panels

    def _in_full(self, band: Band, name: str) -> Band:
        """A band on every row, if its mean swings too fast for the sample to follow, as a season's may."""
        if (table := self._whole) is None or f"{name}_mean" not in table.columns:
            return band
        mean, sd = (table[f"{name}_{each}"].to_numpy() for each in ("mean", "sd"))
        if (quantiles := filled(band.quantiles, self._seen, mean, sd)) is None:
            return band
        return attrs.evolve(band, x=self._x_and_fan, quantiles=quantiles, ahead=table.height - self.length)

    @property
    def _whole(self) -> "pl.DataFrame | None":
        import polars as pl

        if self.table is None or self.fan is None:
            return self.table
        return pl.concat([self.table, self.fan.table], how="diagonal_relaxed")

    @property
    def _x_and_fan(self) -> Array:
        x = self._x(self._all_rows)
        return np.r_[x, self.fan.x] if self.fan else x

    @property
    def _seen(self) -> Array:
        """Where the rows that were looked at closely are among the key's own and its forecast's."""
        seen: Array = self.rows - self.series.starts[self.key]
        return np.r_[seen, self.length + self.fan.places] if self.fan else seen

    @property
    def _all_rows(self) -> Array:
        return np.arange(self.series.starts[self.key], self.series.starts[self.key + 1])

    @property
    def _clock(self) -> Clock | None:
        clock = self.series.captions.clock
        return None if clock is None or np.isnan(clock.ticks[self.series.rows_of(self.key)]).all() else clock

    def _x(self, rows: Array) -> Array:
        if (clock := self._clock) is None:
            return np.asarray(rows - self.series.starts[self.key] + 1.0)
        return clock.take(rows).times

    def _times(self, *, ahead: bool = True) -> Times:
        rows, labels = self._all_rows, self.series.captions.labels
        x = self._x(rows)
        events = {
            labels[name]: _thinned(x[happens[rows] != 0], _MOST_TICKS)
            for name, happens in self.series.captions.events.items()
            if happens[rows].any()
        }
        warned = x[:0] if self.table is None else x[self.table["warning"].is_not_null().to_numpy()]
        known = x[~np.isnan(x)]
        title = time_name(self.series) if self._clock else labels["step"]
        if not ahead or (fan := self.fan) is None:
            return Times(title, known[[0, -1]], events, _thinned(warned, _MOST_TICKS))
        warned = np.r_[warned, fan.x[fan.table["warning"].is_not_null().to_numpy()]]
        return Times(title, np.r_[known[0], fan.x[-1]], events, _thinned(warned, _MOST_TICKS), known[-1])

    def _readings(self, name: str) -> Iterator[tuple[int, Marks]]:
        """Observations that measure this unknown alone, in its own units: a count is divided by its exposure."""
        for sensor, likelihood in enumerate(self.series.steps.likelihoods):
            if not isinstance(likelihood, Observed) or likelihood.distribution.labels:
                continue
            parameters = getattr(likelihood.distribution, "parameters", {})
            centre = next((key for key in _CENTRES if key in parameters), None)
            if centre is None or parameters[centre].names - likelihood.covariates.keys() != {name}:
                continue
            trials = parameters["n"] if isinstance(likelihood.distribution, Binomial) else None
            form = as_affine(parameters[centre], (name,))
            if form is None or (trials is not None and not trials.names <= likelihood.covariates.keys()):
                continue
            rows = _thinned(self._all_rows[likelihood.take(self.series.rows_of(self.key)).weights > 0], _MOST_MARKS)
            observed = likelihood.take(rows)
            low, high = ends(observed.observations)
            if centre == "log_mean":
                low, high = (np.where(end == -np.inf, end, np.log(end)) for end in (low, high))
            size = 1.0 if trials is None else evaluate_numbers(trials, observed.covariates)
            offset, slope = (evaluate_numbers(part, observed.covariates) for part in (form.offset, form.slopes[0]))
            if len(rows) and np.all(slope >= 0):
                plain = centre != "log_mean" and np.all((slope * size == 1) & (offset == 0))
                label = sensor_name(self.series, sensor) + (
                    "" if plain else " (log)" if centre == "log_mean" else " (scaled)"
                )
                marks = Marks(label, self._x(rows), (low / size - offset) / slope, (high / size - offset) / slope)
                yield sensor, marks.take(np.isfinite(marks.low) | np.isfinite(marks.high))


def _profile(
    belief: Filter, states: Mapping[str, tuple[Label, ...]], warnings: list[AccuracyWarning]
) -> dict[str, Array]:
    """The chances of each unknown's states, or else the quantiles of its band."""
    profile, draws = {}, {}
    if belief.kind == "grid" and len(states) > 2 and len(belief.numerical) > 1:
        # Exact quantiles in three dimensions are dear, and those of draws differ by less than a line's width.
        with contextlib.suppress(ModelError):  # an improper belief has none
            draws = belief.rough_sample(_DRAWS, np.random.default_rng(0))
    for name, listed in states.items():
        if listed:
            profile[name] = chances_of(belief, name, listed)
        elif draws:
            profile[name] = np.quantile(as_numbers(draws[name]), LEVELS)
        else:
            profile[name] = (marginal := belief.marginal(Name(name))).quantile(LEVELS)
            warnings += marginal.take_warnings()
    return profile


def sensor_name(series: Series, sensor: int) -> str:
    if series.captions.sensors:
        return series.captions.labels[series.captions.sensors[sensor]]
    return "observed" if len(series.steps.likelihoods) == 1 else f"sensor {sensor + 1}"


def time_name(series: Series) -> str:
    """The time's label, which may be given for its column or for `time`."""
    captions = series.captions
    return captions.labels.get(captions.time) or captions.labels.get("time", captions.time)


def _thinned(values: Array, most: int) -> Array:
    return values if len(values) <= most else values[np.linspace(0, len(values) - 1, most).astype(int)]
