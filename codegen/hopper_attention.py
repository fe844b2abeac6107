"""What fits on a Hopper SM, for attention. Configs, sweeps and the JIT all pass through here."""

from dataclasses import dataclass
from typing import Literal

from .errors import RuleError
from .hopper import MAX_BOX, MAX_INSTRUCTION_N, REGISTERS, SHARED_BYTES, Box, times, widest

MAX_AUTO_STAGES = 4
MAX_STAGES = 16
MAX_GROUPS = 3
RUN = 16  # the keys of one load, in a sequence's last block
_BARRIER_BYTES = 1024  # with the queue of pieces
_WORKING_REGISTERS = 24
_ROW_REGISTERS = 3  # a row's peak, sum and factor
_SCORE_REGISTERS = 16  # more, for an expression
_OPERAND_REGISTERS = 4
_ELEMENT_BYTES = 2


@dataclass(frozen=True)
class Geometry:
    """The choices."""

    tile: tuple[int, ...]
    warps: tuple[int, ...]
    stages: int | Literal["auto"]
    head_dim: int
    head_dim_v: int
    v_by_rows: bool
    score_operands: int | None  # None without an expression


@dataclass(frozen=True)
class Budget:
    """What follows from them."""

    stages: int
    query_stages: int
    stage_bytes: int
    shared_bytes: int
    threads: int
    producer_registers: int
    consumer_registers: int
    accumulators: int  # of both products, and the weights between them
    width: int  # the head sizes in shared memory
    width_v: int
    q: Box
    k: Box
    v: Box


def budget(geometry: Geometry) -> Budget:
    """Raises RuleError if the kernel cannot exist."""
    _check_shape(geometry)
    (queries, keys), groups = geometry.tile, geometry.warps[0] // 4
    width, width_v = (-(-size // 32) * 32 for size in (geometry.head_dim, geometry.head_dim_v))
    accumulators = _registers(geometry, width_v)
    stage_bytes = keys * (width + width_v) * _ELEMENT_BYTES

    def shared_bytes(stages: int, query_stages: int) -> int:
        return stages * stage_bytes + query_stages * queries * width * _ELEMENT_BYTES + _BARRIER_BYTES

    stages = geometry.stages
    if stages == "auto":  # a second tile of Q comes before a third stage
        stages = max(n for n in range(2, MAX_AUTO_STAGES + 1) if n == 2 or shared_bytes(n, 2) <= SHARED_BYTES)
    if not 2 <= stages <= MAX_STAGES:
        raise RuleError("stages", f"the pipeline takes 2 to {MAX_STAGES} stages, not {stages}.")
    if shared_bytes(stages, 1) > SHARED_BYTES:
        raise RuleError(
            "stages" if shared_bytes(2, 1) <= SHARED_BYTES else "tile",
            f"{stages} stages of {keys} keys need {stages * stage_bytes:,} bytes of shared memory and {queries} queries"
            f" {shared_bytes(0, 1):,} more, and sm_90a has {SHARED_BYTES:,}.",
        )
    query_stages = 1 + (shared_bytes(stages, 2) <= SHARED_BYTES)

    def box(inner: int, outer: int) -> Box:
        return Box(widest(inner, _ELEMENT_BYTES), outer, _ELEMENT_BYTES)

    return Budget(
        stages,
        query_stages,
        stage_bytes,
        shared_bytes(stages, query_stages),
        128 * (1 + groups),
        *REGISTERS[groups],
        accumulators,
        width,
        width_v,
        box(width, queries),
        box(width, keys),
        box(width_v, keys) if geometry.v_by_rows else box(keys, width_v),
    )


def _check_shape(geometry: Geometry) -> None:
    (queries, keys), (warps, across) = geometry.tile, geometry.warps
    if queries % 64 or queries > MAX_BOX:
        raise RuleError("tile", f"the tile has {queries} queries, which must be a multiple of 64, up to {MAX_BOX}.")
    if keys % 16 or keys > MAX_INSTRUCTION_N:
        reason = f"the tile has {keys} keys, which must be a multiple of 16, up to {MAX_INSTRUCTION_N}."
        raise RuleError("tile", reason)
    if across != 1 or warps not in range(4, 4 * MAX_GROUPS + 1, 4):
        reason = (
            f"the warps are {times(geometry.warps)}, and must be 4, 8 or 12 along the queries and 1 along the keys."
        )
        raise RuleError("warps", reason)
    if queries % (16 * warps):
        raise RuleError("warps", f"{warps} warps cover {16 * warps} queries at a time, and the tile has {queries}.")


def _registers(geometry: Geometry, width_v: int) -> int:
    (queries, keys), warps = geometry.tile, geometry.warps[0]
    bands, limit = queries // (16 * warps), REGISTERS[warps // 4][1]
    accumulators = bands * (width_v // 2 + keys // 2 + keys // 4)
    others = _WORKING_REGISTERS + 2 * bands * _ROW_REGISTERS
    if geometry.score_operands is not None:
        others += bands * (_SCORE_REGISTERS + _OPERAND_REGISTERS * geometry.score_operands)
        others += -(-geometry.head_dim // 16)  # beside an expression, ptxas keeps Q's descriptors in registers too
    if accumulators + others > limit:
        raise RuleError(
            "tile",
            f"a {times(geometry.tile)} tile on {warps} warps needs {accumulators} registers a thread for its scores,"
            f" weights and sums and {others} for the rest, and the limit is {limit}.",
        )
    return accumulators
