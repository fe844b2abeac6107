"""Runs one convolution kernel on random data and compares every element with float64."""

import math
from collections.abc import Iterator, Sequence

from cutlass_codegen.runtime import Library, epilogue
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.ops import gemm_spec
from cutlass_codegen.runtime.ops.conv2d import spec_of

from . import calls
from .check import Check, shape_text

_KEYS = ("batch", "height", "width", "channels", "filters", "size", "stride", "groups")


def verify(library: Library, kernel: Kernel, shapes: Sequence[dict[str, int]], device: Device) -> Iterator[Check]:
    spec = spec_of(kernel)
    for shape in (
        shapes or spec.shapes or (dict(zip(_KEYS, x, strict=True)) for x in _awkward_sizes(kernel, device.sms))
    ):
        yield _check(library, kernel, shape)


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


def _check(library: Library, kernel: Kernel, shape: dict[str, int]) -> Check:
    from .. import reference  # these are slow to import, and no other command needs them
    from .trial import Trial

    spec, call = spec_of(kernel), calls.conv2d(kernel.spec, shape)
    trial = Trial(call, math.prod(call.arrays["w"].shape[1:]))
    (got,), formula, dtype = trial.run(library[kernel.name]), epilogue.parse(spec.epilogue), spec.dtype["out"]
    x, w = (array.values() for array in trial.arrays.values())
    expected = reference.conv2d(
        x, w, calls.axes_of(shape), shape["groups"], formula, trial.operands(), dtype, spec.format
    )
    return trial.verdict(kernel.name, shape_text(shape), reference.worst(got, expected, dtype))
