"""What the protocol promises to code that is built on it: typed refusals, warnings as values, and batches that nest."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest
from pytest import approx
from scipy import special, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.beliefs.belief import filter_of
from seqbayes.dist.base import Observed
from seqbayes.errors import UndefinedWarning
from seqbayes.expr import parse
from seqbayes.filters import planner
from seqbayes.filters.planner import Planner
from seqbayes.filters.protocol import Declined, Reason
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Likelihood, shape_of
from seqbayes.transitions import Move

NORMAL = {"x": dist.Normal(mean=0, sd=2)}
READING, HEAVY = dist.Normal(mean="x", sd=1), dist.StudentT(df=4, loc="x", scale=1)
WALK, BOUND = (Move.read(each, ("x",)) for each in (sb.RandomWalk(1), sb.UpperBound()))


@pytest.mark.parametrize(
    ("belief", "step", "reason", "successor"),
    [
        (lambda: sb.Gaussian(0, 1), HEAVY.observe(1), Reason.NO_CLOSED_FORM, "still-grid"),
        (lambda: sb.Gamma(2, 1), WALK, Reason.NO_CLOSED_FORM, "moving-grid"),
        (lambda: sb.Grid(NORMAL), WALK, Reason.MOVES, "moving-grid"),
        (lambda: sb.Grid({"x": dist.Beta(a=2, b=2)}), BOUND, Reason.BOUND, "still-grid"),
        (lambda: sb.Grid(NORMAL).predict(sb.RandomWalk(1)), BOUND, Reason.BOUND, "still-grid"),
        (lambda: sb.Particle(NORMAL).update(READING.observe(1)), WALK, Reason.MOVES, "moving-particles"),
    ],
)
def test_a_filter_declines_with_a_reason_and_the_planner_hands_over(belief, step, reason, successor):
    current = filter_of(belief())
    with pytest.raises(Declined) as declined:
        current.after(step)
    assert (declined.value.reason, planner.advance(current, step).form) == (reason, successor)


@pytest.mark.parametrize("reason", Reason)
def test_whatever_its_reason_a_filter_with_no_nearer_successor_hands_over_to_a_grid(reason, monkeypatch):
    def decline(self, move):
        raise Declined(reason)

    current = filter_of(sb.Gaussian(0, 2))
    monkeypatch.setattr(type(current), "predict", decline)
    later = planner.advance(current, WALK)
    assert (later.kind, later.summary()["x_sd"]) == ("grid", approx(5**0.5, rel=1e-4))


@pytest.mark.parametrize(
    ("asked", "moves", "model", "kind", "remark"),
    [
        ("auto", (WALK,), READING, "gaussian", None),
        ("auto", (WALK,), HEAVY, "gaussian", "does not hold for 2 from StudentT"),
        ("grid", (), READING, "grid", "Nothing moves"),
        ("particle", (WALK,), READING, "particle", "moves (x)"),
    ],
)
def test_the_planner_explains_itself_from_the_whole_model(asked, moves, model, kind, remark):
    steps = Steps(2, tuple(attrs.evolve(move, dt=np.array([0.0, 1])) for move in moves), (model.observe([None, 2]),))
    plan = Planner(NORMAL, steps, asked)
    assert (plan.choice[0], plan.start().kind) == (kind, kind)
    assert [remark in each for each in plan.remarks()] == [True] * bool(remark)


def test_a_filter_gives_its_warnings_with_its_answers_and_raises_none():
    improper, wide = filter_of(sb.Grid({"x": dist.Flat()})), filter_of(sb.Grid(NORMAL))
    assert [type(each) for each in improper.prob(parse("x > 0")).warnings] == [UndefinedWarning]
    next_count = wide.predictive(dist.Poisson(mean="x"))
    assert ["outside its domain" in str(each) for each in next_count.take_warnings()] == [True]
    assert next_count.take_warnings() == []


def test_rows_on_different_threads_keep_their_own_warnings(scenario):
    text = """
    [prior]
    x = "Normal(mean=%s, sd=1)"
    [[update]]
    value = "y"
    dist = "StudentT(df=4, loc=x, scale=1)"
    [report]
    count = "mean(Poisson(mean=x))"
    """
    jobs = [(scenario(text % centre), [{"y": centre}] * 8) for centre in (0, 50, 0, 50)]
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(4) as pool:
        filters = list(warnings.filters)
        tables = list(pool.map(lambda job: job[0].run(job[1]).table, jobs))
        assert warnings.filters == filters
    assert [table["warning"].count() for table in tables] == [8, 0, 8, 0]


@attrs.frozen(eq=False)
class Evidence(Likelihood):
    """The likelihood of some parameters: a batch with an exact filter for each of their values."""

    priors: dict
    transitions: dict
    observed: Observed

    def check(self, unknowns):
        return

    def log_rows(self, at):
        shape, rows = shape_of(at), len(self.observed)
        theta = {name: np.broadcast_to(values, shape).ravel() for name, values in at.items()}
        count, by_row = np.prod(shape), {name: np.repeat(values, rows) for name, values in theta.items()}
        seen = attrs.evolve(self.observed.take(np.tile(np.arange(rows), count)), covariates=by_row)
        steps = Steps(rows * count, (Move(self.transitions, np.ones(rows * count), by_row),), (seen,))
        final, taken = Planner(self.priors).batch(theta, count).scan(steps, np.arange(count + 1) * rows, latest=True)
        return np.where(taken == rows, final.summaries()["log_evidence"], -np.inf).reshape(1, *shape)


@pytest.mark.parametrize(("outer", "tolerance"), [(sb.Grid, 1e-4), (sb.Particle, 0.1)])
def test_a_batch_of_exact_filters_is_one_more_likelihood_to_a_grid_or_particles(outer, tolerance):
    y, steps = np.array([0.3, 1.9, 1.2, 3.5, 2.8, 4.4]), np.arange(1, 7)
    evidence = Evidence(NORMAL, {"x": sb.RandomWalk("drift")}, READING.observe(y))
    posterior = outer({"drift": dist.LogNormal(log_mean=0, log_sd=0.5)}).update(evidence)

    scores = np.linspace(-8, 8, 401)
    covariances = (4 + np.exp(z) * np.minimum.outer(steps, steps) + np.eye(6) for z in scores)
    logs = stats.norm.logpdf(scores) + [stats.multivariate_normal(cov=cov).logpdf(y) for cov in covariances]
    assert posterior.log_evidence == approx(special.logsumexp(logs) + np.log(0.04), abs=tolerance)
    assert posterior.mean() == approx(special.softmax(logs) @ np.exp(scores / 2), abs=tolerance)


def test_a_users_subclass_lasts_as_long_as_its_kind():
    class Defects(sb.Beta):
        pass

    part = dist.Bernoulli(p="x").observe([1, 0])
    later = Defects(1, 1).update(part), sb.run(Defects(1, 1), part).final, Defects(1, 1).update(READING.observe(1))
    assert list(map(type, later)) == [Defects, Defects, sb.Grid]


def test_a_correlation_passes_on_why_its_sds_are_undefined():
    with pytest.warns(UndefinedWarning) as caught:
        sb.prior({"mu": dist.Flat(), "sigma": dist.LogFlat()}).corr("mu", "sigma")
    assert "still improper" in str(caught[0].message)
