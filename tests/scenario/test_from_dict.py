import copy
import datetime
import pickle
import tomllib
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
from polars.testing import assert_frame_equal
from pytest import approx

import seqbayes as sb
from seqbayes.monitor.workers import runner
from seqbayes.scenario.execution import Job
from seqbayes.scenario.scenario import bundled, plan_of

COIN = {"prior": {"p": "Beta(a=1, b=1)"}, "update": [{"value": "heads", "dist": "Bernoulli(p=p)"}]}


def assert_same(a, b):
    """To rounding: a kernel may have been compiled between the two runs."""
    assert_frame_equal(a, b, rel_tol=1e-12, abs_tol=0)


@pytest.fixture
def tables(monkeypatch):
    """A bundled scenario as a dict, with its folder as the working one."""
    monkeypatch.chdir(bundled()["nile"].parent)
    return lambda name: tomllib.loads(bundled()[name].read_text("utf-8"))


@pytest.mark.parametrize("name", ["nile", "bridges", "plant-qc", "fire-alarm"])
def test_a_dict_runs_as_its_file_does(tables, name):
    assert_same(sb.Scenario.from_dict(tables(name)).run().table, sb.Scenario.load(name).run().table)


def test_pythons_own_types_stand_for_those_of_toml(tmp_path):
    (tmp_path / "d.csv").write_text("day,grade,y\n2024-01-05,2,3\n")
    model = {
        "data": MappingProxyType({"path": tmp_path / "d.csv", "time": "day", "start": np.datetime64("2024-01-01")}),
        "let": {"noise": {1: np.float32(1), 2: np.int64(2)}, "grades": np.array([1, 2])},
        "prior": {"x": "Normal(mean=0, sd=2)"},
        "predict": ({"x": "RandomWalk(sd=1)"},),
        "update": ({"value": "y", "dist": "Normal(mean=x, sd=noise[grade])", "when": "grade in grades"},),
    }
    assert sb.Scenario.from_dict(model).run().final.mean() == approx(3 * 8 / (8 + 4))


def test_the_dict_is_neither_changed_nor_kept(tmp_path):
    model = COIN | {"data": {"time": "t", "rows": [{"heads": 1, "t": datetime.date(2024, 1, 1)}]}}
    before, scenario = copy.deepcopy(model), sb.Scenario.from_dict(model)
    assert model == before
    model["data"]["rows"][0]["heads"] = 0
    timeline = pickle.loads(pickle.dumps(scenario.run()))
    assert timeline.final.mean() == approx(2 / 3)
    timeline.to_html(tmp_path / "r.html")
    assert "Beta(a=1, b=1)" in (tmp_path / "r.html").read_text("utf-8")


def test_a_state_outlasts_a_change_of_labels_or_of_form_but_not_of_model(tables, tmp_path):
    def computed(scenario):
        with sb.Monitor(scenario, tmp_path / "s.db") as monitor:
            return monitor.sync().height, bool(monitor.notes)

    model = tables("plant-qc")
    assert computed("plant-qc") == (90, False)
    assert computed(sb.Scenario.from_dict(model | {"labels": {"level": "Other words"}})) == (0, False)
    del model["labels"]
    assert computed(sb.Scenario.from_dict(model)) == (0, False)
    assert computed(sb.Scenario.from_dict(model | {"predict": [{"level": "RandomWalk(sd=1)"}]})) == (90, True)


def test_workers_take_it(tables):
    plan = plan_of(scenario := sb.Scenario.from_dict(tables("plant-qc")))
    with runner(workers=1) as run:
        table = run(Job.prepare(plan, plan.source.arrange(plan.source.read()))).table
    assert_same(table, scenario.run().table)


def circular():
    table = {}
    table["let"] = table
    return table


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        (Path("nile.toml"), "Give a dict; for a file, use Scenario.load"),
        ({}, "there are no unknowns"),
        ({"priors": {}}, 'Did you mean "prior"'),
        (COIN | {"prior": {"p": sb.dist.Beta(a=1, b=1)}}, "prior.p: .* is not an expression in quotes"),
        (COIN | {"prior": None}, "prior: None is not a table"),
        (COIN | {"let": {"k": None}}, "let.k"),
        (COIN | {"let": {"k": {1, 2}}}, "let.k"),
        (COIN | {"let": {"k": sb.dist.Beta(a=1, b=1)}}, "let.k"),
        (COIN | {"update": [{"value": "heads"}]}, r"update\[1\].dist: this key is missing"),
        (circular(), "contains itself"),
    ],
)
def test_a_bad_dict_is_refused(model, complaint):
    with pytest.raises(sb.ScenarioError, match=complaint):
        sb.Scenario.from_dict(model)
