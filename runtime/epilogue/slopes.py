"""What each operation of the language passes back to its arguments. At a kink, each does as torch does."""

import functools
from typing import NamedTuple

from .dialects import Dialect
from .statements import read
from .tree import COMPARISONS, Node

GRADIENT, RESULT, ARGUMENTS = "g", "result", ("x", "y", "z")


class Slope(NamedTuple):
    """Over the result's gradient, the result and the arguments."""

    value: Node
    guard: Node | None = None  # where this is 0, nothing is passed back, not even NaN


_NORMAL_DENSITY = "0.3989422804 * exp2(-0.7213475204 * {x} * {x})"
GELU_SLOPE = "normal_cdf({x}) + {x} * " + _NORMAL_DENSITY
_GELU_SIGMOID = "sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))"
_HALF_AT_A_TIE = "where(x == y, 0.5 * g, g)"
# One for each argument, as "value" or "value if guard". An argument that has none gets no gradient.
_SLOPES = {
    **dict.fromkeys((*COMPARISONS, "//", "%", "round", "floor"), ()),
    "+": ("g", "g"),
    "-": ("g", "-g"),
    "*": ("g * y", "g * x"),
    "/": ("g / y", "-g * (x / y / y)"),
    "**": ("g * y * x ** (y - 1) if y != 0", "g * result * log(x) if where(x == 0, y < 0, 1)"),
    "neg": ("-g",),
    **dict.fromkeys(("round_fp16", "round_bf16"), ("g",)),
    "relu": ("g if result != 0",),
    "relu6": ("g if (x > 0) * (x < 6)",),
    "leaky_relu": ("where(x > 0, g, g * y)", "g * x if x <= 0"),
    "gelu": (f"g * ({GELU_SLOPE.format(x='x')})",),
    "gelu_tanh": (f"g * {_GELU_SIGMOID} * (1 + x * (1 - {_GELU_SIGMOID}) * (1.5957691216 + 0.2140644488 * x * x))",),
    "silu": ("g * sigmoid(x) * (1 + x * (1 - sigmoid(x)))",),
    "sigmoid": ("g * result * (1 - result)",),
    "tanh": ("g * (1 - result * result)",),
    "hardswish": ("where(x < 3, g * (x / 3 + 0.5), g) if x > -3",),
    "softplus": ("g * sigmoid(x)",),
    "exp": ("g * result",),
    "exp2": ("g * result * 0.6931471806",),
    "log": ("g / x",),
    "sqrt": ("0.5 * g / result",),
    "rsqrt": ("-0.5 * g * result * result * result",),
    "erf": ("g * 1.1283791671 * exp(-x * x)",),
    "normal_cdf": (f"g * {_NORMAL_DENSITY.format(x='x')}",),
    "sin": ("g * cos(x)",),
    "cos": ("-g * sin(x)",),
    "abs": ("g * ((x > 0) - (x < 0))",),
    "min": (f"{_HALF_AT_A_TIE} if x <= y", f"{_HALF_AT_A_TIE} if y <= x"),
    "max": (f"{_HALF_AT_A_TIE} if x >= y", f"{_HALF_AT_A_TIE} if y >= x"),
    "clamp": ("g if (x >= y) * (x <= z)", "g if (x < y) * (y < z)", "g if max(x > z, z < y)"),
    "where": ("", "g if x", "g if x == 0"),
}
_DIALECT = Dialect("slope", (GRADIENT, RESULT, *ARGUMENTS), (), (), "")


@functools.cache
def slopes_of(op: str) -> tuple[Slope | None, ...]:
    return tuple(
        Slope(*(read(part, _DIALECT)[0].value for part in text.split(" if "))) if text else None for text in _SLOPES[op]
    )
