"""The rules of an unstaged kernel that serves only K = 0, and so is only its epilogue."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass_codegen.runtime.epilogue import FRAGMENT_COLUMNS
from cutlass_codegen.runtime.product.spec import Strip
from cutlass_codegen.runtime.product.unstaged import WARPS

from ...errors import RuleError
from ..product import STORE_ROWS, WORKING_REGISTERS, Budget, Extents
from ..sm80.product import register_limit
from . import product

_ADDRESS_REGISTERS = 8  # that an [m, n] operand's port is counted for, and does not need once its loads have started


@dataclass(frozen=True)
class Geometry(product.Geometry):
    @property
    def product(self) -> str:
        return "empty"

    @property
    def strip(self) -> Strip:
        return Strip(self.mma_m, STORE_ROWS, self.own_columns)

    def default_tiles(self) -> Sequence[Extents]:
        """A strip's rows are whole lines, if the registers allow."""
        return [(STORE_ROWS * WARPS, n * self.sums, 32) for n in (64, 32, 16)]

    def default_warps(self) -> Sequence[Extents]:
        return [(WARPS, 1)]

    def tunings(self) -> list[dict[str, Any]]:
        return []

    def budget(self) -> Budget:
        self._check_keys()
        self._check_shape()
        if self.format.quantized or math.prod(self.warps) != WARPS or self.own_columns % self.epilogue.columns:
            raise RuleError("empty", f"it takes fp16 or bf16, on {WARPS} warps that each have whole groups of columns.")
        (others, fragment), fragments = self.port_registers(), self.mma_m * self.own_columns // FRAGMENT_COLUMNS
        kept = self.epilogue.columns // 2 * (self.epilogue.columns > FRAGMENT_COLUMNS)  # from one pass to the next
        others += WORKING_REGISTERS + kept
        if others > register_limit(WARPS) and self.own_columns > max(
            self.epilogue.columns, 16
        ):  # the narrowest may spill
            raise self.too_many_registers(0, others, register_limit(WARPS))
        spare = _ADDRESS_REGISTERS * (fragment // 2) - others
        whole = fragment * (fragments - 2) - spare
        resident = max((x for x in (2, 3, 4) if max(whole, others) <= register_limit(WARPS, x)), default=1)
        limit, store = register_limit(WARPS, resident), self.store_box()
        ahead = min(2 + max(limit + spare, 0) // max(fragment, 1), fragments)
        return Budget(0, 0, WARPS * store.bytes, 32 * WARPS, resident, limit, 0, ahead, store)
