"""Regimes beside linear-Gaussian unknowns: against every path on short series, and a fine grid on long ones."""

import contextlib
import itertools
import json
import math
import pickle
import tomllib

import numpy as np
import polars as pl
import pytest
from inside import summary
from pytest import approx
from scipy import special, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.beliefs.belief import filter_of
from seqbayes.filters.nested.switching.filter import Switching
from seqbayes.filters.planner import Planner
from seqbayes.filters.steps import Steps
from seqbayes.transitions import Move

# A level with a slope. A shock moves the level far; while it lasts the sensor is noisier, and reads high.
TABLE = np.array([[0.9, 0.1], [0.6, 0.4]])
PRIORS = {
    "regime": dist.Categorical({"calm": 0.8, "shock": 0.2}),
    "level": dist.Normal(mean="0 if regime == 'calm' else 1", sd=3),
    "slope": dist.Normal(mean=0, sd=1),
}
SWITCH = {"regime": sb.Markov({"calm": {"calm": 0.9, "shock": 0.1}, "shock": {"calm": 0.6, "shock": 0.4}})}
DRIFT = {"level": dist.Normal(mean="level + slope", sd="0.1 if regime == 'calm' else 3"), "slope": sb.RandomWalk(0.05)}
SENSOR = dist.Normal(mean="level + 0.5 * (regime == 'shock')", sd="0.2 if regime == 'calm' else 0.6")
VALUES = [0.3, 0.9, math.nan, 5.2, 5.6, 6.4]


class Paths:
    """Every path of the regimes, and given each the joint normal of all the states and readings.

    The level's step takes the regime before the move, or with `lag=0` the one after it.
    """

    def __init__(self, values, lag=1):
        rows, seen = len(values), ~np.isnan(values)
        self.paths = np.array(list(itertools.product([0, 1], repeat=rows + 1)))
        logs, self.means, self.covs = [], [], []
        for path in self.paths:
            mean, root, means, roots = np.array([path[0], 0.0]), np.eye(2, 2 * rows + 2) * [[3], [1]], [], []
            for t in range(1, rows + 1):
                mean, root = np.triu(np.ones((2, 2))) @ mean, np.triu(np.ones((2, 2))) @ root
                root[[0, 1], [2 * t, 2 * t + 1]] = 3 if path[t - lag] else 0.1, 0.05
                means.append(mean)
                roots.append(root)
            mean, cov, read = np.ravel(means), np.vstack(roots) @ np.vstack(roots).T, 2 * np.flatnonzero(seen)
            residuals = np.array(values)[seen] - mean[read] - 0.5 * path[1:][seen]
            scatter = cov[np.ix_(read, read)] + np.diag(np.where(path[1:][seen], 0.6, 0.2) ** 2)
            gain = np.linalg.solve(scatter, cov[read]).T
            self.means.append(mean + gain @ residuals)
            self.covs.append(cov - gain @ cov[read])
            log_prior = math.log([0.8, 0.2][path[0]]) + np.log(TABLE[path[:-1], path[1:]]).sum()
            logs.append(log_prior + stats.multivariate_normal.logpdf(residuals, cov=scatter))
        self.log_evidence, self.chances = special.logsumexp(logs), special.softmax(logs)

    def normals(self, row, slopes):
        """Each path's mean and sd of a combination of the level and the slope."""
        own = slice(2 * row, 2 * row + 2)
        return np.array(self.means)[:, own] @ slopes, np.sqrt(np.array(self.covs)[:, own, own] @ slopes @ slopes)

    def summary(self, row):
        found = {"regime_shock": self.chances @ self.paths[:, row + 1]}
        for name, slopes in ("level", [1, 0]), ("slope", [0, 1]):
            means, sds = self.normals(row, slopes)
            found[f"{name}_mean"] = mean = self.chances @ means
            found[f"{name}_sd"] = math.sqrt(self.chances @ (sds**2 + (means - mean) ** 2))
        return found


def has(row, expected, **tolerance):
    return {name: row[name] for name in expected} == approx(expected, **tolerance)


def followed(values=VALUES, n=4000):
    return sb.run(sb.Particle(PRIORS, n=n), SENSOR.observe(values), transition=SWITCH | DRIFT)


@pytest.fixture(scope="module")
def paths():
    return Paths(VALUES)


def test_a_short_series_is_exact(paths):
    row = followed().table.row(-1, named=True)
    assert (row["belief"], row["error"], row["warning"]) == ("particle", 0, None)
    assert has(row, paths.summary(5) | {"log_evidence": paths.log_evidence}, rel=1e-9)


@pytest.mark.parametrize("lag", [0, 1])
def test_the_python_loop_finds_the_form_whether_the_moves_come_together_or_apart(lag):
    belief, paths = sb.Particle(PRIORS), Paths(VALUES, lag)
    for value in VALUES:
        belief = belief.predict(SWITCH | DRIFT) if lag else belief.predict(SWITCH).predict(DRIFT)
        belief = belief.update(SENSOR.observe(value))
    assert isinstance(belief, sb.Particle) and belief.ess == 4000
    assert has(summary(belief), paths.summary(5) | {"log_evidence": paths.log_evidence}, rel=1e-9)


def test_a_grid_that_cannot_take_the_moves_hands_over():
    priors = PRIORS | {"level": dist.Normal(mean=0, sd=3)}
    belief, run = sb.Grid(priors), sb.run(sb.Particle(priors), SENSOR.observe(VALUES), transition=SWITCH | DRIFT)
    for value in VALUES:
        belief = belief.predict(SWITCH | DRIFT).update(SENSOR.observe(value))
    assert isinstance(belief, sb.Particle) and summary(belief) == approx(summary(run.final), rel=1e-9)


def test_the_planner_says_what_is_exact():
    steps = Steps(2, (Move.read(SWITCH | DRIFT, tuple(PRIORS), np.ones(2)),), (SENSOR.observe([1, 2]),))
    assert next(Planner(PRIORS, steps).remarks()).startswith("Exact: level, slope, by a Kalman filter on each particle")
    learned = PRIORS | {"noise": dist.HalfNormal(sd=1)}
    assert not isinstance(Planner(learned, steps).start(), Switching)


def test_smoothing_a_short_series_is_exact_when_every_pair_is_kept(paths):
    table = sb.run(sb.Particle(PRIORS, n=16_000), SENSOR.observe(VALUES), transition=SWITCH | DRIFT, smooth=True).table
    for row in range(len(VALUES)):
        assert has(table.row(row, named=True), paths.summary(row), rel=1e-8)


def test_queries(paths):
    belief, shock = followed().final, paths.paths[:, -1]
    (means, sds), (later, spreads) = paths.normals(5, [1, 0]), paths.normals(5, [1, 2])
    assert belief.prob("level + 2 * slope > 25") == approx(paths.chances @ stats.norm.sf(25, later, spreads), rel=1e-6)
    assert paths.chances @ stats.norm.cdf(belief.marginal("level").quantile(1e-8), means, sds) == approx(1e-8, rel=1e-4)
    assert belief.prob("regime == 'shock'") == approx(paths.chances @ shock)
    next_one = stats.norm.cdf(6, means + 0.5 * shock, np.hypot(sds, np.where(shock, 0.6, 0.2)))
    assert belief.predictive(SENSOR).cdf(6) == approx(paths.chances @ next_one)
    known = paths.summary(5)
    covariance = (belief.sd("level + slope") ** 2 - known["level_sd"] ** 2 - known["slope_sd"] ** 2) / 2
    assert belief.corr("level", "slope") == approx(covariance / known["level_sd"] / known["slope_sd"])
    # These have no closed form, so they come from draws.
    both = paths.chances @ (shock * stats.norm.sf(6, means, sds))
    assert belief.prob("regime == 'shock' and level > 6") == approx(both, rel=0.05)
    assert belief.mean("level**2") == approx(paths.chances @ (means**2 + sds**2), rel=1e-3)
    draws = belief.sample(20_000, seed=1)
    assert np.mean((draws["regime"] == "shock") & (draws["level"] > 6)) == approx(both, rel=0.15)


def test_a_likelihood_of_the_regime_alone_may_be_anything(paths):
    alarm = sb.LogLikelihood(lambda regime: np.log(np.where(regime == "shock", 0.9, 0.1)))
    belief = followed().final.update([alarm, dist.Poisson(mean="3 if regime == 'shock' else 1").observe([2, 4])])
    chances = paths.chances * np.where(paths.paths[:, -1], 0.9, 0.1)
    chances *= stats.poisson.pmf([[2], [4]], np.where(paths.paths[:, -1], 3, 1)).prod(axis=0)
    assert belief.log_evidence == approx(paths.log_evidence + math.log(chances.sum()))
    assert belief.mean("level") == approx(chances @ paths.normals(5, [1, 0])[0] / chances.sum())
    with pytest.raises(sb.ImpossibleObservationError, match="every regime"):
        belief.update(sb.LogLikelihood(lambda regime: np.full(len(regime), -np.inf)))


@pytest.mark.parametrize("limit", [6.5, 7.3])
def test_a_bound_hands_over_to_plain_particles(paths, limit):
    belief = followed().final.update(dist.Normal(mean="level", sd=0.2).observe(sb.above(limit)))
    means, sds = paths.normals(5, [1, 0])
    chances = paths.chances * stats.norm.sf(limit, means, np.hypot(sds, 0.2))
    assert not isinstance(filter_of(belief), Switching) and belief.unknowns == tuple(PRIORS)
    assert belief.log_evidence == approx(paths.log_evidence + math.log(chances.sum()), abs=4 * belief.error)
    assert belief.prob("regime == 'shock'") == approx(chances @ paths.paths[:, -1] / chances.sum(), abs=0.03)
    assert belief.predict(SWITCH | DRIFT).update(SENSOR.observe(7.5)).warning is None
    with pytest.raises(sb.ModelError, match="smoothed only"):
        sb.run(sb.Particle(PRIORS), SENSOR.observe([1, ">2"]), transition=SWITCH | DRIFT, smooth=True)


def test_a_sharp_first_reading_with_no_closed_form_is_still_tempered():
    belief = sb.Particle(PRIORS).predict(SWITCH | DRIFT).update(dist.StudentT(df=9, loc="level", scale=1e-5).observe(2))
    assert belief.sd("level") == approx(1e-5 * math.sqrt(9 / 7), rel=0.1)


def test_a_saved_belief_goes_on_as_the_whole_series_does_from_its_record_alone():
    values = np.cumsum(np.random.default_rng(0).normal(size=30))
    whole, half = followed(values, n=200), followed(values[:15], n=200).final
    bare = {key: part for key, part in json.loads(sb.dumps(half)).items() if key != "cache"}
    assert whole.final.error > 0
    for copy in sb.loads(sb.dumps(half)), sb.loads(json.dumps(bare)), pickle.loads(pickle.dumps(half)):
        assert summary(sb.run(copy, SENSOR.observe(values[15:]), transition=SWITCH | DRIFT).final) == summary(
            whole.final
        )


def test_two_discrete_unknowns_move_as_their_joint_chain_does():
    flip, fault = np.array([[0.7, 0.3], [0.2, 0.8]]), np.array([[0.9, 0.1], [0.0, 1.0]])
    level, values = {"x": dist.Normal(mean=0, sd=2)}, [0.1, 2.5, 2.9]

    def markov(table):
        return sb.Markov({i: dict(enumerate(row)) for i, row in enumerate(table)})

    pair = sb.Particle({"a": dist.Bernoulli(p=0.5), "b": dist.Bernoulli(p="0.2 * a")} | level)
    moves = {"a": markov(flip), "b": sb.Jump(0.1, dist.Categorical({1: 1.0})), "x": sb.RandomWalk("0.1 + a")}
    apart = sb.run(pair, dist.Normal(mean="x + 2 * b", sd=0.5).observe(values), transition=moves).final
    one = sb.Particle({"k": dist.Categorical({0: 0.5, 1: 0, 2: 0.4, 3: 0.1})} | level)
    moves = {"k": markov(np.kron(flip, fault)), "x": sb.RandomWalk("0.1 + (k > 1)")}
    joint = sb.run(one, dist.Normal(mean="x + 2 * (k in [1, 3])", sd=0.5).observe(values), transition=moves).final
    assert (apart.log_evidence, apart.mean("2 * a + b")) == approx((joint.log_evidence, joint.mean("k")), rel=1e-9)


# A long series: the level walks, with outliers on one row in ten, and shifts that the model thinks all but impossible.
CHANCES, STEPS, NOISES = np.array([0.9 - 1e-6, 0.1, 1e-6]), [0.3, 0.3, 6], [1, 6, 1]
WALK = """
[prior]
kind = "Categorical({'usual': 1, 'outlier': 0, 'shift': 0})"
x = "Normal(mean=0, sd=3)"
[[predict]]
kind = "Categorical({'usual': 0.9 - 1e-6, 'outlier': 0.1, 'shift': 1e-6})"
[[predict]]
x = "RandomWalk(sd=6 if kind == 'shift' else 0.3)"
[[update]]
value = "y"
dist = "Normal(mean=x, sd=6 if kind == 'outlier' else 1)"
"""


@pytest.fixture(scope="module")
def walk():
    """The readings, the cells, the log evidence, and the filtered and smoothed masses by row, regime and cell."""
    rng, x = np.random.default_rng(1), np.arange(-60, 60, 0.1)
    values = np.cumsum(rng.normal(0, 0.3, 120)) + 12 * (np.arange(120) >= 30)
    values += rng.normal(size=120) * np.where(rng.random(120) < 0.1, 6, 1)
    values[70:80] = np.nan
    moves = np.array([p * 0.1 * stats.norm.pdf(x[:, None], x, sd) for p, sd in zip(CHANCES, STEPS, strict=True)])
    fits = np.nan_to_num(stats.norm.pdf(values[:, None, None], x, np.c_[NOISES]), nan=1)
    filtered, futures = [0.1 * stats.norm.pdf(x, 0, 3)[None]], [np.ones(len(x))]
    for fit, later in zip(fits, fits[::-1], strict=True):
        filtered.append(moves @ filtered[-1].sum(axis=0) * fit)
        futures.append(np.einsum("kij,ki->j", moves, later * futures[-1]))
    filtered = np.array(filtered[1:])
    smoothed, totals = filtered * np.array(futures[-2::-1])[:, None], filtered.sum(axis=(1, 2), keepdims=True)
    return values, x, np.log(totals.ravel()), filtered / totals, smoothed / totals[-1]


def run_walk(values, more="", **options):
    data = pl.DataFrame({"y": values}, nan_to_null=True)
    return sb.Scenario.from_dict(tomllib.loads(WALK + more)).run(data, **options).table


@pytest.mark.parametrize("smooth", [False, True])
def test_a_long_series_agrees_with_a_fine_grid(walk, smooth):
    values, x, log_evidence, *masses = walk
    table, masses = run_walk(values, smooth=smooth), masses[smooth]
    means = masses.sum(axis=1) @ x
    sds = np.sqrt(masses.sum(axis=1) @ x**2 - means**2)
    assert table["warning"].is_null().all()
    assert np.all(np.abs(table["log_evidence"].to_numpy() - log_evidence) < 0.01 + 4 * table["error"].to_numpy())
    assert np.abs([table["x_mean"] - means, table["x_sd"] - sds] / sds).max() < 0.1
    assert table["kind_outlier"].to_numpy() == approx(masses[:, 1].sum(axis=1), abs=0.02)
    assert np.abs(np.log(table["kind_shift"].to_numpy() / masses[:, 2].sum(axis=1))).max() < math.log(1.5)
    assert not smooth or table["kind_shift"].arg_max() == 30


def test_small_probabilities_are_right_or_loud(walk):
    values, x, _, filtered, _ = walk
    with pytest.warns(sb.AccuracyWarning, match="tail"):
        table = run_walk(values, '[report]\np = "prob(x > 17.05)"')
    truth, quiet = filtered.sum(axis=1) @ (x > 17.05), table["warning"].is_null().to_numpy()
    ratios = np.maximum(table["p"].to_numpy(), 1e-9) / np.maximum(truth, 1e-9)
    assert np.all(np.abs(np.log(ratios[quiet])) < math.log(1.5))
    assert quiet.mean() > 0.9 and np.any(quiet & (truth > 1e-9) & (truth < 1e-6))


@pytest.mark.parametrize(("condition", "is_loud"), [("x > 17", True), ("kind == 'shift'", False)])
def test_smoothing_confirms_a_rare_regime_but_not_a_far_tail(walk, condition, is_loud):
    with pytest.warns(sb.AccuracyWarning, match="tail") if is_loud else contextlib.nullcontext():
        table = run_walk(walk[0][:6], f'[report]\np = "prob({condition})"', smooth=True)
    assert table["p"].max() < 1e-3 and table["warning"].is_not_null().to_list()[:-1] == [is_loud] * 5


def test_a_fleet_of_rival_models_goes_on_from_its_state(walk, tmp_path):
    rivals = """
        [data]
        key = "site"
        time = "t"
        [model.narrow]
        [model.wide]
        prior = { x = "Normal(mean=0, sd=30)" }
    """
    (path := tmp_path / "walk.toml").write_text(WALK + rivals, encoding="utf-8")
    rows = [{"site": "ab"[i % 2], "t": i // 2, "y": y} for i, y in enumerate(walk[0][:24])]
    whole = sb.Scenario.load(path).run(pl.DataFrame(rows), latest=True).table
    for part in rows[:18], rows[18:]:
        with sb.Monitor(path, tmp_path / "walk.state") as monitor:
            monitor.add(part)
            latest = monitor.latest()
    assert 0 < whole["error"].min() <= whole["error"].max() < 0.01
    for column in "x_mean", "kind_shift", "model_wide", "log_evidence":
        assert latest[column].to_list() == approx(whole[column].to_list(), rel=1e-9)


def test_too_few_particles_are_loud():
    """Two stories that stay rivals, under a level that never forgets which rows were outliers."""
    values = np.tile([-4.0, 4.0], 40) + np.random.default_rng(0).normal(size=80)
    priors = {"wild": dist.Bernoulli(p=0.5), "x": dist.Normal(mean=0, sd=5)}
    moves = {"wild": priors["wild"], "x": sb.RandomWalk(0.01)}
    with pytest.warns(sb.AccuracyWarning, match="too few independent draws"):
        sb.run(sb.Particle(priors, n=64), dist.Normal(mean="x", sd="1 + 5 * wild").observe(values), transition=moves)


def test_a_forecast_takes_the_regimes_along(walk):
    values, x, _, filtered, _ = walk
    row = run_walk(values[:20], '[report]\nspread = "sd(x, ahead=5)"').row(-1, named=True)
    assert row["spread"] ** 2 == approx(row["x_sd"] ** 2 + 5 * CHANCES @ np.square(STEPS), rel=1e-3)
    assert row["x_mean"] == approx(filtered[19].sum(axis=0) @ x, abs=0.01)
