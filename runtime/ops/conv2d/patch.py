"""The kernel for small groups, as `patch/kernel.cuh` has it: what it serves, its sizes, and about how long it takes."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from ...core import manifest
from ...core.driver import Device
from ...core.manifest import Kernel
from ...integers import ceil_div
from ...product.spec import types_of
from ...tracing import fixed
from .infer import Checked

MAX_CHANNELS = MAX_FILTERS = 32  # of a group
PIXELS = 16  # of a tile's line
VECTOR = 8  # the channels in 16 bytes, and the filters of a warp

# A least-squares fit to an H200's times for the JIT's tiles, on the grouped convolutions of the `layers` suite.
# Those launches were programmatic, so `CHAIN_US` is taken off the first.
_LAUNCH_US, _WEIGHT_US, _TRIP_US = 2.34, 0.0154, 0.4
_TILE_US, _VECTOR_US, _LINE_US, _STEP_US = 0.075, 0.00128, 0.0093, 0.002  # of one warp, on a busy quarter of an SM
_LONE_WARP = 1.34  # how much longer those take where it has the quarter to itself
_PART_LINES = 0.7  # the extra cost to memory of a tile that has no whole 64 bytes of each pixel
_SHARPNESS = 2.4
_SPLIT_PIXELS = 1.8e4  # that all tiles write in a µs, where pixels straddle sectors. From races on an H100


@dataclass(frozen=True)
class Patch:
    """The geometry that a kernel is compiled for."""

    size: tuple[int, int]
    stride: int
    dilation: int
    channels: int  # of a group, as are the filters
    filters: int

    @staticmethod
    def of(checked: Checked) -> "Patch | None":
        """None for a call that no such kernel could serve."""
        (*depth, height, width), w, groups = checked.axes, checked.w, checked.groups
        if depth or groups == 1 or (height.stride, height.dilation) != (width.stride, width.dilation):
            return None
        if w.shape[3] > MAX_CHANNELS or w.shape[0] > MAX_FILTERS * groups:
            return None
        size = fixed(height.taps), fixed(width.taps)
        return Patch(size, width.stride, width.dilation, fixed(w.shape[3]), fixed(w.shape[0] // groups))

    def __str__(self) -> str:
        return (
            f"{self.size[0]}x{self.size[1]} filters at stride {self.stride} and dilation {self.dilation},"
            f" in 2 or more groups of {self.channels} channel(s) and {self.filters} filter(s)"
        )

    def span(self, outputs: int, axis: int) -> int:
        return (outputs - 1) * self.stride + (self.size[axis] - 1) * self.dilation + 1

    def vectors(self, filters: int) -> int:
        """The most that this many filters read of a pixel."""
        groups = ((x // self.filters, (x + filters - 1) // self.filters + 1) for x in self._starts(filters))
        return max(ceil_div(end * self.channels, VECTOR) - first * self.channels // VECTOR for first, end in groups)

    def _starts(self, filters: int) -> range:
        """After these, the groups and the vectors fall in the same places again."""
        return range(0, VECTOR * self.filters * filters, filters)


class Images(NamedTuple):
    """The output's sizes."""

    batch: int
    height: int
    width: int
    filters: int

    def straddles(self, out_bytes: int) -> bool:
        """Whether pixels straddle sectors, so that a tile writes part of one for each."""
        return self.filters * out_bytes % 32 > 0


class PatchTiling(NamedTuple):
    patch: Patch
    lines: int
    warps: int
    images: int = 1  # that share a line

    @property
    def run(self) -> int:
        """A line's pixels in one image."""
        return PIXELS // self.images

    @property
    def steps(self) -> int:
        """Along K, of one vector each. A thread has a register of weights for each."""
        return self.patch.size[0] * self.patch.size[1] * self.patch.vectors(VECTOR)

    @property
    def vectors(self) -> int:
        """Of each of the patch's pixels."""
        return self.patch.vectors(VECTOR * self.warps)

    def tiles(self, out: Images) -> tuple[int, int]:
        """Over the pixels, and along the filters."""
        places = ceil_div(out.batch, self.images) * ceil_div(out.height, self.lines) * ceil_div(out.width, self.run)
        return places, ceil_div(out.filters, VECTOR * self.warps)


@dataclass(frozen=True)
class _Keys:
    patch: Patch
    tile: tuple[int, int, int]


@functools.lru_cache(maxsize=4096)
def patch_tiling(kernel: Kernel) -> PatchTiling | None:
    if "patch" not in kernel.spec:
        return None
    keys = manifest.decode(_Keys, kernel.spec, f"the manifest's kernel '{kernel.name}'")
    images = kernel.spec["patch"].get("images", 1)
    if keys.tile[0] < PIXELS or keys.tile[1] < VECTOR or images not in (1, 2):
        raise manifest.damaged(kernel)
    return PatchTiling(keys.patch, keys.tile[0] // PIXELS, keys.tile[1] // VECTOR, int(images))


def estimate_us(kernel: Kernel, tiling: PatchTiling, out: Images, device: Device, sms: int) -> float:
    """A soft maximum of one block's time, an SM's, and memory's. It counts a tile's border and its unused pixels."""
    patch, (places, deep), types = tiling.patch, tiling.tiles(out), types_of(kernel)
    tiles = places * deep
    blocks = max(1, min(tiles, device.places(sms, kernel.launch.resident or 1)))
    loaded = tiling.images * patch.span(tiling.lines, 0) * patch.span(tiling.run, 1) * tiling.vectors
    warp_us = _TILE_US + loaded / tiling.warps * _VECTOR_US + tiling.lines * (_LINE_US + tiling.steps * _STEP_US)
    moved = math.prod(out) * (types.out_bytes + types.format.size * patch.stride**2 * patch.channels / patch.filters)
    straddles = out.straddles(types.out_bytes)
    part_lines = deep > 1 and (tiling.vectors < 4 if straddles else tiling.vectors % 4 > 0)
    times = (
        ceil_div(tiles, blocks) * (_TRIP_US + _LONE_WARP * warp_us),
        ceil_div(tiles, sms) * tiling.warps / 4 * warp_us,
        moved * (1 + _PART_LINES * part_lines) / device.bytes_per_us,
        straddles * (deep > 1) * deep * math.prod(out[:3]) / _SPLIT_PIXELS,
    )
    weights_us = tiling.steps * _WEIGHT_US * ceil_div(blocks * tiling.warps, 4 * sms)
    return _LAUNCH_US + weights_us + math.pow(sum(time**_SHARPNESS for time in times), 1 / _SHARPNESS)
