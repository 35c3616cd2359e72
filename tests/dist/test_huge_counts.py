"""Densities, tails, quantiles and evidence where log-gammas would cancel."""

import math

import numpy as np
import pytest
from pytest import approx
from scipy import integrate, stats

import seqbayes as sb
from seqbayes import dist

SCORES = np.array([-6.0, -1.0, 0.0, 2.0, 6.0])


@pytest.mark.parametrize(
    "family",
    [
        dist.Binomial(n=1e18, p=0.3),
        dist.Poisson(mean=1e17),
        dist.NegativeBinomial(mean=1e17, shape=3e17),
        dist.Beta(a=1e17, b=3e17),
        dist.Gamma(shape=1e17, rate=3),
        dist.ScaledInverseChi(df=1e17, scale=2),
    ],
    ids=str,
)
def test_a_huge_count_is_normal(family):
    law = family.law()
    mean, sd = law.mode(), law.sd()
    y = mean + SCORES * sd
    assert law.log_pdf(y) == approx(stats.norm.logpdf(y, mean, sd), abs=1e-5)
    assert law.log_cdf(y) == approx(stats.norm.logcdf(SCORES), abs=1e-5)
    assert law.log_sf(y) == approx(stats.norm.logsf(SCORES), abs=1e-5)
    assert (law.quantile(stats.norm.cdf(SCORES)) - mean) / sd == approx(SCORES, abs=1e-5)
    assert np.std(law.sample(np.random.default_rng(0), 500)) == approx(sd, rel=0.15)


@pytest.mark.parametrize(
    "family", [dist.Gamma(shape=1e5, rate=1), dist.Gamma(shape=1e8, rate=1), dist.Beta(a=2e5, b=1e7)], ids=str
)
@pytest.mark.parametrize("score", [-20, -4.6, -0.01, 0.5])
def test_a_large_shape_has_the_tail_of_its_density(family, score):
    law = family.law()
    y = law.mean() + score * law.sd()
    area = integrate.quad(lambda z: np.exp(law.log_pdf(y - z * law.sd()) - law.log_pdf(y)), 0, 12)[0] * law.sd()
    assert law.log_cdf(y) == approx(law.log_pdf(y) + math.log(area), abs=1e-7)


def test_few_events_in_very_many_trials_are_a_gamma():
    levels = [1e-9, 0.05, 0.99]
    assert sb.Beta(1000, 1e12).marginal().quantile(levels) * 1e12 == approx(stats.gamma(1000).ppf(levels))
    assert dist.Binomial(n=1e18, p=1e-15).law().log_cdf(0.0) == approx(-1000)


def test_a_truncated_count_may_be_huge():
    law = dist.Truncated(dist.Poisson(mean=1e18), low=1).law()
    assert (law.mean(), law.sd()) == approx((1e18, 1e9))


@pytest.mark.parametrize("absorb", [sb.Belief.update, lambda belief, seen: sb.run(belief, seen).final])
def test_conjugate_evidence_of_huge_counts(absorb):
    n = 1e16  # the first row is flat or exponential; the second is then normal about the first, with twice the variance
    trials = dist.Binomial(n=n, p="x").observe([0.3 * n, 0.3 * n + 1e8])
    second = stats.norm.logpdf(1e8, 0, math.sqrt(2 * 0.21 * n))
    assert absorb(sb.Beta(1, 1), trials).log_evidence == approx(-math.log(n) + second, abs=1e-6)
    events = dist.Poisson(mean=f"x * {n}").observe([n, n + 1e8])
    second = stats.norm.logpdf(1e8, 0, math.sqrt(2 * n))
    assert absorb(sb.Gamma(1, 1), events).log_evidence == approx(-math.log(n) - 1 + second, abs=1e-6)


@pytest.mark.parametrize("absorb", [sb.Belief.update, lambda belief, seen: sb.run(belief, seen).final])
def test_lives_of_no_length_have_their_evidence(absorb):
    lives = dist.Exponential(rate="3 * x").observe([0, 0])
    assert absorb(sb.Gamma(2, 5), lives).log_evidence == approx(math.log(9 * stats.gamma(2, scale=0.2).moment(2)))


@pytest.mark.parametrize("kind", [sb.Grid, sb.Particle])
def test_too_many_copies_of_a_row_need_a_closed_form(kind):
    rows = dist.Poisson(mean="x").observe([2]).counting(np.array([1e18]))
    assert sb.Gamma(1, 1).update(rows).sd() == approx(math.sqrt(2e-18))
    with pytest.raises(sb.DataError, match="total"):
        kind({"x": dist.Gamma(shape=1, rate=1)}).update(rows)
