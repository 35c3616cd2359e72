import itertools

import mpmath
import numpy as np
import pytest
from inside import after_row, batch_of, scanned, smoothed_batch, summary
from pytest import approx

import seqbayes as sb
from seqbayes import dist
from seqbayes.beliefs.belief import belief_of, filter_of
from seqbayes.expr import parse
from seqbayes.filters.exact.kalman.filter import KalmanBatch
from seqbayes.filters.steps import Steps
from seqbayes.kernels.compiler import Kernel
from seqbayes.transitions import Move

PAIR = ("p", "v")
PRIOR = sb.Gaussian(mean={"p": 1, "v": -1}, cov=[[4, 1], [1, 2]])
POSITION = dist.Normal(mean="p", sd=0.5)


def moving(step, dt, unknowns=PAIR, **covariates):
    return Move.read(step, unknowns, np.asarray(dt, float), {k: np.asarray(v, float) for k, v in covariates.items()})


def mixed_steps(rows, seed=0):
    """Every kind of move, with covariates that are blank where an event does not happen."""
    rng = np.random.default_rng(seed)
    event = rng.random(rows) < 0.3
    size = np.where(event, rng.random(rows), np.nan)
    toward = {"p": dist.Normal(mean="size", sd=3), "v": dist.Normal(mean="p / 4", sd=1)}
    moves = (
        moving({"p": dist.Normal(mean="p + v * dt", sd=0), "v": sb.RandomWalk(0.3)}, rng.integers(0, 4, rows) / 2),
        moving({"p": dist.Normal(mean="p - size", sd="size")}, event, size=size),
        moving(sb.Linear([[1, 0.1], [0, 0.9]], [[1, 1], [1, 1]]), rng.random(rows) < 0.5),
        moving(sb.Forget("size", toward), event, size=size),
    )
    speeds = dist.LogNormal(log_mean="v * k", log_sd="k").observe(rng.lognormal(size=rows), k=rng.random(rows) + 1)
    return Steps(rows, moves, (POSITION.observe(rng.choice([0.5, 2, None], rows)), speeds))


def test_a_series_equals_the_loop(either_way):
    steps, belief = mixed_steps(25), PRIOR
    columns = scanned(PRIOR, steps).summaries()
    for row in range(25):
        belief = after_row(steps, belief, row)
        assert {name: column[row] for name, column in columns.items()} == approx(summary(belief), rel=1e-9)


def test_a_key_has_the_same_answer_alone_and_in_a_fleet(either_way):
    steps, starts, fleet = mixed_steps(30), np.array([0, 0, 7, 8, 30]), KalmanBatch.of([filter_of(PRIOR)] * 4)
    every, taken = fleet.scan(steps, starts, latest=False)
    latest, _ = fleet.scan(steps, starts, latest=True)
    assert list(taken) == [0, 7, 1, 22]
    assert every.columns[:, 8:] == approx(scanned(PRIOR, steps.take(slice(8, 30))).columns, rel=1e-9)
    assert np.array_equal(latest.columns, np.hstack([batch_of(PRIOR).columns, every.columns[:, [6, 7, 29]]]))


@pytest.mark.parametrize("latest", [False, True])
def test_a_key_stops_short_of_a_bound_a_contradiction_or_a_jump(either_way, latest):
    values, known = [1, 2, "<3", 1, 1, 1, 1, 1, 1], [None] * 3 + [2, 2, 3] + [None] * 3
    moves = moving({"p": sb.RandomWalk(1)}, np.ones(9)), moving({"p": sb.Jump(0.1, POSITION)}, np.arange(9) == 7)
    steps = Steps(9, moves, (POSITION.observe(values), dist.Normal(mean="v", sd=0).observe(known)))
    batch, taken = KalmanBatch.of([filter_of(PRIOR)] * 3).scan(steps, np.array([0, 3, 6, 9]), latest=latest)
    assert (list(taken), len(batch)) == ([2, 2, 1], 3 if latest else 5)
    assert summary(belief_of(batch[1 if latest else 3])) == approx(
        summary(after_row(steps, after_row(steps, PRIOR, 3), 4))
    )


def test_noise_that_differs_by_row_and_by_move_adds_up(either_way):
    gaps, sizes = np.array([1, 1, 0, 2, 0.5]), np.array([3, 0, 1, 1, 2])
    shared = sb.Linear(np.eye(2), [[1, 0.5], [0.5, 2]])
    walk, knock = moving({"v": sb.RandomWalk(2)}, gaps), moving({"p": sb.RandomWalk("k")}, np.ones(5), k=sizes)
    batch = scanned(PRIOR, Steps(5, (walk, moving(shared, np.ones(5)), knock)))
    p, v, both = 4 + np.cumsum(1 + sizes**2), 2 + np.cumsum(2 + 4 * gaps), 1 + np.arange(1, 6) / 2
    assert batch.roots @ batch.roots.mT == approx(np.transpose([[p, both], [both, v]]), rel=1e-12)


def test_a_key_stops_short_of_a_move_that_overflows_only_a_slope(either_way):
    start = sb.Gaussian(mean={"p": 0, "v": 0}, cov=[[1e-200, 0], [0, 1]])
    move = moving(sb.Linear([[1e-10, 0], [1e300, 1]], np.zeros((2, 2))), [0, 1])
    assert len(scanned(start, Steps(2, (move,)))) == 1


def test_many_unknowns_make_a_regression(either_way):
    rng, names = np.random.default_rng(0), [f"b{i}" for i in range(14)]
    design, y = rng.normal(size=(30, 14)), rng.normal(size=30)
    model = dist.Normal(mean=" + ".join(f"{name} * c{name}" for name in names), sd=1)
    observed = model.observe(y, **{f"c{name}": column for name, column in zip(names, design.T, strict=True)})
    belief = sb.Gaussian(mean=dict.fromkeys(names, 0), cov=np.eye(14)).update(observed)
    cov = np.linalg.inv(np.eye(14) + design.T @ design)
    assert belief.predict({"b3": sb.RandomWalk(2)}).cov == approx(cov + np.diag(4 * (np.arange(14) == 3)))
    assert [belief.mean(name) for name in names] == approx(cov @ design.T @ y)


@mpmath.workdps(80)
def conditioned(prior_sds, gaps, kicks, walk_sd, noise_sd, y):
    """The means and sds of a track on every row, from the joint normal of all its shocks in 80 digits."""
    shocks = mpmath.eye(2 + 2 * len(y))
    p, v, states = shocks[0, :] * prior_sds[0], shocks[1, :] * prior_sds[1], []
    for row, (gap, kick) in enumerate(zip(gaps, kicks, strict=True)):
        p, v = p + v * gap, v + shocks[2 + 2 * row, :] * (walk_sd * mpmath.sqrt(gap))
        v = v / 2 + shocks[3 + 2 * row, :] * walk_sd if kick else v
        states.append((p, v))
    seen = [row for row, value in enumerate(y) if value is not None]
    design = mpmath.matrix([list(states[row][0]) for row in seen])
    gain = design.T * (design * design.T + mpmath.eye(len(seen)) * mpmath.mpf(noise_sd) ** 2) ** -1
    mean, cov = gain * mpmath.matrix([y[row] for row in seen]), shocks - gain * design
    moments = [[((x * mean)[0], mpmath.sqrt(abs((x * cov * x.T)[0]))) for x in pair] for pair in states]
    return np.array(moments, float).transpose(2, 1, 0)


@pytest.mark.parametrize(
    ("prior_sds", "walk_sd", "noise_sd", "offset"),
    [
        ((2, 1), 0.3, 0.5, 0),
        ((2, 1), 0.3, 0.5, 1e9),
        ((2, 0), 0, 0.5, 0),
        ((0, 1), 0, 0.5, 0),
        ((2, 1), 0.3, 0, 0),
        ((1e8, 1e8), 0, 1e-3, 0),
        ((1e8, 1e8), 1e-3, 1e-3, 0),
    ],
)
def test_smoothing_equals_conditioning_on_everything(either_way, prior_sds, walk_sd, noise_sd, offset):
    gaps, kicks, y = [0, 1, 0.25, 0, 3, 2, 1], [0, 0, 1, 1, 0, 0, 0], [None, 1.0, 1.25, None, 2.0, 2.5, None]
    moves = (
        moving({"p": dist.Normal(mean="p + v * dt", sd=0), "v": sb.RandomWalk(walk_sd)}, gaps),
        moving({"v": dist.Normal(mean="v / 2", sd=walk_sd)}, kicks),
    )
    observed = dist.Normal(mean="p", sd=noise_sd).observe([value and value + offset for value in y])
    prior = sb.Gaussian(mean={"p": offset, "v": 0}, cov=np.diag(np.square(prior_sds, dtype=float)))
    columns = smoothed_batch(prior, Steps(7, moves, (observed,))).summaries()
    means, sds = conditioned(prior_sds, gaps, kicks, walk_sd, noise_sd, y)
    assert np.array([columns["p_mean"] - offset, columns["v_mean"]]) == approx(means, abs=1e-6 if offset else 1e-9)
    assert np.array([columns["p_sd"], columns["v_sd"]]) == approx(sds, rel=1e-8, abs=1e-14)


def test_noise_that_no_row_reads_keeps_its_sd_whatever_rows_are_smoothed_beside_it(monkeypatch):
    monkeypatch.setattr(Kernel, "choose", lambda kernel, *_: kernel.plain)  # so that the rows share lanes
    start = sb.Gaussian(mean={"x": 1, "y": 0, "z": 1e6}, cov=np.diag([1e12, 0, 1e-12]))
    seen = dist.Normal(mean="x + w * y + v * z", sd="s").observe(
        np.zeros(14),
        w=[1, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 1, 1, 0],
        v=[0, 0, 1, 0, 1, 1, 0, 0, 1, 1, 1, 1, 1, 1],
        s=[1, 0, 1, 0, 1, 1e-5, 1, 1, 0, 1e-5, 1, 1, 1, 1],
    )
    moves = {"x": sb.RandomWalk(0.3), "y": dist.Normal(mean="1e-30 * y", sd=1)}
    assert sb.run(start, seen, transition=moves, smooth=True).table["y_sd"][6:11].to_list() == approx([1] * 5)


def test_smoothing_recovers_the_start_of_a_mode_that_died_out():
    exchange, y = np.array([[0.6, 0.3], [0.3, 0.6]]), 50 * 0.9 ** np.arange(4000) + np.sin(np.arange(4000))
    steps = Steps(4000, (moving(sb.Linear(exchange, np.zeros((2, 2))), np.ones(4000)),), (POSITION.observe(y),))
    design = np.array([np.linalg.matrix_power(exchange, row + 1)[0] for row in range(4000)])
    cov = np.linalg.inv(np.linalg.inv(PRIOR.cov) + design.T @ design / 0.25)
    mean = cov @ (np.linalg.solve(PRIOR.cov, [1, -1]) + design.T @ y / 0.25)
    first = belief_of(smoothed_batch(PRIOR, steps)[0])
    assert [first.mean("p"), first.mean("v")] == approx(exchange @ mean, rel=1e-9)
    assert first.cov == approx(exchange @ cov @ exchange.T, rel=1e-9)


@pytest.mark.parametrize("rows", [1, 5, 140_000])
def test_what_stays_still_is_smoothed_to_its_last_belief(rows):
    smoothed = smoothed_batch(PRIOR, Steps(rows, (), (POSITION.observe(np.sin(np.arange(rows))),)))
    assert smoothed.columns[:-1, 0] == approx(smoothed.columns[:-1, -1], rel=1e-9)


def test_a_series_with_a_bound_is_smoothed_on_a_grid():
    observed = dist.Normal(mean="x", sd=1).observe([None, sb.above(0)])
    table = sb.run(sb.Gaussian(), observed, transition=sb.RandomWalk(1), smooth=True).table
    assert table["x_mean"].to_list() == approx(np.array([2, 3]) / 2 * (2 / np.pi) ** 0.5, abs=1e-4)


def test_smoothing_names_the_row_that_is_impossible():
    with pytest.raises(sb.ImpossibleObservationError) as caught:
        smoothed_batch(PRIOR, Steps(3, (), (dist.Normal(mean="p", sd=0).observe([1, 1, 2]),)))
    assert caught.value.row == 2


def test_a_key_is_smoothed_alike_alone_and_in_a_fleet():
    mixed, starts = mixed_steps(20), [0, 7, 7, 8, 17, 20]
    steps = Steps(20, mixed.moves[:-1], mixed.likelihoods)
    alone = [smoothed_batch(PRIOR, steps.take(slice(a, b))).columns for a, b in itertools.pairwise(starts) if a < b]
    assert KalmanBatch.of([filter_of(PRIOR)] * 5).smooth(steps, np.array(starts)).columns == approx(
        np.hstack(alone), rel=1e-9
    )


def test_each_key_has_its_own_prior():
    priors = {
        "a": dist.Normal(mean="m", sd=2),
        "b": dist.Normal(mean="3 * a + 1", sd="m"),
        "c": dist.Normal(mean="b", sd=1),
    }
    belief = belief_of(KalmanBatch.from_priors(priors, {"m": np.array([1.0, 5.0])}, 2)[1])
    assert [belief.mean(name) for name in "abc"] == approx([5, 16, 16])
    assert belief.cov == approx(np.array([[4, 12, 12], [12, 61, 61], [12, 61, 62]]))


@pytest.mark.parametrize(
    "prior", [dist.Normal(mean="a * a", sd=1), dist.Normal(mean=0, sd="abs(a)"), dist.LogFlat(), dist.HalfNormal(sd=1)]
)
def test_other_priors_are_declined(prior):
    assert KalmanBatch.from_priors({"a": dist.Normal(mean=0, sd=1), "b": prior}, {}, 1) is None


def test_columns_of_queries_equal_single_queries():
    batch, k = scanned(PRIOR, mixed_steps(3)), np.array([1.0, 2, 3])
    walk, sensor = {"p": sb.RandomWalk(1)}, dist.LogNormal(log_mean="p", log_sd="k")
    later = batch.predict(moving(walk, [1, 0, 10]))
    for row, dt in enumerate([1, 0, 10]):
        belief = belief_of(batch[row]).predict(walk, dt)
        assert later.prob(parse("k * v >= p"), {"k": k})[row] == approx(belief.prob(f"{k[row]} * v >= p"))
        assert later.law(parse("p - k * v"), {"k": k}).sd()[row] ** 2 == approx(
            [1, -k[row]] @ belief.cov @ [1, -k[row]]
        )
        assert later.law(sensor, {"k": k}).mean()[row] == approx(belief.predictive(sensor, k=k[row]).mean())
    assert batch.law(parse("p * v"), {}) is None
    assert batch.law(sensor, {"k": -k}) is None


@pytest.mark.parametrize("late", [0.5, None, "<3", 1e200])
def test_a_covariance_at_rest_changes_no_bit_of_the_results(either_way, late):
    """A row that is scanned alone always works out its covariance."""
    rng, rows = np.random.default_rng(0), 90
    turn = {"p": dist.Normal(mean="0.3 * p + 0.2 * v + push", sd=1), "v": dist.Normal(mean="0.1 * v", sd=2)}
    values = [late if row == 60 else value for row, value in enumerate(rng.normal(size=rows))]
    speeds = dist.LogNormal(log_mean="v", log_sd=0.3).observe(rng.lognormal(size=rows))
    moves = (
        moving(turn, np.arange(rows) != 30, push=rng.normal(size=rows)),
        moving({"v": sb.RandomWalk(1)}, np.ones(rows)),
    )
    steps, batch = Steps(rows, moves, (POSITION.observe(values), speeds)), batch_of(PRIOR)
    every, (taken,) = batch.scan(steps, np.array([0, rows]), latest=False)
    assert taken == (rows if late in (0.5, None) else 60)
    assert np.array_equal(every.variances[:, 50], every.variances[:, 51])
    for row in range(taken):
        batch, _ = batch.scan(steps.take(slice(row, row + 1)), np.array([0, 1]), latest=True)
        assert np.array_equal(batch.columns[:, 0], every.columns[:, row])
    assert np.array_equal(batch_of(PRIOR).scan(steps, np.array([0, rows]), latest=True)[0].columns, batch.columns)
