"""Its config keys, which a transposed one shares."""

from collections.abc import Callable
from typing import ClassVar

from ...errors import RuleError
from ...render import Design
from ..conv2d import config as images
from ..conv2d.config import VolumeShapes


class Config(images.Config):
    """A convolution of volumes with a fused epilogue. The tile's M counts voxels, and its N filters."""

    SWEEPABLE: ClassVar = tuple(key for key in images.Config.SWEEPABLE if key != "depthwise")

    shapes: tuple[VolumeShapes, ...] = ()
    """The problems that `codegen verify` runs."""


def design(of_images: Callable[[images.Config, str], Design], config: images.Config, family: str) -> Design:
    for key in (key for key in ("depthwise", "patch") if getattr(config, key)):
        raise RuleError(key, f"only a convolution of images has {key} kernels. A plain one serves any groups.")
    return of_images(config, family)
