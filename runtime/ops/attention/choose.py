"""Which kernels serve an attention call, and which is the quickest."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...core.archs import HOPPER, HOPPER_SKELETON
from ...core.driver import Device
from ...core.errors import ArgumentError, ArgumentTypeError, no_kernel
from ...core.manifest import Kernel
from ...integers import ceil_div, maximum, round_up
from ...planning.planner import Planner
from ...planning.select import Estimate, Request, Selection, agreeing
from ...planning.views import View
from ...product.cost import copy_us
from ...tracing import fixed
from .cost import best_strategy
from .infer import MAX_HEAD_DIM, Checked, checked_causal, window_of
from .schedule import Problem, Tiling
from .spec import spec_of

MAX_EXTENT = 2**29  # a position plus a window must fit in 32 bits
_WIDE_V_SHARE = 0.85  # of the time of a kernel that widens V itself


@dataclass(frozen=True)
class AttentionRequest(Request):
    dtype: str
    head_dim: int
    head_dim_v: int
    score: str
    operands: tuple[tuple[str, str], ...]  # the name and dtype of each of the score's arrays, sorted
    v_layout: str  # that the call's V has
    v_layouts: tuple[str, ...]  # that a kernel for it may have
    usable_v: tuple[str, ...]  # those that need no copy
    causal: str
    sinks: bool = False
    page_run: int = 4  # the greatest of 1, 2 and 4 that divides a page's keys
    kv_dtype: str | None = None  # if it is fp8
    mask: bool = False
    dropout: bool = False
    op: str = "attention"
    invariant: bool = False
    paged: bool = False

    def config(self) -> dict[str, object]:
        return {
            "name": f"attention_{self.dtype}_d{self.head_dim}",
            "op": self.op,
            "dtype": self.dtype,
            "kv_dtype": self.kv_dtype,
            "mask": self.mask,
            "dropout": self.dropout,
            "head_dim": self.head_dim,
            "head_dim_v": self.head_dim_v if self.head_dim_v != self.head_dim else None,
            "layout": {"v": "col"} if self.v_layout == "col" else None,
            "score": self.score if self.score != "s" else None,
            "operands": dict(self.operands),
            "arch": HOPPER.removesuffix("a") if self.needs_portable else None,
        }

    @property
    def needs_portable(self) -> bool:
        """TMA writes to multiples of 128 bytes. Where a head size leaves it shorter rows, several go together."""
        run_bytes = self.page_run * (1 if self.kv_dtype else 2)
        return any(round_up(size, 32) * run_bytes % 128 for size in (self.head_dim, self.head_dim_v))

    def serving(self, kernels: Sequence[Kernel], name: str | None) -> Sequence[Kernel]:
        if found := [kernel for kernel in kernels if not self._mismatch(kernel)]:
            # The softmax goes by each warp's share of a block of keys, and each row decides for itself.
            return (
                agreeing(found, lambda x: (x.skeleton, spec_of(x).tile[1], spec_of(x).warps[1]))
                if self.invariant
                else found
            )
        if not name:
            raise no_kernel(self.config())
        reason = self._mismatch(min(kernels, key=lambda kernel: spec_of(kernel).dtype != self.dtype))
        raise (ArgumentTypeError if "dtype" in reason else ArgumentError)(f"kernel '{name}' {reason}.")

    def estimate(self, kernel: Kernel, problem: Problem, device: Device, sms: int) -> Estimate:
        spec, us = spec_of(kernel), best_strategy(problem, tiling_of(kernel), device, sms).us
        v_bytes = problem.kv_size * problem.batches * problem.heads // problem.group * problem.keys * self.head_dim_v
        copied_bytes = v_bytes * (spec.layout["v"] not in self.usable_v)
        us = _WIDE_V_SHARE * us + copy_us(2 * v_bytes, device) if spec.wide_v else us
        us += copy_us(copied_bytes, device)
        other_mask = checked_causal(spec.causal) != self.causal
        other_depth = (spec.stages <= 2) != (problem.keys <= spec.tile[1])  # one block is quickest in two stages
        return Estimate(us, copies=copied_bytes > 0, second_best=2 * other_mask + other_depth)

    def follows_tuning(self, kernel: Kernel) -> bool:
        return spec_of(kernel).layout["v"] == self.v_layout

    def _mismatch(self, kernel: Kernel) -> str:
        """Why a kernel cannot serve the call, or nothing."""
        spec = spec_of(kernel)
        for key in ("dtype", "kv_dtype", "head_dim", "head_dim_v", "score", "mask", "dropout"):
            if getattr(spec, key) != getattr(self, key):
                return f"has {key} {getattr(spec, key)!r}, not {getattr(self, key)!r}"
        for key, dtype in self.operands:
            if spec.operands.get(key) != dtype:
                return f"takes {key} with dtype {spec.operands.get(key)}, not {dtype}"
        if spec.layout["v"] not in self.v_layouts:
            return "reads V column-major, which page_table and cu_seqlens_k do not allow"
        if spec.wide_v and self.paged:
            return "has wide_v, which would copy the whole pool of pages"
        if self.needs_portable and kernel.skeleton == HOPPER_SKELETON:
            return "needs pages of an even size at this head size, or for fp8 a multiple of 4. Add one with arch: sm_90"
        if self.sinks and not any(x.name == "sinks" for x in kernel.launch.parameters):
            return "was emitted by a release that had no sinks. Emit it again"
        return ""


class Chosen(NamedTuple):
    checked: Checked  # with stride 0 along every axis of extent 1
    problem: Problem
    selection: Selection


def choose(planner: Planner, checked: Checked) -> Chosen | None:
    q, k, v, out = (x.broadcast(x.shape) for x in (checked.q, checked.k, checked.v, checked.out))
    lse, k_rest = (x and x.broadcast(x.shape) for x in (checked.lse, checked.k_rest))
    checked = dataclasses.replace(checked, q=q, k=k, v=v, out=out, lse=lse, k_rest=k_rest)
    check_limits(checked)
    request = request_of(checked, planner.device.is_hopper)
    selector = planner.selector(dataclasses.replace(request, invariant=planner.invariant))
    if not checked.out.elements:
        return None
    problem = problem_of(checked)._replace(may_cut=not planner.invariant)
    sizes = *checked.q.shape[:3], checked.keys, problem.group, 1 + bool(checked.options.causal)
    return Chosen(checked, problem, selector.select(problem.bucket(), sizes))


def usable(view: View) -> bool:
    return not view.elements or view.addressable()


def tiling_of(kernel: Kernel) -> Tiling:
    return Tiling(spec_of(kernel).tile, kernel.skeleton, kernel.launch.resident or 1)


def check_limits(checked: Checked) -> None:
    for name, view in checked.sequences.items():
        if abs(view.strides[-1]) >= 2**30:
            raise ArgumentError(f"{name} has a stride of {view.strides[-1]:,}, and the limit is 2^30.")
    rows = math.prod(checked.q.shape["cu_seqlens_q" in checked.sequences : 3])
    if rows > MAX_EXTENT or checked.keys > MAX_EXTENT:
        raise ArgumentError(f"the rows of q, and the keys of a sequence, must each number at most {MAX_EXTENT:,}.")


def request_of(checked: Checked, hopper: bool) -> AttentionRequest:
    q, v = checked.q, checked.v
    # A TMA box of column-major V must start on 16 bytes, which a page or a packed sequence need not.
    whole = checked.sequences.keys().isdisjoint(("page_table", "cu_seqlens_k"))
    layouts = ("row", "col") if whole and v.size == 2 and v.shape[3] <= MAX_HEAD_DIM else ("row",)
    return AttentionRequest(
        dtype=q.dtype,
        head_dim=fixed(q.shape[3]),
        head_dim_v=fixed(v.shape[3]),
        score=checked.formula.text,
        operands=tuple(sorted((name, x.dtype) for name, x in checked.operands.items() if isinstance(x, View))),
        v_layout="col" if "col" in layouts and not usable(v) and v.strides[2] == 1 else "row",
        v_layouts=layouts,
        usable_v=("row",) * usable(v) + ("col",) * usable(v.transposed()),
        causal=checked.options.causal or "",
        sinks=bool(checked.sinks),
        page_run=math.gcd(fixed(checked.k.shape[2]), 4) if "page_table" in checked.sequences and hopper else 4,
        kv_dtype=v.dtype if v.size == 1 else None,
        mask=bool(checked.mask),
        dropout=bool(checked.dropout),
        paged="page_table" in checked.sequences,
    )


def problem_of(checked: Checked) -> Problem:
    (batches, heads, queries, head_dim), sequences = checked.q.shape, checked.sequences
    # The heads of a tile share a mask and a scale.
    by_head = checked.mask and checked.mask.view.shape[1] > 1, checked.scales[0] and checked.scales[0].strides[1]
    return Problem(
        batches,
        heads,
        group=heads // checked.k.shape[1] if heads else 1,
        queries=ceil_div(queries, maximum(batches, 1)) if "cu_seqlens_q" in sequences else queries,
        keys=ceil_div(checked.keys, maximum(batches, 1)) if "cu_seqlens_k" in sequences else checked.keys,
        columns=head_dim + checked.v.shape[3],
        window=window_of(checked.options.causal, checked.options.window),
        ragged=bool(sequences.keys() - {"page_table"}),
        page=checked.k.shape[2] if "page_table" in sequences else 0,
        may_pack=bool(checked.q.strides[1]) and not any(by_head),
        kv_size=checked.k.size,
        masked=bool(checked.mask),
    )
