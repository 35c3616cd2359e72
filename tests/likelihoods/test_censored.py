import numpy as np
import pandas as pd
import polars as pl
import pytest
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes import dist


@pytest.mark.parametrize("column", [list, tuple, np.array, pl.Series, pd.Series, iter])
def test_flags_make_bounds_of_any_kind_of_column(column):
    values = sb.censored(column([1.5, 0.5, 3.0]), below=column([False, True, False]), above=column([0, 0, 1]))
    belief = sb.Categorical({1: 1}).update(dist.Normal(mean="x", sd=1).observe(values))
    law = stats.norm(1, 1)
    assert belief.log_evidence == approx(law.logpdf(1.5) + law.logcdf(0.5) + law.logsf(3))


@pytest.mark.parametrize(
    "flags",
    [
        pl.Series(["<", None]) == "<",
        pd.Series([True, None], dtype="boolean"),
        np.array([1, np.nan]),
        np.ma.array([True, True], mask=[False, True]),
    ],
)
def test_a_blank_flag_is_not_set(flags):
    assert sb.censored([1, 2], below=flags) == [sb.below(1), 2]


def test_values_without_a_flag_stay_as_they_are():
    assert sb.censored([None, "<5", sb.between(1, 2), 4], above=[0, 0, 0, 1])[:3] == [None, "<5", sb.between(1, 2)]
    assert sb.censored(np.ma.array([1, 2], mask=[True, False])) == [None, 2]


def test_one_flag_stands_for_every_row():
    assert sb.censored([1, 2], above=True) == [sb.above(1), sb.above(2)]


@pytest.mark.parametrize(
    ("values", "flags", "complaint"),
    [
        ([1, 2], {"below": [True]}, "below has 1 flags for 2 values"),
        ([1, 2], {"below": [0, 1], "above": [0, 1]}, "observation 2 is flagged both"),
        ([1, 2], {"below": ["", "<"]}, 'observation 2: below is "<"'),
        ([1, 2], {"above": ["no", "no"]}, 'observation 1: above is "no"'),
        ([1, 2], {"above": [0, 2]}, 'observation 2: above is "2"'),
        ([1, None], {"below": [0, 1]}, "observation 2 is flagged, but a bound needs a number"),
        ([np.nan], {"above": [1]}, "observation 1 is flagged, but a bound needs a number"),
        ([sb.below(1)], {"above": [1]}, "observation 1 is flagged, but a bound needs a number"),
        (np.ones((2, 2)), {}, "flat sequence"),
    ],
)
def test_a_doubtful_flag_is_refused(values, flags, complaint):
    with pytest.raises(sb.DataError, match=complaint):
        sb.censored(values, **flags)
