"""The rules of Hopper's attention kernel for tiles of 16 rows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from cutlass_codegen.runtime.integers import round_up

from ....errors import RuleError
from ....targets.product import Extents, times
from . import sm90
from .shared import MAX_SIDE, MAX_STAGES, Budget

ROWS = 16
_REGISTERS = {4: 255, 8: 168}  # by the warps that multiply
_PART_WORDS = 8  # beside a row's sums
_WORKING_REGISTERS = 48


@dataclass(frozen=True)
class Geometry(sm90.Geometry):
    MMA: ClassVar = "mma.sync"
    WARPS: ClassVar[Sequence[Extents]] = ((1, 4), (1, 8))
    FORM: ClassVar = "decoding"

    @property
    def extended(self) -> bool:
        return False

    @property
    def stage_bytes(self) -> int:
        return self.tile[1] * sum(self.widths) * self.kv_size

    def tiles(self, use: str) -> Sequence[Extents]:
        """Stages of more than 32 KB leave too few in flight."""
        return ((ROWS, 128 if sum(self.widths) * self.kv_size <= 256 else 64),)

    def tunings(self) -> list[dict[str, Any]]:
        choices = itertools.product((64, 128, 256), self.WARPS)
        return [{"tile": (ROWS, keys), "warps": warps} for keys, warps in choices]

    def instructions(self) -> list[list[int]]:
        return [[ROWS, 8, 16]] * 2

    def budget(self) -> Budget:
        refused = {"mask": self.masked, "dropout": self.drops, "dtype": self.narrow, "layout": not self.v_by_rows}
        for key in (key for key, given in refused.items() if given):
            raise RuleError(key, f"a tile of {ROWS} queries takes no mask, dropout, Q of fp8 or column-major V.")
        if self.warps not in self.WARPS:
            reason = f"the warps are {times(self.warps)}, and for a tile of {ROWS} queries must be 1x4 or 1x8."
            raise RuleError("warps", reason)
        keys, warps = self.tile[1], self.warps[1]
        if keys % (16 * warps) or keys > MAX_SIDE:
            raise RuleError(
                "tile", f"the tile has {keys} keys, which must be a multiple of {16 * warps}, up to {MAX_SIDE}."
            )
        accumulators = self.widths[0] // 4 + keys // warps // 2 + self.widths[1] // 2  # Q stays in registers too
        self.check_registers(accumulators, _WORKING_REGISTERS + self.row_registers(), _REGISTERS[warps])

        parts = warps * ROWS * (self.widths[1] + _PART_WORDS) * 4
        others = round_up(2 * self.query_bytes + parts + sm90.BARRIER_BYTES, 1024)
        fit = min((self.shared_limit - others) // self.stage_bytes, MAX_STAGES)
        stages = max(fit, self.LEAST_STAGES) if self.stages == "auto" else self.stages
        self.check_stages(stages, others)
        sizes = self.stage_bytes, stages * self.stage_bytes + others, 32 * (4 + warps)
        return Budget(stages, 2, *sizes, None, _REGISTERS[warps], accumulators, keys // warps)
