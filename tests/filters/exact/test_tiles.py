"""How many filters and rows are worked on at once."""

import numpy as np
import pytest

import seqbayes as sb
from seqbayes.filters.exact.tiles import scan_in_tiles
from seqbayes.filters.steps import Steps
from seqbayes.transitions import Move


@pytest.mark.parametrize("compiled", [False, True])
def test_a_tile_stays_bounded_where_uneven_gaps_are_bunched(compiled):
    size, count, numbers, tiles = 10, 64, 2**17, []
    gaps = np.r_[np.ones(98_000), 1 + np.arange(2000) / 2000]
    steps = Steps(len(gaps), (Move({"x": sb.RandomWalk("a")}, gaps),), ())

    def advance(tile, parameters, *_):
        tiles.append((len(tile), len(parameters["a"]), len(set(tile.moves[0].dt))))

    scan_in_tiles(steps, {"a": np.ones(count)}, count, size, numbers, advance, compiled=compiled)
    rows, filters, matrices = np.transpose(tiles)
    assert rows @ filters == count * len(gaps)
    assert max(filters * matrices) * size <= numbers
