"""Whole series at speed. The result is that of the row-by-row loop, up to rounding.

Most rows only multiply the weights and perhaps move the particles. Those are taken in bulk. A row that needs more
(tempering, a second try, an error message) goes the plain way, so every decision is made in one place.
"""

import contextlib
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from seqbayes.arrays import Array, dot, quiet
from seqbayes.errors import SeqbayesError
from seqbayes.expr import Scope
from seqbayes.filters.particle import sizes
from seqbayes.filters.particle.bootstrap.compiled import Runner
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.steps import Steps, Stretch
from seqbayes.kernels.tape import run_passes
from seqbayes.transitions import Move

if TYPE_CHECKING:
    from seqbayes.filters.particle.filter import Particle

WINDOW = 2**16  # weights that are worked out at once, over rows and particles: few enough to stay in the cache
ROW_SECONDS, PARTICLE_SECONDS = 3e-4, 4e-8  # about what NumPy needs for a row, and for each particle in it

Piece = tuple[dict[str, Any], "Particle"]
"""The columns of some rows, and the belief after them."""


def scan(belief: "Particle", steps: Steps) -> Stretch | None:
    if belief._owed or belief._orders:
        return None
    enlarging = [m for m in steps.moves if sizes.least_for(m, belief._least, len(belief.unknowns)) > belief._least]
    if not len(steps := steps.take(slice(_rows_before(enlarging, steps)))):
        return None
    if belief._source:
        pieces = _still(belief, steps)
    elif belief._layout.states or _is_short(belief, steps):
        pieces = _plain(belief, steps)
    else:
        pieces = Runner(belief, steps).pieces()
    taken: list[dict[str, Any]] = []
    warning = belief.warning
    with contextlib.suppress(SeqbayesError), contextlib.closing(pieces):
        for columns, following in pieces:
            if following.warning != warning:
                break
            taken.append(columns)
            belief = following
    return Stretch({name: np.hstack([each[name] for each in taken]) for name in taken[0]}, belief) if taken else None


def _rows_before(moves: Sequence[Move], steps: Steps) -> int:
    """How many rows pass before any of these moves acts."""
    firsts = [np.flatnonzero(move.dt)[:1] for move in moves if move.transitions]
    return int(np.concatenate([*firsts, [len(steps)]]).min())


def _is_short(belief: "Particle", steps: Steps) -> bool:
    return (
        run_passes.choose(len(steps) * (ROW_SECONDS + PARTICLE_SECONDS * belief._cloud.rows.size)) is run_passes.plain
    )


def _plain(belief: Any, steps: Steps) -> Generator[Piece, None, None]:
    for row in range(len(steps)):
        belief = steps.apply(belief, row)
        yield belief._summary(), belief


def _still(belief: Any, steps: Steps) -> Generator[Piece, None, None]:
    """The rows before the first move."""
    row, stop = 0, _rows_before(steps.moves, steps)
    if not steps.likelihoods or any(len(likelihood) != len(steps) for likelihood in steps.likelihoods):
        yield from _plain(belief, steps.take(slice(stop)))
        return
    window, widest = 4, max(1, WINDOW // (len(belief._cloud) * len(steps.likelihoods)))
    while row < stop:
        ahead = steps.take(slice(row, min(row + min(window, widest), stop)))
        count, piece = _reweighed(belief, ahead)
        if piece:
            yield piece
            row, belief = row + count, piece[1]
        if count < len(ahead):
            row, belief = row + 1, steps.apply(belief, row)
            yield belief._summary(), belief
        window = 2 * count + 1


@quiet
def _reweighed(belief: "Particle", steps: Steps) -> tuple[int, Piece | None]:
    """As many of the rows as leave the weights even enough, and the scouts behind."""
    cloud, source, rows, sensors = belief._cloud, belief._source, belief._rows, len(steps.likelihoods)
    assert source is not None
    if (scouts := belief._scouts) is None:
        return 0, None
    try:
        scores = _running(steps, source.scope(scouts.rows), -scouts.slack)
    except SeqbayesError:
        return 0, None
    logs = _running(steps, belief._layout.scope(rows), cloud.log_weights)
    peaks = logs.max(axis=1)
    logs -= peaks[:, None]
    weights = np.exp(logs)
    totals = weights.sum(axis=1)
    concentrations = dot(weights, weights) / totals**2
    log_totals = np.log(totals)
    gains = peaks + log_totals
    calm = (concentrations <= belief._limit) & ~(scores > gains[:, None]).any(axis=1)
    if not (count := int(np.argmin(np.r_[calm, False])) // sensors):
        return 0, None
    ends, last = slice(sensors - 1, count * sensors, sensors), count * sensors - 1
    concentrations, log_evidence = concentrations[ends], cloud.log_evidence + gains[ends]
    columns = belief._layout.summaries(rows, weights[ends] / totals[ends, None])
    columns |= belief._evidence_columns(log_evidence, cloud.error(concentrations))
    following = source
    for likelihood in steps.take(slice(count)).likelihoods:
        following = following if likelihood.is_empty else following.given(likelihood)
    if following is source:
        return count, (columns, belief)
    log_weights = logs[last] - log_totals[last]
    cloud = Cloud(cloud.rows, log_weights, float(concentrations[-1]), float(log_evidence[-1]), cloud.lineage)
    scouts = attrs.evolve(scouts, slack=gains[last] - scores[last])
    return count, (columns, belief._replace(_cloud=cloud, _source=following, _scouts=scouts))


def _running(steps: Steps, scope: Scope, running: Array) -> Array:
    """The running total at each point after each likelihood: row by row, and sensor by sensor within a row."""
    each_sensor = [likelihood.log_rows(scope) for likelihood in steps.likelihoods]
    totals = np.empty((len(steps) * len(each_sensor), len(running)))
    for index, line in enumerate(totals):
        row, sensor = divmod(index, len(each_sensor))
        running = np.add(running, each_sensor[sensor][row], out=line)
    return totals
