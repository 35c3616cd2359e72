"""A scenario's HTML report: what it says of the job, and the file that `--report` checks before the run."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import polars as pl

from seqbayes.errors import DataError, shorten
from seqbayes.plots.figures import require_extra
from seqbayes.plots.text import Glossary
from seqbayes.report.run import Run
from seqbayes.report.stamp import Stamp
from seqbayes.scenario import schema
from seqbayes.scenario.execution import Job
from seqbayes.scenario.plan import Plan
from seqbayes.tables import check_output

_LONGEST_FORMULA = 160
_WORD = re.compile(r"""'[^']*'|"[^"]*"|\b\w+\b(?!\s*(\(|=[^=]))""")  # quoted text, or a name but no function or keyword


def describe_run(job: Job, table: pl.DataFrame, stamps: Sequence[Stamp]) -> Run:
    """`stamps` are those of `Plan.stamps`, from before the rows were read."""
    plan, method = job.plan, job.plan.method
    # Asked by a query, a column that has one text on every row is not written out.
    drawn = method.kind == "particle" or table.select(pl.col("belief").eq("particle").any()).item()
    return Run(
        job.series,
        plan.title,
        place=functools.partial(_place, job),
        keys=job.rows.keys,
        reports={name: _in_words(text, plan.labels) for name, text in plan.document.report.items()},
        countdowns=[report.name for report in plan.reports if report.is_countdown],
        told=functools.partial(_told, plan),
        alerts={alert.name: _rule(alert, plan.labels) for alert in plan.document.alert},
        notes=job.notes,
        flags=job.flags,
        rerun=None if job.pooling else functools.partial(_rerun, job),
        pool=job.pooling.pool if job.pooling else None,
        particles=f"{method.particles:,} particles, seed {method.seed}" * drawn,
        scenario=plan.text,
        stamps=stamps,
        inputs=[*(path.absolute() for path in plan.inputs()), *(stamp.path for stamp in stamps)],
    )


def _place(job: Job, row: int) -> str:
    table = job.rows.cells.table
    return table.place(row).removeprefix(f"{table.name}, ")


def _told(plan: Plan, row: dict[str, Any]) -> dict[str, Any]:
    return row | {report.name: report.told(row) for report in plan.reports}


def _rule(alert: schema.Alert, labels: Glossary) -> str:
    until = "" if alert.clear is None else f", and holds until {_in_words(alert.clear, labels)}"
    return f"It is raised when {_in_words(alert.when, labels)}{until}."


def _in_words(formula: str, labels: Glossary) -> str:
    """A formula with its names as the rest of the page shows them."""
    return _WORD.sub(
        lambda word: f"“{labels[word[0]]}”" if word[0] in labels else word[0], shorten(formula, _LONGEST_FORMULA)
    )


def _rerun(job: Job, key: int, smooth: bool) -> pl.DataFrame:
    """A key gives the same result by itself."""
    rows = np.arange(*job.rows.starts[key : key + 2])
    return Job.prepare(job.plan, job.rows.take(rows)).run(smooth=smooth).table


@attrs.frozen
class ReportFile:
    path: Path
    stamps: list[Stamp]

    @classmethod
    def check(cls, path: Path, plan: Plan, data: str | None, outputs: Sequence[Path | None] = ()) -> "ReportFile":
        """`outputs` are the other files that the run writes."""
        if data == "-":
            raise DataError("--report needs all the rows at once, so it cannot read standard input. Give --data FILE.")
        require_extra("matplotlib", "jinja2")
        check_output(path, plan.inputs(data))
        if any(other is not None and other.resolve() == path.resolve() for other in outputs):
            raise DataError(f"{path} is named both for the report and for another output. Give each its own file.")
        if path.suffix.lower() not in (".html", ".htm"):
            raise DataError(f"{path}: a report is a web page. Give --report a name that ends in .html.")
        return cls(path, plan.stamps(data))

    def write(self, job: Job, table: pl.DataFrame | None, *, smooth: bool) -> None:
        """The job holds all the rows. The table is its timeline, or each key's last row, or None to have it run."""
        from seqbayes.report.page import write_page  # a run with no report loads none of this

        with job.placing_errors():
            table = job.run(latest=True, smooth=smooth).table if table is None else table
            write_page(self.path, describe_run(job, table, self.stamps), table, smooth=smooth)
