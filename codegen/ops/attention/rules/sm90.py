"""The rules of the Hopper attention kernel."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from cutlass_codegen.runtime.integers import ceil_div
from cutlass_codegen.runtime.ops.attention import bind

from ....abi import MapFormat, Signature
from ....targets.product import Box, Extents, widest
from ....targets.sm90.product import COMMON_INSTRUCTION_N, REGISTERS, check_instruction
from . import shared
from .shared import ELEMENT_BYTES, Budget

_MAX_AUTO_STAGES = 4
_RUN = 16  # the keys of one load, in a sequence's last block
_BARRIER_BYTES = 1024  # with the queue of pieces
_WORKING_REGISTERS = 24

# A causal tile wastes less on the diagonal with fewer keys.
_SHORT_TILES = (*((128, keys) for keys in range(128, 31, -16)), (64, 64), (64, 32), (192, 96), (192, 64), (192, 32))
_LONG_TILES = ((128, 176), (128, 160), (128, 144), *_SHORT_TILES)
_NARROW_TILES = ((192, 128), *_SHORT_TILES)  # a small head has so much softmax that it takes a third warpgroup to hide
_ENCODER_TILES = ((128, 112), (192, 80), (192, 64))  # a short sequence wastes less of its last block in one of these
_DECODE_TILES = ((64, 128), (64, 64), (64, 32))


@dataclass(frozen=True)
class Geometry(shared.Geometry):
    MMA: ClassVar = "wgmma"
    WARPS: ClassVar = ((8, 1), (12, 1), (4, 1))
    LEAST_STAGES: ClassVar = 2

    @property
    def producer_registers(self) -> int:
        return REGISTERS[self.warps[0] // 4][0]

    @property
    def extended(self) -> bool:
        return not {self.tile[1], self.widths[1]} <= set(COMMON_INSTRUCTION_N)

    @property
    def boxes(self) -> dict[str, Box]:
        (queries, keys), (width, width_v) = self.tile, self.widths
        sides = {"q": (width, queries), "k": (width, keys), "v": (width_v, keys) if self.v_by_rows else (keys, width_v)}
        return {name: Box(widest(inner, ELEMENT_BYTES), outer, ELEMENT_BYTES) for name, (inner, outer) in sides.items()}

    def tiles(self, use: str) -> Sequence[Extents]:
        narrow = max(self.head_dim, self.head_dim_v) <= 64
        if use == "encoder":
            return _ENCODER_TILES * narrow
        if use in ("long", "causal") and narrow:
            return _NARROW_TILES
        return {"long": _LONG_TILES, "decode": _DECODE_TILES}.get(use, _SHORT_TILES)

    def tunings(self) -> list[dict[str, Any]]:
        return [{"tile": tile} for tile in itertools.product((64, 128, 192), range(32, 257, 16))]

    def instructions(self) -> list[list[int]]:
        return [[64, self.tile[1], 16], [64, self.widths[1], 16]]

    def add_input(self, signature: Signature, name: str) -> None:
        box = self.boxes[name]

        def format_of(*outer: int) -> MapFormat:
            return MapFormat(self.dtype, (box.inner, *outer), box.swizzle)

        if name == "q":  # its box is queries by heads
            signature.add(bind.BlockMap, bind.MapAxes, prefix=name, maps=[format_of(1, box.outer, 1)]).add(
                bind.QueryBox, same_line=True
            )
            return
        maps = [format_of(box.outer, 1, 1), format_of(_RUN, 1, 1)]
        signature.add(bind.BlockMap, bind.RunMap, bind.MapAxes, prefix=name, maps=maps)
        if name == "k":  # V shares it
            signature.add(bind.RunBox, same_line=True)

    def budget(self) -> Budget:
        self.check_shape(64, (4, 8, 12))
        keys, groups = self.tile[1], self.warps[0] // 4
        accumulators = self.mma_m * (self.widths[1] // 2 + keys // 2 + keys // 4)
        others = _WORKING_REGISTERS + self.row_registers()
        if self.score_operands is not None:  # beside an expression, ptxas keeps Q's descriptors in registers too
            others += ceil_div(self.head_dim, 16)
        self.check_registers(accumulators, others, limit := REGISTERS[groups][1])
        check_instruction(keys, groups, from_registers=False)
        check_instruction(self.widths[1], groups, from_registers=True)

        def shared_bytes(stages: int, query_stages: int) -> int:
            return stages * self.stage_bytes + query_stages * self.query_bytes + _BARRIER_BYTES

        stages = self.stages
        if stages == "auto":  # a second tile of Q comes before a third stage
            stages = max(n for n in range(2, _MAX_AUTO_STAGES + 1) if n == 2 or shared_bytes(n, 2) <= self.shared_limit)
        self.check_stages(stages, shared_bytes(0, 1))
        query_stages = 1 + (shared_bytes(stages, 2) <= self.shared_limit)
        shared = shared_bytes(stages, query_stages)
        return Budget(
            stages, query_stages, self.stage_bytes, shared, 128 * (1 + groups), None, limit, accumulators, keys
        )
