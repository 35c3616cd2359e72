"""Sources that know their types: Parquet files, and polars and pandas frames. Numbers never pass through text."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from seqbayes.errors import DataError, shorten
from seqbayes.tables.assembly import build_table
from seqbayes.tables.column import Cells, Origin
from seqbayes.tables.records import cells_of
from seqbayes.tables.table import Table
from seqbayes.tables.wanted import Wanted


def read_parquet(source: Path | bytes, name: str, wanted: Wanted) -> Table:
    try:
        return read_polars(pl.scan_parquet(source, glob=False), name, wanted)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise DataError(f"{name} cannot be read as Parquet ({shorten(error, 100)}). Export it again.") from None


def read_polars(frame: pl.DataFrame | pl.LazyFrame, name: str, wanted: Wanted) -> Table:
    header = frame.collect_schema().names()
    kept = wanted.columns(name, header)
    if isinstance(frame, pl.LazyFrame):
        frame = frame.select(pl.nth(kept) if kept else pl.int_range(pl.len())).collect()
    cells = {at: _polars_cells(frame[header[at]]) for at in kept}
    return build_table(_numbered(name, len(frame)), header, wanted, cells)


def read_pandas(frame: Any, name: str, wanted: Wanted) -> Table:
    """A named index counts as a column; one with no name, as a first column with no header."""
    if "" in wanted.needed and "" not in frame.columns and frame.index.names == [None]:
        frame = frame.rename_axis("")
    indexes = [level for level in frame.index.names if level is not None and level not in frame.columns]
    frame = frame.reset_index(indexes) if indexes else frame
    header = [str(column) for column in frame.columns]
    cells = {at: _pandas_cells(frame.iloc[:, at]) for at in wanted.columns(name, header)}
    return build_table(_numbered(name, len(frame)), header, wanted, cells)


def _numbered(name: str, rows: int) -> Origin:
    return Origin(name, "row", np.arange(1, rows + 1, dtype=np.int32 if rows < 2**31 else np.int64))


def _polars_cells(values: pl.Series) -> Cells:
    kind = values.dtype
    if isinstance(kind, pl.Datetime) and kind.time_zone:
        return Cells(values.dt.convert_time_zone("UTC").dt.replace_time_zone(None))
    if kind in (pl.Categorical, pl.Enum, pl.Null, pl.Time):
        return Cells(values.cast(pl.String))
    if kind.is_integer() or kind.is_float() or kind in (pl.String, pl.Boolean, pl.Date, pl.Datetime):
        return Cells(values)
    if kind.is_decimal():
        text = values.cast(pl.String).str.replace(
            r"\.0*$|(\.\d*[1-9])0*$", "${1}"
        )  # a float has too few digits for a key
        return Cells(text, text.cast(pl.Float64)) if getattr(kind, "scale", 0) else Cells(values.cast(pl.Int128))
    return cells_of(values.to_list())


def _pandas_cells(values: Any) -> Cells:
    if getattr(values.dtype, "tz", None):
        values = values.dt.tz_convert(None)
    if values.dtype.kind == "f":  # pandas' own kinds of float too, each at its precision
        kind = getattr(values.dtype, "numpy_dtype", None)
        return Cells(pl.Series(values.to_numpy(kind, copy=True, na_value=np.nan)))  # a belief may outlive an edit
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuM":
        array = values.to_numpy()
        return Cells(pl.Series(array.astype("datetime64[us]") if array.dtype.kind == "M" else array))
    return cells_of(values.astype(object).where(values.notna(), None).tolist())
