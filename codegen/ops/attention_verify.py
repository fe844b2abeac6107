"""Runs one attention kernel on random data and compares every element with float64."""

from collections.abc import Iterator, Sequence
from typing import Any

from cutlass_codegen.runtime import Library, epilogue
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.ops.attention import Spec, spec_of
from cutlass_codegen.runtime.ops.attention_arguments import window_of

from . import calls
from .check import Check, shape_text


def verify(library: Library, kernel: Kernel, shapes: Sequence[dict[str, int]], device: Device) -> Iterator[Check]:
    spec = spec_of(kernel)
    given: list[tuple[dict[str, int], dict[str, Any]]] = [(shape, {}) for shape in shapes or spec.shapes]
    for shape, options in given or _awkward_cases(spec, device.sms):
        yield _check(library, kernel, shape, **options)


def _awkward_cases(spec: Spec, sms: int) -> list[tuple[dict[str, int], dict[str, Any]]]:
    """Tiny; both causal alignments; a window; decoding with ragged lengths; and more tiles than SMs."""
    m, n = spec.tile
    cases: list[tuple[tuple[int, ...], dict[str, Any]]] = [
        ((1, 1, 1, 3, 5), {}),
        ((2, 2, 1, 2 * m + 7, n + 9), {"causal": True}),
        ((1, 6, 3, m + 1, 3 * n + 1), {"causal": "top_left"}),
        ((1, 2, 1, 2 * m, 6 * n + 8), {"causal": False, "window": (n + 3, 17)}),
        ((3, 8, 4, 2, 12 * n), {"kv_lengths": [12 * n - 5, 0, n + 1]}),
        ((1, sms // 2 + 3, 1, m + 8, (spec.stages + 1) * n + 8), {}),
    ]
    return [(dict(zip(("batch", "heads", "group", "queries", "keys"), x, strict=True)), y) for x, y in cases]


def _check(library: Library, kernel: Kernel, shape: dict[str, int], **options: Any) -> Check:
    import numpy  # these are slow to import, and no other command needs them

    from .. import reference
    from ..device_array import DeviceArray
    from .trial import Trial

    spec, trial = spec_of(kernel), Trial(call := calls.attention(kernel.spec, shape))
    text = " ".join([shape_text(shape), *(f"{key}={x}".replace(" ", "") for key, x in options.items())])
    if lengths := options.get("kv_lengths"):
        options["kv_lengths"] = DeviceArray(numpy.array(lengths), "int32")
    trial.outputs.append(DeviceArray.poisoned(call.out.shape[:3], "fp32"))
    got = trial.run(library[kernel.name], return_lse=True, **options)

    q, k, v = (array.values() for array in trial.arrays.values())
    window, formula = (
        window_of(options.get("causal", spec.causal), options.get("window")),
        epilogue.parse(spec.score, epilogue.SCORE),
    )
    worst, part = reference.Attention(q, k, v, spec.dtype, window, None, formula, trial.operands(), lengths).worst(*got)
    return trial.verdict(kernel.name, text, worst, f" of {part}, in tile {worst.at[2] // spec.tile[0]}")
