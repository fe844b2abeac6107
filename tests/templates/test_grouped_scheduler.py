"""The real C++ scheduler of a grouped product, on the CPU."""

import itertools
import random
from typing import NamedTuple

import numpy

from codegen.targets.sm90.product import MAX_CLUSTER

from ..support.cpp import build, needs_compiler

pytestmark = needs_compiler


class Piece(NamedTuple):
    group: int
    row: int
    end: int
    column: int
    before: int
    after: int
    begin: int
    length: int
    slot: int


def covers(library, seed, height=None):
    draw = random.Random(seed)
    counts = [draw.choice([0, 0, 1, 63, 64, 65, 512, 513, 2500]) for _ in range(draw.choice([2, 4, 40]))]
    ends, height, columns = [*itertools.accumulate(counts)], height or draw.choice([16, 64, 256]), draw.choice([1, 5])
    workers, splits, is_sorted = draw.choice([1, 66, 132]), draw.choice([1, 2, 5]), draw.randrange(2)
    abreast, pieces = draw.choice([1, 2, 7]), numpy.empty((100_000, len(Piece._fields)), numpy.int32)
    table, sizes = numpy.array(ends, numpy.int32), (len(ends), height, columns, 7, workers, splits, is_sorted, abreast)
    count = library.list_pieces(table.ctypes, *sizes, pieces.ctypes)
    pieces = [*map(Piece._make, pieces[:count].tolist())]
    clusters = [pieces[start : start + abreast] for start in range(0, count, abreast)]

    # One iteration is enough for the rows of no group.
    done = [(*x[:4], k) for x in pieces if x.row < x.end for k in range(x.begin, x.begin + x.length)]
    groups = zip([*range(len(ends) - 1), -1], counts, ends, strict=True)
    rows = [(group, row, end) for group, size, end in groups for row in range(end - size, end, height)]
    wanted = [(*row, column, k) for row in rows for column in range(columns) for k in range(7 if row[0] >= 0 else 1)]
    slots = [x[0].slot for x in clusters if x[0].slot >= 0]
    return (
        sorted(x for x in done if x[0] >= 0 or x[-1] == 0) == sorted(wanted)
        and len(slots) == len({*slots} & {*range(workers)})
        and (not is_sorted or not slots or all(x[0].slot >= 0 for x in clusters if x[0].group >= 0))
        and all(shares_weights(x, height) for x in clusters)
    )


def shares_weights(cluster, height):
    """Whether its blocks agree on which of them load B together, and only those that need the same do."""
    for block, own in enumerate(cluster):
        sharers = cluster[own.before : len(cluster) - own.after]
        if own not in sharers or {(x.group, x.column, x.before, x.after) for x in sharers} != {(own.group, *own[3:6])}:
            return False
        if own.row != sharers[0].row + (block - own.before) * height:
            return False
    return True


def test_every_iteration_is_done_once_and_an_off_by_one_is_caught(tmp_path):
    right = build(tmp_path / "right", "grouped_tiles.cpp", "grouped.hpp")
    wrong = build(
        tmp_path / "wrong",
        "grouped_tiles.cpp",
        "grouped.hpp",
        ("entries - start, height", "entries - start + 1, height"),
    )
    assert all(covers(right, seed) for seed in range(200))
    heights = {rows * cluster for rows in range(16, 1025, 16) for cluster in range(1, MAX_CLUSTER + 1)}
    assert all(covers(right, height, height) for height in heights)  # every cluster's tile, and more
    assert not all(covers(wrong, seed) for seed in range(200))
