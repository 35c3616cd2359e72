"""A ridge that is straight in bounded unknowns is followed right up to its ends."""

import math

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.numerics.lattice import Transform


@pytest.mark.parametrize("ends", [(0.0, math.inf), (-math.inf, 0.0), (1.0, 9.0), (0.0, 0.4)])
def test_a_softplus_transform_has_its_inverse_and_its_slope(ends):
    transform, u = Transform("x", *ends, softness=0.5), np.linspace(-12, 12, 25)
    assert transform.coordinate(transform.value(u)) == approx(u, abs=1e-8)
    slopes = (transform.value(u + 1e-4) - transform.value(u - 1e-4)) / 2e-4
    assert np.exp(transform.log_stretch(u)) == approx(slopes, rel=1e-5)


def test_a_sum_of_two_uniforms_known_to_a_part_in_two_thousand():
    each, total, sd = dist.Uniform(low=0, high=40), 30, 0.02
    belief = sb.Grid({"a": each, "b": each}).update(dist.Normal(mean="a + b", sd=sd).observe(total))
    # The sum's prior density is s / 1600, and given the sum, either part is uniform below it.
    mean, square = total + sd**2 / total, total**2 + 3 * sd**2
    spread = math.sqrt(square / 3 - mean**2 / 4)
    assert belief.log_evidence == approx(math.log(total / 1600), abs=1e-5)
    assert (belief.mean("b"), belief.sd("b")) == approx((mean / 2, spread), abs=1e-5 * spread)
    assert belief.sd("a + b") == approx(sd, rel=1e-4)
    assert belief.marginal("a").quantile(0.9) == approx(27, abs=2e-3 * spread)
    assert belief.prob("b < 3") == approx(0.1, abs=1e-3)
    assert sb.loads(sb.dumps(belief)).mean("a") == belief.mean("a")


def test_two_rates_of_which_only_the_total_is_counted():
    priors = {"a": dist.Gamma(shape=2, rate=1), "b": dist.Gamma(shape=0.7, rate=1)}
    belief = sb.Grid(priors).update(dist.Poisson(mean="1e5 * (a + b)").observe(300_000))
    # The total is a gamma, and the share of it that is a's is an independent beta.
    total, share = stats.gamma(300_002.7, scale=1 / 100_001), stats.beta(2, 0.7)
    mean = total.mean() * share.mean()
    sd = math.sqrt(total.moment(2) * share.moment(2) - mean**2)
    assert belief.log_evidence == approx(stats.nbinom.logpmf(300_000, 2.7, 1 / 100_001), abs=1e-4)
    assert (belief.mean("a"), belief.sd("a")) == approx((mean, sd), abs=1e-4 * sd)


def test_where_a_link_overflows_is_not_taken_for_a_bound():
    """A covariate far from zero, under vague priors: the edge slopes along the ridge."""
    y, c = np.array([3, 12, 0, 5, 1, 7, 2, 2, 20, 4]), np.arange(2000.0, 3000, 100)
    counts = dist.NegativeBinomial(mean="exp(a + b * c)", shape=2).observe(y, c=c)
    belief = sb.Grid(dict.fromkeys("ab", dist.Normal(mean=0, sd=30))).update(counts)
    (middle, first), (b, second) = np.linspace(-2, 6, 201, retstep=True), np.linspace(-0.01, 0.01, 201, retstep=True)
    a = middle[:, None] - b * c.mean()
    rows = stats.nbinom.pmf(y, 2, 2 / (2 + np.exp(a[..., None] + b[:, None] * c)))
    density = rows.prod(-1) * stats.norm.pdf(a, 0, 30) * stats.norm.pdf(b, 0, 30)
    assert belief.log_evidence == approx(math.log(density.sum() * first * second), abs=1e-4)
    assert belief.mean("a") == approx(np.average(a, weights=density), abs=1e-4 * belief.sd("a"))
