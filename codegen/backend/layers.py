"""The ATen operators that we can take, each as a call whose result has its channels last."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cutlass_codegen.runtime.torch import Wrapped

from .kernels import LeftError

aten = torch.ops.aten
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
_LAYOUTS = {3: "nlc", 4: "nhwc", 5: "ndhwc"}


class Layer(NamedTuple):
    arrays: tuple[Any, ...]  # nodes
    run: Callable[..., Any]  # takes a library, the tensors of those, and an epilogue's keywords
    rows: Callable[..., list[Any]]  # the result's other axes, from the first two of those tensors
    channels: int  # the axis of the operator's own result
    bias: Any = None
    batched: bool = False  # a reduction into [n] would keep the first axis
    may_repack: bool = False  # the peer copies or pads its arrays too
    grouped: bool = False  # rows that belong to no group come out as zeros, whatever the epilogue


def layer_of(node: Any) -> Layer | None:
    if node.target in PRODUCTS:
        bias, a, b = (None, *node.args)[-3:]
        if any(x != 1 for x in node.kwargs.values()):
            raise LeftError("it has an alpha or a beta")
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"

        def run(kernels: Wrapped, a: Any, b: Any, **keywords: Any) -> Any:
            return kernels.gemm(a, b, precision=_precision(a, tf32), **keywords)

        return Layer(
            (a, b),
            run,
            lambda a, _: [*a.shape[:-1]],
            node.meta["val"].ndim - 1,
            bias,
            batched=node.target is aten.bmm.default,
        )
    if node.target is aten._grouped_mm.default:
        return _grouped(node)
    return _convolution(node) if node.target is aten.convolution.default else None


def _grouped(node: Any) -> Layer:
    given: list[Any] = [*node.args, *node.kwargs.values(), None]
    x, w, ends, *others = given
    if x.meta["val"].ndim != 2 or any(y is not None for y in others):
        raise LeftError("it is neither rows in groups, by a matrix for each, nor the gradient of those matrices")
    if w.meta["val"].ndim == 3:
        return Layer((x, w, ends), Wrapped.grouped_gemm, lambda x, _: [x.shape[0]], 1, grouped=True)

    def run(kernels: Wrapped, turned: Any, ends: Any, dy: Any, **keywords: Any) -> Any:
        return kernels.grouped_weight_grad(turned.T, dy, ends, **keywords)

    return Layer((x, ends, w), run, lambda turned, ends: [ends.shape[0], turned.shape[0]], 2, batched=True)


def _precision(x: Any, tf32: bool) -> str | None:
    return "tf32" if tf32 and x.dtype == torch.float32 else None


def _channels_last(x: Any) -> Any:
    return x.movedim(1, -1).contiguous()


def _each(values: Any, rank: int) -> list[int]:
    return [*values] * (rank - 2 if len(values) == 1 else 1)


def _geometry(rank: int, stride: Any, padding: Any, dilation: Any, extra: Any, groups: Any) -> dict[str, Any]:
    if any(isinstance(x, torch.fx.Node) for x in (*stride, *padding, *dilation, *extra, groups)):
        raise LeftError("its stride, padding, dilation or groups change from call to call")
    if rank == 5 and groups > 1:
        raise LeftError("a volume in groups is slow")
    each = {"stride": stride, "padding": padding, "dilation": dilation}
    each = {key: x[0] if len(x) == 1 else x for key, x in each.items()}
    return each | {"groups": groups, "layout": _LAYOUTS[rank]}


def _convolution(node: Any) -> Layer:
    x, w, bias, stride, padding, dilation, transposed, extra, groups = node.args
    rank, tf32 = node.meta["val"].ndim, torch.backends.cudnn.conv.fp32_precision == "tf32"
    if transposed and rank == 3:
        raise LeftError("there is no conv_transpose1d")
    options = _geometry(rank, stride, padding, dilation, extra, groups)
    options |= {"output_padding": extra} if transposed else {}

    def run(kernels: Wrapped, x: Any, w: Any, **keywords: Any) -> Any:
        convolve = getattr(kernels, f"conv{'_transpose' * transposed}{rank - 2}d")
        return convolve(_channels_last(x), _channels_last(w), precision=_precision(x, tf32), **options, **keywords)

    def rows(x: Any, w: Any) -> list[Any]:
        axes = zip(x.shape[2:], w.shape[2:], *(_each(y, rank) for y in (stride, padding, dilation, extra)), strict=True)
        sizes = (
            (size - 1) * step - 2 * margin + (taps - 1) * gap + 1 + more
            if transposed
            else (size + 2 * margin - (taps - 1) * gap - 1) // step + 1
            for size, taps, step, margin, gap, more in axes
        )
        return [x.shape[0], *sizes]

    return Layer((x, w), run, rows, 1, bias, may_repack=True)


def convolution_gradients(node: Any, kernels: Wrapped) -> Callable[..., tuple[Any, ...]]:
    """For `convolution_backward`: a function of its three tensors."""
    dy, _, w, _, stride, padding, dilation, transposed, extra, groups, wanted = node.args
    rank = dy.meta["val"].ndim
    options = _geometry(rank, stride, padding, dilation, extra, groups)
    if transposed or rank == 3 or groups > 1 or dy.meta["val"].dtype not in FLOATS[:2]:
        raise LeftError("only the gradients of a plain convolution of images or volumes, in 16 bits, are quicker")
    if wanted[1] and w.meta["val"].shape[1] % 8:
        raise LeftError("a filter's gradient is slower if the image's channels are not a multiple of 8")

    def run(dy: Any, x: Any, w: Any) -> tuple[Any, ...]:
        size, dy, found = w.shape[2:], _channels_last(dy), [None] * 3
        if wanted[0]:
            axes = zip(x.shape[2:], size, *(_each(y, rank) for y in (stride, padding, dilation)), strict=True)
            unread = [(extent + 2 * margin - (taps - 1) * gap - 1) % step for extent, taps, step, margin, gap in axes]
            spread = getattr(kernels, f"conv_transpose{rank - 2}d")
            found[0] = spread(dy, _channels_last(w), output_padding=[*map(int, unread)], **options).movedim(-1, 1)
        if wanted[1]:
            of_filter = getattr(kernels, f"conv{rank - 2}d_filter_grad")
            found[1] = of_filter(_channels_last(x), dy, [*map(int, size)], **options).movedim(-1, 1)
        if wanted[2]:
            found[2] = dy.sum([*range(rank - 1)])
        return tuple(found)

    return run
