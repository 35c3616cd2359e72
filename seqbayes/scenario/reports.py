"""Read `[report]` and `[[alert]]`: expressions in which each query, such as `mean(x)`, stands for a number."""

import math
from collections.abc import Mapping
from typing import Any

import attrs

from seqbayes.beliefs.arguments import check_states, require_condition
from seqbayes.dist import Distribution
from seqbayes.dist.counts import states_of
from seqbayes.errors import ModelError, shorten, suggest
from seqbayes.expr import FUNCTIONS, Call, Constant, Expr, Name, call, label_text, substitute
from seqbayes.expr.tree import CONDITIONS
from seqbayes.hidden import shown
from seqbayes.scenario import schema
from seqbayes.scenario.language import blaming, check_plain, is_distribution, make_distribution, parts, rewrite
from seqbayes.scenario.model import Model

QUERIES = {"mean": "q", "sd": "q", "median": "q", "mode": "q", "quantile": "q, p", "prob": "condition", "corr": "a, b"}
QUERIES["time_until"] = "condition, p, within"
NEXT = Name("the next observation")


@attrs.frozen
class Target:
    """What a query is about, for one model."""

    quantities: tuple[Expr, ...]
    distribution: Distribution | None
    """If there is one, it appears in the quantities as `NEXT`."""

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*self.quantities, *(self.distribution.expressions if self.distribution else ()))

    @property
    def names(self) -> frozenset[str]:
        names = frozenset(name for quantity in self.quantities for name in quantity.names) - NEXT.names
        return names if self.distribution is None else names | self.distribution.names


@attrs.frozen
class Query:
    statistic: str
    targets: tuple[tuple[str, Target], ...]
    """By model."""
    level: Expr
    ahead: Expr
    """For `time_until`, the furthest time to look at."""
    covariates: frozenset[str]


@attrs.frozen
class Report:
    name: str
    place: str
    expr: Expr
    """Each query in it has become a name."""
    queries: dict[str, Query]
    written: Expr
    """With the queries still in place."""

    @property
    def is_condition(self) -> bool:
        match self.expr:
            case Call(function):
                return function in CONDITIONS
        return False

    @property
    def search(self) -> Query | None:
        return next((query for query in self.queries.values() if query.statistic == "time_until"), None)

    @property
    def is_countdown(self) -> bool:
        """Whether it is a `time_until` and nothing more."""
        return self.search is not None and self.queries.get(str(self.expr)) is self.search

    def told(self, row: Mapping[str, Any]) -> Any:
        """Its value on a row of the timeline, with words in place of the null of a `time_until`."""
        if row[self.name] is not None or self.search is None:
            return row[self.name]
        inputs = (value for name, value in row.items() if name.endswith("_sd") or name in self.written.names)
        in_doubt = row["warning"] or None in inputs or not self.is_countdown
        return "undefined, or " * bool(in_doubt) + f"not reached within {self.search.ahead}"


@attrs.frozen
class Alert:
    name: str
    when: Report
    clear: Report | None


def summary_endings(models: tuple[Model, ...]) -> dict[str, list[str]]:
    """For each unknown that the timeline shows, how its columns end: in its states, or else in `mean` and `sd`."""
    endings = {"model": [model.name for model in models]} if models[0].name else {}
    for unknown in (name for name in shown(models[0].priors) if all(name in model.priors for model in models)):
        states = [label_text(state) for model in models for state in states_of(model.priors).get(unknown, ())]
        endings[unknown] = [*endings.get(unknown, ()), *(dict.fromkeys(states) or ("mean", "sd"))]
    return endings


def summary_columns(models: tuple[Model, ...]) -> list[str]:
    """The names of the columns that every timeline of these models has, from `NAME_mean` to `error`."""
    names = [f"{unknown}_{ending}" for unknown, endings in summary_endings(models).items() for ending in endings]
    return [*names, "log_evidence", "error"]


def read_reports(document: schema.Document, models: tuple[Model, ...]) -> tuple[list[Report], list[Alert]]:
    file, known = models[0].reader.file, summary_columns(models)
    taken = ["step", "belief", "warning", *["time"] * (document.data.time is not None)]
    named = [("data.key", key) for key in document.data.key] + [("prior", name) for name in known]
    named += [(f"report.{name}", name) for name in document.report]
    named += [(f"alert[{number}].name", alert.name) for number, alert in enumerate(document.alert, 1)]
    for place, name in named:
        with blaming(file, place):
            if place == "data.key" and not name.strip():
                raise ModelError("a key needs a header, to name its column in the output. Give it one in the file.")
            if name in taken or not name.strip():
                raise ModelError(f'the output would have two columns named "{shorten(name)}". Rename one.')
            if place.startswith("report") and any(name in (*m.priors, *m.reader.lets) for m in models):
                raise ModelError(f'"{shorten(name)}" is already an unknown or a [let] name. Rename the report.')
        taken.append(name)
    reports, known, time = [], [*known, "step"], document.data.time
    for name, text in document.report.items():
        reports.append(_read_report(name, text, f"report.{name}", models, known, time))
        known = [*known, name]

    numbers = {*summary_columns(models), *(each.name for each in reports if str(each.expr) in each.queries)}

    def condition(text: str, place: str) -> Report:
        report = _read_report(place, text, place, models, known, time)
        with blaming(file, place):
            if isinstance(report.written, Name) and report.written.name in numbers:
                raise ModelError(f'"{report.written}" is a number. Compare it, as in "{report.written} > 0.5".')
            expr = _null_if_undefined(require_condition(report.expr), {*known, *report.queries})
            return attrs.evolve(report, written=require_condition(report.written), expr=expr)

    alerts = []
    for number, alert in enumerate(document.alert, 1):
        clear = None if alert.clear is None else condition(alert.clear, f"alert[{number}].clear")
        alerts.append(Alert(alert.name, condition(alert.when, f"alert[{number}].when"), clear))
    return reports, alerts


def _null_if_undefined(condition: Expr, results: set[str]) -> Expr:
    """A blank cell equals nothing. But whether an undefined result equals something cannot be judged."""

    def guard(part: Expr) -> Expr | None:
        if not (isinstance(part, Call) and part.function in ("==", "!=")):
            return None
        for side in [side for side in part.arguments if side.names & results]:
            part = call("if", call("==", side, side), part, Constant(math.nan))
        return part

    return rewrite(condition, guard)


def _read_report(
    name: str, text: str, place: str, models: tuple[Model, ...], known: list[str], time: str | None
) -> Report:
    unknowns = {unknown for model in models for unknown in model.priors} | ({"model"} if models[0].name else set())
    with blaming(models[0].reader.file, place):
        written = [model.reader.read(text, place, [*known, *unknowns], time) for model in models]
        split = [_lift_queries(expr) for expr in written]
        expr = split[0][0]
        if any(other != expr for other, _ in split):
            raise ModelError("outside its queries, this uses a name that the rival models define differently.")
        for part in parts(expr):
            if part.function.isidentifier() and part.function.islower() and part.function not in _BUILT_IN:
                choices = [*QUERIES, *FUNCTIONS]
                raise ModelError(f'there is no function "{shorten(part.function)}". {suggest(part.function, choices)}')
        for stray in [*sorted(expr.names & unknowns), *(part for part in parts(expr) if is_distribution(part))]:
            raise ModelError(f'"{shorten(stray)}" is uncertain, not a number. Put it in a query such as mean or prob.')
        queries = {key: _read_query([calls[key] for _, calls in split], models, unknowns) for key in split[0][1]}
        states = _states(models[0], models) if len(models) == 1 else {"model": tuple(model.name for model in models)}
        for key, query in split[0][1].items():
            if query.function == "mode" and (subject := str(query.arguments[0])) in states:
                check_states(substitute(expr, {key: Name(subject)}), states)
        return Report(name, place, check_plain(expr), queries, written[0])


_BUILT_IN = {*FUNCTIONS, "if", "and", "or", "not", "negate", "lookup"}


def _lift_queries(expr: Expr) -> tuple[Expr, dict[str, Call]]:
    """The expression with a name in place of each query, and those queries. An inner one comes before its outer."""
    calls: dict[str, Call] = {}

    def lift(part: Expr) -> Expr | None:
        if not (isinstance(part, Call) and part.function in QUERIES):
            return None
        arguments = tuple(rewrite(argument, lift) for argument in part.arguments)
        query = Call(part.function, arguments, tuple((key, rewrite(value, lift)) for key, value in part.keywords))
        name = f"query {len(calls) + 1}"
        calls[name] = query
        return Name(name)

    return rewrite(expr, lift), calls


def _read_query(calls: list[Call], models: tuple[Model, ...], unknowns: set[str]) -> Query:
    statistic = calls[0].function
    wanted, targets, settings = QUERIES[statistic].split(", "), [], set()
    for model, query in zip(models, calls, strict=True):
        arguments, keywords = list(query.arguments), dict(query.keywords)
        for key in wanted[len(arguments) :]:
            arguments += [keywords.pop(key)] if key in ("p", "within") and key in keywords else []
        searches = statistic == "time_until"
        if keywords.keys() - (() if searches else {"ahead"}) or len(arguments) != len(wanted):
            more = "" if searches else ", with ahead= if wanted"
            raise ModelError(f'"{shorten(query)}": write {statistic}({", ".join(wanted)}){more}.')
        ahead = arguments.pop() if searches else keywords.get("ahead", Constant(0.0))
        level = arguments.pop() if "p" in wanted else Constant(0.5)
        settings.add((check_plain(level), check_plain(ahead)))
        targets.append((model.name, _read_target("prob" if searches else statistic, arguments, _states(model, models))))
    level, ahead = settings.pop()
    if settings or not (level.names | ahead.names).isdisjoint(unknowns):
        far = "within" if searches else "ahead"
        raise ModelError(f'in "{shorten(calls[0])}", p and {far} must not depend on an unknown or on the model.')
    covariates = frozenset(name for _, target in targets for name in target.names) - unknowns
    return Query(statistic, tuple(targets), level, ahead, covariates)


def _states(model: Model, models: tuple[Model, ...]) -> dict[str, Any]:
    return states_of(model.priors) | ({"model": tuple(each.name for each in models)} if model.name else {})


def _read_target(statistic: str, arguments: list[Expr], states: dict[str, Any]) -> Target:
    drawn: set[Expr] = set()

    def draw(part: Expr) -> Expr | None:
        if not is_distribution(part):
            return None
        drawn.add(part)
        return NEXT

    quantities = tuple(check_plain(rewrite(argument, draw)) for argument in arguments)
    distribution = make_distribution(next(iter(drawn))) if drawn else None
    if distribution is not None:
        distribution.require_proper("describe an observation")
        states = states | ({NEXT.name: distribution.labels} if distribution.labels else {})
        if len(drawn) > 1 or not (_compares_next(quantities[0]) if statistic == "prob" else quantities == (NEXT,)):
            raise ModelError(
                "a query takes one distribution: alone, as in mean(strength), or compared, as in prob(strength < 38)."
            )
    for quantity in quantities:
        check_states(quantity, states)
    return Target((require_condition(quantities[0]),) if statistic == "prob" else quantities, distribution)


def _compares_next(expr: Expr) -> bool:
    """Whether the next observation appears only by itself, on one side of a comparison."""
    match expr:
        case Call("and" | "or" | "not", arguments):
            return all(map(_compares_next, arguments))
        case Call(comparison, (a, b)) if comparison in CONDITIONS and NEXT in (a, b):
            return NEXT.name not in (b if a == NEXT else a).names
    return NEXT.name not in expr.names
