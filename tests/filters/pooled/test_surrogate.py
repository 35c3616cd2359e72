"""A fleet's log likelihood, and the polynomial in its place, are held to the negative binomial."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from seqbayes import dist
from seqbayes.filters.nested.conjugate import split_of_keys
from seqbayes.filters.nested.inner import Points
from seqbayes.filters.pooled import thresholds
from seqbayes.filters.pooled.fleet import Fleet, Paths
from seqbayes.filters.pooled.likelihood import Pooled
from seqbayes.filters.pooled.surrogate import Surrogate
from seqbayes.filters.protocol import USUAL
from seqbayes.filters.steps import Steps
from seqbayes.inference.pooling import pool_of, quickened

EXPOSURES = np.random.default_rng(0).choice(np.geomspace(1, 5, 200), 1000)  # so that some keys are alike
COUNTS = np.random.default_rng(1).negative_binomial(2, 2 / (2 + 3 * EXPOSURES))


@pytest.fixture(autouse=True)
def any_fleet_is_large(monkeypatch):
    monkeypatch.setattr(thresholds, "WORTH_A_POLYNOMIAL", 0)


def fleet(mean, shape=2, **shared):
    priors = shared | {"x": dist.Gamma(shape=shape, rate=shape)}
    steps = Steps.of_step(dist.Poisson(mean=f"x * w * {mean}").observe(COUNTS, w=EXPOSURES))
    return Pooled(Fleet(split_of_keys(priors, ("x",)), Paths(steps, np.arange(len(COUNTS) + 1)), {}))


def plain(m, k=2):
    return stats.nbinom.logpmf(COUNTS[:, None], k, k / (k + m * EXPOSURES[:, None])).sum(axis=0)


def test_a_polynomial_is_right_where_the_posterior_is():
    exact = fleet("m", "k", m=dist.LogNormal(log_mean=0, log_sd=2), k=dist.LogNormal(log_mean=0, log_sd=2))
    quick, rng = quickened(exact), np.random.default_rng(2)
    at = {"m": 3 * rng.lognormal(0, 0.06, 200), "k": 2 * rng.lognormal(0, 0.15, 200)}
    true = plain(**at)
    depths, errors = true.max() - true, np.abs(quick.at(Points(at)) - true)
    assert exact.rows < len(COUNTS) and exact.at(Points(at)) == approx(true, abs=1e-8)
    assert isinstance(quick, Surrogate) and errors[depths < 6].max() < 1e-4 and errors[depths < 21].max() < 0.02


def test_two_modes_get_no_polynomial():
    exact = fleet("m * m", m=dist.Normal(mean=1, sd=2))
    assert quickened(exact) is exact


def test_a_polynomial_warns_once_other_data_lead_away_from_it():
    outer = pool_of(fleet("m", m=dist.LogNormal(log_mean=0, log_sd=2)), "grid", USUAL).outer
    assert outer.warning is None
    assert "only approximate" in outer.update(dist.Normal(mean="m", sd=0.01).observe(4)).warning
