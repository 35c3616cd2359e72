"""The things that a page is made of. They hold plain text, and the template escapes all of it."""

import base64
from collections.abc import Sequence
from typing import Any

import attrs

from seqbayes.errors import shorten
from seqbayes.plots.figures import svg
from seqbayes.plots.still import Chances, Intervals, Ranking
from seqbayes.plots.style import Panel
from seqbayes.plots.text import rounded

_WIDE, _NARROW = 8.4, 4.1  # inches: a whole column of the page, and half of one or a phone


@attrs.frozen
class Picture:
    name: str
    caption: str
    narrow: str
    wide: str | None
    """A picture that fills the page is drawn twice, since shrinking it to fit a phone would shrink its text."""

    @classmethod
    def of(cls, panel: Panel, *, wide: bool = False) -> "Picture":
        height = 0.9 + 0.22 * max(len(panel.labels), 7) if isinstance(panel, Chances | Intervals | Ranking) else 2.6
        narrow = _address(svg(panel, _NARROW, height))
        return cls(
            shorten(panel.name, 160), panel.caption, narrow, _address(svg(panel, _WIDE, height)) if wide else None
        )


def pictures(panels: Sequence[Panel]) -> list[Picture]:
    """Two to a line; an odd one out fills its line."""
    return [Picture.of(panel, wide=i == len(panels) - 1 and i % 2 == 0) for i, panel in enumerate(panels)]


def _address(image: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(image.encode()).decode()


@attrs.frozen
class Table:
    """A table. The first `texts` columns are set left, and the rows at the `marked` positions stand out."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    texts: int = 1
    marked: Sequence[int] = ()


@attrs.frozen
class Status:
    """An alert, and how it stands."""

    name: str
    raised: bool
    text: str
    rule: str


@attrs.frozen
class Section:
    heading: str
    paragraphs: Sequence[str] = ()
    pictures: Sequence[Picture] = ()
    tables: Sequence[Table] = ()
    footnote: str = ""
    minor: bool = False


def word(value: Any, scale: float | None = None) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and 0.9995 <= value < 1 and not scale:  # a probability is never rounded to certainty
        return ">0.999"
    return shorten(value, 80) if isinstance(value, str) else rounded(value, scale)


def listing(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
