"""A product that sends each token through its own experts, on a grouped kernel. `Library.moe` uses it too."""

import dataclasses
import functools
from typing import ClassVar

from ...product import catalog
from .. import grouped_gemm
from ..grouped_gemm import config as grouped
from ..grouped_gemm.calls import awkward_cases
from . import calls, workloads


class Config(grouped.Config):
    """A product that sends each token through its own experts."""

    OP: ClassVar = "moe_gemm"
    PREFIX: ClassVar = "m"


OPERATION = dataclasses.replace(
    grouped_gemm.OPERATION,
    name="moe_gemm",
    also_serves=("moe",),
    config=Config,
    helpers=lambda spec: [*grouped_gemm.OPERATION.helpers(spec), "combine"],
    candidates=functools.partial(catalog.candidates, Config, grouped.design, grouped.POOL),
    peer=lambda inputs: None,
    call=calls.call,
    awkward_cases=functools.partial(awkward_cases, calls.call),
    compare=calls.compare,
    benchmarks=workloads.BENCHMARKS,
)
