"""Declares the outputs of an epilogue, and checks the arrays that it reads or writes at computed indices."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.errors import ArgumentError
from ..epilogue import Epilogue, Statement
from ..integers import ceil_div
from ..planning.call import Call, Operands
from ..planning.views import View, broadcasts_to, dense_strides
from .spec import Types


class Axes(NamedTuple):
    """Of an operation's main output: any batch axes, then those that `m` runs over, and then `n`."""

    shape: tuple[int, ...]
    batch_axes: int
    shown: tuple[int, ...]  # those that the caller's arrays have, in their order
    last_in_memory: bool = False  # a new array has `n` last in memory, wherever the caller has that axis

    @property
    def batch(self) -> tuple[int, ...]:
        return self.shape[: self.batch_axes]

    @property
    def rows(self) -> tuple[int, ...]:
        return self.shape[self.batch_axes : -1]


class Outputs(NamedTuple):
    """Each view has all the axes of `shape`, with extent 1 where it is reduced, unless it has a computed index."""

    shape: tuple[int, ...]
    batch_axes: int
    views: dict[str, View]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def first_matrix(self, formula: Epilogue) -> View | None:
        return next((self.views[name] for name, x in formula.outputs.items() if x.kind == "element"), None)


@functools.lru_cache(maxsize=1024)
def result_type(names: tuple[str, ...]) -> Any:
    """What a call returns if its epilogue has named outputs."""
    make: Any = collections.namedtuple
    kind = make("Outputs", names)
    kind.__reduce__ = lambda self: (_unpickled, (names, *self))
    return kind


def _unpickled(names: tuple[str, ...], *arrays: Any) -> Any:
    return result_type(names)(*arrays)


def declare_outputs(call: Call[Any], formula: Epilogue, types: Types, axes: Axes) -> Outputs:
    for width, period in formula.rotations:
        if 0 < axes.shape[-1] % period < width:
            raise ArgumentError(
                f"the output has {axes.shape[-1]} columns, so its last period of {period} ends inside the {width} that"
                " are rotated."
            )
    if formula.named_outputs:
        call.result_type = result_type(tuple(formula.outputs))
        call.labels = {name: f"{name} (at {x.position} of the epilogue)" for name, x in formula.outputs.items()}
    views = {
        name: (_indexed_output if x.kind == "indexed" else _output)(call, formula, x, types.dtype_of(name), axes)
        for name, x in formula.outputs.items()
    }
    return Outputs(axes.shape, axes.batch_axes, views)


def with_indexed_operands(operands: Operands, formula: Epilogue, axes: Axes) -> Operands:
    return {
        name: _indexed(x, formula, axes) if name in formula.indexed and isinstance(x, View) else x
        for name, x in operands.items()
    }


def _output(call: Call[Any], formula: Epilogue, statement: Statement, dtype: str, axes: Axes) -> View:
    last, shape = len(axes.shape) - 1, [*axes.shape[:-1], ceil_div(axes.shape[-1], statement.block)]
    reduced = [*range(axes.batch_axes, last)] * ("m" in statement.reduced_axes)
    reduced += [last] * ("n" in statement.reduced_axes and statement.kind != "block")
    if statement.reduction in ("max", "min") and not math.prod(shape[axis] for axis in reduced):
        raise ArgumentError(f"'{statement}' has no elements to take the {statement.reduction} of.")
    kept = [axis for axis in axes.shown if axis not in reduced]
    shape = [1 if axis in reduced else extent for axis, extent in enumerate(shape)]
    wanted = tuple(shape[axis] for axis in kept)

    given = call.given(statement.name)
    if statement.kind == "row" and len(axes.rows) > 1 and given and given.shape == (math.prod(wanted),):
        (step,) = call.output(given.shape, dtype, statement.name).strides  # as x[m] may be, it is flat
        view = given.reshaped(wanted, [step * stride for stride in dense_strides(wanted)])
    else:
        in_order = axes.last_in_memory or statement.kind == "block"
        view = call.output(wanted, dtype, statement.name, [*map(kept.index, sorted(kept))] if in_order else None)
    strides = [view.strides[kept.index(axis)] if axis in kept else 0 for axis in range(last + 1)]
    return view.reshaped(shape, strides).broadcast(tuple(shape))


def _indexed_output(call: Call[Any], formula: Epilogue, statement: Statement, dtype: str, axes: Axes) -> View:
    if not (given := call.given(name := statement.name)):
        raise ArgumentError(
            f"'{statement.target}' is written at a computed index, so the array must be given: out={{'{name}': ...}}."
        )
    view, rank = _indexed(call.output(given.shape, dtype, name), formula, axes), len(statement.target.args)
    looks_up = any(node.is_operand for index in statement.target.args for node in index.walk())
    own_batch = view.shape[:-rank] if axes.batch_axes else ()
    if math.prod(axes.batch) > 1 and (given.shape[:-rank] != own_batch or not (own_batch or looks_up)):
        raise ArgumentError(
            f"every batch would write to the same places of '{statement.target}'. Give {name} the batch axes"
            f" {list(axes.batch)}, before its own."
        )
    return view


def _indexed(view: View, formula: Epilogue, axes: Axes) -> View:
    """With one axis for each index, after all of the batch axes or none. If `m` has several axes, `x[m, j]` may too."""
    uses = formula.indexed[view.name]
    rank, shape = len(uses[0].args), view.shape
    if any(extent >= 2**31 for extent in shape):
        raise ArgumentError(f"{view.name} has an axis of 2^31 elements or more.")
    if len(shape) == rank:
        return view.broadcast(shape)
    if len(shape) > rank and axes.batch_axes and broadcasts_to(shape[:-rank], axes.batch):
        return view.broadcast((*axes.batch, *shape[-rank:]))
    if len(axes.rows) > 1 and len(shape) == len(axes.shown) and all([*map(str, x.args[:-1])] == ["m"] for x in uses):
        view = view.permuted(*map(axes.shown.index, sorted(axes.shown)))
        if view.shape[:-1] == axes.rows[-len(shape) + 1 :]:
            return view.broadcast(view.shape)
    raise ArgumentError(f"{view.name} has shape {list(shape)}, and {uses[0]} needs {_count(rank, axes.batch)}.")


def _count(rank: int, batch: Sequence[int]) -> str:
    return f"{rank} {'axis' if rank == 1 else 'axes'}" + f", after any of the batch axes {list(batch)}" * bool(batch)
