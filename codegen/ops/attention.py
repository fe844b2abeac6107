"""Attention: its config keys, its defaults, and the kernel that they describe."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, PlainValidator, StrictStr, WithJsonSchema

from runtime import epilogue
from runtime.dtypes import ALL_DTYPES, dtype_name
from runtime.epilogue import SCORE, SEQUENCE_ARRAYS, Epilogue
from runtime.manifest import Entry, Kernel, Parameter
from runtime.ops.attention import AttentionRequest
from runtime.ops.attention_arguments import MAX_EXTENT, MAX_HEAD_DIM

from .. import epilogue_cpp, hopper, hopper_attention
from ..config import fields
from ..config.fields import Counts, KernelConfig, Section, Stages
from ..errors import RuleError
from ..hopper_attention import Budget, Geometry
from ..render import CPP_TYPES, Design, Signature
from . import calls, common
from .attention_explain import describe as describe
from .attention_explain import explain as explain
from .attention_verify import verify as verify
from .common import helpers as helpers

# The first of each list that passes the rules. A causal tile wastes less on the diagonal with fewer keys.
_SHORT_TILES = ((128, 128), (128, 112), (128, 96), (128, 80), (128, 64), (128, 48), (128, 32), (64, 64), (64, 32))
_LONG_TILES = ((128, 176), (128, 160), (128, 144), *_SHORT_TILES)
_NARROW_TILES = ((192, 128), *_SHORT_TILES)  # a small head has so much softmax that it takes a third warpgroup to hide
_DECODE_TILES = ((64, 128), (64, 64), (64, 32))


def _head_dim(value: object) -> int:
    if (size := fields.count(value)) % 8 or size > MAX_HEAD_DIM:
        raise ValueError(f"expected a multiple of 8, up to {MAX_HEAD_DIM}, not {size}.")
    return size


def _causal(value: object) -> bool | str:
    with contextlib.suppress(ValueError):
        return fields.flag(value)
    word = fields.choice(("true", "false", "bottom_right", "top_left"))(value)
    return word == "bottom_right" or word


def _operand_type(value: object) -> str:
    return fields.choice(list(ALL_DTYPES))(dtype_name(value))


HeadDim = Annotated[
    int,
    PlainValidator(_head_dim),
    WithJsonSchema({"type": "integer", "minimum": 8, "maximum": MAX_HEAD_DIM, "multipleOf": 8}),
]


class AttentionShapes(Section):
    """Every combination of these sizes."""

    batch: Counts = (1,)
    heads: Counts
    group: Counts = (1,)
    """The query heads that share a head of K and V."""
    queries: Counts
    keys: Counts


Shapes = AttentionShapes


class Config(KernelConfig):
    """Fused attention, forward."""

    TILING: ClassVar = ("tile", "warps", "stages")
    SWEEPABLE: ClassVar = ("dtype", "head_dim", "head_dim_v", "layout", "tile", "warps", "stages", "causal")

    dtype: Annotated[str, PlainValidator(fields.dtype), WithJsonSchema(fields.DTYPE_SCHEMA)]
    """Of Q, K, V and the output: fp16 or bf16."""
    head_dim: HeadDim
    """The columns of Q and K."""
    head_dim_v: HeadDim | None = None
    """The columns of V and the output. The default is head_dim."""
    layout: Annotated[
        dict[str, str],
        PlainValidator(fields.by_key(("v",), fields.order)),
        WithJsonSchema(fields.by_key_schema(("v",), {"enum": ["row", "col"]})),
    ] = {}
    """With v: col, the keys of V are contiguous."""
    tile: Annotated[tuple[int, ...], PlainValidator(fields.extents((128, 128))), fields.extents_schema(2)] = ()
    """The queries of a block, and the keys that it takes at a time."""
    warps: Annotated[tuple[int, ...], PlainValidator(fields.extents((8, 1))), fields.extents_schema(2)] = ()
    """The warps along the queries, in warpgroups of 4, and 1 along the keys."""
    stages: Stages = "auto"
    """The blocks of K and of V in flight."""
    causal: Annotated[
        bool | str, PlainValidator(_causal), WithJsonSchema({"enum": [False, True, "bottom_right", "top_left"]})
    ] = False
    """The mask of a call by name that does not give its own."""
    score: Annotated[StrictStr, AfterValidator(lambda source: epilogue.parse(source, SCORE).text)] | None = None
    """An expression over the scaled score s, such as s + slope[h] * (j - i)."""
    operands: Annotated[
        dict[str, str],
        PlainValidator(fields.by_key(None, _operand_type)),
        WithJsonSchema({"type": "object", "additionalProperties": {"type": "string", "examples": list(ALL_DTYPES)}}),
    ] = {}
    """The types of the score's arrays. The default is dtype."""
    shapes: tuple[AttentionShapes, ...] = ()
    """The problems that `codegen verify` runs."""


call = calls.attention


def design(config: Config, family: str) -> Design:
    geometry, budget = _fit(config)
    score = epilogue.parse(config.score, SCORE)
    operands = common.operand_types(score, SCORE, config.operands, config.dtype)
    spec = {
        "dtype": config.dtype,
        "head_dim": geometry.head_dim,
        "head_dim_v": geometry.head_dim_v,
        "layout": {"v": "row", **config.layout},
        "tile": geometry.tile,
        "warps": geometry.warps,
        "stages": budget.stages,
        "causal": config.causal,
        "score": score.text,
        "operands": operands,
        "shapes": common.problems(config.shapes),
    }
    signature = _signature(config.dtype, budget, score, operands)
    entry = Entry(f"attention_{config.name}", budget.threads, 1, budget.shared_bytes, tuple(signature.parameters))
    context = {
        "struct": common.struct_name(family, "Attention"),
        "budget": budget,
        "extended": not {geometry.tile[1], budget.width_v} <= set(hopper.COMMON_INSTRUCTION_N),
        "score": score,
        "expression": epilogue_cpp.expression(score, sixteen_bit_output=False),
    }
    kernel = Kernel(config.name, family, "attention", config.arch or "sm_90a", spec, entry)
    return Design(kernel, "attention.cu.j2", signature.lines, context)


def fault(spec: dict[str, Any], shape: dict[str, int]) -> str:
    if shape["heads"] % shape["group"]:
        return f"{shape['heads']} heads do not make groups of {shape['group']}."
    if max(shape["batch"] * shape["heads"] * shape["queries"], shape["keys"]) > MAX_EXTENT:
        return f"the rows of q, and the keys, must each number at most {MAX_EXTENT:,}."
    return ""


def advice(config: Config, key: str) -> str:
    options = {
        "tile": list(itertools.product(range(64, 257, 64), range(16, 257, 16))),
        "warps": [(8, 1), (12, 1), (4, 1)],
    }
    return common.advice(config, key, _fit, options, hopper_attention.MAX_STAGES)


def tunings(config: Config) -> list[dict[str, Any]]:
    return [{"tile": tile} for tile in itertools.product((64, 128, 192), range(32, 257, 16))]


def candidates(request: AttentionRequest) -> list[Design]:
    """At most three: for long sequences, for short or causal ones, and for decoding."""
    return list(
        _candidates(
            request.dtype,
            request.head_dim,
            request.head_dim_v,
            request.layout["v"],
            request.score,
            tuple(sorted(request.operands.items())),
        )
    )


@functools.lru_cache(maxsize=1024)
def _candidates(
    dtype: str, head_dim: int, head_dim_v: int, order: str, score: str, operands: tuple[tuple[str, str], ...]
) -> tuple[Design, ...]:
    keys: dict[str, Any] = {"dtype": dtype, "head_dim": head_dim, "head_dim_v": head_dim_v, "layout": {"v": order}}
    base = Config.model_construct(name="", op="attention", score=score, operands=dict(operands), **keys)
    words = [dtype, f"d{head_dim}" + f"v{head_dim_v}" * (head_dim_v != head_dim), *["vcol"] * (order == "col")]
    words += [common.formula_tag(score, dict(operands))] * (score != "s")

    def legal(tiles: tuple[tuple[int, int], ...]) -> Iterator[Design]:
        for tile in tiles:
            name = "_".join([*words, hopper.times(tile)])
            with contextlib.suppress(RuleError):
                yield design(base.model_copy(update={"name": name, "tile": tile}), name)

    firsts = (next(legal(tiles), None) for tiles in (_default_tiles(base), _SHORT_TILES, _DECODE_TILES))
    return tuple({found.kernel.name: found for found in firsts if found}.values())


def _default_tiles(config: Config) -> tuple[tuple[int, int], ...]:
    if max(config.head_dim, config.head_dim_v or 0) <= 64:
        return _NARROW_TILES
    return _SHORT_TILES if config.causal else _LONG_TILES


def _fit(config: Config) -> tuple[Geometry, Budget]:
    """Fills in the tile and warps that the config leaves out, with the first that pass the rules."""
    if config.dtype not in ("fp16", "bf16"):
        raise RuleError("dtype", f"attention takes fp16 or bf16, not {config.dtype}.")
    score = epilogue.parse(config.score, SCORE)
    sizes = config.head_dim, config.head_dim_v or config.head_dim
    rest = config.layout.get("v", "row") == "row", None if score.text == "s" else len(score.arrays)
    tiles = [config.tile] if config.tile else [*_default_tiles(config), *((192, keys) for keys in (96, 64, 32))]
    layouts = [config.warps] if config.warps else [(8, 1), (12, 1), (4, 1)]
    geometries = (Geometry(*choices, config.stages, *sizes, *rest) for choices in itertools.product(tiles, layouts))
    return common.first_legal(geometries, hopper_attention.budget, chose_warps=bool(config.warps))


def _signature(dtype: str, budget: Budget, score: Epilogue, operands: dict[str, str]) -> Signature:
    signature = Signature()
    run = hopper_attention.RUN
    for name, box in (("q", budget.q), ("k", budget.k), ("v", budget.v)):
        boxes = {"q": (1, box.outer, 1)} if name == "q" else {name: (box.outer, 1, 1), f"{name}_run": (run, 1, 1)}
        for key, outer in boxes.items():
            signature.tensor_map(Parameter(key, "tensor_map", dtype, (box.inner, *outer), box.swizzle))
        signature.scalars("int32", f"{name}_by_batch", f"{name}_by_head").line()
    for name, element in (("out", CPP_TYPES[dtype]), ("lse", "float")):
        signature.pointer(name, element).scalars("int64", *(f"{name}_{x}_stride" for x in ("batch", "head", "query")))
        signature.line()
    signature.scalars("float32", "scale").scalars("int32", "left", "right", "top_left").line()
    signature.scalars("int32", "batches", "queries", "keys", "group", "page_size", "run")
    signature.scalars("int64", "page_table_batch_stride").line()
    for index, name in enumerate(SEQUENCE_ARRAYS):
        signature.pointer(name, "const int").scalars("int32", f"{name}_stride")
        if index % 2:
            signature.line()
    signature.scalars("int32", "head_tiles", "pack", "pack_reciprocal", "tile_queries", "query_rows").line()
    signature.scalars("int32", "section", "whole_tiles", "splits", "chunk").pointer("tickets", "uint64_t").line()
    signature.pointer("counters", "uint64_t").pointer("partials", "float").pointer("partial_sums", "float")
    signature.scalars("int32", "slot_rows").line()
    for name, kind in score.operands:
        if kind == "scalar":
            signature.scalars("float32", f"x_{name}")
        else:
            signature.pointer(f"x_{name}", f"const {CPP_TYPES[operands[name]]}")
        if kind not in ("scalar", "device_scalar"):
            signature.scalars("int64", *(f"{axis}_stride_{name}" for axis in "bhi"))
        if "j" in kind:
            signature.scalars("int32", f"j_bytes_{name}")
        signature.line()
    return signature
