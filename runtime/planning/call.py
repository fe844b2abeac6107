"""A call as `infer` sees it: the shapes, strides and types of its arrays, and its options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ..core.errors import ArgumentError, ArgumentTypeError, suggestion
from ..core.manifest import Kernel
from ..epilogue import MAIN, Dialect, Epilogue, parse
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
    declared: list[str] = field(default_factory=list)  # the names of the results, in the order that they are returned
    result_type: Callable[..., Any] | None = None  # the named tuple that they are returned in
    labels: dict[str, str] = field(default_factory=dict)  # what an error calls them, if there is more than a name

    def given(self, name: str) -> View | None:
        """The output of this name, if there is one so far."""
        return next((view for view in self.outputs if view.name == name), None)

    def output(self, shape: tuple[int, ...], dtype: str, name: str = MAIN, order: Sequence[int] | None = None) -> View:
        """Declares a result. It is the caller's array, checked, or a new one that is dense with its axes in `order`."""
        self.declared.append(name)
        if not (out := self.given(name)):
            order = order or range(len(shape))
            dense = dense_strides([shape[axis] for axis in order])
            strides = tuple(dense[order.index(axis)] for axis in range(len(shape)))
            slot = len(self.arrays) + len(self.operands) + len(self.outputs)
            self.outputs.append(View(name, slot, 0, shape, strides, dtype, 0))
            return self.outputs[-1]
        if out.shape != shape:
            raise ArgumentError(f"{out.name} has shape {list(out.shape)}, and the result has {list(shape)}.")
        if out.dtype != dtype:
            raise ArgumentTypeError(f"{out.name} is {out.dtype}, and the result is {dtype}.")
        if out.elements and out.overlaps_itself():
            raise ArgumentError(f"{out.name} has strides {list(out.strides)}, so its elements may overlap each other.")
        return out

    def check_outputs(self) -> None:
        """Once all the results have been declared."""
        for name in (view.name for view in self.outputs if view.name not in self.declared):
            if name == MAIN:
                raise ArgumentError(f"there is no main output, so out must be a dict of: {', '.join(self.declared)}.")
            raise ArgumentError(f"out has '{name}', which is no output. {suggestion(name, self.declared)}")


def parse_formula(dialect: Dialect, source: object) -> Epilogue:
    if not isinstance(source, str | None):
        raise ArgumentTypeError(f"{dialect.name} must be a string, not {type(source).__name__}.")
    try:
        return parse(source, dialect)
    except ArgumentError as error:
        raise ArgumentError(f"{dialect.name}: {error}") from None


def read_formula(dialect: Dialect, source: object, given: Operands) -> Epilogue:
    """Parses an epilogue or a score, and checks it against the operands that came with it."""
    formula = parse_formula(dialect, source)
    kinds = dict(formula.operands)
    for name in given:
        if name in formula.outputs:
            where = f"{formula.outputs[name].position} of the {dialect.name}"
            raise ArgumentError(f"'{name}' is an output, at {where}, and not an operand. Pass out={{'{name}': ...}}.")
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
                reads = f"the {dialect.name} reads {formula.written(name)}"
                raise ArgumentTypeError(f"{name} must be an array, because {reads}.")
        elif kind == "scalar":
            raise ArgumentTypeError(f"{name} must be a Python number. For a scalar on the device, write {name}[()].")
        elif kind == "device_scalar" and operand.elements != 1:
            raise ArgumentError(f"{name} has shape {list(operand.shape)}, and must hold one element.")
    return formula
