"""Probabilities keep their precision near 0 and 1; and membership of a list."""

import decimal

import numpy as np
import pytest
from pytest import approx
from scipy import special, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.expr import check_functions, evaluate, evaluate_probability, pack, parse, substitute

D = decimal.Decimal


def logistic(z):
    return 1 / (1 + (-z).exp())


FORMS = {
    "logistic(z)": logistic,
    "1 - logistic(z)": lambda z: logistic(-z),
    "1 / (1 + exp(-z))": logistic,
    "exp(z) / (exp(z) + 1)": logistic,
    "(1 + exp(-z)) ** -2": lambda z: logistic(z) ** 2,
    "1 - exp(-abs(z))": lambda z: 1 - (-abs(z)).exp(),
    "logistic(z) * logistic(2 * z)": lambda z: logistic(z) * logistic(2 * z),
    "1 - (1 - logistic(z)) ** 3": lambda z: 1 - logistic(-z) ** 3,
    "sqrt(logistic(z))": lambda z: logistic(z).sqrt(),
    "0.1 + 0.9 * logistic(z)": lambda z: D("0.1") + D("0.9") * logistic(z),
    "c * logistic(z) + logistic(2 * z) * (1 - c)": lambda z: (logistic(z) + 3 * logistic(2 * z)) / 4,
    "logistic(z + 1) - logistic(z)": lambda z: logistic(z + 1) - logistic(z),
    "max(logistic(z), logistic(2 * z))": lambda z: max(logistic(z), logistic(2 * z)),
    "logistic(z) if z > 0 else 0.5": lambda z: logistic(z) if z > 0 else D("0.5"),
    "{0.25: logistic(z), 1: 0.5}[c]": logistic,
}


@pytest.mark.parametrize("text", FORMS)
def test_both_logs_agree_with_long_decimals(text):
    places = [-800.0, -45.0, -1e-20, 0.3, 45.0, 800.0]
    with decimal.localcontext(prec=1200):
        chances = [FORMS[text](D(z)) for z in places]
        sides = [chances, [1 - p for p in chances]]
    p, *logs = evaluate_probability(parse(text), {"z": np.array(places), "c": 0.25})
    assert p == approx(np.array(chances, float), abs=1e-15)
    assert np.array(logs) == approx(np.array([[float(p.ln()) for p in side] for side in sides]), rel=1e-12, abs=1e-14)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1 - normal_cdf(9)", stats.norm.sf(9)),
        ("1 - exp(-1e-30)", 1e-30),
        ("probit(1 - 1e-30)", stats.norm.isf(1e-30)),
        ("probit(normal_cdf(50))", 50),
        ("probit(0.3)", stats.norm.ppf(0.3)),
        ("probit(0)", -np.inf),
        ("probit(1)", np.inf),
        ("probit(1.5)", np.nan),
    ],
)
def test_plain_values_keep_their_precision(text, value):
    assert evaluate(parse(text), {}) == approx(value, rel=1e-12, abs=0, nan_ok=True)


@pytest.mark.parametrize(
    ("family", "value"),
    [
        (dist.Bernoulli(p="normal_cdf(x)"), 0),
        (dist.Binomial(n=1, p="normal_cdf(x)"), sb.below(1)),
        (dist.Truncated(dist.Bernoulli(p="normal_cdf(x)"), low=0), 0),
        (dist.Categorical({"broke": "normal_cdf(x)", "held": "1 - normal_cdf(x)"}), "held"),
    ],
)
def test_every_family_allows_an_unlikely_survivor(family, value):
    x = np.array([1.0, 10.0, 60.0])
    assert family.observe(value).log_value({"x": x}) == approx(special.log_ndtr(-x))


@pytest.mark.parametrize(
    ("p", "centre", "loud"),
    [("abs(logistic(40 * x))", 0.9, True), ("abs(logistic(40 * x))", 0.1, False), ("1 / (1 + exp(-40 * x))", 2, False)],
)
def test_an_unknown_form_is_loud_where_its_rounding_matters(p, centre, loud):
    at, survivor = {"x": centre + np.linspace(-0.02, 0.02, 9)}, dist.Bernoulli(p=p).observe(0)
    assert bool(survivor.rounding_warning(at, np.ones(9))) == loud


def test_in_takes_a_list_and_is_still_a_name():
    scope = {"x": pack(["Poor", "good", None]), "in": np.array([1.0, 2.0, 0.0])}
    for text, truths in {
        "x in ['poor', 'severe']": [1, 0, 0],
        "x not in ['poor']": [0, 1, 1],
        "not x in ['poor'] and in": [0, 1, 0],
        "in + 1 in [1, 3, 9]": [0, 1, 1],
        "not in": [0, 0, 1],
        f"in not in {list(range(1, 500))}": [0, 0, 1],
    }.items():
        assert evaluate(check_functions(parse(text)), scope).tolist() == truths
    assert substitute(parse("x in bad"), {"bad": parse("[1, 2]")}) == parse("x == 1 or x == 2")


@pytest.mark.parametrize("text", ["x in []", "x in y", "x in ('a', 'b')", "x not in 'abc'"])
def test_in_without_a_list_is_refused(text):
    with pytest.raises(sb.ModelError, match="a list"):
        check_functions(parse(text))
