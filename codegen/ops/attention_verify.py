"""Runs one attention kernel on random data and compares every element with float64."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from runtime import Library, epilogue
from runtime.driver import Device
from runtime.manifest import Kernel
from runtime.ops.attention import Spec, spec_of
from runtime.ops.attention_arguments import window_of

from .check import Check, shape_text


def verify(library: Library, kernel: Kernel, shapes: Sequence[dict[str, int]], device: Device) -> Iterator[Check]:
    spec = spec_of(kernel)
    given: list[tuple[dict[str, int], dict[str, Any]]] = [(shape, {}) for shape in shapes or spec.shapes]
    for shape, options in given or _awkward_cases(spec, device.sms):
        yield _check(library, kernel.name, spec, shape, **options)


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


def _check(library: Library, name: str, spec: Spec, shape: dict[str, int], **options: Any) -> Check:
    import numpy  # these are slow to import, and no other command needs them

    from .. import reference
    from ..device_array import DeviceArray, random_operands

    formula, random = epilogue.parse(spec.score, epilogue.SCORE), numpy.random.default_rng(0)
    batch, heads, group, queries, keys = (shape[key] for key in ("batch", "heads", "group", "queries", "keys"))
    text = " ".join([shape_text(shape), *(f"{key}={x}".replace(" ", "") for key, x in options.items())])
    lengths = options.pop("kv_lengths", None)
    q = DeviceArray(random.standard_normal((batch, heads, queries, spec.head_dim)), spec.dtype)
    k = DeviceArray(random.standard_normal((batch, heads // group, keys, spec.head_dim)), spec.dtype)
    v = DeviceArray(
        random.standard_normal((batch, heads // group, keys, spec.head_dim_v)), spec.dtype, spec.layout["v"]
    )
    extents = dict(zip("bhij", (batch, heads, queries, keys), strict=True))
    operands, values = random_operands(random, formula, spec.operands, lambda kind: [extents[axis] for axis in kind])
    out = DeviceArray.poisoned((batch, heads, queries, spec.head_dim_v), spec.dtype)
    lse = DeviceArray.poisoned((batch, heads, queries), "fp32")
    on_device = None if lengths is None else DeviceArray(numpy.array(lengths), "int32")
    library[name](q, k, v, out=(out, lse), return_lse=True, kv_lengths=on_device, operands=operands, **options)

    window = window_of(options.get("causal", spec.causal), options.get("window"))
    problem = reference.Attention(
        q.values(), k.values(), v.values(), spec.dtype, window, None, formula, values, lengths
    )
    worst, part = problem.worst(out.values(), lse.values())
    if not (out.guards_intact() and lse.guards_intact()):
        return Check(name, text, math.inf, "memory outside the output was written")
    where = f"{part}{list(worst.at)} in tile {worst.at[2] // spec.tile[0]}"
    return Check(name, text, worst.ratio, f"{where}: {worst.got:.7g}, expected {worst.expected:.7g}")
