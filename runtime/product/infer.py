"""The checks that every product makes of its types, its epilogue and its schedule."""

from collections.abc import Sequence
from typing import Any

from ..core.errors import ArgumentError, ArgumentTypeError
from ..dtypes import DTYPES, dtype_name
from ..epilogue import INDICES, Dialect, Epilogue
from ..formats import Format
from ..planning.call import Call, read_formula
from ..planning.views import View
from .schedule import Choice, choice_of
from .spec import Types, types_of
from .weights import Quantized


def read_epilogue(call: Call[Any], dialect: Dialect, source: object) -> Epilogue:
    """A call of a named kernel need not repeat its epilogue."""
    default = types_of(call.named[0]).epilogue if call.named else None
    return read_formula(dialect, default if source is None else source, call.operands)


def infer_types(
    call: Call[Any], a: View, b: "View | Quantized", formula: Epilogue, precision: object, out_dtype: object
) -> Types:
    """Kernels that the call names may supply the precision and the output's type."""
    b_view = b.view if isinstance(b, Quantized) else b
    for view in (a, b_view, *call.operands.values(), *call.outputs):
        if isinstance(view, View) and view.dtype not in DTYPES:
            raise ArgumentTypeError(f"{view.name} has dtype {view.dtype}, and must be one of {', '.join(DTYPES)}.")
    named = [types for types in map(types_of, call.named) if types.format.a.dtype == a.dtype]
    if precision is None and named and all(types.format.precision != "full" for types in named):
        precision = named[0].format.precision
    b_dtype, block = (b.dtype_beside(a), b.block) if isinstance(b, Quantized) else (b.dtype, None)
    form = Format.of(a.dtype, b_dtype, precision, block, (a.name, b_view.name))

    if out_dtype is not None:
        if (out := dtype_name(out_dtype)) not in DTYPES:
            raise ArgumentTypeError(f"out_dtype is {out_dtype}, and must be one of {', '.join(DTYPES)}.")
        if call.out and call.out.dtype != out:
            raise ArgumentTypeError(f"out is {call.out.dtype}, and out_dtype is {out}.")
    elif call.out:
        out = call.out.dtype
    else:
        out = named[0].out if named and all(types.out != form.default_out for types in named) else form.default_out
    arrays = sorted((name, view.dtype) for name, view in call.operands.items() if isinstance(view, View))
    return Types(form, out, formula.text, tuple(arrays))


def asked_schedule(schedule: object, splits: int | None) -> Choice | None:
    return None if schedule is None and splits is None else choice_of(schedule, splits)


def wrong_shape(operand: View, kind: str, wanted: Sequence[int]) -> ArgumentError:
    name = operand.name
    return ArgumentError(f"{name} has shape {list(operand.shape)}, and {name}{INDICES[kind]} needs {list(wanted)}.")
