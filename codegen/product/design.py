"""Applies the rules to the config of a kernel on the GEMM skeleton, fills in its defaults, and describes the kernel."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core.errors import ArgumentError, ArgumentTypeError
from cutlass_codegen.runtime.core.manifest import Entry, Kernel
from cutlass_codegen.runtime.dtypes import DTYPES
from cutlass_codegen.runtime.epilogue import Epilogue
from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.product import bind, weights
from cutlass_codegen.runtime.product.schedule import choice_of
from cutlass_codegen.runtime.quantized.layout import STAGE

from .. import designing
from ..abi import Signature
from ..errors import RuleError
from ..language import cpp
from ..render import CPP_TYPES, Design
from ..targets import target_for
from ..targets.product import MAX_STAGES, Budget, Geometry
from .config import SkeletonConfig


def design_product(config: SkeletonConfig, family: str, op: str, keys: dict[str, Any]) -> Design:
    """`keys` are the operation's own, and go into the spec too."""
    geometry, budget = _fit(config)
    formula = geometry.epilogue
    schedule = _schedule(config) if geometry.shares_tiles else "data_parallel"
    spec = {
        "dtype": {"a": geometry.format.a.dtype, "b": geometry.format.b.dtype, "out": geometry.out_dtype},
        "precision": config.precision,
        **({"group_size": geometry.format.b.block} if geometry.format.quantized else {}),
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
    signature = _signature(config, geometry)
    sizes = budget.threads, math.prod(geometry.cluster), budget.shared_bytes
    entry = Entry(f"{op}_{config.name}", *sizes, tuple(signature.parameters), budget.resident)
    context = {
        "struct": designing.struct_name(family, designing.struct_name(op, "")),
        "geometry": geometry,
        "budget": budget,
        "folder": geometry.skeleton,
        "stored_type": _stored_type(geometry.out_dtype),
        **epilogue_context(formula, geometry.format, geometry.out_dtype),
    }
    kernel = Kernel(config.name, family, op, config.target, spec, entry, config.TEMPLATE, geometry.skeleton)
    return Design(kernel, signature, context)


def advice(config: SkeletonConfig, key: str) -> str:
    options: dict[str, Sequence[tuple[int, ...]]] = {
        "tile": list(
            itertools.product((16, 32, 48, 96, *range(64, 513, 64)), range(8, 513, 8), (16, 32, 64, 128, 256))
        ),
        "warps": [*itertools.product((8, 4, 2, 1, 12, 16), (1, 2, 4, 8, 3, 12))],
        "cluster": list(itertools.product((1, 2, 4), repeat=2)),
    }
    return designing.advice(config, key, _fit, options, MAX_STAGES)


def helpers(spec: dict[str, Any]) -> list[str]:
    return ["repack", "quantize", "reorder"] if spec.get("group_size") else ["repack"]


def tunings(config: SkeletonConfig) -> list[dict[str, Any]]:
    return _fit(config)[0].tunings()


def geometry_of(config: SkeletonConfig) -> Geometry:
    """With what the config gives, which the rules have not seen."""
    form, out_dtype, formula, operands = types_of(config)
    target = target_for(config.target)
    kind, k_major = target.product, (config.orders()["a"] == "row", config.orders()["b"] == "col")
    tiling = config.tile, config.warps, config.cluster or kind.CLUSTER, config.stages, config.pingpong
    return kind(
        config.target,
        target.name,
        *tiling,
        form,
        out_dtype,
        *k_major,
        formula,
        operands,
        False,
        config.GATHERS.get(target.name),
    )


def _fit(config: SkeletonConfig) -> tuple[Geometry, Budget]:
    """Fills in the tile and warps that the config leaves out, with the first that pass the rules."""
    given = geometry_of(config)
    # With auto, a tile that leaves no registers for the reduction is data-parallel.
    sharing = {"auto": (True, False), "data_parallel": (False,)}.get(_schedule(config), (True,))
    tiled = [given] if config.tile else [dataclasses.replace(given, tile=tile) for tile in given.default_tiles()]
    roomy = [x for x in tiled if x.may_hold_stages()]
    curable = ("tile", "warps", "stages") if roomy else ("tile", "warps")
    geometries = (
        dataclasses.replace(x, warps=warps, shares_tiles=shares_tiles)
        for x in roomy or tiled
        for warps, shares_tiles in itertools.product([config.warps] if config.warps else x.default_warps(), sharing)
    )
    return designing.first_legal(geometries, lambda x: x.budget(), bool(config.warps), curable)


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
        form = Format.of(a, given.get("b", a), config.precision, block=config.group_size or STAGE)
    except (ArgumentError, ArgumentTypeError) as error:
        raise RuleError("precision" if isinstance(error, ArgumentError) else "dtype", str(error)) from None
    if config.group_size and not form.quantized:
        raise RuleError("group_size", "only a quantized b has groups: int4 or int8, beside an a of fp16 or bf16.")
    if (out_dtype := given.get("out", form.default_out)) not in DTYPES:
        raise RuleError("dtype", f"only b can be {out_dtype}.")
    default = "fp32" if DTYPES[out_dtype].size == 1 else out_dtype
    return form, out_dtype, formula, designing.operand_types(formula, config.DIALECT, config.operands, default)


def epilogue_context(formula: Epilogue, form: Format, out_dtype: str) -> dict[str, Any]:
    """What a template needs to write the epilogue. A bare int32 sum is `exact`."""
    expression = cpp.expression(formula, DTYPES[out_dtype].size < 4)
    exact = form.integer and (out_dtype, formula.text) == ("int32", "acc")
    expression = expression if exact else cpp.stored(expression, out_dtype)
    needed = functools.partial(cpp.needed, formula)
    return {"formula": formula, "expression": expression, "exact": exact, "needed": needed}


def _stored_type(out_dtype: str) -> str:
    return CPP_TYPES["fp32" if out_dtype == "int32" else out_dtype]


def _signature(config: SkeletonConfig, geometry: Geometry) -> Signature:
    signature = Signature()
    geometry.add_input(signature, "a")
    config.add_loads(signature, geometry)
    for prefix in bind.B_PARTS[: geometry.sums]:
        geometry.add_input(signature, prefix)
    if geometry.format.quantized:
        signature.add(weights.WeightShape)
    config.add_mainloop(signature, geometry)
    geometry.add_store(signature)
    signature.add(bind.Output, element=_stored_type(geometry.out_dtype), same_line=True)
    signature.add(bind.Sizes).add(*config.SCHEDULE)
    if geometry.shares_tiles:
        signature.add(config.SHARING).add(bind.Scratch)
    add_operands(signature, geometry.epilogue, geometry.operands, bind.OperandStride, bind.OperandBatches)
    return signature


def add_operands(signature: Signature, formula: Epilogue, dtypes: dict[str, str], *strides: type) -> None:
    for name, kind in formula.operands:
        if kind == "scalar":
            signature.add(bind.ScalarOperand, prefix=name)
        elif kind == "device_scalar":  # the kernel loads it into a variable of the usual name
            signature.add(bind.OperandData, prefix=name, element=CPP_TYPES[dtypes[name]], renamed=f"address_{name}")
        else:
            signature.add(bind.OperandData, *strides, prefix=name, element=CPP_TYPES[dtypes[name]])
