"""What fits on a Hopper SM, and what follows from a tile. Configs, sweeps and the JIT all pass through here."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from runtime.dtypes import DTYPES
from runtime.epilogue import Epilogue
from runtime.formats import Format
from runtime.quantized.layout import STAGE, TERMS

from .errors import RuleError

SHARED_BYTES = 232_448
MAX_CLUSTER = 8
MAX_INSTRUCTION_N = 256
MAX_BOX = 256
MAX_AUTO_STAGES = 16
CODE_BYTES_IN_FLIGHT = 70_000  # more would delay the first stage, and conversion is too slow to catch up
MAX_STAGES = SHARED_BYTES // ((64 + 8) * 16 * 2)  # of the smallest tile
STORE_ROWS = 16
SCHEDULER_BYTES = 48
# By the number of consumer warpgroups: the registers of a producer thread and of a consumer thread.
REGISTERS = {1: (255, 255), 2: (40, 232), 3: (32, 160), 4: (32, 112)}
GATHER_REGISTERS = {1: (255, 255), 2: (56, 224), 3: (56, 152), 4: (56, 104)}
TURNED = ("register", "quantized")  # the products that feed B through registers
QUANTIZED_BAND_REGISTERS = 26  # for 16 columns: two chunks of weights, and their codes and factors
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


class Gather(NamedTuple):
    row_bytes: int  # of shared memory, that note where a row of A is
    rows: int  # that tile M is a multiple of


def product_for(form: Format, b_k_major: bool) -> str:
    """wgmma reads all but 16-bit elements from shared memory only along K, and cannot split fp32 there."""
    if form.bits:
        return "quantized"
    if form.split or (form.size != 2 and not b_k_major):
        return "register"
    return "promoting" if form.promotes else "shared"


@dataclass(frozen=True)
class Geometry:
    """The choices."""

    tile: tuple[int, ...]
    warps: tuple[int, ...]
    cluster: tuple[int, ...]
    stages: int | Literal["auto"]
    pingpong: bool
    format: Format
    out_dtype: str
    a_k_major: bool
    b_k_major: bool
    epilogue: Epilogue
    operands: dict[str, str]
    shares_tiles: bool
    gather: Gather | None  # if the whole of the producer's warpgroup may copy A

    @property
    def product(self) -> str:
        return product_for(self.format, self.b_k_major)

    @property
    def turned(self) -> bool:
        """Whether the instruction's rows are B's columns."""
        return self.product in TURNED

    @property
    def registers(self) -> tuple[int, int]:
        return (GATHER_REGISTERS if self.gather else REGISTERS)[self.consumer_groups]

    @property
    def consumer_groups(self) -> int:
        return math.prod(self.warps) // 4 * (1 + self.pingpong)

    @property
    def instruction_n(self) -> int:
        return self.tile[0] if self.turned else self.tile[1] // self.warps[1]

    @property
    def strip_columns(self) -> int:
        """Of the output, for one warp."""
        return self.tile[1] // self.warps[1] // (1 + self.epilogue.gated)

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
    tile_m, _, tile_k = geometry.tile
    size, out_size = geometry.format.size, DTYPES[geometry.out_dtype].size
    store = Box(widest(geometry.strip_columns, out_size), STORE_ROWS, out_size)
    b_box, b_bytes = _b_stage(geometry)
    stage_bytes = tile_m * tile_k * size + b_bytes
    buffer_bytes = 4 * geometry.consumer_groups * store.inner * store.outer * out_size  # one for every warp

    def shared_bytes(stages: int, buffers: int) -> int:
        # Each stage has two barriers and the teams have two more. With the scheduler, they are padded to 128 bytes.
        rest = -(-(16 * (stages + 1) + SCHEDULER_BYTES) // 128) * 128
        rest += tile_m * geometry.gather.row_bytes if geometry.gather else 0
        rest += 2 * tile_m * tile_k * size * geometry.format.split  # A's remainders
        return buffers * buffer_bytes + stages * stage_bytes + rest

    boxes = geometry.bands * geometry.strip_columns // store.inner
    stages = geometry.stages
    if stages == "auto":  # two buffers let a warp fill one while TMA reads the other
        most = min(max(CODE_BYTES_IN_FLIGHT // b_bytes, 4), 7) if geometry.format.bits else MAX_AUTO_STAGES
        stages = max(n for n in range(2, most + 1) if n == 2 or shared_bytes(n, min(2, boxes)) <= SHARED_BYTES)
    if stages < 2:
        raise RuleError("stages", f"the pipeline needs at least 2 stages, not {stages}.")
    if shared_bytes(stages, 1) > SHARED_BYTES:
        raise RuleError(
            "stages" if shared_bytes(2, 1) <= SHARED_BYTES else "tile",
            f"{stages} stages of a {times(geometry.tile)} {geometry.format.name} tile need {stages * stage_bytes:,}"
            f" bytes of shared memory and the epilogue {shared_bytes(stages, 1) - stages * stage_bytes:,} more, and"
            f" sm_90a has {SHARED_BYTES:,}.",
        )
    buffers = max(n for n in range(1, min(boxes, 8) + 1) if shared_bytes(stages, n) <= SHARED_BYTES)
    return Budget(
        stages,
        stage_bytes,
        shared_bytes(stages, buffers),
        128 * (1 + geometry.consumer_groups),
        *geometry.registers,
        accumulators,
        lookahead,
        _load_box(geometry.a_k_major, tile_m, tile_m, tile_k, size, geometry.cluster[1]),
        b_box,
        store,
        buffers,
    )


def _b_stage(geometry: Geometry) -> tuple[Box, int]:
    """Its box and its bytes. A quantized B's box is that of its factors: columns by groups, in three planes."""
    (_, tile_n, tile_k), form, sums = geometry.tile, geometry.format, 1 + geometry.epilogue.gated
    run = tile_n // sums
    if form.group:
        box = Box(run, tile_k // form.group, form.size)
        return box, sums * (run * tile_k * form.bits // 8 + -(-len(TERMS) * math.prod(box) // 128) * 128)
    if not geometry.turned and (geometry.epilogue.gated or not geometry.b_k_major):
        run = geometry.strip_columns
    return _load_box(
        geometry.b_k_major, tile_n, run, tile_k, form.size, geometry.cluster[0]
    ), tile_n * tile_k * form.size


def tile_depth(form: Format, k: int = 64) -> int:
    """The tile K that takes the place of this one for 16-bit inputs."""
    return STAGE if form.bits else 2 * k // form.size


def _check_shape(geometry: Geometry) -> None:
    (tile_m, tile_n, tile_k), size = geometry.tile, geometry.format.size
    if (blocks := math.prod(geometry.cluster)) > MAX_CLUSTER:
        reason = f"a {times(geometry.cluster)} cluster has {blocks} blocks, and sm_90a allows {MAX_CLUSTER}."
        raise RuleError("cluster", reason)
    if geometry.format.bits and not (geometry.a_k_major and geometry.b_k_major):
        raise RuleError("layout", "a quantized kernel has no layouts to choose: a is row-major, and b is packed.")
    if size != 2 and not geometry.a_k_major:
        raise RuleError("layout", f"{geometry.format.name} needs a: row. A call repacks other layouts.")
    if tile_m % (16 if geometry.turned else 64):
        why = "16" if geometry.turned else "64, the rows of one wgmma"
        raise RuleError("tile", f"tile M is {tile_m}, and must be a multiple of {why}.")
    if tile_n % 8:
        raise RuleError("tile", f"tile N is {tile_n}, and must be a multiple of 8.")
    if tile_k % (32 // size) or tile_k > MAX_BOX:
        raise RuleError("tile", f"tile K is {tile_k}, and must be a multiple of {32 // size}, up to {MAX_BOX}.")
    depth = tile_depth(geometry.format)
    if (gather := geometry.gather) and (tile_m > MAX_BOX or tile_m % gather.rows or tile_k != depth):
        raise RuleError(
            "tile",
            f"the tile is {times(geometry.tile)}. For this operation its M is a multiple of {gather.rows} and at most"
            f" {MAX_BOX}, and its K is {depth}.",
        )
    (_check_turned_warps if geometry.turned else _check_warps)(geometry)
    if geometry.instruction_n > MAX_INSTRUCTION_N:
        reason = f"each warpgroup would take {geometry.instruction_n} columns, and a wgmma has {MAX_INSTRUCTION_N}."
        raise RuleError("tile", reason)
    if (geometry.format.integer and geometry.instruction_n % 16) or geometry.strip_columns * DTYPES[
        geometry.out_dtype
    ].size % 16:
        reason = (
            f"a warp would have {geometry.strip_columns} columns, and 8-bit integers or outputs need a multiple of 16."
        )
        raise RuleError("tile", reason)


def _check_warps(geometry: Geometry) -> None:
    (tile_m, tile_n, _), (warps_m, warps_n) = geometry.tile, geometry.warps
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


def _check_turned_warps(geometry: Geometry) -> None:
    (_, tile_n, tile_k), (warps_m, warps_n), name = geometry.tile, geometry.warps, geometry.format.name
    if warps_m != 1 or warps_n not in (4, 8, 12):
        reason = f"this {name} kernel feeds B through registers, so it has 1 warp along M and 4, 8 or 12 along N."
        raise RuleError("warps", reason)
    if geometry.pingpong:
        raise RuleError("pingpong", f"this {name} kernel feeds B through registers, and has one team.")
    size = geometry.format.size
    step = 16 * warps_n * (1 + (geometry.epilogue.gated and size == 1))  # bytes are read 16 adjacent columns at a time
    if tile_n % step:
        raise RuleError("warps", f"{warps_n} warps cover {step} columns at a time, and tile N is {tile_n}.")
    if geometry.format.bits and tile_n > (most := MAX_BOX * (1 + geometry.epilogue.gated)):
        raise RuleError("tile", f"tile N is {tile_n}, and for a quantized kernel is at most {most}.")
    if tile_k != (depth := tile_depth(geometry.format)):
        raise RuleError("tile", f"tile K is {tile_k}, and must be {depth} when B goes through registers.")


def _registers(geometry: Geometry) -> tuple[int, int]:
    """A consumer thread's accumulators, and how far ahead it can load [m, n] operands."""
    accumulators = geometry.tile[0] * geometry.tile[1] // (32 * math.prod(geometry.warps))
    form = geometry.format
    accumulators += accumulators // (1 if geometry.turned else geometry.bands) * form.promotes  # a band's at a time
    if geometry.turned:  # B
        columns = geometry.tile[1] // geometry.warps[1]
        accumulators += columns // 16 * QUANTIZED_BAND_REGISTERS if form.bits else columns * (1 + form.split)
    limit = geometry.registers[1]
    costs = {
        "column": -(-geometry.strip_columns // 32) + 2,
        "group_column": -(-geometry.strip_columns // 32) + 2,
        "group": 3,
        "row": 2 * geometry.bands,
        "element": 12 * geometry.bands,  # the addresses of its rows
        "device_scalar": 1,
    }
    others = WORKING_REGISTERS + sum(costs.get(kind, 0) for _, kind in geometry.epilogue.operands)
    # A fragment of an operand takes as many registers as its element has bytes.
    fragment = sum(DTYPES[geometry.operands[x]].size for x, kind in geometry.epilogue.operands if kind == "element")
    others += 2 * fragment + REDUCTION_REGISTERS * (geometry.shares_tiles and not (form.promotes or form.bits))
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
