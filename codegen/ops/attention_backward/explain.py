"""What a backward kernel's numbers come to."""

from collections.abc import Iterator
from typing import Any

from cutlass_codegen.runtime.core.archs import facts
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.ops.attention.infer import window_of
from cutlass_codegen.runtime.ops.attention.schedule import Problem
from cutlass_codegen.runtime.ops.attention_backward.choose import estimate_us

from ...checks.calls import shape_text
from ...product.drawing import threads_text
from ...render import Design


def explain(design: Design, shape: dict[str, int] | None, device: Device) -> dict[str, Any]:
    spec, schedule = design.kernel.spec, None
    if shape:
        batch, heads, group, queries, keys = (shape[key] for key in ("batch", "heads", "group", "queries", "keys"))
        columns = spec["head_dim"] + spec["head_dim_v"]
        problem = Problem(batch, heads, group, queries, keys, columns, window_of(spec["causal"], None), False, 0)
        us = estimate_us(design.kernel, problem, device, device.sms)
        schedule = {"shape": shape, "sms": device.sms, "estimated_us": round(us, 1)}
    return {
        "mma": design.context["geometry"].MMA,
        "budget": design.context["budget"]._asdict() | {"shared_limit": facts(design.kernel.arch).shared_bytes},
        "slopes": design.context["slopes"].lines * (spec["score"] != "s"),
        "schedule": schedule,
    }


def describe(kernel: dict[str, Any]) -> Iterator[str]:
    spec, budget, schedule = kernel["spec"], kernel["budget"], kernel["schedule"]
    sizes = f"head size {spec['head_dim']}, and {spec['head_dim_v']} for V"
    yield f"{kernel['name']}: the gradients of {spec['dtype']} attention, {sizes}; the score is {spec['score']}"
    sides = "chained" if spec["chained"] else "K and V together" if spec["together"] else "K and V apart"
    yield f"  tile       {spec['tile'][0]} queries or keys, by {spec['tile'][1]} of the other at a time; {sides}"
    yield f"  {kernel['mma']:10} {threads_text(budget)}"
    yield f"  registers  {budget['accumulators']} of a thread's {budget['registers']} hold the products"
    yield f"  shared     {budget['shared_bytes']:,} of {budget['shared_limit']:,} bytes, with {budget['stages']} stages"
    yield from (f"  {'slopes' * (not index):10} {line}" for index, line in enumerate(kernel["slopes"]))
    if schedule:
        yield f"  {shape_text(schedule['shape'])} on {schedule['sms']} SMs: about {schedule['estimated_us']} µs"
