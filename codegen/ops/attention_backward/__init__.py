"""The gradients of attention."""

from ...operation import Operation
from .. import attention
from . import calls, design, explain, reference, workloads

OPERATION = Operation(
    name=design.OP,
    config=design.Config,
    shapes=attention.OPERATION.shapes,
    design=design.design,
    advice=design.advice,
    fault=attention.OPERATION.fault,
    helpers=lambda spec: [*attention.OPERATION.helpers(spec), "query_totals"],
    candidates=design.candidates,
    tunings=design.tunings,
    call=calls.call,
    awkward_cases=calls.awkward_cases,
    compare=reference.compare,
    explain=explain.explain,
    describe=explain.describe,
    benchmarks=workloads.BENCHMARKS,
)
