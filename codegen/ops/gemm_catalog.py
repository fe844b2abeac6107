"""The GEMM kernels that the JIT chooses among. They are few, because each costs a compile."""

from typing import NamedTuple

from runtime.manifest import sha256
from runtime.ops.gemm import GemmRequest

from ..hopper import times


class Choices(NamedTuple):
    tile: tuple[int, int, int]
    warps: tuple[int, int]
    cluster: tuple[int, int]
    pingpong: bool = False


GENERAL = (
    Choices((128, 256, 64), (8, 1), (2, 1)),
    Choices((128, 128, 64), (4, 1), (2, 1), pingpong=True),
    Choices((128, 128, 64), (8, 1), (1, 1)),
    Choices((128, 64, 64), (8, 1), (1, 1)),
    Choices((64, 32, 128), (4, 1), (1, 1)),
)


def choices(request: GemmRequest) -> tuple[Choices, ...]:
    return GENERAL


def name(
    choices: Choices, dtype: dict[str, str], layout: dict[str, str], formula: str, operands: dict[str, str]
) -> str:
    """Reads well in a profiler. The epilogue, which could be long, appears as a hash."""
    words = [dtype["a"], layout["a"] + layout["b"], times(choices.tile), "w" + times(choices.warps)]
    words += ["c" + times(choices.cluster)] + ["pingpong"] * choices.pingpong
    words += [f"to_{dtype['out']}"] * (dtype["out"] != dtype["a"])
    words += ["e" + sha256(repr((formula, operands)).encode())[:12]] * (formula != "acc")
    return "_".join(words)
