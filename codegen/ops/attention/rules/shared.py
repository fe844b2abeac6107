"""What the rules of every attention kernel have in common."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from cutlass_codegen.runtime.core.archs import facts
from cutlass_codegen.runtime.integers import round_up

from ....abi import Signature
from ....errors import RuleError
from ....targets.product import Extents, times

MAX_STAGES = 16
MAX_SIDE = 256  # of a tile
ELEMENT_BYTES = 2
_ROW_REGISTERS = 3  # a row's peak, sum and multiplier
_SCORE_REGISTERS = 16  # more, for an expression
_OPERAND_REGISTERS = 4
_MASK_REGISTERS = 8
_DROPOUT_REGISTERS = 36

Use = Literal["long", "causal", "short", "decode", "encoder"]


@dataclass(frozen=True)
class Budget:
    """What follows from a Geometry."""

    stages: int
    query_stages: int
    stage_bytes: int
    shared_bytes: int
    threads: int
    resident: int | None  # the blocks on an SM, unless one always has it to itself
    registers: int  # of a thread that multiplies
    accumulators: int  # of both products, and the weights between them
    keys: int  # whose scores a thread holds at once
    stored_stages: int = 0  # of K and V in fp8, where TMA loads those


@dataclass(frozen=True)
class Geometry(abc.ABC):
    """A config's choices, which the rules have not yet seen."""

    MMA: ClassVar[str]
    WARPS: ClassVar[Sequence[Extents]]  # tried in order where the config is silent
    LEAST_STAGES: ClassVar[int]
    FORM: ClassVar = ""  # names a kernel that is not its skeleton's usual one

    arch: str
    tile: Extents
    warps: Extents
    stages: int | Literal["auto"]
    dtype: str  # of the weights, and of V as it is multiplied
    head_dim: int
    head_dim_v: int
    v_by_rows: bool
    score_operands: int | None  # None without an expression
    kv_dtype: str
    masked: bool
    q_dtype: str
    drops: bool
    wide_v: bool = False  # a helper has widened it

    @abc.abstractmethod
    def budget(self) -> Budget:
        """Raises RuleError if the kernel cannot exist."""

    @abc.abstractmethod
    def tiles(self, use: Use) -> Sequence[Extents]:
        """The first that passes the rules is the one for this use, and an encoder may have them all.

        The tile and the warps are not yet known.
        """

    @abc.abstractmethod
    def tunings(self) -> list[dict[str, Any]]:
        """Values of a config's keys that the tuner may try in place of these."""

    @abc.abstractmethod
    def instructions(self) -> list[list[int]]:
        """The shapes of the two products'."""

    @abc.abstractmethod
    def add_input(self, signature: Signature, name: str) -> None:
        """The parameters of `q`, `k` or `v`."""

    @property
    def widths(self) -> tuple[int, int]:
        """The head sizes in shared memory."""
        return round_up(self.head_dim, 32), round_up(self.head_dim_v, 32)

    @property
    def widens(self) -> bool:
        """Whether the kernel loads a V of fp8."""
        return self.kv_dtype != self.dtype and not self.wide_v

    @property
    def narrow(self) -> bool:
        """Whether Q is fp8, so that the scores are a product of fp8."""
        return self.q_dtype != self.dtype

    @property
    def scaled(self) -> str:
        """The arrays that may have scales."""
        return "kv" * (self.kv_dtype != self.dtype) + "q" * self.narrow

    @property
    def q_size(self) -> int:
        """Of K too, as it is multiplied."""
        return 1 if self.narrow else ELEMENT_BYTES

    @property
    def kv_size(self) -> int:
        return 1 if self.widens else ELEMENT_BYTES

    @property
    def mma_m(self) -> int:
        """The slices of 16 rows that a warp has."""
        return self.tile[0] // (16 * self.warps[0])

    @property
    def stage_bytes(self) -> int:
        return self.tile[1] * (self.widths[0] * self.q_size + self.widths[1] * ELEMENT_BYTES)

    @property
    def query_bytes(self) -> int:
        return self.tile[0] * self.widths[0] * self.q_size

    @property
    def shared_limit(self) -> int:
        return facts(self.arch).shared_bytes

    @property
    def key_step(self) -> int:
        """A mask is read in words of 32 keys."""
        return 32 if self.masked else 16

    def row_registers(self) -> int:
        """A thread's, for the softmax and the score."""
        score = 0 if self.score_operands is None else _SCORE_REGISTERS + _OPERAND_REGISTERS * self.score_operands
        return self.mma_m * (
            2 * _ROW_REGISTERS + score + _MASK_REGISTERS * self.masked + _DROPOUT_REGISTERS * self.drops
        )

    def check_shape(self, rows: int, counts: Sequence[int]) -> None:
        """The queries come in multiples of `rows`, and the warps number one of `counts`."""
        (queries, keys), (warps, across) = self.tile, self.warps
        if self.scaled and not self.v_by_rows:
            raise RuleError("layout", "a V of fp8 is read row-major. A call repacks other layouts.")
        for what, extent, step in (("queries", queries, rows), ("keys", keys, self.key_step)):
            if extent % step or extent > MAX_SIDE:
                raise RuleError(
                    "tile", f"the tile has {extent} {what}, which must be a multiple of {step}, up to {MAX_SIDE}."
                )
        if across != 1 or warps not in counts:
            allowed = f"{', '.join(map(str, counts[:-1]))} or {counts[-1]}"
            reason = f"the warps are {times(self.warps)}, and must be {allowed} along the queries and 1 along the keys."
            raise RuleError("warps", reason)
        if queries % (16 * warps):
            raise RuleError("warps", f"{warps} warps cover {16 * warps} queries at a time, and the tile has {queries}.")

    def check_registers(self, accumulators: int, others: int, limit: int) -> None:
        if accumulators + others > limit:
            raise RuleError(
                "tile",
                f"a {times(self.tile)} tile on {math.prod(self.warps)} warps needs {accumulators} registers a thread"
                f" for its scores, weights and sums and {others} for the rest, and the limit is {limit}.",
            )

    def check_stages(self, stages: int, other_bytes: int) -> None:
        if not self.LEAST_STAGES <= stages <= MAX_STAGES:
            raise RuleError("stages", f"the pipeline takes {self.LEAST_STAGES} to {MAX_STAGES} stages, not {stages}.")
        if stages * self.stage_bytes + other_bytes > self.shared_limit:
            raise RuleError(
                "stages" if self.LEAST_STAGES * self.stage_bytes + other_bytes <= self.shared_limit else "tile",
                f"{stages} x {self.tile[1]} keys need {stages * self.stage_bytes:,} bytes of shared memory and"
                f" {self.tile[0]} queries {other_bytes:,} more, and {self.arch} has {self.shared_limit:,}.",
            )
