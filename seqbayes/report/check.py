"""Does the model fit? Count the observations that fell outside their predictions, and find the most surprising."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl
from scipy import special

from seqbayes.arrays import Array, quiet
from seqbayes.errors import AccuracyWarning, shorten
from seqbayes.expr import label_key
from seqbayes.plots.text import counted, percent, rounded
from seqbayes.report.parts import Picture, Section, Table
from seqbayes.report.run import Run
from seqbayes.views import replay
from seqbayes.views.predictions import Prediction, predictions
from seqbayes.views.surprise import MOST_FIRST_ROWS, Search, search
from seqbayes.views.timeline_figure import TimelineFigure, sensor_name, time_name

_HEADING = "Does the model fit?"
_LEAST_LISTED, _MOST_LISTED = 3, 10
_OUTSIDE = 0.1  # the tail probability of an observation at the edge of its 90% prediction
_TOLERABLE = 0.12  # a long series can prove a share just over 10%, which matters to nobody
_FALSE_ALARM = 0.01  # how often each of the two verdicts would condemn a model that is right


@quiet
def check(
    run: Run, table: pl.DataFrame, figures: Mapping[int, TimelineFigure], warnings: list[AccuracyWarning]
) -> Section:
    """`figures` are those of the keys that were drawn, by the key's position in the run."""
    found = [each for figure in figures.values() for each in figure.predictions]
    total = sum(int(np.count_nonzero(each.weights)) for each in run.series.steps.likelihoods)
    tails, among, scope = np.array([each.tail for each in found]), "", ""
    if sum(len(figure.rows) for figure in figures.values()) < len(run):
        searched = search(run.series, table["log_evidence"].to_numpy() if table.height == len(run) else None)
        found += [each for figure in figures.values() for each in figure.suspects]
        found += _examine(run, np.setdiff1d(searched.rows, [each.row for each in found]).astype(int), warnings)
        scope = _scope(searched, len(run))
        if searched.tails is not None and len(searched.tails) == total:
            tails = searched.tails
        elif len(figures) == len(run.series.starts) - 1:
            among = " in the rows that are drawn"
        else:  # the keys that are drawn were chosen for being extreme, so they are no fair sample
            tails = tails[:0]
    if not found:
        return Section(_HEADING, ["No observation had a prediction to set it against."])
    worst = _worst(found, run.series.starts)
    wild = [i for i, (each, first) in enumerate(worst) if each.tail * total < _FALSE_ALARM and not first]
    text = " ".join(_verdict(tails, among, wild=bool(wild)))
    shown = [] if run.keys else [Picture.of(panel, wide=True) for panel in figures[0].checks()]
    footnote = "The chance is that of an observation at least this surprising, if the model is right."
    footnote += " A row marked * was predicted from the prior alone." * any(first for _, first in worst)
    return Section(_HEADING, [text], shown, [_table(run, worst, wild)], f"{footnote} {scope}")


def _scope(searched: Search, rows: int) -> str:
    if not len(searched.rows):
        return "Only the rows that are drawn were searched."
    how = "screened by their predicted density, and the lowest examined" if searched.tails is None else "searched"
    return f"All {rows:,} rows were {how}."


def _worst(found: Sequence[Prediction], starts: Array) -> list[tuple[Prediction, bool]]:
    """The most surprising, each with whether it is a key's first row: a vague prior is no fault of the model."""
    ordered = sorted(found, key=lambda each: (each.tail, each.row))
    first = np.isin([each.row for each in ordered], starts)
    kept = np.flatnonzero(~first | (np.cumsum(first) <= MOST_FIRST_ROWS))[:_MOST_LISTED].tolist()
    return [(ordered[i], bool(first[i])) for n, i in enumerate(kept) if n < _LEAST_LISTED or ordered[i].tail < _OUTSIDE]


def _examine(run: Run, rows: Array, warnings: list[AccuracyWarning]) -> Iterator[Prediction]:
    keys = np.searchsorted(run.series.starts, rows, "right") - 1
    for key in np.unique(keys).tolist():
        for moment in replay.revisit(run.series, key, rows[keys == key]):
            yield from predictions(run.series, moment, warnings)


def _verdict(tails: Array, among: str, *, wild: bool) -> Iterator[str]:
    count, outside = len(tails), int((tails < _OUTSIDE).sum())
    too_many = outside > max(1, _TOLERABLE * count) and special.bdtrc(outside - 1, count, _OUTSIDE) < _FALSE_ALARM
    yield "Before each observation, the model predicted it from the earlier rows alone."
    if count:
        yield f"Of {counted(count, 'observation')}{among}, {count - outside:,} fell within the 90% prediction."
    if too_many:
        yield "That is too few: the model is surer than it should be, or it misses a change."
    if wild:
        yield "The rows in red are further out than chance would explain. Check their values, and then the model."
    elif not count:
        yield "None that was examined is further out than chance would explain."
    elif not too_many:
        yield "Nothing here speaks against the model." if count >= 10 else "So few rows can say little about the model."


def _table(run: Run, worst: Sequence[tuple[Prediction, bool]], wild: list[int]) -> Table:
    series, keyed, timed = run.series, bool(run.keys), run.series.captions.clock is not None
    several = len(series.steps.likelihoods) > 1
    header = ["Most surprising", *[run.key_heading] * keyed, *[time_name(series)] * timed, *["Of"] * several]
    lines = []
    for each, first in worst:
        line = [run.place(each.row) + " *" * first, *[run.key_name(run.key_of(each.row))] * keyed]
        line += [run.time_of(each.row)] * timed + [shorten(sensor_name(series, each.sensor))] * several
        lines.append([*line, _observed(each), _expected(each), _odds(each.tail)])
    return Table([*header, "Observed", "Predicted", "Chance"], lines, len(header), wild)


def _observed(prediction: Prediction) -> str:
    """As it was written, unless that is a bound, or a computed number with all its digits."""
    if prediction.quantiles and (bound := re.fullmatch(r"(\w+)\((.*)\)", prediction.observed)):
        return f"{bound[1].replace('_', ' ')} {bound[2].replace(',', ' and')}"
    value = label_key(prediction.observed)
    if isinstance(value, str) or len(prediction.observed) <= 12 or not prediction.quantiles:
        return prediction.observed
    return rounded(value, np.ptp(prediction.quantiles) / 3)


def _expected(prediction: Prediction) -> str:
    if not prediction.quantiles:
        return shorten(prediction.expected)
    low, _, high = prediction.quantiles
    if low % 1 == high % 1 == 0:
        return f"{low:,.0f} to {high:,.0f}"
    return f"{rounded(low, (high - low) / 3)} to {rounded(high, (high - low) / 3)}"


def _odds(chance: float) -> str:
    if chance >= 0.01:
        return percent(chance)
    return f"1 in {float(f'{1 / chance:.2g}'):,.0f}" if chance > 1e-9 else "under 1 in a billion"
