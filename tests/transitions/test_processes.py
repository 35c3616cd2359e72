"""Processes, against their covariance functions."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes import dist

UNIT = dist.Normal(mean=0, sd=1)
LEARNED = sb.Trend(level=UNIT, slope=UNIT, slope_sd="k")
TURNING = sb.Seasonal(period="k", size=1)
TREND = sb.Trend(level=UNIT, slope=dist.Normal(mean=0.5, sd=0.5), level_sd=0.3, slope_sd=0.2)
SEASON = sb.Seasonal(period=4, size=2, harmonics=3, sd=0.1)


def spoilt(belief):
    """The same belief, with no closed form for `x` even given the other unknowns."""
    return belief.update(sb.LogLikelihood(lambda x: 0 * x))


def waves(harmonics):
    return lambda s, t: (4 + 0.01 * np.minimum(s, t)) * sum(np.cos(j * np.pi * (s - t) / 2) for j in harmonics)


def bending(s, t):
    least = np.minimum(s, t)
    return 1 + 0.25 * s * t + 0.09 * least + 0.04 * (least**3 / 3 + least**2 * abs(s - t) / 2)


# Each with its mean and its covariance, as functions of time.
PROCESSES = {
    "trend": (TREND, lambda t: 0.5 * t, bending),
    "level": (sb.Trend(level=UNIT, level_sd=0.3), lambda t: 0 * t, lambda s, t: 1 + 0.09 * np.minimum(s, t)),
    "wave": (sb.Seasonal(period=4, size=2, sd=0.1), lambda t: 0 * t, waves([1])),
    "season": (SEASON, lambda t: 0 * t, waves([1, 2, 3])),
    "reverting": (
        sb.Reverting(sd=2, timescale=3, mean=1),
        lambda t: 1 + 0 * t,
        lambda s, t: 4 * np.exp(-abs(s - t) / 3),
    ),
}
TIMES, VALUES = np.array([0, 0.7, 1, 2.9, 5]), np.array([0.3, 1.1, 0.9, -0.4, 2.0])


@pytest.mark.parametrize(
    ("name", "start", "tolerance"),
    [(name, sb.prior, 1e-11) for name in PROCESSES]
    + [(name, sb.Particle, 0.1) for name in PROCESSES]
    + [(name, sb.Grid, 0.005) for name in PROCESSES if name != "season"],
)
def test_filtering_is_conditioning_one_large_normal(name, start, tolerance):
    process, mean, covariance = PROCESSES[name]
    prior = covariance(TIMES[:, None], TIMES)
    seen = prior + np.eye(len(TIMES))
    gain = np.linalg.solve(seen, prior[-1])
    readings = dist.Normal(mean="x", sd=1).observe(VALUES)
    final = sb.run(start({"x": process}), readings, transition={"x": process}, times=TIMES).final
    assert [final.mean("x"), final.sd("x"), final.log_evidence] == approx(
        [
            mean(TIMES[-1]) + gain @ (VALUES - mean(TIMES)),
            math.sqrt(prior[-1, -1] - gain @ prior[-1]),
            stats.multivariate_normal.logpdf(VALUES, mean(TIMES), seen),
        ],
        abs=tolerance,
    )


GAPS = st.floats(-9, 9).map(lambda power: 10**power)


@given(st.sampled_from(list(PROCESSES)), GAPS, GAPS)
def test_two_steps_equal_one_of_their_summed_length(name, first, second):
    parts, reading = {"x": PROCESSES[name][0]}, dist.Normal(mean="x", sd=0.1)
    total = first + second
    first, second = max(first, second), total - max(first, second)  # so that the sum is exact
    start = sb.prior(parts).update(reading.observe(3)).predict(parts, dt=0.3).update(reading.observe(-1))
    two, one = start.predict(parts, dt=first).predict(parts, dt=second), start.predict(parts, dt=total)
    for _ in range(6):  # what is hidden shows in what comes next
        assert two.mean("x") == approx(one.mean("x"), rel=1e-11, abs=1e-11 * one.sd("x"))
        assert two.cov == approx(one.cov, rel=1e-10, abs=0)
        two, one = two.predict(parts, dt=0.5), one.predict(parts, dt=0.5)


@pytest.mark.parametrize("dt", [1e-9, 1e9])
def test_the_noise_of_any_gap_is_exact(dt):
    known = dist.Normal(mean=0, sd=0)
    parts = {
        "trend": sb.Trend(level=known, slope=known, slope_sd=1),
        "season": sb.Seasonal(period=1, size=0, harmonics=2, sd=1),
        "weather": sb.Reverting(sd=1, timescale=1),
    }
    later = sb.prior(parts).update(dist.Normal(mean="weather", sd=0).observe(0)).predict(parts, dt=dt)
    assert np.diag(later.cov) == approx([dt**3 / 3, dt, 2 * dt, -math.expm1(-2 * dt)], rel=1e-13, abs=0)


@pytest.mark.parametrize("dt", [1e-6, 0.01])
def test_a_grid_takes_a_trend_over_a_short_gap(dt):
    parts = {"x": sb.Trend(level=UNIT, slope=dist.Normal(mean=0.5, sd=0.1), slope_sd=0.01)}
    later = sb.Grid(parts).predict(parts, dt=dt)
    assert [later.mean("x"), later.sd("x") ** 2] == approx([dt / 2, 1 + (0.1 * dt) ** 2 + 1e-4 * dt**3 / 3], abs=1e-6)


def test_a_billion_periods_later_a_season_is_where_it_was():
    season = sb.Seasonal(period=4, size=2, harmonics=3)
    start = sb.prior({"x": season}).update(dist.Normal(mean="x", sd=1e-9).observe(3))
    later = start.predict(season, dt=4e9)
    assert (later.mean(), later.sd()) == approx((3, 1e-9), rel=1e-12, abs=0)


def test_only_the_sum_of_a_season_is_shown():
    parts = {"x": SEASON}
    seen = sb.LogLikelihood(lambda **unknowns: -(sum(unknowns.values()) ** 2))
    for belief in sb.prior(parts), sb.Particle(parts, proposal={"x": dist.Normal(mean=0, sd=5)}).update(seen):
        timeline = sb.run(belief, dist.Normal(mean="x", sd=1).observe([1, 2]), transition=SEASON)
        final = timeline.final
        with pytest.raises(sb.ModelError) as caught:
            final.mean("y")
        assert final.unknowns == (*final.sample(1),) == ("x",)
        assert "~" not in f"{final!r} {final._repr_html_()} {timeline.table.columns} {caught.value}"
        assert len(final.plot().axes) == len(timeline.plot().axes) == 1
    assert sb.prior(parts).cov == approx(np.array([[12]]))


@pytest.mark.parametrize(("start", "sd"), [(sb.prior, 1), (sb.Particle, 1), (sb.prior, "k")])
def test_a_process_is_saved_with_its_belief(start, sd):
    glide = sb.Linear([["1 / (1 + dt)"]], [["dt"]])
    priors = {"a": TREND, "b": SEASON, "c": sb.Reverting(sd=sd, timescale=2)}
    still = {"k": dist.Uniform(low=1, high=2)} if sd == "k" else {}
    belief = start(still | priors | {"d": UNIT}).predict(priors | {"d": glide}, dt=0.5)
    record = {key: value for key, value in json.loads(sb.dumps(belief)).items() if key != "cache"}
    for text in sb.dumps(belief), json.dumps(record):
        again, reading = sb.loads(text), dist.Normal(mean="a + b + c + d", sd=3).observe(1)
        assert again.update(reading).mean("b") == approx(belief.update(reading).mean("b"), rel=1e-6)


@pytest.mark.parametrize(("start", "tolerance"), [(sb.Grid, 0.005), (sb.Particle, 0.04)])
@pytest.mark.parametrize(
    ("process", "variance"),
    [
        (LEARNED, 1 + 4 + 7 / 3 * 8 / 3),
        (sb.Seasonal(period=7, size=1, sd="k"), 1 + 7 / 3 * 2),
        (sb.Reverting(sd="k", timescale="k"), 7 / 3),
    ],
)
def test_a_parameter_may_be_an_unknown(start, tolerance, process, variance):
    belief = start({"k": dist.Uniform(low=1, high=2), "x": process})
    for each in belief, spoilt(belief):
        assert each.predict({"x": process}, dt=2).sd("x") == approx(math.sqrt(variance), rel=tolerance)


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: sb.Trend(level=3), "Trend's level must be a distribution"),
        (lambda: sb.Trend(level=dist.Poisson(mean=1)), "discrete"),
        (lambda: sb.Trend(level=UNIT, slope_sd=1), "no slope"),
        (lambda: sb.Trend(level=UNIT, level_sd="dt"), "Leave dt out"),
        (lambda: sb.Seasonal(period=0, size=1), "Seasonal's period is 0"),
        (lambda: sb.Seasonal(period=1, size=1, harmonics=1.5), "whole number"),
        (lambda: sb.Seasonal(period=1, size=1, harmonics="n"), "whole number"),
        (lambda: sb.Reverting(sd=1, timescale=-1), "Reverting's timescale"),
        (lambda: sb.prior({"x": TREND, "x_slope": UNIT}), '"x_slope", but that name is in use'),
        (lambda: sb.prior({"x": sb.Seasonal(period=1, size="k")}), 'the prior of "x" uses "k"'),
        (lambda: sb.prior({"x": UNIT}).predict(TREND), 'the prior of "x" was not Trend'),
        (lambda: sb.prior({"x": SEASON}).predict(sb.Seasonal(period=4, size=2)), "the same process"),
        (lambda: sb.prior({"x": SEASON}).predict(sb.Forget(0.5, UNIT)), "cannot act on a Seasonal"),
        (lambda: spoilt(sb.Grid({"k": dist.Uniform(low=3, high=4), "x": TURNING})).predict({"x": TURNING}), "Particle"),
        (lambda: sb.prior(parts := {"k": UNIT, "x": TREND}).predict(parts), 'looks like the prior of "k"'),
        (lambda: spoilt(sb.Particle({"k": UNIT, "x": TREND})).predict({"x": LEARNED}), r"Trend's slope_sd \(k\) is -"),
        (lambda: spoilt(sb.Grid({"k": UNIT, "x": TREND})).predict({"x": LEARNED}), "at k = -"),
        (lambda: sb.prior({"k": UNIT, "x": UNIT}).predict({"x": sb.Trend(level=UNIT, level_sd="k")}), "values of k"),
    ],
)  # fmt: skip
def test_a_misused_process_is_explained(attempt, words):
    with pytest.raises(sb.ModelError, match=words):
        attempt()
