import math
import pickle

import attrs
import numpy as np
import pytest
from pytest import approx
from scipy import special, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.beliefs.belief import filter_of
from seqbayes.filters.particle import thresholds
from seqbayes.filters.particle.cloud import Cloud, Genealogy, Layout

STANDARD = {"x": dist.Normal(mean=0, sd=1)}
READING = dist.Normal(mean="x", sd=1)
WAVE = np.cos(np.arange(25))


def kalman(y, prior_sd, step_sd, noise_sd=1):
    mean, variance, log_evidence = 0.0, prior_sd**2, 0.0
    for value in y:
        variance += step_sd**2
        total = variance + noise_sd**2
        log_evidence -= ((value - mean) ** 2 / total + math.log(2 * math.pi * total)) / 2
        mean, variance = mean + variance / total * (value - mean), variance * noise_sd**2 / total
    return log_evidence, mean, math.sqrt(variance)


@pytest.mark.parametrize(("prior_sd", "step_sd"), [(1, 0.3), (1e5, 0.1), (1, 30)])
def test_a_walk_agrees_with_kalman_even_from_a_vague_prior_or_in_long_steps(prior_sd, step_sd):
    prior = sb.Particle({"x": dist.Normal(mean=0, sd=prior_sd)})
    timeline = sb.run(prior, READING.observe(WAVE), transition=sb.RandomWalk(step_sd))
    log_evidence, mean, sd = kalman(WAVE, prior_sd, step_sd)
    assert timeline.table["warning"].null_count() == len(WAVE)
    assert timeline.final.log_evidence == approx(log_evidence, abs=4 * timeline.final.error)
    assert (timeline.final.mean(), timeline.final.sd()) == approx((mean, sd), abs=0.12 * sd)


@pytest.mark.filterwarnings("ignore:.*estimates are rough")  # with so few particles, some rows are
@pytest.mark.parametrize("step_sd", [0.05, 1])
def test_one_run_knows_its_own_error(step_sd):
    rng = np.random.default_rng(2)
    y = rng.normal(0, step_sd, 80).cumsum() + rng.normal(size=80)
    priors = [sb.Particle(STANDARD, n=500, seed=seed) for seed in range(20)]
    tables = [sb.run(prior, READING.observe(y), transition=sb.RandomWalk(step_sd)).table for prior in priors]
    actual = math.sqrt(np.mean([(table["log_evidence"][-1] - kalman(y, 1, step_sd)[0]) ** 2 for table in tables]))
    assert 0.5 < np.mean([table["error"][-1] for table in tables]) / actual < 2


def test_a_collapse_is_announced_once_and_stays():
    belief, walk = sb.Particle(STANDARD), sb.RandomWalk(0.3)
    for y in WAVE[:5]:
        belief = belief.predict(walk).update(READING.observe(y))
    with pytest.warns(sb.AccuracyWarning, match="collapsed.*outlier"):
        belief = belief.predict(walk).update(READING.observe(40))
    assert belief.ess < 100
    for y in WAVE:
        belief = belief.predict(walk).update(READING.observe(y))
    assert "collapsed" in belief.warning


@pytest.mark.filterwarnings("ignore::seqbayes.AccuracyWarning")
def test_a_still_unknown_that_wears_down_beside_a_moving_one_is_named():
    rng = np.random.default_rng(3)
    y = rng.normal(0, 0.5, 400).cumsum() + rng.normal(size=400)
    prior = sb.Particle({**STANDARD, "s": dist.LogNormal(log_mean=0, log_sd=0.3)}, n=3000)
    seen = dist.StudentT(df=50, loc="x", scale="s").observe(y)  # normal readings would leave only s on the particles
    alarms = sb.run(prior, seen, transition={"x": sb.RandomWalk(0.5)}).table["warning"]
    assert alarms[10] is None
    assert "draws of s" in alarms.drop_nulls()[0]
    assert alarms[-1] is not None


def test_a_cloud_grows_through_a_hard_stretch_and_then_shrinks():
    y = np.r_[WAVE, 2.5 + WAVE, 2.5 + WAVE]
    belief, walk, sizes = sb.Particle(STANDARD), sb.RandomWalk(0.2), []
    for count, value in enumerate(y, 1):
        belief = belief.predict(walk).update(READING.observe(value))
        _, mean, sd = kalman(y[:count], 1, 0.2)
        assert (belief.mean(), belief.sd()) == approx((mean, sd), abs=0.15 * sd)
        sizes.append(len(filter_of(belief).cloud))
    assert sizes[-1] < 0.6 * max(sizes)


def test_an_outlier_beyond_every_particle_is_mended_by_a_replay():
    y = np.r_[WAVE, 8, 0]
    table = sb.run(sb.Particle(STANDARD), READING.observe(y), transition=sb.RandomWalk(0.3)).table
    for rows in len(y) - 1, len(y):
        log_evidence, mean, sd = kalman(y[:rows], 1, 0.3)
        assert table.select("x_mean", "x_sd").row(rows - 1) == approx((mean, sd), abs=0.12 * sd)
        assert table["log_evidence"][rows - 1] == approx(log_evidence, abs=4 * table["error"][rows - 1])


@pytest.mark.filterwarnings("ignore::seqbayes.AccuracyWarning")
def test_a_shift_that_leaves_the_weights_even_is_right_or_loud():
    y, x = np.r_[WAVE[:12], 18 + WAVE[:16]], np.linspace(-10, 30, 801)
    observed = dist.StudentT(df=4, loc="x", scale=1).observe(y)
    table = sb.run(sb.Particle(STANDARD), observed, transition=sb.RandomWalk(0.3)).table
    masses, step = stats.norm.pdf(x), stats.norm.pdf(x[:, None], x, 0.3)
    for value, (mean, sd, warning) in zip(y, table.select("x_mean", "x_sd", "warning").rows(), strict=True):
        masses = step @ masses * stats.t.pdf(value, 4, x)
        masses /= masses.sum()
        true_sd = math.sqrt(masses @ (x - masses @ x) ** 2)
        assert warning or (mean, sd) == approx((masses @ x, true_sd), abs=0.15 * true_sd)
    assert masses @ x > 17 and table["warning"][:14].null_count() == 14


@pytest.mark.filterwarnings("ignore::seqbayes.AccuracyWarning")
def test_the_units_of_a_second_sensor_do_not_hide_a_shift():
    def followed(unit):
        y = np.r_[WAVE[:12], 18 + WAVE[:2]]
        observed = [dist.StudentT(df=df, loc=f"{k} * x", scale=k).observe(k * y) for df, k in ((4, 1), (5, unit))]
        return sb.run(sb.Particle(STANDARD), observed, transition=sb.RandomWalk(0.3)).final

    assert followed(2.0**-40).sd() == approx(followed(1).sd(), rel=1e-6)


def test_a_conflict_with_the_prior_is_followed_from_the_start():
    """The scatter explains the first readings, while a mode in which the level does so grows unseen."""
    y, sigma = [31.1, 30.3, 27.9], np.geomspace(0.1, 40, 600)
    priors = {"s": dist.LogNormal(log_mean=0.14, log_sd=0.5), "x": dist.Normal(mean=0, sd=4.4)}
    final = sb.run(
        sb.Particle(priors), dist.Normal(mean="x", sd="s").observe(y), transition={"x": sb.RandomWalk(1)}
    ).final
    logs, means, sds = np.transpose([kalman(y, 4.4, 1, each) for each in sigma])
    weights = special.softmax(logs + stats.norm.logpdf(np.log(sigma), 0.14, 0.5))
    sd = math.sqrt(weights @ (sds**2 + (means - weights @ means) ** 2))
    assert (final.mean("x"), final.sd("x")) == approx((weights @ means, sd), abs=0.1 * sd)


def test_the_trail_is_saved_and_stays_short(monkeypatch):
    monkeypatch.setattr(thresholds, "MOST_STEPS", 150)
    final = sb.run(sb.Particle(STANDARD), READING.observe(np.resize(WAVE, 200)), transition=sb.RandomWalk(0.3)).final
    assert 0 < len(filter_of(final).trail.entries) < 100
    assert sb.loads(sb.dumps(final)).prob("x > 3") == final.prob("x > 3")
    for _ in range(thresholds.MOST_STEPS):
        final = final.predict(sb.RandomWalk(0.3))
    assert not filter_of(final).trail


def test_steps_with_no_form_as_text_do_not_stop_a_save():
    class Drift(sb.transitions.Transition):
        def as_distribution(self, name):
            return dist.Normal(mean=name, sd=0.3)

    start = sb.run(sb.Particle(STANDARD), READING.observe(WAVE[:3]), transition=sb.RandomWalk(0.3)).final
    for belief in start.predict(Drift()).update(READING.observe(0)), start.update(sb.LogLikelihood(lambda x: -x * x)):
        assert sb.loads(sb.dumps(belief)).mean() == belief.mean()


def test_the_sd_under_rare_jumps():
    y, x = 1 + WAVE, np.linspace(-25, 25, 2001)
    fresh = stats.norm.pdf(x, 0, 5) * (x[1] - x[0])
    prior = dist.Normal(mean=0, sd=5)
    table = sb.run(sb.Particle({"x": prior}), READING.observe(y), transition=sb.Jump(0.01, prior)).table
    masses = fresh
    for value, found in zip(y, table["x_sd"], strict=True):
        masses = (0.99 * masses + 0.01 * fresh) * stats.norm.pdf(value, x)
        masses /= masses.sum()
        assert found == approx(math.sqrt(masses @ (x - masses @ x) ** 2), rel=0.06)


def test_copies_that_no_move_has_parted_stay_one_family():
    """As after a `Jump`: old families are large and varied, but each value is held four times."""
    values, layout = np.random.default_rng(0).normal(size=4000), Layout.of(STANDARD)
    copied = attrs.evolve(Cloud.of(values[None].repeat(4, 1)), genealogy=Genealogy(np.arange(16_000) // 80))
    renewed = copied.tilted(-5 * copied.rows[0] ** 2).assessed(layout)
    assert renewed.genealogy.renewals == 1
    weights = special.softmax(-5 * values**2)
    pulls = weights * (values - weights @ values) / math.sqrt(np.cov(values, aweights=weights))
    assert renewed.assessed(layout).genealogy.independent == approx(1 / (pulls @ pulls), rel=0.05)


def test_a_cloud_returns_to_its_size_after_a_replay():
    y = np.r_[WAVE[:10], 7, np.resize(WAVE, 40)]
    assert (
        len(filter_of(sb.run(sb.Particle(STANDARD), READING.observe(y), transition=sb.RandomWalk(0.5)).final).cloud)
        == 4000
    )


def test_linear_moves_the_whole_state():
    matrix, cov = np.array([[1, 2], [0, 0.5]]), np.array([[1, 0.6], [0.6, 0.5]])
    belief = sb.Particle({"a": dist.Normal(mean=1, sd=1), "b": dist.Normal(mean=2, sd=1)}, n=20_000)
    belief = belief.predict(sb.Linear(matrix, cov)).predict(sb.Linear(matrix, cov))
    exact = matrix @ (matrix @ matrix.T + cov) @ matrix.T + cov
    assert (belief.mean("a"), belief.mean("b")) == approx((7, 0.5), abs=0.1)
    assert (belief.sd("a") ** 2, belief.sd("b") ** 2) == approx(np.diag(exact), rel=0.04)
    assert belief.corr("a", "b") == approx(exact[0, 1] / math.sqrt(exact[0, 0] * exact[1, 1]), abs=0.02)


def test_every_transition_reads_the_old_state():
    belief = sb.Particle({"a": dist.Normal(mean=1, sd=1), "b": dist.Normal(mean=5, sd=1)})
    swapped = belief.predict({"a": dist.Normal(mean="b", sd=0), "b": dist.Normal(mean="a", sd=0)})
    assert (swapped.mean("a"), swapped.mean("b")) == (belief.mean("b"), belief.mean("a"))


def test_jumps_over_a_gap():
    belief = sb.Particle({"x": dist.Uniform(low=-1, high=0)}, n=20_000)
    jumped = belief.predict(sb.Jump(0.1, dist.Gamma(shape=3, rate=1)), dt=2.5)
    assert jumped.prob("x < 0") == approx(0.9**2.5, abs=0.012)
    assert jumped.prob("x > 3") == approx((1 - 0.9**2.5) * stats.gamma.sf(3, 3), abs=0.01)


def test_a_chain_agrees_with_the_forward_algorithm():
    moves, means = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([0, 2])
    markov = sb.Markov({"calm": {"calm": 0.9, "wild": 0.1}, "wild": {"calm": 0.3, "wild": 0.7}})
    prior = sb.Particle({"mood": dist.Categorical({"calm": 0.5, "wild": 0.5}), **STANDARD})
    model = dist.Normal(mean="2 if mood == 'wild' else 0", sd=1)
    table = sb.run(prior, model.observe(1 + WAVE[:8]), transition={"mood": markov}).table
    joint = np.array([0.5, 0.5])
    for y in 1 + WAVE[:8]:
        joint = joint @ moves * stats.norm.pdf(y, means)
    assert table["mood_wild"][-1] == approx(joint[1] / joint.sum(), abs=0.04)
    assert table["log_evidence"][-1] == approx(math.log(joint.sum()), abs=0.1)


def test_a_rate_of_decay_may_be_an_unknown():
    prior = sb.Particle({"state": dist.Categorical({"good": 1, "poor": 0}), "r": dist.Exponential(rate=1)})
    later = prior.predict({"state": sb.Markov(rates={"good": {"poor": "r"}})}, dt=3)
    assert later.prob("state == 'good'") == approx(1 / 4, abs=0.03)


def test_a_particle_that_the_data_ruled_out_raises_no_error():
    belief = sb.Particle({"x": dist.Normal(mean=2, sd=1)}).update(dist.Poisson(mean="x").observe(2))
    assert belief.predict(dist.Normal(mean="x", sd="sqrt(x)")).mean() == approx(belief.mean(), abs=0.1)


def test_memory_does_not_grow_with_the_steps():
    start = sb.Particle(STANDARD, n=200)
    short, long = (sb.run(start, READING.observe(np.zeros(n)), transition=sb.RandomWalk(0.3)).final for n in (5, 300))
    assert len(pickle.dumps(long)) < 1.05 * len(pickle.dumps(short))


@pytest.mark.parametrize(
    ("prior", "transition", "message"),
    [
        (dist.Beta(a=1, b=1), sb.UpperBound(), "Grid"),
        (dist.Beta(a=1, b=1), sb.Forget(0.9, dist.Beta(a=1, b=1)), "closed form"),
        (dist.Beta(a=1, b=1), sb.Markov({0: {0: 1}}), "Categorical"),
        (dist.Poisson(mean=3), sb.RandomWalk(1), "discrete"),
        (dist.Bernoulli(p=0.5), dist.Poisson(mean=3), "not one of its states"),
        (dist.Normal(mean=0, sd=1), dist.Normal(mean=0, sd="x"), "domain"),
        (dist.Normal(mean=0, sd=1), dist.LogNormal(log_mean="1000 + x", log_sd=1), "infinity"),
    ],
)
def test_a_move_that_cannot_be_made_says_why(prior, transition, message):
    with pytest.raises(sb.ModelError, match=message):
        sb.Particle({"x": prior}).predict(transition)
