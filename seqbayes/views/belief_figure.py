"""A belief as the arrays of its picture. Only marginals and draws are asked for, so every kind of belief has one."""

import itertools
from collections.abc import Sequence

import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.errors import AccuracyWarning
from seqbayes.expr import Label, Name, as_numbers, label_text
from seqbayes.filters.protocol import Filter
from seqbayes.hidden import shown
from seqbayes.marginals import Univariate, of_law
from seqbayes.marginals.univariate import Undefined
from seqbayes.plots.still import Absent, Chances, Density, Joint, Side
from seqbayes.plots.style import STATES, Panel
from seqbayes.plots.text import Glossary
from seqbayes.plots.timed import is_skewed

MOST_UNKNOWNS = 12
_MOST_PAIRS = 3
_MOST_BARS = 12
_OUTLINE = np.array([0.002, 0.05, 0.5, 0.95, 0.998])
_WIDEST = 12  # a picture widens to take in the prior, up to this many times the posterior's own width
_POINTS = 160
_DRAWS, _CELLS = 200_000, 90


@quiet
def belief_panels(
    belief: Filter, prior: Filter | None, labels: Glossary, warnings: list[AccuracyWarning]
) -> list[Panel]:
    """A panel for each unknown, and then for the pairs that are most strongly correlated."""
    names = shown(belief.unknowns)[:MOST_UNKNOWNS]
    panels = {name: _one(belief, prior, name, labels[name], warnings) for name in names}
    smooth = {name: panel for name, panel in panels.items() if isinstance(panel, Density) and not panel.discrete}
    return [*panels.values(), *(_pairs(belief, smooth) if len(smooth) > 1 else ())]


def listed_states(belief: Filter, name: str) -> tuple[Label, ...]:
    """The states of an unknown, unless it has none or they are many numbers, which are better seen along an axis."""
    states = belief.states.get(name, ())
    numeric = len(states) > len(STATES) and np.isfinite([as_numbers(state) for state in states]).all()
    return () if numeric else states


def likeliest(labels: Sequence[Label], chances: Array, most: int) -> tuple[tuple[str, ...], Array]:
    """The states that matter, in their own order, and then the others as one. `chances` has a row for each state."""
    texts = tuple(map(label_text, labels))
    if len(labels) <= most:
        return texts, chances
    kept = np.sort(np.argsort(-np.nansum(chances, axis=1), kind="stable")[: most - 1])
    others = np.delete(chances, kept, axis=0).sum(axis=0)
    return (*(texts[i] for i in kept), f"{len(labels) - len(kept):,} others"), np.vstack([chances[kept], others])


def chances_of(belief: Filter, name: str, states: Sequence[Label]) -> Array:
    summary = belief.summary()
    if all(f"{name}_{label_text(state)}" in summary for state in belief.states[name]):
        return np.array([summary.get(f"{name}_{label_text(state)}", 0.0) for state in states])
    return np.asarray(belief.marginal(Name(name)).pmf(list(states)))


def _one(belief: Filter, prior: Filter | None, name: str, title: str, warnings: list[AccuracyWarning]) -> Panel:
    if states := listed_states(belief, name):
        beliefs = [belief, *([prior] if prior is not None and name in prior.states else [])]
        labels, chances = likeliest(states, np.array([chances_of(b, name, states) for b in beliefs]).T, _MOST_BARS)
        if np.isfinite(chances[:, 0]).all():
            return Chances(title, labels, chances[:, 0], chances[:, 1] if np.isfinite(chances[:, 1:]).any() else None)
    after, before = belief.marginal(Name(name)), _prior_marginal(prior or belief, name, prior is not None)
    panel = _of_marginal(title, after, before, dear=belief.kind in ("grid", "mixture"))
    warnings += after.take_warnings() + (before.take_warnings() if before else [])
    return panel


def _of_marginal(name: str, after: Univariate, before: Univariate | None, *, dear: bool) -> Panel:
    if isinstance(after, Undefined) or not np.isfinite(outline := after.quantile(_OUTLINE)).all():
        return Absent(name, "no probabilities yet")
    if outline[0] == outline[-1]:
        return Chances(name, (label_text(float(outline[0])),), np.array([after.chance(outline[0]) or 1.0]), None)
    return _density(name, after, outline, before, dear=dear)


def _prior_marginal(belief: Filter, name: str, is_prior: bool) -> Univariate | None:
    """A prior's own formula is smoother than the particles that were drawn from it."""
    written = belief.priors.get(name)
    if written is not None and not written.names and (belief.log_evidence == 0) == is_prior:
        marginal = of_law(written.law())
    elif is_prior and name in belief.unknowns:
        marginal = belief.marginal(Name(name))
    else:
        return None
    return None if isinstance(marginal, Undefined) else marginal


def _density(name: str, after: Univariate, outline: Array, before: Univariate | None, *, dear: bool) -> Density:
    before = before if before is not None and before.discrete == after.discrete else None
    earlier = outline if before is None else before.quantile(_OUTLINE)
    positive = not after.discrete and after.support()[0] >= 0 and outline[1] > 0
    log = positive and is_skewed(*outline[1:4])
    if positive and outline[0] > 0 and earlier[0] > 0 and abs(np.log(earlier[2] / outline[2])) > np.log(100):
        log = log or np.ptp(np.log(np.r_[outline, earlier])) < _WIDEST * np.ptp(np.log(outline))
    own, other = (np.log(outline), np.log(earlier)) if log else (outline, earlier)
    # A heavy tail is cut short, or else it would leave no room for the body.
    reach = 1.5 * (own[3] - own[1]) or np.inf
    low, high = max(own[0], own[1] - reach), min(own[4], own[3] + reach)
    ends = np.array([np.fmin(low, other[1]), np.fmax(high, other[3])])
    ends = ends if np.ptp(ends) < _WIDEST * (high - low) else np.array([low, high])
    ends += np.array([-0.12, 0.12]) * np.ptp(ends)
    x = np.r_[np.linspace(ends[0], ends[1], _POINTS), np.linspace(low, high, _POINTS)]
    supports = np.array([marginal.support() for marginal in (after, before or after)])
    x = np.clip(np.exp(x) if log else x, supports[:, 0].min(), supports[:, 1].max())
    x = np.unique(np.r_[x, outline[[1, 3]]])
    if after.discrete:
        x = np.unique(np.round(x)) if after.whole else after.outline()[0]

    def heights(marginal: Univariate, asked: Array | slice = slice(None)) -> Array:
        density = np.zeros(len(x))
        density[asked] = marginal.density(x[asked]) * (x[asked] if log else 1)
        return np.asarray(np.nan_to_num(density, posinf=density[np.isfinite(density)].max(initial=0)))

    # Far out in a tail a density is too low to see, and a grid may take all its rows again to get it right.
    far = np.fmax(outline[0] - x, x - outline[-1]) > (np.ptp(outline) / 4 if dear else np.inf)
    curves = heights(after, ~far), None if before is None else heights(before)
    return Density(name, x, *curves, (outline[1], outline[3]), after.support(), bool(log), after.discrete)


def _pairs(belief: Filter, by_name: dict[str, Density]) -> list[Joint]:
    draws, panels = belief.rough_sample(_DRAWS, np.random.default_rng(0)), list(by_name.values())
    values = np.array([np.log(draws[name]) if p.log else draws[name] for name, p in by_name.items()], float)
    ends = np.nanquantile(values, [0.004, 0.996], axis=1, method="nearest")[..., None]
    body = np.isfinite(values) & (values >= ends[0]) & (values <= ends[1])
    strengths = np.abs(np.corrcoef(values[:, body.all(axis=0)]))
    pairs = [pair for pair in itertools.combinations(range(len(panels)), 2) if strengths[pair] < 1 - 1e-12]
    strongest = sorted(sorted(pairs, key=lambda pair: -strengths[pair])[:_MOST_PAIRS])
    return [_joint((panels[i], panels[j]), values[[i, j]][:, body[i] & body[j]]) for i, j in strongest]


def _joint(panels: tuple[Density, Density], draws: Array) -> Joint:
    """A smoothed histogram, in coordinates that take out the correlation, so that a thin ridge stays thin."""
    from scipy.ndimage import gaussian_filter

    centre, sds = draws.mean(axis=1, keepdims=True), draws.std(axis=1, keepdims=True)
    root = np.linalg.cholesky(np.corrcoef(draws))
    scores = np.linalg.solve(root, (draws - centre) / sds)
    width = 1.6 * len(np.unique(draws[0])) ** (-1 / 6)  # as in Scott's rule; copies of a particle count once
    edges = [np.linspace(row.min() - 3 * width, row.max() + 3 * width, _CELLS + 1) for row in scores]
    counts = np.histogram2d(scores[0], scores[1], edges)[0]
    smooth = gaussian_filter(counts, [width / (edge[1] - edge[0]) for edge in edges], mode="constant")
    order, share = np.argsort(-smooth, axis=None), np.empty(counts.size)
    share[order] = np.cumsum(counts.ravel()[order]) / _DRAWS
    middles = np.array(np.meshgrid(*((edge[1:] + edge[:-1]) / 2 for edge in edges), indexing="ij"))
    mesh = centre[..., None] + sds[..., None] * np.einsum("ij,j...->i...", root, middles)
    share = share.reshape(counts.shape)
    sides = []
    for panel, part in zip(panels, mesh, strict=True):
        region = part[share <= max(0.9, share.min())]
        limits = np.array([region.min(), region.max()]) + np.array([-0.15, 0.15]) * np.ptp(
            region if len(region) > 1 else part
        )
        part, limits = (np.exp(part), np.exp(limits)) if panel.log else (part, limits)
        sides.append(Side(panel.name, part, np.clip(limits, *panel.support), panel.log))
    return Joint(sides[0], sides[1], share)
