"""The path of every call: read the arrays, find or make a plan, allocate, launch."""

import functools
import threading
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ..core import driver
from ..core.errors import ArgumentError, ArgumentTypeError, RepackError, RepackWarning, log
from ..frameworks import BY_TYPE, framework_of, layout_of, read
from ..frameworks.base import stream_handle
from ..ops import Operation
from .launch import HostScalar
from .options import is_whole
from .plan import Plan, Planner, Report
from .store import KernelStore
from .views import Layout, View

MAX_PLANS = 1024


class Dispatcher:
    def __init__(self, store: KernelStore, repack: str) -> None:
        self._store, self._repack = store, repack
        self._plans: dict[Hashable, Plan] = {}
        self._eviction = threading.Lock()

    def call(
        self,
        op: Operation,
        options: tuple[Any, ...],
        values: tuple[Any, ...],
        operands: Mapping[str, Any] | None,
        named: dict[str, Any],
        out: Any,
        stream: Any,
        sms: int | None,
        describe: bool = False,
    ) -> Any:
        """`options` start with the name of the kernel, if the caller chose one. All but a plan's miss is hot."""
        names = op.ARRAYS
        if operands is not None:
            named = _merge(operands, named)
        if named:
            names += tuple(named)
            values += tuple(named.values())
        inputs = len(names)
        if out is not None:
            if type(out) in (tuple, list) and len(out) == len(op.OUTPUTS) > 1:
                names += op.OUTPUTS
                values += tuple(out)
            else:
                names += ("out",)
                values += (out,)

        first = values[0]
        kind = type(first)
        framework = BY_TYPE.get(kind) or framework_of(first)
        stream = framework.current_stream(first) if stream is None else stream_handle(stream)
        slots: list[Any] = []
        signatures = framework.read_alike(values, kind, slots)
        if signatures is None:
            slots[:], signatures = zip(*map(functools.partial(read, framework, stream), values, names), strict=True)

        key: tuple[Any, ...] = (op, options, names, inputs, sms, framework, signatures)
        try:
            plan = self._plans.get(key)
        except TypeError:
            odd = next((x for x in (*options, sms) if not isinstance(x, Hashable)), options[1:])
            raise ArgumentTypeError(f"options must be strings, numbers, tuples or dtypes, not {odd!r}.") from None
        if plan is None or describe:
            layouts = [layout_of(signature, framework) for signature in signatures]
            planner = self._planner(op, names, layouts, inputs, sms, options[0], describe)
            report, in_place = op.plan(planner, names[len(op.ARRAYS) : inputs], *options)
            if describe:
                return report
            plan = self._remember(op, key, planner, len(names) - inputs, report, in_place)

        on_device = driver.current_device() == plan.device  # before allocating, because it also notices a fork
        if out is not None:
            plan.check_overlap(slots)
        for view in plan.allocated:
            result, address = framework.empty(first, view, stream)
            slots.append(address)
            out = result if out is None else (out, result)
        if plan.scratch_bytes:
            _held_until_return, address = framework.scratch(plan.device, plan.scratch_bytes, stream)
            slots.append(address)
        if on_device:
            plan.run(slots, stream)
        else:
            with driver.on_device(plan.device):
                plan.run(slots, stream)
        if framework.waits:
            driver.wait(plan.device, stream)
        return out

    def _planner(
        self,
        op: Operation,
        names: Sequence[str],
        layouts: Sequence[Layout | None],
        inputs: int,
        sms: Any,
        name: str | None,
        describe: bool,
    ) -> Planner:
        arguments = [_argument(op, *argument, slot) for slot, argument in enumerate(zip(names, layouts, strict=True))]
        first = layouts[0]
        if first is None:
            raise ArgumentTypeError(f"{names[0]} must be an array, not a number.")
        for other, layout in zip(names, layouts, strict=True):
            if layout and layout.device != first.device:
                raise ArgumentError(f"{other} is on device {layout.device}, and {names[0]} on device {first.device}.")
        for output, layout in zip(names[inputs:], layouts[inputs:], strict=True):
            if layout is None:
                raise ArgumentTypeError(f"{output} must be an array, not a number.")
            if layout.readonly:
                raise ArgumentError(f"{output} is read-only.")
        if sms is not None and not is_whole(sms, 1):
            raise ArgumentError(f"sms must be a positive integer, not {sms!r}.")
        target = driver.device(first.device)
        return Planner(
            target,
            min(int(sms or target.sms), target.sms),
            arguments[:inputs],
            [view for view in arguments[inputs:] if isinstance(view, View)],
            offer=lambda request: self._store.offer(request, target, name),
            max_clusters=lambda kernel: self._store.max_clusters(kernel, target, may_load=not describe),
            avoid_repacks=self._repack != "allow",
        )

    def _remember(
        self, op: Operation, key: Hashable, planner: Planner, given: int, report: Report, in_place: Sequence[View]
    ) -> Plan:
        if report.repacks:
            message = (
                f"kernel '{report.kernel}' needs a copy of {' and '.join(report.repacks)}, whose layout or alignment it"
                f" cannot take. {op.REPACK_ADVICE}"
            )
            log.info("%s", message)
            if self._repack == "error":
                raise RepackError(message)
            if self._repack == "warn":
                warnings.warn(message, RepackWarning, stacklevel=4)
        functions = {launch.kernel: self._store.function(launch.kernel, planner.device) for launch in planner.launches}
        plan = Plan(planner, given, functions, in_place)
        with self._eviction:  # the oldest goes first, which costs a hit nothing
            if len(self._plans) >= MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = plan
        return plan


def _merge(operands: Mapping[str, Any], named: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(operands, Mapping):
        raise ArgumentTypeError(f"operands must map names to values, and is a {type(operands).__name__}.")
    if twice := operands.keys() & {*named, "out"}:
        raise ArgumentTypeError(f"'{min(twice)}' is given both in operands= and as a keyword.")
    return {**operands, **named}


def _argument(op: Operation, name: str, layout: Layout | None, slot: int) -> View | HostScalar:
    if layout is None:
        return HostScalar(slot)
    if layout.dtype not in op.DTYPES:
        raise ArgumentTypeError(f"{name} has dtype {layout.dtype}, and must be one of {', '.join(op.DTYPES)}.")
    view = View(name, slot, 0, layout.shape, layout.strides, layout.dtype, layout.misalignment)
    if view.misalignment % view.size:
        raise ArgumentError(
            f"{name} starts in the middle of an element: its address must be a multiple of {view.size}."
        )
    return view
