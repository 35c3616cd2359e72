"""Fleets that share three unknowns: `python -m benchmarks.pooling [NAME ...]`.

`junctions` sets an accident curve and its scatter beside NumPyro's NUTS, which is given the negative binomial form and
is compiled beforehand. Traffic is centred, since NUTS is several times slower otherwise. Ours also answers for every
junction. The posterior means and sds must agree within the sampler's error. `bridges` is the whole command on a Parquet
file, at two sizes. All data are simulated.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import conditions, duration, parse_options, print_header, print_row, run_command
from benchmarks.scale import elsewhere, run_scenario
from benchmarks.speed import data
from benchmarks.speed.__main__ import peer_python

JUNCTIONS, LEAST_RATIO = 20_000, 5
WARM_UP, DRAWS = 500, 1000
AGREEMENT = 0.25  # sds: about four standard errors, if the draws are worth 250 independent ones
BRIDGES, INSPECTIONS, RATES = (60_000, 600_000), 10, (0.06, 0.07, 0.08)
CURVE = {
    "data": {"key": "junction"},
    "shared": {"b0": "Normal(mean=0, sd=5)", "b1": "Normal(mean=1, sd=1)", "k": "LogNormal(log_mean=0, log_sd=1)"},
    "prior": {"ratio": "Gamma(shape=k, rate=k)"},
    "update": [{"value": "crashes", "dist": "Poisson(mean=ratio * exp(b0 + b1 * log(traffic / 8000)))"}],
}


def junctions():
    rng = np.random.default_rng(data.SEED)
    traffic = np.exp(rng.normal(9, 0.7, JUNCTIONS))
    return traffic, rng.poisson(rng.gamma(2, 1 / 2, JUNCTIONS) * np.exp(-6 + 0.8 * np.log(traffic)))


def ours(traffic, crashes):
    import polars as pl

    import seqbayes as sb

    frame = pl.DataFrame({"junction": np.arange(JUNCTIONS), "traffic": traffic, "crashes": crashes})

    def job():
        row = sb.Scenario.from_dict(CURVE).run(frame).table.row(0, named=True)
        return [[row[f"{name}_mean"], row[f"{name}_sd"]] for name in CURVE["shared"]]

    return job


def nuts(traffic, crashes):
    import jax
    import numpyro
    from numpyro import distributions
    from numpyro.infer import MCMC, NUTS

    numpyro.enable_x64()

    def model(log_traffic, crashes):
        b0, b1 = numpyro.sample("b0", distributions.Normal(0, 5)), numpyro.sample("b1", distributions.Normal(1, 1))
        k = numpyro.sample("k", distributions.LogNormal(0, 1))
        numpyro.sample("y", distributions.NegativeBinomial2(jax.numpy.exp(b0 + b1 * log_traffic), k), obs=crashes)

    @jax.jit
    def draw(key):
        sampler = MCMC(NUTS(model), num_warmup=WARM_UP, num_samples=DRAWS, progress_bar=False)
        sampler.run(key, np.log(traffic / 8000), crashes)
        return sampler.get_samples()

    compiled = draw.lower(key := jax.random.key(0)).compile()

    def job():
        draws = compiled(key)
        return [[float(draws[name].mean()), float(draws[name].std())] for name in CURVE["shared"]]

    return job


def time_one_side(side, repeats, clock):
    job, now, seconds = {"ours": ours, "nuts": nuts}[side](*junctions()), getattr(time, clock), []
    if side == "ours":
        job()  # to warm up, as compiling does for the peer
    for _ in range(int(repeats)):
        start, moments = now(), job()
        seconds.append(now() - start)
    print(json.dumps([statistics.median(seconds), moments]))


def compare(options):
    def measure(side, python):
        call = "import sys, benchmarks.pooling as b; b.time_one_side(*sys.argv[1:])"
        clock = "process_time" if options.cpu else "perf_counter"
        return json.loads(run_command(python, "-c", call, side, str(options.repeats), clock).output)

    (own, exact), (peer, drawn) = measure("ours", sys.executable), measure("nuts", peer_python("NumPyro"))
    gap = np.max(np.abs(np.subtract(exact, drawn)) / np.array(exact)[:, 1:])
    print_header("Work", "NumPyro's NUTS", "seqbayes", "Ratio", "Means and sds")
    ratio = f"{peer / own:.1f}x" + " (short)" * (peer / own < LEAST_RATIO)
    answers = f"{'same' if gap < AGREEMENT else 'DIFFERENT'} ({gap:.2f} sd apart)"
    print_row(f"{JUNCTIONS:,} junctions", duration(peer), duration(own), ratio, answers)


def write_bridges(folder, count):
    """Gaps of one to three years, so that few bridges have the same history. The model is the bundled one."""
    import polars as pl
    from scipy.linalg import expm

    from seqbayes.scenario.scenario import bundled

    rng, rates = np.random.default_rng(data.SEED), np.diag(RATES, 1)
    moves = np.array([expm((rates - np.diag(rates.sum(axis=1))) * gap) for gap in range(4)]).cumsum(axis=2)
    ratings = np.cumsum([[0.85, 0.14, 0.01], [0.12, 0.76, 0.11], [0.01, 0.14, 0.75], [0, 0.02, 0.18]], axis=1)
    names, labels = pl.Series(rng.permutation(count)).cast(pl.String), pl.Series(["good", "fair", "poor", "severe"])
    state, year, gaps, files = rng.choice(4, count, p=[0.45, 0.35, 0.15, 0.05]), 2000, 0, []
    for _ in range(INSPECTIONS):
        state, year = (rng.random((count, 1)) > moves[gaps, state, :3]).sum(axis=1), year + gaps
        seen = labels.gather((rng.random((count, 1)) > ratings[state]).sum(axis=1))
        files.append(pl.DataFrame({"bridge": names, "year": year + np.zeros(count, int), "rating": seen, "works": ""}))
        gaps = rng.integers(1, 4, count)
    pl.concat(files).write_parquet(folder / "data.parquet")
    lines = bundled()["bridges-pooled"].read_text("utf-8").replace("bridges.csv", "data.parquet").splitlines()
    (folder / "model.toml").write_text("\n".join(line for line in lines if not line.startswith("years_to_poor")))


def grow(options):
    costs = []
    for count in BRIDGES:
        with tempfile.TemporaryDirectory() as scratch:
            elsewhere(write_bridges, Path(scratch), count)
            costs.append(run_scenario(Path(scratch), options))
    few, many = costs
    print_header(f"{INSPECTIONS} inspections each", *(f"{count:,} bridges" for count in BRIDGES), "Ratio")
    ratio = many.seconds / few.seconds
    print_row("Time", duration(few.seconds), duration(many.seconds), f"{ratio:.1f}x" + " (short)" * (ratio > 12))
    peaks = f"{few.megabytes:.0f} MB", f"{many.megabytes:.0f} MB" + " (over)" * (many.megabytes > 2000)
    print_row("Peak memory", *peaks, f"{many.megabytes / few.megabytes:.1f}x")


def main():
    works = {"junctions": compare, "bridges": grow}
    options = parse_options(argparse.ArgumentParser(description=__doc__), works, repeats=1)
    print(conditions(options))
    for name in options.names:
        works[name](options)


if __name__ == "__main__":
    main()
