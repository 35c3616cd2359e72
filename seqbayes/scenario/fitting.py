"""Fit each model of a scenario to its rows, and each key apart."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import polars as pl

from seqbayes.errors import AccuracyWarning, ScenarioError, SeqbayesError
from seqbayes.inference.fit import best_fit
from seqbayes.inference.integrating import split_for_fit, to_fit
from seqbayes.scenario.execution import Job
from seqbayes.scenario.plan import Plan
from seqbayes.scenario.priors import key_covariates, priors_of_key
from seqbayes.scenario.rows import Rows

_SCORES = ("log_likelihood", "log_evidence", "aic", "bic")
_NOTHING_TO_FIT = "Every unknown moves or is discrete, so none is fitted. To fit a noise level, give it a prior."


def fit_table(plan: Plan, rows: Rows) -> tuple[pl.DataFrame, list[str]]:
    """A row for each key, model and method; and notes on what was left out or is in doubt."""
    file, keys = plan.source.file, plan.source.data.key
    job, covariates = Job.prepare(plan, rows), key_covariates(plan.models, rows)
    by_model, records, found = job.series.steps.by_model, list[dict[str, Any]](), list[AccuracyWarning]()
    fitted = dict.fromkeys(name for model in plan.models for name in to_fit(model.priors, [by_model[model.name]]))
    texts, numbers = [*keys, "method", "model"], [*(n + end for n in fitted for end in ("", "_sd")), *_SCORES]
    for name in (name for i, name in enumerate(texts + numbers) if name in (texts + numbers)[:i]):
        raise ScenarioError(f'{file}: the output would have two columns named "{name}". Rename the key or the unknown.')
    for likelihood in (each for model in by_model.values() for each in model.likelihoods):
        with job.placing_errors():
            likelihood.refuse_impossible()
    for key, model in itertools.product(range(len(rows.starts) - 1), plan.models):
        place, own = [file, *rows.key(key), model.name], job.series.rows_of(key)
        series = [by_model[model.name].take(own)]
        with _naming(*place), job.placing_errors(own.start):
            split = split_for_fit(priors_of_key(model, covariates, key), series)
        for method in "mle", "map":
            with _naming(*place, method):
                best = best_fit(split, series, method, found)
            record: dict[str, Any] = dict(zip(texts, [*rows.key(key), method, model.name or None], strict=True))
            record |= {**best.values, **{f"{name}_sd": best.laplace.sd(name) for name in best.values}}
            scores = best.log_likelihood, best.laplace.log_evidence, best.aic, best.bic
            records.append(record | dict(zip(_SCORES, scores, strict=True)))
    schema = dict.fromkeys(texts, pl.String) | dict.fromkeys(numbers, pl.Float64)
    notes = [*job.notes, *job.flags.values(), *dict.fromkeys(map(str, found)), *([] if fitted else [_NOTHING_TO_FIT])]
    return pl.DataFrame(records, schema).fill_nan(None), notes


@contextlib.contextmanager
def _naming(*place: str) -> Iterator[None]:
    try:
        yield
    except SeqbayesError as error:
        raise type(error)(f"{', '.join(filter(None, place))}: {error}") from None
