import math

import numpy as np
import pytest
from pytest import approx
from scipy import optimize, stats

import seqbayes as sb
from seqbayes import dist

NOISE = np.random.default_rng(1).standard_normal(40)
VAGUE = {"mu": dist.Flat(), "sigma": dist.LogFlat()}
NORMAL = dist.Normal(mean="mu", sd="sigma")
LINE = {"a": dist.Flat(), "b": dist.Flat()}


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (0, 1e-9), (3e9, 1e9), (1e9, 1), (-5e-9, 1e-10), (1e6, 1e-3)])
@pytest.mark.parametrize("priors", [VAGUE, {"mu": dist.Normal(mean=0, sd=1), "sigma": dist.HalfNormal(sd=1)}])
def test_units_and_a_distant_start_do_not_matter(offset, scale, priors):
    values = offset + scale * NOISE
    best, sd = sb.fit(priors, NORMAL.observe(values), "mle"), values.std()
    assert best.values["mu"] == approx(values.mean(), abs=1e-5 * sd)
    assert best.values["sigma"] == approx(sd, rel=1e-5, abs=0)
    assert [best.laplace.sd("mu"), best.laplace.sd("sigma")] == approx(sd / np.sqrt([40, 80]), rel=1e-3, abs=0)
    assert best.log_likelihood == approx(stats.norm.logpdf(values, values.mean(), sd).sum(), abs=1e-4)
    assert [best.aic, best.bic] == approx(np.array([4, 2 * math.log(40)]) - 2 * best.log_likelihood)
    assert math.isnan(best.laplace.log_evidence)


def test_the_mode_is_in_the_unknowns_own_coordinates():
    best = sb.fit(VAGUE, NORMAL.observe(NOISE))
    assert best.values["sigma"] == approx(NOISE.std() * math.sqrt(40 / 41), rel=1e-6)
    assert math.isnan(best.laplace.log_evidence)
    rare = sb.fit({"p": dist.Beta(a=2, b=2)}, dist.Binomial(n=2e9, p="p").observe(3))
    assert (rare.values["p"], rare.laplace.sd()) == approx((2e-9, 1e-9), rel=1e-4, abs=0)


def test_laplace_is_exact_for_a_linear_model_and_goes_on_learning():
    priors = {"a": dist.Normal(mean=1, sd=3), "b": dist.Normal(mean="a / 2", sd=2)}
    model = dist.Normal(mean="a + b * t", sd=0.5)
    first, later = model.observe(NOISE[:9], t=np.arange(9)), model.observe(2.0, t=3)
    laplace, exact = sb.fit(priors, first).laplace.update(later), sb.prior(priors).update([first, later])
    assert laplace.cov == approx(exact.cov, rel=1e-6)
    assert (laplace.mean("b"), laplace.log_evidence) == approx((exact.mean("b"), exact.log_evidence), abs=1e-6)
    assert sb.Mixture({"laplace": laplace, "exact": exact}).prob("model == 'exact'") == approx(0.5)


def test_regression_on_timestamps():
    t = 1.7e9 + 60.0 * np.arange(40)
    values = 5 + 0.01 * (t - t[0]) + NOISE
    best = sb.fit(LINE | {"s": dist.LogFlat()}, dist.Normal(mean="a + b * t", sd="s").observe(values, t=t), "mle")
    line = stats.linregress(t - t[0], values)
    assert best.values["b"] == approx(line.slope, abs=1e-3 * line.stderr)
    assert best.laplace.sd("b") == approx(line.stderr * math.sqrt(38 / 40), rel=1e-3)


@pytest.mark.parametrize(("height", "unit"), [(1e6, 0.2), (1e3, 700), (1e-6, 1e-5)])
def test_a_decay_curve_is_found_among_its_plateaus(height, unit):
    t = np.linspace(0.1, 3, 40)
    values = 5 * np.exp(-t) + 0.1 * NOISE
    a, b = optimize.curve_fit(lambda t, a, b: a * np.exp(-b * t), t, values, [5, 1])[0]
    observed = dist.Normal(mean="a * exp(-b * t)", sd="s").observe(height * values, t=unit * t)
    best = sb.fit(LINE | {"s": dist.LogFlat()}, observed, "mle")
    assert [best.values["a"] / height, best.values["b"] * unit] == approx([a, b], rel=1e-5)


def test_ten_unknowns():
    design = np.random.default_rng(2).standard_normal((40, 10)) * 10.0 ** np.arange(-5, 5)
    model = dist.Normal(mean=" + ".join(f"b{i} * x{i}" for i in range(10)), sd=1)
    observed = model.observe(NOISE, **{f"x{i}": design[:, i] for i in range(10)})
    best = sb.fit({f"b{i}": dist.Flat() for i in range(10)}, observed)
    assert list(best.values.values()) == approx(np.linalg.lstsq(design, NOISE)[0], rel=1e-4, abs=0)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_censored_lives_match_the_profile_equation(unit):
    lives = stats.weibull_min.rvs(1.7, size=60, random_state=3)
    ended, ages = lives < 0.8, np.minimum(lives, 0.8)
    shape = optimize.brentq(
        lambda k: np.average(np.log(ages), weights=ages**k) - 1 / k - np.log(ages[ended]).mean(), 0.1, 9
    )
    values = [age * unit if end else sb.above(age * unit) for age, end in zip(ages, ended, strict=True)]
    model = dist.Weibull(shape="k", scale="eta")
    observed = [model.observe(values[:20]), model.observe([*values[20:], None])]
    best = sb.fit({"k": dist.LogFlat(), "eta": dist.LogFlat()}, observed, "mle")
    scale = unit * ((ages**shape).sum() / ended.sum()) ** (1 / shape)
    assert list(best.values.values()) == approx([shape, scale], rel=1e-6, abs=0)
    assert best.bic - best.aic == approx(2 * math.log(60) - 4)


def test_a_long_series_is_explored_on_a_sample_but_fitted_whole():
    values = stats.gumbel_r.rvs(300, 40, size=20_000, random_state=4)
    best = sb.fit(VAGUE, dist.Gumbel(loc="mu", scale="sigma").observe(values), "mle")
    assert list(best.values.values()) == approx(stats.gumbel_r.fit(values), rel=1e-6)


@pytest.mark.parametrize("prior", [dist.Flat(), dist.Normal(mean=0, sd=1)])
def test_the_highest_of_several_modes(prior):
    values = np.array([0.0, 0.1, 50.0, 50.1, 50.2, 50.3])
    best = sb.fit({"x": prior}, dist.StudentT(df=1, loc="x", scale=0.2).observe(values), "mle")
    assert best.values["x"] == approx(50.15, abs=0.01)


def test_twin_peaks_and_corners_are_loud():
    with pytest.warns(sb.AccuracyWarning, match="another peak"):
        assert abs(sb.fit({"x": dist.Flat()}, dist.Normal(mean="x * x", sd=1).observe(25)).values["x"]) == approx(5)
    with pytest.warns(sb.AccuracyWarning, match="corner"):
        assert sb.fit({"x": dist.Flat()}, sb.LogLikelihood(lambda x: -abs(x - 2))).values["x"] == approx(2, abs=1e-6)


def test_a_maximum_just_inside_a_bound_is_a_maximum():
    best = sb.fit({"x": dist.Uniform(low=0, high=1)}, dist.Normal(mean="x", sd=1).observe(0.02))
    assert (best.values["x"], best.laplace.sd()) == approx((0.02, 1), rel=1e-3)
    best = sb.fit({"x": dist.HalfNormal(sd=1)}, dist.Normal(mean="x", sd=1).observe(0.001), "mle")
    assert (best.values["x"], best.laplace.sd()) == approx((0.001, 1), rel=1e-2)


UNIT = {"p": dist.Beta(a=1, b=1)}
REFUSALS = {
    "no events, on the log scale": ({"x": dist.Flat()}, dist.Poisson(mean="exp(x)").observe([0, 0]), "no maximum"),
    "no failures, on the log scale": ({"x": dist.Flat()}, dist.Exponential(rate="exp(-x)").observe(">3"), "no maximum"),
    "one result, on the log scale": (
        {"x": dist.Flat()},
        dist.Normal(mean=3, sd="exp(x)").observe(3),
        "no maximum|no smooth",
    ),
    "a pole on a bound": (
        {"x": dist.Uniform(low=0, high=2)},
        sb.LogLikelihood(lambda x: -0.1 * np.log(2 - x)),
        "no maximum",
    ),
    "a cliff across two unknowns": (
        LINE,
        dist.Uniform(low=0, high="a + b * t").observe([2, 1, 3], t=[1, 2, 3]),
        "bound",
    ),
    "one result": (VAGUE, NORMAL.observe(3.3), "no maximum"),
    "equal results": (VAGUE, NORMAL.observe([41.7] * 4), "no maximum"),
    "all censored": ({"x": dist.Flat()}, dist.Normal(mean="x", sd=1).observe([">3", ">4"]), "no maximum"),
    "all survived": (VAGUE, dist.LogNormal(log_mean="mu", log_sd="sigma").observe([">3", ">4"]), "no maximum|flat"),
    "separated": (LINE, dist.Bernoulli(p="logistic(a + b * t)").observe([0, 0, 1, 1], t=[1, 2, 3, 4]), "no maximum"),
    "ridge beside a peak": (
        LINE | {"s": dist.LogFlat()},
        dist.Normal(mean="a + b", sd="s").observe(1e5 * NOISE),
        "ridge",
    ),
    "sum": (LINE, dist.Normal(mean="a + b", sd=1).observe(NOISE), 'ridge along "a" and "b"'),
    "odd sum": (LINE, dist.Normal(mean="0.37 * a - 1e3 * b", sd=1).observe(NOISE + 9), "ridge"),
    "product": (LINE, dist.Normal(mean="a * b", sd=1).observe(NOISE + 5), "ridge"),
    "two scatters": (
        {"s": dist.LogFlat(), "t": dist.LogFlat()},
        dist.Normal(mean=0, sd="s", noise="t").observe(NOISE),
        "ridge|flat",
    ),
    "unused": (LINE, dist.Normal(mean="a", sd=1).observe(NOISE), 'flat in "b"'),
    "discrete": ({"k": dist.Poisson(mean=3)}, dist.Normal(mean="k", sd=1).observe(2), "discrete"),
    "nan": ({"x": dist.Normal(mean=0, sd=1)}, dist.Normal(mean="sqrt(x)", sd=1).observe(2), "sqrt"),
    "not a likelihood": (UNIT, [0, 1], "not a likelihood"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_what_has_no_maximum_is_refused_with_the_reason(case):
    priors, observed, words = REFUSALS[case]
    with pytest.raises(sb.ModelError, match=words):
        sb.fit(priors, observed, "mle")


ON_BOUNDS = {
    "no successes": (UNIT, dist.Binomial(n=20, p="p").observe(0), [0], 0),
    "no failures": (UNIT, dist.Binomial(n=2e6, p="p").observe(2e6), [1], 0),
    "no events": ({"x": dist.LogFlat()}, dist.Poisson(mean="1e9 * x").observe([0, 0]), [0], 0),
    "no events, with no range": ({"x": dist.Flat()}, dist.Poisson(mean="x").observe([0, 0]), [0], 0),
    "no failures, with no range": ({"x": dist.Flat()}, dist.Bernoulli(p="x").observe([1] * 30), [1], 0),
    "all survived": ({"x": dist.LogFlat()}, dist.Exponential(rate="x").observe([">3", ">4"]), [0], 0),
    "beyond the range": (
        {"x": dist.Uniform(low=2, high=3)},
        dist.Normal(mean="x", sd=1).observe(5),
        [3],
        stats.norm.logpdf(2),
    ),
    "a scatter that the noise explains": (
        {"tau": dist.LogFlat(), "mu": dist.Flat()},
        dist.Normal(mean="mu", sd="sqrt(tau**2 + 9)").observe(NOISE),
        [0, NOISE.mean()],
        stats.norm.logpdf(NOISE, NOISE.mean(), 3).sum(),
    ),
    "a slope of the wrong sign": (
        {"mu": dist.Flat(), "b": dist.HalfNormal(sd=1), "sigma": dist.LogFlat()},
        dist.Normal(mean="mu + b * t", sd="sigma").observe(NOISE, t=100 - NOISE),
        [NOISE.mean(), 0, NOISE.std()],
        stats.norm.logpdf(NOISE, NOISE.mean(), NOISE.std()).sum(),
    ),
    "two at once": (
        UNIT | {"q": dist.Beta(a=1, b=1)},
        [dist.Binomial(n=9, p="p").observe(0), dist.Binomial(n=9, p="q").observe(9)],
        [0, 1],
        0,
    ),
    "a cliff": ({"x": dist.LogFlat()}, dist.Uniform(low=0, high="x").observe([1, 4]), [4], -2 * math.log(4)),
    "two cliffs": (
        LINE,
        dist.Uniform(low="a", high="b").observe(1e9 * NOISE),
        [1e9 * NOISE.min(), 1e9 * NOISE.max()],
        -40 * math.log(1e9 * np.ptp(NOISE)),
    ),
    "a threshold": (
        {"x": dist.Flat(), "s": dist.LogFlat()},
        sb.LogLikelihood(lambda x, s: stats.expon.logpdf([[12], [14], [19]], x, s).sum(axis=0)),
        [12, 3],
        -3 * math.log(3) - 3,
    ),
}


@pytest.mark.parametrize("case", ON_BOUNDS)
def test_a_maximum_on_a_bound_is_returned_with_a_warning(case):
    priors, observed, values, log_likelihood = ON_BOUNDS[case]
    with pytest.warns(sb.AccuracyWarning, match="highest on a bound"):
        best = sb.fit(priors, observed, "mle")
    assert list(best.values.values()) == approx(values, rel=1e-5, abs=0)
    assert [best.laplace.mean(name) for name in priors] == approx(values, rel=1e-5)
    assert best.log_likelihood == approx(log_likelihood, abs=1e-6)


def test_a_posterior_on_a_bound_has_a_width_but_no_evidence():
    none = dist.Poisson(mean="x").observe([0, 0, 0])
    with pytest.warns(sb.AccuracyWarning, match="posterior is highest on a bound, at x = 0"):
        best = sb.fit({"x": dist.Exponential(rate=2)}, none)
    assert best.laplace.sd() == approx(0.5 / 5)
    assert math.isnan(best.laplace.log_evidence)
    with pytest.raises(sb.ModelError, match="no maximum"):
        sb.fit({"x": dist.Gamma(shape=0.5, rate=2)}, none)


def test_four_unknowns_are_not_sent_to_a_grid():
    priors = dict.fromkeys("abcd", dist.Exponential(rate=1))
    with pytest.warns(sb.AccuracyWarning, match="from a Particle"):
        sb.fit(priors, [dist.Poisson(mean=name).observe(count) for count, name in enumerate(priors)])


def test_a_function_does_not_say_how_many_observations_it_stands_for():
    best = sb.fit({"x": dist.Flat()}, [dist.Normal(mean="x", sd=1).observe([0, 0]), sb.LogLikelihood(lambda x: -x * x)])
    assert best.aic == approx(2 * math.log(2 * math.pi) + 2)
    assert math.isnan(best.bic)


@pytest.mark.parametrize(
    ("model", "residual"),
    [
        (dist.Weibull(shape="k", scale="a * exp(b * kelvin + c * year)"), stats.gumbel_l),
        (dist.Weibull(shape="k", scale="a * exp(b * kelvin) * exp(c * year)"), stats.gumbel_l),
        (dist.LogNormal(log_mean="log(a) + b * kelvin + c * year", log_sd="1 / k"), stats.norm),
        (dist.Exponential(rate="exp(-b * kelvin - c * year) / a"), stats.gumbel_l),
    ],
)
def test_a_censored_regression_on_natural_scales_matches_one_on_standard_ones(model, residual):
    kelvin, year, has_shape = np.linspace(350, 450, 40), 1990 + np.arange(40) * 7 % 30, "k" in model.names
    design = np.c_[np.ones(40), (kelvin - 400) / 30, (year - 2005) / 9]
    logs = design @ [9, -0.6, 0.3] + 0.5 * NOISE
    ended, logs = logs < 9.5, np.minimum(logs, 9.5)

    def deficit(p):
        log_shape = p[3] if has_shape else 0
        z = (logs - design @ p[:3]) * np.exp(log_shape)
        return -np.where(ended, residual.logpdf(z) + log_shape - logs, residual.logsf(z)).sum()

    truth = optimize.minimize(deficit, [9, 0, 0, 0])
    lives = [life if end else sb.above(life) for life, end in zip(np.exp(logs), ended, strict=True)]
    priors = {
        name: dist.Flat() if name in "bc" else dist.LogFlat() for name in sorted(model.names - {"kelvin", "year"})
    }
    best = sb.fit(priors, model.observe(lives, kelvin=kelvin, year=year), "mle")
    assert [best.values["b"], best.values["c"]] == approx(truth.x[1:3] / [30, 9], rel=1e-4)
    assert best.log_likelihood == approx(-truth.fun, abs=1e-6)


def test_a_vague_scale_that_rises_without_end_leaves_a_local_maximum():
    age = np.linspace(40, 80, 40)
    logs, design = 9 - 0.05 * age + 0.5 * NOISE, np.c_[np.ones(40), age]
    priors = {"a": dist.LogFlat(), "b": dist.Flat(), "s": dist.LogFlat()}
    with pytest.warns(sb.AccuracyWarning, match="local maximum"):
        best = sb.fit(priors, dist.LogNormal(log_mean="log(a) + b * age", log_sd="s").observe(np.exp(logs), age=age))
    a, b, s = best.values.values()
    residuals = logs - design @ [math.log(a), b]
    assert [*(residuals @ design / s**2), residuals @ residuals / s**2] == approx([1, 0, 41], abs=1e-3)  # no slope


def test_a_prior_settles_a_ridge():
    priors = {"a": dist.Normal(mean=0, sd=100), "b": dist.Normal(mean=0, sd=100)}
    best = sb.fit(priors, dist.Normal(mean="a + b", sd=0.01).observe(4))
    assert (best.values["a"], best.laplace.sd("a")) == approx((2, 100 / math.sqrt(2)), abs=1e-3)


def test_unusable_data_and_methods():
    with pytest.raises(sb.DataError, match="no observations"):
        sb.fit(VAGUE, NORMAL.observe([None]))
    with pytest.raises(sb.DataError, match="infinite density"):
        sb.fit({"k": dist.LogFlat()}, dist.Weibull(shape="k", scale=1).observe([0, 1]))
    with pytest.raises(sb.ImpossibleObservationError):
        sb.fit(UNIT, dist.Uniform(low=0, high="p").observe(2))
    with pytest.raises(sb.ModelError, match="mle"):
        sb.fit(VAGUE, NORMAL.observe(NOISE), "ml")


def test_a_change_point_is_found_though_most_of_its_range_lies_outside_the_rows():
    year, vague = np.arange(1980.0, 2020), dist.Normal(mean=0, sd=1000)
    readings = dist.Normal(mean="a - b * max(year - c, 0)", sd=0.3)
    observed = readings.observe(10 - 0.2 * np.maximum(year - 2003.5, 0), year=year)
    best = sb.fit({"a": vague, "b": vague, "c": dist.Uniform(low=1900, high=2100)}, observed)
    assert best.values == approx({"a": 10, "b": 0.2, "c": 2003.5}, abs=1e-3)
