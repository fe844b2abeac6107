"""The path of every call: read the arrays, find or make a plan, allocate, launch.

A plan comes from one of three places, and is the same whichever it comes from:

1. A shape that has been seen lately finds its plan in a dictionary.
2. A new shape runs the traces of its kind of call, which takes some microseconds.
3. If none of those serves it, the operation's own steps are traced, which takes some milliseconds.
"""

import collections
import threading
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ..core import driver
from ..core.errors import ArgumentError, ArgumentTypeError, RepackWarning, log
from ..core.launch import launch
from ..frameworks import BY_TYPE, framework_of, layouts_of, read_each
from ..frameworks.base import Framework, stream_handle
from ..integers import is_whole
from ..tracing import Sizes, Traces
from .call import Call
from .operation import Operation
from .plan import Plan, Report, call_of, make_plan, make_report
from .planner import Planner
from .store import KernelStore, runnable
from .views import share_memory

MAX_PLANS = 1024
MAX_KINDS = 1024

T = TypeVar("T")


class Kind(NamedTuple):
    """All that a plan depends on but the sizes and strides."""

    op: Operation
    name: str | None
    options: Any
    keywords: tuple[str, ...]
    sms: int | None
    framework: Framework
    types: tuple[Hashable, ...]  # of each argument, as `Framework.read` gives it


class Dispatcher:
    def __init__(self, store: KernelStore, repack: str) -> None:
        self._store, self._repack = store, repack
        self._plans = collections.OrderedDict[Hashable, Plan]()
        self._traces = collections.OrderedDict[Hashable, tuple[int, Traces]]()  # with the device that they are for
        self._eviction = threading.Lock()

    def call(
        self,
        op: Operation,
        name: str | None,
        options: Any,
        values: tuple[Any, ...],
        operands: Mapping[str, Any] | None,
        named: dict[str, Any],
        out: Any,
        stream: Any,
        sms: int | None,
        describe: bool = False,
    ) -> Any:
        """This runs on every call, so it only looks the plan up, allocates and launches.

        The options are part of the plan's key, where 2 equals 2.0. So the method has already checked their types.
        """
        if operands is not None:
            named = merged(operands, named)
        keywords = tuple(named) if named else ()
        if named:
            values += tuple(named.values())
        outs: tuple[Any, ...] = ()
        if out is not None:
            outs = tuple(out) if type(out) in (tuple, list) and len(out) == len(op.outputs) > 1 else (out,)
            values += outs
        if sms is not None:
            sms = _checked_sms(sms)
        if stream is not None:
            stream = stream_handle(stream)

        first = values[0]
        framework = BY_TYPE.get(type(first)) or framework_of(first)
        slots, sizes, types = framework.read_all(values) or read_each(values, _names(op, keywords, len(values)), stream)
        key = (op, name, options, keywords, sms, framework, types, sizes)
        try:
            plan = self._plans.get(key)
        except TypeError:
            odd = next((x for x in options if not isinstance(x, Hashable)), options)
            raise ArgumentTypeError(f"options must be strings, numbers, tuples or dtypes, not {odd!r}.") from None
        if describe:
            return self._describe(Kind._make(key[:-1]), sizes, values, stream)
        if plan is None:
            plan = self._plan(key, values, stream)

        device, steps, results, scratch_bytes, hazards, _ = plan
        on_device = driver.current_device() == device  # before allocating, because it also notices a fork
        if stream is None:
            stream = framework.current_stream(device)
        for out_slot, slot, low, high, may_be_same in hazards:
            distance = slots[out_slot] - slots[slot]
            if low < distance < high and not (may_be_same and distance == 0):
                _check_apart(Kind._make(key[:-1]), sizes, slots, out_slot, slot)
        for shape, strides, dtype in results:
            result, address = framework.empty(first, device, shape, strides, dtype, stream)
            slots.append(address)
            out = result if out is None else (out, result)
        if scratch_bytes:
            _held_until_return, address = framework.scratch(device, scratch_bytes, stream)
            slots.append(address)
        if on_device:
            launch(steps, slots, stream)
        else:
            with driver.on_device(device):
                launch(steps, slots, stream)
        for given in outs:
            BY_TYPE[type(given)].note_written((given,))
        if framework.waits or op.check_results:
            driver.wait(device, stream)
            if op.check_results:
                op.check_results(options, out)
        return out

    def _plan(self, key: tuple[Any, ...], values: tuple[Any, ...], stream: int | None) -> Plan:
        sizes = key[-1]
        ranked = key[:-1], *map(len, sizes)
        device, traces = self._traces.get(ranked) or (None, None)
        # Tensor maps are encoded in the device's context.
        plan: Plan | None = traces.run(sizes) if traces and driver.current_device() == device else None
        if plan is None:
            plan = self._trace(ranked, sizes, values, stream)
        if plan.repacking:
            log.info("%s", plan.repacking)
            if self._repack == "warn":
                warnings.warn(plan.repacking, RepackWarning, stacklevel=4)
        return self._remember(self._plans, MAX_PLANS, key, plan)

    def _trace(self, ranked: tuple[Any, ...], sizes: Sizes, values: tuple[Any, ...], stream: int | None) -> Plan:
        kind = Kind._make(ranked[0])
        device = _device_of(kind, values, stream)
        _, traces = self._traces.get(ranked) or self._remember(self._traces, MAX_KINDS, ranked, (device, Traces()))

        def plan(sizes: Sizes) -> Plan:
            return make_plan(kind.op, *self._start(kind, sizes, device, may_load=True), self._repack != "error")

        with driver.on_device(device):
            return traces.run(sizes) or traces.add(plan, sizes)

    def _describe(self, kind: Kind, sizes: Sizes, values: tuple[Any, ...], stream: int | None) -> Report:
        return make_report(kind.op, *self._start(kind, sizes, _device_of(kind, values, stream), may_load=False))

    def _start(self, kind: Kind, sizes: Sizes, index: int, may_load: bool) -> tuple[Call[Any], Planner]:
        op, name, options, keywords, sms, framework, types = kind
        device = driver.device(index)
        named = runnable(self._store.named(name), device) if name else []
        names, layouts = _names(op, keywords, len(types)), layouts_of(framework, sizes, types)
        call = call_of(op, options, names, layouts, len(op.arrays) + len(keywords), name, named)
        sms = min(sms or device.sms, device.sms)
        return call, Planner(self._store, device, sms, name, self._repack != "allow", may_load)

    def _remember(self, cache: collections.OrderedDict[Hashable, T], most: int, key: Hashable, value: T) -> T:
        with self._eviction:  # the oldest goes first, which costs a hit nothing
            if len(cache) >= most:
                cache.popitem(last=False)
            cache[key] = value
        return value


def merged(operands: Mapping[str, Any], named: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(operands, Mapping):
        raise ArgumentTypeError(f"operands must map names to values, and is a {type(operands).__name__}.")
    if twice := operands.keys() & {*named, "out"}:
        raise ArgumentTypeError(f"'{min(twice)}' is given both in operands= and as a keyword.")
    return {**operands, **named}


def _checked_sms(sms: Any) -> int:
    if not is_whole(sms, 1):
        raise ArgumentError(f"sms must be a positive integer, not {sms!r}.")
    return int(sms)


def _names(op: Operation, keywords: tuple[str, ...], count: int) -> tuple[str, ...]:
    """Of a call's `count` arguments."""
    outputs = count - len(op.arrays) - len(keywords)
    return (*op.arrays, *keywords, *(op.outputs if outputs > 1 else ("out",) * outputs))


def _device_of(kind: Kind, values: tuple[Any, ...], stream: int | None) -> int:
    """The first array's. This also makes the checks that `read_all` leaves to a call that has no plan."""
    names = _names(kind.op, kind.keywords, len(values))
    _, sizes, types = read_each(values, names, stream)
    if (first := layouts_of(kind.framework, sizes, types)[0]) is None:
        raise ArgumentTypeError(f"{names[0]} must be an array, not a number.")
    return first.device


def _check_apart(kind: Kind, sizes: Sizes, slots: Sequence[Any], out_slot: int, slot: int) -> None:
    """For two arrays whose ranges of addresses meet. Their elements may still be interleaved."""
    layouts = layouts_of(kind.framework, sizes, kind.types)
    out, other = layouts[out_slot], layouts[slot]
    if out and other and share_memory(other, slots[slot], out, slots[out_slot]):
        names = _names(kind.op, kind.keywords, len(layouts))
        raise ArgumentError(
            f"{names[out_slot]} overlaps {names[slot]}. An output must have its own memory, unless it is the very"
            " same view as an [m, n] operand."
        )
