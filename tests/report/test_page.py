import base64
import hashlib
import html
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import seqbayes as sb
from seqbayes.cli import main
from seqbayes.report import parts

LEVEL = """
[prior]
x = "Normal(mean=0, sd=3)"
[[predict]]
x = "RandomWalk(sd=0.1)"
[[update]]
value = "y"
dist = "Normal(mean=x, sd=1)"
"""
FLEET = f"""
data = {{ key = "site" }}
{LEVEL}
[report]
level = "mean(x)"
[[alert]]
name = "low"
when = "level < -2"
"""
SITES = "site,y\n" + "".join(f"{site},{y}\n" * 2 for site, y in zip("abcd", [1, 3, -4, 2], strict=True))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run with a report in a scratch folder, and give the exit code and the messages. Drawing is slow, so optional."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEQBAYES_DEBUG", "1")

    def go(text, data, options="--report r.html", draw=False):
        Path("s.toml").write_text(text, encoding="utf-8")
        Path("d.csv").write_text(data, encoding="utf-8")
        monkeypatch.setattr(sys, "argv", ["seqbayes", "run", "s.toml", "--data", "d.csv", *options.split()])
        if not draw:
            monkeypatch.setattr(parts, "svg", lambda *_: "")
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().err

    return go


@pytest.fixture
def report(run):
    def page(text, data, options="", draw=False):
        code, messages = run(text, data, f"--report r.html {options}", draw)
        assert code == 0, messages
        return Path("r.html").read_text(encoding="utf-8")

    return page


def column(values):
    return "y\n" + "".join(f"{value}\n" for value in values)


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page.split("<body>")[1])).split())


def test_a_fleet_is_ranked_by_the_soonest_time_and_says_which_is_not_reached(report):
    text = f'data = {{ key = "site" }}\n{LEVEL}\n[report]\ndue = "time_until(x > 3, 0.1, within=500)"'
    page = words(report(text, "site,y\na,-9\nb,1\nc,1.5\n"))
    assert "has no value for site a (not reached within 500)" in page
    assert page.index("1. site c") < page.index("2. site b") < page.index("3. site a")


def test_the_page_gives_the_answer_and_what_an_audit_needs(report):
    text = 'prior = { p = "Beta(a=1, b=1)" }\nupdate = [{ value = "y", dist = "Bernoulli(p=p)" }]'
    data = column([1] * 4)
    page = words(report(text, data, draw=True))
    median, low, high = (level**0.2 for level in (0.5, 0.05, 0.95))  # the quantiles of Beta(5, 1)
    assert f"After 4 rows, p is about {median:.3f} (90% interval {low:.3f} to {high:.3f})." in page
    assert f"d.csv SHA-256 {hashlib.sha256(data.encode()).hexdigest()}" in page
    assert " ".join(text.split()) in page


def test_users_text_stays_text_and_nothing_is_fetched(report):
    text = 'title = "<script>{{ 7 * 7 }}"\n' + FLEET.replace("level =", '"<i>$\\\\x$" = "1"\nlevel =')
    page = report(text, "site,y\n<img src=x>$\\y$,1\n", draw=True)
    assert not re.search(r"<script|<i>|<img src=x|(src|href|srcset)=\"(?!data:)", page)
    assert words(page).startswith("<script>{{ 7 * 7 }}")
    images = [ElementTree.fromstring(base64.b64decode(code)) for code in re.findall(r'base64,([^"]+)', page)]
    assert "<img src=x>$\\y$" in "".join(images[0].itertext())


@pytest.mark.parametrize("options", ["", "--latest", "--smooth", "--belief grid"])
def test_an_outlier_between_the_rows_drawn_is_found_with_its_line(report, options):
    values = np.random.default_rng(0).normal(size=1200).round(2)
    values[700] = 7.5
    page = report(LEVEL, "# from the lab\n" + column(values), options)
    assert re.findall(r"<tr class=marked><td class=text>(.*?)</td><td>(.*?)<", page) == [("line 703", "7.5")]
    assert "All 1,200 rows were" in page
    assert ("pictures are smoothed" in page) == (options == "--smooth")


@pytest.mark.parametrize(("scatter", "verdict"), [(1, "Nothing here speaks against"), (2, "surer than it should be")])
def test_the_verdict_follows_the_fit(report, scatter, verdict):
    assert verdict in report(LEVEL, column(np.random.default_rng(0).normal(0, scatter, 80)))


def test_a_fleet_is_ranked_with_alerts_first(report):
    page = report(FLEET, SITES)
    assert re.findall(r"<h3>\d\. site (\w)", page) == list("cbda")
    assert "The alert low is raised for c." in words(page)


@pytest.mark.parametrize("options", ["--latest", "--state s.db", "--state s.db --latest"])
def test_the_page_does_not_depend_on_what_is_printed(report, options):
    report(FLEET, SITES[:-4], options)
    # A state can hold rows of several files, so there a line comes with the name of its file.
    assert report(FLEET, SITES, options).replace("d.csv, line", "line") == report(FLEET, SITES)


def test_a_large_fleet_is_cut_short(report):
    page = report(FLEET, "site,y\n" + "".join(f"k{i},{i / 100}\n" for i in range(300)))
    assert re.findall(r"<h3>\d\. site (\w+)", page) == [f"k{i}" for i in range(299, 293, -1)]
    assert "the first 50 of 300 keys" in page


@pytest.mark.parametrize("options", ["", "--latest"])
def test_warnings_come_before_the_answer(report, options):
    page = words(report('data = { on_bad = "skip" }\n' + LEVEL, column([1, "oops", 2]), options))
    assert page.index("Read with care") < page.index("oops") < page.index("After 3 rows")


def test_an_improper_answer_is_not_a_number(report):
    text = 'prior = { m = "Flat()", s = "LogFlat()" }\nupdate = [{ value = "y", dist = "Normal(mean=m, sd=s)" }]'
    page = words(report(text, column([1]), draw=True))
    assert "m is still unknown" in page
    assert "No observation had a prediction" in page


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--report d.csv", "is an input"),
        ("--report nowhere/r.html", "does not exist"),
        ("--report r.pdf", "ends in .html"),
        ("--report r.html --output r.html --format csv", "its own file"),
        ("--report r.html --data -", "standard input"),
    ],
)
def test_a_bad_request_is_refused_before_the_data_are_read(run, options, complaint):
    code, messages = run(LEVEL, "y\noops\n", options)
    assert (code, complaint in messages) == (2, True)
    assert sorted(path.name for path in Path().iterdir()) == ["d.csv", "s.toml"]


def test_without_the_extra_there_is_a_hint(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    code, messages = run(LEVEL, column([1]))
    assert (code, messages.count("\n"), "seqbayes[plot]" in messages) == (2, 1, True)


def test_first_rows_under_a_poor_prior_do_not_hide_an_outlier(report):
    rows = "".join(f"k{i},{y}\n" for i in range(40) for y in (30, 27, 20 if i == 7 else 28))
    page = report(FLEET, "site,y\n" + rows)
    assert re.findall(r"<tr class=marked><td class=text>(line \d+)", page) == ["line 25"]
    assert "Of 120 observations, 79 fell within" in page


def images(page):
    drawn = (ElementTree.fromstring(base64.b64decode(code)) for code in re.findall(r'base64,([^"]+)', page))
    return " ".join(" ".join(image.itertext()) for image in drawn)


@pytest.mark.parametrize("data", ['time = "t"', 'time = "t", key = "site"'])
def test_labels_stand_for_names_everywhere_and_stay_text(report, data):
    labels = {"x": r"<b>Cost $\x$", "y": "Paid ($)", "t": "Week", "level": "Typical & usual", "low": "Too cheap"}
    labels |= {"site": "Depot"} if "site" in data else {}
    text = FLEET.replace('key = "site"', data) + "[labels]\n" + "".join(f"{k} = '{v}'\n" for k, v in labels.items())
    page = report(text, "site,t,y\na,1,-4\na,2,-5\n", draw=True).split("<h2>For the record")[0]
    assert "<b>" not in page
    assert [label for label in labels.values() if label not in words(page) + images(page)] == []
    assert labels["x"] in images(page)
    assert "It is raised when “Typical & usual” < -2." in words(page)
    assert not re.search(rf"(?<![\w\\/])({'|'.join(labels)}|x_mean|x_sd)\b", words(page) + images(page))


def test_a_label_leaves_functions_keywords_and_quoted_text_alone(report):
    text = LEVEL.replace("x", "p") + """[report]\nmean = "quantile(p, p=0.5) + mean(p) * (y == 'p')"\n"""
    page = report(text + '[labels]\np = "Level"\nmean = "Middle"', column([1]))
    assert "Middle quantile(“Level”, p=0.5) + mean(“Level”) * (y == 'p')" in words(page)


def test_a_bound_is_put_in_words(report):
    assert re.search(r"at least 9\b", words(report(LEVEL, column([0, ">=9"]))))


@pytest.mark.parametrize(("text", "data"), [(LEVEL, column([1, 3, 2])), (FLEET, SITES)])
@pytest.mark.parametrize("option", ["latest", "smooth"])
def test_a_timeline_writes_the_page_that_the_command_does(report, text, data, option):
    page = report(text, data, f"--{option}")
    sb.Scenario.load("s.toml").run("d.csv", **{option: True}).to_html("python.html")
    assert Path("python.html").read_text(encoding="utf-8") == page


def test_a_timeline_never_writes_over_its_inputs(report, tmp_path, monkeypatch):
    report(LEVEL, column([1]))
    timeline = sb.Scenario.load("s.toml").run("d.csv")
    monkeypatch.chdir(tmp_path.parent)
    for name, complaint in ("d.csv", "is an input"), ("s.toml", "is an input"), ("nowhere/r.html", "does not exist"):
        with pytest.raises(sb.DataError, match=complaint):
            timeline.to_html(tmp_path / name)


def test_a_file_that_changed_after_the_run_gets_no_checksum(report):
    report(LEVEL, column([1]))
    timeline = sb.Scenario.load("s.toml").run("d.csv")
    Path("d.csv").write_text(column([1, 2]))
    timeline.to_html("r.html")
    page = words(Path("r.html").read_text(encoding="utf-8"))
    assert "d.csv no checksum: the file has changed" in page
    assert f"s.toml SHA-256 {hashlib.sha256(Path('s.toml').read_bytes()).hexdigest()}" in page


def test_a_run_with_no_scenario_has_a_page(tmp_path):
    tosses = sb.dist.Bernoulli(p="x").observe([1] * 4)
    sb.run(sb.Beta(1, 1), tosses, times=[40, 10, 20, 30]).to_html(tmp_path / "r.html")
    page = words((tmp_path / "r.html").read_text(encoding="utf-8"))
    assert f"4 rows · 10 to 40 · filtered After 4 rows, x is about {0.5**0.2:.3f}" in page
    assert "observation 2 * 10" in page  # as it was given, not as it was sorted


@pytest.mark.parametrize(
    "prior",
    [
        lambda: sb.Categorical({0: 0.5, 1: 0.5}),
        lambda: sb.Particle({"x": sb.dist.Normal(mean=0, sd=1)}),
        lambda: sb.Mixture({"near": sb.Gaussian(0, 1), "far": sb.Gaussian(3, 1)}),
        lambda: sb.prior({"x": sb.dist.Flat()}),
    ],
)
def test_any_belief_and_likelihood_have_a_page(prior, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "svg", lambda *_: "")
    readings = sb.dist.Normal(mean="x", sd=1).observe([0.5, None, sb.above(0)])
    sb.run(prior(), readings).to_html(tmp_path / "r.html")
    assert "After 3 rows" in (tmp_path / "r.html").read_text(encoding="utf-8")
    sb.run(prior(), sb.LogLikelihood(lambda x: -(x**2))).to_html(tmp_path / "r.html")
    assert "No observation had a prediction" in (tmp_path / "r.html").read_text(encoding="utf-8")
