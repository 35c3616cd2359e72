import gzip
import io
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from seqbayes.errors import DataError
from seqbayes.tables import MissingColumnError, ReadOptions, stream_tables


class Drip(io.BytesIO):
    """A pipe that delivers a few bytes at a time."""

    def __init__(self, content, size):
        super().__init__(content)
        self.size = size

    def read1(self, size):
        return super().read1(min(size, self.size))


def stream(content, size=1 << 20, **keywords):
    return stream_tables(Drip(content, size), ["t", "y"], ReadOptions(), **keywords)


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (
            '\ufeffPlant 2\r\nT;Y;note\r\n13/01/2024;2,5;"é\r\nb"\r\n\r\n01/02/2024;1.234;\r\n02/03/2024;;\r\n',
            [3, 6, 7],
        ),
        ("t;y;note\n[date];m;\n;Avg;\n13/01/2024;2,5;'a; b'\n01/02/2024;1.234;\n02/03/2024;;\n", [4, 5, 6]),
        ('\n{"t": "13/01/2024", "y": "2,5"}\n{"t": "01/02/2024", "y": 1234}\n\n{"t": "02/03/2024"}\n', [2, 3, 5]),
    ],
)
def test_rows_mean_the_same_however_they_arrive(content, lines, size):
    tables = list(stream(content.encode(), size))
    assert np.concatenate([table.lines for table in tables]).tolist() == lines
    assert_array_equal(np.concatenate([table["y"].numbers for table in tables]), [2.5, 1234, np.nan])
    times = np.concatenate([table["t"].times() for table in tables])
    assert_array_equal(times, np.array(["2024-01-13", "2024-02-01", "2024-03-02"], "datetime64[us]"))


@pytest.mark.parametrize("first", [b"y\n1\n", b"t,y\n1,1\n", b'{"y": 1}\n'])
def test_a_row_is_answered_while_the_pipe_is_open(first):
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as source, os.fdopen(writing, "wb", buffering=0) as sink:
        sink.write(first)
        assert next(stream_tables(source, ["y"], ReadOptions()))["y"].numbers.tolist() == [1]


@pytest.mark.parametrize("content", [b"t,y\n1,2\n2,3", b'\n{"t": 1, "y": 2}\n{"t": 2, "y": 3', b't,y\n1,2\n2,"3\n'])
def test_a_torn_last_line_is_reported_and_is_no_row(content):
    messages = []
    assert sum(map(len, stream(content, on_torn=messages.append))) == 1
    assert len(messages) == 1
    assert "standard input, line 3" in messages[0]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"t,y\n1,2\n2,3,4\n3,4\n", "more cells"),
        (b"t,y\n1,2\n2,\xe9\n", "data.encoding"),
        (b"t,y\n1,2\n" + b"9" * 2_000_000, "limit"),
        (b't,y\n1,2\n2,"' + b"9\n" * 1_000_000, "never closed"),
        (b'\n{"t": 1, "y": 2}\n{"t": \n', "not a JSON object"),
        (b'\n{"t": 1, "y": 2}\n7\n', "not a JSON object"),
    ],
    ids=range(6),
)
def test_rows_before_a_fault_are_answered(content, words):
    tables = stream(content)
    assert next(tables).lines.tolist() == [2]
    with pytest.raises(DataError, match=f"line 3.*{words}"):
        next(tables)


@pytest.mark.parametrize("content", [b"t,yy\n" + b"1,2\n" * 100, b'{"t": 1, "yy": 2}\n' * 100])
def test_a_misspelt_column_is_refused_without_waiting_for_the_end(content):
    source = Drip(content, 20)
    with pytest.raises(MissingColumnError, match='"yy"'):
        list(stream_tables(source, ["t", "y"], ReadOptions()))
    assert source.tell() < len(content) / 2


def test_a_key_may_come_late_but_must_come():
    assert sum(map(len, stream(b'{"t": 1}\n{"t": 2, "y": 3}\n', 1))) == 2
    with pytest.raises(MissingColumnError):
        list(stream(b'{"t": 1}\n'))


def test_a_lone_row_that_looks_like_units_is_a_row():
    assert [table["y"].cell(0) for table in stream(b"t,y\na,m\n")] == ["m"]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1251"])
def test_a_stated_encoding_is_used(encoding):
    (table,) = stream_tables(Drip("y\r\nщит\r\n".encode(encoding), 1), ["y"], ReadOptions(encoding=encoding))
    assert table["y"].cell(0) == "щит"


@pytest.mark.parametrize(
    ("content", "words"),
    [(gzip.compress(b"t,y\n1,2\n", mtime=0), "archive.*Unpack it"), (b'[{"t": 1, "y": 2}]', "not a JSON object")],
    ids=["gzip", "an array"],
)
def test_what_only_a_file_may_hold_is_refused(content, words):
    with pytest.raises(DataError, match=words):
        list(stream_tables(io.BytesIO(content), ["t", "y"], ReadOptions()))


def test_an_empty_stream_has_no_rows():
    assert list(stream(b"")) == list(stream(b"t,y\n")) == []
