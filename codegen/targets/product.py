"""What every skeleton's rules for a product have in common. Configs, sweeps, the JIT and the tuner all go by them."""

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from cutlass_codegen.runtime.core.archs import facts
from cutlass_codegen.runtime.dtypes import DTYPES
from cutlass_codegen.runtime.epilogue import FRAGMENT_COLUMNS, Epilogue
from cutlass_codegen.runtime.formats import SCALED_DEPTH, Format
from cutlass_codegen.runtime.integers import ceil_div, round_up
from cutlass_codegen.runtime.product.spec import Strip, Types
from cutlass_codegen.runtime.quantized.layout import STAGE, TERMS

from ..abi import Signature
from ..errors import RuleError
from .epilogue import addend_registers, kept_registers, port_registers

MAX_STAGES = 100  # more than the smallest tile has room for
STORE_ROWS = 16
HIDDEN_BYTES = 2  # of operands, for each element. More take a mainloop's time, since little of L1 is left for them.
_ENOUGH_AHEAD = 8  # fragments of a further product, whose B is small and comes from L2
WORKING_REGISTERS = 40  # a thread's addresses, pipeline state and epilogue temporaries
REDUCTION_REGISTERS = 16  # more, if tiles may be shared along K

Extents = tuple[int, ...]


class Box(NamedTuple):
    inner: int  # contiguous elements
    outer: int
    element_bytes: int

    @property
    def bytes(self) -> int:
        return math.prod(self)

    @property
    def swizzle(self) -> Any:
        row = self.inner * self.element_bytes
        return row if row > 16 else 0


class Gather(NamedTuple):
    """What it costs a skeleton to have its threads copy A, for an operation whose rows of A may lie anywhere."""

    row_bytes: int = 0  # of shared memory, that note where each row is
    rows: int = 1  # that tile M must be a multiple of
    registers: int = 0  # of a thread that also multiplies
    registers_per_copy: int = 0  # more, for each copy that such a thread makes in a stage


class Choices(NamedTuple):
    """One tiling in a pool of the JIT. Its K is for 16-bit elements, and is scaled for others unless B is quantized."""

    tile: tuple[int, int, int]
    cluster: tuple[int, int] = (1, 1)
    pingpong: bool = False
    stages: int | str = "auto"
    schedule: str = "auto"
    warps: Extents = ()
    cluster_k: int = 1


class Target(NamedTuple):
    name: str
    product: "type[Geometry]"
    # Takes the format, B's layout, how many matrices it is, and the operation's pool for Hopper's usual product.
    # It returns the layout of B that its kernels can have, and the tilings that the JIT may choose among.
    pool: Callable[[Format, str, int, Sequence[Choices]], tuple[str, Sequence[Choices]]]
    has_clusters: bool


@dataclass(frozen=True)
class Budget:
    """What follows from a Geometry."""

    stages: int
    stage_bytes: int
    shared_bytes: int
    threads: int
    resident: int | None  # the blocks on an SM, unless one always has it to itself
    registers: int  # of a thread that multiplies
    accumulators: int
    lookahead: int  # the fragments of each [m, n] operand that wait in registers
    store: Box  # the largest that an output has


@dataclass(frozen=True)
class Geometry(abc.ABC):
    """A config's choices, which the rules have not yet seen."""

    CLUSTER: ClassVar[Extents] = (1, 1)  # of a dense product whose config is silent

    arch: str
    skeleton: str
    tile: Extents
    warps: Extents
    cluster: Extents
    stages: int | Literal["auto"]
    pingpong: bool
    types: Types
    a_k_major: bool
    b_k_major: bool
    shares_tiles: bool
    gather: Gather | None
    cluster_k: int = 1
    keeps_periods: bool = False  # an operand such as c[pos[m], n % 128] is loaded once for a whole strip
    empty: bool = False  # it serves only K = 0

    @abc.abstractmethod
    def budget(self) -> Budget:
        """Raises RuleError if the kernel cannot exist."""

    @abc.abstractmethod
    def default_tiles(self) -> Sequence[Extents]:
        """Tried in order where the config is silent. The tile and the warps are not yet known."""

    @abc.abstractmethod
    def default_warps(self) -> Sequence[Extents]:
        """The same, once the tile is."""

    @abc.abstractmethod
    def tunings(self) -> list[dict[str, Any]]:
        """Values of a config's keys that the tuner may try in place of these."""

    @abc.abstractmethod
    def add_input(self, signature: Signature, name: str) -> None:
        """The parameters of `a`, `b` or `b_up`. On Hopper, the name may start with that of a later pair."""

    @abc.abstractmethod
    def add_map(self, signature: Signature, group: type, prefix: str, dtype: str) -> bool:
        """Adds an output's tensor map, and returns whether the skeleton has one."""

    @abc.abstractmethod
    def layout(self) -> dict[str, Any]:
        """For `explain`: the instruction, and the rows and columns that each set of warps takes."""

    @property
    @abc.abstractmethod
    def product(self) -> str:
        """Which of the skeleton's products multiplies this format."""

    @property
    @abc.abstractmethod
    def elements(self) -> tuple[str, str]:
        """The types of A and B in shared memory."""

    @property
    def slice_stride(self) -> int:
        """The rows from one of the slices that a warp multiplies to the next."""
        return STORE_ROWS

    @property
    def format(self) -> Format:
        return self.types.format

    @property
    def epilogue(self) -> Epilogue:
        return self.types.formula

    @property
    def sums(self) -> int:
        """For each element of the output."""
        return self.epilogue.sums

    @property
    def b_parts(self) -> int:
        return self.epilogue.b_parts

    @property
    def own_columns(self) -> int:
        """Of the output, that one warp multiplies."""
        return self.tile[1] // self.warps[1] // self.sums

    @property
    def trades(self) -> bool:
        """Whether the warps must trade sums, to have the columns that the epilogue needs together."""
        return self.own_columns % self.epilogue.columns != 0

    @property
    def strip(self) -> Strip:
        """What a warp finishes. Traded strips are as low as the number of warps allows."""
        if not self.trades:
            return Strip(self.mma_m, self.slice_stride, self.own_columns)
        slices, across = self.tile[0] // STORE_ROWS, self.tile[1] // self.sums // self.epilogue.columns
        each = next(
            x for x in range(1, slices + 1) if slices % x == 0 and slices // x * across <= math.prod(self.warps)
        )
        return Strip(each, STORE_ROWS, self.epilogue.columns)

    @property
    def mma_m(self) -> int:
        """The slices of 16 rows that a warp has."""
        return ceil_div(self.tile[0], 16 * self.warps[0])

    @property
    def shared_limit(self) -> int:
        return facts(self.arch).shared_bytes

    def may_hold_stages(self) -> bool:
        """False if the stages alone overflow shared memory, whatever the warps are."""
        (tile_m, tile_n, tile_k), form = self.tile, self.format
        stage_bytes = tile_k * (tile_m * form.a.bits + tile_n * form.b.bits) // 8
        return self.stages == "auto" or self.stages * stage_bytes <= self.shared_limit

    @property
    def stored_columns(self) -> int:
        """An output's box is the widest that divides this many."""
        return self.strip.columns

    def store_box(self) -> Box:
        return largest_box(self.types, self.stored_columns)

    def check_layouts(self) -> None:
        if self.format.quantized and not (self.a_k_major and self.b_k_major):
            raise RuleError("layout", "a quantized kernel has no layouts to choose: a is row-major, and b is packed.")
        if self.format.size != 2 and not self.a_k_major:
            raise RuleError("layout", f"{self.format.name} needs a: row. A call repacks other layouts.")
        if self.format.by_stage and not self.b_k_major:
            raise RuleError("layout", "scales that change along K need b: col. A call repacks other layouts.")
        if self.format.by_stage and self.tile[2] != SCALED_DEPTH:
            raise RuleError(
                "tile", f"tile K is {self.tile[2]}, and for scales that change along K must be {SCALED_DEPTH}."
            )

    def codes_stage(self) -> tuple[Box, int]:
        """A quantized B's factors, which are columns by groups in some planes, and all its bytes."""
        (_, tile_n, tile_k), form = self.tile, self.format
        run, groups = tile_n // self.b_parts, max(tile_k // (form.b.block or tile_k), 1)
        box = Box(run, groups // 4, 4) if form.float4 else Box(run, groups, 2)
        return box, self.b_parts * (run * tile_k * form.b.bits // 8 + round_up(self.factor_planes * box.bytes, 128))

    @property
    def factor_planes(self) -> int:
        return 1 if self.format.float4 else len(TERMS)

    def scale_registers(self) -> int:
        """That `scales.cuh` takes during the mainloop, as ptxas has been seen to allot them."""
        (a, b), columns = self.format.scales, self.tile[1] // self.warps[1]
        count = 0 if not a else (12 * self.mma_m - 4) if a[1] > 0 else ceil_div(self.mma_m, 2)
        if b and b[0] > 1:
            return count + 2 * columns // math.gcd(columns // self.b_parts, b[0])
        return count + (ceil_div(columns, 32) * (4 if b[1] > 0 else 1) if b else 0)

    def port_registers(self) -> tuple[int, int]:
        registers, fragment = port_registers(self.epilogue, dict(self.types.operands), self.strip, self.keeps_periods)
        addends = len(self.types.addends) * self.sums
        return registers + addend_registers(addends, self.strip), fragment + 2 * addends

    def late_bytes(self, lookahead: int) -> int:
        """Of the operands that a tile must wait for: all that is not loaded ahead, or that a mainloop cannot hide."""
        strip, streamed = self.strip, self.port_registers()[1]
        if lookahead >= min(_ENOUGH_AHEAD, strip.columns // FRAGMENT_COLUMNS):
            streamed -= 2 * len(self.types.addends) * self.sums
        kept = kept_registers(self.epilogue, dict(self.types.operands), strip) * self.keeps_periods
        fragments = strip.slices * strip.columns // FRAGMENT_COLUMNS
        hidden = min(streamed * min(lookahead, fragments) + kept, HIDDEN_BYTES * fragments)
        return (streamed * fragments + kept - hidden) * self.tile[0] * self.tile[1] // self.sums // fragments

    def trading_registers(self) -> int:
        """The most that hold sums while warps trade them: the new strip, and all that has yet to be offered."""
        if not self.trades:
            return 0
        own, rounds = self.mma_m * self.own_columns * self.sums // 2, self.mma_m * self.sums
        return self.strip.slices * self.strip.columns * self.sums // 2 + own - own // rounds

    @property
    def trading_bytes(self) -> int:
        return self.trades * math.prod(self.warps) * STORE_ROWS * self.own_columns * 4

    def check_columns(self) -> None:
        """Whether its warps can be given the columns that the epilogue needs together."""
        if not self.trades:
            return
        columns, needed = self.epilogue.columns, self.epilogue.columns * self.sums
        need = f"the epilogue needs {columns} columns of the output together"
        if self.tile[1] % needed:
            raise RuleError("tile", f"{need}, so tile N must be a multiple of {needed}, and it is {self.tile[1]}.")
        if self.pingpong or self.tile[1] // needed > math.prod(self.warps):
            raise RuleError("warps", f"{need}, and each warp has {self.own_columns}.")

    def too_many_registers(self, accumulators: int, others: int, limit: int) -> RuleError:
        teams = " in each of two teams" * self.pingpong
        return RuleError(
            "tile",
            f"a {times(self.tile[:2])} tile on {times(self.warps)} warps{teams} needs {accumulators} registers"
            f" a thread for its accumulators and {others} for the rest, and the limit is {limit}.",
        )

    def check_stages(self, stages: int, stage_bytes: int, needed: int, least: int) -> None:
        """`needed` is all the shared memory that these stages take, and `least` what 2 would."""
        if stages < 2:
            raise RuleError("stages", f"the pipeline needs at least 2 stages, not {stages}.")
        if needed > self.shared_limit:
            raise RuleError(
                "stages" if least <= self.shared_limit else "tile",
                f"{stages} stages of a {times(self.tile)} {self.format.name} tile need {stages * stage_bytes:,} bytes"
                f" of shared memory and the epilogue {needed - stages * stage_bytes:,} more, and {self.arch} has"
                f" {self.shared_limit:,}.",
            )


def output_box(dtype: str, columns: int) -> Box:
    """For a strip of this many columns."""
    if columns * (size := DTYPES[dtype].size) % 16:
        raise RuleError("tile", f"a warp would have {columns} columns, and 8-bit outputs need a multiple of 16.")
    return Box(widest(columns, size), STORE_ROWS, size)


def largest_box(types: Types, columns: int) -> Box:
    """All the outputs go through buffers of this size. A program with only reductions gets the smallest."""
    boxes = (output_box(types.dtype_of(name), columns) for name, x in types.formula.outputs.items() if not x.reduction)
    return max(boxes, key=lambda box: box.bytes, default=Box(8, STORE_ROWS, 2))


def widths_for(formula: Epilogue, tile_n: int) -> list[int]:
    """The values of tile N near this one that hold whole groups of the columns that the epilogue needs together."""
    if formula.columns == FRAGMENT_COLUMNS or tile_n % (needed := formula.columns * formula.sums) == 0:
        return [tile_n]
    steps = needed, math.lcm(needed, 16), math.lcm(needed, 64)  # some products and layouts need the rounder ones
    return [*dict.fromkeys(x for step in steps for x in (tile_n // step * step, round_up(tile_n, step)) if x)]


def times(values: Sequence[int]) -> str:
    return "x".join(map(str, values))


def tile_depth(form: Format, k: int = 64) -> int:
    """The tile K that takes the place of this one for 16-bit inputs."""
    return STAGE if form.quantized else 2 * k // form.size


def lookahead(spare: int, fragment: int) -> int:
    return min(2 + spare // 3 // fragment, 16) if fragment else 0


def widest(extent: int, size: int) -> int:
    """The widest swizzle atom that divides `extent`, in elements."""
    return next(row // size for row in (128, 64, 32, 16) if extent % (row // size) == 0)
