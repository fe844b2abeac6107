"""What every skeleton's rules for a product have in common. Configs, sweeps, the JIT and the tuner all go by them."""

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from cutlass_codegen.runtime.core.archs import facts
from cutlass_codegen.runtime.dtypes import DTYPES
from cutlass_codegen.runtime.epilogue import Epilogue
from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.integers import ceil_div, round_up
from cutlass_codegen.runtime.quantized.layout import STAGE, TERMS

from ..abi import Signature
from ..errors import RuleError

MAX_STAGES = 100  # more than the smallest tile has room for
STORE_ROWS = 16
WORKING_REGISTERS = 40  # a thread's addresses, pipeline state and epilogue temporaries
REDUCTION_REGISTERS = 16  # more, if tiles may be shared along K

Extents = tuple[int, ...]


class Box(NamedTuple):
    inner: int  # contiguous elements
    outer: int
    element_bytes: int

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
    """One tiling in a pool of the JIT. Its K is for 16-bit elements, and is scaled for others."""

    tile: tuple[int, int, int]
    cluster: tuple[int, int] = (1, 1)
    pingpong: bool = False
    stages: int | str = "auto"


class Target(NamedTuple):
    name: str
    product: "type[Geometry]"
    # Takes the format, B's layout, whether the epilogue is gated, and the operation's pool for Hopper's usual product.
    # It returns the layout of B that its kernels can have, and the tilings that the JIT may choose among.
    pool: Callable[[Format, str, bool, Sequence[Choices]], tuple[str, Sequence[Choices]]]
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
    store: Box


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
    format: Format
    out_dtype: str
    a_k_major: bool
    b_k_major: bool
    epilogue: Epilogue
    operands: dict[str, str]
    shares_tiles: bool
    gather: Gather | None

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
        """The parameters of `a`, `b` or `b_up`."""

    @abc.abstractmethod
    def add_store(self, signature: Signature) -> None:
        """Those of the output that only this skeleton takes."""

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
    def sums(self) -> int:
        """For each element of the output."""
        return 1 + self.epilogue.gated

    @property
    def strip_columns(self) -> int:
        """Of the output, for one warp."""
        return self.tile[1] // self.warps[1] // self.sums

    @property
    def mma_m(self) -> int:
        """The slices of 16 rows that a warp has."""
        return self.tile[0] // (16 * self.warps[0])

    @property
    def shared_limit(self) -> int:
        return facts(self.arch).shared_bytes

    def may_hold_stages(self) -> bool:
        """False if the stages alone overflow shared memory, whatever the warps are."""
        (tile_m, tile_n, tile_k), form = self.tile, self.format
        stage_bytes = tile_k * (tile_m * form.a.bits + tile_n * form.b.bits) // 8
        return self.stages == "auto" or self.stages * stage_bytes <= self.shared_limit

    def store_box(self) -> Box:
        size = DTYPES[self.out_dtype].size
        if self.strip_columns * size % 16:
            raise RuleError(
                "tile", f"a warp would have {self.strip_columns} columns, and 8-bit outputs need a multiple of 16."
            )
        return Box(widest(self.strip_columns, size), STORE_ROWS, size)

    def check_layouts(self) -> None:
        if self.format.quantized and not (self.a_k_major and self.b_k_major):
            raise RuleError("layout", "a quantized kernel has no layouts to choose: a is row-major, and b is packed.")
        if self.format.size != 2 and not self.a_k_major:
            raise RuleError("layout", f"{self.format.name} needs a: row. A call repacks other layouts.")

    def codes_stage(self) -> tuple[Box, int]:
        """A quantized B's factors, which are columns by groups in three planes, and all its bytes."""
        (_, tile_n, tile_k), form = self.tile, self.format
        box = Box(run := tile_n // self.sums, tile_k // (form.b.block or tile_k), form.size)
        return box, self.sums * (run * tile_k * form.b.bits // 8 + round_up(len(TERMS) * math.prod(box), 128))

    def operand_registers(self) -> tuple[int, int]:
        """Those that the epilogue's operands need, and those of one more fragment of its [m, n] operands."""
        per_column = ceil_div(self.strip_columns, 32) + 2
        costs = {
            "column": per_column,
            "group_column": per_column,
            "group": 3,
            "row": 2 * self.mma_m,
            "device_scalar": 1,
        }
        costs["element"] = 12 * self.mma_m  # the addresses of its rows
        # A fragment of an operand takes as many registers as its element has bytes.
        fragment = sum(DTYPES[self.operands[x]].size for x, kind in self.epilogue.operands if kind == "element")
        return sum(costs.get(kind, 0) for _, kind in self.epilogue.operands) + 2 * fragment, fragment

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
