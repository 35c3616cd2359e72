"""Put the page together: warnings, the answer, alerts, pictures, the check of the model, and what an audit needs."""

import importlib.metadata
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import numpy as np
import polars as pl

from seqbayes.errors import AccuracyWarning, inaccuracies, shorten
from seqbayes.plots.figures import require_extra
from seqbayes.plots.text import counted
from seqbayes.report import pooled, single
from seqbayes.report.check import check
from seqbayes.report.fleet import MOST_DRAWN, Fleet
from seqbayes.report.parts import listing
from seqbayes.report.run import Run
from seqbayes.runner.future import parted
from seqbayes.tables import atomic_output, check_output
from seqbayes.views.card import Card
from seqbayes.views.timeline_figure import TimelineFigure

_MOST_WARNINGS = 6
_LONGEST_SCENARIO = 100_000  # characters; rows written into a scenario can make it far longer than any reader wants
_FILTERED = "These pictures are filtered: each point uses only the data up to its own row."
_SMOOTHED = "These pictures are smoothed: each point uses all the data, the later rows too."


def write_page(path: Path, run: Run, table: pl.DataFrame, *, smooth: bool) -> None:
    """The table is the run's timeline, or each key's last row."""
    require_extra("matplotlib", "jinja2")
    check_output(path, run.inputs)  # before the drawing, which may be slow
    page = _render(run, table, smooth)
    with atomic_output(path, run.inputs) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _render(run: Run, table: pl.DataFrame, smooth: bool) -> str:
    import jinja2

    checksums = [(stamp.path.name, stamp.checksum()) for stamp in run.stamps]
    view = _SMOOTHED if smooth else _FILTERED
    table, ahead = parted(table, run.series.future)
    latest = table[run.series.starts[1:] - 1] if table.height == len(run) else table
    found: list[AccuracyWarning] = []
    if run.keys:
        fleet, (drawn, view) = Fleet.rank(run, latest), pooled.to_draw(run, view, smooth=smooth)
        keys = fleet.order[: MOST_DRAWN if drawn else 0].tolist()
        figures = {key: _figure(drawn or run, table, ahead, key, smooth, found) for key in keys}
        answer, alerts = fleet.answer(), list(fleet.alerts())
        sections = [pooled.taught(run, run.pool, found)] if run.pool else []
        sections += [fleet.ranking(found), *(fleet.close_ups(keys, list(figures.values()), view) if keys else ())]
    else:
        figures = {0: (figure := _figure(run, table, ahead, 0, smooth, found))}
        assert figure.table is not None
        table, last, card = figure.table, run.told(latest.row(0, named=True)), Card.of(figure.final, found)
        answer, alerts = single.answer(run, last, card), list(single.alerts(run, table))
        sections = list(single.sections(run, last, figure, card, view, found))
    sections += pooled.checks(run, run.pool, table, found) if run.pool else [check(run, table, figures, found)]
    drawing = dict.fromkeys(map(str, inaccuracies(found)))
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    files = resources.files("seqbayes.report")
    return environment.from_string((files / "page.html").read_text("utf-8")).render(
        style=(files / "page.css").read_text("utf-8"),
        title=shorten(run.title, 300),
        subtitle=_subtitle(run, smooth),
        warnings=[
            *_warnings(run, table),
            *_warnings_ahead(ahead),
            *(f"In drawing this page: {each}" for each in list(drawing)[:2]),
        ],
        notes=run.notes,
        answer=answer,
        alerts=alerts,
        sections=sections,
        facts=list(_facts(run, latest)),
        checksums=checksums,
        scenario=run.scenario[:_LONGEST_SCENARIO],
        cut=len(run.scenario) > _LONGEST_SCENARIO,
    )


def _figure(
    run: Run, table: pl.DataFrame, ahead: pl.DataFrame, key: int, smooth: bool, warnings: list[AccuracyWarning]
) -> TimelineFigure:
    if table.height == len(run):
        own = table[run.series.rows_of(key)]
    else:
        own = run.rerun(key, smooth) if run.rerun else table[key]
    return TimelineFigure.of(run.series, key, own, warnings, smooth=smooth, ahead=ahead)


def _subtitle(run: Run, smooth: bool) -> str:
    parts = [counted(len(run), "row"), *[counted(len(run.series.starts) - 1, "key")] * bool(run.keys)]
    if (clock := run.series.captions.clock) is not None and not np.isnan(clock.ticks).all():
        ends = (run.time_of(int(find(clock.ticks))) for find in (np.nanargmin, np.nanargmax))
        parts.append(" to ".join(dict.fromkeys(ends)))
    return " · ".join([*parts, "pooled" if run.pool else "smoothed" if smooth else "filtered"])


def _warnings(run: Run, table: pl.DataFrame) -> Iterator[str]:
    """Each distinct warning once, with where it begins. Skipped rows count even if the table leaves them out."""
    starts, column = run.series.starts, table["warning"]
    flagged = column.is_not_null().arg_true().to_numpy()
    places = flagged if table.height == len(run) else starts[1:][flagged] - 1
    texts = dict(run.flags) | dict(zip(places.tolist(), column.drop_nulls(), strict=True))
    by_text: dict[str, list[int]] = {}
    for row in sorted(texts):
        by_text.setdefault(texts[row], []).append(row)
    # Warnings about the answer come before skipped rows, of which there may be thousands.
    ordered = sorted(by_text.items(), key=lambda item: item[0].startswith("Skipped"))
    for text, (first, *others) in ordered[:_MOST_WARNINGS]:
        key = run.key_of(first)
        place = (f"{run.key_name(key)}, step" if run.keys else "Step") + f" {first - starts[key] + 1:,}"
        place += f" and {counted(len(others), 'more row')}" * bool(others)
        yield f"{place}: {shorten(text, 1000)}"
    if len(ordered) > _MOST_WARNINGS:
        yield f"The timeline's warning column has {len(ordered) - _MOST_WARNINGS:,} more."


def _warnings_ahead(ahead: pl.DataFrame) -> Iterator[str]:
    for text in ahead["warning"].drop_nulls().unique(maintain_order=True)[:2]:
        yield f"In the forecast: {shorten(text, 1000)}"


def _facts(run: Run, latest: pl.DataFrame) -> Iterator[tuple[str, str]]:
    kinds = latest["belief"].unique().sort().to_list()
    yield "Belief", listing(kinds) + f" ({run.particles})" * bool(run.particles)
    if latest["log_evidence"].null_count() == 0:
        latest = latest.head(1) if run.pool else latest  # there each row has the whole fleet's
        error = float(latest["error"].sum())
        total = f"{latest['log_evidence'].sum():,.4f}" + " over all keys" * bool(run.keys)
        yield "Log evidence", total + f" (numerical error about {error:.1g})" * bool(error)
    try:
        yield "Made by", f"seqbayes {importlib.metadata.version('seqbayes')}"
    except importlib.metadata.PackageNotFoundError:  # run from a checkout that was never installed
        yield "Made by", "seqbayes"
