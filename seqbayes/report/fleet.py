"""A fleet is too many to read, so its keys are ranked, and only the first few are drawn."""

import functools
from collections.abc import Iterator, Sequence

import attrs
import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.errors import AccuracyWarning, shorten
from seqbayes.expr import label_text
from seqbayes.plots.still import Histogram, Intervals, Ranking
from seqbayes.plots.style import Panel
from seqbayes.plots.text import counted, percent
from seqbayes.report.parts import Section, Status, Table, listing, pictures, word
from seqbayes.report.pooled import intervals
from seqbayes.report.run import Run
from seqbayes.views.timeline_figure import TimelineFigure

MOST_DRAWN, _MOST_BARS, _MOST_LISTED, _MOST_NAMED = 6, 12, 50, 5
_MOST_COLUMNS, _MOST_BELIEFS = 6, 4


@attrs.frozen(eq=False, slots=False)
class Fleet:
    run: Run
    latest: pl.DataFrame
    """Each key's last row."""
    measure: str
    """The column that ranks the keys."""
    values: Array
    alerted: Array
    order: Array

    @classmethod
    def rank(cls, run: Run, latest: pl.DataFrame) -> "Fleet":
        """Alerts first; then by the first report or else the first unknown, and the undefined last."""
        reports = [name for name in run.reports if latest[name].dtype != pl.String]
        measure = [*reports, *_summaries(run, latest), "log_evidence"][0]
        values = latest[measure].cast(pl.Float64).to_numpy()
        alerted = np.zeros(latest.height, bool)
        for name in run.alerts:
            alerted |= latest[name].fill_null(False).to_numpy()
        return cls(
            run,
            latest,
            measure,
            values,
            alerted,
            np.lexsort([values if measure in run.countdowns else -values, ~alerted]),
        )

    def answer(self) -> str:
        keys, rows = counted(self.latest.height, "key"), counted(len(self.run), "row")
        opening = f"Among {keys} ({rows}), {self.run.labels[self.measure]}"
        clauses, blank = [], np.isnan(self.values)
        if not blank.all():
            top, bottom = int(np.nanargmax(self.values)), int(np.nanargmin(self.values))
            clauses.append(
                f"is highest for {self._cited(top)}" + f" and lowest for {self._cited(bottom)}" * (top != bottom)
            )
        if blank.any():
            which = f"{blank.sum():,} keys, such as " * int(blank.sum() > 1)
            clauses.append(f"has no value for {which}{self._cited(int(blank.argmax()))}")
        raised = int(self.alerted.sum())
        alerts = f" {counted(raised, 'key')} {'has' if raised == 1 else 'have'} an alert raised." * bool(raised)
        return f"{opening} {', and '.join(clauses)}.{alerts}"

    def alerts(self) -> Iterator[Status]:
        for alert, rule in self.run.alerts.items():
            keys = self.order[self.latest[alert].fill_null(False).to_numpy()[self.order]]
            names = [self.run.key_name(key) for key in keys[:_MOST_NAMED].tolist()]
            names += [f"{len(keys) - _MOST_NAMED:,} more"] * (len(keys) > _MOST_NAMED)
            text = f"is raised for {listing(names)}." if names else "is not raised for any key."
            if undecided := self.latest[alert].null_count():
                text += f" It cannot be decided for {counted(undecided, 'key')}."
            yield Status(self.run.labels[alert], bool(names), text, rule)

    def ranking(self, warnings: list[AccuracyWarning]) -> Section:
        run, top, known = self.run, self.order[:_MOST_BARS], self.values[np.isfinite(self.values)]
        measure = run.labels[self.measure]
        panels: list[Panel] = []
        if len(known):
            panels.append(
                Ranking(measure, tuple(map(self.run.key_name, top.tolist())), self.values[top], self.alerted[top])
            )
        if len(known) > _MOST_BARS and np.ptp(known) > 1e-9 * np.abs(known).max():
            panels.append(Histogram(measure, known))
        names = [self.measure, *run.reports, *_summaries(run, self.latest, every=True)]
        names = list(dict.fromkeys(names))[:_MOST_COLUMNS] + ["warning"] * bool(self.latest["warning"].count())
        names[1:1] = list(run.alerts)[:_MOST_COLUMNS]
        listed = self.order[:_MOST_LISTED].tolist()
        rows = [
            [str(rank), self.run.key_name(key), *(self._cell(name, key) for name in names)]
            for rank, key in enumerate(listed, 1)
        ]
        header = ["#", run.key_heading, *(run.labels[name] for name in names)]
        if found := run.pool and intervals(run.pool, np.array(listed), warnings):
            unknown, quantiles = run.labels[found[0]], found[1]
            panels.insert(1, Intervals(unknown, tuple(map(run.key_name, top.tolist())), quantiles[:, : len(top)]))
            header.append(f"{unknown}: 90% interval")
            for row, (low, _, high) in zip(rows, quantiles.T.tolist(), strict=True):
                row.append(f"{word(low, (high - low) / 3)} to {word(high, (high - low) / 3)}")
        table = Table(header, rows, 2, np.flatnonzero(self.alerted[listed]).tolist())
        rule = "Keys with an alert come first, and then the order is by" if run.alerts else "The order is by"
        first = "soonest" if self.measure in run.countdowns else "highest"
        text = f"{rule} {measure} on each key's last row, {first} first."
        text += f" It is defined as {run.reports[self.measure]}." if self.measure in run.reports else ""
        cut = f"These are the first {len(listed)} of {self.latest.height:,} keys. For all, use --latest --output FILE."
        return Section("Ranking", [text], pictures(panels), [table], cut * (len(listed) < self.latest.height))

    def close_ups(self, keys: Sequence[int], figures: Sequence[TimelineFigure], view: str) -> Iterator[Section]:
        every = len(keys) == self.latest.height
        view += " The shaded part is a forecast, with no data and no events." * bool(self.run.series.future)
        yield Section("Each key" if every else f"The first {len(keys)} keys", [view])
        run = self.run
        for rank, (key, figure) in enumerate(zip(keys, figures, strict=True), 1):
            facts = counted(figure.length, "row")
            if time := run.time_of(run.series.starts[key + 1] - 1):
                facts += f", up to {time}"
            facts += f"; {len(figure.rows):,} are drawn" * figure.sampled
            raised = [run.labels[name] for name in run.alerts if self.latest[name][key]]
            facts += f". Alert raised: {listing(raised)}." if raised else "."
            others = [*figure.columns()[:1], *(figure.outlooks() or figure.checks(unless_shown=True))[:1]]
            shared = sum(name in run.shared for name in figure.final.unknowns)
            panels = [*figure.beliefs[shared:][:_MOST_BELIEFS], *others]
            yield Section(f"{rank}. {self._title(key)}", [facts], pictures(panels), minor=True)

    @functools.cached_property
    def _chances(self) -> set[str]:
        states = self.run.states
        return {f"{name}_{label_text(state)}" for name in states for state in states[name]}

    def _title(self, key: int) -> str:
        return shorten(", ".join(f"{self.run.labels[column.name]} {column[key]}" for column in self.run.keys), 100)

    def _cited(self, key: int) -> str:
        return f"{self._title(key)} ({self._cell(self.measure, key)})"

    def _cell(self, name: str, key: int) -> str:
        row = self.run.told(self.latest.row(key, named=True))
        value = row[name]
        if name == "warning":
            return "yes" * bool(value)
        if name in self._chances and value is not None:
            return percent(value)
        return word(value, row.get(name.removesuffix("_mean") + "_sd"))


def _summaries(run: Run, latest: pl.DataFrame, *, every: bool = False) -> list[str]:
    """The columns about the unknowns. Unless `every`, a discrete unknown's is its last state, usually the worst."""
    states, unknowns = run.states, sorted(run.own_unknowns, key=lambda name: name == "model")
    endings = {name: list(map(label_text, states[name])) if name in states else ["mean", "sd"] for name in unknowns}
    names = [
        f"{name}_{end}" for name, ends in endings.items() for end in (ends if every else [ends[-(name in states)]])
    ]
    return [name for name in (latest.columns if every else names) if name in names and name in latest.columns]
