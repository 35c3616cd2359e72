"""Keys that share an unknown, through every way of running them. The reference is one joint normal."""

import json
from pathlib import Path

import numpy as np
import pytest
from fleet_examples import assert_same, csv_text, json_lines
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes.monitor import cluster as clusters

MODEL = """
[data]
key = "site"
time = "day"
id = "id"
[shared]
mu = "Normal(mean=0, sd=2)"
[prior]
x = "Normal(mean=mu, sd=1)"
[[predict]]
x = "RandomWalk(sd=0.5)"
[[update]]
value = "y"
dist = "Normal(mean=x, sd=0.7)"
[report]
p_high = "prob(x > 2, ahead=3)"
[[alert]]
name = "high"
when = "p_high > 0.5"
"""
VALUES = [0.3, 2.9, 1.1, -0.4, 3.4, 0.8, 0.1, 3.1, 1.9]
ROWS = [{"id": i, "site": "abc"[i % 3], "day": i // 3, "y": y} for i, y in enumerate(VALUES)]
FILE = ("--data", "data.csv")


def joint(rows, site, day):
    """The mean and sd of a site's level on a day, and the log evidence."""
    sites, days = np.array([row["site"] for row in rows] + [site]), np.array([row["day"] for row in rows] + [day])
    cov = 4 + (sites[:, None] == sites) * (1 + 0.25 * np.minimum.outer(days, days))
    seen, y = cov[:-1, :-1] + 0.49 * np.eye(len(rows)), [row["y"] for row in rows]
    gain = np.linalg.solve(seen, cov[-1, :-1])
    return gain @ y, np.sqrt(cov[-1, -1] - gain @ cov[-1, :-1]), stats.multivariate_normal.logpdf(y, cov=seen)


def assert_right(results, rows=ROWS):
    assert results
    for row in results:
        assert (row["x_mean"], row["x_sd"], row["log_evidence"]) == approx(
            joint(rows, row["site"], row["time"]), abs=5e-5
        )
        if row["time"] >= max(each["day"] for each in rows if each["site"] == row["site"]):
            assert row["p_high"] == approx(stats.norm.sf(2, *joint(rows, row["site"], row["time"] + 3)[:2]), rel=1e-3)


def rebuilt(belief):
    return sb.loads(json.dumps({key: value for key, value in json.loads(sb.dumps(belief)).items() if key != "cache"}))


@pytest.fixture(autouse=True)
def _files(tmp_path):
    (tmp_path / "model.toml").write_text(MODEL)
    (tmp_path / "data.csv").write_text(csv_text(ROWS))


@pytest.mark.parametrize(("options", "count"), [((), 3), (("--smooth",), 9), (("--forecast", "2"), 9)])
def test_each_row_is_given_every_row_of_every_key(command, options, count):
    assert_right(rows := command(*FILE, *options).rows)
    assert len(rows) == count


def test_the_order_of_rows_and_the_names_of_keys_do_not_matter(command):
    clean = command(*FILE).rows
    Path("data.csv").write_text(
        csv_text([row | {"site": {"a": "z"}.get(row["site"], row["site"])} for row in ROWS[::-1]])
    )
    b, c, z = command(*FILE).rows
    assert_same([z | {"site": "a"}, b, c], clean)


def test_a_state_computes_every_key_or_none(command):
    Path("data.csv").write_text(csv_text(ROWS[:-1]))
    assert_right(command(*FILE, "--state", "s.db").rows, ROWS[:-1])
    Path("data.csv").write_text(csv_text(ROWS))
    assert_right(rows := command(*FILE, "--state", "s.db").rows)
    assert len(rows) == 3
    assert command(*FILE, "--state", "s.db").rows == []
    again = command(*FILE, "--state", "s.db", "--latest", "--forecast", "1", "--fail-on-alert")
    assert_right(again.rows)
    assert (len(again.rows), again.code) == (6, 3)


@pytest.mark.parametrize("options", [(), ("--state", "s.db")])
def test_a_stream_is_answered_when_it_ends(command, options):
    rows = command("--data", "-", *options, stdin=json_lines(ROWS[4:] + ROWS[:5])).rows
    assert_right(rows)
    assert len(rows) == 3


def test_a_stream_with_a_bad_row_leaves_the_state_as_it_was(command):
    command("--data", "-", "--state", "s.db", stdin=json_lines(ROWS[:6]))
    bad = json_lines([*ROWS[6:], {"id": 99, "site": "a", "day": 5, "y": "<1"}])
    done = command("--data", "-", "--state", "s.db", stdin=bad)
    assert done.code == 2
    assert "line 4" in done.err
    assert_right(command("--data", "-", "--state", "s.db", "--latest").rows, ROWS[:6])


def test_a_monitor_gives_each_keys_belief_with_the_shared_unknown(tmp_path):
    with sb.Monitor(tmp_path / "model.toml", tmp_path / "s.db") as monitor:
        monitor.add(ROWS[:-1])
        assert_right(monitor.add(ROWS[-1]).to_dicts())
        assert monitor.add(ROWS[-1]).is_empty()
        belief = monitor.belief("b")
    assert belief.unknowns == ("mu", "x")
    for each in belief, sb.loads(sb.dumps(belief)), rebuilt(belief):
        assert (each.mean("x"), each.sd("x")) == approx(joint(ROWS, "b", 2)[:2], abs=5e-5)


def test_workers_sum_the_same_likelihood(command):
    with clusters.local_cluster(1) as cluster:
        assert_same(command(*FILE, "--cluster", cluster.scheduler_address).rows, command(*FILE).rows)


def test_the_final_belief_is_about_the_shared_unknown_and_can_be_saved(tmp_path):
    final = sb.Scenario.load(tmp_path / "model.toml").run(ROWS).final
    mean, sd, log_evidence = joint(ROWS, "new", 0)
    for each in final, sb.loads(sb.dumps(final)), rebuilt(final):
        assert each.unknowns == ("mu",)
        assert (each.mean(), each.sd() ** 2 + 1, each.log_evidence) == approx((mean, sd**2, log_evidence), abs=1e-4)


def test_the_terminal_says_what_is_shared_once(command):
    text = command(*FILE, form=None).out
    assert "mu_mean" not in text
    assert f"shared mu: mean {joint(ROWS, 'new', 0)[0]:.3f}" in text


def test_the_report_shows_what_was_taught_and_each_keys_interval(command):
    assert command(*FILE, "--report", "r.html", "--forecast", "1").code == 0
    page, (mean, sd, log_evidence) = Path("r.html").read_text("utf-8"), joint(ROWS, "b", 2)
    assert "What the fleet has taught" in page
    assert "{:.2f} to {:.2f}".format(*stats.norm.interval(0.9, mean, sd)) in page
    assert f"{log_evidence:.4f}" in page
