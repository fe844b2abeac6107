"""A convolution with a fused epilogue."""

from ...operation import Operation
from ...product.design import helpers
from . import backward, calls, config, design, explain, reference, workloads

OPERATION = Operation(
    name="conv2d",
    aliases=("conv",),
    also_serves=("conv1d",),
    config=config.Config,
    shapes=config.ConvShapes,
    design=design.design,
    advice=design.advice,
    fault=config.fault,
    helpers=lambda spec: [*helpers(spec), "pad_channels"],
    gradient_kernels=backward.gradient_kernels,
    candidates=design.candidates,
    shortlist=design.shortlist,
    tunings=design.tunings,
    peer=calls.peer,
    call=calls.call,
    awkward_cases=calls.awkward_cases,
    compare=reference.compare,
    explain=explain.explain,
    describe=explain.describe,
    benchmarks=workloads.BENCHMARKS,
)
