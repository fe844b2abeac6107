"""A kernel's parameters, for its C++ declaration and for the manifest. Both come from the runtime's typed groups."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass_codegen.runtime.core.manifest import Parameter
from cutlass_codegen.runtime.planning.arguments import fields

_LINE = 115  # the characters of a line of the declaration, without its indent and its last bracket


class MapFormat(NamedTuple):
    """What the runtime needs to encode a tensor map."""

    dtype: str
    box: tuple[int, ...]
    swizzle: Any


class Members(dict[str, str]):
    """A group's parameters as C++ expressions, by the names of its fields. In a template it prints as a list."""

    def __str__(self) -> str:
        return ", ".join(self.values())


class _Run:
    """Adjacent parameters, and the lines that declare them."""

    def __init__(self) -> None:
        self.parameters: list[Parameter] = []
        self.lines: list[list[str]] = [[]]

    def add(self, parameter: Parameter, declaration: str) -> None:
        if sum(len(x) + 2 for x in self.lines[-1]) + len(declaration) >= _LINE:
            self.lines.append([])
        self.lines[-1].append(declaration)
        self.parameters.append(parameter)


class Signature:
    """Tensor maps come last. A kernel waits for memory at each new line of its parameters, so the rest are together."""

    def __init__(self) -> None:
        self._scalars, self._maps = _Run(), _Run()
        self._groups: dict[tuple[str, str], Members] = {}

    @property
    def parameters(self) -> list[Parameter]:
        return self._scalars.parameters + self._maps.parameters

    @property
    def lines(self) -> list[list[str]]:
        return [line for line in self._scalars.lines + self._maps.lines if line]

    def add(
        self,
        *groups: type,
        prefix: str = "",
        element: str = "",
        maps: Sequence[MapFormat] = (),
        renamed: str = "",
        same_line: bool = False,
    ) -> "Signature":
        """Adds groups, from the start of a line unless they belong with the last.

        `element` is the C++ type that their pointers point to, where a group leaves that open. `maps` describes their
        tensor maps in order. `renamed` is what C++ calls a lone parameter, if not what the manifest does.
        """
        if not same_line:
            self._scalars.lines.append([])
        formats = iter(maps)
        for group in groups:
            members = self._groups[group.__name__, prefix] = Members()
            for field in fields(group, prefix):
                name, is_map = renamed or field.parameter, field.type.manifest == "tensor_map"
                parameter = _parameter(field.parameter, field.type.manifest, *(next(formats) if is_map else ()))
                members[field.name] = f"&{name}" if is_map else name
                run = self._maps if is_map else self._scalars
                run.add(parameter, f"{field.type.cpp.format(element=element)} {name}")
        return self

    def members(self, group: str, prefix: str = "") -> Members:
        """This is `args` in a template."""
        return self._groups[group, prefix]

    def has(self, group: str, prefix: str = "") -> bool:
        return (group, prefix) in self._groups


_parameter = functools.lru_cache(maxsize=4096)(Parameter)  # the members of a large sweep share theirs
