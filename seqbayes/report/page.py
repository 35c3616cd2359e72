"""Put the page together: warnings, the answer, alerts, pictures, the check of the model, and what an audit needs."""

import importlib.metadata
from collections.abc import Iterator
from importlib import resources

import numpy as np
import polars as pl

from seqbayes.errors import AccuracyWarning, inaccuracies, shorten
from seqbayes.plots.text import counted
from seqbayes.report import single
from seqbayes.report.check import check
from seqbayes.report.fleet import MOST_DRAWN, Fleet
from seqbayes.report.parts import key_name, listing, time_of
from seqbayes.scenario.execution import Job
from seqbayes.views.card import Card
from seqbayes.views.timeline_figure import TimelineFigure

_MOST_WARNINGS = 6
_LONGEST_SCENARIO = 100_000  # characters; rows written into a scenario can make it far longer than any reader wants
_FILTERED = "These pictures are filtered: each point uses only the data up to its own row."
_SMOOTHED = "These pictures are smoothed: each point uses all the data, the later rows too."


def render(job: Job, table: pl.DataFrame, smooth: bool, checksums: list[tuple[str, str]]) -> str:
    import jinja2

    plan, rows, view = job.plan, job.rows, _SMOOTHED if smooth else _FILTERED
    complete, ends = table.height == len(rows), rows.starts[1:] - 1
    latest = table[ends] if complete else table
    found: list[AccuracyWarning] = []
    if rows.keys:
        fleet = Fleet.rank(job, latest)
        figures = {key: _figure(job, table, key, smooth, found) for key in fleet.order[:MOST_DRAWN].tolist()}
        answer, alerts = fleet.answer(), list(fleet.alerts())
        sections = [fleet.ranking(), *fleet.close_ups(list(figures), list(figures.values()), view)]
    else:
        figures = {0: (figure := _figure(job, table, 0, smooth, found))}
        assert figure.table is not None
        table, last, card = figure.table, latest.row(0, named=True), Card.of(figure.final, found)
        answer, alerts = single.answer(job, last, card), list(single.alerts(job, table))
        sections = list(single.sections(job, last, figure, card, view, found))
    sections.append(check(job, table, figures, found))
    drawing = dict.fromkeys(map(str, inaccuracies(found)))
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    files = resources.files("seqbayes.report")
    return environment.from_string((files / "page.html").read_text("utf-8")).render(
        style=(files / "page.css").read_text("utf-8"),
        title=shorten(plan.title, 300),
        subtitle=_subtitle(job, smooth),
        warnings=[*_warnings(job, table), *(f"In drawing this page: {each}" for each in list(drawing)[:2])],
        notes=job.notes,
        answer=answer,
        alerts=alerts,
        sections=sections,
        facts=list(_facts(job, latest)),
        checksums=checksums,
        scenario=plan.text[:_LONGEST_SCENARIO],
        cut=len(plan.text) > _LONGEST_SCENARIO,
    )


def _figure(job: Job, table: pl.DataFrame, key: int, smooth: bool, warnings: list[AccuracyWarning]) -> TimelineFigure:
    """Where only the last rows were kept, the key is run again by itself, which gives the same result."""
    rows = job.series.rows_of(key)
    if table.height == len(job.rows):
        return TimelineFigure.of(job.series, key, table[rows], warnings, smooth=smooth)
    alone = Job.prepare(job.plan, job.rows.take(np.arange(rows.start, rows.stop))) if job.rows.keys else job
    return TimelineFigure.of(job.series, key, alone.run(smooth=smooth).table, warnings, smooth=smooth)


def _subtitle(job: Job, smooth: bool) -> str:
    rows = job.rows
    parts = [counted(len(rows), "row"), *[counted(len(rows.starts) - 1, "key")] * bool(rows.keys)]
    if rows.clock is not None and not np.isnan(ticks := rows.clock.ticks).all():
        parts.append(
            " to ".join(dict.fromkeys(time_of(rows, int(find(ticks))) for find in (np.nanargmin, np.nanargmax)))
        )
    return " · ".join([*parts, "smoothed" if smooth else "filtered"])


def _warnings(job: Job, table: pl.DataFrame) -> Iterator[str]:
    """Each distinct warning once, with where it begins. Skipped rows count even if the table leaves them out."""
    rows, column = job.rows, table["warning"]
    flagged = column.is_not_null().arg_true().to_numpy()
    places = flagged if table.height == len(rows) else rows.starts[1:][flagged] - 1
    texts = job.flags | dict(zip(places.tolist(), column.drop_nulls(), strict=True))
    by_text: dict[str, list[int]] = {}
    for row in sorted(texts):
        by_text.setdefault(texts[row], []).append(row)
    # Warnings about the answer come before skipped rows, of which there may be thousands.
    ordered = sorted(by_text.items(), key=lambda item: item[0].startswith("Skipped"))
    for text, (first, *others) in ordered[:_MOST_WARNINGS]:
        key = int(np.searchsorted(rows.starts, first, "right")) - 1
        place = (f"{key_name(rows, key)}, step" if rows.keys else "Step") + f" {first - rows.starts[key] + 1:,}"
        place += f" and {counted(len(others), 'more row')}" * bool(others)
        yield f"{place}: {shorten(text, 1000)}"
    if len(ordered) > _MOST_WARNINGS:
        yield f"The timeline's warning column has {len(ordered) - _MOST_WARNINGS:,} more."


def _facts(job: Job, latest: pl.DataFrame) -> Iterator[tuple[str, str]]:
    kinds, method = latest["belief"].unique().sort().to_list(), job.plan.method
    drawn = "particle" in kinds or method.kind == "particle"
    yield "Belief", listing(kinds) + f" ({method.particles:,} particles, seed {method.seed})" * drawn
    if latest["log_evidence"].null_count() == 0:
        error = float(latest["error"].sum())
        total = f"{latest['log_evidence'].sum():,.4f}" + " over all keys" * bool(job.rows.keys)
        yield "Log evidence", total + f" (numerical error about {error:.1g})" * bool(error)
    try:
        yield "Made by", f"seqbayes {importlib.metadata.version('seqbayes')}"
    except importlib.metadata.PackageNotFoundError:  # run from a checkout that was never installed
        yield "Made by", "seqbayes"
