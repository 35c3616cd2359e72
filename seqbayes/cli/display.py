"""A timeline as people read it: a table, and then the final belief in words."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from seqbayes.beliefs.belief import Belief, filter_of
from seqbayes.cli.terminal import number, tabulate, tell, wrap
from seqbayes.errors import SeqbayesError, shorten
from seqbayes.expr import Name
from seqbayes.inference.timeline import Timeline
from seqbayes.plots.text import counted
from seqbayes.runner.future import parted
from seqbayes.views.fan import alert_outlook

if TYPE_CHECKING:
    import polars as pl

    from seqbayes.scenario.plan import Plan

_MOST_WARNINGS, _MOST_STATES = 5, 8
_STANDINGS = {True: "RAISED", False: "not raised", None: "could not be judged"}


def describe(plan: "Plan", timeline: Timeline, forecasting: bool) -> str:
    final, (past, ahead) = None if plan.source.data.key else timeline.final, parted(timeline.table, forecasting)
    return describe_rows(plan, timeline.table, timeline.smoothed) + describe_standing(plan, past, final, ahead)


def describe_rows(plan: "Plan", table: "pl.DataFrame", smoothed: bool = False) -> str:
    asked = [each.name for each in plan.reports] + [each.name for each in plan.alerts]
    dull = ["error"] + ["belief"] * (table["belief"].n_unique() == 1) + ["warning"] * table["warning"].is_null().all()
    view = "smoothed: each row uses all the data" if smoothed else "filtered: each row uses the data so far"
    if plan.shared:  # what is the same on every row is said once, below
        dull += ["log_evidence", *(f"{name}_{ending}" for name in plan.shared for ending in _endings(plan)[name])]
        view = "pooled: each row uses every key's data"
    summaries = [name for name in table.columns[table.columns.index("belief") :] if name not in asked]
    rows = tabulate(table.drop(dull), summaries[::-1]) if table.height else ["No row had to be computed."]
    return "\n".join([*wrap(f"{plan.title} ({view})"), "", *rows, "", ""])


def _endings(plan: "Plan") -> dict[str, list[str]]:
    from seqbayes.scenario.reports import summary_endings

    return summary_endings(plan.models)


def describe_standing(plan: "Plan", table: "pl.DataFrame", final: Belief | None, ahead: "pl.DataFrame | None") -> str:
    """The table has at least each key's last row, and `ahead` any forecast. `final` is the belief, if there is one."""
    if table.is_empty():
        return "There are no rows yet.\n"
    lines = _fleet(plan, table) if final is None else _final(plan, table, final)
    return "".join(line + "\n" for line in (*lines, *_forecast(plan, table, ahead)))


def _forecast(plan: "Plan", past: "pl.DataFrame", ahead: "pl.DataFrame | None") -> Iterator[str]:
    if ahead is None or ahead.is_empty():
        return
    keys = list(plan.source.data.key)
    if keys:
        yield f"Forecast of {counted(ahead.height // ahead.n_unique(keys), 'row')} for each key."
    else:
        last = ahead.row(-1, named=True)
        yield f"Forecast for {_when(plan, last)}:"
        for name, endings in _endings(plan).items():
            yield from wrap(f"{name}: {_summary(name, endings, last)}", "  ")
        yield from _reports(plan, last)
    now = past.unique(keys, keep="last", maintain_order=True) if keys else past.tail(1)
    for name in (alert.name for alert in plan.alerts):
        if keys:
            text = "; ".join(_fleet_outlook(name, keys, now, ahead)) or "would not be raised"
        else:
            text = alert_outlook(now[name][0], ahead[name], lambda row: _when(plan, ahead.row(row, named=True)))
        yield from wrap(f"alert {name}: {text}", "  ")


def _fleet_outlook(alert: str, keys: list[str], now: "pl.DataFrame", ahead: "pl.DataFrame") -> Iterator[str]:
    """The keys by what first becomes of their alert. Those for which it stays down are left out."""
    was = now[alert].fill_null(False).to_numpy()
    later = ahead[alert].cast(float).to_numpy().reshape(len(was), -1)
    changes, unknown = (later == ~was[:, None]).any(axis=1), np.isnan(later).any(axis=1)
    for text, which in {
        "would be raised": ~was & changes,
        "would clear": was & changes,
        "would stay raised": was & ~changes & ~unknown,
        _STANDINGS[None]: ~changes & unknown,
    }.items():
        if which.any():
            yield f"{text} for {_named(now[keys].filter(which))}"


def _when(plan: "Plan", row: dict[str, Any]) -> str:
    time = None if plan.source.data.time is None else row["time"]
    return f"step {row['step']:,}" if time is None else time if isinstance(time, str) else f"time {time:.15g}"


def _named(keys: "pl.DataFrame") -> str:
    return f"{keys.height:,}: {shorten(', '.join('/'.join(key) for key in keys.head(50).iter_rows()), 200)}"


def _summary(name: str, endings: list[str], row: dict[str, Any]) -> str:
    """An unknown's mean and sd, or its likeliest states."""
    values = {ending: row[f"{name}_{ending}"] for ending in endings}
    if endings == ["mean", "sd"]:
        return ", ".join(f"{end} {'undefined' if v is None else number(v, values['sd'])}" for end, v in values.items())
    likeliest = sorted((state for state in values if values[state] is not None), key=lambda state: -values[state])
    shown = [f"{state} {number(values[state])}" for state in likeliest[:_MOST_STATES]]
    return ", ".join(shown + ["..."] * (len(likeliest) > _MOST_STATES)) or "undefined"


def _final(plan: "Plan", table: "pl.DataFrame", belief: Belief) -> Iterator[str]:
    last = table.row(-1, named=True)
    yield f"Final belief ({last['belief']}) after {last['step']:,} row{'s' * (last['step'] != 1)}:"
    for name, endings in _endings(plan).items():
        interval = _interval(belief, name, last[f"{name}_sd"]) if endings == ["mean", "sd"] else ""
        yield from wrap(f"{name}: {_summary(name, endings, last)}{interval}", "  ")
    yield from _reports(plan, last)
    for alert in plan.alerts:
        yield from wrap(f"alert {alert.name}: {_STANDINGS[last[alert.name]]}", "  ")
    yield from _evidence(last)
    if last["warning"]:
        yield from wrap(f"Warning: {last['warning']}", "  ")


def _reports(plan: "Plan", row: dict[str, Any]) -> Iterator[str]:
    for report in plan.reports:
        yield from wrap(f"{report.name}: {_word(report.told(row))}", "  ")


def _evidence(last: dict[str, Any]) -> Iterator[str]:
    if last["log_evidence"] is not None:
        error = f" (numerical error about {last['error']:.1g})" if last["error"] else ""
        yield from wrap(f"log evidence: {last['log_evidence']:.4f}{error}", "  ")


def _word(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return number(value) if isinstance(value, float) else "undefined" if value is None else str(value)


def _interval(belief: Belief, name: str, sd: float | None) -> str:
    with contextlib.suppress(SeqbayesError):
        marginal = filter_of(belief).marginal(Name(name))
        marginal.check_levels(levels := np.array([0.05, 0.95]))
        low, high = marginal.quantile(levels)
        if not marginal.take_warnings():  # an interval that is in doubt is left out, rather than shown without them
            return f", 90% between {number(low, sd)} and {number(high, sd)}"
    return ""


def _fleet(plan: "Plan", table: "pl.DataFrame") -> Iterator[str]:
    keys = list(plan.source.data.key)
    latest = table.unique(keys, keep="last", maintain_order=True)
    yield f"Final beliefs of {latest.height:,} key{'s' * (latest.height != 1)}."
    if plan.shared:
        last = latest.row(0, named=True)
        for name in plan.shared:
            yield from wrap(f"shared {name}: {_summary(name, _endings(plan)[name], last)}", "  ")
        yield from _evidence(last)
    if latest.height < table.height:
        yield from wrap("For each key's last row alone, add --latest.", "  ")
    for alert in plan.alerts:
        standings = []
        for standing in True, None:
            if (some := latest.filter(latest[alert.name].eq_missing(standing))).height:
                standings.append(f"{_STANDINGS[standing]} for {_named(some[keys])}")
        yield from wrap(f"alert {alert.name}: {'; '.join(standings) or _STANDINGS[False]}", "  ")


def _where(plan: "Plan", rows: "pl.DataFrame") -> str:
    place = ", ".join(f"{name} {rows[name][0]}" for name in (*plan.source.data.key, "step"))
    return place + f" and {counted(rows.height - 1, 'more row')}" * (rows.height > 1)


def tell_unjudged(plan: "Plan", table: "pl.DataFrame") -> None:
    """Silence would read as all clear."""
    for alert in (alert for alert in plan.alerts if table[alert.name].has_nulls()):
        remedy = "Check the data, and whether they are enough yet."
        if alert.when.search or any(each.search for each in plan.reports if each.name in alert.when.written.names):
            remedy = 'So is a time_until that is not reached: for an alert, ask "prob(condition, ahead=t) >= p".'
        where = _where(plan, table.filter(table[alert.name].is_null()))
        tell(
            f'Warning: the alert "{alert.name}" could not be judged at {where}, '
            f"where its condition uses a value that is undefined. {remedy}"
        )


def tell_warnings(plan: "Plan", table: "pl.DataFrame") -> None:
    """Each distinct warning once, with where it begins."""
    flagged = table.filter(table["warning"].is_not_null())
    firsts = flagged.filter(flagged["warning"].is_first_distinct())
    for warning in firsts["warning"].head(_MOST_WARNINGS):
        tell(f"Warning at {_where(plan, flagged.filter(flagged['warning'] == warning))}: {warning}")
    if firsts.height > _MOST_WARNINGS:
        tell(f"Warning: {firsts.height - _MOST_WARNINGS:,} more are in the warning column.")
