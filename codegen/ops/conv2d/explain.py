"""A convolution is explained as the product that it runs as."""

import math
from collections.abc import Iterator
from typing import Any

from cutlass_codegen.runtime.core import manifest
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.helpers.pad_channels import padded
from cutlass_codegen.runtime.ops.conv2d.patch import PIXELS, Patch

from ...product import drawing
from ...product import explain as product
from ...render import Design
from .calls import axes_of, image_in
from .design import DEPTHWISE_THREADS


def explain(design: Design, shape: dict[str, int] | None, device: Device) -> dict[str, Any]:
    if "patch" in design.kernel.spec:
        launch = design.kernel.launch
        return {"schedule": None, "shared_bytes": launch.shared_bytes, "resident": launch.resident}
    if design.kernel.spec["depthwise"]:
        return {"schedule": None}
    if shape:
        axes = axes_of(image_in(shape), shape["size"], shape["stride"])
        pixels, size = shape["batch"] * math.prod(axis.out for axis in axes), design.context["geometry"].format.size
        depth = shape["size"] ** len(axes) * padded(shape["channels"] // shape["groups"], size)
        shape = {"m": pixels, "n": shape["filters"] // shape["groups"], "k": depth, "batch": shape["groups"]}
    return product.explain(design, shape, device)


def describe(kernel: dict[str, Any]) -> Iterator[str]:
    spec = kernel["spec"]
    title = f"{kernel['name']}: {spec['dtype']['a']} to {spec['dtype']['out']}, {spec['epilogue']}"
    if "patch" in spec:
        yield title
        yield f"  patch      {manifest.decode(Patch, spec['patch'], 'patch')}"
        line = f"{PIXELS // 2} pixels of two images" if "images" in spec["patch"] else f"{PIXELS} pixels"
        yield f"  tile       {spec['tile'][0] // PIXELS} lines of {line}, by {spec['tile'][1]} filters"
        yield f"  shared     {kernel['shared_bytes']:,} bytes, with {kernel['resident']} block(s) on an SM"
    elif spec["depthwise"]:
        yield title
        each = f"each warp with {spec['strip'][2]} channels of 16" if "strip" in spec else "each with 8 channels of 4"
        yield f"  depthwise  {DEPTHWISE_THREADS} threads, {each} pixels"
    else:
        yield from drawing.describe(kernel)
