"""Custom ops, tracers and swapped layers, as far as they need no GPU."""

import copy

import numpy
import pytest

import codegen
import runtime

from ..support.helpers import design, library_of, run_python

torch = pytest.importorskip("torch")

import safetensors.torch  # noqa: E402
from functorch.compile import make_boxed_func  # noqa: E402
from torch._dynamo.backends.common import aot_autograd  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from runtime.frameworks.torch import Adapter  # noqa: E402

from ..support import stand_in  # noqa: E402


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape):
    return empty(*shape, dtype=torch.int32)


# A function of the kernels and some tensors, those tensors for a size, and the shapes of the results.
CASES = {
    "gemm": (
        lambda k, x, w, b: k.gemm(x, w.T, epilogue="alpha * silu(gate + b[n]) * up", b=b, alpha=0.5),
        lambda n: (empty(2, n, 64), empty(48, 64), empty(24)),
        lambda n: [(2, n, 24)],
    ),
    "gemm_out": (
        lambda k, x, w, out: k.gemm(x, w.T, out=out) + out,
        lambda n: (empty(n, 64), empty(48, 64), empty(n, 48)),
        lambda n: [(n, 48)],
    ),
    "quantize": (
        lambda k, x, w: k.gemm(x, k.quantize(w.T)),
        lambda n: (empty(n, 256), empty(48, 256)),
        lambda n: [(n, 48)],
    ),
    "scaled": (
        lambda k, x, w, s: k.gemm(k.to_scaled(x), runtime.Scaled(w, s).T),
        lambda n: (empty(n, 256), empty(576, 256, dtype=torch.float8_e4m3fn), empty(5, 2, dtype=torch.float32)),
        lambda n: [(n, 576)],
    ),
    "scaled_argument": (
        lambda k, x, w: k.gemm(k.to_scaled(x), w.T),
        lambda n: (empty(n, 256), runtime.Scaled(empty(576, 256, dtype=torch.float8_e4m3fn), empty(5, 2))),
        lambda n: [(n, 576)],
    ),
    "masked": (
        lambda k, q, kv, s, m: k.attention(q, runtime.Scaled(kv, s), kv, mask=k.block_mask(m), sinks=q[0, :, 0, 0]),
        lambda n: (empty(1, 2, n, 64), empty(1, 2, 70, 64, dtype=torch.float8_e4m3fn), empty(1), empty(n, 70) > 0),
        lambda n: [(1, 2, n, 64)],
    ),
    "grouped_gemm": (
        lambda k, *x: k.grouped_gemm(*x),
        lambda n: (empty(n, 64), empty(3, 64, 32), indices(3)),
        lambda n: [(n, 32)],
    ),
    "moe_gemm": (
        lambda k, *x: k.moe_gemm(*x),
        lambda n: (empty(n, 64), empty(4, 64, 32), indices(n, 2)),
        lambda n: [(n, 2, 32)],
    ),
    "moe": (
        lambda k, *x: k.moe(*x),
        lambda n: (empty(n, 64), empty(4, 64, 32), empty(4, 16, 64), indices(n, 2), empty(n, 2)),
        lambda n: [(n, 64)],
    ),
    "conv2d": (
        lambda k, x, w: k.conv2d(x, k.pack_filter(w), stride=2, padding=((1, 0), 2), layout="nchw"),
        lambda n: (empty(2, n, 21, 16).permute(0, 3, 1, 2), empty(24, 16, 3, 3)),
        lambda n: [(2, 24, n // 2, 12)],
    ),
    "attention": (
        lambda k, *x: k.attention(*x, causal=True, window=(9, 0), out_layout="bshd", scale=0.1, return_lse=True),
        lambda n: (empty(2, 4, n, 64), empty(2, 2, n + 5, 64), empty(2, 2, n + 5, 64)),
        lambda n: [(2, n, 4, 64), (2, 4, n)],
    ),
    "packed_attention": (
        lambda k, x, at: k.attention(x, x, x, cu_seqlens_q=at, cu_seqlens_k=at, return_lse=True),
        lambda n: (empty(n, 2, 64), indices(3)),
        lambda n: [(n, 2, 64), (2, n)],
    ),
}


@pytest.fixture
def sizes_refuse_bools(monkeypatch):
    """As they do in torch 2.11."""
    for name in ("__add__", "__radd__", "__mul__", "__rmul__"):
        method = getattr(torch.SymInt, name)

        def checked(size, other, real=method):
            assert not isinstance(other, bool)
            return real(size, other)

        monkeypatch.setattr(torch.SymInt, name, checked)


@pytest.mark.parametrize("case", CASES)
def test_an_operation_is_one_graph_for_all_sizes(case, sizes_refuse_bools):
    (function, inputs, shapes), graphs = CASES[case], []
    torch.compiler.reset()
    kernels = runtime.torch.wrap(codegen.jit())
    compiled = torch.compile(function, backend=lambda x, _: graphs.append(x) or x, fullgraph=True, dynamic=True)
    for size in (10, 13, 29):
        result = compiled(kernels, *inputs(size))
        assert [tuple(x.shape) for x in (result if isinstance(result, tuple) else [result])] == shapes(size)
    assert len(graphs) == 1


def test_a_schema_names_the_arrays_and_the_options():
    runtime.torch.wrap(codegen.jit())
    schema = str(torch.ops.cutlass_codegen.attention.default._schema)
    assert all(part in schema for part in ("Tensor q", "Tensor? page_table", "float? scale", "bool return_lse"))


@pytest.mark.parametrize("kind", [float, int])
@pytest.mark.parametrize(("dynamic", "most_graphs"), [(True, 1), (None, 2)])
def test_a_scalar_that_varies_needs_no_new_graph(kind, dynamic, most_graphs):
    """By default, torch first tries a graph for the one value that it has seen."""
    kernels, x, graphs = runtime.torch.wrap(stand_in.library()), torch.ones(1, 1, 4, 8, dtype=torch.bfloat16), []

    def function(s):
        q = kernels.gemm(x, x.mT @ x, epilogue="acc * s + t", s=s, t=1.5)
        return q, kernels.attention(x, torch.eye(4, 8).type_as(x)[None, None] * q, q.cumsum(2), scale=s / 1024)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or make_boxed_func(graph.forward))
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    for value in range(2, 14):
        torch.testing.assert_close(compiled(kind(value)), function(kind(value)))
    assert len(graphs) <= most_graphs


def ones_layer(kernels):
    layer = torch.nn.Linear(128, 128, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    layer.weight.fill_(1)
    assert runtime.torch.swap(layer, kernels) == [""]
    return layer


TRACERS = {
    "make_fx": lambda layer, x: make_fx(layer)(x),
    "make_fx before dispatch": lambda layer, x: make_fx(layer, pre_dispatch=True)(x),
    "make_fx on symbols": lambda layer, x: make_fx(layer, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x),
    "jit.trace": lambda layer, x: torch.jit.trace(layer, x),
    "export": lambda layer, x: torch.export.export(layer, (x,), strict=False).module(),
    "strict export": lambda layer, x: torch.export.export(layer, (x,), strict=True).module(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_our_kernel_is_in_every_tracers_graph(tracer):
    ones = torch.ones(4, 128, dtype=torch.bfloat16)
    assert (TRACERS[tracer](ones_layer(stand_in.library()), ones)(2 * ones) == 256).all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "make_fx before dispatch", "jit.trace"])
def test_a_library_that_is_not_wrapped_refuses_to_be_traced(tracer):
    kernels = codegen.jit()
    with pytest.raises(ValueError, match=r"Use runtime\.torch\.wrap"):
        TRACERS[tracer](lambda x: kernels.gemm(x, x), torch.ones(8, 8))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_trace_is_refused_a_call_that_it_would_drop():
    kernels = runtime.torch.wrap(stand_in.library())
    with pytest.raises(ValueError, match="would drop a call that has out="):
        torch.jit.trace(lambda x: kernels.gemm(x, x, out=torch.zeros_like(x)), torch.ones(8, 8))


def test_a_scalar_of_numpy_is_traced():
    kernels, x = runtime.torch.wrap(stand_in.library()), torch.ones(8, 8)
    assert (make_fx(lambda x: kernels.gemm(x, x, epilogue="s * acc", s=numpy.float32(2)))(x)(x) == 16).all()


def test_symbolic_tracing_is_refused():
    with pytest.raises(TypeError, match="make_fx"):
        torch.fx.symbolic_trace(ones_layer(codegen.jit()))


def test_an_exported_program_runs_where_other_libraries_were_wrapped(tmp_path):
    runtime.torch.wrap(codegen.jit())
    program = torch.export.export(ones_layer(stand_in.library()), (torch.ones(4, 128, dtype=torch.bfloat16),))
    torch.export.save(program, tmp_path / "it.pt2")
    source = """
        import sys, pytest, torch, runtime.torch
        from tests.support import stand_in
        program, x = torch.export.load(sys.argv[1]).module(), torch.ones(4, 128, dtype=torch.bfloat16)
        with pytest.raises(runtime.NoKernelError, match="Call runtime.torch.wrap"):
            program(x)
        runtime.torch.wrap(stand_in.library())
        print(program(x).unique().item())
    """
    assert run_python(source, tmp_path / "it.pt2") == "128.0"


@pytest.mark.parametrize("source", ["jit", "bundle"])
def test_a_swapped_model_is_saved_and_loaded(tmp_path, source):
    kernels = codegen.jit(repack="warn") if source == "jit" else library_of(tmp_path / "bundle", design("named"))
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.Linear(4, 4))
    expected = copy.deepcopy(model.state_dict())
    runtime.torch.swap(model, kernels)
    torch.save(model, tmp_path / "whole")
    loaded = torch.load(tmp_path / "whole", weights_only=False)
    assert [*map(type, loaded)] == [*map(type, model)]
    assert loaded[0].kernels is loaded[1].kernels
    assert [*loaded[0].kernels.library] == [*kernels]

    safetensors.torch.save_model(loaded, tmp_path / "weights")
    model[0].reset_parameters()
    safetensors.torch.load_model(model, tmp_path / "weights")
    torch.testing.assert_close(model.state_dict(), expected)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


def hooked(layer, removed=False):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.add_hook_to_module(layer, hooks.AlignDevicesHook())
    return hooks.remove_hook_from_module(layer) if removed else layer


def patched(layer):
    layer.original, layer.forward = layer.forward, lambda x: torch.nn.Linear.forward(layer, x)
    return layer


MODELS = {
    "accelerate's hook": (lambda: hooked(torch.nn.Linear(16, 16)), 1),
    "a hook that was removed": (lambda: hooked(torch.nn.Linear(16, 16), removed=True), 1),
    "another forward": (lambda: patched(torch.nn.Linear(16, 16)), 0),
    "a fused encoder layer": (lambda: torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 0),
    "a plain encoder layer": (lambda: torch.nn.TransformerEncoderLayer(16, 2, 32), 2),
}


@pytest.mark.parametrize("case", MODELS)
@torch.no_grad()
def test_the_layers_that_swap_names_are_those_that_run_our_kernel(case, caplog):
    (make, count), kernels, x = MODELS[case], stand_in.library(), torch.randn(2, 3, 16)
    model = make().eval()
    expected = model(x)
    assert len(runtime.torch.swap(model, kernels)) == count
    torch.testing.assert_close(model(x), expected)
    assert len(kernels.calls) == count
    assert ("swap leaves" in caplog.text) == (count == 0)


@pytest.mark.parametrize(
    ("options", "names"),
    [({"include": "1"}, ["1.0", "1.1"]), ({"exclude": ["1.?"]}, ["0"]), ({"include": "0", "exclude": "1.0"}, ["0"])],
)
def test_swap_takes_only_the_layers_that_are_asked_for(options, names):
    first, *others = (torch.nn.Linear(8, 8) for _ in range(3))
    model = torch.nn.Sequential(first, torch.nn.Sequential(*others))
    with pytest.raises(runtime.ArgumentError, match="'head', which is the name of no part"):
        runtime.torch.swap(model, codegen.jit(), exclude="head")
    assert runtime.torch.swap(model, codegen.jit(), **options) == names


@torch.no_grad()
def test_a_quantized_layer_survives_its_state_dict_a_copy_and_a_move(tmp_path):
    def quantized(columns=16):
        layer = torch.nn.Linear(128, columns, bias=False, dtype=torch.float16)
        runtime.torch.swap(layer, stand_in.library())
        codes, scales = torch.randint(16, (128, columns)), torch.rand(1, columns).half()
        layer.quantized, layer.weight = runtime.QuantizedWeight.from_codes(codes, scales), None
        return layer

    first, second, x = quantized(), quantized(), torch.randn(3, 128).half()
    safetensors.torch.save_file(first.state_dict(), tmp_path / "state")
    second.load_state_dict(safetensors.torch.load_file(tmp_path / "state"))
    assert torch.equal(first(x), copy.deepcopy(second)(x))
    assert second.to("meta").quantized.scales.is_meta
    with pytest.raises(RuntimeError, match=r"quantized is \[128, 16\], and the layer's is \[128, 8\]"):
        quantized(8).load_state_dict(first.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_a_recogniser_takes_only_tensors_that_would_read_the_same():
    adapter, (a, b) = Adapter(), (torch.ones(8, 8) for _ in range(2))
    recognise, seen = adapter.recogniser((a, 2.0, b)), []
    assert recognise((b, 3.0, a)) == [b.data_ptr(), 3.0, a.data_ptr()] == adapter.read_all((b, 3.0, a))[0]
    shifted, freed = torch.ones(65)[1:].view(8, 8), b.clone()
    freed.untyped_storage().resize_(0)
    others = [b.T, b[None], b[:7], b.half(), b._neg_view(), b.to_sparse(), b.to("meta"), shifted, freed, 2.0, None]
    others += [torch.nested.nested_tensor([b, b]), b.to_sparse_csr(), b.to_mkldnn(), numpy.ones((8, 8))]
    assert [recognise((a, 2.0, x)) for x in (*others, b.clone().requires_grad_())] == [None] * (len(others) + 1)
    for before_dispatch in (False, True):
        make_fx(lambda x: seen.append(recognise((a, 2.0, x))), pre_dispatch=before_dispatch)(b)
    assert seen == [None, None]


@pytest.mark.filterwarnings("ignore:Dynamo detected")
def test_scaled_values_are_dequantized_inside_one_graph():
    values, scales = torch.randn(8, 256).to(torch.float8_e4m3fn), torch.rand(8, 2)
    compiled = torch.compile(lambda *x: runtime.Scaled(*x).dequantize(), backend="eager", fullgraph=True)
    assert torch.equal(compiled(values, scales), values.float() * scales.repeat_interleave(128, 1))
