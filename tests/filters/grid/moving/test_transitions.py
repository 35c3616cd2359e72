import math

import numpy as np
import pytest
from inside import summary
from pytest import approx
from scipy import special, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.filters.grid.moving import quadrature

READING = dist.Normal(mean="x", sd=1)
WIGGLES = np.sin(np.arange(12.0) ** 2)
PAIR = {"x": dist.Normal(mean=0, sd=2), "v": dist.Normal(mean=1, sd=1)}


@pytest.mark.parametrize(
    ("slope", "offset", "sd"), [(0.9, 0.3, 0.4), (-0.7, 0, 0.01), (1.1, -2, 0), (0, 1, 2), (1, 1e4, 0.1)]
)
def test_a_linear_next_state_matches_a_kalman_filter(kalman, agrees, slope, offset, sd):
    values = WIGGLES + offset * np.arange(1, 13) * (slope == 1)
    timeline = sb.run(
        sb.GaussianGrid(0, 1), READING.observe(values), transition=dist.Normal(mean=f"{slope} * x + {offset}", sd=sd)
    )
    agrees(timeline, kalman(0, 1, [(slope, offset, sd**2, 1, 1, value) for value in values]))


STEPS = {
    "bent mean": (dist.Normal(mean="x + sin(x)", sd=0.4), lambda y, x: stats.norm.pdf(y, x + np.sin(x), 0.4)),
    "folded mean": (dist.Normal(mean="cos(x)", sd=0.2), lambda y, x: stats.norm.pdf(y, np.cos(x), 0.2)),
    "growing sd": (dist.Normal(mean="x", sd="0.3 + 0.02 * x**2"), lambda y, x: stats.norm.pdf(y, x, 0.3 + 0.02 * x**2)),
    "heavy tails": (dist.StudentT(df=4, loc="x", scale=0.3), lambda y, x: stats.t.pdf(y, 4, x, 0.3)),
    "skew": (dist.Gumbel(loc="0.8 * x", scale=0.3), lambda y, x: stats.gumbel_r.pdf(y, 0.8 * x, 0.3)),
}


@pytest.mark.parametrize("name", STEPS)
def test_any_next_state_distribution_matches_a_dense_filter(dense, agrees, name):
    (step, density), x = STEPS[name], np.arange(-14, 14, 0.04)
    truth = dense(x, stats.norm.pdf(x) * 0.04, density(x, x[:, None]) * 0.04, stats.norm.pdf(WIGGLES[:, None], x))
    agrees(sb.run(sb.GaussianGrid(0, 1), READING.observe(WIGGLES), transition=step), truth)


POSITIVE = {"x": dist.LogNormal(mean=3, sd=1)}
FOLDING = dist.LogNormal(mean="0.9 * x", sd=0.5)
CENSORED = [1.2, 0.4, sb.above(1), 2.5, 1.7, 2.1, 0.9]


def test_a_step_that_large_noise_folds_matches_a_dense_filter(dense, agrees):
    t = np.arange(-60, 80, 0.1)  # the points are even in the bulk, and geometric in both tails
    x, widths = np.logaddexp(0, t) + np.exp(t / 2 - 20), 0.1 * (special.expit(t) + np.exp(t / 2 - 20) / 2)

    def chances(mean, sd):
        variance = np.log1p((sd / mean) ** 2)
        return stats.norm.pdf(np.log(x), np.log(mean) - variance / 2, np.sqrt(variance)) * widths / x

    likelihoods = [stats.norm.pdf(y, x) if isinstance(y, float) else stats.norm.sf(1, x) for y in CENSORED]
    truth = dense(x, chances(3, 1), chances(0.9 * x[:, None], 0.5), likelihoods)
    agrees(sb.run(sb.Grid(POSITIVE), READING.observe(CENSORED), transition=FOLDING), truth)


@pytest.mark.slow
def test_a_state_that_sinks_past_the_smallest_float_is_loud():
    with pytest.warns(sb.AccuracyWarning, match="cap"):
        table = sb.run(sb.Grid(POSITIVE), READING.observe((CENSORED * 2)[:11]), transition=FOLDING).table
    # From a bootstrap filter on log x, with a million particles.
    assert (table["x_mean"][-1], table["log_evidence"][-1]) == approx((1.593, -14.779), abs=5e-3)


def test_a_flat_stretch_of_a_map_makes_no_infinite_mass():
    with np.errstate(all="ignore"):
        moved = quadrature.pushed(np.zeros(40), np.maximum(np.arange(40.0) - 20, 0), 20)
    assert moved.max() == approx(0, abs=1)


@pytest.mark.parametrize("log_sd", [0, 1e-4, 0.02, 0.5])
def test_a_positive_unknown_takes_steps_of_any_size_on_the_log_scale(log_sd):
    belief = sb.Grid({"x": dist.LogNormal(log_mean=0, log_sd=0.5)})
    for _ in range(5):
        belief = belief.predict(dist.LogNormal(log_mean="0.9 * log(x) + 1", log_sd=log_sd))
    variance = 0.25 * 0.81**5 + log_sd**2 * (1 - 0.81**5) / 0.19
    exact = stats.lognorm(variance**0.5, scale=math.exp(10 * (1 - 0.9**5)))
    assert (belief.mean(), belief.sd()) == approx((exact.mean(), exact.std()), rel=1e-5)


@pytest.mark.parametrize(
    ("prior", "step", "mean", "variance"),
    [
        (dist.Gamma(shape=3, rate=1), dist.Normal(mean="0.5 * x + 1", sd=0), 2.5, 0.75),
        (dist.Uniform(low=0, high=1), dist.Normal(mean="1 - x**2", sd=0), 2 / 3, 4 / 45),
        (
            dist.Normal(mean=0, sd=0.5),
            dist.Normal(mean="exp(x)", sd=0),
            math.exp(0.125),
            math.exp(0.5) - math.exp(0.25),
        ),
        (dist.Normal(mean=0, sd=1), dist.Uniform(low="x - 1", high="x + 2"), 0.5, 1.75),
        (dist.Normal(mean=0, sd=1), dist.Uniform(low="x", high="x + 0.001"), 0.0005, 1),
        (dist.Gamma(shape=3, rate=1), dist.Uniform(low=0, high="x"), 1.5, 1.75),
        (dist.Gamma(shape=3, rate=1), dist.Gamma(shape=50, rate="50 / x"), 3, 3 + 12 / 50),
        (dist.Gamma(shape=30, rate=1), dist.Normal(mean="x", sd=1e-4), 30, 30),
        (dist.Gamma(shape=30, rate=1), dist.Normal(mean="x", sd="0.1 * x"), 30, 30 + 9.3),
        (dist.Beta(a=4, b=4), dist.Beta(a="40 * x", b="40 * (1 - x)"), 0.5, 1 / 36 + 2 / 9 / 41),
        (dist.Normal(mean=5, sd=0.5), dist.Truncated(dist.Normal(mean="x", sd=0.01), low=0), 5, 0.2501),
        (dist.Normal(mean=0, sd=1), dist.Exponential(rate=2), 0.5, 0.25),
    ],
    ids=str,
)
def test_one_step_has_the_exact_moments_whatever_the_bounds(prior, step, mean, variance):
    belief = sb.Grid({"x": prior}).predict(step)
    assert (belief.mean(), belief.sd()) == approx((mean, variance**0.5), abs=1e-4 * variance**0.5)


@pytest.mark.parametrize(
    ("matrix", "cov"),
    [
        ([[1, 1], [0, 1]], [[0.1, 0], [0, 0.01]]),
        ([[1, 1], [0, 1]], [[0.25, 0.5], [0.5, 1]]),
        ([[1, 0.5], [0, 0.9]], [[0, 0], [0, 0]]),
        ([[0.8, -0.6], [0.6, 0.8]], [[0.2, 0.05], [0.05, 0.1]]),
        ([[0.5, 0.3], [1, 0]], [[0.5, 0], [0, 0]]),
        ([[0, -1], [1, 0]], [[0.1, 0], [0, 0.1]]),
        ([[0.5, 0.5], [0.5, 0.5]], [[0.5, 0], [0, 0.5]]),
    ],
    ids=["trend", "one shock", "no noise", "rotation", "lag", "quarter turn", "singular"],
)
def test_linear_matches_a_kalman_filter_and_smoother(kalman, agrees, matrix, cov):
    steps = [(matrix, 0, np.array(cov), [1, 0], 1, value) for value in WIGGLES[:5]]
    timeline = sb.run(sb.Grid(PAIR), READING.observe(WIGGLES[:5]), transition=sb.Linear(matrix, cov), smooth=True)
    agrees(timeline, kalman([0, 1], np.diag([4, 1]), steps, smooth=True), "xv")


def test_every_move_reads_the_old_state(kalman, agrees):
    step = {"v": sb.RandomWalk(0.2), "x": dist.Normal(mean="x + v * dt", sd=0)}
    steps = [([[1, 1], [0, 1]], 0, np.diag([0, 0.04]), [1, 0], 1, value) for value in WIGGLES]
    agrees(
        sb.run(sb.Grid(PAIR), READING.observe(WIGGLES), transition=step), kalman([0, 1], np.diag([4, 1]), steps), "xv"
    )


def test_unknowns_may_read_each_other_through_any_function():
    belief = sb.Grid(PAIR).predict({"x": dist.Normal(mean="v**2 / 4", sd=0.5), "v": dist.Normal(mean="sin(x)", sd=0.5)})
    assert (belief.mean("x"), belief.sd("x")) == approx((0.5, math.sqrt(0.25 + 6 / 16)), abs=5e-5)
    assert (belief.mean("v"), belief.sd("v")) == approx((0, math.sqrt(0.25 + (1 - math.exp(-8)) / 2)), abs=5e-5)


def test_three_unknowns_move_together(kalman, agrees):
    priors = PAIR | {"b": dist.Normal(mean=0, sd=0.5)}
    step = {"x": dist.Normal(mean="x + v", sd=1), "v": sb.RandomWalk(0.5)}
    timeline = sb.run(sb.Grid(priors), dist.Normal(mean="x + b", sd=1).observe(WIGGLES[:3]), transition=step)
    steps = [([[1, 1, 0], [0, 1, 0], [0, 0, 1]], 0, np.diag([1, 0.25, 0]), [1, 0, 1], 1, y) for y in WIGGLES[:3]]
    agrees(timeline, kalman([0, 1, 0], np.diag([4, 1, 0.25]), steps), "xvb")


@pytest.mark.parametrize("scaled", ["step", "noise"])
def test_a_still_scatter_is_learned_beside_a_moving_level(kalman, scaled):
    step, noise = ("s", 0.5) if scaled == "step" else (0.5, "s")
    belief = sb.Grid({"x": dist.Normal(mean=0, sd=1), "s": dist.LogNormal(log_mean=-1, log_sd=0.4)})
    final = sb.run(
        belief, dist.Normal(mean="x", sd=noise).observe(WIGGLES), transition={"x": sb.RandomWalk(step)}
    ).final
    logs = np.linspace(-4, 2, 61)
    variances = [(s, 0.25) if scaled == "step" else (0.25, s) for s in np.exp(2 * logs)]
    given = [kalman(0, 1, [(1, 0, q, 1, r, value) for value in WIGGLES]) for q, r in variances]
    joint = np.array([evidences[-1] for evidences, _, _ in given]) + stats.norm.logpdf(logs, -1, 0.4) + math.log(0.1)
    assert final.log_evidence == approx(special.logsumexp(joint), abs=1e-4)
    assert final.mean("s") == approx(special.softmax(joint) @ np.exp(logs), abs=1e-5)
    assert final.mean("x") == approx(special.softmax(joint) @ [means[-1, 0] for _, means, _ in given], abs=1e-5)


@pytest.mark.parametrize("smooth", [False, True])
def test_a_rate_that_jumps(dense, agrees, smooth):
    counts, x = np.r_[np.resize([4, 2, 5, 3], 30), np.resize([0, 1, 0, 0, 2], 30)], np.exp(np.arange(-14, 4, 0.03))
    fresh = stats.gamma.pdf(x, 2) * x * 0.03
    truth = dense(x, fresh, 0.98 * np.eye(len(x)) + 0.02 * fresh, stats.poisson.pmf(counts[:, None], x), smooth)
    jump = sb.Jump(0.02, dist.Gamma(shape=2, rate=1))
    agrees(sb.run(sb.Gamma(2, 1), dist.Poisson(mean="x").observe(counts), transition=jump, smooth=smooth), truth)


@pytest.mark.parametrize(
    ("prior", "to", "here", "there"),
    [
        (dist.Normal(mean=0, sd=0.1), dist.Normal(mean=50, sd=3), (0, 0.01), (50, 9)),
        (dist.Normal(mean=1, sd=1), dist.Normal(mean="x + 2", sd=5), (1, 1), (3, 26)),
        (dist.Gamma(shape=20, rate=2), dist.Normal(mean=0, sd=5), (10, 5), (0, 25)),
        (dist.Normal(mean=5, sd=0.3), dist.Uniform(low=0, high=10), (5, 0.09), (5, 100 / 12)),
        (dist.Normal(mean=5, sd=0.3), dist.Exponential(rate=1), (5, 0.09), (1, 1)),
        (dist.Beta(a=3, b=3), dist.Uniform(low=0, high=1), (0.5, 1 / 28), (0.5, 1 / 12)),
    ],
    ids=str,
)
def test_a_jump_over_a_gap_is_a_mixture(prior, to, here, there):
    belief, stay = sb.Grid({"x": prior}).predict(sb.Jump(0.1, to), dt=2.5), 0.9**2.5
    sd = math.sqrt(stay * here[1] + (1 - stay) * there[1] + stay * (1 - stay) * (here[0] - there[0]) ** 2)
    assert (belief.mean(), belief.sd()) == approx((stay * here[0] + (1 - stay) * there[0], sd), abs=1e-4 * sd)


def test_a_precise_sensor_may_jump_to_a_vague_value():
    values, parts, total = [0.01, -0.02, 14.0, 14.03], [(1.0, 0.0, 1.0)], 0.0
    for value in values:  # the exact belief is a mixture of normals, one for each time of the last jump
        weights, means, variances = np.transpose([(0.95 * w, m, v) for w, m, v in parts] + [(0.05, 0, 900)])
        weights = weights * stats.norm.pdf(value, means, np.sqrt(variances + 0.0004))
        gains, total = variances / (variances + 0.0004), total + math.log(weights.sum())
        parts = list(zip(weights / weights.sum(), means + gains * (value - means), gains * 0.0004, strict=True))
    observed, jump = dist.Normal(mean="x", sd=0.02).observe(values), sb.Jump(0.05, dist.Normal(mean=0, sd=30))
    final = sb.run(sb.GaussianGrid(0, 1), observed, transition=jump).final
    assert final.log_evidence == approx(total, abs=1e-4)
    assert final.mean() == approx(sum(weight * mean for weight, mean, _ in parts), abs=1e-6)


@pytest.mark.parametrize("keep", [0, 0.01, 0.9])
def test_forgetting_on_a_grid_equals_the_closed_form(keep):
    prior, observed = dist.Gamma(shape=2, rate=4), dist.Poisson(mean="x").observe([3, 0, 7, 12, 0, 0, 1, 30])
    grid, exact = (
        sb.run(b, observed, transition=sb.Forget(keep, prior)) for b in (sb.Grid({"x": prior}), sb.Gamma(2, 4))
    )
    columns = "x_mean", "x_sd", "log_evidence"
    assert grid.table.select(columns).to_numpy() == approx(exact.table.select(columns).to_numpy(), abs=2e-5)


def test_forgetting_acts_on_the_joint_density():
    observed, forget = dist.Normal(mean="x + v", sd=0.5).observe(WIGGLES), sb.Forget(0.7, PAIR)
    grid, exact = (sb.run(belief, observed, transition=forget).final for belief in (sb.Grid(PAIR), sb.prior(PAIR)))
    assert summary(grid) == approx(summary(exact), abs=2e-5)


@pytest.mark.parametrize(
    ("step", "remedy"),
    [
        (sb.Markov({"a": {"a": 1.0}}), "Categorical"),
        (dist.Poisson(mean=3), "Particle"),
        (dist.Normal(mean=3, sd=0), "one point"),
        (dist.Normal(mean="x**2", sd=0), "folds"),
        (dist.Normal(mean=0, sd="x"), "outside its domain"),
        (dist.Normal(mean="log(x)", sd=1), "log"),
    ],
    ids=str,
)
def test_a_move_that_a_grid_cannot_take_says_why(step, remedy):
    with pytest.raises(sb.ModelError, match=remedy):
        sb.GaussianGrid(0, 1).predict(step)
