"""Where a run's rows go, and in what form: all at once, or a batch at a time as a stream is answered."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import attrs

from seqbayes.cli.options import Format
from seqbayes.cli.terminal import RunningTable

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

    def write(self, table: "pl.DataFrame", in_words: Callable[[], str]) -> None:
        from seqbayes.tables import atomic_output, write_table

        if self.path is not None and self.form == "parquet":
            with atomic_output(self.path, self.inputs) as draft:
                write_table(table, draft, "parquet")
            return
        with self._opened() as file:
            if self.form == Format.table:
                file.write(in_words())
            else:
                write_table(table, file, self.form)

    @contextlib.contextmanager
    def flowing(self, plan: "Plan", closing_words: Callable[[], str]) -> Iterator[Callable[["pl.DataFrame"], None]]:
        """A function that writes more rows at once. Parquet cannot be written in that way, and waits for the end."""
        from seqbayes.monitor.results import no_rows, stacked
        from seqbayes.tables import write_table

        if self.form == "parquet":
            tables: list[pl.DataFrame] = []
            yield tables.append
            self.write(stacked(plan, tables), closing_words)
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
                write_table(no_rows(plan), file, "csv")
            yield write
            if self.form == Format.table:
                file.write(closing_words())

    @contextlib.contextmanager
    def _opened(self) -> Iterator[TextIO]:
        from seqbayes.tables import atomic_output

        if self.path is None:
            yield sys.stdout
            sys.stdout.flush()  # a closed pipe shows now, while it can still be handled
        else:
            with atomic_output(self.path, self.inputs) as draft, draft.open("w", encoding="utf-8", newline="") as file:
                yield file
