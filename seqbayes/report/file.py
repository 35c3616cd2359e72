"""The report's file: checked before the run, and written whole or not at all after it."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import attrs
import polars as pl

from seqbayes.errors import DataError
from seqbayes.plots.figures import require_extra
from seqbayes.scenario.execution import Job
from seqbayes.scenario.plan import Plan
from seqbayes.tables import atomic_output, check_output


@attrs.frozen
class ReportFile:
    path: Path
    inputs: list[Path]
    checksums: list[tuple[str, str]]
    """Taken before the run, so that a file which grows meanwhile does not lend its name to other rows."""

    @classmethod
    def check(cls, path: Path, plan: Plan, data: str | None, outputs: Sequence[Path | None] = ()) -> "ReportFile":
        """`outputs` are the other files that the run writes."""
        if data == "-":
            raise DataError("--report needs all the rows at once, so it cannot read standard input. Give --data FILE.")
        require_extra("matplotlib", "jinja2")
        inputs = plan.inputs(data)
        check_output(path, inputs)
        if any(other is not None and other.resolve() == path.resolve() for other in outputs):
            raise DataError(f"{path} is named both for the report and for another output. Give each its own file.")
        if path.suffix.lower() not in (".html", ".htm"):
            raise DataError(f"{path}: a report is a web page. Give --report a name that ends in .html.")
        own = plan.source.data
        named = [plan.path.parent / name for name in (None if data else own.path, own.join) if name]
        files = [plan.path, *([Path(data)] if data else []), *named]
        return cls(path, inputs, [(file.name, _checksum(file)) for file in files])

    def write(self, job: Job, table: pl.DataFrame | None, *, smooth: bool) -> None:
        """The job holds all the rows. The table is its timeline, or each key's last row, or None to have it run."""
        from seqbayes.report.page import render  # a run with no report loads none of this

        with job.placing_errors():
            table = job.run(latest=True, smooth=smooth).table if table is None else table
            page = render(job, table, smooth, self.checksums)
        with atomic_output(self.path, self.inputs) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")


def _checksum(path: Path) -> str:
    if not path.is_file():  # a pipe can be read only once, and a missing file is the reader's to explain
        return "no checksum: this is not a regular file"
    with path.open("rb") as file:
        return "SHA-256 " + hashlib.file_digest(file, "sha256").hexdigest()
