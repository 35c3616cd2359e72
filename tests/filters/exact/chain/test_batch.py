import itertools

import numpy as np
import pytest
from inside import after_row, batch_of, scanned, smoothed_batch, summary
from pytest import approx
from scipy import linalg, special, stats

import seqbayes as sb
from seqbayes import dist, threads
from seqbayes.beliefs.belief import belief_of
from seqbayes.expr import parse
from seqbayes.filters.exact import blocks
from seqbayes.filters.exact.chain import forward, plan
from seqbayes.filters.exact.chain.filter import ChainBatch
from seqbayes.filters.steps import Steps
from seqbayes.transitions import Move

PRIOR = sb.Categorical({0: 0.7, 1: 0.3, 2: 0})
DECAY = np.array([[0.9, 0.1, 0], [0, 0.8, 0.2], [0, 0, 1]])
RATES = np.array([[0, 0.3, 0], [0.1, 0, 0.2], [0, 0.05, 0]])
READING = dist.Normal(mean="x", sd=0.5)


def written(matrix):
    return {i: {j: p for j, p in enumerate(row) if p} for i, row in enumerate(matrix.tolist())}


def moving(step, dt, **covariates):
    return Move.read(step, ("x",), np.asarray(dt, float), {k: np.asarray(v, float) for k, v in covariates.items()})


def fleet_of(count):
    return batch_of(PRIOR).take(np.zeros(count, int))


@np.errstate(divide="ignore")
def reference(prior, matrices, log_likelihoods):
    """The log of the joint probability of each state and the rows so far."""
    logs, rows = np.log(prior), []
    for matrix, row in zip(matrices, log_likelihoods, strict=True):
        logs = special.logsumexp(logs[:, None] + np.log(matrix), axis=0) + row
        rows.append(logs)
    return np.array(rows)


def assert_follows(batch, joint):
    evidence = special.logsumexp(joint, axis=1)
    assert batch.log_evidence == approx(evidence, rel=1e-10)
    assert approx(joint - evidence[:, None], rel=1e-9, abs=1e-9) == batch.log_chances.T


def test_a_series_passes_in_and_out_of_log_space(either_way):
    y, gaps = [0, 1, 400, np.nan, 2, -400, 0, 2, 0.5], [0, 1, 2, 1, 3, 1, 0, 5, 1]
    batch = scanned(PRIOR, Steps(9, (moving(sb.Markov(written(DECAY)), gaps),), (READING.observe(y),)))
    logs = np.nan_to_num(stats.norm.logpdf(np.array(y)[:, None], [0, 1, 2], 0.5))
    assert_follows(batch, reference([0.7, 0.3, 0], [np.linalg.matrix_power(DECAY, gap) for gap in gaps], logs))
    assert not batch.in_logs[1] and batch.in_logs[2] and not batch.in_logs[-1]


@pytest.mark.parametrize("size", [13, 45])
def test_many_states(either_way, size):
    rng = np.random.default_rng(size)
    matrix, y = rng.dirichlet(np.ones(size), size), rng.uniform(0, size, 12)
    steps = Steps(12, (moving(sb.Markov(written(matrix)), np.ones(12)),), (READING.observe(y),))
    joint = reference(np.full(size, 1 / size), [matrix] * 12, stats.norm.logpdf(y[:, None], range(size), 0.5))
    assert_follows(scanned(sb.Categorical(dict.fromkeys(range(size), 1 / size)), steps), joint)


@pytest.mark.parametrize("value", [0, 12])
def test_a_state_at_either_end_fades_slowly_beyond_any_float(either_way, value):
    steps = Steps(45, (), (dist.Normal(mean="x", sd=2).observe([value] * 45),))
    joint = np.log(1 / 13) + np.outer(np.arange(1, 46), stats.norm.logpdf(value, range(13), 2))
    assert_follows(scanned(sb.Categorical(dict.fromkeys(range(13), 1 / 13)), steps), joint)


@pytest.mark.parametrize("room", [plan.MAX_ENTRIES, 9 * 40])
def test_rates_over_gaps_that_all_differ(monkeypatch, room):
    monkeypatch.setattr(plan, "MAX_ENTRIES", room)
    rng = np.random.default_rng(0)
    gaps, y = rng.lognormal(0, 2, 400) * (rng.random(400) > 0.1), rng.uniform(0, 2, 400)
    batch = scanned(PRIOR, Steps(400, (moving(sb.Markov(rates=written(RATES)), gaps),), (READING.observe(y),)))
    matrices = linalg.expm((RATES - np.diag(RATES.sum(axis=1))) * gaps[:, None, None])
    assert_follows(batch, reference([0.7, 0.3, 0], matrices, stats.norm.logpdf(y[:, None], [0, 1, 2], 0.5)))


def test_distinct_gaps_share_a_few_matrices():
    gaps = np.random.default_rng(0).uniform(1, 100, 20_000)
    steps = Steps(len(gaps), (moving(sb.Markov(rates=written(RATES)), gaps),))
    assert len(plan.Plan.of(steps, "x", (0.0, 1.0, 2.0)).matrices[0]) < 300


def mixed_steps(rows, seed=0):
    """Every kind of move, with covariates that are blank where an event does not happen."""
    rng = np.random.default_rng(seed)
    event = rng.random(rows) < 0.3
    chance = np.where(event, rng.random(rows), np.nan)
    moves = (
        moving(sb.Markov(rates={0: {1: "load"}, 1: {2: 0.2}}), rng.integers(0, 3, rows), load=rng.random(rows)),
        moving(dist.Binomial(n="x", p="p"), event, p=chance),
        moving(sb.Jump(0.05, dist.Categorical({0: 0.5, 2: 0.5})), rng.random(rows)),
        moving(sb.Forget("keep", dist.Binomial(n=2, p=0.4)), event, keep=chance),
    )
    counts = dist.Poisson(mean="(x + 1) * km").observe(rng.choice([0, 1, 2, None, ">1"], rows), km=rng.random(rows))
    return Steps(rows, moves, (counts, READING.observe(rng.integers(0, 3, rows))))


def test_a_series_equals_the_loop(either_way):
    steps, belief = mixed_steps(25), PRIOR
    columns = scanned(PRIOR, steps).summaries()
    for row in range(25):
        belief = after_row(steps, belief, row)
        assert {name: column[row] for name, column in columns.items()} == approx(summary(belief), rel=1e-9)


def test_a_key_has_the_same_answer_alone_and_in_a_fleet(either_way):
    steps, starts = mixed_steps(30), np.array([0, 0, 7, 8, 8, 30, 30])
    every, taken = fleet_of(6).scan(steps, starts, latest=False)
    latest, _ = fleet_of(6).scan(steps, starts, latest=True)
    assert list(taken) == [0, 7, 1, 0, 22, 0]
    assert every.chances[:, 8:] == approx(scanned(PRIOR, steps.take(slice(8, 30))).chances, rel=1e-9)
    assert np.array_equal(latest.chances[:, [1, 2, 4]], every.chances[:, [6, 7, 29]])
    assert belief_of(latest[3]).probabilities == PRIOR.probabilities


def test_threads_change_nothing(monkeypatch):
    rng, rows = np.random.default_rng(0), 500_000
    starts = np.unique([0, *rng.integers(0, 200_000, 3000), rows])
    steps = Steps(
        rows,
        (moving(sb.Markov(rates=written(RATES)), rng.integers(0, 4, rows)),),
        (READING.observe(rng.integers(0, 3, rows)),),
    )
    results = []
    for cores in 1, 3:
        monkeypatch.setattr(blocks, "cores", lambda cores=cores: cores)
        results.append(fleet_of(len(starts) - 1).scan(steps, starts, latest=True)[0])
    assert np.array_equal(results[0].weights, results[1].weights)
    for key in 2500, len(starts) - 2:
        alone = scanned(PRIOR, steps.take(slice(starts[key], starts[key + 1])))
        assert results[1].log_evidence[key] == approx(alone.log_evidence[-1], rel=1e-12)


@pytest.mark.parametrize("latest", [False, True])
def test_a_key_stops_short_of_an_impossible_row(either_way, latest):
    sure = dist.Bernoulli(p="x == 0").observe([0, 0, 1, 0, 1, 1])
    steps = Steps(6, (moving(sb.Markov(written(DECAY)), np.ones(6)),), (sure,))
    batch, taken = fleet_of(2).scan(steps, np.array([0, 4, 6]), latest=latest)
    assert (list(taken), len(batch)) == ([2, 2], 2 if latest else 4)
    assert summary(belief_of(batch[0 if latest else 1])) == approx(
        summary(after_row(steps, after_row(steps, PRIOR, 0), 1))
    )


def test_a_long_series_stops_short_of_a_bad_row_in_a_later_block():
    gaps = np.ones(500_000)
    gaps[400_001] = 0.5
    batch = scanned(PRIOR, Steps(len(gaps), (moving(sb.Markov(written(DECAY)), gaps),)))
    assert len(batch) == 400_001
    assert batch.log_chances[0, -1] == approx(np.log(0.7) + 400_001 * np.log(0.9), rel=1e-9)


def test_a_key_stops_short_of_a_row_that_would_raise():
    steps = Steps(7, (moving(sb.Markov(written(DECAY)), [1, 1, 2, 1, 1, 0.5, 1]),))
    assert len(scanned(PRIOR, steps)) == 5
    with pytest.raises(sb.ModelError, match="whole steps") as caught:
        smoothed_batch(PRIOR, steps)
    assert caught.value.row == 5


@pytest.mark.parametrize("y", [[0, 1.5, np.nan, 0.2, 2], [0, 300, 1, -300, 0]])
def test_smoothing_equals_a_sum_over_all_paths(either_way, y):
    gaps, repaired = [1, 2, 0, 3, 1], [0, 0, 1, 0, 1]
    repair = np.array([[1, 0, 0], [0.5, 0.5, 0], [0, 1, 0]])
    moves = moving(sb.Markov(written(DECAY)), gaps), moving(sb.Markov(written(repair)), repaired)
    power = np.linalg.matrix_power
    paths = np.array(list(itertools.product(range(3), repeat=6)))
    with np.errstate(divide="ignore"):
        logs = np.log([0.7, 0.3, 0])[paths[:, 0]] + np.nansum(stats.norm.logpdf(y, paths[:, 1:], 0.5), axis=1)
        for row in range(5):
            logs += np.log(power(DECAY, gaps[row]) @ power(repair, repaired[row]))[paths[:, row], paths[:, row + 1]]
    expected = [[special.logsumexp(logs[paths[:, row + 1] == state]) for row in range(5)] for state in range(3)]
    smoothed = smoothed_batch(PRIOR, Steps(5, moves, (READING.observe(y),)))
    assert smoothed.log_chances == approx(np.array(expected) - special.logsumexp(logs), abs=1e-8)


def test_one_row_is_smoothed_as_it_is_filtered():
    steps = Steps(1, (), (READING.observe([1]),))
    assert smoothed_batch(PRIOR, steps).chances == approx(scanned(PRIOR, steps).chances)


def test_forgetting_cannot_be_smoothed():
    with pytest.raises(sb.ModelError, match="Forget"):
        smoothed_batch(PRIOR, mixed_steps(10))


def test_a_key_is_smoothed_alike_alone_and_in_a_fleet():
    mixed, starts = mixed_steps(20), [0, 7, 7, 8, 17, 20]
    steps = Steps(20, mixed.moves[:-1], mixed.likelihoods)
    alone = [smoothed_batch(PRIOR, steps.take(slice(a, b))).chances for a, b in itertools.pairwise(starts) if a < b]
    assert fleet_of(5).smooth(steps, np.array(starts)).chances == approx(np.hstack(alone), rel=1e-9)


def test_each_key_has_its_own_prior():
    shares = {"share": np.array([0.1, 1e-200, 1])}
    for prior in dist.Bernoulli(p="share"), dist.Categorical({0: "1 - share", 1: "share"}):
        batch = ChainBatch.from_priors({"on": prior}, shares, 3)
        assert batch.summaries()["on_1"] == approx(shares["share"], rel=1e-12, abs=0)
    assert ChainBatch.from_priors({"x": READING}, {}, 1) is None
    assert ChainBatch.from_priors(dict.fromkeys("ab", dist.Bernoulli(p=0.5)), {}, 1) is None


def test_columns_of_queries_equal_single_queries():
    batch, limits = scanned(PRIOR, mixed_steps(4)), np.array([0.0, 1, 2, 1])
    decay, flag = sb.Markov(written(DECAY)), dist.Bernoulli(p="x / (limit + 2)")
    later = batch.predict(moving(decay, [1, 0, 10, 3]))
    for row, dt in enumerate([1, 0, 10, 3]):
        belief = belief_of(batch[row]).predict(decay, dt)
        assert later.prob(parse("x >= limit"), {"limit": limits})[row] == approx(belief.prob(f"x >= {limits[row]}"))
        assert later.law(parse("abs(x - 1)"), {}).sd()[row] == approx(belief.sd("abs(x - 1)"))
        assert later.law(parse("x"), {}).quantile(0.5)[row] == belief.marginal().median()
        assert later.law(flag, {"limit": limits}).mean()[row] == approx(belief.mean() / (limits[row] + 2))
    assert batch.predict(moving(decay, [1, 1, 1.5, 1])) is None


@pytest.mark.parametrize("model", [dist.Normal(mean="k * x", sd="1 + x"), dist.Poisson(mean="k * x")])
def test_columns_of_predictions_equal_single_predictions(model):
    batch, k = scanned(PRIOR, Steps(3, (), (READING.observe([0, 1, 3]),))), np.array([3.0, 5, 7])
    law = batch.law(model, {"k": k})
    for row in range(3):
        one = belief_of(batch[row]).predictive(model, k=k[row])
        expected = [one.mean(), one.sd(), one.mode(), one.quantile(0.9), one.cdf(2), 1 - one.cdf(2)]
        columns = [law.mean(), law.sd(), law.mode(), law.quantile(0.9), np.exp(law.log_cdf(2)), np.exp(law.log_sf(2))]
        assert [column[row] for column in columns] == approx(expected)


@pytest.mark.parametrize("stop", [300, 100, 150, 200])
@pytest.mark.parametrize("guess", ["right", "wrong", "none"])
def test_a_series_in_two_halves_is_the_same_to_the_last_bit(either_way, monkeypatch, guess, stop):
    mixing = [[0.4, 0.3, 0.3], [0.3, 0.4, 0.3], [0.3, 0.3, 0.4]]
    apart = [[0.6, 0.4, 0], [0.5, 0.5, 0], [0, 0, 1]]  # a guess never reaches state 2, which only the first row does
    matrix, dt = np.array({"right": mixing, "wrong": apart, "none": DECAY}[guess]), np.arange(300)
    moves = moving(sb.Markov(written(DECAY)), dt == 0), moving(sb.Markov(written(matrix)), dt > 0)
    y, widths = np.where(dt == stop, -1, 0.5), 1 + np.random.default_rng(0).random(300)
    steps = Steps(300, moves, (dist.Uniform(low=0, high="w + x").observe(y, w=widths),))
    whole, _ = fleet_of(1).scan(steps, np.array([0, 300]), latest=False)

    verdicts, agree = [], forward._agree
    monkeypatch.setattr(forward, "_agree", lambda *both: verdicts.append(agree(*both)) or verdicts[-1])
    monkeypatch.setattr(forward, "LEAD", 24)
    monkeypatch.setattr(forward, "WORTH_HALVING", 0)
    monkeypatch.setattr(threads, "_WORTH_A_THREAD", 0)
    halved, taken = fleet_of(1).scan(steps, np.array([0, 300]), latest=False)
    assert list(taken) == [stop]
    assert np.array_equal(halved.weights, whole.weights) and np.array_equal(halved.log_evidence, whole.log_evidence)
    assert stop < 150 or verdicts == {"right": [True, True], "wrong": [True, False], "none": [False]}[guess]
