"""Beliefs of every kind and a state file, saved in tests/formats/ so that later versions are held to opening them.

Run `python tests/saved_examples.py` to write the files of the current format. Those of a released format never change.
"""

import shutil
from pathlib import Path

import seqbayes as sb
from seqbayes import dist
from seqbayes.saving.text import VERSION

FOLDER = Path(__file__).parent / "formats"
READING = dist.Normal(mean="x", sd=1)
SIGNAL = dist.Categorical({"wet": {"rain": 0.8, "sun": 0.2}, "dry": {"rain": 0.1, "sun": 0.9}}, given="x")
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
    """Those about `x` alone, categorical, beta and gamma aside, began as Normal(0, 2) and have read 1 and 2."""
    prior, readings = {"x": dist.Normal(mean=0, sd=2)}, READING.observe([1, 2])
    return {
        "categorical": sb.Categorical({"wet": 0.5, "dry": 0.5}).update(SIGNAL.observe("rain")),
        "beta": sb.Beta(1, 1).update(dist.Binomial(n=10, p="x").observe(3)),
        "gamma": sb.Gamma(2, 1).update(dist.Poisson(mean="x").observe(4)),
        "normal-inverse-gamma": sb.NormalInverseGamma(0, 1, 1, 4).update(dist.Normal(mean="mu", sd="sigma").observe(3)),
        "gaussian": sb.Gaussian(0, 2).update(readings),
        "grid": sb.Grid(prior).update(readings),
        "moving-grid": sb.Grid(prior).update(readings).predict(sb.RandomWalk(1)),
        "particle": sb.Particle(prior, n=1000, seed=1).update(readings),
        "mixture": sb.Mixture({"exact": sb.Gaussian(0, 2), "grid": sb.Grid(prior)}).update(readings),
    }


def write():
    folder = FOLDER / str(VERSION)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, belief in beliefs().items():
        (folder / f"{name}.json").write_text(sb.dumps(belief) + "\n", encoding="utf-8")
    (folder / "gauges.toml").write_text(STATE_SCENARIO.lstrip(), encoding="utf-8")
    with sb.Monitor(folder / "gauges.toml", folder / "gauges.state") as monitor:
        monitor.add(STATE_ROWS)


if __name__ == "__main__":
    write()
