"""The plain values that a call takes besides its arrays."""

import math
import numbers
from typing import Any


def is_whole(value: Any, least: int, most: float = math.inf) -> bool:
    """NumPy's integers count, and bools do not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and least <= int(value) <= most


def frozen(option: object) -> object:
    """Options are part of a plan's key, so lists become tuples."""
    return tuple(map(frozen, option)) if isinstance(option, list | tuple) else option
