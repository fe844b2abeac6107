"""Scaled values and 4-bit floats, through the JIT."""

import math

import numpy
import pytest

import runtime
from codegen.checks.estimate import product, rounded, worst
from runtime import QuantizedWeight, Scaled
from runtime.dtypes import KNOWN_DTYPES, PEAKS
from runtime.formats import Format

from ..support import float4
from ..support.gpu import GUARD, poisoned, randn

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def needs_fp8(torch):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8")


def dtype_of(torch, name):
    return getattr(torch, KNOWN_DTYPES[name].array_name)


def draw(torch, shape, block, scale_dtype="fp32"):
    """A `Scaled`, and its numbers in float64."""
    sizes = [extent if size < 0 else size for extent, size in zip(shape[-2:], block, strict=True)]
    counts = [-(-extent // max(size, 1)) for extent, size in zip(shape[-2:], sizes, strict=True)]
    values = randn(*shape, dtype="e4m3", scale=8)
    scales = (2 ** (4 * torch.rand(*shape[:-2], *counts, device="cuda") - 7)).to(dtype_of(torch, scale_dtype))
    spread = scales.float().repeat_interleave(sizes[0], -2).repeat_interleave(sizes[1], -1)
    return Scaled(values, scales, block), values.double() * spread[..., : shape[-2], : shape[-1]].double()


def assert_product(got, a, b):
    expected = rounded(product(a, b, Format.of("e4m3", "e4m3")), "bf16")
    assert got.shape == expected.value.shape
    assert worst(got.double(), expected, "bf16").ratio <= 1


@pytest.mark.parametrize(
    ("a_block", "w_block", "scale_dtype"),
    [
        ((1, 128), (128, 128), "fp32"),
        ((128, 256), (256, 512), "e8m0"),
        ((1, -1), (-1, 128), "bf16"),
        ((3, 128), (96, 128), "fp16"),
        ((1, -1), (1, -1), "fp32"),
        ((-1, -1), (100, -1), "e8m0"),
    ],
)
def test_blocks_of_any_size_with_short_last_ones(jit, torch, a_block, w_block, scale_dtype):
    (a, exact_a), (w, exact_w) = (
        draw(torch, (rows, 1200), block, scale_dtype) for rows, block in ((301, a_block), (576, w_block))
    )
    for options in ({}, {"schedule": "split_k", "splits": 3}):
        out, buffer = poisoned(301, 576)
        assert_product(jit.gemm(a, w.T, out=out, **options), exact_a, exact_w.T)
        assert buffer[:GUARD].isnan().all()
        assert buffer[-GUARD:].isnan().all()


def test_scales_are_read_with_their_own_strides(jit, torch):
    (a, exact_a), (w, exact_w) = draw(torch, (17, 1200), (1, 128)), draw(torch, (576, 1200), (128, 128))
    far = torch.full((16 * 2**27 + 30,), math.nan, device="cuda").as_strided((17, 10), (2**27, 3), 1).copy_(a.scales)
    for scales in (a.scales.T.contiguous().T, far):
        given = Scaled(a.values, scales)
        assert jit.plan("gemm", given, w.T).repacks == ()
        assert_product(jit.gemm(given, w.T), exact_a, exact_w.T)
    by_rows = Scaled(w.values.T.contiguous(), w.scales.T)
    assert_product(jit.gemm(a, by_rows), exact_a, exact_w.T)


@pytest.mark.parametrize(("a_batch", "w_batch"), [((2, 3), ()), ((2, 3), (3,)), ((2, 1), (1, 3)), ((), (2,))])
def test_batches_broadcast(jit, torch, a_batch, w_batch):
    a, exact_a = draw(torch, (*a_batch, 17, 1200), (1, 128))
    w, exact_w = draw(torch, (*w_batch, 576, 1200), (128, 128))
    assert_product(jit.gemm(a, w.mT), exact_a, exact_w.mT)


def test_nothing_along_k_gives_zeros(jit, torch):
    (a, _), (w, _) = draw(torch, (17, 0), (1, 128)), draw(torch, (576, 0), (128, 128))
    assert (jit.gemm(a, w.T, out=poisoned(17, 576)[0]) == 0).all()


def test_each_token_brings_its_scales_to_its_experts(jit, torch):
    (x, exact_x), (w, exact_w) = draw(torch, (150, 2, 400), (1, 128)), draw(torch, (5, 200, 400), (128, 128))
    experts = torch.randint(-1, 5, (150, 3), device="cuda")
    got = jit.moe_gemm(x, w.mT, experts)
    assert (got[experts < 0] == 0).all()
    for expert in range(5):
        tokens, picks = (experts == expert).nonzero(as_tuple=True)
        assert_product(got[tokens, picks], exact_x[tokens], exact_w[expert].T)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(
    ("block", "dtype", "scale_dtype"),
    [
        ((1, 128), "e4m3", "fp32"),
        ((128, 128), "e4m3", "e8m0"),
        ((1, -1), "int8", "fp16"),
        ((-1, 1), "e5m2", "bf16"),
        ((-1, -1), "e4m3", "fp32"),
        ((300, 256), "e4m3", "e8m0"),
        ((3, 7), "int8", "fp32"),
    ],
)
def test_to_scaled_rounds_each_block_to_its_own_range(jit, torch, block, dtype, scale_dtype, turned):
    for shape, source in (((2, 700, 520), "bf16"), ((301, 259), "fp32")):
        x = randn(*shape, dtype=source, order="col" if turned else "row")
        x *= 2 ** torch.randint(-6, 7, (*shape[:-1], 1), device="cuda")
        x[..., :128, :256] = 0
        got = jit.to_scaled(x, block, dtype=dtype, scale_dtype=scale_dtype)
        assert (got.values.stride(), got.block) == (x.stride(), block)
        sizes = [extent if size < 0 else size for extent, size in zip(shape[-2:], block, strict=True)]
        peaks = torch.nn.functional.max_pool2d(x.float().abs().reshape(-1, *shape[-2:]), sizes, ceil_mode=True)
        wanted, scales = peaks.view(got.scales.shape).double() / PEAKS[dtype], got.scales.float().double()
        step = {"fp32": 2**-23, "bf16": 2**-7, "fp16": 2**-10, "e8m0": 1}[scale_dtype]
        assert ((scales > 0) & (scales >= wanted * (1 - 2**-23)) & (scales <= wanted * (1 + step) + 2**-24)).all()
        spread = scales.repeat_interleave(sizes[0], -2).repeat_interleave(sizes[1], -1)[..., : shape[-2], : shape[-1]]
        exact = x.float() / spread.float()
        expected = exact.round() if dtype == "int8" else exact.to(dtype_of(torch, dtype))
        assert torch.equal(got.values.float(), expected.float())
        assert (got.dequantize()[..., :128, :256] == 0).all()


def test_to_scaled_writes_into_a_callers_arrays_and_keeps_a_nan(jit, torch):
    x = randn(5, 256)
    x[2, 130] = math.nan
    out = Scaled(randn(5, 256, dtype="e4m3"), randn(5, 2, dtype="fp32", order="col"))
    assert jit.to_scaled(x, out=out) is out
    assert out.dequantize().isnan().sum() == 128
    assert torch.allclose(out.dequantize()[:2], x[:2].float(), rtol=2**-4, atol=1e-3)
    assert jit.to_scaled(x[:0]).scales.shape == (0, 2)


@pytest.mark.parametrize("kind", ["plain", "scaled", "scaled x"])
@pytest.mark.parametrize("weigh", ["output", "input"])
def test_a_layer_of_experts(jit, torch, kind, weigh):
    (w_in, exact_in), (w_out, exact_out) = (draw(torch, (6, n, k), (128, 128)) for n, k in ((768, 512), (200, 384)))
    given = exact_x = randn(70, 512, scale=0.2)
    if kind == "plain":
        w_in, w_out = exact_in.bfloat16(), exact_out.bfloat16()
        exact_in, exact_out = w_in.double(), w_out.double()
    else:
        exact_x = (narrow := jit.to_scaled(given)).dequantize()
        given = narrow if kind == "scaled x" else given
    experts, weights, bias = torch.randint(-1, 6, (70, 2), device="cuda"), randn(70, 2, order="col"), randn(6, 200)
    got = jit.moe(given, w_in.mT, w_out.mT, experts, weights, weigh=weigh, output="acc + bias[e, n]", bias=bias)

    exact, slack = (torch.zeros(70, 200, dtype=torch.float64, device="cuda") for _ in range(2))
    for expert in range(6):
        tokens, picks = (experts == expert).nonzero(as_tuple=True)
        share = weights[tokens, picks, None].double()
        before, after = (share, torch.ones_like(share))[:: 1 if weigh == "input" else -1]
        gate, up = ((before * exact_x[tokens].double()) @ exact_in[expert].T).chunk(2, -1)
        hidden = torch.nn.functional.silu(gate) * up
        results = hidden @ exact_out[expert].T + bias[expert].double()
        exact.index_add_(0, tokens, after * results)
        # The hidden rows are each rounded on their own, to 8 or 4 bits.
        rounding = 4 * 2 ** (-8 if kind == "plain" else -4) * (hidden**2 @ exact_out[expert].T ** 2).sqrt()
        slack.index_add_(0, tokens, after.abs() * (rounding + 2**-7 * results.abs()))
    assert got.dtype == torch.bfloat16
    assert ((got - exact).abs() <= slack).all()
    assert (got - exact).norm() < (0.01 if kind == "plain" else 0.04) * exact.norm()


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_every_4_bit_float_is_decoded_exactly_under_every_scale(jit, torch, dtype):
    """A is the identity. A column's scales are as far apart as fp16 can hold them."""

    def decoded(weight):
        eye = torch.eye(weight.shape[0], device="cuda", dtype=dtype_of(torch, dtype))
        return jit.gemm(eye, weight, out_dtype="fp32").cpu().double().numpy()

    blocks = float4.random_bytes(228, 5, 16)
    scales = (numpy.arange(228)[:, None] + float4.random_bytes(228, 5, low=3, high=25)).astype(numpy.uint8)
    weight = QuantizedWeight.from_mxfp4(*(torch.from_numpy(x).cuda() for x in (blocks, scales)))
    assert (decoded(weight) == float4.mxfp4(blocks, scales)).all()

    codes, scales = float4.random_bytes(228, 80), numpy.resize(numpy.arange(127, dtype=numpy.uint8), (228, 10))
    on_gpu = torch.from_numpy(codes).cuda(), torch.from_numpy(scales).cuda().view(torch.float8_e4m3fn)
    weight = QuantizedWeight.from_nvfp4(*on_gpu, divisor=torch.tensor(4.0, device="cuda"))
    assert (decoded(weight) == float4.nvfp4(codes, scales) / 4).all()


def test_scaled_values_pass_through_torch_compile(jit, torch):
    kernels, (w, _) = runtime.torch.wrap(jit), draw(torch, (576, 1200), (128, 128))

    def layer(x):
        return kernels.gemm(kernels.to_scaled(x), w.T)

    x = randn(17, 1200)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
