import csv
import gzip
import io
import json
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from seqbayes.errors import DataError
from seqbayes.tables import MissingColumnError, ReadOptions, archives, read_table, text

PLAIN = "t,y,site\n1,2.5,Müller\n2,,µ °C\n3,7,b\n"
ROWS = [{"t": 1, "y": 2.5, "site": "Müller"}, {"t": 2, "site": "µ °C"}, {"t": 3, "y": 7, "site": "b"}]
FROM_R = '"t" "y" "site"\n"1" 1 2.5 "Müller"\n"2" 2 NA "µ °C"\n"5" 3 7 "b"\n'


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def with_units(row):
    return PLAIN.replace("site\n", f"site\n{row}\n")


FORMS = {
    "plain": (PLAIN, [2, 3, 4]),
    "no last line break": (PLAIN[:-1], [2, 3, 4]),
    "carriage returns": (PLAIN.replace("\n", "\r"), [2, 3, 4]),
    "semicolons": (PLAIN.replace(",", ";").replace(".", ","), [2, 3, 4]),
    "tabs": (PLAIN.replace(",", "\t"), [2, 3, 4]),
    "bars": (PLAIN.replace(",", " | "), [2, 3, 4]),
    "spaces": ('t    y  site\n1  2.5  Müller\n2   NA  "µ °C"\n3    7  b\n', [2, 3, 4]),
    "stated separator": ("sep=~\n" + PLAIN.replace(",", "~"), [3, 4, 5]),
    "title": ('Plant 2, 6" cores\n\n' + PLAIN, [4, 5, 6]),
    "title with an open quote": ('"Plant 2\n' + PLAIN, [3, 4, 5]),
    "comments": ("# t,y,site\n" + PLAIN.replace("2,,", "# checked\n2,,"), [3, 5, 6]),
    "header in a comment": ("# " + PLAIN, [2, 3, 4]),
    "empty rows": (PLAIN.replace("2,,", '\n,,\n"", "",\n2,,') + "\n\x1a", [2, 6, 7]),
    "trailing separators": (PLAIN.replace("\n", ",,\n"), [2, 3, 4]),
    "trailing separators below the header": (PLAIN.replace("\n", ",\n").replace("site,", "site"), [2, 3, 4]),
    "leading separators": ("," + PLAIN.replace("\n", "\n,"), [2, 3, 4]),
    "note under no header": (PLAIN.replace("\n", ",\n").replace("b,", "b,retested"), [2, 3, 4]),
    "padded quotes": ('"T", "Y" , "Site"\n"1", "2.5" , "Müller"\n"2", "", "µ °C"\n3, "7", b\n', [2, 3, 4]),
    "two files joined": (PLAIN.replace("3,7", "t,y,site\n3,7"), [2, 3, 5]),
    "notes below": (PLAIN + "\nSource: lab 2\n* not yet checked,,\n", [2, 3, 4]),
    "fenced": ("```csv\n" + PLAIN + "```\n", [3, 4, 5]),
    "rdb": (PLAIN.replace("site\n", "site\n5n,8n,10s\n").replace(",", "\t"), [3, 4, 5]),
    "rule": (PLAIN.replace("site\n", "site\n---,---,---\n"), [3, 4, 5]),
    "inch marks": ('t,y,site,pipe\n1,2.5,Müller,6" main\n2,,µ °C,\n3,7,b,8"\n', [2, 3, 4]),
    "line breaks": ('t,y,site,"a\nb"\n1,2.5,Müller,"wet,\n\nsoft"\n2,,µ °C\n3,7,b\n', [3, 6, 7]),
    "spreadsheet text": (PLAIN.replace(",b", ',="b"'), [2, 3, 4]),
    "units": (with_units("s,mg/L,"), [3, 4, 5]),
    "units with more words": (with_units(",mg/L as N,"), [3, 4, 5]),
    "units in brackets": (with_units("[ticks],(10^6 widgets),[-]"), [3, 4, 5]),
    "no units": (with_units(",-,"), [3, 4, 5]),
    "units in a comment": (with_units("#ticks,widgets,name"), [3, 4, 5]),
    "a logger's units": ('"TOA5","Pier4"\n' + with_units('"TS","",""\n"","Avg","Smp"'), [5, 6, 7]),
    "a buoy's units": ('#t y site\n#yr m/s -\n1 2.5 Müller\n2 NA "µ °C"\n3 7 b\n', [3, 4, 5]),
    "a station's short units": ('Site y\n t y site\n   degC\n1 2.5 Müller\n2 NA "µ °C"\n3 7 b\n', [4, 5, 6]),
    "single quotes": (
        "'t','a, b','y','site'\n1,'ST MARY'S RD, 8\" MAIN',2.5,'Müller  '\n"
        "2,'BOYS' RANCH, N','','µ °C'\n3,'O''NEIL, A','7',b\n",
        [2, 3, 4],
    ),
    "single quotes and spaces": (
        "t y site road\n1 2.5 'Müller' 'St Mary's Rd'\n2 NA 'µ °C' a\n3 7 b O'Neil\n",
        [2, 3, 4],
    ),
    "apostrophes": ("a,t,y,site,b\n'90s,1,2.5,Müller,6'\n'007,2,,µ °C,\n,3,7,b,boys'\n", [2, 3, 4]),
    "a huge cell": (PLAIN.replace("site", "site,outline").replace("ller", f'ller,"{"1 2, " * 50_000}"'), [2, 3, 4]),
    **{f"R by {mark!r}": (FROM_R.replace(" ", mark).replace(f"µ{mark}", "µ "), [2, 3, 4]) for mark in " \t,;"},
    "R with inch marks": (
        '"a" "t" "y" "site"\n"1" "8\\" main" 1 2.5 "Müller"\n"2" "6\\"" 2 NA "µ °C"\n"3" "" 3 7 "b"\n',
        [2, 3, 4],
    ),
    "R with no quotes": ("t\ty\tsite\nfirst one\t1\t2.5\tMüller\nb\t2\tNA\tµ °C\n7\t3\t7\tb\n", [2, 3, 4]),
    "gzip": (gzip.compress(PLAIN.encode("cp1252")), [2, 3, 4]),
    "zip from a Mac": (
        zipped({"lab/": "", "lab/a.csv": PLAIN, "lab/.DS_Store": "x", "__MACOSX/lab/._a.csv": "x"}),
        [2, 3, 4],
    ),
    "JSON array": (json.dumps(ROWS, indent=2), [1, 2, 3]),
    "JSON array in a gzip": (gzip.compress(json.dumps(ROWS).encode()), [1, 2, 3]),
    **{name: (PLAIN.encode(name), [2, 3, 4]) for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_gives_the_same_rows_at_their_own_lines(read, form):
    content, lines = FORMS[form]
    table = read(content, optional=["site", "absent"])
    assert_array_equal(table["t"].times(), [1, 2, 3])
    assert_array_equal(table["y"].numbers, [2.5, np.nan, 7])
    assert table["y"].blank.tolist() == [False, True, False]
    assert table["site"].text().to_list() == ["Müller", "µ °C", "b"]
    assert table.lines.tolist() == lines
    assert "absent" not in table


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("t,y\n1,2\n2,41,5\n", "line 3.*more cells"),
        ("t,y,note\n1,2,\n2,41,5,\n", "line 3.*more cells"),
        ("t,y,note\n1,41,5,\n2,3,\n", "line 2.*more cells"),
        ("t,y,\n1,41,5\n", "line 2.*more cells"),
        ("t,y\n1,1,234.5\n", "line 2.*more cells"),
        ("t,y\n1,2\n2;3\n", "line 3.*fewer cells"),
        ("t,y\n1,2\n2;3,5\n", None),
        ("t y z\n1 2 3\n2   4\n", "line 3.*fewer cells"),
        ('t,y\n1,2\n2,"3\n3,4\n', "line 3.*never closed"),
        ('t,y,note\n1,2,wet\n2,3,"\n3,4,"\n', "line 3.*quote"),
        ("t,y,y\n1,2,3\n", '"y" appears twice'),
        ("t,Y,Y \n1,2,3\n", '"y" appears twice'),
        ("id,t,y\na,1,2\nb,2,4\nAverage:,1.5,3\nSD,1,1\n", "line 4.*summary"),
        ('[{"t": 1, "y": 2},\n{"t": 2', "line 3.*JSON array"),
        ('[{"t": 1, "y": 2}, 7]', "row 2.*not a row"),
        ("t,y\n1,41,5\n2,44,5\n", "line 2.*more cells"),
        ('"t","y"\n"1",41,5\n"2",44,5\n', "line 2.*more cells"),
        ("t\ty\n1\t2\t\n2\t3\tlate\n", "line 3.*more cells"),
        ("t\ty\n1\t2\t3\n1\t3\t4\n", "line 2.*more cells"),
        ("t\ty\n1871\t2\t3\n1872\t3\t4\n", "line 2.*more cells"),
        (zipped({"a.csv": PLAIN, "b.csv": PLAIN}), r"2 files \(a.csv, b.csv\)"),
        # An archive holds the time, and test ids must be the same in every worker.
        pytest.param(gzip.compress(PLAIN.encode())[:-9], "damaged", id="cut gzip"),
        pytest.param(gzip.compress(tarfile.TarInfo("a.csv").tobuf() + PLAIN.encode()), "Unpack it", id="tar.gz"),
        ("", "no column"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "data.encoding"),
        ("t,y\n1,2\n".encode("utf-16-le"), "data.encoding"),
    ],
)
def test_a_row_that_may_have_slipped_is_refused(read, content, words):
    with pytest.raises(DataError, match=words):
        read(content)["t"].times()


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16-le", "utf-16", "utf-8-sig", "koi8-r"])
def test_a_stated_encoding_is_used(read, encoding):
    assert read("t,y\n1,мост\n".encode(encoding), encoding=encoding)["y"].cell(0) == "мост"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-32"])
def test_a_note_names_an_encoding_that_was_not_stated(read, encoding):
    (note,) = read(PLAIN.encode(encoding)).notes
    assert encoding in note
    assert read(PLAIN.encode(encoding), encoding=encoding).notes == read(PLAIN.encode("utf-8-sig")).notes == ()


@pytest.mark.parametrize(
    "content",
    [gzip.compress(b"\n" * 5000), zipped({"a.csv": "\n" * 5000}), zipped({"xl/workbook.xml": " " * 5000})],
    ids=["gzip", "zip", "xlsx"],
)
def test_a_file_that_expands_past_the_limit_is_refused(read, monkeypatch, content):
    monkeypatch.setattr(archives, "LARGEST", 4000)
    with pytest.raises(DataError, match=r"data\.csv expands past the limit of 4,000 bytes"):
        read(content)


def test_skipped_units_are_noted(read):
    assert read(with_units("s,mg/L,")).notes == ('data.csv, line 2: "s, mg/L" was taken for units, and skipped.',)


@pytest.mark.parametrize(
    "first", ["a,ND", "a,-", "a,(ND)", "m,pending", "a,41.2 mg/L", "1,mg/L", "a,(5)", "a,N/A", "a,#N/A", "in,"]
)
def test_a_first_row_that_may_be_a_result_is_not_units(read, first):
    assert len(read(f"t,y\n{first}\nb,2\nc,3\n")) == 3


def test_labels_that_look_like_units_are_kept(read):
    assert read("y\nm\nf\n", ["y"])["y"].text().to_list() == ["m", "f"]
    assert read("y\nin\n", ["y"])["y"].text().to_list() == ["in"]


def test_quotes_that_are_part_of_a_cell_stay(read):
    table = read('t,y\n"Old" Mill,"41"5\n\'O\'Neil\',"""a"""\n')
    assert (table["t"].text().to_list(), table["y"].text().to_list()) == (['"Old" Mill', "O'Neil"], ['"41"5', '"a"'])


@pytest.mark.parametrize("content", [",y,\na,1,\n", '"","y"\n"a",1\n', '"y"\n"a" 1\n', "y\na\t1\n"])
def test_a_first_column_with_no_header_has_the_empty_name(read, content):
    table = read(content, ["", "y"])
    assert (table[""].cell(0), table["y"].cell(0)) == ("a", "1")


@pytest.mark.parametrize(
    "content",
    ["y\tt\n41\t5\tE\n39\t6\tE\n", "t y\nNorth Pier 41\nSouth Pier 44\n", '"t" "y"\n"1" 2024-02-13 10:00:00 6\n'],
    ids=["a flag with no heading", "names of two words", "a date and its time"],
)
def test_an_extra_cell_that_is_no_row_name_is_refused_as_such(read, content):
    with pytest.raises(DataError, match=r"line 2: .* has more cells"):
        read(content)


def test_one_column_keeps_written_blanks_and_reads_a_comma_as_decimal(read):
    table = read('y\n41,5\n""\n\n#N/A\n# note\n7\n', ["y"])
    assert_array_equal(table["y"].numbers, [41.5, np.nan, np.nan, 7])
    assert table.lines.tolist() == [2, 3, 5, 7]


def test_a_title_that_is_a_columns_name_is_not_the_header(read):
    assert read("Strength\n\nid;strength\n#1;40\n", ["strength"])["strength"].numbers.tolist() == [40]


def test_rows_blank_only_where_needed_are_kept(read):
    assert read("t,y\n1,\n2\n", ["y"])["y"].blank.tolist() == [True, True]


def test_a_label_is_not_a_summary_if_it_recurs_or_is_read(read):
    assert len(read("part,y\nTotal,1\nTotal,2\n", ["y"])) == len(read("part,y\na,1\nTotal,2\n", ["part"])) == 2


def test_no_column_need_be_needed(read):
    assert len(read("a,b\n1,2\n3,4\n", [])) == 2
    assert read("Survey,2024\na,b\n1,2\n", [], ["b"])["b"].cell(0) == "2"


def test_the_exact_case_wins(read):
    table = read("T,t,y\n20,1,5\n", ["t", "T"])
    assert (table["t"].cell(0), table["T"].cell(0), table.header) == ("1", "20", ("T", "t", "y"))


@pytest.mark.parametrize(
    ("content", "near"),
    [("Plant 2, north\nt;strenght;note\n1;2;a\n", "strenght"), ("t,Strength (MPa)\n1,2\n", "Strength (MPa)")],
)
def test_a_missing_column_comes_with_its_near_match(read, content, near):
    with pytest.raises(MissingColumnError) as caught:
        read(content, ["t", "strength"])
    assert caught.value.column == "strength"
    assert str(caught.value) == f'data.csv has no column "strength". Did you mean "{near}"?'


def test_a_file_that_is_not_there_is_named(tmp_path):
    with pytest.raises(DataError, match=r"lost\.csv cannot be read"):
        read_table(tmp_path / "lost.csv", ["y"], ReadOptions())


CELLS = st.text('ab ,;"\n\té', max_size=6).map(lambda cell: f"x{cell}x")


@example(rows=[("x", "x", 'x,";\nx')], separator=",", quoting=0)
@given(st.lists(st.tuples(CELLS, CELLS, CELLS), max_size=8), st.sampled_from(",;\t|"), st.sampled_from([0, 1]))
def test_what_the_csv_module_writes_is_read_back_across_blocks(read, rows, separator, quoting):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, quoting=quoting).writerows([["t", "y", "z"], *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_BLOCK", 20)
        table = read(file.getvalue(), ["t", "y", "z"])
    assert list(zip(*(table[name].text() for name in "tyz"), strict=True)) == rows
    spans = [1 + "".join(row).count("\n") for row in rows]
    assert table.lines.tolist() == [2 + sum(spans[:row]) for row in range(len(rows))]


@given(
    st.sampled_from([b"", b"t,y\n", b"t;y\n", b'{"t":']),
    st.binary() | st.text("ty12m,;\"'\n\r\t #={}[]:").map(str.encode),
)
def test_any_bytes_give_a_table_or_the_projects_error(read, start, rest):
    try:
        table = read(start + rest)
    except DataError as error:
        assert "data.csv" in str(error)
    else:
        assert len(table["y"].numbers) == len(table)
