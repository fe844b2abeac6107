"""What an attention kernel's numbers come to, and how it divides a problem."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.ops.attention.choose import tiling_of
from cutlass_codegen.runtime.ops.attention.cost import best_strategy
from cutlass_codegen.runtime.ops.attention.infer import window_of
from cutlass_codegen.runtime.ops.attention.schedule import Problem, divide
from cutlass_codegen.runtime.ops.attention.spec import spec_of

from ...checks.calls import shape_text
from ...product.drawing import threads_text
from ...render import Design
from ...targets.product import times


def explain(design: Design, shape: dict[str, int] | None, device: Device) -> dict[str, Any]:
    geometry, budget = design.context["geometry"], design.context["budget"]
    spec, schedule = spec_of(design.kernel), None
    if shape:
        problem = Problem(
            *(shape["batch"], shape["heads"], shape["group"], shape["queries"], shape["keys"]),
            columns=spec.head_dim + spec.head_dim_v,
            window=window_of(spec.causal, None),
            ragged=False,
            page=0,
            kv_size=geometry.kv_size,
            masked=spec.mask,
        )
        tiling = tiling_of(design.kernel)
        strategy = best_strategy(problem.bucket(), tiling, device, device.sms)
        division = divide(problem, tiling.tile, device.places(device.sms, tiling.resident), strategy)
        schedule = {"shape": shape, "sms": device.sms, "kind": str(division), "estimated_us": round(strategy.us, 1)}
        schedule |= division._asdict()
    return {
        "mma": geometry.MMA,
        "instructions": geometry.instructions(),
        "budget": dataclasses.asdict(budget) | {"shared_limit": geometry.shared_limit},
        "schedule": schedule,
    }


def describe(kernel: dict[str, Any]) -> Iterator[str]:
    spec, budget, schedule = kernel["spec"], kernel["budget"], kernel["schedule"]
    sizes = f"head size {spec['head_dim']}, and {spec['head_dim_v']} for V"
    parts = f", {budget['keys']} at a time" * (budget["keys"] < spec["tile"][1])
    sizes += f", on K and V of {spec.get('kv_dtype')}" * ("kv_dtype" in spec) + ", with a mask" * ("mask" in spec)
    yield f"{kernel['name']}: {spec['dtype']} attention, {sizes}; the score is {spec['score']}"
    yield f"  tile       {spec['tile'][0]} queries by {spec['tile'][1]} keys" + parts
    yield f"  warps      {times(spec['warps'])}; {threads_text(budget)}"
    yield "  {:10} {} for the scores, {} for the sums".format(kernel["mma"], *map(times, kernel["instructions"]))
    yield f"  registers  {budget['accumulators']} of a thread's {budget['registers']} hold the products"
    yield (
        f"  shared     {budget['shared_bytes']:,} of {budget['shared_limit']:,} bytes: {budget['stages']} x"
        f" {budget['stage_bytes']:,} of K and V, and {budget['query_stages']} of Q"
    )
    if schedule:
        cut = schedule["tiles"] - schedule["whole_tiles"]
        yield f"  {shape_text(schedule['shape'])} on {schedule['sms']} SMs: about {schedule['estimated_us']} µs"
        yield f"  tiles      {schedule['tiles']}, of queries by heads {schedule['tile_queries']}x{schedule['pack']}"
        if cut:
            yield f"  cut        the last {cut}, into {schedule['splits']} parts of up to {schedule['chunk']} blocks"
