import math

import mpmath
import numpy as np
import pytest
from inside import after_row, batch_of, summary
from pytest import approx
from scipy import integrate, special, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.beliefs.belief import belief_of
from seqbayes.errors import UndefinedWarning
from seqbayes.expr import parse
from seqbayes.filters.planner import Planner
from seqbayes.filters.steps import Steps
from seqbayes.kernels import conjugate as kernels
from seqbayes.transitions import Move

NORMAL = dist.Normal(mean="mu", sd="sigma")
LOGNORMAL = dist.LogNormal(log_mean="mu", log_sd="sigma")
VAGUE = {"mu": dist.Flat(), "sigma": dist.LogFlat()}
SAMPLE = np.array([41.2, 38.5, 44.0, 40.1, 42.7, 39.9])
LEVELS = np.array([0.001, 0.05, 0.5, 0.9])


def same_law(marginal, exact):
    places = exact.ppf(LEVELS)
    assert marginal.quantile(LEVELS) == approx(places, rel=1e-7)
    assert marginal.cdf(places) == approx(exact.cdf(places), rel=1e-7)
    density, expected = (marginal.pmf, exact.pmf) if hasattr(exact, "pmf") else (marginal.pdf, exact.pdf)
    assert density(places) == approx(expected(places), rel=1e-6)
    if np.isfinite(exact.std()):
        assert (marginal.mean(), marginal.sd()) == approx((exact.mean(), exact.std()), rel=1e-7)


def test_beta_counts_successes_and_failures():
    belief = sb.Beta(2, 3, name="p").update(dist.Binomial(n="n", p="p").observe([4, None, 1], n=[10, None, 5]))
    assert (belief.a, belief.b) == (7, 13)
    assert belief.log_evidence == approx(stats.betabinom.logpmf(4, 10, 2, 3) + stats.betabinom.logpmf(1, 5, 6, 9))
    assert belief.update(dist.Bernoulli(p="1 - p").observe(1)).b == 14


def test_gamma_counts_events_and_exposure():
    belief = sb.Gamma(3, 2).update(dist.Exponential(rate="2 * x").observe([1.5, sb.above(4)]))
    assert (belief.shape, belief.rate) == (4, 13)
    evidence = integrate.quad(lambda x: stats.gamma.pdf(x, 3, scale=0.5) * 2 * x * math.exp(-11 * x), 0, 20)[0]
    assert belief.log_evidence == approx(math.log(evidence))


@pytest.mark.parametrize(
    ("a", "b", "n", "k"), [(1, 1, 2e9, 3), (3e11, 7e11, 10, 4), (2, 1e12, 1e6, 1), (1e-3, 1e-3, 5, 5)]
)
def test_evidence_keeps_its_digits_with_huge_counts(a, b, n, k):
    with mpmath.workdps(50):
        a_, b_ = mpmath.mpf(a), mpmath.mpf(b)
        trials = mpmath.log(mpmath.binomial(n, k) * mpmath.beta(a_ + k, b_ + n - k) / mpmath.beta(a_, b_))
        events = mpmath.log(mpmath.rf(a_, k) / mpmath.factorial(k) * (b_ / (b_ + n)) ** a_ * (n / (b_ + n)) ** k)
    assert sb.Beta(a, b).update(dist.Binomial(n=n, p="x").observe(k)).log_evidence == approx(float(trials), abs=1e-8)
    assert sb.Gamma(a, b).update(dist.Poisson(mean=f"x * {n}").observe(k)).log_evidence == approx(
        float(events), abs=1e-8
    )


@pytest.mark.parametrize(
    ("marginal", "exact"),
    [
        (lambda: sb.Beta(3, 9).marginal("1e6 * x"), stats.beta(3, 9, scale=1e6)),
        (lambda: sb.Beta(3, 9).marginal("1 - x"), stats.beta(9, 3)),
        (lambda: sb.Beta(3, 9).predictive(dist.Bernoulli(p="x")), stats.bernoulli(0.25)),
        (lambda: sb.Beta(3, 9).predictive(dist.Binomial(n="n", p="1 - x"), n=20), stats.betabinom(20, 9, 3)),
        (lambda: sb.Beta(21, 15_000).predictive(dist.Binomial(n=30_000, p="x")), stats.betabinom(30_000, 21, 15_000)),
        (lambda: sb.Gamma(3, 2).predictive(dist.Poisson(mean="x * km"), km=6), stats.nbinom(3, 0.25)),
        (lambda: sb.Gamma(3, 2).predictive(dist.Exponential(rate="x / 5")), stats.lomax(3, scale=10)),
        (lambda: sb.NormalInverseGamma(40, 4, 3, 5).marginal("mu"), stats.t(5, 40, 1.5)),
        (lambda: sb.NormalInverseGamma(40, 4, 3, 5).predictive(NORMAL), stats.t(5, 40, 3 * 1.25**0.5)),
        (lambda: sb.NormalInverseGamma(40, 4, 3, 5).marginal("mu - 2 * sigma"), stats.nct(5, -4, 40, 1.5)),
        (lambda: sb.NormalInverseGamma(40, 4, 3, 0.7).marginal("sigma - mu"), stats.nct(0.7, 2, -40, 1.5)),
    ],
)
def test_marginals_and_predictives_have_their_closed_forms(marginal, exact):
    same_law(marginal(), exact)


@pytest.mark.parametrize("quantity", ["mu - 2 * sigma", "exp(mu)", "exp(mu - 2 * sigma)"])
def test_a_mode_is_where_the_density_peaks(quantity):
    marginal = sb.NormalInverseGamma(3.6, 4, 0.15, 6).marginal(quantity)
    places = np.linspace(*marginal.interval(0.9), 4001)
    assert marginal.mode() == approx(places[marginal.pdf(places).argmax()], abs=places[1] - places[0])


def test_ranges_and_tiny_chances():
    belief, exact = sb.Gamma(3, 2), stats.gamma(3, scale=0.5)
    assert belief.prob("1 < x < 2") == approx(exact.cdf(2) - exact.cdf(1))
    assert belief.prob("-x * 2 < -100") == approx(exact.sf(50), rel=1e-9, abs=0)
    assert (belief.prob("2 < x < 1"), belief.prob("x > -1")) == (0, 1)
    assert belief.prob("x < 1 or x > 2") == approx(exact.cdf(1) + exact.sf(2), abs=1e-6)
    assert belief.prob("x * x < 4") == approx(exact.cdf(2), abs=1e-6)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_normal_evidence_is_a_multivariate_t(offset):
    belief = sb.NormalInverseGamma(offset + 40, 2, 3, 4)
    exact = stats.multivariate_t.logpdf(SAMPLE, [40] * 6, 9 * (np.eye(6) + 1 / 2), df=4)
    for likelihoods in NORMAL.observe(offset + SAMPLE), [NORMAL.observe(offset + y) for y in SAMPLE]:
        assert belief.update(likelihoods).log_evidence == approx(exact, abs=1e-6)


def test_log_normal_data_have_no_predictive_mean():
    belief = sb.NormalInverseGamma(3.6, 2, 0.1, 4).update(LOGNORMAL.observe(SAMPLE))
    of_logs = sb.NormalInverseGamma(3.6, 2, 0.1, 4).update(NORMAL.observe(np.log(SAMPLE)))
    assert belief.log_evidence == approx(of_logs.log_evidence - np.log(SAMPLE).sum())
    assert belief.predictive(LOGNORMAL).quantile(0.05) == approx(math.exp(of_logs.predictive(NORMAL).quantile(0.05)))
    for marginal in belief.predictive(LOGNORMAL), belief.marginal("exp(mu)"):
        with pytest.warns(UndefinedWarning):
            assert marginal.mean() == math.inf


def test_vague_priors_go_on_through_an_improper_posterior():
    belief = sb.prior(VAGUE).update(NORMAL.observe([SAMPLE[0], SAMPLE[0]]))
    assert all(math.isnan(value) for name, value in summary(belief).items() if name != "error")
    for query in lambda: belief.mean("mu"), lambda: belief.prob("mu > 3"), lambda: belief.predictive(NORMAL).median():
        with pytest.warns(UndefinedWarning, match="improper"):
            assert math.isnan(query())
    with pytest.raises(sb.ModelError, match="improper"):
        belief.sample(3)
    for condition in "1 < sigma < 2", "mu > 3", "mu - sigma < 0":
        assert np.isnan(batch_of(belief).prob(parse(condition), {})).all()
    belief, values = belief.update(NORMAL.observe(SAMPLE[1:])), np.r_[SAMPLE[0], SAMPLE]
    same_law(belief.predictive(NORMAL), stats.t(6, values.mean(), values.std(ddof=1) * math.sqrt(8 / 7)))
    assert math.isnan(belief.log_evidence)


def joint_chance(df, holds_below):
    """P(mu < holds_below(sigma)) for mean 40, n 4 and scale 3, by quadrature over the quantiles of sigma."""

    def given(level):
        sigma = 3 * math.sqrt(df / stats.chi2.ppf(level, df))
        return special.ndtr((holds_below(sigma) - 40) / (sigma / 2))

    return integrate.quad(given, 0, 1, epsabs=1e-7)[0]


@pytest.mark.parametrize("df", [0.5, 1, 2, 30])
def test_joint_queries_with_very_few_degrees_of_freedom(df):
    belief = sb.NormalInverseGamma(40, 4, 3, df)
    assert belief.prob("mu - 1.645 * sigma < 33") == approx(joint_chance(df, lambda s: 33 + 1.645 * s), abs=1e-6)
    assert belief.prob("mu < 30 + sigma**2") == approx(joint_chance(df, lambda s: 30 + s * s), abs=2e-4)
    assert belief.prob("mu < 41 and sigma < 4") == approx(
        joint_chance(df, lambda s: 41 if s < 4 else -np.inf), abs=3e-4
    )
    for level in 0.05, 0.5, 0.95:
        index = belief.marginal("(mu - 30) / sigma").quantile(level)
        assert joint_chance(df, lambda s, index=index: 30 + index * s) == approx(level, abs=2e-4)
        heavy = belief.marginal("mu - sigma**2").quantile(level)
        assert joint_chance(df, lambda s, heavy=heavy: heavy + s * s) == approx(level, abs=2e-4)


@pytest.mark.parametrize("df", [0.5, 2, 30])
def test_a_noisy_predictive_with_very_few_degrees_of_freedom(df):
    low = sb.NormalInverseGamma(40, 4, 3, df).predictive(dist.Normal(mean="mu", sd="sigma", noise=2)).quantile(0.05)
    assert joint_chance(df, lambda s: 40 + (low - 40) * s / 2 / math.sqrt(1.25 * s * s + 4)) == approx(0.05, abs=1e-4)


def test_moments_of_derived_quantities_are_right_or_infinite():
    belief = sb.NormalInverseGamma(40, 4, 3, 2.5)
    assert belief.mean("mu + sigma**2") == approx(40 + 9 * 2.5 / 0.5, rel=1e-4)
    assert belief.mean("sigma**2") == approx(9 * 2.5 / 0.5, rel=1e-4)
    assert belief.corr("mu", "sigma") == approx(0, abs=1e-6)
    sharp = sb.NormalInverseGamma(3.6, 30, 0.1, 40)
    infinite = [
        lambda: belief.sd("mu * sigma"),
        lambda: belief.mean("sigma**3"),
        lambda: sharp.mean("exp(mu + sigma**2 / 2)"),
        lambda: sharp.mean("10**mu"),
        lambda: sharp.predictive(dist.LogNormal(log_mean="mu", log_sd="sigma", noise=0.01)).mean(),
    ]
    for query in infinite:
        with pytest.warns(UndefinedWarning):
            assert not math.isfinite(query())


def test_draws_follow_the_joint_law():
    draws = sb.NormalInverseGamma(40, 4, 3, 5).sample(4000, seed=1)
    assert stats.kstest(draws["mu"] - 2 * draws["sigma"], stats.nct(5, -4, 40, 1.5).cdf).pvalue > 0.01


def test_forgetting_is_exact():
    assert sb.Beta(10, 30).predict(sb.Forget(0.5, dist.Uniform(low=0, high=1)), dt=2).b == approx(8.25)
    discounted = sb.Gamma(10, 30).predict(sb.Forget(0.5, dist.LogFlat()))
    assert (discounted.shape, discounted.rate) == (5, 15)
    toward = {"sigma": dist.ScaledInverseChi(df=3, scale=2), "mu": dist.Normal(mean=35, sd="sigma / sqrt(2)")}
    faded = sb.NormalInverseGamma(40, 10, 3, 12).predict(sb.Forget(0.7, toward))
    mu, sigma = np.meshgrid(np.linspace(10, 70, 500), np.linspace(0.5, 40, 800))

    def log_density(mean, n, scale, df):
        return stats.invgamma.logpdf(sigma**2, df / 2, scale=df * scale**2 / 2) + stats.norm.logpdf(
            mu, mean, sigma / n**0.5
        )

    weights = special.softmax(0.7 * log_density(40, 10, 3, 12) + 0.3 * log_density(35, 2, 2, 3) + np.log(sigma))
    assert faded.kind == "normal-inverse-gamma"
    assert [faded.mean("mu"), faded.mean("sigma")] == approx([(weights * mu).sum(), (weights * sigma).sum()], rel=1e-6)


def test_what_floats_cannot_hold_is_not_passed_off_as_an_answer():
    quiet, discount = dist.Poisson(mean="x").observe([0] * 1200 + [1]), sb.Forget(0.5, dist.LogFlat())
    final = sb.run(sb.Gamma(1, 1), quiet, transition=discount).final
    assert final.mean() == approx(0.5) and math.isnan(final.log_evidence)
    with pytest.raises(sb.DataError, match=r"observation 2.*overflows"):
        sb.run(sb.NormalInverseGamma(0, 1, 1, 1), NORMAL.observe([1, 1e200]))


def test_a_step_with_no_closed_form_hands_over_to_a_grid():
    belief = sb.Gamma(2, 1).update(dist.Poisson(mean="x").observe([3, sb.at_least(2)]))
    evidence = integrate.quad(lambda x: stats.gamma.pdf(x, 2) * stats.poisson.pmf(3, x) * stats.poisson.sf(1, x), 0, 50)
    assert (belief.kind, belief.log_evidence) == ("grid", approx(math.log(evidence[0]), abs=1e-4))
    assert (
        sb.Beta(2, 2).predict(sb.Forget(0.5, dist.Truncated(dist.Normal(mean=0, sd=1), low=0, high=1))).kind == "grid"
    )


@pytest.mark.parametrize("seen", [0, 1, 3, 6])
@pytest.mark.parametrize(
    "priors",
    [
        VAGUE,
        {"sigma": dist.ScaledInverseChi(df=2, scale=3), "mu": dist.Flat()},
        {"sigma": dist.LogFlat(), "mu": dist.Normal(mean=40, sd="0.5 * sigma")},
    ],
)
@pytest.mark.filterwarnings("ignore::seqbayes.errors.AccuracyWarning")  # on the way, the grid is improper too
def test_an_improper_belief_hands_over_without_losing_what_it_saw(priors, seen):
    values = np.r_[SAMPLE, SAMPLE + 0.3]
    belief = sb.prior(priors).update(NORMAL.observe(values[:seen]))
    grid = belief.update(dist.Normal(mean="mu", sd="sigma", noise=1e-9).observe(values[seen:]))
    exact = belief.update(NORMAL.observe(values[seen:]))
    assert (grid.kind, grid.unknowns, grid.warning) == ("grid", tuple(priors), None)
    assert summary(grid) == approx(summary(exact), abs=1e-4, nan_ok=True)


FLEETS = {
    "beta": ({"x": dist.Beta(a="c", b=3)}, dist.Binomial(n=5, p="x"), "x * km < 0.7"),
    "gamma": ({"x": dist.Gamma(shape=2, rate="2 / c")}, dist.Poisson(mean="2 * x"), "1 < x * km < 3"),
    "normal": (
        {"sigma": dist.ScaledInverseChi(df=3, scale="c"), "mu": dist.Normal(mean="c", sd="sigma / 2")},
        NORMAL,
        "mu - km * sigma < 0",
    ),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", FLEETS)
def test_a_fleet_equals_each_key_s_own_loop(kind, compiled, monkeypatch):
    monkeypatch.setattr(kernels.scan, "choose", lambda _: kernels.scan.compiled if compiled else kernels.scan.plain)
    priors, model, condition = FLEETS[kind]
    batch, starts = Planner(priors).batch({"c": np.array([1.0, 2.0, 3.0, 4.0])}, 4), np.array([0, 4, 4, 7, 9])
    covariates = {"c": np.repeat([1.0, 2.0, 3.0, 4.0], np.diff(starts))}
    gaps = np.array([1, 0, 2.5, 1, 1, 1, 1, 0, 3])
    move = Move.read(sb.Forget(0.8, priors), tuple(priors), gaps, covariates)
    steps = Steps(9, (move,), (model.observe([1, 3, None, 0, 2, "<3", 4, 5, 1]), model.observe([None, 2] * 4 + [0])))
    rows, taken = batch.scan(steps, starts, latest=False)
    assert taken.tolist() == [4, 0, 1, 2]
    expected = []
    for key in range(4):
        belief = belief_of(batch[key])
        expected += [belief := after_row(steps, belief, row) for row in range(starts[key], starts[key] + taken[key])]
    for name, column in rows.summaries().items():
        assert column == approx([summary(belief)[name] for belief in expected], rel=1e-12)
    assert summary(batch.scan(steps, starts, latest=True)[0][3]) == summary(rows[6])
    km = np.linspace(1, 2, 7)
    chances = [belief.prob(condition.replace("km", str(k))) for belief, k in zip(expected, km, strict=True)]
    assert rows.prob(parse(condition), {"km": km}) == approx(chances)
    assert rows.law(model, {}).quantile(0.3) == approx([belief.predictive(model).quantile(0.3) for belief in expected])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sb.Beta(0, 1), "more than 0"),
        (lambda: sb.Gamma("k", 1), "dist.Gamma"),
        (lambda: sb.Gamma(1, math.nan), "rate"),
        (lambda: sb.NormalInverseGamma(0, 1, 1, 1, names=("a", "a")), "two names"),
        (lambda: sb.Grid({"x": sb.Beta(1, 1)}), "dist.Beta"),
    ],
)
def test_bad_arguments_are_named(make, words):
    with pytest.raises(sb.ModelError, match=words):
        make()
