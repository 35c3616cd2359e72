"""How many particles a moving cloud holds: as many as were asked for, and more through a hard stretch of a series.

Moves cannot part the copies that resampling makes, so the only cure for a cloud that is worth too few draws is a larger
one. Someone who asks for fewer particles than the default has chosen speed, and gets no more than that.
"""

import math
from typing import Any

from seqbayes.arrays import is_whole
from seqbayes.errors import ModelError, shorten
from seqbayes.filters.particle import thresholds
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.thresholds import AMPLE, ENOUGH, FOR_COPIES, MOST_GROWTH, MOST_NUMBERS, MOST_PARTICLES
from seqbayes.filters.protocol import USUAL
from seqbayes.transitions import Jump, Move

DEFAULT = USUAL.particles
MAX_PARTICLES = 10_000_000
MAX_NUMBERS = 50_000_000  # particles times unknowns: 400 MB for one copy of the cloud


def checked(n: Any, unknowns: int) -> int:
    if not is_whole(n) or n < 2:
        raise ModelError(f"the number of particles is {shorten(n)}. Give a whole number, 2 or more, such as 4000.")
    if n > (most := min(MAX_PARTICLES, MAX_NUMBERS // unknowns)):
        raise ModelError(f"the number of particles is {shorten(n)}; the limit for this model is {most:,}. Use fewer.")
    return int(n)


def least_for(move: Move, least: int, unknowns: int) -> int:
    """The least size from this move on."""
    renewed = sum(not isinstance(step, Jump) for step in move.transitions.values())
    if least >= DEFAULT and renewed < unknowns:
        return max(least, min(FOR_COPIES, MOST_NUMBERS // unknowns))
    return least


def next_size(cloud: Cloud, least: int, size: int) -> int:
    """The size to resample to, when this one has been in use. Nothing mends a collapse, so nothing is spent on one."""
    worth = cloud.genealogy.independent
    if least < DEFAULT or cloud.genealogy.collapsed:
        return least
    size = least << max(0, (size // least).bit_length() - 1)  # or a replay's odd size would never halve to the least
    wanted = size // 2 if worth > AMPLE else size * min(MOST_GROWTH, math.ceil(ENOUGH / worth))
    return max(least, min(wanted, MOST_PARTICLES, MOST_NUMBERS // len(cloud.rows)))


def may_replay(cloud: Cloud, asked: int) -> bool:
    """Whether to keep a checkpoint of this cloud. A replay would be no better than a very large one."""
    return asked >= DEFAULT and not cloud.genealogy.collapsed and asked * len(cloud.rows) <= MOST_NUMBERS


def of_replays(sizes: tuple[int, ...], least: int, unknowns: int, steps: int) -> list[int]:
    """Those that are not much smaller than the cloud, and do not take too long or too much room."""
    most = min(thresholds.MOST_REPLAYED // max(steps, 1), thresholds.RETRY_NUMBERS // (2 * unknowns))
    return [size for size in sizes if least / 4 <= size <= most]


def retry_below(size: int) -> float:
    """Effective particles, under which the latest move is made again with more."""
    return size / 10 if size < DEFAULT else thresholds.RETRY_BELOW
