"""The answer of a run with one key, and its pictures."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from seqbayes.errors import AccuracyWarning
from seqbayes.plots.style import Panel
from seqbayes.plots.text import UNDEFINED, counted, percent
from seqbayes.report.parts import Picture, Section, Status, Table, listing, pictures, word
from seqbayes.report.run import Run
from seqbayes.views.belief_figure import belief_panels
from seqbayes.views.card import Card
from seqbayes.views.fan import alert_outlook
from seqbayes.views.timeline_figure import TimelineFigure

_MOST_CLAUSES = 3


def answer(run: Run, last: dict[str, Any], card: Card) -> str:
    """The final belief and the reports, in a sentence each."""
    clauses, labels = [], run.labels
    for name, states in card.states.items():
        likeliest, chance = max(states, key=lambda state: state[1])
        clauses.append(f"{labels[name]} is most likely “{likeliest}” (probability {percent(chance)})")
    for each in card.estimates:
        known = each.interval != UNDEFINED
        clauses.append(
            f"{labels[each.name]} is about {each.median} (90% interval {each.interval})"
            if known
            else f"{labels[each.name]} is still unknown"
        )
    reports = [f"{labels[name]} is {word(last[name])}" for name in list(run.reports)[:_MOST_CLAUSES]]
    sentence = f"After {counted(last['step'], 'row')}, {listing(clauses[:_MOST_CLAUSES])}."
    return sentence + (f" From this, {listing(reports)}." if reports else "")


def alerts(run: Run, table: pl.DataFrame) -> Iterator[Status]:
    for name, rule in run.alerts.items():
        raised = table[name].fill_null(False).to_numpy()
        if raised[-1]:
            text = (
                f"is raised, and has been since {_moment(run, table, int(np.flatnonzero(np.r_[True, ~raised])[-1]))}."
            )
        elif table[name][-1] is None:
            text = "could not be judged on the last row."
        elif raised.any():
            text = f"is not raised. It last was at {_moment(run, table, int(np.flatnonzero(raised)[-1]))}."
        else:
            text = "has never been raised."
        yield Status(run.labels[name], bool(raised[-1]), text, rule)


def _moment(run: Run, table: pl.DataFrame, row: int) -> str:
    time = table["time"][row] if run.series.captions.clock else None
    return (
        f"step {table['step'][row]:,}"
        if time is None
        else time.replace("T", " ")
        if isinstance(time, str)
        else f"{time:.15g}"
    )


def sections(
    run: Run, last: dict[str, Any], figure: TimelineFigure, card: Card, view: str, warnings: list[AccuracyWarning]
) -> Iterator[Section]:
    more = f"{counted(card.left_out, 'more unknown')} can be found in the timeline." if card.left_out else ""
    panels = belief_panels(figure.final, run.series.prior(0), run.labels, warnings)
    yield Section("The final belief", (), pictures(panels), list(_tables(run, last, card)), more)
    if figure.fan:
        yield _forecast(run, last, figure.fan.table, figure.outlooks())
    if figure.length > 1 or figure.fan:
        drawn = f" The belief is drawn at {len(figure.rows):,} of the {figure.length:,} rows." * figure.sampled
        shown = [Picture.of(panel, wide=True) for panel in figure.beliefs] + pictures(figure.columns())
        yield Section("How it developed", [view + drawn], shown)


def _forecast(run: Run, last: dict[str, Any], ahead: pl.DataFrame, panels: list[Panel]) -> Section:
    text = (
        f"The shaded part of each picture is a forecast, with no data and no events, up to {_moment(run, ahead, -1)}."
    )
    for name in run.alerts:
        outlook = alert_outlook(last[name], ahead[name], lambda row: _moment(run, ahead, row))
        text += f" The alert “{run.labels[name]}” {outlook}."
    return Section("The forecast", [text], [Picture.of(panel, wide=True) for panel in panels])


def _tables(run: Run, last: dict[str, Any], card: Card) -> Iterator[Table]:
    if card.estimates:
        rows = [(run.labels[each.name], each.median, each.interval, each.mean, each.sd) for each in card.estimates]
        yield Table(["Unknown", "Median", "90% interval", "Mean", "SD"], rows)
    for name, states in card.states.items():
        yield Table([run.labels[name], "Probability"], [(label, percent(chance)) for label, chance in states])
    if run.reports:
        defined = [(run.labels[name], text, word(last[name])) for name, text in run.reports.items()]
        yield Table(["Report", "Defined as", "Value"], defined, 2)
