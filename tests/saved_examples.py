"""Beliefs of every kind and a state file, saved in tests/formats/ so that later versions are held to opening them.

Run `python tests/saved_examples.py` to write the missing files of the current format. The others never change.
"""

import json
from pathlib import Path

from scipy import stats

import seqbayes as sb
from seqbayes import dist

FOLDER = Path(__file__).parent / "formats"
READING = dist.Normal(mean="x", sd=1)
SIGNAL = dist.Categorical({"wet": {"rain": 0.8, "sun": 0.2}, "dry": {"rain": 0.1, "sun": 0.9}}, given="x")
SWITCHED = {"x": dist.Normal(mean=0, sd=2), "k": dist.Categorical({"on": 0.5, "off": 0.5})}
SWITCHING = {"x": sb.Jump(0.5, SWITCHED["x"]), "k": sb.Markov(rates={"on": {"off": 1}})}
STATE_SCENARIO = """
[data]
key = "gauge"
time = "day"
id = "id"
[prior]
x = "Normal(mean=0, sd=2)"
[[update]]
value = "y"
dist = "Normal(mean=x, sd=1)"
[[alert]]
name = "high"
when = "mean(x) > 2"
clear = "mean(x) < 0"
"""
STATE_ROWS = [
    {"id": 1, "gauge": "007", "day": "2025-03-01", "y": 3.0},
    {"id": 2, "gauge": "7", "day": "2025-03-01", "y": 1.0},
    {"id": 3, "gauge": "7", "day": "2025-03-02", "y": None},
]


def beliefs():
    """Most of those about `x` began as Normal(0, 2), and have read 1 and 2."""
    prior, readings = {"x": dist.Normal(mean=0, sd=2)}, READING.observe([1, 2])
    unsure, walk = prior | {"s": dist.Uniform(low=0.999, high=1.001)}, {"x": sb.RandomWalk("s")}
    pooled = {
        "data": {"key": "k"},
        "shared": {"x": "Normal(mean=0, sd=2)"},
        "prior": {"own": "Normal(mean=x, sd=0.6)"},
        "update": [{"value": "y", "dist": "Normal(mean=own, sd=0.8)"}],
    }
    return {
        "pooled-grid": sb.Scenario.from_dict(pooled).run([{"k": "a", "y": 1}, {"k": "b", "y": 2}]).final,
        "nested-grid": (nested := sb.Grid(unsure).update(readings).predict(walk)),
        "nested-particle": sb.Particle(unsure, n=300).update(readings).predict(walk),
        "handed-over-grid": nested.update(READING.observe(sb.above(-100))),
        "categorical": sb.Categorical({"wet": 0.5, "dry": 0.5}).update(SIGNAL.observe("rain")),
        "beta": sb.Beta(1, 1).update(dist.Binomial(n=10, p="x").observe(3)),
        "gamma": sb.Gamma(2, 1).update(dist.Poisson(mean="x").observe(4)),
        "normal-inverse-gamma": sb.NormalInverseGamma(0, 1, 1, 4).update(dist.Normal(mean="mu", sd="sigma").observe(3)),
        "gaussian": sb.Gaussian(0, 2).update(readings),
        "grid": sb.Grid(prior).update(readings),
        "moving-grid": sb.Grid(prior).update(readings).predict(sb.RandomWalk(1)),
        "particle": sb.Particle(prior, n=1000, seed=1).update(readings),
        "mixture": sb.Mixture({"exact": sb.Gaussian(0, 2), "grid": sb.Grid(prior)}).update(readings),
        "moving-particle": sb.Particle(prior, n=1000, seed=2).update(readings).predict(sb.RandomWalk(1)),
        "proposal": sb.Particle(prior, n=1000, proposal={"x": dist.Normal(mean=1, sd=3)}),
        "opened-particle": sb.Particle(SWITCHED, n=1000).predict(SWITCHING).update(readings),
        "switching": sb.Particle(SWITCHED, n=100)
        .update(readings)
        .predict({"x": sb.RandomWalk(1), "k": SWITCHING["k"]}),
        "linear-particle": sb.Particle({"x": dist.Normal(mean=0, sd=1)}, n=1000).predict(sb.Linear([[1]], [[3]])),
        "linear-pair": sb.Particle(prior | {"v": prior["x"]}, n=300).predict(
            sb.Linear([[1, 1], [0, 1]], [[1, 0], [0, 1]])
        ),
        "gaussian-grid": sb.GaussianGrid(0, 2),
        "bounded-grid": sb.Beta(1, 1).predict(sb.UpperBound()),
        "bent-grid": sb.Grid(prior).update(readings).predict(sb.Jump(0.01, dist.Normal(mean=4 / 3, sd=1e5))),
        "diffuse-gaussian": sb.prior(dict.fromkeys("xvab", dist.Flat())).update(
            dist.Normal(mean="x + v", sd=1).observe(5)
        ),
        "provisional-grid": sb.prior(dict.fromkeys("xv", dist.Flat())).update(
            dist.Normal(mean="x + v", sd=1).observe(5)
        ),
        "improper-grid": sb.Grid({"x": dist.Flat()}),
        "scipy-grid": sb.Grid({"x": dist.Truncated(dist.from_scipy(stats.norm(0, scale=2)), high=50)}).update(
            dist.Normal(mean="x", sd="1 if lab == 'a' else 1e6").observe([1, 2, "<5", sb.between(0, 9)], lab=[*"aabb"])
        ),
    }


def write():
    """Only what is missing: a fixture stays as the code of its day wrote it."""
    folder = FOLDER / str(json.loads(sb.dumps(sb.Beta(1, 1)))["version"])
    folder.mkdir(exist_ok=True)
    for name, belief in beliefs().items():
        if not (path := folder / f"{name}.json").exists():
            path.write_text(sb.dumps(belief) + "\n", encoding="utf-8")
    if not (folder / "gauges.state").exists():
        (folder / "gauges.toml").write_text(STATE_SCENARIO.lstrip(), encoding="utf-8")
        with sb.Monitor(folder / "gauges.toml", folder / "gauges.state") as monitor:
            monitor.add(STATE_ROWS)


if __name__ == "__main__":
    write()
