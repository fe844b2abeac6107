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
    ours, theirs = (torch.autograd.grad(y(x).square().sum(), y[1].weight)[0] for y in (model, original))
    assert (ours - theirs).norm() < 3 * tolerance * theirs.norm()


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


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_rows_in_no_sequence_keep_what_out_held(jit, torch, backend):
    kernels, q, at = runtime.torch.wrap(jit), randn(16, 2, 64), torch.tensor([0, 10], device="cuda")

    def attend(q):
        return kernels.attention(q, q, q, cu_seqlens_q=at, cu_seqlens_k=at, out=torch.zeros_like(q))

    torch.full_like(q, torch.nan)  # which the allocator then hands out again
    got = torch.compile(attend, backend=backend, fullgraph=True)(q)
    assert torch.equal(got, attend(q))
    assert not got[10:].any()


def test_twelve_values_of_a_scalar_go_through_one_graph_of_inductor(jit, torch):
    kernels, x = runtime.torch.wrap(jit), randn(64, 64)
    torch.compiler.reset()
    compiled = torch.compile(lambda s: kernels.gemm(x + x, x, epilogue="acc * s", s=s), fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for value in range(2, 14):
            assert torch.equal(compiled(value / 3), jit.gemm(x + x, x, epilogue="acc * s", s=value / 3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "before dispatch", "jit.trace", "export"])
def test_a_traced_layer_runs_our_kernel_on_new_inputs(jit, torch, tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    layer = torch.nn.Linear(128, 128, bias=False, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    layer.weight.fill_(1)
    runtime.torch.swap(layer, jit)
    ones = torch.ones_like(layer.weight)
    trace = {
        "make_fx": lambda: make_fx(layer)(ones),
        "before dispatch": lambda: make_fx(layer, pre_dispatch=True)(ones),
        "jit.trace": lambda: torch.jit.trace(layer, ones),
        "export": lambda: torch.export.export(layer, (ones,)).module(),
    }
    assert (trace[tracer]()(2 * ones) == 256).all()


def spoilers(torch):
    """Each changes how a call must go, and not the sizes, strides or types of its arrays."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def with_tangent(call, x):
        with torch.autograd.forward_ad.dual_level():
            call(torch.autograd.forward_ad.make_dual(x, x))

    def freed(x):
        x.untyped_storage().resize_(0)
        return x

    yield "torch is tracing", lambda call, x: make_fx(lambda y: call(y))(x)
    yield "torch is tracing", lambda call, x: make_fx(lambda y: call(y), pre_dispatch=True)(x)
    yield "torch is tracing", lambda call, x: torch.jit.trace(lambda y: call(y), x)
    yield "has a tangent", with_tangent
    yield "needs a gradient", lambda call, x: call(x.requires_grad_())
    yield "negated", lambda call, x: call(x._neg_view())
    yield "must be on a CUDA device", lambda call, x: call(x.cpu())
    yield "its own memory", lambda call, x: call(freed(x))
    yield "its own memory", lambda call, x: call(torch.nested.nested_tensor([x, x]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_call_that_has_often_been_made_is_still_checked(jit, torch):
    a, b = randn(64, 64), randn(64, 64)
    for message, spoil in spoilers(torch):
        for _ in range(20):
            expected = jit.gemm(a, b)
        with pytest.raises(runtime.Error, match=message):
            spoil(lambda x: jit.gemm(x, b), a.clone())
    shifted = torch.cat([a[0, :1], a.flatten()])[1:].view(64, 64)
    assert torch.equal(jit.gemm(shifted, b), expected)
    with torch.no_grad():
        for alpha in [1.0, 2.0, 4.0, 8.0] * 5:
            assert torch.equal(jit.gemm(a.requires_grad_(), b, epilogue="x * acc", x=alpha), alpha * expected)
    with pytest.raises(ValueError, match="needs a gradient"):
        jit.gemm(a, b, epilogue="x * acc", x=1.0)


@pytest.mark.parametrize("written", ["gemm", "attention's lse"])
def test_autograd_notices_that_out_has_been_overwritten(jit, torch, written):
    x, buffer = randn(1, 1, 64, 64), randn(1, 1, 64, 64) if written == "gemm" else randn(1, 1, 64, dtype="fp32")
    loss = (torch.ones_like(buffer, requires_grad=True) * buffer).sum()
    if written == "gemm":
        jit.gemm(x, x, out=buffer)
    else:
        jit.attention(x, x, x, out=(torch.empty_like(x), buffer), return_lse=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert torch.equal(jit.gemm(x, x, out=torch.nn.Parameter(x.clone(), requires_grad=False)), jit.gemm(x, x))
    with torch.inference_mode():
        assert torch.equal(jit.gemm(x, x, out=torch.empty_like(x)), jit.gemm(x, x))


@pytest.mark.parametrize("given", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("kind", ["linear", "conv", "quantized"])
def test_swapped_layers_follow_autocast(jit, torch, kind, given):
    original = (torch.nn.Conv2d(16, 24, 3) if kind == "conv" else torch.nn.Linear(128, 24)).cuda()
    layer = copy.deepcopy(original.bfloat16() if kind == "quantized" else original)
    runtime.torch.swap(layer, jit, bits=8 if kind == "quantized" else None)
    with torch.no_grad(), torch.autocast("cuda", torch.float16):
        torch.testing.assert_close(layer(x := randn(2, 16, 5, 128, dtype=given)), original(x), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("bits", [None, 4])
def test_a_swapped_model_runs_after_it_is_saved_and_loaded(jit, torch, tmp_path, bits):
    model, x = torch.nn.Linear(128, 128).cuda().bfloat16().requires_grad_(False), randn(128)
    runtime.torch.swap(model, jit, bits=bits)
    torch.save(model, tmp_path / "it")
    assert torch.equal(torch.load(tmp_path / "it", weights_only=False)(x), model(x))


def test_an_eager_call_has_a_name_in_the_profiler(torch):
    library, x = codegen.jit(), torch.ones(64, 64, device="cuda", dtype=torch.bfloat16)
    for kernels in (library, runtime.torch.wrap(library)):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            kernels.gemm(x, x)
        assert "cutlass_codegen::gemm" in {x.name for x in profile.events()}
