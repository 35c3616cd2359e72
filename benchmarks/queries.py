"""What a query on every row costs: `python -m benchmarks.queries [NAME ...]`.

Each scenario runs from a data frame with no `[report]`, and then with each set of queries, in a process of its own:
once to warm up, and then five times. All data are simulated.
"""

import argparse
from functools import partial

from benchmarks.measure import conditions, duration, parse_options, print_header, print_row, run_work
from benchmarks.speed import data
from benchmarks.speed.ours import COUNTS

CONCRETE = """
[prior]
mu = "LogNormal(mean={mu_prior[0]}, sd={mu_prior[1]})"
sigma = "LogNormal(mean={sigma_prior[0]}, sd={sigma_prior[1]})"
[[update]]
value = "y"
dist = "LogNormal(mean=mu, sd=sigma, noise={noise})"
"""
VOLATILITY = """
[prior]
x = "Normal(mean={centre}, sd={step_sd} / sqrt(1 - {keep} ** 2))"
[[predict]]
x = "Normal(mean={centre} + {keep} * (x - {centre}), sd={step_sd})"
[[update]]
value = "y"
dist = "Normal(mean=0, sd=exp(x / 2))"
"""
PARTICLES = '[belief]\nkind = "particle"\n'
# A quantile; a probability of about 16% on every row; one that is small on some rows; and a predictive quantile.
OF_CONCRETE = (
    "quantile(mu - 1.645 * sigma, 0.05)",
    "prob(mu > mu_mean + mu_sd)",
    "prob(mu > 41.9)",
    "quantile(LogNormal(mean=mu, sd=sigma), 0.05)",
)
OF_COUNTS = (
    "quantile(exp(x), 0.95)",
    "prob(x > x_mean + x_sd)",
    "prob(exp(x) > 10)",
    "quantile(Poisson(mean=exp(x)), 0.95)",
)
OF_VOLATILITY = (
    "quantile(x, 0.95)",
    "prob(x > x_mean + x_sd)",
    "prob(x > -1)",
    "quantile(Normal(mean=0, sd=exp(x / 2)), 0.05)",
)

WORKS = {
    "moving-grid": ("Drifting counts, 1e4 rows, Grid", COUNTS, partial(data.counts, 10**4), OF_COUNTS),
    "still-grid": ("Concrete, 1,000 rows, Grid", CONCRETE, partial(data.concrete, 1000), OF_CONCRETE),
    "moving-particle": (
        "Volatility, 750 rows, 4,000 particles",
        VOLATILITY + PARTICLES,
        partial(data.volatility, 750, 4000),
        OF_VOLATILITY,
    ),
    "still-particle": (
        "Concrete, 1,000 rows, 4,000 particles",
        CONCRETE + PARTICLES,
        partial(data.concrete, 1000),
        OF_CONCRETE,
    ),
}


def seconds(text, y, queries, options):
    report = "[report]\n" + "".join(f'q{k} = "{query}"\n' for k, query in enumerate(queries))
    return run_work("scenario", {"text": text + report, "y": y}, repeats=options.repeats, cpu=options.cpu).seconds


def main():
    options = parse_options(argparse.ArgumentParser(description=__doc__), WORKS, repeats=5)
    print(conditions(options))
    print_header(
        "Work", "With no query", "A quantile and a probability", "The same, small on some rows", "A predictive quantile"
    )
    for name in options.names:
        title, template, make_data, (quantile, usual, small, predictive) = WORKS[name]
        constants = make_data()
        text, y = template.format(**constants), constants["y"]
        reports = (), (quantile, usual), (quantile, small), (predictive,)
        plain, *asked = (seconds(text, y, queries, options) for queries in reports)
        print_row(title, duration(plain), *(f"{each / plain:.1f}x" for each in asked))


if __name__ == "__main__":
    main()
