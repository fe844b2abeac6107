"""The scales of a product's A or B. The values take the matrix's place in a call, and the scales are passed by name."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.errors import ArgumentError, ArgumentTypeError
from ..dtypes import SCALE_TYPES
from ..formats import SCALED_DEPTH, ScaleBlock, takes_depth
from ..helpers import repack
from ..integers import ceil_div
from ..planning.arguments import Bytes, Int32, Int64, Values, named
from ..planning.call import Call
from ..planning.planner import Planner
from ..planning.views import View
from ..scaled import block_of, check_types
from .choose import batched, merges

_MAX_STRIDE = 2**29
_WHOLE = 30  # the shift that takes every stage to the first


class Scales(NamedTuple):
    """As `scale_array.cuh` describes them."""

    scales: Bytes
    scale_type: Int32  # an index into `SCALE_TYPES`
    scale_batch_stride: Int64
    scale_stride: Int32
    scale_k_stride: Int32
    scale_reciprocal: Int64
    scale_fraction: Int32
    scale_shift: Int32


NO_SCALES = Scales(None, len(SCALE_TYPES), 0, 0, 0, 0, 0, 0)


class Blocks(NamedTuple):
    """One matrix's scales, as `[..., blocks along M or N, blocks along K]`."""

    view: View
    extent: int  # of a block, along M or N. Where one scale serves them all, it is repeated with stride 0.
    depth: int  # along K, or -1
    uniform: bool = False  # along M or N

    def needs(self, runs: Sequence[int] = ()) -> ScaleBlock:
        """What a kernel must take. B's tiles are counted from the columns in `runs`, and A has none."""
        wide = runs and (self.uniform or all(x % SCALED_DEPTH == 0 for x in (self.extent, *runs)))
        return SCALED_DEPTH if wide else 1, min(self.depth, SCALED_DEPTH)

    def broadcast(self, batch: tuple[int, ...]) -> "Blocks":
        return self._replace(view=self.view.broadcast((*batch, *self.view.shape[-2:])))

    def bind(self, planner: Planner, prefix: str) -> Values:
        view = self.view
        if not view.elements:
            return named(NO_SCALES, prefix)
        near = all(abs(stride) < _MAX_STRIDE for stride in view.strides[-2:])
        view = batched(view if near and merges(view) else repack.packed_copy(planner, view))
        shift = _WHOLE if self.depth < 0 else (self.depth // SCALED_DEPTH).bit_length() - 1
        strides = (stride * view.size for stride in view.strides)
        fraction = 31 + (self.extent - 1).bit_length()  # with which the quotient of any position is exact
        dividing = ceil_div(1 << fraction, self.extent), fraction
        return named(Scales._make((view, SCALE_TYPES.index(view.dtype), *strides, *dividing, shift)), prefix)


def blocks_of(call: Call[Any], name: str, block: Sequence[int] | None, k_axis: int) -> Blocks | None:
    """Of the call's array of this name, whose axis -1 or -2 is K."""
    scales = call.arrays.get(f"{name}.scales")
    if block is None or scales is None:
        if scales or block:
            raise ArgumentTypeError(f"unexpected argument '{name}.scales'. Pass {name} as a runtime.Scaled.")
        return None
    values = call.arrays[name]
    check_types(values.dtype, scales.dtype)
    block = block_of(values.shape, scales.shape, block)
    scales = scales.broadcast((*values.shape[:-2], *(1, 1, *scales.shape)[-2:]))
    if k_axis == -2:
        values, scales, block = values.transposed(), scales.transposed(), block[::-1]
    extent, depth = block
    if not takes_depth(depth):
        if depth < values.shape[-1]:
            raise ArgumentError(
                f"{name} has a scale for every {depth} along K. A product takes 128, a greater power of two, or -1 for"
                f" the whole of K.{' Is it turned the wrong way?' * (extent in (-1, SCALED_DEPTH))}"
            )
        depth = -1
    if extent < 0:
        return Blocks(scales.broadcast((*values.shape[:-1], scales.shape[-1])), 1, depth, uniform=True)
    return Blocks(scales, extent, depth)


def bind_scales(planner: Planner, blocks: Sequence[Blocks | None], depth: int) -> Values:
    """Those of A and of B."""
    values: Values = {}
    for prefix, own in zip("ab", blocks, strict=True):
        values |= {} if not own else own.bind(planner, prefix) if depth else named(NO_SCALES, prefix)
    return values
