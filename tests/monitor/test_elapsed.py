import json
from pathlib import Path

import pytest
from scenario_texts import level

import seqbayes as sb

SINCE = '[report]\nsince = "elapsed"'


@pytest.mark.parametrize("state", [(), ("--state", "s.db")], ids=["stateless", "state"])
@pytest.mark.parametrize(
    ("data", "own", "expected"),
    [('time = "t"', {}, [0, 2, 6]), ("", {}, [1, 2, 3]), ('time = "t"', {"elapsed": 40}, [40] * 3)],
)
def test_elapsed_goes_on_from_batch_to_batch(command, state, data, own, expected):
    Path("model.toml").write_text(level(data=data, more=SINCE))
    lines = [json.dumps({"t": t, "y": 1, **own}) + "\n" for t in (3, 5, 9)]
    assert [row["since"] for row in command("--data", "-", *state, stdin=lines).rows] == expected


@pytest.mark.parametrize(("own", "expected"), [({}, [0, 2, 4, 8]), ({"elapsed": 40}, [40] * 4)])
def test_a_late_row_may_become_the_origin(scenario, tmp_path, own, expected):
    for t in 3, 5, 9, 1:
        with sb.Monitor(scenario(level(data='time = "t"', more=SINCE)), tmp_path / "s.db") as monitor:
            table = monitor.add({"t": t, "y": 1, **own})
    assert table["since"].to_list() == expected


@pytest.mark.parametrize("late", [False, True])
def test_a_column_of_that_name_cannot_come_and_go(scenario, tmp_path, late):
    with sb.Monitor(scenario(level(data='time = "t"', more=SINCE)), tmp_path / "s.db") as monitor:
        monitor.add({"t": 1, "y": 1, "elapsed": 40})
        with pytest.raises(sb.DataError, match='column "elapsed"'):
            monitor.add({"t": 0 if late else 2, "y": 1})
