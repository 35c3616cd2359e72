import math

import attrs
import numpy as np
import pytest
from pytest import approx
from scipy import special, stats

import seqbayes as sb
from seqbayes import dist

VALUES = np.array([0.3, -0.8, 1.1, 0.4, -0.2, 0.9, 14.0])  # the last is an outlier with great influence
TAME = VALUES[:-1]
READING = dist.Normal(mean="x", sd=1)
SAMPLE = dist.Normal(mean="mu", sd="sigma")
WIDE = {"x": dist.Normal(mean=0, sd=30)}


def refitted(prior, observed):
    """Leave-one-out by its definition."""
    rows = np.arange(len(observed))
    whole = prior.update(observed).log_evidence
    return -2 * sum(whole - prior.update(observed.take(np.delete(rows, row))).log_evidence for row in rows)


def by_quadrature(places, log_prior, logs, log_likelihood_at):
    weights = special.softmax(log_prior + logs.sum(axis=0))
    mean = logs @ weights
    waic = -2 * np.sum(np.log(np.exp(logs) @ weights) - (logs - mean[:, None]) ** 2 @ weights)
    return 2 * log_likelihood_at(places @ weights) - 4 * mean.sum(), waic


@pytest.mark.parametrize(("make", "tolerance"), [(sb.prior, 1e-8), (sb.Grid, 1e-3), (sb.Particle, 1.5)])
def test_a_normal_mean_on_any_belief(make, tolerance):
    values, x = np.r_[TAME, 5], np.linspace(-6, 8, 2001)
    observed = READING.observe(values)
    scores = sb.criteria(make(WIDE).update(observed), observed)
    logs = stats.norm.logpdf(values[:, None], x)
    dic, waic = by_quadrature(x, stats.norm.logpdf(x, 0, 30), logs, lambda m: stats.norm.logpdf(values, m).sum())
    assert attrs.astuple(scores) == approx((dic, waic, refitted(sb.prior(WIDE), observed)), abs=tolerance)


def test_a_rate_with_exposure():
    counts, km, x = np.array([0, 3, 1, 40]), np.array([1, 2, 0.5, 4]), np.linspace(0.5, 15, 3001)
    observed = dist.Poisson(mean="x * km").observe(counts, km=km)
    logs = stats.poisson.logpmf(counts[:, None], np.outer(km, x))
    dic, waic = by_quadrature(x, stats.gamma.logpdf(x, 2), logs, lambda m: stats.poisson.logpmf(counts, m * km).sum())
    scores = sb.criteria(sb.Gamma(2, 1).update(observed), observed)
    assert attrs.astuple(scores) == approx((dic, waic, refitted(sb.Gamma(2, 1), observed)), abs=1e-3)


@pytest.mark.parametrize(
    ("prior", "observed"),
    [
        (sb.Beta(1, 1), dist.Binomial(n=1_500_020, p="x").observe([20])),
        (sb.NormalInverseGamma(0, 1, 1, 3), SAMPLE.observe(VALUES)),
        (sb.Grid(WIDE), READING.observe([*VALUES, "<-1"])),
        (sb.Grid(WIDE), dist.Normal(mean="abs(x) if folded else x", sd=1).observe([20, 21, 19], folded=[1, 1, 0])),
        (sb.Categorical({0: 0.2, 1: 0.5, 2: 0.3}), READING.observe(TAME)),
        (sb.Mixture({"near": sb.Gaussian(0, 0.1), "far": sb.Gaussian(0, 5)}), READING.observe(VALUES)),
    ],
)
def test_leave_one_out_equals_refitting_however_influential_a_row(prior, observed):
    assert sb.criteria(prior.update(observed), observed).loo == approx(refitted(prior, observed), abs=1e-3)


def test_leave_one_out_under_vague_priors():
    def density(row):
        rest = np.delete(VALUES, row)
        return stats.t.logpdf(VALUES[row], 5, rest.mean(), rest.std(ddof=1) * math.sqrt(7 / 6))

    vague, observed = sb.prior({"mu": dist.Flat(), "sigma": dist.LogFlat()}), SAMPLE.observe(VALUES)
    assert sb.criteria(vague.update(observed), observed).loo == approx(-2 * sum(map(density, range(7))), abs=1e-3)
    with pytest.warns(sb.AccuracyWarning, match="loo"):
        sb.criteria(vague.update(SAMPLE.observe([1, 2])), SAMPLE.observe([1, 2]))


def test_counts_blanks_and_lists_mean_their_rows():
    plain, few = READING.observe([1, 1, 1, 2]), READING.observe([1, None, 2])
    counted = attrs.evolve(few, observations=attrs.evolve(few.observations, counts=np.array([3.0, 5.0, 1.0])))
    for posterior in sb.prior(WIDE).update(plain), sb.Grid(WIDE).update(plain):
        expected = attrs.astuple(sb.criteria(posterior, plain))
        for observed in counted, [READING.observe(1), READING.observe([1, 1, 2])]:
            assert attrs.astuple(sb.criteria(posterior, observed)) == approx(expected)


def test_what_cannot_be_scored_is_loud():
    observed = dist.Uniform(low=0, high="x").observe([1, 4])
    with pytest.warns(sb.AccuracyWarning, match="loo"):
        sb.criteria(sb.Gamma(2, 1).update(observed), observed)
    signal = [{"ok": 0.2, "bad": 0.7}]
    with pytest.warns(sb.AccuracyWarning, match="DIC is undefined"):
        scores = sb.criteria(sb.Categorical({"ok": 0.5, "bad": 0.5}).update(signal), signal)
    assert math.isnan(scores.dic) and scores.loo == approx(-2 * math.log(0.45))
    observed = READING.observe(TAME)
    with pytest.raises(sb.ModelError, match="posterior"):
        sb.criteria(sb.Grid(WIDE), observed)
    with pytest.raises(sb.ModelError, match="stay still"):
        sb.criteria(sb.Grid(WIDE).update(observed).predict(sb.RandomWalk(1)), observed)
