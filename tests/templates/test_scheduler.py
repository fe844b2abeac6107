"""The real C++ scheduler, fed by the real host code: on the CPU, and in a kernel."""

import array
import ctypes
import functools
import itertools
import random
from pathlib import Path

import numpy
import pytest
from cuda.bindings import driver as cuda

from codegen.product.explain import pieces
from codegen.render import headers
from runtime.compile import toolchain
from runtime.core import driver
from runtime.product import cost, schedule
from runtime.product.schedule import Problem, Schedule, Tiling

from ..support import cpp
from ..support.cpp import needs_compiler

HARNESS = Path(__file__).with_name("coverage.cpp")
TILES = [(256, 128, 64), (128, 128, 64)]
CLUSTERS = [(1, 1), (2, 1)]
SMS = [16, 64, 108, 114, 132]
DEPTHS = range(128, 16385, 256)
SPLITS = [2, 3, 7, 16]


def tiling(tile, cluster=(1, 1), raster="auto"):
    return Tiling(tile, (8, 1), cluster, 4, False, 1, raster)


def chosen(problem, tiling, sms, choice):
    device = driver.Device(0, "model", (9, 0), sms, 3.35e6)
    return cost.best_schedule(problem, tiling, device, sms // tiling.cluster[0], choice)[1]


@functools.cache
def cases():
    """Every grid of tiles on every GPU, at every K.

    The raster only renumbers tiles and K never reaches it, so the depths are crossed with each distinct number of
    tiles and workers, and each distinct raster is walked at three depths of its own.
    """
    rows, counts, rasters = array.array("i"), set(), set()
    draw = random.Random(0)

    def add(whole, workers, depth):
        whole = whole._replace(k_tiles=depth // 64, head=depth // 64)
        found = {schedule.stream_k(whole, workers, workers, draw.choice([0, 6, 48]))}
        found.add(schedule.stream_k(whole, workers, draw.choice(SPLITS), schedule.NO_TAILS))
        found.add(schedule.split_k(whole, workers, draw.choice(SPLITS)))
        for case in found:
            rows.extend((*case, case.slots))

    sizes = itertools.product(range(1, 25), range(1, 25), range(1, 4))
    for (m, n, batch), tile, cluster, sms in itertools.product(sizes, TILES, CLUSTERS, SMS):
        problem, workers = Problem(m * tile[0], n * tile[1], 64, batch, 2), sms // cluster[0]
        choices = tiling(tile, cluster, draw.choice(schedule.RASTERS))
        whole = schedule.data_parallel(schedule.count_tiles(problem, choices), choices, workers)
        if (whole.tiles, workers) not in counts:
            depths = DEPTHS
        else:
            depths = draw.sample(DEPTHS, 3 * ((whole, workers) not in rasters))
        counts.add((whole.tiles, workers))
        rasters.add((whole, workers))
        for depth in depths:
            add(whole, workers, depth)

    # The scheduler sees a tile and a cluster only through the band and the workers. This takes them to their ends.
    clusters = [(m, n) for m in range(1, 9) for n in range(1, 8 // m + 1)]
    for tile_m, tile_n, cluster in itertools.product(range(16, 1025, 16), (8, 16, 104, 256, 1024), clusters):
        choices, workers = tiling((tile_m, tile_n, 64), cluster), 132 // (cluster[0] * cluster[1])
        problem = Problem(tile_m * draw.randint(1, 40), tile_n * draw.randint(1, 40), 64, 1, 2)
        add(schedule.data_parallel(schedule.count_tiles(problem, choices), choices, workers), workers, 4096)

    for tile, cluster, kind in itertools.product(TILES, CLUSTERS, schedule.SCHEDULES):
        case = chosen(Problem(128, 512, 2048, 1, 2), tiling(tile, cluster), 114, (kind, None))
        rows.extend((*case, case.slots))
    return numpy.array(rows, numpy.int32).reshape(-1, len(Schedule._fields) + 1)


def ints_needed(rows):
    return int((rows[:, 1:4].prod(axis=1) + 2 * rows[:, -1]).max())


def build(folder, edit=("", "")):
    return cpp.build(folder, HARNESS.name, "scheduler.hpp", edit)


def faults_on_cpu(library, rows):
    rows = numpy.ascontiguousarray(rows)
    faults, memory = numpy.full(len(rows), -1, numpy.int32), numpy.empty(ints_needed(rows), numpy.int32)
    library.check_all(rows.ctypes, len(rows), faults.ctypes, memory.ctypes)
    return faults


@needs_compiler
def test_every_iteration_is_done_once_on_the_cpu_and_an_off_by_one_is_caught(tmp_path_factory):
    rows = cases()
    assert min((rows[:, 10] > 0).sum(), (rows[:, 8] > 1).sum()) > 100_000  # with tails; with splits
    assert rows[faults_on_cpu(build(tmp_path_factory.mktemp("right")), rows) != 0][:3].tolist() == []
    for edit in [
        ("owner < larger_ ? owner : larger_", "owner < larger_ ? owner + 1 : larger_"),
        ("(index + 1) * tail - 1", "(index + 1) * tail"),
        ("head + begin, end - begin", "head + begin + 1, end - begin"),
        ("along - 1 - step", "along - step"),
        ("item < whole_tiles", "item <= whole_tiles"),
    ]:
        assert faults_on_cpu(build(tmp_path_factory.mktemp("wrong"), edit), rows[::101]).any(), edit


@pytest.mark.gpu
def test_every_iteration_is_done_once_in_a_kernel(torch):
    rows, blocks, threads = cases(), 264, 64
    faults = torch.full((len(rows),), -1, dtype=torch.int32, device="cuda")
    table, memory = torch.from_numpy(rows).cuda(), faults.new_empty(blocks * threads * ints_needed(rows))
    binary = toolchain.compile_program(toolchain.Program("coverage", "sm_90a", HARNESS.read_bytes(), headers()))
    module = driver.check(cuda.cuModuleLoadData(binary.cubin), "loading")
    function = driver.check(cuda.cuModuleGetFunction(module, b"check_all"), "loading")
    values = (table.data_ptr(), len(rows), faults.data_ptr(), memory.data_ptr(), ints_needed(rows))
    types = (ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
    driver.check(cuda.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, 0, (values, types), 0), "launching")
    assert table[faults != 0][:3].tolist() == []


@pytest.mark.parametrize("kind", ["stream_k", "auto"])
@pytest.mark.parametrize(("m", "n", "sms"), [(4, 4, 16), (16, 4, 64), (4, 27, 108)])
def test_whole_waves_are_wholly_data_parallel(m, n, sms, kind):
    for tile, cluster, depth in itertools.product(TILES, CLUSTERS, DEPTHS):
        problem = Problem(m * tile[0], n * tile[1], depth, 1, 2)
        case = chosen(problem, tiling(tile, cluster), sms, (kind, None))
        assert (str(case), case.slots, case.workers * cluster[0]) == ("data_parallel", 0, sms)


@needs_compiler
def test_explain_draws_what_the_scheduler_does(tmp_path):
    library, out = build(tmp_path), (ctypes.c_int * 5)()
    for row in cases()[:: len(cases()) // 150]:
        case = Schedule(*row[:-1].tolist())
        for worker in range(case.workers):
            expected = []
            for step in itertools.count():
                library.describe(row.ctypes, worker, step, out)
                if out[3] == out[4]:
                    break
                expected.append(tuple(out))
            assert list(pieces(case, worker)) == expected
