"""What `observe` accepts, and the closed-form shapes that its likelihoods offer."""

import math

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import special, stats

import seqbayes as sb
from seqbayes import dist

X, S = np.array([0.03, 0.4, 0.97]), np.array([0.5, 1.0, 7.0])


def counts(likelihood):
    shape = likelihood.as_counts("x")
    hits, misses = shape.successes[:, None], shape.failures[:, None]
    return shape, -special.rel_entr(hits, (hits + misses) * X) - special.rel_entr(misses, (hits + misses) * (1 - X))


def events(likelihood):
    shape = likelihood.as_events("x")
    count, exposure = shape.events[:, None], shape.exposure[:, None]
    return shape, count - special.rel_entr(count, X * np.where(exposure > 0, exposure, 1)) - exposure * X


def readings(likelihood):
    shape = likelihood.as_readings(("x", "s"))
    logs = stats.norm.logpdf(shape.value[:, None], shape.slopes @ [X, S], shape.sd[:, None])
    return shape, np.where(np.isnan(shape.value)[:, None], 0, logs)


def sample(likelihood):
    shape = likelihood.as_sample("x", "s")
    return shape, shape.count[:, None] * stats.norm.logpdf(shape.value[:, None], X, S)


ROWS = st.tuples(st.sampled_from([0, 1, 1, None, ">0", "<=1"]), st.integers(1, 9), st.integers(0, 3))


@pytest.mark.parametrize(
    ("distribution", "read", "scale"),
    [
        (dist.Bernoulli(p="x"), counts, 1),
        (dist.Binomial(n="4 * c", p="1 - x"), counts, 3),
        (dist.Poisson(mean="c * x / 2"), events, 5),
        (dist.Exponential(rate="x * c"), events, 2.5),
        (dist.Normal(mean="3 + x * c - s", sd="c", noise=0.5), readings, 2.5),
        (dist.Normal(mean="x", sd=2), readings, -2.5),
        (dist.LogNormal(log_mean="x - log(c)", log_sd=0.3, noise=0.1), readings, 2.5),
        (dist.Normal(mean="x + c", sd="s"), sample, 2.5),
        (dist.LogNormal(log_mean="x", log_sd="s"), sample, 2.5),
    ],
    ids=lambda part: getattr(part, "__name__", str(part)),
)
@given(rows=st.lists(ROWS, min_size=1, max_size=6), repeated=st.booleans())
def test_a_shape_equals_the_log_likelihood(distribution, read, scale, rows, repeated):
    values = [y * scale if isinstance(y, int) else y for y, _, _ in rows]
    covariates = {name: [None if y is None else c for y, c, _ in rows] for name in distribution.names & {"c"}}
    likelihood = distribution.observe(values, **covariates)
    if repeated:
        seen = attrs.evolve(likelihood.observations, counts=np.array([n for _, _, n in rows], float))
        likelihood = attrs.evolve(likelihood, observations=seen)
    (shape, logs), truth = read(likelihood), likelihood.log_rows({"x": X, "s": S})
    assert shape.fits[[y in (1, None) for y, _, _ in rows]].all()
    constant = shape.log_peak if read in (counts, events) else shape.log_constant
    assert logs[shape.fits] + constant[shape.fits, None] == approx(truth[shape.fits], abs=1e-10)


@pytest.mark.parametrize("family", [dist.Normal(mean="2 * x + 1", sd=3), dist.LogNormal(log_mean="s - x", log_sd=3)])
def test_one_reading_equals_the_log_likelihood(family):
    value, slopes, sd, log_constant = family.observe(2.5).as_reading(("x", "s"))
    logs = log_constant + stats.norm.logpdf(value, np.dot(slopes, [X, S]), sd)
    assert logs == approx(family.observe(2.5).log_value({"x": X, "s": S}))


def test_a_shape_is_declined_where_there_is_none():
    assert dist.Bernoulli(p="x / 2").observe(1).as_counts("x") is None
    assert dist.Poisson(mean="x + 3").observe(1).as_events("x") is None
    assert dist.Poisson(mean="x * x").observe(1).as_events("x") is None
    assert dist.Normal(mean="x", sd="x").observe(1).as_readings(("x",)) is None
    assert dist.LogNormal(mean="x", sd=1).observe(1).as_readings(("x",)) is None
    assert dist.Normal(mean="x", sd="s", noise=1).observe(1).as_sample("x", "s") is None
    assert dist.Truncated(dist.Poisson(mean="x"), low=1).observe(1).as_events("x") is None


@pytest.mark.parametrize(
    "values",
    [
        [1, None, 3],
        (1.0, math.nan, 3.0),
        ["1", " ", "3"],
        np.array([1, np.nan, 3]),
        np.ma.array([1, 2, 3], mask=[0, 1, 0]),
    ],
)
def test_a_missing_value_says_nothing(values):
    logs = dist.Normal(mean="x", sd=1).observe(values).log_value({"x": X})
    assert logs == approx(stats.norm.logpdf(1, X) + stats.norm.logpdf(3, X))


def test_observations_are_copied():
    values, km = np.array([1.0]), np.array([2.0])
    likelihood = dist.Poisson(mean="x * km").observe(values, km=km)
    values[0] = km[0] = 9
    assert likelihood.log_value({"x": X}) == approx(stats.poisson.logpmf(1, 2 * X))


@pytest.mark.parametrize(
    ("value", "covariates", "message"),
    [
        (2.5, {"km": 1}, "whole number"),
        (math.inf, {"km": 1}, "finite number"),
        ([1, "3 crashes"], {"km": 1}, "observation 2"),
        ("ND", {"km": 1}, "detection limit"),
        ("<few", {"km": 1}, "limit"),
        ([[1, 2]], {"km": 1}, "not a number"),
        (np.ones((2, 2)), {"km": 1}, "flat sequence"),
        ({"a": 1}, {"km": 1}, "not a value"),
        ([1, 2], {"km": [1]}, "1 values for 2"),
        ([1, 2], {"km": [1, None]}, '"km" is blank'),
        (1, {"km": "far"}, "km"),
    ],
    ids=lambda part: str(part)[:20],
)
def test_a_bad_observation_is_refused(value, covariates, message):
    with pytest.raises(sb.DataError, match=message):
        dist.Poisson(mean="x * km").observe(value, **covariates)


def test_other_faults_are_named():
    with pytest.raises(sb.DataError, match="whole number"):
        dist.Binomial(n="n", p="x").observe(1, n=2.5)
    with pytest.raises(sb.DataError, match='Did you mean "wet"'):
        dist.Categorical({"wet": 0.5, "dry": 0.5}).observe("wett")
    with pytest.raises(sb.DataError, match="wrong way round"):
        sb.between(2, 1)
    with pytest.raises(sb.ModelError, match='Did you mean "km"'):
        dist.Poisson(mean="x * km").observe(1, kms=2)
    with pytest.raises(sb.ModelError, match="not an unknown"):
        dist.Poisson(mean="x * km").observe(1).check(("x",))
    with pytest.raises(sb.DataError, match="infinite density"):
        dist.Gamma(shape=0.5, rate="x").observe(0).log_value({"x": X})
    for impossible in dist.Binomial(n=2, p="x").observe(3), dist.LogNormal(log_mean="x", log_sd=1).observe([1, 0]):
        with pytest.raises(sb.ImpossibleObservationError):
            impossible.refuse_impossible()


@pytest.mark.parametrize("value", [np.ma.masked, [np.ma.masked], np.ma.array(3.0, mask=True), np.ma.masked_all(2)])
def test_a_masked_value_is_missing_and_a_masked_covariate_is_an_error(value):
    assert dist.Normal(mean="x", sd=1).observe(value).is_empty
    family, rows = dist.Normal(mean="x + (c == 1)", sd=1), len(value) if np.iterable(value) else 1
    assert family.observe([None] * rows, c=value).is_empty
    with pytest.raises(sb.DataError, match="masked"):
        family.observe([1] * rows, c=value)


def test_an_interval_may_have_infinite_or_equal_ends():
    ends = [(-math.inf, 2), (2, math.inf), (-math.inf, math.inf), (2, 2)]
    logs = dist.Normal(mean="x", sd=1).observe([sb.between(*pair) for pair in ends]).log_rows({"x": X})
    law = stats.norm(X)
    assert logs == approx(np.array([law.logcdf(2), law.logsf(2), 0 * X, law.logpdf(2)]))
    with pytest.raises(sb.DataError, match="finite"):
        dist.Normal(mean="x", sd=1).observe(sb.between(math.inf, math.inf))


def test_a_likelihood_cannot_be_changed():
    with pytest.raises(AttributeError):
        dist.Normal(mean="x", sd=1).observe(2).distribution = dist.Poisson(mean="x")
