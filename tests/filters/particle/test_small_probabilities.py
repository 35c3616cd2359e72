"""Without a warning, the smaller of p and 1 - p is within a factor of 1.5. Any warning that is not expected fails."""

import contextlib
import math
import warnings

import numpy as np
import pytest
from pytest import approx
from scipy import integrate, optimize, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.beliefs.belief import filter_of
from seqbayes.filters.particle.still.rare import Search

UNIT, sf = dist.Normal(mean=0, sd=1), stats.norm.sf
TWO = {"x": UNIT, "y": UNIT}


def roughly(p):
    return approx(np.multiply(p, 13 / 12), rel=5 / 13, abs=0)


def over_y(chance):
    return integrate.quad(lambda y: stats.norm.pdf(y) * chance(y), -9, 9, points=range(-8, 9), epsabs=0)[0]


@pytest.mark.parametrize(
    ("priors", "condition", "p"),
    [
        (TWO, "x + y > 8.4", sf(8.4 / math.sqrt(2))),
        (TWO, "x > 4 and not y > -3", sf(4) * sf(3)),
        (TWO, "x > 1 and x < 1.000001", stats.norm.pdf(1) * 1e-6),
        (TWO, "x > 4 or x + y / 1000 > 4", sf(4)),
        (TWO, "min(5 - x, 1e9 - exp(4 * y)) < 0", sf(5) + sf(math.log(1e9) / 4)),
        (TWO, "x + exp(4 * y) / 1e8 > 6", over_y(lambda y: sf(6 - math.exp(4 * y) / 1e8))),
        ({"x": dist.StudentT(df=3, loc=0, scale=1)}, "x > 500", stats.t.sf(500, 3)),
        ({"k": dist.Poisson(mean=3)}, "k >= 15", stats.poisson.sf(14, 3)),
        (dict.fromkeys("abcdefghij", UNIT), "+".join("abcdefghij") + "> 18", sf(18 / math.sqrt(10))),
    ],
)
def test_a_rare_event_is_answered(priors, condition, p):
    assert sb.Particle(priors).prob(condition) == roughly(p)


@pytest.mark.parametrize(
    ("condition", "p"),
    [
        ("0.8 * x + 0.6 * over > 5.3", sf(5.3)),
        ("x * x > 27", 2 * sf(math.sqrt(27))),
        ("over + exp(4 * x) / 1e8 > 6", over_y(lambda x: sf(6 - math.exp(4 * x) / 1e8))),
        ("x + exp(-4 * x) / 1e8 > 5.2", sf(5.2) + sf(optimize.brentq(lambda x: math.exp(4 * x) / 1e8 - x - 5.2, 3, 8))),
        ("x**3 - 20 * x > 56", sf(optimize.brentq(lambda x: x**3 - 20 * x - 56, 3, 8))),
    ],
    ids=["far along it", "both arms", "a lesser part is nearer", "an equal part is hidden", "beyond a hump"],
)
def test_a_rare_event_on_a_thin_curved_ridge_is_answered(condition, p):
    """Independent normals in disguise: `x`, and what `y` has over a parabola."""
    ridge = sb.Particle({"x": UNIT, "y": dist.Normal(mean="-0.9 * x**2", sd=0.13)})
    assert ridge.prob(condition.replace("over", "(y + 0.9 * x**2) / 0.13")) == roughly(p)


def test_a_near_certainty_is_right_in_its_complement():
    assert 1 - sb.Particle(TWO).prob("x < 5 and y < 5") == roughly(2 * sf(5))


def test_a_rare_event_after_censored_rows_an_improper_prior_or_a_first_move():
    lives = dist.Exponential(rate="x").observe([sb.above(2)] * 20 + [1, 2, 3])
    vague = sb.Particle({"x": dist.LogFlat()}, proposal={"x": dist.LogNormal(log_mean=-2, log_sd=2)})
    assert vague.update(lives).prob("x > 0.5") == roughly(stats.gamma.sf(0.5 * 46, 3))
    moved = sb.Particle({"x": UNIT}).predict(sb.RandomWalk(1)).update(dist.Normal(mean="x", sd=1).observe(0))
    assert moved.prob("x > 4.5") == roughly(sf(4.5, 0, math.sqrt(2 / 3)))


def test_a_marginal_is_right_in_its_tails():
    x, limits = sb.Particle(TWO).marginal("x"), np.array([-5, 0, -3.1, -3, 4])
    chances = x.cdf(limits)
    assert np.minimum(chances, 1 - chances) == roughly(sf(np.abs(limits)))
    assert sf(np.abs(x.interval(1 - 2e-7))) == roughly([1e-7, 1e-7])
    assert sb.Particle({"k": dist.Poisson(mean=3)}).marginal().pmf(14) == roughly(stats.poisson.pmf(14, 3))


def test_a_query_repeats_itself_and_leaves_the_filter_alone():
    belief, reading = sb.Particle(TWO), dist.Normal(mean="x", sd=0.01).observe(1)
    before = belief.update(reading).mean("x")
    assert belief.prob("x > 4") == belief.prob("x > 4")
    assert belief.update(reading).mean("x") == before


def test_ordinary_answers_come_from_the_cloud_alone(monkeypatch):
    monkeypatch.delattr(Search, "draws_within")
    belief = sb.Particle(TWO | {"flag": dist.Bernoulli(p=0.3)})
    assert belief.prob("x > 1.645") == roughly(0.05)
    assert sf(np.abs(belief.marginal("x").interval(0.9))) == roughly([0.05, 0.05])
    assert belief.marginal("flag").interval(0.9999) == (0, 1)
    assert belief.predictive(dist.Normal(mean="x", sd=3)).cdf(-15) == roughly(sf(15 / math.sqrt(10)))


def test_only_a_certainty_is_exactly_zero_or_one():
    states = dist.Categorical({"good": 0.5, "poor": 0.5, "gone": 0.0})
    belief = sb.Particle({"u": dist.Uniform(low=0, high=1), "r": dist.Gamma(shape=2, rate=1), "s": states})
    for never in "u > 1", "u * r <= 0", "s == 'gone'", "u == 0.5", "u + 1 / r < 0 or sin(r) > 2":
        assert (belief.prob(never), belief.prob(f"not ({never})")) == (0, 1)
    assert belief.predictive(dist.Poisson(mean="r")).cdf(-1) == 0
    assert 0 < belief.prob("r > 100") < 1e-12 and 1 - 1e-12 < belief.prob("r < 100") < 1


def test_a_rare_state_is_loud_and_so_is_whatever_it_could_explain():
    belief = sb.Particle({"flaw": dist.Bernoulli(p=1e-6), "x": dist.Normal(mean="100 * flaw", sd=1)})
    reading = belief.predictive(dist.Normal(mean="100 * flaw", sd=1))
    for ask in lambda: belief.prob("x > 6"), lambda: belief.marginal("flaw").pmf(1), lambda: reading.cdf(6):
        with pytest.warns(sb.AccuracyWarning, match="tail"):
            ask()


def test_a_tail_of_the_next_observation_is_answered_and_its_far_quantile_is_loud():
    reading = sb.Particle({"x": UNIT}).predictive(dist.Normal(mean="x", sd=0.2))
    assert reading.cdf(-5) == roughly(sf(5 / math.hypot(1, 0.2)))
    with pytest.warns(sb.AccuracyWarning, match="tail"):
        reading.quantile(1e-6)


def test_a_tail_down_a_funnel_is_not_taken_from_the_defensive_samples():
    lives = np.linspace(0.3, 1.3, 17).round(4)
    priors = {"life": dist.LogNormal(log_mean=0.7, log_sd=1), "k": dist.LogNormal(log_mean=0.7, log_sd=0.4)}
    u, v = np.meshgrid(np.linspace(-2, 5, 1401), np.linspace(-2.5, 2.5, 201))
    logs = sum(stats.weibull_min.logpdf(y, np.exp(v), scale=np.exp(u)) for y in lives)
    masses = np.exp(logs) * stats.norm.pdf(u, 0.7, 1) * stats.norm.pdf(v, 0.7, 0.4)
    for seed in 2, 3:
        final = sb.run(sb.Particle(priors, seed=seed), dist.Weibull(shape="k", scale="life").observe(lives)).final
        assert final.prob("log(life) > 0.5") == roughly(masses[u > 0.5].sum() / masses.sum())


@pytest.mark.parametrize(("rows", "step_sd"), [(4, 0.2), (60, 0.2), (60, 3)])
def test_moving_particles_answer_for_a_far_tail(rows, step_sd):
    reading, walk = dist.Normal(mean="x", sd=1).observe(np.cos(np.arange(rows))), sb.RandomWalk(step_sd)
    ours, exact = (sb.run(start({"x": UNIT}), reading, transition=walk).final for start in (sb.Particle, sb.prior))
    assert ours.prob(f"x < {exact.marginal().quantile(1e-8)}") == roughly(1e-8)
    assert exact.marginal().cdf(ours.marginal().quantile(1e-4)) == roughly(1e-4)
    sharp = dist.Normal(mean="x", sd=0.1)
    assert ours.predictive(sharp).cdf(exact.predictive(sharp).quantile(1e-6)) == roughly(1e-6)


def test_a_tail_that_only_a_jump_reaches():
    prior = dist.Gamma(shape=2, rate=1)
    later = sb.Particle({"x": dist.Uniform(low=0, high=1)}).predict(sb.Jump(0.01, prior))
    assert later.prob("x > 15") == roughly(0.01 * stats.gamma.sf(15, 2))


def test_what_was_asked_before_changes_no_answer():
    def walked(ask):
        belief = sb.Particle({"x": UNIT})
        for y in 0.3, -0.2, 0.5, 0.1:
            belief = belief.predict(sb.RandomWalk(0.5)).update(dist.Normal(mean="x", sd=1).observe(y))
            ask(belief.predict(sb.RandomWalk(0.1)))
        return belief.prob("x > 3")

    assert walked(lambda belief: belief.prob("x > 3")) == walked(lambda belief: None)


def test_moving_particles_are_right_or_loud_and_a_forecast_reaches_further():
    reading, walk = dist.Normal(mean="x", sd=1).observe([0.3, -0.2, 0.5]), sb.RandomWalk(1)
    ours, exact = (sb.run(start({"x": UNIT}), reading, transition=walk).final for start in (sb.Particle, sb.prior))
    for limit in 2, 2.5, 3, 4, 40:
        with contextlib.suppress(sb.AccuracyWarning):
            assert ours.prob(f"x > {limit}") == roughly(exact.prob(f"x > {limit}")) != 0
    ours, exact = ours.predict(walk, dt=9), exact.predict(walk, dt=9)
    counter = filter_of(ours).counter
    assert ours.prob("x > 11") == roughly(exact.prob("x > 11"))
    assert exact.marginal().cdf(ours.marginal().quantile(1e-3)) == roughly(1e-3)
    assert filter_of(ours).counter == counter


def test_the_error_of_a_long_tempered_update_covers_its_miss():
    """Censored readings leave a wide plateau, from which the particles lag on their way into one corner."""
    priors = {"m": dist.Normal(mean=0, sd=20), "s": dist.LogNormal(log_mean=0, log_sd=1.5)}
    observed = dist.Normal(mean="m", sd="s").observe([sb.above(2)] * 40 + [1.7, 1.8, 1.9, 1.95])
    m, u = np.meshgrid(np.linspace(1.5, 12, 500), np.linspace(-4, 2, 100))
    logs = 40 * stats.norm.logsf(2, m, np.exp(u)) + sum(
        stats.norm.logpdf(y, m, np.exp(u)) for y in (1.7, 1.8, 1.9, 1.95)
    )
    truth = math.log(np.sum(np.exp(logs) * stats.norm.pdf(m, 0, 20) * stats.norm.pdf(u, 0, 1.5)) * 10.5 / 499 * 6 / 99)
    for seed in range(2):
        belief = sb.Particle(priors, seed=seed).update(observed)
        assert abs(belief.log_evidence - truth) < 3.5 * belief.error < 0.1


@pytest.mark.parametrize(
    ("others", "advised"), [({}, True), (dict.fromkeys("abc", UNIT), False), ({"a": dist.Poisson(mean=1)}, False)]
)
def test_a_grid_is_advised_only_if_it_can_hold_the_unknowns(others, advised):
    for prior in dist.Flat(), dist.Uniform(low=0, high=1):
        with pytest.raises(sb.SeqbayesError) as caught:
            sb.Particle({"x": prior} | others).update(dist.Uniform(low=0, high="x").observe(5))
        assert ("Grid" in str(caught.value)) == advised


def test_a_tail_against_a_bound_gathers_what_each_earlier_jump_left_there():
    fresh, stay, rows, limit = stats.gamma(1.2), 0.95, 6, 3e-7
    jump, none = sb.Jump(1 - stay, dist.Gamma(shape=1.2, rate=1)), dist.Poisson(mean="x").observe([0] * rows)
    belief = sb.run(sb.Particle({"x": jump.to}), none, transition=jump).final
    chances = [1.0]  # of the empty counts so far, by the number of them since the last jump
    for row in range(rows):
        chances = [sum(chances) * (1 - stay) if row else 1.0, *(stay * each * bool(row) for each in chances)]
        chances = [each * ((1 + k) / (2 + k)) ** 1.2 for k, each in enumerate(chances)][: row + 1]
    truth = sum(each * fresh.cdf(limit * (2 + k)) for k, each in enumerate(chances)) / sum(chances)
    assert 1 / 1.5 < belief.prob(f"x < {limit}") / truth < 1.5


def test_a_median_that_few_particles_place_is_refined():
    """A sharp last reading leaves some 1,000 effective particles, whose own median is uncertain by 0.04 sd."""
    reading, move = dist.Normal(mean="x", sd=1).observe([0.3, -0.2, 3.2]), dist.Normal(mean="x / 2", sd=2.6)
    exact = sb.run(sb.prior({"x": UNIT}), reading, transition=move).final
    finals = [sb.run(sb.Particle({"x": UNIT}, seed=seed), reading, transition=move).final for seed in range(30)]
    assert np.median([final.ess for final in finals]) < 1200
    misses = np.array([final.marginal().quantile(0.5) - exact.mean() for final in finals]) / exact.sd()
    assert math.sqrt(np.mean(misses**2)) < 0.032


NARROW = {"x": dist.Normal(mean=0, sd=0.1)}
SHOCKED = 1e-5 + sf(5 / math.hypot(1, 0.1))


def test_a_predicted_tail_counts_a_region_that_no_particle_is_in():
    failure = sb.Particle({"x": UNIT}, seed=1).predictive(dist.Bernoulli(p="0.5 if x > 4.2 else 1e-7"))
    assert 1 - failure.pmf(0) == roughly(1e-7 + sf(4.2) / 2)


def test_a_reported_tail_counts_it_too():
    scenario = {
        "prior": {"x": "Normal(mean=0, sd=1)"},
        "update": [{"value": "y", "dist": "Normal(mean=x, sd=1000)"}],
        "report": {"p": "prob(Normal(mean=30 * max(x - 4.5, 0), sd=1) > 5.5)"},
        "belief": {"kind": "particle"},
    }
    table = sb.Scenario.from_dict(scenario).run([{"y": 0}, {"y": 0}], latest=True).table
    assert table["p"][0] == roughly(sf(5.5) + over_y(lambda y: sf(4.5 + (5.5 - y) / 30)))


def test_a_predicted_tail_counts_a_count_that_no_particle_has():
    belief = sb.Particle({"k": dist.Poisson(mean=1e-5)} | NARROW)
    assert belief.predictive(dist.Normal(mean="x - 20 * k", sd=1)).cdf(-5) == roughly(SHOCKED)


@pytest.mark.parametrize("readings", [[], [0]])
def test_a_predicted_tail_counts_a_jump_that_no_particle_took(readings):
    belief = sb.Particle(NARROW).update(dist.Normal(mean="x", sd=1000).observe(readings))
    belief = belief.predict(sb.Jump(1e-5, dist.Normal(mean=-20, sd=1)))
    assert belief.predictive(dist.Normal(mean="x", sd=1)).cdf(-5) == roughly(SHOCKED)


def test_a_predicted_tail_that_the_noise_makes_needs_no_search(monkeypatch):
    monkeypatch.delattr(Search, "draws_within")
    assert sb.Particle(NARROW).predictive(dist.Normal(mean="x", sd=2)).cdf(-10) == roughly(sf(10 / math.hypot(2, 0.1)))


def test_a_rare_state_of_the_only_unknown_is_right_or_loud():
    belief = sb.Particle({"x": dist.Categorical({"good": 0.9, "bad": 0.1})})
    later = belief.update(dist.Normal(mean="4 if x == 'bad' else 0", sd=1).observe(0.0))
    with warnings.catch_warnings(record=True, action="always") as caught:
        chance = later.prob("x == 'bad'")
    assert caught or chance == approx(1 / (1 + 9 * math.exp(8)), rel=0.33)
