"""A row that makes the whole fleet impossible is named, or else left out."""

import numpy as np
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


@pytest.mark.parametrize(("kind", "nats"), [("grid", 1e-4), ("particle", 0.3)])
def test_a_vague_prior_whose_draws_round_to_zero_is_taken(pooled, kind, nats):
    y, shapes = [3, 0, 12], np.exp(logs := np.linspace(-30, 8, 3801))
    model = {"s": "Gamma(shape=0.001, rate=0.001)"}, "Gamma(shape=s, rate=1)", "Poisson(mean=x)"
    joint = (
        stats.gamma.logpdf(shapes, 0.001, scale=1000) + logs + stats.nbinom.logpmf(np.c_[y], shapes, 0.5).sum(axis=0)
    )
    table = pooled(*model, {"k": list("abc"), "y": y}, kind=kind)
    assert table["log_evidence"][0] == approx(np.log(np.exp(joint).sum() * 0.01), abs=nats)


def test_a_vague_prior_whose_draws_all_overflow_makes_no_row_impossible(pooled):
    y, flows, slopes = np.array([3, 0, 12]), np.array([4e4, 2e4, 6e4]), np.linspace(-2e-4, 2e-4, 4001)
    model = {"s": "Normal(mean=0, sd=1000)"}, "Gamma(shape=2, rate=2)", "Poisson(mean=x * exp(s * flow))"
    weights = stats.nbinom.pmf(y[:, None], 2, 2 / (2 + np.exp(slopes * flows[:, None]))).prod(axis=0)
    table = pooled(*model, {"k": list("abc"), "y": y, "flow": flows})
    assert table["s_mean"][0] == approx(np.average(slopes, weights=weights), rel=1e-4)
