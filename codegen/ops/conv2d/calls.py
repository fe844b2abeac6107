"""The calls on which a convolution's kernel is checked and timed."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cutlass_codegen.runtime.integers import ceil_div, round_up
from cutlass_codegen.runtime.ops.conv2d.infer import AXIS_NAMES, Axis

from ...checks.calls import Call, Case, shape_text
from ...checks.inputs import Inputs
from ...product import calls as product

KEYS = ("batch", "height", "width", "channels", "filters", "size", "stride", "groups")

Extents = int | Sequence[int]  # one for all the axes, or one for each


def each(extents: Extents, axes: int = 2) -> tuple[int, ...]:
    return (extents,) * axes if isinstance(extents, int) else tuple(extents)


def image_in(shape: dict[str, Any]) -> tuple[int, ...]:
    return tuple(shape[key] for key in AXIS_NAMES if shape.get(key) is not None)


def axes_of(
    image: Sequence[int], size: Extents, stride: int, padding: Extents | None = None, dilation: int = 1
) -> list[Axis]:
    """By default, the image is padded by half the filter."""
    sizes = each(size, len(image))
    margins = [taps // 2 * dilation for taps in sizes] if padding is None else each(padding, len(image))
    return [Axis(x, taps, stride, dilation, by, by) for x, taps, by in zip(image, sizes, margins, strict=True)]


def call(spec: dict[str, Any], shape: dict[str, Any]) -> Call:
    batch, _, _, channels, filters, size, stride, groups = (shape[key] for key in KEYS)
    dilation, image = spec.get("patch", {}).get("dilation", 1), image_in(shape)
    axes = axes_of(image, size, stride, shape.get("padding"), dilation)
    pixels, padding = (batch, *(axis.out for axis in axes)), tuple(axis.padding for axis in axes)
    out, taps = (*pixels, filters // product.formula_of(spec).sums), (*(axis.taps for axis in axes), channels // groups)
    # A kernel's layouts are those of its product, and not of these arrays.
    x, w = product.inputs(spec | {"layout": {}}, (batch, *image, channels), (filters, *taps), math.prod(taps))
    extents = {"column": out[-1:], "row": pixels, "element": out}
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return product.call(spec, {"x": x, "w": w}, out, extents, **geometry)


def awkward_cases(spec: dict[str, Any], sms: int) -> Iterator[Case]:
    return (Case(shape_text(shape), call(spec, shape)) for shape in awkward_shapes(spec, sms))


def awkward_shapes(spec: dict[str, Any], sms: int) -> Iterator[dict[str, Any]]:
    kinds = {"patch": _patch_sizes, "depthwise": _depthwise_sizes, "pointwise": _pointwise_sizes}
    kind = next((sizes for key, sizes in kinds.items() if spec.get(key)), _awkward_sizes)
    for sizes in kind(spec, sms):
        shape = dict(zip(KEYS, sizes, strict=True))
        shape["filters"] = product.whole_columns(spec, shape["filters"])
        if spec["depthwise"]:
            shape["channels"] = shape["groups"] = shape["filters"]
        yield shape


def peer(inputs: Inputs) -> Callable[[], Any]:
    import torch

    x, w = (array.movedim(-1, 1) for array in inputs.arrays)
    name = f"conv{'_transpose' * ('output_padding' in inputs.call.options)}{x.ndim - 2}d"
    return functools.partial(getattr(torch.nn.functional, name), x, w, **inputs.call.options)


def _patch_sizes(spec: dict[str, Any], sms: int) -> list[tuple[Any, ...]]:
    """Tiny; ragged along each axis; whole vectors of channels; and several tiles for each block."""
    patch, lines = spec["patch"], spec["tile"][0] // 16
    size = patch["size"][0] if len({*patch["size"]}) == 1 else tuple(patch["size"])
    many = ceil_div(2 * spec["tile"][1], patch["filters"]) + 1
    outputs = [(1, 1, 2, 2), (2, lines + 1, 19, many), (3, 2 * lines, 16, 8 * many), (1, 3, 50, 3), (4 * sms, 9, 17, 3)]
    stride, channels, filters = patch["stride"], patch["channels"], patch["filters"]
    return [(n, h * stride, w * stride, g * channels, g * filters, size, stride, g) for n, h, w, g in outputs]


def _depthwise_sizes(spec: dict[str, Any], sms: int) -> list[tuple[Any, ...]]:
    sizes = [
        (1, 1, 2, 2, 3, 1),
        (2, 9, 11, 13, 5, 2),
        (3, 8, 7, 64, 1, 1),
        (1, 5, 30, 8, 4, 3),
        (sms, 20, 21, 72, 3, 1),
    ]
    return [(n, h, w, c, c, size, stride, c) for n, h, w, c, size, stride in sizes]


def _pointwise_sizes(spec: dict[str, Any], sms: int) -> list[tuple[Any, ...]]:
    """Tiny; unaligned; ragged; few tiles with a long K; and over two tiles for each SM."""
    m, n, k = spec["tile"]
    sizes = [(1, 1, 3, 7, 10), (1, 3, m // 3 + 1, 3 * k + 1, 2 * n + 2), (3, 10, 13, k + 8, n + 16)]
    sizes += [(1, 7, 9, 8200, n + 16), (ceil_div(2 * sms * m, 400), 21, 20, 72, 16)]
    return [(*x, 1, 1, 1) for x in sizes]


def _awkward_sizes(spec: dict[str, Any], sms: int) -> list[tuple[Any, ...]]:
    """Tiny; each way of loading; few tiles with a long K; groups; and over two tiles for each SM."""
    (m, n, _), formula = spec["tile"], product.formula_of(spec)
    groups, filters = 1 if formula.b_parts > 1 else 3, round_up(24, formula.span * formula.sums)
    images = ceil_div(2 * sms * m, 400)
    return [
        (1, 2, 3, 1, 2, 3, 1, 1),
        (2, 23, 19, 3, n + 2, 7, 2, 1),
        (3, 10, 13, 72, n + 16, 1, 1, 1),
        (1, 7, 9, 640, n + 16, 3, 1, 1),
        (2, 15, 12, 64 * groups, filters * groups, 2, 2, groups),
        (images, 21, 20, 24, 16, 3, 1, 1),
        (images, 20, 21, 64, 16, 3, 1, 1),
    ]
