"""Text to dates.

A date is three tokens and perhaps a clock time. A four-digit year or a month's name shows which token is which. That
leaves `01/02/2024`, whose order the whole column must show: one day past the 12th settles it for every row.
"""

import re

import polars as pl

from seqbayes.errors import DataError, shorten
from seqbayes.tables.patterns import patterns_in

MOMENT = pl.Datetime("us")
DAY_FIRST, MONTH_FIRST = "day first", "month first"
YEAR_FIRST = "a short year may come first"
OFFSETS = "offsets from UTC"
NO_OFFSET = r"(?i)[ t]\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? *(?:[ap]m)?$"

_MONTH_NAMES = (
    "jan january januar janv janvier ene enero gen gennaio janeiro januari jän",
    "feb february februar févr février febrero febbraio fev fevereiro februari",
    "mar march mär märz mrz mars marzo março mrt maart",
    "apr april avr avril abr abril aprile",
    "may mai mayo mag maggio maio mei",
    "jun june juni juin junio giu giugno junho",
    "jul july juli juil juillet julio lug luglio julho",
    "aug august août ago agosto augustus",
    "sep sept september septembre septiembre set settembre setembro",
    "oct october okt oktober octobre octubre ott ottobre out outubro",
    "nov november novembre noviembre novembro",
    "dec december dez dezember déc décembre dic diciembre dicembre dezembro",
)
_MONTHS = {name: number for number, names in enumerate(_MONTH_NAMES, 1) for name in names.split()}
_CENTURY_TURNS = 50  # Records reach further back than forward: 49 is 2049, and 50 is 1950.

_QUICK_FORMS = {
    r"\d{4}-\d\d-\d\d": "%Y-%m-%d",
    **{
        rf"\d{{4}}-\d\d-\d\d{gap}\d\d:\d\d{shape}": f"%Y-%m-%d{gap}%H:%M{form}"
        for gap in "T "
        for shape, form in {
            "": "",
            r":\d\d": ":%S",
            r":\d\dZ": ":%SZ",
            r":\d\d\.\d+": ":%S%.f",
            r":\d\d[-+]\d\d:\d\d": ":%S%:z",
        }.items()
    },
}
"""The ISO forms in which long logs are kept. Polars reads them several times faster than the patterns below."""

_FORMAT_CODE = r"%[-.:]?[aAbBdDefFhHIjmMpRsSTuUVwWGyYzZ%]"
_RESPELLINGS = {
    r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +": "",
    r"(\d)(?:st|nd|rd|th)\b(?: of)?": "${1}",
    r"^(\d{4})(\d\d)(\d\d)[t ](\d\d):?(\d\d):?(\d\d)?": "${1}-${2}-${3} ${4}:${5}:0${6}",
    r"^(\d\d?)([a-z]{3})(\d{4}|\d\d)\b": "${1} ${2} ${3}",
    r"^(\d{4})[年m](\d\d?)月?(?:(\d\d?)日)?": "${1}-${2}-${3}",
}
_PARTS = (
    r"^(?<a>[0-9]{1,4}|\p{L}+)(?<mark>[-/., ]+)(?<b>[0-9]{1,4}|\p{L}+)(?:[-/., ]+(?<c>[0-9]{1,4}))?[-.]?"
    r"(?:(?:t|,? +|:| at )(?<hour>[0-9]{1,2}):(?<minute>[0-9]{2})(?::(?<second>[0-9]{1,3}(?:[.,][0-9]+)?))?"
    r" *(?:(?<half>[ap])\.?m\.?)? *(?<zone>z|utc|gmt)? *"
    r"(?:(?<sign>[-+])(?<hours>[0-9]{1,2}):?(?<minutes>[0-5][0-9])?)?)?$"
)
_ALL_SHORT = r"^([0-9]{2})[/.]([0-9]{2})[/.]([0-9]{2})(?:[^0-9]|$)"
_YEAR_LAST = r"[-/. ]+(?:[0-9]{4}|[0-9]{2})(?:[^0-9]|$)"
_PAST_TWELVE, _TO_TWELVE = "(?:1[3-9]|2[0-9]|3[01])", "(?:0?[1-9]|1[0-2])"
_WEEKDAY = r"^(?:[A-Za-z]+\.?,? +)?"
_CLUES = {
    OFFSETS: r":\d\d(?:[.,]\d+)? *(?:UTC|GMT)?[-+](?:0?[1-9]|1\d)(?::?\d\d)?$",
    DAY_FIRST: rf"{_WEEKDAY}{_PAST_TWELVE}[-/. ]+{_TO_TWELVE}{_YEAR_LAST}",
    MONTH_FIRST: rf"{_WEEKDAY}{_TO_TWELVE}[-/. ]+{_PAST_TWELVE}{_YEAR_LAST}",
}
LIKE_NUMBERS = {
    "%Y%m%d": r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])$",
    "%Y%m%d%H%M": r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])[0-2]\d[0-5]\d$",
    "%Y%m%d%H%M%S": r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])[0-2]\d[0-5]\d[0-5]\d$",
    "%Y%m": r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])$",
    "%Y.%m": r"^(?:19|20)\d\d\.(?:0[1-9]|1[0-2])$",
    "%m.%Y": r"^(?:0[1-9]|1[0-2])\.(?:19|20)\d\d$",
}
"""Dates that also read as numbers, which would put 70 days between the end of January and the next morning."""


def date_clues(cells: pl.Series) -> frozenset[str]:
    """What some cell proves (an order of day and month, or offsets), and the `LIKE_NUMBERS` that one rules out."""
    cells = cells.drop_nulls()
    if cells.is_empty():
        return frozenset(LIKE_NUMBERS)
    first = as_digits(cells.head(1)).item()
    clues = {
        form
        for form, pattern in LIKE_NUMBERS.items()
        if not (re.match(pattern, first) and as_digits(cells).str.contains(pattern).all())
    }
    if cells.dtype == pl.String:
        clues |= patterns_in(cells, _CLUES)
        if re.match(_ALL_SHORT, first) and _runs_year_first(cells):
            clues.add(YEAR_FIRST)
    return frozenset(clues)


def _runs_year_first(text: pl.Series) -> bool:
    """Whether dates like 24/02/13 are in order with the year first, and leap about among the years with it last."""
    a, b, c = text.str.extract_groups(_ALL_SHORT).struct.unnest().drop_nulls().cast(pl.Int64)

    def in_order(values: pl.Series) -> bool:
        return values.is_sorted() or values.is_sorted(descending=True)

    return (b <= 12).all() and c.is_between(1, 31).all() and in_order(10_000 * a + 100 * b + c) and not in_order(c)


def as_digits(cells: pl.Series) -> pl.Series:
    """Cells as text, with whole numbers written whole."""
    text = cells.cast(pl.String)
    return text.str.strip_suffix(".0") if cells.dtype.is_float() else text


def parse_dates(text: pl.Series, orders: frozenset[str], form: str | None) -> pl.Series:
    """Each cell's moment in UTC, or null. Cells that do not fit `form` keep to its order of day and month."""
    if form is None:
        first = text.first(ignore_nulls=True)
        iso = next((iso for shape, iso in _QUICK_FORMS.items() if re.fullmatch(shape, str(first))), None)
        moments = _by_format(text, iso) if iso else pl.Series(dtype=MOMENT).extend_constant(None, len(text))
    else:
        moments = _by_format(text, form)
        day, month = (form.replace("%-", "%").find(code) for code in ("%d", "%m"))
        if min(day, month) >= 0 and form[:2].lower() != "%y":
            orders = frozenset({DAY_FIRST if day < month else MONTH_FIRST})
    unread = (moments.is_null() & text.is_not_null()).arg_true()
    if not len(unread):
        return moments
    rest = text.gather(unread)
    distinct = rest.unique()
    return moments.scatter(unread, rest.replace_strict(distinct, _by_parts(distinct, orders), return_dtype=MOMENT))


def _by_format(text: pl.Series, form: str) -> pl.Series:
    if "%" in re.sub(_FORMAT_CODE, "", form):
        raise _unusable(form)
    # Polars wants a whole date and a whole time, where strftime fills in what is left out.
    whole = form.replace(".%f", "%.f").replace("%f", "%6f").replace("%z", "%#z")
    lacking = {
        "%m": not any(code in form for code in ("m", "%b", "%B", "%h", "%j", "%F", "%D", "%s", "%V", "%U", "%W")),
        "%d": not any(code in form for code in ("d", "%e", "%j", "%F", "%D", "%s", "%V", "%U", "%W")),
        "%M": "%M" not in form and ("%H" in form or "%I" in form),
    }
    for code in filter(lacking.get, lacking):
        text, whole = text + ("|00" if code == "%M" else "|01"), f"{whole}|{code}"
    try:
        moments = text.str.to_datetime(whole, time_unit="us", strict=False, cache=False).dt.replace_time_zone(None)
    except pl.exceptions.PolarsError:
        raise _unusable(form) from None
    # %Y also takes the 24 of 13/02/24, as a year of antiquity.
    return moments.set(~moments.dt.year().is_between(1000, 9999).fill_null(False), None)


def _unusable(form: str) -> DataError:
    return DataError(f'data.date_format "{shorten(form)}" is not usable. Write one like "%d/%m/%Y %H:%M".')


def _by_parts(text: pl.Series, orders: frozenset[str]) -> pl.Series:
    text = text.str.to_lowercase().str.replace_all(r"\s+", " ")
    for pattern, replacement in _RESPELLINGS.items():
        text = text.str.replace(pattern, replacement)
    parts = text.str.extract_groups(_PARTS).struct.unnest()
    parts = parts.select(*_calendar(orders), clock=_clock())
    stamp = pl.concat_str("year", "month", "day", separator="-").str.to_date("%Y-%m-%d", strict=False)
    moment = stamp.cast(MOMENT) + pl.duration(microseconds="clock")
    return parts.select(pl.when(pl.col("year") >= 1000).then(moment)).to_series()


def _whole(part: str) -> pl.Expr:
    return pl.col(part).cast(pl.Int64, strict=False)


def _calendar(orders: frozenset[str]) -> list[pl.Expr]:
    """Year, month and day from the tokens a, b and c."""
    a, b, c = map(_whole, "abc")
    named_a, named_b = (pl.col(part).replace_strict(_MONTHS, default=None, return_dtype=pl.Int64) for part in "ab")
    long_a, long_b, long_c = (_whole(part).is_not_null() & (pl.col(part).str.len_bytes() == 4) for part in "abc")
    short_year = pl.when(pl.col("c").str.len_bytes() == 2).then(
        c + pl.when(c < _CENTURY_TURNS).then(2000).otherwise(1900)
    )
    last = pl.when(long_c).then(c).otherwise(short_year)
    known = orders & {DAY_FIRST, MONTH_FIRST}
    # 24-02-13 is as often year first as year last.
    year_last = long_c | ((pl.col("mark") != "-") & (YEAR_FIRST not in orders))
    dotted = pl.col("mark").str.starts_with(".") & (not known)
    layouts = [
        (long_a, a, pl.coalesce(b, named_b), c.fill_null(1)),
        (long_b & c.is_null(), b, pl.coalesce(a, named_a), pl.lit(1)),
        (named_a.is_not_null(), last, named_a, b),
        (named_b.is_not_null(), last, named_b, a),
        (year_last & (dotted | (a == b) | (known == {DAY_FIRST})), last, b, a),
        (year_last & (known == {MONTH_FIRST}), last, a, b),
    ]
    fields = []
    for position, name in enumerate(("year", "month", "day"), 1):
        field = pl.lit(None, pl.Int64)
        for layout in reversed(layouts):
            field = pl.when(layout[0]).then(layout[position]).otherwise(field)
        fields.append(field.alias(name))
    return fields


def _clock() -> pl.Expr:
    """Microseconds from the date's midnight in UTC, or null for a time that no clock shows."""
    hour, minute, hours, minutes = (_whole(part).fill_null(0) for part in ("hour", "minute", "hours", "minutes"))
    second = pl.col("second").str.replace(",", ".").cast(pl.Float64).fill_null(0)
    half = pl.col("half")
    in_day = (hour < 24) | ((hour == 24) & (minute == 0) & (second == 0))
    valid = in_day & (minute < 60) & (second < 61) & (hours < 24) & (half.is_null() | (hour <= 12))
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "p").cast(pl.Int64))
    offset = (60 * hours + minutes) * pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    return pl.when(valid).then((60 * hour + minute - offset) * 60_000_000 + (second * 1e6).round().cast(pl.Int64))


def in_doubt(text: pl.Series) -> pl.Series:
    """Which of these unread cells would be dates, if only the order of day and month were known."""
    day_first, month_first = (_by_parts(text, frozenset({order})) for order in (DAY_FIRST, MONTH_FIRST))
    return day_first.is_not_null() | month_first.is_not_null()


def what_settles(cell: str, orders: frozenset[str]) -> str | None:
    """The doubt about such a cell, and the remedy."""
    shown = f'"{shorten(cell)}"'
    mark = next((character for character in cell if character in "-/. "), "/")
    year = "%Y" if re.search(r"\d{4}", cell) else "%y"
    remedy = f'data.date_format to "%d{mark}%m{mark}{year}" or "%m{mark}%d{mark}{year}"'
    if YEAR_FIRST in orders:
        return f'{shown} could have its year first or last. Set {remedy} or "%y{mark}%m{mark}%d".'
    if {DAY_FIRST, MONTH_FIRST} <= orders:
        return f"{shown} is in a column with both day-first and month-first dates. Correct them, and set {remedy}."
    if not orders & {DAY_FIRST, MONTH_FIRST}:
        return f"{shown} could be day first or month first, and no other date settles it. Set {remedy}."
    return None
