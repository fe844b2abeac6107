"""Applies the rules to the config of a kernel on the GEMM skeleton, fills in its defaults, and describes the kernel."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core.archs import HOPPER_SKELETON
from cutlass_codegen.runtime.core.errors import ArgumentError, ArgumentTypeError, suggestion
from cutlass_codegen.runtime.core.manifest import Entry, Kernel
from cutlass_codegen.runtime.dtypes import DTYPES, FLOATS, FP8, INTEGERS
from cutlass_codegen.runtime.epilogue import MAIN, Epilogue
from cutlass_codegen.runtime.formats import FLOAT4_GROUPS, Format, scales_in
from cutlass_codegen.runtime.product import bind, nibbles, scales, weights
from cutlass_codegen.runtime.product.schedule import choice_of
from cutlass_codegen.runtime.product.spec import INVARIANT_RUN, Types
from cutlass_codegen.runtime.quantized.layout import GROUP_SIZES, STAGE

from .. import designing
from ..abi import Signature
from ..errors import RuleError
from ..render import Design
from ..targets import target_for
from ..targets.epilogue import period_to_keep
from ..targets.product import MAX_STAGES, Budget, Geometry, widths_for
from ..targets.unstaged.empty import Geometry as EmptyGeometry
from . import ports
from .calls import formula_of
from .config import SkeletonConfig


def design_product(config: SkeletonConfig, family: str, op: str, keys: dict[str, Any]) -> Design:
    """`keys` are the operation's own, and go into the spec too."""
    geometry, budget = _fit(config)
    types, strip = geometry.types, geometry.strip
    schedule = _schedule(config) if geometry.shares_tiles else "data_parallel"
    spec = {
        **type_keys(types),
        "layout": config.orders(),
        "tile": geometry.tile,
        "warps": geometry.warps,
        "cluster": geometry.cluster,
        **({"cluster_k": config.cluster_k} if config.cluster_k > 1 else {}),
        "stages": budget.stages,
        "pingpong": config.pingpong,
        "schedule": schedule,
        "splits": config.splits,
        "raster": config.raster,
        **({"swizzle": config.swizzle} if config.swizzle else {}),
        **({"strip": tuple(strip)} if types.outputs else {}),
        **({"invariant": True} if _has_fixed_runs(config, geometry) else {}),
        **({"late_bytes": late} if (late := geometry.late_bytes(budget.lookahead)) else {}),
        **keys,
    }
    ways = (
        budget.lookahead,
        geometry.keeps_periods,
        config.GROUPED,
        config.SIDE_BY_SIDE,
        _has_fixed_runs(config, geometry),
    )
    joining = ports.Joining(types, strip.columns, geometry.stored_columns, geometry.add_map, *ways)
    signature = _signature(config, geometry, joining)
    sizes = budget.threads, math.prod(geometry.cluster) * config.cluster_k, budget.shared_bytes
    entry = Entry(f"{op}_{config.name}", *sizes, tuple(signature.parameters), budget.resident)
    context = {
        "struct": designing.struct_name(family, designing.struct_name(op, "")),
        "geometry": geometry,
        "budget": budget,
        "folder": geometry.skeleton,
        **ports.program_context(signature, joining),
    }
    kernel = Kernel(config.name, family, op, config.target, spec, entry, config.template_name(), geometry.skeleton)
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
    reduces = any(x.reduction and x.kind != "block" for x in formula_of(spec).statements)
    integers = "group_size" in spec and spec["dtype"]["b"] not in FLOAT4_GROUPS
    preparing = "sum_groups" if spec["dtype"]["a"] in FP8 else "reorder"
    optional = {"to_scaled": "scales" in spec, "total": reduces, "pad_channels": "addends" in spec}
    return ["repack", *("quantize", preparing) * integers, *(name for name, needed in optional.items() if needed)]


def tunings(config: SkeletonConfig) -> list[dict[str, Any]]:
    return _fit(config)[0].tunings()


def geometry_of(config: SkeletonConfig) -> Geometry:
    """With what the config gives, which the rules have not seen."""
    types, target = types_of(config), target_for(config.target, config.stages)
    if (empty := config.is_empty()) and config.stages != 0:
        raise RuleError("empty", "a kernel that multiplies nothing has stages: 0.")
    kind, k_major = (
        EmptyGeometry if empty else target.product,
        (config.orders()["a"] == "row", config.orders()["b"] == "col"),
    )
    cluster = config.cluster or (kind.CLUSTER if config.cluster_k == 1 else (1, 1))
    tiling = config.tile, config.warps, cluster, config.stages, config.pingpong
    return kind(
        config.target,
        target.name,
        *tiling,
        types,
        *k_major,
        False,
        config.gather(target.name),
        config.cluster_k,
        empty=empty,
    )


def _fit(config: SkeletonConfig) -> tuple[Geometry, Budget]:
    """Fills in the tile and warps that the config leaves out, with the first that pass the rules."""
    given = geometry_of(config)
    # With auto, a tile that leaves no registers for the reduction is data-parallel.
    sharing = {"auto": (True, False)[config.stages == 0 :], "data_parallel": (False,)}.get(_schedule(config), (True,))
    defaults = ((m, width, k) for m, n, k in given.default_tiles() for width in widths_for(given.epilogue, n))
    tiled = [given] if config.tile else [dataclasses.replace(given, tile=tile) for tile in dict.fromkeys(defaults)]
    roomy = [x for x in tiled if x.may_hold_stages()]
    curable = ("tile", "warps", "stages") if roomy else ("tile", "warps")
    geometries = (
        variant
        for x in roomy or tiled
        for warps in ([config.warps] if config.warps else x.default_warps())
        for variant in _variants(dataclasses.replace(x, warps=warps), sharing)
    )
    return designing.first_legal(geometries, lambda x: _budget(config, x), bool(config.warps), curable)


def _budget(config: SkeletonConfig, geometry: Geometry) -> Budget:
    budget = geometry.budget()
    if _has_fixed_runs(config, geometry) and (columns := geometry.strip.columns) % INVARIANT_RUN:
        raise RuleError(
            "tile", f"a warp would have {columns} columns, and invariant needs a multiple of {INVARIANT_RUN}."
        )
    return budget


def _has_fixed_runs(config: SkeletonConfig, geometry: Geometry) -> bool:
    return config.invariant and geometry.types.reduces_rows


def _variants(geometry: Geometry, sharing: Sequence[bool]) -> Iterator[Geometry]:
    """Registers are better spent on an operand's period than on sharing tiles."""
    periodic = any(map(period_to_keep, geometry.epilogue.nodes())) and geometry.skeleton == HOPPER_SKELETON
    for keeps_periods, shares_tiles in itertools.product([True] * periodic + [False], sharing):
        yield dataclasses.replace(geometry, shares_tiles=shares_tiles, keeps_periods=keeps_periods)


def _schedule(config: SkeletonConfig) -> str:
    try:
        return choice_of(None if config.splits and config.schedule == "auto" else config.schedule, config.splits)[0]
    except ArgumentError as error:
        raise RuleError("splits", str(error)) from None


def types_of(config: SkeletonConfig) -> Types:
    """With every default filled in."""
    given, formula = config.dtype, epilogue.parse(config.epilogue, config.DIALECT)
    if not (a := given.get("a", given.get("b"))):
        raise RuleError("dtype", "the type of a and b is not given.")
    try:
        form = Format.of(
            a, given.get("b", a), config.precision, block=config.group_size or STAGE, scales=scales_in(config.scales)
        )
    except (ArgumentError, ArgumentTypeError) as error:
        raise RuleError("precision" if isinstance(error, ArgumentError) else "dtype", str(error)) from None
    if config.group_size and not form.quantized:
        raise RuleError("group_size", "only a quantized b has groups: int4 or int8, beside an a of fp16, bf16 or fp8.")
    if form.float4 and config.group_size not in (None, form.b.block):
        raise RuleError("group_size", f"{form.b.dtype} always has groups of {form.b.block}.")
    if form.quantized and not form.float4 and form.b.block not in GROUP_SIZES:
        raise RuleError("group_size", f"only nvfp4 has groups of {form.b.block}. Integers have 32, 64, 128 or 256.")
    if (out := given.get("out", config.outputs.get(MAIN, form.default_out))) not in DTYPES:
        raise RuleError("dtype", f"only b can be {out}.")
    operands, outputs = _operand_types(config, formula, out), _output_types(config, formula, out)
    out = out if MAIN in formula.outputs else form.default_out
    return Types(form, out, formula.text, tuple(operands.items()), tuple(outputs.items()), config.further_products())


def type_keys(types: Types) -> dict[str, Any]:
    """For a spec, which leaves out those that the kernel has no use for."""
    return {key: x for key, x in types.keys().items() if x or key not in ("group_size", "scales", "outputs", "addends")}


def _operand_types(config: SkeletonConfig, formula: Epilogue, out: str) -> dict[str, str]:
    """An index is int32 by default, and so is what is compared with `m` or `n` themselves."""
    comparisons = (x.args for x in formula.nodes() if x.op in epilogue.COMPARISONS)
    compared = {x.text for sides in comparisons if {"m", "n"} & {*map(str, sides)} for x in sides}
    given = dict.fromkeys({*formula.integers, *compared} & {*formula.arrays}, "int32") | config.operands
    operands = designing.operand_types(formula, config.DIALECT, given, "fp32" if DTYPES[out].size == 1 else out)
    for name in sorted(name for name in formula.integers if operands[name] not in INTEGERS):
        reason = f"{name} is {operands[name]}. In an index, or under // or %, it must be int32 or int64."
        raise RuleError("operands", reason)
    return operands


def _output_types(config: SkeletonConfig, formula: Epilogue, out: str) -> dict[str, str]:
    for name, dtype in config.outputs.items():
        if name not in formula.outputs:
            reason = f"'{name}' is not an output of the epilogue. {suggestion(name, formula.outputs)}"
            raise RuleError("outputs", reason)
        if name == MAIN and dtype != out:
            raise RuleError("outputs", f"out is {dtype} here, and {out} in dtype.")
        if formula.outputs[name].reduction and dtype not in FLOATS:
            raise RuleError("outputs", f"{name} is {dtype}, and a reduction must be fp16, bf16 or fp32.")
    return {x.name: config.outputs.get(x.name, "fp32" if x.reduction else out) for x in formula.named_outputs}


def _signature(config: SkeletonConfig, geometry: Geometry, joining: ports.Joining) -> Signature:
    signature = Signature()
    geometry.add_input(signature, "a")
    config.add_loads(signature, geometry)
    for prefix in bind.B_PARTS[: geometry.b_parts]:
        geometry.add_input(signature, prefix)
    if geometry.format.quantized:
        signature.add(weights.WeightShape)
    for prefix, block in zip("ab", geometry.format.scales, strict=True):
        if block:
            signature.add(scales.Scales, prefix=prefix)
    if geometry.format.nibbles:
        signature.add(nibbles.RowSums)
    config.add_mainloop(signature, geometry)
    ports.add_main_output(signature, joining)
    signature.add(bind.Sizes).add(*config.SCHEDULE)
    if geometry.shares_tiles:
        signature.add(config.SHARING).add(bind.Scratch)
    ports.add_ports(signature, joining)
    return signature
