"""The answer of a run with one key, and its pictures."""

import tomllib
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from seqbayes.errors import AccuracyWarning, shorten
from seqbayes.plots.text import UNDEFINED, counted, percent
from seqbayes.report.parts import Picture, Section, Status, Table, listing, pictures, time_of, word
from seqbayes.scenario.execution import Job
from seqbayes.views.belief_figure import belief_panels
from seqbayes.views.card import Card
from seqbayes.views.timeline_figure import TimelineFigure

_MOST_CLAUSES = 3


def answer(job: Job, last: dict[str, Any], card: Card) -> str:
    """The final belief and the reports, in a sentence each."""
    clauses = []
    for name, states in card.states.items():
        label, chance = max(states, key=lambda state: state[1])
        clauses.append(f"{name} is most likely “{label}” (probability {percent(chance)})")
    for each in card.estimates:
        known = each.interval != UNDEFINED
        clauses.append(
            f"{each.name} is about {each.median} (90% interval {each.interval})"
            if known
            else f"{each.name} is still unknown"
        )
    reports = [f"{report.name} is {word(last[report.name])}" for report in job.plan.reports[:_MOST_CLAUSES]]
    sentence = f"After {counted(last['step'], 'row')}, {listing(clauses[:_MOST_CLAUSES])}."
    return sentence + (f" From this, {listing(reports)}." if reports else "")


def alerts(job: Job, table: pl.DataFrame) -> Iterator[Status]:
    for position, alert in enumerate(job.plan.alerts):
        raised = table[alert.name].fill_null(False).to_numpy()
        if raised[-1]:
            text = f"is raised, and has been since {_moment(job, np.flatnonzero(np.r_[True, ~raised])[-1])}."
        elif table[alert.name][-1] is None:
            text = "could not be judged on the last row."
        elif raised.any():
            text = f"is not raised. It last was at {_moment(job, np.flatnonzero(raised)[-1])}."
        else:
            text = "has never been raised."
        yield Status.of(job.plan, position, bool(raised[-1]), text)


def _moment(job: Job, row: int) -> str:
    return time_of(job.rows, row) or f"step {row + 1:,}"


def sections(
    job: Job, last: dict[str, Any], figure: TimelineFigure, card: Card, view: str, warnings: list[AccuracyWarning]
) -> Iterator[Section]:
    more = f"{counted(card.left_out, 'more unknown')} can be found in the timeline." if card.left_out else ""
    panels = belief_panels(figure.final, job.series.prior(0), warnings)
    yield Section("The final belief", (), pictures(panels), list(_tables(job, last, card)), more)
    if figure.length > 1:
        drawn = f" The belief is drawn at {len(figure.rows):,} of the {figure.length:,} rows." * figure.sampled
        shown = [Picture.of(panel, wide=True) for panel in figure.beliefs] + pictures(figure.columns())
        yield Section("How it developed", [view + drawn], shown)


def _tables(job: Job, last: dict[str, Any], card: Card) -> Iterator[Table]:
    if card.estimates:
        rows = [(each.name, each.median, each.interval, each.mean, each.sd) for each in card.estimates]
        yield Table(["Unknown", "Median", "90% interval", "Mean", "SD"], rows)
    for name, states in card.states.items():
        yield Table([name, "Probability"], [(label, percent(chance)) for label, chance in states])
    if job.plan.reports:
        written = definitions(job)
        yield Table(
            ["Report", "Defined as", "Value"], [(name, text, word(last[name])) for name, text in written.items()], 2
        )


def definitions(job: Job) -> dict[str, str]:
    """Each report as the scenario spells it."""
    return {name: shorten(text, 160) for name, text in tomllib.loads(job.plan.text).get("report", {}).items()}
