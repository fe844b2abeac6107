"""The arguments that join an epilogue's operands and outputs to a kernel, and how they are worked out."""

import math
from typing import Annotated, Any, NamedTuple

from ..core.errors import ArgumentError
from ..epilogue import MAIN, Epilogue, Node, contiguous_run
from ..helpers import repack
from ..planning.arguments import (
    Elements,
    Float32,
    HostScalar,
    Int32,
    Int64,
    Mapped,
    Named,
    OutputElements,
    TensorMap,
    Values,
    named,
)
from ..planning.call import Operands
from ..planning.planner import Planner
from ..planning.views import ALIGNMENT, View, merged_stride
from .choose import batched, merges
from .outputs import Outputs


class OutputMap(NamedTuple):
    d: TensorMap


class Output(NamedTuple):
    d_mapped: Int32  # whether TMA can store it
    d_data: OutputElements
    d_stride: Int64
    d_batch_stride: Int64


class NamedOutputMap(NamedTuple):
    d: Annotated[TensorMap, Named("map_{}")]


class Aligned(NamedTuple):
    """Whether an output can be written 16 bytes at a time."""

    aligned: Annotated[Int32, Named("aligned_{}")]


class OutputData(NamedTuple):
    data: Annotated[OutputElements, Named("x_{}")]


class ScalarOperand(NamedTuple):
    value: Annotated[Float32, Named("x_{}")]


class OperandData(NamedTuple):
    data: Annotated[Elements, Named("x_{}")]


class OperandStride(NamedTuple):
    """Along a vector, or between the rows of a matrix. This group and the next serve outputs too."""

    stride: Annotated[Int64, Named("stride_{}")]


class OperandBatches(NamedTuple):
    batch_stride: Annotated[Int64, Named("batch_stride_{}")]


class IndexedAxis(NamedTuple):
    """Its prefix is as `axis_prefix` gives it."""

    extent: Annotated[Int32, Named("extent{}")]
    stride: Annotated[Int64, Named("step{}")]


def axis_prefix(name: str, axis: int) -> str:
    return f"{axis}_{name}"


def by_groups(rows: View, groups: int) -> View:
    """A convolution's `[pixel, channel]` as `[group, pixel, channel]`."""
    (pixels, channels), (stride, step) = rows.shape[-2:], rows.strides[-2:]
    shape = (groups, pixels, channels // groups)
    return rows._replace(shape=shape, strides=(shape[2] * step, stride, step)).broadcast(shape)


def allow_in_place(planner: Planner, formula: Epilogue, operands: Operands, outputs: Outputs) -> None:
    """An `[m, n]` output may be the very same view as an `[m, n]` operand. `operands` have the outputs' axes."""
    matrices = [operands[name] for name, kind in formula.operands if kind == "element"]
    for out in (outputs.views[name] for name, x in formula.outputs.items() if x.kind == "element"):
        alike = (x for x in matrices if isinstance(x, View) and (x.size, x.strides) == (out.size, out.strides))
        planner.in_place += [(out.name, x.name) for x in alike]


class Targets:
    """Where a kernel writes each output: in the caller's array, or in scratch that `copy_out` then copies there."""

    def __init__(self, planner: Planner, formula: Epilogue, outputs: Outputs, groups: int = 1) -> None:
        """`groups` are those of a convolution, which lie side by side along `n`."""
        self._planner, self._formula, self._outputs, self.groups = planner, formula, outputs, groups
        self._copies: list[tuple[View, View]] = []
        self.matrices = {name: self._matrix(name) for name, x in formula.outputs.items() if x.kind != "indexed"}

    def values(self) -> Values:
        """Of the outputs that are not reductions."""
        values: Values = {}
        for name, statement in self._formula.outputs.items():
            if statement.kind == "element":
                values |= _element_output(name, self.matrices[name])
            elif statement.kind == "indexed":
                values |= self._indexed_output(self._outputs.views[name], len(statement.target.args))
        return values

    def copy_out(self) -> None:
        for staged, view in self._copies:
            repack.copy(self._planner, staged, view)

    def _matrix(self, name: str) -> View:
        """As `[batch, rows, columns]`."""
        view, first, kind = self._outputs.views[name], self._outputs.batch_axes, self._formula.outputs[name].kind
        parts = slice(first), slice(first, -1)
        contiguous = kind != "element" or view.shape[-1] == 1 or view.strides[-1] == 1
        if view.elements and not (contiguous and all(_stride(view, part) is not None for part in parts)):
            self._copies.append((repack.packed_like(self._planner, view), view))
            view = self._copies[-1][0]
        shape = (*(math.prod(view.shape[part]) for part in parts), view.shape[-1])
        view = view.reshaped(shape, (*(_stride(view, part) or 0 for part in parts), view.strides[-1]))
        return by_groups(view, self.groups) if self.groups > 1 and kind in ("element", "block", "column") else view

    def _indexed_output(self, view: View, rank: int) -> Values:
        if _stride(view, slice(-rank if self._outputs.batch_axes or len(view.shape) == rank else -1)) is None:
            raise ArgumentError(f"{view.name} is written at a computed index, so one stride must walk its first axes.")
        view = view if self._outputs.batch_axes or len(view.shape) == rank else repack.as_rows(self._planner, view)
        row_bytes = [extent * view.size for extent in (view.shape[-1], self._outputs.shape[-1] // self.groups)]
        aligned = view.aligned(ALIGNMENT) and all(size % ALIGNMENT == 0 for size in row_bytes)
        return _indexed(view, rank) | named(Aligned(bool(aligned)), view.name)


def operand(planner: Planner, name: str, kind: str, value: View | HostScalar) -> Values:
    """One of the epilogue's, which has the output's axes unless it is a scalar."""
    if isinstance(value, HostScalar):
        return named(ScalarOperand(value), name)
    if kind == "device_scalar":
        return named(OperandData(value), name)
    if kind == "element":
        fits = merges(value) and _holds_pairs(value)
    else:
        value = value.narrowed(-2, 0, 1) if kind == "column" else value.narrowed(-1, 0, 1).transposed()
        fits = merges(value)
    view = batched(value if fits else repack.packed_copy(planner, value))
    strides = OperandStride(view.strides[1 if kind == "element" else 2]), OperandBatches(view.strides[0])
    return _all(name, OperandData(view), *strides)


def operands_of(planner: Planner, formula: Epilogue, operands: Operands, outputs: Outputs) -> Values:
    """A group's operands go by column, with a batch for each group."""
    values: Values = {}
    for name, kind in formula.operands:
        if kind == "indexed" and isinstance(view := operands[name], View):
            values |= _indexed_operand(planner, formula, view, outputs.batch_axes)
        else:
            values |= operand(planner, name, "column" if "group" in kind else kind, operands[name])
    return values


def reads_pairs(use: Node) -> bool:
    """Whether a kernel may read this use of an operand two elements at a time."""
    return use.axes() >= {"m", "n"} and contiguous_run(use.args) > 1


def _indexed_operand(planner: Planner, formula: Epilogue, view: View, batch_axes: int) -> Values:
    uses = formula.indexed[view.name]
    rank = len(uses[0].args)
    if len(view.shape) > rank and not batch_axes:
        view = repack.as_rows(planner, view)
    fits = _stride(view, slice(-rank)) is not None and (_holds_pairs(view) or not any(map(reads_pairs, uses)))
    if view.elements and not fits:
        repack.copy(planner, view, view := repack.packed_like(planner, view))
    return _indexed(view, rank)


def _indexed(view: View, rank: int) -> Values:
    values = _all(view.name, OperandData(view), OperandBatches(_stride(view, slice(-rank)) or 0))
    for axis, pair in enumerate(zip(view.shape[-rank:], view.strides[-rank:], strict=True)):
        values |= named(IndexedAxis(*pair), axis_prefix(view.name, axis))
    return values


def _element_output(name: str, view: View) -> Values:
    # TMA clips a row's last store to whole 16-byte units.
    mapped = view.addressable() and bool(view.shape[2] * view.size % ALIGNMENT == 0)
    if name == MAIN:
        return named(OutputMap(Mapped(view) if mapped else None)) | named(Output(mapped, view, *view.strides[1::-1]))
    groups = Aligned(mapped), OutputData(view), OperandStride(view.strides[1]), OperandBatches(view.strides[0])
    return _all(name, NamedOutputMap(Mapped(view) if mapped else None), *groups)


def _holds_pairs(view: View) -> bool:
    """Whether it can be read in aligned pairs, none of which runs over the end of a row."""
    return view.aligned(2 * view.size) and view.shape[-1] % 2 == 0


def _stride(view: View, axes: slice) -> int | None:
    return merged_stride(view.shape[axes], view.strides[axes])


def _all(prefix: str, *groups: tuple[Any, ...]) -> Values:
    return {key: x for group in groups for key, x in named(group, prefix).items()}
