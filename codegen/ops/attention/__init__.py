"""Fused attention."""

from ...operation import Operation
from . import calls, config, design, explain, reference, workloads

OPERATION = Operation(
    name="attention",
    aliases=("fmha",),
    config=config.Config,
    shapes=config.AttentionShapes,
    design=design.design,
    advice=design.advice,
    fault=config.fault,
    helpers=design.helpers,
    gradient_kernels=design.gradient_kernels,
    candidates=design.candidates,
    tunings=design.tunings,
    peer=calls.peer,
    call=calls.call,
    with_every_output=calls.with_lse,
    awkward_cases=calls.awkward_cases,
    compare=reference.compare,
    explain=explain.explain,
    describe=explain.describe,
    benchmarks=workloads.BENCHMARKS,
)
