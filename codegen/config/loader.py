"""Checks a document's keys, expands its sweeps and applies each operation's rules."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, StrictStr, ValidationError

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core.archs import ARCHS, HOPPER
from cutlass_codegen.runtime.core.errors import ArgumentError, suggestion
from cutlass_codegen.runtime.core.files import with_lf
from cutlass_codegen.runtime.epilogue import ProgramError

from .. import render
from ..errors import ConfigError, RuleError
from ..helpers import HELPERS, helper
from ..operation import Operation
from ..ops import ALIASES, OPERATIONS
from ..render import Design
from . import document, functions
from .document import MAX_KERNELS, Item
from .fields import Archs, KernelConfig, Name, Section, choice, show, word_of
from .functions import Function
from .member import Member, label, one_key
from .own import Own, find_headers
from .winners import with_winners

VERSION = 1
MAX_PROBLEMS = 200_000  # the manifest repeats `shapes` for each member of a sweep

Model = TypeVar("Model", bound=BaseModel)


class File(Section):
    """A config of cutlass-codegen. Keys that start with 'x-' are ignored, so they can hold anchors."""

    version: Any = VERSION
    """The version of this format."""
    arch: Archs = (HOPPER,)
    """The GPU architecture of every kernel that does not name its own. A list makes each kernel for each."""
    include_dirs: tuple[StrictStr, ...] = ()
    """Folders of your own headers, relative to the config. They are copied into the bundle."""
    functions: dict[Name, Function] = {}
    """Your own functions, for epilogues and scores."""
    tuning: StrictStr | None = None
    """The file that `codegen tune` writes and `codegen emit` reads, relative to the config."""
    kernels: list[Any]


@dataclass
class Config:
    designs: list[Design] = field(default_factory=list)  # the members', and the winners of tuning
    members: dict[str, Member] = field(default_factory=dict)
    tuning: Path | None = None
    headers: dict[str, Path] = field(default_factory=dict)  # its own, by their paths in a bundle
    skipped: list[str] = field(default_factory=list)  # the illegal members of sweeps, each with its reason


@dataclass(frozen=True)
class Place:
    """Part of a file, for errors."""

    path: Path
    item: Item
    subject: str = ""

    def describe(self, keys: Sequence[str | int], message: str, line: int = 0) -> str:
        named = ".".join(key[:80] for key in keys if isinstance(key, str))
        return ": ".join(filter(None, (f"{self.path}:{line or self.item.line_of(keys)}", self.subject, named, message)))

    def program_error(self, key: str, error: ProgramError) -> ConfigError:
        """At the statement's own line of the file, if the program is a literal block."""
        start = self.item.children[key].text_line
        return ConfigError(self.describe([key], str(error), start and start + error.position.line - 1))

    def error(self, keys: Sequence[str | int], message: str) -> ConfigError:
        return ConfigError(self.describe(keys, message))

    def mapping(self, what: str) -> dict[str, Any]:
        if not isinstance(self.item.value, dict):
            raise self.error((), f"expected {what}, not {show(self.item.value)}.")
        return self.item.value

    def validate(self, model: type[Model], data: dict[str, Any], swept: Sequence[str | int] = ()) -> Model:
        try:
            return model.model_validate(data)
        except ValidationError as failure:
            # A misspelt key also shows up as a missing one, and is the better clue.
            error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        keys = error["loc"]
        if error["type"] == "extra_forbidden":
            known = model.model_fields if len(keys) == 1 else _nested_keys(model, str(keys[0]))
            message = f"unknown key. {suggestion(str(keys[-1]), known)}"
        elif error["type"] == "missing":
            message = "this key is required."
        elif error["type"] == "value_error":
            message = str(error["ctx"]["error"])
        else:
            kind = {"string": "text", "list": "a list", "tuple": "a list"}.get(error["type"].split("_")[0], "a mapping")
            message = f"expected {kind}, not {show(error['input'])}."
        raise self.error(swept or keys, message)


class Entry(NamedTuple):
    """One item of `kernels`."""

    place: Place
    operation: Operation
    sweep: dict[str, list[Any]]
    archs: Sequence[str]


class _OwnArchs(Section):
    arch: Archs


def _nested_keys(model: type[BaseModel], key: str) -> Sequence[str]:
    annotation: Any = model.model_fields[key].annotation
    return list(next(x for x in annotation.__args__ if hasattr(x, "model_fields")).model_fields)


def load(path: Path) -> Config:
    top = Place(path, document.read(path))
    data = {key: value for key, value in top.mapping("a mapping with 'kernels'").items() if not key.startswith("x-")}
    if (version := data.get("version", VERSION)) is True or word_of(version) not in (str(VERSION), f"{VERSION}.0"):
        raise top.error(["version"], f"this release reads version {VERSION}, not {show(version)}.")
    file = top.validate(File, data)
    if not file.kernels:
        raise top.error(["kernels"], "the list is empty.")

    entries = [_entry(path, item, file.arch) for item in top.item.children["kernels"].children.values()]
    entries = _with_arch_sweeps(entries)
    total = 0
    for place, _, sweep, _ in entries:
        total += math.prod(map(len, sweep.values()))
        if total > MAX_KERNELS:
            raise place.error(["sweep"] * bool(sweep), f"this makes {total:,} kernels; the limit is {MAX_KERNELS:,}.")

    config = Config()
    own = _own(top, file, config.headers)
    lines: dict[str, int] = {}  # by lower-case name, since names become files
    helpers = {helper(op, arch).kernel.name for op in HELPERS for arch in ARCHS}
    families: dict[tuple[str, Operation], set[str]] = {}  # entries for different architectures may share a name
    problems = 0
    for place, operation, sweep, archs in entries:
        designs = []
        for member in _members(place, operation, sweep, archs[0], own, config.skipped):
            designs.append(design := member.design)
            config.members[design.kernel.name] = member
            problems += len(design.kernel.spec.get("shapes", ()))
            if problems > MAX_PROBLEMS:
                raise place.error(["shapes"], f"over all kernels, this passes the limit of {MAX_PROBLEMS:,} problems.")
        family = designs[0].kernel.family
        served = families.setdefault((family, operation), set())
        joins = bool(served) and served.isdisjoint(archs)
        served |= {*archs}
        for name in dict.fromkeys([family] * (not joins) + [design.kernel.name for design in designs]):
            if name.lower() in helpers:
                raise place.error(["name"], f"'{name}' is the name of a helper kernel. Choose another.")
            if name.lower() in lines:
                raise place.error(["name"], f"'{name}' is already a kernel's name, on line {lines[name.lower()]}.")
            lines[name.lower()] = place.item.line_of(["name"])
        config.designs += designs
    if file.tuning:
        config.tuning = path.parent / file.tuning
        config.designs = with_winners(config.members, config.tuning, config.skipped)
    return config


def _own(top: Place, file: File, headers: dict[str, Path]) -> Own:
    """Also fills in `headers`."""
    for name, function in file.functions.items():
        try:
            if name in epilogue.RESERVED_FUNCTIONS:
                raise ArgumentError(f"'{name}' is taken. Choose another name.")
            function.tree()
        except ArgumentError as error:
            raise top.error(["functions", name], str(error)) from None
    try:
        headers |= find_headers(top.path.parent, file.include_dirs)
    except RuleError as error:
        raise top.error([error.key], error.reason) from None
    return Own(
        top.path.parent,
        render.headers() | {path: with_lf(x.read_bytes()) for path, x in headers.items()},
        file.functions,
    )


def _entry(path: Path, item: Item, archs: Sequence[str]) -> Entry:
    data = Place(path, item).mapping("a kernel: a mapping with name, op and dtype")
    place = Place(path, item, f"kernel {show(data['name'])}" if isinstance(data.get("name"), str) else "kernel")
    if "op" not in data:
        raise place.error(["op"], f"this key is required. Choose from: {', '.join(OPERATIONS)}.")
    try:
        operation = OPERATIONS[choice(list(OPERATIONS), ALIASES)(data["op"])]
    except ValueError as error:
        raise place.error(["op"], str(error)) from None
    sweep = data.get("sweep", {})
    if not isinstance(sweep, dict):
        raise place.error(["sweep"], f"expected a mapping from keys to lists, not {show(sweep)}.")
    for key, values in sweep.items():
        if key not in operation.config.SWEEPABLE:
            sweepable, known = operation.config.SWEEPABLE, key in operation.config.model_fields
            hint = f"Choose from: {', '.join(sweepable)}." if known else suggestion(key, sweepable)
            raise place.error(["sweep", key], f"this cannot be swept. {hint}")
        if not isinstance(values, list) or not values:
            raise place.error(["sweep", key], f"expected a list of values, not {show(values)}.")
    if (own := sweep.get("arch", data.get("arch"))) is not None:
        archs = place.validate(_OwnArchs, {"arch": own}, ["sweep", "arch"] * ("arch" in sweep)).arch
    return Entry(place, operation, sweep, archs)


def _with_arch_sweeps(entries: Sequence[Entry]) -> list[Entry]:
    """A name that stands for kernels of several architectures is a family, whose members are named by theirs."""
    archs: dict[str, set[str]] = {}
    for entry in entries:
        archs.setdefault(entry.place.subject, set()).update(entry.archs)
    return [
        x._replace(sweep={**x.sweep, "arch": [*x.archs]}) if len(archs[x.place.subject]) > 1 else x for x in entries
    ]


def _members(
    place: Place, operation: Operation, sweep: dict[str, list[Any]], arch: str, own: Own, skipped: list[str]
) -> Iterator[Member]:
    required = {key: values[0] for key, values in sweep.items() if key not in place.item.value}
    axes = {key: _axis(place, operation.config, key, values) for key, values in sweep.items()}
    data = {**place.item.value, **required, "sweep": {}, "arch": arch}
    key = operation.config.DIALECT.name
    try:
        if calls := functions.parse(data.get(key), operation.config.DIALECT, own.functions):
            data[key] = functions.expanded(calls, own.functions)
    except ProgramError as error:
        raise place.program_error(key, error) from None
    except ArgumentError as error:
        raise place.error([key], str(error)) from None
    base = place.validate(operation.config, data)

    def make(config: KernelConfig) -> Design:
        return own.apply(operation.design(config, base.name), config, calls)

    first_failure, any_legal = None, False
    for values in itertools.product(*axes.values()):
        swept = dict(zip(axes, values, strict=True))
        name = "_".join([base.name, *(label(key, swept[key]) for key in base.SWEEPABLE if key in swept)])
        member = base.model_copy(update={**swept, "name": name})
        try:
            design = make(member)
            for shape in design.kernel.spec["shapes"]:
                if fault := operation.fault(design.kernel.spec, shape):
                    raise RuleError("shapes", fault)
            any_legal = True
            yield Member(design, member, make)
        except RuleError as error:
            first_failure = first_failure or (member, error)
            # A list of architectures makes few kernels, and each is wanted, so it is worth a search for advice.
            keys, advice = (
                ([error.key], _advice(operation, member, error)[1]) if [*sweep] == ["arch"] else (["sweep"], "")
            )
            reason = error.reason if keys == [error.key] else error
            skipped.append(Place(place.path, place.item).describe(keys, f"skipped '{name}': {reason} {advice}".strip()))
    if first_failure and not any_legal:
        member, failure = first_failure
        failure, advice = _advice(operation, member, failure)
        keys = ["sweep", failure.key] if failure.key in sweep else [failure.key]
        start = f"no combination is legal. For '{member.name}': " if sweep else ""
        raise place.error(keys, f"{start}{failure.reason} {advice}".strip())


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


def schema() -> dict[str, Any]:
    result = File.model_json_schema()
    kernels = []
    for name, operation in OPERATIONS.items():
        kernel = operation.config.model_json_schema()
        result.setdefault("$defs", {}).update(kernel.pop("$defs", {}))
        keys = kernel["properties"]
        names = [name, *(alias for alias in ALIASES if ALIASES[alias] == name)]
        keys["op"] = {"enum": names, "description": "The operation."}
        lists = {key: {"type": "array", "items": keys[key]} for key in operation.config.SWEEPABLE}
        keys["arch"] = result["properties"]["arch"] | {"default": None, "description": keys["arch"]["description"]}
        keys["sweep"] |= {"properties": lists, "additionalProperties": False}
        for key in [key for key in kernel["required"] if key in lists]:
            kernel["required"].remove(key)
            swept = {"required": ["sweep"], "properties": {"sweep": {"required": [key]}}}
            kernel.setdefault("allOf", []).append({"anyOf": [{"required": [key]}, swept]})
        kernels.append(kernel)
    result["properties"]["version"]["const"] = VERSION
    result["properties"]["kernels"] |= {"items": {"anyOf": kernels}, "minItems": 1}
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "tiles.yaml"}
    return result | header | {"patternProperties": {"^x-": {}}}
