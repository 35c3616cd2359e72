"""Families of two or three unknowns whose posterior is a curved ridge, and yet has a closed form."""

import numpy as np
from scipy import special, stats
from scipy.optimize import brentq

from benchmarks.sweep import references
from benchmarks.sweep.draws import Model, condition, prediction
from seqbayes import dist


def banana(draw):
    """Independent normals in disguise: `x`, what `y` has over a parabola in `x`, and what `z` has over `x * y`."""
    size, rows, unit = draw.choice([2, 3]), draw.rows(5), draw.unit()
    bend, twist, noise = draw.signed(0.05, 1), draw.signed(0.02, 0.2), draw.between(0.1, 3)
    x, over = f"x / {unit}", f"(y - {bend} * (x / {unit}) ** 2)"
    priors = {
        "x": dist.Normal(mean=0, sd=unit),
        "y": dist.Normal(mean=f"{bend} * ({x}) ** 2", sd=1),
        "z": dist.Normal(mean=f"{twist} * {x} * y", sd=1),
    }
    y = draw.truth(6) + noise * draw.normal(size=rows)
    read = references.kalman("y", y, 1.0, noise, [0], [1])
    mean, sd = (column[-1] for column in read.moments["y"])
    scores = [x, f"({over} - {mean}) / {sd}", f"(z - {twist} * {x} * y)"][:size]

    weights, centre, p = draw.normal(size=size), draw.normal(size=size), draw.small()
    line = " + ".join(f"{w} * {score}" for w, score in zip(weights / np.linalg.norm(weights), scores, strict=True))
    distance = " + ".join(f"({score} - {c}) ** 2" for score, c in zip(scores, centre, strict=True))
    ball, scatter = stats.ncx2(size, centre @ centre), draw.between(0.1, 3)
    queries = [
        condition(f"{line} > {stats.norm.isf(p)}", p),
        condition(f"{distance} < {ball.ppf(p)}" if draw.chance(0.5) else f"{distance} > {ball.isf(p)}", p),
        prediction(dist.Normal(mean=line, sd=scatter), stats.norm.ppf(p, 0, np.hypot(1, scatter)), p),
    ]
    answer = references.every_row(read.log_evidence, stats.norm(0, unit).ppf, x=(np.zeros(rows), np.full(rows, unit)))
    observed = dist.Normal(mean=over, sd=noise).observe(y)
    return Model(dict(list(priors.items())[:size]), observed, answer, queries=queries)


def shares(draw):
    """Streams of events, of which only the sum is counted. That says nothing of their shares, which stay Dirichlet."""
    names, rows, unit = "abc"[: draw.choice([2, 3])], draw.rows(20), draw.unit()
    shapes, exposure, total = [draw.between(1, 10) for _ in names], draw.between(0.1, 5), " + ".join(names)
    counts = draw.poisson(exposure * draw.gamma(sum(shapes)), rows)
    constants = counts * np.log(exposure) - special.gammaln(counts + 1)
    summed = references.gamma(sum(shapes), 1, counts, np.full(rows, exposure), constants)
    (means, sds), share = summed.moments["x"], stats.beta(shapes[0], sum(shapes[1:]))
    mean, square = means * share.mean(), (means**2 + sds**2) * share.moment(2)

    scores = np.linspace(-8, 8, 1601)
    sums, weights = summed.quantile(special.ndtr(scores)), special.softmax(-(scores**2) / 2)

    def quantile(p):
        return unit * np.exp(brentq(lambda u: weights @ share.cdf(np.exp(u) / sums) - p, -60, np.log(sums[-1])))

    p, shape, rate = draw.small(), sum(shapes) + counts.sum(), 1 + rows * exposure
    wait = stats.lomax(shape, scale=rate)
    queries = [
        condition(f"a / ({total}) > {share.isf(p)}" if draw.chance(0.5) else f"a / ({total}) < {share.ppf(p)}", p),
        condition(f"a / ({total}) < {share.ppf(p**0.5)} and {total} > {unit * summed.quantile(1 - p**0.5)}", p),
        prediction(dist.Exponential(rate=f"({total}) / {unit}"), wait.isf(p), p, upper=True),
    ]
    return Model(
        {name: dist.Gamma(shape=shape, rate=1 / unit) for name, shape in zip(names, shapes, strict=True)},
        dist.Poisson(mean=f"{exposure / unit} * ({total})").observe(counts),
        references.every_row(summed.log_evidence, quantile, a=(unit * mean, unit * np.sqrt(square - mean**2))),
        queries=queries,
    )


FAMILIES = [banana, shares]
