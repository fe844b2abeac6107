"""The further products of a sum. `epilogue/addend.cuh` multiplies each as an operand of the epilogue."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from ..core.errors import ArgumentError, ArgumentTypeError
from ..epilogue import Epilogue
from ..helpers import pad_channels, repack
from ..integers import round_up
from ..planning.arguments import Elements, Int32, Int64, Named, Values, named
from ..planning.call import Call
from ..planning.planner import Planner
from ..planning.views import ALIGNMENT, View, dense_strides
from ..quantized.weight import QuantizedWeight
from ..scaled import Scaled
from .choose import batched, merges

MAX_ADDENDS = 3
DTYPES = ("fp16", "bf16")
NAMES = tuple((f"a.{index}", f"b.{index}") for index in range(1, MAX_ADDENDS + 1))  # among a call's optional arrays
HEAD = 16  # of K, which a kernel reads in pairs


class AddendRows(NamedTuple):
    """Its prefix is as `prefix_of` gives it for the first sum."""

    a: Annotated[Elements, Named("{}_a")]
    a_stride: Int64
    a_batch_stride: Int64


class AddendColumns(NamedTuple):
    """Those that make one of the epilogue's sums."""

    b: Annotated[Elements, Named("{}_b")]
    b_stride: Int64
    b_k_stride: Int64
    b_batch_stride: Int64
    depth: Int32


class Addend(NamedTuple):
    a: View  # [..., M, K]
    b: View  # [..., N, K], with all of B's columns


def prefix_of(index: int, part: int) -> str:
    return f"addend{index + 1}" + "_second" * part


def unwrap_pairs(a: Any, b: Any, named: dict[str, Any]) -> tuple[Any, Any]:
    """The first pair. The others go by name."""
    if not (isinstance(a, tuple | list) and isinstance(b, tuple | list) and 1 <= len(a) == len(b) <= 1 + MAX_ADDENDS):
        raise ArgumentTypeError(f"for a sum of products, a and b must be tuples of one length, 1 to {1 + MAX_ADDENDS}.")
    for index in range(1, len(a)):
        if isinstance(a[index], Scaled) or isinstance(b[index], (Scaled, QuantizedWeight)):
            raise ArgumentTypeError("only the first pair of a sum of products can be scaled or quantized.")
        named[f"a.{index}"], named[f"b.{index}"] = a[index], b[index]
    return a[0], b[0]


def addends_of(call: Call[Any], a: View, b: View) -> Iterator[Addend]:
    """`a` and `b` are the first pair, as the caller has them."""
    for left, right in ([call.arrays.get(name) for name in pair] for pair in NAMES):
        if not (left and right):
            if odd := left or right:
                raise ArgumentTypeError(f"unexpected argument '{odd.name}'.")
            continue
        if left.dtype != right.dtype or left.dtype not in DTYPES:
            raise ArgumentTypeError(
                f"{left.name} is {left.dtype} and {right.name} is {right.dtype}. After the first pair, both must be"
                " fp16, or both bf16."
            )
        alike = all((len(x.shape) == 1) == (len(y.shape) == 1) and x.shape for x, y in ((left, a), (right, b)))
        if not (
            alike and left.shape[-2:-1] == a.shape[-2:-1] and right.shape[-2:] == (left.shape[-1], *b.shape[1:][-1:])
        ):
            raise ArgumentError(
                f"{left.name} is {list(left.shape)} and {right.name} is {list(right.shape)}. They must agree about K,"
                " and have the first pair's M and N."
            )
        yield Addend(
            left if left.shape[1:] else left.unsqueezed(0),
            right.transposed() if right.shape[1:] else right.unsqueezed(0),
        )


def bind_addends(planner: Planner, addends: Sequence[Addend], formula: Epilogue) -> Values:
    values: Values = {}
    for index, (a, b) in enumerate(addends):
        parts = [*_parts(b, formula)]
        depth = (
            a.shape[-1] if readable(a) and all(readable(x) or _turns(x) for x in parts) else round_up(a.shape[-1], 8)
        )
        a = batched(a if readable(a) and depth == a.shape[-1] else _copied(planner, a, depth))
        values |= named(AddendRows(a, a.strides[1], a.strides[0]), prefix_of(index, 0))
        for number, part in enumerate(parts):
            fits = depth == part.shape[-1] and (readable(part) or _turns(part))
            part = batched(part if fits else _copied(planner, part, depth))
            strides = part.strides[1], part.strides[2] if depth else 1, part.strides[0]
            values |= named(AddendColumns(part, *strides, depth), prefix_of(index, number))
    return values


def _parts(b: View, formula: Epilogue) -> Iterator[View]:
    n, step = b.shape[-2] // formula.sums, 1 + formula.interleaved
    for part in range(formula.sums):
        view = b.narrowed(-2, part if formula.interleaved else part * n, n)
        yield view.reshaped(view.shape, (*view.strides[:-2], step * view.strides[-2], view.strides[-1]))


def readable(x: View) -> bool:
    alignment = ALIGNMENT if x.shape[-1] > HEAD else 2 * x.size
    return not x.elements or bool(merges(x) and x.aligned(alignment) and x.shape[-1] * x.size % alignment == 0)


def _turns(b: View) -> bool:
    """Whether it can be read in pairs along N."""
    short = b.shape[-1] <= HEAD and b.shape[-1] % 2 == b.shape[-2] % 2 == 0
    return bool(short and merges(b) and b.transposed().aligned(2 * b.size))


def _copied(planner: Planner, x: View, depth: int) -> View:
    if depth == x.shape[-1]:
        return repack.packed_copy(planner, x)
    planner.repacks.append(x.name)
    source = x if any(x.strides[:-2]) else x.reshaped(x.shape[-2:], x.strides[-2:])
    shape = (*source.shape[:-1], depth)
    pad_channels.copy(planner, source, target := planner.scratch(x.name, shape, dense_strides(shape), x.dtype))
    return target.broadcast((*x.shape[:-1], depth))
