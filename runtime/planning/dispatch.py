"""The path of every call: read the arrays, find or make a plan, allocate, launch.

A plan comes from one of four places, and is the same whichever it comes from:

1. A model makes its calls in the same order again and again. So the plan that followed the last call's the time before
   is tried first, by a test that is quicker than reading the arrays.
2. A shape that has been seen lately finds its plan in a dictionary.
3. A new shape runs the traces of its kind of call, which takes some microseconds.
4. If none of those serves it, the operation's own steps are traced, which takes some milliseconds.
"""

import collections
import contextlib
import threading
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ..core import driver
from ..core.errors import ArgumentError, ArgumentTypeError, RepackWarning, log
from ..core.launch import launch
from ..frameworks import BY_TYPE, framework_of, layouts_of, read_each
from ..frameworks.base import Framework, Recogniser, TracedError, stream_handle
from ..integers import is_whole
from ..tracing import Sizes, Traces
from .ahead import Background, Warming
from .call import Call
from .operation import Operation
from .plan import Plan, Report, call_of, make_plan, make_report, packer_of, run_steps
from .planner import Planner
from .store import KernelStore, runnable
from .views import Layout, share_memory

MAX_PLANS = 1024
MAX_KINDS = 1024  # of call: those of one kind differ only in their sizes and strides
# A recogniser costs as much as it saves on about eight calls. It is made again, ever more rarely, while it misses,
# as it does when inference_mode follows a warm-up.
_RECOGNISE_AFTER = frozenset(2**power for power in range(3, 32))
_COLLECTIONS = (dict, tuple, list)
_LONE = ("out",)

T = TypeVar("T")


class Asked(NamedTuple):
    """A call, less what its arrays say. On the path of every call it is a plain tuple, which is quicker to make."""

    op: Operation
    name: str | None
    options: Any
    keywords: tuple[str, ...]
    sms: int | None
    outputs: tuple[str, ...]  # those that the caller has given

    def names(self) -> tuple[str, ...]:
        """Of its arguments."""
        return (*self.op.arrays, *self.keywords, *self.outputs)


Key = tuple[
    Any, Framework, tuple[Hashable, ...], Sizes
]  # all that a plan depends on: what was asked, and what was read


class _Known:
    """A plan, and which call came after one that it served the last time."""

    __slots__ = ("guessed", "key", "next", "plan", "recognise")

    def __init__(self, key: Any, plan: Any) -> None:
        self.key, self.plan = key, plan
        self.recognise: Recogniser | None = None
        self.guessed = 0  # how often it was the right guess, and the arrays still had to be read
        self.next: dict[Hashable, _Known] = {}  # at most one, by what was asked


class Dispatcher:
    def __init__(self, store: KernelStore, repack: str, background: bool = False) -> None:
        self._store, self._repack = store, repack
        self._plans = collections.OrderedDict[Hashable, _Known]()
        self._traces = collections.OrderedDict[Hashable, tuple[int, Traces]]()  # with the device that they are for
        self._eviction = threading.Lock()
        self._last = _Known(None, None)  # threads may overwrite it, which only spoils a guess
        self._review = Background(store, self._forget).review if background else None
        self._forgotten = 0  # how often
        self.warmings: dict[int, Warming] = {}  # by thread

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
        keywords: tuple[str, ...] = ()
        if named:
            keywords = tuple(named)
            values += tuple(named.values())
        outs: tuple[Any, ...] = ()
        outputs: tuple[str, ...] = ()
        if out is not None:
            outputs, outs = given_outputs(op, out) if isinstance(out, _COLLECTIONS) else (_LONE, (out,))
            values += outs
        if sms is not None:
            sms = _checked_sms(sms)
        if stream is not None:
            stream = stream_handle(stream)

        asked = op, name, options, keywords, sms, outputs
        try:
            known = self._last.next.get(asked)
        except TypeError:
            odd = next((x for x in options if not isinstance(x, Hashable)), options)
            raise ArgumentTypeError(f"options must be strings, numbers, tuples or dtypes, not {odd!r}.") from None
        if describe:
            return self._describe(Asked._make(asked), values, stream)
        if self.warmings and not op.prepares_weights and (warming := self.warmings.get(threading.get_ident())):
            return self._warm(warming, Asked._make(asked), values, stream)
        if not (known and known.recognise and (slots := known.recognise(values))):
            try:
                known, slots = self._find(asked, values, stream, known)
            except TracedError as traced:
                return traced.stage(self._plan_for, Asked._make(asked), values, stream)
        self._last, framework = known, known.key[1]

        device, steps, results, scratch_bytes, hazards, _, pack = known.plan
        on_device = driver.current_device() == device  # before allocating, because it also notices a fork
        if stream is None:
            stream = framework.current_stream(device)
        for out_slot, slot, low, high, may_be_same, fault in hazards:
            if low < (distance := slots[out_slot] - slots[slot]) < high and not (may_be_same and distance == 0):
                _check_apart(known.key, slots, out_slot, slot, fault)
        made = outs
        for shape, strides, dtype in results:
            result, address = framework.empty(values[0], device, shape, strides, dtype, stream)
            slots.append(address)
            made += (result,)
        out = pack(made) if pack else made[0]
        if scratch_bytes:
            _held_until_return, address = framework.scratch(device, scratch_bytes, stream)
            slots.append(address)
        if (profiled := framework.profiled(name or op.name)) is None and on_device:
            launch(steps, slots, stream)
        else:
            with driver.on_device(device), profiled or contextlib.nullcontext():
                launch(steps, slots, stream)
        for given in outs:
            (BY_TYPE.get(type(given)) or framework_of(given)).note_written((given,))
        if framework.waits or op.check_results:
            driver.wait(device, stream)
            if op.check_results:
                op.check_results(options, out)
        return out

    def _find(
        self, asked: Any, values: tuple[Any, ...], stream: int | None, guess: _Known | None
    ) -> tuple[_Known, list[Any]]:
        """Also gives the call's slots."""
        framework = BY_TYPE.get(type(values[0])) or framework_of(values[0])
        slots, sizes, types = framework.read_all(values) or read_each(values, Asked._make(asked).names(), stream)
        digest = hash(key := (asked, framework, types, sizes))  # once, where a dictionary would do so at each step
        forgotten, known = self._forgotten, self._plans.get(digest)
        if known is None or known.key != key:
            known = _Known(key, self._plan(key, values, stream))
            if oldest := self._remember(self._plans, MAX_PLANS, digest, known):
                oldest.next = {}  # or it would keep all that came after it alive
        elif known is guess:
            known.guessed += 1
            if known.guessed in _RECOGNISE_AFTER:
                known.recognise = framework.recogniser(values)
        self._last.next = {asked: known}
        if forgotten != self._forgotten:  # meanwhile, so this plan's stand-in may be out of date
            self._forget(count=False)
            known.recognise = None
        return known, slots

    def _plan(self, key: Key, values: tuple[Any, ...], stream: int | None) -> Plan:
        kind = key[:-1], *map(len, key[-1])
        device, traces = self._traces.get(kind) or (None, None)
        # Tensor maps are encoded in the device's context.
        plan: Plan | None = traces.run(key[-1]) if traces and driver.current_device() == device else None
        if plan is None:
            plan = self._trace(kind, key, values, stream)
        return self._announced(plan)

    def _plan_for(self, asked: Asked, layouts: Sequence[Layout | None], device: int) -> Plan:
        """For a framework that keeps the plan itself."""
        with driver.on_device(device):
            started = self._start(asked, layouts, device, may_load=True)
            return self._announced(make_plan(asked.op, *started, self._repack != "error"))

    def _announced(self, plan: Plan) -> Plan:
        if plan.repacking:
            log.info("%s", plan.repacking)
            if self._repack == "warn":
                warnings.warn(plan.repacking, RepackWarning, stacklevel=6)
        return plan

    def _trace(self, kind: Hashable, key: Key, values: tuple[Any, ...], stream: int | None) -> Plan:
        asked, framework, types, sizes = Asked._make(key[0]), *key[1:]
        device = _checked_layouts(asked, values, stream)[0]
        if not (found := self._traces.get(kind)):
            self._remember(self._traces, MAX_KINDS, kind, found := (device, Traces()))

        def plan(sizes: Sizes) -> Plan:
            started = self._start(asked, layouts_of(framework, sizes, types), device, may_load=True)
            started[1].review = self._review
            return make_plan(asked.op, *started, self._repack != "error")

        with driver.on_device(device):
            return found[1].run(sizes) or found[1].add(plan, sizes)

    def _describe(self, asked: Asked, values: tuple[Any, ...], stream: int | None) -> Report:
        device, layouts = _checked_layouts(asked, values, stream)
        return make_report(asked.op, *self._start(asked, layouts, device, may_load=False))

    def _warm(self, warming: Warming, asked: Asked, values: tuple[Any, ...], stream: int | None) -> Any:
        """Notes the call's kernels. Its new results are zeros, and those that the caller gave are left as they are."""
        device, layouts = _checked_layouts(asked, values, stream)
        (call, planner), framework = self._start(asked, layouts, device, may_load=False), framework_of(values[0])
        planner.review, made = warming.review, [*values[len(values) - len(asked.outputs) :]]
        run_steps(asked.op, call, planner)
        warming.kernels |= {(x.kernel, planner.device) for x in planner.launches}
        stream = framework.current_stream(device) if stream is None else stream
        for view in call.outputs[len(made) :]:
            result, address = framework.empty(values[0], device, view.shape, view.strides, view.dtype, stream)
            driver.clear(device, address, view.elements * view.size, stream)
            made.append(result)
        if framework.waits:
            driver.wait(device, stream)
        return pack(made) if (pack := packer_of(call)) else made[0]

    def _forget(self, count: bool = True) -> None:
        """Drops every plan, since some may have a stand-in for a kernel that is ready now."""
        with self._eviction:
            self._forgotten += count
            for known in (*self._plans.values(), self._last):
                known.next, known.recognise = {}, None
            self._plans.clear()
            self._traces.clear()

    def _start(
        self, asked: Asked, layouts: Sequence[Layout | None], index: int, may_load: bool
    ) -> tuple[Call[Any], Planner]:
        (op, name, options, keywords, sms, _), device = asked, driver.device(index)
        named = runnable(self._store.named(name), device) if name else []
        call = call_of(op, options, asked.names(), layouts, len(op.arrays) + len(keywords), name, named)
        sms = min(sms or device.sms, device.sms)
        return call, Planner(self._store, device, sms, name, self._repack != "allow", may_load)

    def _remember(self, cache: collections.OrderedDict[Hashable, T], most: int, key: Hashable, value: T) -> T | None:
        """Returns what had to go, which is the oldest. That costs a hit nothing."""
        with self._eviction:
            cache[key] = value
            return cache.popitem(last=False)[1] if len(cache) > most else None


def merged(operands: Mapping[str, Any], named: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(operands, Mapping):
        raise ArgumentTypeError(f"operands must map names to values, and is a {type(operands).__name__}.")
    if twice := operands.keys() & {*named, "out"}:
        raise ArgumentTypeError(f"'{min(twice)}' is given both in operands= and as a keyword.")
    return {**operands, **named}


def given_outputs(op: Operation, out: Any) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """The names and the arrays in `out=`: a dict, an earlier call's result, or all of an operation's outputs."""
    if isinstance(out, dict) or hasattr(out, "_fields"):
        pairs = out.items() if isinstance(out, dict) else zip(out._fields, out, strict=True)
        given = {name: array for name, array in pairs if array is not None}
        if not all(isinstance(name, str) for name in given):
            raise ArgumentTypeError(f"out must map the names of outputs to arrays, and has the keys {[*given]}.")
        return tuple(given), tuple(given.values())
    return (op.outputs, tuple(out)) if len(out) == len(op.outputs) > 1 else (_LONE, (out,))


def _checked_sms(sms: Any) -> int:
    if not is_whole(sms, 1):
        raise ArgumentError(f"sms must be a positive integer, not {sms!r}.")
    return int(sms)


def _checked_layouts(asked: Asked, values: tuple[Any, ...], stream: int | None) -> tuple[int, list[Layout | None]]:
    """With the first array's device. This makes the checks that `read_all` leaves to a call that has no plan."""
    _, sizes, types = read_each(values, asked.names(), stream)
    layouts = layouts_of(framework_of(values[0]), sizes, types)
    if layouts[0] is None:
        raise ArgumentTypeError(f"{asked.names()[0]} must be an array, not a number.")
    return layouts[0].device, layouts


def _check_apart(key: Key, slots: Sequence[Any], out_slot: int, slot: int, fault: str) -> None:
    """For two arrays whose ranges of addresses meet. Their elements may still be interleaved."""
    _, framework, types, sizes = key
    layouts = layouts_of(framework, sizes, types)
    out, other = layouts[out_slot], layouts[slot]
    if out and other and share_memory(other, slots[slot], out, slots[out_slot]):
        raise ArgumentError(
            f"{fault}. An output must have its own memory, unless it is the very same view as an [m, n] operand."
        )
