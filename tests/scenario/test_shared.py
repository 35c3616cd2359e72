"""`[shared]` in a scenario: what is refused, and `fit` as empirical Bayes."""

import numpy as np
import pytest
from pytest import approx
from scipy import linalg, optimize, stats

import seqbayes as sb
from seqbayes.scenario.fitting import fit_table
from seqbayes.scenario.scenario import plan_of

COUNTS = """
[data]
key = "k"
[shared]
a = "Exponential(rate=1)"
b = "Exponential(rate=1)"
[prior]
rate = "Gamma(shape=a, rate=b)"
[[update]]
value = "n"
dist = "Poisson(mean=rate)"
"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (COUNTS.replace('key = "k"', ""), "shared: .*Add data.key"),
        (COUNTS.replace("Gamma(shape=a, rate=b)", "Weibull(shape=a, scale=b)"), "prior.rate: Weibull.*Gamma.*Beta"),
        (COUNTS.replace("mean=rate", "mean=rate + 1"), r"update\[1\].dist: Poisson.*cannot be pooled"),
        (COUNTS.replace("[prior]", '[prior]\na = "Normal(mean=0, sd=1)"'), r"prior.a: .*under \[shared\] too"),
        (COUNTS.replace('b = "Exponential(rate=1)"', 'b = "Exponential(rate=n)"'), "shared.b: .*no column"),
        (COUNTS.replace('b = "Exponential(rate=1)"', 'b = "Reverting(sd=1, timescale=1)"'), "shared.b: .*stays still"),
        (COUNTS + '[[predict]]\na = "RandomWalk(sd=1)"', r'predict\[1\].a: "a" is shared'),
        (COUNTS + '[[predict]]\nrate = "RandomWalk(sd=1)"', r"predict\[1\]: RandomWalk.*cannot be pooled"),
        (COUNTS + '[[alert]]\nname = "x"\nwhen = "rate_mean > 1"\nclear = "rate_mean < 1"', "Remove clear"),
        (COUNTS + "[model.one]\n[model.two]", "rival models cannot"),
    ],
)
def test_what_cannot_be_shared_is_refused_with_its_place(play, text, message):
    with pytest.raises(sb.ScenarioError, match=message):
        play(text, "k,n\na,1\nb,2\n")


def fitted(model, rows):
    plan = plan_of(model)
    return fit_table(plan, plan.source.arrange(plan.source.read(rows)))[0].to_dicts()


def test_a_fit_of_counts_is_that_of_the_negative_binomial(scenario):
    counts = np.random.default_rng(0).negative_binomial(2, 0.3, 200)
    mle, map_ = fitted(scenario(COUNTS), [{"k": k, "n": n} for k, n in enumerate(counts.tolist())])
    for row, prior_rate in (mle, 0), (map_, 1):

        def cost(point, prior_rate=prior_rate):
            return prior_rate * point.sum() - stats.nbinom.logpmf(counts, point[0], point[1] / (1 + point[1])).sum()

        best = optimize.minimize(cost, [2, 0.4], method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-12})
        assert (row["a"], row["b"]) == approx(best.x, rel=1e-5)
    assert "k" not in mle
    assert mle["aic"] == approx(4 - 2 * mle["log_likelihood"])


def test_rates_are_fitted_from_inspections_at_any_times(scenario):
    """Enough for the search to use a sample of the keys, with its gaps rounded."""
    rng, rows, pairs = np.random.default_rng(1), [], []
    for key in range(700):
        state, time = 0, 0.0
        for gap in (0.0, *rng.uniform(0.2, 3, 3)):
            before, time = state, time + gap
            state = int(rng.random() < linalg.expm(np.array([[-0.4, 0.4], [0.2, -0.2]]) * gap)[before, 1])
            rows.append({"k": key, "t": time, "state": state})
            pairs.append((before, state, gap))
    model = scenario("""
        data = { key = "k", time = "t" }
        shared = { up = "Exponential(rate=1)", down = "Exponential(rate=1)" }
        prior = { x = "Categorical({0: 1, 1: 0})" }
        predict = [{ x = "Markov(rates={0: {1: up}, 1: {0: down}})" }]
        update = [{ value = "state", dist = "Categorical({0: {0: 1}, 1: {1: 1}}, given=x)" }]
    """)
    before, after, gaps = np.transpose(pairs)

    def cost(rates):
        settled = rates[0] / rates.sum()
        ones = settled + (before - settled) * np.exp(-rates.sum() * gaps)
        return -np.log(np.where(after == 1, ones, 1 - ones)).sum()

    best = optimize.minimize(cost, [0.4, 0.2], method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-12})
    mle = fitted(model, rows)[0]
    assert (mle["up"], mle["down"], mle["log_likelihood"]) == approx((*best.x, -best.fun), rel=1e-5)
