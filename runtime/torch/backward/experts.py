"""The gradients of `grouped_gemm` and `moe_gemm`: the epilogue's derivative, and then a product for each array."""

import functools
import math
from collections.abc import Collection
from typing import Any

import torch

from ...epilogue.derivative import BY_GROUP, GROUP_NUMBERS
from ...ops import moe_gemm
from . import steps
from .quantized import dequantized
from .record import Record
from .splitting import in_pairs

_ONES = 8  # columns, so that their rows start on 16 bytes


def inputs_read(wanted: Collection[str]) -> Collection[str]:
    weight = ["_w", *moe_gemm.OPERATION.optional_arrays]
    return ["_ends", "_experts", *["_x"] * ("_w" in wanted), *weight * ("_x" in wanted)]


def gradients(kernels: Any, record: Record) -> dict[str, Any]:
    x, w, wanted, packing = record.shapes["_x"], record.shapes["_w"], record.wanted, record.options.packing
    groups, k, columns = packing.shape if packing else w.sizes
    rows = (_Routed if "_experts" in record.shapes else _Sorted)(kernels, record, groups)
    like = next(iter(record.results.values()))[1].new_empty(0, dtype=x.dtype)

    def step(a: Any, b: Any, **options: Any) -> Any:
        return rows.multiply(a, b.new_empty((groups, b.shape[1], 0)).mT, **options)

    if record.derivative.scattered:
        numbers = torch.arange(groups, dtype=torch.int32, device=like.device)
        record = record._replace(inputs={**record.inputs, GROUP_NUMBERS: numbers})
    shape = (*rows.shape, columns // record.program.sums)
    sums, found = steps.over_rows(kernels, record, shape, -1, like, bool(wanted & {"_x", "_w"}), step)
    for name in (name for name, kind in record.program.operands if kind in BY_GROUP and name in found):
        totals = rows.outer(like.new_ones((len(found[name]), _ONES)), rows.sorted(found[name]), "fp32")[:, 0]
        found[name] = totals.T if len(record.shapes[name].sizes) == 1 else totals
    for name in (name for name in found if record.derivative.gradients[name] in record.derivative.incoming.values()):
        if dict(record.program.operands)[name] == "element":  # no step has cleared the rows that are in no group
            found[name] = found[name].where(rows.grouped().reshape(*rows.shape, 1), 0)
    dy = None if sums is None else sums.flatten(0, -2)
    if "_x" in wanted:
        weights = _dequantized(kernels, record, like) if packing else record.inputs["_w"]
        each = rows.multiply(dy, weights.mT, precision=record.options.precision, sms=record.sms)
        found["_x"] = rows.by_picks(each.reshape(*rows.shape, k))
    if "_w" in wanted:  # it is laid out as `w` is
        left, right = rows.sorted_x(record.inputs["_x"]), rows.sorted(dy)
        found["_w"] = rows.outer(right, left).mT if w.strides[1] == 1 and w.strides[2] != 1 else rows.outer(left, right)
    return found


class _Sorted:
    """The rows of `grouped_gemm`."""

    def __init__(self, kernels: Any, record: Record, groups: int) -> None:
        self._kernels, self._record, self._groups = kernels, record, groups

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._record.shapes["_x"].sizes[:1])

    @property
    def _ends(self) -> Any:
        return self._record.inputs["_ends"]

    def multiply(self, a: Any, b: Any, **options: Any) -> Any:
        return self._kernels.grouped_gemm(a, b, self._ends, **options)

    def outer(self, left: Any, right: Any, dtype: str | None = None) -> Any:
        ends = self._ends
        if left.dtype == torch.float32:  # the parts of each row are more rows of its group
            left, right = in_pairs(left, right, self._record.options.precision, 1)
            left, right, ends, dtype = left.flatten(0, 1), right.flatten(0, 1), ends * left.shape[1], "fp32"
        return self._kernels.grouped_weight_grad(left, right, ends, out_dtype=dtype, sms=self._record.sms)

    def grouped(self) -> Any:
        return torch.arange(self.shape[0], device=self._ends.device) < self._ends.max()

    def sorted(self, rows: Any) -> Any:
        return rows

    def sorted_x(self, x: Any) -> Any:
        return x

    def by_picks(self, gradient: Any) -> Any:
        return gradient


class _Routed(_Sorted):
    """Those of `moe_gemm`. Our own sort's order within an expert varies, so a sum over its rows takes a stable one."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._record.shapes["_experts"].sizes, *self._record.shapes["_x"].sizes[1:-1])

    @property
    def _repeats(self) -> int:
        return math.prod(self._record.shapes["_x"].sizes[1:-1])

    @functools.cached_property
    def _experts(self) -> Any:
        """Of each row."""
        experts = self._record.inputs["_experts"]
        return experts[..., None].expand(*experts.shape, self._repeats).flatten()

    @functools.cached_property
    def _sort(self) -> Any:
        return self._experts.where(self._experts >= 0, self._groups).sort(stable=True)

    @property
    def _ends(self) -> Any:
        experts = self._sort.values
        return torch.searchsorted(experts, torch.arange(self._groups, device=experts.device), right=True)

    def multiply(self, a: Any, b: Any, **options: Any) -> Any:
        return self._kernels.moe_gemm(a, b, self._experts, **options)

    def grouped(self) -> Any:
        return (self._experts >= 0) & (self._experts < self._groups)

    def sorted(self, rows: Any) -> Any:
        return rows[self._sort.indices]

    def sorted_x(self, x: Any) -> Any:
        rows, repeats = self._sort.indices, self._repeats
        return x.flatten(0, -2)[rows // math.prod(self.shape[1:]) * repeats + rows % repeats]

    def by_picks(self, gradient: Any) -> Any:
        """With the axis of the picks first, where autograd sums it."""
        return gradient.movedim(1, 0) if len(self._record.shapes["_experts"].sizes) > 1 else gradient


def _dequantized(kernels: Any, record: Record, like: Any) -> Any:
    """Each row of the identity goes through every expert."""
    groups, k, _ = record.options.packing.shape
    every = torch.arange(groups, device=like.device).expand(k, groups)
    return dequantized(kernels, moe_gemm.OPERATION, record, like, every).transpose(0, 1)
