"""Kernels on the GEMM skeleton: the config keys that they share, their defaults, and the kernel that they describe."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import PlainValidator, WithJsonSchema

from runtime import epilogue
from runtime.dtypes import DTYPES
from runtime.epilogue import Epilogue
from runtime.errors import ArgumentError, ArgumentTypeError
from runtime.formats import PRECISIONS, Format
from runtime.manifest import Entry, Kernel, Parameter
from runtime.quantized.layout import GROUP_SIZES, STAGE, TERMS
from runtime.schedule import RASTERS, SCHEDULES, choice_of

from .. import epilogue_cpp, hopper
from ..config import fields
from ..config.fields import Count, Expression, Flag, KernelConfig, OperandTypes, Stages
from ..errors import RuleError
from ..hopper import Budget, Gather, Geometry
from ..render import CPP_TYPES, Design, Signature
from . import common

# Tried in order where the config is silent. K is for 16-bit elements, and is scaled for others.
DEFAULT_TILES = (
    (128, 256, 64),
    (128, 128, 64),
    (192, 128, 64),
    (256, 64, 64),
    (64, 192, 64),
    (128, 64, 64),
    (64, 64, 64),
)
DEFAULT_WARPS = ((8, 1), (12, 1), (4, 1), (4, 2), (8, 2), (16, 1), (4, 3), (4, 4))

# Where B goes through registers.
TURNED_TILES = ((128, 128, 64), (64, 128, 64), (32, 128, 64), (64, 64, 64), (16, 128, 64))
TURNED_WARPS = ((1, 8), (1, 4), (1, 12))

_PTX_TYPES = {"fp16": "F16", "int8": "S8"}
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
    GATHER: ClassVar[Gather | None] = None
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
    """The warps along M and N that work on one tile. Along M they come in warpgroups of 4."""
    cluster: Annotated[tuple[int, ...], PlainValidator(fields.extents((2, 1))), fields.extents_schema(2)] = (2, 1)
    """The blocks along M and N that share their loads by multicast."""
    stages: Stages = "auto"
    """The tiles of A and B in flight."""
    pingpong: Flag = False
    """Two teams of warps take turns on tiles, which hides the epilogue."""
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
    signature = _signature(config, geometry, budget, mainloop)
    cluster = math.prod(config.cluster)
    entry = Entry(f"{op}_{config.name}", budget.threads, cluster, budget.shared_bytes, tuple(signature.parameters))
    context = {
        "struct": common.struct_name(family, common.struct_name(op, "")),
        "geometry": geometry,
        "budget": budget,
        "extended": geometry.instruction_n not in hopper.COMMON_INSTRUCTION_N,
        "instruction": _instruction(geometry),
        "stored_type": _stored_type(geometry.out_dtype),
        **epilogue_context(formula, geometry.format, geometry.out_dtype),
    }
    kernel = Kernel(config.name, family, op, config.arch or "sm_90a", spec, entry)
    return Design(kernel, config.TEMPLATE, signature.lines, context)


def advice(config: SkeletonConfig, key: str) -> str:
    options: dict[str, Sequence[tuple[int, ...]]] = {
        "tile": list(
            itertools.product((16, 32, 48, 96, *range(64, 513, 64)), range(8, 513, 8), (16, 32, 64, 128, 256))
        ),
        "warps": (*DEFAULT_WARPS, *TURNED_WARPS),
        "cluster": list(itertools.product((1, 2, 4), repeat=2)),
    }
    return common.advice(config, key, _fit, options, hopper.MAX_STAGES)


def tunings(config: SkeletonConfig) -> list[dict[str, Any]]:
    form = types_of(config)[0]
    turned = hopper.product_for(form, config.orders()["b"] == "col") in hopper.TURNED
    rows, columns = (16, 32, 48, 96) * turned + (64, 128, 192, 256), (*range(32, 257, 32), 112)
    tiles = itertools.product(rows, columns, dict.fromkeys(hopper.tile_depth(form, k) for k in (64, 128)))
    choices = itertools.product(tiles, itertools.product((1, 2), repeat=2), (False, True))
    return [dict(zip(("tile", "cluster", "pingpong"), values, strict=True)) for values in choices]


def _fit(config: SkeletonConfig) -> tuple[Geometry, Budget]:
    """Fills in the tile and warps that the config leaves out, with the first that pass the rules."""
    form, out_dtype, formula, operands = types_of(config)
    k_major = config.orders()["a"] == "row", config.orders()["b"] == "col"
    turned = hopper.product_for(form, k_major[1]) in hopper.TURNED
    default_warps = TURNED_WARPS if turned else ((4, 1), (8, 1), (4, 2)) if config.pingpong else DEFAULT_WARPS
    default_tiles = [(m, n, hopper.tile_depth(form, k)) for m, n, k in (TURNED_TILES if turned else DEFAULT_TILES)]
    # With auto, a tile that leaves no registers for the reduction is data-parallel.
    sharing = {"auto": (True, False), "data_parallel": (False,)}.get(_schedule(config), (True,))
    choices = itertools.product(
        [config.tile] if config.tile else default_tiles, [config.warps] if config.warps else default_warps, sharing
    )
    fixed = (config.cluster, config.stages, config.pingpong, form, out_dtype, *k_major, formula, operands)
    geometries = (Geometry(tile, warps, *fixed, shares_tiles, config.GATHER) for tile, warps, shares_tiles in choices)
    return common.first_legal(geometries, hopper.budget, chose_warps=bool(config.warps))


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


def _instruction(geometry: Geometry) -> str:
    form = geometry.format
    types = "".join(_PTX_TYPES.get(name, name.upper()) for name in form.stored[:: -1 if geometry.turned else 1])
    start = f"MMA_64x{geometry.instruction_n}x{32 // form.size}_{'S32' if form.integer else 'F32'}{types}"
    if form.bits:
        return f"{start}_RS<Major::K, Major::K>"
    if form.size == 2:
        a, b = ("Major::K" if x else "Major::MN" for x in (geometry.a_k_major, geometry.b_k_major))
        return f"{start}_SS<{a}, {b}>"
    return f"{start}_{'RS' if geometry.turned else 'SS'}_TN" + "<>" * (not form.integer)


def _signature(
    config: SkeletonConfig, geometry: Geometry, budget: Budget, mainloop: Callable[[Signature], object]
) -> Signature:
    signature = Signature()

    def tensor_map(name: str, dtype: str, box: hopper.Box) -> Signature:
        return signature.tensor_map(Parameter(name, "tensor_map", dtype, (box.inner, box.outer, 1), box.swizzle))

    for name in ("a", "b", "b_up")[: 2 + geometry.epilogue.gated]:
        box = budget.a if name == "a" else budget.b
        if name != "a" and geometry.format.bits:
            factors = Parameter(
                f"{name}_factors", "tensor_map", geometry.format.a, (box.inner, len(TERMS), box.outer, 1), 0
            )
            signature.pointer(name, "const char").tensor_map(factors).line()
            continue
        dtype = "fp32" if geometry.format.split else geometry.format.stored[name != "a"]
        tensor_map(name, dtype, box)
        tensor_map(f"{name}_edge", dtype, box).scalars("int32", f"{name}_batched").line()
    if geometry.format.bits:
        signature.scalars("int32", "first_plane", "group_shift", "b_columns", "b_slabs", "b_repeat", "b_count").line()
    mainloop(signature)
    tensor_map("d", geometry.out_dtype, budget.store).scalars("int32", "d_mapped").line()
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
