"""`seqbayes run`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seqbayes.cli import options
from seqbayes.cli.display import describe, tell_unjudged, tell_warnings
from seqbayes.cli.options import Format
from seqbayes.cli.output import Output
from seqbayes.cli.terminal import tell
from seqbayes.errors import DataError

if TYPE_CHECKING:
    import polars as pl

    from seqbayes.inference.timeline import Timeline
    from seqbayes.scenario.plan import Plan

ALERT_EXIT_CODE = 3


def run(
    scenario: options.ScenarioName,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="The data, in place of the scenario's own; - is standard input.")
    ] = None,
    belief: options.KindOption = None,
    particles: options.ParticlesOption = None,
    seed: options.SeedOption = None,
    form: options.FormatOption = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a .csv, .jsonl, .parquet or .xlsx file.")
    ] = None,
    latest: Annotated[bool, typer.Option("--latest", help="Give only each key's last row.")] = False,
    smooth: Annotated[bool, typer.Option("--smooth", help="Let each row use the later rows too.")] = False,
    forecast: Annotated[
        int, typer.Option(metavar="N", show_default=False, help="Add N rows with no data after each key's last.")
    ] = 0,
    every: options.EveryOption = 1,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page with pictures.")] = None,
    state: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep rows and beliefs here, and compute only what changes.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=256, help="Share the keys among N local processes.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Share the keys among a running Dask cluster.")
    ] = None,
    fail_on_alert: Annotated[
        bool, typer.Option("--fail-on-alert", help="Exit 3 if an alert is true on a key's last row.")
    ] = False,
) -> None:
    """Run a scenario, and give the belief after every row."""
    from seqbayes.monitor.workers import runner
    from seqbayes.runner.future import parted
    from seqbayes.scenario.execution import Job
    from seqbayes.scenario.outlook import horizon_of
    from seqbayes.scenario.page import ReportFile

    plan, streaming = options.load(scenario, belief, particles, seed), data == options.STANDARD_INPUT
    _refuse_clashes(smooth, streaming, state, workers, cluster)
    horizon = horizon_of(plan, forecast, every)
    inputs = plan.inputs(None if streaming else data) + ([state] if state else [])
    destination = Output.choose(output, form, inputs)
    page = None if report is None else ReportFile.check(report, plan, data, [output, state])
    with runner(workers, cluster) as run_job:
        if state or streaming:
            from seqbayes.cli.watch import watch

            table = watch(plan, data, state, run_job, destination, page, latest, horizon)
        else:
            job = Job.prepare(plan, plan.source.arrange(plan.source.read(data)), horizon=horizon)
            keys = len(job.rows.starts) - 1
            destination.check_room(
                (keys if latest or (plan.shared and not smooth) else len(job.rows)) + keys * forecast
            )
            timeline = run_job(job, latest=latest, smooth=smooth)
            _show(plan, timeline, destination, horizon is not None)
            if page is not None:
                page.write(job, timeline.table, smooth=smooth)
            table, _ = parted(timeline.table, horizon)
    if fail_on_alert and _any_alert(plan, table):
        raise typer.Exit(ALERT_EXIT_CODE)


def _refuse_clashes(
    smooth: bool, streaming: bool, state: Path | None, workers: int | None, cluster: str | None
) -> None:
    if workers is not None and cluster is not None:
        raise DataError("--workers starts a cluster, and --cluster joins one. Give one of the two.")
    if smooth and streaming:
        raise DataError("--smooth needs the later rows, but --data - answers each row as it arrives. Give a file.")
    if smooth and state:
        raise DataError(
            "with --smooth, each new row changes all the rows before it, so --state has nothing to keep. Leave one out."
        )


def _show(plan: "Plan", timeline: "Timeline", output: Output, forecasting: bool) -> None:
    output.write(timeline.table, lambda: describe(plan, timeline, forecasting))
    for note in timeline.notes:
        tell(f"Note: {note}")
    if timeline.smoothed and output.form != Format.table and not plan.shared:
        tell("Note: these rows are smoothed, so each uses all the data. Only log_evidence is as filtered.")
    tell_warnings(plan, timeline.table)
    tell_unjudged(plan, timeline.table)


def _any_alert(plan: "Plan", table: "pl.DataFrame") -> bool:
    keys = list(plan.source.data.key)
    last = table.unique(keys, keep="last") if keys else table.tail(1)
    return any(last[alert.name].any() for alert in plan.alerts)
