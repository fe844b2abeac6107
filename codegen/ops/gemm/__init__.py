"""A matrix product with a fused epilogue."""

from ...operation import Operation
from ...product import catalog, drawing
from ...product.design import advice, helpers, tunings
from ...product.explain import explain
from . import backward, calls, config, reference, workloads

OPERATION = Operation(
    name="gemm",
    config=config.Config,
    shapes=config.Shapes,
    design=config.design,
    advice=advice,
    fault=config.fault,
    helpers=helpers,
    gradient_kernels=backward.products,
    candidates=config.candidates,
    shortlist=catalog.shortlist,
    tunings=tunings,
    peer=calls.peer,
    call=calls.call,
    awkward_cases=calls.awkward_cases,
    compare=reference.compare,
    shape_text=calls.shape_text,
    explain=explain,
    describe=drawing.describe,
    draw=drawing.draw,
    benchmarks=workloads.BENCHMARKS,
)
