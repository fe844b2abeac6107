"""The rules of the Hopper GEMM skeleton."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from cutlass_codegen.runtime.formats import SCALED_DEPTH, Format
from cutlass_codegen.runtime.integers import ceil_div, round_up
from cutlass_codegen.runtime.product.bind import MappedMatrix
from cutlass_codegen.runtime.product.schedule import is_thin
from cutlass_codegen.runtime.product.weights import Codes, MappedFactors

from ...abi import MapFormat, Signature
from ...errors import RuleError
from .. import product as shared
from ..epilogue import ADDEND_TURN_REGISTERS
from ..product import Box, Extents, tile_depth, times, widest
from .memory import Memory

MAX_CLUSTER = 8
MAX_INSTRUCTION_N = 256
MAX_BOX = 256
MAX_LOOKAHEAD = 32
# Where operands fill the registers, ptxas needs fewer working ones than usual, and more for adding up a shared tile.
LOOKAHEAD_SLACK, SHARING_MARGIN = 12, 6
KEEPING_REGISTERS = 28  # in place of the working ones, where the epilogue has no loads left to make
SCALING_REGISTERS = 20  # the same, beside those that hold scales
# By the number of consumer warpgroups: the registers of a producer thread and of a consumer thread.
REGISTERS = {1: (255, 255), 2: (40, 232), 3: (32, 160), 4: (32, 112)}
GATHER_REGISTERS = {1: (255, 255), 2: (56, 224), 3: (56, 152), 4: (56, 104)}
SM_REGISTERS = 65_536
INSTRUCTION_REGISTERS = 26  # that ptxas wants beside one wgmma's accumulators
CONVERTING = ("quantized", "thin")  # the products that make 16-bit weights of codes
TURNED = ("register", *CONVERTING, "nibble")  # the products that feed B through registers
QUANTIZED_SLICE_REGISTERS = 26  # for 16 columns: two chunks of weights, and their codes and factors
# CuTe keeps the instructions of other widths in headers that are slow to parse.
COMMON_INSTRUCTION_N = (8, 16, 32, 64, 96, 128, 192, 256)

_TILES = ((128, 256), (128, 128), (192, 128), (256, 64), (64, 192), (128, 64), (64, 64))
_WARPS = ((8, 1), (12, 1), (4, 1), (4, 2), (8, 2), (16, 1), (4, 3), (4, 4))
_TURNED_TILES = ((128, 128), (64, 128), (32, 128), (64, 64), (16, 128))
_TURNED_WARPS = ((1, 8), (1, 4), (1, 12))
_PTX_TYPES = {"fp16": "F16", "int8": "S8"}


def product_for(form: Format, b_k_major: bool) -> str:
    """wgmma reads all but 16-bit elements from shared memory only along K, and cannot split fp32 there."""
    if form.quantized:
        return "nibble" if form.nibbles else "quantized"
    if form.by_stage:
        return "promoting"
    if form.split or (form.size != 2 and not b_k_major):
        return "register"
    return "promoting" if form.promotes else "shared"


@dataclass(frozen=True)
class Budget(shared.Budget):
    producer_registers: int
    store_buffers: int
    a: Box
    b: Box


@dataclass(frozen=True)
class Geometry(shared.Geometry):
    CLUSTER: ClassVar = (2, 1)

    @property
    def product(self) -> str:
        usual = product_for(self.format, self.b_k_major)
        if self.tile and is_thin(self.format, self.tile[0], math.prod(self.cluster) * self.cluster_k):
            return "thin"
        return "exchanged" if usual == "shared" and self.warps in _TURNED_WARPS else usual

    @property
    def elements(self) -> tuple[str, str]:
        return self.format.stored

    @property
    def turned(self) -> bool:
        """Whether the instruction's rows are B's columns."""
        return self.product in (*TURNED, "exchanged")

    @property
    def slice_stride(self) -> int:
        return shared.STORE_ROWS * self.warps[0]

    @property
    def consumer_groups(self) -> int:
        return math.prod(self.warps) // 4 * (1 + self.pingpong)

    @property
    def instruction_n(self) -> int:
        return self.tile[0] if self.turned else self.promotion[0]

    @property
    def promotion(self) -> tuple[int, int]:
        """The columns of an instruction, and how many instructions' sums a promoting product holds at once.

        Two let it add one under the next. Where another warpgroup multiplies meanwhile, a wide instruction is worth
        more, since a narrow one reads A from shared memory more often. Under 64 columns it would wait for that.
        """
        columns = self.tile[1] // self.warps[1]
        if self.product != "promoting":
            return columns, 0
        used = self.working_registers() + self.port_registers()[0] + self.mma_m * columns // 2
        step = 16 if self.format.integer else 8
        widths = [columns, *(columns // x for x in (2, 4) if columns >= 64 * x and columns % (step * x) == 0)]
        by_column = self.format.by_stage and self.format.scales[1] == (1, SCALED_DEPTH)  # ptxas spills with two
        options = [(width, held) for width in widths for held in (2, 1)[by_column:]]
        if math.prod(self.warps) == 4:
            options.sort(key=lambda option: -option[1])
        return next((x for x in options if used + math.prod(x) // 2 <= self.register_limits[1]), (columns, 1))

    @property
    def register_limits(self) -> tuple[int, int]:
        """Of a producer's thread, and of a consumer's."""
        return (GATHER_REGISTERS if self.gather else REGISTERS)[self.consumer_groups]

    @property
    def extended(self) -> bool:
        return self.instruction_n not in COMMON_INSTRUCTION_N

    @property
    def instruction(self) -> str:
        """By CuTe's name."""
        form = self.format
        types = "".join(_PTX_TYPES.get(name, name.upper()) for name in form.stored[:: -1 if self.turned else 1])
        start = f"MMA_64x{self.instruction_n}x{32 // form.size}_{'S32' if form.integer else 'F32'}{types}"
        if form.quantized and not form.nibbles:
            return f"{start}_RS<Major::K, Major::K>"
        if form.size == 2:
            a, b = ("Major::K" if x else "Major::MN" for x in (self.a_k_major, self.b_k_major))
            return f"{start}_SS<{b}, {a}>" if self.turned else f"{start}_SS<{a}, {b}>"
        return f"{start}_{'RS' if self.product in TURNED else 'SS'}_TN" + "<>" * (not form.integer)

    def working_registers(self) -> int:
        """With scales along K, the epilogue works in the registers that the promotion has finished with."""
        usual = KEEPING_REGISTERS if self.keeps_periods else shared.WORKING_REGISTERS
        return (SCALING_REGISTERS if self.format.by_stage or self.format.nibbles else usual) + self.scale_registers()

    def port_registers(self) -> tuple[int, int]:
        """Addends work in the registers that held a quantized weight."""
        registers, fragment = super().port_registers()
        return registers - ADDEND_TURN_REGISTERS * bool(self.types.addends and self.product in CONVERTING), fragment

    def default_tiles(self) -> Sequence[Extents]:
        return [(m, n, tile_depth(self.format)) for m, n in (_TURNED_TILES if self.turned else _TILES)]

    def default_warps(self) -> Sequence[Extents]:
        if self.turned:
            return _TURNED_WARPS
        if self.pingpong:
            return (4, 1), (8, 1), (4, 2)
        may_exchange = self.product == "shared" and self.a_k_major and self.tile[0] < 64
        return (*_WARPS, *_TURNED_WARPS) if may_exchange else _WARPS

    def tunings(self) -> list[dict[str, Any]]:
        rows, columns = (8, 16, 24, 32, 48, 96) * self.turned + (64, 128, 192, 256), (*range(32, 257, 32), 112)
        tiles = itertools.product(rows, columns, dict.fromkeys(tile_depth(self.format, k) for k in (64, 128)))
        choices = itertools.product(tiles, itertools.product((1, 2), repeat=2), (False, True))
        return [dict(zip(("tile", "cluster", "pingpong"), values, strict=True)) for values in choices]

    def add_input(self, signature: Signature, name: str) -> None:
        is_b = name.rpartition("_")[2] != "a"
        box = _b_stage(self)[0] if is_b else _a_box(self)
        if is_b and self.format.quantized:
            dtype = "int32" if self.format.float4 else "fp16" if self.format.nibbles else self.format.a.dtype
            factors = MapFormat(dtype, (box.inner, self.factor_planes, box.outer, 1), 0)
            signature.add(Codes, MappedFactors, prefix=name, maps=[factors])
        else:
            dtype = "fp32" if self.format.split else self.elements[is_b]
            signature.add(MappedMatrix, prefix=name, maps=[_map_format(dtype, box)] * 2)

    def add_map(self, signature: Signature, group: type, prefix: str, dtype: str) -> bool:
        signature.add(group, prefix=prefix, maps=[_map_format(dtype, shared.output_box(dtype, self.stored_columns))])
        return True

    def layout(self) -> dict[str, Any]:
        count = math.prod(self.warps) // 4
        down = 1 if self.turned else self.warps[0] // 4
        height, width = self.tile[0] if self.turned else 64, self.tile[1] * down // count
        groups = [
            {
                "warps": [4 * group, 4 * group + 4],
                "rows": [[row, row + height] for row in range(group % down * height, self.tile[0], down * height)],
                "columns": [group // down * width, (group // down + 1) * width],
            }
            for group in range(count)
        ]
        if self.product == "thin":
            return {"mma": "mma.sync", "instruction": [16, 8, 16], "layout": groups}
        return {"mma": "wgmma", "instruction": [64, self.instruction_n, 32 // self.format.size], "layout": groups}

    def budget(self) -> Budget:
        _check_shape(self)
        self.check_columns()
        _check_width(self)
        shared.largest_box(self.types, self.strip.columns)  # which checks that its rows fill 16 bytes
        (producer_registers, registers), memory = self.register_limits, self._memory()
        (accumulators, lookahead), stages, columns = _registers(self, registers), memory.stages(), self.stored_columns
        stage_bytes = memory.a_bytes + memory.b_bytes
        self.check_stages(stages, stage_bytes, memory.total(stages, columns, 1), memory.total(2, columns, 1))
        buffers = memory.buffers()
        sizes = stages, stage_bytes, memory.total(stages, columns, buffers), 128 * (1 + self.consumer_groups)
        own = producer_registers, buffers, _a_box(self), _b_stage(self)[0]
        return Budget(*sizes, None, registers, accumulators, lookahead, self.store_box(), *own)

    @functools.cached_property
    def stored_columns(self) -> int:
        return self._memory().stored_columns()

    def _memory(self) -> Memory:
        a_bytes = self.tile[0] * self.tile[2] * self.format.size
        others = self.trading_bytes + _summing_bytes(self)
        others += self.tile[0] * self.gather.row_bytes if self.gather else 0
        others += 2 * a_bytes * self.format.split  # A's remainders
        others += 32 * round_up(self.tile[0], 128) * self.consumer_groups * self.format.nibbles  # A's rows' sums
        return Memory(self, a_bytes, _b_stage(self)[1], 4 * self.consumer_groups, others)


def _summing_bytes(geometry: Geometry) -> int:
    """Where a cluster's blocks along K leave their sums for each other, as `cluster_sum.cuh` has it."""
    if (parts := geometry.cluster_k) == 1:
        return 0
    if geometry.gather:
        raise RuleError("cluster_k", "only a GEMM and a pointwise convolution can have a cluster along K.")
    if geometry.pingpong:
        raise RuleError("pingpong", "a cluster along K has one team of warps.")
    if geometry.trades:
        need = f"the epilogue needs {geometry.epilogue.columns} columns of the output together"
        raise RuleError("warps", f"{need}, and with a cluster along K each warp must have them.")
    warps = math.prod(geometry.warps)
    return ceil_div(warps, parts) * (parts - 1) * 4 * _sums(geometry) // warps + 128


def _sums(geometry: Geometry) -> int:
    """Of a tile, whose strips have whole slices."""
    return round_up(geometry.tile[0], shared.STORE_ROWS) * geometry.tile[1]


def _map_format(dtype: str, box: Box) -> MapFormat:
    return MapFormat(dtype, (box.inner, box.outer, 1), box.swizzle)


def _a_box(geometry: Geometry) -> Box:
    tile_m, _, tile_k = geometry.tile
    return _load_box(geometry.a_k_major, tile_m, tile_m, tile_k, geometry.format.size, geometry.cluster[1])


def _b_stage(geometry: Geometry) -> tuple[Box, int]:
    """Its box and its bytes."""
    if geometry.format.quantized:
        return geometry.codes_stage()
    (_, tile_n, tile_k), size = geometry.tile, geometry.format.size
    by_warps = not geometry.turned and (geometry.b_parts > 1 or not geometry.b_k_major)
    run = tile_n // geometry.b_parts // (geometry.warps[1] if by_warps else 1)
    return _load_box(geometry.b_k_major, tile_n, run, tile_k, size, geometry.cluster[0]), tile_n * tile_k * size


def _check_shape(geometry: Geometry) -> None:
    (tile_m, tile_n, tile_k), size = geometry.tile, geometry.format.size
    cluster = (*geometry.cluster, *[geometry.cluster_k] * (geometry.cluster_k > 1))
    if (blocks := math.prod(cluster)) > MAX_CLUSTER:
        reason = f"a {times(cluster)} cluster has {blocks} blocks, and sm_90a allows {MAX_CLUSTER}."
        raise RuleError("cluster_k" if geometry.cluster_k > MAX_CLUSTER else "cluster", reason)
    geometry.check_layouts()
    if tile_m % (step := _row_step(geometry))[0]:
        raise RuleError("tile", f"tile M is {tile_m}, and must be a multiple of {step[0]}{step[1]}.")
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
    if geometry.product == "exchanged":
        _check_exchanged_warps(geometry)
    else:
        (_check_turned_warps if geometry.turned else _check_warps)(geometry)


def _row_step(geometry: Geometry) -> tuple[int, str]:
    """What tile M is a multiple of, and why."""
    if not geometry.turned:
        return 64, ", the rows of one wgmma"
    if geometry.product not in ("exchanged", *CONVERTING) or geometry.gather or geometry.tile[2] % 64:
        return 16, ""
    if geometry.trades or any(x.reduction for x in geometry.epilogue.statements):
        return 16, " where the epilogue reduces, or needs another warp's columns"
    return 8, ""


def _check_width(geometry: Geometry) -> None:
    if geometry.instruction_n > MAX_INSTRUCTION_N:
        reason = f"each warpgroup would take {geometry.instruction_n} columns, and a wgmma has {MAX_INSTRUCTION_N}."
        raise RuleError("tile", reason)
    if geometry.format.integer and geometry.instruction_n % 16:
        raise RuleError(
            "tile", f"a wgmma would have {geometry.instruction_n} columns, and 8-bit integers need a multiple of 16."
        )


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
    step = 8 * warps_n * geometry.sums
    if tile_n % step:
        halves = ", half for gate and half for up" * (geometry.b_parts > 1)
        reason = f"tile N is {tile_n}, and must be a multiple of {step} for {warps_n} warp(s) along N{halves}."
        raise RuleError("tile", reason)


def _check_exchanged_warps(geometry: Geometry) -> None:
    exchanges = f"{times(geometry.warps)} warps exchange A and B"
    if geometry.pingpong:
        raise RuleError("pingpong", f"{exchanges}, and make one team.")
    if not geometry.a_k_major:
        raise RuleError("layout", f"{exchanges}, and need a: row.")
    if geometry.tile[1] != (needed := 16 * geometry.warps[1] * geometry.b_parts):
        raise RuleError("warps", f"{exchanges}, and cover {needed} columns. Tile N is {geometry.tile[1]}.")


def _check_turned_warps(geometry: Geometry) -> None:
    (_, tile_n, tile_k), (warps_m, warps_n), name = geometry.tile, geometry.warps, geometry.format.name
    if warps_m != 1 or warps_n not in (4, 8, 12):
        reason = f"this {name} kernel feeds B through registers, so it has 1 warp along M and 4, 8 or 12 along N."
        raise RuleError("warps", reason)
    if geometry.pingpong:
        raise RuleError("pingpong", f"this {name} kernel feeds B through registers, and has one team.")
    size = geometry.format.size
    step = (
        16 * warps_n * (geometry.b_parts if size == 1 and not geometry.format.nibbles else 1)
    )  # bytes are read 16 adjacent columns at a time
    if tile_n % step:
        raise RuleError("warps", f"{warps_n} warps cover {step} columns at a time, and tile N is {tile_n}.")
    if geometry.format.quantized and tile_n > (most := MAX_BOX * geometry.b_parts):
        raise RuleError("tile", f"tile N is {tile_n}, and for a quantized kernel is at most {most}.")
    form = geometry.format
    depths = [64] * (form.quantized and form.b.bits == 8) + [tile_depth(form)]  # 64 bytes of a column make a slab
    if tile_k not in depths:
        allowed = " or ".join(map(str, depths))
        raise RuleError("tile", f"tile K is {tile_k}, and must be {allowed} when B goes through registers.")


def _registers(geometry: Geometry, limit: int) -> tuple[int, int]:
    """A consumer thread's accumulators, and how far ahead it can load [m, n] operands."""
    accumulators = _sums(geometry) // (32 * math.prod(geometry.warps))
    form = geometry.format
    if form.promotes:
        accumulators += accumulators if geometry.turned else math.prod(geometry.promotion) // 2
    if geometry.product in TURNED:  # B
        columns = geometry.tile[1] // geometry.warps[1]
        accumulators += columns // 16 * QUANTIZED_SLICE_REGISTERS if form.quantized else columns * (1 + form.split)
    if form.nibbles:  # the next stage's codes and factors, and the row product's
        slices, groups = geometry.tile[1] // geometry.warps[1] // 16, geometry.tile[2] // (form.b.block or 1)
        accumulators += slices * (2 + 8 * groups) + 4 * ceil_div(geometry.tile[0], 128) + geometry.tile[0] // 8
    accumulators = max(accumulators, geometry.trading_registers())
    others, fragment = geometry.port_registers()
    others += geometry.working_registers()
    others += shared.REDUCTION_REGISTERS * (geometry.shares_tiles and not (form.promotes or form.quantized))
    if accumulators + others > limit:
        raise geometry.too_many_registers(accumulators, others, limit)
    check_instruction(geometry.instruction_n, geometry.consumer_groups, geometry.product in TURNED)
    spare = limit - accumulators - others
    if fragment and geometry.product == "shared" and not geometry.pingpong:  # it loads them as it multiplies
        spare += -SHARING_MARGIN if geometry.shares_tiles else LOOKAHEAD_SLACK * (not geometry.gather)
        return accumulators, min(2 + max(spare, 0) // fragment, MAX_LOOKAHEAD)
    return accumulators, shared.lookahead(spare, fragment)


def check_instruction(columns: int, consumer_groups: int, from_registers: bool) -> None:
    """ptxas wants one wgmma to fit in the registers that a thread is launched with, before `setmaxnreg` adds more."""
    threads = 128 * (1 + consumer_groups)
    needed, launched = columns // 2 + INSTRUCTION_REGISTERS + 4 * from_registers, SM_REGISTERS // threads // 8 * 8
    if needed > launched:
        raise RuleError(
            "tile",
            f"a wgmma of {columns} columns needs {needed} registers, and each of {threads} threads starts with"
            f" {launched}.",
        )


def _load_box(k_major: bool, extent: int, run: int, tile_k: int, size: int, sharers: int) -> Box:
    """The largest box that stays within `run` adjacent rows, preferring one that the sharers can split evenly."""
    inner, rows = (widest(tile_k, size), run) if k_major else (widest(run, size), tile_k)
    outers = [outer for outer in range(min(rows, MAX_BOX), 0, -8) if rows % outer == 0]
    even = [outer for outer in outers if extent * tile_k // (inner * outer) % sharers == 0]
    return Box(inner, even[0] if even and even[0] * sharers >= outers[0] else outers[0], size)
