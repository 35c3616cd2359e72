import math

import numpy as np
import pytest
from pytest import approx
from scipy import linalg, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.transitions import Redraw
from seqbayes.transitions.markov import log_exponential

STATES = (0.0, 1.0, 2.0)
TABLE = np.array([[0.9, 0.1, 0], [0, 0.8, 0.2], [0.3, 0, 0.7]])
RATES = np.array([[0, 2, 0.1], [0.5, 0, 0], [0, 3, 0]])


def written(matrix):
    return {i: {j: p for j, p in enumerate(row) if p} for i, row in enumerate(matrix.tolist())}


def test_a_table_is_raised_to_each_gap():
    gaps = np.array([1.0, 2, 7, 64, 0.1 * 30])
    expected = [np.linalg.matrix_power(TABLE, round(gap)) for gap in gaps]
    assert sb.Markov(written(TABLE)).as_matrix("x", STATES, {"dt": gaps}) == approx(np.array(expected), rel=1e-12)


@pytest.mark.parametrize("dt", [1e-6, 0.3, 5, 1e4])
def test_rates_give_the_matrix_exponential(dt):
    expected = linalg.expm((RATES - np.diag(RATES.sum(axis=1))) * dt)
    assert sb.Markov(rates=written(RATES)).as_matrix("x", STATES, {"dt": dt}) == approx(expected, rel=1e-9)


@pytest.mark.parametrize("dt", [1e-3, 40, 3000])
def test_a_long_ladder_of_rates_keeps_its_faintest_chances(dt):
    states = tuple(map(float, range(150)))
    logs = sb.Markov(rates={i: {i + 1: 1} for i in range(149)}).as_log_matrix("x", states, {"dt": dt})
    assert logs[0, :-1] == approx(stats.poisson.logpmf(np.arange(149), dt), rel=1e-11)
    assert (logs[np.tril_indices(150, -1)] == -np.inf).all()


def test_a_slow_rate_survives_beside_a_fast_one():
    rates = sb.Markov(rates={0: {1: 1e9}, 1: {0: 1e9, 2: 2e-9}})
    assert rates.as_matrix("x", STATES, {"dt": 1e9})[0, 2] == approx(1 - math.exp(-1), rel=1e-9)


def test_a_power_keeps_a_chance_beyond_underflow():
    logs = sb.Markov({0: {0: 0.9, 1: 0.1}, 1: {1: 1}}).as_log_matrix("x", (0.0, 1.0), {"dt": 1e5})
    assert logs == approx(np.array([[1e5 * math.log(0.9), 0], [-np.inf, 0]]))


def test_the_order_of_the_states_is_the_belief_s():
    markov = sb.Markov({"B": {"a": 0.25, "b": 0.75}, "a": {"a": 1}})
    assert markov.as_matrix("x", ("a", "b"), {"dt": 1.0}) == approx(np.array([[1, 0], [0.25, 0.75]]))


def test_a_jump_mixes_staying_with_a_fresh_draw():
    jump = sb.Jump("0.1 * (x + 1)", dist.Binomial(n=2, p="p"))
    matrices = jump.as_matrix("x", STATES, {"dt": np.array([1.0, 2.5]), "p": np.array([0.5, 0.2])})
    stay = np.array([[0.9], [0.8], [0.7]]) ** 2.5
    assert matrices[1] == approx(stay * np.eye(3) + (1 - stay) * stats.binom.pmf([0, 1, 2], 2, 0.2))


def test_a_discrete_distribution_reads_the_old_state():
    matrix = Redraw(dist.Binomial(n="x", p=0.7)).as_matrix("x", STATES, {"dt": 1.0})
    assert matrix == approx(stats.binom.pmf([0, 1, 2], [[0], [1], [2]], 0.7))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sb.Markov(), "one of the two"),
        (lambda: sb.Markov({0: {0: 0.5, 1: 0.4}, 1: {1: 1}}), "sums to 0.9"),
        (lambda: sb.Markov(rates={0: {0: 1}}), "to itself"),
        (lambda: sb.Markov(rates={0: {1: -1}}), "0 or more"),
        (lambda: sb.Markov(rates={0: {7: 1}}), '"7", which is not a state'),
        (lambda: sb.Markov({0: {0: 1}}), 'no row for the state "1"'),
        (lambda: sb.Markov(written(TABLE)), "whole steps, but the gap is 1.5"),
        (lambda: sb.Markov(rates={0: {1: "1 - dt"}}), "0 or more"),
        (lambda: sb.Markov(rates={0: {1: 1.7e308}}), "overflow"),
        (lambda: Redraw(dist.Poisson(mean=1)), "not a state"),
        (lambda: sb.Jump(2, dist.Bernoulli(p=0.5)), "from 0 to 1"),
    ],
)
def test_a_bad_chain_is_refused(make, words):
    with pytest.raises(sb.ModelError, match=words):
        make().as_matrix("x", STATES, {"dt": 1.5})


def test_the_values_that_spoil_a_row_are_named():
    table = sb.Markov({0: {0: "r", 1: "1 - r"}, 1: {0: "p", 1: "1 - p - q", 2: "q"}, 2: {2: 1}})
    scope = {"dt": 1.0, "r": 0.5, "p": np.array([[0.1], [0.5]]), "q": np.array([0.25, 0.75])}
    with pytest.raises(sb.ModelError, match=r'at p = 0.5, q = 0.75, the row "1" .* \[0.5, -0.25, 0.75\].* priors'):
        table.as_matrix("x", STATES, scope)


def test_rates_that_leave_a_state_faint_are_squared_beside_those_that_do_not():
    speeds, gaps = np.array([0.01, 1.0, 70.0, 3000.0]), np.asfortranarray([[0.5] * 4, [9.0] * 4, [40.0] * 4])
    logs = log_exponential(speeds[:, None, None] * np.eye(3, k=1), gaps)
    expected = stats.poisson.logpmf([0, 1], (speeds * gaps)[..., None])
    assert logs[..., 0, :2] == approx(expected, rel=1e-9)
