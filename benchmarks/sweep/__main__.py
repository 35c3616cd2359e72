"""Count right, loud and silently wrong answers on random models: `python -m benchmarks.sweep`.

A model's index fixes its family and every number in it, so `--first 123 --models 1 --verbose` repeats one. Its known
answer is a closed form, a Kalman filter or a dense lattice (judged on every row), or quadrature (on rows 1, 2, 4, ...
and the last for one unknown, on the last for two). The final belief is also asked for a quantile in the body, one as
far out as 1e-4, and probabilities down to 1e-9: a tail of one unknown, and on a curved ridge other conditions and the
tail of a prediction.

`--nested` numbers other families, in which a few parameters are learned beside unknowns that have a closed form given
them. Their known answer is a plain exact filter under quadrature, on an early row and the last. The early row is also
judged smoothed, and a state's probability is held to 1e-3 on Grid and 0.075 on Particle.

`--pooled` numbers fleets of 3 to 3,000 keys that share up to three unknowns, and runs them as scenarios. Six keys are
judged, one of them blank: their last rows, a forecast, their first rows smoothed, and quantiles and both tails of their
own unknown and of the next reading. So is a tail of one shared unknown.

A model is silently wrong if any judged number is out of tolerance on a row without a warning; else loud if any row
has a warning; else right. A warning is needless if all that was judged was right. Grid's tolerance is 1e-4 nats,
1e-4 sd on means and sds, and 2e-3 sd on quantiles, each plus 5% for the reference; and 2% on small probabilities.
Particle's is 0.5 nats or four times its own `error`, 0.15 sd on means and sds, a factor of 1.5 on small probabilities,
and on quantiles 0.05 sd plus that factor or 0.03 in probability, whichever is less.

The exit code is 1 if any model is silently wrong or crashes.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain

from benchmarks.measure import duration, print_header, print_row
from benchmarks.sweep import nested, pooled
from benchmarks.sweep.judge import BELIEFS, CRASHED, FAMILIES, RIGHT, VERDICTS, WRONG, family_of, judge


def print_counts(belief, outcomes, families):
    print_header(belief.title(), "Models", *map(str.capitalize, VERDICTS), "Needlessly loud", "CPU time")
    groups = {family.__name__: [o for o in outcomes if o.family == family.__name__] for family in families}
    for name, group in (groups | {"all": outcomes}).items():
        if group:
            counts = [sum(o.verdict == verdict for o in group) for verdict in VERDICTS]
            print_row(
                name, len(group), *counts, sum(o.needless for o in group), duration(sum(o.seconds for o in group))
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=int, default=500, help="how many indices to go through")
    parser.add_argument("--first", type=int, default=0, help="the first index")
    parser.add_argument("--belief", choices=BELIEFS, help="run only this belief")
    parser.add_argument("--nested", action="store_true", help="draw from the nested families")
    parser.add_argument("--pooled", action="store_true", help="draw from the pooled families")
    names = {each.__name__: group for group in (FAMILIES, nested.FAMILIES, pooled.FAMILIES) for each in group}
    parser.add_argument("--family", choices=names, help="keep only this family")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--verbose", action="store_true", help="describe each result that is not right")
    options = parser.parse_args()

    families = pooled.FAMILIES if options.pooled else nested.FAMILIES if options.nested else FAMILIES
    families = names.get(options.family, families)
    judging = pooled.judge if families is pooled.FAMILIES else judge
    indices = range(options.first, options.first + options.models)
    indices = [index for index in indices if options.family in (None, family_of(index, families).__name__)]
    beliefs, outcomes = [options.belief] if options.belief else list(BELIEFS), []
    with ProcessPoolExecutor(options.jobs) as pool:
        spread = pool.map if options.jobs > 1 else map
        for o in chain.from_iterable(spread(partial(judging, kinds=beliefs, families=families), indices)):
            outcomes.append(o)
            if options.verbose and o.verdict != RIGHT:
                print(o.index, o.family, o.belief, f"{o.verdict}:", o.detail, flush=True)
    for belief in beliefs:
        print_counts(belief, [o for o in outcomes if o.belief == belief], families)
    return any(o.verdict in (WRONG, CRASHED) for o in outcomes)


if __name__ == "__main__":
    sys.exit(main())
