"""Text to dates.

A date is three tokens and perhaps a clock time. A four-digit year or a month's name shows which token is which. That
leaves `01/02/2024`, whose order the whole column must show: one day past the 12th settles it for every row.
"""

import datetime
import re

import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.errors import shorten
from seqbayes.tables.date_formats import MOMENT, by_format, counts_from_new_year, date_part, strictly
from seqbayes.tables.patterns import FEW_CELLS, patterns_in

DAY_FIRST, MONTH_FIRST = "day first", "month first"
YEAR_FIRST = "a short year may come first"
OFFSETS = "offsets from UTC"
AT = " at "
"""What joins a date to a time of day in bare digits: hours, unless some time in the column has more than two."""
_MINUTES, _SECONDS = "bare times have minutes", "bare times have seconds"
_WEEKS, _PADDED = "2024-10 may be a week", "2024.1 has lost a zero"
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
_PLAIN_ISO = re.compile(
    r"[1-9]\d{3}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:Z|[-+]\d\d:[0-5]\d)?)?", re.ASCII
)

_CLOCK = r"(?i)^(.*?)(?:t|,? +| at )(\d\d?:\d\d.*)$"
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
    _MINUTES: rf"{AT}\d{{3,4}}$",
    _SECONDS: rf"{AT}\d{{5,6}}$",
    _PADDED: r"^\d{4}\.0\d$",
}
LIKE_NUMBERS = {
    "%Y%m%d": r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])$",
    "%Y%m%d%H%M": r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])[0-2]\d[0-5]\d$",
    "%Y%m%d%H%M%S": r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])[0-2]\d[0-5]\d[0-5]\d$",
    "%Y%m": r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])$",
    "%G%V": r"^(?:19|20)\d\d(?:0[1-9]|[1-4]\d|5[0-3])$",
    "%Y%j": r"^(?:19|20)\d\d(?:00[1-9]|0[1-9]\d|[12]\d\d|3[0-5]\d|36[0-6])$",
    "%Y.%m": r"^(?:19|20)\d\d\.(?:0[1-9]|1[0-2])$",
    "%m.%Y": r"^(?:0[1-9]|1[0-2])\.(?:19|20)\d\d$",
}
"""Dates that also read as numbers, which would put 70 days between the end of January and the next morning."""
YEAR_ENDS = {"%G%V": (100, 48, 5), "%Y%j": (1000, 335, 31)}
"""What a year adds to such a number, where its December begins, and where its January ends."""
_PAST_CHANCE = 12  # Half of all numbers end like a week, so this many do so by chance once in 2,000 times.


def date_clues(cells: pl.Series) -> frozenset[str]:
    """What some cell proves (an order of day and month, or offsets), and the `LIKE_NUMBERS` that one rules out."""
    cells = present(cells)
    if cells.is_empty() or _few_and_plain(cells):
        return patterns_in(cells, {OFFSETS: _CLUES[OFFSETS]}).union(LIKE_NUMBERS)
    first = as_digits(cells.head(1)).item()
    clues = {
        form
        for form, pattern in LIKE_NUMBERS.items()
        if not (re.match(pattern, first) and as_digits(cells).str.contains(pattern).all())
    }
    clues |= {form for form in YEAR_ENDS.keys() - clues if not _turns_a_year(cells, *YEAR_ENDS[form])}
    if cells.dtype == pl.String:
        clues |= patterns_in(cells, _CLUES)
        if re.match(_ALL_SHORT, first) and _runs_year_first(cells):
            clues.add(YEAR_FIRST)
        # One thirteenth month is a slip of the hand.
        if (
            re.fullmatch(r"\d{4}\D\d\d?", first)
            and cells.str.extract(r"^\d{4}\D(1[3-9]|[2-9]\d)$").drop_nulls().n_unique() > 1
        ):
            clues.add(_WEEKS)
    elif cells.dtype.is_float() and re.fullmatch(r"\d{4}\.\d\d?", first):
        clues.add(_PADDED)
    return frozenset(clues)


def _turns_a_year(cells: pl.Series, year: int, december: int, january: int) -> bool:
    """Whether numbers leap at New Year. An odometer may pass for weeks, and within one year either reading holds."""
    years, parts = np.divmod(cells.cast(pl.Int64).unique().sort().to_numpy(), year)
    new_year = (np.diff(years) == 1) & (parts[:-1] >= december) & (parts[1:] <= january)
    return bool(new_year.any() or (years[0] < years[-1] and len({*parts}) >= _PAST_CHANCE))


def _runs_year_first(text: pl.Series) -> bool:
    """Whether dates like 24/02/13 are in order with the year first, and leap about among the years with it last."""
    a, b, c = text.str.extract_groups(_ALL_SHORT).struct.unnest().drop_nulls().cast(pl.Int64)

    def in_order(values: pl.Series) -> bool:
        return values.is_sorted() or values.is_sorted(descending=True)

    return (b <= 12).all() and c.is_between(1, 31).all() and in_order(10_000 * a + 100 * b + c) and not in_order(c)


def present(cells: pl.Series) -> pl.Series:
    return cells.drop_nulls() if cells.has_nulls() else cells


def as_digits(cells: pl.Series) -> pl.Series:
    """Cells as text, with whole numbers written whole."""
    if cells.dtype == pl.String:
        return cells
    text = cells.cast(pl.String)
    if cells.dtype.is_float() and len(text) <= FEW_CELLS:
        return pl.Series(text.name, [cell and cell.removesuffix(".0") for cell in text.to_list()], pl.String)
    return text.str.strip_suffix(".0") if cells.dtype.is_float() else text


def _few_and_plain(cells: pl.Series) -> bool:
    return len(cells) <= FEW_CELLS and all(_PLAIN_ISO.fullmatch(str(cell)) for cell in cells.to_list())


def few_iso_dates(text: pl.Series) -> Array | None:
    """The moments of a few cells, if all are sound ISO dates, as a live feed's mostly are."""
    if not _few_and_plain(text):
        return None
    try:
        moments = list(map(datetime.datetime.fromisoformat, text.to_list()))
        in_utc = [each.astimezone(datetime.UTC).replace(tzinfo=None) if each.tzinfo else each for each in moments]
    except (ValueError, OverflowError):
        return None
    return np.array(in_utc, "datetime64[us]")


def parse_dates(text: pl.Series, clues: frozenset[str], form: str | None) -> pl.Series:
    """Each cell's moment in UTC, or null. Cells that do not fit `form` keep to its order of day and month."""
    if form is None:
        first = text.first(ignore_nulls=True)
        iso = next((iso for shape, iso in _QUICK_FORMS.items() if re.fullmatch(shape, str(first))), None)
        moments = strictly(text, iso) if iso else pl.Series(dtype=MOMENT).extend_constant(None, len(text))
    else:
        # As a number, October's 2024.10 is 2024.1.
        moments = by_format(text.str.replace(r"\.1$", ".10") if form == "%Y.%m" and _PADDED in clues else text, form)
        day, month = (form.replace("%-", "%").find(code) for code in ("%d", "%m"))
        if min(day, month) >= 0 and form[:2].lower() != "%y":
            clues = clues - {DAY_FIRST, MONTH_FIRST, YEAR_FIRST} | {DAY_FIRST if day < month else MONTH_FIRST}
        if counts_from_new_year(form):
            clues |= {_WEEKS}
    unread = (moments.is_null() & text.is_not_null()).arg_true()
    if not len(unread):
        return moments
    rest = text.gather(unread)
    distinct = rest.unique()
    spelt = _with_colons(distinct, clues)
    found = _by_parts(spelt if form is None else _with_iso_dates(spelt, form), clues)
    return moments.scatter(unread, rest.replace_strict(distinct, found, return_dtype=MOMENT))


def _with_colons(text: pl.Series, clues: frozenset[str]) -> pl.Series:
    """Times of day in bare digits, such as 14 or 630, as a clock shows them."""
    date, digits = text.str.extract_groups(rf"^(.*){AT}(\d{{1,6}})$").struct.unnest()
    digits = digits.str.zfill(6 if _SECONDS in clues else 4 if _MINUTES in clues else 2).str.pad_end(6, "0")
    return (date + " " + digits.str.replace(r"(..)(..)(..)", "${1}:${2}:${3}")).fill_null(text)


def _with_iso_dates(text: pl.Series, form: str) -> pl.Series:
    """A date that fits the form is read by it, whether or not a time of day follows, and however that is written."""
    if not (form := date_part(form)):
        return text
    date, clock = text.str.extract_groups(_CLOCK).struct.unnest()
    iso = by_format(date.fill_null(text), form).dt.to_string("%Y-%m-%d")
    return (iso + (" " + clock).fill_null("")).fill_null(text)


def _by_parts(text: pl.Series, clues: frozenset[str]) -> pl.Series:
    text = text.str.to_lowercase().str.replace_all(r"\s+", " ")
    for pattern, replacement in _RESPELLINGS.items():
        text = text.str.replace(pattern, replacement)
    parts = text.str.extract_groups(_PARTS).struct.unnest()
    parts = parts.select(*_calendar(clues), clock=_clock())
    stamp = pl.concat_str("year", "month", "day", separator="-").str.to_date("%Y-%m-%d", strict=False)
    moment = stamp.cast(MOMENT) + pl.duration(microseconds="clock")
    return parts.select(pl.when(pl.col("year") >= 1000).then(moment)).to_series()


def _whole(part: str) -> pl.Expr:
    return pl.col(part).cast(pl.Int64, strict=False)


def _calendar(clues: frozenset[str]) -> list[pl.Expr]:
    """Year, month and day from the tokens a, b and c."""
    # Three digits are a day of the year, and no month.
    a, b, c = (pl.when(pl.col(part).str.len_bytes() != 3).then(_whole(part)) for part in "abc")
    no_day = pl.col("c").is_null() & (_WEEKS not in clues)
    named_a, named_b = (pl.col(part).replace_strict(_MONTHS, default=None, return_dtype=pl.Int64) for part in "ab")
    long_a, long_b, long_c = (_whole(part).is_not_null() & (pl.col(part).str.len_bytes() == 4) for part in "abc")
    short_year = pl.when(pl.col("c").str.len_bytes() == 2).then(
        c + pl.when(c < _CENTURY_TURNS).then(2000).otherwise(1900)
    )
    last = pl.when(long_c).then(c).otherwise(short_year)
    known = clues & {DAY_FIRST, MONTH_FIRST}
    # 24-02-13 is as often year first as year last.
    year_last = long_c | ((pl.col("mark") != "-") & (YEAR_FIRST not in clues))
    dotted = pl.col("mark").str.starts_with(".") & (not known)
    layouts = [
        (long_a, a, pl.coalesce(b, named_b), pl.when(no_day).then(1).otherwise(c)),
        (long_b & no_day, b, pl.coalesce(a, named_a), pl.lit(1)),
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


def in_doubt(text: pl.Series, clues: frozenset[str] = frozenset()) -> pl.Series:
    """Which of these unread cells would be dates, if only the order of day and month were known."""
    text = _with_colons(text, clues)
    day_first, month_first = (_by_parts(text, frozenset({order})) for order in (DAY_FIRST, MONTH_FIRST))
    return day_first.is_not_null() | month_first.is_not_null()


def what_settles(cell: str, orders: frozenset[str]) -> str | None:
    """The doubt about such a cell, and the remedy."""
    shown = f'"{shorten(cell)}"'
    mark = next((character for character in cell if character in "-/. "), "/")
    year = "%Y" if re.search(r"\d{4}", cell.partition(AT)[0]) else "%y"
    remedy = f'data.date_format to "%d{mark}%m{mark}{year}" or "%m{mark}%d{mark}{year}"'
    if _WEEKS in orders:
        return (
            f'{shown} looks like a month, but others are past the 12th. For weeks, set data.date_format = "%G{mark}%V".'
        )
    if YEAR_FIRST in orders:
        return f'{shown} could have its year first or last. Set {remedy} or "%y{mark}%m{mark}%d".'
    if {DAY_FIRST, MONTH_FIRST} <= orders:
        return f"{shown} is in a column with both day-first and month-first dates. Correct them, and set {remedy}."
    if not orders & {DAY_FIRST, MONTH_FIRST}:
        return f"{shown} could be day first or month first, and no other date settles it. Set {remedy}."
    return None
