"""The kinds of value in a config. Each accepts the spellings that people use, and describes them for editors."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, PlainValidator, StrictStr, WithJsonSchema

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.compile import toolchain
from cutlass_codegen.runtime.core.archs import ARCHS, HOPPER, OLDEST, capability_of
from cutlass_codegen.runtime.core.errors import suggestion
from cutlass_codegen.runtime.core.manifest import NAME
from cutlass_codegen.runtime.dtypes import ALL_DTYPES, DTYPES, dtype_name
from cutlass_codegen.runtime.epilogue import Dialect
from cutlass_codegen.runtime.formats import FLOAT4_GROUPS, takes_depth
from cutlass_codegen.runtime.quantized.layout import GROUP_SIZES, STAGE

MAX_NAME = 64
_ARCH = {"enum": list(ARCHS)}
_COUNT = {"type": "integer", "minimum": 1}
_NAMED_BLOCKS = {"row": (1, -1), "column": (-1, 1), "tensor": (-1, -1)}
BLOCK_SCHEMA = {"type": ["array", "string"], "examples": [[1, 128], [128, 128], *_NAMED_BLOCKS]}

Value = TypeVar("Value")


def show(value: object, depth: int = 2) -> str:
    """The start of a value, as it would be written in YAML."""
    if isinstance(value, list | tuple | dict) and not depth:
        return "..."
    if isinstance(value, list | tuple):
        return f"[{', '.join(show(item, depth - 1) for item in value[:8])}{', ...' * (len(value) > 8)}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key[:80]}: {show(item, depth - 1)}" for key, item in list(value.items())[:8]) + "}"
    if isinstance(value, str):
        return repr(value[:80])
    return "nothing" if value is None else str(value).lower()


def word_of(value: object) -> str:
    """For comparing with our keywords. A list is never written out, because aliases can make it vast."""
    return "" if isinstance(value, list | dict) else str(value).strip().lower()


def choice(options: Sequence[str], aliases: dict[str, str] | None = None) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = word_of(value).replace("-", "_")
        word = (aliases or {}).get(word, word)
        if word not in options:
            fault = "there is no value" if value is None else f"{show(value)} is not known"
            raise ValueError(f"{fault}. {suggestion(word, options)}")
        return word

    return parse


def count(value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value.strip()):
        value = int(value)
    if type(value) is not int or not 1 <= value < 2**31:
        raise ValueError(f"expected a whole number from 1 to 2^31 - 1, not {show(value)}.")
    return value


def extents(example: Sequence[int], each: Callable[[object], int] = count) -> Callable[[object], tuple[int, ...]]:
    def parse(value: object) -> tuple[int, ...]:
        parts = re.split("[xX\N{MULTIPLICATION SIGN}*,]", value.strip("() ")) if isinstance(value, str) else value
        if not isinstance(parts, list | tuple) or len(parts) != len(example):
            spellings = f"{show(example)} or {'x'.join(map(str, example))}"
            raise ValueError(f"expected {len(example)} numbers, as in {spellings}, not {show(value)}.")
        return tuple(map(each, parts))

    return parse


def extents_schema(length: int) -> WithJsonSchema:
    as_list = {"type": "array", "items": _COUNT, "minItems": length, "maxItems": length}
    return WithJsonSchema({"anyOf": [as_list, {"type": "string"}]})


def by_key(
    keys: Sequence[str] | None, parse: Callable[[object], Value], everywhere: Sequence[str] = ()
) -> Callable[[object], dict[str, Value]]:
    """A mapping with some of `keys`. A single value stands for each key in `everywhere`."""

    def parse_all(value: object) -> dict[str, Value]:
        if everywhere and isinstance(value, str):
            return dict.fromkeys(everywhere, parse(value))
        if not isinstance(value, dict):
            raise ValueError(f"expected a mapping{' of ' + ', '.join(keys) if keys else ''}, not {show(value)}.")
        for key in value:
            if keys and key not in keys:
                raise ValueError(f"unknown key '{key}'. {suggestion(key, keys)}")
        return {key: parse(item) for key, item in value.items()}

    return parse_all


def by_key_schema(keys: Sequence[str], values: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": dict.fromkeys(keys, values), "additionalProperties": False}


def dtype(value: object) -> str:
    return choice(list(DTYPES))(dtype_name(value) if word_of(value) else value)


def operand_dtype(value: object) -> str:
    return choice(list(ALL_DTYPES))(dtype_name(value) if word_of(value) else value)


def input_dtype(value: object) -> str:
    """Of A or B, where a quantized weight has more."""
    return choice([*DTYPES, "int4", *FLOAT4_GROUPS], {"i4": "int4", "uint4": "int4"})(
        dtype_name(value) if word_of(value) else value
    )


def scale_blocks(value: object) -> dict[str, tuple[int, ...]]:
    """Of `a [M, K]` and `b [K, N]`."""

    def block(item: object) -> tuple[int, ...]:
        if named := _NAMED_BLOCKS.get("column" if (word := word_of(item)) == "col" else word):
            return named
        return extents((1, 128), lambda part: -1 if word_of(part) == "-1" else count(part))(item)

    blocks = by_key(("a", "b"), block)(value)
    for key, sizes in blocks.items():
        if not takes_depth(depth := sizes[key == "a"]):
            raise ValueError(
                f"{key} has {depth} along K, and must have 128, a greater power of two, or -1 for all of K."
            )
    return blocks


def group_size(value: object) -> int:
    """Groups of a stage or more are all the same to a kernel."""
    if value is None or word_of(value) in ("-1", "none", "channel"):
        return STAGE
    if (size := count(value)) not in (*GROUP_SIZES, *FLOAT4_GROUPS.values()):
        raise ValueError(f"expected 32, 64, 128, 256 or 'channel', not {size}.")
    return min(size, STAGE)


DTYPE_SCHEMA = {"type": "string", "examples": list(DTYPES)}
order = choice(("row", "col"), {"row_major": "row", "column": "col", "col_major": "col", "column_major": "col"})


def arch(value: object) -> str:
    """No near name is suggested, because a near architecture is no use.

    Past Hopper, the kernels use no instruction that is one architecture's own, so sm_100a and sm_100f mean sm_100.
    """
    name = re.sub(r"^sm[-_]?(?:([0-9]{3})[af]$)?", r"sm_\1", word_of(value))
    if name not in ARCHS and not (capability_of(name) >= OLDEST and name in toolchain.architectures()):
        known = ", ".join(f"{key} ({facts.cards})" for key, facts in ARCHS.items())
        raise ValueError(f"{show(value)} is not known. Choose from: {known}.")
    return name


def _archs(value: object) -> tuple[str, ...]:
    if not (given := value.split(",") if isinstance(value, str) else value if isinstance(value, list) else [value]):
        raise ValueError("the list is empty.")
    return tuple(dict.fromkeys(map(arch, given)))


def _name(value: str) -> str:
    if not NAME.fullmatch(value) or len(value) > MAX_NAME:
        raise ValueError(f"{show(value)} must be a letter followed by letters, digits or '_', {MAX_NAME} at most.")
    return value


def _stages(value: object) -> int | Literal["auto"]:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    try:
        return count(value)
    except ValueError:
        raise ValueError(f"expected a whole number or 'auto', not {show(value)}.") from None


def flag(value: object) -> bool:
    word = word_of(value)
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError(f"expected true or false, not {show(value)}.")
    return word in ("true", "yes", "on")


def _counts(value: object) -> tuple[int, ...]:
    return tuple(map(count, value if isinstance(value, list) and value else [value]))


Name = Annotated[
    StrictStr,
    AfterValidator(_name),
    WithJsonSchema({"type": "string", "pattern": f"^{NAME.pattern}$", "maxLength": MAX_NAME}),
]
Count = Annotated[int, PlainValidator(count), WithJsonSchema(_COUNT)]
Counts = Annotated[
    tuple[int, ...], PlainValidator(_counts), WithJsonSchema({"anyOf": [_COUNT, {"type": "array", "items": _COUNT}]})
]
Flag = Annotated[bool, PlainValidator(flag), WithJsonSchema({"type": "boolean"})]
Stages = Annotated[
    int | Literal["auto"], PlainValidator(_stages), WithJsonSchema({"anyOf": [_COUNT, {"const": "auto"}]})
]
StagesOrNone = Annotated[
    int | Literal["auto"],
    PlainValidator(lambda value: 0 if word_of(value) == "0" else _stages(value)),
    WithJsonSchema({"anyOf": [_COUNT, {"enum": [0, "auto"]}]}),
]
Archs = Annotated[
    tuple[str, ...],
    PlainValidator(_archs),
    WithJsonSchema({"anyOf": [_ARCH, {"type": "array", "items": _ARCH, "minItems": 1}]}),
]
Arch = Annotated[str, PlainValidator(arch), WithJsonSchema(_ARCH)]
Expression = Annotated[StrictStr, AfterValidator(lambda source: epilogue.parse(source).text)]
OperandTypes = Annotated[
    dict[str, str],
    PlainValidator(by_key(None, operand_dtype)),
    WithJsonSchema({"type": "object", "additionalProperties": {"type": "string", "examples": list(ALL_DTYPES)}}),
]
OutputTypes = Annotated[
    dict[str, str],
    PlainValidator(by_key(None, dtype)),
    WithJsonSchema({"type": "object", "additionalProperties": DTYPE_SCHEMA}),
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)


class KernelConfig(Section):
    """The keys that every operation has."""

    DIALECT: ClassVar[Dialect]  # of its epilogue or score, whose key has the dialect's name
    SWEEPABLE: ClassVar[tuple[str, ...]] = ()
    TILING: ClassVar[tuple[str, ...]] = ()  # those that change a kernel's speed, and not the calls that it serves
    OF_CALLS: ClassVar[tuple[str, ...]] = ()  # what users may take for keys, and every kernel leaves to its calls

    name: Name
    """What the kernel is called, in Python and on disk."""
    op: str
    arch: Arch | None = None
    """Overrides the file's architecture. It may be a list too."""
    sweep: dict[str, list[Any]] = {}
    """Lists of values for other keys. Each legal combination becomes a kernel."""
    programmatic_launch: Flag = True
    """From sm_90 on, it may start while the kernel before it ends."""
    template: StrictStr | None = None
    """Your own Jinja template, relative to the config. It may extend ours."""
    params: dict[str, Any] = {}
    """Values for that template."""

    @property
    def target(self) -> str:
        return self.arch or HOPPER

    def given(self) -> dict[str, Any]:
        """The keys that it sets, as `model_construct` takes them."""
        return {key: value for key, value in self if key in self.model_fields_set}

    def fixes(self, key: str) -> bool:
        """Whether the config gives it a value, which the tuner then leaves alone."""
        return key in self.model_fields_set and getattr(self, key) != "auto"
