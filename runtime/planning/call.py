"""A call as `infer` sees it: the shapes, strides and types of its arrays, and its options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..core.errors import ArgumentError, ArgumentTypeError, suggestion
from ..core.manifest import Kernel
from ..epilogue import INDICES, Dialect, Epilogue, parse
from .arguments import HostScalar
from .views import View, dense_strides

Options = TypeVar("Options")
Operands = dict[str, View | HostScalar]


@dataclass
class Call(Generic[Options]):
    """Its slots are the inputs' addresses and host scalars in order, then the outputs', then the scratch's."""

    options: Options
    arrays: dict[str, View]  # the positional ones, and those of the optional ones that were given
    operands: Operands  # of its epilogue or score
    outputs: list[View]  # the caller's, and then those that `infer` adds
    name: str | None  # of the kernel or family that the user has chosen
    named: Sequence[Kernel]  # the kernels of that name

    @property
    def out(self) -> View | None:
        return self.outputs[0] if self.outputs else None

    def output(self, shape: tuple[int, ...], dtype: str, index: int = 0, order: Sequence[int] | None = None) -> View:
        """Declares a result. It is the caller's array, checked, or a new one that is dense with its axes in `order`."""
        if index == len(self.outputs):
            order = order or range(len(shape))
            dense = dense_strides([shape[axis] for axis in order])
            strides = tuple(dense[order.index(axis)] for axis in range(len(shape)))
            self.outputs.append(View("out", len(self.arrays) + len(self.operands) + index, 0, shape, strides, dtype, 0))
            return self.outputs[index]
        out = self.outputs[index]
        if out.shape != shape:
            raise ArgumentError(f"{out.name} has shape {list(out.shape)}, and the result has {list(shape)}.")
        if out.dtype != dtype:
            raise ArgumentTypeError(f"{out.name} is {out.dtype}, and the result is {dtype}.")
        if out.elements and out.overlaps_itself():
            raise ArgumentError(f"{out.name} has strides {list(out.strides)}, so its elements may overlap each other.")
        return out


def read_formula(dialect: Dialect, source: object, given: Operands) -> Epilogue:
    """Parses an epilogue or a score, and checks it against the operands that came with it."""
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
