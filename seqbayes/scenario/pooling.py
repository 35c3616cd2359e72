"""`[shared]`: the keys become one fleet, once it is sure that each has a closed form given the shared unknowns."""

import functools
from collections.abc import Iterator
from typing import Self

import attrs
import numpy as np

from seqbayes import dist
from seqbayes.arrays import Array
from seqbayes.dist import Distribution
from seqbayes.dist.counts import outcomes
from seqbayes.dist.distribution import Family
from seqbayes.errors import DataError, ModelError, ScenarioError, shorten
from seqbayes.expr import Call, Expr, Scope, as_expr, call
from seqbayes.filters.nested.conjugate import family_of, split_of_keys
from seqbayes.filters.nested.split import Split
from seqbayes.filters.planner.start import fit_a_grid
from seqbayes.filters.pooled.faults import first_faults
from seqbayes.filters.pooled.fleet import Fleet, Paths
from seqbayes.filters.pooled.likelihood import Pooled
from seqbayes.filters.pooled.pool import Pool
from seqbayes.filters.pooled.thresholds import TRIED
from seqbayes.filters.protocol import Declined, Filter, Sampling
from seqbayes.filters.steps import Steps
from seqbayes.hidden import owner_of, shown
from seqbayes.inference.objective import draws_of
from seqbayes.inference.pooling import pool_of
from seqbayes.runner.engine import Piece
from seqbayes.scenario.cells import Inspector
from seqbayes.scenario.language import blaming, make_distribution
from seqbayes.scenario.model import Model
from seqbayes.scenario.plan import Plan

_FORMS = (
    "Given the shared unknowns, a key's own must have a closed form: a Gamma rate of Poisson counts or Exponential "
    "times; a Beta probability of Binomial or Bernoulli counts; Normal unknowns or processes, moved and read linearly "
    "with normal noise; or one Categorical."
)
_CHUNK = 2**12  # rows of the timeline that are answered together


@attrs.frozen(eq=False, slots=False)
class Pooling:
    likelihood: Pooled
    kind: str
    reason: str
    sampling: Sampling

    @classmethod
    def prepare(cls, plan: Plan, steps: Steps, starts: Array, covariates: Scope, inspector: Inspector) -> Self:
        """A row that is impossible is an error, or else is flagged and left out."""
        split, method = split_of(plan.models[0], steps), plan.method
        kind, reason = _choice(split.outer_priors, method.kind)
        fleet = Fleet(split, Paths(steps, starts), dict(covariates))
        draws = draws_of(split.outer_priors, np.random.default_rng(0), TRIED)
        while faults := dict(_complaints(fleet, draws, inspector)):
            rows = np.isin(np.arange(len(steps)), [row for row, _ in faults])
            inspector.reject(rows, {row: text for (row, _), text in faults.items()}.__getitem__)
            fleet = attrs.evolve(fleet, paths=Paths(fleet.paths.steps.leaving_out(list(faults)), starts))
        return cls(Pooled(fleet), kind, reason, Sampling(method.particles, method.seed, planned=True))

    @functools.cached_property
    def pool(self) -> Pool:
        return pool_of(self.likelihood, self.kind, self.sampling)

    @property
    def steps(self) -> Steps:
        return self.likelihood.fleet.paths.steps

    def newcomer(self, key: int) -> Filter:
        """A key before its first row, given all the others."""
        return self.pool.member(key, seen=False)

    def pieces(self, *, smooth: bool) -> Iterator[Piece]:
        """Each key's last row, or all its rows; given every row of every key."""
        starts = self.likelihood.fleet.paths.starts
        sizes = starts[1:] if smooth else np.arange(1, len(starts)) + starts[1:] // 16
        for keys in np.split(np.arange(len(starts) - 1), np.flatnonzero(np.diff(sizes // _CHUNK)) + 1):
            members = self.pool.members(keys, "smoothed" if smooth else "latest")
            rows = range(starts[keys[0]], starts[keys[-1] + 1]) if smooth else starts[keys + 1] - 1
            yield Piece(members.summaries(), members, rows)


def _choice(shared: dict[str, Distribution], asked: str) -> tuple[str, str]:
    """The kind of belief, and why."""
    if asked != "auto":
        return asked, "it was asked for"
    if fit_a_grid(shared):
        return "grid", "it holds up to three shared unknowns"
    return "particle", "a grid holds at most three shared unknowns, all continuous"


def split_of(model: Model, steps: Steps) -> Split:
    priors = dict(model.priors)
    for name, choice in model.choices.items():
        with blaming(model.reader.file, f"prior.{name}"):
            priors[name] = _as_one(choice)
    split = split_of_keys(priors, tuple(name for name in priors if name not in model.shared))
    for place, what in _not_closed(model, split, steps):
        raise ScenarioError(f"{model.reader.file}, {place}: {shorten(what, 100)} cannot be pooled. {_FORMS}")
    return split


def _not_closed(model: Model, split: Split, steps: Steps) -> Iterator[tuple[str, object]]:
    """The parts of a model that leave a key with no closed form."""
    for name, prior in split.priors_of(split.inner).items():
        is_linear = isinstance(prior, dist.Normal | dist.Flat) and split.takes_prior(prior)
        if not (is_linear or (len(split.inner) == 1 and (family_of(prior) or outcomes(prior)))):
            others = [other for other in shown(split.inner) if other != name]
            yield f"prior.{owner_of(name)}", f"{prior} beside {others[0]}" if others else prior
    for block in model.predicts:
        yield from (
            (block.place, step) for name, step in block.move.transitions.items() if not split.takes_move(name, step)
        )
    for update, seen in zip(model.updates, steps.likelihoods, strict=True):
        if not split.takes(seen):
            yield f"{update.place}.dist", update.distribution


def _as_one(expr: Expr) -> Distribution:
    """A choice among priors of one family, as a choice among their parameters."""
    if not (isinstance(expr, Call) and expr.function == "if"):
        return make_distribution(expr)
    condition, (yes, no) = expr.arguments[0], map(_as_one, expr.arguments[1:])
    if isinstance(yes, Family) and isinstance(no, type(yes)):
        return type(yes)(
            **{key: call("if", condition, each, no.parameters[key]) for key, each in yes.parameters.items()}
        )
    if isinstance(yes, dist.Categorical) and isinstance(no, dist.Categorical) and not (yes.given or no.given):
        pairs = zip(yes.labels, yes.table.entries[0], no.table.entries[0], strict=True)
        return dist.Categorical({label: call("if", condition, as_expr(a), as_expr(b)) for label, a, b in pairs})
    raise ModelError("with [shared], the distributions to choose from must be of one family. Use the same in each.")


def _complaints(fleet: Fleet, draws: Scope, inspector: Inspector) -> Iterator[tuple[tuple[int, int], str]]:
    """For observations that are impossible: the row and the position of the update, and why. Other faults raise."""
    for row, position, trouble in first_faults(fleet, draws):
        place = inspector.cells.table.place(row)
        if isinstance(trouble, Declined):
            seen = fleet.paths.steps.likelihoods[position]
            raise DataError(
                f"{place}: observing {seen.describe(row)} has no closed form, which [shared] needs. "
                "Leaving it out would bias the result, so give the exact value, or do without [shared]."
            )
        if not isinstance(trouble, DataError) or position < 0:
            raise type(trouble)(f"{place}: {trouble}")
        yield (row, position), f"{place}: {trouble}"
        if not inspector.skip:
            return
