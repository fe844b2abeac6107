"""A plan: everything about a call that its shapes, strides and options decide."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..core import driver
from ..core.errors import ArgumentError, ArgumentTypeError
from ..core.manifest import Kernel
from ..schedule import Choice
from . import tuning
from .launch import ArgumentBlock, HostScalar, Launch
from .views import View, dense_strides, share_memory

_SCRATCH_ALIGNMENT = 256


class Request(Protocol):
    """What a call needs of a kernel. Each operation has its own; a resolver turns one into kernels."""

    @property
    def op(self) -> str: ...

    @property
    def arch(self) -> str: ...


@dataclass(frozen=True)
class AnyKernel:
    """A request for a helper, or for the kernels that the caller has named."""

    op: str
    arch: str


@dataclass(frozen=True)
class Report:
    """What a call would do."""

    kernel: str | None  # None when the output is empty and nothing is launched
    schedule: str | None
    sms: int
    scratch_bytes: int
    repacks: tuple[str, ...]  # the arguments that are copied
    estimated_us: float
    sizes: tuple[int, ...] = ()  # by which a tuning knows the problem


@dataclass
class Planner:
    """What an operation is given, and what it builds its plan in.

    A call's slots are its inputs' addresses and host scalars in order, then its outputs' addresses, then the scratch's.
    """

    device: driver.Device
    sms: int
    inputs: Sequence[View | HostScalar]
    outputs: list[View]  # the caller's, and then those that the operation adds
    offer: Callable[[Request], Sequence[Kernel]]
    max_clusters: Callable[[Kernel], int | None]  # None where the answer is not worth a compile
    avoid_repacks: bool = False
    launches: list[Launch] = field(default_factory=list)
    repacks: list[str] = field(default_factory=list)
    scratch_bytes: int = 0
    sizes: tuple[int, ...] = ()

    @property
    def out(self) -> View | None:
        return self.outputs[0] if self.outputs else None

    def output(self, shape: tuple[int, ...], dtype: str, index: int = 0, order: Sequence[int] | None = None) -> View:
        """The caller's output, checked, or else a new array, which is dense if its axes are taken in `order`."""
        if index == len(self.outputs):
            order = order or range(len(shape))
            dense = dense_strides([shape[axis] for axis in order])
            strides = tuple(dense[order.index(axis)] for axis in range(len(shape)))
            self.outputs.append(View("out", len(self.inputs) + index, 0, shape, strides, dtype, 0))
        out = self.outputs[index]
        if out.shape != shape:
            raise ArgumentError(f"{out.name} has shape {list(out.shape)}, and the result has {list(shape)}.")
        if out.dtype != dtype:
            raise ArgumentTypeError(f"{out.name} is {out.dtype}, and the result is {dtype}.")
        if out.elements and out.overlaps_itself():
            raise ArgumentError(f"{out.name} has strides {list(out.strides)}, so its elements may overlap each other.")
        return out

    def scratch(self, name: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> View:
        view = View(name, -1, self.scratch_bytes, shape, strides, dtype, 0)
        self.scratch_bytes += -(-(view.span()[1] if view.elements else 1) // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return view

    def tuned(self, kernels: Sequence[Kernel], *sizes: int) -> tuple[Kernel, Choice | None] | None:
        """Which of the kernels won on this GPU, for a problem of about these sizes."""
        self.sizes = sizes
        return tuning.nearest(kernels, self.device.name, sizes) if self.sms == self.device.sms else None

    def report(self, kernel: Kernel, schedule: str, blocks: int, time: float) -> Report:
        return Report(
            kernel.name,
            schedule,
            min(blocks, self.device.sms),
            self.scratch_bytes,
            tuple(dict.fromkeys(self.repacks)),
            round(time, 1),
            self.sizes,
        )


class Plan:
    """Immutable, apart from each thread's argument blocks. It holds no device memory."""

    def __init__(
        self, planner: Planner, given: int, functions: Mapping[Kernel, driver.Function], in_place: Sequence[View]
    ) -> None:
        """The caller has `given` the first outputs. `in_place` are the inputs that may be the very same view as one."""
        self.device = planner.device.index
        self.allocated = tuple(planner.outputs[given:])
        self.scratch_bytes = planner.scratch_bytes
        self._steps = [(launch, functions[launch.kernel]) for launch in planner.launches]
        self._thread = threading.local()
        # For an output and another array, the distances between their addresses at which the two may overlap.
        self._hazards: list[tuple[int, int, int, int, View, View, bool]] = []
        for index, out in enumerate(planner.outputs[:given]):
            low, high = out.span()
            for view in (*planner.inputs, *planner.outputs[:index]):
                if isinstance(view, View) and view.elements and out.elements:
                    first, last = view.span()
                    self._hazards.append((out.slot, view.slot, first - high, last - low, out, view, view in in_place))

    def check_overlap(self, slots: Sequence[Any]) -> None:
        for out_slot, slot, low, high, out, view, in_place in self._hazards:
            distance = slots[out_slot] - slots[slot]
            if low < distance < high and not (in_place and distance == 0):  # noqa: SIM102
                if share_memory(view, slots[slot], out, slots[out_slot]):
                    raise ArgumentError(
                        f"{out.name} overlaps {view.name}. An output must have its own memory, unless it is the very"
                        " same view as an [m, n] operand."
                    )

    def run(self, slots: list[Any], stream: int) -> None:
        """The thread's context must be on the plan's device."""
        try:
            blocks = self._thread.blocks
        except AttributeError:
            blocks = self._thread.blocks = [ArgumentBlock(*step, slots) for step in self._steps]
        for block in blocks:
            block.launch(slots, stream)
