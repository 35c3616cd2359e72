"""A progress bar on standard error, for runs that turn out to be long."""

import time
from collections.abc import Iterator

from seqbayes.runner.engine import Piece

_PATIENCE_SECONDS = 1.5


def with_progress(pieces: Iterator[Piece], rows: int) -> Iterator[Piece]:
    started = time.monotonic()
    for piece in pieces:
        yield piece
        if time.monotonic() - started > _PATIENCE_SECONDS and piece.rows[-1] < rows - 1:
            yield from _with_bar(pieces, int(piece.rows[-1]), rows)


def _with_bar(pieces: Iterator[Piece], done: int, rows: int) -> Iterator[Piece]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Rows", total=rows, completed=done)
        for piece in pieces:
            bar.update(task, completed=int(piece.rows[-1]) + 1)
            yield piece
