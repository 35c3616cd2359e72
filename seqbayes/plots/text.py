"""Numbers and names as a reader wants them in a picture or on a page."""

import math
import textwrap
from decimal import Decimal

from seqbayes.errors import shorten

UNDEFINED = "undefined"
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_MINUS, _TIMES = "\N{MINUS SIGN}", "\N{NO-BREAK SPACE}\N{MULTIPLICATION SIGN}\N{NO-BREAK SPACE}"


class Glossary(dict[str, str]):
    """The words that a reader is shown for a name. A name with no label stands for itself."""

    def __missing__(self, name: str) -> str:
        return name


def rounded(value: float | None, scale: float | None = None) -> str:
    """Three significant digits, or more if that is what it takes to show a value to a tenth of its scale.

    >>> rounded(42.0371), rounded(1_000_000_003.27, scale=2), rounded(None)
    ('42.0', '1,000,000,003.3', 'undefined')
    """
    if value is None or not math.isfinite(value):
        return UNDEFINED
    if value == 0:
        return "0"
    digits = 3
    if scale and math.isfinite(scale):
        digits = min(max(digits, _power(value) - _power(scale) + 2), 15)
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    if -4 <= int(exponent) < 12:
        return f"{value:,.{max(digits - 1 - int(exponent), 0)}f}".replace("-", _MINUS)
    return mantissa.replace("-", _MINUS) + _TIMES + power_of_ten(int(exponent))


def _power(value: float) -> int:
    return math.floor(math.log10(abs(value)))


def power_of_ten(exponent: int) -> str:
    return "10" + str(exponent).translate(_SUPERSCRIPTS)


def tick(value: float, *, powers: bool) -> str:
    """A round number on an axis, with no trailing zeros."""
    if value in (0, 1) or not powers:
        return f"{Decimal(f'{value + 0.0:.10g}'):,f}".replace("-", _MINUS)
    mantissa, exponent = f"{value:.9e}".split("e")
    factor = mantissa.rstrip("0").rstrip(".").replace("-", _MINUS)
    return ("" if factor == "1" else factor + _TIMES) + power_of_ten(int(exponent))


def percent(chance: float) -> str:
    """A probability, which is never rounded to certainty.

    >>> percent(0.88366), percent(0.9999), percent(1)
    ('88.4%', '>99.9%', '100%')
    """
    if not math.isfinite(chance):
        return UNDEFINED
    if chance in (0, 1):
        return f"{chance:.0%}"
    return "<0.1%" if chance < 0.001 else ">99.9%" if chance > 0.999 else f"{chance:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def literal(text: str, width: int = 40) -> str:
    """Users' text, such that matplotlib neither reads `$...$` as a formula nor hides a label that starts with `_`."""
    shown = shorten("".join(character if character.isprintable() else " " for character in text), width)
    return " " * shown.startswith("_") + shown.replace("$", r"\$")


def wrapped(text: str, width: int) -> str:
    """Users' text on up to four lines of like length, so that a long label keeps the unit at its end.

    >>> print(wrapped("Cost of a repair ($ a metre)", 20))
    Cost of a repair
    (\\$ a metre)
    """
    even = min(len(text) // math.ceil(len(text) / width or 1) + 3, width)
    parts = min((textwrap.wrap(text, each, break_long_words=each == width) for each in (even, width)), key=len)
    if len(parts) > 4:
        parts[2:] = [parts[2] + "...", parts[-1]]
    return "\n".join(literal(part, width + 3) for part in parts)
