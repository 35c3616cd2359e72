"""Write on a tape what the laws and expressions do to particles, by handing them symbols in place of arrays.

So the compiled filter has no formulas of its own. Whatever involves no particle is simply worked out by NumPy, for all
rows at once, and reaches the tape as a number for each row.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist.law import Law
from seqbayes.errors import SeqbayesError
from seqbayes.kernels.tape import Op, Tape

MOST_REGISTERS = 2000  # past this they have long outgrown the cache, and NumPy does as well


class Untraceable(Exception):
    """The tape has no instruction for this, so NumPy must do it."""


class Symbol(NDArrayOperatorsMixin):
    """A number for each particle: the result of an instruction, or with no `op`, a register that holds the state."""

    def __init__(self, trace: "Trace", op: Op | None, inputs: tuple[Any, ...]) -> None:
        self.trace, self.op, self.inputs = trace, op, inputs

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            raise Untraceable
        return self.__array_function__(ufunc, (), inputs, options)

    def __array_function__(self, function: Any, types: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if function is np.all and not options:  # a check: take it as met, and leave it to the kernel to fail
            self.trace.requirements.append(self)
            return True
        if function not in _RULES or options:
            raise Untraceable
        return _RULES[function](*inputs)

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise Untraceable

    __array__ = __bool__ = __float__ = __getitem__ = _refuse


class Trace:
    """The symbols of one move or one likelihood. It is also their source of noise."""

    def __init__(self) -> None:
        self.noises: list[Symbol] = []
        self.requirements: list[Symbol] = []
        self._known: dict[tuple[Any, ...], Symbol] = {}

    def record(self, op: Op, inputs: tuple[Any, ...]) -> Symbol:
        """What has been worked out once is not worked out again."""
        inputs = tuple(map(_operand, inputs))
        key = op, *(each if isinstance(each, float) else id(each) for each in inputs)
        return self._known.setdefault(key, Symbol(self, op, inputs))

    def normal(self) -> Symbol:
        self.noises.append(Symbol(self, Op.NORMAL, ()))
        return self.noises[-1]

    def twins(self, factor: float) -> Symbol:
        self.noises.append(Symbol(self, Op.TWINS, (factor,)))
        return self.noises[-1]

    def uniform(self) -> Symbol:
        self.noises.append(Symbol(self, Op.UNIFORM, ()))
        return self.noises[-1]

    def sample(self, law: Law) -> NoReturn:
        raise Untraceable


def _operand(value: Any) -> Any:
    """A symbol, a float, or an array that differs between rows."""
    if isinstance(value, Symbol) or type(value) is float:
        return value
    array = np.asarray(value, float)
    if array.ndim > 1:
        raise Untraceable
    return float(array.flat[0]) if (array == array.flat[0]).all() else array


def _apply(op: Op, *inputs: Any) -> Symbol:
    return next(each for each in inputs if isinstance(each, Symbol)).trace.record(op, inputs)


def _instruction(op: Op) -> Callable[..., Symbol]:
    return lambda *inputs: _apply(op, *inputs)


def _is(value: Any, op: Op) -> bool:
    return isinstance(value, Symbol) and value.op == op


def _equals(value: Any, number: float) -> bool:
    return not isinstance(value, Symbol) and bool(np.equal(value, number).all())


def _add(a: Any, b: Any) -> Any:
    for one, other in (a, b), (b, a):
        if _equals(one, 0):
            return other
        if _is(one, Op.MULTIPLY):
            return _apply(Op.MULTIPLY_ADD, *one.inputs, other)
    return _apply(Op.ADD, a, b)


def _multiply(a: Any, b: Any) -> Any:
    return b if _equals(a, 1) else a if _equals(b, 1) else _apply(Op.MULTIPLY, a, b)


def _both(a: Any, b: Any) -> Any:
    """The test of a parameter's domain becomes one instruction."""
    if (_is(a, Op.LESS) or _is(a, Op.LESS_EQUAL)) and _is(b, Op.LESS) and a.inputs[1] is b.inputs[0]:
        low, value = a.inputs
        if isinstance(low, float):
            return _apply(Op.WITHIN, value, low if a.op == Op.LESS else np.nextafter(low, -np.inf), b.inputs[1])
    return _multiply(a, b)


def _either(a: Any, b: Any) -> Any:
    return b if _equals(a, 0) else a if _equals(b, 0) else _where(a, 1.0, b)


def _where(condition: Any, yes: Any, no: Any) -> Any:
    if not isinstance(condition, Symbol) and (np.all(condition) or not np.any(condition)):
        return yes if np.all(condition) else no
    return _apply(Op.WHERE, condition, yes, no)


def _power(base: Any, exponent: Any) -> Any:
    for whole in range(1, 5):
        if _equals(exponent, whole):
            return math.prod([base] * whole)
    return np.sqrt(base) if _equals(exponent, 0.5) else _apply(Op.POWER, base, exponent)


def _log_ndtr(z: Symbol) -> Numbers:
    np.all(z > -37)  # beyond that, the probability underflows
    return np.log(_ndtr(z))


def _ndtr(z: Symbol) -> Numbers:
    return 0.5 * _apply(Op.ERFC, z * -math.sqrt(0.5))


def _ndtri_exp(log_p: Symbol) -> Numbers:
    """For `p` up to a half: Abramowitz and Stegun's 26.2.23, which has three digits, and then Newton's method."""
    t = np.sqrt(-2 * log_p)
    z = (2.515517 + t * (0.802853 + t * 0.010328)) / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308))) - t
    for _ in range(2):
        log_tail = _log_ndtr(z)
        z = z - (log_tail - log_p) * np.exp(log_tail + z * z / 2) * math.sqrt(2 * math.pi)
    return z


_RULES: dict[Any, Callable[..., Any]] = {
    np.add: _add,
    np.subtract: lambda a, b: _apply(Op.SUBTRACT, a, b) if isinstance(b, Symbol) else _add(a, -b),
    np.multiply: _multiply,
    np.divide: lambda a, b: _apply(Op.DIVIDE, a, b) if isinstance(b, Symbol) else _multiply(a, np.divide(1.0, b)),
    np.negative: lambda a: a * -1.0,
    np.square: lambda a: a * a,
    np.power: _power,
    np.sqrt: _instruction(Op.SQRT),
    np.hypot: lambda a, b: np.sqrt(a * a + b * b),
    np.absolute: _instruction(Op.ABSOLUTE),
    np.sign: lambda a: np.where(a > 0, 1.0, np.where(a < 0, -1.0, a)),
    np.floor: _instruction(Op.FLOOR),
    np.minimum: _instruction(Op.MINIMUM),
    np.maximum: lambda a, b: -np.minimum(-a, -b),
    np.exp: _instruction(Op.EXP),
    np.expm1: _instruction(Op.EXPM1),
    np.log: lambda a: a.inputs[0] if a.op == Op.EXP else _apply(Op.LOG, a),
    np.log10: lambda a: np.log(a) / math.log(10),
    np.log1p: _instruction(Op.LOG1P),
    np.sin: _instruction(Op.SIN),
    np.cos: _instruction(Op.COS),
    np.less: _instruction(Op.LESS),
    np.less_equal: _instruction(Op.LESS_EQUAL),
    np.greater: lambda a, b: _apply(Op.LESS, b, a),
    np.greater_equal: lambda a, b: _apply(Op.LESS_EQUAL, b, a),
    np.equal: _instruction(Op.EQUAL),
    np.not_equal: lambda a, b: ~(a == b),
    np.isnan: lambda a: a != a,
    np.invert: lambda a: a == 0.0,
    np.bitwise_and: _both,
    np.bitwise_or: _either,
    np.where: _where,
    special.expit: lambda a: 1.0 / (1.0 + np.exp(-a)),
    special.xlogy: lambda a, b: np.where(a == 0, 0.0, a * np.log(b)),
    special.xlog1py: lambda a, b: np.where(a == 0, 0.0, a * np.log1p(b)),
    special.gammaln: _instruction(Op.LGAMMA),
    special.betaln: lambda a, b: special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b),
    special.ndtr: _ndtr,
    special.log_ndtr: _log_ndtr,
    special.ndtri_exp: _ndtri_exp,
}


Recipe: TypeAlias = Callable[[Trace, list[Symbol]], list[Numbers]]
"""From the symbols of the state (the unknowns, then the log weight), its new values."""


class TapeWriter:
    """Lays out instructions. The first registers hold the state, and one more at the end is the kernel's own."""

    def __init__(self, unknowns: int) -> None:
        self.unknowns, self.registers = unknowns, unknowns + 1
        self.code: list[tuple[int, ...]] = []
        self.preamble: list[tuple[int, ...]] = []
        self.numbers: list[Array] = []
        self.places: dict[Any, int] = {}
        self.stored = 0
        self.spare: list[int] = []

    @quiet
    def write(self, recipe: Recipe | None) -> tuple[int, int, int, int] | None:
        """The event's first and last instruction, and its number of noises; or None if it cannot be traced."""
        if recipe is None:
            return None
        trace = Trace()
        state = [Symbol(trace, None, ()) for _ in range(self.unknowns + 1)]
        try:
            results = recipe(trace, state)
        except (Untraceable, SeqbayesError):
            return None
        start = len(self.code)
        self.places = {key: place for key, place in self.places.items() if isinstance(key, str)}
        self.places |= {id(symbol): place for place, symbol in enumerate(state)}
        for noise in trace.noises:  # in their own order, used or not, to keep count with NumPy
            self._place(noise)
        for requirement in {id(each): each for each in trace.requirements}.values():
            self._emit(Op.REQUIRE, 0, self._place(requirement))
        changes = {place: self._place(new) for place, new in enumerate(results) if new is not state[place]}
        # Every unknown reads the old state, so one that takes another's old value needs a copy first.
        changes = {k: self._emit(Op.COPY, self._fresh(), v) if v < len(state) else v for k, v in changes.items()}
        for place, source in changes.items():
            self._emit(Op.COPY, place, source)
        self.code[start:] = self._recycled(self.code[start:])
        return (start, len(self.code), 0, len(trace.noises)) if self.registers <= MOST_REGISTERS else None

    def _recycled(self, code: list[tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
        """The same code, writing over values that are spent, so that its registers stay in the nearest cache."""
        reads = [() if op == Op.NUMBER else inputs for op, _, *inputs in code]
        last = {register: line for line, inputs in enumerate(reads) for register in inputs}
        held: dict[int, int] = {}
        for line, (op, target, *inputs) in enumerate(code):
            if target > self.unknowns:
                held[target] = self.spare.pop() if self.spare else target
            yield op, held.get(target, target), *([held.get(each, each) for each in reads[line]] or inputs)
            self.spare += [held.pop(each) for each in reads[line] if each in held and last[each] == line]

    def _fresh(self) -> int:
        self.registers += 1
        return self.registers - 1

    def _emit(self, op: Op, target: int, *inputs: int) -> int:
        self.code.append((op, target, *inputs, 0, 0, 0)[:5])
        return target

    def _place(self, value: Any) -> int:
        """The register that holds a value, once the instructions that lead to it have been written."""
        pending = [value]
        while pending:  # not by recursion, since a long formula is deep
            inputs = pending[-1].inputs if isinstance(pending[-1], Symbol) else ()
            if missing := [each for each in inputs if _key(each) not in self.places]:
                pending += missing
            elif _key(node := pending.pop()) not in self.places:
                self.places[_key(node)] = self._load(node)
        return self.places[_key(value)]

    def _load(self, node: Any) -> int:
        if isinstance(node, Symbol):
            assert node.op is not None
            return self._emit(node.op, self._fresh(), *(self.places[_key(each)] for each in node.inputs))
        target, by_row = self._fresh(), np.ndim(node)
        (self.code if by_row else self.preamble).append((Op.NUMBER, target, self.stored, by_row, 0))
        self.numbers.append(np.ravel(node))
        self.stored += np.size(node)
        return target

    def tape(self, events: Array, passes: Array) -> Tape:
        code = np.array(self.code + self.preamble, np.int64).reshape(-1, 5)
        events = np.vstack([events, (len(self.code), len(code), 0, 0)])
        masks = np.full(self.registers, -1)
        masks[code[len(self.code) :, 1]] = 0
        return Tape(code, np.concatenate([*self.numbers, [0.0]]), masks, events, passes)


def _key(value: Any) -> Any:
    """Constants are shared by value, and all else by identity."""
    return id(value) if isinstance(value, Symbol) or getattr(value, "shape", None) else float(value).hex()
