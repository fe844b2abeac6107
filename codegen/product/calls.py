"""The parts of a test call that all products make alike."""

from collections.abc import Mapping
from typing import Any

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.epilogue import Epilogue
from cutlass_codegen.runtime.formats import Format

from ..checks.calls import Array, Call, operands_of


def formula_of(spec: dict[str, Any]) -> Epilogue:
    return epilogue.parse(spec["epilogue"], epilogue.ANY)


def format_of(spec: dict[str, Any]) -> Format:
    return Format.of(spec["dtype"]["a"], spec["dtype"]["b"], spec["precision"], spec.get("group_size"))


def inputs(spec: dict[str, Any], a: tuple[int, ...], b: tuple[int, ...], depth: int) -> tuple[Array, Array]:
    """A and B of these shapes. Their product over `depth` comes out near 1, unless they are integers."""
    dtypes, layout, scale = spec["dtype"], spec.get("layout", {}), depth**-0.25
    return (
        Array(a, dtypes["a"], layout.get("a", "row"), scale),
        Array(b, dtypes["b"], layout.get("b", "row"), scale, spec.get("group_size")),
    )


def call(
    spec: dict[str, Any],
    arrays: dict[str, Array],
    out: tuple[int, ...],
    extents: Mapping[str, tuple[int, ...]],
    **options: Any,
) -> Call:
    """`extents` has the shape of each kind of operand."""
    operands = operands_of(formula_of(spec), spec["operands"], extents)
    return Call(spec, arrays, operands, {"out": Array(out, spec["dtype"]["out"])}, options)


def plain_spec(dtype: str, source: str | None = None, precision: str | None = None, **keys: Any) -> dict[str, Any]:
    """As much of a spec as a call needs, for a benchmark that leaves the kernel to the library."""
    form, formula = Format.of(dtype, dtype, precision), epilogue.parse(source)
    dtypes = {"a": dtype, "b": dtype, "out": form.default_out}
    operands = dict.fromkeys(formula.arrays, dtype)
    return {"dtype": dtypes, "precision": form.precision, "epilogue": formula.text, "operands": operands, **keys}
