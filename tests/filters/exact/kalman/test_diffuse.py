"""Flat priors in a Kalman filter, against exact fractions with a huge prior variance."""

import itertools
import math
from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy import integrate, linalg, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.beliefs.belief import belief_of
from seqbayes.filters.exact.kalman.filter import KalmanBatch, KalmanFilter
from seqbayes.filters.steps import Steps
from seqbayes.kernels import compiler
from seqbayes.transitions import Move

KAPPA = Fraction(10**60)
FLAT = dist.Flat()
TREND = sb.Linear([[1, 1], [0, 1]], [[0.5, 0], [0, 0.25]])
LEVEL = dist.Normal(mean="level", sd=1)


def diffuse(priors):
    return belief_of(KalmanBatch.from_priors(priors, {}, 1)[0])


def fractions(values):
    return np.vectorize(Fraction, [object])(np.array(values).astype(object))


def condition_exactly(flat, matrices, sds, slopes, noises, values):
    """Filtered and smoothed moments, and the log integral so far if it exists, from all the rows' joint normal."""
    size, rows = len(flat), len(values)
    sources = np.concatenate([np.where(flat, KAPPA, Fraction(4)), fractions(sds).ravel() ** 2])
    own, states = fractions(np.eye(len(sources), dtype=int)).reshape(rows + 1, size, -1), []
    for row in range(rows):
        states.append(fractions(matrices[row]) @ (states[-1] if row else own[0]) + own[row + 1])
    mean, cov = fractions([0] * (rows * size)), np.vstack(states) * sources @ np.vstack(states).T

    def moments(row):
        pairs = ((mean[i], cov[i, i]) for i in range(row * size, (row + 1) * size))
        return [(float(m), math.sqrt(v)) if v < 10**30 else (math.nan, math.nan) for m, v in pairs]

    filtered, totals, determined = [], [0.0], [0]
    for row, (value, noise) in enumerate(zip(values.tolist(), noises.tolist(), strict=True)):
        span, gain, variance = slice(row * size, (row + 1) * size), 0.0, 0
        if value == value:
            shared = cov[:, span] @ fractions(slopes[row])
            variance = shared[span] @ fractions(slopes[row]) + noise**2
            residual = Fraction(value) - mean[span] @ fractions(slopes[row])
            mean, cov = mean + shared * residual / variance, cov - np.outer(shared, shared) / variance
            gain = stats.norm.logpdf(float(residual), 0, math.sqrt(variance))
            gain += math.log(2 * math.pi * KAPPA) / 2 * (variance > 10**30)
        filtered.append(moments(row))
        totals.append(totals[-1] + gain)
        determined.append(determined[-1] + (variance > 10**30))
    totals = np.where(determined == flat.sum(), totals, np.nan)[1:]
    return np.array(filtered), np.array(list(map(moments, range(rows)))), totals


def random_model(seed, size=3, rows=6):
    """Its small whole numbers make matrices singular, and readings repeat each other or say nothing."""
    rng = np.random.default_rng(seed)
    flat, entries = rng.random(size) < 0.75, [-1, 0, 0, 0, 1, 2]
    matrices = np.where(
        rng.random((rows, 1, 1)) < 0.3, np.eye(size, dtype=int), rng.choice(entries, (rows, size, size))
    )
    noises, values = rng.choice([0, 1, 3], rows), np.where(rng.random(rows) < 0.25, np.nan, rng.normal(size=rows))
    sds, slopes = rng.choice([0, 1, 2], (rows, size)), rng.choice(entries, (rows, size))
    return flat, matrices, sds, slopes, np.where((sds * slopes).any(axis=1), noises, 1), values


def as_steps(flat, matrices, sds, slopes, noises, values):
    """Every slope has the factor `k`, and every sd the factor `s`."""
    names, span = [f"x{i}" for i in range(len(flat))], range(len(flat))
    priors = {name: FLAT if each else dist.Normal(mean=0, sd=2) for name, each in zip(names, flat, strict=True)}
    moves = {f"x{i}": dist.Normal(mean="+".join(f"k * a{i}{j} * x{j}" for j in span), sd=f"s * q{i}") for i in span}
    given = {f"a{i}{j}": 1.0 * matrices[:, i, j] for i in span for j in span} | {f"q{i}": 1.0 * sds[:, i] for i in span}
    ones = np.ones(len(values))
    reading = dist.Normal(mean="+".join(f"k * h{j} * x{j}" for j in span), sd="s * r")
    seen = reading.observe(values, k=1, s=1, r=noises, **{f"h{j}": slopes[:, j] for j in span})
    return priors, Steps(len(values), (Move.read(moves, tuple(names), ones, given | {"k": ones, "s": ones}),), (seen,))


def moments_of(batch):
    columns = batch.summaries()
    assert batch.proper or np.isnan(columns["log_evidence"]).all()
    return np.array([[columns[f"{name}_mean"], columns[f"{name}_sd"]] for name in batch.unknowns]).transpose(2, 0, 1)


def close(expected):
    return approx(expected, rel=1e-9, abs=1e-9, nan_ok=True)


@pytest.mark.parametrize("seed", range(20))
def test_filtering_and_smoothing_are_the_limits_of_a_huge_variance(seed):
    priors, steps = as_steps(*(model := random_model(seed)))
    filtered, smoothed, totals = condition_exactly(*model)
    start, starts = KalmanBatch.from_priors(priors, {}, 1), np.array([0, len(steps)])
    rows, _ = start.scan(steps, starts, latest=False)
    assert moments_of(rows) == close(filtered)
    assert rows.log_likelihoods + 0 * totals == close(totals)
    assert moments_of(start.smooth(steps, starts)) == close(smoothed)
    for row in 0, 1:  # a belief that is partly determined goes on, and looks back, from its record
        midway = KalmanFilter.from_record(rows[row].record())
        assert moments_of(midway.smooth(steps.take(slice(row + 1, None)))) == close(smoothed[row + 1 :])
    one_by_one = start[0]
    for step in (step for row in range(len(steps)) for step in steps.on(row)):
        one_by_one = one_by_one.after(step)
    assert moments_of(one_by_one.batch()) == close(filtered[-1:])


@pytest.mark.parametrize("patience", [math.inf, -1.0], ids=["plain", "compiled"])
def test_filters_side_by_side_may_be_diffuse_or_exact_each_in_its_own_way(patience, monkeypatch):
    monkeypatch.setattr(compiler, "PATIENCE_SECONDS", patience)
    parameters = {"k": np.array([1.0, 0, 3, -2]), "s": np.array([1.0, 2, 1, 3])}
    for seed in range(3):
        flat, matrices, sds, slopes, noises, values = model = random_model(seed, rows=5)
        priors, steps = as_steps(*model)
        found = KalmanBatch.for_each(priors, parameters, 4).scan_each(
            steps, parameters, np.array([0, len(steps)]), latest=False
        )
        for i, (k, s) in enumerate(np.array([*parameters.values()], int).T):
            if k or noises.all():
                filtered, _, totals = condition_exactly(flat, k * matrices, s * sds, k * slopes, s * noises, values)
                assert moments_of(found)[i::4] == close(filtered)
                assert found.log_likelihoods[i::4] + 0 * totals == close(totals)


def test_the_likelihood_is_the_integral_over_a_flat_prior():
    values, keep = [1.0, 0.5, 2.0], np.array([0.3, -2.0])
    move = Move.read({"x": dist.Normal(mean="keep * x", sd=0)}, ("x",), np.ones(3), {"keep": np.ones(3)})
    steps = Steps(3, (move,), (dist.Normal(mean="x", sd=1).observe(values),))
    found = (
        KalmanBatch.for_each({"x": FLAT}, {}, 2)
        .scan_each(steps, {"keep": keep}, np.array([0, len(steps)]), latest=True)
        .log_likelihoods
    )
    for k, log_likelihood in zip(keep, found, strict=True):
        area, _ = integrate.quad(
            lambda x, k=k: stats.norm.pdf(values, x * k ** np.arange(1, 4)).prod(), -40, 40, points=[0]
        )
        assert log_likelihood == approx(math.log(area), abs=1e-8)


@pytest.mark.parametrize("period", [12, 365.25])
def test_a_trend_and_a_season_agree_with_least_squares(period):
    """Rotations leave rounding, which must not pass for a part that is still diffuse."""
    values, angles = np.random.default_rng(0).normal(size=400).cumsum(), 2 * np.pi / period * np.arange(1, 4)
    values[[2, 5, 20]] = np.nan
    matrix = linalg.block_diag([[1, 1], [0, 1]], *([[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]] for a in angles))
    powers, seen = np.array([np.linalg.matrix_power(matrix, row + 1) for row in range(400)]), ~np.isnan(values)
    inverse = np.linalg.pinv(powers[seen, ::2].sum(axis=1))
    names, step = [f"x{i}" for i in range(8)], sb.Linear(matrix, np.zeros((8, 8)))
    readings = dist.Normal(mean="x0 + x2 + x4 + x6", sd=1).observe(values)
    table = sb.run(sb.prior(dict.fromkeys(names, FLAT)), readings, transition=step, smooth=True).table
    for name, weights in zip(names, (powers @ inverse).swapaxes(0, 1), strict=True):
        assert table[f"{name}_mean"].to_numpy() == approx(weights @ values[seen], abs=1e-8)
        assert table[f"{name}_sd"].to_numpy() == approx(np.linalg.norm(weights, axis=1), rel=1e-8)


def test_a_regression_names_the_coefficients_that_its_design_cannot_tell_apart():
    rng = np.random.default_rng(1)
    group, clock, values = rng.integers(3, size=60), 1.7e9 + rng.random(60) * 100, rng.normal(size=60)
    design = {f"is{i}": 1.0 * (group == i) for i in range(3)} | {"clock": clock}
    line = dist.Normal(mean="c + g0 * is0 + g1 * is1 + g2 * is2 + b * clock", sd=1)
    belief = sb.prior(dict.fromkeys(["c", "g0", "g1", "g2", "b"], FLAT)).update(line.observe(values, **design))
    weights = np.linalg.pinv(np.column_stack([*(design | {"clock": clock - 1.7e9}).values()]))
    for quantity, row in ("b", weights[3]), ("g0 - g2", weights[0] - weights[2]):
        assert (belief.mean(quantity), belief.sd(quantity)) == approx((row @ values, np.linalg.norm(row)), rel=1e-6)
    assert np.isnan(np.diag(belief.cov)).tolist() == [True, True, True, True, False]


def test_forgetting_fades_what_is_known_and_leaves_the_rest_flat():
    belief = diffuse({"a": FLAT, "b": FLAT}).update(dist.Normal(mean="a + b", sd=3).observe(2))
    belief = belief.predict(sb.Forget(0.25, {"a": FLAT, "b": FLAT})).update(dist.Normal(mean="a", sd=8).observe(5))
    assert (belief.mean("b"), belief.sd("b")) == approx((-3, 10))


def test_a_fleet_is_smoothed_as_its_keys_are_one_by_one():
    priors, steps = as_steps(*random_model(3, rows=9))
    fleet, starts = KalmanBatch.from_priors(priors, {}, 4), np.array([0, 1, 1, 7, 9])
    alone = [fleet[0].smooth(steps.take(slice(a, b))) for a, b in itertools.pairwise(starts) if a < b]
    assert moments_of(fleet.smooth(steps, starts)) == close(np.concatenate(list(map(moments_of, alone))))


def test_a_combination_is_known_before_its_parts_are():
    belief = diffuse({"a": FLAT, "b": FLAT, "c": dist.Normal(mean="a + b", sd=4)})
    belief = sb.loads(sb.dumps(belief.update(dist.Normal(mean="a + b", sd=3).observe(2))))
    assert (belief.mean("a + b"), belief.sd("a + b"), belief.sd("c")) == approx((2, 3, 5))
    assert (belief.prob("a < 2 - b"), belief.corr("a + b", "c")) == approx((0.5, 0.6))
    assert belief.mean("(a + b) * c") == approx(13, rel=1e-4)
    assert belief.predictive(dist.Normal(mean="c", sd=12)).sd() == approx(13)
    assert np.isnan(belief.cov).tolist() == [[True] * 3, [True] * 3, [True, True, False]]
    for query in (
        lambda: belief.mean("a"),
        lambda: belief.sd("exp(b) + c"),
        lambda: belief.prob("a > c"),
        lambda: belief.corr("a", "c"),
        lambda: belief.predictive(dist.Poisson(mean="exp(a)")).mean(),
    ):
        with pytest.warns(sb.AccuracyWarning, match="not yet determine"):
            assert math.isnan(query())
    with pytest.raises(sb.ModelError, match="improper"):
        belief.sample(5)


def test_a_partly_diffuse_belief_hands_over_with_nothing_lost():
    first, second = dist.Normal(mean="a + b", sd=1).observe(2), dist.StudentT(df=9, loc="a", scale=1).observe(5)
    belief = diffuse({"a": FLAT, "b": FLAT}).update(first).update(second)
    assert belief.kind == "grid" and math.isnan(belief.log_evidence)
    assert (belief.mean("b"), belief.sd("b")) == approx((-3, math.sqrt(1 + 9 / 7)), rel=1e-4)


def test_an_improper_grid_that_must_move_becomes_a_kalman_filter_unless_it_was_asked_for():
    priors = {"level": FLAT, "slope": FLAT}
    belief = sb.loads(sb.dumps(sb.prior(priors).update(LEVEL.observe(1))))
    assert belief.kind == "grid"
    belief = belief.predict(TREND).update(LEVEL.observe(3))
    assert (belief.kind, belief.mean("slope"), belief.sd("slope")) == ("gaussian", approx(2), approx(math.sqrt(2.75)))
    table = sb.run(sb.prior(priors), LEVEL.observe([1, 3]), transition=TREND, smooth=True).table
    assert table["slope_mean"].to_list() == approx([2, 2])
    for start, step in (sb.Grid(priors), TREND), (sb.prior(priors), {"level": dist.Normal(mean="level**2", sd=1)}):
        with pytest.raises(sb.ModelError, match="cannot move while it is improper"):
            start.predict(step)


@pytest.mark.parametrize(
    ("reading", "belief", "kind"),
    [
        ("Normal(mean=x, sd=1)", "auto", "gaussian"),
        ("Normal(mean=x, sd=1)", "grid", "grid"),
        ("StudentT(df=9, loc=x, scale=1)", "auto", "grid"),
    ],
)
def test_a_scenario_starts_diffuse_if_its_steps_are_linear(reading, belief, kind):
    model = {"prior": {"x": "Flat()"}, "update": [{"value": "y", "dist": reading}], "belief": {"kind": belief}}
    table = sb.Scenario.from_dict(model | {"report": {"p": "prob(x < 2)"}}).run(pl.DataFrame({"y": [None, 1, 3]})).table
    assert table["belief"].to_list() == [kind] * 3
    assert table["x_mean"].to_list() == [None, approx(1), approx(2)]
    assert table["p"].gather([0, 2]).to_list() == [None, approx(0.5, abs=1e-4)]
