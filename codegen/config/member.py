"""One kernel of a config, and the variants of it that a sweep or the tuner makes."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, create_model

from cutlass_codegen.runtime.epilogue.derivative import Derivative

from ..designing import DERIVED_KEYS
from ..render import Design
from .fields import KernelConfig


@dataclass(frozen=True)
class Member:
    design: Design
    config: KernelConfig
    make: Callable[[KernelConfig], Design]
    derivative: Derivative | None = None  # with any calls of the config's functions

    def variant(self, keys: dict[str, Any]) -> Design:
        """With other values, which have been checked, for some keys. Raises RuleError."""
        labels = [label(key, value) for key, value in keys.items() if value is not False]
        name = "_".join([self.config.name, *(labels or ["tuned"])])
        return self.make(self.config.model_copy(update={**keys, "name": name})) if keys else self.design


def alike(members: Iterable[Member]) -> list[list[Member]]:
    """In groups of a family that serve the same calls."""
    groups: dict[object, list[Member]] = {}
    for member in members:
        kernel = member.design.kernel
        spec = {key: x for key, x in kernel.spec.items() if key not in (*member.config.TILING, *DERIVED_KEYS)}
        groups.setdefault((kernel.family, kernel.arch, repr(spec)), []).append(member)
    return [*groups.values()]


@functools.cache
def one_key(model: type[KernelConfig], key: str) -> type[BaseModel]:
    field: Any = model.model_fields[key]
    definition: dict[str, Any] = {key: (field.annotation, field)}
    return create_model(key, **definition)


def label(key: str, value: object) -> str:
    """A swept value, as part of a kernel's name."""
    if isinstance(value, bool):
        return key if value else f"no{key}"
    if isinstance(value, dict):
        same = len(value) == 2 and len(set(value.values())) == 1 and key == "dtype" and "out" not in value
        return str(value["a"]) if same else "_".join(f"{part}{item}" for part, item in sorted(value.items()))
    text = "x".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()
    if prefix := {"group_size": "g", "kv_dtype": "kv"}.get(key):
        return prefix + text
    return text if key in ("tile", "schedule", "dtype", "causal", "precision", "arch") else key + text
