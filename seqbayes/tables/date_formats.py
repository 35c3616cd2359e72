"""Dates by a stated format. Polars reads them; what is added here is what its parser leaves open, or guesses."""

import itertools
import re

import polars as pl

from seqbayes.errors import DataError, shorten

MOMENT = pl.Datetime("us")

_CODE = r"%[-.:]?[aAbBdDefFhHIjmMpRsSTuUVwWGyYzZ%]"
_DIGITS = {"%Y": 4, "%G": 4, "%j": 3, **dict.fromkeys(["%y", "%m", "%d", "%H", "%M", "%S", "%U", "%V", "%W"], 2)}


def counts_from_new_year(form: str) -> bool:
    """Whether a format has a week, or a day of the year."""
    return bool(re.search("%-?[jUVW]", form))


def date_part(form: str) -> str:
    """A format without the time of day that ends it."""
    return re.sub(r"%s|[ T,:_-]*%-?[HIRT](?:%[-.:]?[MSfpzZ]|[^%])*$", "", form)


def by_format(text: pl.Series, form: str) -> pl.Series:
    """Each cell's moment in UTC, or null.

    Where nothing parts two numbers, as in %m%y, a cell may lack a leading zero. It is read if it has one meaning.
    """
    if "%" in re.sub(_CODE, "", form):
        raise _unusable(form)
    tokens = re.findall(f"{_CODE}|[^%]", form)
    adjacent = {
        at + side for at, pair in enumerate(itertools.pairwise(tokens)) if {*pair} <= {*_DIGITS} for side in (0, 1)
    }
    if not adjacent:
        return _filled_in(text, form)
    whole = [f"[0-9]{{{_DIGITS[token]}}}" if at in adjacent else _anything(token) for at, token in enumerate(tokens)]
    moments = _filled_in(text.str.extract(f"^{''.join(whole)}$", 0), form)
    if not len(unread := (moments.is_null() & text.is_not_null()).arg_true()):
        return moments
    rest, readings = text.gather(unread), [moments.gather(unread)]
    for at in adjacent:
        digits = _DIGITS[tokens[at]]
        if digits < 4 and (tokens[at] != "%y" or at == 0):  # a year loses a zero only at the start of a number
            for zeros in range(1, digits):
                short = f"^({''.join(whole[:at])})([0-9]{{{digits - zeros}}}{''.join(whole[at + 1 :])})$"
                readings.append(
                    _filled_in(rest.str.extract(short, 0).str.replace(short, f"${{1}}{'0' * zeros}${{2}}"), form)
                )
    first, last = pl.min_horizontal(readings), pl.max_horizontal(readings)
    return moments.scatter(unread, pl.select(pl.when(first == last).then(first)).to_series())


def _anything(token: str) -> str:
    """A pattern that passes whatever this part of a format might."""
    return ".*?" if token.startswith("%") else r"\s*" if token.isspace() else re.escape(token)


def _filled_in(text: pl.Series, form: str) -> pl.Series:
    """Polars wants a whole date and a whole time, where strftime fills in what is left out."""
    codes = {code[-1] for code in re.findall(_CODE, form)}
    whole = form.replace(".%f", "%.f").replace("%f", "%6f").replace("%z", "%#z")
    for code, value, lacking in (
        ("%m", "01", codes.isdisjoint("mbBhjFDsVUW")),
        ("%d", "01", codes.isdisjoint("dejFDsVUW")),
        ("%M", "00", "M" not in codes and not codes.isdisjoint("HI")),
    ):
        if lacking:
            text, whole = text + f"|{value}", f"{whole}|{code}"
    weekly = not codes.isdisjoint("UVW") and codes.isdisjoint("dejFD")
    if weekly and "V" in codes:
        whole = whole.replace("%Y", "%G")  # an ISO week is a week of the ISO year
    try:
        if weekly and codes.isdisjoint("aAuw"):  # its first day, which in week 0 is New Year's Day
            return pl.select(
                pl.min_horizontal(strictly(text + f"|{day}", f"{whole}|%w") for day in range(7))
            ).to_series()
        return strictly(text, whole)
    except pl.exceptions.PolarsError:
        raise _unusable(form) from None


def strictly(text: pl.Series, form: str) -> pl.Series:
    """Each cell's moment by a format that polars takes as it is, or null."""
    moments = text.str.to_datetime(form, time_unit="us", strict=False, cache=False).dt.replace_time_zone(None)
    # %Y also takes the 24 of 13/02/24, as a year of antiquity.
    return moments.set(~moments.dt.year().is_between(1000, 9999).fill_null(False), None)


def _unusable(form: str) -> DataError:
    return DataError(f'data.date_format "{shorten(form)}" is not usable. Write one like "%d/%m/%Y %H:%M".')
