"""The kernel for small groups, as `patch/kernel.cuh` has it: what it serves, its sizes, and about how long it takes."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from ...core import archs, manifest
from ...core.driver import Device
from ...core.manifest import Kernel
from ...integers import ceil_div
from ...product.cost import RATES
from ...product.spec import types_of
from ...tracing import fixed
from .infer import Checked

MAX_CHANNELS = MAX_FILTERS = 32  # of a group
PIXELS = 16  # of a tile's line
VECTOR = 8  # the channels in 16 bytes, and the filters of a warp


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
        height, width, w, groups = checked.height, checked.width, checked.w, checked.groups
        if groups == 1 or (height.stride, height.dilation) != (width.stride, width.dilation):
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


class PatchTiling(NamedTuple):
    patch: Patch
    lines: int
    warps: int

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
        places = out.batch * ceil_div(out.height, self.lines) * ceil_div(out.width, PIXELS)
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
    if keys.tile[0] < PIXELS or keys.tile[1] < VECTOR:
        raise manifest.damaged(kernel)
    return PatchTiling(keys.patch, keys.tile[0] // PIXELS, keys.tile[1] // VECTOR)


def estimate_us(kernel: Kernel, tiling: PatchTiling, out: Images, device: Device, sms: int) -> float:
    """From the hardware's rates, with no fit. It counts a tile's border and its unused pixels, and so ranks tiles."""
    patch, (places, deep) = tiling.patch, tiling.tiles(out)
    outputs = tiling.lines * PIXELS * tiling.warps * VECTOR
    loaded = 16 * patch.span(tiling.lines, 0) * patch.span(PIXELS, 1) * tiling.vectors
    memory = (loaded + outputs * types_of(kernel).out_bytes) * device.sms / device.bytes_per_us
    products = outputs * tiling.steps * VECTOR / archs.facts(device.arch).multiplies
    return RATES.launch + ceil_div(places * deep, sms) * max(memory, products)
