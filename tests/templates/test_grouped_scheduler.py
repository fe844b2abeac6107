"""The real C++ scheduler of a grouped product, on the CPU."""

import itertools
import random

import numpy

from codegen.targets.sm90.product import MAX_CLUSTER

from ..support.cpp import build, needs_compiler

pytestmark = needs_compiler


def covers(library, seed, height=None):
    draw = random.Random(seed)
    counts = [draw.choice([0, 0, 1, 63, 64, 65, 512, 513, 2500]) for _ in range(draw.choice([1, 3, 40]))]
    ends, height, columns = [*itertools.accumulate(counts)], height or draw.choice([16, 64, 256]), draw.choice([1, 5])
    workers, splits, is_sorted = draw.choice([1, 66, 132]), draw.choice([1, 2, 5]), draw.randrange(2)
    pieces, table = numpy.empty((100_000, 7), numpy.int32), numpy.array(ends, numpy.int32)
    count = library.list_pieces(table.ctypes, len(ends), height, columns, 7, workers, splits, is_sorted, pieces.ctypes)
    pieces = pieces[:count].tolist()
    done = sorted([*tile, k] for *tile, begin, length, _ in pieces for k in range(begin, begin + length))
    rows = [(group, row, end) for group, end in enumerate(ends) for row in range(end - counts[group], end, height)]
    slots = [slot for *_, slot in pieces if slot >= 0]
    return (
        done == [[*row, column, k] for row in rows for column in range(columns) for k in range(7)]
        and len(slots) == len({*slots} & {*range(workers)})
        and (not is_sorted or len(slots) in (0, count))
    )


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
