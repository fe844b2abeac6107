"""Runs one grouped or mixture-of-experts kernel on random data and compares every element with float64."""

import math
from collections.abc import Iterator, Sequence

from runtime import Library, epilogue
from runtime.driver import Device
from runtime.manifest import Kernel
from runtime.ops.gemm_spec import spec_of

from .calls import grouped_extents
from .check import Check, shape_text

_KEYS = ("tokens", "experts", "k", "n")


def verify(library: Library, kernel: Kernel, shapes: Sequence[dict[str, int]], device: Device) -> Iterator[Check]:
    """Tiny; unaligned; mostly empty experts; a few long groups; few tiles with a long K; and more tiles than SMs."""
    spec = spec_of(kernel)
    m, n, k = spec.tile
    sizes = [(3, 2, 7, 10), (2 * m + 1, 3, 3 * k + 1, 2 * n + 2), (40, 300, k, 32), (23 * m, 3, k + 16, n + 32)]
    sizes += [(m + 9, 2, 2048, n + 16), (20, 3, 8192, 48)]
    sizes.append((12 * device.sms, device.sms, (spec.stages + 1) * k, 2 * n + 32))
    for shape in shapes or spec.shapes or (dict(zip(_KEYS, size, strict=True)) for size in sizes):
        yield _check(library, kernel, shape)


def _check(library: Library, kernel: Kernel, shape: dict[str, int]) -> Check:
    import numpy  # these are slow to import, and no other command needs them

    from .. import reference
    from ..device_array import DeviceArray, random_factors, random_operands

    spec, random = spec_of(kernel), numpy.random.default_rng(0)
    formula, (tokens, experts, k, columns) = epilogue.parse(spec.epilogue, epilogue.ANY), (shape[key] for key in _KEYS)
    n = columns // (1 + formula.gated)
    x, w = random_factors(random, (tokens, k), (experts, k, columns), spec.format, spec.layout)
    # Skewed, and with some tokens that have no expert.
    groups = numpy.where(random.random(tokens) < 0.05, experts, (experts * random.random(tokens) ** 2).astype(int))
    if kernel.op == "grouped_gemm":
        groups.sort()
    indices = groups if kernel.op == "moe_gemm" else numpy.searchsorted(groups, range(experts), side="right")
    operands, values = random_operands(random, formula, spec.operands, grouped_extents(tokens, experts, n).__getitem__)
    out, dtype = DeviceArray.poisoned((tokens, n), spec.dtype["out"]), spec.dtype["out"]
    library[kernel.name](x, w, DeviceArray(indices, "int32"), out=out, operands=operands)

    groups[groups == experts] = -1
    weights = w.values().__getitem__
    expected = reference.grouped(x.values(), weights, groups, (tokens, n), formula, values, dtype, spec.format)
    worst = reference.worst(out.values(), expected, dtype)
    if not out.guards_intact():
        return Check(kernel.name, shape_text(shape), math.inf, "memory outside the output was written")
    text = f"{list(worst.at)} of expert {groups[worst.at[0]]}: {worst.got:.7g}, expected {worst.expected:.7g}"
    return Check(kernel.name, shape_text(shape), worst.ratio, text)
