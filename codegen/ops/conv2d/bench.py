"""A convolution's peer in `codegen bench`. Importing this imports torch."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cutlass_codegen.runtime.library import Library

from ...bench.contest import Contest, Peers
from ...bench.programs import PROGRAMS, ProgramContest
from ...bench.workloads import Growing
from ...checks.calls import Call
from ...errors import UsageError
from ...product.calls import plain_spec
from ..conv2d_filter_grad import calls as filter_gradient
from ..conv_transpose2d import calls as transposed
from .calls import call
from .workloads import ConvWorkload, ProgramWorkload


class ConvContest(Contest):
    """Our filter is packed beforehand, as a model's would be."""

    epilogue: str | None = "relu(acc + bias[n])"

    def __init__(self, library: Library, workload: ConvWorkload) -> None:
        w = workload
        if w.channels % w.groups or w.filters % w.groups:
            raise UsageError(f"{w.label}: the groups must divide the channels and the filters.")
        plain = call(plain_spec(w.dtype, self.epilogue), vars(w))
        flops = 2 * math.prod(plain.outputs["out"].shape) * math.prod(plain.arrays["w"].shape[1:])
        volume = len(plain.arrays["x"].shape) == 5
        super().__init__("conv3d" if volume else "conv2d", plain, flops)
        self._packed = library.pack_filter(self.inputs.arrays[1], layout="odhwi" if volume else "ohwi")
        self.runs = [self._convolve]

    def peers(self) -> Peers:
        arrays, options = [x.permute(0, 3, 1, 2) for x in self.inputs.arrays], self.inputs.call.options
        geometry = [options["stride"]] * 2, options["padding"], [1, 1], options["groups"]

        def cudnn() -> Any:
            with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                return torch.cudnn_convolution_relu(*arrays, self.inputs.operands["bias"], *geometry)

        return {"cudnn": cudnn}

    def _convolve(self, convolve: Callable[..., Any]) -> Any:
        inputs = self.inputs
        keywords = inputs.call.options | inputs.operands
        return convolve(inputs.arrays[0], self._packed, epilogue=self.epilogue, out=inputs.outputs[0], **keywords)


class PlainContest(ConvContest):
    """The peer is cuDNN, or cuBLAS where the convolution is only a product and that is quicker."""

    epilogue, rivals = None, 2

    def peers(self) -> Peers:
        (x, w), options = self.inputs.arrays, self.inputs.call.options

        def cudnn() -> Any:  # conv2d would take torch's own kernel for some depthwise convolutions
            arrays, axes = (x.movedim(-1, 1), w.movedim(-1, 1)), x.ndim - 2
            geometry = options["padding"], [options["stride"]] * axes, [1] * axes, options["groups"]
            return torch.cudnn_convolution(*arrays, *geometry, benchmark=True, deterministic=False, allow_tf32=False)

        peers: Peers = {"cudnn": cudnn}
        if {*w.shape[1:-1], options["stride"], options["groups"]} == {1} and not any(options["padding"]):
            peers["cublas"] = functools.partial(torch.mm, x.flatten(0, -2), w.flatten(1).T)
        return peers


class GradientContest(Contest):
    """The peer is asked for the same one of the two gradients."""

    def __init__(self, method: str, planned: Call, workload: ConvWorkload) -> None:
        self._forward = forward = call(plain_spec(workload.dtype), vars(workload))
        flops = 2 * math.prod(forward.outputs["out"].shape) * math.prod(forward.arrays["w"].shape[1:])
        super().__init__(method, planned, flops)

    def cudnn(self, dy: Any, x: Any, w: Any, wanted: list[bool]) -> Peers:
        arrays, options = [y.permute(0, 3, 1, 2) for y in (dy, x, w)], self._forward.options
        geometry = [options["stride"]] * 2, options["padding"], [1, 1], False, [0, 0], options["groups"]

        def run() -> Any:
            with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                return torch.ops.aten.convolution_backward(*arrays, None, *geometry, wanted)

        return {"cudnn": run}


class FilterGradientContest(GradientContest):
    def __init__(self, workload: ConvWorkload) -> None:
        super().__init__(
            "conv2d_filter_grad", filter_gradient.call(plain_spec(workload.dtype), vars(workload)), workload
        )

    def peers(self) -> Peers:
        x, dy = self.inputs.arrays
        return self.cudnn(dy, x, self.inputs.outputs[0], [False, True, False])


class ImageGradientContest(GradientContest):
    def __init__(self, workload: ConvWorkload) -> None:
        w, out = workload, call(plain_spec(workload.dtype), vars(workload)).outputs["out"].shape
        shape = vars(w) | {"height": out[1], "width": out[2], "channels": w.filters, "filters": w.channels}
        super().__init__("conv_transpose2d", transposed.call(plain_spec(w.dtype), shape), w)

    def peers(self) -> Peers:
        dy, w = self.inputs.arrays
        return self.cudnn(dy, self.inputs.outputs[0], w, [True, False, False])


class ConvProgramContest(ProgramContest):
    def __init__(self, library: Library, workload: ProgramWorkload) -> None:
        w, planned = workload, call(PROGRAMS[workload.program].spec(workload.dtype), vars(workload))
        flops = 2 * math.prod(planned.outputs["out"].shape) * math.prod(planned.arrays["w"].shape[1:])
        super().__init__("conv2d", planned, flops, w.program)
        self._library, self._options = library, planned.options

    def product(self) -> tuple[Callable[..., Any], list[Any]]:
        return _channels_last, [*self.inputs.arrays, *(self._options[key] for key in ("stride", "padding", "groups"))]

    def plain(self) -> Callable[[], Any]:
        return functools.partial(self._library.conv2d, *self.inputs.arrays, out=self.inputs.outputs[0], **self._options)


def _channels_last(x: Any, w: Any, stride: int, padding: int, groups: int) -> Any:
    x, w = x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2)
    return torch.nn.functional.conv2d(x, w, None, stride, padding, 1, groups).permute(0, 2, 3, 1)


def growing() -> Iterator[Growing]:
    shapes = (4 * 64 * 64, 64), (4 * 64 * 64, 64), (64, 3, 3, 64)
    x, out, w = (torch.randn(shape, dtype=torch.float16, device="cuda") for shape in shapes)

    def convolve(library: Library, size: int) -> Callable[[], Any]:
        height, width = 16 + size // 48, 16 + size % 48
        image, result = (array[: 4 * height * width].view(4, height, width, 64) for array in (x, out))
        return functools.partial(library.conv2d, image, w, padding=1, out=result)

    yield Growing("height and width of 4 images", range(48 * 48), convolve)
