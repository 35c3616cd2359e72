"""What it takes to compare models: checking them, speaking each one's own terms, and averaging their numbers."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Numbers, log_sum_exp, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.base import Observed
from seqbayes.errors import ModelError, SeqbayesError, suggest
from seqbayes.expr import (
    Call,
    Constant,
    Expr,
    Label,
    evaluate,
    evaluate_numbers,
    label_key,
    label_text,
    pick,
    substitute,
    table_entries,
)
from seqbayes.expr.tree import COMPARISONS
from seqbayes.filters.protocol import Filter
from seqbayes.filters.steps import ALONE
from seqbayes.likelihoods.observations import CHECKSUM_MODULUS

MODEL = "model"


@contextlib.contextmanager
def blaming(model: str) -> Iterator[None]:
    """Name the model in any error, if it has rivals."""
    try:
        yield
    except SeqbayesError as error:
        if model == ALONE:
            raise
        raise type(error)(f'in the model "{model}", {error}', error.row) from None


def live_models(current: Filter) -> dict[str, Filter]:
    """Those that no observation has ruled out."""
    return {name: member for name, (member, log_weight) in current.models.items() if log_weight > -math.inf}


def for_each(current: Filter, given: Any) -> dict[str, Any]:
    """`{model: target}`, from that or from one target for all."""
    if not isinstance(given, Mapping) or ALONE in (models := current.models):
        return dict.fromkeys(current.models, given)
    names = {label_key(name): name for name in models}
    for stray in (key for key in given if label_key(key) not in names):
        raise ModelError(f'"{stray}" is not one of the models. {suggest(stray, models)}')
    targets = {names[label_key(key)]: target for key, target in given.items()}
    for name in (name for name in live_models(current) if name not in targets):
        raise ModelError(f'the model "{name}" is left out. Rivals must all answer for the same data: give it one.')
    return targets


def require_same_observations(checksums: Mapping[str, int]) -> None:
    for (first, seen), (name, other) in itertools.pairwise(checksums.items()):
        if (seen - other) % CHECKSUM_MODULUS:
            raise ModelError(
                f'the models "{first}" and "{name}" saw different observations, so their evidence cannot be compared. '
                "Give every model the same values, and put any change of scale into its distribution."
            )


def pooled_states(members: Mapping[str, Filter]) -> dict[str, tuple[Label, ...]]:
    """The states that each discrete unknown has in any model, spelt as the first to have them does."""
    pooled: dict[str, dict[Label, Label]] = {}
    for member in members.values():
        for name, states in member.states.items():
            for state in states:
                pooled.setdefault(name, {}).setdefault(label_key(state), state)
    return {name: tuple(states.values()) for name, states in pooled.items()}


def in_model(target: Any, name: str) -> Any:
    """An expression, a distribution or a likelihood, as it reads when `model` has this name."""
    if name == ALONE:
        return target
    if isinstance(target, Observed):
        uses_it = MODEL in target.distribution.names and MODEL not in target.covariates
        return attrs.evolve(target, distribution=in_model(target.distribution, name)) if uses_it else target
    if not isinstance(target, Expr | Distribution) or MODEL not in target.names:
        return target
    if isinstance(target, Distribution):
        return target.substitute({MODEL: Constant(name)})
    return _settled(substitute(target, {MODEL: Constant(name)}))


def _settled(expr: Expr) -> Expr:
    """The expression without the branches that constants rule out, which may use unknowns that this model lacks."""
    if not isinstance(expr, Call):
        return expr
    parts = tuple(map(_settled, expr.arguments))
    match expr.function, parts:
        case "if", (condition, yes, no) if (truth := _truth(condition)) is not None:
            return yes if truth else no
        case "and" | "or", _ if (expr.function == "or") in map(_truth, parts):
            return Constant(float(expr.function == "or"))
        case "and" | "or", (a, b) if (_truth(a) is None) != (_truth(b) is None):
            rest = a if _truth(a) is None else b
            is_condition = isinstance(rest, Call) and rest.function in (*COMPARISONS, "and", "or")
            return rest if is_condition else Call(expr.function, parts)
        case "lookup", (table, key) if not key.names and (entries := table_entries(table)):
            wanted = label_key(pick(evaluate(key, {}), (), ()))
            return next((value for k, value in entries.items() if label_key(k) == wanted), Call("lookup", parts))
    return Call(expr.function, parts, expr.keywords)


def _truth(expr: Expr) -> bool | None:
    return None if expr.names or math.isnan(value := evaluate_numbers(expr, {})) else bool(value)


@quiet
def averaged_columns(
    shared: tuple[str, ...],
    members: Mapping[str, Filter],
    log_priors: Mapping[str, float],
    summaries: Mapping[str, Mapping[str, Numbers]],
) -> dict[str, Numbers]:
    """A mixture's summary, from those of its live models. The numbers may be arrays, with an entry for each row."""

    def across(column: str) -> Numbers:
        return np.array([each[column] for each in summaries.values()])

    logs = np.array([log_priors[name] + each["log_evidence"] for name, each in summaries.items()])
    weights = np.exp(logs - logs.max(axis=0))
    weights /= weights.sum(axis=0)
    chances = dict(zip(summaries, weights, strict=True))
    columns = {f"{MODEL}_{name}": chances.get(name, 0.0 * weights[0]) for name in members}
    for name in shared:
        discrete = [name in member.states for member in members.values()]
        if all(discrete):
            spelt = {label_key(state): f"{name}_{label_text(state)}" for state in pooled_states(members)[name]}
            columns |= dict.fromkeys(spelt.values(), 0.0 * weights[0])
            for model, summary in summaries.items():
                for state in members[model].states[name]:
                    column = spelt[label_key(state)]
                    columns[column] = columns[column] + chances[model] * summary[f"{name}_{label_text(state)}"]
        elif not any(discrete):
            means, sds = across(f"{name}_mean"), across(f"{name}_sd")
            columns[f"{name}_mean"] = mean = (weights * means).sum(axis=0)
            columns[f"{name}_sd"] = np.sqrt((weights * (np.square(sds) + np.square(means - mean))).sum(axis=0))
    error = np.where(weights > 0, weights * across("error"), 0.0).sum(axis=0)
    return columns | {"log_evidence": log_sum_exp(logs, axis=0), "error": error}
