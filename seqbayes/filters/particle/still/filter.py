"""Particles while nothing has moved.

The posterior can then be evaluated anywhere, so a sharp observation is tempered, and Metropolis steps part the copies
that resampling makes. Most rows only multiply the weights, and a series takes those in bulk.
"""

import contextlib
import functools
from collections.abc import Generator, Mapping
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, dot, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.base import Observed
from seqbayes.errors import ModelError, SeqbayesError
from seqbayes.expr import Scope
from seqbayes.filters.particle import doubts, sizes, tails
from seqbayes.filters.particle.cloud import RESAMPLE_BELOW, Cloud
from seqbayes.filters.particle.drawing import Stream, key_of, moved_rows
from seqbayes.filters.particle.filter import ParticleFilter, recorded_fields
from seqbayes.filters.particle.layout import Layout
from seqbayes.filters.particle.still.probes import Scouts
from seqbayes.filters.particle.still.target import NeedsSampler, Scores, Source, draw_jointly, importance_weighted
from seqbayes.filters.particle.still.tempering import absorb, enlarged
from seqbayes.filters.protocol import Declined, Reason, Record, Scan
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import History, Likelihood
from seqbayes.transitions import Move

WINDOW = 2**16  # weights that are worked out at once, over rows and particles: few enough to stay in the cache


@attrs.frozen(eq=False)
class StillParticles(ParticleFilter):
    form = "still-particles"

    source: Source
    """The density that the particles are drawn from."""
    limit: float
    """The concentration of the weights at which the particles are refreshed."""
    owed: float
    """How many more observations an improper prior needs before it can be a distribution."""
    scouts: Scouts | None = None
    """From the first observation on."""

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
                    f"Give a proper prior, or proposal={{{name!r}: distribution}} to draw from, or use a Grid."
                )
        source, stream = Source(layout, priors, proposal), Stream(key_of(seed), 0, size)
        cloud = Cloud.of(draw_jointly(proposal or priors, layout, stream))
        improper, warning = sum(not prior.proper for prior in priors.values()), None
        if proposal:
            cloud = importance_weighted(source, proposal, cloud)
            warning = None if improper else doubts.about_proposal(cloud)
            cloud = attrs.evolve(cloud, log_evidence=0.0)
        orders = tails.prior_orders(priors, layout, cloud.rows)
        source = attrs.evolve(source, layout=attrs.evolve(layout, heavy=tuple(orders)))
        shared = source.layout, cloud, size, stream.key, stream.counter, not improper, orders, warning
        return cls(*shared, source, _first_limit(source, cloud), float(improper))

    @property
    def warning(self) -> str | None:
        return self.first_warning or doubts.about_lineage(self.cloud, self.unknowns, self.asked, still=True)

    @property
    def improper(self) -> bool:
        return bool(self.owed)

    @property
    def rows(self) -> Array:
        return self.source.unknowns_at(self.cloud.rows)

    @property
    def priors(self) -> Mapping[str, Distribution]:
        return self.source.priors if self.source.opening is None else {}

    def update(self, likelihood: Likelihood) -> Self:
        """Reweigh; temper if that was too sharp; and consult the scouts."""
        source, start, stream = self.source, self.cloud.without_dead(), self.stream()
        scope = source.scope(start.rows)
        if (cloud := start.weighed(likelihood.log_value(scope))) is None:
            raise doubts.impossible(likelihood, scope)
        later, limit = source.given(likelihood), self.limit
        # A function may stand for any number of observations.
        if self.owed and isinstance(likelihood, Observed) and (owed := self.owed - likelihood.weights.sum()) > 0:
            return self.following(stream, cloud=cloud, source=later, owed=float(owed))
        scouts = None
        if cloud.concentration > limit:
            cloud = absorb(source := source.folded(), start, likelihood, stream)
            later = attrs.evolve(source, proposal=None).given(likelihood).folded()
            limit = 1 / (len(cloud) * RESAMPLE_BELOW)
        elif self.scouts:
            scouts = self.scouts.after(likelihood, source, start, cloud)
        about_to_move = source.opening and not source.history.newest
        if scouts.are_ahead if scouts else not about_to_move:
            climb = scouts is not None and not cloud.lineage.collapsed
            scouts = Scouts.sent(later, cloud, stream.generator(), climb=climb)
            cloud = cloud.as_collapsed() if scouts.are_ahead else cloud
        return self.following(stream, cloud=cloud, source=later, scouts=scouts, owed=0.0, limit=limit)

    def predict(self, move: Move) -> Self:
        """Only a move that opens the series can be taken. Before any other, the cloud grows if it will have to."""
        if self.owed:
            raise ModelError("an improper belief cannot move. Observe something first, or give proper priors.")
        stream, source, cloud = self.stream(), self.source, self.cloud.without_dead()
        if not (source.history.newest or source.opening or source.proposal):
            with contextlib.suppress(NeedsSampler):
                moved_rows(move, self.layout, cloud.rows, scores := Scores([], stream))
                opened = attrs.evolve(cloud, rows=np.vstack([cloud.rows, *scores.rows]))
                return self.following(stream, cloud=opened, source=attrs.evolve(source, opening=move))
        if (least := sizes.least_for(move, self.asked, len(self.unknowns))) > len(cloud):
            stream.size = least
            cloud = enlarged(source, cloud, stream)
        raise Declined(Reason.MOVES, (attrs.evolve(self, cloud=cloud, counter=stream.counter), move))

    def scan(self, steps: Steps) -> Scan | None:
        if self.owed or self.orders:
            return None
        steps = steps.before(steps.moves)
        in_bulk = steps.likelihoods and all(len(likelihood) == len(steps) for likelihood in steps.likelihoods)
        return Scan.joined(self._scans(steps) if in_bulk else self.row_by_row(steps))

    def _scans(self, steps: Steps) -> Generator[Scan, None, None]:
        """A row that needs more than reweighing goes the plain way, so every decision is made in one place."""
        particles, row = self, 0
        window, widest = 4, max(1, WINDOW // (len(self.cloud) * len(steps.likelihoods)))
        while row < len(steps):
            ahead, count = steps.take(slice(row, row + min(window, widest))), 0
            if scan := _reweighed(particles, ahead):
                yield scan
                particles, count = scan.final, len(scan)
            row, window = row + count, 2 * count + 1
            if count < len(ahead):
                yield (scan := Scan.of_row(particles, steps, row))
                particles, row = scan.final, row + 1

    def record(self) -> Record:
        source, move = self.source, self.source.opening
        return {
            **super().record(),
            "priors": list(source.priors.items()),
            "proposal": source.proposal and list(source.proposal.items()),
            "first_move": move and {"transitions": list(move.transitions.items()), "given": list(move.scope.items())},
            "observations": source.history.batches,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        layout, cloud, *_ = shared = recorded_fields(record)
        move, seen = record["first_move"], tuple(record["observations"])
        if move is not None:
            covariates = dict(move["given"])
            move = Move.read(dict(move["transitions"]), layout.names, covariates.pop("dt"), covariates)
        proposal = record["proposal"] and dict(record["proposal"])
        source = Source(
            layout, dict(record["priors"]), proposal, move, functools.reduce(History.add, seen, History()).folded()
        )
        owed = sum(not prior.proper for prior in source.priors.values()) - sum(each.weights.sum() for each in seen)
        limit = 1 / (len(cloud) * RESAMPLE_BELOW) if seen else _first_limit(source, cloud)
        return cls(*shared, source, limit, max(float(owed), 0.0))


def _first_limit(source: Source, cloud: Cloud) -> float:
    if not source.proposal and tails.are_long(cloud, source.layout):
        return 0.0  # the first observation will then post guards in those tails
    proper = all(prior.proper for prior in source.priors.values())
    return (cloud.concentration if proper else 1 / len(cloud)) / RESAMPLE_BELOW


@quiet
def _reweighed(particles: StillParticles, steps: Steps) -> Scan | None:
    """As many of the rows as leave the weights even enough, and the scouts behind."""
    cloud, source, rows, sensors = particles.cloud, particles.source, particles.rows, len(steps.likelihoods)
    if (scouts := particles.scouts) is None:
        return None
    try:
        scores = _running(steps, source.scope(scouts.rows), -scouts.slack)
    except SeqbayesError:
        return None
    logs = _running(steps, particles.layout.scope(rows), cloud.log_weights)
    peaks = logs.max(axis=1)
    logs -= peaks[:, None]
    weights = np.exp(logs)
    totals = weights.sum(axis=1)
    concentrations = dot(weights, weights) / totals**2
    log_totals = np.log(totals)
    gains = peaks + log_totals
    calm = (concentrations <= particles.limit) & ~(scores > gains[:, None]).any(axis=1)
    if not (count := int(np.argmin(np.r_[calm, False])) // sensors):
        return None
    ends, last = slice(sensors - 1, count * sensors, sensors), count * sensors - 1
    concentrations, log_evidence = concentrations[ends], cloud.log_evidence + gains[ends]
    columns = particles.layout.summaries(rows, weights[ends] / totals[ends, None])
    columns |= particles.evidence_columns(log_evidence, cloud.error(concentrations))
    following = source
    for likelihood in steps.take(slice(count)).likelihoods:
        following = following if likelihood.is_empty else following.given(likelihood)
    if following is source:
        return Scan(columns, particles)
    log_weights = logs[last] - log_totals[last]
    cloud = Cloud(cloud.rows, log_weights, float(concentrations[-1]), float(log_evidence[-1]), cloud.lineage)
    scouts = attrs.evolve(scouts, slack=gains[last] - scores[last])
    return Scan(columns, attrs.evolve(particles, cloud=cloud, source=following, scouts=scouts))


def _running(steps: Steps, scope: Scope, running: Array) -> Array:
    """The running total at each point after each likelihood: row by row, and sensor by sensor within a row."""
    each_sensor = [likelihood.log_rows(scope) for likelihood in steps.likelihoods]
    totals = np.empty((len(steps) * len(each_sensor), len(running)))
    for index, line in enumerate(totals):
        row, sensor = divmod(index, len(each_sensor))
        running = np.add(running, each_sensor[sensor][row], out=line)
    return totals
