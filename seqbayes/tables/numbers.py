"""Text to numbers.

Most cells can be read in only one way: `41.5`, `41,5`, `1,234.5`, `1 234,5`, `<0.02`. The exceptions have one mark
and three digits after it (`1,234`), and differ a thousandfold between the two readings. They follow the clues that the
rest of the column gives, then the rest of the file, then its separator. If all are silent they are left unread.
"""

import re

import polars as pl

from seqbayes.errors import shorten
from seqbayes.tables.patterns import patterns_in

RELATIONS = {"<": 1, "<=": 2, "=<": 2, "≤": 2, "⩽": 2, ">": 3, ">=": 4, "=>": 4, "≥": 4, "⩾": 4}
_RELATION = r"^(<=|=<|>=|=>|[<>≤⩽≥⩾])"
_LEAD = r"^[<>=≤⩽≥⩾]{0,2}\s*[-+\u2212\u2013]?"
_GAP = r"[ '\u2019\u00a0\u2009\u202f]"
_EXPONENT = r"(?:[eE][-+\u2212]?[0-9]+)?$"

# Thousands come in threes, or in India's twos before the last three.
_WITH_POINT = (
    rf"{_LEAD}(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:(?:,|{_GAP})[0-9]{{3}})+|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}})"
    rf"(?:\.[0-9]*)?|\.[0-9]+){_EXPONENT}"
)
_WITH_COMMA = rf"{_LEAD}(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:(?:\.|{_GAP})[0-9]{{3}})+)(?:,[0-9]+)?|,[0-9]+){_EXPONENT}"
_EITHER = rf"{_LEAD}[1-9][0-9]{{0,2}}[.,][0-9]{{3}}$"


def _proof_of(mark: str, other: str) -> str:
    """The numbers that make sense only with `mark` as the decimal mark."""
    fractions = [
        rf"[0-9]*[{mark}](?:[0-9]{{1,2}}|[0-9]{{4,}})",
        rf"(?:0[0-9]*|[0-9]{{4,}})?[{mark}][0-9]{{3}}",
        rf"[0-9]{{1,3}}(?:(?:[{other}]|{_GAP})[0-9]{{3}})+[{mark}][0-9]+",
    ]
    millions = rf"[1-9][0-9]{{0,2}}(?:[{other}][0-9]{{3}}){{2,}}"
    scientific = rf"[0-9]+[{mark}][0-9]+[eE][-+]?[0-9]+$"
    return rf"{_LEAD}(?:(?:{'|'.join(fractions)}|{millions})$|{scientific})"


_PROOFS = {".": _proof_of(".", ","), ",": _proof_of(",", ".")}
_HINTS = {
    "round .": r"^-?[1-9][0-9]{0,2}\.[0-9]{2}0$",
    "round ,": r"^-?[1-9][0-9]{0,2},[0-9]{2}0$",
    "hundreds": r"^-?[1-9][0-9]{2}$",
    "ungrouped": r"^-?[0-9]{4,}$",
}
_UNDETECTED = (
    r"n[./]? ?[dn]\.?|b\.?[dq]\.?l\.?|bl[dq]|(?:not|non)[- ]?detect(?:s|ed)?|undetected"
    r"|(?:<|below|less than)\s*(?:lo[dqr]|[mpl]?[drq]l)"
)
_NO_LIMIT = re.compile(rf"(?i){_UNDETECTED}|uj?|<|lo[dqr]|[mpl]?[drq]l|below detection.*|trace")
_LIMIT = rf"([.,]?[0-9](?:(?:[0-9.,]|{_GAP})*[0-9])?(?:[eE][-+\u2212]?[0-9]+)?)"
# A small u is left out, as it also stands for micro.
_WITH_LIMIT = (
    rf"^(?:(?i:{_UNDETECTED})\s*[:@]?\s*(?:<?\s*{_LIMIT}|<?\s*[(\[]\s*<?\s*{_LIMIT}\s*[)\]])"
    rf"|<?\s*{_LIMIT}\s*(?:UJ?|\(UJ?\)|(?i:nd|\(nd\)))|<\s*{_LIMIT}\s*u)$"
)


def _may_hold_numbers(text: pl.Series) -> bool:
    """A column of words is spared the long patterns, which take polars milliseconds to compile."""
    return bool(patterns_in(text, {"figure": "(?i)[0-9]|^true$|^false$"}))


def as_bounds(text: pl.Series) -> pl.Series:
    """The cells, with each non-detect that has a limit (`ND<10`, `ND(0.5)`, `0.5 U`) written as a bound."""
    if not (patterns_in(text, {"lettered": "^[A-Za-z<]|[A-Za-z)]$"}) and _may_hold_numbers(text)):
        return text
    return text.str.replace(_WITH_LIMIT, "<${1}${2}${3}${4}")


def is_non_detect(cell: str) -> bool:
    """Whether a cell says that nothing was detected, with a limit or without."""
    return bool(_NO_LIMIT.fullmatch(cell) or has_limit(cell))


def has_limit(cell: str) -> bool:
    """Whether a cell is a non-detect with its limit."""
    return bool(re.match(_WITH_LIMIT, cell))


def number_clues(text: pl.Series) -> frozenset[str]:
    """What these cells show about the way their numbers are written."""
    text = as_bounds(text)
    return patterns_in(text, _PROOFS) or patterns_in(text, _HINTS)


def decimal_marks(column: frozenset[str], file: frozenset[str], separator: str | None) -> dict[str, str]:
    """For `1.234` and for `1,234`, by the mark that it holds: the decimal mark to read it with, if that is known."""
    marks = {".", ","}
    if own := column & marks:
        return dict.fromkeys(marks, *own) if len(own) == 1 else {}
    nearby = file & marks
    if len(nearby) == 1:
        (usual,) = nearby
        # Another column's commas may be lists, which is too little reason to turn 1.234 into 1234.
        guess = {",": usual} | ({".": usual} if usual == "." or separator == ";" else {})
    else:
        # Spreadsheets separate by semicolons where the decimal mark is a comma, and by commas where it is a point.
        guess = {";": {",": ","}, ",": {",": "."}}.get(separator or "", {".": "."})
    # No number format writes both 963 and 1,120 unless the mark groups thousands, though a typist might.
    for held, other in (",.", ".,"):
        if {"hundreds", f"round {held}"} <= column and "ungrouped" not in column:
            if nearby == {held} or (held == "." and separator != ";"):
                guess.pop(held, None)
            else:
                guess[held] = other
    return guess | {".": "."} if separator == "," else guess


def parse_numbers(text: pl.Series, marks: dict[str, str], stated: str | None) -> pl.Series:
    """Each cell's number or limit, or null. `stated` is the user's own decimal mark, which admits no other."""
    plain = text.cast(pl.Float64, strict=False)
    if (marks.get(".") == "." and plain.null_count() == text.null_count()) or not _may_hold_numbers(text):
        return plain
    if marks.get(".") != ".":
        plain = plain.set(text.str.contains(".", literal=True).fill_null(False), None)
    unread = (plain.is_null() & text.is_not_null()).arg_true()
    return plain.scatter(unread, _parse_spelled(text.gather(unread), marks, stated)) if len(unread) else plain


def _parse_spelled(text: pl.Series, marks: dict[str, str], stated: str | None) -> pl.Series:
    cell = pl.col("cell")
    bare = cell.str.replace(_RELATION, "").str.replace_all(rf"\s|{_GAP}", "").str.replace_all("[\u2212\u2013]", "-")
    digits = {
        ".": bare.str.replace_all(",", "", literal=True),
        ",": bare.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True),
    }
    readings: list[pl.Expr] = []
    for mark, pattern in {",": _WITH_COMMA, ".": _WITH_POINT}.items():
        if stated in (None, mark):
            fits = cell.str.contains(pattern)
            for held in ".,":
                if marks.get(held) != mark:
                    fits &= ~(cell.str.contains(_EITHER) & cell.str.contains(held, literal=True))
            readings.append(pl.when(fits).then(digits[mark].cast(pl.Float64, strict=False)))
    truth = pl.when(cell.str.contains("(?i)^true$")).then(1.0).when(cell.str.contains("(?i)^false$")).then(0.0)
    return text.to_frame("cell").select(pl.coalesce(*readings, truth)).to_series()


def parse_relations(text: pl.Series) -> pl.Series:
    """The code of the sign that opens each cell, or 0."""
    return text.str.extract(_RELATION).replace_strict(RELATIONS, default=0, return_dtype=pl.Int8)


def why_not_a_number(cell: str, stated: str | None) -> str:
    """The fault in a cell that could not be read, and the remedy."""
    shown = f'"{shorten(cell)}"'
    if _NO_LIMIT.fullmatch(cell):
        return (
            f'{shown} is a non-detect with no limit. Write its limit, as in "<0.5", or take it from another column '
            "with below(...). Listing it under data.missing drops it, which biases the result upward."
        )
    cell = as_bounds(pl.Series([cell])).item()
    if re.match(_EITHER, cell) and not stated:
        return f'{shown} could hold a decimal mark or a thousands separator. Set data.decimal to "." or ",".'
    fits = {mark for mark, pattern in {".": _WITH_POINT, ",": _WITH_COMMA}.items() if re.match(pattern, cell)}
    if stated and fits and stated not in fits:
        return f'{shown} is not a number when data.decimal is "{stated}". Correct the one or the other.'
    # Listing one of these as a blank would drop the lowest results, or the highest.
    if re.match(_RELATION, cell):
        return f'{shown} is not a bound that can be read. Write the sign and its limit alone, as in "<0.5".'
    if re.search(rf"(?i)(?:^|[\W\d])(?:{_UNDETECTED}|lo[dq]|mdl|uj?)(?:[^\w/]|\d|$)", cell):
        return f'{shown} looks like a non-detect. Write it as a bound with its limit alone, as in "<0.5".'
    if re.match(rf"{_WITH_POINT}|(?i:{_LEAD}inf(?:inity)?$)", cell):
        return f"{shown} is not a finite number. Correct it, or list it under data.missing."
    if re.match(rf"{_LEAD}(?:[$€£]\s*[0-9]|[0-9][0-9.,]*\s*(?:[^\W\d]|[%°$€£]))", cell):
        return f"{shown} is not a number. Remove the unit, or list it under data.missing."
    return f"{shown} is not a number. Correct it, or list it under data.missing."
