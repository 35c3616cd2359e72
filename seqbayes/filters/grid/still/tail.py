"""The prior that follows `UpperBound` or `LowerBound`: a tail probability of the belief before, as a table."""

from collections.abc import Callable

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, log_sum_exp, quiet
from seqbayes.expr import Scope
from seqbayes.filters.protocol import Record
from seqbayes.numerics.lattice import Lattice, Transform

_NODES = 600  # across the lattice, at the least: cubic interpolation between them is then good to about 1e-8
_BEYOND = np.cumsum(1.03 ** np.arange(400))  # further nodes, in steps that grow, for data that contradict the bound
_GAUSS_POINTS = 24  # enough for a density that falls by 100 nats between two nodes


@attrs.frozen(eq=False)
class Tail:
    """`1 - F(x)` if `side` is 1, and `F(x)` if it is -1. The table runs along `side * coordinate`, so it falls."""

    transform: Transform
    side: int
    nodes: Array
    logs: Array
    slopes: Array
    proper: bool

    @classmethod
    @quiet
    def of(cls, lattice: Lattice, log_density: Callable[[Array], Array], side: int, *, proper: bool) -> "Tail":
        """From a lattice that resolves a density, and that density in the lattice's one coordinate."""
        (cells,) = lattice.shape
        (inner,) = lattice.coordinates([np.linspace(0, cells - 1, min(max(_NODES, 4 * cells), 20_000))])
        before, after = inner[0] - (inner[1] - inner[0]) * _BEYOND, inner[-1] + (inner[-1] - inner[-2]) * _BEYOND
        nodes = np.unique(side * np.concatenate([before, inner, after]))
        roots, weights = np.polynomial.legendre.leggauss(_GAUSS_POINTS)
        halves = np.diff(nodes)[:, None] / 2
        samples = np.fmax(log_density(side * (nodes[:-1, None] + halves * (1 + roots))), -np.inf)
        pieces = log_sum_exp(samples + np.log(halves * weights), axis=1)
        logs = np.logaddexp.accumulate(pieces[::-1])[::-1]
        nodes, logs = nodes[:-1][logs > -1e12], logs[logs > -1e12]
        slopes = -np.exp(np.fmax(log_density(side * nodes), -np.inf) - logs)
        secants = np.diff(logs) / np.diff(nodes)
        gentlest = np.maximum(np.r_[secants[0], secants], np.r_[secants, secants[-1]])
        return cls(lattice[0].transform, side, nodes, logs - logs[0], np.maximum(slopes, 3 * gentlest), proper)

    def record(self) -> Record:
        table = {"coordinates": self.nodes, "log_densities": self.logs, "slopes": self.slopes}
        return {
            "low": self.transform.low,
            "high": self.transform.high,
            "side": self.side,
            **table,
            "proper": self.proper,
        }

    @classmethod
    def from_record(cls, name: str, record: Record) -> "Tail":
        nodes, logs, slopes = (np.array(record[key]) for key in ("coordinates", "log_densities", "slopes"))
        return cls(
            Transform(name, record["low"], record["high"]), int(record["side"]), nodes, logs, slopes, record["proper"]
        )

    @quiet
    def log_density(self, y: Numbers, scope: Scope) -> Numbers:
        """By cubic Hermite interpolation, which the limit on the slopes keeps falling."""
        u = np.clip(
            self.side * self.transform.coordinate(np.clip(y, self.transform.low, self.transform.high)),
            self.nodes[0],
            None,
        )
        i = np.clip(np.searchsorted(self.nodes, u) - 1, 0, len(self.nodes) - 2)
        width, fall = self.nodes[i + 1] - self.nodes[i], self.logs[i + 1] - self.logs[i]
        t = (u - self.nodes[i]) / width
        bow = (1 - t) * (width * self.slopes[i] - fall) - t * (width * self.slopes[i + 1] - fall)
        return np.where(t <= 1, self.logs[i] + t * (fall + (1 - t) * bow), -np.inf)
