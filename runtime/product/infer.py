"""The checks that every product makes of its types, its epilogue and its schedule."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.errors import ArgumentError, ArgumentTypeError, suggestion
from ..dtypes import ALL_DTYPES, DTYPES, FLOATS, INTEGERS, dtype_name
from ..epilogue import INDICES, MAIN, Dialect, Epilogue
from ..formats import Format
from ..planning.call import Call, read_formula
from ..planning.views import View
from .scales import Blocks
from .schedule import Choice, choice_of
from .spec import Types, types_of
from .weights import Quantized


def read_epilogue(call: Call[Any], dialect: Dialect, source: object) -> Epilogue:
    """A call of a named kernel need not repeat its epilogue."""
    default = types_of(call.named[0]).epilogue if call.named else None
    return read_formula(dialect, default if source is None else source, call.operands)


def infer_types(
    call: Call[Any],
    a: View,
    b: "View | Quantized",
    formula: Epilogue,
    precision: object,
    out_dtype: object,
    scales: Sequence[Blocks | None] = (None, None),
) -> Types:
    """Kernels that the call names may supply the precision and the output's type."""
    b_view = b.view if isinstance(b, Quantized) else b
    for view in (a, b_view, *call.outputs):
        if view.dtype not in DTYPES:
            raise ArgumentTypeError(f"{view.name} has dtype {view.dtype}, and must be one of {', '.join(DTYPES)}.")
    named = [types for types in map(types_of, call.named) if types.format.a.dtype == a.dtype]
    if precision is None and named and all(types.format.precision != "full" for types in named):
        precision = named[0].format.precision
    b_dtype, block = (b.dtype_beside(a), b.block) if isinstance(b, Quantized) else (b.dtype, None)
    of_a, of_b = scales if isinstance(b, View) else (scales[0], None)
    halves = 0, b_view.shape[-1] // 2 if formula.b_parts > 1 else 0
    needs = of_a.needs() if of_a else None, of_b.needs(halves) if of_b else None
    form = Format.of(a.dtype, b_dtype, precision, block, (a.name, b_view.name), needs)

    arrays = sorted((name, view.dtype) for name, view in call.operands.items() if isinstance(view, View))
    for name, dtype in arrays:
        if dtype not in ALL_DTYPES:
            raise ArgumentTypeError(f"{name} is {dtype}, which only scales can be.")
        if name in formula.integers and dtype not in INTEGERS:
            raise ArgumentTypeError(f"{name} is {dtype}. In an index, or under // or %, it must be int32 or int64.")

    asked = dict(out_dtype) if isinstance(out_dtype, tuple) else {} if out_dtype is None else {MAIN: out_dtype}
    for name in sorted(asked.keys() - {MAIN, *formula.outputs}):
        raise ArgumentError(f"out_dtype has '{name}', which is no output. {suggestion(name, formula.outputs)}")
    out = _output_type(call, MAIN, asked, named, form.default_out)
    outputs = {
        x.name: _output_type(call, x.name, asked, named, "fp32" if x.reduction else out) for x in formula.named_outputs
    }
    for name, dtype in outputs.items():
        if formula.outputs[name].reduction and dtype not in FLOATS:
            raise ArgumentTypeError(f"{name} is {dtype}, and a reduction must be fp16, bf16 or fp32.")
    out = out if MAIN in formula.outputs else form.default_out
    return Types(form, out, formula.text, tuple(arrays), tuple(sorted(outputs.items())))


def _output_type(call: Call[Any], name: str, asked: dict[str, object], named: Sequence[Types], default: str) -> str:
    given = call.given(name)
    if name in asked:
        which = "out_dtype" + f"['{name}']" * (name != MAIN)
        if (dtype := dtype_name(asked[name])) not in DTYPES:
            raise ArgumentTypeError(f"{which} is {asked[name]}, and must be one of {', '.join(DTYPES)}.")
        if given and given.dtype != dtype:
            raise ArgumentTypeError(f"{name} is {given.dtype}, and {which} is {dtype}.")
        return dtype
    if given:
        return given.dtype
    offered = [types.dtype_of(name) for types in named if name in (MAIN, *types.formula.outputs)]
    return offered[0] if offered and default not in offered else default


def check_16_bits(x: View, dy: View) -> None:
    """A sum over the rows of both has A along M, which tensor cores take in no other size."""
    if x.dtype != dy.dtype or x.dtype not in ("fp16", "bf16"):
        raise ArgumentTypeError(f"{x.name} is {x.dtype} and {dy.name} is {dy.dtype}; both must be fp16, or both bf16.")


def checked_out_dtype(out_dtype: object) -> object:
    """A mapping becomes pairs, since the options are part of a plan's key."""
    if not isinstance(out_dtype, Mapping):
        return out_dtype
    if not all(isinstance(name, str) and name.isidentifier() for name in out_dtype):
        raise ArgumentTypeError(f"out_dtype must map the names of outputs to types, and has the keys {[*out_dtype]}.")
    return tuple((name, dtype_name(dtype)) for name, dtype in out_dtype.items() if dtype is not None) or None


def columns_of(b: View, columns: int, formula: Epilogue) -> int:
    """Of the output, if B has this many."""
    if columns % formula.sums:
        pair = "acc[2 * n] and acc[2 * n + 1]" if formula.interleaved else "'gate' and 'up'"
        raise ArgumentError(f"{b.name} has {columns} columns, which {pair} cannot halve.")
    return columns // formula.sums


def asked_schedule(schedule: object, splits: int | None) -> Choice | None:
    return None if schedule is None and splits is None else choice_of(schedule, splits)


def wrong_shape(operand: View, kind: str, wanted: Sequence[int]) -> ArgumentError:
    name = operand.name
    return ArgumentError(f"{name} has shape {list(operand.shape)}, and {name}{INDICES[kind]} needs {list(wanted)}.")
