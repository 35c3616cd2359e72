"""Fit each model of a scenario to its rows, and each key apart unless they share unknowns."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import polars as pl

from seqbayes.errors import AccuracyWarning, ScenarioError, SeqbayesError
from seqbayes.filters.nested.split import Split
from seqbayes.filters.steps import Steps
from seqbayes.inference.fit import best_fit
from seqbayes.inference.integrating import split_for_fit, to_fit
from seqbayes.scenario.execution import Job
from seqbayes.scenario.plan import Plan
from seqbayes.scenario.priors import priors_of_key
from seqbayes.scenario.rows import Rows

_SCORES = ("log_likelihood", "log_evidence", "aic", "bic")
_NOTHING_TO_FIT = "Every unknown moves or is discrete, so none is fitted. To fit a noise level, give it a prior."


def fit_table(plan: Plan, rows: Rows) -> tuple[pl.DataFrame, list[str]]:
    """A row for each key, model and method; and notes on what was left out or is in doubt."""
    file, keys = plan.source.file, () if plan.shared else plan.source.data.key
    job = Job.prepare(plan, rows)
    by_model, records, found = job.series.steps.by_model, list[dict[str, Any]](), list[AccuracyWarning]()
    fitted = dict.fromkeys(name for model in plan.models for name in to_fit(model.priors, [by_model[model.name]]))
    for name in (name for name in plan.shared if name not in fitted):
        raise ScenarioError(
            f"{file}, shared.{name}: it is discrete, so it cannot be fitted. Use run, or fix its value."
        )
    fitted = dict.fromkeys(plan.shared) or fitted
    texts, numbers = [*keys, "method", "model"], [*(n + end for n in fitted for end in ("", "_sd")), *_SCORES]
    for name in (name for i, name in enumerate(texts + numbers) if name in (texts + numbers)[:i]):
        raise ScenarioError(f'{file}: the output would have two columns named "{name}". Rename the key or the unknown.')
    for likelihood in (each for model in by_model.values() for each in model.likelihoods):
        with job.placing_errors():
            likelihood.refuse_impossible()
    for names, split, series in _cases(job):
        for method in "mle", "map":
            with _naming(file, *names, method):
                best = best_fit(split, [series], method, found, job.pooling.likelihood if job.pooling else None)
            record: dict[str, Any] = dict(zip(texts, [*names[:-1], method, names[-1] or None], strict=True))
            record |= {**best.values, **{f"{name}_sd": best.laplace.sd(name) for name in best.values}}
            scores = best.log_likelihood, best.laplace.log_evidence, best.aic, best.bic
            records.append(record | dict(zip(_SCORES, scores, strict=True)))
    schema = dict.fromkeys(texts, pl.String) | dict.fromkeys(numbers, pl.Float64)
    notes = [*job.notes, *job.flags.values(), *dict.fromkeys(map(str, found)), *([] if fitted else [_NOTHING_TO_FIT])]
    return pl.DataFrame(records, schema).fill_nan(None), notes


def _cases(job: Job) -> Iterator[tuple[list[str], Split, Steps]]:
    """What is fitted apart: its key's names and its model's, which unknowns are fitted, and its rows."""
    if job.pooling:
        yield [""], job.pooling.likelihood.fleet.split, job.series.steps
        return
    for key, model in itertools.product(range(len(job.rows.starts) - 1), job.plan.models):
        names, own = [*job.rows.key(key), model.name], job.series.rows_of(key)
        steps = job.series.steps.by_model[model.name].take(own)
        with _naming(job.plan.source.file, *names), job.placing_errors(own.start):
            split = split_for_fit(priors_of_key(model, job.covariates, key), [steps])
        yield names, split, steps


@contextlib.contextmanager
def _naming(*place: str) -> Iterator[None]:
    try:
        yield
    except SeqbayesError as error:
        raise type(error)(f"{', '.join(filter(None, place))}: {error}") from None
