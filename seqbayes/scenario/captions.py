"""The words that pictures use for a scenario's times, events and sensors. No result depends on them."""

from seqbayes.expr import Call, Constant, Expr, Name
from seqbayes.filters.steps import Steps
from seqbayes.runner.series import Captions
from seqbayes.scenario.plan import Plan
from seqbayes.scenario.rows import Rows


def captions_of(plan: Plan, rows: Rows, by_model: dict[str, Steps]) -> Captions:
    events = {}
    for model in plan.models:
        conditions = [block.when for block in model.predicts if block.when is not None]
        for when, move in zip(conditions[::-1], by_model[model.name].moves[::-1], strict=False):  # events come last
            match when:
                case Call("==", (Name(), Constant(str(label)))):
                    events[label] = move.dt
                case _:
                    events[str(when)] = move.dt
    sensors = tuple(_subject(update.value, plan) for update in plan.models[0].updates)
    alerts = tuple(alert.name for alert in plan.alerts)
    return Captions(rows.clock, plan.source.data.time or "", sensors, events, alerts)


def _subject(value: Expr, plan: Plan) -> str:
    """What to call an observed value: `below(limit) if flag == '<' else result` is the result."""
    match value:
        case Call("if", (_, *branches)):
            return _subject(min(branches[::-1], key=lambda branch: not isinstance(branch, Name)), plan)
        case Name(name) if name in plan.source.uses:
            return plan.source.uses[name].header
    return str(value)
