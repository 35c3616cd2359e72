"""`seqbayes run`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from seqbayes.cli import options
from seqbayes.cli.display import describe, tell_doubts
from seqbayes.cli.options import Format
from seqbayes.cli.terminal import tell
from seqbayes.inference.timeline import Timeline

if TYPE_CHECKING:
    from seqbayes.scenario.plan import Plan

ALERT_EXIT_CODE = 3


def run(
    scenario: options.ScenarioName,
    data: options.DataOption = None,
    belief: options.KindOption = None,
    particles: options.ParticlesOption = None,
    seed: options.SeedOption = None,
    form: options.FormatOption = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a .csv, .jsonl or .parquet file.")] = None,
    latest: Annotated[bool, typer.Option("--latest", help="Give only each key's last row.")] = False,
    smooth: Annotated[bool, typer.Option("--smooth", help="Let each row use the later rows too.")] = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page with pictures.")] = None,
    fail_on_alert: Annotated[
        bool, typer.Option("--fail-on-alert", help="Exit 3 if an alert is true on a key's last row.")
    ] = False,
) -> None:
    """Run a scenario, and give the belief after every row."""
    from seqbayes.report import ReportFile
    from seqbayes.scenario.execution import Job
    from seqbayes.tables import check_output, format_of

    plan = options.load(scenario, belief, particles, seed)
    inputs = plan.inputs(data)
    if output is not None:
        check_output(output, inputs)
    page = None if report is None else ReportFile.check(report, plan, data, [output])
    chosen = form.value if form else "table" if output is None else format_of(output)
    rows = plan.source.arrange(plan.source.read(data))
    job = Job.prepare(plan, rows)
    timeline = job.run(latest=latest, smooth=smooth, progress=True)
    _write(plan, timeline, chosen, output, inputs)
    for note in timeline.notes:
        tell(f"Note: {note}")
    if smooth and chosen != Format.table:
        tell("Note: these rows are smoothed, so each uses all the data. Only log_evidence is as filtered.")
    tell_doubts(plan, timeline.table)
    if page is not None:
        page.write(job, timeline.table, smooth=smooth)
    if fail_on_alert and _any_alert(plan, timeline):
        raise typer.Exit(ALERT_EXIT_CODE)


def _write(plan: "Plan", timeline: Timeline, form: Any, output: Path | None, inputs: list[Path]) -> None:
    from seqbayes.tables import atomic_output, write_table

    if output is None and form == Format.table:
        sys.stdout.write(describe(plan, timeline))
    elif output is None:
        write_table(timeline.table, sys.stdout, form)
    else:
        with atomic_output(output, inputs) as draft:
            if form == Format.table:
                draft.write_text(describe(plan, timeline), encoding="utf-8")
            else:
                write_table(timeline.table, draft, form)


def _any_alert(plan: "Plan", timeline: Timeline) -> bool:
    keys, table = list(plan.source.data.key), timeline.table
    last = table.unique(keys, keep="last") if keys else table.tail(1)
    return any(last[alert.name].any() for alert in plan.alerts)
