"""Time seqbayes beside its peers and print a Markdown table: `python -m benchmarks.speed [NAME ...]`.

Each side runs in a fresh process on the same simulated data, once to warm up and then five times. Our time covers
`observe`, the run and the timeline's table with its default columns; from a scenario, also loading the file. The two
log evidences must agree: to rounding for exact methods, more loosely for a peer's fixed grid and for particles.
The first table is the manual's. A second sets the rows that have targets beside them, and says which are short.

The peers are installed on first use, under `.peers/` or the folder that SEQBAYES_PEERS names.
"""

import argparse
import os
import subprocess
import sys
import venv
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import ROOT, conditions, duration, parse_options, print_header, print_row, run_work
from benchmarks.speed import data

ENVIRONMENTS = {
    "current": ["hmmlearn==0.3.3", "statsmodels==0.15.0", "filterpy==2.0.0", "simdkalman==1.0.4"],
    "particles": ["particles==0.4", "numpy<2"],
    "bayesloop": ["bayesloop==2.0.0"],
    "jax": ["jax==0.10.2", "dynamax==1.0.3", "numpyro==0.22.0", "tfp-nightly"],
}
ON_JAX = ("dynamax", "JAX", "NumPyro")
# How far two log evidences may differ, in nats. For particles, about four sds of the difference between two runs.
ROUNDING, FIXED_GRID, FEW_PARTICLES, MANY_PARTICLES = 1e-3, 0.05, 2.0, 0.25


class Row(NamedTuple):
    title: str
    work: str
    data: Callable[[], dict]
    peer: str
    at_least: float | None
    aim: float | None
    nats: float = ROUNDING


# fmt: off
ROWS = {
    "chain-8": Row("8 states, 10 symbols, 1e6 steps", "chain", partial(data.chain, 10**6),
                   "hmmlearn `score`, scaling", 2.2, 3),
    "chain-64": Row("64 states, 1e5 steps", "chain", partial(data.chain, 10**5, states=64),
                    "hmmlearn `score`, scaling", 8, 10),
    "kalman-1": Row("Kalman local level, 1e5 steps", "level", partial(data.level, 10**5),
                    "statsmodels `filter`", 25, 40),
    "kalman-4": Row("Kalman, 4 states and 2 sensors, 1e5 steps", "track", partial(data.track, 10**5),
                    "statsmodels `filter`", 7, 9),
    "loop": Row("A Python loop of predict and update, 1e4 steps", "loop", partial(data.level, 10**4),
                "filterpy, reading its log-likelihood", 12, 20),
    "volatility-1e3": Row("Stochastic volatility, 750 steps, 1e3 particles", "volatility",
                          partial(data.volatility, 750, 10**3), "particles, bootstrap", 10, 20, FEW_PARTICLES),
    "volatility-1e5": Row("Stochastic volatility, 750 steps, 1e5 particles", "volatility",
                          partial(data.volatility, 750, 10**5), "particles, bootstrap", 14, 20, MANY_PARTICLES),
    "concrete-grid": Row("Concrete (mean, sd), 1,000 tests, Grid", "concrete_grid", partial(data.concrete, 1000),
                         "bayesloop, 200 x 200", 25, 50, FIXED_GRID),
    "concrete-particle": Row("Concrete, 1,000 tests, 2,000 particles", "concrete_particle",
                             partial(data.concrete, 1000, particles=2000), "particles, IBIS", 10, 20, FEW_PARTICLES),
    "counts": Row("Poisson counts with a drifting log rate, 1e4 steps, Grid", "counts", partial(data.counts, 10**4),
                  "bayesloop, 1,000 points", 5, 8, FIXED_GRID),
    "fleet": Row("10,000 local-level series of 200 steps, from a data frame", "fleet",
                 partial(data.level, (10**4, 200)), "simdkalman", 8, 20),
    "heavy-tails": Row("Student-t readings of a reverting level, 750 steps, 1e4 particles", "heavy_tails",
                       partial(data.heavy_tails, 750, 10**4), "particles, bootstrap", 6, 20, FEW_PARTICLES),
    "weibull": Row("Censored Weibull lives, 1,000 units, Grid", "lifetimes", partial(data.lifetimes, 1000),
                   "bayesloop, 200 x 200", 10, 50, FIXED_GRID),
    "kalman-scenario": Row("Kalman local level, from a scenario and a data frame", "level_scenario",
                           partial(data.level, 10**5), "statsmodels `filter`", 10, 30),
    "counts-scenario": Row("Poisson counts, from a scenario and a data frame", "counts_scenario",
                           partial(data.counts, 10**4), "bayesloop, 1,000 points", 2, 8, FIXED_GRID),
    "counts-report": Row("Drifting rate from a scenario, with a probability and a quantile on every row",
                         "counts_report", partial(data.counts, 10**4), "bayesloop, 1,000 points, without them",
                         3, 6, FIXED_GRID),
}
# fmt: on
STRONGEST = {
    **dict.fromkeys(["kalman-1", "kalman-4"], "dynamax `lgssm_filter`"),
    "fleet": "dynamax `lgssm_filter`, under `vmap`",
    **dict.fromkeys(["volatility-1e3", "volatility-1e5"], "JAX, a hand-written `scan`"),
}
ROWS |= {f"{name}-jax": ROWS[name]._replace(peer=peer, at_least=None, aim=None) for name, peer in STRONGEST.items()}


def peer_python(peer):
    """The interpreter of the environment that holds this peer, installed first if need be."""
    name = "jax" if peer.startswith(ON_JAX) else next(filter(peer.startswith, ENVIRONMENTS), "current")
    folder = Path(os.environ.get("SEQBAYES_PEERS", ROOT / ".peers")).absolute() / name
    python, receipt, wanted = folder / "bin" / "python", folder / "installed.txt", ENVIRONMENTS[name]
    if not receipt.exists() or receipt.read_text().split() != wanted:
        print("Installing", *wanted, "in", folder, file=sys.stderr)
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True, stdout=sys.stderr)
        receipt.write_text("\n".join(wanted))
    return python


def times(ratio):
    return f"{ratio:.1f}x" if ratio >= 1 else f"{ratio:.2g}x"


def compare(row, options):
    """Print one row of the table. This returns how many times as fast as the peer we are, if the peer was run."""
    measure = partial(run_work, row.work, row.data(), repeats=options.repeats, cpu=options.cpu)
    ours = measure()
    if options.ours:
        print_row(row.title, duration(ours.seconds), f"{ours.log_evidence:.4f}")
        return None
    peer = measure(side="jax_peers" if row.peer.startswith(ON_JAX) else "peers", python=peer_python(row.peer))
    ratio, gap = peer.seconds / ours.seconds, abs(peer.log_evidence - ours.log_evidence)
    agreement = f"{'same' if gap <= row.nats else 'DIFFERENT'} ({gap:.0e} nats apart)"
    print_row(row.title, row.peer, duration(peer.seconds), duration(ours.seconds), times(ratio), agreement)
    return ratio


def print_targets(ratios):
    print_header("Work", "Ratio", "At least", "Aim", "Verdict")
    for row, ratio in ratios.items():
        print_row(
            row.title, times(ratio), f"{row.at_least}x", f"{row.aim}x", "short" if ratio < row.at_least else "met"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ours", action="store_true", help="time seqbayes alone")
    options = parse_options(parser, ROWS, repeats=5)
    print(conditions(options))
    beside = ["Peer", "Peer's time", "seqbayes", "Ratio"]
    print_header("Work", *(["seqbayes"] if options.ours else beside), "Log evidence")
    ratios, failures = {}, 0
    for row in map(ROWS.get, options.names):
        try:
            if (ratio := compare(row, options)) and row.at_least:
                ratios[row] = ratio
        except subprocess.CalledProcessError:
            print_row(row.title, "failed")
            failures += 1
    if ratios:
        print_targets(ratios)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
