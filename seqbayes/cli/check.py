"""`seqbayes check`"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from seqbayes.beliefs.belief import Belief
from seqbayes.cli import options
from seqbayes.cli.terminal import tell, wrap
from seqbayes.filters.mixture import Mixture
from seqbayes.plots.text import counted

if TYPE_CHECKING:
    from seqbayes.scenario.plan import Plan


def check(
    scenario: options.ScenarioName,
    data: options.DataOption = None,
    belief: options.KindOption = None,
    particles: options.ParticlesOption = None,
    seed: options.SeedOption = None,
) -> None:
    """Validate a scenario and its data, and say which belief will run, and why."""
    from seqbayes.scenario.execution import Job
    from seqbayes.scenario.trial import try_out

    plan = options.load(scenario, belief, particles, seed)
    rows = plan.source.arrange(plan.source.read(data))
    job = Job.prepare(plan, rows)
    prior, (tried, table) = job.series.prior(0), try_out(job)
    keys = f" of {counted(len(rows.starts) - 1, 'key')}" * bool(rows.keys)
    lines = [f"{plan.title}: the model and {counted(len(rows), 'row')}{keys} from {rows.cells.table.name} are valid."]
    lines += [f"Unknowns: {', '.join(prior.unknowns)}.", *_choice(plan, prior)]
    kinds = table["belief"].to_numpy()
    for row in np.flatnonzero(kinds != prior.kind)[:1]:
        lines.append(f"It hands over to a {kinds[row]} at {tried.cells.table.place(row)}: that row has no closed form.")
    print("\n".join(part for line in lines for part in wrap(line)))
    for note in job.notes:
        tell(f"Note: {note}")
    if job.flags:
        tell(f"Warning: found {counted(len(job.flags), 'bad row')}. {next(iter(job.flags.values()))}")


def _choice(plan: "Plan", prior: Belief, subject: str = "Belief") -> Iterator[str]:
    count = len(prior.unknowns)
    if isinstance(prior, Mixture):
        yield f"Belief: mixture, because there are {len(prior._members)} rival models."
        for name, member in prior._members.items():
            yield from _choice(plan, member, f"Model {name}")
        return
    if plan.method.kind != "auto":
        reason = "it was asked for"
    elif prior.kind == "grid":
        reason = "the priors have no closed form, and a grid holds up to three continuous unknowns"
    elif prior.kind == "particle":
        reason = f"a grid cannot hold {f'{count} unknowns' if count > 3 else 'a discrete unknown'}"
    else:
        reason = "the priors have that closed form, which is exact"
    yield f"{subject}: {prior.kind}, because {reason}."
