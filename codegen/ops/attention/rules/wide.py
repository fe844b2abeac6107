"""The rules of Hopper's attention kernel for heads of 512 and 576, which has one tiling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from cutlass_codegen.runtime.ops.attention import bind
from cutlass_codegen.runtime.ops.attention.infer import LATENT, WIDE

from ....abi import MapFormat, Signature
from ....errors import RuleError
from ....targets.product import Extents, times
from ....targets.sm90.product import REGISTERS
from . import sm90
from .shared import ELEMENT_BYTES, Budget

_TILE, _STAGES = (64, 64), 2
_HANDOVER_BYTES = 128 * (64 + 8)  # each thread's weights and multipliers


@dataclass(frozen=True)
class Geometry(sm90.Geometry):
    WARPS: ClassVar = ((4, 2),)
    FORM: ClassVar = "wide"  # two warpgroups share out V's columns

    @property
    def producer_registers(self) -> int:
        return REGISTERS[2][0]

    @property
    def extended(self) -> bool:
        return False

    def tiles(self, use: str) -> Sequence[Extents]:
        return (_TILE,)

    def tunings(self) -> list[dict[str, Any]]:
        return []

    def instructions(self) -> list[list[int]]:
        return [[64, _TILE[1], 16], [64, WIDE // 2, 16]]

    def add_input(self, signature: Signature, name: str) -> None:
        super().add_input(signature, name)
        if name != "v":
            return
        signature.add(bind.Halves)
        if self.head_dim == LATENT:
            box = self.boxes(ELEMENT_BYTES)["k"]
            maps = [MapFormat(self.dtype, (box.inner, keys, 1, 1), box.swizzle) for keys in (box.outer, sm90.RUN)]
            signature.add(bind.BlockMap, bind.RunMap, bind.MapAxes, prefix="k_rest", maps=maps)

    def budget(self) -> Budget:
        if self.head_dim < WIDE or self.head_dim_v != WIDE:
            raise RuleError("head_dim_v", f"a head of {WIDE} or {LATENT} goes with a V of {WIDE}, and only that does.")
        fixed = {
            "tile": (times(self.tile), times(_TILE)),
            "warps": (times(self.warps), times(self.WARPS[0])),
            "stages": (_STAGES if self.stages == "auto" else self.stages, _STAGES),
            "kv_dtype": (self.kv_dtype, self.dtype),
            "dropout": (str(self.drops).lower(), "false"),
            "layout": ("v: row" if self.v_by_rows else "v: col", "v: row"),
        }
        for key, (given, only) in fixed.items():
            if given != only:
                raise RuleError(key, f"it is {given}, and at head size {self.head_dim} must be {only}.")
        accumulators, limit = WIDE // 4 + 3 * _TILE[1] // 4, REGISTERS[2][1]
        self.check_registers(accumulators, sm90.WORKING_REGISTERS + self.row_registers(), limit)
        stage_bytes = _TILE[1] * self.head_dim * ELEMENT_BYTES
        shared_bytes = self.query_bytes + _STAGES * stage_bytes + _HANDOVER_BYTES + sm90.BARRIER_BYTES
        return Budget(_STAGES, 1, stage_bytes, shared_bytes, 384, None, limit, accumulators, _TILE[1])
