import datetime
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from seqbayes.errors import DataError
from seqbayes.tables import ReadOptions, read_table
from seqbayes.tables.patterns import FEW_CELLS


def column(*cells, **options):
    return read_table([{"y": cell} for cell in cells], ["y"], ReadOptions(**options))["y"]


NUMBERS = {
    "1,234.5": 1234.5,
    "1.234,5": 1234.5,
    "1 234,5": 1234.5,
    "1\u202f234": 1234,
    "1'234.5": 1234.5,
    "1,500,020": 1500020,
    "1.500.020": 1500020,
    "12,34,567": 1234567,
    "0,123": 0.123,
    ",5": 0.5,
    "1234,567": 1234.567,
    "\u22122,5": -2.5,
    "1,5E-03": 0.0015,
    "+.5": 0.5,
    "\xa07\xa0": 7,
    "TRUE": 1,
    "false": 0,
}


@pytest.mark.parametrize("cell", NUMBERS)
def test_a_number_with_one_reading_needs_no_clue(cell):
    assert column(cell).numbers.tolist() == [NUMBERS[cell]]


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("41.2 MPa", "Remove the unit"),
        ("5%", "Remove the unit"),
        ("ND", "no limit"),
        ("<true", "not a bound"),
        ("<LOD", "no limit"),
        ("0.5 u", "non-detect"),
        ("ND(1,234)", "data.decimal"),
        ("bdl", "no limit"),
        ("inf", "finite"),
        ("1e999", "finite"),
        ("1,234", "data.decimal"),
        *[(cell, "not a number") for cell in ("-", "none", "Na", "1,2,3", "1.2.3", "12 5", "1-2", "#DIV/0!")],
    ],
)
def test_other_text_is_neither_blank_nor_number(cell, words):
    cells = column(cell)
    assert np.isnan(cells.numbers[0])
    assert not cells.blank[0]
    assert cells.relations is None
    assert words in cells.complaint(0)


@pytest.mark.parametrize(
    ("content", "value"),
    [
        ("t;y\n1;1.234\n2;5,5\n", 1234),
        ("t;y\n1;1.234\n2;5.5\n", 1.234),
        ("t;y\n1;1,234\n2;5.5\n", 1234),
        ("t;y\n1;1,234\n", 1.234),
        ("t;y;z\n1;1.234;0,5\n", 1234),
        ("t;y;z\n1;1.234;0.5\n", 1.234),
        ('t,y\n1,"1,234"\n', 1234),
        ('t,y,z\n1,"1,234","0,5"\n', 1.234),
        ('t,y,z\n1,1.234,"1,2"\n', 1.234),
        ("t\ty\n1\t1.234\n", 1.234),
        ("t\ty\n1\t1,120\n2\t963\n", 1120),
        ("t;y\n1;1.120\n2;963\n", 1120),
        ("t,y\n1,1.120\n2,963\n", 1.12),
        ("t;y;z\n1;1.120;0.5\n2;963;1\n", None),
        ("t\ty\n1\t1.120\n2\t963\n", None),
        ("t;y\n1;1.234\n", None),
        ("t\ty\n1\t1,234\n", None),
        ("t;y\n1;1,234\n2;5,5\n3;5.5\n", None),
    ],
)
def test_three_digits_after_a_mark_follow_the_clues_or_are_asked_about(read, content, value):
    cells = read(content)["y"]
    assert_array_equal(cells.numbers[0], np.nan if value is None else value)
    assert value or "data.decimal" in cells.complaint(0)


def test_a_stated_decimal_mark_admits_no_other():
    cells = column("1.234", "1,234", "1.5", 1.234, decimal=",")
    assert_array_equal(cells.numbers, [1234, 1.234, np.nan, 1.234])
    assert "data.decimal" in cells.complaint(2)


def test_bounds():
    cells = column("5", "<5", "<= 0,5", "> -1", "≥2", None)
    assert_array_equal(cells.numbers, [5, 5, 0.5, -1, 2, np.nan])
    assert cells.relations.tolist() == [0, 1, 2, 3, 4, 0]
    assert "bound" in cells.complaint(1)
    assert "blank" in cells.complaint(5)


@pytest.mark.parametrize(
    "cell",
    [
        *("ND<0.5", "ND < 0,5", "nd(0.5)", "ND ( 0,5 )", "N.D. (<.5)", "ND@5E-1", "BDL [0.5]", "<LOD (0.5)"),
        *("<0.5 U", "< 0,5U", "0.5 U", "0,5\xa0UJ", "0.5 ND"),
    ],
)
def test_a_non_detect_with_a_limit_is_a_bound(cell):
    cells = column("2", cell)
    assert (cells.numbers.tolist(), cells.relations.tolist(), cells.cell(1)) == ([2, 0.5], [0, 1], cell)


def test_a_non_detect_shows_the_decimal_mark():
    assert column("1.250", "ND(0,5)", "1 000 U").numbers.tolist() == [1250, 0.5, 1000]


@pytest.mark.parametrize(
    "cell", ["ND", "N/D", "ND*", "ND<", "ND (0.5 mg/L)", "<0.5 mg/L", "<0.5 J", "0.5 U*", "> range"]
)
def test_no_message_advises_dropping_a_non_detect(cell):
    complaint = column(cell).complaint(0)
    assert "limit" in complaint
    assert "missing" not in complaint or "biases" in complaint


def test_text_that_looks_the_same_is_the_same():
    codes, levels = column("Gene\u0300ve 1", "Gen\u00e8ve\xa01").labels()
    assert (codes.tolist(), levels) == ([0, 0], ("Gen\u00e8ve 1",))


def test_blanks_and_listed_spellings():
    assert column("", " NA ", "#N/A", "null", float("nan"), "nd", "-999,0", -999.0, missing=["ND", -999]).blank.all()
    assert column(-999, 1, missing=["-999"]).blank.tolist() == [True, False]


def test_labels_are_text_as_written():
    codes, levels = column(" 007", 7.0, "", "7", True, 2**60).labels()
    assert (codes.tolist(), levels) == ([0, 1, -1, 1, 2, 3], ("007", "7", "true", str(2**60)))


DATES = {
    "2024-02-13": "2024-02-13",
    "2024/2/13": "2024-02-13",
    "2024.02.13": "2024-02-13",
    "13/02/2024": "2024-02-13",
    "2/13/24": "2024-02-13",
    "13-02-2024": "2024-02-13",
    "01.02.2024": "2024-02-01",
    "1. 2. 2024": "2024-02-01",
    "03/03/2024": "2024-03-03",
    "13-FEB-65": "1965-02-13",
    "13FEB2024:10:30:00": "2024-02-13T10:30",
    "Tuesday, February 13th, 2024": "2024-02-13",
    "13. März 2024": "2024-03-13",
    "2024年2月13日": "2024-02-13",
    "2024-02": "2024-02-01",
    "2024M02": "2024-02-01",
    "02/2024": "2024-02-01",
    "Feb 2024": "2024-02-01",
    "2024-02-13 10:30": "2024-02-13T10:30",
    "2024-02-13T10:30:15.25": "2024-02-13T10:30:15.25",
    "2024-02-13T10:30:00Z": "2024-02-13T10:30",
    "2024-02-13T00:30:00+05:30": "2024-02-12T19:00",
    "2024-02-13 10:30:00 -0500": "2024-02-13T15:30",
    "2024-02-13 10:30:00+01": "2024-02-13T09:30",
    "2024-02-13 24:00": "2024-02-14",
    "2/13/2024 12:05 AM": "2024-02-13T00:05",
    "2/13/2024 1:05:09 pm": "2024-02-13T13:05:09",
    "Tue, 13 Feb 2024 10:30:00 GMT": "2024-02-13T10:30",
    "20240213T103015Z": "2024-02-13T10:30:15",
    "20240213 10:30": "2024-02-13T10:30",
}


@pytest.mark.parametrize("cell", DATES)
def test_a_date_with_one_reading_needs_no_format(cell):
    assert column(cell).times()[0] == np.datetime64(DATES[cell])


@pytest.mark.parametrize(
    ("cell", "form", "moment"),
    [
        ("01/02/2024", "%d/%m/%Y", "2024-02-01"),
        ("01/02/24 10:30", "%m/%d/%Y", "2024-01-02T10:30"),
        ("01.02.2024", "%m.%d.%Y", "2024-01-02"),
        ("24-02-13", "%y-%m-%d", "2024-02-13"),
        (20240213, "%Y%m%d", "2024-02-13"),
        ("202402", "%Y%m", "2024-02-01"),
        ("2024.10", "%Y.%m", "2024-10-01"),
        ("Feb-24", "%b-%y", "2024-02-01"),
        (2024, "%Y", "2024-01-01"),
        ("2024 044", "%Y %j", "2024-02-13"),
        ("112", "%m%y", "2012-01-01"),
        (1013, "%m%y", "2013-10-01"),
        (12012, "%m%Y", "2012-01-01"),
        (50324, "%d%m%y", "2024-03-05"),
        ("20241", "%Y%m", "2024-01-01"),
        ("20240213 930", "%Y%m%d %H%M", "2024-02-13T09:30"),
        ("20245", "%Y%j", "2024-01-05"),
        ("2024-003", "%Y-%j", "2024-01-03"),
        ("2024-02", "%Y-%W", "2024-01-08"),
        ("2025-00", "%Y-%W", "2025-01-01"),
        ("2024-02", "%Y-%U", "2024-01-14"),
        ("2025-01", "%G-%V", "2024-12-30"),
        ("2020-W53", "%Y-W%V", "2020-12-28"),
        ("2024-W07-2", "%G-W%V-%u", "2024-02-13"),
        (202407, "%G%V", "2024-02-12"),
        ("2024-02-13", "%Y-%W", "2024-02-13"),
        ("24/02/13 10:30", "%y/%m/%d", "2024-02-13T10:30"),
        ("24/02/13", "%y/%m/%d %H:%M", "2024-02-13"),
        ("13/02/2024 10", "%d/%m/%Y %H", "2024-02-13T10:00"),
        ("13|02|2024 10:30:01.5 +0100", "%d|%m|%Y %H:%M:%S.%f %z", "2024-02-13T09:30:01.5"),
    ],
)
def test_a_format_settles_the_rest(cell, form, moment):
    assert column(cell, date_format=form).times()[0] == np.datetime64(moment)


@pytest.mark.parametrize(
    ("cell", "form"),
    [
        ("11224", "%d%m%y"),
        ("2024111", "%Y%m%d"),
        ("240213", "%Y%m%d"),
        ("20240213 130", "%Y%m%d %H%M"),
        ("2024/02", "%Y-%W"),
        ("2021-53", "%G-%V"),
    ],
)
def test_a_cell_that_fits_a_format_in_two_ways_or_none_is_refused(cell, form):
    with pytest.raises(DataError, match="date_format"):
        column(cell, date_format=form).times()


@pytest.mark.parametrize("cells", [[2024.09, 2024.1], ["2024.09", "2024.1"]])
def test_october_is_not_january_for_want_of_a_zero(cells):
    assert column(*cells, date_format="%Y.%m").times()[1] == np.datetime64("2024-10-01")


def test_weeks_are_not_months_even_where_bad_rows_are_skipped():
    with pytest.raises(DataError, match="%G-%V"):
        _ = column("2024-12", "2024-13", "2024-14").readable_times
    assert np.isnat(column("2024-12", "2024-13").readable_times).tolist() == [False, True]


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["01/02/2024", "02/03/2024"], "row 1.*day first or month first.*date_format"),
        (["13/02/2024", "02/13/2024"], "both day-first and month-first"),
        (["24-02-13"], "date_format"),
        (["Feb-24"], "date_format"),
        (["24/02/13", "24/02/28", "24/03/13"], "year first or last.*date_format"),
        ([20240131, 20240201], 'date_format = "%Y%m%d"'),
        ([202352, 202401], 'date_format = "%G%V"'),
        ([2023365, 2024001], 'date_format = "%Y%j"'),
        ([100 * year + week for year in (2023, 2024) for week in range(20, 36)], 'date_format = "%G%V"'),
        (["2024-003", "2024-008"], "date_format"),
        (["003/2024"], "date_format"),
        (["2024.09", "2024.10"], 'date_format = "%Y.%m"'),
        (["2024-02-13", "2024-02-30"], "row 2.*2024-02-30"),
        (["2024-02-13 25:00"], "not a date"),
        (["2024-02-13 10:00 EST"], "not a date"),
        (["2024-02-13", "45335"], "row 2"),
        (["2024-02-13T10:00+02:00", "2024-02-13T11:00"], "row 2.*no time zone"),
        (["2024-02-13", None], "row 2.*blank"),
        (["1", "2", "soon"], "row 3.*soon"),
        (["1", "<2"], "row 2.*bound"),
    ],
)
def test_a_doubtful_time_is_refused_at_its_place(cells, words):
    with pytest.raises(DataError, match=words):
        column(*cells).times()


@pytest.mark.parametrize("kind", [int, float, str])
@pytest.mark.parametrize(
    "counts", [[200_013], [200_013, 200_140, 201_222], [2_000_100, 2_000_200], range(199_020, 205_000, 100)]
)
def test_a_counter_that_could_spell_weeks_or_days_is_a_number(counts, kind):
    assert column(*map(kind, counts)).times().tolist() == list(counts)


def test_numeric_times_stay_numbers():
    assert column("1871", "1871,5", "1700000000").times().tolist() == [1871, 1871.5, 1.7e9]
    assert column(20240213, decimal=".").times().tolist() == [20240213]


def test_part_of_a_table_keeps_the_whole_columns_decisions_when_pickled(read):
    table = read("t;y\n13/02/2024;2,5\n01/03/2024 00:00;1.234\nunknown;x\n" + "13/02/2024 10:00;1\n" * 5000)
    saved = pickle.dumps(table.take([1]))
    part = pickle.loads(saved)
    assert part["t"].times()[0] == np.datetime64("2024-03-01")
    assert part["y"].numbers.tolist() == [1234]
    assert part.place(0, "Y") == 'data.csv, line 3, column "y"'
    assert len(saved) < 10_000
    assert len(table.take([])["t"].times()) == 0


@pytest.mark.parametrize("options", [{"decimal": ";"}, {"encoding": "klingon"}, {"date_format": "dd/mm/yyyy"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(DataError, match=f"data.{next(iter(options))}"):
        ReadOptions(**options)


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from([",.", ".,", " ,", "'."]))
def test_formatted_numbers_are_read_back(number, marks):
    written = f"{number:,.4f}"
    assert column(written.translate(str.maketrans(",.", marks))).numbers[0] == float(written.replace(",", ""))


@given(
    st.lists(st.datetimes(datetime.datetime(1800, 1, 1), datetime.datetime(2200, 1, 1)), max_size=5),
    st.sampled_from(
        ["%d/%m/%Y %H:%M:%S.%f", "%m/%d/%Y %I:%M:%S.%f %p", "%d %B %Y %H:%M:%S.%f", "%Y-%m-%dT%H:%M:%S.%fZ"]
    ),
)
def test_formatted_dates_are_read_back(moments, form):
    moments = [*moments, datetime.datetime(2024, 2, 13)]
    assert column(*(moment.strftime(form) for moment in moments)).times().tolist() == moments


PIECES = [*"0129.,-+/:<>=eE TZ'\u2212≤٣", "2024", "13", "Feb", "pm", "nan", "2024-02-13"]
ANY_CELL = (
    st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text() | st.floats() | st.integers() | st.none()
)


@given(
    st.lists(ANY_CELL, min_size=1, max_size=4),
    st.sampled_from([None, ".", ","]),
    st.none()
    | st.lists(st.sampled_from([*"%/ x", *(f"%{code}" for code in "dmYyHMSfzZbjsQp")])).map(
        lambda parts: "%d" + "".join(parts)
    ),
)
def test_any_cell_gives_a_value_or_the_projects_error(values, decimal, form):
    cells = column(*values, decimal=decimal, date_format=form)
    assert not np.isinf(cells.numbers).any()
    assert np.isnan(cells.numbers[cells.blank]).all()
    assert_array_equal(cells.labels()[0] < 0, cells.blank)
    assert all(cells.complaint(row) for row in np.flatnonzero(np.isnan(cells.numbers)))
    try:
        times = cells.times()
    except DataError as error:
        assert "data." in str(error)
    else:
        assert not np.isnan(times).any()


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-02-29", "2023-02-29", "0999-01-01", "2024-13-01", "\xa02024-01-05 06:30\u200b", "2024-01-05T24:00"),
        *("2024-01-05T06:30:60", "1950-01-05 06:30:07.25", "2024-01-05T06:30:07.1234567", "2024-01-05T06:30:07Z"),
        *("2024-01-05T06:30Z", "2024-01-05T06:30:07.125Z", "2024-01-01 00:30:07.01+05:45", "2024-01-05T06:30-00:00"),
        *("2024-01-05T06:30+24:00", "2024-01-05T06:30+01:75", "9999-12-31T23:30-01:00", "1000-01-01T00:30+01:00"),
        *(" NA ", "\t", None, " 7 ", 7.0, -0.0, 1e16, 10.05, float("nan"), float("inf")),
    ],
)
def test_a_cell_reads_the_same_alone_as_in_a_long_column(cell):
    alone, many = column(cell), column(*[cell] * (FEW_CELLS + 1))
    assert alone.labels()[1] == many.labels()[1]
    assert (alone.blank[0], alone.labels()[0][0]) == (many.blank[0], many.labels()[0][0])
    assert_array_equal(alone.readable_times, many.readable_times[:1], strict=True)


@pytest.mark.parametrize("rows", [1, FEW_CELLS + 1])
@pytest.mark.parametrize(
    ("cell", "moment"),
    [
        ("2024-01-05T06:30Z", "2024-01-05T06:30"),
        ("2024-01-05T06:30:07.125Z", "2024-01-05T06:30:07.125"),
        ("2024-01-01 00:30:07.000001+05:45", "2023-12-31T18:45:07.000001"),
        ("2024-01-05T06:30:07.1234567Z", "2024-01-05T06:30:07.123457"),
        (datetime.datetime.fromisoformat("2024-02-28T23:00:00.5-02:00"), "2024-02-29T01:00:00.5"),
    ],
)
def test_a_time_with_a_zone_is_taken_to_utc(cell, moment, rows):
    assert column(*[cell] * rows).times()[0] == np.datetime64(moment)


def test_numpy_numbers_read_as_pythons_do():
    assert_array_equal(column(np.float64(2.5), np.int64(-3), None, 4).numbers, [2.5, -3, np.nan, 4])
    ids = [np.int64(2**53 + 1), np.int64(-(2**63)), np.float64(7)]
    assert set(column(*ids).labels()[1]) == {"9007199254740993", "-9223372036854775808", "7"}
