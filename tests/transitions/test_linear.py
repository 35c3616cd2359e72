"""`Linear` with expressions, and on some of the unknowns."""

import numpy as np
import pytest
from pytest import approx

import seqbayes as sb
from seqbayes import dist
from seqbayes.filters.particle.bootstrap.program import Program
from seqbayes.filters.particle.cloud import Layout
from seqbayes.filters.steps import Steps
from seqbayes.transitions import Move

UNIT = dist.Normal(mean=0, sd=1)
TRIO = {"a": UNIT, "bias": UNIT, "b": UNIT}
GLIDE = sb.Linear([[1, "dt"], [0, 1]], [["dt**3 / 3", "dt**2 / 2"], ["dt**2 / 2", "dt"]])
NO_CLOSED_FORM = sb.LogLikelihood(lambda a: 0 * a)
TIMES, VALUES = [0, 1.5, 2, 3], [0.1, 0.8, 0.9, 2.4]
SEEN = dist.Normal(mean="a + bias", sd=0.7).observe(VALUES)


def textbook(rows):
    """The last mean, sds and log evidence of `a, bias, b`, when `a, b` glide and the bias drifts by the old `a`."""
    mean, cov, row, total = np.zeros(3), np.eye(3), np.array([1.0, 1, 0]), 0.0
    for h, y in zip(np.diff(TIMES, prepend=0), VALUES[:rows], strict=False):
        if h:
            matrix = np.array([[1, 0, h], [0.2, 1, 0], [0, 0, 1]])
            noise = [[h**3 / 3, 0, h**2 / 2], [0, 0.25, 0], [h**2 / 2, 0, h]]
            mean, cov = matrix @ mean, matrix @ cov @ matrix.T + noise
        spread, residual = row @ cov @ row + 0.49, y - row @ mean
        total -= (np.log(2 * np.pi * spread) + residual**2 / spread) / 2
        mean, cov = mean + cov @ row * residual / spread, cov - np.outer(cov @ row, cov @ row) / spread
    return [*mean, *np.sqrt(np.diag(cov)), total]


@pytest.mark.parametrize(
    ("start", "rows", "tolerance"), [(sb.prior, 4, 1e-12), (sb.Grid, 2, 0.005), (sb.Particle, 4, 0.08)]
)
def test_every_filter_moves_some_unknowns_beside_others(start, rows, tolerance):
    steps = {("a", "b"): GLIDE, "bias": dist.Normal(mean="bias + 0.2 * a", sd=0.5)}
    final = sb.run(start(TRIO), SEEN.take(slice(rows)), transition=steps, times=TIMES[:rows]).final
    assert [*map(final.mean, TRIO), *map(final.sd, TRIO), final.log_evidence] == approx(textbook(rows), abs=tolerance)


def test_one_linear_serves_two_groups_each_in_the_order_given():
    start = sb.Gaussian(mean={"a": 1, "b": 2, "c": 3, "d": 4}, cov=np.eye(4))
    later = start.predict({("a", "b"): GLIDE, "d, c": GLIDE}, dt=10)
    assert list(map(later.mean, "abcd")) == [21, 2, 3, 34]
    assert later.corr("a", "d") == 0


@pytest.mark.parametrize(("start", "tolerance", "lower"), [(sb.Grid, 0.003, 0), (sb.Particle, 0.04, 0.3)])
def test_entries_may_use_an_unknown_that_stays_still(start, tolerance, lower):
    priors = {"k": dist.Uniform(low=1, high=2), "a": UNIT, "b": UNIT}
    step = sb.Linear([[0.5, "k"], [lower, 1]], [["k", "k / 2"], ["k / 2", 1]])
    later = start(priors).update(NO_CLOSED_FORM).predict({("a", "b"): step})
    variances, covariance = [0.25 + 7 / 3 + 1.5, lower**2 + 2], 0.5 * lower + 1.5 + 0.75
    assert [later.sd("a"), later.sd("b")] == approx(np.sqrt(variances), rel=tolerance)
    assert later.corr("a", "b") == approx(covariance / np.sqrt(np.prod(variances)), rel=tolerance)


def test_a_lone_unknown_on_a_grid_may_have_an_unknown_slope():
    start = sb.Grid({"k": dist.Uniform(low=1, high=2), "a": UNIT}).update(NO_CLOSED_FORM)
    assert start.predict({"a": sb.Linear([["k"]], [["dt"]])}, dt=2).sd("a") ** 2 == approx(7 / 3 + 2, rel=0.003)


def test_rows_and_values_of_a_parameter_broadcast():
    step = sb.Linear([[1, "dt"], [0, 1]], [["q * dt", "q"], ["q", "2 * q"]])
    dt, q = np.array([1.0, 2, 3]), np.array([[1e-12], [1e12]])
    linear = Move.read({("a", "b"): step}, tuple(TRIO), dt, {"q": q}).as_linear(tuple(TRIO))
    assert (linear.matrix.shape, linear.offset.shape) == ((3, 3, 3), (3,))
    shape = np.array([[[h, 0, 1], [0, 0, 0], [1, 0, 2]] for h in dt])
    assert linear.noise_root @ linear.noise_root.mT == approx(q[..., None, None] * shape, rel=1e-12, abs=0)


@pytest.mark.parametrize("dt", [1e-9, 1.0, 1e9])
def test_noise_along_one_line_stays_on_it(dt):
    kick = sb.Linear(np.eye(2), [["dt**4 / 4", "dt**3 / 2"], ["dt**3 / 2", "dt**2"]])
    later = sb.Gaussian(mean={"a": 0, "b": 0}, cov=np.zeros((2, 2))).predict(kick, dt=dt)
    assert (later.sd("b"), later.sd(f"a - b * {dt / 2}")) == (approx(dt, rel=1e-12), 0)


@pytest.mark.parametrize("start", [sb.prior, sb.Grid, sb.Particle])
@pytest.mark.parametrize(
    ("step", "words"),
    [
        (sb.Linear(np.eye(2), [[1, "dt"], ["dt", 1]]), "at dt = 2, Linear's cov is not a covariance"),
        (sb.Linear(np.eye(2), [[1, "dt / 4"], [0, 1]]), "not a covariance"),
        (sb.Linear(np.eye(2), [[1, 0], [0, "1 - dt"]]), "not a covariance"),
        (sb.Linear([[1, "log(1 - dt)"], [0, 1]], np.eye(2)), r"log\(1 - dt\) is nan"),
    ],
)
def test_entries_that_go_wrong_are_named(start, step, words):
    with pytest.raises(sb.ModelError, match=words):
        start({"a": UNIT, "b": UNIT}).predict(step, dt=2)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({("a", "b", "bias"): GLIDE}, "a row for each unknown"),
        ({"a": GLIDE}, "a row for each unknown"),
        ({("a", "a"): GLIDE}, "moved twice"),
        ({("a", "b"): GLIDE, "b": sb.RandomWalk(1)}, "moved twice"),
        ({("a", "c"): GLIDE}, '"c" is not an unknown'),
        ({("a", "b"): sb.RandomWalk(1)}, "only Linear"),
        ({"a": sb.Linear([["rho"]], [[1]])}, '"rho", which is not known'),
    ],
)
def test_a_bad_grouping_is_refused(given, words):
    with pytest.raises(sb.ModelError, match=words):
        sb.prior(TRIO).predict(given)


def test_a_blank_on_a_row_that_does_not_move_is_not_blamed():
    step = sb.Linear(np.eye(2), [["s", 1], [1, "s"]])
    move = Move.read(step, ("a", "b"), np.array([0.0, 1, 1]), {"s": np.array([np.nan, 1, 0.5])})
    with pytest.raises(sb.ModelError, match=r"at s = 0\.5") as caught:
        move.as_linear(("a", "b"))
    assert caught.value.row == 2


@pytest.mark.parametrize("step", [GLIDE, sb.Linear([[1, "bias"], [0, 1]], [["exp(bias)", 0], [0, "dt"]])])
def test_the_particle_kernel_traces_it(step):
    move = Move.read({("a", "b"): step}, tuple(TRIO), np.array([1.0, 2, 3, 4]))
    assert Program.of(Steps(4, (move,), (SEEN,)), Layout.of(TRIO)).plain.tolist() == [4]


def test_a_covariance_that_cannot_be_traced_is_left_to_numpy():
    step = sb.Linear(np.eye(2), [["1 + bias**2", 0.5], [0.5, 1]])
    move = Move.read({("a", "b"): step}, tuple(TRIO), np.ones(4))
    assert Program.of(Steps(4, (move,), (SEEN,)), Layout.of(TRIO)).plain.tolist() == [0, 1, 2, 3, 4]
