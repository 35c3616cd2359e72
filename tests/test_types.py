"""A type checker can follow a user's program from one call to the next."""

import subprocess
import sys
from pathlib import Path

import seqbayes as sb

PROGRAM = """
from typing import Any, assert_type

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from numpy.typing import NDArray

import seqbayes as sb
from seqbayes import dist

toss = dist.Bernoulli(p="x")
coin = sb.Beta(1, 1)
for heads in (1, 0, 1):
    coin = coin.predict(sb.Forget(0.9, dist.Beta(a=1, b=1))).update(toss.observe(heads))
assert_type(coin.a, float)
assert_type(sb.Categorical({"wet": 0.5, "dry": 0.5}).update({"wet": 1, "dry": 0.2}).probabilities["wet"], float)

reading = dist.Normal(mean="x", sd=1)
observed = reading.observe(sb.censored(np.array([1.0, 2.0]), below=[True, False]))
priors = {"x": dist.Normal(mean=0, sd=1), "y": dist.HalfNormal(sd=1)}
assert_type(sb.Particle(priors).update(observed).ess, float)
assert_type(sb.loads(sb.dumps(sb.prior(priors))), sb.Belief)
assert_type(sb.fit({"x": priors["x"]}, observed).laplace.sd(), float)
assert_type(sb.criteria(coin, toss.observe([1, 0, 1])).loo, float)

marginal = coin.marginal()
assert_type(marginal.quantile(0.05), float)
assert_type(marginal.quantile([0.05, 0.95]), NDArray[np.float64])
assert_type(marginal.cdf(1), float)
assert_type(marginal.cdf(np.float64(0.5)), float)
assert_type(marginal.pdf(np.linspace(0, 1, 5)), NDArray[np.float64])
assert_type(coin.predictive(toss).pmf(1), float)
assert_type(coin.predictive(toss).pmf(range(2)), NDArray[np.float64])
assert_type(sb.Categorical({"wet": 1}).marginal().pmf("wet"), float)
assert_type(marginal.interval(0.9), tuple[float, float])
assert_type(marginal.estimate(sb.Huber(1)), float)
assert_type(marginal.sample(5), NDArray[Any])

timeline = sb.run(sb.Gaussian(), reading.observe([1, 2]), transition=sb.RandomWalk(1), times=[0, 2])
assert_type(timeline.table, pl.DataFrame)
assert_type(timeline.final.mean(), float)
assert_type(sb.Scenario.load("nile").run().plot(), Figure)
with sb.Monitor("nile", "nile.db") as monitor:
    assert_type(monitor.sync(), pl.DataFrame)

# Each of these is a mistake: under --strict, a comment that silences nothing is an error.
marginal.quantile(0.5).shape  # type: ignore[attr-defined]
coin.update(toss.observe(1)).rate  # type: ignore[attr-defined]
dist.Normal(mean=0, std=1)  # type: ignore[call-arg]
"""


def test_mypy_follows_a_users_program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM, encoding="utf-8")
    # From the project's root, mypy finds the package, its settings and the cache that `make lint` left.
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "program.py"]
    done = subprocess.run(command, cwd=Path(sb.__file__).parent.parent, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
