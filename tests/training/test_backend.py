"""The backend of `torch.compile`. On the CPU, its calls go through the reference, and the rest runs eagerly."""

import copy
import logging
import re
from importlib import metadata

import pytest

import runtime
from codegen.config import loader
from codegen.rehearsal import typical_device

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch._inductor import compile_fx  # noqa: E402

from codegen import backend  # noqa: E402
from codegen.backend.kernels import Kernels  # noqa: E402

from ..support import stand_in  # noqa: E402

functional = nn.functional


class OnTheCpu(Kernels):
    def device_of(self, tensor):
        return typical_device("sm_90a")

    def prepare(self, plans):
        if self._folder:
            super().prepare(plans)


class Compiler:
    """Notes each of our calls in the graphs, with its epilogue if it has one, and the operators that are left."""

    def __init__(self, kernels):
        self.kernels, self.calls, self.left = kernels, [], set()

    def __call__(self, model, **options):
        torch._dynamo.reset()
        config = options.pop("config", {})
        return torch.compile(model, backend=lambda *x: backend.compile_with(self.kernels, *x, config), **options)

    def note(self, graph):
        for node in graph.nodes:
            namespace, _, name = getattr(node.target, "_name", "").partition("::")
            if namespace == "cutlass_codegen":
                self.calls.append(
                    (name, next((x for x in node.args[2:] if isinstance(x, str) and re.search("acc|gate", x)), None))
                )
            self.left.add(name)


@pytest.fixture
def compiler(device, library, monkeypatch):
    found, inductor = Compiler((OnTheCpu if device == "cpu" else Kernels)(library)), compile_fx.compile_fx_inner

    def rest(module, inputs, **options):
        found.note(module.graph)
        if device == "cuda":
            return inductor(module, inputs, **options)
        compile_fx.view_to_reshape(module)
        module.recompile()
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    monkeypatch.setattr(compile_fx, "compile_fx_inner", rest)
    return found


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down, self.scale = nn.Linear(width, 128), nn.Linear(128, width), nn.Parameter(torch.rand(width))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).view(len(x), -1, 3, 2, 32).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.scale * self.down(functional.gelu(self.up(x)))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(
            nn.Conv2d(16, 64, 3, 2, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 32, 1)
        )
        self.skip = nn.Conv2d(16, 32, 1, 2)
        self.main[1].running_mean.normal_(), self.main[1].running_var.uniform_(0.5, 2)

    def forward(self, x):
        return functional.adaptive_avg_pool2d((self.main(x) + self.skip(x)).relu(), 1).flatten(1)


def assert_within_twice_eagers_error(compiled, model, *inputs):
    def results(call, owner, dtype):
        out = call(*(x.to(dtype) for x in inputs))
        if not out.requires_grad:
            return [out.double()]
        weights = torch.linspace(-1, 2, out.numel(), device=out.device).view(out.shape)
        gradients = torch.autograd.grad((out * weights).sum(), [*owner.parameters()], allow_unused=True)
        return [x.double() for x in (out, *gradients) if x is not None]

    wide = copy.deepcopy(model).double()
    exact, eager = results(wide, wide, torch.float64), results(model, model, torch.bfloat16)
    for got, own, expected in zip(results(compiled, model, torch.bfloat16), eager, exact, strict=True):
        assert got.shape == expected.shape
        assert (got - expected).norm() <= 2 * (own - expected).norm()


def test_it_is_registered():
    (entry,) = metadata.entry_points(group="torch_dynamo_backends", name="cutlass_codegen") or pytest.skip(
        "not installed"
    )
    assert entry.load() is backend.compile_graph


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_transformers_block_leaves_only_its_norm(compiler, dynamic):
    model = Block().bfloat16()
    compiled = compiler(model, dynamic=dynamic, fullgraph=True)
    with torch.no_grad():
        for shape in [(3, 40, 64), (5, 23, 64)][: 1 + dynamic]:
            assert_within_twice_eagers_error(compiled, model, torch.randn(shape).bfloat16())
    assert [name for name, _ in compiler.calls] == ["gemm", "attention", "gemm", "gemm", "gemm"]
    assert "gelu(" in compiler.calls[3][1]
    assert not {"erf", "addmm", "mm"} & compiler.left


def test_batch_norm_a_relu_and_a_residual_are_epilogues_at_inference(compiler):
    model = Residual().bfloat16().eval().to(memory_format=torch.channels_last)  # whose pooling has an as_strided
    with torch.no_grad():
        assert_within_twice_eagers_error(compiler(model), model, torch.randn(2, 16, 11, 12).bfloat16())
    assert [name for name, _ in compiler.calls] == ["conv2d"] * 3
    assert not {"relu", "convolution"} & compiler.left


@pytest.mark.parametrize(("make", "shape"), [(Block, (3, 40, 64)), (Residual, (4, 16, 11, 12))])
def test_the_backward_pass_runs_on_our_kernels_too(compiler, make, shape):
    model = make().bfloat16()
    assert_within_twice_eagers_error(compiler(model, fullgraph=True), model, torch.randn(shape).bfloat16())
    assert not {"addmm", "mm", "convolution", "convolution_backward"} & compiler.left
    assert {"attention_backward", "conv2d_filter_grad"} & {name for name, _ in compiler.calls}
    assert "var_mean.correction" not in compiler.left or make is Block
    assert any("normal_cdf(" in (epilogue or "") for _, epilogue in compiler.calls) == (make is Block)


@pytest.mark.parametrize("mean", [0, 30])
def test_batch_norms_statistics_are_an_epilogue_in_training(compiler, mean):
    model = nn.Sequential(nn.Conv2d(16, 40, 3), nn.BatchNorm2d(40, momentum=1.0)).bfloat16()
    nn.init.constant_(model[0].bias, mean)
    own, x = copy.deepcopy(model), torch.randn(5, 16, 19, 12).bfloat16()
    with torch.no_grad():
        assert_within_twice_eagers_error(compiler(own), model, x)
    torch.testing.assert_close(own[1].running_var, model[1].running_var, rtol=0.02, atol=0)
    assert compiler.calls[0][1].count("sum(") == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_batch_norm_takes_a_constant_channel_to_zero(compiler, dtype):
    model = nn.Sequential(nn.Conv2d(16, 40, 1), nn.BatchNorm2d(40)).to(dtype)
    with torch.no_grad():
        assert compiler(model)(torch.full((4, 16, 8, 8), 3.0, dtype=dtype)).abs().max() < 1e-3


@pytest.mark.parametrize("varies", [None, "padding", "groups"])
def test_a_convolution_trains_on_images_of_changing_sizes(compiler, varies):
    def convolve(x, w):
        if varies == "groups":  # a filter for each image
            return functional.conv2d(x.flatten(0, 1), w.reshape(-1, 16, 4, 4).repeat(len(x), 1, 1, 1), groups=len(x))
        return functional.conv2d(x, w.reshape(-1, 16, 4, 4), stride=2, padding=x.shape[2] // 4 if varies else 1)

    model = Function(lambda x, w: convolve(x * w[0, :16, None, None], w))
    compiled = compiler(model, dynamic=True, fullgraph=True)
    for shape in [(2, 16, 9, 12), (3, 16, 10, 7)]:
        assert_within_twice_eagers_error(compiled, model, torch.randn(shape).bfloat16())
    assert bool(compiler.calls) == (not varies)


FUNCTIONS = {
    "a row's total": lambda x, w: (x @ w).square().mean(-1),
    "a column's peak": lambda x, w: (x @ w).tanh().amax((0, 1), keepdim=True),
    "a gate": lambda x, w: functional.silu(x @ w) * (x @ w.flip(0)),
    "halves": lambda x, w: (y := (x @ w + w[0]).chunk(2, -1))[0].sigmoid() * y[1] + x[..., :20],
    "both halves": lambda x, w: torch.stack((x @ w * x[..., :40]).relu().split(20, -1)),
    "a mask": lambda x, w: (x @ w).masked_fill(x[..., :1] > 0, -2.5).clamp(-3, 0.5),
    "an endless mask": lambda x, w: (x @ w).masked_fill(x[..., :1] > 0, -torch.inf).exp(),
    "either of two": lambda x, w: (y := x @ w) * ((x[..., :40] > 0) + (x[..., 24:] > 0)) * ((y > -9) + (y < 9)),
    "constants of other types": lambda x, w: x @ w * w.new_full([40], 5, dtype=bool) + w.new_full([], 2.7, dtype=int),
    "a product of itself": lambda x, w: (x @ x.mT / 8).exp2().sigmoid(),
    "its own sum": lambda x, w: (y := x @ w) - y.sum(-1, keepdim=True),
    "turned": lambda x, w: (x @ w).transpose(1, 2) * w[0, :, None] + (x @ w.neg()).permute(0, 2, 1),
    "mixed up": lambda x, w: (x @ w).transpose(0, 1) + x[..., :40].transpose(0, 1),
    "a line": lambda x, w: functional.conv1d(x, w.flatten()[:1152].view(24, 16, 3), padding=1).relu() + x[:, :1],
    "as it lies": lambda x, w: functional.conv1d(x, w[:24, :16, None]).relu()[1:].as_strided((40, 9), (3, 70)) * 2,
    "spread": lambda x, w: functional.conv_transpose2d(x.view(3, 16, 8, 8), w.reshape(16, 40, 2, 2), stride=2).abs(),
}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, nn.Parameter(torch.randn(64, 40).bfloat16() / 8)

    def forward(self, x):
        return self.function(x, self.w)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_follows_a_layer_keeps_its_meaning(compiler, name):
    model = Function(FUNCTIONS[name])
    with torch.no_grad():
        assert_within_twice_eagers_error(compiler(model, fullgraph=True), model, torch.randn(3, 16, 64).bfloat16())
    assert compiler.calls


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_lie_in_memory_as_eager_torchs_do(compiler, dynamic):
    def results(x, w):
        y, rows, matrix = functional.conv2d(x, w), x.view(-1, 16), w.view(16, -1)
        product, pairs = rows @ matrix, torch.view_as_complex(y.float().view(len(y), 16, -1, 2))
        turned = rows.T.repeat(9, 1).T + product
        return y.relu(), y.softmax(1)[:, :3], torch.view_as_real(pairs * 1j), turned, product, product.clone()

    arrays = torch.randn(2, 16, 8, 8).bfloat16(), torch.randn(16, 16, 3, 3).bfloat16() / 16
    got = compiler(results, dynamic=dynamic, fullgraph=True)(*arrays)
    torch.testing.assert_close(got, results(*arrays), rtol=0.03, atol=0.03, check_stride=True)
    assert got[-1].data_ptr() != got[-2].data_ptr()
    assert sorted(name for name, _ in compiler.calls) == ["conv2d", "gemm"]


def test_sizes_that_depend_on_the_data_and_transforms_are_left(compiler):
    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x)

    def results(x, w):
        some = x[x[:, 0, 0, 0] > 0]
        return some @ w, attend(some), torch.vmap(attend)(x[None])

    arrays = torch.randn(4, 2, 8, 32).bfloat16(), torch.randn(32, 32).bfloat16() / 8
    arrays[0][:, 0, 0, 0] = torch.tensor([1, -1, 1, 1])
    torch.testing.assert_close(compiler(results, fullgraph=True)(*arrays), results(*arrays), rtol=0.03, atol=0.03)
    assert compiler.calls == []


def test_frozen_products_that_share_an_input_are_joined(compiler):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(64, 96, bias=False), nn.Linear(64, 96, bias=False)

        def forward(self, x):
            return functional.silu(self.gate(x)) * self.up(x)

    model, config = Gated().bfloat16().eval(), {"freezing": True, "cpp.enable_concat_linear": True}
    with torch.no_grad(), torch.backends.mkldnn.flags(enabled=False), torch._inductor.config.patch(config):
        assert_within_twice_eagers_error(compiler(copy.deepcopy(model)), model, torch.randn(3, 16, 64).bfloat16())
    assert [name for name, _ in compiler.calls] == ["gemm"]
    assert re.search(r"silu\((gate|up)\)", compiler.calls[0][1])


@pytest.mark.parametrize("fill", [0, 2])
def test_grouped_rows_take_an_epilogue_unless_it_gives_masked_rows_a_value(compiler, fill):
    def experts(x, w, ends, hidden):
        gate, up = torch._grouped_mm(x, w.mT, ends).masked_fill(hidden, fill).chunk(2, -1)
        return functional.silu(gate) * up

    arrays = torch.randn(40, 64).bfloat16(), torch.randn(2, 48, 64).bfloat16() / 8, torch.tensor([8, 32]).int()
    arrays += (torch.arange(40)[:, None] >= 32,)
    torch.testing.assert_close(compiler(experts)(*arrays), experts(*arrays), rtol=0.03, atol=0.03)
    ((name, program),) = compiler.calls
    assert (name, "silu(" in (program or "")) == ("grouped_gemm", not fill)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_experts_weights_get_their_gradient_from_our_kernel(compiler, dtype):
    def experts(x, w, ends):
        return torch._grouped_mm(x, (w * 2).bfloat16().mT, ends)

    x, dy, ends = torch.randn(40, 64).bfloat16(), torch.randn(40, 48).bfloat16(), torch.tensor([8, 8, 40]).int()
    w = torch.randn(3, 48, 64, dtype=dtype, requires_grad=True)
    (got,) = torch.autograd.grad(compiler(experts)(x, w, ends), w, dy)
    expected = torch.stack([2 * dy[rows].double().T @ x[rows].double() for rows in map(slice, (0, 8, 8), (8, 8, 40))])
    torch.testing.assert_close(got.double(), expected, rtol=2**-8, atol=1e-4)
    assert [name for name, _ in compiler.calls] == ["grouped_gemm", "grouped_weight_grad"]


def test_heads_that_a_model_repeats_are_not_copied(compiler):
    def attend(q, k, v):
        k, v = (x[:, :, None].expand(2, 2, 3, 24, 32).reshape(2, 6, 24, 32) for x in (k, v))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    arrays = [torch.randn(2, heads, 24, 32).bfloat16() for heads in (6, 2, 2)]
    torch.testing.assert_close(compiler(attend)(*arrays), attend(*arrays), rtol=0.02, atol=0.02)
    assert "clone" not in compiler.left


def test_a_lone_head_of_keys_serves_all_the_queries(compiler):
    arrays, attend = [torch.randn(2, x, 24, 32).bfloat16() for x in (6, 1, 1)], functional.scaled_dot_product_attention
    torch.testing.assert_close(compiler(lambda *x: attend(*x))(*arrays), attend(*arrays), rtol=0.02, atol=0.02)
    assert [name for name, _ in compiler.calls] == ["attention"]


def test_the_attention_inside_torchs_own_layer_is_ours(compiler):
    model = nn.TransformerDecoderLayer(64, 2, 128, dropout=0, batch_first=True).bfloat16()
    inputs = torch.randn(2, 2, 24, 64).bfloat16()
    assert_within_twice_eagers_error(compiler(model), model, *inputs)
    assert [name for name, _ in compiler.calls].count("attention_backward") == 2


def test_it_says_what_it_leaves_and_why(compiler, caplog):
    x = torch.randn(4000, 64, dtype=torch.float64)
    with caplog.at_level(logging.INFO, "runtime"):
        torch.testing.assert_close(compiler(lambda x: (x.T @ x).relu())(x), (x.T @ x).relu())
    assert "0 of a graph's 1 products" in caplog.text
    assert "1 left to Inductor, of aten.mm.default: it is in torch.float64." in caplog.text


def test_what_it_saves_can_be_emitted_again_and_served_from(device, library, compiler, tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 32), nn.ReLU()).bfloat16(), torch.randn(8, 64).bfloat16()
    compiler.kernels = type(compiler.kernels)(library, tmp_path)
    with torch.no_grad():
        expected = compiler(model)(x)
        (design,) = (x for x in loader.load(tmp_path / "tiles.yaml").designs if not x.kernel.is_helper)
        bundle = runtime.load(tmp_path, compile=False)
        assert [x.spec["tile"] for x in bundle._store.named(design.kernel.name)] == [[*design.kernel.spec["tile"]]]
        compiler.kernels = type(compiler.kernels)(stand_in.library(bundle) if device == "cpu" else bundle)
        assert torch.equal(compiler(model)(x), expected)
        assert compiler.calls[0] == compiler.calls[1]
        compiler(model.half())(x.half())
        assert "addmm" in compiler.left


@pytest.mark.gpu
def test_it_runs_in_cuda_graphs_and_with_frozen_weights():
    torch._dynamo.reset()
    with torch.device("cuda"), torch.no_grad():
        model, options = Residual().bfloat16().eval(), {"freezing": True, "triton.cudagraphs": True}
        compiled = torch.compile(copy.deepcopy(model), backend=backend.compile_graph, options=options)
        for _ in range(3):
            assert_within_twice_eagers_error(compiled, model, torch.randn(2, 16, 11, 12).bfloat16())
