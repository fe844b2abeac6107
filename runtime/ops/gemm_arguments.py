"""The shapes of a GEMM's arguments: checks them, broadcasts them, and folds batches into rows."""

import math
from dataclasses import dataclass, replace

from ..core.errors import ArgumentError
from ..epilogue import INDICES, Epilogue
from ..planning.launch import HostScalar
from ..planning.plan import Planner
from ..planning.views import View, broadcasts_to, merged_stride
from ..schedule import Problem
from .operands import Operands

MAX_EXTENT = 2**31 - 2**16  # coordinates are 32-bit, and a cluster's tile may hang over the edge


@dataclass(frozen=True)
class Arguments:
    """Every view has the same batch axes, with stride 0 where it repeats."""

    a: View  # [..., M, K]
    b: tuple[View, ...]  # [..., N, K]; the gate and up halves if the epilogue is gated
    out: View  # [..., M, N]
    formula: Epilogue
    operands: Operands  # vectors and matrices are [..., M, N]

    @staticmethod
    def of(planner: Planner, a: View, b: View, formula: Epilogue, operands: Operands, out_dtype: str) -> "Arguments":
        rank = max(len(a.shape), len(b.shape))
        pairs = zip(*((1,) * (rank - len(view.shape)) + view.shape[:-2] for view in (a, b)), strict=True)
        batch = tuple(y if x == 1 else x for x, y in pairs)
        if not broadcasts_to(b.shape[:-2], batch):
            raise ArgumentError(f"a is {list(a.shape)} and b is {list(b.shape)}; their batch axes do not broadcast.")
        (m, k), columns = a.shape[-2:], b.shape[-1]
        if formula.gated and columns % 2:
            raise ArgumentError(f"b has {columns} columns, which 'gate' and 'up' cannot halve.")
        if max(m, columns, k, math.prod(batch)) > MAX_EXTENT:
            raise ArgumentError(f"M, N, K and the number of batches must each be at most {MAX_EXTENT:,}.")
        n = columns // (1 + formula.gated)
        parts = [b.transposed().narrowed(-2, part * n, n) for part in range(1 + formula.gated)]
        shape = (*batch, m, n)
        return Arguments(
            a.broadcast((*batch, m, k)),
            tuple(part.broadcast((*batch, n, k)) for part in parts),
            planner.output(shape, out_dtype).broadcast(shape),
            formula,
            {name: _spread(operands[name], kind, shape) for name, kind in formula.operands},
        )

    def problem(self) -> Problem:
        *batch, m, n = self.out.shape
        pitches = [_row_bytes(view) for view in (self.a, self.b[0], self.out)]
        return Problem.of(m, n, self.a.shape[-1], math.prod(batch), self.out.size, pitches)

    def in_place(self, given: Operands) -> list[View]:
        """Those of the caller's operands that lie in memory exactly as the output does."""
        out = self.out
        return [
            view
            for name, kind in self.formula.operands
            if kind == "element" and isinstance(view := given[name], View)
            if (view.broadcast(out.shape).strides, view.size) == (out.strides, out.size)
        ]

    def folded(self) -> "Arguments":
        """Batches that share B and whose rows follow on from each other are more rows of one product."""
        *batch, m, _ = self.out.shape
        if not batch or batch[-1] * m > MAX_EXTENT or any(part.strides[-3] for part in self.b):
            return self
        kinds = dict(self.formula.operands)
        spread = {
            name: view
            for name, view in self.operands.items()
            if isinstance(view, View) and kinds[name] != "device_scalar"
        }
        if any(kinds[name] == "column" and view.strides[-3] for name, view in spread.items()):
            return self
        views = []
        for view in (self.a, self.out, *spread.values()):
            stride = merged_stride(view.shape[-3:-1], view.strides[-3:-1])
            if stride is None:
                return self
            shape, strides = (
                (*batch[:-1], batch[-1] * m, view.shape[-1]),
                (*view.strides[:-3], stride, view.strides[-1]),
            )
            views.append(view._replace(shape=shape, strides=strides))
        b = tuple(
            x._replace(shape=x.shape[:-3] + x.shape[-2:], strides=x.strides[:-3] + x.strides[-2:]) for x in self.b
        )
        operands = {**self.operands, **dict(zip(spread, views[2:], strict=True))}
        return replace(self, a=views[0], b=b, out=views[1], operands=operands).folded()


def merges(view: View) -> bool:
    """Whether one stride walks all the batch axes."""
    return merged_stride(view.shape[:-2], view.strides[:-2]) is not None


def batched(view: View) -> View:
    """`[batch, rows, columns]`."""
    stride = merged_stride(view.shape[:-2], view.strides[:-2])
    assert stride is not None
    return view._replace(shape=(math.prod(view.shape[:-2]), *view.shape[-2:]), strides=(stride, *view.strides[-2:]))


def _row_bytes(view: View) -> int:
    return math.gcd(*(stride * view.size for stride in view.strides[-2:] if stride != 1))


def _spread(operand: View | HostScalar, kind: str, shape: tuple[int, ...]) -> View | HostScalar:
    if isinstance(operand, HostScalar) or kind == "device_scalar":
        return operand
    if kind == "element":
        fits, wanted = broadcasts_to(operand.shape, shape), shape
    else:
        wanted = (*shape[:-2], shape[-1 if kind == "column" else -2])
        fits = operand.shape[-1:] == wanted[-1:] and broadcasts_to(operand.shape, wanted)
    if not fits:
        raise ArgumentError(
            f"{operand.name} has shape {list(operand.shape)}, and {operand.name}{INDICES[kind]} needs {list(wanted)}."
        )
    if kind != "element":
        operand = operand._replace(shape=(*operand.shape, 1), strides=(*operand.strides, 0))
    return (operand.transposed() if kind == "column" else operand).broadcast(shape)
