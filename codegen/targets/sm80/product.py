"""The rules of the portable GEMM skeleton, whose tile and warps must suit CUTLASS's multistage mainloop."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass_codegen.runtime.core.archs import capability_of, holds
from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.integers import ceil_div
from cutlass_codegen.runtime.product.bind import StridedMatrix
from cutlass_codegen.runtime.product.weights import Codes, FactorCounts, StridedFactors

from ...abi import Signature
from ...errors import RuleError
from .. import product as shared
from ..product import Budget, Extents, tile_depth, times

MAX_WARPS = 16
MAX_TILE = 512
_MAX_AUTO_STAGES = 5
_MOST_RESIDENT = 2
_FIRST_WITH_FP8 = (8, 9)
WAITING_BYTES = 128  # the scheduler and the tile
_LOOP_REGISTERS = 40  # the cursors over A and B, and their places in shared memory
_READER_REGISTERS = 7  # for 8 quantized columns: their codes and factors
# K is for 16-bit elements, and is scaled for others.
_TILES = ((128, 256, 64), (128, 256, 32), (128, 128, 32), (128, 64, 64), (64, 128, 64), (64, 64, 64), (64, 64, 32))
_QUANTIZED_TILES = ((128, 128, 64), (64, 128, 64), (32, 128, 64))


def register_limit(warps: int, resident: int = 1) -> int:
    """A thread's. Each quarter of an SM has its own registers, and its own whole warps."""
    return min(255, 512 // ceil_div(warps * resident, 4) // 8 * 8)


def takes_row_major_b(form: Format) -> bool:
    """ldmatrix transposes only 16-bit elements, and larger ones are read one by one."""
    return form.size > 1


@dataclass(frozen=True)
class Geometry(shared.Geometry):
    @property
    def product(self) -> str:
        if self.format.nibbles:
            return "nibble"
        return "quantized" if self.format.quantized else "promoting" if self.format.by_stage else "multistage"

    @property
    def elements(self) -> tuple[str, str]:
        return self.format.a.dtype, self.format.b.dtype

    @property
    def warp_tile(self) -> tuple[int, int]:
        return self.tile[0] // self.warps[0], self.tile[1] // self.warps[1]

    def default_tiles(self) -> Sequence[Extents]:
        """The deep one needs three stages to be worth its memory."""
        tiles = _QUANTIZED_TILES if self.format.quantized else _TILES[self.shared_limit < 150_000 :]
        return [(m, n, tile_depth(self.format, k)) for m, n, k in tiles]

    def default_warps(self) -> Sequence[Extents]:
        """One for each quarter of the SM, or else more, laid out to convert or to read the least."""

        def reads(warps: Extents) -> float:
            return warps[0] if self.format.quantized else self.tile[0] / warps[0] + self.tile[1] / warps[1]

        by_count = ([(m, count // m) for m in (1, 2, 4, 8) if m <= count] for count in (4, 8, 16, 2, 1))
        return [warps for layouts in by_count for warps in sorted(layouts, key=reads)]

    def tunings(self) -> list[dict[str, Any]]:
        depths = dict.fromkeys(tile_depth(self.format, k) for k in (32, 64))
        tiles = itertools.product((16, 32, 64, 128, 256), (32, 64, 96, 128, 192, 256), depths)
        layouts = ((1, 4), (2, 2), (4, 1), (1, 8), (2, 4), (4, 2))
        return [{"tile": tile, "warps": warps} for tile in tiles for warps in layouts]

    def add_input(self, signature: Signature, name: str) -> None:
        if name == "a" or not self.format.quantized:
            signature.add(StridedMatrix, prefix=name)
            return
        signature.add(Codes, StridedFactors, prefix=name)
        if name == "b":  # the up half shares them
            signature.add(FactorCounts)

    def add_map(self, signature: Signature, group: type, prefix: str, dtype: str) -> bool:
        return False

    def layout(self) -> dict[str, Any]:
        (rows, columns), places = self.warp_tile, itertools.product(*map(range, self.warps[::-1]))
        groups = [
            {
                "warps": [index, index + 1],
                "rows": [[m * rows, (m + 1) * rows]],
                "columns": [n * columns, (n + 1) * columns],
            }
            for index, (n, m) in enumerate(places)
        ]
        return {"mma": "mma.sync", "instruction": [16, 8, 32 // self.format.size], "layout": groups}

    def budget(self) -> Budget:
        self._check_arch()
        self._check_shape()
        self.check_columns()
        (tile_m, tile_n, tile_k), warps, store = self.tile, math.prod(self.warps), self.store_box()
        accumulators, others = self._registers()
        if accumulators + others > register_limit(warps):
            raise self.too_many_registers(accumulators, others, register_limit(warps))
        stage_bytes = tile_m * tile_k * self.format.size
        stage_bytes += self.codes_stage()[1] if self.format.quantized else tile_n * tile_k * self.format.size

        def shared_bytes(stages: int) -> int:
            """The epilogue's boxes take the stages' place."""
            row_notes = self.gather.row_bytes * tile_m if self.gather else 0
            return max(stages * stage_bytes + row_notes, warps * store.bytes, self.trading_bytes) + WAITING_BYTES

        def fits(stages: int, resident: int) -> bool:
            in_registers = accumulators + others <= register_limit(warps, resident)
            return in_registers and holds(self.arch, shared_bytes(stages), resident)

        # A second block on the SM comes before a fourth stage.
        least = 3 if self.stages == "auto" else self.stages
        resident = max(n for n in range(1, _MOST_RESIDENT + 1) if n == 1 or fits(least, n))
        stages = self.stages
        if stages == "auto":
            stages = max(n for n in range(2, _MAX_AUTO_STAGES + 1) if n == 2 or fits(n, resident))
        self.check_stages(stages, stage_bytes, shared_bytes(stages), shared_bytes(2))
        limit, (operands, fragment) = register_limit(warps, resident), self.port_registers()
        ahead = shared.lookahead(
            limit - max(accumulators, self.trading_registers()) - operands - shared.WORKING_REGISTERS, fragment
        )
        return Budget(
            stages, stage_bytes, shared_bytes(stages), 32 * warps, resident, limit, accumulators, ahead, store
        )

    def _check_arch(self) -> None:
        if math.prod(self.cluster) * self.cluster_k > 1:
            key = "cluster_k" if self.cluster_k > 1 else "cluster"
            raise RuleError(key, f"kernels for {self.arch} have no clusters, which only those for sm_90a do.")
        if self.pingpong:
            raise RuleError("pingpong", f"kernels for {self.arch} have one team of warps. Only sm_90a has two.")
        if self.format.size == 1 and not self.format.integer and capability_of(self.arch) < _FIRST_WITH_FP8:
            raise RuleError("arch", f"{self.arch} cannot multiply fp8. That takes sm_89 or later.")
        self.check_layouts()
        if not (self.b_k_major or takes_row_major_b(self.format)):
            raise RuleError("layout", f"on {self.arch}, {self.format.name} needs b: col. A call repacks other layouts.")

    def _check_shape(self) -> None:
        (tile_m, tile_n, tile_k), form, warps = self.tile, self.format, math.prod(self.warps)
        if tile_k not in (depths := sorted({tile_depth(form, 32), tile_depth(form, 64)})):
            allowed = " or ".join(map(str, depths))
            raise RuleError("tile", f"tile K is {tile_k}, and for {form.name} on {self.arch} must be {allowed}.")
        if tile_m % 16 or tile_n % 16 or max(tile_m, tile_n) > MAX_TILE:
            reason = f"the tile is {times(self.tile)}, and its M and N must be multiples of 16, up to {MAX_TILE}."
            raise RuleError("tile", reason)
        if warps > MAX_WARPS:
            raise RuleError("warps", f"{times(self.warps)} warps make {warps}, and the limit is {MAX_WARPS}.")
        for axis, extent, count, k_major in zip(
            "MN", self.tile, self.warps, (self.a_k_major, self.b_k_major), strict=False
        ):
            step = 8 * self.sums if axis == "N" and form.quantized else 16
            if extent % (step * count):
                reason = f"{count} warps along {axis} cover {step * count} at a time, and tile {axis} is {extent}."
                raise RuleError("warps", reason)
            if axis == "M" or not form.quantized:
                self._check_loads(axis, extent, extent // count, k_major)

    def _check_loads(self, axis: str, extent: int, own: int, k_major: bool) -> None:
        """Every thread copies as many 16-byte vectors, and a warp takes 512 bytes at a time."""
        size, warps = self.format.size, math.prod(self.warps)
        layout = {"M": "a: col", "N": "b: row"}[axis]
        if (not k_major or (axis == "N" and self.b_parts > 1)) and (extent.bit_count() > 1 or warps.bit_count() > 1):
            which = "gate and up" if k_major else layout
            raise RuleError(
                "tile", f"tile {axis} is {extent} on {warps} warps. With {which}, both must be powers of two."
            )
        if not k_major and extent * size < 128:
            raise RuleError("tile", f"tile {axis} is {extent}. With {layout}, it must be at least {128 // size}.")
        if not k_major and own < 32:
            raise RuleError("warps", f"each warp would have {own} of tile {axis}. With {layout}, it needs at least 32.")
        if extent % (step := warps * 512 // (self.tile[2] * size)):
            raise RuleError(
                "warps", f"tile {axis} is {extent}, and must be a multiple of {step} for {warps} warps to load it."
            )

    def _registers(self) -> tuple[int, int]:
        """A thread's accumulators, and the most that it needs beside them. The epilogue follows the mainloop."""
        (rows, columns), form = self.warp_tile, self.format
        accumulators = rows * columns // 32
        if form.nibbles:  # a group of A, which some cards widen
            loop = 2 * rows + 32
        elif form.quantized:
            loop = rows // 2 + columns // 8 * _READER_REGISTERS + 8
        elif form.by_stage:  # at most a whole stage of A, and of 16 columns of B
            loop = rows + 24
        else:  # two steps of A and B
            loop = (rows + columns) // 2 * (1 + form.split) + accumulators * form.promotes
        copies = self.tile[0] * self.tile[2] * form.size // (512 * math.prod(self.warps))
        loop += (
            _LOOP_REGISTERS
            + self.scale_registers()
            + (self.gather.registers + copies * self.gather.registers_per_copy if self.gather else 0)
        )
        after = shared.WORKING_REGISTERS + self.port_registers()[0] + shared.REDUCTION_REGISTERS * self.shares_tiles
        return accumulators, max(loop, after + max(self.trading_registers() - accumulators, 0))
