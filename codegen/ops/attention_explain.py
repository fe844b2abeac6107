"""What an attention kernel's numbers come to, and how it divides a problem."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from runtime.driver import Device
from runtime.ops.attention import spec_of
from runtime.ops.attention_arguments import window_of
from runtime.ops.attention_schedule import Problem, divide

from ..hopper import SHARED_BYTES, times
from ..hopper_attention import Budget
from ..render import Design
from .check import shape_text


def explain(design: Design, shape: dict[str, int] | None, device: Device) -> dict[str, Any]:
    budget: Budget = design.context["budget"]
    spec, schedule = spec_of(design.kernel), None
    if shape:
        sizes = (shape[key] for key in ("batch", "heads", "group", "queries", "keys"))
        problem = Problem._make((*sizes, spec.head_dim + spec.head_dim_v, window_of(spec.causal, None), False, 0))
        time, division = divide(problem, spec.tile, device, device.sms)
        schedule = {"shape": shape, "sms": device.sms, "kind": division.kind, "estimated_us": round(time, 1)}
        schedule |= division._asdict()
    boxes = {name: getattr(budget, name)._asdict() for name in "qkv"}
    return {
        "instructions": [[64, spec.tile[1], 16], [64, budget.width_v, 16]],
        "budget": dataclasses.asdict(budget) | boxes | {"shared_limit": SHARED_BYTES},
        "schedule": schedule,
    }


def describe(kernel: dict[str, Any]) -> Iterator[str]:
    spec, budget, schedule = kernel["spec"], kernel["budget"], kernel["schedule"]
    sizes = f"head size {spec['head_dim']}, and {spec['head_dim_v']} for V"
    yield f"{kernel['name']}: {spec['dtype']} attention, {sizes}; the score is {spec['score']}"
    yield f"  tile       {spec['tile'][0]} queries by {spec['tile'][1]} keys"
    yield f"  warps      {times(spec['warps'])}; {budget['threads']} threads"
    yield "  wgmma      {} for the scores, {} for the sums".format(*map(times, kernel["instructions"]))
    yield f"  registers  {budget['accumulators']} of a consumer's {budget['consumer_registers']} hold the products"
    yield (
        f"  shared     {budget['shared_bytes']:,} of {budget['shared_limit']:,} bytes: {budget['stages']} stages of"
        f" {budget['stage_bytes']:,}, and {budget['query_stages']} of Q"
    )
    if schedule:
        cut = schedule["tiles"] - schedule["whole_tiles"]
        yield f"  {shape_text(schedule['shape'])} on {schedule['sms']} SMs: about {schedule['estimated_us']} µs"
        yield f"  tiles      {schedule['tiles']}, of queries by heads {schedule['tile_queries']}x{schedule['pack']}"
        if cut:
            yield f"  cut        the last {cut}, into {schedule['splits']} parts of up to {schedule['chunk']} blocks"
