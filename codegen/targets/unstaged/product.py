"""The rules of the unstaged skeleton, which a config asks for with `stages: 0`."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass_codegen.runtime.core.archs import holds
from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.product.bind import AlongK, StridedMatrix
from cutlass_codegen.runtime.product.spec import Strip
from cutlass_codegen.runtime.product.unstaged import WARPS
from cutlass_codegen.runtime.quantized.layout import STAGE

from ...abi import Signature
from ...errors import RuleError
from .. import product as shared
from ..product import STORE_ROWS, Budget, Extents, times, widths_for
from ..sm80 import product as portable

MAX_TILE_K = 256
_CHUNK = 32  # along K, that one load brings
_MOST_RESIDENT = 4
_LOOP_REGISTERS = 24


def takes(form: Format) -> bool:
    return form.size == 2 and not form.scaled


@dataclass(frozen=True)
class Geometry(portable.Geometry):
    @property
    def product(self) -> str:
        return "quantized" if self.format.quantized else "plain"

    @property
    def warps_k(self) -> int:
        return WARPS // math.prod(self.warps)

    @property
    def trades(self) -> bool:
        """Its warps always share out the sums, in a way of their own."""
        return False

    @property
    def strip(self) -> Strip:
        """As many as there are warps for. Their rows fill a sector if the tile's do."""
        slices, columns = self.tile[0] // STORE_ROWS, self.tile[1] // self.sums
        least = math.lcm(self.epilogue.columns, 16) if columns % 16 == 0 else self.epilogue.columns
        widths = [x for x in range(least, columns + 1, least) if columns % x == 0] or [columns]
        strips = (Strip(x, STORE_ROWS, width) for x in range(1, slices + 1) if slices % x == 0 for width in widths)
        return next(x for x in strips if slices // x.slices * (columns // x.columns) <= WARPS)

    def may_hold_stages(self) -> bool:
        return True

    def default_tiles(self) -> Sequence[Extents]:
        return [(16, n * self.sums, STAGE if self.format.quantized else 64) for n in (32, 16)]

    def default_warps(self) -> Sequence[Extents]:
        """As many along K as there are registers for."""
        layouts = [(m, n) for m, n in itertools.product((1, 2, 4, 8), repeat=2) if m * n <= WARPS]
        return sorted(layouts, key=lambda x: (math.prod(x), self.tile[0] / x[0] + self.tile[1] / x[1]))

    def tunings(self) -> list[dict[str, Any]]:
        widths = (x for n in (8, 16, 32, 56, 64, 112) for x in widths_for(self.epilogue, n * self.sums))
        tiles = itertools.product(
            (16, 32, 64), dict.fromkeys(widths), [STAGE] if self.format.quantized else (32, 64, 128)
        )
        return [{"tile": tile, "warps": warps} for tile in tiles for warps in ((1, 1), (1, 2), (2, 1), (2, 2), (4, 2))]

    def add_input(self, signature: Signature, name: str) -> None:
        if self.format.quantized:
            return super().add_input(signature, name)
        signature.add(StridedMatrix, AlongK, prefix=name)

    def budget(self) -> Budget:
        self._check_keys()
        self._check_shape()
        store, (accumulators, others) = self.store_box(), self._registers()
        if accumulators + others > portable.register_limit(WARPS):
            raise self.too_many_registers(accumulators, others, portable.register_limit(WARPS))
        buffers = WARPS * self.warp_tile[0] * STAGE * self.format.size * self.format.quantized
        shared_bytes = WARPS * store.bytes + max(self.warps_k * self.tile[0] * self.tile[1] * 4, buffers)
        if shared_bytes > self.shared_limit:
            reason = f"the warps need {shared_bytes:,} bytes of shared memory to add up their sums, and {self.arch} has"
            raise RuleError("tile", f"{reason} {self.shared_limit:,}.")
        resident = max(
            count
            for count in range(1, _MOST_RESIDENT + 1)
            if accumulators + others <= portable.register_limit(WARPS, count) and holds(self.arch, shared_bytes, count)
        )
        limit = portable.register_limit(WARPS, resident)
        ahead = shared.lookahead(limit - accumulators - others, self.port_registers()[1])
        return Budget(0, 0, shared_bytes, 32 * WARPS, resident, limit, accumulators, ahead, store)

    def _check_keys(self) -> None:
        kind = "a kernel with stages: 0"
        if self.gather:
            raise RuleError("stages", "only a GEMM and a pointwise convolution can do without stages.")
        if not takes(self.format):
            raise RuleError("dtype", f"{kind} takes fp16 and bf16, alone or by int4 or int8, not {self.format.name}.")
        if math.prod(self.cluster) * self.cluster_k > 1:
            raise RuleError("cluster_k" if self.cluster_k > 1 else "cluster", f"{kind} has no clusters.")
        if self.pingpong:
            raise RuleError("pingpong", f"{kind} has one team of warps.")
        if self.shares_tiles:
            raise RuleError("schedule", f"{kind} is data_parallel, and its own warps share K.")
        if not (self.a_k_major and self.b_k_major):
            raise RuleError("layout", f"{kind} has no layouts to choose. It reads any, and the default most quickly.")

    def _check_shape(self) -> None:
        (tile_m, tile_n, tile_k), (warps_m, warps_n) = self.tile, self.warps
        if self.format.quantized and tile_k != STAGE:
            raise RuleError("tile", f"tile K is {tile_k}, and for a quantized kernel must be {STAGE}.")
        if tile_k % _CHUNK or tile_k > MAX_TILE_K:
            raise RuleError("tile", f"tile K is {tile_k}, and must be a multiple of {_CHUNK}, up to {MAX_TILE_K}.")
        if tile_m % 16 or tile_n % (step := self.epilogue.columns * self.sums):
            reason = f"the tile is {times(self.tile)}, and its M must be a multiple of 16 and its N of {step}."
            raise RuleError("tile", reason)
        if WARPS % (warps_m * warps_n):
            raise RuleError("warps", f"{times(self.warps)} warps must divide {WARPS}. The rest go along K.")
        if tile_m % (16 * warps_m) or tile_n % (8 * self.sums * warps_n):
            steps = times((16 * warps_m, 8 * self.sums * warps_n))
            raise RuleError(
                "warps", f"{times(self.warps)} warps cover {steps} at a time, and the tile is {times(self.tile)}."
            )

    def _registers(self) -> tuple[int, int]:
        """A thread's accumulators, and the most that it needs beside them. The epilogue's operands wait through K."""
        (rows, columns), form, strip = self.warp_tile, self.format, self.strip
        accumulators = rows * columns // 32
        if form.quantized:  # codes and factors
            loop = rows // 2 + columns // 8 * (form.b.bits + STAGE // (form.b.block or STAGE) + 2) + 12
        else:  # a step, or one chunk of single elements; and where each row is
            loop = (rows + columns) // 8 * (max(self.tile[2] // 8, 6) + 2)
        after = strip.slices * strip.columns * self.sums // 2 + shared.WORKING_REGISTERS - accumulators
        return accumulators, self.port_registers()[0] + max(loop + _LOOP_REGISTERS, after)
