"""The gradient of `conv3d`'s filter."""

import dataclasses
import functools
from typing import ClassVar

from ...bench.workloads import Benchmarks
from ...product import catalog
from .. import conv2d_filter_grad, conv3d
from ..conv2d.config import VolumeShapes
from ..conv2d_filter_grad import config as images


class Config(images.Config):
    """The gradient of a filter of volumes. The tile's M counts filters, its N their elements, and its K voxels."""

    PREFIX: ClassVar = "dfilter3d"

    shapes: tuple[VolumeShapes, ...] = ()
    """The convolutions whose gradients `codegen verify` runs."""


OPERATION = dataclasses.replace(
    conv2d_filter_grad.OPERATION,
    name="conv3d_filter_grad",
    config=Config,
    shapes=VolumeShapes,
    candidates=functools.partial(catalog.candidates, Config, images.design, images.POOL),
    awkward_cases=functools.partial(conv3d.calls.awkward_cases, conv2d_filter_grad.OPERATION.call),
    benchmarks=Benchmarks(None, (), "backward"),
)
