"""The rules of the portable attention kernel."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from cutlass_codegen.runtime.core.archs import holds
from cutlass_codegen.runtime.ops.attention import bind

from ....abi import Signature
from ....render import CPP_TYPES
from ....targets.product import Extents
from ....targets.sm80.product import register_limit
from . import shared
from .shared import Budget

_MOST_RESIDENT = 3
_WAITING_BYTES = 128  # the piece and the scheduler
_WORKING_REGISTERS = 48


@dataclass(frozen=True)
class Geometry(shared.Geometry):
    MMA: ClassVar = "mma.sync"
    WARPS: ClassVar = ((4, 1), (8, 1), (2, 1), (1, 1))
    LEAST_STAGES: ClassVar = 1

    def tiles(self, use: str) -> Sequence[Extents]:
        """Warps with 32 rows read half as much of K and V, but the sums of a wide head leave them too few registers."""
        if use == "encoder":
            return ()
        if use == "decode" or self.widths[1] > 128:
            return ((64, 64), (64, 32), (32, 32))
        return ((128, 128),) * (use == "long" and max(self.widths) <= 64) + ((128, 64), (64, 64), (64, 32))

    def tunings(self) -> list[dict[str, Any]]:
        choices = itertools.product(
            itertools.product((32, 64, 128, 256), (32, 48, 64, 96, 128)), self.WARPS[:3], (1, 2)
        )
        return [dict(zip(("tile", "warps", "stages"), values, strict=True)) for values in choices]

    def instructions(self) -> list[list[int]]:
        return [[16, 8, 16]] * 2

    def add_input(self, signature: Signature, name: str) -> None:
        signature.add(bind.StridedHeads, prefix=name, element=CPP_TYPES[self.dtype if name == "q" else self.kv_dtype])

    def budget(self) -> Budget:
        self.check_shape(16, (1, 2, 4, 6, 8, 12, 16))
        warps, others = self.warps[0], _WORKING_REGISTERS + self.row_registers()

        def accumulators(keys: int) -> int:
            """The weights take the scores' place."""
            return self.mma_m * (self.widths[1] + keys) // 2

        parts = [keys for keys in range(self.key_step, self.tile[1] + 1, self.key_step) if self.tile[1] % keys == 0]
        keys = max(x for x in parts if x == self.key_step or accumulators(x) + others <= register_limit(warps))
        self.check_registers(accumulators(keys), others, register_limit(warps))

        def shared_bytes(stages: int) -> int:
            return stages * self.stage_bytes + self.query_bytes + _WAITING_BYTES

        # K and V take turns, so one stage of each already overlaps loads with products.
        self.check_stages(stages := 1 if self.stages == "auto" else self.stages, shared_bytes(0))
        resident = max(
            n
            for n in range(1, _MOST_RESIDENT + 1)
            if accumulators(keys) + others <= register_limit(warps, n) and holds(self.arch, shared_bytes(stages), n)
        )
        limit = register_limit(warps, resident)
        return Budget(
            stages, 1, self.stage_bytes, shared_bytes(stages), 32 * warps, resident, limit, accumulators(keys), keys
        )
