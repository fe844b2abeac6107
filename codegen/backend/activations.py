"""Puts together again what torch has taken apart, where we have a quicker function for it."""

import functools
import re

from cutlass_codegen.runtime.epilogue.slopes import GELU_SLOPE

# The last statement sets the result.
_ACTIVATIONS = {
    "gelu": r"(v\d+) = (?P<x>\w+) \* 0\.5; (v\d+) = (?P=x) \* 0\.70710678\d+; (v\d+) = erf\(\3\); (v\d+) = \4 \+ 1;"
    r" (?P<y>v\d+) = \1 \* \5\b",
    "silu": r"(v\d+) = -(?P<x>\w+); (v\d+) = exp\(\1\); (v\d+) = \3 \+ 1; (?P<y>v\d+) = (?P=x) / \4\b",
}
# It is of an array that the forward pass has kept, so it is one expression.
_GELU_SLOPE = (
    r"\(\(\(erf\(\((?P<x>\w+\[m, n\]) \* 0\.70710678\d+\)\)\) \+ 1\) \* 0\.5\) \+"
    r" \((?P=x) \* \(\(exp\(\(\((?P=x) \* (?P=x)\) \* \(-0\.5\)\)\)\) \* 0\.39894228\d+\)\)"
)


def with_activations(program: str) -> str:
    def joined(name: str, found: re.Match[str]) -> str:
        parts, rest = {*found.groups()} - {found["x"], found["y"]}, found.string[found.end() :]
        return found[0] if parts & {*re.findall(r"\w+", rest)} else f"{found['y']} = {name}({found['x']})"

    for name, pattern in _ACTIVATIONS.items():
        program = re.sub(pattern, functools.partial(joined, name), program)
    return re.sub(_GELU_SLOPE, lambda found: GELU_SLOPE.format(x=found["x"]), program)
