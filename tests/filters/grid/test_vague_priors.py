"""Models as they are written in practice: unscaled, uncentred, and with priors that are far too wide."""

import math

import numpy as np
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes import dist

VAGUE, PRECISION = dist.Normal(mean=0, sd=1000), dist.Gamma(shape=0.001, rate=0.001)


def test_a_face_with_no_mass_does_not_make_an_sd_infinite():
    assert sb.Grid({"m": VAGUE, "t": PRECISION}).sd("t") == approx(math.sqrt(1000), rel=1e-4)


def test_data_are_not_impossible_because_a_link_overflows_at_most_of_the_prior():
    y, year = np.array([3, 12, 0, 5, 1, 7, 2, 2, 20, 4]), np.arange(1975.0, 2025, 5)
    counts = dist.NegativeBinomial(mean="exp(a + b * year)", shape="r").observe(y, year=year)
    belief = sb.Grid({"a": VAGUE, "b": VAGUE, "r": dist.Uniform(low=4, high=5)}).update(counts)
    (middle, first), (b, second) = np.linspace(-1, 4, 61, retstep=True), np.linspace(-0.15, 0.15, 61, retstep=True)
    a, (nodes, weights) = middle[:, None] - b * year.mean(), np.polynomial.legendre.leggauss(4)
    r, mean = 4.5 + nodes[:, None] / 2, np.exp(a[..., None] + b[:, None] * year)[:, :, None]
    density = stats.nbinom.pmf(y, r, r / (r + mean)).prod(-1) @ weights / 2
    density *= stats.norm.pdf(a, 0, 1000) * stats.norm.pdf(b, 0, 1000)
    assert belief.log_evidence == approx(math.log(density.sum() * first * second), abs=1e-4)


def test_rounding_in_a_far_truncation_does_not_make_a_mean_infinite():
    y = np.random.default_rng(1).normal(350, 25, 60)
    y = y[y > 335]
    kept = dist.Truncated(dist.Normal(mean="m", sd="1 / sqrt(t)"), low=335)
    belief = sb.Grid({"m": VAGUE, "t": PRECISION}).update(kept.observe(y))
    u, log_t = np.linspace(-7.5, 4, 400)[:, None], np.linspace(-16, -4, 400)
    m, sd = 350 - 8 * np.sinh(u + 4), np.exp(-log_t / 2)
    logs = sum(stats.norm.logpdf(each, m, sd) for each in y) - len(y) * stats.norm.logsf(335, m, sd)
    logs += stats.norm.logpdf(m, 0, 1000) + np.log(np.cosh(u + 4)) + 0.001 * (log_t - np.exp(log_t))
    mean = np.average(m[:, 0], weights=np.exp(logs - logs.max()).sum(axis=1))
    assert belief.mean("m") == approx(mean, abs=1e-4 * belief.sd("m"))
