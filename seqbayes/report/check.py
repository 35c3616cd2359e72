"""Does the model fit? Count the observations that fell outside their predictions, and find the most surprising."""

from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np
import polars as pl
from scipy import special

from seqbayes.arrays import Array
from seqbayes.beliefs.portrait import leaving_out_the_undefined
from seqbayes.errors import shorten
from seqbayes.inference import replay
from seqbayes.inference.predictions import Prediction, predictions
from seqbayes.inference.story import Story, sensor_name
from seqbayes.inference.surprise import suspects
from seqbayes.plots.text import counted, percent, rounded
from seqbayes.report.parts import Picture, Section, Sheet, key_name, time_of
from seqbayes.scenario.execution import Job

_LEAST_LISTED, _MOST_LISTED = 3, 10
_OUTSIDE = 0.1  # the tail probability of an observation at the edge of its 90% prediction
_FALSE_ALARM = 0.01  # how often each of the two verdicts would condemn a model that is right


def check(job: Job, table: pl.DataFrame, stories: Mapping[int, Story]) -> Section:
    """`stories` are those of the keys that were drawn, by the key's position in the job."""
    series, starts = job.series, job.rows.starts
    sample = [
        attrs.evolve(each, row=each.row + int(starts[key] - story.series.starts[story.key]))
        for key, story in stories.items()
        for each in story.predictions
    ]
    total = sum(int(np.count_nonzero(each.weights)) for each in series.first_steps.likelihoods)
    found, scope = sample, ""
    if sum(len(story.rows) for story in stories.values()) < len(job.rows):
        evidence = table["log_evidence"].to_numpy() if table.height == len(job.rows) else None
        with leaving_out_the_undefined():
            rows, exact = suspects(series, evidence)
            found = list({(each.row, each.sensor): each for each in [*sample, *_examine(job, rows)]}.values())
        if not len(rows):
            scope, total = "Only the rows that are drawn were searched.", len(sample)
        elif exact:
            scope = f"All {len(job.rows):,} rows were searched."
        else:
            scope = f"All {len(job.rows):,} rows were screened by their predicted density, and the lowest examined."
    if not found:
        return Section("Does the model fit?", ["No observation had a prediction to set it against."])
    worst = sorted(found, key=lambda each: (each.tail, each.row))[:_MOST_LISTED]
    worst = [each for i, each in enumerate(worst) if i < _LEAST_LISTED or each.tail < _OUTSIDE]
    # A first row is predicted by the prior alone, and a vague prior is no fault of the model.
    firsts = dict(zip(worst, np.isin([each.row for each in worst], starts).tolist(), strict=True))
    wild = [i for i, each in enumerate(worst) if each.tail * total < _FALSE_ALARM and not firsts[each]]
    of_what = " in the rows that are drawn" if scope else ""
    opening = "Before each observation, the model predicted it from the earlier rows alone."
    verdict = " ".join(_verdict(sample, of_what, len(wild)))
    panels = [] if job.rows.keys else stories[0].checks()
    shown = [Picture.of(panel, wide=True) for panel in panels]
    footnote = "The chance is that of an observation at least this surprising, if the model is right."
    footnote += " A row marked * was predicted from the prior alone." * any(firsts.values())
    sheet = _sheet(job, worst, firsts, wild)
    return Section("Does the model fit?", [f"{opening} {verdict}"], shown, [sheet], f"{footnote} {scope}")


def _examine(job: Job, rows: Array) -> Iterator[Prediction]:
    keys = np.searchsorted(job.rows.starts, rows, "right") - 1
    for key in np.unique(keys).tolist():
        for moment in replay.revisit(job.series, key, rows[keys == key]):
            yield from predictions(job.series, moment)


def _verdict(sample: Sequence[Prediction], of_what: str, wild: int) -> Iterator[str]:
    count, outside = len(sample), sum(each.tail < _OUTSIDE for each in sample)
    too_many = outside > 1 and special.bdtrc(outside - 1, count, _OUTSIDE) < _FALSE_ALARM
    if count:
        yield f"Of {counted(count, 'observation')}{of_what}, {count - outside:,} fell within the 90% prediction."
    if too_many:
        yield "That is too few: the model is surer than it should be, or it misses a change."
    if wild:
        yield "The rows in red are further out than chance would explain. Check their values, and then the model."
    if not too_many and not wild:
        yield "Nothing here speaks against the model." if count >= 10 else "So few rows can say little about the model."


def _sheet(job: Job, worst: Sequence[Prediction], firsts: Mapping[Prediction, bool], wild: list[int]) -> Sheet:
    rows, data, table = job.rows, job.plan.source.data, job.rows.cells.table
    several = len(job.series.first_steps.likelihoods) > 1
    header = ["Most surprising", *[" / ".join(data.key)] * bool(data.key), *filter(None, [data.time])]
    header += ["Of"] * several
    lines = []
    for each in worst:
        line = [table.place(each.row).removeprefix(f"{table.name}, ") + " *" * firsts[each]]
        line += [key_name(rows, int(np.searchsorted(rows.starts, each.row, "right")) - 1)] if data.key else []
        line += [time_of(rows, each.row)] * bool(data.time) + [shorten(sensor_name(job.series, each.sensor))] * several
        lines.append([*line, each.observed, _expected(each), _odds(each.tail)])
    return Sheet([*header, "Observed", "Predicted", "Chance"], lines, len(header), wild)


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
