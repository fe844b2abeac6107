"""Attention's real C++ scheduler, fed by the real host code, on the CPU."""

import collections
import itertools
import random

import numpy
import pytest

from runtime.core.driver import Device
from runtime.ops.attention.cost import best_strategy
from runtime.ops.attention.infer import window_of
from runtime.ops.attention.schedule import SLOTS_PER_WORKER, Problem, Tiling, divide

from ..support import cpp

KEYS = 64
ROOM = 50_000
H100 = Device(0, "model", (9, 0), 132, 3.35e6)
Piece = collections.namedtuple(
    "Piece", "batch head kv_head q_begin q_length k_begin k_length query queries key blocks low high part parts slot"
)

pytestmark = cpp.needs_compiler


def build(folder, edit=("", "")):
    return cpp.build(folder, "attention_pieces.cpp", "attention/scheduler.hpp", edit)


def drawn(seed):
    """A problem, each sequence's queries and keys, the rows of a tile, and the SMs."""
    draw = random.Random(seed)
    batches, group, ragged = draw.choice([1, 2, 5, 40]), draw.choice([1, 1, 3, 8]), draw.random() < 0.4
    longest = draw.choice([1, 100, 700, 5000 // batches]), draw.choice([1, 64, 1000, 20_000])
    queries, keys = ([draw.randint(0, most) if ragged else most for _ in range(batches)] for most in longest)
    window = window_of(draw.choice([False, True, "top_left"]), draw.choice([None, None, 0, 200, (None, 70)]))
    mean = max(1, -(-sum(queries) // batches))
    problem = Problem(batches, group * draw.randint(1, 4), group, mean, longest[1], 256, window, ragged, 0)
    return problem, queries, keys, draw.randrange(16, 257, 16), draw.choice([1, 7, 114, 132])


def division(problem, tile, sms):
    """By the strategy of its bucket, as a call has it."""
    tiling = Tiling(tile, skeleton="sm80") if tile[0] % 64 else Tiling(tile)
    return divide(problem, tile, sms, best_strategy(problem.bucket(), tiling, H100, sms))


def faults(library, seed, may_cut=True, packed=True):
    problem, queries, keys, rows, sms = drawn(seed)
    problem, packed = problem._replace(may_cut=may_cut), packed and problem.ragged
    queries = queries if packed else [problem.queries] * problem.batches
    work = division(problem, (rows, KEYS), sms)
    sizes = [problem.batches, work.head_tiles, work.pack, problem.group, work.tile_queries]
    sizes += [sum(queries) if packed else queries[0], problem.keys, *problem.window]
    sizes += [work.section, work.whole_tiles, work.splits, work.chunk, work.workers]
    arrays = [numpy.array(x, numpy.int32) for x in (sizes, [0, *itertools.accumulate(queries)], keys)]
    table = numpy.empty((ROOM, len(Piece._fields)), numpy.int32)
    on_device = arrays[1].ctypes if packed else None, arrays[2].ctypes if problem.ragged else None
    tickets = library.list_pieces(arrays[0].ctypes, *on_device, table.ctypes, ROOM)
    if work.slots > SLOTS_PER_WORKER * sms or (tickets > work.workers and not work.draws_tickets):
        yield "scratch"

    tiles, slots = collections.defaultdict(list), set()
    for piece in map(Piece._make, table[:tickets].tolist()):
        if piece.part < piece.parts:
            tiles[piece.batch, piece.head, piece.query].append(piece)
            if piece.parts > 1 and (piece.slot + piece.part in slots or piece.slot + piece.part >= work.slots):
                yield "slot"
            slots |= {piece.slot + piece.part} if piece.parts > 1 else set()
    heads = range(0, problem.heads, work.pack)
    if {*tiles} != {(b, h, i) for b, n in enumerate(queries) for h in heads for i in range(0, n, work.tile_queries)}:
        yield "tiles"
    for (batch, head, query), parts in tiles.items():
        level = query + (0 if problem.window.top_left else keys[batch] - queries[batch])
        last = level + min(work.tile_queries, queries[batch] - query) - 1
        begin, end = max(level - problem.window.left, 0), min(last + problem.window.right + 1, keys[batch])
        seen = [*range(begin // KEYS * KEYS, end, KEYS)] if begin < end else []
        if [x.key + block * KEYS for x in parts for block in range(x.blocks)] != seen:
            yield "keys"
        if [(x.part, x.parts, x.kv_head) for x in parts] != [
            (i, len(parts), head // problem.group) for i in range(len(parts))
        ]:
            yield "parts"
        if len(parts) > 1 and not may_cut:
            yield "cut"


def test_every_visible_block_is_done_once_and_no_hidden_one(tmp_path):
    library = build(tmp_path)
    assert [(seed, fault) for seed in range(600) for fault in faults(library, seed)] == []


@pytest.mark.parametrize(("may_cut", "packed"), [(False, False), (False, True), (True, False)])
def test_the_same_holds_where_only_the_keys_vary_or_no_tile_may_be_cut(tmp_path, may_cut, packed):
    library = build(tmp_path)
    assert [(seed, fault) for seed in range(150) for fault in faults(library, seed, may_cut, packed)] == []


@pytest.mark.parametrize(
    "edit",
    [
        ("piece.high + piece.queries - 1", "piece.high + piece.queries"),
        ("slot = tile * division_.splits", "slot = tile * division_.splits - 1"),
        ("slot_end - slots) + first", "slot_end - slots) + tile"),
    ],
)
def test_an_off_by_one_is_caught(tmp_path, edit):
    library = build(tmp_path, edit)
    assert any(fault for seed in range(600) for fault in faults(library, seed))


def test_the_last_wave_is_cut_and_whole_waves_are_not():
    def of(heads, queries):
        return division(Problem(2, heads, 1, queries, 4096, 256, window_of(False, None), False, 0), (128, 128), 132)

    assert (of(8, 3328).whole_tiles, of(8, 3328).splits > 2) == (3 * 132, True)
    assert (str(of(33, 1024)), of(33, 1024).slots) == ("data_parallel", 0)


@pytest.mark.parametrize(("length", "least", "most"), [(512, 7e6, 8e6), (4096, 18e6, 20e6)])
def test_fewer_keys_are_kept_in_l2_where_memory_is_the_limit(length, least, most):
    problem = Problem(32, 16, 1, length, length, 256, window_of(True, None), False, 0)
    assert least < division(problem, (128, 128), 132).section * problem.head_bytes <= most


@pytest.mark.parametrize("dtype", [numpy.int32, numpy.int64])
def test_an_index_is_clamped_to_32_bits_and_never_cut(tmp_path, dtype):
    limits, library = numpy.iinfo(dtype), build(tmp_path)
    near = {sign * 2**power + step for sign in (1, -1) for power in (0, 31, 32, 33, 63) for step in (-1, 0, 1, 5)}
    values = numpy.array([x for x in near if limits.min <= x <= limits.max], dtype)
    words = values.itemsize // 4
    got = [library.read_index(values.ctypes, words, words - 1, index) for index in range(len(values))]
    assert got == values.clip(-(2**31), 2**31 - 1).tolist()
