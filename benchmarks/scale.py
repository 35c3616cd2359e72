"""How time and memory grow: `python -m benchmarks.scale [NAME ...]`.

`start-up` times whole commands with an empty numba cache, against importing scipy.stats. Each kind of work then runs
warm at one and ten times a size, in a process of its own whose peak memory includes the interpreter, the data and the
timeline; `csv` is the whole command on a file. `bridges` runs a national fleet from Parquet, against the time in which
polars, once imported, reads and sorts that file. `monitor` adds one row at a time to a state, each saved before the
next. All data are simulated.
"""

import argparse
import compileall
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import ROOT, conditions, duration, parse_options, print_header, print_row, run_command, run_work
from benchmarks.speed import data

SEQBAYES_RUN = (sys.executable, "-m", "seqbayes", "run")
BRIDGES, INSPECTIONS, RATINGS = 600_000, 10, 10
ADDED_ROWS = 500
# The job in speed/ours.py, its data for a size, the smaller size, and what the size counts.
WORKS = {
    "chain": ("chain", data.chain, 10**6, "steps"),
    "kalman": ("level", data.level, 10**6, "steps"),
    "still-grid": ("concrete_grid", data.concrete, 1000, "tests"),
    "still-particle": ("concrete_particle", partial(data.concrete, particles=2000), 1000, "tests"),
    "moving-grid": ("counts", data.counts, 10**5, "steps"),
    "moving-particle": ("volatility", partial(data.volatility, particles=4000), 10**4, "steps"),
    "fleet": ("fleet", lambda series: data.level((series, 200)), 10**4, "series"),
}
SORT = """
import sys, time, polars
clock = getattr(time, sys.argv[2])
start = clock()
polars.read_parquet(sys.argv[1]).sort("bridge", "year")
print(clock() - start)
"""


def write_readings(folder, rows):
    import polars as pl

    from benchmarks.speed.ours import LEVEL

    level = data.level(rows)
    pl.DataFrame({"y": level.pop("y").round(3)}).write_csv(folder / "data.csv")
    (folder / "model.toml").write_text('[data]\npath = "data.csv"' + LEVEL.format(**level))


def write_bridges(folder):
    """Yearly inspection files laid end to end, each with the bridges in no order."""
    import polars as pl

    rng, ratings = np.random.default_rng(data.SEED), np.arange(RATINGS)
    names = pl.Series(rng.permutation(BRIDGES)).cast(pl.String).str.zfill(8)
    state, years = rng.integers(5, RATINGS, BRIDGES), []
    for year in range(2000, 2000 + 2 * INSPECTIONS, 2):
        state = np.maximum(state - rng.binomial(2, 0.07, BRIDGES), 0)
        seen = np.clip(state + rng.choice([-1, 0, 1], BRIDGES, p=[0.15, 0.7, 0.15]), 0, RATINGS - 1)
        years.append(pl.DataFrame({"bridge": names, "year": year, "rating": seen}))
    pl.concat(years).write_parquet(folder / "data.parquet")

    def table(weights):
        rows = weights / weights.sum(axis=1, keepdims=True)
        return {state: dict(enumerate(row)) for state, row in enumerate(rows.tolist())}

    (folder / "model.toml").write_text(f"""
[data]
path = "data.parquet"
key = "bridge"
time = "year"
[prior]
x = "Categorical({dict.fromkeys(range(RATINGS), 1 / RATINGS)})"
[[predict]]
x = "Markov({table(0.93 * np.eye(RATINGS) + 0.07 * np.eye(RATINGS, k=-1))})"
[[update]]
value = "rating"
dist = "Categorical({table(0.2 ** abs(ratings - ratings[:, None]))}, given=x)"
[report]
poor_in_10_years = "prob(x <= 4, ahead=10)"
""")


def elsewhere(function, *arguments):
    """Call in another process, because each child's peak memory starts from this one's."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()


def median_cost(measure, options):
    return sorted(measure() for _ in range(options.repeats))[options.repeats // 2]


def run_scenario(folder, options, *arguments):
    """The cost of the whole command, once its kernels are in the cache."""
    command = (*SEQBAYES_RUN, folder / "model.toml", "--output", folder / "result.parquet", *arguments)
    run_command(*command)
    return median_cost(partial(run_command, *command, cpu=options.cpu), options)


def start_up(folder, options):
    def first_run(*command):
        return run_command(*command, cpu=options.cpu, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=folder))

    compileall.compile_dir(ROOT / "seqbayes", quiet=1)  # as pip does when it installs a wheel
    baseline = median_cost(partial(first_run, sys.executable, "-c", "import scipy.stats"), options).seconds
    print_header("First run", "Time", "`import scipy.stats`", "Ratio", "At most")
    for name in ("fire-alarm", "traffic"):
        seconds = median_cost(partial(first_run, *SEQBAYES_RUN, name), options).seconds
        print_row(f"`seqbayes run {name}`", duration(seconds), duration(baseline), f"{seconds / baseline:.2f}x", "1.5x")


def growth(name, folder, options):
    if name == "csv":
        size, unit = 10**6, "rows"

        def measure(size):
            elsewhere(write_readings, folder, size)
            return run_scenario(folder, options)
    else:
        work, simulate, size, unit = WORKS[name]

        def measure(size):
            return run_work(work, simulate(size), repeats=options.repeats, cpu=options.cpu)

    small, large = measure(size), measure(10 * size)
    times = duration(small.seconds), duration(large.seconds), f"{large.seconds / small.seconds:.1f}x"
    print_row(name, f"{size:,} {unit}", *times, f"{small.megabytes:.0f} MB", f"{large.megabytes:.0f} MB")


def bridges(folder, options):
    elsewhere(write_bridges, folder)
    command = (sys.executable, "-c", SORT, folder / "data.parquet", "process_time" if options.cpu else "perf_counter")
    polars = statistics.median(float(run_command(*command).output) for _ in range(options.repeats))
    ours = run_scenario(folder, options, "--latest")
    print_header("Work", "Time", "polars reads and sorts", "Ratio", "Peak memory", "At most")
    cells = duration(ours.seconds), duration(polars), f"{ours.seconds / polars:.1f}x", f"{ours.megabytes:.0f} MB"
    print_row(f"{BRIDGES:,} bridges, {INSPECTIONS} inspections each", *cells, "20x, 2 GB")


def add_rows(folder, options):
    import seqbayes as sb
    from benchmarks.speed.ours import COUNTS, LEVEL

    level, clock = data.level(ADDED_ROWS), time.process_time if options.cpu else time.perf_counter
    values = level.pop("y").tolist()
    (folder / "level.toml").write_text(LEVEL.format(**level))
    drifting = data.counts(ADDED_ROWS)
    counts = [{"y": y} for y in drifting.pop("y").tolist()]
    for kind in "grid", "particle":
        (folder / f"{kind}.toml").write_text(f'{COUNTS.format(**drifting)}[belief]\nkind = "{kind}"')
    tests = [
        {"test": f"T{day}", "cast": str(np.datetime64("2025-01-01") + day), "mix": "C30-B", "strength_mpa": 40 + y / 10}
        for day, y in enumerate(values)
    ]
    works = {
        "A local level": (folder / "level.toml", [{"y": y} for y in values]),
        "`plant-qc`: keys, ids, dates, a join, a report and an alert": ("plant-qc", tests),
        "Drifting counts, Grid": (folder / "grid.toml", counts),
        "Drifting counts, 4,000 particles": (folder / "particle.toml", counts),
    }

    def rate(scenario, rows):
        with sb.Monitor(scenario, Path(tempfile.mkdtemp(dir=folder), "state.db")) as monitor:
            monitor.add(rows[0])
            start = clock()
            for row in rows[1:]:
                monitor.add(row)
            return (len(rows) - 1) / (clock() - start)

    print_header("`Monitor.add`", "Single rows a second")
    for title, work in works.items():
        print_row(title, f"{median_cost(partial(rate, *work), options):,.0f}")


def main():
    growing = [*WORKS, "csv"]
    names = ["start-up", *growing, "bridges", "monitor"]
    options = parse_options(argparse.ArgumentParser(description=__doc__), names, repeats=3)
    print(conditions(options))
    with tempfile.TemporaryDirectory() as scratch:
        if "start-up" in options.names:
            start_up(Path(scratch), options)
        if chosen := [name for name in growing if name in options.names]:
            print_header("Work", "Size", "Time", "At ten times", "Ratio", "Peak memory", "At ten times")
            for name in chosen:
                growth(name, Path(scratch), options)
        if "bridges" in options.names:
            bridges(Path(scratch), options)
        if "monitor" in options.names:
            elsewhere(add_rows, Path(scratch), options)


if __name__ == "__main__":
    main()
