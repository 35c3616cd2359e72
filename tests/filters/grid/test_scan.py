"""Many rows at once give what the Python loop gives, wherever the series is split or saved."""

import pickle

import numpy as np
import pytest
from inside import summary
from pytest import approx
from scipy import special, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.beliefs.belief import filter_of
from seqbayes.filters.grid.still.placing import Search

NOISE = np.random.default_rng(1).normal(size=150)
PAIR = {"m": dist.LogNormal(mean=45, sd=7), "s": dist.LogNormal(mean=5, sd=2)}
CASES = {
    "censored and missing": (
        PAIR,
        [
            dist.LogNormal(mean="m", sd="s").observe(
                [None if z > 1.5 else "<40" if z < -1 else 42 + 2 * z for z in NOISE]
            )
        ],
    ),
    "two sensors": (
        {"x": dist.Normal(mean=0, sd=10)},
        [dist.Normal(mean="x", sd=1).observe(NOISE), dist.StudentT(df=3, loc="x", scale=2).observe(NOISE[::-1] + 3)],
    ),
    "a change of mind": ({"x": dist.Normal(mean=0, sd=5)}, [dist.Normal(mean="x", sd=1).observe([-3] * 70 + [4] * 80)]),
    "support edges": ({"x": dist.Normal(mean=5, sd=3)}, [dist.Uniform(low=0, high="x").observe(abs(NOISE))]),
    "undefined far out": ({"x": dist.Normal(mean=7, sd=1)}, [dist.Normal(mean="sqrt(x)", sd=1).observe(3 + NOISE)]),
    "improper at first": ({"x": dist.LogFlat()}, [dist.Poisson(mean="x").observe((NOISE > 1.5) * 1)]),
}


def rows_of(observed, rows):
    return [likelihood.take(rows) for likelihood in observed]


@pytest.mark.parametrize("case", CASES)
def test_a_run_equals_the_loop_and_a_run_in_two_parts(case):
    priors, observed = CASES[case]
    belief, summaries = sb.Grid(priors), []
    whole, first = sb.run(belief, observed), sb.run(belief, rows_of(observed, slice(37)))
    second = sb.run(pickle.loads(pickle.dumps(first.final)), rows_of(observed, slice(37, None)))
    for row in range(len(NOISE)):
        belief = belief.update(rows_of(observed, slice(row, row + 1)))
        summaries.append(summary(belief))
    for name in summaries[0]:
        expected = approx([each[name] for each in summaries], rel=1e-9, abs=1e-12, nan_ok=True)
        assert whole.table[name].to_numpy() == expected
        assert np.r_[first.table[name].to_numpy(), second.table[name].to_numpy()] == expected


def test_lattices_are_placed_ever_more_rarely(monkeypatch):
    placements, run = [], Search.run
    monkeypatch.setattr(Search, "run", lambda search: placements.append(search) or run(search))
    sb.run(sb.Grid(PAIR), dist.Normal(mean="m", sd="s").observe(np.random.default_rng(2).normal(42, 2, 5000)))
    assert 3 < len(placements) < 16


def test_an_impossible_row_is_named():
    observed = dist.Uniform(low=0, high="x").observe([0.2, 0.1, 0.15, 7.0, 0.1])
    with pytest.raises(sb.ImpossibleObservationError) as caught:
        sb.run(sb.Grid({"x": dist.Uniform(low=0, high=1)}), observed)
    assert caught.value.row == 3


def test_smoothing_still_unknowns_gives_the_final_belief_on_every_row():
    timeline = sb.run(sb.GaussianGrid(0, 1), dist.Normal(mean="x", sd=1).observe([1, None, 2, 5]), smooth=True)
    assert timeline.table["x_mean"].to_list() == approx([2] * 4)


@pytest.mark.parametrize(("df", "scale", "agreeing"), [(1, 0.01, 20), (2, 0.05, 30), (4, 0.02, 3)])
def test_outliers_that_agree_become_the_mode_on_the_right_row(df, scale, agreeing):
    values = np.repeat([0.0, 70.0], [agreeing, agreeing + 2])
    table = sb.run(sb.GaussianGrid(0, 100), dist.StudentT(df=df, loc="x", scale=scale).observe(values)).table
    u = np.linspace(-12, 12, 6001)
    x = np.unique([np.clip(scale * np.sinh(u), None, 35), np.clip(70 + scale * np.sinh(u), 35, None)])
    logs = stats.norm.logpdf(x, 0, 100) + np.cumsum(stats.t.logpdf(values[:, None], df, x, scale), axis=0)
    log_evidence = special.logsumexp(logs + np.log(np.gradient(x)), axis=1)
    assert table["log_evidence"].to_numpy() == approx(log_evidence, abs=1e-4)
    assert table["x_mean"][-1] == approx(70, abs=scale)


def test_a_lattice_that_the_first_rows_needed_is_not_kept_for_ever():
    lives = 1000 * np.random.default_rng(3).weibull(2, 400)
    priors = {"k": dist.LogNormal(mean=2, sd=1), "life": dist.LogNormal(mean=1200, sd=600)}
    final = sb.run(sb.Grid(priors), dist.Weibull(shape="k", scale="life").observe(lives)).final
    assert len(filter_of(final).logs) < 3000
