import math

import numpy as np
import pytest
from inside import summary
from pytest import approx
from scipy import integrate, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.filters.grid.moving import schedule, thresholds
from seqbayes.filters.protocol import Scan
from seqbayes.kernels.line import filter_line

READING = dist.Normal(mean="x", sd=1)
WIGGLES = np.sin(np.arange(40.0) ** 2)


def level(step_sd, values, gaps=None):
    gaps = np.ones(len(values)) if gaps is None else gaps
    return [(1, 0, step_sd**2 * gap, 1, 1, value) for gap, value in zip(gaps, values, strict=True)]


@pytest.mark.parametrize("step_sd", [1e-6, 0.02, 0.5, 30, 1e6])
def test_a_walk_of_any_size_over_irregular_gaps_matches_a_kalman_filter(kalman, agrees, step_sd):
    times = np.cumsum(np.resize([0.01, 3, 0, 1, 20], 40))
    values = np.where(np.arange(40) % 7 == 3, np.nan, WIGGLES + step_sd * np.sqrt(times - times[0]))
    timeline = sb.run(sb.GaussianGrid(0, 2), READING.observe(values), transition=sb.RandomWalk(step_sd), times=times)
    agrees(timeline, kalman(0, 4, level(step_sd, values, np.diff(times, prepend=times[0]))))


@pytest.mark.parametrize(("origin", "unit"), [(0, 1e-9), (1e9, 1), (-3e12, 1e9)])
def test_units_do_not_matter(kalman, agrees, origin, unit):
    values = origin + unit * WIGGLES
    observed = dist.Normal(mean="x", sd=unit).observe(values)
    timeline = sb.run(sb.GaussianGrid(origin, unit), observed, transition=sb.RandomWalk(unit / 4))
    agrees(timeline, kalman(origin, unit**2, [(1, 0, unit**2 / 16, 1, unit**2, value) for value in values]))


@pytest.mark.parametrize("step_sd", [0.02, 0.3, 2])
@pytest.mark.parametrize(
    "surprise", [50.0 * (np.arange(40) == 20), -25.0 * (np.arange(40) >= 20)], ids=["spike", "shift"]
)
def test_an_outlier_or_a_shift_is_followed_exactly(kalman, agrees, step_sd, surprise):
    timeline = sb.run(sb.GaussianGrid(0, 1), READING.observe(WIGGLES + surprise), transition=sb.RandomWalk(step_sd))
    agrees(timeline, kalman(0, 1, level(step_sd, WIGGLES + surprise)))


def test_a_faint_far_mode_takes_over_after_a_shift_under_heavy_tails(dense, agrees):
    values, x = np.r_[WIGGLES, np.tile(WIGGLES, 2) + 25], np.arange(-12, 40, 0.06)
    matrix, likelihoods = stats.norm.pdf(x, x[:, None], 0.12) * 0.06, stats.t.pdf(values[:, None], 4, x)
    observed = dist.StudentT(df=4, loc="x", scale=1).observe(values)
    timeline = sb.run(sb.GaussianGrid(0, 1), observed, transition=sb.RandomWalk(0.12))
    agrees(timeline, dense(x, stats.norm.pdf(x) * 0.06, matrix, likelihoods))


@pytest.mark.parametrize("step_sd", [0.2, 0.39])
def test_a_narrow_mode_far_out_in_the_prior_is_resolved_by_the_time_it_takes_over(dense, agrees, step_sd):
    values, x = 1.5 * WIGGLES[:12] - 53.5, np.arange(-80, 45, 0.1)
    matrix, likelihoods = stats.norm.pdf(x, x[:, None], step_sd) * 0.1, stats.t.pdf(values[:, None], 3.4, x)
    observed = dist.StudentT(df=3.4, loc="x", scale=1).observe(values)
    timeline = sb.run(sb.GaussianGrid(0, 5.5), observed, transition=sb.RandomWalk(step_sd))
    agrees(timeline, dense(x, stats.norm.pdf(x, 0, 5.5) * 0.1, matrix, likelihoods))


def test_an_outlier_past_all_reach_is_loud_from_then_on():
    observed = dist.Poisson(mean="exp(x)").observe([3, 2, 4, 3, 10**9, 3, 2])
    with pytest.warns(sb.AccuracyWarning, match="Particle"):
        timeline = sb.run(sb.GaussianGrid(1, 0.1), observed, transition=sb.RandomWalk(0.01))
    assert timeline.table["warning"].is_null().to_list() == [True] * 4 + [False] * 3


def test_a_grid_at_its_cap_says_so(monkeypatch):
    monkeypatch.setattr(thresholds, "MOST_CELLS", (10_000,) * 3)
    with pytest.warns(sb.AccuracyWarning, match="cap"):
        sb.Grid({"x": dist.Uniform(low=0, high=1)}).predict(sb.RandomWalk(1e-3))


@pytest.mark.parametrize("step_sd", [0.003, 0.1, 5])
def test_a_walk_takes_a_bounded_unknown_out_of_its_bounds(step_sd):
    belief = sb.Beta(1, 1).predict(sb.RandomWalk(step_sd))
    outside = integrate.quad(lambda x: stats.norm.cdf(-x / step_sd), 0, 1, points=[min(step_sd, 0.5)])[0]
    assert (belief.mean(), belief.sd()) == approx((0.5, math.sqrt(1 / 12 + step_sd**2)), rel=1e-5)
    assert belief.prob("x < 0") == approx(outside, abs=1e-4)


def test_a_walking_rate_is_cut_off_at_zero_by_its_counts(dense, agrees):
    counts = np.array([0, 1, 0, 0, 2, 0, 0, 0, 1, 0])
    nodes, weights = np.polynomial.legendre.leggauss(300)
    x, weights = 10 * (nodes + 1), 10 * weights
    matrix = stats.norm.pdf(x, x[:, None], 0.3) * weights
    timeline = sb.run(sb.Gamma(2, 2), dist.Poisson(mean="x").observe(counts), transition=sb.RandomWalk(0.3))
    agrees(
        timeline, dense(x, stats.gamma.pdf(x, 2, scale=0.5) * weights, matrix, stats.poisson.pmf(counts[:, None], x))
    )


def test_a_kalman_filter_hands_over_at_a_censored_reading(dense):
    values, x = [0.3, sb.below(-1), 0.5, sb.above(2), 1.0], np.arange(-12, 12, 0.05)
    likelihoods = [stats.norm.pdf(0.3, x), stats.norm.cdf(-1, x), stats.norm.pdf(0.5, x), stats.norm.sf(2, x)]
    matrix = stats.norm.pdf(x, x[:, None], 0.4) * 0.05
    evidences, means, _ = dense(x, stats.norm.pdf(x) * 0.05, matrix, [*likelihoods, stats.norm.pdf(1, x)])
    final = sb.run(sb.Gaussian(mean=0, sd=1), READING.observe(values), transition=sb.RandomWalk(0.4)).final
    assert (final.log_evidence, final.mean()) == approx((evidences[-1], means[-1, 0]), abs=1e-6)


def test_a_flat_prior_stays_flat_until_the_first_reading(kalman):
    timeline = sb.run(sb.Grid({"x": dist.Flat()}), READING.observe(WIGGLES), transition=sb.RandomWalk(0.5))
    _, means, sds = kalman(WIGGLES[0], 1, level(0.5, WIGGLES[1:]))
    assert (timeline.final.mean(), timeline.final.sd()) == approx((means[-1, 0], sds[-1, 0]), abs=1e-6)


def test_a_likelihood_may_be_undefined_only_where_there_is_no_mass():
    rooted = dist.Normal(mean="sqrt(x)", sd=0.1)
    assert sb.GaussianGrid(9, 1).predict(sb.RandomWalk(0.3)).update(rooted.observe(3.0)).mean() == approx(9, abs=0.1)
    with pytest.raises(sb.ModelError, match="sqrt"):
        sb.GaussianGrid(1, 1).predict(sb.RandomWalk(0.3)).update(rooted.observe(1.0))


def test_an_impossible_reading_is_refused():
    belief = sb.Gamma(2, 1).predict(sb.Jump(0.1, dist.Gamma(shape=2, rate=1)))
    with pytest.raises(sb.ImpossibleObservationError):
        belief.update(dist.Uniform(low=0, high="x").observe(-1.0))


@pytest.mark.parametrize(
    "transition",
    [
        sb.RandomWalk(0.1),
        sb.RandomWalk(0.002),
        dist.Normal(mean="0.9 * x", sd=0.3),
        sb.Jump(0.02, dist.Normal(mean=1, sd=1)),
    ],
    ids=repr,
)
def test_a_series_at_once_equals_row_by_row_with_a_save_between(transition, monkeypatch):
    monkeypatch.setattr(thresholds, "CHECKPOINT_STEPS", 61)
    counts = np.random.default_rng(1).poisson(np.exp(1 + np.sin(np.arange(150) / 30))).astype(float)
    counts[::11], counts[100] = np.nan, 60
    model, belief, rows = dist.Poisson(mean="exp(x)"), sb.GaussianGrid(1, 1), []
    table = sb.run(belief, model.observe(counts), transition=transition).table
    for row, count in enumerate(counts):
        belief = belief.predict(transition).update(model.observe(count))
        belief = sb.loads(sb.dumps(belief)) if row % 37 == 0 else belief
        rows.append(list(summary(belief).values()))
    assert table.select("x_mean", "x_sd", "log_evidence", "error").to_numpy() == approx(np.array(rows), 1e-9, 1e-12)


@pytest.mark.parametrize("few", [0, 128])
def test_readings_and_gaps_that_repeat_match_a_kalman_filter_across_windows(kalman, agrees, monkeypatch, few):
    monkeypatch.setattr(schedule, "_WINDOW", 70)
    monkeypatch.setattr(schedule, "_FEW", few)
    values, gaps = np.round(np.resize(WIGGLES, 300) + np.arange(300) / 20), np.r_[0, np.resize([1, 2, 1, 3], 299)]
    timeline = sb.run(
        sb.GaussianGrid(0, 2), READING.observe(values), transition=sb.RandomWalk(0.3), times=gaps.cumsum()
    )
    agrees(timeline, kalman(0, 4, level(0.3, values, gaps)))


def test_an_impossible_row_does_not_slow_the_rows_before_it(monkeypatch):
    alone, of_row = [], Scan.of_row
    monkeypatch.setattr(Scan, "of_row", lambda *given: alone.append(given[-1]) or of_row(*given))
    counts = dist.Binomial(n=5, p="logistic(x)").observe([2, 3] * 500 + [6])
    with pytest.raises(sb.ImpossibleObservationError) as raised:
        sb.run(sb.GaussianGrid(0, 1), counts, transition=sb.RandomWalk(0.2))
    assert raised.value.row == 1000 and len(alone) < 250


def test_the_compiled_loop_equals_the_plain_one(monkeypatch):
    rng = np.random.default_rng(2)
    observed, times = READING.observe(np.cumsum(rng.normal(0, 0.5, 300))), np.cumsum(rng.integers(0, 4, 300))
    tables = []
    for way in filter_line.plain, filter_line.compiled:
        monkeypatch.setattr(filter_line, "choose", lambda seconds, way=way: way)
        timeline = sb.run(sb.GaussianGrid(0, 1), observed, transition=sb.RandomWalk(0.4), times=times)
        tables.append(timeline.table.select("x_mean", "x_sd", "log_evidence", "error").to_numpy())
    assert tables[1] == approx(tables[0], 1e-9, 1e-12)


def test_memory_does_not_grow_with_the_steps():
    def stored(steps):
        observed = READING.observe(np.random.default_rng(0).normal(size=steps))
        return len(sb.dumps(sb.run(sb.GaussianGrid(0, 1), observed, transition=sb.RandomWalk(0.3)).final))

    assert stored(10_000) < 1.5 * stored(1000) < 200_000
