"""Adds what the tuner found to a config's kernels."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cutlass_codegen.runtime.product.schedule import choice_of

from ..errors import RuleError
from ..render import Design
from . import tuned
from .fields import show
from .member import Member, one_key


def with_winners(members: Mapping[str, Member], path: Path, skipped: list[str]) -> list[Design]:
    """Each joins its kernel's family. An entry that no longer fits the config is skipped."""
    designs, wins = {name: member.design for name, member in members.items()}, dict[str, list[dict[str, Any]]]()
    for gpu, entry in ((gpu, entry) for gpu, entries in tuned.read(path).items() for entry in entries):
        try:
            if not (member := members.get(entry.kernel)):
                raise ValueError("the config no longer has it.")
            if extra := entry.keys.keys() - {*member.config.TILING}:
                raise ValueError(f"'{min(extra)}' cannot be tuned.")
            if fixed := [key for key in entry.keys if member.config.fixes(key)]:
                raise ValueError(f"the config now sets its {fixed[0]}.")
            if entry.schedule or entry.splits is not None:
                choice_of(entry.schedule, entry.splits)
            model = type(member.config)
            design = member.variant(
                {key: getattr(one_key(model, key)(**{key: x}), key) for key, x in entry.keys.items()}
            )
            if entry.keys and design.kernel.name in members:
                raise ValueError(f"the config has its own '{design.kernel.name}'.")
        except (ValueError, RuleError) as error:
            first = error.errors()[0] if isinstance(error, ValidationError) else None
            reason = f"{first['loc'][0]}: {first['msg'].removeprefix('Value error, ')}" if first else error
            skipped.append(f"{path}: skipped '{entry.kernel}' on {show(entry.shape)}: {reason}")
            continue
        designs.setdefault(design.kernel.name, design)
        wins.setdefault(design.kernel.name, []).append(
            {"gpu": gpu, **entry.model_dump(include={"sizes", "schedule", "splits"})}
        )
    for name, found in wins.items():
        kernel = designs[name].kernel
        designs[name] = replace(designs[name], kernel=replace(kernel, spec=kernel.spec | {"tuned": found}))
    return list(designs.values())
