"""Read and check what users pass to a belief, so that a filter need not."""

import datetime
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from seqbayes.dist import Distribution
from seqbayes.dist.base import require_distribution
from seqbayes.dist.domains import Domain
from seqbayes.dist.namesakes import family_for, is_belief
from seqbayes.errors import DataError, ModelError, shorten, suggest
from seqbayes.expr import Call, Constant, Expr, Label, Name, call, check_name, label_key, label_text, pick
from seqbayes.expr.tree import CONDITIONS
from seqbayes.filters.protocol import Filter
from seqbayes.filters.rivals import MODEL, for_each, in_model
from seqbayes.filters.steps import ALONE
from seqbayes.hidden import owner_of
from seqbayes.likelihoods import Likelihood, StateLikelihood
from seqbayes.transitions import Process

MOST_DRAWS = 10**8  # 800 MB for each unknown
_NUMBERS = (float, int, np.integer, np.floating)
_DURATIONS = (np.timedelta64, datetime.timedelta)


def read_priors(priors: Any) -> dict[str, Distribution]:
    """A checked copy of `{name: distribution}`. Each may use the unknowns before it. Processes are written out."""
    if is_belief(priors):
        kind = type(priors)
        raise ModelError(f"sb.{kind.__name__} is a belief, not priors. Give {{name: {family_for(kind)}}}.")
    if not (isinstance(priors, Mapping) and priors):
        raise ModelError(f"the priors are {shorten(repr(priors))}. Give {{name: distribution}} for each unknown.")
    read: dict[str, Distribution] = {}
    for name, prior in priors.items():
        read |= priors_for(check_name(name), prior, priors)
    return in_order(read)


def priors_for(name: str, prior: Any, taken: Collection[str]) -> dict[str, Distribution]:
    """Of one unknown, and of those that it adds if it is a process."""
    if not isinstance(prior, Process):
        return {name: require_distribution(prior, f'the prior of "{name}"')}
    for added in (added for added in prior.priors(name) if added != name and added in taken):
        raise ModelError(f'the process "{name}" adds the unknown "{added}", but that name is in use. Rename one.')
    return prior.priors(name)


def in_order(priors: dict[str, Distribution]) -> dict[str, Distribution]:
    """The priors, if each uses only the unknowns before it."""
    before: list[str] = []
    for name, prior in priors.items():
        for stray in sorted(prior.names.difference(before)):
            remedy = "List that one first." if stray in priors and stray != name else suggest(stray, before)
            raise ModelError(
                f'the prior of "{owner_of(name)}" uses "{stray}", which is not an unknown before it. {remedy}'
            )
        before.append(name)
    return priors


def read_likelihood(given: Any, member: Filter, model: str = ALONE) -> Likelihood:
    """One likelihood for the filter of one model."""
    if isinstance(given, Likelihood):
        likelihood: Likelihood = given if model == ALONE else in_model(given, model)
        likelihood.check(member.unknowns)
        return likelihood
    remedy = "Give distribution.observe(value), sb.LogLikelihood(function), or a list of those."
    if isinstance(given, Mapping):
        if member.kind == "categorical":
            return StateLikelihood.read(member.unknowns[0], given)
        remedy = "Only a Categorical belief takes {state: probability}. " + remedy
    elif is_belief(given):
        remedy = f"sb.{type(given).__name__} is a belief. Use {family_for(type(given))} and its observe(value)."
    raise ModelError(f"{shorten(repr(given))} is not a likelihood. {remedy}")


def as_list(given: Any) -> list[Any] | tuple[Any, ...]:
    return given if isinstance(given, (list, tuple)) else (given,)


def transitions_by_model(current: Filter, given: Any) -> dict[str, Any]:
    """`{model: transition}`, with None for those that stay still."""
    models = current.models
    if isinstance(given, Mapping) and MODEL in given and models.keys().isdisjoint({MODEL, ALONE}):
        raise ModelError("which model is true cannot change. For switching, give a Particle a discrete unknown.")
    if not isinstance(given, Mapping) or models.keys().isdisjoint(map(label_text, given)):
        return dict.fromkeys(models, given)
    return for_each(current, dict.fromkeys(models) | dict(given))


def read_number(domain: Domain, what: str, value: Any) -> float:
    """A constructor's argument, which unlike a distribution's cannot be an expression."""
    if not isinstance(value, _NUMBERS):
        kind = what.partition("'")[0]
        hint = f" For a distribution whose parameters are expressions, use dist.{kind}." * (kind in ("Beta", "Gamma"))
        raise ModelError(f"{what} is {shorten(repr(value))}, but a belief needs a number.{hint}")
    if not domain.holds(value):
        raise ModelError(domain.complaint(what, float(value)))
    return float(value)


def read_prediction(distribution: Any, covariates: Mapping[str, Any], unknowns: tuple[str, ...]) -> Distribution:
    """The distribution of the next observation, checked, with its covariates written in."""
    checked = require_distribution(distribution, "the argument of predictive")
    checked.require_proper("describe an observation")
    observed = checked.observe(None, **covariates)
    observed.check(unknowns)
    constants = {name: pick(column, (1,), 0) for name, column in observed.covariates.items()}
    for name in (name for name, value in constants.items() if value != value):
        raise DataError(f'the covariate "{name}" is blank, but a value is needed. Fill it in.')
    return checked.substitute({name: Constant(value) for name, value in constants.items()}) if constants else checked


def read_gap(dt: Any) -> float:
    if type(dt) in (int, float) and 0 <= dt < math.inf:
        return float(dt)
    if isinstance(dt, _DURATIONS):
        raise ModelError(f"dt is the duration {shorten(dt)}. Give a number, in the unit of time of the transition.")
    if not (isinstance(dt, _NUMBERS) and 0 <= dt < math.inf):
        raise ModelError(f"dt is {shorten(dt)}. Give a finite number, 0 or more: time does not run backwards.")
    return float(dt)


def read_draws(n: Any, seed: Any) -> tuple[int, np.random.Generator]:
    if not (isinstance(n, int | np.integer) and 0 <= n <= MOST_DRAWS):
        raise ModelError(f"the number of draws is {shorten(n)}. Give a whole number from 0 to {MOST_DRAWS:,}.")
    try:
        return int(n), np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ModelError(f"the seed is {shorten(repr(seed))}. Give a whole number, 0 or more.") from None


def require_condition(expr: Expr) -> Expr:
    """The expression as one that is 1 or 0. A bare unknown counts as true where it is not zero."""
    if isinstance(expr, Call) and expr.function in CONDITIONS:
        return expr
    if isinstance(expr, Call) and expr.function not in ("if", "lookup"):
        raise ModelError(f'"{shorten(expr)}" is not a condition. Compare it with something, as in "x > 5".')
    return call("not", call("not", expr))


def check_states(expr: Expr, states: Mapping[str, tuple[Label, ...]]) -> None:
    """Refuse a comparison with a state that does not exist, which would be silently false."""
    if not isinstance(expr, Call) or expr.names.isdisjoint(states):
        return
    match expr.function, expr.arguments:
        case "==" | "!=", (Name(name), Constant(label)) | (Constant(label), Name(name)) if name in states:
            keys = list(map(label_key, states[name]))
            # A number that is not among numbered states is merely a value with no probability.
            if label_key(label) not in keys and (isinstance(label, str) or all(isinstance(key, str) for key in keys)):
                known = map(label_text, states[name])
                raise ModelError(f'"{shorten(label_text(label))}" is not a state of {name}. {suggest(label, known)}')
    for child in expr.children:
        check_states(child, states)
