"""The gradient of a grouped product's weights."""

import functools

from ...operation import Operation
from ...product import catalog, drawing
from ...product.design import advice, tunings
from .. import grouped_gemm
from . import calls, config, workloads

OPERATION = Operation(
    name="grouped_weight_grad",
    config=config.Config,
    shapes=grouped_gemm.OPERATION.shapes,
    design=config.design,
    advice=advice,
    fault=grouped_gemm.OPERATION.fault,
    helpers=grouped_gemm.OPERATION.helpers,
    candidates=functools.partial(catalog.candidates, config.Config, config.design, config.POOL),
    tunings=tunings,
    peer=calls.peer,
    call=calls.call,
    awkward_cases=calls.awkward_cases,
    compare=calls.compare,
    explain=config.explain,
    describe=drawing.describe,
    benchmarks=workloads.BENCHMARKS,
)
