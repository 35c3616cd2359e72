"""A history may merge and reorder what it holds, but never change the product."""

import functools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.likelihoods import History

AT = {"x": np.array([[0.2], [0.7]]), "s": np.array([0.5, 1.0, 3.0])}
SIZES = st.floats(0.1, 9) | st.sampled_from([1, 2, None, "<2", "<=2", ">1", sb.between(1, 2), sb.between(1, 3)])
SENSOR = dist.Categorical({"day": {"yes": "x", "no": "1 - x"}, "night": {"yes": 0.1, "no": 0.9}}, given="time")
CONTINUOUS = [
    dist.Normal(mean="x", sd="s"),
    dist.LogNormal(mean="x", sd="s", noise=0.1),
    dist.Exponential(rate="x"),
    dist.Weibull(shape="s", scale=3),
    dist.Truncated(dist.Normal(mean="x", sd="s"), low=0),
]
LIKELIHOODS = st.one_of(
    st.builds(dist.Distribution.observe, st.sampled_from(CONTINUOUS), SIZES | st.lists(SIZES, max_size=8)),
    st.builds(dist.Poisson(mean="x * km").observe, st.sampled_from([0, 3, ">=3", ">3"]), km=st.integers(1, 2)),
    st.builds(SENSOR.observe, st.sampled_from(["yes", "No", None]), time=st.sampled_from(["day", "NIGHT"])),
    st.just(sb.LogLikelihood(lambda x: -x)),
)


def history_of(likelihoods):
    return functools.reduce(History.add, likelihoods, History())


@given(st.lists(LIKELIHOODS, min_size=5, max_size=30), st.integers(1, 4))
def test_a_history_equals_the_plain_product(likelihoods, repeats):
    product = repeats * sum(likelihood.log_value(AT) for likelihood in likelihoods)
    assert history_of(likelihoods * repeats).log_value(AT) == approx(product, rel=1e-10)


def test_a_long_history_far_from_zero_stays_small_and_accurate():
    values, model = 1e9 + np.sin(np.arange(3000)), dist.Normal(mean="x", sd=1)
    history = pickle.loads(pickle.dumps(history_of(map(model.observe, values))))
    assert sum(map(len, history.batches)) <= 3
    assert history.log_value({"x": 1e9}) == approx(stats.norm.logpdf(values, 1e9).sum(), abs=1e-5)


def test_a_shared_past_is_not_changed_by_what_follows():
    model = dist.Normal(mean="x", sd=1)
    past = history_of([model.observe(1)])
    past.add(model.observe(range(200)))
    assert past.log_value({"x": 0.0}) == approx(stats.norm.logpdf(1))


@given(st.lists(SIZES | st.sampled_from([0.0, -0.0, -1.5]), max_size=8), st.randoms())
def test_a_checksum_ignores_order_grouping_and_model(values, random):
    together = CONTINUOUS[0].observe(values).checksum()
    shuffled = random.sample(values, len(values))
    assert sum(CONTINUOUS[1].observe(value).checksum() for value in shuffled) % 2**64 == together


def test_a_checksum_tells_observations_apart():
    seen = [
        1,
        2,
        3,
        [1, 2],
        [1, 1],
        [1, 4],
        [2, 3],
        "<1",
        "<=1",
        ">1",
        sb.between(1, 2),
        sb.between(1, 3),
        0,
        [0, 0],
        [],
    ]
    assert len({CONTINUOUS[0].observe(value).checksum() for value in seen}) == len(seen)
    assert CONTINUOUS[0].observe(0.0).checksum() == CONTINUOUS[0].observe(-0.0).checksum()
    yes, loud, no = (SENSOR.observe(label, time="day").checksum() for label in ("yes", " YES", "no"))
    assert yes == loud != no


def test_a_function_gets_flat_copies_of_the_unknowns_that_it_names():
    def scribble(x):
        x *= -1
        return x

    assert sb.LogLikelihood(scribble).log_value(AT) == approx(np.repeat([[-0.2], [-0.7]], 3, axis=1))
    assert AT["x"][0] == 0.2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y: y, "arguments are unknowns"),
        (3, "needs a function"),
        (lambda x: np.log(-x), "nan at x = 0.2"),
        (lambda x: x + np.inf, "is inf"),
        (lambda x: x.sum(), "one value for each point"),
        (lambda x: None, "returned None"),
    ],
)
def test_a_bad_function_is_refused(function, message):
    likelihood = sb.LogLikelihood(function)
    with pytest.raises(sb.ModelError, match=message):
        likelihood.check(tuple(AT))
        likelihood.log_value(AT)
