"""Runs one GEMM kernel on random data and compares every element with float64."""

import math
from collections.abc import Iterator, Sequence

from cutlass_codegen.runtime import Library, epilogue
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.ops.gemm_spec import Spec, spec_of

from . import calls
from .check import Check


def shape_text(shape: dict[str, int]) -> str:
    return f"{shape['m']}x{shape['n']}x{shape['k']}" + f"x{shape['batch']}" * (shape["batch"] > 1)


def verify(library: Library, kernel: Kernel, shapes: Sequence[dict[str, int]], device: Device) -> Iterator[Check]:
    spec = spec_of(kernel)
    for shape in shapes or spec.shapes or _awkward_shapes(spec, device.sms):
        yield _check(library, kernel, shape)


def _awkward_shapes(spec: Spec, sms: int) -> list[dict[str, int]]:
    """Tiny; unaligned; batched; few tiles with a long K; and over two tiles for each SM, with ragged edges."""
    (m, n, k), side = spec.tile, math.isqrt(2 * sms) + 1
    sizes = [(3, 10, 7, 1), (m + 1, 2 * n + 2, 3 * k + 1, 1), (m + 8, n + 16, k + 8, 3), (m + 8, n + 16, 8200, 1)]
    sizes.append((side * m - 24, side * n - 16, (spec.stages + 1) * k + 8, 1))
    return [dict(zip(("m", "n", "k", "batch"), size, strict=True)) for size in sizes]


def _check(library: Library, kernel: Kernel, shape: dict[str, int]) -> Check:
    from .. import reference  # these are slow to import, and no other command needs them
    from .trial import Trial

    spec, trial = spec_of(kernel), Trial(calls.gemm(kernel.spec, shape), shape["k"])
    (got,), formula, dtype = trial.run(library[kernel.name]), epilogue.parse(spec.epilogue), spec.dtype["out"]
    a, b = (x.values() for x in trial.arrays.values())
    worst = reference.worst(got, reference.gemm(a, b, formula, trial.operands(), dtype, spec.format), dtype)
    tile = [worst.at[-2] // spec.tile[0], worst.at[-1] * (1 + formula.gated) // spec.tile[1]]
    return trial.verdict(kernel.name, shape_text(shape), worst, f" in tile {tile}")
