"""A transposed convolution of volumes."""

import dataclasses
import functools

from ...bench.workloads import Benchmarks
from .. import conv3d, conv_transpose2d

OPERATION = dataclasses.replace(
    conv_transpose2d.OPERATION,
    name="conv_transpose3d",
    config=conv3d.OPERATION.config,
    shapes=conv3d.OPERATION.shapes,
    design=functools.partial(conv3d.config.design, conv_transpose2d.OPERATION.design),
    awkward_cases=functools.partial(conv3d.calls.awkward_cases, conv_transpose2d.OPERATION.call),
    benchmarks=Benchmarks(None, (), "backward"),
)
