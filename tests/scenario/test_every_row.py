"""Queries on every row of a grid or particles: answered together where that is confirmed, and right either way."""

import numpy as np
import polars as pl
import pytest
from pytest import approx
from scenario_texts import drifting, filtered, level
from scipy import integrate, special, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.filters import protocol
from seqbayes.filters.particle.still.rare import Search
from seqbayes.scenario.answers import Answers

READINGS = np.random.default_rng(3).normal(0, 1, 120).cumsum() / 3
LOADS = np.random.default_rng(4).normal(0.5, 1, 120)
RESPONSES = 1 + 0.3 * LOADS + np.random.default_rng(5).normal(0, 1, 120)
REGRESSION = """
[prior]
a = "Normal(mean=0, sd=2)"
b = "Normal(mean=0, sd=1)"
[[update]]
value = "y"
dist = "Normal(mean=a + b * load, sd=1)"
"""


def asking(kind, **queries):
    return f'[belief]\nkind = "{kind}"\n[report]\n' + "".join(
        f'{name} = "{query}"\n' for name, query in queries.items()
    )


@pytest.fixture
def asked_alone(monkeypatch):
    """The rows that had to be put to their own filter."""
    rows, ask = [], Answers._ask_one

    def counted(answers, query, position, *rest):
        rows.append(answers.piece.rows[position])
        return ask(answers, query, position, *rest)

    monkeypatch.setattr(Answers, "_ask_one", counted)
    return rows


@pytest.fixture
def drift(scenario):
    def run(kind, readings=READINGS, latest=False, **queries):
        frame = pl.DataFrame({"y": readings, "limit": LOADS[: len(readings)]}, nan_to_null=True)
        return scenario(drifting(more=asking(kind, **queries))).run(frame, latest=latest).table

    return run


@pytest.fixture
def regress(scenario):
    def run(kind, **queries):
        return scenario(REGRESSION + asking(kind, **queries)).run(pl.DataFrame({"y": RESPONSES, "load": LOADS})).table

    return run


def level_law(readings=READINGS, noise=0):
    means, variances = np.transpose(filtered([None if np.isnan(y) else y for y in readings], np.ones(len(readings))))
    return stats.norm(means, np.sqrt(variances + noise))


def line_law(of_a, of_b, noise=0):
    """The law of `of_a * a + of_b * b` after each row of the regression."""
    design, mix = np.c_[np.ones(len(LOADS)), LOADS], np.transpose(np.broadcast_arrays(of_a, of_b, LOADS)[:2])
    covariances = np.linalg.inv(np.diag([0.25, 1]) + np.cumsum(design[:, :, None] * design[:, None], 0))
    means = np.einsum("nij,nj->ni", covariances, np.cumsum(design * RESPONSES[:, None], 0))
    return stats.norm((mix * means).sum(1), np.sqrt(np.einsum("ni,nij,nj->n", mix, covariances, mix) + noise))


def small(chances):
    """As the promise has it: in proportion down to 1e-9."""
    return approx(chances, rel=2e-3, abs=1e-11)


def test_a_moving_grid_answers_all_rows_together(drift, asked_alone):
    table = drift(
        "grid",
        over="prob(exp(x) > 40)",
        within="prob(limit < x and x < limit + 0.01)",
        falling="quantile(-exp(x), 0.05)",
        far="quantile(x, 1e-7)",
        mean="mean(exp(x))",
        spread="sd(exp(x))",
        next="quantile(Normal(mean=x, sd=1), 0.99)",
        rare="prob(Normal(mean=x, sd=1) > 6)",
    )
    law, reading = level_law(), level_law(noise=1)
    exponential = stats.lognorm(law.std(), scale=np.exp(law.mean()))
    assert table["over"].to_numpy() == small(law.sf(np.log(40)))
    assert table["within"].to_numpy() == small(law.cdf(LOADS + 0.01) - law.cdf(LOADS))
    assert table["falling"].to_numpy() == approx(-exponential.isf(0.05), rel=1e-5)
    assert table["far"].to_numpy() == approx(law.ppf(1e-7), abs=1e-4)
    assert table["mean"].to_numpy() == approx(exponential.mean(), rel=1e-6)
    assert table["spread"].to_numpy() == approx(exponential.std(), rel=1e-6)
    assert table["next"].to_numpy() == approx(reading.isf(0.01), abs=1e-6)
    assert table["rare"].to_numpy() == small(reading.sf(6))
    assert not asked_alone and not table["warning"].count()


def test_a_still_grid_answers_for_quantities_that_change_by_row(regress, asked_alone):
    table = regress(
        "grid",
        slope="prob(b > 0.2)",
        line="prob(a + b * load < 1)",
        upper="quantile(a + b * load, 0.9)",
        next="quantile(Normal(mean=a + b * load, sd=1), 0.05)",
        later="mean(a - b, ahead=3)",
    )
    assert table["slope"].to_numpy() == small(line_law(0, 1).sf(0.2))
    assert table["line"].to_numpy() == small(line_law(1, LOADS).cdf(1))
    assert table["upper"].to_numpy() == approx(line_law(1, LOADS).isf(0.1), abs=1e-4)
    assert table["next"].to_numpy() == approx(line_law(1, LOADS, 1).ppf(0.05), abs=1e-4)
    assert table["later"].to_numpy() == approx(line_law(1, -1).mean(), abs=1e-5)
    assert len(asked_alone) < 20 and not table["warning"].count()


def test_a_probability_that_dwindles_off_the_lattice_stays_right(regress, asked_alone):
    table, exact = regress("grid", p="prob(a - b < -0.4)"), line_law(1, -1).cdf(-0.4)
    assert exact.max() > 0.01 and exact.min() < 1e-9
    assert table["p"].to_numpy() == approx(exact, rel=0.02, abs=3e-10)
    assert len(asked_alone) < len(table) / 2 and not table["warning"].count()


def test_what_is_not_monotone_is_put_to_each_filter(drift, asked_alone):
    table, law = drift("grid", READINGS, p="prob(x * x < 1)", peak="mode(x)"), level_law()
    assert table["p"].to_numpy() == approx(law.cdf(1) - law.cdf(-1), abs=1e-4)
    assert table["peak"].to_numpy() == approx(law.mean(), abs=1e-3)
    assert len(asked_alone) == 2 * len(table)


def test_a_step_between_two_lines_is_not_taken_for_smooth():
    belief = sb.Grid({"a": dist.Normal(mean=0, sd=1), "b": dist.Normal(mean=0, sd=1)})

    def given(b):
        return stats.norm.pdf(b) * stats.norm.sf(0.2 - 0.4 * special.expit(300 * (b - 0.05)))

    exact = integrate.quad(given, -9, 9, points=[0, 0.05, 0.1])[0]
    assert belief.prob("a + 0.4 * logistic(300 * (b - 0.05)) > 0.2") == approx(exact, abs=1e-3)


def test_blank_rows_and_a_jump_in_the_data_keep_their_places(drift):
    readings = np.where(np.arange(120) % 7 == 3, np.nan, READINGS + 25 * (np.arange(120) > 60))
    table = drift("grid", readings, q="quantile(x, 0.9)", later="quantile(x, 0.9, ahead=step > 100)")
    law = level_law(readings)
    assert table["q"].to_numpy() == approx(law.isf(0.1), abs=1e-4)
    assert table["later"].to_numpy() == approx(level_law(readings, np.arange(120) >= 100).isf(0.1), abs=1e-4)


@pytest.mark.filterwarnings("ignore::seqbayes.AccuracyWarning")
@pytest.mark.parametrize("kind", ["grid", "particle"])
def test_it_does_not_matter_how_the_rows_are_grouped(drift, monkeypatch, kind):
    queries = {
        "p": "prob(x > x_mean + limit / 3)",
        "q": "quantile(x, 0.2)",
        "next": "quantile(Normal(mean=x, sd=1), 0.9)",
    }
    whole, last = drift(kind, **queries), drift(kind, latest=True, **queries)
    monkeypatch.setattr(protocol, "MOST_KEPT", 1000)
    pieces = drift(kind, **queries)
    assert pieces["warning"].equals(whole["warning"])
    for name in queries:
        assert pieces[name].to_numpy() == approx(whole[name].to_numpy(), rel=1e-9, abs=1e-14)
        assert last[name][0] == approx(whole[name][-1], rel=1e-9, abs=1e-14)


def test_a_belief_gives_the_numbers_of_its_row(drift):
    table = drift("grid", p="prob(exp(x) > 2)", q="quantile(exp(x), 0.2)")
    belief = sb.run(
        sb.GaussianGrid(0, 1), dist.Normal(mean="x", sd=1).observe(READINGS), transition=sb.RandomWalk(1)
    ).final
    assert belief.prob("exp(x) > 2") == approx(table["p"][-1], rel=1e-10)
    assert belief.marginal("exp(x)").quantile(0.2) == approx(table["q"][-1], rel=1e-10)


@pytest.mark.usefixtures("either_way")
def test_moving_particles_answer_all_rows_together(drift, asked_alone):
    readings = np.where(np.arange(120) % 7 == 3, np.nan, READINGS)
    queries = {
        "p": "prob(x > x_mean + limit / 4)",
        "q": "quantile(x, 0.2)",
        "next": "quantile(Normal(mean=x, sd=1), 0.9)",
    }
    table, law = drift("particle", readings, mean="mean(2 * x)", **queries), level_law(readings)
    assert table["p"].to_numpy() == approx(stats.norm.sf(LOADS / 4 / law.std()), abs=0.04)
    assert table["q"].to_numpy() == approx(law.ppf(0.2), abs=0.15)
    assert table["next"].to_numpy() == approx(level_law(readings, 1).isf(0.1), abs=0.15)
    assert table["mean"].to_numpy() == approx(2 * table["x_mean"].to_numpy(), abs=1e-12)
    assert not asked_alone


@pytest.mark.usefixtures("either_way")
def test_still_particles_look_closer_only_where_an_event_is_rare(scenario, asked_alone):
    text = REGRESSION + asking("particle", p="prob(a < (-0.3 if step == 20 else 1))", q="quantile(a + b * load, 0.9)")
    table = scenario(text).run(pl.DataFrame({"y": RESPONSES, "load": LOADS})[:40]).table
    exact = line_law(1, 0).cdf(np.where(np.arange(120) == 19, -0.3, 1))[:40]
    assert exact[19] < 1e-4 and np.abs(np.log(table["p"].to_numpy() / exact)).max() < np.log(1.5)
    assert table["q"].to_numpy() == approx(line_law(1, LOADS).isf(0.1)[:40], abs=0.1)
    assert 19 in asked_alone and len(asked_alone) < 10


@pytest.mark.usefixtures("either_way")
def test_moving_particles_answer_for_a_rare_event_on_every_row(drift):
    query = "prob(x > x_mean + 3 * x_sd)"
    table, last = (drift("particle", READINGS[:30], latest=latest, p=query) for latest in (False, True))
    exact = level_law(READINGS[:30]).sf(table["x_mean"] + 3 * table["x_sd"])
    assert np.abs(np.log(table["p"].to_numpy() / exact)).max() < np.log(1.5) and not table["warning"].count()
    assert last["p"][0] == approx(table["p"][-1], rel=1e-6)


def test_still_particles_share_a_search_among_rows(scenario, monkeypatch):
    """The event has two parts, and the rows turn from one to the other."""
    searches, search = [], Search.draws_within
    monkeypatch.setattr(Search, "draws_within", lambda *given: searches.append(1) or search(*given))
    text = '[prior]\nx = "Normal(mean=0.25, sd=1)"\n[[update]]\nvalue = "y"\ndist = "Normal(mean=x, sd=30)"\n'
    model = scenario(text + asking("particle", p="prob(x * x > 16)", q="quantile(x, 1e-3)"))
    frame, rows = pl.DataFrame({"y": np.full(100, -4.5)}), np.arange(1, 101)
    law = stats.norm((225 - 4.5 * rows) / (900 + rows), np.sqrt(900 / (900 + rows)))
    table, last = model.run(frame).table, model.run(frame, latest=True).table
    for found, exact in (table["p"], law.cdf(-4) + law.sf(4)), (law.cdf(table["q"]), 1e-3):
        assert np.abs(np.log(np.divide(found, exact))).max() < np.log(1.5)
    assert last.select("p", "q").row(0) == approx(table.select("p", "q").row(-1), rel=1e-9, abs=0)
    assert len(searches) < 12 and not table["warning"].count()


@pytest.mark.parametrize("seed", range(3))
def test_a_narrow_range_of_a_sharp_reading_on_particles(play, seed):
    more = (
        f"""[report]\np = "prob(0.5 < Normal(mean=x, sd=1e-4) < 0.501)"\n[belief]\nkind = "particle"\nseed = {seed}"""
    )
    law = stats.norm(0, 0.5**0.5)
    assert 2 / 3 < play(level(more=more), "y\n0")["p"][0] / (law.cdf(0.501) - law.cdf(0.5)) < 1.5
