"""A fleet is too many to read, so its keys are ranked, and only the first few are drawn."""

import functools
from collections.abc import Iterator, Sequence

import attrs
import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.errors import shorten
from seqbayes.expr import label_text
from seqbayes.plots.still import Histogram, Ranking
from seqbayes.plots.style import Panel
from seqbayes.plots.text import UNDEFINED, counted, percent
from seqbayes.report.parts import Section, Status, Table, key_name, listing, pictures, time_of, word
from seqbayes.report.single import definitions
from seqbayes.scenario.execution import Job
from seqbayes.views.timeline_figure import TimelineFigure

MOST_DRAWN, _MOST_BARS, _MOST_LISTED, _MOST_NAMED = 6, 12, 50, 5
_MOST_COLUMNS, _MOST_PANELS = 6, 4


@attrs.frozen(eq=False, slots=False)
class Fleet:
    job: Job
    latest: pl.DataFrame
    """Each key's last row."""
    measure: str
    """The column that ranks the keys."""
    values: Array
    alerted: Array
    order: Array

    @classmethod
    def rank(cls, job: Job, latest: pl.DataFrame) -> "Fleet":
        """Alerts first; then by the first report or else the first unknown, highest first, and the undefined last."""
        reports = [report.name for report in job.plan.reports if latest[report.name].dtype != pl.String]
        measure = [*reports, *_summaries(job, latest), "log_evidence"][0]
        values = latest[measure].cast(pl.Float64).to_numpy()
        alerted = np.zeros(latest.height, bool)
        for alert in job.plan.alerts:
            alerted |= latest[alert.name].fill_null(False).to_numpy()
        return cls(job, latest, measure, values, alerted, np.lexsort([-values, ~alerted]))

    def answer(self) -> str:
        keys, rows = counted(self.latest.height, "key"), counted(len(self.job.rows), "row")
        opening = f"Among {keys} ({rows})"
        if np.isnan(self.values).all():
            return f"{opening}, {self.measure} is still {UNDEFINED} for all."
        top, bottom = int(np.nanargmax(self.values)), int(np.nanargmin(self.values))
        highest, lowest = (f"{self._title(key)} ({self._cell(self.measure, key)})" for key in (top, bottom))
        ending = f" and lowest for {lowest}" if top != bottom else ""
        raised = int(self.alerted.sum())
        alerts = f" {counted(raised, 'key')} {'has' if raised == 1 else 'have'} an alert raised." * bool(raised)
        return f"{opening}, {self.measure} is highest for {highest}{ending}.{alerts}"

    def alerts(self) -> Iterator[Status]:
        for position, alert in enumerate(self.job.plan.alerts):
            keys = self.order[self.latest[alert.name].fill_null(False).to_numpy()[self.order]]
            names = [self._name(key) for key in keys[:_MOST_NAMED].tolist()]
            names += [f"{len(keys) - _MOST_NAMED:,} more"] * (len(keys) > _MOST_NAMED)
            text = f"is raised for {listing(names)}." if names else "is not raised for any key."
            if undecided := self.latest[alert.name].null_count():
                text += f" It cannot be decided for {counted(undecided, 'key')}."
            yield Status.of(self.job.plan, position, bool(names), text)

    def ranking(self) -> Section:
        plan, top, known = self.job.plan, self.order[:_MOST_BARS], self.values[np.isfinite(self.values)]
        panels: list[Panel] = []
        if len(known):
            panels.append(
                Ranking(self.measure, tuple(map(self._name, top.tolist())), self.values[top], self.alerted[top])
            )
        if len(known) > _MOST_BARS and np.ptp(known) > 1e-9 * np.abs(known).max():
            panels.append(Histogram(self.measure, known))
        names = [
            self.measure,
            *(report.name for report in plan.reports),
            *_summaries(self.job, self.latest, every=True),
        ]
        names = list(dict.fromkeys(names))[:_MOST_COLUMNS] + ["warning"] * bool(self.latest["warning"].count())
        names[1:1] = [alert.name for alert in plan.alerts[:_MOST_COLUMNS]]
        listed = self.order[:_MOST_LISTED].tolist()
        rows = [
            [str(rank), self._name(key), *(self._cell(name, key) for name in names)]
            for rank, key in enumerate(listed, 1)
        ]
        table = Table(
            ["#", " / ".join(plan.source.data.key), *names], rows, 2, np.flatnonzero(self.alerted[listed]).tolist()
        )
        meaning = definitions(self.job).get(self.measure)
        rule = "Keys with an alert come first, and then the order is by" if plan.alerts else "The order is by"
        text = f"{rule} {self.measure} on each key's last row, highest first." + f" It is defined as {meaning}." * bool(
            meaning
        )
        cut = f"These are the first {len(listed)} of {self.latest.height:,} keys. For all, use --latest --output FILE."
        return Section("Ranking", [text], pictures(panels), [table], cut * (len(listed) < self.latest.height))

    def close_ups(self, keys: Sequence[int], figures: Sequence[TimelineFigure], view: str) -> Iterator[Section]:
        every = len(keys) == self.latest.height
        yield Section("Each key" if every else f"The first {len(keys)} keys", [view])
        rows = self.job.rows
        for rank, (key, figure) in enumerate(zip(keys, figures, strict=True), 1):
            facts = counted(figure.length, "row")
            if time := time_of(rows, rows.starts[key + 1] - 1):
                facts += f", up to {time}"
            facts += f"; {len(figure.rows):,} are drawn" * figure.sampled
            raised = [alert.name for alert in self.job.plan.alerts if self.latest[alert.name][key]]
            facts += f". Alert raised: {listing(raised)}." if raised else "."
            others = [*figure.columns()[:1], *figure.checks(unless_shown=True)[:1]]
            panels = [*figure.beliefs[: _MOST_PANELS - len(others)], *others]
            yield Section(f"{rank}. {self._title(key)}", [facts], pictures(panels), minor=True)

    @functools.cached_property
    def _chances(self) -> set[str]:
        states = self.job.series.prior(0).states
        return {f"{name}_{label_text(state)}" for name in states for state in states[name]}

    def _title(self, key: int) -> str:
        pairs = zip(self.job.plan.source.data.key, self.job.rows.key(key), strict=True)
        return shorten(", ".join(f"{column} {value}" for column, value in pairs), 100)

    def _name(self, key: int) -> str:
        return key_name(self.job.rows, key)

    def _cell(self, name: str, key: int) -> str:
        value, sd = self.latest[name][key], name.removesuffix("_mean") + "_sd"
        if name == "warning":
            return "yes" * bool(value)
        if name in self._chances and value is not None:
            return percent(value)
        return word(value, self.latest[sd][key] if sd in self.latest.columns else None)


def _summaries(job: Job, latest: pl.DataFrame, *, every: bool = False) -> list[str]:
    """The columns about the unknowns. Unless `every`, a discrete unknown's is its last state, usually the worst."""
    prior = job.series.prior(0)
    names = [name for name in prior.summary() if name in latest.columns and name not in ("log_evidence", "error")]
    if every:
        return names
    unknowns = sorted(prior.unknowns, key=lambda name: name == "model")
    chosen = (f"{u}_{label_text(prior.states[u][-1])}" if u in prior.states else f"{u}_mean" for u in unknowns)
    return [name for name in chosen if name in names]
