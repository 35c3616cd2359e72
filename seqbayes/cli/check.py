"""`seqbayes check`"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from seqbayes.cli import options
from seqbayes.cli.terminal import show, tell, wrap
from seqbayes.filters.planner import Planner
from seqbayes.hidden import shown
from seqbayes.plots.text import counted

if TYPE_CHECKING:
    from seqbayes.scenario.execution import Job


def check(
    scenario: options.ScenarioName,
    data: options.DataOption = None,
    belief: options.KindOption = None,
    particles: options.ParticlesOption = None,
    seed: options.SeedOption = None,
) -> None:
    """Validate a scenario and its data, and say which belief will run, and why."""
    from seqbayes.scenario.execution import Job, try_out

    plan = options.load(scenario, belief, particles, seed)
    rows = plan.source.arrange(plan.source.read(data))
    job = Job.prepare(plan, rows)
    tried, table = try_out(job)
    prior = None if job.pooling else job.series.prior(0)
    keys = f" of {counted(len(rows.starts) - 1, 'key')}" * bool(rows.keys)
    lines = [f"{plan.title}: the model and {counted(len(rows), 'row')}{keys} from {rows.cells.table.name} are valid."]
    lines += [f"Unknowns: {', '.join(shown(prior.unknowns if prior else plan.models[0].priors))}.", *_choices(job)]
    kinds = table["belief"].to_numpy()
    for row in np.flatnonzero(kinds != prior.kind)[:1] if prior else ():
        successor = "particles" if kinds[row] == "particle" else f"a {kinds[row]}"
        lines.append(f"It hands over to {successor} at {tried.cells.table.place(row)}: that row has no closed form.")
    show(part for line in lines for part in wrap(line))
    for note in job.notes:
        tell(f"Note: {note}")
    if job.flags:
        tell(f"Warning: found {counted(len(job.flags), 'bad row')}. {next(iter(job.flags.values()))}")


def _choices(job: "Job") -> Iterator[str]:
    """The planner's reasons, for the first key."""
    from seqbayes.scenario.priors import priors_of_key

    plan = job.plan
    if pooling := job.pooling:
        own = ", ".join(shown(pooling.likelihood.fleet.split.inner))
        yield f"Belief: {pooling.kind}, because {pooling.reason}."
        yield f"Exact: each key's own {own}, at each value of what is shared and numerical: {', '.join(plan.shared)}."
        yield "The keys learn from each other, so the timeline has one row for each, given all the rows."
        return
    if plan.models[0].name:
        yield f"Belief: mixture, because there are {len(plan.models)} rival models."
    for model in plan.models:
        steps = job.series.steps.by_model[model.name]
        planner = Planner(priors_of_key(model, job.covariates, 0), steps, plan.method.kind, plan.queried(model.name))
        kind, reason = planner.choice
        yield f"{f'Model {model.name}' if model.name else 'Belief'}: {kind}, because {reason}."
        yield from planner.remarks()
