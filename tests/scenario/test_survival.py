"""Lives and rates, as other survival tools take them."""

import math

import numpy as np
import polars as pl
import pytest
from pytest import approx
from scenario_texts import level, model
from scipy import linalg, stats

import seqbayes as sb

READING = stats.norm(0, math.sqrt(2))


@pytest.mark.parametrize(
    ("low", "high", "chance"),
    [("1", "Inf", READING.sf(1)), ("-inf", "1", READING.cdf(1)), ("\u2212\u221e", "+Infinity", 1)],
)
@pytest.mark.parametrize("value", ["between(lo, hi)", "between(2 * lo - 1, 2 * hi - 1)"])
def test_an_interval_may_be_open_at_an_end(play, value, low, high, chance):
    assert play(level(value), f"lo,hi\n{low},{high}")["log_evidence"][0] == approx(math.log(chance), abs=1e-4)


def test_an_infinite_end_may_be_a_float(scenario):
    table = scenario(level("between(lo, hi)")).run(pl.DataFrame({"lo": [1.0], "hi": [math.inf]})).table
    assert table["log_evidence"][0] == approx(READING.logsf(1), abs=1e-4)


@pytest.mark.parametrize(
    ("value", "row"), [("between(lo, hi)", "Inf,Inf"), ("between(lo, hi)", "1,-Inf"), ("hi", "1,Inf")]
)
def test_infinity_is_no_value(play, value, row):
    with pytest.raises(sb.DataError, match="line 2"):
        play(level(value), f"lo,hi\n{row}")


@pytest.mark.parametrize(
    ("value", "family"),
    [
        ("y - x", "Weibull(shape=2, scale=5)"),
        ("y", "Gamma(shape=2, rate=5) + x"),
        ("y", "Weibull(shape=2, scale=5, loc=x)"),
    ],
)
def test_a_shifted_family_is_refused_with_the_way_to_write_it(scenario, value, family):
    with pytest.raises(sb.ScenarioError, match=r"threshold needs Python: sb\.LogLikelihood"):
        scenario(model("Uniform(low=0, high=10)", family, value))


def test_python_and_a_transition_are_each_told_their_own_way_to_shift(scenario):
    with pytest.raises(sb.ModelError, match=r"no argument \"loc\".*sb\.LogLikelihood"):
        sb.dist.Weibull(shape=2, scale=5, loc="x")
    with pytest.raises(sb.ScenarioError, match="an unknown of its own"):
        scenario(model("Normal(mean=0, sd=1)", "Poisson(mean=x)", more='[[predict]]\nx = "x + Gamma(shape=2, rate=1)"'))


def chain(rates):
    more = f'[[predict]]\nx = "Markov(rates={rates})"\n[let]\nq = {{a = {{new = {{new = -2, old = 2}}}}}}'
    return model("Categorical({'new': 1, 'old': 0})", "Bernoulli(p=0.5)", more=more)


@pytest.mark.parametrize("kind", ["auto", "particle"])
@pytest.mark.parametrize(
    "rates",
    ["{'new': {'new': -2, 'old': 2}}", "{'new': {'new': -r, 'old': r}}", "{'new': {'new': -2, 'old': r}}", "q[k]"],
)
def test_rates_may_come_with_their_diagonal(play, rates, kind):
    table = play(chain(rates) + f'[belief]\nkind = "{kind}"', "y,r,k\n1,2,a")
    assert table["x_new"][0] == approx(math.exp(-2), abs=1e-9 if kind == "auto" else 0.03)


def test_a_state_that_is_never_left_may_have_an_empty_row(play):
    table = play(chain("{'new': {'old': 2}, 'old': {}}"), "y\n1")
    assert table["x_new"][0] == approx(math.exp(-2))


def test_a_generator_matrix_gives_its_exponential():
    matrix = np.array([[-3e-9, 2e-9, 1e-9], [1e-9, -5e-9, 4e-9], [0, 0, 0]])
    move = sb.Markov(rates={i: dict(enumerate(row)) for i, row in enumerate(matrix)})
    later = sb.Categorical({0: 1, 1: 0, 2: 0}).predict(move, dt=2e8)
    assert list(later.probabilities.values()) == approx(linalg.expm(2e8 * matrix)[0])


@pytest.mark.parametrize("row", ["{'new': -1e-9, 'old': 2e-9}", "{'new': -1, 'old': r}", "{'new': 2, 'old': -r}"])
def test_a_diagonal_must_balance_its_row(play, row):
    with pytest.raises(sb.SeqbayesError, match=r"sums? to"):
        play(chain(f"{{'new': {row}}}"), "y,r\n1,2")
