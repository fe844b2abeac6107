"""Each operation's gradients, at a layer's size, are as near to float64 as torch's own in bf16."""

import functools

import pytest

import codegen

torch = pytest.importorskip("torch")

from runtime.torch import linear_cross_entropy, wrap  # noqa: E402

from .compare import gradients  # noqa: E402

pytestmark = pytest.mark.gpu
functional = torch.nn.functional
ENDS = [0, 700, 700, 1500, 4096]


def convolved(x, w, stride):
    convolve = functional.conv2d if x.ndim == 4 else functional.conv3d
    return convolve(x.movedim(-1, 1), w.movedim(-1, 1), stride=stride, padding=1).movedim(1, -1)


def gated(x, w):
    gate, up = (x @ w.T).chunk(2, -1)
    return functional.silu(gate) * up


def targets(x, w):
    return torch.arange(len(x), device=x.device) * 37 % len(w)


# The shapes of the arguments, our function, and torch's.
CASES = {
    "gelu": (
        {"x": (2048, 1024), "w": (3072, 1024), "bias": (3072,)},
        lambda kernels, x, w, bias: kernels.gemm(x, w.T, epilogue="gelu(acc + bias[n])", bias=bias),
        lambda x, w, bias: functional.gelu(functional.linear(x, w, bias)),
    ),
    "swiglu": (
        {"x": (2048, 1024), "w": (4096, 1024)},
        lambda kernels, x, w: kernels.gemm(x, w.T, epilogue="silu(gate) * up"),
        gated,
    ),
    "conv2d": (
        {"x": (16, 56, 56, 64), "w": (128, 3, 3, 64)},
        lambda kernels, x, w: kernels.conv2d(x, w, stride=2, padding=1),
        functools.partial(convolved, stride=2),
    ),
    "conv3d": (
        {"x": (2, 8, 32, 32, 64), "w": (64, 3, 3, 3, 64)},
        lambda kernels, x, w: kernels.conv3d(x, w, padding=1),
        functools.partial(convolved, stride=1),
    ),
    "attention": (
        {"q": (2, 16, 2048, 128), "k": (2, 4, 2048, 128), "v": (2, 4, 2048, 128)},
        lambda kernels, q, k, v: kernels.attention(q, k, v, causal=True),
        lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
    ),
    "experts": (
        {"x": (4096, 512), "w": (4, 1024, 512)},
        lambda kernels, x, w: kernels.grouped_gemm(x, w.mT, torch.tensor(ENDS[1:], dtype=torch.int32, device=x.device)),
        lambda x, w: torch.cat([x[ENDS[e] : ENDS[e + 1]] @ w[e].T for e in range(4)]),
    ),
    "loss": (
        {"x": (2048, 512), "w": (32000, 512)},
        lambda kernels, x, w: linear_cross_entropy(kernels, x, w, targets(x, w)),
        lambda x, w: functional.cross_entropy(x @ w.T, targets(x, w)),
    ),
}


def errors_over_torchs(case):
    (shapes, ours, theirs), kernels = CASES[case], wrap(codegen.jit())
    inputs = {
        name: (torch.randn(shape, device="cuda") * (0.04 if name == "w" else 1)).bfloat16().requires_grad_()
        for name, shape in shapes.items()
    }
    got = gradients(lambda **arrays: [ours(kernels, **arrays)], inputs)
    own, exact = (gradients(lambda **arrays: [theirs(**arrays)], inputs, dtype) for dtype in (None, torch.float64))
    return {name: float((got[name] - x).norm() / (own[name] - x).norm()) for name, x in exact.items()}


@pytest.mark.parametrize("case", CASES)
def test_each_gradient_has_at_most_twice_torchs_error(case):
    ratios = errors_over_torchs(case)
    assert ratios.keys() == CASES[case][0].keys()
    assert all(x <= 2 for x in ratios.values()), ratios
