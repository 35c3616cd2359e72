import base64
import re

import numpy as np
import polars as pl
import pytest
from pytest import approx
from scenario_texts import drifting, filtered
from scipy import stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.views.fan import alert_outlook

PARTS = {
    "level": sb.Trend(level=dist.Normal(mean=0, sd=1), slope=dist.Normal(mean=0, sd=0.1)),
    "season": sb.Seasonal(period=7, size=3, harmonics=2),
}


def fan(axes):
    """The times, the median, and the greatest value in the green 90% band."""
    (line,) = (line for line in axes.lines if line.get_label() == "forecast")
    return *line.get_data(), max(each.get_paths()[0].vertices[:, 1].max() for each in axes.collections[-2:])


def weekly(rows, **options):
    times = np.arange(rows)
    values = 3 * np.sin(2 * np.pi * times / 7) + np.random.default_rng(0).normal(size=rows)
    seen = dist.Normal(mean="level + season", sd=1).observe(values)
    return sb.run(sb.prior(PARTS), seen, transition=PARTS, times=times, **options)


@pytest.mark.parametrize("options", [{}, {"latest": True}, {"smooth": True}])
def test_the_fans_of_a_key_s_unknown_and_of_its_next_observation(scenario, options):
    rows = pl.DataFrame({"k": [*"aabb"], "y": [1.0, 2.0, 30.0, 40.0]})
    figure = scenario(drifting(data='key = "k"')).run(rows, forecast=3, every=2, **options).plot("a")
    mean, variance = filtered([1, 2], [1, 1])[-1]
    for axes, steps, noise in zip(figure.axes, ([2, 4, 6, 8], [4, 6, 8]), (0, 1), strict=True):
        x, median, top = fan(axes)
        assert (x, median) == (approx(steps), approx(mean))
        assert top == approx(stats.norm.ppf(0.95, mean, (variance + 6 + noise) ** 0.5))
        assert axes.get_ylim()[1] > top


def test_a_season_too_fast_for_the_sample_is_drawn_on_every_row():
    timeline = weekly(1000, forecast=500)
    level, slope, season, observed, _ = timeline.plot().axes
    assert [axes.get_ylabel() for axes in (level, slope, season)] == ["level", "level_slope", "season"]
    past, ahead = timeline.table.partition_by("forecast")
    assert season.lines[0].get_ydata() == approx(past["season_mean"].to_numpy())
    assert fan(observed)[1] == approx((ahead["level_mean"] + ahead["season_mean"]).to_numpy())


def test_the_page_has_the_forecast_and_no_hidden_unknown(tmp_path):
    weekly(20, forecast=5).to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    pictures = "".join(base64.b64decode(each).decode() for each in re.findall(r"base64,([\w+/=]+)", page))
    assert "20 rows · 0 to 19" in page
    assert "no events, up to 24." in page
    assert "~season" not in page + pictures


@pytest.mark.parametrize(
    ("now", "ahead", "words"),
    [
        (False, [False, True], "would be raised at 1"),
        (None, [None, True], "would be raised at 1"),
        (False, [False, False], "would not be raised"),
        (True, [True, True], "would stay raised"),
        (True, [True, False, True], "would clear at 1"),
        (True, [True, None], "could not be judged"),
    ],
)
def test_an_alert_s_outlook_starts_from_how_it_stands(now, ahead, words):
    assert alert_outlook(now, pl.Series(ahead), str) == words


def test_with_one_sd_learned_the_bands_are_the_belief_s_own_quantiles():
    trend = {"level": PARTS["level"]}
    prior = sb.prior(trend | {"noise": dist.LogNormal(mean=1, sd=0.3)})
    timeline = sb.run(prior, dist.Normal(mean="level", sd="noise").observe([1, 3, 2, 5]), transition=trend)
    assert timeline.plot().axes[0].lines[0].get_ydata()[-1] == approx(timeline.final.marginal("level").quantile(0.5))
