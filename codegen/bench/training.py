"""The `training` suite: a forward and a backward pass through `wrap`, beside the same under `torch.compile`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from cutlass_codegen.runtime.torch import linear_cross_entropy, wrap

from .. import jit
from ..backend import compile_graph
from ..errors import CheckError
from . import timing
from .report import Result

SUITE = "training"
_HIDDEN, _WIDE, _HEADS, _KV_HEADS, _HEAD_DIM, _VOCABULARY = 4096, 14336, 32, 8, 128, 128256
_QKV = _HEADS * _HEAD_DIM, _KV_HEADS * _HEAD_DIM, _KV_HEADS * _HEAD_DIM
_TOLERANCE = 0.03  # relative, over a whole gradient. Both sides are in bf16.

_NORM = f"r = rsqrt(ss[m] / {_HIDDEN} + 1e-5)"
_ROPE = f"{_NORM}; x = acc * r; where(n < {sum(_QKV[:2])}, x * c[m, n % 128] + rotate_half(x, 128) * s[m, n % 128], x)"
_RESIDUAL = "h = acc + residual[m, n]; carried[m, n] = h; ss[m] = sum(h * h); h * gamma[n]"

Forward = Callable[..., Any]


def measure(back_to_back: bool = False) -> Iterator[Result]:
    kernels = wrap(jit())
    arrays = _leaf(8192, _HIDDEN), _leaf(_VOCABULARY, _HIDDEN, scale=1 / 64)
    inputs = *arrays, torch.randint(_VOCABULARY, (8192,), device="cuda")
    yield _race("the loss of 8192x128256x4096", functools.partial(linear_cross_entropy, kernels), _loss, inputs)
    compiled = torch.compile(lambda *arrays: _layer(*arrays), backend=compile_graph, fullgraph=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for how, ours in (("fused by hand", functools.partial(_fused, kernels)), ("under our backend", compiled)):
            yield _race(f"a Llama-3-8B layer of 4096 tokens, {how}", ours, _layer, _layer_inputs(4096))


def _leaf(*shape: int, scale: float = 1.0) -> Any:
    return (torch.randn(shape, device="cuda") * scale).bfloat16().requires_grad_()


def _loss(x: Any, w: Any, target: Any) -> Any:
    return functional.cross_entropy(functional.linear(x, w).float(), target)


def _layer_inputs(tokens: int) -> list[Any]:
    shapes = (sum(_QKV), _HIDDEN), (_HIDDEN, _HIDDEN), (2 * _WIDE, _HIDDEN), (_HIDDEN, _WIDE)
    angles = torch.rand(tokens, _HEAD_DIM // 2, device="cuda").repeat(1, 2) * 7
    weights = (_leaf(*shape, scale=shape[1] ** -0.5) for shape in shapes)
    return [
        _leaf(tokens, _HIDDEN),
        *weights,
        _leaf(_HIDDEN),
        _leaf(_HIDDEN),
        angles.cos().bfloat16(),
        angles.sin().bfloat16(),
    ]


def _heads(qkv: Any) -> list[Any]:
    return [x.unflatten(-1, (-1, _HEAD_DIM))[None] for x in qkv.split(_QKV, -1)]


def _layer(x: Any, qkv: Any, out: Any, gate_up: Any, down: Any, first: Any, second: Any, cos: Any, sin: Any) -> Any:
    def turned(y: Any) -> Any:
        low, high = y.chunk(2, -1)
        return y * cos + torch.cat([-high, low], -1) * sin

    q, k, v = (y.transpose(1, 2) for y in _heads(functional.rms_norm(x, [_HIDDEN], first, 1e-5) @ qkv.T))
    attended = functional.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True, enable_gqa=True)
    x = x + attended.transpose(1, 2).flatten(2).squeeze(0) @ out.T
    gate, up = (functional.rms_norm(x, [_HIDDEN], second, 1e-5) @ gate_up.T).chunk(2, -1)
    return x + (functional.silu(gate) * up) @ down.T


def _fused(kernels: Any, x: Any, *weights: Any) -> Any:
    """The first norm would be in the last layer's epilogue, and here has a product with K = 0."""
    (qkv, out, gate_up, down, first, second, cos, sin), empty = weights, x.new_empty(len(x), 0)
    start = "y = acc + x[m, n]; ss[m] = sum(y * y); y * gamma[n]"
    normed = kernels.gemm(empty, x.new_empty(_HIDDEN, 0).T, epilogue=start, x=x, gamma=first)
    heads = _heads(kernels.gemm(normed.out, qkv.T, epilogue=_ROPE, ss=normed.ss, c=cos, s=sin))
    attended = kernels.attention(*heads, layout="bshd", causal=True).flatten(2).squeeze(0)
    normed = kernels.gemm(attended, out.T, epilogue=_RESIDUAL, residual=x, gamma=second)
    hidden = kernels.gemm(normed.out, gate_up.T, epilogue=f"{_NORM}; silu(gate * r) * (up * r)", ss=normed.ss)
    return kernels.gemm(hidden, down.T, epilogue="acc + residual[m, n]", residual=normed.carried)


def _race(label: str, ours: Forward, theirs: Forward, inputs: Sequence[Any]) -> Result:
    leaves = [x for x in inputs if x.requires_grad]
    with torch.no_grad():
        arriving = torch.randn_like(ours(*inputs))

    def step(forward: Forward, _: int) -> Any:
        return torch.autograd.grad(forward(*inputs), leaves, arriving)

    calls = [functools.partial(step, x) for x in (ours, torch.compile(theirs, fullgraph=True, dynamic=False))]
    for got, expected in zip(*(call(0) for call in calls), strict=True):
        if not (error := (got - expected).float().norm() / expected.float().norm()) < _TOLERANCE:
            raise CheckError(f"{label}: a gradient is off by {error:.3f}. It was not timed.")
    memory = "{:,} MB beside the gradients, against {:,}".format(*map(_extra_megabytes, calls))
    us, peer_us = timing.microseconds(calls, sets=1, rough_us=1e4, rounds=6, back_to_back=True)
    return Result(SUITE, label, memory, us, "torch.compile", peer_us, unit="ms")


def _extra_megabytes(call: timing.Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    _held = call(0)
    return int(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) // 10**6
