import io
import subprocess
import sys

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.beliefs.belief import filter_of
from seqbayes.plots.figures import svg
from seqbayes.plots.text import Glossary, rounded, tick
from seqbayes.views.belief_figure import belief_panels

READING = dist.Normal(mean="x", sd=1)
PAIR = {"mean": {"a": 1, "b": -2}, "cov": [[4, 1.98], [1.98, 1]]}
VAGUE = {"mu": dist.Flat(), "sigma": dist.LogFlat()}
BELIEFS = {
    "states": lambda: sb.Categorical({f"s{i}": 1 / 50 for i in range(50)}),
    "numbered states": lambda: sb.Categorical(dict.fromkeys(range(50), 1 / 50)).update(READING.observe(20)),
    "infinite density": lambda: sb.Beta(0.5, 0.5),
    "vague gamma": lambda: sb.Gamma(0.001, 0.001),
    "far from zero": lambda: sb.Gaussian(1e9, 1),
    "known exactly": lambda: sb.Gaussian(**PAIR).update(dist.Normal(mean="a", sd=0).observe(1)),
    "known sum": lambda: sb.Gaussian(**PAIR).update(dist.Normal(mean="a + b", sd=0).observe(1)),
    "improper": lambda: sb.prior(VAGUE),
    "no moments": lambda: sb.prior(VAGUE).update(dist.Normal(mean="mu", sd="sigma").observe([1, 2])),
    "particles": lambda: sb.Particle({"k": dist.Poisson(mean=5), "x": dist.Normal(mean="k", sd=1)}, n=500),
    "rivals": lambda: sb.Mixture({"a": sb.Beta(1, 1), "b": sb.Beta(20, 20)}),
}


def panels_of(belief, prior=None):
    return belief_panels(filter_of(belief), prior and filter_of(prior), Glossary(), [])


@pytest.mark.parametrize("name", BELIEFS)
def test_every_belief_can_be_drawn_and_shown_in_a_notebook(name):
    belief = BELIEFS[name]()
    figure = belief.plot(prior=belief)
    figure.savefig(io.BytesIO(), dpi=30)
    assert len(figure.axes) >= len(belief.unknowns)
    assert "nan" not in belief._repr_html_()


def test_the_curves_are_the_prior_and_posterior_densities():
    prior = sb.Beta(2, 2)
    axes = prior.update(dist.Binomial(n=10, p="x").observe(7)).plot(prior).axes[0]
    curves = {line.get_label(): line.get_xydata().T for line in axes.lines}
    assert curves["prior"][1] == approx(stats.beta(2, 2).pdf(curves["prior"][0]))
    assert curves["posterior"][1] == approx(stats.beta(9, 5).pdf(curves["posterior"][0]))
    assert 0 <= axes.get_xlim()[0] < axes.get_xlim()[1] <= 1


@pytest.mark.parametrize("kind", [sb.Grid, sb.Particle])
def test_a_belief_that_holds_its_priors_shows_them(kind):
    (panel,) = panels_of(kind({"x": dist.Normal(mean=0, sd=2)}).update(READING.observe(1)))
    assert panel.prior == approx(stats.norm(0, 2).pdf(panel.x))


def test_areas_on_a_log_axis_are_probabilities():
    (panel,) = panels_of(sb.Beta(21, 1_500_001), sb.Beta(1, 1))
    assert panel.log
    assert np.trapezoid(panel.posterior, np.log(panel.x)) == approx(1, abs=0.005)


def test_the_regions_of_a_thin_ridge_hold_their_probability():
    joint = panels_of(sb.Gaussian(**PAIR))[-1]
    offsets = np.stack([joint.x.mesh - 1, joint.y.mesh + 2], axis=-1)
    within = stats.chi2(2).cdf(np.einsum("...i,ij,...j->...", offsets, np.linalg.inv(PAIR["cov"]), offsets))
    assert joint.share[within < 0.92] == approx(within[within < 0.92], abs=0.03)


def test_text_stays_text():
    name = r"_$\nosuch$ <b>"
    belief = sb.Categorical({name: 0.5, "漢\x07": 0.5})
    image = svg(panels_of(belief)[0], 4, 3)
    assert r"_$\nosuch$ &lt;b&gt;" in image
    assert "\x07" not in image
    assert "&lt;b&gt;" in belief._repr_html_()


@pytest.mark.parametrize("prior", [dist.Beta(a=1, b=1), sb.Beta(1, 1, name="other")])
def test_the_prior_must_be_a_belief_about_the_same_unknown(prior):
    with pytest.raises(sb.ModelError, match="earlier belief about x"):
        sb.Beta(2, 2).plot(prior)


def test_without_matplotlib_there_are_tables_and_a_hint():
    code = "import sys; sys.modules['matplotlib'] = None; import seqbayes as sb; b = sb.Beta(8, 4)"
    done = subprocess.run([sys.executable, "-c", code + "; print(b._repr_html_()); b.plot()"], capture_output=True)
    assert b"<td>0.667</td>" in done.stdout
    assert done.stderr.strip().endswith(b'pip install "seqbayes[plot]"')


def test_numbers_are_rounded_for_reading():
    assert [rounded(v) for v in (0.99996, 123456.7, 0.00012345)] == ["1.00", "123,457", "0.000123"]
    assert rounded(5.64e-6).split() == ["5.64", "\N{MULTIPLICATION SIGN}", "10⁻⁶"]
    assert [tick(0.1 + 0.2, powers=False), tick(2e4, powers=False), tick(1e-7, powers=True)] == [
        "0.3",
        "20,000",
        "10⁻⁷",
    ]
