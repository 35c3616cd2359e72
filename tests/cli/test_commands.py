import io
import json
import math
import subprocess
import sys

import polars as pl
import pytest
from pytest import approx
from scenario_texts import drifting, level

from seqbayes.cli import main
from seqbayes.scenario.scenario import bundled


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run the command line in a scratch folder, and give its exit code, output and messages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEQBAYES_DEBUG", "1")

    def run(line, text=None, data=None):
        for name, content in {"s.toml": text, "d.csv": data}.items():
            if content is not None:
                (tmp_path / name).write_text(content, encoding="utf-8")
        monkeypatch.setattr(sys, "argv", ["seqbayes", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("columns", [50, 80])
@pytest.mark.parametrize("name", ["nile", "bridges", "concrete"])
def test_the_table_fits_the_terminal_and_ends_with_the_final_belief(command, monkeypatch, name, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    code, out, _ = command(f"run {name}")
    assert code == 0
    assert max(map(len, out.splitlines())) <= columns
    assert out.split("\n\n")[-1].startswith("Final belief")


def test_a_mean_is_shown_as_finely_as_its_sd_needs(command):
    _, out, _ = command("run s.toml --data d.csv", level().replace("mean=0", "mean=1e9"), "y\n1000000003\n")
    assert "1000000001.50" in out


def test_users_text_cannot_steer_the_terminal(command):
    _, out, _ = command("run s.toml --data d.csv", level(data='key = "k"'), "k,y\n\x1b[2Ja,1\n")
    assert "[2Ja" in out
    assert "\x1b" not in out


def test_every_format_holds_the_same_numbers_at_full_precision(command):
    exact = pl.read_ndjson(io.StringIO(command("run thumbtack --format jsonl")[1]))["p_mean"]
    assert exact[-1] == 8 / 12
    assert pl.read_csv(io.StringIO(command("run thumbtack --format csv")[1]))["p_mean"].equals(exact)
    for name, read in {"o.csv": pl.read_csv, "o.jsonl": pl.read_ndjson, "o.parquet": pl.read_parquet}.items():
        assert command(f"run thumbtack --output {name}")[:2] == (0, "")
        assert read(name)["p_mean"].equals(exact)


@pytest.mark.parametrize("target", ["d.csv", "s.toml --format csv"])
def test_an_input_is_never_overwritten(command, tmp_path, target):
    assert command(f"run s.toml --data d.csv --output {target}", level(), "y\n1\n")[0] == 2
    assert ((tmp_path / "d.csv").read_text(), (tmp_path / "s.toml").read_text()) == ("y\n1\n", level())


def test_notes_and_warnings_go_to_standard_error(command):
    code, out, err = command("run s.toml --data d.csv --format jsonl", level(data='on_bad = "skip"'), "y,n\nx,1\n,2\n")
    assert (code, len([json.loads(line) for line in out.splitlines()])) == (0, 2)
    assert "1 blank value" in err
    assert "line 2" in err


@pytest.mark.parametrize(("data", "code"), [("k,y\na,9\na,0\nb,0\n", 0), ("k,y\na,9\nb,0\n", 3)])
def test_fail_on_alert_looks_at_each_keys_last_row(command, data, code):
    text = level(data='key = "k"', more='[[alert]]\nname = "high"\nwhen = "y > 5"')
    assert command("run s.toml --data d.csv --fail-on-alert", text, data)[0] == code


def test_smoothed_output_says_so(command):
    assert "smoothed" in command("run nile --smooth")[1]
    assert "smoothed" in command("run nile --smooth --format csv")[2]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run concret", 'Did you mean "concrete"'),
        ("run nile --data none.csv", "none.csv"),
        ("run nile --output o.txt", "--format"),
        ("run fire-alarm --belief grid", "Particle"),
        ("run nile --belief particle --smooth", "Grid"),
        ("run nile --belief particle --particles 0", "particles"),
        ("new nyle here", 'Did you mean "nile"'),
    ],
)
def test_bad_input_exits_2_with_one_message(command, line, words):
    code, out, err = command(line)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert words in err


def test_check_says_which_belief_runs_and_where_it_hands_over(command):
    code, out, _ = command("check s.toml --data d.csv", drifting(), "y\n" + "1\n" * 40 + "<0\n")
    assert code == 0
    assert all(words in " ".join(out.split()) for words in ("gaussian, because", "grid at d.csv, line 42"))


def test_check_finds_a_bad_value_on_any_row(command):
    text = level().replace("Normal(mean=x", "LogNormal(mean=exp(x)")
    code, _, err = command("check s.toml --data d.csv", text, "y\n" + "1\n" * 90 + "-1\n")
    assert code == 2
    assert "line 92" in err


def test_fit_gives_a_row_for_each_key_and_method(command):
    _, out, _ = command("fit s.toml --data d.csv --format jsonl", level(data='key = "k"'), "k,y\na,1\na,5\nb,4\n")
    rows = [(row["k"], row["method"], row["x"], row["x_sd"] ** -2) for row in map(json.loads, out.splitlines())]
    expected = [("a", "mle", 3, 2), ("a", "map", 2, 3), ("b", "mle", 4, 1), ("b", "map", 2, 2)]
    assert rows == [(*row[:2], *(approx(number, rel=1e-4) for number in row[2:])) for row in expected]


GAUGES = """
[data]
key = "k"
[model.fixed]
prior.x = "Normal(mean=0, sd=1)"
predict = [{ when = "bump == 1", x = "Normal(mean=x + 2, sd=1)" }]
update = [{ value = "y", dist = "Normal(mean=x, sd=1)" }]
[model.free]
prior = { lift = "Normal(mean=0, sd=9)", x = "Normal(mean=0, sd=1)" }
predict = [{ when = "bump == 1", x = "Normal(mean=x + lift, sd=1)" }]
update = [{ value = "y", dist = "Normal(mean=x, sd=1)" }]
"""


def test_fit_integrates_out_what_events_move_for_each_key_and_rival(command):
    _, out, _ = command("fit s.toml --data d.csv --format jsonl", GAUGES, "k,bump,y\na,0,2\na,1,6\nb,1,-3\n")
    rows = {(row["k"], row["model"]): row for row in map(json.loads, out.splitlines()) if row["method"] == "mle"}
    assert [rows[k, "free"][column] for k in "ab" for column in ("lift", "lift_sd")] == approx(
        [5, 2.5**0.5, -3, 3**0.5]
    )
    assert "x" not in rows["b", "fixed"] and rows["b", "fixed"]["lift"] is None
    assert rows["b", "fixed"]["aic"] == approx(math.log(6 * math.pi) + 25 / 3)
    code, _, err = command("fit s.toml --data d.csv", GAUGES, "k,bump,y\na,1,2\nb,1,6\nb,0,<3\n")
    assert code == 2
    assert "b, fixed: d.csv, line 4: a fit must integrate out x" in err


def test_fit_says_when_there_is_nothing_to_fit(command):
    code, out, err = command("fit nile")
    assert code == 0 and "log_evidence" in out and "none is fitted" in err


def test_new_makes_a_copy_that_runs_and_overwrites_nothing(command):
    assert all(name in command("list")[1] for name in bundled())
    assert command("new junctions mine")[0] == 0
    assert command("run mine/junctions.toml --format csv") == command("run junctions --format csv")
    assert command("new junctions mine")[0] == 2


def test_import_is_light_and_a_short_run_compiles_nothing():
    code = """
import sys, seqbayes
assert not {'numba', 'polars', 'matplotlib', 'dask', 'scipy.stats'} & set(sys.modules)
for name in 'fire-alarm', 'traffic', 'nile', 'concrete', 'bridges', 'nile-noise', 'concrete-mix', 'dam':
    seqbayes.Scenario.load(name).run()
assert not {'numba', 'matplotlib', 'dask', 'scipy.stats'} & set(sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


VAGUE = """
[data]
key = "mix"
[prior]
mu = "Flat()"
sigma = "LogFlat()"
[[update]]
value = "y"
dist = "Normal(mean=mu, sd=sigma)"
[report]
low = "median(mu) < 30"
[[alert]]
name = "weak"
when = "%s"
"""


@pytest.mark.parametrize("when", ["low", "low == true", "median(mu) != 41"])
def test_an_alert_that_cannot_be_judged_is_not_shown_as_clear(command, when):
    code, out, err = command("run s.toml --data d.csv --fail-on-alert --latest", VAGUE % when, "mix,y\na,9\na,8\nb,9")
    assert code == 3
    assert "alert weak: RAISED for 1: a; could not be judged for 1: b" in out
    assert 'the alert "weak" could not be judged at mix b, step 1,' in " ".join(err.split())


@pytest.mark.parametrize(
    "options", ["--data d.csv --state s.db", "--data -", "--data - --latest", "--data - --state s.db"]
)
def test_a_monitor_says_that_an_alert_cannot_be_judged_even_with_no_new_row(command, monkeypatch, options):
    for sent in b"mix,y\na,9\n", b"mix,y\n" + b"a,9\n" * ("state" not in options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(sent)))
        code, _, err = command(f"run s.toml {options} --format jsonl --fail-on-alert", VAGUE % "low", "mix,y\na,9")
        assert code == 0
        assert "could not be judged" in " ".join(err.split())


def test_a_time_that_is_not_reached_is_told_apart_from_one_that_is_not_known(command):
    more = """
        [report]
        due = "time_until(x > 50, 0.5, within=20)"
        limit = "y + 50"
        blank = "time_until(x > limit, 0.5, within=20)"
        [[alert]]
        name = "soon"
        when = "due < 5"
    """
    _, out, err = command("run s.toml --data d.csv --forecast 1", drifting(more=more), "y,z\n1,0\n,0\n")
    assert out.count("due: not reached within 20\n") == out.count("blank: undefined, or not reached within 20\n") == 2
    assert "prob(condition, ahead=t)" in err


def test_the_forecast_gives_the_states_of_a_discrete_unknown(command):
    text = """
        prior = { x = "Categorical({'new': 1, 'worn': 0})" }
        predict = [{ x = "Markov({'new': {'new': 0.5, 'worn': 0.5}, 'worn': {'worn': 1}})" }]
        data = { rows = [{}] }
    """
    assert command("run s.toml --forecast 2", text)[1].endswith("step 3:\n  x: worn 0.8750, new 0.1250\n")


def test_a_state_remembers_an_infinite_end(command):
    text, data = level("between(lo, hi)"), "lo,hi\n1,Inf\n0,3.5\n"
    whole = command("run s.toml --data d.csv --latest --format jsonl --report r.html", text, data)
    command("run s.toml --data d.csv --state s.db")
    again = command("run s.toml --state s.db --latest --format jsonl --seed 1")
    assert json.loads(again[1])["x_mean"] == approx(json.loads(whole[1])["x_mean"])
