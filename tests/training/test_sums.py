"""A sum of products through `wrap`, against torch's own."""

import pytest

import runtime

torch = pytest.importorskip("torch")

from ..support import stand_in  # noqa: E402
from ..support.torch_programs import leaf  # noqa: E402
from .compare import assert_close, assert_opcheck_passes, gradients  # noqa: E402

# The shapes of x, w, xa and b.
SHAPES = {
    "adapter": ((70, 64), (64, 48), (70, 16), (16, 48)),
    "odd rank": ((3, 9, 64), (64, 50), (3, 9, 5), (5, 50)),
    "long": ((33, 24), (24, 48), (33, 200), (200, 48)),
    "one for each batch": ((9, 64), (64, 48), (3, 9, 8), (3, 8, 48)),
    "a row": ((64,), (64, 48), (16,), (16, 48)),
    "a column": ((9, 64), (64,), (9, 16), (16,)),
}


def inputs_for(case):
    return {
        name: leaf(*shape, dtype=torch.float16, scale=0.3)
        for name, shape in zip(("x", "w", "xa", "b"), SHAPES[case], strict=True)
    }


def torchs(x, w, xa, b):
    return [(x @ w + xa @ b).tanh()]


def ours(kernels):
    return lambda x, w, xa, b: [kernels.gemm((x, xa), (w, b), epilogue="tanh(acc)")]


@pytest.mark.parametrize("case", SHAPES)
def test_each_factor_has_its_gradient(kernels, case):
    inputs = inputs_for(case)
    assert_close({"out": ours(kernels)(**inputs)[0]}, {"out": torchs(*(x.double() for x in inputs.values()))[0]})
    assert_close(gradients(ours(kernels), inputs), gradients(torchs, inputs, torch.float64))


def test_an_adapter_trains_on_a_quantized_weight_under_a_gate(kernels):
    weight = runtime.QuantizedWeight.from_codes(
        torch.randint(16, (128, 96)), torch.rand(1, 96).half() / 32, group_size=128
    )

    def fused(x, down, up):
        return [kernels.gemm((x, kernels.gemm(x, down.T)), (weight, up.T), epilogue="silu(gate) * up")]

    def plain(x, down, up):
        gate, other = (x @ weight.dequantize().to(x) + x @ down.T @ up.T).chunk(2, -1)
        return [torch.nn.functional.silu(gate) * other]

    shapes = {"x": (40, 128), "down": (8, 128), "up": (96, 8)}
    inputs = {name: leaf(*shape, dtype=torch.float16, scale=0.3) for name, shape in shapes.items()}
    assert_close(gradients(fused, inputs), gradients(plain, inputs, torch.float64))


def test_compiled_with_dynamic_shapes_it_is_one_graph_and_passes_opcheck(kernels):
    inputs, compiled = (
        inputs_for("adapter"),
        torch.compile(ours(kernels), fullgraph=True, dynamic=True, backend="aot_eager"),
    )
    assert_close(gradients(compiled, inputs), gradients(torchs, inputs, torch.float64))
    assert_opcheck_passes(lambda: ours(kernels)(**inputs))


@pytest.mark.parametrize("case", SHAPES)
def test_only_an_odd_or_a_long_row_major_addend_is_copied(case):
    library, (x, w, xa, b) = stand_in.library(plans=True), (y.detach() for y in inputs_for(case).values())
    library.gemm((x, xa), (w, b))
    copies = {kernel.op for kernel in library.launched} - {"gemm"}
    assert copies == {"odd rank": {"pad_channels"}, "long": {"repack"}}.get(case, set())


@pytest.mark.parametrize(
    ("rank", "by_columns", "dtype", "staged"),
    [
        (16, True, torch.float16, True),
        (200, False, torch.float16, True),
        (16, False, torch.float16, False),
        (4, True, torch.float16, False),
        (16, True, torch.bfloat16, False),
    ],
)
def test_a_pair_goes_through_the_stages_unless_only_they_need_a_copy(rank, by_columns, dtype, staged):
    library, x, b = stand_in.library(plans=True), torch.zeros(512, 512).half(), torch.zeros(512, rank, dtype=dtype)
    library.gemm((x, b.clone()), (x.T, b.T if by_columns else b.T.contiguous()))
    assert ["staged_addends" in kernel.spec for kernel in library.launched if kernel.op == "gemm"] == [staged]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w, xa, b: ((x, xa), w), "tuples of one length"),
        (lambda x, w, xa, b: ((x,) * 5, (w,) * 5), "1 to 4"),
        (lambda x, w, xa, b: ((x, xa), (w, b.T)), "must agree about K"),
        (lambda x, w, xa, b: ((x, xa[1:]), (w, b)), "first pair's M and N"),
        (lambda x, w, xa, b: ((x, xa[0]), (w, b)), "first pair's M and N"),
        (lambda x, w, xa, b: ((x, xa.float()), (w, b.float())), "both must be fp16"),
        (lambda x, w, xa, b: ((x, xa), (w, runtime.Scaled(b.to(torch.int8), b[:1]))), "only the first pair"),
    ],
)
def test_what_is_no_sum_of_products_is_told_why(change, message):
    with pytest.raises((runtime.ArgumentError, runtime.ArgumentTypeError), match=message):
        stand_in.library().gemm(*change(*(x.detach() for x in inputs_for("adapter").values())))
