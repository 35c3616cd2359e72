"""The distribution of a quantity, or of the next observation, for many keys at once."""

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers
from seqbayes.dist import Distribution
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.law import Law
from seqbayes.expr import Expr, Scope, Value, evaluate_numbers, pack
from seqbayes.filters.exact.chain.filter import ChainBatch
from seqbayes.filters.exact.chain.plan import across_states
from seqbayes.filters.pooled.averages import Averages, LogChance, Terms, required, sides_of
from seqbayes.likelihoods import Moments
from seqbayes.marginals.thresholds import SCORE_TIE, TINY
from seqbayes.numerics.roots import find_root


@attrs.frozen(eq=False)
class Mixtures:
    averages: Averages
    target: Expr | Distribution
    covariates: Scope

    @property
    def discrete(self) -> bool:
        return self.target.discrete if isinstance(self.target, Distribution) else self.averages.split.is_chain

    def _law(self, terms: Terms) -> Law:
        target, scope = self.target, terms.scope(self.covariates)
        if not target.names.isdisjoint(self.averages.split.inner):
            return required(terms.batch.law(target, scope))
        law, valid = target.bind(scope) if isinstance(target, Distribution) else (None, False)
        return required(law if np.all(valid) else None)

    def _moments(self, terms: Terms) -> Moments:
        target, batch = self.target, terms.batch
        if isinstance(target, Distribution) or not (
            isinstance(batch, ChainBatch) or target.names.isdisjoint(batch.unknowns)
        ):
            law = self._law(terms)
        elif isinstance(batch, ChainBatch):
            if target.names == {batch.name}:
                self._law(terms).mean()  # which refuses states that are text
            values = evaluate_numbers(
                target, {**across_states(terms.scope(self.covariates)), batch.name: pack(batch.states)}
            )
            mean = (batch.chances.T * values).sum(axis=1)
            return mean[None], np.sqrt((batch.chances.T * np.square(values - mean[:, None])).sum(axis=1))[None]
        else:
            return np.atleast_2d(evaluate_numbers(target, terms.scope(self.covariates))), np.zeros((1, 1))
        return np.atleast_2d(law.mean()), np.atleast_2d(law.sd())

    def mean(self) -> Array:
        return self.averages.moments(self._moments, 1)[:, 0, 0]

    def sd(self) -> Array:
        return self.averages.moments(self._moments, 1)[:, 0, 1]

    def mode(self) -> Value | None:
        """Only that of listed states needs no search."""
        tables: list[TableLaw] = []

        def chances(terms: Terms) -> Moments:
            tables[:] = [required(law if isinstance(law := self._law(terms), TableLaw) else None)]
            return tables[0].chances.T, np.ones((1, 1))

        target, split = self.target, self.averages.split
        labels = target.labels if isinstance(target, Distribution) else split.states * (str(target) in split.inner)
        found = self.averages.moments(chances, len(labels))[..., 0] if labels else np.full(1, np.nan)
        return None if np.isnan(found).any() else TableLaw(tables[0].labels, found).mode()

    def between(self, low: Numbers, high: Numbers) -> Array:
        return self.averages.chance(lambda terms: sides_of(self._law(terms), terms.spread(low), terms.spread(high)))

    def cdf(self, x: Numbers) -> Array:
        return self.between(-np.inf, x)

    def sf(self, x: Numbers) -> Array:
        return self.between(x, np.inf)

    def pmf(self, x: Numbers) -> Array:
        def sides(terms: Terms) -> tuple[LogChance, LogChance]:
            logs = self._law(terms).log_pdf(terms.spread(x))
            return lambda: logs, lambda: np.log(np.maximum(-np.expm1(logs), 1e-16))

        return self.averages.chance(sides)

    def quantile(self, p: Array) -> Array:
        tolerance, discrete = self.averages.tolerance, self.discrete

        def judge(terms: Terms, before: Array) -> tuple[Array, Numbers]:
            rule, law, levels = terms.rule, self._law(terms), p[terms.entries]
            upper, x = levels > 0.5, np.zeros(len(levels))

            def tails(x: Array) -> Array:
                at, flipped = np.repeat(x, len(rule)), np.repeat(upper, len(rule))
                logs = (law.log_sf if upper.all() else law.log_cdf)(at)
                return np.exp(
                    terms.table(np.where(flipped, law.log_sf(at), logs) if upper.any() != upper.all() else logs)
                )

            def miss(tried: Array, which: Array) -> Array:
                x[which] = tried
                scores = np.where(upper, -1, 1) * special.ndtri(np.minimum(rule.mean(tails(x)), 1))
                return np.asarray(scores - special.ndtri(levels) + SCORE_TIE)[which]

            each, every = terms.table(law.quantile(terms.spread(p))), np.arange(len(x))
            ends = np.array([each.min(axis=1), each.max(axis=1)])
            ends[0] -= 1 if discrete else 1e-9 * np.abs(ends).max(axis=0)
            whole = discrete and not isinstance(law, TableLaw)
            found = find_root(
                miss,
                ends,
                np.array([miss(end, every) for end in ends]),
                near=1e-6 * (not discrete),
                whole=whole,
                open_ends=True,
            )
            size = np.minimum(levels, 1 - levels)
            doubt = rule.doubt(at := tails(found), 2 * rule.mean(at) - rule.mean(tails(before[:, 0])))
            room = np.minimum(tolerance.chance, tolerance.placing * size)
            return found[:, None], (doubt <= room) & (size > TINY) & np.isfinite(found)

        return self.averages.climb(judge, 1)[:, 0]
