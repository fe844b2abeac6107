"""Checks an attention call, gives every array the axes (batch, head, position, column), and declares the results."""

import dataclasses
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...core.errors import ArgumentError, ArgumentTypeError
from ...dtypes import ALL_DTYPES, FLOATS, FP8
from ...epilogue import INDICES, Epilogue
from ...integers import is_whole
from ...planning.arguments import HostScalar
from ...planning.call import Call, Operands, parse_formula, read_formula
from ...planning.views import View, broadcasts_to
from ...scaled import check_types
from .dropout import Dropout, taken
from .masks import BITS, Mask
from .schedule import UNBOUNDED, Window
from .spec import SCORE, SEQUENCE_ARRAYS, spec_of

MAX_HEAD_DIM = 256
WIDE, LATENT = 512, 576  # the larger heads that there are kernels for. V is always the first.
LAYOUTS = {"bhsd": (0, 1, 2, 3), "bshd": (0, 2, 1, 3)}  # each order is its own inverse
_AXES_BY_RANK = {4: (0, 1, 2, 3), 3: (1, 2, 3), 2: (2, 3)}  # as in torch, an array may lack the batch, and the heads


class Options(NamedTuple):
    layout: str
    out_layout: str | None
    causal: str | None  # "bottom_right", "top_left", or "" for no mask. None leaves it to a named kernel.
    scale: float | None
    window: tuple[int, ...] | None  # the keys before and after a query, with -1 for no limit
    score: str | None
    return_lse: bool
    mask_blocks: tuple[int, ...] | None  # a `BlockMask`'s block, and then its shape
    dropout: float | None


@dataclass(frozen=True)
class Checked:
    """A packed array has stride 0 between batches, and the batch axis of a paged cache counts its pages."""

    q: View
    k: View
    v: View
    out: View
    lse: View | None  # (batch, head, position)
    sequences: dict[str, View]  # those of kv_lengths, page_table and cu_seqlens_* that were given
    formula: Epilogue
    operands: Operands
    options: Options  # with `causal` decided
    sinks: View | None
    scales: tuple[View | None, ...]  # of q, k and v, as (batch, head, 1)
    k_rest: View | None  # the last columns of a latent K, whose others are `k`
    dropout: Dropout | None
    mask: Mask | None = None

    @property
    def keys(self) -> int:
        """The most that a sequence can have."""
        table = self.sequences.get("page_table")
        return self.k.shape[2] * (table.shape[1] if table else 1)

    def extents(self, kind: str) -> tuple[int, ...]:
        """Of an operand of the score, whose kind is the letters of its axes."""
        by_axis = dict(zip("bhij", (*self.q.shape[:3], self.keys), strict=True))
        return tuple(by_axis[axis] for axis in kind)


def infer(call: Call[Options]) -> Checked:
    options = call.options
    axes = _axes("layout", options.layout)
    out_axes = axes if options.out_layout is None else _axes("out_layout", options.out_layout)
    sequences = {name: _indices(call.arrays[name]) for name in SEQUENCE_ARRAYS if name in call.arrays}
    if "page_table" in sequences and "cu_seqlens_k" in sequences:
        raise ArgumentError("page_table and cu_seqlens_k both say where the keys are. With pages, use kv_lengths.")
    q = by_heads(call.arrays["q"], axes, "cu_seqlens_q", sequences)
    k, v = (by_heads(call.arrays[name], axes, "cu_seqlens_k", sequences) for name in "kv")
    k, k_rest = _parts_of_k(k, call.arrays.get("k.rest"), axes, sequences)
    _check_together(q, k, v, sequences)
    _check_head_sizes(q, k, v, k_rest)

    batches, heads, queries, _ = q.shape
    shape = (batches, heads, queries, v.shape[3])
    ranked = "q" if sequences.keys() - {"kv_lengths"} else "qkv"  # the axes of pages and packed keys are their own
    has = _AXES_BY_RANK[max(len(call.arrays[name].shape) for name in ranked)]
    if packed := "cu_seqlens_q" in sequences:
        out = _repeated(call.output((queries, heads, shape[3]), result_dtype(q.dtype)).permuted(1, 0, 2), batches)
    else:
        out = _with_four_axes(
            call.output(tuple(shape[x] for x in out_axes if x in has), result_dtype(q.dtype)), out_axes
        )
    if not options.return_lse and call.given("lse"):
        raise ArgumentError("out is a pair, which needs return_lse=True.")
    lse = call.output(shape[has[0] : 3], "fp32", "lse") if options.return_lse else None
    lse = lse and (_repeated(lse, batches) if packed else _with_leading_axes(lse, 3))

    named = [spec_of(kernel) for kernel in call.named]
    source, operands = named[0].score if named and options.score is None else options.score, dict(call.operands)
    used = dict(parse_formula(SCORE, source).operands)
    sinks, *masks = (None if name in used else operands.pop(name, None) for name in ("sinks", "mask", "indices"))
    dropout = taken(operands, used, options.dropout)
    if dropout and v.shape[3] > MAX_HEAD_DIM:
        raise ArgumentError(f"v has head size {v.shape[3]}, and dropout takes up to {MAX_HEAD_DIM}.")
    formula = read_formula(SCORE, source, operands)
    if options.causal is None:
        agree = len({spec.causal for spec in named}) == 1
        options = options._replace(causal=checked_causal(agree and named[0].causal))
    checked = Checked(
        q,
        k,
        v,
        out,
        lse,
        sequences,
        formula,
        operands,
        options,
        None if sinks is None else _sinks(sinks, heads),
        tuple(_scales(call, name, axes, sequences) for name in "qkv"),
        k_rest,
        dropout,
    )
    if any(x is not None for x in masks) or BITS in call.arrays:
        checked = dataclasses.replace(checked, mask=_mask(call, checked, *masks))
    for name, kind in formula.operands:
        if isinstance(operand := call.operands[name], View) and operand.dtype not in ALL_DTYPES:
            raise ArgumentTypeError(f"{name} is {operand.dtype}, which only scales can be.")
        if isinstance(operand, View) and kind != "device_scalar":
            _check_operand(checked, operand, kind)
    return checked


def result_dtype(q_dtype: str) -> str:
    return "bf16" if q_dtype in FP8 else q_dtype


def checked_causal(causal: object) -> str:
    if causal not in (False, True, "bottom_right", "top_left"):
        raise ArgumentError(f"causal must be False, True, 'bottom_right' or 'top_left', not {causal!r}.")
    return causal if isinstance(causal, str) else "bottom_right" if causal else ""


def checked_flag(name: str, value: object) -> bool:
    if value not in (False, True):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def checked_scale(scale: Any) -> float:
    if type(scale) is not float:
        if not isinstance(scale, numbers.Real):
            raise ArgumentTypeError(f"scale must be a Python number, not {type(scale).__name__}.")
        scale = int(scale) if isinstance(scale, numbers.Integral) else float(scale)
    if not abs(scale) <= 1e38:
        raise ArgumentError(f"scale must be finite and within 1e38, and is {scale}.")
    return float(scale) + 0.0  # which makes -0.0 the 0.0 that it is equal to in a plan's key


def checked_window(window: Any) -> tuple[int, ...]:
    sides = window if isinstance(window, (tuple, list)) else (window, window)
    reach = [-1 if side is None else int(side) for side in sides if side is None or is_whole(side, -1)]
    if not len(sides) == len(reach) == 2:
        raise ArgumentError(
            f"window must be a number of keys or a pair (before, after), with None or -1 for no limit, not {window!r}."
        )
    return tuple(reach)


def window_of(causal: object, window: object) -> Window:
    """The keys that a query sees. It takes the two options as a user gives them, or as they have been checked."""
    left, right = (UNBOUNDED if side == -1 else min(side, UNBOUNDED) for side in checked_window(window))
    return Window(left, 0 if causal else right, causal == "top_left")


def _axes(option: str, layout: object) -> tuple[int, ...]:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ArgumentError(f"{option} must be 'bhsd' or 'bshd', not {layout!r}.")
    return LAYOUTS[layout]


def _indices(value: View) -> View:
    name = value.name
    if value.dtype not in ("int32", "int64"):
        raise ArgumentTypeError(f"{name} must be an int32 or int64 array on the device.")
    axes = {"kv_lengths": "[batch]", "page_table": "[batch, pages]"}.get(name, "[batch + 1]")
    if len(value.shape) != 1 + axes.count(",") or ("+" in axes and not value.elements):
        raise ArgumentError(f"{name} has shape {list(value.shape)}, and must be {axes}.")
    return value


def _sinks(sinks: View | HostScalar, heads: int) -> View:
    if not isinstance(sinks, View) or sinks.dtype not in FLOATS:
        raise ArgumentTypeError("sinks must be an array of fp16, bf16 or fp32, with a logit for each head.")
    if sinks.shape != (heads,):
        raise ArgumentError(f"sinks has shape {list(sinks.shape)}, and must be [{heads}], for the heads of q.")
    return sinks


def _mask(
    call: Call[Options], checked: Checked, booleans: View | HostScalar | None, indices: View | HostScalar | None
) -> Mask:
    for starts in checked.sequences.keys() & {"cu_seqlens_q", "cu_seqlens_k"}:
        raise ArgumentError(f"a batch that is packed by {starts} cannot have a mask or indices.")
    if indices is not None:
        if booleans is not None or BITS in call.arrays:
            raise ArgumentError("mask and indices both say which keys are seen. Set a hidden key's index to -1.")
        return Mask.of_indices(indices, checked.extents("bhij"))
    if booleans is not None:
        return Mask.of_booleans(booleans, checked.extents("bhij"))
    return Mask.of_bits(call.arrays[BITS], call.options.mask_blocks or (1, 1), checked.extents("bhij"))


def _scales(call: Call[Options], name: str, axes: tuple[int, ...], sequences: dict[str, View]) -> View | None:
    values, scales = call.arrays[name], call.arrays.get(f"{name}.scales")
    if not scales:
        return None
    check_types(values.dtype, scales.dtype)
    starts, paged = "cu_seqlens_q" if name == "q" else "cu_seqlens_k", name != "q" and "page_table" in sequences
    if broadcasts_to(scales.shape, values.shape):
        view = by_heads(scales.broadcast(values.shape), axes, starts, sequences)
        if not any(view.strides[2:]) and not (view.strides[0] and paged):
            return view.reshaped((*view.shape[:2], 1), view.strides[:3])
    heads = 1 if starts in sequences else axes.index(1) - 4 + len(values.shape)
    by_head = [x if axis == heads else 1 for axis, x in enumerate(values.shape)]
    raise ArgumentError(
        f"{name} has scales of shape {list(scales.shape)}. Attention takes one scale, or {by_head} for its heads."
    )


def _repeated(view: View, batches: int) -> View:
    return view.reshaped((batches, *view.shape), (0, *view.strides))


def by_heads(value: View, axes: tuple[int, ...], starts: str, given: dict[str, View]) -> View:
    name = value.name
    if starts in given:
        if len(value.shape) != 3:
            raise ArgumentError(f"{name} has shape {list(value.shape)}, and with {starts} must be [tokens, heads, d].")
        return _repeated(value.permuted(1, 0, 2), given[starts].shape[0] - 1)
    if len(value.shape) not in _AXES_BY_RANK:
        wanted = ", ".join(("batch", "heads", "sequence", "d")[x] for x in axes)
        raise ArgumentError(f"{name} has shape {list(value.shape)}, and must be [{wanted}].")
    return _with_four_axes(value, axes)


def _with_leading_axes(view: View, rank: int) -> View:
    return view if len(view.shape) == rank else _with_leading_axes(view.unsqueezed(0), rank)


def _with_four_axes(view: View, axes: tuple[int, ...]) -> View:
    return _with_leading_axes(view, 4).permuted(*axes) if len(view.shape) > 2 else _with_leading_axes(view, 4)


def _parts_of_k(
    k: View, rest: View | None, axes: tuple[int, ...], sequences: dict[str, View]
) -> tuple[View, View | None]:
    if not rest:
        return (k.narrowed(3, 0, WIDE), k.narrowed(3, WIDE, LATENT - WIDE)) if k.shape[3] == LATENT else (k, None)
    rest = by_heads(rest, axes, "cu_seqlens_k", sequences)
    if (k.shape[3], rest.shape, rest.dtype) != (WIDE, (*k.shape[:3], LATENT - WIDE), k.dtype):
        raise ArgumentError(
            f"the two parts of k are {k.dtype} {list(k.shape)} and {rest.dtype} {list(rest.shape)}. They must be alike,"
            f" but for having {WIDE} and {LATENT - WIDE} columns."
        )
    return k, rest


def _check_head_sizes(q: View, k: View, v: View, k_rest: View | None) -> None:
    wide = v.shape[3] == WIDE and q.shape[3] in (WIDE, LATENT)
    for view in () if wide else (q, v):
        if view.shape[3] % 8 or not 0 < view.shape[3] <= MAX_HEAD_DIM:
            raise ArgumentError(
                f"{view.name} has head size {view.shape[3]}, which must be a multiple of 8, up to {MAX_HEAD_DIM}."
                f" Beside a v of {WIDE}, q and k may have {WIDE} or {LATENT}."
            )
    if q.shape[3] != (size := LATENT if k_rest else k.shape[3]):
        raise ArgumentError(f"q has head size {q.shape[3]} and k has {size}, and they must agree.")
    if wide and k.size == 1:
        raise ArgumentTypeError(f"k is {k.dtype}, and at head size {size} must be fp16 or bf16, as q must.")


def _check_together(q: View, k: View, v: View, sequences: dict[str, View]) -> None:
    if q.dtype not in ("fp16", "bf16", *FP8) or k.dtype != v.dtype or k.dtype not in (q.dtype, *FP8):
        raise ArgumentTypeError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; all must be fp16 or all bf16, though k and v may both"
            " be e4m3 or e5m2, and then q may be too."
        )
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
            hint = " A packed q needs cu_seqlens_q." * (q.shape[0] == 1 and "cu_seqlens_q" not in sequences)
            raise ArgumentError(f"q has a batch of {q.shape[0]}, and {view.name} a batch of {view.shape[0]}.{hint}")


def _check_operand(checked: Checked, operand: View, kind: str) -> None:
    name, wanted = operand.name, checked.extents(kind)
    for axis, starts in (("i", "cu_seqlens_q"), ("j", "cu_seqlens_k")):
        if axis in kind and starts in checked.sequences:
            raise ArgumentError(f"{name}{INDICES[kind]} cannot be indexed by {axis} in a batch packed by {starts}.")
    if not broadcasts_to(operand.shape, wanted):
        raise ArgumentError(f"{name} has shape {list(operand.shape)}, and {name}{INDICES[kind]} needs {list(wanted)}.")
