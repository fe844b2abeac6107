"""Each operation's check passes a right result, and fails one from which a block of the sum has been dropped."""

import ml_dtypes
import numpy
import pytest

from codegen.checks.inputs import Inputs
from codegen.ops import OPERATIONS
from runtime.dtypes import ALL_DTYPES

from ..support.helpers import design


def rounded(x, dtype):
    name = ALL_DTYPES[dtype].array_name
    return x.astype(getattr(ml_dtypes, name, name)).astype(float)


class OnTheCpu:
    def __init__(self):
        self._random = numpy.random.default_rng(0)

    def normal(self, array):
        return rounded(self._random.normal(size=array.shape) * array.scale, array.dtype)

    def weight(self, array, form):
        return self.normal(array._replace(dtype=form.a.dtype))

    def given(self, values, array):
        return values.astype(float) if array.dtype == "int8" else values

    def poisoned(self, array):
        return numpy.full(array.shape, numpy.nan)

    def values(self, array):
        return array


def without(x, dropped):
    """With zeros in the first columns."""
    return x * (numpy.arange(x.shape[-1]) >= dropped)


def product(dropped, a, b):
    return [without(a, dropped) @ b]


def windows(x):
    """Each pixel's neighbours, in an image or a volume: [pixel, channel, tap]."""
    axes = tuple(range(1, x.ndim - 1))
    padded = numpy.pad(x, [(0, 0), *[(1, 1)] * len(axes), (0, 0)])
    return numpy.lib.stride_tricks.sliding_window_view(padded, (3,) * len(axes), axes).reshape(
        -1, x.shape[-1], 3 ** len(axes)
    )


def convolution(dropped, x, w):
    """The block is some channels of the middle tap."""
    taps = w.reshape(len(w), -1, w.shape[-1]).copy()
    taps[:, taps.shape[1] // 2, :dropped] = 0
    return [numpy.einsum("pct,ktc->pk", windows(x), taps).reshape(*x.shape[:-1], -1)]


def transposed(dropped, x, w):
    return convolution(dropped, x, numpy.flip(w, tuple(range(1, w.ndim - 1))).swapaxes(0, -1))


def filter_gradient(dropped, x, dy):
    sums = numpy.einsum("pct,kp->ktc", windows(x), without(dy.reshape(-1, dy.shape[-1]).T, dropped))
    return [sums.reshape(len(sums), *(3,) * (x.ndim - 2), -1)]


def weight_gradient(dropped, x, dy, ends):
    groups = zip(numpy.split(x, ends.astype(int))[:-1], numpy.split(dy, ends.astype(int)), strict=False)
    return [numpy.array([without(left.T, dropped) @ right for left, right in groups])]


def grouped(dropped, x, w, ends):
    return routed(dropped, x, w, numpy.searchsorted(ends, numpy.arange(len(x)), "right"))


def routed(dropped, x, w, experts):
    rows = [row @ w[e] if e < len(w) else 0 * row @ w[0] for row, e in zip(without(x, dropped), experts, strict=True)]
    return [numpy.array(rows)]


def attention(dropped, q, k, v):
    """Its weights are rounded, as a kernel's are. fp16's rounding would be smaller."""
    scores = (q @ k.mT)[..., dropped:] / q.shape[-1] ** 0.5
    peak = scores.max(-1, keepdims=True)
    weights = numpy.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    return [rounded(weights, "bf16") @ v[..., dropped:, :] / total, (peak + numpy.log(total))[..., 0]]


def attention_backward(dropped, dout, q, k, v, out, lse):
    """It drops that many keys of dq's sums, and as many queries of the others'."""
    scale = q.shape[-1] ** -0.5
    weights = numpy.exp(q @ k.mT * scale - lse[..., None])
    slopes = rounded(weights * (dout @ v.mT - (dout * out).sum(-1, keepdims=True)), "bf16") * scale
    return [without(x, dropped) @ y for x, y in ((slopes, k), (slopes.mT, q), (rounded(weights, "bf16").mT, dout))]


LONG, EXPERTS = {"m": 32, "n": 32, "batch": 1}, {"tokens": 40, "experts": 3, "k": 8192, "n": 32}
IMAGE = {"batch": 1, "height": 5, "width": 5, "channels": 2048, "filters": 32, "size": 3, "stride": 1, "groups": 1}
KEYS = {"batch": 1, "heads": 2, "group": 1, "queries": 2, "keys": 32_768}
# A kernel, a shape, what it computes, and the size of its block.
CASES = {
    "bf16": ({}, LONG | {"k": 65_536}, product, 64),
    "fp32": ({"dtype": "fp32"}, LONG | {"k": 65_536}, product, 32),
    "tf32": ({"dtype": "fp32", "precision": "tf32"}, LONG | {"k": 65_536}, product, 32),
    "e4m3": ({"dtype": "e4m3"}, LONG | {"k": 65_536}, product, 128),
    "fast e4m3": ({"dtype": "e4m3", "precision": "fast"}, LONG | {"k": 8192}, product, 128),
    "int8": ({"dtype": "int8"}, LONG | {"k": 65_536}, product, 128),
    "int4": ({"dtype": {"a": "bf16", "b": "int4"}}, LONG | {"k": 16_384}, product, 32),
    "conv2d": ({"op": "conv2d"}, IMAGE, convolution, 64),
    "conv_transpose2d": ({"op": "conv_transpose2d"}, IMAGE, transposed, 64),
    "conv2d_filter_grad": (
        {"op": "conv2d_filter_grad"},
        IMAGE | {"height": 1, "width": 16_384, "channels": 8},
        filter_gradient,
        64,
    ),
    "conv3d": ({"op": "conv3d"}, IMAGE | {"depth": 2, "channels": 512}, convolution, 64),
    "conv_transpose3d": ({"op": "conv_transpose3d"}, IMAGE | {"depth": 2, "channels": 512}, transposed, 64),
    "conv3d_filter_grad": (
        {"op": "conv3d_filter_grad"},
        IMAGE | {"depth": 2, "height": 2, "width": 1024, "channels": 8},
        filter_gradient,
        64,
    ),
    "grouped_weight_grad": ({"op": "grouped_weight_grad"}, EXPERTS | {"tokens": 40_000, "k": 32}, weight_gradient, 64),
    "grouped_gemm": ({"op": "grouped_gemm"}, EXPERTS, grouped, 64),
    "moe_gemm": ({"op": "moe_gemm"}, EXPERTS, routed, 64),
    "attention": ({"op": "attention", "head_dim": 128}, KEYS, attention, 64),
    "attention_backward": (
        {"op": "attention_backward", "head_dim": 64},
        KEYS | {"heads": 1, "queries": 1024, "keys": 1024},
        attention_backward,
        16,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_dropped_block_shows_in_every_output(case):
    keys, shape, compute, block = CASES[case]
    kernel = design(**keys).kernel
    operation = OPERATIONS[kernel.op]
    values = Inputs(operation.with_every_output(operation.call(kernel.spec, shape)), OnTheCpu()).values()
    dtypes = [array.dtype for array in values.call.outputs.values()]
    right, wrong = ([*map(rounded, compute(dropped, *values.arrays), dtypes)] for dropped in (0, block))

    def ratio(outputs):
        return operation.compare(values._replace(outputs=outputs))[0].ratio

    assert ratio(right) <= 1
    for index in range(len(right)):
        assert ratio([*right[:index], wrong[index], *right[index + 1 :]]) > 1.5


def test_a_convolution_is_checked_with_its_own_filter_and_padding():
    operation, shape = OPERATIONS["conv2d"], IMAGE | {"channels": 8, "size": [1, 3], "padding": [2, 0]}
    values = Inputs(operation.call(design(op="conv2d").kernel.spec, shape), OnTheCpu()).values()
    x, w = values.arrays
    windows = numpy.lib.stride_tricks.sliding_window_view(numpy.pad(x, ((0, 0), (2, 2), (0, 0), (0, 0))), 3, 2)
    right = rounded(numpy.einsum("nhwcs,ksc->nhwk", windows, w[:, 0]), "bf16")
    assert values.outputs[0].shape == right.shape == (1, 9, 3, 32)
    assert operation.compare(values._replace(outputs=[right]))[0].ratio <= 1
    assert operation.compare(values._replace(outputs=[numpy.roll(right, 1, 1)]))[0].ratio > 1


def test_every_operation_has_such_a_case():
    assert {keys.get("op", "gemm") for keys, *_ in CASES.values()} == OPERATIONS.keys()
