"""The gradient of a convolution's filter."""

import functools

from ...operation import Operation
from ...product import catalog, drawing
from ...product.design import advice, tunings
from .. import conv2d
from . import calls, config, workloads

OPERATION = Operation(
    name="conv2d_filter_grad",
    config=config.Config,
    shapes=conv2d.OPERATION.shapes,
    design=config.design,
    advice=advice,
    fault=lambda spec, shape: conv2d.OPERATION.fault(spec | {"depthwise": False}, shape),
    helpers=conv2d.OPERATION.helpers,
    candidates=functools.partial(catalog.candidates, config.Config, config.design, config.POOL),
    tunings=tunings,
    call=calls.call,
    awkward_cases=calls.awkward_cases,
    compare=calls.compare,
    explain=config.explain,
    describe=drawing.describe,
    benchmarks=workloads.BENCHMARKS,
)
