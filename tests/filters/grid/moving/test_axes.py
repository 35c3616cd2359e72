import pytest
from pytest import approx

from seqbayes.filters.grid.moving.axes import thinned
from seqbayes.numerics.lattice import Axis, Lattice, Transform


@pytest.mark.parametrize(
    ("shape", "cells", "thinner"),
    [((40,), 39.9, (39,)), ((30, 45), 1340, (30, 44)), ((47,) * 3, 103_000, (46,) * 3), ((30, 30), 100, (24, 24))],
)
def test_thinning_a_small_lattice_ends_and_keeps_its_extent(shape, cells, thinner):
    axes = tuple(Axis(Transform(name), 0.0, 1 / (size - 1), size) for name, size in zip("abc", shape, strict=False))
    lattice = thinned(Lattice(axes), cells)
    assert lattice.shape == thinner
    assert [axis.end for axis in lattice.axes] == approx([1] * len(shape), abs=0.03)
