"""Queries about what comes next."""

import math

import pytest
from pytest import approx
from scenario_texts import level, model
from scipy import stats


@pytest.mark.parametrize("kind", ["auto", "grid"])
def test_an_interval_keeps_its_precision_in_either_tail(play, kind):
    more = f'''[report]\np = "prob(low < Normal(mean=x, sd=3) < low + 1)"\n[belief]\nkind = "{kind}"'''
    table = play(level(more=more), "y,low\n,30\n,-31\n,0")
    reading = stats.norm(0, math.sqrt(10))
    assert table["p"].to_list() == approx(
        [reading.sf(low) - reading.sf(low + 1) for low in (30, 30, 0)], rel=1e-3, abs=0
    )


def test_a_far_range_of_counts_keeps_its_precision(play):
    more = '[report]\np = "prob(70 < Poisson(mean=x) <= 73)"'
    table = play(model("Gamma(shape=2, rate=1)", "Poisson(mean=x)", more=more), "y\n1")
    assert table["p"][0] == approx(stats.nbinom.pmf([71, 72, 73], 3, 2 / 3).sum(), rel=1e-9, abs=0)


@pytest.mark.parametrize("kind", ["auto", "grid"])
@pytest.mark.parametrize("time", ["age", "AGE", "time", "col('Age')"])
def test_looking_ahead_advances_the_time_and_no_other_column(play, time, kind):
    more = f'''[report]\nlater = "mean(x * {time} + c, ahead=h) - {time}"\n[belief]\nkind = "{kind}"'''
    table = play(level(data='time = "Age"', more=more), "age,y,c,h\n3,4,100,0\n5,2,100,10")
    assert table["later"].to_list() == approx([2 * 3 + 100 - 3, 2 * 15 + 100 - 5], abs=1e-3)


def test_a_forecast_moves_as_a_blank_row_at_that_time_would(play):
    more = '[[predict]]\nx = "Normal(mean=x + t * dt, sd=1)"\n[report]\nlater = "mean(x, ahead=4)"'
    table = play(level(data='time = "t"', more=more), "t,y\n3,2\n7,")
    assert [table["later"][0], table["x_mean"][1]] == approx([1 + 7 * 4] * 2)
