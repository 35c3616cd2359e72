"""A process is an unknown's prior and its evolution at once, exact for any gap.

No filter knows of one: it is written out as priors and a linear move. Each move has a square root of its noise's
covariance in closed form, so nothing is factored, and no gap is too short or too long.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs

from seqbayes.arrays import quiet
from seqbayes.dist import Distribution, Normal
from seqbayes.dist.base import require_distribution
from seqbayes.dist.domains import NON_NEGATIVE, POSITIVE, REAL, Domain
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Constant, Expr, Name, Parameter, Scope, call, evaluate_numbers, parse, substitute
from seqbayes.hidden import hidden_name
from seqbayes.transitions.base import Redraw, Transition
from seqbayes.transitions.continuous import RandomWalk
from seqbayes.transitions.linear import Coefficients, Entries, Linear, all_of, dot, read_entries

_HARMONICS = Domain("a whole number from 1 to 100", 1, 100, closed=True, whole=True)  # work grows as its cube
_ZERO = Constant(0.0)
_NAN_IF_NEGATIVE = parse("x + 0 * sqrt(x)")


@attrs.frozen(init=False, repr=False, slots=False)
class Process(ABC):
    domains: ClassVar[dict[str, Domain]]
    """Of the arguments that its evolution depends on."""

    arguments: dict[str, Any] = attrs.field(eq=lambda arguments: tuple(arguments.items()))

    def __init__(self, **arguments: Any) -> None:
        for key, domain in self.domains.items():
            arguments[key] = domain.read(what := f"{type(self).__name__}'s {key}", arguments[key])
            if "dt" in arguments[key].names:
                raise ModelError(f"{what} uses dt, but a process allows for the gap by itself. Leave dt out.")
        object.__setattr__(self, "arguments", arguments)

    @property
    def parameters(self) -> dict[str, Expr]:
        return {key: self.arguments[key] for key in self.domains}

    @abstractmethod
    def priors(self, name: str) -> dict[str, Distribution]:
        """Of the unknown of this name, and of those that the process adds."""

    @abstractmethod
    def transition(self, name: str) -> Transition:
        """Of all those unknowns."""

    def __repr__(self) -> str:
        given = (f"{key}={value}" for key, value in self.arguments.items() if value not in (None, _ZERO))
        return f"{type(self).__name__}({', '.join(given)})"


class Trend(Process):
    """A slope that walks with `slope_sd`, and a level that follows it and walks with `level_sd`.

    `level` and `slope` are their priors. With a slope, it adds the unknown `NAME_slope`.

    >>> list(Trend(level=Normal(mean=0, sd=1), slope=Normal(mean=0, sd=1), slope_sd=0.1).priors("depth"))
    ['depth', 'depth_slope']
    """

    domains: ClassVar[dict[str, Domain]] = {"level_sd": NON_NEGATIVE, "slope_sd": NON_NEGATIVE}

    def __init__(
        self,
        *,
        level: Distribution,
        slope: Distribution | None = None,
        level_sd: Parameter = 0,
        slope_sd: Parameter = 0,
    ) -> None:
        for key, prior in ({"level": level} | ({} if slope is None else {"slope": slope})).items():
            if require_distribution(prior, f"Trend's {key}").discrete:
                raise ModelError(f"Trend's {key} is {shorten(prior)}, which is discrete. Give a continuous prior.")
        super().__init__(level=level, slope=slope, level_sd=level_sd, slope_sd=slope_sd)
        if slope is None and self.arguments["slope_sd"] != _ZERO:
            raise ModelError("Trend has a slope_sd but no slope. Give the slope's prior, as slope=Normal(...).")

    def priors(self, name: str) -> dict[str, Distribution]:
        level, slope = self.arguments["level"], self.arguments["slope"]
        return {name: level} if slope is None else {name: level, f"{name}_slope": slope}

    def transition(self, name: str) -> Transition:
        if self.arguments["slope"] is None:
            return RandomWalk(self.arguments["level_sd"])
        # The level takes half of the slope's change times the gap. What is left of its noise is independent of that.
        own, change = "sqrt(dt * (level_sd**2 + (slope_sd * dt)**2 / 12))", "slope_sd * sqrt(dt)"
        return Evolution.of_process(self, name, [[1, "dt"], [0, 1]], [[own, f"{change} * dt / 2"], [0, change]], {})


class Seasonal(Process):
    """The sum over `j = 1..harmonics` of `a_j cos(2 pi j t / period) + b_j sin(2 pi j t / period)`.

    Each coefficient starts as `Normal(0, size)` and walks with `sd`. Only the sum is shown.
    """

    domains: ClassVar[dict[str, Domain]] = {"period": POSITIVE, "sd": NON_NEGATIVE}

    def __init__(self, *, period: Parameter, size: Parameter, harmonics: int = 1, sd: Parameter = 0) -> None:
        if (count := _HARMONICS.read("Seasonal's harmonics", harmonics)).names:
            raise ModelError(f'Seasonal\'s harmonics is "{shorten(count)}". Give {_HARMONICS.words}.')
        size = NON_NEGATIVE.read("Seasonal's size", size)
        super().__init__(period=period, size=size, harmonics=int(evaluate_numbers(count, {})), sd=sd)

    # Each harmonic is a point that turns about the origin, and its wave is the first coordinate. The unknowns are
    # these coordinates, from the second on, and then the sum of the waves, which stands in for the first.

    def priors(self, name: str) -> dict[str, Distribution]:
        size, parts = self.arguments["size"], [hidden_name(name, i) for i in range(1, 2 * self.arguments["harmonics"])]
        others = dot(map(Name, parts[1::2]), [1.0] * (len(parts) // 2))
        return {**dict.fromkeys(parts, Normal(mean=0, sd=size)), name: Normal(mean=others, sd=size)}

    def transition(self, name: str) -> Transition:
        size = 2 * self.arguments["harmonics"]
        matrix: list[list[Parameter]] = [[0] * size for _ in range(size)]
        root: list[list[Parameter]] = [["sd * sqrt(dt)" if i == j else 0 for i in range(size)] for j in range(size)]
        # Whole periods are taken off first, which is exact, so that a long gap does not blur the phase.
        terms: dict[str, Expr] = {"turn": call("/", call("%", Name("dt"), Name("period")), Name("period"))}
        for j, wave in enumerate(range(-1, size - 1, 2), 1):  # the sum is last, at -1
            terms |= {f"{each}{j}": parse(f"{each}(2 * pi * {j} * turn)") for each in ("cos", "sin")}
            matrix[wave][wave], matrix[wave][wave + 1] = f"cos{j}", f"sin{j}"
            matrix[wave + 1][wave], matrix[wave + 1][wave + 1] = f"-sin{j}", f"cos{j}"
            if j > 1:
                matrix[-1][wave], matrix[-1][wave + 1], matrix[0][wave] = f"cos{j} - cos1", f"sin{j}", "sin1"
                root[-1][wave] = root[-1][-1]
        return Evolution.of_process(self, name, matrix, root, terms)


class Reverting(Process):
    """Stationary with this `mean` and `sd`. Values `dt` apart correlate as `exp(-dt / timescale)`."""

    domains: ClassVar[dict[str, Domain]] = {"sd": NON_NEGATIVE, "timescale": POSITIVE, "mean": REAL}

    def __init__(self, *, sd: Parameter, timescale: Parameter, mean: Parameter = 0) -> None:
        super().__init__(sd=sd, timescale=timescale, mean=mean)

    def priors(self, name: str) -> dict[str, Distribution]:
        return {name: Normal(mean=self.arguments["mean"], sd=self.arguments["sd"])}

    def transition(self, name: str) -> Transition:
        return Reversion(_REVERTING.substitute({**self.parameters, "x": Name(name)}), self)


_REVERTING = Normal(
    mean="x * exp(-dt / timescale) + mean * (1 - exp(-dt / timescale))", sd="sd * sqrt(1 - exp(-2 * dt / timescale))"
)


@attrs.frozen(repr=False)
class Reversion(Redraw):
    """The move of a `Reverting`, which is spoken of as that."""

    process: Process

    def __repr__(self) -> str:
        return repr(self.process)


@attrs.frozen(init=False, repr=False, slots=False)
class Evolution(Linear):  # type: ignore[override]  # __attrs_init__ takes more fields
    """The move of a process of several unknowns. It is checked, and spoken of, by the process's own arguments."""

    process: Process
    name: str
    terms: tuple[tuple[str, Expr], ...]
    """What many entries have in common, which is worked out only once."""
    in_terms: Linear

    @classmethod
    def of_process(cls, process: Process, name: str, matrix: Any, root: Any, terms: Mapping[str, Expr]) -> "Evolution":
        in_terms, spelt = Linear.of(read_entries(matrix, ""), read_entries(root, ""), True, ()), process.parameters
        for key, expr in spelt.items():
            if expr.names:  # a grid reads the entries and squares them, which would hide a value below 0
                spelt[key] = substitute(_NAN_IF_NEGATIVE, {"x": expr})
        for key, term in terms.items():
            spelt[key] = substitute(term, spelt)

        def written(entries: Entries) -> Entries:
            return tuple(tuple(e if isinstance(e, float) else substitute(e, spelt) for e in row) for row in entries)

        linear = written(in_terms.slopes), written(in_terms.noise), True, tuple(process.priors(name))
        return cls.of(*linear, process, name, tuple(terms.items()), in_terms)

    @functools.cached_property
    def expressions(self) -> tuple[Expr, ...]:
        return *self.process.parameters.values(), Name("dt")

    @quiet
    def at(self, scope: Scope) -> Coefficients:
        values = {key: evaluate_numbers(expr, scope) for key, expr in self.process.parameters.items()}
        inside = all_of(domain.holds(values[key]) for key, domain in self.process.domains.items())
        values["dt"] = scope["dt"]
        for key, term in self.terms:
            values[key] = evaluate_numbers(term, values)
        matrix, root, finite = self.in_terms.at(values)
        return Coefficients(matrix, root, inside & finite)

    def fault(self, point: Scope) -> str:
        for key, expr in self.process.parameters.items():
            if not (domain := self.process.domains[key]).holds(value := evaluate_numbers(expr, point)):
                return domain.complaint(f"{type(self.process).__name__}'s {key} ({shorten(expr)})", value)
        return f"{shorten(self)} overflows. Use a larger unit of time."

    def __hash__(self) -> int:
        return hash(self.names)  # a nested filter hashes every move that it keeps, and the entries are many

    def __repr__(self) -> str:
        return repr(self.process)
