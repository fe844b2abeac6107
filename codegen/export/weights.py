"""Quantized weights, packed as an exported kernel reads them."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy

from cutlass_codegen.runtime import QuantizedWeight, load_weights
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.dtypes import FLOATS
from cutlass_codegen.runtime.quantized.layout import TERMS

from ..errors import UsageError
from ..ops import OPERATIONS
from ..rehearsal import weight_layout


def packed_files(kernel: Kernel, shape: dict[str, int], path: Path) -> Iterator[tuple[str, bytes]]:
    """For each weight of a file, the bytes of each array that the launcher takes for one."""
    arrays = OPERATIONS[kernel.op].call(kernel.spec, shape).arrays
    if not (argument := next((name for name, x in arrays.items() if x.block), None)):
        raise UsageError(f"--weights: '{kernel.name}' takes no quantized weight.")
    beside = next(iter(arrays.values())).dtype
    wanted = weight_layout(arrays[argument], beside)
    for name, weight in load_weights(path, library="numpy").items():
        if not re.fullmatch(r"\w[\w.-]{0,199}", name):
            raise UsageError(f"--weights: {name!r} cannot be a file's name. Use letters, digits, '_', '.' and '-'.")
        own = weight._layout
        if (own.kind, own.width, own.group_size) != (wanted.kind, wanted.width, wanted.group_size):
            takes = f"{arrays[argument].dtype} in groups of {wanted.group_size}"
            raise UsageError(f"--weights: '{name}' is {weight}, and '{kernel.name}' takes {takes}.")
        if weight.g_idx is not None:
            raise UsageError(f"--weights: '{name}' has a g_idx, and an exported kernel takes its groups in order.")
        weight = weight if own.kind else _with_every_term(weight, beside if beside in FLOATS else "bf16")
        parts = {"": weight._words, "_scales": weight._factors, "_multipliers": weight._multipliers}
        yield from ((f"weights/{name}.{argument}{end}.bin", x.tobytes()) for end, x in parts.items() if x is not None)


def _with_every_term(weight: QuantizedWeight, dtype: str) -> QuantizedWeight:
    terms = {name: x if (x := getattr(weight, name)) is not None else numpy.zeros_like(weight.scales) for name in TERMS}
    return QuantizedWeight.from_codes(
        weight.codes(), bits=weight.bits, group_size=weight.group_size, dtype=dtype, **terms
    )
