"""YAML 1.2 into plain values that know their lines.

It is built from the parser's events, so that each limit is enforced as soon as it is passed.
"""

import codecs
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from ..errors import ConfigError

MAX_BYTES = 8 * 1024 * 1024
MAX_DEPTH = 16
MAX_VALUES = 2_000_000  # with aliases expanded
MAX_CHARACTERS = 64_000_000  # likewise
MAX_KERNELS = 20_000  # and the length of any list

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NAME_KEY = re.compile(r"""^[ {"'-]*name["']?:""", re.MULTILINE)
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")  # neither a path nor a source can hold these
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


@dataclass(slots=True)
class Item:
    """`value` is plain data; `children` mirrors it, for the lines."""

    value: Any
    line: int
    children: dict[str | int, "Item"] = field(default_factory=dict)
    size: int = 1
    depth: int = 0
    characters: int = 0
    text_line: int = 0  # where the text of a literal block starts, whose lines are the file's own

    def line_of(self, path: Sequence[str | int]) -> int:
        """The line of as much of `path` as exists."""
        item = self
        for step in path:
            if step not in item.children:
                break
            item = item.children[step]
        return item.line


def read(path: Path) -> Item:
    text = _decode(path).replace("\N{NO-BREAK SPACE}", " ")  # text pasted from a web page is full of them
    _check_kernel_count(path, text)
    try:
        return _Builder(path, YAML(typ="safe", pure=True).parse(text)).document()
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        problem = " ".join(filter(None, (error.context, error.problem)))
        source = "".join(text.splitlines()[line - 1 : line])
        if "\\t" in problem or "\t" in source:
            problem = "YAML does not allow a tab here. Use spaces"
        elif source.lstrip().startswith("```"):
            problem = "this is a Markdown fence, not YAML. Remove the lines that start with ```"
        elif "flow mapping" in problem and problem.endswith("'['"):
            problem = "between braces, YAML needs quotes round text that has a bracket or a comma, such as an epilogue"
        elif error.context_mark and error.context_mark.line + 1 != line:
            problem += f" (that began on line {error.context_mark.line + 1})"
        raise ConfigError(f"{path}:{line}: {problem}.") from None
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:
        if isinstance(error, ConfigError):
            raise
        # The one fault that the parser does not place is an escape beyond Unicode.
        line = text.count("\n", 0, getattr(error, "position", max(text.find("\\U"), 0))) + 1
        raise ConfigError(f"{path}:{line}: this is not YAML: {str(error).splitlines()[0]}.") from None


def _check_kernel_count(path: Path, text: str) -> None:
    """The parser takes many seconds to reach the limit, and a kernel's name is easy to see without it."""
    if extra := next(itertools.islice(_NAME_KEY.finditer(text), MAX_KERNELS, None), None):
        line = text.count("\n", 0, extra.start()) + 1
        raise ConfigError(f"{path}:{line}: this is kernel {MAX_KERNELS + 1:,}; the limit is {MAX_KERNELS:,}.")


def _decode(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        hint = " `codegen init` writes a starter config." if isinstance(error, FileNotFoundError) else ""
        raise ConfigError(f"{path}: cannot be read: {error.strerror}.{hint}") from None
    except ValueError as error:
        raise ConfigError(f"{str(path)!r} is not a path: {error}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: the file is over the limit of {MAX_BYTES:,} bytes.")
    unmarked = "utf-16-be" if data[:1] == b"\0" else "utf-16-le" if data[1:2] == b"\0" else "utf-8-sig"
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), unmarked)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None


class _Builder:
    def __init__(self, path: Path, stream: Iterator[Any]) -> None:
        self._path, self._stream = path, stream
        self._anchors: dict[str, Item | None] = {}  # None while it is being read

    def document(self) -> Item:
        items = []
        for event in self._stream:
            if isinstance(event, events.NodeEvent) and (item := self._item(event, 1)).value is not None:
                items.append(item)
        if not items:
            raise self._error(1, "the file is empty. `codegen init` writes a starter config")
        if len(items) > 1:
            raise self._error(items[1].line, "a second document starts here, and a config is one document")
        return items[0]

    def _error(self, line: int, message: str) -> ConfigError:
        return ConfigError(f"{self._path}:{line}: {message}.")

    def _item(self, event: Any, depth: int) -> Item:
        line = event.start_mark.line + 1
        if isinstance(event, events.AliasEvent):
            item = self._anchors.get(event.anchor)
            if item is None:
                fault = "refers to itself" if event.anchor in self._anchors else "has no anchor above it"
                raise self._error(line, f"the alias *{event.anchor} {fault}")
            self._check_depth(depth + item.depth, line)
            return item
        self._check_depth(depth, line)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._error(line, f"tags such as {event.tag} are not supported")
        if event.anchor:
            self._anchors[event.anchor] = None
        if isinstance(event, events.ScalarEvent):
            if stray := _NOT_TEXT.search(event.value):
                raise self._error(line, f"the escape {stray[0]!a} is not a character of text")
            item = Item(event.value if event.style or event.tag else _scalar(event.value), line)
            item.characters, item.text_line = len(event.value), (line + 1) * (event.style == "|")
        else:
            item = self._collection(isinstance(event, events.MappingStartEvent), line, depth)
        if event.anchor:
            self._anchors[event.anchor] = item
        return item

    def _check_depth(self, depth: int, line: int) -> None:
        if depth > MAX_DEPTH:
            raise self._error(line, f"this is nested too deeply; the limit is {MAX_DEPTH} levels")

    def _collection(self, is_mapping: bool, line: int, depth: int) -> Item:
        item = Item(None, line)
        own: dict[str | int, Item] = {}
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            child = self._item(event, depth + 1)
            key: str | int = len(own)
            if is_mapping:
                if child.children or isinstance(child.value, dict | list):
                    raise self._error(child.line, "a key must be a name. Quote text that starts with a bracket")
                key, value = str(child.value), self._item(next(self._stream), depth + 1)
                if key in own:
                    raise self._error(child.line, f"'{key}' is given twice; it is first on line {own[key].line}")
                child = replace(value, line=child.line, characters=child.characters + value.characters)
            own[key] = child
            item.size, item.depth = item.size + child.size, max(item.depth, child.depth + 1)
            item.characters += child.characters
            if item.size > MAX_VALUES or item.characters > MAX_CHARACTERS:
                limit = f"{MAX_VALUES:,} values" if item.size > MAX_VALUES else f"{MAX_CHARACTERS:,} characters"
                raise self._error(line, f"with its aliases expanded, this is over the limit of {limit}")
            if len(own) > MAX_KERNELS:
                raise self._error(child.line, f"this is over the limit of {MAX_KERNELS:,} entries")
        if merge := own.pop("<<", None):
            for source in reversed(merge.children.values()) if isinstance(merge.value, list) else [merge]:
                if not isinstance(source.value, dict):
                    raise self._error(merge.line, "'<<' takes a mapping, or a list of them")
                item.children |= source.children
        item.children |= own
        values = {key: child.value for key, child in item.children.items()}
        item.value = values if is_mapping else list(values.values())
        return item


def _scalar(text: str) -> Any:
    """No key takes a fraction, so `1.5` stays text and is refused where a number is due."""
    if re.fullmatch(r"[-+]?[0-9][0-9_]{0,24}", text):
        return int(text.replace("_", ""))
    return _WORDS.get(text.lower(), text)
