"""A quantized weight as a product's B. Its codes take B's place in a call, and its other arrays join the operands."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..core.errors import ArgumentError, ArgumentTypeError
from ..planning.launch import HostScalar, Launch, Value
from ..planning.plan import AnyKernel, Planner
from ..planning.views import ALIGNMENT, View, dense_strides
from ..quantized.layout import SLAB_WORDS, STAGE, TERMS, Layout
from ..quantized.weight import QuantizedWeight
from . import repack


def unwrap(weight: Any, name: str, named: dict[str, Any]) -> tuple[Any, Layout | None]:
    """The array that stands for a weight in a call, and its layout if it is quantized."""
    if not isinstance(weight, QuantizedWeight):
        return weight, None
    named[name + ".scales"] = weight._factors
    if weight._order is not None:
        named[name + ".g_idx"] = weight._order
    return weight._words, weight._layout


def check_packed(name: str, layout: Layout, words: View, factors: View) -> None:
    for view, shape in ((words, layout.words_shape), (factors, layout.factors_shape)):
        dense = view._replace(strides=dense_strides(shape))
        if view.shape != shape or (
            view.elements and (view.broadcast(shape), 0) != (dense.broadcast(shape), view.misalignment)
        ):
            raise ArgumentError(f"{name} was not made by quantize, from_codes, from_awq, from_gptq or load.")


@dataclass(frozen=True)
class Quantized:
    layout: Layout
    words: View
    factors: View
    order: View | None

    @staticmethod
    def take(b: View, layout: Any, operands: dict[str, View | HostScalar]) -> tuple[View, "Quantized | None"]:
        """Takes B's other arrays out of `operands`. The view has B's shape, and strides that TMA would like."""
        if layout is None:
            return b, None
        factors, order = operands.pop(f"{b.name}.scales"), operands.pop(f"{b.name}.g_idx", None)
        assert isinstance(factors, View)
        assert not isinstance(order, HostScalar)
        if layout.width > 8:
            raise ArgumentError(
                f"{b.name} has codes of {layout.bits} bits, and a product takes 8 at most. Use {b.name}.dequantize()."
            )
        check_packed(b.name, layout, b, factors)
        strides = (*(STAGE * x for x in dense_strides(layout.shape[:-2])), 1, STAGE)
        return b._replace(shape=layout.shape, strides=strides), Quantized(layout, b, factors, order)

    @property
    def group(self) -> int:
        """As a kernel is compiled for it."""
        return min(self.layout.group_size or STAGE, STAGE)

    def dtype_beside(self, a: View) -> str:
        if a.dtype != self.factors.dtype:
            raise ArgumentTypeError(
                f"{a.name} is {a.dtype}, and {self.words.name} is quantized for {self.factors.dtype}. Convert {a.name},"
                " or make the weight again with dtype=."
            )
        return f"int{self.layout.width}"

    def values(self, planner: Planner, gated: bool, repeat: int = 1) -> dict[str, Value]:
        """A kernel's arguments. Each matrix serves `repeat` batches in turn."""
        layout, columns = self.layout, self.layout.shape[-1]
        count, n = math.prod(layout.shape[:-2]), columns // (1 + gated)
        words, factors, slabs = self.words, self.factors, layout.slabs
        factors = factors._replace(shape=(shape := (count, *factors.shape[-3:])), strides=dense_strides(shape))
        if not slabs:  # the kernel reads the second stage, whose factors are out of bounds and so are zero
            words = planner.scratch("codes", (4 * columns * SLAB_WORDS,), (1,), "int32")
            shape, count = (1, 1, 1, columns), 1
            factors = planner.scratch("factors", shape, (0, 0, 0, 1), factors.dtype)
        values: dict[str, Value] = {"b_columns": columns, "b_slabs": slabs, "b_repeat": repeat, "b_count": count}
        values |= {"b_planes": len(layout.terms), "b_groups": layout.groups}
        values["first_plane"] = TERMS.index(layout.terms[0])
        values["group_shift"] = 0 if not slabs else 30 if layout.group_size is None else layout.group_size // 256
        for index, key in enumerate(("b", "b_up")[: 1 + gated]):
            part = factors.narrowed(-1, index * n, n)
            if part.misalignment % ALIGNMENT:
                part = repack.packed_copy(planner, part)
            values |= {key: words._replace(offset=words.offset + index * n * SLAB_WORDS * 4), f"{key}_factors": part}
            for axis, stride in zip(("matrix", "group", "plane"), part.strides, strict=False):
                values[f"{key}_{axis}_stride"] = stride * part.size
        return values

    def repeat(self, b: View) -> int:
        """For a GEMM, whose `b` has been broadcast over the batches."""
        axes = [(extent, stride != 0) for extent, stride in zip(b.shape[:-2], b.strides, strict=False) if extent > 1]
        if [own for own, _ in itertools.groupby(own for _, own in axes)].count(True) > 1:
            raise ArgumentError(f"{b.name} is quantized, so it cannot be broadcast between two of its own batch axes.")
        return math.prod(extent for extent, _ in itertools.takewhile(lambda axis: not axis[1], reversed(axes)))

    def reordered(self, planner: Planner, x: View, rows: int, owners: Mapping[str, Value]) -> View:
        """`rows` rows of `x [rows, K]` with their columns in the weight's order. `owners` is as reorder.cuh has it."""
        x = x if x.strides[-1] == 1 or x.shape[-1] == 1 else repack.packed_copy(planner, x)
        target = repack.aligned_rows(planner, x.name, (rows, x.shape[-1]), x.dtype)
        values: dict[str, Value] = {"sources": None, "picks": 1, "repeats": 1, "table": None, "entries": None}
        values |= {"height": 1, "span": 1, "count": math.prod(self.layout.shape[:-2]), "rows": rows, **owners}
        values |= {"source": x, "source_stride": x.strides[0] * x.size, "orders": self.order, "depth": x.shape[-1]}
        values |= {"target": target, "target_stride": target.strides[0]}
        kernel = planner.offer(AnyKernel("reorder", planner.device.arch))[0]
        planner.launches.append(Launch(kernel, repack.blocks_for(planner, rows), values))
        return target
