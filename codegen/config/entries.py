"""The kernels that one item of a config stands for: a sweep's members, the tiles for its shapes, its backward pass."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from cutlass_codegen.runtime.core.errors import ArgumentError
from cutlass_codegen.runtime.epilogue import Epilogue, ProgramError
from cutlass_codegen.runtime.epilogue.tape import Names

from ..errors import RuleError
from ..operation import Operation
from ..ops import OPERATIONS
from ..render import Design
from . import backward, functions, tiles
from .fields import KernelConfig, word_of
from .member import Member, label, one_key
from .own import Own
from .place import Place


def members(
    place: Place, operation: Operation, sweep: dict[str, list[Any]], arch: str, own: Own, skipped: list[str]
) -> Iterator[Member]:
    required = {key: values[0] for key, values in sweep.items() if key not in place.item.value}
    axes = {key: _axis(place, operation.config, key, values) for key, values in sweep.items()}
    data = {**place.item.value, **required, "sweep": {}, "arch": arch}
    if auto := word_of(data.get("tile")) == "auto":
        del data["tile"]
        if not data.get("shapes") or "tile" in sweep:
            raise place.error(["tile"], "auto chooses tiles for a kernel's shapes. Give it shapes, and sweep no tile.")
    try:
        data, calls = _expanded(data, operation, own)
    except ProgramError as error:
        raise place.program_error(operation.config.DIALECT.name, error) from None
    except ArgumentError as error:
        raise place.error([operation.config.DIALECT.name], str(error)) from None
    base = place.validate(operation.config, data)
    # A sweep of other tiling keys compares them on one tile, and a template may have been written for the default.
    chooses = not (base.fixes("tile") or base.template or sweep.keys() & {*base.TILING})

    first_failure, any_legal = None, False
    for values in itertools.product(*axes.values()):
        swept = dict(zip(axes, values, strict=True))
        name = "_".join([base.name, *(label(key, swept[key]) for key in base.SWEEPABLE if key in swept)])
        config = base.model_copy(update={**swept, "name": name})
        try:
            member = _member(operation, config, base.name, own, calls)
            yield from tiles.best_few(member) if auto else [tiles.with_best_tile(member) if chooses else member]
            any_legal = True
        except RuleError as error:
            first_failure = first_failure or (config, error)
            # A list of architectures makes few kernels, and each is wanted, so it is worth a search for advice.
            keys, advice = (
                ([error.key], _advice(operation, config, error)[1]) if [*sweep] == ["arch"] else (["sweep"], "")
            )
            reason = error.reason if keys == [error.key] else error
            skipped.append(Place(place.path, place.item).describe(keys, f"skipped '{name}': {reason} {advice}".strip()))
    if first_failure and not any_legal:
        config, failure = first_failure
        failure, advice = _advice(operation, config, failure)
        keys = ["sweep", failure.key] if failure.key in sweep else [failure.key]
        start = f"no combination is legal. For '{config.name}': " if sweep else ""
        raise place.error(keys, f"{start}{failure.reason} {advice}".strip())


def companions(place: Place, member: Member, own: Own, names: dict[str, str]) -> Iterator[Member]:
    """The kernels of a member's backward pass, but for those that an earlier one has brought. Each is a family.

    `names` has the name of each so far, by its keys.
    """
    config, design = member.config, member.design
    if not (getattr(config, "backward", False) and (gradients := OPERATIONS[design.kernel.op].gradient_kernels)):
        return
    of_epilogue = [*backward.of_epilogue(config, design, member.derivative)] if member.derivative else []
    for suffix, keys, preferred in (*of_epilogue, *gradients(config, design)):
        if (key := repr((keys, preferred, config.arch))) in names:
            continue
        name = names[key] = Names(names.values()).new(f"{design.kernel.family}_{suffix}")
        operation = OPERATIONS[keys["op"]]
        try:
            data, calls = _expanded(keys | {"name": name, "arch": config.arch}, operation, own)
            configs = [operation.config.model_construct(**data | x) for x in (*preferred, {})]
            found = _first_legal(operation, configs, own, calls)
        except (ArgumentError, RuleError) as error:
            raise place.error(["backward"], f"its kernel '{name}' cannot be made: {error}") from None
        yield found if found.config.fixes("tile") or found.config.template else tiles.with_best_tile(found)


def _expanded(data: dict[str, Any], operation: Operation, own: Own) -> tuple[dict[str, Any], Epilogue | None]:
    """With the config's functions replaced by their references; and the program that calls them, if one does."""
    dialect = operation.config.DIALECT
    calls = functions.parse(data.get(dialect.name), dialect, own.functions)
    return data | {dialect.name: functions.expanded(calls, own.functions)} if calls else data, calls


def _member(operation: Operation, config: KernelConfig, family: str, own: Own, calls: Epilogue | None) -> Member:
    plain, derivative = operation.design(config, family), None
    for shape in plain.kernel.spec["shapes"]:
        if fault := operation.fault(plain.kernel.spec, shape):
            raise RuleError("shapes", fault)
    if getattr(config, "backward", False) and config.DIALECT.name == "epilogue":
        derivative = backward.derivative_of(plain, calls, own.functions)

    def finished(design: Design, config: KernelConfig) -> Design:
        design = backward.with_derivative(design, derivative, own.functions) if derivative else design
        if not config.programmatic_launch:
            kernel = dataclasses.replace(design.kernel, spec=design.kernel.spec | {"programmatic_launch": False})
            design = dataclasses.replace(design, kernel=kernel)
        return own.apply(design, config, calls)

    return Member(finished(plain, config), config, lambda x: finished(operation.design(x, family), x), derivative)


def _first_legal(operation: Operation, configs: Sequence[KernelConfig], own: Own, calls: Epilogue | None) -> Member:
    for config in configs[:-1]:
        with contextlib.suppress(RuleError):
            return _member(operation, config, config.name, own, calls)
    return _member(operation, configs[-1], configs[-1].name, own, calls)


def _advice(operation: Operation, member: KernelConfig, failure: RuleError) -> tuple[RuleError, str]:
    try:
        return failure, operation.advice(member, failure.key)
    except RuleError as other:  # no value of this key helps, because another is wrong too
        return other, operation.advice(member, other.key)


def _axis(place: Place, model: type[KernelConfig], key: str, values: list[Any]) -> list[Any]:
    """The values of one swept key, checked and without repeats."""
    parsed = {}
    for index, value in enumerate(values):
        item = getattr(place.validate(one_key(model, key), {key: value}, ["sweep", key, index]), key)
        parsed[label(key, item)] = item
    return list(parsed.values())
