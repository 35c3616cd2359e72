"""A discrete unknown that moves from state to state.

Its matrices are in log space, so that a chance of 1e-400 is kept and a chance of zero stays zero. Leading axes hold
many matrices at once. No term is ever negative, so small chances keep their relative accuracy.
"""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, log_sum_exp, quiet
from seqbayes.dist.chances import ChanceTable, are_rates, entries_of, off_diagonal, sums_to_one
from seqbayes.errors import ModelError, shorten, suggest
from seqbayes.expr import Expr, Label, Scope, label_key, label_text, pick
from seqbayes.transitions.base import Transition

_LOG_TRUSTED = -650.0  # a plain sum above this has lost nothing that matters to underflow, which starts at -708
_FAINT = 1e-140  # and so has a product of two entries above this
_TERMS = 18  # with one jump expected, more than this many have a chance under 1e-17
_REACH = 6  # more terms, which give a state that is so many jumps away as many of its own
_BLOCK = 2**20  # terms summed at once
_RATES = "rates that are 0 or more, and a diagonal, if any, that makes it sum to 0"
_CHANCES = "probabilities that are 0 or more and sum to 1"


@attrs.frozen(init=False, repr=False)
class Markov(Transition):
    """`{from: {to: p}}` for each whole unit of time, or `rates={from: {to: rate}}` for a gap of any length.

    Rates may come with their diagonal, as a generator matrix does, if each row then sums to zero.
    """

    table: ChanceTable
    continuous: bool

    takers = "Categorical, or Particle with a discrete unknown"
    between_states = True

    def __init__(self, table: Mapping[Any, Any] | Expr | None = None, *, rates: Mapping[Any, Any] | Expr | None = None):
        if (table is None) == (rates is None):
            raise ModelError("Markov takes a table of probabilities, or else rates=. Give one of the two.")
        what = "Markov's table" if rates is None else "Markov's rates"
        entries = entries_of(table if rates is None else rates, what)
        chances = ChanceTable.read(entries, what, square=True, rates=rates is not None)
        object.__setattr__(
            self, "table", chances.summing_to_one(what) if rates is None else chances.summing_to_zero(what)
        )
        object.__setattr__(self, "continuous", rates is not None)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.table.expressions

    def as_log_matrix(self, name: str, states: tuple[Label, ...], scope: Scope) -> Array:
        entries, dt = self.entries_among(states, scope), scope["dt"]
        return log_exponential(entries, dt) if self.continuous else log_power(entries, self.whole_steps(dt))

    @quiet
    def has_matrix(self, name: str, states: tuple[Label, ...], scope: Scope) -> Numbers:
        given = self.table.matrix(scope)
        if not self.continuous:
            return sums_to_one(given).all(axis=-1)
        return are_rates(given).all(axis=-1) & (off_diagonal(given).sum(axis=-1).max(axis=-1) * scope["dt"] < np.inf)

    @staticmethod
    def whole_steps(dt: Numbers) -> Numbers:
        """The gap without the rounding that a difference of two times may leave."""
        steps = np.rint(dt)
        if np.any(broken := np.abs(dt - steps) > 1e-9 * np.maximum(dt, 1)):
            raise ModelError(
                f"a Markov table moves in whole steps, but the gap is {np.ravel(dt)[np.argmax(broken)]:.10g}. "
                "Use Markov(rates=...), which takes any gap, or change the unit of time."
            )
        return steps

    def entries_among(self, states: tuple[Label, ...], scope: Scope) -> Array:
        """The probabilities or rates, in the order of these states."""
        positions = {label_key(state): position for position, state in enumerate(states)}
        for label in self.table.rows:
            if label_key(label) not in positions:
                raise ModelError(
                    f'Markov names "{shorten(label_text(label))}", which is not a state. '
                    f"{suggest(label, map(label_text, states))} A new state needs a place in the prior, if only of 0."
                )
        for state in () if self.continuous else states:
            if label_key(state) not in self.table.row_positions:
                raise ModelError(f'Markov\'s table has no row for the state "{label_text(state)}". Add one.')
        given = self.table.matrix(scope)
        if self.table.formulas:
            if not (fine := are_rates(given) if self.continuous else sums_to_one(given)).all():
                raise self._error(scope, given, fine)
            given = off_diagonal(given) if self.continuous else given
        order = np.array([positions[label_key(label)] for label in self.table.rows])
        entries = np.zeros((*given.shape[:-2], len(states), len(states)))
        entries[..., order[:, None], order] = given
        return entries

    def _error(self, scope: Scope, given: Array, fine: Array) -> ModelError:
        """About the first row of the table that is not fine. As often as not, a prior reaches too far."""
        *point, row = np.unravel_index(fine.argmin(), fine.shape)
        names = sorted({name for i, _, expr in self.table.formulas if i == row for name in expr.names})
        shape = np.broadcast_shapes(fine.shape[:-1], *(getattr(scope[name], "shape", ()) for name in names))
        index = (0,) * (len(shape) - len(point)) + tuple(point)
        at = ", ".join(f"{name} = {label_text(pick(scope[name], shape, index))}" for name in names)
        entries = shorten(", ".join(f"{entry:.6g}" for entry in given[(*point, row)]))
        return ModelError(
            f'{at and f"at {at}, "}the row "{shorten(label_text(self.table.rows[row]))}" of a Markov table is '
            f"[{entries}], but it needs {_RATES if self.continuous else _CHANCES}. "
            "Correct its expressions, or give their unknowns priors that rule this out."
        )

    def __repr__(self) -> str:
        return f"Markov({'rates among ' * self.continuous}{shorten(', '.join(map(label_text, self.table.rows)), 40)})"


@quiet
def log_product(first: Array, second: Array) -> Array:
    """One transition and then another. Rows are scaled to sum to 1, so that rounding does not build up."""
    plain = np.exp(first)
    logs: Array = np.log(_summing_to_one(plain @ (plain if second is first else np.exp(second))))
    faint = logs < _LOG_TRUSTED
    if faint.any():
        faint &= np.isfinite(first).astype(np.float32) @ np.isfinite(second).astype(np.float32) > 0
        rows, columns = np.broadcast_arrays(first, second.swapaxes(-1, -2))
        places = np.argwhere(faint)
        for part in np.array_split(places, 1 + len(places) * logs.shape[-1] // _BLOCK):
            *points, i, j = part.T
            logs[(*points, i, j)] = log_sum_exp(rows[(*points, i)] + columns[(*points, j)], axis=-1)
    return logs


@quiet
def log_power(table: Array, times: Numbers) -> Array:
    """A table of probabilities to a whole power, by repeated squaring."""
    square, left = np.log(table), np.asarray(times, float)[..., None, None]
    logs = np.where(left % 2 == 1, square, np.log(np.eye(table.shape[-1])))
    while (left := left // 2).any():
        square = log_product(square, square)
        if (odd := left % 2 == 1).any():
            logs = np.where(odd, log_product(logs, square), logs)
    return logs


@quiet
def log_exponential(rates: Array, dt: Numbers) -> Array:
    """Where off-diagonal rates lead in a time `dt`: a series for a short time (uniformisation), squared up to `dt`."""
    size, leaving = rates.shape[-1], rates.sum(axis=-1, keepdims=True)
    fastest = leaving.max(axis=-2, keepdims=True)
    if (expected := fastest[..., 0, 0] * dt).max() == np.inf:
        raise ModelError("Markov's rates times the gap overflow. Check the rates and the unit of time.")
    # Short enough for one jump at most to be expected, and for the series to reach the farthest state.
    halvings = np.maximum(np.frexp(expected + (size - 1) // _REACH)[1], 0)
    jump = np.nan_to_num((rates + np.eye(size) * (fastest - leaving)) / fastest)
    matrix = _series(jump, np.ldexp(expected, -halvings))
    plain, left = _squared(_summing_to_one(matrix), halvings, lambda a, b: _summing_to_one(a @ b), faint=_FAINT)
    return _squared(np.log(plain), left, log_product)[0]


def _squared(matrices: Array, times: Array, product: Callable[..., Array], faint: float = 0.0) -> tuple[Array, Array]:
    """Each so many times, or until it has a positive entry that is faint; and how many times are then left."""
    flat, left = matrices.reshape(-1, *matrices.shape[-2:]), times.flatten()
    some = np.flatnonzero(left)
    while len(some):
        before = flat[some]
        if faint and (waits := _any_entry((before > 0) & (before < faint))).any():
            some, before = some[~waits], before[~waits]
        flat[some] = squares = product(before, before)
        left[some] = (left[some] - 1) * _any_entry(squares != before)  # it may have settled for good
        some = some[left[some] > 0]
    return flat.reshape(matrices.shape), left


def _any_entry(holds: Array) -> Array:
    return np.asarray(np.einsum("mij->m", holds))  # NumPy's reductions are slow along short axes


def _summing_to_one(matrices: Array) -> Array:
    return np.asarray(matrices / np.einsum("...j->...", matrices)[..., None])


def _series(jump: Array, expected: Array) -> Array:
    """The exponential of their product. Where many gaps have one matrix, its powers are worked out once."""
    orders, identity = np.arange(1, _TERMS + _REACH), np.eye(jump.shape[-1])
    if jump[..., 0, 0].size == expected.size:
        matrix, step = identity, jump * expected[..., None, None]
        for order in orders[::-1]:
            matrix = identity + step @ matrix / order
        return matrix
    powers = _powers(jump, len(orders)).reshape(*jump.shape[:-2], len(orders), -1)
    weights = np.cumprod(expected[..., None, None] / orders, axis=-1)
    return np.asarray(identity + (weights @ powers).reshape(*expected.shape, *identity.shape))


def _powers(matrix: Array, count: int) -> Array:
    """From the first on, one under another. Each product doubles their number."""
    size = done = matrix.shape[-1]
    powers = np.empty((*matrix.shape[:-2], count * size, size))
    powers[..., :size, :] = matrix
    while more := min(done, count * size - done):
        np.matmul(powers[..., :more, :], powers[..., done - size : done, :], out=powers[..., done : done + more, :])
        done += more
    return powers
