"""Corrects the cost model for what it leaves out, such as the power limit and where blocks lie among the GPCs.

The model's errors are a few percent, but so are the gaps between the best tiles. A small network predicts those errors
from how a product is divided. `tools/fit_correction.py` fits it to an H100's times.
"""

import functools
import json
import math
from importlib import resources
from typing import Any, NamedTuple

from ..core.archs import HOPPER, PORTABLE_SKELETON, facts
from ..core.driver import Device
from ..integers import ceil_div
from .rates import SIX_STACKS
from .schedule import Problem, Schedule, Tiling

FILE = "correction.json"
LIMIT = 1.3  # of a correction, either way
# The share of a correction that is made, for short calls and for long ones. Cards differ, and the races that it was
# fitted to keep one hotter than most work does, which favours other tiles for long calls.
SHORT_TRUST, LONG_TRUST, LONG_US = 0.8, 0.5, 20.0
_H100 = facts(HOPPER)
_H100_BYTES = 3e6  # in a µs, which the PCIe card does not reach


class Network(NamedTuple):
    """Its inputs are logarithms of the features, which are held to the range that it was fitted on."""

    lowest: Any
    highest: Any
    layers: list[tuple[Any, Any]]  # weights and biases, with a ReLU between layers

    @staticmethod
    def read(text: str) -> "Network":
        import numpy

        lowest, highest, layers = json.loads(text).values()
        return Network(numpy.array(lowest), numpy.array(highest), [(numpy.array(w), numpy.array(b)) for w, b in layers])

    def factor(self, features: tuple[float, ...]) -> float:
        """By which to multiply the model's estimate, which is the first feature."""
        import numpy

        values = numpy.log1p(numpy.minimum(numpy.maximum(features, self.lowest), self.highest))
        for weights, biases in self.layers[:-1]:
            values = numpy.maximum(weights.dot(values) + biases, 0)
        weights, biases = self.layers[-1]
        trust = LONG_TRUST + (SHORT_TRUST - LONG_TRUST) / (1 + (features[0] / LONG_US) ** 2)
        return min(max(math.exp(trust * (weights[0].dot(values) + biases[0])), 1 / LIMIT), LIMIT)


@functools.cache
def network() -> Network:
    return Network.read(resources.files(__package__).joinpath(FILE).read_text("utf-8"))


def applies(problem: Problem, tiling: Tiling, device: Device, workers: int) -> bool:
    """Whether this is like the work that was timed: a dense 16-bit product that has all of an H100's SMs."""
    card = device.is_hopper and device.sms == _H100.sms and _H100_BYTES < device.bytes_per_us < SIX_STACKS
    whole_card = workers * tiling.blocks > 0.9 * device.sms * tiling.resident
    dense = problem.a_share == problem.b_share == 1 and not (problem.grouped or problem.gathered)
    plain = tiling.format.size == tiling.format.b.bytes == 2 and tiling.spreads and not tiling.column_totals
    return card and whole_card and dense and plain and tiling.skeleton != PORTABLE_SKELETON and problem.k > 0


def features(problem: Problem, tiling: Tiling, schedule: Schedule, us: float) -> tuple[float, ...]:
    """`us` is the model's estimate. The problem's sizes are left out, so that no shape can be learnt by heart."""
    (m, n, k), (cluster_m, cluster_n), tiles = tiling.tile, tiling.cluster, schedule.tiles
    height, width, columns = m * cluster_m, n * cluster_n, problem.n * tiling.sums
    kernel = m, n, k, cluster_m, cluster_n, tiling.cluster_k, tiling.stages, tiling.pingpong, tiling.warps[0] == 1
    counts = schedule.tiles_m, schedule.tiles_n, schedule.k_tiles, schedule.batches
    filled = (
        problem.m / (schedule.tiles_m * height),
        columns / (schedule.tiles_n * width),
        problem.k / (schedule.k_tiles * k * tiling.cluster_k),
        tiles / (ceil_div(tiles, schedule.workers) * schedule.workers),
    )
    blocks = schedule.workers * tiling.blocks / tiling.resident
    waves = blocks, 2 ** (blocks / 16), tiles / schedule.workers  # a logarithm alone would not tell 120 from 132
    order = schedule.along_n, schedule.band, math.gcd(schedule.band, 16), math.gcd(schedule.band, schedule.workers)
    sharing = schedule.shared_tiles / tiles, schedule.splits, schedule.tail_workers / schedule.workers
    keeps_b = schedule.tiles_n == 1 and tiling.stages % schedule.k_tiles == 0
    alignments = *problem.alignments, *(x < 32 for x in problem.alignments), math.gcd(n, 64)
    return us, *kernel, tiling.stages == 0, keeps_b, *counts, *filled, *waves, *order, *sharing, *alignments
