"""A row that makes the whole fleet impossible is named, or else left out."""

import pytest
from pytest import approx
from scipy import stats

import seqbayes as sb

SHARED, RATE = {"s": "Uniform(low=1, high=2)"}, "Gamma(shape=2, rate=s)"
IMPOSSIBLE = {
    "a state": ("Categorical({0: s / 3, 1: 1 - s / 3})", "Bernoulli(p=x)", [1, 1, 0, 0]),
    "a count with no exposure": (RATE, "Poisson(mean=x * w)", [1, 2, 3, 0]),
    "a shared unknown": (RATE, "Uniform(low=0, high=s)", [1, 0.5, 3, 0.2]),
}
COLUMNS = {"k": list("abbc"), "w": [1, 1, 0, 1]}


@pytest.mark.parametrize("case", IMPOSSIBLE)
def test_an_impossible_row_is_named_or_skipped(pooled, case):
    *model, y = IMPOSSIBLE[case]
    with pytest.raises(sb.DataError, match=r"row 3: observing .* is impossible"):
        pooled(SHARED, *model, COLUMNS | {"y": y})
    with pytest.warns(UserWarning):
        skipped = pooled(SHARED, *model, COLUMNS | {"y": y}, on_bad="skip")
    assert skipped.drop("warning").equals(pooled(SHARED, *model, COLUMNS | {"y": [*y[:2], None, y[3]]}).drop("warning"))
    assert [bool(each) for each in skipped["warning"]] == [False, True, False]


def test_a_row_that_only_the_tail_of_a_prior_allows_is_taken(pooled):
    model = {"s": "Normal(mean=0, sd=1)"}, "Categorical({0: 0.5, 1: 0.5})", "Uniform(low=-10 - x, high=s)"
    table = pooled(*model, {"k": ["a"], "y": [4.5]})
    assert table["s_mean"][0] == approx(stats.truncnorm.mean(4.5, 99), abs=0.01)


@pytest.mark.parametrize(
    ("prior", "update"), [(RATE, "Exponential(rate=x)"), ("Normal(mean=0, sd=s)", "Normal(mean=x, sd=1)")]
)
def test_a_bound_with_no_closed_form_is_refused(pooled, prior, update):
    with pytest.raises(sb.DataError, match=r"row 2: observing below\(2\) .* has no closed form"):
        pooled(SHARED, prior, update, {"k": list("ab"), "y": ["1", "<2"]})
