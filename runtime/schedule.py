"""The host's side of a schedule: the numbers that `scheduler.hpp` divides the work by."""

import math
from typing import NamedTuple

from .errors import ArgumentError

SCHEDULES = ("auto", "data_parallel")
RASTERS = ("auto", "along_m", "along_n")


class Problem(NamedTuple):
    m: int
    n: int  # of the output
    k: int
    batch: int
    out_bytes: int  # of one element


class Tiling(NamedTuple):
    tile: tuple[int, int, int]
    warps: tuple[int, int]
    cluster: tuple[int, int]
    stages: int
    pingpong: bool
    gated: bool
    raster: str


class Schedule(NamedTuple):
    """A worker is a cluster, and tiles are counted in the cluster's."""

    workers: int
    tiles_m: int
    tiles_n: int
    batches: int
    band: int
    along_n: int
    k_tiles: int

    @property
    def tiles(self) -> int:
        return self.tiles_m * self.tiles_n * self.batches

    @property
    def kind(self) -> str:
        return "data_parallel"

    def values(self) -> dict[str, int]:
        return self._asdict()


def check_choice(schedule: object, splits: object) -> tuple[str, int | None] | None:
    """None if the call leaves the schedule to the kernel."""
    if schedule is None:
        return None
    if schedule not in SCHEDULES:
        raise ArgumentError(f"schedule is {schedule!r}, and must be one of {', '.join(SCHEDULES)}.")
    return str(schedule), None


def data_parallel(problem: Problem, tiling: Tiling, workers: int) -> Schedule:
    (tile_m, tile_n, tile_k), (cluster_m, cluster_n) = tiling.tile, tiling.cluster
    height, width = tile_m * cluster_m, tile_n * cluster_n
    tiles_m, tiles_n = -(-problem.m // height), -(-problem.n * (1 + tiling.gated) // width)
    tiles = tiles_m * tiles_n * problem.batch
    if tiles >= 2**30:
        raise ArgumentError(f"the output has {tiles:,} tiles, and the limit is 2^30.")
    # A band crosses the shorter side, so the larger operand is read the fewest times. Its width makes a wave square.
    along_n = tiling.raster == "along_n" or (tiling.raster == "auto" and tiles_m * height > tiles_n * width)
    across, aspect = (tiles_n, height / width) if along_n else (tiles_m, width / height)
    band = -(-across // max(1, round(across / math.sqrt(workers * aspect))))
    return Schedule(
        min(workers, tiles), tiles_m, tiles_n, problem.batch, band, int(along_n), -(-problem.k // tile_k) or 1
    )
