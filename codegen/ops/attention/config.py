"""Attention's config keys."""

import contextlib
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, PlainValidator, StrictStr, WithJsonSchema

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.ops.attention.choose import MAX_EXTENT
from cutlass_codegen.runtime.ops.attention.infer import LATENT, MAX_HEAD_DIM, WIDE
from cutlass_codegen.runtime.ops.attention.spec import SCORE

from ...config import fields
from ...config.fields import Counts, Flag, KernelConfig, OperandTypes, Section, Stages


def _head_dim(value: object) -> int:
    if ((size := fields.count(value)) % 8 or size > MAX_HEAD_DIM) and size not in (WIDE, LATENT):
        raise ValueError(f"expected a multiple of 8, up to {MAX_HEAD_DIM}, or {WIDE} or {LATENT}, not {size}.")
    return size


def _causal(value: object) -> bool | str:
    with contextlib.suppress(ValueError):
        return fields.flag(value)
    word = fields.choice(("true", "false", "bottom_right", "top_left"))(value)
    return word == "bottom_right" or word


HeadDim = Annotated[
    int,
    PlainValidator(_head_dim),
    WithJsonSchema({"enum": [*range(8, MAX_HEAD_DIM + 1, 8), WIDE, LATENT]}),
]


class AttentionShapes(Section):
    """Every combination of these sizes."""

    batch: Counts = (1,)
    heads: Counts
    group: Counts = (1,)
    """The query heads that share a head of K and V."""
    queries: Counts
    keys: Counts


class SharedConfig(KernelConfig):
    """The keys that the forward and the backward pass both have."""

    DIALECT: ClassVar = SCORE
    OF_CALLS: ClassVar = ("window", "sinks", "scale", "paged", "page_size", "page_table", "kv_lengths")

    dtype: Annotated[str, PlainValidator(fields.dtype), WithJsonSchema(fields.DTYPE_SCHEMA)]
    """Of Q, K, V and the output: fp16 or bf16. On sm_90a it may be e4m3 or e5m2, and the output is then bf16."""
    mask: Flag = False
    """The kernel serves the calls that have mask= or indices=, and only those."""
    dropout: Flag = False
    """The kernel serves the calls that have dropout=, and only those."""
    head_dim: HeadDim
    """The columns of Q and K."""
    head_dim_v: HeadDim | None = None
    """The columns of V and the output. The default is head_dim, or 512 beside 576."""
    stages: Stages = "auto"
    """The blocks of K and of V in flight."""
    causal: Annotated[
        bool | str, PlainValidator(_causal), WithJsonSchema({"enum": [False, True, "bottom_right", "top_left"]})
    ] = False
    """The mask of a call by name that does not give its own."""
    score: Annotated[StrictStr, AfterValidator(lambda source: epilogue.parse(source, SCORE).text)] | None = None
    """An expression over the scaled score s, such as s + slope[h] * (j - i)."""
    operands: OperandTypes = {}
    """The types of the score's arrays. The default is dtype."""
    shapes: tuple[AttentionShapes, ...] = ()
    """The problems that `codegen verify` runs."""


class Config(SharedConfig):
    """Fused attention, forward."""

    TILING: ClassVar = ("tile", "warps", "stages", "wide_v", "programmatic_launch")
    SWEEPABLE: ClassVar = (
        "dtype",
        "kv_dtype",
        "mask",
        "dropout",
        "head_dim",
        "head_dim_v",
        "layout",
        *TILING,
        "causal",
        "arch",
    )

    kv_dtype: Annotated[str, PlainValidator(fields.dtype), WithJsonSchema(fields.DTYPE_SCHEMA)] | None = None
    """Of K and V, if they are e4m3 or e5m2 instead. They may then have scales."""
    layout: Annotated[
        dict[str, str],
        PlainValidator(fields.by_key(("v",), fields.order)),
        WithJsonSchema(fields.by_key_schema(("v",), {"enum": ["row", "col"]})),
    ] = {}
    """With v: col, the keys of V are contiguous."""
    tile: Annotated[tuple[int, ...], PlainValidator(fields.extents((128, 128))), fields.extents_schema(2)] = ()
    """The queries of a block, and the keys that it takes at a time."""
    warps: Annotated[tuple[int, ...], PlainValidator(fields.extents((8, 1))), fields.extents_schema(2)] = ()
    """The warps along the queries, and along the keys, which only a tile of 16 shares out."""
    wide_v: Flag = False
    """Beside a Q of fp8, a helper first copies V to fp16. That is quicker for long prompts, and takes no pages."""
    backward: Flag = False
    """Also emits the kernel for its gradients."""


def fault(spec: dict[str, Any], shape: dict[str, int]) -> str:
    if shape["heads"] % shape["group"]:
        return f"{shape['heads']} heads do not make groups of {shape['group']}."
    if max(shape["batch"] * shape["heads"] * shape["queries"], shape["keys"]) > MAX_EXTENT:
        return f"the rows of q, and the keys, must each number at most {MAX_EXTENT:,}."
    return ""
