"""Attention: its config keys, its defaults, and the kernel that they describe."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, PlainValidator, StrictStr, WithJsonSchema

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core.manifest import Entry, Kernel
from cutlass_codegen.runtime.dtypes import ALL_DTYPES, dtype_name
from cutlass_codegen.runtime.epilogue import SCORE, SEQUENCE_ARRAYS, Epilogue
from cutlass_codegen.runtime.ops.attention import AttentionRequest
from cutlass_codegen.runtime.ops.attention_arguments import MAX_EXTENT, MAX_HEAD_DIM

from .. import epilogue_cpp, rules
from ..config import fields
from ..config.fields import Counts, KernelConfig, Section, Stages
from ..errors import RuleError
from ..render import CPP_TYPES, Design, Signature
from ..rules.attention import MAX_STAGES, Budget, Geometry
from ..rules.gemm import times
from . import calls, common
from .attention_explain import describe as describe
from .attention_explain import explain as explain
from .attention_verify import verify as verify
from .common import helpers as helpers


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
    SWEEPABLE: ClassVar = ("dtype", "head_dim", "head_dim_v", "layout", "tile", "warps", "stages", "causal", "arch")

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
    """The warps along the queries, on sm_90a in warpgroups of 4, and 1 along the keys."""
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
    signature = _signature(geometry, score, operands)
    entry = Entry(
        f"attention_{config.name}", budget.threads, 1, budget.shared_bytes, tuple(signature.parameters), budget.resident
    )
    context = {
        "struct": common.struct_name(family, "Attention"),
        "budget": budget,
        "geometry": geometry,
        "folder": rules.of(config.target).folder,
        "score": score,
        "expression": epilogue_cpp.expression(score, sixteen_bit_output=False),
    }
    kernel = Kernel(config.name, family, "attention", config.target, spec, entry, "attention.cu.j2")
    return Design(kernel, signature.lines, context)


def fault(spec: dict[str, Any], shape: dict[str, int]) -> str:
    if shape["heads"] % shape["group"]:
        return f"{shape['heads']} heads do not make groups of {shape['group']}."
    if max(shape["batch"] * shape["heads"] * shape["queries"], shape["keys"]) > MAX_EXTENT:
        return f"the rows of q, and the keys, must each number at most {MAX_EXTENT:,}."
    return ""


def advice(config: Config, key: str) -> str:
    options = {
        "tile": list(itertools.product((*range(64, 257, 64), 32, 16), range(16, 257, 16))),
        "warps": rules.of(config.target).attention.WARPS,
    }
    return common.advice(config, key, _fit, options, MAX_STAGES)


def tunings(config: Config) -> list[dict[str, Any]]:
    return _geometry(config).tunings()


def candidates(request: AttentionRequest, arch: str) -> list[Design]:
    """At most three: for long sequences, for short or causal ones, and for decoding."""
    return list(
        _candidates(
            arch,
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
    arch: str, dtype: str, head_dim: int, head_dim_v: int, order: str, score: str, operands: tuple[tuple[str, str], ...]
) -> tuple[Design, ...]:
    keys: dict[str, Any] = {"dtype": dtype, "head_dim": head_dim, "head_dim_v": head_dim_v, "layout": {"v": order}}
    base = Config.model_construct(name="", op="attention", arch=arch, score=score, operands=dict(operands), **keys)
    words = [dtype, f"d{head_dim}" + f"v{head_dim_v}" * (head_dim_v != head_dim), *["vcol"] * (order == "col")]
    words += [common.formula_tag(score, dict(operands))] * (score != "s")

    def legal(use: Literal["long", "short", "decode"]) -> Iterator[Design]:
        for tile in _geometry(base).tiles(use):
            name = "_".join(filter(None, [*words, times(tile), common.arch_tag(arch)]))
            with contextlib.suppress(RuleError):
                yield design(base.model_copy(update={"name": name, "tile": tile}), name)

    firsts = (next(found, None) for found in (legal("long"), legal("short"), legal("decode")))
    return tuple({found.kernel.name: found for found in firsts if found}.values())


def _geometry(config: Config) -> Geometry:
    """With what the config gives, which the rules have not seen."""
    if config.dtype not in ("fp16", "bf16"):
        raise RuleError("dtype", f"attention takes fp16 or bf16, not {config.dtype}.")
    score = epilogue.parse(config.score, SCORE)
    sizes = config.dtype, config.head_dim, config.head_dim_v or config.head_dim
    rest = config.layout.get("v", "row") == "row", None if score.text == "s" else len(score.arrays)
    return rules.of(config.target).attention(config.target, config.tile, config.warps, config.stages, *sizes, *rest)


def _fit(config: Config) -> tuple[Geometry, Budget]:
    """Fills in the tile and warps that the config leaves out, with the first that pass the rules."""
    given = _geometry(config)
    tiles = [config.tile] if config.tile else given.tiles("causal" if config.causal else "long")
    choices = itertools.product(tiles, [config.warps] if config.warps else given.WARPS)
    geometries = (dataclasses.replace(given, tile=tile, warps=warps) for tile, warps in choices)
    return common.first_legal(geometries, lambda x: x.budget(), chose_warps=bool(config.warps))


def _signature(geometry: Geometry, score: Epilogue, operands: dict[str, str]) -> Signature:
    signature = Signature()
    for name in "qkv":
        geometry.add_input(signature, name)
        signature.line()
    for name, element in (("out", CPP_TYPES[geometry.dtype]), ("lse", "float")):
        signature.pointer(name, element).scalars("int64", *(f"{name}_{x}_stride" for x in ("batch", "head", "query")))
        signature.line()
    signature.scalars("float32", "scale").scalars("int32", "left", "right", "top_left").line()
    signature.scalars("int32", "batches", "queries", "keys", "group", "page_size")
    signature.scalars("int64", "page_table_batch_stride").line()
    for index, name in enumerate(SEQUENCE_ARRAYS):
        signature.pointer(name, "const int").scalars("int32", f"{name}_stride")
        if index % 2:
            signature.line()
    signature.scalars("int32", "head_tiles", "pack", "pack_reciprocal", "tile_queries").line()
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
