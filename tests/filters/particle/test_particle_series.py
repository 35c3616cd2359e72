"""Whole series go through batches and a compiled tape. They must equal the plain loop."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.filters.particle.bootstrap import compiled
from seqbayes.filters.particle.bootstrap import filter as bootstrap
from seqbayes.filters.particle.drawing import Stream
from seqbayes.kernels import elementary
from seqbayes.kernels.splitting import Shares, split

pytestmark = pytest.mark.filterwarnings("ignore::seqbayes.AccuracyWarning")

ROWS = 30
WAVE = np.cos(np.arange(ROWS) ** 2)
GAPPY = np.where(np.arange(ROWS) % 4 == 1, np.nan, WAVE)
TIMES = np.cumsum(np.resize([1, 0.5, 0, 2, 0, 0, 1], ROWS))
LEVEL = {"x": dist.Normal(mean=0, sd=1)}
PAIR = {**LEVEL, "v": dist.Normal(mean=0, sd=0.5)}
READING = dist.Normal(mean="x", sd=1)
WALK = sb.RandomWalk(0.3)
BOUNDS = [[y, sb.below(y), sb.above(y), sb.between(y, y + 1)][i % 4] for i, y in enumerate(WAVE)]
COUNTS = np.arange(ROWS) % 3

TRACED = {
    "volatility": (LEVEL, [dist.Normal(mean=0, sd="exp(x / 2)").observe(WAVE)], dist.Normal(mean="0.9 * x", sd=0.3)),
    "heavy tails": (LEVEL, [dist.StudentT(df=4, loc="x", scale=0.5).observe(WAVE)], WALK),
    "counts": (LEVEL, [dist.Poisson(mean="exp(x) * km").observe(COUNTS, km=2 + WAVE)], WALK),
    "a domain's edge": (LEVEL, [dist.Poisson(mean="x + 1").observe(COUNTS)], WALK),
    "passes": (LEVEL, [dist.Binomial(n=2, p="logistic(x)").observe(COUNTS)], WALK),
    "links": (LEVEL, [dist.Binomial(n=2, p="0.1 + 0.9 * normal_cdf(x) ** 2").observe(COUNTS)], WALK),
    "scores": (LEVEL, [dist.Normal(mean="probit(logistic(x)) + (x in [1, 2])", sd=1).observe(WAVE)], WALK),
    "shapes": (PAIR, [dist.Gamma(shape="exp(v)", rate="sqrt(1 + x**2)").observe(2 + WAVE)], {"x": WALK}),
    "scatter": (PAIR, [dist.NegativeBinomial(mean="10**(x / 3)", shape="2 + abs(v)").observe(COUNTS)], {"x": WALK}),
    "lives": (LEVEL, [dist.Weibull(shape=2, scale="3 + sin(x) * cos(x)").observe(2 + WAVE)], WALK),
    "branches": (
        PAIR,
        [
            dist.Normal(mean="max(x, v) if x > 0 and not v >= 1 or x == v else min(x, -v)", sd=1, noise=0.5).observe(
                WAVE
            )
        ],
        {"x": WALK, "v": dist.Uniform(low="v - 0.2", high="v + 0.2")},
    ),
    "by quantiles": (LEVEL, [READING.observe(WAVE)], dist.Gumbel(loc="0.8 * x", scale=0.3)),
    "swap": (PAIR, [READING.observe(WAVE)], {"x": dist.Normal(mean="v", sd=0), "v": dist.Normal(mean="x", sd=0.5)}),
    "two sensors": (
        PAIR,
        [READING.observe(WAVE), dist.Normal(mean="v", sd=0.7).observe(GAPPY)],
        sb.Linear([[1, 0.2], [0, 0.9]], [[0.2, 0.05], [0.05, 0.1]]),
    ),
}
OTHERS = {
    "blanks": (LEVEL, [READING.observe(GAPPY)], WALK),
    "bounds": (LEVEL, [READING.observe(BOUNDS)], WALK),
    "an outlier": (LEVEL, [READING.observe(GAPPY), READING.observe(WAVE + 30 * (np.arange(ROWS) == 15))], WALK),
    "sharp": (LEVEL, [dist.Normal(mean="x", sd=0.05).observe(GAPPY)], sb.RandomWalk(1)),
    "jumps": (LEVEL, [READING.observe(WAVE)], sb.Jump(0.2, dist.Gumbel(loc=0, scale=1))),
    "a sampler": (LEVEL, [READING.observe(WAVE)], dist.StudentT(df=5, loc="x", scale=0.3)),
    "still": (PAIR, [dist.Normal(mean="x", sd="exp(v)").observe(GAPPY), READING.observe(BOUNDS)], None),
    "a shift": (LEVEL, [READING.observe(WAVE + 3 * (np.arange(ROWS) > 10))], WALK),
    "a lasting surprise": (LEVEL, [dist.StudentT(df=3, loc="x", scale=1).observe(WAVE + 8 * (TIMES > 17))], WALK),
    "a far mode": (LEVEL, [dist.StudentT(df=2, loc="x", scale=1).observe(GAPPY + 12)], None),
    "states": ({**LEVEL, "v": dist.Bernoulli(p=0.5)}, [dist.Normal(mean="x + v", sd=0.5).observe(GAPPY)], None),
}
GROWING = "jumps", "a shift", "sharp", "a lasting surprise"  # only a cloud of the default size or more does


@pytest.fixture(autouse=True)
def always_compiled(monkeypatch):
    monkeypatch.setattr(bootstrap, "ROW_SECONDS", 1e9)


def looped(belief, observed, transition, gaps):
    for row, gap in enumerate(gaps):
        belief = belief.predict(transition, gap) if transition else belief
        belief = belief.update([each.take(slice(row, row + 1)) for each in observed])
        yield belief


@pytest.mark.parametrize("times", [None, TIMES], ids=["regular", "tied"])
@pytest.mark.parametrize(
    ("case", "n"), [*((case, 701) for case in TRACED | OTHERS), *((case, 4000) for case in GROWING)]
)
def test_a_series_equals_the_loop(case, n, times):
    priors, observed, transition = (TRACED | OTHERS)[case]
    prior = sb.Particle(priors, n=n, seed=5)
    timeline = sb.run(prior, observed, transition=transition, times=times)
    gaps = np.ones(ROWS) if times is None else np.diff(times, prepend=times[0])
    beliefs = list(looped(prior, observed, transition, gaps))
    expected = [(belief.mean("x"), belief.sd("x"), belief.log_evidence, belief.error) for belief in beliefs]
    assert_allclose(timeline.table.select("x_mean", "x_sd", "log_evidence", "error"), expected, rtol=1e-9, atol=1e-12)
    assert timeline.table["warning"].to_list() == [belief.warning for belief in beliefs]
    restored, surprise = pickle.loads(pickle.dumps(timeline.final)), READING.observe(4)
    assert_allclose(restored.update(surprise).mean("x"), beliefs[-1].update(surprise).mean("x"), rtol=1e-9)


@pytest.mark.parametrize("rows", [27, 30])
def test_a_near_tail_is_refined_from_the_last_few_rows_as_in_the_loop(rows, monkeypatch):
    observed, prior = READING.observe(WAVE[:rows]), sb.Particle(LEVEL)
    limit = sb.run(sb.prior(LEVEL), observed, transition=WALK).final.marginal().quantile(3e-3)
    *_, stepped = looped(prior, [observed], WALK, np.r_[0, np.ones(rows - 1)])
    scanned = sb.run(prior, observed, transition=WALK, times=np.arange(rows)).final
    monkeypatch.setattr(bootstrap, "QUICK_QUERY_REPLAYS", ())
    monkeypatch.setattr(bootstrap, "QUERY_REPLAYS", ())
    chances = [each.prob(f"x < {limit}") for each in (stepped, scanned, sb.loads(sb.dumps(scanned)))]
    assert_allclose(chances, chances[0], rtol=1e-9)
    assert_allclose(chances[0], 3e-3, rtol=0.3)


def test_splitting_keeps_the_weight_of_a_tail_and_is_the_same_compiled():
    rows = 3 * np.random.default_rng(0).standard_normal((2, 20_000))
    log_weights = special.log_softmax(-4 / 9 * np.square(rows).sum(0))
    given = rows, log_weights, 4000, 0.3, Shares(0.3, 8, 1e-300, 0.05, 2)
    (parents, logs), (same, same_logs) = split.plain(*given), split.compiled(*given)
    assert np.array_equal(parents, same)
    assert_allclose(logs, same_logs)
    assert_allclose(special.softmax(logs)[rows[0, parents] > 3].sum(), stats.norm.sf(3), rtol=0.3)


@pytest.mark.parametrize("case", TRACED)
def test_models_in_the_expression_language_stay_in_the_kernel(case, monkeypatch):
    priors, observed, transition = TRACED[case]
    plain_passes, plainly = [], compiled.CompiledScan._plainly
    monkeypatch.setattr(compiled.CompiledScan, "_plainly", lambda *given: plain_passes.append(1) or plainly(*given))
    sb.run(sb.Particle(priors), observed, transition=transition)
    assert len(plain_passes) <= 1


def test_the_result_is_the_same_on_any_number_of_threads(monkeypatch):
    priors, observed, transition = TRACED["volatility"]
    monkeypatch.setattr(compiled, "BLOCKS_PER_THREAD", 1)
    tables = []
    for threads in 1, 2, 5:
        monkeypatch.setattr(compiled, "thread_count", lambda threads=threads: threads)
        tables.append(sb.run(sb.Particle(priors, n=5000), observed, transition=transition).table)
    assert tables[0].equals(tables[1])
    assert tables[0].equals(tables[2])


def test_a_nan_in_the_kernel_is_an_error_on_its_own_row():
    observed = dist.Normal(mean="sqrt(x + room)", sd=1).observe(WAVE, room=np.where(np.arange(ROWS) == 20, -50, 50))
    with pytest.raises(sb.ModelError, match="not a number") as caught:
        sb.run(sb.Particle(LEVEL), observed, transition=WALK)
    assert caught.value.row == 20


def test_counter_based_numbers_have_their_distributions_and_are_independent():
    stream = Stream(key=1, counter=0, size=2**17)
    first, second = stream.normal(), stream.normal()
    assert stats.kstest(first, "norm").pvalue > 0.01
    assert stats.kstest(stream.uniform(), "uniform").pvalue > 0.01
    pairs = first.reshape(-1, 2, 256).swapaxes(0, 1).reshape(2, -1)
    for a, b in (first, second), (first[1:], first[:-1]), pairs, pairs**2:
        assert abs(np.corrcoef(a, b)[0, 1]) < 4 / math.sqrt(len(a))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("exp_series", [*np.linspace(-700, 700, 999), 0, -1e4, 1e4, -math.inf, math.inf, math.nan]),
        ("log_series", [*np.geomspace(1e-300, 1e300, 999), 1, 1 + 1e-12, 0, -1, math.inf, math.nan]),
        ("log1p", [*np.geomspace(1e-30, 1e30, 999), -0.5, -1e-20, -1, -2, math.inf, math.nan]),
    ],
)
def test_the_vector_functions_match_numpy(name, values):
    with np.errstate(all="ignore"):
        found = [getattr(elementary, name)(value) for value in np.array(values)]
        assert_allclose(found, getattr(np, name.removesuffix("_series"))(values), rtol=1e-15)
