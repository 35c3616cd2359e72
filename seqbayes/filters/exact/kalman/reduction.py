"""A query with no closed form depends on the unknowns through only a few linear combinations of them, as a rule.

`exp(a + b + c) * d` uses four unknowns but two combinations. Written in that many standard normals, it fits a grid.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist import Distribution, Normal
from seqbayes.errors import AccuracyWarning, Answer
from seqbayes.expr import Call, Constant, Expr, Name, as_affine, call
from seqbayes.filters.exact.kalman.factors import Normals
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.protocol import MOST_UNKNOWNS, USUAL, Filter
from seqbayes.marginals import Univariate

Reply = TypeVar("Reply", Univariate, Answer)

DRAWN = (
    "this query is not linear in the unknowns that are integrated exactly, and uses too many for a grid. It comes from "
    "particles, and is less accurate than the belief. Ask about a sum of those unknowns, or accept Particle's accuracy."
)
_INDEPENDENT = 1e-10  # a combination counts as new if this part of its sd is not explained by the others


def reduce_to_normals(normals: Normals, expressions: Sequence[Expr]) -> tuple[tuple[str, ...], dict[str, Expr]]:
    """The names of the fewest standard normals that the expressions need, and each unknown in terms of those."""
    basis = np.empty((0, len(normals.unknowns)))
    for part in dict.fromkeys(part for expr in expressions for part in affine_parts(expr, normals.unknowns)):
        if combination := normals.combination(part, {}):
            new = whole = combination[1][:, 0]
            for _ in range(2):  # Gram-Schmidt is accurate if it is done twice
                new = new - basis @ new @ basis
            if np.linalg.norm(new) > _INDEPENDENT * np.linalg.norm(whole):
                basis = np.vstack([basis, new / np.linalg.norm(new)])
    names = tuple(f"z{i + 1}" for i in range(len(basis)))
    slopes = normals.roots[0] @ basis.T
    forms = zip(normals.unknowns, normals.means[:, 0], slopes, strict=True)
    return names, {unknown: affine_expr(mean, row, names) for unknown, mean, row in forms}


def affine_parts(expr: Expr, unknowns: tuple[str, ...]) -> Iterator[Expr]:
    """The largest parts that are affine in the unknowns."""
    if not expr.names.isdisjoint(unknowns) and as_affine(expr, unknowns):
        yield expr
    elif isinstance(expr, Call):
        for child in expr.children:
            yield from affine_parts(child, unknowns)


def affine_expr(offset: float, slopes: Array, names: Sequence[str]) -> Expr:
    total: Expr = Constant(float(offset))
    for slope, name in zip(slopes.tolist(), names, strict=True):
        if slope:
            total = call("+", total, call("*", Constant(slope), Name(name)))
    return total


def ask_of_normals(names: tuple[str, ...], ask: Callable[[Filter], Reply]) -> Reply:
    """Put any query to these independent standard normals: on a grid if they fit, or else on particles."""
    priors: dict[str, Distribution] = dict.fromkeys(names or ("z1",), Normal(mean=0, sd=1))
    if len(priors) <= MOST_UNKNOWNS:
        return ask(StillGrid.of(priors))
    return ask(StillParticles.start(priors, USUAL.particles, USUAL.seed)).with_warnings([AccuracyWarning(DRAWN)])
