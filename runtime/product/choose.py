"""Which kernels serve a product, and how long each would take."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..core.archs import UNSTAGED_SKELETON
from ..core.driver import Device
from ..core.errors import ArgumentError, ArgumentTypeError, Error, no_kernel
from ..core.manifest import Kernel
from ..epilogue import Epilogue
from ..integers import gcd
from ..planning.planner import Planner
from ..planning.select import Estimate, Request, agreeing
from ..planning.views import View, merged_stride
from . import cost
from .invariance import order_of
from .schedule import Choice, Problem
from .spec import Types, spec_of, tiling_for, types_of

ALONG_ROWS = (("a", "col"), ("b", "row"))  # the layout of a gradient that sums over the rows of two arrays


@dataclass(frozen=True)
class ProductRequest(Request):
    op: str
    types: Types
    layout: tuple[tuple[str, str], ...]  # that the call's arrays have, for those where a kernel has a choice
    asked: Choice | None  # the schedule
    invariant: bool = field(default=False, kw_only=True)

    def config(self) -> dict[str, object]:
        """The keys of a kernel that would serve it, without those that have their defaults."""
        keys = {key: value for key, value in self.types.keys().items() if value not in ("full", "acc")}
        return {"name": f"{self.op}_{self.types.format.a.dtype}", "op": self.op, **keys, "layout": dict(self.layout)}

    def serving(self, kernels: Sequence[Kernel], name: str | None) -> Sequence[Kernel]:
        return self.with_schedule(self.with_types(kernels, name))

    def with_types(self, kernels: Sequence[Kernel], name: str | None) -> list[Kernel]:
        if alike := [kernel for kernel in kernels if types_of(kernel).serves(self.types)]:
            return alike
        raise _refusal(self.types, name, [*map(types_of, kernels)]) if name else no_kernel(self.config())

    def with_schedule(self, kernels: list[Kernel]) -> list[Kernel]:
        if self.invariant:
            return agreeing(kernels, order_of)
        if not self.asked or self.asked[0] not in ("split_k", "stream_k"):
            return kernels
        if sharing := [kernel for kernel in kernels if spec_of(kernel).schedule != "data_parallel"]:
            return sharing
        raise ArgumentError(f"schedule is {self.asked[0]}, and the kernels for this call are data_parallel only.")

    def estimate(self, kernel: Kernel, problem: Any, device: Device, sms: int) -> Estimate:
        return estimate_product(kernel, problem, device, sms, self.asked)

    def brackets(self, problem: Problem) -> Iterable[tuple[Problem, Problem]]:
        return problem.brackets()

    def follows_tuning(self, kernel: Kernel) -> bool:
        return not self.asked and dict(self.layout).items() <= spec_of(kernel).layout.items()


def estimate_product(kernel: Kernel, problem: Problem, device: Device, sms: int, asked: Choice | None) -> Estimate:
    tiling = tiling_for(kernel, problem.m)
    workers = cost.likely_workers(sms, tiling, device)
    us, _ = cost.best_strategy(problem, tiling, device, workers, spec_of(kernel).choice(asked))
    return Estimate(us, excess_sms=max(0, kernel.launch.cluster - sms))


class Usable(NamedTuple):
    """The layouts in which A and B need no copy."""

    a: tuple[str, ...]
    b: tuple[str, ...]

    @staticmethod
    def of(a: View, b: Sequence[View]) -> "Usable":
        return Usable(usable_layouts([a], "row", "col"), usable_layouts(b, "col", "row"))

    def estimate(self, kernel: Kernel, problem: Problem, device: Device, sms: int, asked: Choice | None) -> Estimate:
        """With the copies that this kernel would need."""
        layout, types = spec_of(kernel).layout, types_of(kernel)
        rows = problem.m * (layout["a"] not in self.a) + problem.n * types.sums * (layout["b"] not in self.b)
        if reads_any_strides(kernel):
            return estimate_product(kernel, problem._replace(gathered=rows > 0), device, sms, asked)
        copied_bytes = problem.batch * rows * problem.k * types.format.size
        return with_copy(estimate_product(kernel, problem, device, sms, asked), copied_bytes, device)


def layout_for_b(planner: Planner, b: View, types: Types) -> str:
    """That of `b [N, K]`, unless no kernel could take it."""
    only_col = types.format.by_stage or (b.size == 1 and not planner.device.is_hopper)
    return "col" if only_col else layout_of(b, "col", "row")


def reads_any_strides(kernel: Kernel) -> bool:
    return kernel.skeleton == UNSTAGED_SKELETON and not types_of(kernel).format.quantized


def with_copy(estimate: Estimate, copied_bytes: int, device: Device) -> Estimate:
    return estimate._replace(us=estimate.us + cost.copy_us(copied_bytes, device), copies=copied_bytes > 0)


def merges(view: View) -> bool:
    """Whether one stride walks all the batch axes."""
    return merged_stride(view.shape[:-2], view.strides[:-2]) is not None


def batched(view: View) -> View:
    """As `[batch, rows, columns]`."""
    stride = merged_stride(view.shape[:-2], view.strides[:-2])
    assert stride is not None
    return view.reshaped((math.prod(view.shape[:-2]), *view.shape[-2:]), (stride, *view.strides[-2:]))


def usable(view: View) -> bool:
    """Whether a kernel can read A or B as it is, along the view's last axis."""
    return not view.elements or (merges(view) and batched(view).addressable())


def usable_layouts(views: Sequence[View], k_major: str, other: str) -> tuple[str, ...]:
    """Those in which a kernel takes all of these `[..., M or N, K]` as they are."""
    return (k_major,) * all(map(usable, views)) + (other,) * all(usable(view.transposed()) for view in views)


def layout_of(view: View, k_major: str, other: str) -> str:
    """The layout that takes `[..., M or N, K]` as it is, or failing that with a copy that need not transpose."""
    if usable(view) or usable(view.transposed()):
        return k_major if usable(view) else other
    return other if view.strides[-2] == 1 and view.strides[-1] != 1 else k_major


def b_parts(b: View, formula: Epilogue) -> tuple[View, ...]:
    """`[..., N, K]`, or its gate and up halves."""
    n = b.shape[-2] // formula.b_parts
    return tuple(b.narrowed(-2, part * n, n) for part in range(formula.b_parts))


def row_bytes(view: View) -> int:
    """A divisor of the distance between a matrix's rows, whichever axis they lie along."""
    return gcd(*(stride * view.size for stride in view.strides[-2:] if stride != 1))


def _refusal(wanted: Types, name: str, named: Sequence[Types]) -> Error:
    """Why none of the kernels of this name serves a call."""
    has = next((types for types in named if types.format.a == wanted.format.a), named[0]).keys()
    needs = wanted.keys()
    if has["epilogue"] != needs["epilogue"]:
        return ArgumentError(f"kernel '{name}' has the epilogue '{has['epilogue']}', not '{needs['epilogue']}'.")
    if has["addends"] != needs["addends"]:
        return ArgumentError(f"kernel '{name}' has the addends {has['addends']}, and this call has {needs['addends']}.")
    if has["dtype"] == needs["dtype"] and has["precision"] != needs["precision"]:
        return ArgumentError(f"kernel '{name}' has the precision '{has['precision']}', not '{needs['precision']}'.")
    if has["dtype"] == needs["dtype"] and has["group_size"] != needs["group_size"]:
        return ArgumentError(
            f"kernel '{name}' has the group_size {has['group_size']}, and this weight needs {needs['group_size']}."
        )
    if has["dtype"] == needs["dtype"] and has["scales"] != needs["scales"]:
        return ArgumentError(f"kernel '{name}' has the scales {has['scales']}, and this call needs {needs['scales']}.")
    parts = "dtype", "operands", "outputs"
    pairs = ((key, has[part].get(key), dtype) for part in parts for key, dtype in needs[part].items())
    key, takes, got = next((pair for pair in pairs if pair[1] != pair[2]), ("its operands", "others", "these"))
    return ArgumentTypeError(f"kernel '{name}' takes {key} as {takes}, not {got}.")
