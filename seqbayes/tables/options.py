"""What a user can say about a file that does not speak for itself."""

from collections.abc import Iterable

import attrs

from seqbayes.errors import DataError, shorten


def _spellings(values: Iterable[object]) -> tuple[str, ...]:
    return tuple(str(value).strip() for value in ([values] if isinstance(values, str) else values))


@attrs.frozen
class ReadOptions:
    """The keys of a scenario's `[data]` that settle how cells are read."""

    sheet: str | int | None = None
    encoding: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    missing: tuple[str, ...] = attrs.field(default=(), converter=_spellings)

    def __attrs_post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise DataError(f'data.decimal is "{shorten(self.decimal)}". Write "." or ",".')
        if self.date_format is not None and "%" not in self.date_format:
            raise DataError(f'data.date_format is "{shorten(self.date_format)}". Use strftime codes, as in "%d/%m/%Y".')
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise DataError(
                f'data.encoding: "{shorten(self.encoding)}" is not known. Try "utf-8", "utf-16" or "cp1252".'
            ) from None
