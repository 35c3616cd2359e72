"""Fit each model of a scenario to its rows, and each key apart."""

import itertools
from typing import Any

import polars as pl

from seqbayes.errors import AccuracyWarning, ScenarioError, SeqbayesError
from seqbayes.inference.fit import best_fit
from seqbayes.scenario.execution import Job
from seqbayes.scenario.plan import Plan
from seqbayes.scenario.priors import key_covariates, priors_of_key
from seqbayes.scenario.rows import Rows

_SCORES = ("log_likelihood", "log_evidence", "aic", "bic")


def fit_table(plan: Plan, rows: Rows) -> tuple[pl.DataFrame, list[str]]:
    """A row for each key, model and method; and notes on what was left out or is in doubt."""
    file, keys = plan.source.file, plan.source.data.key
    unknowns = list(dict.fromkeys(name for model in plan.models for name in model.priors))
    texts, numbers = [*keys, "method", "model"], [*(n + end for n in unknowns for end in ("", "_sd")), *_SCORES]
    for name in (name for i, name in enumerate(texts + numbers) if name in (texts + numbers)[:i]):
        raise ScenarioError(f'{file}: the output would have two columns named "{name}". Rename the key or the unknown.')
    for block in (block for model in plan.models for block in model.predicts):
        raise ScenarioError(
            f"{file}, {block.place}: fit is for unknowns that stay still, but this is a transition. "
            "Remove it, or use seqbayes run."
        )
    job, covariates = Job.prepare(plan, rows), key_covariates(plan.models, rows)
    by_model, records, found = job.series.steps.by_model, list[dict[str, Any]](), list[AccuracyWarning]()
    for likelihood in (each for model in by_model.values() for each in model.likelihoods):
        with job.placing_errors():
            likelihood.refuse_impossible()
    for key, model, method in itertools.product(range(len(rows.starts) - 1), plan.models, ("mle", "map")):
        observed = by_model[model.name].take(job.series.rows_of(key)).likelihoods
        try:
            best = best_fit(priors_of_key(model, covariates, key), observed, method, found)
        except SeqbayesError as error:
            raise type(error)(
                f"{', '.join(filter(None, [file, *rows.key(key), model.name, method]))}: {error}"
            ) from None
        record: dict[str, Any] = dict(zip(texts, [*rows.key(key), method, model.name or None], strict=True))
        record |= {**best.values, **{f"{name}_sd": best.laplace.sd(name) for name in model.priors}}
        scores = best.log_likelihood, best.laplace.log_evidence, best.aic, best.bic
        records.append(record | dict(zip(_SCORES, scores, strict=True)))
    schema = dict.fromkeys(texts, pl.String) | dict.fromkeys(numbers, pl.Float64)
    return pl.DataFrame(records, schema).fill_nan(None), [
        *job.notes,
        *job.flags.values(),
        *dict.fromkeys(map(str, found)),
    ]
