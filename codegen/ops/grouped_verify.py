"""Runs one grouped or mixture-of-experts kernel on random data and compares every element with float64."""

from collections.abc import Iterator, Sequence

from cutlass_codegen.runtime import Library, epilogue
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.ops.gemm_spec import spec_of

from . import calls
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
    from ..device_array import DeviceArray
    from .trial import Trial

    spec, trial = spec_of(kernel), Trial(calls.grouped_gemm(kernel.spec, shape), shape["k"])
    tokens, experts, draw = shape["tokens"], shape["experts"], trial.random.random
    # Skewed, and with some tokens that have no expert.
    groups = numpy.where(draw(tokens) < 0.05, experts, (experts * draw(tokens) ** 2).astype(int))
    if kernel.op == "grouped_gemm":
        groups.sort()
    indices = groups if kernel.op == "moe_gemm" else numpy.searchsorted(groups, range(experts), side="right")
    trial.arrays["ends"] = DeviceArray(indices, "int32")
    (got,), formula, dtype = (
        trial.run(library[kernel.name]),
        epilogue.parse(spec.epilogue, epilogue.ANY),
        spec.dtype["out"],
    )

    groups[groups == experts] = -1
    x, w, _ = (array.values() for array in trial.arrays.values())
    expected = reference.grouped(x, w.__getitem__, groups, got.shape, formula, trial.operands(), dtype, spec.format)
    worst = reference.worst(got, expected, dtype)
    return trial.verdict(kernel.name, shape_text(shape), worst, f" of expert {groups[worst.at[0]]}")
