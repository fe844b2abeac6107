"""The rules of the kernel for small groups, and its default tile."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from cutlass_codegen.runtime.core import archs
from cutlass_codegen.runtime.core.manifest import Entry, Kernel
from cutlass_codegen.runtime.dtypes import DTYPES
from cutlass_codegen.runtime.integers import ceil_div, round_up
from cutlass_codegen.runtime.ops.conv2d import bind
from cutlass_codegen.runtime.ops.conv2d.patch import PIXELS, VECTOR, Patch, PatchTiling

from ... import designing
from ...abi import Signature
from ...errors import RuleError
from ...product.design import type_keys, types_of
from ...render import CPP_TYPES, Design
from . import direct
from .config import Config, add_image

DEPTH = 16  # a tile's K, which is one instruction's
MAX_LINES, MAX_WARPS = 16, 8
_OTHER_REGISTERS = 64  # beside the weights and the sums
_VECTOR_REGISTERS = 4  # for the addresses of each vector of a pixel that a warp reads
_MAX_REGISTERS, _SM_REGISTERS, _MAX_RESIDENT = 248, 65_536, 6
_CURABLE = ("patch",)
_TILES = [
    (PIXELS * lines, VECTOR * warps, DEPTH)
    for lines, warps in itertools.product(range(1, MAX_LINES + 1), range(1, MAX_WARPS + 1))
]


class Budget(NamedTuple):
    shared_bytes: int
    resident: int


def design(config: Config, family: str, keys: dict[str, Any]) -> Design:
    tiling, budget = _fit(config)
    types, signature = types_of(config), Signature()
    add_image(signature, config.op, types.format.a.dtype)
    signature.add(bind.StridedFilter, element=CPP_TYPES[types.format.a.dtype])
    context = direct.add_pointwise(signature, types)
    own = {"patch": keys_of(tiling), "tile": tile_of(tiling)}
    symbol, parameters = f"{config.operation}_{config.name}", tuple(signature.parameters)
    entry = Entry(symbol, 32 * tiling.warps, 1, budget.shared_bytes, parameters, budget.resident)
    kernel = Kernel(
        config.name, family, config.operation, config.target, type_keys(types) | own | keys, entry, "patch.cu.j2"
    )
    return Design(kernel, signature, context | {"struct": designing.struct_name(family, "Conv2d"), "tiling": tiling})


def advice(config: Config, key: str) -> str:
    return designing.advice(config, key, _fit, {"tile": _TILES}, 0) if key == "tile" else ""


def tunings(config: Config) -> list[dict[str, Any]]:
    """Lines that divide the usual heights of images, and filters that hold whole groups if any do."""
    warps = _fit(config.model_copy(update={"tile": ()}))[0].warps
    return [{"tile": (PIXELS * y, VECTOR * x, DEPTH)} for y in (2, 4, 7, 8, 14) for x in (warps, 2 * warps, 2)]


def keys_of(tiling: PatchTiling) -> dict[str, Any]:
    return dataclasses.asdict(tiling.patch) | ({"images": tiling.images} if tiling.images > 1 else {})


def tile_of(tiling: PatchTiling) -> tuple[int, int, int]:
    return PIXELS * tiling.lines, VECTOR * tiling.warps, DEPTH


def pool(patch: Patch, wide: bool = True) -> list[PatchTiling]:
    """What the JIT chooses among. The `wide` tiles are for pixels that straddle sectors."""
    warps = dict.fromkeys((_best_warps(patch), *[2, 3, *[5, 6, 7] * wide] * (patch.filters <= VECTOR)))
    return [PatchTiling(patch, *x) for x in itertools.product((14, 7, 4, 2), warps, (1, 2))]


@functools.cache
def _best_warps(patch: Patch) -> int:
    """Those that read the fewest channels for each filter."""
    return min((4, 3, 5, 6, 7), key=lambda count: patch.vectors(VECTOR * count) / count)


def _fit(config: Config) -> tuple[PatchTiling, Budget]:
    types = types_of(config)
    direct.refuse_keys(config, "patch", [*(key for key in config.TILING if key != "tile"), "depthwise", "pointwise"])
    if types.format.size != 2:
        raise RuleError("dtype", f"a patch kernel takes fp16 and bf16, not {types.format.a.dtype}.")
    if not direct.is_pointwise(types):
        reason = (
            "a patch kernel's epilogue gives one fp16, bf16 or fp32 value for each sum, from operands of those types."
        )
        raise RuleError("epilogue", reason)
    size, arch = DTYPES[types.out].size, config.target
    return designing.first_legal(_tilings(config), lambda x: _budget(x, size, arch, bool(config.tile)), False, _CURABLE)


def _tilings(config: Config) -> Iterator[PatchTiling]:
    assert config.patch
    patch, images = config.patch.geometry(), config.patch.images
    if not config.tile:
        lines = (8, 4, 2, 1) if patch.stride == 1 else (4, 2, 1)
        yield from (PatchTiling(patch, y, x, images) for x in (_best_warps(patch), 1) for y in lines)
    elif config.tile in _TILES:
        yield PatchTiling(patch, config.tile[0] // PIXELS, config.tile[1] // VECTOR, images)
    else:
        raise RuleError(
            "tile",
            f"a patch kernel's M is a multiple of {PIXELS} up to {PIXELS * MAX_LINES}, its N a multiple of {VECTOR} up"
            f" to {VECTOR * MAX_WARPS}, and its K is {DEPTH}.",
        )


def _budget(tiling: PatchTiling, out_size: int, arch: str, chosen: bool) -> Budget:
    """Where the user has not `chosen` the tile, a fault is the patch's."""
    patch, key = tiling.patch, "tile" if chosen else "patch"
    if tiling.steps + 4 * tiling.lines + _OTHER_REGISTERS > _MAX_REGISTERS:
        reason = f"a thread holds {tiling.steps} registers of weights and {4 * tiling.lines} of sums, and has room for"
        raise RuleError(key, f"{reason} {_MAX_REGISTERS - _OTHER_REGISTERS}.")
    pixels = tiling.images * patch.span(tiling.lines, 0) * round_up(patch.span(tiling.run, 1), patch.stride)
    results = tiling.lines * PIXELS * (tiling.warps * VECTOR * out_size | 16)
    shared_bytes, most = 2 * pixels * 16 * (tiling.vectors | 1) + results, archs.facts(arch).shared_bytes
    if shared_bytes > most:
        reason = f"two patches and the results need {shared_bytes:,} bytes of shared memory, and {arch} has {most:,}."
        raise RuleError(key, reason)
    # While the weights arrive, each register's two halves are apart. Each quarter of an SM has its own registers.
    held = tiling.steps + max(tiling.steps, 4 * tiling.lines) + _VECTOR_REGISTERS * patch.vectors(VECTOR)
    registers = min(round_up(held + _OTHER_REGISTERS, 8), _MAX_REGISTERS)
    fit = (x for x in range(_MAX_RESIDENT, 0, -1) if ceil_div(x * tiling.warps, 4) * 128 * registers <= _SM_REGISTERS)
    return Budget(shared_bytes, next(x for x in fit if archs.holds(arch, shared_bytes, x)))
