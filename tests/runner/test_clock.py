import numpy as np
import pytest

from seqbayes.runner.series import Clock


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("text", ["", "T06:30:00", "T00:00:00.250", "T00:00:00.000001", "T23:59:59.100200"])
@pytest.mark.parametrize("day", ["1950-01-10", "2020-10-20"])
def test_a_time_is_written_as_briefly_as_iso_allows_alone_or_among_others(day, text, rows):
    clock = Clock.of(np.array([day + text] * rows, "datetime64[us]"))
    assert clock.column().to_list() == [day + text] * rows
