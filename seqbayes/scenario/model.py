"""A scenario's model, read and checked with no data in sight: priors, transitions and updates."""

import math

import attrs

from seqbayes.beliefs.arguments import check_states, priors_for
from seqbayes.dist import Distribution
from seqbayes.dist.counts import states_of
from seqbayes.dist.distribution import SHIFTING
from seqbayes.errors import ModelError, ScenarioError, shorten, suggest
from seqbayes.expr import Call, Expr, check_name
from seqbayes.hidden import shown
from seqbayes.scenario import schema
from seqbayes.scenario.columns import Use, expect_labels
from seqbayes.scenario.language import (
    Reader,
    blaming,
    check_plain,
    make_distribution,
    make_prior,
    make_transition,
)
from seqbayes.transitions import Forget, Linear, Move, Process

BOUNDS = {"below": 1, "at_most": 1, "above": 1, "at_least": 1, "between": 2}


@attrs.frozen
class Predict:
    place: str
    move: Move
    """Its `dt` and covariates are yet to come from the rows."""
    covariates: frozenset[str]
    when: Expr | None

    @property
    def expressions(self) -> list[Expr]:
        return [expr for step in self.move.transitions.values() for expr in step.expressions]


@attrs.frozen
class Update:
    place: str
    value: Expr
    distribution: Distribution
    covariates: frozenset[str]
    when: Expr | None
    count: Expr | None


@attrs.frozen(eq=False)
class Model:
    name: str
    """Empty unless it has rivals."""
    weight: float
    reader: Reader
    priors: dict[str, Distribution]
    """Where the key chooses among distributions, the first of them."""
    choices: dict[str, Expr]
    """Those priors, as written: `a if condition else b`."""
    predicts: tuple[Predict, ...]
    updates: tuple[Update, ...]
    shared: tuple[str, ...]
    """The unknowns that all keys have in common. Their priors come first."""

    @property
    def prior_covariates(self) -> frozenset[str]:
        priors: list[Distribution | Expr] = [*self.priors.values(), *self.choices.values()]
        return frozenset(name for prior in priors for name in prior.names).difference(self.priors)


def read_models(document: schema.Document, file: str, uses: dict[str, Use]) -> tuple[Model, ...]:
    if document.shared:
        _check_sharing(document, file)
    rivals = document.model or {"": schema.Rival()}
    return tuple(_read_model(document, name, rival, file, uses) for name, rival in rivals.items())


def _check_sharing(document: schema.Document, file: str) -> None:
    def refuse(place: str, why: str) -> None:
        raise ScenarioError(f"{file}, {place}: {why}")

    if not document.data.key:
        refuse("shared", "unknowns are shared among keys. Add data.key, or list them under [prior].")
    if not document.prior:
        refuse(
            "prior",
            "the keys have no unknowns of their own. Add some; or drop data.key, and list the shared ones here.",
        )
    if document.model:
        refuse("model", "rival models cannot have [shared]. Run each alone, and compare their log_evidence.")
    for name in document.prior:
        if name in document.shared:
            refuse(f"prior.{name}", f'"{name}" is under [shared] too. Keep one of the two.')
    for number, alert in enumerate(document.alert, 1):
        if alert.clear is not None:
            why = "with [shared], any new row changes every key's past, so no alert can hold until it clears."
            refuse(f"alert[{number}].clear", f"{why} Remove clear.")


def _read_model(document: schema.Document, name: str, rival: schema.Rival, file: str, uses: dict[str, Use]) -> Model:
    own = f"model.{name}."
    lets = {key: (f"let.{key}", value) for key, value in document.let.items()}
    lets |= {key: (f"{own}let.{key}", value) for key, value in rival.let.items()}
    texts = {key: (f"shared.{key}", text) for key, text in document.shared.items()}
    texts |= {key: (f"prior.{key}", text) for key, text in document.prior.items()}
    texts |= {key: (f"{own}prior.{key}", text) for key, text in rival.prior.items()}
    with blaming(file, own + "weight"):
        if not 0 <= rival.weight < math.inf:
            raise ModelError(f"the weight is {rival.weight}. Give a number, 0 or more.")
    reader = Reader(file, lets, list(texts), uses, document.data.naming)
    reader.check_lets()
    priors, choices, processes = _read_priors(reader, texts, keyed=bool(document.data.key))
    shared = tuple(document.shared)
    for unknown in shared:
        with blaming(file, f"shared.{unknown}"):
            if unknown in processes:
                raise ModelError("a process moves, but a shared unknown stays still. List it under [prior].")
            for stray in sorted(choices.get(unknown, priors[unknown]).names.difference(shared)):
                near = suggest(stray, [*lets, *shared])
                raise ModelError(f'"{stray}" is not known. {near} All keys have this prior, so it can use no column.')
    predicts = tuple(
        _read_predict(reader, priors, shared, block, f"{own * (rival.predict is not None)}predict[{number}]")
        for number, block in enumerate(document.predict if rival.predict is None else rival.predict, 1)
    )
    predicts += _evolve(reader, priors, processes, predicts, texts)
    updates = tuple(
        _read_update(reader, priors, block, f"{own * (rival.update is not None)}update[{number}]")
        for number, block in enumerate(document.update if rival.update is None else rival.update, 1)
    )
    return Model(name, rival.weight, reader, priors, choices, predicts, updates, shared)


def _read_priors(
    reader: Reader, texts: dict[str, tuple[str, schema.Formula]], keyed: bool
) -> tuple[dict[str, Distribution], dict[str, Expr], dict[str, Process]]:
    with blaming(reader.file, "prior"):
        if not texts:
            raise ModelError('there are no unknowns. Add one under [prior], such as x = "Normal(mean=0, sd=1)".')
    priors: dict[str, Distribution] = {}
    choices: dict[str, Expr] = {}
    processes: dict[str, Process] = {}
    for name, (place, text) in texts.items():
        with blaming(reader.file, place):
            if check_name(name) == "when":
                raise ModelError('"when" marks an event in [[predict]]. Choose another name.')
            prior = reader.read(text, place)
            if isinstance(prior, Call) and prior.function == "if":
                choices[name], options = prior, _options(prior, reader)
                if any(each.labels != options[0].labels or each.discrete != options[0].discrete for each in options):
                    raise ModelError("the distributions to choose from have different states. List the same in each.")
            if isinstance(first := options[0] if name in choices else make_prior(prior), Process):
                processes[name] = first
            for unknown, each in priors_for(name, first, [*texts, *reader.lets]).items():
                for stray in sorted(choices.get(name, each).names - priors.keys()):
                    if stray in texts:
                        raise ModelError(f'"{stray}" is not an unknown before this one. List it first.')
                    if not keyed:
                        near = suggest(stray, [*reader.lets, *priors])
                        raise ModelError(f'"{stray}" is not known. {near} A prior can use a column only with data.key.')
                priors[unknown] = each
                reader.unknowns += [unknown] * (unknown != name)
    return priors, choices, processes


def _evolve(
    reader: Reader,
    priors: dict[str, Distribution],
    processes: dict[str, Process],
    predicts: tuple[Predict, ...],
    texts: dict[str, tuple[str, schema.Formula]],
) -> tuple[Predict, ...]:
    """The block that the processes would need, if there are any."""
    if not processes:
        return ()
    place = texts[next(iter(processes))][0]
    place = place if len(processes) == 1 else place.rpartition(".")[0]
    names = frozenset(name for each in processes.values() for expr in each.parameters.values() for name in expr.names)
    with blaming(reader.file, place):
        move = Move.read(processes, tuple(priors), covariates=dict.fromkeys(names.difference(priors)))
    for block in (block for block in predicts if block.when is None):
        for name in shown(name for name in block.move.transitions if name in move.transitions):
            with blaming(reader.file, block.place):
                raise ModelError(
                    f'"{name}" belongs to a process, which evolves by itself. Remove its transition; or for an event, '
                    "add a when."
                )
    return (Predict(place, move, frozenset(move.covariates), None),)


def _options(expr: Expr, reader: Reader) -> list[Distribution]:
    match expr:
        case Call("if", (condition, yes, no)):
            for name in sorted(check_plain(condition).names.intersection(reader.unknowns)):
                raise ModelError(f'"{name}" is an unknown, but only columns can choose a prior. Use it in a parameter.')
            return [*_options(yes, reader), *_options(no, reader)]
    return [make_distribution(expr)]


def read_row_expression(reader: Reader, text: str, place: str) -> Expr:
    """An expression that the row alone settles."""
    with blaming(reader.file, place):
        return check_plain(reader.read_of_row(text, place))


def refuse_stray_overrides(document: schema.Document, models: tuple[Model, ...]) -> None:
    """A rival's own name that nothing uses, and that is nearly a shared one, was meant to override it."""
    for model in models if document.model else ():
        rival = document.model[model.name]
        for table, own, shared in ("let", rival.let, document.let), ("prior", rival.prior, document.prior):
            for name in (name for name in own if name not in shared and name not in model.reader.mentioned):
                with blaming(model.reader.file, f"model.{model.name}.{table}.{name}"):
                    if (near := suggest(name, shared.keys() - own.keys())).startswith("Did"):
                        raise ModelError(f'"{name}" overrides nothing, and nothing uses it. {near}')


def _read_predict(
    reader: Reader, priors: dict[str, Distribution], shared: tuple[str, ...], block: dict[str, schema.Formula], at: str
) -> Predict:
    unknowns, steps = tuple(name for name in priors if name not in shared), {}
    for name, text in block.items():
        if name != "when":
            with blaming(reader.file, f"{at}.{name}"):
                for still in (each.strip() for each in name.split(",") if each.strip() in shared):
                    raise ModelError(f'"{still}" is shared, so it stays still. Remove this, or list it under [prior].')
                expr = reader.read(text, f"{at}.{name}", known=["dt"])
                check_states(expr, states_of(priors))
                steps[name] = expr, make_transition(expr)
    with blaming(reader.file, at):
        if not steps:
            raise ModelError('nothing moves. Add a transition, such as x = "RandomWalk(sd=1)".')
        covariates = frozenset(name for expr, _ in steps.values() for name in expr.names) - {"dt", *priors}
        key, (first, step) = next(iter(steps.items()))
        # One that can only be about the whole state may go under any name.
        whole = isinstance(step, Forget) and isinstance(step.toward, dict)
        if whole and "," in key and tuple(name.strip() for name in key.split(",")) != (names := shown(unknowns)):
            raise ModelError(f'the whole state is "{", ".join(names)}", in that order, not "{shorten(key)}".')
        whole |= isinstance(step, Linear) and "," not in key and len(step.slopes) == len(shown(unknowns))
        alone = whole and all(expr == first for expr, _ in steps.values())
        given = step if alone else {name: step for name, (_, step) in steps.items()}
        move = Move.read(given, unknowns, covariates=dict.fromkeys([*covariates, *shared]))
    when = read_row_expression(reader, block["when"], f"{at}.when") if "when" in block else None
    return Predict(at, move, covariates, when)


def _read_update(reader: Reader, priors: dict[str, Distribution], block: schema.Update, at: str) -> Update:
    with blaming(reader.file, f"{at}.dist"):
        expr = reader.read(block.dist, f"{at}.dist")
        check_states(expr, states_of(priors))
        distribution = make_distribution(expr)
        distribution.require_proper("describe an observation")
    with blaming(reader.file, f"{at}.value"):
        value = reader.read_of_row(block.value, f"{at}.value", if_shifted=SHIFTING)
        _check_value(value)
        expect_labels(reader.uses, value, distribution.labels or ())
        reader.uses.update(
            {name: attrs.evolve(reader.uses[name], observed=True) for name in _results(value) or value.names}
        )
    when, count = (
        None if text is None else read_row_expression(reader, text, f"{at}.{key}")
        for key, text in (("when", block.when), ("count", block.count))
    )
    return Update(at, value, distribution, distribution.names.difference(priors), when, count)


def _results(value: Expr) -> frozenset[str]:
    """The columns that a value is made of, apart from those that only choose it or give a limit."""
    match value:
        case Call("if", (_, yes, no)):
            return _results(yes) | _results(no)
        case Call(bound) if bound in BOUNDS:
            return frozenset()
    return value.names


def _check_value(expr: Expr) -> None:
    """A value is a plain expression, a bound, or a choice among those."""
    match expr:
        case Call("if", (condition, yes, no)):
            check_plain(condition)
            _check_value(yes)
            _check_value(no)
        case Call(bound, limits, keywords) if bound in BOUNDS:
            if keywords or len(limits) != BOUNDS[bound]:
                raise ModelError(f'"{shorten(expr)}": write {bound}({"limit" if BOUNDS[bound] == 1 else "low, high"}).')
            for limit in limits:
                check_plain(limit)
        case _:
            check_plain(expr)
