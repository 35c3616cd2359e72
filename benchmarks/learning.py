"""Learning the noise levels of a state that moves, beside statsmodels: `python -m benchmarks.learning [NAME ...]`.

Where anything is learned, the peer's time is that of one point estimate, `UnobservedComponents(...).fit()`. A
posterior's log evidence must agree with a sum over the peer's filter, and a filter's or a fit's log likelihood with the
peer's. The peer takes no uneven gaps, so they are set beside our own time on even ones. All data are simulated.
"""

import argparse
from functools import partial

from benchmarks.measure import conditions, duration, parse_options, print_header, print_row, run_work
from benchmarks.speed import data
from benchmarks.speed.__main__ import ROUNDING, peer_python

# Each with the most time that it may take, as a multiple of the peer's.
# fmt: off
WORKS = {
    "level_posterior": ("Local level, the posterior after each of 100 rows", partial(data.level, 100), 10),
    "level_fit": ("Local level, `fit` of two sds on 1e4 rows", partial(data.level, 10**4), 1 / 5),
    "structural": ("Trend, two harmonics and reverting noise, the filter on 1e5 rows",
                   partial(data.structural, 10**5), 1 / 3),
    "structural_fit": ("Trend, two harmonics and reverting noise, `fit` of three sds on 1e4 rows",
                       partial(data.structural, 10**4), 1 / 2),
}
# fmt: on
GROWTH_ROWS, MOST_GROWTH = (1000, 10_000), 12
UNEVEN_ROWS, MOST_UNEVEN = 10**5, 2


def judged(ratio, most):
    return f"{ratio:.2f}x" + " (short)" * (ratio > most), f"{most:.2g}x"


def main():
    options = parse_options(argparse.ArgumentParser(description=__doc__), [*WORKS, "uneven", "growth"], repeats=5)
    measure = partial(run_work, repeats=options.repeats, cpu=options.cpu)
    print(conditions(options))
    print_header("Work", "statsmodels", "seqbayes", "Our time over its", "At most", "Answers")
    for name in filter(WORKS.get, options.names):
        title, make_data, most = WORKS[name]
        ours = measure(name, make_data())
        peer = measure(name, make_data(), side="peers", python=peer_python("statsmodels"))
        gap = abs(ours.log_evidence - peer.log_evidence)
        answers = f"{'same' if gap <= ROUNDING else 'DIFFERENT'} ({gap:.0e} nats apart)"
        print_row(
            title, duration(peer.seconds), duration(ours.seconds), *judged(ours.seconds / peer.seconds, most), answers
        )
    if "uneven" in options.names:
        even, uneven = (measure("structural", data.structural(UNEVEN_ROWS, each)).seconds for each in (False, True))
        print_header("Trend, two harmonics and reverting noise", "Even gaps", "Uneven gaps", "Ratio", "At most")
        title = f"The filter on {UNEVEN_ROWS:,} rows"
        print_row(title, duration(even), duration(uneven), *judged(uneven / even, MOST_UNEVEN))
    if "growth" in options.names:
        few, many = (measure("level_posterior", data.level(rows)) for rows in GROWTH_ROWS)
        print_header("The posterior after each row", *(f"{rows:,} rows" for rows in GROWTH_ROWS), "Ratio", "At most")
        print_row(
            "Time", duration(few.seconds), duration(many.seconds), *judged(many.seconds / few.seconds, MOST_GROWTH)
        )
        peaks = (f"{each.megabytes:.0f} MB" for each in (few, many))
        print_row("Peak memory", *peaks, f"{many.megabytes / few.megabytes:.2f}x", "")


if __name__ == "__main__":
    main()
