"""What it takes to compare models: checking them, speaking each one's own terms, and averaging their numbers."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Numbers, log_sum_exp, quiet
from seqbayes.beliefs.belief import Belief, require_belief
from seqbayes.dist import Distribution
from seqbayes.dist.observed import Observed
from seqbayes.errors import ModelError, shorten, suggest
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

MODEL = "model"


def read_models(models: Any) -> dict[str, Belief]:
    if not (isinstance(models, Mapping) and models):
        raise ModelError(f"the models are {shorten(repr(models))}. Give {{name: belief}} for each.")
    if len(set(map(label_key, models))) < len(models):
        raise ModelError("two models have the same name (case and outer spaces do not count). Rename one.")
    for name, member in models.items():
        require_belief(member, f'the model "{name}"')
        if MODEL in member.unknowns:
            raise ModelError(f'the model "{name}" has an unknown called "{MODEL}", which names the rivals. Rename it.')
    return {label_text(name).strip(): member for name, member in models.items()}


def read_log_weights(weights: Any, models: tuple[str, ...]) -> dict[str, float]:
    """The logs of the prior weights, scaled to sum to 1."""
    if weights is None:
        weights = [1.0] * len(models)
    if isinstance(weights, Mapping):
        by_key = {label_key(name): weight for name, weight in weights.items()}
        for stray in (name for name in weights if label_key(name) not in map(label_key, models)):
            raise ModelError(f'there is a weight for "{stray}", which is not a model. {suggest(stray, models)}')
        weights = [by_key.get(label_key(name), "missing") for name in models]
    if not isinstance(weights, list | tuple | np.ndarray) or np.ndim(weights) != 1 or len(weights) != len(models):
        raise ModelError(f"the weights are {shorten(repr(weights))}. Give one for each of {', '.join(models)}.")
    numbers = list(map(label_key, weights))
    for name, number in zip(models, numbers, strict=True):
        if isinstance(number, str) or not 0 <= number < math.inf:
            raise ModelError(f'the weight of the model "{name}" is {label_text(number)}. Give a number, 0 or more.')
    if not any(numbers):
        raise ModelError("every model has a weight of 0. Give at least one of them more.")
    with np.errstate(divide="ignore"):
        logs = np.log(numbers)
    return dict(zip(models, (logs - log_sum_exp(logs)).tolist(), strict=True))


def require_comparable(members: Mapping[str, Belief]) -> int:
    """The checksum of the observations that they all saw."""
    first = next(iter(members))
    for name, member in members.items():
        if math.isnan(member.log_evidence):
            raise ModelError(
                f'the model "{name}" has an improper prior, so its evidence is arbitrary and cannot be compared. '
                "Give proper priors, or compare the models by sb.criteria."
            )
        if member._seen != members[first]._seen:
            raise ModelError(
                f'the models "{first}" and "{name}" saw different observations, so their evidence cannot be compared. '
                "Give every model the same values, and put any change of scale into its distribution."
            )
    return members[first]._seen


def pooled_states(members: Mapping[str, Belief]) -> dict[str, tuple[Label, ...]]:
    """The states that each discrete unknown has in any model, spelt as the first to have them does."""
    pooled: dict[str, dict[Label, Label]] = {}
    for member in members.values():
        for name, states in member._states.items():
            for state in states:
                pooled.setdefault(name, {}).setdefault(label_key(state), state)
    return {name: tuple(states.values()) for name, states in pooled.items()}


def in_model(target: Any, name: str) -> Any:
    """An expression, a distribution or a likelihood, as it reads when `model` has this name."""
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
            is_condition = isinstance(rest, Call) and rest.function in ("<", "<=", ">", ">=", "==", "!=", "and", "or")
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
    members: Mapping[str, Belief],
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
        discrete = [name in member._states for member in members.values()]
        if all(discrete):
            spelt = {label_key(state): f"{name}_{label_text(state)}" for state in pooled_states(members)[name]}
            columns |= dict.fromkeys(spelt.values(), 0.0 * weights[0])
            for model, summary in summaries.items():
                for state in members[model]._states[name]:
                    column = spelt[label_key(state)]
                    columns[column] = columns[column] + chances[model] * summary[f"{name}_{label_text(state)}"]
        elif not any(discrete):
            means, sds = across(f"{name}_mean"), across(f"{name}_sd")
            columns[f"{name}_mean"] = mean = (weights * means).sum(axis=0)
            columns[f"{name}_sd"] = np.sqrt((weights * (np.square(sds) + np.square(means - mean))).sum(axis=0))
    error = np.where(weights > 0, weights * across("error"), 0.0).sum(axis=0)
    return columns | {"log_evidence": log_sum_exp(logs, axis=0), "error": error}
