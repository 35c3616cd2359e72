"""Files to typed columns, and back.

A reader finds the header, keeps the columns that were asked for, and remembers the line of each row. Cells stay as
they were written until someone asks for them as numbers, labels or times, so an unused cell is never an error.
"""

from seqbayes.tables.column import Column
from seqbayes.tables.header import MissingColumnError
from seqbayes.tables.options import ReadOptions, Unpivot
from seqbayes.tables.reading import read_table
from seqbayes.tables.streams import stream_tables
from seqbayes.tables.table import Table
from seqbayes.tables.writing import atomic_output, check_output, format_of, write_table

__all__ = [
    "Column",
    "MissingColumnError",
    "ReadOptions",
    "Table",
    "Unpivot",
    "atomic_output",
    "check_output",
    "format_of",
    "read_table",
    "stream_tables",
    "write_table",
]
