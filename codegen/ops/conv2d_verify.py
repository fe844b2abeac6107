"""Runs one convolution kernel on random data and compares every element with float64."""

import math
from collections.abc import Iterator, Sequence

from runtime import Library, epilogue
from runtime.driver import Device
from runtime.manifest import Kernel
from runtime.ops import gemm_spec
from runtime.ops.conv2d import Spec, spec_of
from runtime.ops.conv2d_arguments import Axis

from .check import Check, shape_text

_KEYS = ("batch", "height", "width", "channels", "filters", "size", "stride", "groups")


def axes_of(shape: dict[str, int]) -> list[Axis]:
    half = shape["size"] // 2
    return [Axis(shape[key], shape["size"], shape["stride"], 1, half, half) for key in ("height", "width")]


def verify(library: Library, kernel: Kernel, shapes: Sequence[dict[str, int]], device: Device) -> Iterator[Check]:
    spec = spec_of(kernel)
    for shape in (
        shapes or spec.shapes or (dict(zip(_KEYS, x, strict=True)) for x in _awkward_sizes(kernel, device.sms))
    ):
        yield _check(library, kernel.name, spec, shape)


def _awkward_sizes(kernel: Kernel, sms: int) -> list[tuple[int, ...]]:
    """Tiny; each way of loading; few tiles with a long K; groups; and over two tiles for each SM."""
    if spec_of(kernel).depthwise:
        sizes = [
            (1, 1, 2, 2, 3, 1),
            (2, 9, 11, 13, 5, 2),
            (3, 8, 7, 64, 1, 1),
            (1, 5, 30, 8, 4, 3),
            (sms, 20, 21, 72, 3, 1),
        ]
        return [(n, h, w, c, c, size, stride, c) for n, h, w, c, size, stride in sizes]
    (m, n, _), groups = gemm_spec.spec_of(kernel).tile, 1 if epilogue.parse(spec_of(kernel).epilogue).gated else 3
    images = -(-2 * sms * m // 400)
    return [
        (1, 2, 3, 1, 2, 3, 1, 1),
        (2, 23, 19, 3, n + 2, 7, 2, 1),
        (3, 10, 13, 72, n + 16, 1, 1, 1),
        (1, 7, 9, 640, n + 16, 3, 1, 1),
        (2, 15, 12, 64 * groups, 24 * groups, 2, 2, groups),
        (images, 21, 20, 24, 16, 3, 1, 1),
        (images, 20, 21, 64, 16, 3, 1, 1),
    ]


def _check(library: Library, name: str, spec: Spec, shape: dict[str, int]) -> Check:
    import numpy  # these are slow to import, and no other command needs them

    from .. import reference
    from ..device_array import DeviceArray, random_operands

    formula, random, axes = epilogue.parse(spec.epilogue), numpy.random.default_rng(0), axes_of(shape)
    batch, height, width, channels, filters, size, stride, groups = (shape[key] for key in _KEYS)
    each, result = (size, size, channels // groups), (batch, axes[0].out, axes[1].out, filters // (1 + formula.gated))
    x = DeviceArray(random.standard_normal((batch, height, width, channels)), spec.dtype["a"])
    w = DeviceArray(random.standard_normal((filters, *each)) / math.sqrt(math.prod(each)), spec.dtype["b"])
    extents = {"column": result[3:], "row": result[:3], "element": result}
    operands, values = random_operands(random, formula, spec.operands, extents.__getitem__)
    out = DeviceArray.poisoned(result, spec.dtype["out"])
    library[name](x, w, stride=stride, padding=size // 2, groups=groups, out=out, operands=operands)

    expected = reference.conv2d(x.values(), w.values(), axes, groups, formula, values, spec.dtype["out"], spec.format)
    worst = reference.worst(out.values(), expected, spec.dtype["out"])
    if not out.guards_intact():
        return Check(name, shape_text(shape), math.inf, "memory outside the output was written")
    text = f"{list(worst.at)}: {worst.got:.7g}, expected {worst.expected:.7g}"
    return Check(name, shape_text(shape), worst.ratio, text)
