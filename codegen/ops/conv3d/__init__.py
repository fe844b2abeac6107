"""A convolution of volumes. Its kernels are those that run one of images as a GEMM, with a third axis."""

import dataclasses
import functools

from .. import conv2d
from ..conv2d.config import VolumeShapes
from . import calls, config, workloads

OPERATION = dataclasses.replace(
    conv2d.OPERATION,
    name="conv3d",
    aliases=(),
    also_serves=(),
    config=config.Config,
    shapes=VolumeShapes,
    design=functools.partial(config.design, conv2d.OPERATION.design),
    awkward_cases=functools.partial(calls.awkward_cases, conv2d.OPERATION.call),
    benchmarks=workloads.BENCHMARKS,
)
