import io

import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure

import seqbayes as sb
from seqbayes.plots.style import add_legend

MODEL = {
    "data": {"time": "day", "rows": [{"day": 1, "Mass (g)": 1, "fixed": 0}, {"day": 2, "Mass (g)": 2, "fixed": 1}]},
    "let": {"kg": "col('Mass (g)') / 1000"},
    "prior": {"a": "Normal(mean=0, sd=1)", "b": "Normal(mean=0, sd=1)"},
    "predict": [{"when": "fixed", "a": "RandomWalk(sd=1)"}],
    "update": [{"value": "col('Mass (g)')", "dist": "Normal(mean=a, sd=1)"}],
}


def labelled(labels, **changes):
    return sb.Scenario.from_dict(MODEL | changes | {"labels": labels})


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_a_timeline_and_its_final_belief_are_drawn_with_labels():
    timeline = labelled({"a": "First", "b": "Second", "DAY": "Age", "mass (G)": "Weighed", "fixed": "Repair"}).run()
    first, second = timeline.plot().axes
    assert (first.get_ylabel(), second.get_ylabel(), second.get_xlabel()) == ("First", "Second", "Age")
    assert {"Weighed", "Repair"} <= set(legend(first))
    later = timeline.final.predict({"a": sb.RandomWalk(1)})
    assert [axes.get_xlabel() for axes in later.plot().axes] == ["First", "Second", "First"]
    assert timeline.table.columns == labelled({}).run().table.columns


@pytest.mark.parametrize(("value", "name"), [("kg", "kg"), ("above(col('Mass (g)'))", "Mass (g)")])
def test_an_observed_value_is_labelled_through_a_let_or_a_bound(value, name):
    update = [{"value": value, "dist": "Normal(mean=a + b, sd=1)"}]
    figure = labelled({name: "Weighed", "time": "Age"}, update=update, predict=[]).run().plot()
    assert (figure.axes[-1].get_ylabel(), figure.axes[-1].get_xlabel()) == ("Weighed", "Age")


def test_two_unknowns_may_share_a_label():
    timeline = labelled({"a": "Same", "b": "Same"}).run()
    assert [axes.get_ylabel() for axes in timeline.plot().axes] == ["Same", "Same"]
    assert len(timeline.final.plot().axes) == 3


@pytest.mark.parametrize("label", [r"$\nonsense$", "From $5 to $10", r"\$ and $", "_hidden", "50% {a}"])
def test_a_label_is_never_a_formula(label):
    timeline = labelled(dict.fromkeys(["a", "day", "Mass (g)", "fixed"], label)).run()
    for figure, times in (timeline.plot(), 5), (timeline.final.plot(), 2):
        with rc_context({"svg.fonttype": "none"}):
            figure.savefig(image := io.StringIO(), format="svg")
        assert image.getvalue().count(f"{label}</text>") == times


@pytest.mark.parametrize("repeats", [1, 3, 9])
def test_a_long_label_keeps_its_unit_and_fits_the_figure(repeats):
    figure = labelled({"a": "Chloride at the bar " * repeats + "(kg/m³)"}).run().plot()
    figure.canvas.draw()
    label = figure.axes[0].yaxis.label
    assert label.get_text().endswith("(kg/m³)")
    assert label.get_window_extent().height < figure.bbox.height / 2


@pytest.mark.parametrize(
    ("labels", "complaint"),
    [
        ({"dya": "Age"}, 'labels.dya: .* Did you mean "day"'),
        ({"A": "First"}, 'labels.A: .* Did you mean "a"'),
        ({"a": " "}, "labels.a: the label has 0 characters"),
        ({"a": "x" * 201}, "labels.a: the label has 201 characters"),
        ({"a": 5}, "labels.a: 5 is not text"),
        ("a", "labels: 'a' is not a table"),
    ],
)
def test_a_bad_label_is_refused(labels, complaint):
    with pytest.raises(sb.ScenarioError, match=complaint):
        labelled(labels)


def test_a_legend_stays_within_a_narrow_picture():
    axes = Figure(figsize=(4.1, 2.6)).add_subplot()
    for label in "median", "50%", "90%", "forecast", "Thickness (mm)":
        axes.plot([], label=label)
    add_legend(axes, 4.1)
    assert axes.get_legend().get_window_extent().x1 < axes.figure.bbox.x1
