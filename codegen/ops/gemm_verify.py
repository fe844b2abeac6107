"""Runs one GEMM kernel on random data and compares every element with float64."""

import math
from collections.abc import Iterator, Sequence

from runtime import Library, epilogue
from runtime.driver import Device
from runtime.manifest import Kernel
from runtime.ops.gemm_spec import Spec, spec_of

from .calls import gemm_extents
from .check import Check


def operand_shape(kind: str, batch: tuple[int, ...], m: int, n: int) -> tuple[int, ...]:
    return gemm_extents(batch, m, n).get(kind, (1,))


def shape_text(shape: dict[str, int]) -> str:
    return f"{shape['m']}x{shape['n']}x{shape['k']}" + f"x{shape['batch']}" * (shape["batch"] > 1)


def verify(library: Library, kernel: Kernel, shapes: Sequence[dict[str, int]], device: Device) -> Iterator[Check]:
    spec = spec_of(kernel)
    for shape in shapes or spec.shapes or _awkward_shapes(spec, device.sms):
        yield _check(library, kernel.name, spec, shape)


def _awkward_shapes(spec: Spec, sms: int) -> list[dict[str, int]]:
    """Tiny; unaligned; batched; few tiles with a long K; and over two tiles for each SM, with ragged edges."""
    (m, n, k), side = spec.tile, math.isqrt(2 * sms) + 1
    sizes = [(3, 10, 7, 1), (m + 1, 2 * n + 2, 3 * k + 1, 1), (m + 8, n + 16, k + 8, 3), (m + 8, n + 16, 8200, 1)]
    sizes.append((side * m - 24, side * n - 16, (spec.stages + 1) * k + 8, 1))
    return [dict(zip(("m", "n", "k", "batch"), size, strict=True)) for size in sizes]


def _check(library: Library, name: str, spec: Spec, shape: dict[str, int]) -> Check:
    import numpy  # these are slow to import, and no other command needs them

    from .. import reference
    from ..device_array import DeviceArray, random_factors, random_operands

    formula, random = epilogue.parse(spec.epilogue), numpy.random.default_rng(0)
    batch = (shape["batch"],) * (shape["batch"] > 1)
    m, columns, k = shape["m"], shape["n"], shape["k"]
    n, tile_n = (extent // (1 + formula.gated) for extent in (columns, spec.tile[1]))
    a, b = random_factors(random, (*batch, m, k), (*batch, k, columns), spec.format, spec.layout)
    operands, values = random_operands(random, formula, spec.operands, lambda kind: operand_shape(kind, batch, m, n))
    out = DeviceArray.poisoned((*batch, m, n), spec.dtype["out"])
    library[name](a, b, out=out, operands=operands)

    expected = reference.gemm(a.values(), b.values(), formula, values, spec.dtype["out"], spec.format)
    worst = reference.worst(out.values(), expected, spec.dtype["out"])
    if not out.guards_intact():
        return Check(name, shape_text(shape), math.inf, "memory outside the output was written")
    tile = worst.at[-2] // spec.tile[0], worst.at[-1] // tile_n
    text = f"{list(worst.at)} in tile {list(tile)}: {worst.got:.7g}, expected {worst.expected:.7g}"
    return Check(name, shape_text(shape), worst.ratio, text)
