"""Plain text for people: tables that fit the terminal, and messages on standard error."""

import contextlib
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from seqbayes.errors import DataError, shorten

if TYPE_CHECKING:
    import polars as pl

CLOSED_PIPE_EXIT_CODE = 141  # as a shell reports a death by SIGPIPE
_MOST_ROWS, _HEAD, _TAIL = 40, 10, 20
_GAP = "  "
_ROOM = 10  # for a number to four digits, with a sign and an exponent


def width() -> int:
    return max(shutil.get_terminal_size((100, 24)).columns, 40)


def printable(text: str) -> str:
    """Users' text with no control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


@contextlib.contextmanager
def printing(stream: TextIO) -> Iterator[TextIO]:
    """Standard output or error, flushed at the end. If its reader has left, as `head` does, the run ends quietly."""
    try:
        yield stream
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python would flush it again on exit
        if isinstance(error, BrokenPipeError):
            sys.exit(CLOSED_PIPE_EXIT_CODE)
        raise DataError(
            f"standard output cannot be written: {error.strerror}. Free some space, or send it elsewhere."
        ) from None


def show(lines: Iterable[str]) -> None:
    with printing(sys.stdout) as out:
        out.writelines(line + "\n" for line in lines)


def tell(message: str) -> None:
    with printing(sys.stderr) as out:
        print(printable(message), file=out)


def wrap(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(printable(text), width(), initial_indent=indent, subsequent_indent=indent * 2)


def number(value: float, scale: float | None = None) -> str:
    """Four significant digits, or more if that is what it takes to show a value to a tenth of its scale."""
    if not math.isfinite(value):
        return "-"
    digits = 4
    if value and scale and math.isfinite(scale):
        digits = min(max(digits, math.floor(math.log10(abs(value))) - math.floor(math.log10(scale)) + 2), 16)
    if 1e4 <= abs(value) < 1e7:
        digits = max(digits, math.floor(math.log10(abs(value))) + 1)
    return f"{value:#.{digits}g}".removesuffix(".") if value else "0"


def _cells(frame: "pl.DataFrame", name: str) -> list[str]:
    def show(value: Any, scale: float | None) -> str:
        if value is None or isinstance(value, bool):
            return {None: "-", True: "YES", False: "no"}[value]
        if isinstance(value, float):
            return (
                f"{value:.15g}"
                if name == "time"
                else f"{value:.4f}"
                if name == "log_evidence"
                else number(value, scale)
            )
        return shorten(printable(str(value)), 26)

    if name == "warning":
        return ["!" if warning else "" for warning in frame[name]]
    sd = name.removesuffix("_mean") + "_sd"
    scales = frame[sd] if name.endswith("_mean") and sd in frame.columns else [None] * frame.height
    return [show(value, scale) for value, scale in zip(frame[name], scales, strict=True)]


def tabulate(frame: "pl.DataFrame", expendable: Sequence[str] = ()) -> list[str]:
    """A header and the rows, with a long middle cut out. Columns that do not fit go, the expendable ones first."""
    cut = frame.height > _MOST_ROWS
    shown = frame.head(_HEAD).vstack(frame.tail(_TAIL)) if cut else frame
    columns = {name: [shorten(printable(name), 26), *_cells(shown, name)] for name in frame.columns}
    widths = {name: max(map(len, cells)) for name, cells in columns.items()}
    hidden = []
    for name in dict.fromkeys([*expendable, *reversed(frame.columns[1:])]):
        if name in widths and name != "warning" and sum(widths.values()) + len(_GAP) * (len(widths) - 1) > width():
            hidden.append(name)
            del widths[name]
    lines = [_GAP.join(columns[n][row].rjust(w) for n, w in widths.items()).rstrip() for row in range(shown.height + 1)]
    if cut:
        lines.insert(_HEAD + 1, f"... {frame.height - _HEAD - _TAIL:,} more rows ...".center(len(lines[0])).rstrip())
    if hidden:
        lines += wrap(f"No room for {shorten(', '.join(name for name in frame.columns if name in hidden), 200)}.")
    return lines + (wrap("For every row and column, add --format csv or --output FILE.") if cut or hidden else [])


class RunningTable:
    """A table whose rows come a few at a time. The first settle its columns, and it is headed again if one widens."""

    def __init__(self, essential: Sequence[str]) -> None:
        self._essential = [*essential, "warning"]
        self._widths: dict[str, int] = {}

    def lines(self, frame: "pl.DataFrame") -> list[str]:
        if not frame.height:
            return []
        before = self._widths
        columns = {name: _cells(frame, name) for name in before or frame.drop("belief", "error").columns}
        heads = {name: "" if name == "warning" else shorten(printable(name), 26) for name in columns}
        self._widths = {
            name: max(before.get(name, 1 if name == "warning" else _ROOM), len(heads[name]), *map(len, cells))
            for name, cells in columns.items()
        }
        for name in [] if before else reversed(frame.columns[frame.columns.index("belief") :]):
            if name not in self._essential and sum(each + len(_GAP) for each in self._widths.values()) > width():
                self._widths.pop(name, None)
        rows = [[heads[name] for name in self._widths]] * (self._widths != before)
        rows += map(list, zip(*(columns[name] for name in self._widths), strict=True))
        return [_GAP.join(map(str.rjust, row, self._widths.values())).rstrip() for row in rows]
