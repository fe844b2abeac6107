"""Checks a call's dropout. Its chance and its seed go among the operands, since a score may have one of either name."""

import numbers
from collections.abc import Collection
from typing import Annotated, Any, NamedTuple

from ...core.errors import ArgumentError, ArgumentTypeError
from ...planning.arguments import Address, Float32, HostScalar, Int32, pointer_to
from ...planning.call import Operands
from ...planning.operation import Caller
from ...planning.views import View

SEED_BITS = 24  # of each half of a seed, which a float holds exactly
_HALF = 2**SEED_BITS
_LOW, _HIGH, _DRAWN = "seed.low", "seed.high", "seed.drawn"


class Dropout(NamedTuple):
    """As `dropout.cuh` describes them."""

    seed: Annotated[Address, pointer_to("const int64_t")]
    seed_low: Float32
    seed_high: Float32
    drop_threshold: Int32
    drop_gain: Float32


def passed(library: Caller, like: Any, chance: Any, seed: Any, named: dict[str, Any]) -> float | None:
    """Adds the two to the operands, and returns the chance as an option."""
    named |= {name: x for name, x in (("dropout", chance), ("seed", seed)) if x is not None}
    if not isinstance(chance, int | float | numbers.Real) or chance == 0:
        return None
    if isinstance(seed, int | numbers.Integral):
        named[_LOW], named[_HIGH] = halves(seed if isinstance(seed, int) else int(seed))
    elif seed is None and (drawn := library._draw_seed(like)) is not None:
        named[_DRAWN] = drawn
    return float(chance)


def halves(seed: int) -> tuple[int, int]:
    """In arithmetic that torch can trace."""
    return seed % _HALF, (seed // _HALF + seed // _HALF**2) % _HALF


def taken(operands: Operands, used: Collection[str], chance: float | None) -> Dropout | None:
    """Takes them out of the operands again, unless the score has `used` their names."""
    low, high, drawn = (operands.pop(name, None) for name in (_LOW, _HIGH, _DRAWN))
    given, seed = (None if name in used else operands.pop(name, None) for name in ("dropout", "seed"))
    if isinstance(given, View):
        raise ArgumentTypeError("dropout must be a Python number.")
    if given is None or chance is None:
        return None
    if not 0 <= chance <= 1:
        raise ArgumentError(f"dropout is {chance}, and must be from 0 to 1.")
    if "seed" in used:
        raise ArgumentError("the score has an operand named seed, which dropout's would be taken for. Rename it.")
    threshold = round(chance * _HALF)
    rates = threshold, _HALF / (_HALF - threshold) if threshold < _HALF else 0.0
    if isinstance(low, HostScalar) and isinstance(high, HostScalar):
        return Dropout(None, low, high, *rates)
    array = drawn if seed is None else seed
    if not isinstance(array, View) or (array.dtype, array.elements) != ("int64", 1):
        raise ArgumentTypeError("dropout needs seed=: an integer, or an int64 array of one element on the device.")
    return Dropout(array, 0.0, 0.0, *rates)
