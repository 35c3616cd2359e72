"""The language reads as Python's does, prints as it reads, and fails only with the project's errors."""

import contextlib
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from seqbayes.errors import ModelError
from seqbayes.expr import (
    as_affine,
    as_expr,
    as_numbers,
    check_functions,
    check_name,
    evaluate,
    evaluate_numbers,
    explain_nan,
    gaps,
    pack,
    parse,
    substitute,
)

A, B, C = 2.0, -3.0, 0.5
POINT = {"a": A, "b": B, "c": C}
MANY = settings(max_examples=300)


def value(text, **scope):
    return evaluate(check_functions(parse(text)), scope or POINT)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a - b - c", A - B - C),
        ("a / b / c * a", A / B / C * A),
        ("-a ** 2", -(A**2)),
        ("-2 ** 2", -(2**2)),
        ("(-2) ** 2", (-2) ** 2),
        ("a ** -c ** a * b", A ** -(C**A) * B),
        ("a ** b ** a", A**B**A),
        ("a - -b + +c", A - -B + +C),
        ("b < c < a", B < C < A),
        ("b < a < c", B < A < C),
        ("not a < b and c > 1 or b == -3", (not A < B and C > 1) or B == -3),
        ("not a == b", A != B),
        ("a if b > 0 else b if c > 1 else c", A if B > 0 else B if C > 1 else C),
        ("1 + a if c else b", 1 + A if C else B),
        ("min(a, b, c) + max(a, abs(b))", min(A, B, C) + max(A, abs(B))),
        ("log10(1e3) * log(exp(c)) + sqrt(4)", 3 * C + 2),
        ("sin(pi / 2) + cos(pi) + logistic(0)", 0.5),
        ("1_000 + .5 + 2. + 1E-1", 1002.6),
        ("{'low': 1, 'high': a}['HIGH'] + [5, 6][1]", A + 6),
        ("{1: {'x': 7}}[a - 1]['x']", 7),
    ],
)
def test_arithmetic_is_pythons(text, expected):
    assert value(text) == approx(float(expected))


def _grow(inner):
    binary = st.sampled_from(["+", "-", "*", "/", "**", "<", ">=", "==", "!=", "and", "or"])
    return st.one_of(
        st.builds("{} {} {}".format, inner, binary, inner),
        st.builds(str.format, st.sampled_from(["({})", "-{}", "(not {})", "abs({})", "log({})", "[1, 2][{}]"]), inner),
        st.builds("({} if ({}) else {})".format, inner, inner, inner),
        st.builds("{{'u': {}, 2: {}}}[{}]".format, inner, inner, inner),
    )


TEXTS = st.recursive(st.sampled_from(["a", "b", "c", "0", "2", "-1.5", "1e999", "'u'", '"it\'s"']), _grow, max_leaves=8)


@MANY
@given(TEXTS)
def test_a_printed_tree_reads_back_the_same(text):
    assert parse(str(parse(text))) == parse(text)


@MANY
@given(TEXTS)
def test_arrays_give_what_single_points_give_and_any_nan_is_explained(text):
    expr = parse(text)
    scope = {"a": np.array([2.0, 0.0, math.nan]), "b": pack(["u", "2", None]), "c": np.array([0.5, -1.0, 1.0])}
    points = [{"a": 2.0, "b": "u", "c": 0.5}, {"a": 0.0, "b": "2", "c": -1.0}, {"a": math.nan, "b": math.nan, "c": 1.0}]
    together = np.broadcast_to(evaluate_numbers(expr, scope), 3)
    assert together == approx([float(evaluate_numbers(expr, point)) for point in points], nan_ok=True)
    assert not np.isnan(together).any() or explain_nan(expr, scope).endswith(".")


TOKENS = [*"ab12.,:=+-*/<>()[]{}^'", "**", "==", "if", "else", "not", "and", "min(", "exp(", "f(", "'u'", "x=", "é"]


@settings(max_examples=600)
@given(st.lists(st.sampled_from(TOKENS), max_size=9).map(" ".join) | st.text(max_size=12))
def test_any_text_is_a_value_or_a_model_error(text):
    with contextlib.suppress(ModelError):
        assert np.shape(as_numbers(value(text, a=np.ones(2), b=pack(["u", None])))) in ((), (2,))


@given(st.lists(st.tuples(st.sampled_from("+-"), st.sampled_from("*/"), st.integers(1, 9)), min_size=17, max_size=70))
def test_a_long_chain_keeps_its_meaning(links):
    total, product = 1.0, 1.0
    for sign, operator, n in links:
        total, product = total + (n if sign == "+" else -n), product * (n if operator == "*" else 1 / n)
    assert value("1" + "".join(f" {sign} {n}" for sign, _, n in links)) == total
    assert value("1" + "".join(f" {operator} {n}" for _, operator, n in links)) == approx(product, rel=1e-12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a ^ 2", r"\*\*"),
        ("a = 2", "=="),
        ("5 %", "fraction"),
        ("(a", "ends too soon"),
        ("", "ends too soon"),
        ("2 a", "character 3"),
        ("a.real", "unexpected"),
        ("lg(a)", 'Did you mean "log"'),
        ("exp(a, b)", "one plain argument"),
        ("max(a)", "two or more"),
        ("aa + 1", 'Did you mean "a"'),
        ("{'x': 1, 'X ': 2}", "twice"),
        ("{x: 1}", "in quotes"),
        ("{'x': 1} + 1", "whole table"),
        ("a[0]", "only a table"),
        pytest.param("(" * 5000 + "a" + ")" * 5000, "deep", id="brackets"),
        pytest.param("-" * 5000 + "a", "deep", id="signs"),
        pytest.param("a" + "**a" * 5000, "deep", id="powers"),
        pytest.param("a" + "[0]" * 5000, "deep", id="look-ups"),
        pytest.param("a+" * 50_000 + "a", "100,000", id="length"),
    ],
)
def test_a_mistake_gets_a_remedy(text, message):
    with pytest.raises(ModelError, match=message) as caught:
        value(text)
    assert len(str(caught.value)) < 400


def test_what_is_within_the_limits_works():
    assert value("a+" * 5000 + "a") == 5001 * A
    assert value(str(parse("abs(" * 95 + "b" + ")" * 95))) == 3


@pytest.mark.parametrize("name", ["2a", "a b", "", "if", "pi", "dt", 3])
def test_a_name_must_be_usable_in_an_expression(name):
    with pytest.raises(ModelError):
        check_name(name)


def test_a_blank_spreads_except_through_equality_and_branches_not_taken():
    for text in "a + 1", "a < 1", "not a", "min(a, 1)", "1 if a else 2", "{1: 2}[a]", "a and 1", "a ** 0", "1 ** a":
        assert math.isnan(value(text, a=math.nan)), text
    for text, expected in {"a == a": 0, "a != 1": 1, "3 if 1 else a": 3, "0 and a": 0, "1 or a": 1}.items():
        assert value(text, a=math.nan) == expected, text


def test_a_gap_counts_only_where_it_is_needed():
    known = {"km": np.array([math.nan, math.nan, 2.0]), "open": np.array([0.0, 1.0, 1.0])}
    needed = sum(rows for _, rows in gaps(parse("x * km if open else x"), known))
    assert needed.tolist() == [0, 1, 0]


def test_labels_match_loosely_and_act_as_numbers():
    labels = pack([" Fire", "07", "TRUE", None])
    assert value("s == 'fire'", s=labels).tolist() == [1, 0, 0, 0]
    assert value("s + 1", s=labels) == approx([math.nan, 8, 2, math.nan], nan_ok=True)
    assert value("{'FIRE': 5, 7: 6}[s]", s=labels) == approx([5, 6, math.nan, math.nan], nan_ok=True)
    assert 'no number for "TRUE"' in explain_nan(parse("{'fire': 5, 7: 6}[s]"), {"s": labels})


def test_python_values_become_expressions():
    assert evaluate(substitute(parse("t[k][1]"), {"t": as_expr({"u": np.array([1, 2])})}), {"k": "U"}) == 2
    for bad in None, object(), 1j:
        with pytest.raises(ModelError):
            as_expr(bad)


@pytest.mark.parametrize("text", ["3", "a", "c - (a - 2 * b) / c", "-(b * c) + exp(c)", "a * 2 if c > 0 else b + 1"])
def test_an_affine_form_equals_its_expression(text):
    form, scope = as_affine(parse(text), ("a", "b")), {**POINT, "c": np.array([0.5, -4.0])}
    offset, slope_a, slope_b = (evaluate(part, {"c": scope["c"]}) for part in (form.offset, *form.slopes))
    assert offset + slope_a * A + slope_b * B == approx(value(text, **scope))


@pytest.mark.parametrize("text", ["a * b", "1 / a", "abs(a)", "a ** 2", "a if a > 0 else 0", "a > 0", "[1, 2][a]"])
def test_what_is_not_affine_is_declined(text):
    assert as_affine(parse(text), ("a", "b")) is None
