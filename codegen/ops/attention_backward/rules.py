"""What fits on an SM, for attention's backward kernels. A tile is rows of one side, by rows of the other at a time."""

import abc
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from cutlass_codegen.runtime.core.archs import HOPPER_SKELETON, PORTABLE_SKELETON, facts, holds
from cutlass_codegen.runtime.integers import round_up
from cutlass_codegen.runtime.ops.attention import bind

from ...abi import MapFormat, Signature
from ...errors import RuleError
from ...render import CPP_TYPES
from ...targets.product import Box, Extents, times, widest
from ...targets.sm80.product import register_limit
from ...targets.sm90.product import COMMON_INSTRUCTION_N, REGISTERS

MAX_STAGES = 4
_TOTAL_BYTES = 8  # of a query
_DROPOUT_REGISTERS, _MASK_REGISTERS, _SCORE_REGISTERS, _OPERAND_REGISTERS = 12, 12, 24, 6


class Budget(NamedTuple):
    stages: int
    shared_bytes: int
    threads: int
    resident: int | None
    registers: int  # of a thread that multiplies
    accumulators: int
    together: bool  # one tile gives the gradients of K and V


@dataclass(frozen=True)
class Geometry(abc.ABC):
    MMA: ClassVar[str]
    ROWS: ClassVar[Sequence[int]]  # that a tile may have, in the order that they are tried
    BLOCKS: ClassVar[Sequence[int]]
    WORKING_REGISTERS: ClassVar[int]

    arch: str
    tile: Extents
    stages: int | Literal["auto"]
    dtype: str
    head_dim: int
    head_dim_v: int
    score_operands: int | None  # None without an expression
    masked: bool
    drops: bool

    @abc.abstractmethod
    def budget(self) -> Budget:
        """Raises RuleError if the kernel cannot exist."""

    @abc.abstractmethod
    def add_input(self, signature: Signature, name: str) -> None: ...

    @property
    def widths(self) -> tuple[int, int]:
        return round_up(self.head_dim, 32), round_up(self.head_dim_v, 32)

    @property
    def extended(self) -> bool:
        return False

    def tiles(self) -> list[Extents]:
        return [*itertools.product(self.ROWS, self.BLOCKS)]

    def _check_shape(self) -> None:
        if self.tile not in self.tiles():
            rows, blocks = (" or ".join(map(str, sorted(x))) for x in (self.ROWS, self.BLOCKS))
            raise RuleError("tile", f"the tile is {times(self.tile)}, and must be {rows} rows, by {blocks} at a time.")

    def _registers(self, limit: int) -> tuple[int, bool]:
        """The accumulators, and whether they are for both K and V."""
        score = 0 if self.score_operands is None else _SCORE_REGISTERS + _OPERAND_REGISTERS * self.score_operands
        others = self.WORKING_REGISTERS + self.tile[1] // 8 + score
        others += _DROPOUT_REGISTERS * self.drops + _MASK_REGISTERS * self.masked
        for columns in (sum(self.widths), max(self.widths)):
            if (accumulators := columns // 2 + self.tile[1]) + others <= limit:
                return accumulators, columns == sum(self.widths)
        raise RuleError(
            "tile",
            f"a {times(self.tile)} tile needs {accumulators} registers a thread for its scores and sums and"
            f" {others} for the rest, and the limit is {limit}.",
        )

    def _shared_bytes(self, stages: int) -> int:
        """But for the barriers and the notes."""
        return (self.tile[0] + stages * self.tile[1]) * 2 * sum(self.widths) + stages * self.tile[1] * _TOTAL_BYTES

    def _check_shared(self, needed: int, key: str = "tile") -> None:
        if needed > (limit := facts(self.arch).shared_bytes):
            raise RuleError(key, f"the tile and its stages need {needed:,} bytes, and {self.arch} has {limit:,}.")


@dataclass(frozen=True)
class Hopper(Geometry):
    MMA: ClassVar = "wgmma"
    ROWS: ClassVar = (128, 64)
    BLOCKS: ClassVar = (128, 64, 32)
    WORKING_REGISTERS: ClassVar = 36
    _NOTE_BYTES: ClassVar = 256  # with the barriers

    @property
    def thread_registers(self) -> tuple[int, int]:
        """Of the producer, and of a consumer."""
        return REGISTERS[self.tile[0] // 64]

    @property
    def extended(self) -> bool:
        return not {*self.widths} <= {*COMMON_INSTRUCTION_N}

    @property
    def boxes(self) -> list[Box]:
        return [Box(widest(width, 2), self.tile[1], 2) for width in self.widths]

    def tiles(self) -> list[Extents]:
        """A tile is loaded in a block's boxes."""
        return [tile for tile in super().tiles() if tile[0] >= tile[1]]

    def add_input(self, signature: Signature, name: str) -> None:
        box = self.boxes[name in ("v", "dout")]
        maps = [MapFormat(self.dtype, (box.inner, box.outer, 1, 1), box.swizzle)]
        signature.add(bind.BlockMap, bind.MapAxes, prefix=name, maps=maps)

    def budget(self) -> Budget:
        self._check_shape()
        groups = self.tile[0] // 64
        accumulators, together = self._registers(limit := self.thread_registers[1])
        needed = self._all_shared_bytes
        self._check_shared(needed(2))
        room = facts(self.arch).shared_bytes
        stages = max(x for x in range(2, MAX_STAGES + 1) if needed(x) <= room) if self.stages == "auto" else self.stages
        if not 2 <= stages <= MAX_STAGES:
            raise RuleError("stages", f"the pipeline takes 2 to {MAX_STAGES} stages, not {stages}.")
        self._check_shared(needed(stages), "stages")
        return Budget(stages, needed(stages), 128 * (1 + groups), None, limit, accumulators, together)

    def _all_shared_bytes(self, stages: int) -> int:
        return round_up(self._shared_bytes(stages) + self._NOTE_BYTES, 1024)


@dataclass(frozen=True)
class Chained(Hopper):
    """It has one tile for each head size, at which each warpgroup's part of a term is 64 by 64."""

    @property
    def thread_registers(self) -> tuple[int, int]:
        """Walking the chains does not fit in the producer's usual 40."""
        return 56, 224

    @property
    def widths(self) -> tuple[int, int]:
        return round_up(max(self.head_dim, self.head_dim_v), 64), round_up(self.head_dim_v, 32)

    def tiles(self) -> list[Extents]:
        return [(128, 128 if self.widths[0] == 64 else 64)]

    def _check_shape(self) -> None:
        if self.score_operands is not None or self.drops or self.widths[0] > 128:
            raise RuleError("chained", "a chained kernel has no score or dropout, and head sizes up to 128.")
        if self.tile not in self.tiles():
            raise RuleError("tile", f"a chained kernel's tile is {times(self.tiles()[0])} at this head size.")

    def _registers(self, limit: int) -> tuple[int, bool]:
        return sum(self.widths) // 2 + self.tile[1], True

    def _all_shared_bytes(self, stages: int) -> int:
        """With two buffers of slopes, the warpgroups' terms, and more notes."""
        return super()._all_shared_bytes(stages) + 2 * 2 * math.prod(self.tile) + 2 * 4 * 64 * 64 + 1024


@dataclass(frozen=True)
class Portable(Geometry):
    MMA: ClassVar = "mma.sync"
    ROWS: ClassVar = (64, 32, 128)
    BLOCKS: ClassVar = (64, 32, 16)
    WORKING_REGISTERS: ClassVar = 76
    _NOTE_BYTES: ClassVar = 128

    def add_input(self, signature: Signature, name: str) -> None:
        signature.add(bind.StridedHeads, prefix=name, element=CPP_TYPES[self.dtype])

    def budget(self) -> Budget:
        self._check_shape()
        if self.stages not in ("auto", 2):
            raise RuleError("stages", f"on {self.arch} the pipeline has 2 stages, not {self.stages}.")
        warps = self.tile[0] // 16
        accumulators, together = self._registers(limit := register_limit(warps))
        self._check_shared(needed := self._shared_bytes(2) + self._NOTE_BYTES)
        resident = 1 + (register_limit(warps, 2) == limit and holds(self.arch, needed, 2))
        return Budget(2, needed, 32 * warps, resident, limit, accumulators, together)


RULES: dict[str, type[Geometry]] = {HOPPER_SKELETON: Hopper, PORTABLE_SKELETON: Portable}
