"""Results to files: at full precision, whole or not at all, and never over an input."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, TextIO, get_args

import polars as pl

from seqbayes.errors import DataError
from seqbayes.tables.spreadsheet import write_workbook

Format = Literal["csv", "jsonl", "parquet", "xlsx"]
BINARY_FORMATS = ("parquet", "xlsx")
_ENDINGS: dict[str, Format] = {f".{each}": each for each in get_args(Format)} | {".ndjson": "jsonl"}
_FORMULA = r"^(?:\s*[-=+@]|[\t\r])"
_NUMBER = r"^[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?$"
_ROWS_AT_ONCE = 50_000  # A stream is sent text in slices, so that the whole never exists twice.


def format_of(path: Path) -> Format:
    """The format that a file's ending asks for."""
    if path.suffix.lower() not in _ENDINGS:
        raise DataError(f"{path}: the ending names no format. Use .csv, .jsonl, .parquet or .xlsx, or give --format.")
    return _ENDINGS[path.suffix.lower()]


def write_table(frame: pl.DataFrame, destination: Path | TextIO, format: Format, *, header: bool = True) -> None:
    """Write a frame. `header=False` goes on with CSV that has been begun."""
    if format in BINARY_FORMATS:
        if not isinstance(destination, Path):
            raise DataError(f"{format} cannot be printed. Give --output a file that ends in .{format}.")
        (_write_parquet if format == "parquet" else write_workbook)(frame, destination)
    elif isinstance(destination, Path):
        with destination.open("w", encoding="utf-8", newline="") as file:
            write_table(frame, file, format, header=header)
    else:
        if format == "csv" and header:
            names = pl.DataFrame([frame.columns], orient="row")
            destination.write(_inert(names).write_csv(include_header=False))
        for part in _with_iso_times(frame).iter_slices(_ROWS_AT_ONCE):
            destination.write(_inert(part).write_csv(include_header=False) if format == "csv" else part.write_ndjson())


def _write_parquet(frame: pl.DataFrame, path: Path) -> None:
    try:
        frame.write_parquet(path)
    except pl.exceptions.ComputeError as error:  # how polars reports a full disk
        raise OSError(str(error).rpartition(": ")[2]) from None


def _with_iso_times(frame: pl.DataFrame) -> pl.DataFrame:
    if pl.Datetime not in frame.dtypes:
        return frame
    return frame.with_columns(pl.selectors.datetime(time_zone=None).dt.to_string("%Y-%m-%dT%H:%M:%S%.f"))


def _inert(frame: pl.DataFrame) -> pl.DataFrame:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    text = (pl.selectors.string() | pl.selectors.categorical() | pl.selectors.enum()).cast(pl.String)
    runs = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return frame.with_columns(pl.when(runs).then("'" + text).otherwise(text).name.keep())


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse, before any work is done, a path that is an input or cannot be written."""
    target = Path(os.path.realpath(path))
    try:
        for source in inputs:
            if target == Path(os.path.realpath(source)) or (
                target.exists() and source.exists() and target.samefile(source)
            ):
                raise DataError(f"{path} is an input of this run, and would be overwritten. Choose another name.")
        if target.is_dir():
            raise DataError(f"{path} is a folder. Give the name of a file.")
        if _is_device(path):
            return
        if not target.parent.is_dir():
            raise DataError(f"{path}: the folder {path.parent} does not exist. Create it, or choose another.")
        if not os.access(target.parent, os.W_OK | os.X_OK) or (target.exists() and not os.access(target, os.W_OK)):
            raise DataError(f"{path} cannot be written: permission is denied. Choose another place.")
    except OSError as error:
        raise _unwritable(path, error) from None


@contextlib.contextmanager
def atomic_output(path: Path, inputs: Iterable[Path]) -> Iterator[Path]:
    """A temporary path beside `path`, which takes its place if the block succeeds and vanishes if not."""
    check_output(path, inputs)
    if _is_device(path):
        try:
            yield path
        except OSError as error:
            raise _unwritable(path, error) from None
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{os.urandom(6).hex()}.part{target.suffix[:16]}")
    try:
        draft.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise _unwritable(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _is_device(path: Path) -> bool:
    """A pipe or a device is written to, never replaced."""
    return path.exists() and not path.is_file()


def _unwritable(path: Path, error: OSError) -> DataError:
    return DataError(f"{path} cannot be written: {error.strerror or error}. Free some space, or choose another place.")
