"""Curved contours over skewed unknowns, by the quick way of snapshots and by the general one."""

import numpy as np
import pytest
from pytest import approx
from scipy import integrate, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.marginals.snapshots.lattice import LatticeMarginals

TAILS = 10.0 ** -np.arange(2, 8.5, 1.5)
LEVELS = np.r_[1e-4, 0.01, 0.16, 0.5, 0.84, 0.99, 1 - 1e-4]


@pytest.fixture(params=["quick first", "general"], autouse=True)
def by_each_way(request, monkeypatch):
    if request.param == "general":
        monkeypatch.setattr(LatticeMarginals, "_ways", lambda _: iter(()))


@pytest.mark.parametrize(("first", "second"), [(0.5, 2), (1, 3), (6.85, 1), (19, 4.4)])
@pytest.mark.parametrize("quantity", ["a + b", "a / (a + b)"])
def test_the_sum_and_the_share_of_two_gammas(first, second, quantity):
    marginal = sb.Grid({"a": dist.Gamma(shape=first, rate=1), "b": dist.Gamma(shape=second, rate=1)}).marginal(quantity)
    law = stats.gamma(first + second) if quantity == "a + b" else stats.beta(first, second)
    assert marginal.quantile(LEVELS) == approx(law.ppf(LEVELS), abs=2e-3 * law.std())
    assert marginal.cdf(law.ppf(LEVELS)) == approx(LEVELS, abs=1e-3)
    assert marginal.cdf(law.ppf(TAILS[:4])) == approx(TAILS[:4], rel=0.02)
    assert 1 - marginal.cdf(law.isf(TAILS)) == approx(TAILS, rel=0.02)


def test_a_contour_that_bends_within_a_cell():
    a, b = stats.lognorm(0.6), stats.gumbel_r()
    belief = sb.Grid({"a": dist.LogNormal(log_mean=0, log_sd=0.6), "b": dist.Gumbel(loc=0, scale=1)})
    for limit in 0.5, 0.75, 1.05, 1.4, 3:
        exact = integrate.quad(lambda x: a.pdf(x) * b.cdf(np.cbrt(limit - x)), 0, 60, points=[limit])[0]  # noqa: B023
        assert belief.prob(f"a + b * b * b < {limit}") == approx(exact, abs=1e-3)


def test_an_event_that_lies_between_two_lines():
    belief = sb.Grid({"a": dist.HalfNormal(sd=1.25), "b": dist.Normal(mean=0.38, sd=0.87)})
    limit, reach = 4e-5, np.sqrt(4e-4)

    def given(b):
        return stats.norm.pdf(b, 0.38, 0.87) * stats.halfnorm.cdf(limit - 0.1 * b * b, scale=1.25)

    assert belief.prob(f"a + 0.1 * b * b < {limit}") == approx(integrate.quad(given, -reach, reach)[0], rel=0.02)


def test_a_sharp_prediction_that_dips_between_two_cells(play):
    text = """
    prior = { x = "Normal(mean=0, sd=1)" }
    update = [{ value = "y", dist = "Normal(mean=x, sd=1)" }]
    report = { p = "prob(Normal(mean=abs(x - 0.3), sd=1e-4) < 0.01)" }
    belief = { kind = "grid" }
    """
    law = stats.norm(0, 0.5**0.5)
    assert play(text, "y\n0")["p"][0] == approx(law.cdf(0.31) - law.cdf(0.29), rel=1e-3)
