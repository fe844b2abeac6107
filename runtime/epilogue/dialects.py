"""The words of the language, and which of them each operation has."""

from typing import NamedTuple

from .tree import GROUPS, MATRIX, SCALARS

# The fewest and the most arguments of each function. These names are reserved, so never add to them.
RESERVED_FUNCTIONS = {
    **dict.fromkeys(("relu", "relu6", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "hardswish"), (1, 1)),
    **dict.fromkeys(("exp", "log", "sqrt", "abs"), (1, 1)),
    "leaky_relu": (1, 2),
    "min": (2, 2),
    "max": (2, 2),
    "clamp": (3, 3),
    "where": (3, 3),
}
# Any other name is a function only where it is called, and where the config has no function of that name.
FUNCTIONS = RESERVED_FUNCTIONS | {
    **dict.fromkeys(("rsqrt", "exp2", "erf", "normal_cdf", "sin", "cos", "softplus"), (1, 1)),
    **dict.fromkeys(("round", "floor", "round_fp16", "round_bf16"), (1, 1)),
}
ROTATIONS = ("rotate_half", "rotate_pairs")
REDUCTIONS = ("sum", "max", "min", "logsumexp")


class Dialect(NamedTuple):
    """The names and indices that one operation's expressions may use."""

    name: str  # of the option and the config key
    terms: tuple[str, ...]  # what the kernel supplies; the first alone is the default expression
    kinds: tuple[str, ...]  # of its operands
    # An operand is also a keyword argument, so it cannot share a name with an option. Never add to a released list.
    reserved: tuple[str, ...]
    indices: str  # for an error
    uses: tuple[tuple[str, ...], ...] = ()  # of all the terms in these sets, a program must use exactly one set
    must_use: str = ""  # the same in words, for an error
    functions: tuple[tuple[str, int], ...] = ()  # a config's own, and the arguments of each

    @property
    def has_programs(self) -> bool:
        """Whether it has statements, computed indices and neighbours. If not, it is one expression."""
        return "indexed" in self.kinds


CALL_OPTIONS = ("out", "stream", "sms", "operands")
EPILOGUE = Dialect(
    name="epilogue",
    terms=("acc", "gate", "up", "m", "n"),
    kinds=(*SCALARS, *MATRIX, "indexed"),
    reserved=(*CALL_OPTIONS, "m", "n", "epilogue", "out_dtype", "precision", "schedule", "splits"),
    indices="{0}[n], {0}[m], {0}[m, n] or {0}[()], or compute an index, as in {0}[pos[m], n % 128]",
    uses=(("acc",), ("gate", "up"), ("acc[2 * n]",), ("acc[2 * n + 1]",), ("acc[2 * n]", "acc[2 * n + 1]")),
    must_use="either 'acc', the product, or both 'gate' and 'up', its two halves, or 'acc[2 * n]' and 'acc[2 * n + 1]'",
)
# Every kind of operand that a product has, and no reserved names: for reading back an epilogue that was accepted.
ANY = EPILOGUE._replace(kinds=(*EPILOGUE.kinds, *GROUPS), reserved=(), indices="{0}[e], {0}[e, n], " + EPILOGUE.indices)
