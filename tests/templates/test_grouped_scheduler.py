"""The real C++ scheduler of a grouped product, on the CPU."""

import itertools
import random

import numpy

from ..support.cpp import build, needs_compiler

pytestmark = needs_compiler


def covers(library, seed):
    draw = random.Random(seed)
    counts = [draw.choice([0, 0, 1, 63, 64, 65, 512, 513, 1500]) for _ in range(draw.choice([1, 3, 40]))]
    ends, height, columns = [*itertools.accumulate(counts)], draw.choice([16, 64, 256]), draw.choice([1, 5])
    tiles = numpy.empty((50_000, 4), numpy.int32)
    table = numpy.array(ends, numpy.int32)
    count = library.list_tiles(table.ctypes, len(ends), height, columns, draw.choice([1, 66, 132]), tiles.ctypes)
    rows = [(group, row, end) for group, end in enumerate(ends) for row in range(end - counts[group], end, height)]
    return sorted(tiles[:count].tolist()) == [[*row, column] for row in rows for column in range(columns)]


def test_every_tile_is_done_once_and_an_off_by_one_is_caught(tmp_path):
    right = build(tmp_path / "right", "grouped_tiles.cpp", "grouped.hpp")
    wrong = build(
        tmp_path / "wrong", "grouped_tiles.cpp", "grouped.hpp", ("? left : Band::kRows", "? left : Band::kRows - 1")
    )
    assert all(covers(right, seed) for seed in range(200))
    assert not all(covers(wrong, seed) for seed in range(200))
