"""Attention's arguments: checks them, and gives every array the axes (batch, head, position, column)."""

import math
import numbers
from dataclasses import dataclass

from ..core.errors import ArgumentError, ArgumentTypeError
from ..epilogue import INDICES, Epilogue
from ..planning.launch import HostScalar
from ..planning.options import is_whole
from ..planning.plan import Planner
from ..planning.views import View, broadcasts_to
from .attention_schedule import UNBOUNDED, Problem, Window
from .operands import Operands

MAX_HEAD_DIM = 256
MAX_EXTENT = 2**29  # a position plus a window must fit in 32 bits
LAYOUTS = {"bhsd": (0, 1, 2, 3), "bshd": (0, 2, 1, 3)}  # each order is its own inverse


@dataclass(frozen=True)
class Arguments:
    """A packed array has stride 0 between batches, and the batch axis of a paged cache counts its pages."""

    q: View
    k: View
    v: View
    out: View
    lse: View | None  # (batch, head, position)
    sequences: dict[str, View]  # those of kv_lengths, page_table and cu_seqlens_* that were given

    @staticmethod
    def of(planner: Planner, given: Operands, layout: object, out_layout: object, return_lse: object) -> "Arguments":
        axes = _axes("layout", layout)
        out_axes = axes if out_layout is None else _axes("out_layout", out_layout)
        sequences = {name: _indices(name, value) for name, value in given.items()}
        if "page_table" in sequences and "cu_seqlens_k" in sequences:
            raise ArgumentError("page_table and cu_seqlens_k both say where the keys are. With pages, use kv_lengths.")
        q, k, v = (
            _heads(name, value, axes, "cu_seqlens_q" if name == "q" else "cu_seqlens_k", sequences)
            for name, value in zip("qkv", planner.inputs, strict=False)
        )
        _check_together(q, k, v, sequences)

        batches, heads, queries, _ = q.shape
        shape = (batches, heads, queries, v.shape[3])
        packed = "cu_seqlens_q" in sequences
        if packed:
            out = _repeated(planner.output((queries, heads, shape[3]), q.dtype).permuted(1, 0, 2), batches)
        else:
            out = planner.output(tuple(shape[x] for x in out_axes), q.dtype).permuted(*out_axes).broadcast(shape)
        if return_lse not in (False, True):
            raise ArgumentTypeError(f"return_lse must be True or False, not {return_lse!r}.")
        if not return_lse and len(planner.outputs) > 1:
            raise ArgumentError("out is a pair, which needs return_lse=True.")
        lse = planner.output(shape[packed:3], "fp32", 1).broadcast(shape[:3]) if return_lse else None
        return Arguments(q, k, v, out, lse, sequences)

    @property
    def keys(self) -> int:
        """The most that a sequence can have."""
        table = self.sequences.get("page_table")
        return self.k.shape[2] * (table.shape[1] if table else 1)

    @property
    def keys_may_be_columns(self) -> bool:
        """A TMA box of column-major V must start on 16 bytes, which a page or a packed sequence need not."""
        return self.sequences.keys().isdisjoint(("page_table", "cu_seqlens_k"))

    def problem(self, window: Window) -> Problem:
        batches, heads, queries, head_dim = self.q.shape

        def mean(total: int, starts: str) -> int:
            return -(-total // max(batches, 1)) if starts in self.sequences else total

        return Problem(
            batches,
            heads,
            group=heads // max(self.k.shape[1], 1),
            queries=mean(queries, "cu_seqlens_q"),
            keys=mean(self.keys, "cu_seqlens_k"),
            columns=head_dim + self.v.shape[3],
            window=window,
            ragged=bool(self.sequences.keys() - {"page_table"}),
            page=self.k.shape[2] if "page_table" in self.sequences else 0,
        )

    def operand_strides(self, formula: Epilogue, name: str, operand: View) -> dict[str, int]:
        """By the letter of each axis."""
        kind = dict(formula.operands)[name]
        for axis, starts in (("i", "cu_seqlens_q"), ("j", "cu_seqlens_k")):
            if axis in kind and starts in self.sequences:
                raise ArgumentError(f"{name}{INDICES[kind]} cannot be indexed by {axis} in a batch packed by {starts}.")
        extents = dict(zip("bhij", (*self.q.shape[:3], self.keys), strict=True))
        wanted = tuple(extents[axis] for axis in kind)
        if not broadcasts_to(operand.shape, wanted):
            raise ArgumentError(
                f"{name} has shape {list(operand.shape)}, and {name}{INDICES[kind]} needs {list(wanted)}."
            )
        return dict.fromkeys("bhij", 0) | dict(zip(kind, operand.broadcast(wanted).strides, strict=True))


def window_of(causal: object, window: object) -> Window:
    if causal not in (False, True, "bottom_right", "top_left"):
        raise ArgumentError(f"causal must be False, True, 'bottom_right' or 'top_left', not {causal!r}.")
    sides = window if isinstance(window, tuple) else (window, window)
    reach = []
    for side in sides:
        if side is None or is_whole(side, -1):
            reach.append(UNBOUNDED if side is None or side == -1 else min(int(side), UNBOUNDED))
    if not len(sides) == len(reach) == 2:
        raise ArgumentError(
            f"window must be a number of keys or a pair (before, after), with None or -1 for no limit, not {window!r}."
        )
    return Window(reach[0], 0 if causal else reach[1], causal == "top_left")


def scale_of(scale: object, head_dim: int) -> float:
    if scale is None:
        return 1 / math.sqrt(head_dim)
    if not isinstance(scale, numbers.Real):
        raise ArgumentTypeError(f"scale must be a Python number, not {type(scale).__name__}.")
    if not abs(int(scale) if isinstance(scale, numbers.Integral) else float(scale)) <= 1e38:
        raise ArgumentError(f"scale must be finite and within 1e38, and is {scale}.")
    return float(scale)


def _axes(option: str, layout: object) -> tuple[int, ...]:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ArgumentError(f"{option} must be 'bhsd' or 'bshd', not {layout!r}.")
    return LAYOUTS[layout]


def _indices(name: str, value: View | HostScalar) -> View:
    if isinstance(value, HostScalar) or value.dtype not in ("int32", "int64"):
        raise ArgumentTypeError(f"{name} must be an int32 or int64 array on the device.")
    axes = {"kv_lengths": "[batch]", "page_table": "[batch, pages]"}.get(name, "[batch + 1]")
    if len(value.shape) != 1 + axes.count(",") or ("+" in axes and not value.elements):
        raise ArgumentError(f"{name} has shape {list(value.shape)}, and must be {axes}.")
    if abs(value.strides[-1]) >= 2**30:
        raise ArgumentError(f"{name} has a stride of {value.strides[-1]:,}, and the limit is 2^30.")
    return value


def _repeated(view: View, batches: int) -> View:
    return view.broadcast((batches, *view.shape))


def _heads(name: str, value: View | HostScalar, axes: tuple[int, ...], starts: str, given: dict[str, View]) -> View:
    if isinstance(value, HostScalar):
        raise ArgumentTypeError(f"{name} must be an array, not a number.")
    if starts in given:
        if len(value.shape) != 3:
            raise ArgumentError(f"{name} has shape {list(value.shape)}, and with {starts} must be [tokens, heads, d].")
        return _repeated(value.permuted(1, 0, 2), given[starts].shape[0] - 1)
    if len(value.shape) != 4:
        wanted = ", ".join(("batch", "heads", "sequence", "d")[x] for x in axes)
        raise ArgumentError(
            f"{name} has shape {list(value.shape)}, and must be [{wanted}]. A packed one needs {starts}."
        )
    value = value.permuted(*axes)
    return value.broadcast(value.shape)


def _check_together(q: View, k: View, v: View, sequences: dict[str, View]) -> None:
    if not q.dtype == k.dtype == v.dtype or q.size != 2:
        raise ArgumentTypeError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; all must be fp16 or all bf16.")
    for view in (q, v):
        if view.shape[3] not in range(8, MAX_HEAD_DIM + 1, 8):
            raise ArgumentError(
                f"{view.name} has head size {view.shape[3]}, which must be a multiple of 8, up to {MAX_HEAD_DIM}."
            )
    if q.shape[3] != k.shape[3]:
        raise ArgumentError(f"q has head size {q.shape[3]} and k has {k.shape[3]}, and they must agree.")
    if k.shape[:3] != v.shape[:3]:
        raise ArgumentError(f"k's batch, heads and length are {list(k.shape[:3])}, and v's are {list(v.shape[:3])}.")
    if q.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
        raise ArgumentError(
            f"q has {q.shape[1]} heads, which is not a multiple of the {k.shape[1]} of k. Check layout= if these are"
            " not the heads."
        )
    table = sequences.get("page_table")
    for view in (table or k, sequences.get("kv_lengths", q)):
        if view.shape[0] != q.shape[0]:
            raise ArgumentError(f"q has a batch of {q.shape[0]}, and {view.name} a batch of {view.shape[0]}.")
    if (
        max(math.prod(q.shape["cu_seqlens_q" in sequences : 3]), k.shape[2] * (table.shape[1] if table else 1))
        > MAX_EXTENT
    ):
        raise ArgumentError(f"the rows of q, and the keys of a sequence, must each number at most {MAX_EXTENT:,}.")
