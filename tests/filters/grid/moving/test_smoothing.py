import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes import dist

READING = dist.Normal(mean="x", sd=1)
WIGGLES = np.sin(np.arange(20.0) ** 2)


@pytest.mark.parametrize(("step_sd", "shift"), [(1e-4, 0), (0.05, 15), (0.5, 0), (0.5, 30), (100, 0)])
def test_a_walk_over_irregular_gaps_matches_the_kalman_smoother(kalman, agrees, step_sd, shift):
    gaps = np.resize([0, 3, 0.01, 1, 20], 20)
    values = np.where(np.arange(20) % 7 == 0, np.nan, WIGGLES + shift * (np.arange(20) > 10))
    walk = sb.RandomWalk(step_sd)
    timeline = sb.run(
        sb.GaussianGrid(0, 2), READING.observe(values), transition=walk, times=np.cumsum(gaps), smooth=True
    )
    agrees(timeline, kalman(0, 4, [(1, 0, step_sd**2 * g, 1, 1, y) for g, y in zip(gaps, values, strict=True)], True))


def test_a_bent_step_matches_a_dense_smoother(dense, agrees):
    x = np.arange(-12, 12, 0.05)
    matrix = stats.norm.pdf(x, (x + np.sin(x))[:, None], 0.4) * 0.05
    truth = dense(x, stats.norm.pdf(x) * 0.05, matrix, stats.norm.pdf(WIGGLES[:, None], x), smooth=True)
    step = dist.Normal(mean="x + sin(x)", sd=0.4)
    agrees(sb.run(sb.GaussianGrid(0, 1), READING.observe(WIGGLES), transition=step, smooth=True), truth)


def test_a_walking_rate_is_smoothed_up_to_its_bound(dense, agrees):
    counts, (nodes, weights) = np.array([0, 1, 0, 0, 2, 0]), np.polynomial.legendre.leggauss(300)
    x, weights = 10 * (nodes + 1), 10 * weights
    matrix, likelihoods = stats.norm.pdf(x, x[:, None], 0.3) * weights, stats.poisson.pmf(counts[:, None], x)
    prior, observed = sb.Grid({"x": dist.Gamma(shape=2, rate=2)}), dist.Poisson(mean="x").observe(counts)
    truth = dense(x, stats.gamma.pdf(x, 2, scale=0.5) * weights, matrix, likelihoods, smooth=True)
    agrees(sb.run(prior, observed, transition=sb.RandomWalk(0.3), smooth=True), truth)


def test_with_nothing_moving_every_row_has_the_final_belief():
    timeline = sb.run(sb.GaussianGrid(0, 1), READING.observe(WIGGLES), smooth=True)
    assert timeline.table["x_mean"].to_numpy() == approx(np.full(20, WIGGLES.sum() / 21), abs=1e-6)


def test_forgetting_cannot_be_smoothed():
    with pytest.raises(sb.ModelError, match="smooth"):
        forget = sb.Forget(0.9, dist.Normal(mean=0, sd=1))
        sb.run(sb.GaussianGrid(0, 1), READING.observe(WIGGLES), transition=forget, smooth=True)


def test_an_event_is_smoothed_over(kalman, agrees, tmp_path):
    (path := tmp_path / "repair.toml").write_text("""
        [belief]
        kind = "grid"
        [prior]
        x = "Normal(mean=0, sd=2)"
        [[predict]]
        x = "RandomWalk(sd=0.2)"
        [[predict]]
        when = "repaired == 1"
        x = "Normal(mean=0.5 * x - 3, sd=0)"
        [[update]]
        value = "y"
        dist = "Normal(mean=x, sd=1)"
    """)
    repaired = np.arange(20) % 8 == 5
    timeline = sb.Scenario.load(path).run(pl.DataFrame({"y": WIGGLES, "repaired": repaired * 1}), smooth=True)
    steps = [((0.5, -3, 0.01) if r else (1, 0, 0.04)) + (1, 1, y) for r, y in zip(repaired, WIGGLES, strict=True)]
    agrees(timeline, kalman(0, 4, steps, smooth=True))
