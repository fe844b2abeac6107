"""Checks a document's keys, expands its sweeps and applies each operation's rules."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import StrictStr

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core.archs import ARCHS, HOPPER
from cutlass_codegen.runtime.core.errors import ArgumentError, suggestion
from cutlass_codegen.runtime.core.files import with_lf

from .. import render
from ..errors import RuleError
from ..helpers import HELPERS, helper
from ..operation import Operation
from ..ops import ALIASES, OPERATIONS
from ..render import Design
from . import document, entries, tiles
from .document import MAX_KERNELS, Item
from .fields import Archs, Name, Section, choice, show, word_of
from .functions import Function
from .member import Member, alike
from .own import Own, find_headers
from .place import Place
from .winners import with_winners

VERSION = 1
MAX_PROBLEMS = 200_000  # the manifest repeats `shapes` for each member of a sweep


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
    places: dict[str, Place] = field(default_factory=dict)  # of the members that the file names

    def doubts(self) -> Iterator[str]:
        """Of the tiles that it gives, those that the cost model finds far from the best for their kernels' shapes."""
        for members in alike([self.members[name] for name in self.places]):
            kernel, place = members[0].design.kernel, self.places[members[0].design.kernel.name]
            given = word_of(place.item.value.get("tile", "auto")) != "auto" or "tile" in place.item.value.get(
                "sweep", {}
            )
            tuned = any("tuned" in x.kernel.spec for x in self.designs if x.kernel.family == kernel.family)
            if given and not tuned and (doubt := tiles.doubt(members[0].config, [x.design.kernel for x in members])):
                yield place.describe(["tile" if "tile" in place.item.value else "sweep"], doubt)


class Entry(NamedTuple):
    """One item of `kernels`."""

    place: Place
    operation: Operation
    sweep: dict[str, list[Any]]
    archs: Sequence[str]


class _OwnArchs(Section):
    arch: Archs


def load(path: Path) -> Config:
    top = Place(path, document.read(path))
    data = {key: value for key, value in top.mapping("a mapping with 'kernels'").items() if not key.startswith("x-")}
    if (version := data.get("version", VERSION)) is True or word_of(version) not in (str(VERSION), f"{VERSION}.0"):
        raise top.error(["version"], f"this release reads version {VERSION}, not {show(version)}.")
    file = top.validate(File, data)
    if not file.kernels:
        raise top.error(["kernels"], "the list is empty.")

    items = [_entry(path, item, file.arch) for item in top.item.children["kernels"].children.values()]
    items = _with_arch_sweeps(items)
    total = 0
    for place, _, sweep, _ in items:
        total += math.prod(map(len, sweep.values()))
        if total > MAX_KERNELS:
            raise place.error(["sweep"] * bool(sweep), f"this makes {total:,} kernels; the limit is {MAX_KERNELS:,}.")

    config = Config()
    own = _own(top, file, config.headers)
    lines: dict[str, int] = {}  # by lower-case name, since names become files
    helpers = {helper(op, arch).kernel.name for op in HELPERS for arch in ARCHS}
    families: dict[tuple[str, Operation], set[str]] = {}  # entries for different architectures may share a name
    problems, brought = 0, dict[str, str]()
    for place, operation, sweep, archs in items:
        designs, others = [], list[Member]()
        for member in entries.members(place, operation, sweep, archs[0], own, config.skipped):
            designs.append(design := member.design)
            config.members[design.kernel.name], config.places[design.kernel.name] = member, place
            others += entries.companions(place, member, own, brought)
            problems += len(design.kernel.spec.get("shapes", ()))
            if problems > MAX_PROBLEMS:
                raise place.error(["shapes"], f"over all kernels, this passes the limit of {MAX_PROBLEMS:,} problems.")
        config.members |= {x.design.kernel.name: x for x in others}
        designs += [x.design for x in others]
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
            function.tree(), function.slopes()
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
    if other := next((x.name for x in OPERATIONS.values() if word_of(data["op"]) in x.also_serves), None):
        raise place.error(["op"], f"calls of {word_of(data['op'])} run on kernels of {other}. Write that here.")
    try:
        operation = OPERATIONS[choice(list(OPERATIONS), ALIASES)(data["op"])]
    except ValueError as error:
        raise place.error(["op"], str(error)) from None
    for key in (key for key in data if key in operation.config.OF_CALLS):
        raise place.error([key], "each call chooses this, so it is no key of a kernel. Remove it.")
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
