"""What fits on a Hopper SM, and what follows from a tile. Configs, sweeps and the JIT all pass through here."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from runtime.dtypes import DTYPES
from runtime.epilogue import Epilogue
from runtime.ops.conv2d import TILE_K

from .errors import RuleError

SHARED_BYTES = 232_448
MAX_CLUSTER = 8
MAX_INSTRUCTION_N = 256
MAX_BOX = 256
MAX_AUTO_STAGES = 16
MAX_STAGES = SHARED_BYTES // ((64 + 8) * 16 * 2)  # of the smallest tile
STORE_ROWS = 16
SCHEDULER_BYTES = 48
# By the number of consumer warpgroups: the registers of a producer thread and of a consumer thread.
REGISTERS = {1: (255, 255), 2: (40, 232), 3: (32, 160), 4: (32, 112)}
GATHER_REGISTERS = {1: (255, 255), 2: (56, 224), 3: (56, 152), 4: (56, 104)}
GATHER_ROW_BYTES = 16  # that note where a row's pixel is
WORKING_REGISTERS = 40  # a consumer's addresses, pipeline state and epilogue temporaries
REDUCTION_REGISTERS = 16  # more, if tiles may be shared along K
# CuTe keeps the instructions of other widths in headers that are slow to parse.
COMMON_INSTRUCTION_N = (8, 16, 32, 64, 96, 128, 192, 256)


class Box(NamedTuple):
    inner: int  # contiguous elements
    outer: int
    element_bytes: int

    @property
    def swizzle(self) -> Any:
        row = self.inner * self.element_bytes
        return row if row > 16 else 0


@dataclass(frozen=True)
class Geometry:
    """The choices."""

    tile: tuple[int, ...]
    warps: tuple[int, ...]
    cluster: tuple[int, ...]
    stages: int | Literal["auto"]
    pingpong: bool
    dtype: str
    out_dtype: str
    a_k_major: bool
    b_k_major: bool
    epilogue: Epilogue
    operands: dict[str, str]
    shares_tiles: bool
    gathers: bool  # the whole of the producer's warpgroup may copy A, as a convolution needs

    @property
    def registers(self) -> tuple[int, int]:
        return (GATHER_REGISTERS if self.gathers else REGISTERS)[self.consumer_groups]

    @property
    def consumer_groups(self) -> int:
        return math.prod(self.warps) // 4 * (1 + self.pingpong)

    @property
    def instruction_n(self) -> int:
        return self.tile[1] // self.warps[1]

    @property
    def strip_columns(self) -> int:
        """Of the output, for one warp."""
        return self.instruction_n // (1 + self.epilogue.gated)

    @property
    def bands(self) -> int:
        return self.tile[0] // (16 * self.warps[0])


@dataclass(frozen=True)
class Budget:
    """What follows from them."""

    stages: int
    stage_bytes: int
    shared_bytes: int
    threads: int
    producer_registers: int
    consumer_registers: int
    accumulators: int
    lookahead: int  # the fragments of each [m, n] operand that wait in registers
    a: Box
    b: Box
    store: Box
    store_buffers: int


def times(values: tuple[int, ...]) -> str:
    return "x".join(map(str, values))


def budget(geometry: Geometry) -> Budget:
    """Raises RuleError if the kernel cannot exist."""
    _check_shape(geometry)
    accumulators, lookahead = _registers(geometry)
    tile_m, tile_n, tile_k = geometry.tile
    size, out_size = DTYPES[geometry.dtype].size, DTYPES[geometry.out_dtype].size
    store = Box(widest(geometry.strip_columns, out_size), STORE_ROWS, out_size)
    stage_bytes = (tile_m + tile_n) * tile_k * size
    buffer_bytes = 4 * geometry.consumer_groups * store.inner * store.outer * out_size  # one for every warp

    def shared_bytes(stages: int, buffers: int) -> int:
        # Each stage has two barriers and the teams have two more. With the scheduler, they are padded to 128 bytes.
        rest = -(-(16 * (stages + 1) + SCHEDULER_BYTES) // 128) * 128 + GATHER_ROW_BYTES * tile_m * geometry.gathers
        return buffers * buffer_bytes + stages * stage_bytes + rest

    boxes = geometry.bands * geometry.strip_columns // store.inner
    stages = geometry.stages
    if stages == "auto":  # two buffers let a warp fill one while TMA reads the other
        stages = max(
            n for n in range(2, MAX_AUTO_STAGES + 1) if n == 2 or shared_bytes(n, min(2, boxes)) <= SHARED_BYTES
        )
    if stages < 2:
        raise RuleError("stages", f"the pipeline needs at least 2 stages, not {stages}.")
    if shared_bytes(stages, 1) > SHARED_BYTES:
        raise RuleError(
            "stages" if shared_bytes(2, 1) <= SHARED_BYTES else "tile",
            f"{stages} stages of a {times(geometry.tile)} {geometry.dtype} tile need {stages * stage_bytes:,} bytes of"
            f" shared memory and the epilogue {shared_bytes(stages, 1) - stages * stage_bytes:,} more, and sm_90a has"
            f" {SHARED_BYTES:,}.",
        )
    buffers = max(n for n in range(1, min(boxes, 8) + 1) if shared_bytes(stages, n) <= SHARED_BYTES)
    b_run = geometry.strip_columns if geometry.epilogue.gated or not geometry.b_k_major else tile_n
    return Budget(
        stages,
        stage_bytes,
        shared_bytes(stages, buffers),
        128 * (1 + geometry.consumer_groups),
        *geometry.registers,
        accumulators,
        lookahead,
        _load_box(geometry.a_k_major, tile_m, tile_m, tile_k, size, geometry.cluster[1]),
        _load_box(geometry.b_k_major, tile_n, b_run, tile_k, size, geometry.cluster[0]),
        store,
        buffers,
    )


def _check_shape(geometry: Geometry) -> None:
    (tile_m, tile_n, tile_k), (warps_m, warps_n) = geometry.tile, geometry.warps
    if (blocks := math.prod(geometry.cluster)) > MAX_CLUSTER:
        reason = f"a {times(geometry.cluster)} cluster has {blocks} blocks, and sm_90a allows {MAX_CLUSTER}."
        raise RuleError("cluster", reason)
    if tile_m % 64:
        raise RuleError("tile", f"tile M is {tile_m}, and must be a multiple of 64, the rows of one wgmma.")
    if tile_n % 8:
        raise RuleError("tile", f"tile N is {tile_n}, and must be a multiple of 8.")
    if tile_k % 16 or tile_k > MAX_BOX:
        raise RuleError("tile", f"tile K is {tile_k}, and must be a multiple of 16, up to {MAX_BOX}.")
    if geometry.gathers and (tile_m > MAX_BOX or tile_k != TILE_K):
        reason = f"the tile is {times(geometry.tile)}; a convolution's M is at most {MAX_BOX}, and its K is {TILE_K}."
        raise RuleError("tile", reason)
    if warps_m % 4:
        raise RuleError("warps", f"there are {warps_m} warps along M, and on sm_90a they come in warpgroups of 4.")
    if geometry.consumer_groups not in REGISTERS:
        doubled = ", doubled by pingpong," * geometry.pingpong
        reason = f"{times(geometry.warps)} warps{doubled} make {geometry.consumer_groups} warpgroups; the limit is 4."
        raise RuleError("warps", reason)
    if tile_m % (16 * warps_m):
        raise RuleError("warps", f"{warps_m} warps cover {16 * warps_m} rows at a time, and tile M is {tile_m}.")
    step = 8 * warps_n * (1 + geometry.epilogue.gated)
    if tile_n % step:
        halves = ", half for gate and half for up" * geometry.epilogue.gated
        reason = f"tile N is {tile_n}, and must be a multiple of {step} for {warps_n} warp(s) along N{halves}."
        raise RuleError("tile", reason)
    if geometry.instruction_n > MAX_INSTRUCTION_N:
        reason = f"each warpgroup would take {geometry.instruction_n} columns, and a wgmma has {MAX_INSTRUCTION_N}."
        raise RuleError("tile", reason)


def _registers(geometry: Geometry) -> tuple[int, int]:
    """A consumer thread's accumulators, and how far ahead it can load [m, n] operands."""
    accumulators = geometry.bands * geometry.instruction_n // 2
    limit = geometry.registers[1]
    costs = {
        "column": -(-geometry.strip_columns // 32) + 2,
        "row": 2 * geometry.bands,
        "element": 12 * geometry.bands,  # the addresses of its rows
        "device_scalar": 1,
    }
    others = WORKING_REGISTERS + sum(costs.get(kind, 0) for _, kind in geometry.epilogue.operands)
    # A fragment of an operand takes as many registers as its element has bytes.
    fragment = sum(DTYPES[geometry.operands[x]].size for x, kind in geometry.epilogue.operands if kind == "element")
    others += 2 * fragment + REDUCTION_REGISTERS * geometry.shares_tiles
    if accumulators + others > limit:
        teams = " in each of two teams" * geometry.pingpong
        raise RuleError(
            "tile",
            f"a {times(geometry.tile[:2])} tile on {times(geometry.warps)} warps{teams} needs {accumulators} registers"
            f" a thread for its accumulators and {others} for the rest, and the limit is {limit}.",
        )
    spare = (limit - accumulators - others) // 3
    return accumulators, min(2 + spare // fragment, 16) if fragment else 0


def widest(extent: int, size: int) -> int:
    """The widest swizzle atom that divides `extent`, in elements."""
    return next(row // size for row in (128, 64, 32, 16) if extent % (row // size) == 0)


def _load_box(k_major: bool, extent: int, run: int, tile_k: int, size: int, sharers: int) -> Box:
    """The largest box that stays within `run` adjacent rows, preferring one that the sharers can split evenly."""
    inner, rows = (widest(tile_k, size), run) if k_major else (widest(run, size), tile_k)
    outers = [outer for outer in range(min(rows, MAX_BOX), 0, -8) if rows % outer == 0]
    even = [outer for outer in outers if extent * tile_k // (inner * outer) % sharers == 0]
    return Box(inner, even[0] if even and even[0] * sharers >= outers[0] else outers[0], size)
