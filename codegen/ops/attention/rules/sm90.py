"""The rules of the Hopper attention kernel."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from cutlass_codegen.runtime.integers import ceil_div, round_up
from cutlass_codegen.runtime.ops.attention import bind

from ....abi import MapFormat, Signature
from ....targets.product import Box, Extents, widest
from ....targets.sm90.product import COMMON_INSTRUCTION_N, REGISTERS, check_instruction
from . import shared
from .shared import Budget

_MAX_AUTO_STAGES = 4
RUN = 16  # the keys of one load, in a sequence's last block
BARRIER_BYTES = 1024  # with the queue of pieces
WORKING_REGISTERS = 24
_REGISTERS_BESIDE_WIDENING = {1: (56, 248), 2: (40, 208)}
_MAX_STORED_STAGES = 8

# A causal tile wastes less on the diagonal with fewer keys.
_SHORT_TILES = (*((128, keys) for keys in range(128, 31, -16)), (64, 64), (64, 32), (192, 96), (192, 64), (192, 32))
_LONG_TILES = ((128, 176), (128, 160), (128, 144), *_SHORT_TILES)
_NARROW_TILES = ((192, 128), *_SHORT_TILES)  # a small head has so much softmax that it takes a third warpgroup to hide
# A short sequence wastes less of its last block in one of these, or needs only one.
_ENCODER_TILES = (*((128, keys) for keys in (80, 112, 144, 208)), (192, 80), (192, 64))
_DECODE_TILES = ((64, 128), (64, 64), (64, 32))


@dataclass(frozen=True)
class Geometry(shared.Geometry):
    MMA: ClassVar = "wgmma"
    WARPS: ClassVar[Sequence[Extents]] = ((8, 1), (12, 1), (4, 1))
    LEAST_STAGES: ClassVar = 2
    WIDENING_REGISTERS: ClassVar = 56

    @property
    def producer_registers(self) -> int:
        return self._registers[0]

    @property
    def _registers(self) -> tuple[int, int]:
        return (_REGISTERS_BESIDE_WIDENING if self.widens else REGISTERS)[self.warps[0] // 4]

    @property
    def extended(self) -> bool:
        return not {self.tile[1], self.widths[1]} <= set(COMMON_INSTRUCTION_N)

    def boxes(self, kv_size: int) -> dict[str, Box]:
        (queries, keys), (width, width_v) = self.tile, self.widths
        sides = {"q": (width, queries), "k": (width, keys), "v": (width_v, keys) if self.v_by_rows else (keys, width_v)}
        sizes = {"q": self.q_size, "k": min(kv_size, self.q_size), "v": kv_size}
        return {name: Box(widest(inner, sizes[name]), outer, sizes[name]) for name, (inner, outer) in sides.items()}

    def tiles(self, use: str) -> Sequence[Extents]:
        if (self.masked or self.widens) and use != "decode":  # a mask's own blocks are usually 128 by 128
            return () if use == "encoder" else _SHORT_TILES
        narrow = max(self.head_dim, self.head_dim_v) <= 64
        if use == "encoder":
            return _ENCODER_TILES * narrow
        if use in ("long", "causal") and narrow:
            return _NARROW_TILES
        if use in ("long", "causal") and self.wide_v:  # so have scores of fp8, which take half the time
            return (192, 80), *_LONG_TILES
        return {"long": _LONG_TILES, "decode": _DECODE_TILES}.get(use, _SHORT_TILES)

    def tunings(self) -> list[dict[str, Any]]:
        return [{"tile": tile} for tile in itertools.product((64, 128, 192), range(32, 257, 16))]

    def instructions(self) -> list[list[int]]:
        return [[64, self.tile[1], 32 // self.q_size], [64, self.widths[1], 16]]

    def add_input(self, signature: Signature, name: str) -> None:
        box = self.boxes(self.kv_size)[name]
        dtypes = {"q": self.q_dtype, "k": self.kv_dtype, "v": self.dtype if self.wide_v else self.kv_dtype}

        def format_of(*outer: int) -> MapFormat:
            return MapFormat(dtypes[name], (box.inner, *outer), box.swizzle)

        if name == "q":  # its box is queries by heads
            signature.add(bind.BlockMap, bind.MapAxes, prefix=name, maps=[format_of(1, box.outer, 1)]).add(
                bind.QueryBox, same_line=True
            )
            return
        maps = [format_of(box.outer, 1, 1), format_of(RUN, 1, 1)]
        signature.add(bind.BlockMap, bind.RunMap, bind.MapAxes, prefix=name, maps=maps)
        if name == "k":  # V shares it
            signature.add(bind.RunBox, same_line=True)

    def budget(self) -> Budget:
        self.check_shape(64, (4, 8, 12)[: 3 - self.widens])
        keys, groups = self.tile[1], self.warps[0] // 4
        accumulators = self.mma_m * (self.widths[1] // 2 + keys // 2 + keys // 4)
        others = WORKING_REGISTERS + self.row_registers()
        if self.score_operands is not None:  # beside an expression, ptxas keeps Q's descriptors in registers too
            others += ceil_div(self.head_dim, 16)
        self.check_registers(accumulators, others, limit := self._registers[1])
        check_instruction(keys, groups + self.widens, from_registers=False)
        check_instruction(self.widths[1], groups + self.widens, from_registers=True)

        def shared_bytes(stages: int, query_stages: int, stored_stages: int = 2) -> int:
            stored = sum(round_up(stored_stages * keys * width, 1024) for width in self.widths[self.narrow :])
            tiles = round_up(stages * self.stage_bytes, 1024) + query_stages * self.query_bytes
            return tiles + stored * self.widens + BARRIER_BYTES

        stages, room = self.stages, self.shared_limit
        if stages == "auto":  # a second tile of Q comes before a third stage, and fp8 is best kept waiting as it is
            most = 2 if self.widens else _MAX_AUTO_STAGES
            stages = max(n for n in range(2, most + 1) if n == 2 or shared_bytes(n, 2) <= room)
        self.check_stages(stages, shared_bytes(0, 1))
        stored = max(n for n in range(2, _MAX_STORED_STAGES + 1) if shared_bytes(stages, 1, n) <= room) * self.widens
        query_stages = 1 + (shared_bytes(stages, 2, stored) <= room)
        sizes = self.stage_bytes, shared_bytes(stages, query_stages, stored), 128 * (1 + groups + self.widens)
        return Budget(stages, query_stages, *sizes, None, limit, accumulators, keys, stored)
