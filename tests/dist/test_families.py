"""Each family against SciPy in its body, and against arbitrary precision in its far tails."""

import math

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes import dist


def _inverse_chi(df, scale):
    return stats.gengamma(df / 2, -2, scale=scale * math.sqrt(df / 2))


def _lognormal(mean, sd):
    return stats.lognorm(math.sqrt(math.log1p((sd / mean) ** 2)), scale=mean**2 / math.hypot(mean, sd))


FAMILIES = [
    (dist.Normal, "mean sd noise", lambda mean, sd, noise: stats.norm(mean, math.hypot(sd, noise))),
    (dist.LogNormal, "mean sd", _lognormal),
    (dist.LogNormal, "log_mean log_sd", lambda log_mean, log_sd: stats.lognorm(log_sd, scale=math.exp(log_mean))),
    (dist.StudentT, "df loc scale", stats.t),
    (dist.Beta, "a b", stats.beta),
    (dist.Gamma, "shape rate", lambda shape, rate: stats.gamma(shape, scale=1 / rate)),
    (dist.Exponential, "rate", lambda rate: stats.expon(scale=1 / rate)),
    (dist.Weibull, "shape scale", lambda shape, scale: stats.weibull_min(shape, scale=scale)),
    (dist.Gumbel, "loc scale", stats.gumbel_r),
    (dist.HalfNormal, "sd", lambda sd: stats.halfnorm(scale=sd)),
    (dist.ScaledInverseChi, "df scale", _inverse_chi),
    (dist.Bernoulli, "p", stats.bernoulli),
    (dist.Binomial, "n p", stats.binom),
    (dist.Poisson, "mean", lambda mean: stats.poisson(mean)),
    (dist.NegativeBinomial, "mean shape", lambda mean, shape: stats.nbinom(shape, shape / (shape + mean))),
]
EACH = pytest.mark.parametrize(("family", "names", "reference"), FAMILIES, ids=[f[0].__name__ for f in FAMILIES])
LEVELS = np.array([0.0013, 0.11, 0.503, 0.897, 0.9987])


def inside(domain):
    if domain.whole:
        return st.integers(1, 300)
    return st.floats(0.01, 0.99) if domain.high == 1 else st.floats(0.5, 8) if domain.low == 0 else st.floats(-9, 9)


def assert_same_law(law, truth):
    y = truth.ppf(LEVELS)
    assert law.quantile(LEVELS) == approx(y, rel=1e-8, abs=1e-10)
    assert law.upper_quantile(1 - LEVELS) == approx(y, rel=1e-8, abs=1e-10)
    y = np.r_[y, y + 0.5, -100]
    assert law.log_pdf(y) == approx(truth.logpmf(y) if law.discrete else truth.logpdf(y), rel=1e-8, abs=1e-9)
    assert np.exp([law.log_cdf(y), law.log_sf(y)]) == approx(np.array([truth.cdf(y), truth.sf(y)]), abs=1e-10)
    ends = np.r_[y, -np.inf, 0, np.inf]
    assert np.array([law.cdf(ends), law.sf(ends)]) == approx(np.array([truth.cdf(ends), truth.sf(ends)]), abs=1e-10)
    assert np.exp([law.log_cdf(-np.inf), law.log_sf(-np.inf), law.log_cdf(np.inf)]).tolist() == [0, 1, 1]
    assert law.log_pdf(law.mode()) >= law.log_pdf(y).max() - 1e-9


@EACH
@settings(max_examples=12)
@given(data=st.data())
def test_a_family_agrees_with_scipy(family, names, reference, data):
    parameters = {name: data.draw(inside(family.domains[name]), label=name) for name in names.split()}
    law, truth = family(**parameters).law(), reference(**parameters)
    assert_same_law(law, truth)
    if parameters.get("df", 3) > 2.001:
        assert [law.mean(), law.var()] == approx([truth.mean(), truth.var()], rel=1e-8, abs=1e-12)
    elif parameters["df"] <= 2:
        assert not np.isfinite(law.var())


@EACH
def test_draws_follow_the_law(family, names, reference):
    parameters = {name: {"p": 0.3, "n": 12}.get(name, 1.5 + i) for i, name in enumerate(names.split())}
    draws, truth = family(**parameters).law().sample(np.random.default_rng(0), 20_000), reference(**parameters)
    y = truth.ppf([0.1, 0.5, 0.9])
    assert (draws[:, None] <= y).mean(axis=0) == approx(truth.cdf(y), abs=0.015)


@EACH
def test_a_parameter_outside_its_domain(family, names, reference):
    for name in names.split():
        domain, others = family.domains[name], dict.fromkeys(names.split(), 1)
        outside = [math.inf, domain.low - 1, domain.high + 1, *([] if domain.closed else [domain.low])]
        outside += [1.5] * domain.whole
        for bad in *outside, math.nan:
            with pytest.raises(sb.ModelError, match=name):
                family(**others | {name: bad})
        free = family(**others | {name: "x"})
        for seen in 0.5 + 0.5 * free.discrete, sb.below(1), sb.above(0.5), sb.between(0, 1):
            assert (free.observe(seen).log_value({"x": np.array(outside)}) == -np.inf).all()
            with pytest.raises(sb.ModelError, match="NaN"):
                free.observe(seen).log_value({"x": np.array([1, math.nan])})


def _gamma(a, low, high):
    return mp.gammainc(a, low, high, regularized=True)


def _beta(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True)


@pytest.mark.parametrize(
    ("distribution", "bound", "truth"),
    [
        (dist.Normal(mean=0, sd=1), "<-60", lambda: mp.ncdf(-60)),
        (dist.Normal(mean=0, sd=1), sb.between(50, 50.01), lambda: mp.ncdf(-50) - mp.ncdf(-50.01)),
        (dist.LogNormal(log_mean=0, log_sd=0.1), ">1000", lambda: mp.ncdf(-10 * mp.log(1000))),
        (dist.HalfNormal(sd=1), ">60", lambda: 2 * mp.ncdf(-60)),
        (dist.HalfNormal(sd=1), "<1e-200", lambda: mp.erf(1e-200 / mp.sqrt(2))),
        (dist.StudentT(df=300, loc=0, scale=1), ">900", lambda: _beta(150, 0.5, mp.mpf(300) / 810300) / 2),
        (dist.StudentT(df=3, loc=0, scale=1), "<-1e120", lambda: _beta(1.5, 0.5, 3 / mp.mpf(1e240)) / 2),
        (dist.Gamma(shape=2.5, rate=2), ">900", lambda: _gamma(2.5, 1800, mp.inf)),
        (dist.Gamma(shape=900, rate=1), "<50", lambda: _gamma(900, 0, 50)),
        (dist.Gamma(shape=1e5, rate=1), "<87000", lambda: _gamma(1e5, 0, 87000)),
        (dist.Exponential(rate=2), "<1e-250", lambda: 2e-250),
        (dist.Exponential(rate=2), ">900", lambda: mp.exp(-1800)),
        (dist.ScaledInverseChi(df=10, scale=1), "<0.05", lambda: _gamma(5, 2000, mp.inf)),
        (dist.ScaledInverseChi(df=10, scale=1), ">1e40", lambda: _gamma(5, 0, 5e-80)),
        (dist.Beta(a=400, b=3), "<0.01", lambda: _beta(400, 3, 0.01)),
        (dist.Beta(a=3, b=4000), ">0.25", lambda: _beta(4000, 3, 0.75)),
        (dist.Weibull(shape=200, scale=1), "<0.01", lambda: mp.mpf(0.01) ** 200),
        (dist.Weibull(shape=2, scale=1), ">50", lambda: mp.exp(-2500)),
        (dist.Gumbel(loc=0, scale=1), ">900", lambda: mp.exp(-900)),
        (dist.Gumbel(loc=0, scale=1), "<-8", lambda: mp.exp(-mp.exp(8))),
        (dist.Poisson(mean=2), ">=400", lambda: _gamma(400, 0, 2)),
        (dist.Poisson(mean=2000), "<3", lambda: mp.exp(-2000) * 2002001),
        (dist.Binomial(n=5000, p=0.5), "<=1", lambda: 5001 / mp.mpf(2) ** 5000),
        (dist.Binomial(n=5000, p=0.5), ">4998", lambda: 5001 / mp.mpf(2) ** 5000),
        (dist.NegativeBinomial(mean=1, shape=1), ">=3000", lambda: mp.mpf(2) ** -3000),
        (dist.NegativeBinomial(mean=2000, shape=2000), "<1", lambda: mp.mpf(2) ** -2000),
        (dist.NegativeBinomial(mean=1e18, shape=0.5), "<1", lambda: mp.sqrt(0.5 / 1e18)),
    ],
    ids=lambda part: "" if callable(part) else str(part),
)
def test_a_far_tail_keeps_its_digits(distribution, bound, truth):
    with mp.workdps(40):
        assert distribution.observe(bound).log_value({}) == approx(float(mp.log(truth())), rel=1e-9)


@pytest.mark.parametrize(
    ("distribution", "y", "density"),
    [
        (dist.Poisson(mean=0), 0, 1),
        (dist.Poisson(mean=0), 1, 0),
        (dist.Poisson(mean=0), "<=0", 1),
        (dist.Poisson(mean=0), ">0", 0),
        (dist.NegativeBinomial(mean=0, shape=2), 0, 1),
        (dist.Bernoulli(p=1), 1, 1),
        (dist.Bernoulli(p=1), 0, 0),
        (dist.Binomial(n=0, p=0.3), 0, 1),
        (dist.Binomial(n=4, p=0), "<2", 1),
        (dist.Binomial(n=4, p=1), ">=4", 1),
        (dist.Exponential(rate=2), 0, 2),
        (dist.Weibull(shape=1, scale=2), 0, 0.5),
        (dist.Gamma(shape=2, rate=1), 0, 0),
        (dist.Beta(a=1, b=3), 0, 3),
        (dist.Uniform(low=1, high=5), 5, 0.25),
        (dist.LogNormal(mean=1, sd=1), "<0", 0),
        (dist.LogNormal(mean=1, sd=1), ">0", 1),
        (dist.Normal(mean=1, sd=0), "<=1", 1),
        (dist.Normal(mean=1, sd=0), ">=1", 1),
        (dist.Normal(mean=1, sd=0), "<1", 0),
    ],
    ids=str,
)
def test_the_edge_of_a_domain_counts(distribution, y, density):
    assert np.exp(distribution.observe(y).log_value({})) == approx(density)


def test_bounds_on_counts_tell_strict_from_loose():
    bounds = [sb.below(3), sb.at_most(3), sb.above(3), sb.at_least(3), sb.between(2, 3), "<2.5", "≥2.5", "<0", ">=0"]
    p = stats.poisson(2.2)
    truth = [p.cdf(2), p.cdf(3), p.sf(3), p.sf(2), p.pmf(2) + p.pmf(3), p.cdf(2), p.sf(2), 0, 1]
    assert np.exp(dist.Poisson(mean=2.2).observe(bounds).log_rows({})) == approx(truth)


def test_uniform_and_noise_on_the_log_scale():
    assert_same_law(dist.Uniform(low=-1, high=3).law(), stats.uniform(-1, 4))
    assert_same_law(dist.LogNormal(log_mean=0, log_sd=0.3, noise=0.4).law(), stats.lognorm(0.5))
    noisy, plain = dist.LogNormal(mean=5, sd=1, noise=0.4).law(), _lognormal(5, 1)
    assert_same_law(noisy, stats.lognorm(math.hypot(plain.args[0], 0.4), scale=plain.median()))


@pytest.mark.parametrize(("low", "high"), [(-1, 2), (0.5, math.inf), (-math.inf, -3), (45, 46)])
def test_a_truncated_normal(low, high):
    law, truth = dist.Truncated(dist.Normal(mean=0, sd=1), low=low, high=high).law(), stats.truncnorm(low, high)
    assert_same_law(law, truth)
    assert [law.mean(), law.sd()] == approx([truth.mean(), truth.std()], rel=1e-5)


def test_a_truncated_count_keeps_both_ends():
    law = dist.Truncated(dist.Poisson(mean=3), low=1, high=4).law()
    values = np.arange(1.0, 5)
    chances = stats.poisson.pmf(values, 3) / stats.poisson.pmf(values, 3).sum()
    assert np.exp(law.log_pdf(np.arange(6.0))) == approx([0, *chances, 0])
    assert [law.mean(), *law.quantile(np.array([0.01, 0.99]))] == approx([chances @ values, 1, 4])
    assert dist.Truncated(dist.Poisson(mean=3), low=0.5, high=4.5).law().support() == (1, 4)


def test_truncation_can_make_an_improper_prior_proper():
    assert not dist.Truncated(dist.Flat(), low=0).proper
    assert not dist.Truncated(dist.LogFlat(), high=5).proper
    assert_same_law(dist.Truncated(dist.LogFlat(), low=1, high=50).law(), stats.loguniform(1, 50))


@pytest.mark.parametrize("frozen", [stats.triang(0.3, 1, 10), stats.geom(0.2)])
def test_a_distribution_from_scipy(frozen):
    assert_same_law(dist.from_scipy(frozen).law(), frozen)


def test_a_categorical_reads_labels_and_numbers():
    sensor = dist.Categorical({"wet": {"Yes": 0.9, "no": 0.1}, "dry": {"no": 1}}, given="state")
    assert np.exp(sensor.observe([" yes", "NO"], state=["WET", "dry"]).log_rows({})) == approx([0.9, 1])
    rating = dist.Categorical({"1": 0.2, 5: "p", 3: "0.8 - p"})
    assert np.exp(rating.observe(["5.0", "<=3"]).log_rows({"p": np.array([0.1, 0.9])})) == approx(
        np.array([[0.1, 0], [0.9, 0]])
    )
    assert rating.law({"p": 0.1}).quantile(np.array([0.2, 0.5, 0.95])).tolist() == [1, 3, 5]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dist.LogNormal(mean=1, log_sd=1), "or else"),
        (lambda: dist.Uniform(low=2, high=2), "empty"),
        (lambda: dist.Normal(mean=None, sd=1), "neither a number"),
        (lambda: dist.Normal(mean=[1, 2], sd=1), "whole table"),
        (lambda: dist.Normal(mean="foo(x)", sd=1), "no function"),
        (lambda: dist.Categorical({"a": 0.5, "b": 0.6}), "sums to 1.1"),
        (lambda: dist.Categorical({"a": 1.5, "b": -0.5}), "0 or more"),
        (lambda: dist.Categorical({"a": 0.5, "A": 0.5}), "twice"),
        (lambda: dist.Categorical({}), "must be a table"),
        (lambda: dist.Categorical({"a": {"b": 1}}), "given="),
        (lambda: dist.Truncated(dist.Exponential(rate=1), high=-1), "no probability"),
        (lambda: dist.Truncated(dist.Exponential(rate=1), low=3, high=2), "no probability"),
        (lambda: dist.Truncated(sb.Beta(1, 1), low=0), "dist.Beta"),
        (lambda: dist.Truncated(stats.norm(), low=0), "from_scipy"),
        (lambda: dist.from_scipy(stats.norm), "frozen"),
        (lambda: dist.from_scipy(stats.norm(0, -1)), "not valid"),
        (lambda: dist.Flat().observe(1.0), "improper"),
    ],
)
def test_a_malformed_distribution_is_refused(make, message):
    with pytest.raises(sb.ModelError, match=message):
        make()


@pytest.mark.parametrize(
    ("family", "names", "zero"),
    [(f, names, name) for f, names, _ in FAMILIES for name in names.split() if f.domains[name].closed],
)
def test_the_sign_of_a_zero_parameter_is_of_no_account(family, names, zero):
    """`x * (x > 0)` is -0.0 where x is negative."""
    others = {name: {"p": 0.3, "noise": 0}.get(name, 2) for name in names.split()}
    plus, minus = (family(**others | {zero: "x"}).law({"x": np.array([x])}) for x in (0.0, -0.0))
    y = np.array([-np.inf, -1, 0, 1, 2, 3, 9, np.inf])
    for formula in ("cdf", "sf", "log_cdf", "log_sf", "log_pdf"):
        np.testing.assert_array_equal(getattr(minus, formula)(y), getattr(plus, formula)(y))
    np.testing.assert_array_equal(minus.quantile(LEVELS), plus.quantile(LEVELS))


def test_a_predictive_whose_sd_is_cut_off_at_zero_agrees_with_quadrature():
    predictive = sb.prior({"x": dist.Normal(mean=0, sd=1)}).predictive(dist.Normal(mean="x", sd="x * (x > 0)"))
    scattered = stats.norm.expect(lambda x: stats.norm.cdf(1, x, x), lb=0)
    assert predictive.cdf(1) == approx(0.5 + scattered, abs=1e-3)
