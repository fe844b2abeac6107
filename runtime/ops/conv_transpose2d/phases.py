"""Runs a transposed convolution as a plain one for each phase: the output's pixels that lie a stride apart.

Only every few taps reach a phase, so nothing is multiplied by the zeros that would lie between the pixels of `x`.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...integers import ceil_div, maximum, minimum
from ...planning.arguments import HostScalar
from ...planning.planner import Outcome, Planner
from ...planning.views import View
from ...tracing import fixed
from ..conv2d import bind as forward_bind
from ..conv2d import choose as forward
from ..conv2d.infer import Axis, Checked
from ..conv2d.turned import Turned
from ..pack_filter import Packing


class Phase(NamedTuple):
    """Along one axis."""

    pixels: range  # of the output. Only its start and its step count.
    taps: range  # backwards
    first: int  # of the pixels of `x` that it reads
    axis: Axis  # of its plain convolution over those


class Chosen(NamedTuple):
    whole: Checked
    parts: list[tuple[forward.Chosen, View]]  # each with the view of `w` that its filters are copied from


def choose(planner: Planner, checked: Checked) -> Chosen | None:
    x, w = (view.broadcast(view.shape) for view in (checked.x, checked.w))
    checked, parts = dataclasses.replace(checked, x=x, w=w), []
    for phases in itertools.product(*map(_phases, checked.axes, x.shape[1:-1])):
        part, filters = _part(checked, phases)
        if chosen := forward.choose(planner, part):
            parts.append((chosen, filters))
    return Chosen(checked, parts) if parts else None


def bind(planner: Planner, chosen: Chosen) -> Outcome:
    """No layout would save the copies of the filters, or those from and to a phase's pixels, so they are no repacks."""
    whole, outcomes = chosen.whole, []
    for part, filters in chosen.parts:
        if forward.is_turned(part.selection.kernel):
            outcomes.append(forward_bind.bind(planner, part))
            continue
        packing = Packing.like(part.checked.w)
        flat = planner.scratch(filters.name, (packing.filter_elements,), (1,), filters.dtype)
        padded, w = packing.filters(flat, padded=True), packing.filters(flat)
        by_groups = (*filters.shape[:2], *padded.shape[1:]), (filters.shape[1] * padded.strides[0], *padded.strides)
        forward_bind.copy_filters(planner, filters, padded.reshaped(*by_groups))
        checked = dataclasses.replace(part.checked, w=w.broadcast(w.shape), flat=part.checked.flat and flat)
        outcomes.append(forward_bind.bind(planner, part._replace(checked=checked)))
    strided = any(axis.stride > 1 for axis in whole.axes)
    planner.repacks[:] = [x for x in planner.repacks if x == whole.x.name or not (strided or x == whole.w.name)]
    return outcomes[0]._replace(estimated_us=sum(x.estimated_us for x in outcomes))


def _phases(axis: Axis, size: int) -> list[Phase]:
    """`size` is that of `x`."""
    stride, dilation, count = fixed(axis.stride), fixed(axis.dilation), fixed(axis.taps)
    step, phases = stride // math.gcd(stride, dilation), []
    for start in range(fixed(minimum(stride, axis.size))):
        reached, out = fixed(axis.padding) + start, ceil_div(axis.size - start, stride)
        last = next((x for x in reversed(range(count)[-step:]) if (x * dilation - reached) % stride == 0), -1)
        taps, low = range(last, -1, -step), (reached - last * dilation) // stride
        own = Axis(0, len(taps), 1, step * dilation // stride, 0, 0)
        first, high = maximum(low, 0), low + out + own.span - 1
        length = minimum(high, size) - first
        if not taps or length <= 0:
            taps, own = range(0), Axis(out, 1, 1, 1, 0, 0)
        else:
            own = own._replace(size=length, padding=first - low, padding_after=high - first - length)
        phases.append(Phase(range(start, start + 1, stride), taps, first, own))
    return phases


def _part(whole: Checked, phases: Sequence[Phase]) -> tuple[Checked, View]:
    def of_pixels(view: View | HostScalar) -> View | HostScalar:
        if isinstance(view, HostScalar):
            return view
        view = view.broadcast(whole.outputs.shape)
        for axis, phase in enumerate(phases, 1):
            view = _every(view, axis, phase.pixels, phase.axis.out)
        return view

    x, w, groups, axes = whole.x, whole.w, whole.groups, tuple(phase.axis for phase in phases)
    if all(phase.taps for phase in phases):
        for axis, phase in enumerate(phases, 1):
            x, w = x.narrowed(axis, phase.first, phase.axis.size), _every(w, axis, phase.taps, len(phase.taps))
    else:  # it is only the epilogue
        axes, groups, nowhere = tuple(Axis(y.out, 1, 1, 1, 0, 0) for y in axes), 1, (0,) * len(x.shape)
        x, w = (
            x.reshaped((x.shape[0], *(y.out for y in axes), 0), nowhere),
            w.reshaped((0, *(1,) * len(axes), 0), nowhere),
        )
    inputs, outputs = w.shape[0] // groups, whole.outputs.shape[-1]
    turned = (groups, outputs // groups, *w.shape[1:-1], inputs)
    filters = w.reshaped(turned, (inputs * w.strides[0], w.strides[-1], *w.strides[1:-1], w.strides[0]))
    packing = Packing.like(w._replace(shape=(outputs, *turned[2:])))
    w = packing.filters(flat := View.scratch(w.name, (packing.filter_elements,), (1,), w.dtype))

    views = {name: view for name, x in whole.outputs.views.items() if isinstance(view := of_pixels(x), View)}
    operands = whole.operands | {name: of_pixels(whole.operands[name]) for name, _ in whole.formula.plain_arrays}
    outs = whole.outputs._replace(shape=next(iter(views.values())).shape, views=views)
    packed = flat if inputs > 1 else None  # which for one channel would have to hold a depthwise kernel's copy too
    in_place = Turned.of(filters.at(0)) if groups == 1 and outputs else None
    part = Checked(x, w, packed, outs, axes, groups, whole.formula, operands, whole.types, None, whole.op, in_place)
    return part, filters


def _every(view: View, axis: int, places: range, count: int) -> View:
    strides = [x * places.step if index == axis else x for index, x in enumerate(view.strides)]
    view = view.narrowed(axis, places.start, count)
    return view.reshaped(view.shape, strides).broadcast(view.shape)
