"""Kernels on the GEMM skeleton: the config keys that they share, their defaults, and the kernel that they describe."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import PlainValidator, WithJsonSchema

from runtime import epilogue
from runtime.epilogue import Epilogue
from runtime.errors import ArgumentError
from runtime.manifest import Entry, Kernel, Parameter
from runtime.schedule import RASTERS, SCHEDULES, choice_of

from .. import epilogue_cpp, hopper
from ..config import fields
from ..config.fields import Count, Expression, Flag, KernelConfig, OperandTypes, Stages
from ..errors import RuleError
from ..hopper import Budget, Geometry
from ..render import CPP_TYPES, Design, Signature
from . import common

# Tried in order where the config is silent.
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

_DTYPE_KEYS = ("a", "b", "out")


class SkeletonConfig(KernelConfig):
    TILING: ClassVar = ("tile", "warps", "cluster", "stages", "pingpong", "schedule", "splits", "raster")
    GATHERS: ClassVar = False

    dtype: Annotated[
        dict[str, str],
        PlainValidator(fields.by_key(_DTYPE_KEYS, fields.dtype, everywhere=("a", "b"))),
        WithJsonSchema({"anyOf": [fields.DTYPE_SCHEMA, fields.by_key_schema(_DTYPE_KEYS, fields.DTYPE_SCHEMA)]}),
    ]
    """One type, or those of a, b and out."""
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
        "dtype": {"a": geometry.dtype, "b": geometry.dtype, "out": geometry.out_dtype},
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
    signature = _signature(geometry, budget, mainloop)
    cluster = math.prod(config.cluster)
    entry = Entry(f"{op}_{config.name}", budget.threads, cluster, budget.shared_bytes, tuple(signature.parameters))
    context = {
        "struct": common.struct_name(family, op.capitalize()),
        "geometry": geometry,
        "budget": budget,
        "extended": geometry.instruction_n not in hopper.COMMON_INSTRUCTION_N,
        **epilogue_context(formula, geometry.out_dtype),
    }
    kernel = Kernel(config.name, family, op, config.arch or "sm_90a", spec, entry)
    return Design(kernel, f"{op}.cu.j2", signature.lines, context)


def advice(config: SkeletonConfig, key: str) -> str:
    options: dict[str, Sequence[tuple[int, ...]]] = {
        "tile": list(itertools.product(range(64, 513, 64), range(8, 513, 8), (16, 32, 64, 128, 256))),
        "warps": DEFAULT_WARPS,
        "cluster": list(itertools.product((1, 2, 4), repeat=2)),
    }
    return common.advice(config, key, _fit, options, hopper.MAX_STAGES)


def _fit(config: SkeletonConfig) -> tuple[Geometry, Budget]:
    """Fills in the tile and warps that the config leaves out, with the first that pass the rules."""
    dtype, out_dtype, formula, operands = types_of(config)
    k_major = config.orders()["a"] == "row", config.orders()["b"] == "col"
    default_warps = ((4, 1), (8, 1), (4, 2)) if config.pingpong else DEFAULT_WARPS
    # With auto, a tile that leaves no registers for the reduction is data-parallel.
    sharing = {"auto": (True, False), "data_parallel": (False,)}.get(_schedule(config), (True,))
    choices = itertools.product(
        [config.tile] if config.tile else DEFAULT_TILES, [config.warps] if config.warps else default_warps, sharing
    )
    fixed = (config.cluster, config.stages, config.pingpong, dtype, out_dtype, *k_major, formula, operands)
    geometries = (Geometry(tile, warps, *fixed, shares_tiles, config.GATHERS) for tile, warps, shares_tiles in choices)
    return common.first_legal(geometries, hopper.budget, chose_warps=bool(config.warps))


def _schedule(config: SkeletonConfig) -> str:
    try:
        return choice_of(None if config.splits and config.schedule == "auto" else config.schedule, config.splits)[0]
    except ArgumentError as error:
        raise RuleError("splits", str(error)) from None


def types_of(config: SkeletonConfig) -> tuple[str, str, Epilogue, dict[str, str]]:
    """Those of the inputs and the output, the epilogue, and those of its operands."""
    given, formula = config.dtype, epilogue.parse(config.epilogue)
    inputs = {given[key] for key in ("a", "b") if key in given}
    if len(inputs) != 1 or not inputs <= {"fp16", "bf16"}:
        got = " and ".join(sorted(inputs)) or "not given"
        raise RuleError("dtype", f"a and b must both be fp16 or both be bf16, and are {got}. Only out may be fp32.")
    (dtype,) = inputs
    out_dtype = given.get("out", dtype)
    return dtype, out_dtype, formula, common.operand_types(formula, epilogue.EPILOGUE, config.operands, out_dtype)


def epilogue_context(formula: Epilogue, out_dtype: str) -> dict[str, Any]:
    """What a template needs to write the epilogue."""
    expression = epilogue_cpp.expression(formula, out_dtype != "fp32")
    return {"formula": formula, "expression": expression, "needed": functools.partial(epilogue_cpp.needed, formula)}


def _signature(geometry: Geometry, budget: Budget, mainloop: Callable[[Signature], object]) -> Signature:
    signature = Signature()

    def tensor_map(name: str, dtype: str, box: hopper.Box) -> Signature:
        return signature.tensor_map(Parameter(name, "tensor_map", dtype, (box.inner, box.outer, 1), box.swizzle))

    for name in ("a", "b", "b_up")[: 2 + geometry.epilogue.gated]:
        box = budget.a if name == "a" else budget.b
        tensor_map(name, geometry.dtype, box)
        tensor_map(f"{name}_edge", geometry.dtype, box).scalars("int32", f"{name}_batched").line()
    mainloop(signature)
    tensor_map("d", geometry.out_dtype, budget.store).scalars("int32", "d_mapped").line()
    signature.pointer("d_data", CPP_TYPES[geometry.out_dtype]).scalars("int64", "d_stride", "d_batch_stride").line()
    signature.scalars("int32", "m", "n", "k").line()
    signature.scalars("int32", "tiles_m", "tiles_n", "batches", "band", "along_n", "k_tiles").line()
    if geometry.shares_tiles:
        signature.scalars("int32", "whole_tiles", "splits", "head", "tail_workers").line()
        signature.pointer("counters", "uint64_t").pointer("partials", "float").scalars("int32", "finishers").line()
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
