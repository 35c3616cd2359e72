"""Fits that integrate some unknowns out, against plain filters that use no code of the package."""

import math
import re

import numpy as np
import pytest
from pytest import approx
from scipy import optimize, special, stats

import seqbayes as sb
from seqbayes import dist

SHOCKS = np.random.default_rng(3).standard_normal((2, 9000))
LEVELS = SHOCKS[0].cumsum() + 2 * SHOCKS[1]
VAGUE = {"noise": dist.LogFlat(), "drift": dist.LogFlat(), "level": dist.Flat()}
PROPER = {
    "noise": dist.LogNormal(log_mean=0, log_sd=1),
    "drift": dist.LogNormal(log_mean=0, log_sd=1),
    "level": dist.Normal(mean=0, sd=5),
}
READING, WALK = dist.Normal(mean="level", sd="noise"), {"level": sb.RandomWalk(sd="drift")}


def local_level(values, noise, drift, *, gaps=None, prior_sd=None):
    """The log likelihood. Under a flat prior, the first value only places the level."""
    rows = list(zip(values, np.ones(len(values)) if gaps is None else gaps, strict=True))
    total, (mean, variance) = 0.0, (0.0, prior_sd**2) if prior_sd else (rows.pop(0)[0], noise**2)
    for value, gap in rows:
        variance = variance + drift**2 * gap
        if not math.isnan(value):
            spread = variance + noise**2
            total = total - (np.log(2 * np.pi * spread) + (value - mean) ** 2 / spread) / 2
            mean, variance = mean + variance / spread * (value - mean), variance * noise**2 / spread
    return total


def two_regimes(counts, low, high, p):
    total, active = 0.0, 0.5
    for calm, busy in stats.poisson.pmf(counts[:, None], [low, high]):
        active = active * (1 - p) + (1 - active) * p
        chance = (1 - active) * calm + active * busy
        total, active = total + math.log(chance), active * busy / chance
    return total


def assert_is_the_maximum(best, log_density):
    """By plain differences, the slope is zero there and the curvature gives the covariance."""
    top, sds = np.array(list(best.values.values())), np.sqrt(np.diag(best.laplace.cov))
    steps = np.diag(sds / 500)

    def slope(at):
        return np.array([log_density(*(at + step)) - log_density(*(at - step)) for step in steps]) * 250

    curvature = np.array([slope(top - step) - slope(top + step) for step in steps]) * 250
    assert slope(top) == approx(0, abs=1e-4)
    assert best.laplace.cov / np.outer(sds, sds) == approx(np.linalg.inv(curvature), abs=1e-3)


@pytest.mark.parametrize("rows", [100, 9000])
def test_a_local_level_with_a_flat_start(rows):
    best = sb.fit(VAGUE, READING.observe(LEVELS[:rows]), "mle", WALK)
    assert best.laplace.unknowns == tuple(best.values) == ("noise", "drift")
    assert_is_the_maximum(best, lambda *sds: local_level(LEVELS[:rows], *sds))
    assert best.log_likelihood == approx(local_level(LEVELS[:rows], **best.values))
    assert [best.aic, best.bic] == approx(np.array([4, 2 * math.log(rows)]) - 2 * best.log_likelihood)


def test_times_sort_the_rows_and_bic_counts_the_values_of_every_sensor():
    times = np.random.default_rng(0).uniform(0, 60, 60)
    values = np.array([LEVELS[times.astype(int)], LEVELS[times.astype(int)] + 2 * SHOCKS[1, -60:]])
    values[0, ::4] = np.nan
    best = sb.fit(PROPER, [READING.observe(each) for each in values], "mle", WALK, times)
    order = np.argsort(times)
    flat, gaps = values[:, order].T.ravel(), np.diff(np.repeat(times[order], 2), prepend=times.min())
    assert_is_the_maximum(best, lambda *sds: local_level(flat, *sds, gaps=gaps, prior_sd=5))
    assert best.bic == approx(2 * math.log(105) - 2 * local_level(flat, **best.values, gaps=gaps, prior_sd=5))


def test_the_evidence_nears_that_of_quadrature():
    def log_joint(noise, drift):
        return local_level(LEVELS[:600], noise, drift, prior_sd=5) + sum(stats.lognorm.logpdf([noise, drift], 1))

    best = sb.fit(PROPER, READING.observe(LEVELS[:600]), transition=WALK)
    assert_is_the_maximum(best, log_joint)
    exact = special.logsumexp(log_joint(*np.mgrid[1.4:2.8:0.02, 0.4:2:0.02])) + 2 * math.log(0.02)
    assert best.laplace.log_evidence == approx(exact, abs=0.01)  # its error falls as 1 / rows
    flat = sb.fit(PROPER | {"level": dist.Flat()}, READING.observe(LEVELS[:50]), transition=WALK)
    assert math.isnan(flat.laplace.log_evidence)


def test_a_level_that_does_not_drift_is_fitted_on_the_bound():
    values = np.diff(SHOCKS[1, :60])  # its sums wander less than those of plain noise
    with pytest.warns(sb.AccuracyWarning, match="highest on a bound, at drift = 0"):
        best = sb.fit(VAGUE, READING.observe(values), "mle", WALK)
    assert best.values == approx({"noise": values.std(ddof=1), "drift": 0}, rel=1e-6, abs=0)


def test_first_rows_that_mislead_do_not_decide():
    values = np.r_[np.tile([0.1, -0.1], 300), LEVELS[:1500]]
    best = sb.fit(VAGUE, READING.observe(values), "mle", WALK)
    assert_is_the_maximum(best, lambda *sds: local_level(values, *sds))


def test_a_period_is_not_caught_on_a_side_lobe():
    values, parts = np.sin(np.arange(9000) * 2 * np.pi / 12.3) + SHOCKS[1], {"s": sb.Seasonal(period="p", size=2)}
    seen = dist.Normal(mean="s", sd=1).observe(values)
    best = sb.fit({"p": dist.Uniform(low=11, high=14)} | parts, seen, "mle", parts)
    assert best.values["p"] == approx(12.3, abs=4 * best.laplace.sd())


def test_a_process_against_its_joint_normal():
    times, parts = np.sqrt(np.arange(40.0)) * 9, {"x": sb.Reverting(sd="sd", timescale="scale", mean="centre")}

    def log_likelihood(sd, scale, centre):
        cov = sd**2 * np.exp(-np.abs(times - times[:, None]) / scale) + np.eye(40)
        return stats.multivariate_normal.logpdf(LEVELS[:40] - centre, cov=cov)

    priors = {"sd": dist.LogFlat(), "scale": dist.LogFlat(), "centre": dist.Flat()} | parts
    best = sb.fit(priors, dist.Normal(mean="x", sd=1).observe(LEVELS[:40]), "mle", parts, times)
    assert_is_the_maximum(best, log_likelihood)
    assert best.log_likelihood == approx(log_likelihood(**best.values))


CHAIN = {"a": dist.LogFlat(), "b": dist.LogFlat(), "p": dist.Beta(a=1, b=1), "busy": dist.Bernoulli(p=0.5)}
SWITCH = {"busy": sb.Markov({0: {0: "1 - p", 1: "p"}, 1: {0: "p", 1: "1 - p"}})}
COUNTS = np.random.default_rng(0).poisson(np.where(np.arange(120) // 12 % 2, 12, 5))


def test_regimes_that_can_swap_names_are_loud():
    with pytest.warns(sb.AccuracyWarning, match="another peak"):
        best = sb.fit(CHAIN, dist.Poisson(mean="b if busy else a").observe(COUNTS), "mle", SWITCH)
    assert_is_the_maximum(best, lambda *at: two_regimes(COUNTS, *at))
    ordered = sb.fit(CHAIN, dist.Poisson(mean="a + b * busy").observe(COUNTS), "mle", SWITCH)
    assert ordered.log_likelihood == approx(two_regimes(COUNTS, *best.values.values()))


def test_so_are_regimes_whose_peaks_are_too_narrow_for_scattered_starts():
    rng, table = np.random.default_rng(0), sb.Markov({0: {0: "1 - p", 1: "p"}, 1: {0: "q", 1: "1 - q"}})
    seen = dist.Poisson(mean="b if busy else a").observe(rng.poisson(np.where(np.arange(120) % 30 < 9, 240, 100)))
    with pytest.warns(sb.AccuracyWarning, match="another peak"):
        sb.fit(CHAIN | {"q": dist.Beta(a=1, b=1)}, seen, "mle", {"busy": table})


def test_regimes_far_from_any_start_are_told_apart():
    rng = np.random.default_rng(7)
    busy = np.cumsum(rng.random(150) < 0.1) % 2 == 1
    values = rng.normal(100 + 30 * busy, 1 + busy / 2)
    priors = dict.fromkeys("mn", dist.Flat()) | CHAIN
    with pytest.warns(sb.AccuracyWarning, match="another peak"):
        best = sb.fit(
            priors, dist.Normal(mean="n if busy else m", sd="b if busy else a").observe(values), "mle", SWITCH
        )
    m, n, a, b, p = best.values.values()
    assert np.array(sorted([(m, a), (n, b)])) == approx(np.array([stats.norm.fit(values[w]) for w in (~busy, busy)]))
    assert p == approx(np.diff(busy).mean())


def test_a_still_discrete_unknown_is_summed_out():
    def log_likelihood(m):
        given_k = [stats.norm.logpdf([1, 2, 3], m + k).sum() + stats.norm.logpdf(1.5, m) for k in (0, 1)]
        return special.logsumexp(given_k, b=[0.7, 0.3])

    seen = [dist.Normal(mean="m + k", sd=1).observe([1, 2, 3]), dist.Normal(mean="m", sd=1).observe(1.5)]
    best = sb.fit({"k": dist.Bernoulli(p=0.3), "m": dist.Flat()}, seen)
    found = optimize.minimize_scalar(lambda m: -log_likelihood(m))
    assert_is_the_maximum(best, log_likelihood)
    assert (best.values["m"], best.bic) == approx((found.x, 2 * found.fun + math.log(4)))


def test_with_nothing_to_fit_the_scores_are_exact():
    seen = dist.Normal(mean="level", sd=2).observe(LEVELS[:30])
    best, exact = (
        sb.fit({"level": PROPER["level"]}, seen, transition=sb.RandomWalk(1)),
        local_level(LEVELS[:30], 2, 1, prior_sd=5),
    )
    assert best.values == {}
    assert [best.log_likelihood, best.laplace.log_evidence, best.aic / -2, best.bic / -2] == approx([exact] * 4)


def test_a_probability_that_rounds_is_loud():
    priors = {"x": dist.Normal(mean=0, sd=5), "k": dist.Bernoulli(p=0.5)}
    with pytest.warns(sb.AccuracyWarning, match="rounding changes"):
        sb.fit(priors, dist.Bernoulli(p="abs(logistic(36 + k / 9))").observe(0))
    trials = dist.Binomial(n="n", p="abs(logistic((x + k / 100) * load))").observe([380, 0], n=[400, 1], load=[1, 40])
    with pytest.raises(sb.ModelError, match="rounding changes"):
        sb.fit(priors, trials)


SEEN = READING.observe(LEVELS[:20])
REFUSALS = {
    "StudentT(df=3, loc=level, scale=1) has no closed form": (
        VAGUE,
        dist.StudentT(df=3, loc="level", scale=1).observe([1, 2]),
        WALK,
    ),
    "the transition Jump(": (PROPER, SEEN, {"level": sb.Jump(0.1, PROPER["level"])}),
    'the prior of "level", Gamma(': (VAGUE | {"level": dist.Gamma(shape=1, rate=1)}, SEEN, WALK),
    'the prior of "z"': (PROPER | {"z": dist.Normal(mean="level", sd=1)}, SEEN, WALK),
    'cannot integrate out "level" as well': (PROPER | {"z": dist.Bernoulli(p=0.1)}, SEEN, WALK),
    'do not determine "z"': (VAGUE | {"z": dist.Flat()}, SEEN, WALK | {"z": sb.RandomWalk(1)}),
    '"level" is a process': (VAGUE | {"level": sb.Trend(level=dist.Flat(), level_sd="drift")}, SEEN, None),
    "RandomWalk(sd=-drift)": (VAGUE, SEEN, {"level": sb.RandomWalk("-drift")}),
    "no maximum": (VAGUE, READING.observe([3.3] * 9), WALK),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_refusal_names_the_culprit(words):
    priors, observed, transition = REFUSALS[words]
    with pytest.raises(sb.ModelError, match=re.escape(words)):
        sb.fit(priors, observed, "mle", transition)


def test_a_bound_is_refused_at_its_place_before_sorting():
    with pytest.raises(sb.ModelError, match=r"observation 3: .* below\(3\) .* use run"):
        sb.fit(VAGUE, READING.observe([1, 2, "<3", 4]), "mle", WALK, times=[4, 3, 1, 2])
