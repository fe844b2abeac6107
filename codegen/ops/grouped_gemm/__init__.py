"""A product whose rows fall into groups, each with its own B. `moe_gemm` has the same kernel."""

import functools

from ...operation import Operation
from ...product import catalog, drawing
from ...product.design import advice, helpers, tunings
from . import backward, calls, config, reference, workloads

OPERATION = Operation(
    name="grouped_gemm",
    config=config.Config,
    shapes=config.GroupedShapes,
    design=config.design,
    advice=advice,
    fault=config.fault,
    helpers=lambda spec: [*helpers(spec), "route"],
    gradient_kernels=backward.gradient_kernels,
    candidates=functools.partial(catalog.candidates, config.Config, config.design, config.POOL),
    tunings=tunings,
    peer=calls.peer,
    call=calls.call,
    awkward_cases=functools.partial(calls.awkward_cases, calls.call),
    compare=reference.compare,
    explain=config.explain,
    describe=drawing.describe,
    benchmarks=workloads.BENCHMARKS,
)
