"""`manifest.json`: what a bundle holds, and how each of its kernels is launched."""

import dataclasses
import functools
import hashlib
import json
import re
import types
import typing
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from . import archs
from .errors import BundleError
from .files import with_lf

FORMAT = "cutlass-codegen bundle"
VERSION = 1
NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
HEADER = re.compile(r"include(/[A-Za-z0-9_][A-Za-z0-9_.-]*)+")

T = TypeVar("T")


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Literal["tensor_map", "pointer", "int32", "int64", "float32"]
    # Tensor maps only:
    dtype: str | None = None
    box: tuple[int, ...] | None = None  # innermost axis first
    swizzle: Literal[0, 32, 64, 128] | None = None  # in bytes


@dataclass(frozen=True)
class Entry:
    symbol: str
    block: int
    cluster: int  # blocks, along x
    shared_bytes: int
    parameters: tuple[Parameter, ...]
    resident: int | None = None  # the blocks of a portable kernel that fit on an SM


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    family: str  # the name in the config, which the members of a sweep share
    op: str
    arch: str
    spec: dict[str, Any]  # read by the operation's own module
    launch: Entry
    template: str  # that its source was rendered from, for errors
    skeleton: str = ""  # one of archs.SKELETONS. Where a manifest does not name it, it is the architecture's usual one.

    def __post_init__(self) -> None:
        object.__setattr__(self, "skeleton", self.skeleton or archs.skeleton_for(self.arch))

    @property
    def launches_early(self) -> bool:
        return archs.launches_early(self.arch) and self.spec.get("programmatic_launch") is not False

    @property
    def is_helper(self) -> bool:
        """Whether `emit` added it for other kernels' sake, so that it has no config."""
        return not self.spec

    def box(self, parameter: str, axes: int) -> tuple[int, ...]:
        """Of one of its tensor maps."""
        box = next((x.box for x in self.launch.parameters if x.name == parameter), None)
        if not box or len(box) != axes:
            raise damaged(self)
        return box

    @property
    def source_file(self) -> str:
        return f"{self.name}.cu"


@dataclass(frozen=True)
class Manifest:
    kernels: tuple[Kernel, ...]
    files: dict[str, str]  # the SHA-256 of every source and header, as written

    def dumps(self) -> str:
        """JSON with a line for each parameter and spec key, so that a change makes a small diff."""
        body = {"kernels": self.kernels, "digests": {x.name: _digest(x) for x in self.kernels}, "files": self.files}
        return _layout({"format": FORMAT, "version": VERSION, **body}, 0) + "\n"


def as_written(text: bytes, digest: str) -> bytes:
    """A source or a header with the line endings that give it this digest, or as it is if it has been edited."""
    return next((x for x in (with_lf(text), with_lf(text).replace(b"\n", b"\r\n")) if sha256(x) == digest), text)


def _digest(kernel: object) -> str:
    """A kernel's record restates its source, so an edited one would launch it wrongly."""
    return sha256(json.dumps(kernel, default=_plain, sort_keys=True).encode())[:16]


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def loads(data: bytes, where: str) -> Manifest:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        if re.search(rb"^<{7} ", data, re.MULTILINE):
            raise BundleError(
                f"{where} has a merge's conflict markers. It is generated, so delete it and run `codegen emit`."
            ) from None
        raise BundleError(f"{where} is not valid JSON ({error}).") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise BundleError(f"{where} is not the manifest of a {FORMAT}.")
    if document.get("version") != VERSION:
        raise BundleError(
            f"{where} has format version {document.get('version')!r}, and this runtime reads version {VERSION}."
            " Upgrade cutlass-codegen."
        )
    manifest = decode(Manifest, document, where)
    for kernel in manifest.kernels:
        if not NAME.fullmatch(kernel.name) or kernel.source_file not in manifest.files:
            raise BundleError(f"{where} is damaged: kernel {kernel.name!r} has no source.")
        if kernel.skeleton not in archs.SKELETONS:
            raise BundleError(f"{where} names the skeleton {kernel.skeleton[:60]!r}. Upgrade cutlass-codegen.")
    for file in manifest.files:  # these paths are read, replaced and removed, so none may leave the folder
        if not (HEADER.fullmatch(file) or (file.endswith(".cu") and NAME.fullmatch(file[:-3]))):
            raise BundleError(f"{where} is damaged: {file!r} is not a path inside a bundle.")
    digests = {x["name"]: _digest(x) for x in document["kernels"]}
    if document.get("digests", digests) != digests:
        raise BundleError(f"{where} is damaged: its kernels were edited. To change one, change the config.")
    return manifest


def damaged(kernel: Kernel) -> BundleError:
    return BundleError(f"the manifest's kernel '{kernel.name}' is damaged. Run `codegen emit` again.")


def decode(kind: type[T], value: object, where: str) -> T:
    """Builds a dataclass from JSON, checking every field against its annotation."""
    result: T = _decode(kind, value, where)
    return result


@functools.cache
def _fields(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _decode(kind: Any, value: Any, where: str) -> Any:
    if kind is Any or type(value) is kind:
        return value
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return None if value is None else _decode(args[0], value, where)
    if origin is Literal and value in args:
        return value
    if origin is tuple and isinstance(value, list | tuple) and (args[-1] is ... or len(args) == len(value)):
        return tuple(_decode(args[0], item, where) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _decode(args[1], item, f"{where}: {key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        given = {name: value.get(name, getattr(kind, name, None)) for name in _fields(kind)}  # or a field's default
        return kind(**{name: _decode(hint, given[name], f"{where}: {name}") for name, hint in _fields(kind).items()})
    raise BundleError(f"{where} is damaged: it holds {str(value)[:60]}.")


def _plain(value: Any) -> Any:
    return {name: item for name, item in vars(value).items() if item is not None}


def _layout(value: Any, depth: int) -> str:
    if isinstance(value, Kernel | Entry):
        value = _plain(value)
    if isinstance(value, dict) and value and depth < 4:
        brackets, items = "{}", [f"{json.dumps(key)}: {_layout(item, depth + 1)}" for key, item in value.items()]
    elif isinstance(value, tuple) and value and dataclasses.is_dataclass(value[0]):
        brackets, items = "[]", [_layout(item, depth + 1) for item in value]
    else:
        return json.dumps(value, default=_plain)
    indent = "\n" + "  " * depth
    return brackets[0] + ",".join(f"{indent}  {item}" for item in items) + indent + brackets[1]
