"""What a page adds for a fleet that shares unknowns: what it has taught, and how sure each key's place is."""

import attrs
import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.dist import Distribution
from seqbayes.errors import AccuracyWarning
from seqbayes.expr import Name
from seqbayes.filters.nested.smoothing import with_given
from seqbayes.filters.pooled.pool import Pool
from seqbayes.hidden import shown
from seqbayes.marginals import of_law
from seqbayes.marginals.mixtures import take
from seqbayes.plots.text import UNDEFINED, percent
from seqbayes.report.check import check
from seqbayes.report.parts import Section, Table, pictures
from seqbayes.report.run import Run
from seqbayes.views.belief_figure import belief_panels
from seqbayes.views.card import Card, estimate_of

_LEVELS = 0.05, 0.5, 0.95
_MOST_IN_PICTURES = 2  # shared unknowns; with more, a key's nested filter takes seconds over each row
_PLUGGED_IN = "the shared unknowns are taken as known, at the centre of their posterior"


def taught(run: Run, pool: Pool, warnings: list[AccuracyWarning]) -> Section:
    card, priors, labels = Card.of(pool.outer, warnings), pool.fleet.split.outer_priors, run.labels
    rows = [(labels[e.name], *_before(priors[e.name]), e.median, e.interval) for e in card.estimates]
    header = ["Shared unknown", "Prior median", "Prior 90% interval", "Median now", "90% interval now"]
    tables = [Table(header, rows)] * bool(rows)
    for name, states in card.states.items():
        tables.append(Table([labels[name], "Probability"], [(label, percent(chance)) for label, chance in states]))
    text = "All keys have these unknowns in common. Each key's answers include the doubt that is left about them."
    return Section(
        "What the fleet has taught", [text], pictures(belief_panels(pool.outer, None, labels, warnings)), tables
    )


def _before(prior: Distribution) -> tuple[str, str]:
    if prior.names or not prior.proper:
        return UNDEFINED, UNDEFINED
    estimate = estimate_of(of_law(prior.law()), "")
    return estimate.median, estimate.interval


def intervals(pool: Pool, keys: Array, warnings: list[AccuracyWarning]) -> tuple[str, Array] | None:
    """The first of the keys' own unknowns, if it is continuous; and each key's 5% point, median and 95% point."""
    if pool.fleet.split.is_chain:
        return None
    name, members = shown(pool.fleet.split.inner)[0], pool.members(keys, "latest")
    quantiles = np.array([members.law(Name(name), {}).quantile(np.full(len(keys), level)) for level in _LEVELS])
    for i in np.flatnonzero(np.isnan(quantiles).any(axis=0)).tolist():
        quantiles[:, i] = (marginal := members[i].marginal(Name(name))).quantile(np.array(_LEVELS))
        warnings += marginal.take_warnings()
    return name, quantiles


def to_draw(run: Run, view: str, *, smooth: bool) -> tuple[Run | None, str]:
    """The run from which keys are drawn, if there is anything to see, and what its pictures show."""
    if (pool := run.pool) is None:
        return run, view
    if pool.outer.improper or not (run.series.steps.acting_moves or run.series.future):
        return None, view
    view = view if smooth else "Each point of these pictures uses this key's rows so far, and all those of the others."
    if pool.outer.kind == "grid" and len(run.shared) <= _MOST_IN_PICTURES:
        return run, view
    return _plugged_in(run, pool), f"{view} In the bands, {_PLUGGED_IN}."


def checks(run: Run, pool: Pool, table: pl.DataFrame, warnings: list[AccuracyWarning]) -> list[Section]:
    if pool.outer.improper:
        return []
    section = check(_plugged_in(run, pool), table.clear(), {}, warnings)
    return [attrs.evolve(section, paragraphs=[*section.paragraphs, f"For this check, {_PLUGGED_IN}."])]


def _plugged_in(run: Run, pool: Pool) -> Run:
    """The keys as a plain fleet, which is quick to go through row by row."""
    priors, steps = pool.fleet.given(point := pool.likeliest)
    if future := run.series.future:
        given = take(point.scope, np.zeros(len(future.steps), int))
        future = attrs.evolve(future, steps=with_given(future.steps, given))
    return attrs.evolve(run, series=attrs.evolve(run.series, steps=steps, priors=priors, future=future), pool=None)
