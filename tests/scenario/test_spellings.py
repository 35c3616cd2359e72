"""Cells that could be taken for something else, and bad rows that must not stop a run."""

import math

import pytest
import xlsxwriter
from pytest import approx
from scenario_texts import drifting, filtered, level, model

import seqbayes as sb

SKIP = 'on_bad = "skip"'
quietly = pytest.mark.filterwarnings("ignore::seqbayes.AccuracyWarning")


def test_a_key_is_never_a_spelling_of_blank(play):
    table = play(level(data='key = "k"\nmissing = ["N"]'), "k,y\nNA,2\nN,4\nnull,N\n")
    assert dict(table[["k", "x_mean"]].rows()) == approx({"N": 2, "NA": 1, "null": 0})


@pytest.mark.parametrize("where", ["r == 'NA'", "'EU' != r", "{'NA': 1, 'EU': 0}[r]"])
def test_na_is_a_label_where_it_is_expected_and_a_blank_elsewhere(play, where):
    assert play(level(data=f'where = "{where}"'), "r,y\nNA,2\nEU,8\nNA,NA\n")["x_mean"].to_list() == approx([1, 1])


def test_na_can_be_observed(play):
    text = model("Categorical({0: 1})", "Categorical({'NA': 0.25, 'EU': 0.75})")
    assert play(text, "y\nNA\n")["log_evidence"][0] == approx(math.log(0.25))


@pytest.mark.parametrize(("wanted", "other"), [("007", "7"), ("1.10", "1.1"), ("1" * 20, "1" * 19 + "2")])
def test_a_key_is_compared_as_text(play, wanted, other):
    table = play(level(data=f'key = "k"\nwhere = "k == \'{wanted}\'"'), f"k,y\n{other},1\n{wanted},1\n")
    assert table["k"].to_list() == [wanted]


@pytest.mark.parametrize("where", ["d == '2024-02-14'", "present(d) and '2024-02-14' <= d < '2024-03-01'"])
def test_a_date_is_compared_as_a_date_however_it_is_spelt(play, where):
    table = play(level(data=f'where = "{where}"'), "d,y\n13/02/2024,1\n14/02/2024,6\n,1\n")
    assert table["x_mean"].to_list() == approx([3])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (level(data="where = \"note != ''\""), r"present\(note\)"),
        (level(data='path = "C:\\Users\\me.csv"'), "single quotes"),
        (level("Strength (MPa)"), r"col\('Header"),
        (level(data='time = "t"\nstart = nan'), "data.start"),
        (level(more="[let]\n" + ".".join("a" * 2000) + " = 1"), "limit"),
        (level(more="[let]\na = 1" + "0" * 400), "limit"),
        (model("Categorical({'fire': 1})", "Bernoulli(p=1)", more="[report]\nr = \"mode(x) == 'frie'\""), '"fire"'),
        (level(data='unit = "year"'), "data.time"),
        (level(more="[let]\nnoise = 1\n[model.a]\n[model.b.let]\nnosie = 2"), 'model.b.let.nosie.*mean "noise"'),
        (level(more='[report]\np = "prob(x > 0)"\n[[alert]]\nname = "high"\nwhen = "p"'), "p > 0.5"),
    ],
    ids=range(10),
)
def test_a_slip_in_a_scenario_gets_its_remedy(scenario, text, words):
    with pytest.raises(sb.ScenarioError, match=words):
        scenario(text)


@pytest.mark.parametrize(("data", "mean", "said"), [('"1,234",a', 617, True), ('"1,234",a\n0.5,b', 617, False)])
def test_a_guess_at_a_comma_is_said_aloud(scenario, data, mean, said):
    timeline = scenario(level(data='path = "data.csv"'), data=f"y,note\n{data}\n").run()
    assert timeline.table["x_mean"][0] == approx(mean)
    assert any("thousands" in note and "data.decimal" in note for note in timeline.notes) == said


@pytest.mark.parametrize("left", [0, 27])
def test_an_error_in_a_workbook_is_not_a_blank(scenario, tmp_path, left):
    with xlsxwriter.Workbook(tmp_path / "lab.xlsx") as book:
        book.add_worksheet("Cover")
        sheet = book.add_worksheet("R & D")
        sheet.write_blank(0, 0, None, book.add_format({"bold": True}))
        for row, cells in enumerate([["raw", "y"], [1, 2], ["raw", "y"], ["-"], ["<5"]], 2):
            sheet.write_row(row, left, cells)
        sheet.write_formula(3, left, "=1/0", None, "#DIV/0!")
        sheet.write_formula(5, left + 1, "=NA()", None, "#N/A")
        sheet.write_formula(6, left + 1, "=A7*2", None, "#VALUE!")
    with pytest.raises(sb.DataError, match='row 7, column "y": "#VALUE!"'):
        scenario(level()).run(tmp_path / "lab.xlsx")
    table = scenario(level(data='missing = "#VALUE!"\nsheet = 2')).run(tmp_path / "lab.xlsx").table
    assert table["x_mean"].to_list() == approx([1, 1, 1])


@pytest.mark.parametrize(
    "label", ["\N{MINUS SIGN}1", "\N{MICRO SIGN}", "\N{DEGREE SIGN}C", "\N{LESS-THAN OR EQUAL TO}"]
)
def test_a_scenario_in_utf_8_is_read_as_such(play, label):
    assert play(level(data=f"where = \"k == '{label} a'\""), f"k,y\n{label} a,2\nb,8\n")["x_mean"].to_list() == approx(
        [1]
    )


def test_a_column_may_share_its_name_with_its_distribution(play):
    text = model("Normal(mean=0, sd=1)", "lead", "lead / 2", more='[let]\nlead = "Normal(mean=x, sd=1)"')
    assert play(text, "lead\n8\n")["x_mean"][0] == approx(2)


def test_reports_may_use_step_and_time(play):
    text = drifting(data='key = "k"\ntime = "year"', more='[report]\nr = "time + step / 10"')
    data = "k,year,y\na,2001,1\na,2005,1\nb,2003,1\n"
    assert play(text, data)["r"].to_list() == approx([2001.1, 2005.2, 2003.1])
    assert play(text, data, latest=True)["r"].to_list() == approx([2005.2, 2003.1])


@pytest.mark.parametrize("belief", ["auto", "grid"])
def test_a_query_needs_no_cell_that_it_does_not_use(play, belief):
    more = f"[report]\nr = \"mean(x + (n if note == 'raised' else 1))\"\n[belief]\nkind = '{belief}'"
    assert play(level(more=more), "y,note,n\n2,,\n,raised,5\n")["r"].to_list() == approx([2, 6], abs=1e-4)


@pytest.mark.parametrize("table", ["decay[k]", "decay['steel'] if k == 'steel' else decay['stone']"])
def test_a_column_chooses_among_tables(play, table):
    text = f"""
        let.decay.steel = {{ good = {{ good = 0.7, poor = 0.3 }}, poor = {{ poor = 1 }} }}
        let.decay.stone = {{ good = {{ good = 1 }}, poor = {{ poor = 1 }} }}
        data.key = "k"
        prior.x = "Categorical({{'good': 1, 'poor': 0}})"
        predict = [{{ x = "Markov({table})" }}]"""
    assert play(text, "k\nsteel\nsteel\nstone\n")["x_good"].to_list() == approx([0.7, 0.49, 1])


def test_a_query_in_a_branch_that_is_not_taken_is_not_asked(play):
    more = '[report]\nr = "sd(x, ahead=3 - t) if t < 3 else (sd(x) if mean(x) == 0 else -1)"'
    assert play(drifting(data='time = "t"', more=more), "t,y\n0,\n8,\n9,5\n")["r"].to_list() == approx([2, 3, -1])


def test_a_number_that_a_nested_table_lacks_is_not_zero(play):
    text = model("Normal(mean=0, sd=1)", "Normal(mean=x + t[k][n], sd=1)", more="[let]\nt = {a = {1 = 5}, b = {2 = 6}}")
    with pytest.raises(sb.DataError, match="line 2"):
        play(text, "k,n,y\na,2,0\n")


@quietly
def test_skip_drops_the_observation_of_a_row_whose_event_is_unreadable(play):
    event = '[[predict]]\nwhen = "n > 1"\nx = "Normal(mean=x + 9, sd=0)"'
    table = play(drifting(data=SKIP, more=event), "y,n\n1,0\n5,oops\n2,0\n")
    assert table["x_mean"][2] == approx(filtered([1, None, 2], [1, 1, 1])[2][0])


@quietly
def test_skip_drops_a_row_for_every_rival(play):
    rivals = '[model.a]\n[model.b]\nupdate = [{ value = "y", dist = "Normal(mean=x, sd=s)" }]'
    table = play(level(data=SKIP, more=rivals), "y,s\n9,\n2,1\n")
    assert table[["model_a", "x_mean"]].row(1) == approx((0.5, 1))


@quietly
def test_skip_leaves_a_report_null_and_keeps_the_observation(play):
    table = play(level(data=SKIP, more='[report]\nr = "prob(x > n)"'), "y,n\n2,oops\n,1\n")
    assert table["r"].to_list() == [None, approx(0.5)]
    assert "oops" in table["warning"][0]


@quietly
def test_skip_takes_any_number_of_bad_times_but_asks_about_ambiguous_ones(play):
    text = level(data=f'time = "t"\n{SKIP}')
    table = play(text, "t,y\n" + "2024-02-13,0\n2024-02-31,9\n" * 300)
    assert (table["warning"].count(), table["x_mean"][-1]) == (300, 0)
    with pytest.raises(sb.DataError, match="date_format"):
        play(text, "t,y\n01/02/2024,1\n05/05/2024,1\n06/06/2024,1\n")


def test_skip_names_the_rows_that_the_output_does_not_show(scenario):
    text = level(data=f'path = "data.csv"\nkey = "k"\njoin = "sites.csv"\n{SKIP}')
    timeline = scenario(text, data="k,y\na,oops\na,2\nElm St,1\n", sites="k,n\na,1\n").run(latest=True)
    assert timeline.table[["k", "x_mean"]].rows() == [("a", approx(1))]
    assert all(any(word in note for note in timeline.notes) for word in ["oops", "Elm St"])
