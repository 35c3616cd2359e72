"""Tables of other shapes give what their plain twins do: times in several columns, and years across the top."""

import datetime
import io
import math
import types

import polars as pl
import pytest
import xlsxwriter
from scenario_texts import drifting, level

import seqbayes as sb
from seqbayes.monitor.stream import Follower
from seqbayes.scenario.scenario import plan_of
from seqbayes.tables import stream_tables

UNPIVOT = 'unpivot = { names = "year", values = "y" }'
FLEET = 'key = "bridge"\ntime = "year"\n'
WIDE = "bridge,owner,2023,2021,2019\nB1,county,7.5,NA,8\nB2,state,5,<6,6.5\n"
LONG = "bridge,year,y\nB1,2019,8\nB1,2023,7.5\nB2,2019,6.5\nB2,2021,<6\nB2,2023,5\n"


def times_of(play, header, *rows, data=""):
    text = drifting(data=f"time = {header.split(';')}\n{data}")
    return play(text, f"y;{header}\n" + "".join(f"1;{row}\n" for row in rows))["time"].to_list()


@pytest.mark.parametrize(
    ("header", "rows", "data"),
    [
        ("date;hour", ["2024-02-01;6:00", "2024-02-13;14:00"], ""),
        ("date;hour", ["01/02/2024;6 AM", "13/02/2024;2:00 pm"], ""),
        ("date;hour", ["01/02/2024;6", "13/02/2024;14.0"], ""),
        ("date;hour", ["2024-02-01 00:00:00;600", "2024-02-13 00:00:00;1400"], ""),
        ("date;hour", ["20240201;060000", "20240213;140000"], ""),
        ("date;hour", ["2024-02-01;07:00+01:00", "2024-02-13;14:00Z"], ""),
        ("date;hour", ["24/02/01;6", "24/02/13;14:00:00"], 'date_format = "%y/%m/%d"'),
        ("date;hour", ["02/01/24;0600", "02/13/24;1400"], 'date_format = "%m/%d/%y %H%M"'),
        ("year;month;day;hour", ["2024;2;1;6", "2024;Feb;13;14:00"], ""),
        ("YY;MM;DD;hh;mm", ["2024;02;01;6;0", "2024;2;13;14;00"], ""),
        ("YY;MM;DD;hh;mm;ss", ["24;2;1;6;0;0", "24;2;13;14;0;0"], 'date_format = "%y-%m-%d"'),
    ],
)
def test_a_time_may_be_spread_over_columns(play, header, rows, data):
    assert times_of(play, header, *rows, data=data) == ["2024-02-01T06:00:00", "2024-02-13T14:00:00"]


def test_bare_digits_are_minutes_if_others_have_hours_too(play):
    times = times_of(play, "date;clock", "2024-02-13;15", "2024-02-13;100", "2024-02-13;2400")
    assert times == ["2024-02-13T00:15:00", "2024-02-13T01:00:00", "2024-02-14"]


def test_what_follows_a_year_is_a_month_only_if_it_says_so(play):
    assert times_of(play, "yyyy;mm", "1991;3") == times_of(play, "year;period", "1991;March") == ["1991-03-01"]
    assert times_of(play, "year;day", "1991;3", data='date_format = "%Y %j"') == ["1991-01-03"]
    with pytest.raises(sb.DataError, match=r"week.*date_format"):
        times_of(play, "year;day", "1991;3")


@pytest.mark.parametrize(
    ("header", "row", "words"),
    [
        ("date;hour", "2024-02-13;", 'line 2, column "date . hour".*blank'),
        ("date;hour", "2024-02-13;25", "line 2.*not a date"),
        ("date;hour", "2024-02-13;14.5", "line 2.*not a date"),
        ("date;hour", "01/02/2024;14", "day first or month first"),
        ("year;month;day", "2024;2;30", "line 2.*2024-02-30"),
        ("year;month;day", "24;2;13", "date_format"),
    ],
)
def test_a_bad_part_of_a_time_is_refused_at_its_line(play, header, row, words):
    with pytest.raises(sb.DataError, match=words):
        times_of(play, header, row)


def test_years_across_the_top_become_rows(play, scenario):
    long = play(drifting(data=FLEET), LONG)
    assert play(drifting(data=FLEET + UNPIVOT), "Ratings, 2024\n" + WIDE).equals(long)
    frame = pl.DataFrame({"bridge": ["B1", "B2"], "2019": [8.0, 6.5], "2021": [None, "<6"], "2023": [7.5, 5.0]})
    for source in frame, frame.to_dicts():
        assert scenario(drifting(data=FLEET + UNPIVOT)).run(source).table.equals(long)


def test_dates_across_the_top_of_a_sheet_become_rows(scenario, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "wide.xlsx", {"default_date_format": "mmm-yy"}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["bridge", datetime.date(2024, 2, 1), "13/03/2024", "01/04/2024", "Mean"])
        sheet.write_row(1, 0, ["B1", 1.234, None, "2,5", 9])
    wide = scenario(drifting(data=FLEET + UNPIVOT)).run(tmp_path / "wide.xlsx").table
    long = pl.DataFrame({"bridge": "B1", "year": ["2024-02-01", "2024-04-01"], "y": [1.234, 2.5]})
    assert wide.equals(scenario(drifting(data=FLEET)).run(long).table)


def test_listed_columns_become_rows_whose_names_can_be_used(play):
    data = 'time = ["year", "month"]\nunpivot = { names = "month", values = "y", columns = ["jan", "Feb"] }'
    table = play(
        drifting(data=data + "\nwhere = \"year > 1990 or month == 'Feb'\""), "year,7,Jan,Feb\n1990,0,1,2\n1991,0,3,\n"
    )
    assert table.equals(play(drifting(data='time = "t"'), "t,y\n1990-02,2\n1991-01,3\n"))


def test_headers_with_decimal_commas_show_no_separator(play):
    assert play(drifting(data='time = "year"\n' + UNPIVOT), "site;0,5;1,5\na;1,5;2\n")["time"].to_list() == [0.5, 1.5]


def test_a_header_that_is_nearly_a_year_is_noted(scenario, tmp_path):
    timeline = scenario(drifting(data=FLEET + UNPIVOT), data="bridge,2019,2021*\nB1,1,2\n").run(tmp_path / "data.csv")
    assert '"2021*"' in timeline.notes[0]


@pytest.mark.parametrize(
    ("data", "content", "words"),
    [
        (UNPIVOT, WIDE.replace("6.5", "x"), 'line 3, column "2019": "x"'),
        (UNPIVOT, "bridge,first\nB1,2\n", "no column to unpivot"),
        (UNPIVOT, "bridge,2019,2019\nB1,2,3\n", "appears twice"),
        (UNPIVOT, "bridge,year,2019\nB1,2,3\n", 'already has a column "year"'),
        (UNPIVOT, "bridge,01/02/2024,01/03/2024\nB1,2,3\n", "day first or month first"),
        (UNPIVOT + '\nid = "bridge"', WIDE, "data.id"),
        ('unpivot = { names = "year", values = "y", columns = ["2018"] }', WIDE, 'data.unpivot.*no column "2018"'),
        ('unpivot = { names = "y", values = "y" }', WIDE, "data.unpivot.*name of its own"),
        ('unpivot = { names = "year" }', WIDE, "data.unpivot.values"),
    ],
)
def test_a_fault_in_a_wide_table_is_named(play, data, content, words):
    with pytest.raises(sb.SeqbayesError, match=words):
        play(drifting(data=FLEET + data), content)


SHAPES = {
    "wide": (FLEET + UNPIVOT, WIDE),
    "spread": ('time = ["date", "hour"]', "date,hour,y\n13/02/2024,6,1\n01/03/2024,7,ND<2\n"),
    "codes that look like non-detects": ("where = \"rack == '2U'\"", "rack,y\n2U,1\n1U,2\n2U,4 U\n"),
    "unnamed": ('time = ""', ",y\n1,1\n3,2\n"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_stream_and_a_state_take_the_same_shapes(scenario, tmp_path, shape):
    data, content = SHAPES[shape]
    loaded = scenario(drifting(data=data), data=content)
    expected, source = loaded.run(tmp_path / "data.csv", latest=True).table, plan_of(loaded).source
    follower = Follower(plan_of(loaded))
    for table in stream_tables(io.BytesIO(content.encode()), source.needed, source.options):
        follower.add(table)
    assert follower.latest().equals(expected)
    follower.close()
    with sb.Monitor(loaded, tmp_path / "state.db") as monitor:
        monitor.sync(tmp_path / "data.csv")
    changed = scenario(drifting(data=data, more='[report]\nagain = "x_mean"'))  # so the stored rows are run again
    with sb.Monitor(changed, tmp_path / "state.db") as monitor:
        assert monitor.latest().drop("again").equals(expected)


@pytest.mark.parametrize(
    ("data", "value", "content", "steps"),
    [
        ("", "grade == 'A'", "grade\nA\n2B\n3B\n", 3),
        ("", "grade == 'pass'", "grade\nF\n2B\n3B\n", 3),
        ("missing = ['(blank)']", "y", "y\n(blank)\n2\n3\n", 3),
        ("key = 'site'", "y", "site,y\nA,\n1,2\n2,3\n", 3),
        ("missing = ['-']", "y", "site,y\n-,mg/L\na,2\nb,3\n", 2),
        ("""where = '''route != "'A'" '''""", "y", "route,y\n'A',1\n'B',2\n", 1),
    ],
)
def test_text_that_the_scenario_expects_is_no_unit_and_keeps_its_quotes(play, data, value, content, steps):
    assert play(level(value, data=data), content).height == steps


def test_a_time_in_several_columns_takes_the_label_of_a_part(scenario):
    loaded = scenario(drifting(data='time = ["Date", "hour"]', more='[labels]\ndate = "Day of test"'))
    assert plan_of(loaded).labels["Date + hour"] == "Day of test"


def test_a_live_feed_does_not_wait_on_a_label_that_looks_like_a_unit(scenario):
    source = plan_of(scenario(level("grade == 'P'", data="key = 'site'"))).source
    lines = [b"site,grade\n", b"north,F\n"]
    feed = types.SimpleNamespace(read=lambda _: lines.pop(0))
    assert next(stream_tables(feed, source.needed, source.options))["grade"].cell(0) == "F"


def test_a_state_keeps_a_code_that_looks_like_a_non_detect(scenario, tmp_path):
    with sb.Monitor(scenario(level(data="where = \"route != 'I94'\"")), tmp_path / "s.db") as monitor:
        monitor.add([{"route": "ND5", "y": 1}, {"route": "I94", "y": 2}])
    with sb.Monitor(scenario(level(data="where = \"route == 'ND5'\"")), tmp_path / "s.db") as monitor:
        assert monitor.latest()["x_mean"].to_list() == [pytest.approx(0.5)]


def test_a_first_column_with_no_header_is_named_by_nothing(play):
    table = play(drifting(data="time = ''\nwhere = \"col('') > 1\"", more='[report]\nnow = "time"'), ",y\n1,5\n2,6\n")
    assert table[["time", "now"]].rows() == [(2, 2)]
    with pytest.raises(sb.DataError, match=r"data\.time.*no first column without a header"):
        play(drifting(data='time = ""'), "t,y\n1,5\n")


@pytest.mark.parametrize("value", ["2019", "2019 - 2018", "2019 / area", "below(2019)", "2019-10"])
def test_a_number_that_is_also_a_header_is_asked_about(play, value):
    with pytest.raises(sb.ScenarioError, match=r"update\[1\]\.value.*col\('2019"):
        play(level(value), "area,2019,2019-10\n1,2,3\n")


@pytest.mark.parametrize(("value", "mean"), [("col('2019')", 1), ("2019.0", 1009.5), ("area * 100", 50)])
def test_a_number_that_is_plainly_one_or_the_other_is_not(play, value, mean):
    assert play(level(value), "area,2019,100\n1,2,3\n")["x_mean"][0] == pytest.approx(mean)


def test_a_row_of_totals_that_becomes_a_key_is_noted(scenario, tmp_path):
    timeline = scenario(drifting(data=FLEET + UNPIVOT), data=WIDE + "Total,,1,2,3\n").run(tmp_path / "data.csv")
    assert '"Total" is run as a key' in timeline.notes[0]


def test_a_merged_result_is_refused_but_a_merged_limit_is_not(scenario, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "lab.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["y", "limit"])
        sheet.write_column(1, 0, ["ND", "ND"])
        sheet.merge_range("B2:B3", 0, book.add_format())
    timeline = scenario(level("below(limit) if y == 'ND' else y")).run(tmp_path / "lab.xlsx")
    assert timeline.final.log_evidence == pytest.approx(math.log(1 / 3), abs=1e-4)  # both below the median, by symmetry
    with pytest.raises(sb.DataError, match="merged"):
        scenario(level("limit", data="where = 'present(y)'")).run(tmp_path / "lab.xlsx")


def test_a_key_is_found_as_it_was_given(scenario, tmp_path):
    with sb.Monitor(scenario(level(data='key = "site"')), tmp_path / "state.db") as monitor:
        monitor.add({"site": "Gene\u0300ve", "y": 2})
        assert monitor.belief("Gene\u0300ve").mean() == monitor.belief("Gen\u00e8ve").mean() == pytest.approx(1)


def test_a_label_matches_with_its_accent_composed_or_not(play):
    assert (
        len(play(level(data="where = \"site == 'Gene\u0300ve'\""), "site,y\nGen\u00e8ve,1\nGene\u0300ve,2\nBern,3\n"))
        == 2
    )


@pytest.mark.parametrize("times", [[202352, 202401], [2023365, 2024001]])
def test_times_like_weeks_are_refused_only_where_their_gaps_matter(play, times):
    data = f"t,y\n{times[1]},2\n{times[0]},1\n"
    keys = 'time = "t"\nwhere = "t > 1"'
    assert play(level(data=keys), data)["time"].to_list() == times
    reports = (f'{level(data=keys)}\n[report]\nr = "mean(x * {name})"' for name in ("t", "time", "elapsed"))
    for text in drifting(data=keys), *reports:
        with pytest.raises(sb.DataError, match="could be a date or a number"):
            play(text, data)
