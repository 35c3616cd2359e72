"""A small fleet for the tests of states, streams and workers."""

import json
import math

from pytest import approx

SENSORS = """
[prior]
x = "Normal(mean=0, sd=2)"
[[predict]]
x = "RandomWalk(sd=0.5)"
[[update]]
value = "y"
dist = "Normal(mean=x, sd=1)"
[[alert]]
name = "high"
when = "mean(x) > 2"
clear = "mean(x) < 0.5"
[data]
key = "sensor"
time = "t"
id = "id"
"""


def readings(count, sensors=3):
    return [{"id": t, "sensor": f"s{t % sensors}", "t": t, "y": round(math.sin(t), 4)} for t in range(count)]


def json_lines(rows):
    return [json.dumps(row) + "\n" for row in rows]


def csv_text(rows):
    lines = [rows[0].keys(), *(row.values() for row in rows)]
    return "".join(",".join("" if cell is None else str(cell) for cell in line) + "\n" for line in lines)


def assert_same(rows, expected):
    """Equal but for rounding. Each is a frame or a list of dicts."""
    rows, expected = (each if isinstance(each, list) else each.to_dicts() for each in (rows, expected))
    assert [list(row) for row in rows] == [list(row) for row in expected]
    for row, wanted in zip(rows, expected, strict=True):
        for name, value in wanted.items():
            assert row[name] == (approx(value, rel=1e-9) if isinstance(value, float) else value), (name, row, wanted)
