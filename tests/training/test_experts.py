"""The gradients of grouped products and of `moe` through `wrap`, against torch's autograd in float64."""

import pytest

import codegen
import runtime
from codegen.config import loader

from ..support.helpers import library_of

torch = pytest.importorskip("torch")

import runtime.torch  # noqa: E402

from ..support import stand_in  # noqa: E402
from ..support.torch_programs import leaf  # noqa: E402
from .compare import assert_close, assert_opcheck_passes, gradients  # noqa: E402

functional = torch.nn.functional

T, E, K, N = 150, 5, 40, 48
SOURCE = "silu(gate + bias[e, n]) * up * scale[e] * r[m]"


def half(*shape, scale=1.0):
    return leaf(*shape, dtype=torch.bfloat16, scale=scale)


def inputs_for(x, experts):
    """Expert 1 has no tokens, and some tokens have no expert."""
    rows, picks = (*experts, *x[1:-1]), torch.tensor([0, 2, 3, 4, 4, 4, E, -1])[torch.randint(8, experts)]
    weights = {"w": half(E, 2 * N, K, scale=K**-0.5), "bias": half(E, N), "scale": half(E)}
    return {"x": half(*x), "experts": picks, "r": half(*rows)} | weights


def routed(x, w, experts, bias, scale, r):
    x = x[:, None].expand(*experts.shape, *x.shape[1:]) if experts.ndim > 1 else x
    experts = experts[..., None] if x.ndim > experts.ndim + 1 else experts
    e, known = experts.clamp(0, E - 1), (experts >= 0) & (experts < E)
    gate, up = (w[e] @ x[..., None])[..., 0].chunk(2, -1)
    return [functional.silu(gate + bias[e]) * up * (scale[e] * r * known)[..., None]]


def ours(kernels):
    return lambda x, w, experts, **operands: [kernels.moe_gemm(x, w.mT, experts, epilogue=SOURCE, **operands)]


@pytest.mark.parametrize(("x", "experts"), [((T, K), (T,)), ((T, K), (T, 2)), ((50, 3, K), (50, 2))])
def test_tokens_and_their_experts_have_gradients_that_repeat(kernels, x, experts):
    inputs = inputs_for(x, experts)
    assert_close(got := gradients(ours(kernels), inputs), gradients(routed, inputs, torch.float64))
    assert not got["w"][1].any()
    assert all(torch.equal(x, got[name]) for name, x in gradients(ours(kernels), inputs).items())


def test_an_interleaved_bias_of_each_expert_has_one(kernels):
    def interleaved(x, w, experts, bias, scale, r):
        source = SOURCE.replace("gate", "gate + both[e, 2 * n + 1]").replace("bias[e, n]", "both[e, 2 * n]")
        return [kernels.moe_gemm(x, w.mT, experts, epilogue=source, both=bias, scale=scale, r=r)]

    def added(bias, **others):
        return routed(bias=bias[:, ::2] + bias[:, 1::2], **others)

    inputs = inputs_for((T, K), (T, 2)) | {"bias": half(E, 2 * N)}
    assert_close(gradients(interleaved, inputs), gradients(added, inputs, torch.float64))


def test_in_fp32_they_have_its_accuracy(kernels):
    inputs = inputs_for((T, K), (T, 2))
    inputs |= {name: (x.detach().float() / 3).requires_grad_() for name, x in inputs.items() if x.requires_grad}
    got, expected = gradients(ours(kernels), inputs), gradients(routed, inputs, torch.float64)
    assert all((got[name] - exact).norm() < 2e-6 * exact.norm() for name, exact in expected.items())


@pytest.mark.parametrize("turned", [False, True])
def test_sorted_groups_have_them_in_either_layout(kernels, turned):
    def grouped(x, w, experts, **operands):
        ends = (experts[:, None] <= torch.arange(E)).sum(0)
        return [kernels.grouped_gemm(x, w.mT.contiguous() if turned else w.mT, ends, epilogue=SOURCE, **operands)]

    inputs = inputs_for((T, K), (T,))
    inputs["experts"] = inputs["experts"].abs().sort().values
    assert_close(gradients(grouped, inputs), gradients(routed, inputs, torch.float64))


@pytest.mark.parametrize(("op", "indices"), [("grouped_gemm", [2, 4]), ("moe_gemm", [0, 1, 0, 1, -1, 2])])
def test_a_row_in_no_group_passes_no_gradient_to_its_residual(kernels, op, indices):
    skip = half(6, N)
    out = getattr(kernels, op)(half(6, K), half(2, K, N), torch.tensor(indices), epilogue="acc + c[m, n]", c=skip)
    assert torch.autograd.grad(out.sum(), skip)[0].mean(1).tolist() == [1, 1, 1, 1, 0, 0]


def test_the_custom_ops_pass_opcheck(kernels):
    x, w, indices = half(T, K), half(E, K, N), torch.arange(T) % E
    assert_opcheck_passes(lambda: (kernels.moe_gemm(x, w, indices), kernels.grouped_gemm(x, w, indices[:E])))


@pytest.mark.parametrize(("weigh", "compiles"), [("output", False), ("input", False), (None, True)])
def test_a_layer_has_gradients_for_its_routing_weights_too(kernels, weigh, compiles):
    def fused(x, w_in, w_out, experts, weights, bias):
        return [kernels.moe(x, w_in.mT, w_out.mT, experts, weights, output="acc + bias[e, n]", weigh=weigh, bias=bias)]

    def plain(x, w_in, w_out, experts, weights, bias):
        before, after = (weights[..., None], 1) if weigh == "input" else (1, weights[..., None])
        gate, up = ((w_in[experts] @ x[:, None, :, None])[..., 0] * before).chunk(2, -1)
        hidden = functional.silu(gate) * up
        return [(((w_out[experts] @ hidden[..., None])[..., 0] + bias[experts]) * after).sum(1)]

    inputs = {"x": half(T, K), "w_in": half(E, 2 * N, K, scale=K**-0.5), "w_out": half(E, K, N, scale=N**-0.5)}
    inputs |= {"experts": torch.randint(E, (T, 2)), "weights": leaf(T, 2), "bias": half(E, K)}
    call = torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager") if compiles else fused
    assert_close(gradients(call, inputs), gradients(plain, inputs, torch.float64))


def test_quantized_experts_pass_a_gradient_to_the_tokens(kernels):
    w = runtime.QuantizedWeight.from_codes(
        torch.randint(16, (E, 128, N)), torch.rand(E, 1, N).bfloat16(), group_size=128
    )
    inputs, experts = {"x": half(T, 128)}, torch.randint(E, (T,))
    expected = gradients(lambda x: [(x[:, None] @ w.dequantize().double()[experts])[:, 0]], inputs, torch.float64)
    assert_close(gradients(lambda x: [kernels.moe_gemm(x, w, experts)], inputs), expected)


def test_a_bundle_with_backward_has_the_kernels_that_training_takes(device, tmp_path):
    keys = f"name: up, op: moe_gemm, dtype: bf16, epilogue: '{SOURCE}', backward: true"
    (tmp_path / "tiles.yaml").write_text(f"kernels: [{{{keys}}}]")
    library = library_of(tmp_path / "bundle", *loader.load(tmp_path / "tiles.yaml").designs)
    kernels = runtime.torch.wrap(stand_in.library(library, plans=True) if device == "cpu" else library)
    inputs = inputs_for((T, K), (T, 2))
    assert_close(gradients(ours(kernels), inputs), gradients(routed, inputs, torch.float64))
    if device == "cpu":
        assert {"up_forward", "up_step1", "up_totals", "up_dx", "up_dw"} <= {x.name for x in library.launched}


@pytest.mark.gpu
def test_a_neighbours_nan_and_rows_in_no_group_reach_no_gradient(arch):
    x, dy = (torch.randn(300, size, device="cuda", dtype=torch.float16) for size in (K, N))
    x[70:99] = dy[70:99] = x[250:] = torch.nan
    got = codegen.jit(arch=arch).grouped_weight_grad(x, dy, torch.tensor([70, 99, 20, 250], device="cuda"))
    for index, rows in ((0, slice(70)), (2, slice(0)), (3, slice(99, 250))):
        torch.testing.assert_close(got[index].double(), x[rows].double().T @ dy[rows].double(), rtol=2e-3, atol=1e-3)
