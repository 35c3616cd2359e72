import io

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.views import surprise
from seqbayes.views.timeline_figure import TimelineFigure

READING = dist.Normal(mean="x", sd=1)
LEVELS = np.array([[0.05], [0.25], [0.5], [0.75], [0.95]])


def content_of(timeline):
    return TimelineFigure.of(timeline._series, 0, timeline.table, [], smooth=timeline.smoothed)


def lines(axes):
    return {line.get_label(): line for line in axes.lines}


def test_the_band_of_a_rate_is_its_quantiles_and_counts_are_divided_by_exposure():
    counts, km = np.array([0, 0, 1, 3]), np.array([1, 100, 1e3, 1e4])
    timeline = sb.run(sb.Gamma(0.5, 1), dist.Poisson(mean="x * km").observe(counts, km=km))
    (band,) = content_of(timeline).beliefs
    assert band.quantiles == approx(stats.gamma(0.5 + counts.cumsum(), scale=1 / (1 + km.cumsum())).ppf(LEVELS))
    assert band.marks[0].low == approx(counts / km)
    axes = timeline.plot().axes[0]
    assert axes.get_yscale() == "log"
    assert list(lines(axes)["zero"].get_xdata()) == [1, 2]


@pytest.mark.parametrize("smooth", [False, True])
def test_a_sample_of_a_long_series_agrees_with_the_table_and_says_what_it_is(smooth):
    values = np.random.default_rng(1).normal(size=900).cumsum()
    timeline = sb.run(sb.Gaussian(0, 3), READING.observe(values), transition=sb.RandomWalk(1), smooth=smooth)
    figure = timeline.plot()
    steps, medians = lines(figure.axes[0])["median"].get_xydata().T
    assert medians == approx(timeline.table["x_mean"].to_numpy()[steps.astype(int) - 1])
    assert figure.get_suptitle().startswith("Smoothed" if smooth else "Filtered")
    assert f"{len(steps)} of 900 rows" in figure.get_suptitle()


def test_particles_are_replayed_with_the_same_random_numbers():
    start = sb.Particle({"x": dist.Normal(mean=0, sd=1)}, n=500)
    timeline = sb.run(start, READING.observe([0.3, 1, 0.2, -0.5]), transition=sb.RandomWalk(0.5))
    assert content_of(timeline).final.summary()["x_mean"] == approx(timeline.final.mean(), rel=1e-9)


def test_bounds_are_open_triangles_and_times_are_dates():
    dates = np.arange("2024-01", "2024-05", dtype="datetime64[M]")
    drawn = lines(sb.run(sb.Gaussian(0, 3), READING.observe([1, "<0", None, ">2"]), times=dates).plot().axes[0])
    below, above = drawn["below a limit"], drawn["above a limit"]
    assert (below.get_marker(), above.get_marker(), below.get_markerfacecolor()) == ("v", "^", "none")
    assert (below.get_xdata()[0], above.get_ydata()[0]) == (dates[1], 2)


def test_improper_rows_are_left_out():
    start = sb.prior({"mu": dist.Flat(), "sigma": dist.LogFlat()})
    content = content_of(sb.run(start, dist.Normal(mean="mu", sd="sigma").observe([1, 2, 4])))
    assert np.isnan(content.beliefs[0].quantiles).any(axis=0).tolist() == [True, False, False]
    assert [each.row for each in content.predictions] == [2]


def test_rival_models_have_their_probabilities_drawn():
    rivals = sb.Mixture({"bent": sb.Beta(1, 1), "fair": sb.Beta(20, 20)})
    timeline = sb.run(rivals, dist.Bernoulli(p="x").observe([1, 1, 0, 1]))
    content = content_of(timeline)
    assert content.beliefs[0].chances[0] == approx(timeline.table["model_bent"].to_numpy())
    chances = [each.chance for each in content.predictions]
    assert np.log(chances).cumsum() == approx(timeline.table["log_evidence"].to_numpy())


def test_a_fleet_draws_the_key_that_is_asked_for_with_its_events():
    timeline = sb.Scenario.load("bridges").run(latest=True)
    events = timeline._series.captions.events["repair"]
    key = timeline.table["bridge"][int(np.searchsorted(timeline._series.starts, events.argmax(), "right")) - 1]
    figure = timeline.plot(key)
    assert figure.get_suptitle().startswith(f"Bridge {key}: filtered")
    assert "repair" in figure.axes[0].get_legend_handles_labels()[1]
    with pytest.raises(sb.DataError, match="Did you mean"):
        timeline.plot("B0033")


@pytest.mark.parametrize("times", [None, [3, 3], ["2024-01-01", "2024-01-01"]])
def test_rows_at_one_time_can_be_drawn(times):
    figure = sb.run(sb.Categorical({0: 0.5, 1: 0.5}), READING.observe([1, 0]), times=times).plot()
    figure.savefig(io.BytesIO(), dpi=30)
    assert figure.axes[0].patches[-1].get_height() == approx(0.5)


def test_a_notebook_shows_the_ends_of_a_long_timeline():
    shown = sb.run(sb.Beta(1, 1), dist.Bernoulli(p="x").observe([1] * 100))._repr_html_()
    assert shown.count("<tr>") == 12
    assert "100 rows, filtered" in shown


@pytest.mark.parametrize(
    ("value", "tail"),
    [
        (9, lambda law: law.sf(8)),
        (0, lambda law: law.cdf(0)),
        (">9", lambda law: law.sf(9)),
        (">=9", lambda law: law.sf(8)),
        ("<2", lambda law: law.cdf(1)),
        (sb.between(8, 20), lambda law: law.sf(7)),
        ("<50", lambda law: 0.5),
    ],
)
def test_the_surprise_of_a_count_is_twice_its_nearer_tail(value, tail):
    (found,) = content_of(sb.run(sb.Gamma(8, 2), dist.Poisson(mean="x").observe([value]))).predictions
    assert found.tail == approx(2 * tail(stats.nbinom(8, 2 / 3)))


def test_the_search_of_all_rows_equals_a_plain_filter_however_it_is_cut(scenario, monkeypatch):
    values, sizes = np.random.default_rng(2).normal(size=40), [1, 17, 3, 7, 12]
    keys = np.repeat(list("abcde"), sizes)
    text = """
    data = { path = "data.csv", key = "k" }
    prior = { x = "Normal(mean=0, sd=2)" }
    predict = [{ x = "RandomWalk(sd=0.5)" }]
    update = [{ value = "y", dist = "Normal(mean=x, sd=1)" }]
    """
    series = (
        scenario(text, data="k,y\n" + "".join(f"{k},{y}\n" for k, y in zip(keys, values, strict=True))).run()._series
    )
    expected = []
    for key in "abcde":
        mean, variance = 0, 4
        for y in values[keys == key]:
            variance += 0.25
            expected.append(2 * stats.norm.sf(abs(y - mean) / np.sqrt(variance + 1)))
            mean, variance = mean + (y - mean) * variance / (variance + 1), variance / (variance + 1)
    for block in (1, 7, 100):
        monkeypatch.setattr(surprise, "_BLOCK", block)
        assert np.exp(surprise._log_tails(series)) == approx(expected)
