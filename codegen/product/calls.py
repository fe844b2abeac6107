"""The parts of a test call that all products make alike."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.dtypes import INTEGERS
from cutlass_codegen.runtime.epilogue import Epilogue, Node
from cutlass_codegen.runtime.formats import FLOAT4_GROUPS, Format, scales_in
from cutlass_codegen.runtime.integers import ceil_div, round_up
from cutlass_codegen.runtime.product.spec import Types
from cutlass_codegen.runtime.tracing import unguarded

from ..checks.calls import Array, Call, operands_of

IN_BLOCKS = {"scales": {"a": (1, 128), "b": (128, 128)}, "scale_dtype": "fp32"}  # for a benchmark's spec
_LOOKUPS = 61  # the values of an index array that is not a row's or a column's own
_SKIPPED = 0.05  # of the places that a store is given, which are -1
_MOST_COLUMNS = 16_384  # that an awkward case takes, to reach an index's constants


def formula_of(spec: dict[str, Any]) -> Epilogue:
    return epilogue.parse(spec["epilogue"], epilogue.ANY)


def types_in(spec: dict[str, Any]) -> Types:
    form = Format.of(
        spec["dtype"]["a"],
        spec["dtype"]["b"],
        spec["precision"],
        spec.get("group_size"),
        scales=scales_in(spec.get("scales", {})),
    )
    operands, outputs = (tuple(spec.get(key, {}).items()) for key in ("operands", "outputs"))
    return Types(form, spec["dtype"]["out"], spec["epilogue"], operands, outputs, tuple(spec.get("addends", ())))


def inputs(spec: dict[str, Any], a: tuple[int, ...], b: tuple[int, ...], depth: int) -> tuple[Array, Array]:
    """A and B of these shapes. Their product over `depth` comes out near 1, unless they are integers."""
    dtypes, layout, scale = spec["dtype"], spec.get("layout", {}), unguarded(depth) ** -0.25
    blocks = {key: tuple(block) for key, block in spec.get("scales", {}).items()}
    return (
        Array(a, dtypes["a"], layout.get("a", "row"), scale, scales=blocks.get("a")),
        Array(b, dtypes["b"], layout.get("b", "row"), scale, spec.get("group_size"), scales=blocks.get("b")),
    )


def fault(spec: dict[str, Any], columns: int) -> str:
    """Why the epilogue cannot take a B of this many columns, or nothing."""
    formula = formula_of(spec)
    if columns % formula.sums:
        pair = " and ".join(epilogue.INTERLEAVED) if formula.interleaved else "'gate' and 'up'"
        return f"N is {columns}, which {pair} cannot halve."
    if columns % (formula.sums * _half_step(spec)):
        return f"N is {columns}, so 'up' starts in the middle of a block of b's scales. That takes b: [128, 1]."
    cut = [period for width, period in formula.rotations if 0 < columns // formula.sums % period < width]
    return f"N is {columns}, which ends in the middle of a rotation's period of {cut[0]}." if cut else ""


def whole_columns(spec: dict[str, Any], columns: int) -> int:
    """At least this many of B's, and a count that the epilogue can take."""
    formula = formula_of(spec)
    return round_up(columns, formula.sums * math.lcm(_half_step(spec), *(period for _, period in formula.rotations)))


def _half_step(spec: dict[str, Any]) -> int:
    """The up half must start on a block of B's scales."""
    return int(spec.get("scales", {}).get("b", (1, 1))[1]) if formula_of(spec).b_parts > 1 else 1


def columns_past_constants(spec: dict[str, Any]) -> list[int]:
    """A count of B's that brings `n` beyond the constants that the epilogue holds it against, if it has any."""
    formula = formula_of(spec)
    pairs = (x.args for x in formula.nodes() if x.op in ("-", *epilogue.COMPARISONS) and "n" in map(str, x.args))
    constants = [value for pair in pairs for x in pair if 0 < (value := x.whole_number() or 0) < _MOST_COLUMNS]
    return [(max(constants) + 264) * formula.sums] if constants else []


def call(
    spec: dict[str, Any],
    arrays: dict[str, Array],
    out: tuple[int, ...],
    extents: Mapping[str, tuple[int, ...]],
    batch_axes: int = 0,
    **options: Any,
) -> Call:
    """`out` is the shape of the main output, and `extents` has that of each kind of operand."""
    formula, types, batch = formula_of(spec), types_in(spec), out[:batch_axes]
    operands = operands_of(formula, spec["operands"], extents)
    limits = {"m": math.prod(out[batch_axes:-1]), "n": out[-1], "e": extents.get("group", (1,))[0]}
    lookups = {
        name: math.prod(extents[kind]) + 3 if kind in ("row", "column") else _LOOKUPS
        for name, kind in formula.operands
        if name in formula.integers
    }
    shapes = {name: _extents_for(uses, limits, lookups) for name, uses in formula.indexed.items()}
    read = {node.text for x in formula.statements for node in x.value.walk()}
    for name, array in operands.items():
        if array:
            array = array._replace(shape=shapes.get(name, array.shape), free_axes=len(shapes.get(name, ())))
            if name in lookups:
                array = array._replace(draw=functools.partial(_places, array.shape, lookups[name], name not in read))
            elif array.dtype in INTEGERS and "n" in formula.terms:  # so that `n == target[m]` holds somewhere
                array = array._replace(draw=functools.partial(_places, array.shape, out[-1], False))
            operands[name] = array

    by_kind = {"element": out, "row": out[:-1], "column": (*batch, out[-1]), "device_scalar": batch}
    outputs = {}
    for name, x in formula.outputs.items():
        shape = (
            (*batch, *shapes[name]) if name in shapes else by_kind.get(x.kind, (*out[:-1], ceil_div(out[-1], x.block)))
        )
        outputs[name] = Array(shape, types.dtype_of(name), free_axes=len(shapes.get(name, ())))
    return Call(spec, arrays, operands, outputs, options)


def indexed_shapes(call: Call) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in call.outputs.items()}


def plain_spec(dtype: str, source: str | None = None, precision: str | None = None, **keys: Any) -> dict[str, Any]:
    """As much of a spec as a call needs, for a benchmark that leaves the kernel to the library."""
    form, formula = Format.of(dtype, dtype, precision), epilogue.parse(source)
    dtypes = {"a": dtype, "b": dtype, "out": form.default_out}
    operands = {name: "int64" if name in formula.integers else dtype for name in formula.arrays}
    outputs = {x.name: "fp32" if x.reduction else form.default_out for x in formula.named_outputs}
    types = {"dtype": dtypes, "precision": form.precision, "operands": operands, "outputs": outputs}
    return {**types, "epilogue": formula.text, **keys}


def with_weight(spec: dict[str, Any], dtype: str, group_size: int = 0) -> dict[str, Any]:
    """With a quantized B."""
    return spec | {"dtype": spec["dtype"] | {"b": dtype}, "group_size": FLOAT4_GROUPS.get(dtype, group_size)}


def _places(shape: tuple[int, ...], limit: int, skips: bool, random: numpy.random.Generator) -> Any:
    """They are all different, if there are enough."""
    places = numpy.resize(random.permutation(limit), shape)
    return numpy.where(random.random(shape) < _SKIPPED * skips, -1, places)


def _extents_for(uses: list[Node], limits: Mapping[str, int], lookups: Mapping[str, int]) -> tuple[int, ...]:
    """Just enough for every index that is not negative."""

    def bounds(node: Node) -> tuple[int, int]:
        if (value := node.whole_number()) is not None:
            return value, value
        if node.op == "term" or node.is_operand:
            return 0, (limits if node.op == "term" else lookups)[node.text] - 1
        (low, high), (least, most) = bounds(node.args[0]), bounds(node.args[-1])
        if node.op in ("%", "//"):
            return (0, most - 1) if node.op == "%" else (low // most, high // most)
        ends = {"+": (low + least, high + most), "-": (low - most, high - least), "neg": (-high, -low)}
        products = low * least, low * most, high * least, high * most
        return ends.get(node.op, (min(products), max(products)))

    return tuple(
        max(1, *(bounds(index)[1] + 1 for index in axis)) for axis in zip(*(x.args for x in uses), strict=True)
    )
