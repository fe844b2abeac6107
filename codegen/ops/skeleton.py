"""Kernels on the GEMM skeleton: the config keys that they share, their defaults, and the kernel that they describe."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import PlainValidator, WithJsonSchema

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core.errors import ArgumentError, ArgumentTypeError
from cutlass_codegen.runtime.core.manifest import Entry, Kernel
from cutlass_codegen.runtime.dtypes import DTYPES
from cutlass_codegen.runtime.epilogue import Epilogue
from cutlass_codegen.runtime.formats import PRECISIONS, Format
from cutlass_codegen.runtime.quantized.layout import GROUP_SIZES, STAGE
from cutlass_codegen.runtime.schedule import RASTERS, SCHEDULES, choice_of

from .. import epilogue_cpp, rules
from ..config import fields
from ..config.fields import Count, Expression, Flag, KernelConfig, OperandTypes, Stages
from ..errors import RuleError
from ..render import CPP_TYPES, Design, Signature
from ..rules.gemm import MAX_STAGES, Budget, Geometry
from . import common

_DTYPE_KEYS = ("a", "b", "out")


class SkeletonConfig(KernelConfig):
    TILING: ClassVar[tuple[str, ...]] = (
        "tile",
        "warps",
        "cluster",
        "stages",
        "pingpong",
        "schedule",
        "splits",
        "raster",
    )
    TEMPLATE: ClassVar = "gemm.cu.j2"
    MAINLOOP: ClassVar = "tiled"
    DIALECT: ClassVar = epilogue.EPILOGUE
    SCHEDULE_PARAMETERS: ClassVar[tuple[str, ...]] = ("tiles_m", "tiles_n", "batches", "band", "along_n", "k_tiles")
    SHARING_PARAMETERS: ClassVar[tuple[str, ...]] = ("whole_tiles", "splits", "head", "tail_workers", "finishers")

    dtype: Annotated[
        dict[str, str],
        PlainValidator(fields.by_key(_DTYPE_KEYS, fields.factor_dtype, everywhere=("a", "b"))),
        WithJsonSchema({"anyOf": [fields.DTYPE_SCHEMA, fields.by_key_schema(_DTYPE_KEYS, fields.DTYPE_SCHEMA)]}),
    ]
    """One type, or those of a, b and out. Beside fp16 or bf16, a b of int4 or int8 is a quantized weight."""
    group_size: Annotated[
        int | None, PlainValidator(fields.group_size), WithJsonSchema({"enum": [*GROUP_SIZES, "channel", None]})
    ] = None
    """The rows of a quantized b that share a scale. The default, 128, also serves 256 and a whole column."""
    precision: Annotated[str, PlainValidator(fields.choice(PRECISIONS)), WithJsonSchema({"enum": list(PRECISIONS)})] = (
        "full"
    )
    """tf32 multiplies fp32 as tf32, and fast lets tensor cores keep the whole of an fp8 sum."""
    tile: Annotated[tuple[int, ...], PlainValidator(fields.extents((128, 256, 64))), fields.extents_schema(3)] = ()
    """M, N and K of one block's tile."""
    warps: Annotated[tuple[int, ...], PlainValidator(fields.extents((8, 1))), fields.extents_schema(2)] = ()
    """The warps along M and N that work on one tile. On sm_90a they come in warpgroups of 4 along M."""
    cluster: Annotated[tuple[int, ...], PlainValidator(fields.extents((2, 1))), fields.extents_schema(2)] = ()
    """On sm_90a, the blocks along M and N that share their loads by multicast. The default is [2, 1]."""
    stages: Stages = "auto"
    """The tiles of A and B in flight."""
    pingpong: Flag = False
    """On sm_90a, two teams of warps take turns on tiles, which hides the epilogue."""
    schedule: Annotated[str, PlainValidator(fields.choice(SCHEDULES)), WithJsonSchema({"enum": list(SCHEDULES)})] = (
        "auto"
    )
    """How the work is divided among the SMs. With auto, the cost model chooses for each call."""
    splits: Count | None = None
    """The parts that split_k cuts each tile's K into. Without it, the cost model chooses."""
    raster: Annotated[str, PlainValidator(fields.choice(RASTERS)), WithJsonSchema({"enum": list(RASTERS)})] = "auto"
    """The axis along which consecutive tiles lie."""
    epilogue: Expression | None = None
    """An expression over acc, or over gate and up, such as gelu(acc + bias[n])."""
    operands: OperandTypes = {}
    """The types of the epilogue's arrays. The default is the output's."""

    def orders(self) -> dict[str, str]:
        """The layouts of A and B."""
        return {"a": "row", "b": "col"}


def design(
    config: SkeletonConfig, family: str, op: str, keys: dict[str, Any], mainloop: Callable[[Signature], object]
) -> Design:
    """`keys` go into the spec too, and `mainloop` adds the parameters that only it takes."""
    geometry, budget = _fit(config)
    formula = geometry.epilogue
    schedule = _schedule(config) if geometry.shares_tiles else "data_parallel"
    spec = {
        "dtype": {"a": geometry.format.a, "b": geometry.format.b, "out": geometry.out_dtype},
        "precision": config.precision,
        **({"group_size": geometry.format.group} if geometry.format.bits else {}),
        "layout": config.orders(),
        "tile": geometry.tile,
        "warps": geometry.warps,
        "cluster": geometry.cluster,
        "stages": budget.stages,
        "pingpong": config.pingpong,
        "schedule": schedule,
        "splits": config.splits,
        "raster": config.raster,
        "epilogue": formula.text,
        "operands": geometry.operands,
        **keys,
    }
    signature = _signature(config, geometry, mainloop)
    sizes = budget.threads, math.prod(geometry.cluster), budget.shared_bytes
    entry = Entry(f"{op}_{config.name}", *sizes, tuple(signature.parameters), budget.resident)
    context = {
        "struct": common.struct_name(family, common.struct_name(op, "")),
        "geometry": geometry,
        "budget": budget,
        "folder": rules.of(config.target).folder,
        "stored_type": _stored_type(geometry.out_dtype),
        **epilogue_context(formula, geometry.format, geometry.out_dtype),
    }
    kernel = Kernel(config.name, family, op, config.target, spec, entry, config.TEMPLATE)
    return Design(kernel, signature.lines, context)


def advice(config: SkeletonConfig, key: str) -> str:
    options: dict[str, Sequence[tuple[int, ...]]] = {
        "tile": list(
            itertools.product((16, 32, 48, 96, *range(64, 513, 64)), range(8, 513, 8), (16, 32, 64, 128, 256))
        ),
        "warps": [*itertools.product((8, 4, 2, 1, 12, 16), (1, 2, 4, 8, 3, 12))],
        "cluster": list(itertools.product((1, 2, 4), repeat=2)),
    }
    return common.advice(config, key, _fit, options, MAX_STAGES)


def tunings(config: SkeletonConfig) -> list[dict[str, Any]]:
    return _fit(config)[0].tunings()


def geometry_of(config: SkeletonConfig) -> Geometry:
    """With what the config gives, which the rules have not seen."""
    form, out_dtype, formula, operands = types_of(config)
    kind, k_major = rules.of(config.target).gemm, (config.orders()["a"] == "row", config.orders()["b"] == "col")
    tiling = config.tile, config.warps, config.cluster or kind.CLUSTER, config.stages, config.pingpong
    return kind(config.target, *tiling, form, out_dtype, *k_major, formula, operands, False, config.MAINLOOP)


def _fit(config: SkeletonConfig) -> tuple[Geometry, Budget]:
    """Fills in the tile and warps that the config leaves out, with the first that pass the rules."""
    given = geometry_of(config)
    # With auto, a tile that leaves no registers for the reduction is data-parallel.
    sharing = {"auto": (True, False), "data_parallel": (False,)}.get(_schedule(config), (True,))
    tiled = [given] if config.tile else [dataclasses.replace(given, tile=tile) for tile in given.default_tiles()]
    geometries = (
        dataclasses.replace(x, warps=warps, shares_tiles=shares_tiles)
        for x in tiled
        for warps, shares_tiles in itertools.product([config.warps] if config.warps else x.default_warps(), sharing)
    )
    return common.first_legal(geometries, lambda x: x.budget(), chose_warps=bool(config.warps))


def _schedule(config: SkeletonConfig) -> str:
    try:
        return choice_of(None if config.splits and config.schedule == "auto" else config.schedule, config.splits)[0]
    except ArgumentError as error:
        raise RuleError("splits", str(error)) from None


def types_of(config: SkeletonConfig) -> tuple[Format, str, Epilogue, dict[str, str]]:
    """Those of the inputs and the output, the epilogue, and those of its operands."""
    given, formula = config.dtype, epilogue.parse(config.epilogue, config.DIALECT)
    if not (a := given.get("a", given.get("b"))):
        raise RuleError("dtype", "the type of a and b is not given.")
    try:
        form = Format.checked(a, given.get("b", a), config.precision, group=config.group_size or STAGE)
    except (ArgumentError, ArgumentTypeError) as error:
        raise RuleError("precision" if isinstance(error, ArgumentError) else "dtype", str(error)) from None
    if config.group_size and not form.bits:
        raise RuleError("group_size", "only a quantized b has groups: int4 or int8, beside an a of fp16 or bf16.")
    if (out_dtype := given.get("out", form.default_out)) not in DTYPES:
        raise RuleError("dtype", f"only b can be {out_dtype}.")
    default = "fp32" if DTYPES[out_dtype].size == 1 else out_dtype
    return form, out_dtype, formula, common.operand_types(formula, config.DIALECT, config.operands, default)


def epilogue_context(formula: Epilogue, form: Format, out_dtype: str) -> dict[str, Any]:
    """What a template needs to write the epilogue. A bare int32 sum is `exact`."""
    expression = epilogue_cpp.expression(formula, DTYPES[out_dtype].size < 4)
    exact = form.integer and (out_dtype, formula.text) == ("int32", "acc")
    expression = expression if exact else epilogue_cpp.stored(expression, out_dtype)
    needed = functools.partial(epilogue_cpp.needed, formula)
    return {"formula": formula, "expression": expression, "exact": exact, "needed": needed}


def _stored_type(out_dtype: str) -> str:
    return CPP_TYPES["fp32" if out_dtype == "int32" else out_dtype]


def _signature(config: SkeletonConfig, geometry: Geometry, mainloop: Callable[[Signature], object]) -> Signature:
    signature = Signature()
    for name in ("a", "b", "b_up")[: 1 + geometry.sums]:
        geometry.add_factor(signature, name)
        signature.line()
    if geometry.format.bits:
        signature.scalars("int32", "first_plane", "group_shift", "b_columns", "b_slabs", "b_repeat", "b_count").line()
    mainloop(signature)
    geometry.add_store(signature)
    signature.scalars("int32", "d_mapped").line()
    signature.pointer("d_data", _stored_type(geometry.out_dtype)).scalars("int64", "d_stride", "d_batch_stride").line()
    signature.scalars("int32", "m", "n", "k").line()
    signature.scalars("int32", *config.SCHEDULE_PARAMETERS).line()
    if geometry.shares_tiles:
        signature.scalars("int32", *config.SHARING_PARAMETERS).line()
        signature.pointer("counters", "uint64_t").pointer("partials", "float").line()
    return add_operands(signature, geometry.epilogue, geometry.operands, "stride", "batch_stride")


def add_operands(signature: Signature, formula: Epilogue, types: dict[str, str], *strides: str) -> Signature:
    for name, kind in formula.operands:
        if kind == "scalar":
            signature.scalars("float32", f"x_{name}").line()
            continue
        element = f"const {CPP_TYPES[types[name]]}"
        if kind == "device_scalar":
            signature.pointer(f"x_{name}", element, f"address_{name}").line()
        else:
            signature.pointer(f"x_{name}", element).scalars("int64", *(f"{stride}_{name}" for stride in strides)).line()
    return signature
