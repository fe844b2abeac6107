"""A call's expression, checked against the operands that came with it."""

from collections.abc import Mapping

from ..core.errors import ArgumentError, ArgumentTypeError, suggestion
from ..epilogue import INDICES, Dialect, Epilogue, parse
from ..planning.launch import HostScalar
from ..planning.views import View

Operands = Mapping[str, View | HostScalar]


def read_formula(dialect: Dialect, source: object, given: Operands) -> Epilogue:
    if not isinstance(source, str | None):
        raise ArgumentTypeError(f"{dialect.name} must be a string, not {type(source).__name__}.")
    try:
        formula = parse(source, dialect)
    except ArgumentError as error:
        raise ArgumentError(f"{dialect.name}: {error}") from None
    kinds = dict(formula.operands)
    for name in given:
        if name not in kinds:
            hint = suggestion(name, [*kinds, *(x for x in dialect.reserved if len(x) > 1)])
            raise ArgumentTypeError(
                f"unexpected argument '{name}': it is no option, and no operand of '{formula.text}'. {hint}"
            )
    for name, kind in kinds.items():
        if (operand := given.get(name)) is None:
            raise ArgumentTypeError(f"the {dialect.name} '{formula.text}' needs the operand '{name}'.")
        if isinstance(operand, HostScalar):
            if kind != "scalar":
                reads = f"the {dialect.name} reads {name}{INDICES[kind]}"
                raise ArgumentTypeError(f"{name} must be an array, because {reads}.")
        elif kind == "scalar":
            raise ArgumentTypeError(f"{name} must be a Python number. For a scalar on the device, write {name}[()].")
        elif kind == "device_scalar" and operand.elements != 1:
            raise ArgumentError(f"{name} has shape {list(operand.shape)}, and must hold one element.")
    return formula
