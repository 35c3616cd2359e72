"""Run one model on one belief, and hold the result to the accuracy that seqbayes promises."""

import time
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np

import seqbayes as sb
from benchmarks.sweep import moving, ridges, still
from benchmarks.sweep.draws import Draw, condition

FAMILIES = [*still.FAMILIES, *moving.FAMILIES, *ridges.FAMILIES]
VERDICTS = RIGHT, LOUD, WRONG, CRASHED = "right", "loud", "silently wrong", "crashed"


class Tolerance(NamedTuple):
    nats: float  # on the log evidence, or else
    errors: float  # this many times the row's own `error`
    moments: float  # in posterior sds
    quantile: float  # in posterior sds, beyond the true quantiles that lie
    probability: float  # this far on either side, or this factor for a small one
    factor: float  # on a small probability
    chance: float  # on the probability of a state


BELIEFS = {
    # The promise, and a twentieth more for the reference. Between modes, a quantile hangs on the least probability.
    "grid": (lambda priors, seed: sb.Grid(priors), Tolerance(1.05e-4, 0, 1.05e-4, 2.1e-3, 1e-6, 1.02, 1e-3)),
    # Four to five standard errors when a quarter of the default 4,000 particles are effective.
    "particle": (lambda priors, seed: sb.Particle(priors, seed=seed), Tolerance(0.5, 4, 0.15, 0.05, 0.03, 1.5, 0.075)),
}


class Outcome(NamedTuple):
    index: int
    family: str
    belief: str
    verdict: str
    detail: str
    needless: bool = False  # loud, though everything judged was right
    seconds: float = 0.0


def family_of(index, families=FAMILIES):
    return families[index % len(families)]


def misses(table, answer, tolerance):
    """Yield (row, how many tolerances off, what) for every number that is judged."""

    def column(name):
        return table[name].to_numpy().astype(float)[answer.rows]

    allowed = np.fmax(tolerance.nats, tolerance.errors * column("error"))
    checks = {} if answer.log_evidence is None else {"log_evidence": (answer.log_evidence, allowed)}
    checks |= {name: (truth, np.full(len(truth), tolerance.chance)) for name, truth in answer.chances.items()}
    for name, (mean, sd) in answer.moments.items():
        checks |= {f"{name}_mean": (mean, tolerance.moments * sd), f"{name}_sd": (sd, tolerance.moments * sd)}
    for name, (truth, allowed) in checks.items():
        for row, got, true, room in zip(answer.rows.tolist(), column(name), truth, allowed, strict=True):
            yield row, abs(got - true) / room, f"{name} is {got:.9g}, not {true:.9g}"


def quantile_miss(belief, answer, tolerance, p):
    name, (_, sds) = next(iter(answer.moments.items()))
    got, true = float(belief.marginal(name).quantile(p)), answer.quantile(p)
    slack = min(tolerance.probability, min(p, 1 - p) * (1 - 1 / tolerance.factor))
    furthest = answer.quantile(p + np.copysign(slack, got - true))
    room = abs(furthest - true) + tolerance.quantile * sds[-1]
    return int(answer.rows[-1]), abs(got - true) / room, f"quantile({name}, {p}) is {got:.9g}, not {true:.9g}"


def probability_miss(belief, answer, tolerance, query):
    got = float(query.ask(belief))
    off = abs(np.log(got / query.p)) / np.log(tolerance.factor) if got > 0 else np.inf
    return int(answer.rows[-1]), off, f"{query.text} is {got:.6g}, not {query.p:.6g}"


def assess(timeline, answer, tolerance, levels, queries=(), smoothed=None):
    """The verdict, its reason, and whether a warning was needless. A query's warning covers that query alone."""
    alarms = timeline.table["warning"].to_list()
    judged = [(*miss, alarms[miss[0]]) for miss in misses(timeline.table, answer, tolerance)]
    if smoothed:
        table, truth = smoothed
        judged += [
            (row, off, f"smoothed {what}", table["warning"][row]) for row, off, what in misses(table, truth, tolerance)
        ]
    for measure, asked in [*((quantile_miss, p) for p in levels), *((probability_miss, each) for each in queries)]:
        with warnings.catch_warnings(record=True, action="always", category=sb.AccuracyWarning) as caught:
            miss = measure(timeline.final, answer, tolerance, asked)
        judged.append((*miss, str(caught[0].message) if caught else alarms[miss[0]]))
    return verdict_of([(row + 1, *rest) for row, *rest in judged], alarms, "step")


def verdict_of(judged, alarms, unit):
    """From (where, how many tolerances off, what, its warning) for every number, and any other warnings."""
    alarms = alarms + [alarm for *_, alarm in judged]
    # A null or NaN fails the comparison, and so counts as wrong.
    wrong = [(off, row, what, alarm) for row, off, what, alarm in judged if not off <= 1]
    if silent := [miss for *miss, alarm in wrong if not alarm]:
        off, row, what = max(silent)
        return WRONG, f"{unit} {row}: {what} ({off:.3g} times the tolerance)", False
    if any(alarms):
        return LOUD, next(filter(None, alarms)), not wrong
    return RIGHT, "", False


def judge(index, kinds=tuple(BELIEFS), families=FAMILIES):
    """The outcome of the model with this index on each kind of belief."""
    draw, family = Draw(index), family_of(index, families)
    model, p = family(draw), float(draw.choice([0.05, 0.5, 0.95]))
    far, small, name = draw.between(1e-4, 1e-2), draw.small(), next(iter(model.answer.moments))
    levels = p, far if draw.chance(0.5) else 1 - far
    lower, upper = (
        f"{name} {sign} {float(model.answer.quantile(at))}" for sign, at in (("<", small), (">", 1 - small))
    )
    queries, outcomes = [condition(lower if draw.chance(0.5) else upper, small), *model.queries], []
    for kind in kinds:
        (build, tolerance), start = BELIEFS[kind], time.process_time()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sb.AccuracyWarning)  # The table has them, row by row.
            warnings.simplefilter("error", RuntimeWarning)
            try:
                run = partial(
                    sb.run, build(model.priors, index), model.observed, transition=model.transition, times=model.times
                )
                smoothed = model.smoothed and (run(smooth=True).table, model.smoothed)
                verdict, detail, needless = assess(run(), model.answer, tolerance, levels, queries, smoothed)
            except Exception as error:  # Every model here is valid, so even a polite refusal counts.
                verdict, detail, needless = CRASHED, f"{type(error).__name__}: {error}", False
        detail = f"[{', '.join(draw.notes)}] {detail}"
        outcomes.append(Outcome(index, family.__name__, kind, verdict, detail, needless, time.process_time() - start))
    return outcomes
