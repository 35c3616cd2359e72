"""The joint normal distribution that Normal and Flat priors make."""

import attrs
import numpy as np

from seqbayes.arrays import quiet
from seqbayes.dist import Distribution
from seqbayes.expr import Scope
from seqbayes.filters.exact.kalman.factors import Normals
from seqbayes.filters.exact.kalman.plan import read_conditionals, unit_inverse
from seqbayes.filters.exact.tiles import log_fates

SMALLEST_SD = 1e-150


@quiet
def normals_of(priors: dict[str, Distribution], scope: Scope) -> Normals | None:
    """One for each entry of the scope, or one alone if the priors use none. One that cannot be held is dead."""
    unknowns, flat = tuple(priors), np.array([not prior.proper for prior in priors.values()])
    looks_ahead = any(not prior.names.isdisjoint(unknowns[i:]) for i, prior in enumerate(priors.values()))
    if looks_ahead or (conditionals := read_conditionals(priors, unknowns, scope)) is None:
        return None
    slopes, offsets, sds = conditionals
    lower = unit_inverse(np.eye(len(unknowns)) - slopes)
    means, variances = np.vecdot(lower, offsets[:, None]), np.where(flat, -1.0, np.square(sds))
    start = Normals.from_factors(unknowns, means.T, variances.T, lower.transpose(1, 2, 0))
    sound = np.isfinite(start.columns).all(axis=0) & ((sds >= SMALLEST_SD) | (sds == 0)).all(axis=1)
    if not sound.all():
        expressions = [expr for prior in priors.values() for expr in prior.expressions]
        start.columns[-1] = log_fates(sound, expressions, {**scope, **dict.fromkeys(unknowns, 1.0)})
        start.bury()
    return attrs.evolve(start, proper=not flat.any())
