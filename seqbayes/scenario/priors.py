"""The filter that each key starts from."""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.beliefs.belief import belief_of, filter_of
from seqbayes.beliefs.mixture import Mixture
from seqbayes.dist import Distribution
from seqbayes.errors import DataError, ScenarioError, SeqbayesError
from seqbayes.expr import Call, Constant, Expr, Scope, evaluate, evaluate_numbers, pack, parse, pick
from seqbayes.filters.planner import Planner
from seqbayes.filters.protocol import Batch, Filter, Sampling
from seqbayes.filters.steps import Steps
from seqbayes.scenario import schema
from seqbayes.scenario.cells import Inspector
from seqbayes.scenario.language import make_distribution
from seqbayes.scenario.model import Model
from seqbayes.scenario.plan import Plan
from seqbayes.scenario.rows import Rows


def make_priors(plan: Plan, rows: Rows, covariates: Scope, steps: Steps) -> Batch | Callable[[int], Filter]:
    models, method = plan.models, plan.method
    first, count = models[0], len(rows.starts) - 1
    if not (first.name or first.choices) and (
        batch := Planner(first.priors, steps, method.kind).batch(covariates, count)
    ):
        return batch

    @functools.lru_cache(maxsize=256)
    def planner(model: str, priors: tuple[tuple[str, Distribution], ...]) -> Planner:
        """Keys with the same priors share one, and so share a grid."""
        return Planner(dict(priors), steps.by_model[model], method.kind, plan.queried(model))

    def member(model: Model, key: int) -> Filter:
        priors = tuple(priors_of_key(model, covariates, key).items())
        return planner(model.name, priors).start(sampling_of(method, rows.keys, key))

    def prior_of(key: int) -> Filter:
        try:
            if not first.name:
                return member(first, key)
            members = {model.name: belief_of(member(model, key)) for model in models}
            return filter_of(Mixture(members, {model.name: model.weight for model in models}))
        except SeqbayesError as error:
            place = f" for {rows.cells.table.place(int(rows.starts[key]))}" if covariates else ""
            raise ScenarioError(f"{first.reader.file}, prior{place}: {error}") from None

    return prior_of


def priors_of_key(model: Model, covariates: Scope, key: int) -> dict[str, Distribution]:
    constants = {name: Constant(pick(values, values.shape, key)) for name, values in covariates.items()}
    point = {name: constant.value for name, constant in constants.items()}
    priors = model.priors | {name: _chosen(choice, point) for name, choice in model.choices.items()}
    return {name: each.substitute(constants) for name, each in priors.items()} if constants else priors


def _chosen(expr: Expr, point: Scope) -> Distribution:
    match expr:
        case Call("if", (condition, yes, no)):
            return _chosen(yes if evaluate_numbers(condition, point) else no, point)
    return make_distribution(expr)


def sampling_of(method: schema.Method, keys: list[pl.Series], key: int) -> Sampling:
    """A key's random numbers come from its own name, so that they do not depend on which other keys there are."""
    if not keys:
        return Sampling(method.particles, method.seed, planned=True)
    name = json.dumps([method.seed, *(column[key] for column in keys)])
    seed = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "big")
    return Sampling(method.particles, seed, planned=True)


def key_covariates(models: tuple[Model, ...], rows: Rows, earlier: Sequence[Scope | None] = ()) -> Scope:
    """The columns that the priors use, from each key's first row. Its other rows must agree, or be blank.

    `earlier` has that row's cells for each key that began before these rows.
    """
    names = {name for model in models for name in model.prior_covariates}
    if not names:
        return {}
    cells, firsts = rows.cells, rows.starts[:-1]
    heads = cells.take(firsts)
    starting, covariates = np.ones(len(firsts), bool), heads.only(names)
    if any(earlier):
        starting = np.array([not known for known in earlier])
        covariates = {
            name: pack(known[name] if known else pick(own, own.shape, key) for key, known in enumerate(earlier))
            for name, own in covariates.items()
        }
    if starting.any():
        _check_priors(models, Inspector(heads, skip=False), starting, covariates)
    for name in sorted(names):
        first = covariates[name]
        if len(firsts) < len(rows):
            first = first[np.repeat(np.arange(len(firsts)), np.diff(rows.starts))]
        pair = {"own": cells[name], "first": first}
        differs = (evaluate(parse("own != first"), pair) == 1) & ~cells.column(name).blank
        if differs.any():
            row = int(differs.argmax())
            raise DataError(
                f"{cells.table.place(row, cells.uses[name].header)}: a prior uses this column, but "
                f'"{cells.column(name).cell(row)}" differs from the key\'s first row. Give each key one value.'
            )
    return covariates


def _check_priors(models: tuple[Model, ...], inspector: Inspector, starting: Array, covariates: Scope) -> None:
    """The inspector has each key's first row."""
    for choice in (choice for model in models for choice in model.choices.values()):
        inspector.require(choice, starting)
    for each in (each for model in models for name, each in model.priors.items() if name not in model.choices):
        for expr in each.expressions:
            inspector.require(expr, starting)
        for faulty, say in each.parameter_faults(covariates):
            for key in np.flatnonzero(faulty).tolist():
                table = inspector.cells.source(min(each.names & covariates.keys()))
                raise DataError(f"{table.place(key)}: in the prior, {say(key)}")
