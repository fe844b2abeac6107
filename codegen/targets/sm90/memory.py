"""Divides a Hopper block's shared memory between its stages and its warps' buffers for the outputs."""

from typing import NamedTuple

from cutlass_codegen.runtime.integers import ceil_div, round_up
from cutlass_codegen.runtime.product.schedule import overlapping_boxes

from ..product import Geometry, largest_box

MAX_AUTO_STAGES, MAX_BUFFERS = 16, 8
CODE_BYTES_IN_FLIGHT = 70_000  # more would delay the first stage, and conversion is too slow to catch up
SCHEDULER_BYTES = 48


class Memory(NamedTuple):
    geometry: Geometry
    a_bytes: int  # of a stage
    b_bytes: int
    warps: int  # that have buffers
    other_bytes: int  # that neither the stages nor the buffers change

    def total(self, stages: int, columns: int, buffers: int) -> int:
        """`columns` is as `Geometry.stored_columns`."""
        # Each stage has two barriers and the teams have two more. With the scheduler, they are padded to 128 bytes.
        barriers = round_up(16 * (stages + 1) + SCHEDULER_BYTES, 128)
        boxes = buffers * self.warps * largest_box(self.geometry.types, columns).bytes
        return boxes + stages * (self.a_bytes + self.b_bytes) + barriers + self.other_bytes

    def stages(self) -> int:
        """A second buffer lets a warp fill one while TMA reads the other. But a fourth or fifth stage gains more."""
        geometry, columns = self.geometry, self.geometry.strip.columns
        if geometry.stages != "auto":
            return geometry.stages
        most = min(max(CODE_BYTES_IN_FLIGHT // self.b_bytes, 4), 7) if geometry.format.quantized else MAX_AUTO_STAGES
        few = 4 if geometry.pingpong or self._matrices() > 1 else 5
        second = min(2, self._boxes(columns))
        return max(n for n in range(2, most + 1) if n == 2 or self._fits(n, columns, second if n > few else 1))

    def stored_columns(self) -> int:
        """TMA stores a box's rows at the same pace however short they are.

        So where only a narrow box divides a strip, wider ones that overlap take its place, if the stages leave room.
        """
        geometry, columns = self.geometry, self.geometry.strip.columns
        scatters = any(x.kind == "indexed" for x in geometry.epilogue.outputs.values())  # only in boxes that divide
        wider = [] if scatters else overlapping_boxes(columns)
        return next((x for x in wider if self._fits(self.stages(), x, 1)), columns)

    def buffers(self) -> int:
        stages, columns = self.stages(), self.stored_columns()
        return max(n for n in range(1, min(self._boxes(columns), MAX_BUFFERS) + 1) if self._fits(stages, columns, n))

    def _fits(self, stages: int, columns: int, buffers: int) -> bool:
        return self.total(stages, columns, buffers) <= self.geometry.shared_limit

    def _matrices(self) -> int:
        return sum(not x.reduction for x in self.geometry.epilogue.outputs.values())

    def _boxes(self, columns: int) -> int:
        """That a warp stores for each tile."""
        strip, box = self.geometry.strip, largest_box(self.geometry.types, columns)
        return max(self._matrices() * strip.slices * ceil_div(strip.columns, box.inner), 1)
