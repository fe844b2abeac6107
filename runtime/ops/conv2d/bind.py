"""The arguments of a convolution's kernels, and how they are worked out."""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from ...core.errors import ArgumentError
from ...core.manifest import Kernel
from ...epilogue import MAIN
from ...helpers import pad_channels, repack
from ...integers import ceil_div, minimum, round_up
from ...planning.arguments import Elements, HostScalar, Int32, Int64, Mapped, Named, OutputElements, Values, named
from ...planning.call import Operands
from ...planning.planner import Outcome, Planner
from ...planning.select import Selection
from ...planning.views import ALIGNMENT, SCRATCH, View, dense_strides, merged_stride
from ...product import bind as product
from ...product import ports
from ...product.choose import b_parts
from ...product.cost import copy_us
from ...product.outputs import Outputs
from ...product.reductions import Reductions
from ...product.schedule import Schedule, Tiles, Tiling, data_parallel
from ...product.spec import strip_of
from ...tracing import folded, where
from ..pack_filter.packing import Packing, by_taps
from .choose import STAGE_BYTES, WIDE, Chosen, Gemm, Loader, filters_fit, is_turned, loadable, pointwise_filters
from .infer import AXIS_NAMES, Axis, Checked
from .patch import VECTOR, Images, PatchTiling, patch_tiling

_DEPTHWISE_PIXELS, _DEPTHWISE_CHANNELS = 4, 8  # of one thread
DEPTHWISE_TILE_PIXELS = 64  # of a kernel that works in strips
_STRIP_BLOCKS = 4  # of that kernel, for each SM


class Image(NamedTuple):
    """The steps are in elements."""

    image: Elements
    channels: Int32  # of a group
    image_step: Int64
    group_step: Int64


class ImageAxis(NamedTuple):
    """The depth, the height or the width."""

    size: Annotated[Int32, Named("{}")]
    out: Int32
    taps: Int32
    stride: Int32
    dilation: Int32
    padding: Int32
    step: Int64


class Loading(NamedTuple):
    loader: Int32


class StageStep(NamedTuple):
    """How far one stage moves along a filter."""

    stage_row: Int32
    stage_column: Int32
    stage_channel: Int32


class StagePlane(NamedTuple):
    """More of a `StageStep`, in a volume."""

    stage_plane: Int32


class Lines(NamedTuple):
    """A transposed convolution's kernels can leave a gap of some pixels after each line of their outputs."""

    line_width: Int32
    line_gap: Int32


class DepthwiseFilter(NamedTuple):
    filter: Elements
    filter_stride: Int64


class StridedFilter(NamedTuple):
    filter: Elements
    filter_step: Int64
    filter_row_step: Int64
    filter_column_step: Int64
    filter_channel_step: Int64


class DirectOutput(NamedTuple):
    d_data: OutputElements
    d_stride: Int64
    lines: Int32  # the rows of all the images
    n: Int32
    d_aligned: Int32


def bind(planner: Planner, chosen: Chosen) -> Outcome:
    """From here on the pixels are one axis, and each group is a batch."""
    checked, selection, gemm = chosen
    ports.allow_in_place(planner, checked.formula, checked.operands, checked.outputs)
    groups, operands = checked.groups if gemm else 1, dict(checked.operands)
    for name, kind in checked.formula.plain_arrays:
        if isinstance(view := operands[name], View):
            operands[name] = ports.by_groups(repack.as_rows(planner, view, contiguous=kind == "element"), groups)
    if gemm:
        return _bind_gemm(planner, checked, gemm, selection, operands)
    if tiling := patch_tiling(selection.kernel):
        return _bind_patch(planner, checked, tiling, selection, operands)
    return _bind_depthwise(planner, checked, selection.kernel, operands)


def _bind_gemm(planner: Planner, checked: Checked, gemm: Gemm, selection: Selection, operands: Operands) -> Outcome:
    outputs, lines = _by_lines(checked.outputs) if "transpose" in checked.op else (checked.outputs, {})
    turned = checked.turned if is_turned(selection.kernel) else None
    if gemm.loader is None:
        a, halves = ports.by_groups(repack.as_rows(planner, checked.x), 1), pointwise_filters(checked)
        halves = (turned.matrices,) if turned else tuple(x.unsqueezed(0).broadcast((1, *x.shape)) for x in halves)
        arrays = product.Product(a, halves, outputs, checked.formula, operands)
        return product.launch(planner, arrays, gemm.problem, selection, checked.asked, lines)
    x = filled(planner, checked.x, gemm.image, checked.groups)
    b, lines = (turned.matrices, lines | turned.values()) if turned else (_filters(planner, checked), lines)
    own = image_values(checked.axes, x, checked.groups) | named(Loading(int(gemm.loader)))
    if gemm.loader is Loader.TILED:
        x = ports.by_groups(repack.as_rows(planner, x), checked.groups)
    else:
        own |= named(product.MappedMatrix(Mapped(x, walk=gemm.walk) if gemm.walk else None, None, 0), "a")
        own |= named(product.StridedMatrix.of(x), "a")
    arrays = product.Product(x, b_parts(b, checked.formula), outputs, checked.formula, operands, checked.groups)
    return product.launch(planner, arrays, gemm.problem, selection, checked.asked, own | lines)


def _by_lines(outputs: Outputs) -> tuple[Outputs, Values]:
    """Closes the gaps in the views, if they all have the same ones. Otherwise they are copied as usual."""
    (*pixels, width, _), closed, gaps = outputs.shape, {}, []
    for name, view in outputs.views.items():
        step, pitch = view.strides[-2], merged_stride(pixels, view.strides[:-2])
        if not (pitch and 0 < step * width < pitch and pitch % step == 0 and view.strides[-1] == 1):
            return outputs, named(Lines(1, 0))
        closed[name] = view.reshaped(view.shape, (*(step * x for x in dense_strides(view.shape[:-1])), 1))
        gaps.append(pitch // step - width)
    if any(gap != gaps[0] for gap in gaps) or math.prod(pixels) * (width + gaps[0]) >= 2**31:
        return outputs, named(Lines(1, 0))
    return outputs._replace(views=closed), named(Lines(width, gaps[0]))


def _bind_patch(
    planner: Planner, checked: Checked, tiling: PatchTiling, selection: Selection, operands: Operands
) -> Outcome:
    kernel, (places, deep) = selection.kernel, tiling.tiles(Images(*checked.outputs.shape))
    if places * deep >= 2**31:
        raise ArgumentError("the output is too large for a patch kernel. Split the batch.")
    x = filled(planner, checked.x, loadable(checked.x, 1, round_up(checked.x.shape[3], VECTOR)), 1)
    targets = ports.Targets(planner, checked.formula, checked.outputs)
    most = planner.device.places(planner.sms, kernel.launch.resident or 1)
    blocks = minimum(places * deep, where(most < deep, most, most // deep * deep))  # so that each keeps its filters
    filters = named(StridedFilter(checked.w, *checked.w.strides))
    planner.launch(
        kernel,
        blocks,
        image_values(checked.axes, x, 1),
        filters,
        _pointwise(planner, checked, targets, operands),
    )
    targets.copy_out()
    return Outcome(kernel, blocks, selection.us, sizes=selection.sizes)


def _bind_depthwise(planner: Planner, checked: Checked, kernel: Kernel, operands: Operands) -> Outcome:
    packing, lines = Packing.like(checked.w), math.prod(checked.outputs.shape[:2])
    vectors = ceil_div(packing.outputs, _DEPTHWISE_CHANNELS)
    if (threads := lines * ceil_div(checked.axes[-1].out, _DEPTHWISE_PIXELS) * vectors) >= 2**31:
        raise ArgumentError("the output is too large for a depthwise kernel. Split the batch.")
    x = filled(planner, checked.x, loadable(checked.x, 1, vectors * _DEPTHWISE_CHANNELS), 1)
    taps = by_taps(checked.w)
    if checked.flat:
        taps = packing.taps(checked.flat.narrowed(0, packing.filter_elements, 1))
    elif packing.outputs % 8 or not taps.aligned(ALIGNMENT) or merged_stride(taps.shape[:2], taps.strides[:2]) is None:
        planner.repacks.append(taps.name)
        source, taps = taps, packing.taps(planner.scratch(taps.name, (packing.tap_elements,), (1,), taps.dtype))
        pad_channels.copy(planner, source, taps)

    values = image_values(checked.axes, x, 1) | named(
        DepthwiseFilter(taps, merged_stride(taps.shape[:2], taps.strides[:2]) or 0)
    )
    targets = ports.Targets(planner, checked.formula, checked.outputs)
    if "strip" in kernel.spec:
        _launch_strips(planner, checked, kernel, targets, operands, values)
    else:
        values |= _pointwise(planner, checked, targets, operands)
        planner.launch(kernel, planner.looping_blocks(ceil_div(threads, kernel.launch.block)), values)
    targets.copy_out()
    moved = x.elements * x.size + checked.outputs.elements * checked.types.out_bytes
    return Outcome(kernel, planner.sms, copy_us(moved // 2, planner.device))


def _pointwise(planner: Planner, checked: Checked, targets: ports.Targets, operands: Operands) -> Values:
    """The output and the operands, as `direct.cuh` takes them."""
    out, shape = targets.matrices[MAIN], checked.outputs.shape
    values = named(DirectOutput(out, out.strides[1], math.prod(shape[:2]), shape[3], out.aligned(ALIGNMENT)))
    for name, kind in checked.formula.operands:
        if isinstance(operand := operands[name], HostScalar) or kind == "device_scalar":
            values |= ports.operand(planner, name, kind, operand)
        else:
            values |= named(ports.OperandData(operand), name)
            values |= named(ports.OperandStride(operand.strides[2 if kind == "column" else 1]), name)
    return values


def _launch_strips(
    planner: Planner, checked: Checked, kernel: Kernel, targets: ports.Targets, operands: Operands, values: Values
) -> None:
    """The depthwise kernel whose epilogue is a product's. Its tiles go along the channels, as the image does."""
    (*pixels, n), columns = checked.outputs.shape, strip_of(kernel).columns
    m, tiling = math.prod(pixels), Tiling((DEPTHWISE_TILE_PIXELS, columns, 1), (4, 1), (1, 1), 1, False, 1, "along_n")
    tiles = Tiles(ceil_div(m, DEPTHWISE_TILE_PIXELS), ceil_div(n, columns), 1, 1)
    schedule = _row_by_row(tiles, tiling, planner.sms * (_STRIP_BLOCKS if planner.sms == planner.device.sms else 1))
    reductions = Reductions(planner, checked.formula, targets)
    planner.launch(
        kernel,
        schedule.workers,
        values | targets.values() | reductions.values(kernel, (1, m, n), (schedule, tiling)),
        ports.operands_of(planner, checked.formula, operands, checked.outputs),
        named(product.Sizes(m, n, 0)),
        named(product.Raster(*schedule[1:6])),
    )
    reductions.finish()


@folded
def _row_by_row(tiles: Tiles, tiling: Tiling, blocks: int) -> Schedule:
    """With a multiple of the tiles along a row for its blocks, each keeps to the same channels."""
    return data_parallel(tiles, tiling, blocks // tiles.n * tiles.n or blocks)._replace(band=tiles.n)


def filled(planner: Planner, x: View, image: View, groups: int) -> View:
    """Copies `x` to the result of `loadable`, if that is scratch."""
    if image.slot != SCRATCH:
        return image
    planner.repacks.append(x.name)
    image = planner.allocate(image)
    if image.shape[-1] == x.shape[-1] >= WIDE:
        repack.copy(planner, x, image)
    else:
        have, shape = x.shape[-1] // groups, (*x.shape[:-1], groups, image.shape[-1] // groups)
        source = x.reshaped((*shape[:-1], have), (*x.strides[:-1], have * x.strides[-1], x.strides[-1]))
        pad_channels.copy(planner, source, image.reshaped(shape, dense_strides(shape)))
    return image


def _filters(planner: Planner, checked: Checked) -> View:
    """B, as `[group, filter, element]`."""
    w, packing = checked.w, Packing.like(checked.w)
    if not filters_fit(checked):
        planner.repacks.append(w.name)
        target = packing.filters(planner.scratch(w.name, (packing.filter_elements,), (1,), w.dtype), padded=True)
        copy_filters(planner, w, target)
        w = target
    shape = (checked.groups, packing.outputs // checked.groups, packing.depth)
    return w.reshaped(shape, (shape[1] * w.strides[0], w.strides[0], 1)).broadcast(shape)


def copy_filters(planner: Planner, source: View, target: View) -> None:
    """The target's channels may be padded."""
    (repack if source.shape[-1] == target.shape[-1] >= WIDE else pad_channels).copy(planner, source, target)


def image_values(axes: Sequence[Axis], x: View, groups: int) -> Values:
    channels, image = x.shape[-1] // groups, x if x.elements else None
    if not image:  # nothing is read, but a gather still divides by the channels and aligns its addresses
        channels, x = channels or ALIGNMENT, x._replace(strides=(0,) * len(x.shape))
    values = named(Image(image, channels, x.strides[0], channels))
    for name, axis, step in zip(AXIS_NAMES[-len(axes) :], axes, x.strides[1:-1], strict=True):
        values |= named(ImageAxis(axis.size, axis.out, axis.taps, axis.stride, axis.dilation, axis.padding, step), name)
    stage, (*depth, height, width) = STAGE_BYTES // x.size, axes
    rows = stage // channels // width.taps
    if depth:
        values, rows = values | named(StagePlane(rows // height.taps)), rows % height.taps
    return values | named(StageStep(rows, stage // channels % width.taps, stage % channels))
