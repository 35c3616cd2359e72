"""Batches with a filter for each value of some parameters, against textbook recursions run a value at a time."""

import math

import numpy as np
import pytest
from pytest import approx
from scipy import linalg, special, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.expr import pack, parse
from seqbayes.filters.exact.chain import filter as chain_filter
from seqbayes.filters.exact.chain.filter import ChainBatch
from seqbayes.filters.exact.kalman import filter as kalman_filter
from seqbayes.filters.exact.kalman.filter import KalmanBatch
from seqbayes.filters.exact.kalman.plan import Operation, moving
from seqbayes.filters.steps import Steps
from seqbayes.kernels import compiler, kalman, lanes
from seqbayes.likelihoods.base import LogLikelihood, StateLikelihood
from seqbayes.transitions import LinearStep, Move

NAN, DEAD = math.nan, -math.inf
GAPS = np.array([0.0, 1, 2, 0, 1, 3, 1])
VALUES = np.array([1.0, 3, NAN, 2, 0, 4, 2])
LOADS = np.array([0.5, 1, NAN, 2, 1, 1.5, 1])
COUNTS = np.array([1.0, 2, 1, 1, 0, 3, 1])
LEVEL = {"x": dist.Normal(mean=0, sd=10)}
COIN = {"s": dist.Bernoulli(p=0.3)}


@pytest.fixture(autouse=True, params=["plain", "plain in runs", "compiled", "in tiles"])
def way(request, monkeypatch):
    monkeypatch.setattr(compiler, "PATIENCE_SECONDS", math.inf if "plain" in request.param else -1.0)
    if request.param == "plain in runs":
        monkeypatch.setattr(lanes, "PLAIN_LANES", 3)
    for module in (chain_filter, kalman_filter) if request.param == "in tiles" else ():
        monkeypatch.setattr(module, "_TILE", 30)


def steps_of(priors, transitions, *likelihoods, gaps=GAPS, **covariates):
    """The parameters are left out of the checks, as they are no unknowns of the batch."""
    read = {name: Move.read(step, (name,), 1.0, dict.fromkeys("abpwxys", 1.0)) for name, step in transitions.items()}
    move = Move({name: each.transitions[name] for name, each in read.items()}, gaps, covariates)
    return Steps(len(gaps), (move,), likelihoods)


def run(kind, priors, steps, *, latest=True, **parameters):
    parameters = {name: pack(values) for name, values in parameters.items()}
    count = len(next(iter(parameters.values())))
    return kind.for_each(priors, parameters, count).scan_each(
        steps, parameters, np.array([0, len(steps)]), latest=latest
    )


def test_chains_share_the_tables_that_use_no_parameter(monkeypatch):
    rates, tiles = np.linspace(0.1, 2, 40), []
    seen = dist.Normal(mean="s", sd=1).observe(VALUES)
    steps = steps_of(COIN, {"s": sb.Markov(rates={0: {1: "a"}})}, seen, gaps=np.ones(len(VALUES)))
    assert len(chain_filter.plan_each(steps, "s", (0, 1), {"a": rates})[1]) == 8 * len(rates) + 2 * 5
    monkeypatch.setattr(chain_filter, "_TILE", 300)
    plan = chain_filter.plan_each
    monkeypatch.setattr(chain_filter, "plan_each", lambda *given: tiles.append(len(given[0])) or plan(*given))
    found = run(ChainBatch, COIN, steps, a=rates).log_likelihoods
    assert tiles == [len(VALUES)], "each matrix is worked out once"
    for rate, log_likelihood in zip(rates, found, strict=True):
        weights, matrix = np.array([0.7, 0.3]), linalg.expm([[-rate, rate], [0, 0]])
        for y in VALUES:
            weights = weights @ matrix * (1 if math.isnan(y) else stats.norm.pdf(y, [0, 1]))
        assert log_likelihood == approx(math.log(weights.sum()), rel=1e-12)


def textbook_kalman(a, b):
    mean, cov, total = np.array([a, 2 * a * a]), np.array([[1, 2 * a], [2 * a, 4 * a * a + b * b]]), 0.0
    for dt, y, load, count in zip(GAPS, VALUES, LOADS, COUNTS, strict=True):
        if dt:
            matrix = np.array([[a, dt], [0, 1]])
            mean, cov = matrix @ mean + [b, 0], matrix @ cov @ matrix.T + np.diag([0.25, b * b * dt])
        for _ in range(0 if math.isnan(y) else int(count)):
            slopes = np.array([load, a])
            residual, variance = y - slopes @ mean - b * load, slopes @ cov @ slopes + b * b + 0.01
            total += stats.norm.logpdf(residual, 0, math.sqrt(variance))
            gain = cov @ slopes / variance
            mean, cov = mean + gain * residual, cov - np.outer(gain, gain) * variance
        yield *mean, *np.sqrt(np.diag(cov)), total


@pytest.mark.parametrize("count", [1, 3, 19])
def test_kalman_filters_take_parameters_wherever_a_covariate_can_go(count):
    a, b = np.random.default_rng(0).uniform(0.3, 1.2, (2, count))
    priors = {"x": dist.Normal(mean="a", sd=1), "y": dist.Normal(mean="2 * a * x", sd="b")}
    moves = {"x": dist.Normal(mean="a * x + dt * y + b", sd=0.5), "y": sb.RandomWalk(sd="b")}
    seen = dist.Normal(mean="w * (x + b) + a * y", sd="b", noise=0.1).observe(VALUES, w=LOADS).counting(COUNTS)
    steps = steps_of(priors, moves, seen)
    expected = np.array([list(textbook_kalman(*pair)) for pair in zip(a, b, strict=True)]).transpose(2, 1, 0)
    for latest, rows in (False, slice(None)), (True, slice(-1, None)):
        found = run(KalmanBatch, priors, steps, latest=latest, a=a, b=b).summaries()
        for name, column in zip(["x_mean", "y_mean", "x_sd", "y_sd", "log_evidence"], expected, strict=True):
            assert found[name] == approx(column[rows].ravel(), rel=1e-10)


def test_a_kalman_filter_dies_alone_on_the_row_of_its_fault():
    priors = {"x": dist.Normal(mean=0, sd="p")}
    steps = steps_of(priors, {"x": sb.RandomWalk(sd="1 - sqrt(a)")}, dist.Normal(mean="x", sd="log(b)").observe(VALUES))
    cases = [  # p, a, b, and the log likelihood from the row of death on
        (1, 0.5, 2, 0, 7),
        (-1, 0.5, 2, DEAD, 0),
        (1e200, 0.5, 2, DEAD, 0),
        (NAN, 0.5, 2, NAN, 0),
        (1, 4, 2, DEAD, 1),
        (1, -1, 2, NAN, 1),
        (1, 0.5, 0.5, DEAD, 0),
        (1, 0.5, -1, NAN, 0),
        (1, 1, 1, DEAD, 1),  # an exact reading of what is known, and is something else
        (1, -1, 0.5, DEAD, 0),
    ]
    p, a, b, fates, rows = np.array(cases).T
    batch = run(KalmanBatch, priors, steps, latest=False, p=p, a=a, b=b)
    found, dead = batch.log_likelihoods.reshape(7, -1), np.arange(7)[:, None] >= rows
    assert np.isfinite(found[~dead]).all()
    np.testing.assert_array_equal(found[dead], np.broadcast_to(fates, dead.shape)[dead])
    assert np.isfinite(batch.prob(parse("x > 1"), {}) + batch.summaries()["x_sd"]).all()


def test_filters_that_take_one_row_each_stop_alone_and_keep_their_beliefs():
    rng, count = np.random.default_rng(1), 20
    means, variances = rng.normal(size=(2, count)), rng.uniform(1, 2, (2, count))
    matrices, roots = rng.normal(size=(2, count, 2, 2))
    matrices[7], values = 1e200, rng.normal(size=count)
    start = KalmanBatch.from_factors(("x", "y"), means, variances, np.repeat(np.eye(2)[..., None], count, axis=2))
    start.columns[-1] = before = np.where(np.arange(count) == 3, DEAD, -2.0)
    read = Operation(kalman.READ, values, (np.array([[1.0, 0]]), np.ones(1), np.zeros(1)))
    later, taken = start.apply([moving(LinearStep(matrices, np.zeros(2), roots), True), read])
    assert taken.tolist() == [k != 7 for k in range(count)] and (later.columns[:, 7] == start.columns[:, 7]).all()
    for k in np.flatnonzero(taken):
        mean, cov = matrices[k] @ means[:, k], matrices[k] * variances[:, k] @ matrices[k].T + roots[k] @ roots[k].T
        gain, sd = cov[0] / (cov[0, 0] + 1), math.sqrt(cov[0, 0] + 1)
        assert later.means[:, k] == approx(mean + gain * (values[k] - mean[0]))
        assert later.roots[k] @ later.roots[k].T == approx(cov - np.outer(gain, cov[0]))
        assert later.columns[-1, k] == approx(before[k] + stats.norm.logpdf(values[k], mean[0], sd))


def test_a_local_level_keeps_its_accuracy_with_wild_sds():
    drift, noise = (each.ravel() for each in np.meshgrid(*[10.0 ** np.array([-100, -20, 0, 20, 100])] * 2))
    steps = steps_of(LEVEL, {"x": sb.RandomWalk(sd="a")}, dist.Normal(mean="x", sd="b").observe(VALUES))
    mean, variance, total = VALUES[0], noise**2, 0.0
    for dt, y in zip(GAPS[1:], VALUES[1:], strict=True):
        variance = variance + drift**2 * dt
        if not math.isnan(y):
            whole = variance + noise**2
            total += stats.norm.logpdf(y, mean, np.sqrt(whole))
            mean, variance = mean + variance / whole * (y - mean), variance / whole * noise**2
    found = run(KalmanBatch, {"x": dist.Flat()}, steps, a=drift, b=noise)
    assert found.log_likelihoods == approx(total, rel=1e-12)
    held = drift < 1e150 * noise  # beyond, the ratio of the variances underflows, and a reading counts as exact
    assert found.sds(0)[held] == approx(np.sqrt(variance[held]), rel=1e-12, abs=0)


def test_a_move_in_blocks_gives_the_normal_density_of_all_the_readings():
    names, a = ("u", "v", "w", "x", "y"), np.linspace(0.5, 2, 9)
    block = sb.Linear([[1, 1], [-0.5, 0.8]], [[2, 1], [1, 1]])
    moves = {("u", "v"): block, "w": sb.RandomWalk(sd="a"), ("x", "y"): block}
    steps = Steps(
        7,
        (Move.read(moves, names, np.ones(7), {"a": np.ones(7)}),),
        (dist.Normal(mean="u + w + y", sd=1).observe(VALUES),),
    )
    found = run(KalmanBatch, dict.fromkeys(names, dist.Normal(mean=0, sd=0)), steps, a=a)
    matrix, cov, seen = [[1, 1], [-0.5, 0.8]], [[2, 1], [1, 1]], ~np.isnan(VALUES)
    echoes = [[1, 0, 1, 0, 1] @ np.linalg.matrix_power(linalg.block_diag(matrix, 1, matrix), lag) for lag in range(7)]
    design = np.array([np.concatenate([echoes[t - s] * (s <= t) for s in range(7)]) for t in range(7)])[seen]
    for sd, log_likelihood in zip(a, found.log_likelihoods, strict=True):
        joint = design @ linalg.block_diag(*[cov, sd**2, cov] * 7) @ design.T + np.eye(6)
        assert log_likelihood == approx(stats.multivariate_normal.logpdf(VALUES[seen], cov=joint), rel=1e-10)


def test_a_state_too_faint_for_a_float_comes_back():
    states, sd = np.arange(6), np.array([1.0, 1e-2, 1e-3])
    table = {i: {i: 0.5, i + 1: 0.5} for i in range(5)} | {5: {5: 1}}
    priors, values = {"s": dist.Categorical(dict.fromkeys(range(6), 1 / 6))}, [5.0, 0, 0, 0, 0, 1, 1]
    seen = dist.Normal(mean="s", sd="a").observe(values)
    found = run(ChainBatch, priors, steps_of(priors, {"s": sb.Markov(table)}, seen, gaps=np.ones(7)), a=sd)
    log_table = [[math.log(table[i][j]) if j in table[i] else DEAD for j in states] for i in states]
    logs = np.full((3, 6), -math.log(6))
    for y in values:
        moved = special.logsumexp(logs[..., None] + log_table, axis=1)
        logs = moved + stats.norm.logpdf(y, states, sd[:, None])
    assert found.log_likelihoods == approx(special.logsumexp(logs, axis=1), rel=1e-12)


def textbook_chain(start, matrix, log_likelihood):
    chances, total = np.array(start), 0.0
    for dt, y, load in zip(GAPS, VALUES, LOADS, strict=True):
        chances = chances @ matrix(int(dt)) if dt else chances
        if not math.isnan(y):
            chances = chances * np.exp(log_likelihood(y, load))
            chances, total = chances / chances.sum(), total + math.log(chances.sum())
        yield chances[1], total


CHAINS = {
    "table": (
        sb.Markov({0: {0: "1 - p", 1: "p"}, 1: {0: 0.2, 1: 0.8}}),
        lambda p, dt: np.linalg.matrix_power([[1 - p, p], [0.2, 0.8]], dt),
    ),
    "rates": (sb.Markov(rates={0: {1: "p"}, 1: {0: 2}}), lambda p, dt: linalg.expm(np.array([[-p, p], [2, -2]]) * dt)),
    "jump": (
        sb.Jump("p", dist.Bernoulli(p=0.4)),
        lambda p, dt: (1 - p) ** dt * np.eye(2) + (1 - (1 - p) ** dt) * np.array([0.6, 0.4]),
    ),
    "redraw": (dist.Bernoulli(p="p if s else 0.1"), lambda p, dt: np.array([[0.9, 0.1], [1 - p, p]])),
    "fixed": (sb.Markov({0: {1: 1}, 1: {0: 1}}), lambda p, dt: np.linalg.matrix_power([[0, 1], [1, 0]], dt)),
    "still": (None, lambda p, dt: np.eye(2)),
}


@pytest.mark.parametrize("kind", CHAINS)
def test_chains_take_parameters_in_their_priors_moves_and_likelihoods(kind):
    (step, matrix), (p, a) = CHAINS[kind], np.random.default_rng(1).uniform(0.1, 0.9, (2, 11))
    priors = {"s": dist.Bernoulli(p="a")}
    steps = steps_of(priors, {"s": step} if step else {}, dist.Poisson(mean="w * (a + 2 * s)").observe(VALUES, w=LOADS))

    def follow(p, a):
        rates = np.array([a, a + 2])
        return list(
            textbook_chain([1 - a, a], lambda dt: matrix(p, dt), lambda y, w: stats.poisson.logpmf(y, w * rates))
        )

    chances, totals = np.array(list(map(follow, p, a))).transpose(2, 1, 0)
    for latest, rows in (False, slice(None)), (True, slice(-1, None)):
        found = run(ChainBatch, priors, steps, latest=latest, p=p, a=a)
        assert found.summaries()["s_1"] == approx(chances[rows].ravel(), rel=1e-10)
        assert found.log_likelihoods == approx(totals[rows].ravel(), rel=1e-10)


@pytest.mark.parametrize("kind", ["table", "rates", "jump", "redraw"])
def test_a_chain_dies_alone_on_the_row_of_its_fault(kind):
    priors = {"s": dist.Bernoulli(p="a")}
    steps = steps_of(priors, {"s": CHAINS[kind][0]}, dist.Poisson(mean="log(b)").observe(VALUES))
    cases = [  # a, p, b, and the log likelihood from the row of death on
        (0.5, 0.5, 2, 0, 7),
        (2, 0.5, 2, DEAD, 0),
        (NAN, 0.5, 2, NAN, 0),
        (0.5, -1, 2, DEAD, 1),
        (0.5, NAN, 2, NAN, 1),
        (0.5, 0.5, 1, DEAD, 0),
        (0.5, 0.5, 0.5, DEAD, 0),
        (0.5, 0.5, -1, NAN, 0),
    ]
    a, p, b, fates, rows = np.array(cases).T
    batch = run(ChainBatch, priors, steps, latest=False, a=a, p=p, b=b)
    found, dead = batch.log_likelihoods.reshape(7, -1), np.arange(7)[:, None] >= rows
    assert np.isfinite(found[~dead]).all()
    np.testing.assert_array_equal(found[dead], np.broadcast_to(fates, dead.shape)[dead])
    assert np.isfinite(batch.prob(parse("s == 1"), {})).all()


def test_a_chain_takes_functions_and_tables_as_likelihoods():
    likelihoods = LogLikelihood(lambda s, a: -a * s), StateLikelihood.read("s", {0: 0.5, 1: 0.25})
    found = run(ChainBatch, COIN, Steps(1, (), likelihoods), a=[1.0, 2.0, NAN])
    assert found.log_likelihoods == approx(np.log(0.35 + 0.075 * np.exp([-1, -2, NAN])), nan_ok=True)


def test_a_parameter_may_be_a_label():
    seen = dist.Normal(mean="x", sd="1 if a == 'fine' else 5").observe([2.0])
    found = run(KalmanBatch, LEVEL, Steps(1, (), (seen,)), a=["fine", "coarse"])
    assert found.log_likelihoods == approx(stats.norm.logpdf(2, 0, np.sqrt([101, 125])))


def test_a_fault_that_is_no_parameters_is_raised():
    with pytest.raises(sb.ModelError, match="whole steps"):
        run(ChainBatch, COIN, steps_of(COIN, {"s": CHAINS["table"][0]}, gaps=GAPS / 2), p=[0.5, 2.0])
    with pytest.raises(sb.ModelError, match="outside its domain"):
        run(KalmanBatch, LEVEL, steps_of(LEVEL, {"x": sb.RandomWalk(sd="w")}, w=-GAPS), a=[1.0])
