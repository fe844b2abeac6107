"""Runs the steps of an epilogue's derivative, which take the outputs' gradients to those of the sums and operands."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from ...core.errors import ArgumentError
from ...epilogue import ANY, Statement, parse
from ...epilogue.derivative import SUMS, Derivative, terms_of
from ...product.derivatives import STEP_DTYPE
from ..custom_ops import torch_dtype
from .record import Record

_MOST_PLACES = 2**24  # along an axis, which fp32 counts exactly


def as_operand(array: Any, statement: Statement, columns: int) -> Any:
    """An output of `[..., M, N]`, or its gradient, as the steps read it."""
    return array[..., None].expand(*array.shape, columns) if statement.kind == "device_scalar" else array


def run(
    kernels: Any,
    record: Record,
    arrays: Mapping[str, Any],
    shape: tuple[int, ...],
    like: Any,
    of_sums: bool,
    multiply: Callable[..., Any] | None = None,
) -> tuple[Any, dict[str, Any]]:
    """The gradient of the sums, if `of_sums`, in the type of `like`; and those of the operands that want one.

    `arrays` has all that the steps read, for an output of this `shape`, which is `[..., M, N]`. `multiply` stands
    in for `gemm` in the steps that have that shape.
    """
    derivative, terms, (*batch, m, n) = record.derivative, terms_of(record.program), shape
    operands = [name for name in record.program.arrays if name in record.wanted and name in derivative.gradients]
    sums = like.new_empty((*batch, m, 2 * n)) if of_sums and len(terms) > 1 else None
    halves = _halves(sums, derivative, terms, record.program.interleaved)
    found, arrays = dict(arrays), dict(arrays)
    for step in derivative.steps_for([*operands, *terms * of_sums])[0]:
        program = parse(step.program, ANY)
        rows, columns = (record.shapes[x].sizes[-1] if x else size for x, size in ((step.rows, m), (step.columns, n)))
        outputs = (kernels.gemm if step.rows or step.columns else multiply or kernels.gemm)(
            like.new_empty((*batch, rows, 0), dtype=torch_dtype(STEP_DTYPE)),
            like.new_empty((columns, 0), dtype=torch_dtype(STEP_DTYPE)).T,
            epilogue=step.program,
            out_dtype=step.outputs,
            out={name: x for name, x in halves.items() if name in step.outputs} or None,
            sms=record.sms,
            operands={name: arrays[name] for name, _ in program.operands},
        )
        found |= outputs._asdict()
        arrays |= {name: as_operand(x, program.outputs[name], n) for name, x in outputs._asdict().items()}
    if of_sums and sums is None:
        sums = found[derivative.gradients[SUMS]]
    return sums, {name: _gradient(found, record, name) for name in operands}


def over_rows(
    kernels: Any,
    record: Record,
    shape: Sequence[int],
    channels: int,
    like: Any,
    of_sums: bool,
    multiply: Callable[..., Any] | None = None,
) -> tuple[Any, dict[str, Any]]:
    """`run`, for an output whose `m` has several axes. Its `n` is the axis `channels`, counted from the end.

    The gradient of the sums has `n` last.
    """
    rows, kinds = [*shape], dict(record.program.operands)
    n = rows.pop(channels)
    m, arrays, shapes = math.prod(rows), dict(record.inputs), dict(record.shapes)

    # These have their own axes, and not those of `m`.
    tables = {name for name, uses in record.program.indexed.items() if len(shapes[name].sizes) == len(uses[0].args)}

    def flat(x: Any, kind: str) -> Any:
        if kind == "row":
            return x if x.ndim == 1 and x.shape[0] == m else x.expand(rows).reshape(m)
        if kind == "element":
            return x.expand(shape).movedim(channels, -1).reshape(m, n)
        return x.movedim(channels, -1).flatten(0, -2) if kind in ("block", "indexed") and x.ndim > 2 else x

    def restored(x: Any, name: str) -> Any:
        sizes = record.shapes[name].sizes
        if kinds[name] == "element" or (kinds[name] == "indexed" and name not in tables):
            return x.reshape(*rows, x.shape[-1]).movedim(-1, channels)
        return x.reshape(rows) if kinds[name] == "row" and tuple(sizes) != (m,) else x

    for name in (name for name in record.program.arrays if name in arrays and name not in tables):
        arrays[name] = flat(arrays[name], kinds[name])
    for name in record.program.indexed.keys() - tables:
        shapes[name] = shapes[name]._replace(sizes=(m, shapes[name].sizes[channels]))
    for name, (output, array) in record.results.items():
        statement = parse(record.derivative.forward, ANY).outputs[output]
        arrays[name] = as_operand(flat(array, statement.kind), statement, n)
    sums, found = run(kernels, record._replace(shapes=shapes), arrays, (m, n), like, of_sums, multiply)
    sums = sums.reshape(*rows, sums.shape[-1]) if of_sums else None
    return sums, {name: restored(x, name) for name, x in found.items()}


def _halves(sums: Any, derivative: Derivative, terms: Collection[str], interleaved: bool) -> dict[str, Any]:
    """Where the gradients of a pair of terms go, among the columns of B."""
    if sums is None:
        return {}
    n = sums.shape[-1] // 2
    parts = (sums[..., 0::2], sums[..., 1::2]) if interleaved else (sums[..., :n], sums[..., n:])
    return {derivative.gradients[term]: part for term, part in zip(terms, parts, strict=True)}


def _gradient(found: Mapping[str, Any], record: Record, name: str) -> Any:
    sizes, kind = record.shapes[name].sizes, dict(record.program.operands)[name]
    if uses := [[found[x] for x in arrays] for operand, *arrays in record.derivative.scattered if operand == name]:
        return _scattered(name, uses, sizes)
    gradient = found[record.derivative.gradients[name]]
    if kind == "device_scalar":
        return (gradient.sum() if gradient.ndim else gradient).reshape(sizes)
    if kind == "indexed" and len(record.program.indexed[name][0].args) == 2:  # it may have more blocks, or fewer
        return torch.nn.functional.pad(gradient, (0, sizes[-1] - gradient.shape[-1], 0, sizes[-2] - gradient.shape[-2]))
    return gradient


def _scattered(name: str, uses: Sequence[Sequence[Any]], sizes: Sequence[int]) -> Any:
    """Each use is its terms, and then their indices. Those that are out of range go to one more place, at the end."""
    rank, count, like = len(uses[0]) - 1, math.prod(sizes), uses[0][0]
    if any(size > _MOST_PLACES for size in sizes):
        raise ArgumentError(f"{name} needs a gradient at a computed index, so its axes must be at most 2^24 long.")
    total, batches = like.new_zeros(count + 1), torch.arange(math.prod(sizes[:-rank]), device=like.device)
    for terms, *indices in uses:
        place, inside = batches.reshape(*sizes[:-rank], 1, 1), torch.ones_like(terms, dtype=torch.bool)
        for index, size in zip(indices, sizes[-rank:], strict=True):
            place, inside = place * size + index.long(), inside & (index >= 0) & (index < size)
        total.index_put_((place.where(inside, count).flatten(),), terms.flatten(), accumulate=True)
    return total[:count].reshape(sizes)
