"""A belief in a few figures, for a notebook or a report."""

import html
import math
from collections.abc import Iterable, Sequence

import attrs
import numpy as np

from seqbayes.arrays import quiet
from seqbayes.errors import AccuracyWarning
from seqbayes.expr import Name
from seqbayes.filters.protocol import Filter
from seqbayes.hidden import shown
from seqbayes.marginals import Univariate
from seqbayes.plots.text import UNDEFINED, percent, rounded
from seqbayes.views.belief_figure import chances_of, likeliest, listed_states

_MOST_UNKNOWNS, _MOST_STATES = 30, 10


@attrs.frozen
class Estimate:
    name: str
    mean: str
    sd: str
    median: str
    interval: str
    """The central 90%."""


@attrs.frozen
class Card:
    estimates: list[Estimate]
    states: dict[str, list[tuple[str, float]]]
    """For each discrete unknown, its states and their probabilities."""
    left_out: int
    """How many more unknowns there are."""

    @classmethod
    @quiet
    def of(cls, belief: Filter, warnings: list[AccuracyWarning]) -> "Card":
        estimates, states = [], {}
        for name in shown(belief.unknowns)[:_MOST_UNKNOWNS]:
            if listed := listed_states(belief, name):
                labels, chances = likeliest(listed, chances_of(belief, name, listed)[:, None], _MOST_STATES)
                states[name] = list(zip(labels, chances[:, 0].tolist(), strict=True))
            else:
                estimates.append(estimate_of(marginal := belief.marginal(Name(name)), name))
                warnings += marginal.take_warnings()
        return cls(estimates, states, max(len(shown(belief.unknowns)) - _MOST_UNKNOWNS, 0))


def estimate_of(marginal: Univariate, name: str) -> Estimate:
    low, median, high = marginal.quantile(np.array([0.05, 0.5, 0.95]))
    scale = (high - low) / 3  # about one sd, where there is one
    interval = f"{rounded(low, scale)} to {rounded(high, scale)}" if math.isfinite(scale) else UNDEFINED
    return Estimate(name, rounded(marginal.mean(), scale), rounded(marginal.sd()), rounded(median, scale), interval)


def as_html(belief: Filter, title: str, warnings: list[AccuracyWarning]) -> str:
    card = Card.of(belief, warnings)
    evidence = f", log evidence {belief.log_evidence:.4f}" if math.isfinite(belief.log_evidence) else ""
    parts = [f"<p><b>{title}</b>{evidence}</p>"]
    if belief.warning:
        parts.append(f"<p><b>Warning:</b> {html.escape(belief.warning)}</p>")
    if card.estimates:
        parts.append(html_table(["", "mean", "sd", "median", "90% interval"], map(attrs.astuple, card.estimates)))
    for name, states in card.states.items():
        parts.append(html_table([name, "probability"], ((label, percent(chance)) for label, chance in states)))
    if card.left_out:
        parts.append(f"<p>and {card.left_out:,} more unknowns</p>")
    return f"<div>{''.join(parts)}</div>"


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    # The classes stop a notebook from reading `$...$` as a formula.
    body = "".join(line(row, "td") for row in rows)
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><thead>{line(header, "th")}</thead><tbody>{body}</tbody></table>'
    )
