"""What every operation does to turn its config into a design."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from cutlass_codegen.runtime.core.archs import HOPPER
from cutlass_codegen.runtime.core.errors import suggestion
from cutlass_codegen.runtime.core.manifest import sha256
from cutlass_codegen.runtime.epilogue import Dialect, Epilogue

from .config.fields import KernelConfig, Section, show
from .errors import RuleError

MAX_SHAPES = 1000
# The keys of a spec that follow from its tiling. No config has them.
DERIVED_KEYS = ("strip", "late_bytes", "together", "abreast")

Geometry = TypeVar("Geometry")
Budget = TypeVar("Budget")


def first_legal(
    geometries: Iterable[Geometry],
    rules: Callable[[Geometry], Budget],
    chose_warps: bool,
    curable: Collection[str] = ("tile", "warps", "stages"),
) -> tuple[Geometry, Budget]:
    """The search ends at an error whose key is not `curable` by any later geometry."""
    errors = []
    for geometry in geometries:
        try:
            return geometry, rules(geometry)
        except RuleError as error:
            if error.key not in curable:
                raise
            errors.append(error.with_traceback(None))
    # A default that does not suit the user's own choice is no fault of theirs.
    raise min(errors, key=lambda error: (error.key == "warps" and not chose_warps, error.key != "stages"))


def advice(
    config: KernelConfig,
    key: str,
    fit: Callable[[Any], object],
    options: Mapping[str, Sequence[tuple[int, ...]]],
    max_stages: int,
) -> str:
    """Tries values of the key, nearest first. Another architecture's keys are best left out altogether."""

    def works(**keys: object) -> bool:
        try:
            return bool(fit(config.model_copy(update=keys)))
        except RuleError:
            return False

    given = getattr(config, key, None)
    if key == "stages":
        fit(config.model_copy(update={key: "auto"}))  # raises if the fault is the tile's after all
        counts = range(2, 3) if given == 1 else range(max_stages, 0, -1)
        return next((f"Use {stages}, or 'auto'." for stages in counts if works(stages=stages)), "")

    def distance(value: tuple[int, ...]) -> float:
        return sum(abs(math.log(x / y)) for x, y in zip(value, given or value, strict=True))

    advised = []
    for value in sorted(options.get(key, ()), key=distance):
        if works(**{key: value, "stages": getattr(config, "stages", None) and "auto"}):  # 0 is another skeleton
            advised.append(
                f"The nearest that works is {show(value)}{', with stages: auto' * (not works(**{key: value}))}."
            )
            break
    defaults = {x: type(config).model_fields[x].default for x in config.TILING[::-1] if config.fixes(x)}
    subsets = (names for count in range(len(defaults)) for names in itertools.combinations(defaults, count + 1))
    if config.target != HOPPER and (names := next((x for x in subsets if works(**{y: defaults[y] for y in x})), ())):
        advised.append(f"{'Or l' if advised else 'L'}eave out {' and '.join(names)}, for {config.target}'s defaults.")
    return " ".join(advised)


def operand_types(formula: Epilogue, dialect: Dialect, given: Mapping[str, str], default: str) -> dict[str, str]:
    for name in given:
        if name not in formula.arrays:
            hint = suggestion(name, formula.arrays) if formula.arrays else ""
            reason = f"'{name}' is not an array of the {dialect.name} '{formula.text}'. {hint}"
            raise RuleError("operands", reason.strip())
    return {name: given.get(name, default) for name in formula.arrays}


def problems(entries: Sequence[Section]) -> list[dict[str, int]]:
    """Every combination of each entry's sizes."""
    axes = [vars(entry) for entry in entries]
    if (total := sum(math.prod(map(len, sizes.values())) for sizes in axes)) > MAX_SHAPES:
        raise RuleError("shapes", f"these are {total:,} problems, and the limit is {MAX_SHAPES:,}.")
    return [dict(zip(sizes, values, strict=True)) for sizes in axes for values in itertools.product(*sizes.values())]


def struct_name(family: str, suffix: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in family.split("_")) + suffix


def formula_tag(formula: str, operands: Mapping[str, str]) -> str:
    """Stands for an expression, which could be long, in the name of a JIT's kernel."""
    return "e" + sha256(repr((formula, dict(operands))).encode())[:12]


def arch_tag(arch: str) -> str:
    """Ends the name of a JIT's kernel, since one JIT may serve several GPUs."""
    return arch * (arch != HOPPER)
