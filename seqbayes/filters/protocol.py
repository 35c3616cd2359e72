"""What a filter provides. The beliefs, the runner and the views know nothing else about one.

A filter is one algorithm together with its state, and is immutable. Its arguments have been checked. It raises no
warning: one about its state is in `warning`, and one about an answer comes with that answer.
A new filter needs only the abstract methods of `Filter`. `Batch`, `Scan` and `Snapshots` are for speed.
"""

import contextlib
import enum
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.dist import Distribution
from seqbayes.dist.law import Law
from seqbayes.errors import Answer, ModelError, SeqbayesError
from seqbayes.expr import Expr, Label, Scope, Value
from seqbayes.filters.steps import ALONE, Step, Steps
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals import Univariate
from seqbayes.marginals.snapshots.base import Snapshots
from seqbayes.transitions import Move

Record: TypeAlias = Mapping[str, Any]
"""A filter as docs/saving.md describes it: numbers, text, lists, arrays, distributions, transitions, observations."""

MOST_UNKNOWNS = 3
"""The most that a grid holds. It is here since particles need it too, to know when they may advise a grid."""

MOST_KEPT = 2**20
"""About the most weights that a scan's snapshots may hold."""


class Sampling(NamedTuple):
    """What a hand-over needs to know: chiefly how to draw particles."""

    particles: int = 4000
    seed: int = 0
    planned: bool = False
    """Whether the filter was chosen from the whole model, so that no step can show a nested one to be better."""


USUAL = Sampling()


class Reason(enum.Enum):
    """Why a filter declines a step. Failing a nearer successor, a grid or particles take over from `as_priors`."""

    NO_CLOSED_FORM = enum.auto()
    """The step has not the shape that the filter needs."""
    MOVES = enum.auto()
    """The filter is for unknowns that stay still (static parameters), and this step moves one."""
    BOUND = enum.auto()
    """`UpperBound` or `LowerBound`, which starts a new grid from a tail probability of this one."""


class Declined(Exception):
    """The step is sound, but is for another filter. A step that no filter could take is a `ModelError` instead."""

    def __init__(self, reason: Reason, progress: "tuple[Filter, Any] | None" = None) -> None:
        self.reason, self.progress = reason, progress
        """If it took a part of the step or steps: the filter after that part, and the rest."""


class Filter(ABC):
    __slots__ = ()

    kind: ClassVar[str]
    """Its name in a timeline's `belief` column, and so the public class that holds it. Filters may share one."""
    form: ClassVar[str]
    """The name of its record in a saved belief, which no other filter has."""

    # What it believes.

    @property
    @abstractmethod
    def unknowns(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def log_evidence(self) -> float:
        """NaN after an improper prior."""

    @abstractmethod
    def summary(self) -> dict[str, float]:
        """A timeline's numbers: `NAME_mean` and `NAME_sd`, or `NAME_STATE`; then `log_evidence` and `error`.

        What is undefined is NaN or infinite.
        """

    @property
    def error(self) -> float:
        """The estimated numerical error of `log_evidence`, in nats."""
        return 0.0

    @property
    def warning(self) -> str | None:
        """Why it may be less accurate than promised, and what to do."""
        return None

    @property
    def states(self) -> Mapping[str, tuple[Label, ...]]:
        """The states of each discrete unknown."""
        return {}

    @property
    def numerical(self) -> tuple[str, ...]:
        """The unknowns that it does not integrate exactly inside another filter. Its cost grows with their number."""
        return self.unknowns

    @property
    def priors(self) -> Mapping[str, Distribution]:
        """The priors, if it still holds them, for a figure to draw."""
        return {}

    @property
    def models(self) -> Mapping[str, tuple["Filter", float]]:
        """The filter and the log probability of each model that it runs: only itself, unless it weighs rivals."""
        return {ALONE: (self, 0.0)}

    # One step. These define every result, and may raise `Declined`.

    @abstractmethod
    def update(self, likelihood: Likelihood) -> "Filter":
        """Given any number of rows, of which at least one is not missing."""

    @abstractmethod
    def predict(self, move: Move) -> "Filter":
        """After a move over one `dt`, which is more than 0."""

    def after(self, step: Step, sampling: Sampling = USUAL) -> "Filter":
        """`sampling` is for a filter that holds others, which may hand over."""
        if isinstance(step, Move):
            return self.predict(step)
        assert isinstance(step, Likelihood)
        step.refuse_impossible()
        return self.update(step)

    def as_priors(self) -> tuple[dict[str, Distribution], list[Likelihood]]:
        """Priors, and any likelihoods, whose product is this belief. A grid or particles take over from them."""
        raise ModelError(f"a {self.kind} belief cannot hand over to another.")

    # Many rows.

    def scan(self, steps: Steps, *, keep: bool = False) -> "Scan | None":
        """A quicker way through the first rows, as many as is easy. It stops short of one that would raise.

        With `keep`, queries will be put to every row, so the scan needs a batch, snapshots or a replay.
        """
        return None

    def snapshot(self) -> Snapshots | None:
        """Itself as the snapshots of one row, if it holds weights on points."""
        return None

    def smooth(self, steps: Steps) -> "Batch | Sequence[Filter]":
        """Starting from here, the filter on each row given all the rows. It may raise `Declined`."""
        raise ModelError(f"a {self.kind} belief cannot be smoothed. Run without smoothing.")

    def batch(self) -> "Batch | None":
        """Itself as a batch of one, if it has a closed form."""
        return None

    # Queries.

    @abstractmethod
    def marginal(self, quantity: Expr) -> Univariate: ...

    @abstractmethod
    def predictive(self, distribution: Distribution) -> Univariate:
        """The next observation. The distribution uses no names but the unknowns."""

    @abstractmethod
    def prob(self, condition: Expr) -> Answer: ...

    @abstractmethod
    def corr(self, a: Expr, b: Expr) -> Answer: ...

    @abstractmethod
    def sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]: ...

    def rough_sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        """Draws that are good enough for a figure."""
        return self.sample(n, rng)

    # Saving.

    @abstractmethod
    def record(self) -> Record:
        """Its keys are the saved format, so every later release must read them."""

    @classmethod
    @abstractmethod
    def from_record(cls, record: Record) -> Self:
        """The same belief, within its promised accuracy. Arrays come back as lists, and whole numbers as floats."""


class Batch(ABC):
    """Many filters of one kind, in arrays: one for each key, row of a timeline or value of a parameter.

    Covariates, and the `dt` of a move, have an entry for each filter. A method returns None where it has no closed
    form, and the caller then works a filter at a time.
    """

    is_exact: ClassVar[bool] = True
    """If not, an answer is NaN where it could not be confirmed, and that filter must be asked by itself."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Filter: ...

    @property
    def typical(self) -> Filter:
        """One with the kind and the warning that all of them have."""
        return self[len(self) - 1]

    @property
    def warnings(self) -> Iterable[tuple[int, str]]:
        """The positions of any that have turned out to have a warning of their own."""
        return ()

    @abstractmethod
    def take(self, indices: slice | Array) -> Self: ...

    @abstractmethod
    def summaries(self) -> dict[str, Array]:
        """As `Filter.summary`, with an entry for each filter."""

    @abstractmethod
    def scan(self, steps: Steps, starts: Array, *, latest: bool) -> tuple[Self, Array]:
        """Take filter `k` through the rows from `starts[k]` up to `starts[k + 1]`.

        It stops short of a row that has no closed form or would raise. This returns how many rows each took, after a
        batch with the filter that follows each of those rows; or, if `latest`, with only the last of each.
        """

    def smooth(self, steps: Steps, starts: Array) -> Self | None:
        """The filter on each row given all the rows of its key, if every key can take all of them."""
        return None

    def predict(self, move: Move) -> Self | None:
        move = attrs.evolve(move, dt=np.broadcast_to(move.dt, len(self)))
        later, taken = self.scan(Steps(len(self), (move,)), np.arange(len(self) + 1), latest=True)
        return later if taken.all() else None

    @abstractmethod
    def law(self, target: Expr | Distribution, covariates: Scope) -> Law | None:
        """The law of a quantity, or of the next observation from a distribution, with an entry for each filter."""

    @abstractmethod
    def prob(self, condition: Expr, covariates: Scope) -> Array | None: ...


@attrs.frozen(eq=False)
class Scan:
    """What a filter made of one or more rows. All of them share the last one's kind and warning."""

    columns: Mapping[str, Numbers]
    """As `Filter.summary`, with an entry for each row."""
    filters: Batch | Filter
    """The filter after each row, or only after the last."""
    snapshots: Sequence[Snapshots] = attrs.field(default=(), kw_only=True)
    """If there are any, they cover the rows in order."""
    replay: Callable[[int], Filter] | None = attrs.field(default=None, kw_only=True)
    """The filter at an earlier position than the last. A scan need offer it only if it is quicker than a new scan."""

    @classmethod
    def of_row(cls, start: Filter, steps: Steps, row: int) -> "Scan":
        """One row, the plain way, by a filter that need not hand over."""
        final = functools.reduce(Filter.after, steps.own_on(row), start)
        return cls({name: np.array([value]) for name, value in final.summary().items()}, final)

    @classmethod
    def joined(cls, scans: Generator["Scan", None, None], *, keep: bool = False) -> "Scan | None":
        """Successive scans as one, up to the first that fails or has another warning. The runner meets that again."""
        columns, snapshots, final, warning, kept = [], list[Snapshots](), None, None, 0
        with contextlib.suppress(SeqbayesError, Declined), contextlib.closing(scans):
            for scan in scans:
                warning = warning if final else scan.final.warning
                if scan.final.warning != warning or (keep and not (parts := scan.all_snapshots())):
                    break
                columns.append(scan.columns)
                final = scan.final
                if keep:
                    snapshots += parts
                    if (kept := kept + sum(part.weights.size for part in parts)) >= MOST_KEPT:
                        break
        if final is None:
            return None
        whole = {name: np.concatenate([each[name] for each in columns]) for name in columns[0]}
        return cls(whole, final, snapshots=snapshots)

    def all_snapshots(self) -> Sequence[Snapshots]:
        """A single row needs none of its own, since its filter has one."""
        return self.snapshots or ([only] if len(self) == 1 and (only := self.final.snapshot()) else [])

    def __len__(self) -> int:
        return len(self.columns["log_evidence"])

    def filter_at(self, position: int) -> Filter:
        if isinstance(self.filters, Batch):
            return self.filters[position]
        return self.replay(position) if self.replay and position < len(self) - 1 else self.filters

    @property
    def typical(self) -> Filter:
        return self.filters.typical if isinstance(self.filters, Batch) else self.filters

    @property
    def final(self) -> Any:
        """The last filter, which is of the class that made the scan."""
        return self.filter_at(len(self) - 1)


class LazyRows(Sequence[Filter]):
    """The filter on each row, made when it is asked for."""

    def __init__(self, on: Callable[[int], Filter], length: int) -> None:
        self._on, self._length = on, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: Any) -> Any:
        return self._on(range(self._length)[row])


def smooth_still(current: Filter, steps: Steps) -> Batch | Sequence[Filter]:
    """Where nothing moves, every row is about the same unknowns, so each gets the last posterior."""
    for taken, likelihood in enumerate(steps.likelihoods):
        try:
            current = current if likelihood.is_empty else current.after(likelihood)
        except Declined as declined:
            raise Declined(declined.reason, (current, Steps(len(steps), (), steps.likelihoods[taken:]))) from None
    batch = current.batch()
    return [current] * len(steps) if batch is None else batch.take(np.zeros(len(steps), int))
