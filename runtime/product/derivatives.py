"""The derivative of a product's epilogue: the one that a kernel was emitted with, or else one made for the call."""

import functools
from collections.abc import Iterable

from ..core import manifest
from ..core.manifest import Kernel
from ..epilogue import MAIN
from ..epilogue.derivative import SUMS, Derivative, derive
from .spec import Types, types_of

KEY = "derivative"  # of a spec
STEP_DTYPE = "bf16"  # of the empty A and B of every step
IDENTITY = "acc + (m == n)"


def dtypes_of(types: Types) -> dict[str, str]:
    """As `derive` takes them. The sums' gradient is multiplied as A is."""
    return {MAIN: types.out, SUMS: types.format.a.dtype, **dict(types.operands), **dict(types.outputs)}


@functools.lru_cache(maxsize=1024)
def made_for(types: Types, wanted: frozenset[str], given: frozenset[str] | None = None) -> Derivative:
    return derive(types.formula, dtypes_of(types), wanted, given)


def emitted_for(types: Types, kernels: Iterable[Kernel]) -> Derivative | None:
    """It has every gradient, and reads that of every output."""
    found = next((x for x in kernels if KEY in x.spec and types_of(x).serves(types)), None)
    return manifest.decode(Derivative, found.spec[KEY], f"the manifest's kernel '{found.name}'") if found else None
