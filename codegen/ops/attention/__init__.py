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
    helpers=lambda spec: ["repack", *("pack_mask", "mark_keys", "list_blocks") * ("mask" in spec)],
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
