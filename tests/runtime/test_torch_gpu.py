"""`runtime.torch`: custom ops under torch.compile, swapped layers, and attention for transformers."""

import copy

import pytest

import codegen
import runtime

from ..support.gpu import randn
from ..support.helpers import design, library_of

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def jit():
    """What is tested here lies above the kernels, so one skeleton is enough."""
    return codegen.jit()


def experts(torch, *shape):
    return torch.randint(4, shape, device="cuda")


def starts(torch, size):
    return torch.tensor([0, 3, size], dtype=torch.int32, device="cuda")


def fp16(*shape):
    return randn(*shape, dtype="fp16")


# A function of the kernels and some tensors, and those tensors for a size.
CASES = {
    "gemm": (
        lambda k, x, w, b, alpha: k.gemm(x, w.T, epilogue="alpha * silu(gate + b[n]) * up", b=b, alpha=alpha),
        lambda torch, n: (randn(2, n, 64), randn(48, 64), randn(24), 0.5),
    ),
    "gemm_out": (
        lambda k, x, w, out: k.gemm(x, w.T, out=out) + out,
        lambda torch, n: (randn(n, 64), randn(48, 64), randn(n, 48)),
    ),
    "quantize": (lambda k, x, w: k.gemm(x, k.quantize(w.T)), lambda torch, n: (randn(n, 256), randn(48, 256))),
    "grouped_gemm": (
        lambda k, *x: k.grouped_gemm(*x),
        lambda torch, n: (randn(n, 64), randn(3, 64, 32), starts(torch, n)),
    ),
    "moe_gemm": (lambda k, *x: k.moe_gemm(*x), lambda torch, n: (randn(n, 64), randn(4, 64, 32), experts(torch, n, 2))),
    "moe": (
        lambda k, *x: k.moe(*x),
        lambda torch, n: (randn(n, 64), randn(4, 64, 32), randn(4, 16, 64), experts(torch, n, 2), randn(n, 2)),
    ),
    "conv2d": (
        lambda k, x, w: k.conv2d(x, k.pack_filter(w), stride=2, padding=((1, 0), 2), layout="nchw"),
        lambda torch, n: (fp16(2, n, 21, 16).permute(0, 3, 1, 2), fp16(24, 16, 3, 3)),
    ),
    "attention": (
        lambda k, *x: k.attention(*x, causal=True, out_layout="bshd", scale=0.1, return_lse=True),
        lambda torch, n: (randn(2, 4, n, 64), randn(2, 2, n + 5, 64), randn(2, 2, n + 5, 64)),
    ),
    "packed_attention": (
        lambda k, x, at: k.attention(x, x, x, cu_seqlens_q=at, cu_seqlens_k=at, return_lse=True),
        lambda torch, n: (randn(n, 2, 64), starts(torch, n)),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_an_operation_compiles_once_for_all_sizes_and_passes_opcheck(jit, torch, case):
    (function, inputs), graphs, calls = CASES[case], [], []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            calls.extend([(target, args)] * ("cutlass_codegen" in str(target)))
            return super().call_function(target, args, kwargs)

    def backend(graph, _):
        graphs.append(graph)
        return Recorder(graph).run

    torch.compiler.reset()
    kernels, compiled = runtime.torch.wrap(jit), torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for size in (10, 13, 29):
        given = inputs(torch, size)
        torch.testing.assert_close(compiled(kernels, *given), function(jit, *given), rtol=0, atol=0)
    assert len(graphs) == 1
    for op, arguments in calls[: len(calls) // 3]:
        assert {*torch.library.opcheck(op, arguments).values()} == {"SUCCESS"}


def test_a_named_kernel_goes_through_inductor(torch, tmp_path):
    library = library_of(tmp_path, design("swiglu", dtype={"a": "bf16", "out": "fp32"}, epilogue="silu(gate) * up"))
    kernels, x, w = runtime.torch.wrap(library), randn(40, 64), randn(96, 64)
    compiled = torch.compile(lambda x: kernels["swiglu"](x + x, w.T) + 1, fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(x), library["swiglu"](x + x, w.T) + 1)


@pytest.mark.parametrize(("bits", "tolerance"), [(None, 0.005), (8, 0.02)])
def test_a_swapped_model_agrees_with_torch(jit, torch, bits, tolerance):
    nn, x = torch.nn, fp16(3, 16, 8, 8)
    mirrored = nn.Conv2d(16, 16, 3, padding=1, padding_mode="reflect")
    original = (
        nn.Sequential(mirrored, nn.Conv2d(16, 24, 3, padding="same"), nn.Flatten(), nn.Linear(24 * 64, 10))
        .half()
        .cuda()
    )
    model = copy.deepcopy(original)
    assert runtime.torch.swap(model, jit, bits=bits) == ["1", "3"]
    assert {*original.state_dict()} - {*model.state_dict()} == ({"3.weight"} if bits else set())
    with torch.no_grad():
        for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
            assert (run(x) - original(x)).norm() < tolerance * original(x).norm()
    with pytest.raises(ValueError, match="no autograd"):
        model(x)


@pytest.mark.parametrize("padded", [False, True])
def test_transformers_selects_our_attention(jit, torch, padded):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=50, initializer_range=0.08)
    model, tokens = transformers.LlamaModel(config).bfloat16().cuda().eval(), torch.randint(50, (2, 41), device="cuda")
    mask = torch.ones_like(tokens)
    mask[0, :7] = not padded

    @torch.no_grad()
    def run(implementation):
        model.set_attn_implementation(implementation)
        prompt = model(tokens[:, :-1], attention_mask=mask[:, :-1])
        step = model(tokens[:, -1:], attention_mask=mask, past_key_values=prompt.past_key_values)
        return prompt.last_hidden_state[:, 7:].float(), step.last_hidden_state.float()

    for ours, theirs in zip(run(runtime.torch.register_attention(jit)), run("sdpa"), strict=True):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()
