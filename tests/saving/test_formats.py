"""What each format version stored still opens, and goes on to the answer that a closed form gives."""

import contextlib
import json
import math
import shutil
import sqlite3

import pytest
from pytest import approx
from saved_examples import FOLDER, READING, SIGNAL, beliefs

import seqbayes as sb
from seqbayes import dist
from seqbayes.beliefs.belief import checksum_of
from seqbayes.monitor.synchroniser import Synchroniser
from seqbayes.saving.records import FORMS

VERSIONS = pytest.mark.parametrize("version", ["1", "2"])


def normal_answer(variance_added):
    """The mean after readings of 1 and 2, a step of a walk, and a reading of 3."""
    variance = 1 / 2.25 + variance_added
    return (3 / 2.25 / variance + 3) / (1 / variance + 1)


@pytest.mark.parametrize(
    ("name", "likelihood", "quantity", "mean", "tolerance"),
    [
        ("categorical", SIGNAL.observe("rain"), "x == 'wet'", 0.64 / 0.65, 1e-12),
        ("beta", dist.Bernoulli(p="x").observe(1), "x", 5 / 13, 1e-12),
        ("gamma", dist.Poisson(mean="x").observe(1), "x", 7 / 3, 1e-12),
        ("normal-inverse-gamma", dist.Normal(mean="mu", sd="sigma").observe(6), "mu", 3, 1e-12),
        ("gaussian", READING.observe(3), "x", normal_answer(0), 1e-12),
        ("grid", READING.observe(3), "x", normal_answer(0), 5e-5),
        ("moving-grid", READING.observe(3), "x", normal_answer(1), 5e-5),
        ("particle", READING.observe(3), "x", normal_answer(0), 0.08),
        ("mixture", READING.observe(3), "x", normal_answer(0), 5e-5),
        ("moving-particle", READING.observe(3), "x", normal_answer(1), 0.12),
        ("proposal", READING.observe([1, 2, 3]), "x", normal_answer(0), 0.08),
        ("opened-particle", READING.observe(3), "x", normal_answer(0), 0.08),
        ("opened-particle", READING.observe(3), "k == 'on'", 0.5 / math.e, 0.06),
        ("linear-particle", READING.observe([1, 2, 3]), "x", normal_answer(0), 0.08),
        ("linear-pair", READING.observe(9), "v", 4 / 10 * 9, 0.5),  # cov(v, x) / (var(x) + 1)
        ("gaussian-grid", READING.observe([1, 2, 3]), "x", normal_answer(0), 5e-5),
        ("bounded-grid", dist.Bernoulli(p="x").observe(1), "x", 0.5, 2e-5),  # Beta(1, 2), and then Beta(2, 2)
        ("bent-grid", READING.observe(4 / 3), "x", 4 / 3, 5e-5),  # all is symmetric about the mean
        ("improper-grid", READING.observe([1, 2, 3]), "x", 2, 5e-5),
        ("scipy-grid", READING.observe(3), "x", normal_answer(0), 5e-5),
    ],
)
@VERSIONS
def test_beliefs_go_on_to_the_right_answer(version, name, likelihood, quantity, mean, tolerance):
    belief = sb.loads((FOLDER / version / f"{name}.json").read_bytes())
    assert belief.update(likelihood).mean(quantity) == approx(mean, abs=tolerance)


@pytest.mark.parametrize("name", ["nested-grid", "nested-particle", "handed-over-grid"])
def test_a_learned_walk_goes_on_to_the_right_answer(name):
    belief = sb.loads((FOLDER / "2" / f"{name}.json").read_bytes())
    assert belief.update(READING.observe(3)).mean("x") == approx(normal_answer(1), abs=1e-4)


@pytest.mark.parametrize("name", ["diffuse-gaussian", "provisional-grid"])
def test_a_belief_that_is_partly_flat_goes_on_to_the_right_answer(name):
    belief = sb.loads((FOLDER / "2" / f"{name}.json").read_bytes())
    belief = belief.predict({"x": sb.RandomWalk(1)}).update(READING.observe(3))
    assert (belief.mean("v"), belief.sd("v")) == approx((2, math.sqrt(3)), abs=1e-12)


@VERSIONS
def test_each_example_opens_as_the_belief_that_was_saved(version):
    examples = beliefs()
    for path in (FOLDER / version).glob("*.json"):
        stored, fresh = sb.loads(path.read_bytes()), examples[path.stem]
        assert (type(stored), stored.unknowns, stored.warning) == (type(fresh), fresh.unknowns, fresh.warning)
        assert checksum_of(stored) == checksum_of(fresh)
        error = max(stored.error, fresh.error) if isinstance(stored, sb.Particle) else fresh.error
        assert stored.log_evidence == approx(fresh.log_evidence, abs=1e-4 + 5 * error, nan_ok=True)


def test_every_form_of_record_has_a_fixture():
    assert {json.loads(path.read_bytes())["record"]["form"] for path in (FOLDER / "2").glob("*.json")} == FORMS.keys()


@VERSIONS
def test_a_state_goes_on_to_the_right_answer(version, tmp_path):
    with sb.Monitor(
        FOLDER / version / "gauges.toml", shutil.copy(FOLDER / version / "gauges.state", tmp_path)
    ) as monitor:
        (onward,) = monitor.add({"id": 4, "gauge": "007", "day": "2025-03-02", "y": 0}).to_dicts()
        assert (onward["step"], onward["high"], onward["x_mean"]) == (2, True, approx(3 / 2.25))
        replayed = monitor.add({"id": 3, "gauge": "7", "day": "2025-03-02", "y": 2})
        assert replayed["x_mean"].to_list() == approx([1 / 1.25, 3 / 2.25])
        assert monitor.belief("7").sd() == approx(1 / math.sqrt(2.25))


def version_of(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


def test_a_state_of_format_1_is_upgraded_whole_or_not_at_all(tmp_path, monkeypatch):
    state = tmp_path / "gauges.state"
    before = shutil.copy(FOLDER / "1" / "gauges.state", state).read_bytes()
    with sb.Monitor(FOLDER / "1" / "gauges.toml", state) as monitor, monkeypatch.context() as patch:
        patch.setattr(Synchroniser, "_compute", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            monitor.latest()
    assert state.read_bytes() == before
    with sb.Monitor(FOLDER / "1" / "gauges.toml", state) as monitor:
        assert monitor.latest()["x_mean"].to_list() == approx([3 / 1.25, 1 / 1.25])
        assert "recomputed" in monitor.notes[0]
        assert (monitor.latest().height, monitor.notes) == (2, ())
    assert version_of(state) == 2
