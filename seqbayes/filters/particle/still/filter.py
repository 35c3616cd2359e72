"""Particles while nothing has moved.

The posterior can then be evaluated anywhere, so a sharp observation is tempered, and Metropolis steps part the copies
that resampling makes. Most rows only multiply the weights, and a series takes those in bulk.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, dot, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.base import Observed
from seqbayes.errors import ModelError, SeqbayesError
from seqbayes.expr import Constant, Expr, Scope, call
from seqbayes.filters.particle import conditions, sizes, tails, warnings
from seqbayes.filters.particle.checks import Caution, Draws
from seqbayes.filters.particle.cloud import Cloud, Layout
from seqbayes.filters.particle.drawing import Stream, few_jump, key_of, moved_rows
from seqbayes.filters.particle.filter import ParticleFilter, recorded_fields
from seqbayes.filters.particle.snapshots import CloudSnapshots
from seqbayes.filters.particle.still.anchor import Anchor
from seqbayes.filters.particle.still.bridge import importance_draws
from seqbayes.filters.particle.still.metropolis import Chains
from seqbayes.filters.particle.still.patches import Patches
from seqbayes.filters.particle.still.probes import Probes, probed
from seqbayes.filters.particle.still.rare import Search
from seqbayes.filters.particle.still.target import NeedsSampler, Scores, Target, draw_jointly, importance_weighted
from seqbayes.filters.particle.still.tempering import resample_move, temper
from seqbayes.filters.particle.thresholds import DRIFTS, PROBES, RESAMPLE_BELOW, VANISHING, WIDENED, WIDTHS
from seqbayes.filters.protocol import Declined, Reason, Record, Scan
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import History, Likelihood
from seqbayes.transitions import Move

WINDOW = 2**16  # weights that are worked out at once, over rows and particles: few enough to stay in the cache


@attrs.frozen(eq=False)
class StillParticles(ParticleFilter):
    form = "still-particles"

    target: Target
    """The density that the particles are drawn from."""
    limit: float
    """The concentration of the weights at which the particles are refreshed."""
    observations_needed: float
    """How many more observations an improper prior needs before it can be a distribution."""
    probes: Probes | None = None
    """From the first observation on."""
    anchor: Anchor | None = None
    """The particles as they were when they last moved, from the first observation on."""

    @classmethod
    def start(
        cls, priors: dict[str, Distribution], n: int, seed: int, proposal: dict[str, Distribution] | None = None
    ) -> Self:
        """A proposal says what to draw every unknown from, in place of the priors."""
        layout, size = Layout.of(priors), sizes.checked(n, len(priors))
        for name, distribution in (proposal or priors).items():
            if not distribution.proper:
                raise ModelError(
                    f'particles cannot be drawn from {distribution}, the improper prior of "{name}". '
                    f"Use a proper prior, or in Python proposal={{{name!r}: distribution}}{layout.or_a_grid}."
                )
        target, stream = Target(layout, priors, proposal), Stream(key_of(seed), 0, size)
        cloud = Cloud.of(draw_jointly(proposal or priors, layout, stream))
        improper, warning = sum(not prior.proper for prior in priors.values()), None
        if proposal:
            cloud = importance_weighted(target, proposal, cloud)
            warning = None if improper else warnings.about_proposal(cloud)
            cloud = attrs.evolve(cloud, log_evidence=0.0)
        finite_moments = tails.moments_of_priors(priors, layout, cloud.rows)
        target = attrs.evolve(target, layout=attrs.evolve(layout, heavy=tuple(finite_moments)))
        shared = target.layout, cloud, size, stream.key, stream.counter, not improper, finite_moments, warning
        return cls(*shared, target, _first_limit(target, cloud), float(improper))

    @property
    def warning(self) -> str | None:
        found = self.first_warning or warnings.about_genealogy(self.cloud, self.layout, self.asked, still=True)
        if found or self.improper or not self.target.history.may_round:
            return found
        return self.target.history.rounding_warning(*self.points())

    @property
    def improper(self) -> bool:
        return bool(self.observations_needed)

    @property
    def rows(self) -> Array:
        return self.target.unknowns_at(self.cloud.rows)

    @property
    def priors(self) -> Mapping[str, Distribution]:
        return self.target.history.real(self.target.priors) if self.target.first_move is None else {}

    @property
    def supports(self) -> conditions.Supports:
        return self.target.supports()

    @property
    def caution(self) -> Caution:
        move = self.target.first_move
        return Caution(few_jumped=move is not None and few_jump(move, self.layout, self.rows))

    @property
    def log_integral(self) -> float:
        """The log evidence but for a constant, which improper priors have too."""
        return self.cloud.log_evidence

    def going_on_from(self, log_evidence: float) -> Self:
        """The same posterior, with another filter's evidence."""
        if math.isnan(log_evidence):
            return attrs.evolve(self, has_evidence=False)
        target = attrs.evolve(self.target, log_scale=self.target.log_scale + log_evidence - self.cloud.log_evidence)
        return attrs.evolve(self, target=target, cloud=attrs.evolve(self.cloud, log_evidence=log_evidence), anchor=None)

    @property
    def is_repeatable(self) -> bool:
        return all(isinstance(each, Observed) for each in self.target.history.batches)

    def best_fit(self) -> tuple[float, float]:
        history = self.target.history
        if self.probes is None or not history.newest:
            return super().best_fit()
        rows = np.hstack([self.probes.rows, self.cloud.without_dead().rows[:, :: max(1, len(self.cloud) // PROBES)]])
        best = np.nanmax(history.log_value(self.target.scope(rows), or_nan=True))
        return float(best), float(sum(each.weights.sum() for each in history.batches))

    @quiet
    def widened(self, stream: Stream) -> Cloud:
        """Many importance draws from far around the cloud, unless they are worth less than it is."""
        cloud, target = self.cloud.without_dead(), self.target
        with contextlib.suppress(SeqbayesError):  # the model need not make sense so far out
            many = cloud.resampled(stream.fraction(), WIDENED * stream.size)
            chains = Chains(target, target.posterior(), many.rows, many.weights, stream.generator())
            widths, shares = np.array(list(WIDTHS.items())).T
            around = Patches.round(np.zeros((len(widths), len(many.rows))), widths)
            logs, rows = importance_draws(chains, attrs.evolve(around, shares=shares), len(many))
            if (wide := Cloud.of(rows).weighed(logs)) and wide.concentration * self.ess < 1:
                genealogy = attrs.evolve(wide.genealogy, settled=self.error**2)
                cloud = attrs.evolve(wide, log_evidence=cloud.log_evidence, genealogy=genealogy)
        return attrs.evolve(cloud, rows=target.unknowns_at(cloud.rows))

    def draws_within(self, condition: Expr) -> Draws | None:
        if not self.can_look_closer:
            return None
        carried = self.anchor and self.anchor.carried(condition, self.target.history, self.cloud.log_evidence)
        return carried or self.as_anchor().sought(Search.draws_within, condition)

    def draws_beyond(self, quantity: Expr, chance: float) -> Iterator[Draws]:
        """From tails that are a few times as likely. The anchor's are the same on each row, so they are sought once."""
        tries = [(self.anchor, factor) for factor in DRIFTS if self.anchor and self.anchor.cloud is not self.cloud]
        for anchor, factor in [*tries, (self.as_anchor(), 1)] if chance > VANISHING and self.can_look_closer else ():
            start = anchor.sought(Search.threshold, quantity, 3 * factor * chance)
            if start is not None and (within := self.draws_within(call(">=", quantity, Constant(start)))):
                yield within

    def average(self, chances: Callable[[Scope], Array]) -> float | None:
        return self.as_anchor().sought(Search.average, chances) if self.can_look_closer else None

    def as_anchor(self) -> Anchor:
        if self.anchor and self.anchor.cloud is self.cloud:
            return self.anchor
        return Anchor(self.target, self.cloud, self.key, self.counter)

    def reweighed(self, likelihood: Likelihood) -> Self:
        """An update with no moves and no checks, for a likelihood that leaves some weight."""
        cloud = self.cloud.without_dead()
        weighed = cloud.weighed(likelihood.log_value(self.target.scope(cloud.rows)))
        assert weighed is not None
        return attrs.evolve(self, cloud=weighed, target=self.target.given(likelihood))

    def update(self, likelihood: Likelihood) -> Self:
        """Reweigh; temper if that was too sharp; and consult the probes."""
        target, start, stream = self.target, self.cloud.without_dead(), self.stream()
        if not (target.history.newest or target.proposal):
            target = attrs.evolve(target, log_scale=start.log_evidence)
        scope = target.scope(start.rows)
        if (cloud := start.weighed(likelihood.log_value(scope))) is None:
            raise warnings.impossible(likelihood, scope, self.layout)
        later, limit = target.given(likelihood), self.limit
        # A function may stand for any number of observations.
        if self.improper and isinstance(likelihood, Observed) and self.observations_needed > likelihood.weights.sum():
            needed = float(self.observations_needed - likelihood.weights.sum())
            return self.following(stream, cloud=cloud, target=later, observations_needed=needed)
        if is_sharp := cloud.concentration > limit:
            target = target.folded()
            later = attrs.evolve(target, proposal=None).given(likelihood).folded()
            cloud = temper(target, later, start, likelihood, stream)
            limit = 1 / (len(cloud) * RESAMPLE_BELOW)
        probes = self.probes and self.probes.after(likelihood, target, start, cloud)
        if probes is None or is_sharp or probes.are_ahead:
            cloud, probes = probed(target, start, later, cloud, stream, probes.leads if probes else None)
        anchor = (
            self.anchor if self.anchor and cloud.rows is start.rows else Anchor(later, cloud, self.key, stream.counter)
        )
        changes = {"target": later, "probes": probes, "anchor": anchor, "observations_needed": 0.0, "limit": limit}
        return self.following(stream, cloud=cloud, **changes)

    def predict(self, move: Move) -> Self:
        """Only a move that opens the series can be taken. Before any other, the cloud grows if it will have to."""
        if self.improper:
            raise ModelError("an improper belief cannot move. Observe something first, or give proper priors.")
        stream, target, cloud = self.stream(), self.target, self.cloud.without_dead()
        if not (target.history.newest or target.first_move or target.proposal):
            with contextlib.suppress(NeedsSampler):
                moved_rows(move, self.layout, cloud.rows, scores := Scores([], stream))
                opened = attrs.evolve(cloud, rows=np.vstack([cloud.rows, *scores.rows]))
                return self.following(stream, cloud=opened, target=attrs.evolve(target, first_move=move))
        if (least := sizes.least_for(move, self.asked, len(self.unknowns))) > len(cloud):
            stream.size = least
            cloud = resample_move(target, cloud, target.posterior(), stream)
        raise Declined(Reason.MOVES, (attrs.evolve(self, cloud=cloud, counter=stream.counter, anchor=None), move))

    def scan(self, steps: Steps, *, keep: bool = False) -> Scan | None:
        if self.improper or self.finite_moments:
            return None
        steps = steps.before(steps.moves)
        in_bulk = steps.likelihoods and all(len(likelihood) == len(steps) for likelihood in steps.likelihoods)
        if not in_bulk:
            return Scan.joined(self.row_by_row(steps), keep=keep)
        known: dict[int, StillParticles] = {0: self}  # by the rows taken, so that no query has the moves made again

        def scans(start: int, stop: int) -> Generator[Scan, None, None]:
            for scan in _scans(known[start], steps.take(slice(start, stop))):
                start += len(scan)
                if keep:
                    known[start] = scan.final
                yield scan

        def filter_at(row: int) -> StillParticles:
            collections.deque(scans(next(k for k in range(row + 1, -1, -1) if k in known), row + 1), 0)
            return known[row + 1]

        whole = Scan.joined(scans(0, len(steps)), keep=keep)
        return whole and attrs.evolve(whole, replay=filter_at if keep else None)

    def record(self) -> Record:
        target, move = self.target, self.target.first_move
        return {
            **super().record(),
            "priors": list(target.priors.items()),
            "proposal": target.proposal and list(target.proposal.items()),
            "first_move": move and {"transitions": list(move.transitions.items()), "given": list(move.scope.items())},
            "observations": target.history.batches,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        layout, cloud, *_ = shared = recorded_fields(record)
        move, seen = record["first_move"], tuple(record["observations"])
        if move is not None:
            covariates, steps = dict(move["given"]), dict(move["transitions"])
            move = Move.read(steps, layout.names, covariates.pop("dt"), covariates)
        proposal = record["proposal"] and dict(record["proposal"])
        history = functools.reduce(History.add, seen, History()).folded()
        target = Target(layout, dict(record["priors"]), proposal, move, history)
        needed = sum(not prior.proper for prior in target.priors.values()) - sum(each.weights.sum() for each in seen)
        limit = 1 / (len(cloud) * RESAMPLE_BELOW) if seen else _first_limit(target, cloud)
        return cls(*shared, target, limit, max(float(needed), 0.0))


def _first_limit(target: Target, cloud: Cloud) -> float:
    if not target.proposal and tails.are_long(cloud, target.layout):
        return 0.0  # the first observation will then put defensive samples in those tails
    proper = all(prior.proper for prior in target.priors.values())
    return (cloud.concentration if proper else 1 / len(cloud)) / RESAMPLE_BELOW


def _scans(particles: StillParticles, steps: Steps) -> Generator[Scan, None, None]:
    """A row that needs more than reweighing goes the plain way, so every decision is made in one place."""
    row, window, widest = 0, 4, max(1, WINDOW // (len(particles.cloud) * len(steps.likelihoods)))
    while row < len(steps):
        ahead, count = steps.take(slice(row, row + min(window, widest))), 0
        if scan := _reweighed(particles, ahead):
            yield scan
            particles, count = scan.final, len(scan)
        row, window = row + count, 2 * count + 1
        if count < len(ahead):
            yield (scan := Scan.of_row(particles, steps, row))
            particles, row = scan.final, row + 1


@quiet
def _reweighed(particles: StillParticles, steps: Steps) -> Scan | None:
    """As many of the rows as leave the weights even enough, and the probes behind."""
    cloud, target, rows, sensors = particles.cloud, particles.target, particles.rows, len(steps.likelihoods)
    if (probes := particles.probes) is None:
        return None
    try:
        both = target.scope(np.hstack([cloud.rows, probes.rows]))
        running = _running(steps, both, np.concatenate([cloud.log_weights, -probes.slack]))
    except SeqbayesError:
        return None
    logs, scores = running[:, : len(cloud)], running[:, len(cloud) :]
    peaks = logs.max(axis=1)
    np.exp(weights := logs - peaks[:, None], out=weights)
    totals = weights.sum(axis=1)
    concentrations = dot(weights, weights) / totals**2
    log_totals = np.log(totals)
    gains = peaks + log_totals
    calm = (concentrations <= particles.limit) & ~(scores > gains[:, None]).any(axis=1)
    if not (count := int(np.argmin(np.r_[calm, False])) // sensors):
        return None
    ends, last = slice(sensors - 1, count * sensors, sensors), count * sensors - 1
    concentrations, log_evidence = concentrations[ends], cloud.log_evidence + gains[ends]
    weights *= 1 / totals[:, None]
    weights = weights[ends]
    snapshots = [
        CloudSnapshots(particles.layout, rows[:, None], weights, cloud.genealogy.ancestors[None], particles.caution)
    ]
    columns = particles.layout.summaries(rows, weights)
    columns |= particles.evidence_columns(log_evidence, cloud.error(concentrations))
    following = target
    for likelihood in steps.take(slice(count)).likelihoods:
        following = following if likelihood.is_empty else following.given(likelihood)
    if following is target:
        return Scan(columns, particles, snapshots=snapshots)
    log_weights = logs[last] - peaks[last] - log_totals[last]
    cloud = Cloud(cloud.rows, log_weights, float(concentrations[-1]), float(log_evidence[-1]), cloud.genealogy)
    probes = attrs.evolve(probes, slack=gains[last] - scores[last])
    return Scan(columns, attrs.evolve(particles, cloud=cloud, target=following, probes=probes), snapshots=snapshots)


def _running(steps: Steps, scope: Scope, running: Array) -> Array:
    """The running total at each point after each likelihood: row by row, and sensor by sensor within a row."""
    each_sensor = [likelihood.log_rows(scope) for likelihood in steps.likelihoods]
    totals = np.empty((len(steps) * len(each_sensor), len(running)))
    for index, line in enumerate(totals):
        row, sensor = divmod(index, len(each_sensor))
        running = np.add(running, each_sensor[sensor][row], out=line)
    return totals
