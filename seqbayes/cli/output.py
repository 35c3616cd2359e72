"""Where a run's rows go, and in what form: all at once, or a batch at a time as a stream is answered."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import attrs

from seqbayes.cli.options import Format
from seqbayes.cli.terminal import RunningTable, printing
from seqbayes.errors import DataError

if TYPE_CHECKING:
    import polars as pl

    from seqbayes.scenario.plan import Plan


@attrs.frozen
class Output:
    path: Path | None
    form: Any
    inputs: list[Path]

    @classmethod
    def choose(cls, path: Path | None, form: Format | None, inputs: list[Path]) -> "Output":
        """Any fault is found now, before there is work to lose."""
        from seqbayes.tables import check_output, format_of

        if path is not None:
            check_output(path, inputs)
        return cls(path, form.value if form else "table" if path is None else format_of(path), inputs)

    def check_room(self, rows: int) -> None:
        from seqbayes.tables.spreadsheet import MOST_ROWS

        if self.form == "xlsx" and rows > MOST_ROWS:
            raise DataError(
                f"{self.path}: the results reach {rows:,} rows, and a sheet holds {MOST_ROWS:,} under its header. "
                "Write a .csv or .parquet file, or add --latest for each key's last row alone."
            )

    def write(self, table: "pl.DataFrame", in_words: Callable[[], str]) -> None:
        from seqbayes.tables.writing import BINARY_FORMATS, atomic_output, write_table

        self.check_room(table.height)
        if self.path is not None and self.form in BINARY_FORMATS:
            with atomic_output(self.path, self.inputs) as draft:
                write_table(table, draft, self.form)
            return
        with self._opened() as file:
            if self.form == Format.table:
                file.write(in_words())
            else:
                write_table(table, file, self.form)

    @contextlib.contextmanager
    def flowing(
        self, plan: "Plan", closing_words: Callable[[], str], forecasting: bool
    ) -> Iterator[Callable[["pl.DataFrame"], None]]:
        """A function that writes more rows at once. Parquet and workbooks cannot grow, and wait for the end."""
        from seqbayes.monitor.results import no_rows, stacked
        from seqbayes.tables.writing import BINARY_FORMATS, write_table

        if self.form in BINARY_FORMATS:
            tables, rows = list["pl.DataFrame"](), 0

            def gather(table: "pl.DataFrame") -> None:
                nonlocal rows
                self.check_room(rows := rows + table.height)
                tables.append(table)

            yield gather
            self.write(stacked(plan, tables, forecasting), closing_words)
            return
        with self._opened() as file:
            running = RunningTable([each.name for each in plan.reports] + [each.name for each in plan.alerts])

            def write(table: "pl.DataFrame") -> None:
                if self.form == Format.table:
                    file.writelines(line + "\n" for line in running.lines(table))
                else:
                    write_table(table, file, self.form, header=False)
                file.flush()

            if self.form == Format.csv:
                write_table(no_rows(plan, forecasting), file, "csv")
            yield write
            if self.form == Format.table:
                file.write(closing_words())

    @contextlib.contextmanager
    def _opened(self) -> Iterator[TextIO]:
        from seqbayes.tables import atomic_output

        if self.path is None:
            with printing(sys.stdout) as file:
                yield file
        else:
            with atomic_output(self.path, self.inputs) as draft, draft.open("w", encoding="utf-8", newline="") as file:
                yield file
