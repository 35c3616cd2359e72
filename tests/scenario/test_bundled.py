"""The bundled scenarios run without a warning, and tell the truth in their opening comments."""

import functools

import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes.scenario.scenario import bundled, plan_of


@functools.cache
def table(name):
    return sb.Scenario.load(name).run().table


@pytest.mark.parametrize("name", bundled())
def test_it_runs_without_a_warning_and_says_where_its_data_come_from(name):
    story = " ".join(line for line in bundled()[name].read_text("utf-8").split("title =")[0].splitlines())
    assert any(source in story for source in ("simulated", "Real data", "made-up"))
    assert table(name)["warning"].is_null().all()


@pytest.mark.parametrize("name", bundled())
def test_all_that_its_report_shows_has_a_label(name):
    plan = plan_of(name)
    shown = {*plan.source.unknowns, *(each.name for each in (*plan.reports, *plan.alerts)), *plan.source.data.key}
    assert shown <= plan.labels.keys()


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("fire-alarm", "building_fire", approx([0.2784, 0.8837], abs=5e-5)),
        ("traffic", "rate_mean", approx([1.40e-5, 5.64e-6], rel=1e-3)),
        ("disease-screening", "patient_sick", approx([8 / 107, 64 / 163])),
        ("earthquake", "intensity_important", approx([12 / 29])),
        ("mercury", "concentration_mean", approx([5.2], abs=1e-4)),
    ],
)
def test_the_worked_examples(name, column, expected):
    assert table(name)[column].to_list() == expected


def test_the_nile_has_its_published_likelihood():
    assert table("nile")["log_evidence"][-1] == approx(-641.5856, abs=1e-4)


def test_concrete_finds_the_strength_that_it_was_simulated_with():
    last = table("concrete").row(-1, named=True)
    assert abs(last["mu_mean"] - 42) < 2.5 * last["mu_sd"]
    assert abs(last["sigma_mean"] - 2) < 2.5 * last["sigma_sd"]


def test_a_survey_settles_what_the_sum_cannot():
    vague, surveyed = table("two-streams").row(-1, named=True), table("two-streams-surveyed").row(-1, named=True)
    assert vague["correlation"] < -0.99
    assert surveyed["b_sd"] == approx(np.sqrt(1 + 4 / 20), rel=1e-4)


def test_the_coal_mine_rate_falls_near_1890():
    rates = dict(table("coal-mines")[["time", "rate_mean"]].rows())
    assert rates[1880] > 2.5 > 1.3 > rates[1900]


def test_the_vague_basis_is_students_t_on_the_logs():
    logs = np.log(pl.read_csv(bundled()["concrete"].with_suffix(".csv"))["strength_mpa"][:5].to_numpy())
    expected = np.exp(logs.mean() + stats.t.ppf(0.05, 4) * logs.std(ddof=1) * np.sqrt(6 / 5))
    assert table("characteristic-strength").filter(basis="EN 1990")["characteristic"][-1] == approx(expected)


def test_only_the_slipping_mix_ends_with_an_alert():
    last = table("plant-qc").unique("mix", keep="last")
    assert last.filter("low_strength")["mix"].to_list() == ["C30-B"]


def test_the_proof_loads_give_the_index_of_a_plain_sum():
    scores, dead = np.meshgrid(np.linspace(-9, 9, 801), np.linspace(60, 380, 201))
    reserve, weights = 600 * np.exp(0.11 * scores) - dead, stats.norm.pdf(scores) * stats.norm.pdf(dead, 220, 20)
    chances = []
    for load in -np.inf, 200, 320:
        weights = weights * stats.norm.sf(load, reserve, 10)
        chances.append(np.average(stats.gumbel_r.sf(reserve, 120, 15), weights=weights))
    assert table("proof-load")["p_fail"].to_list() == approx(chances, rel=0.02, abs=0)
    assert table("proof-load")["index"].to_list() == approx(stats.norm.isf(chances), abs=0.005)
    assert table("proof-load")["index"][[0, 2]].to_list() == approx([3.9, 5.1], abs=0.05)
