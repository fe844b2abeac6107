"""The gradients of convolutions through `wrap`, against those of torch's own."""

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
LAYOUTS = {3: "ncl", 4: "nchw", 5: "ncdhw"}

# The image, the filters, and the options.
GEOMETRIES = {
    "plain": ((2, 64, 9, 10), (24, 64, 3, 3), {"padding": 1}),
    "stem": ((2, 3, 20, 17), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "shortcut": ((2, 16, 8, 9), (32, 16, 1, 1), {"stride": 2}),
    "uneven": ((1, 12, 17, 14), (10, 12, 2, 3), {"stride": (3, 2), "padding": (2, 0), "dilation": (2, 3)}),
    "dilated": ((1, 8, 15, 15), (8, 8, 3, 3), {"stride": 2, "padding": 7, "dilation": 2}),
    "groups": ((2, 24, 7, 8), (12, 8, 3, 3), {"padding": 1, "groups": 3}),
    "depthwise": ((2, 16, 8, 8), (16, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 16}),
    "same": ((8, 6, 7), (8, 8, 2, 4), {"padding": "same"}),
    "wide": ((2, 40, 10, 12), (128, 40, 3, 3), {"stride": 2, "padding": 1}),
    "wide volume": ((1, 16, 3, 6, 5), (64, 16, 3, 2, 3), {"stride": 2, "padding": 1}),
    "line": ((2, 8, 33), (16, 4, 5), {"stride": 2, "padding": 2, "groups": 2}),
    "volume": ((2, 64, 4, 5, 6), (24, 64, 3, 3, 3), {"padding": 1}),
    "tubes": ((1, 3, 7, 12, 11), (16, 3, 3, 5, 4), {"stride": (3, 2, 2), "padding": (1, 2, 0), "dilation": (2, 1, 1)}),
    "grouped volume": ((2, 24, 5, 4, 6), (12, 8, 2, 3, 3), {"stride": 2, "padding": 1, "groups": 3}),
}


def inputs_for(geometry, dtype=torch.bfloat16):
    x, w, options = GEOMETRIES[geometry]
    arrays = {"x": leaf(*x, dtype=dtype), "w": leaf(*w, dtype=dtype, scale=0.05), "bias": leaf(w[0], dtype=dtype)}
    if geometry.startswith("wide"):
        arrays["w"] = arrays["w"].detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()
    return arrays | options


def ours(kernels):
    def call(x, w, **options):
        return [
            getattr(kernels, f"conv{w.ndim - 2}d")(
                x, w, layout=LAYOUTS[w.ndim], epilogue="tanh(acc + bias[n])", **options
            )
        ]

    return call


def torchs(x, w, **options):
    return [getattr(functional, f"conv{w.ndim - 2}d")(x, w, **options).tanh()]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_a_gradient_is_within_twice_torchs_own_error(kernels, geometry):
    inputs = inputs_for(geometry)
    got, theirs = gradients(ours(kernels), inputs), gradients(torchs, inputs)
    assert_close(got, expected := gradients(torchs, inputs, torch.float64))
    for name in "xw":
        assert (got[name] - expected[name]).norm() <= 2 * (theirs[name] - expected[name]).norm()


@pytest.mark.parametrize("geometry", [x for x in GEOMETRIES if x not in ("same", "line")])
def test_a_transposed_convolution_is_torchs_and_has_its_gradients(kernels, geometry):
    def fused(x, w, **options):
        convolve = getattr(kernels, f"conv_transpose{w.ndim - 2}d")
        return [convolve(x, w, layout=LAYOUTS[w.ndim], epilogue="tanh(acc + bias[n]) * c[m, n]", **options)]

    def plain(x, w, c=1, **options):
        return [getattr(functional, f"conv_transpose{w.ndim - 2}d")(x, w, **options).tanh() * c]

    inputs, (image, filters, options) = inputs_for(geometry), GEOMETRIES[geometry]
    inputs["x"], inputs["output_padding"] = (
        leaf(image[0], filters[0], *image[2:], dtype=torch.bfloat16),
        int("stride" in options),
    )
    inputs["bias"] = leaf(image[1], dtype=torch.bfloat16)
    inputs["c"] = leaf(*plain(**inputs)[0].shape, dtype=torch.bfloat16)
    exact = plain(**{name: x.double() if torch.is_tensor(x) else x for name, x in inputs.items()})
    assert_close({"out": fused(**inputs)[0]}, {"out": exact[0]})
    assert_close(gradients(fused, inputs), gradients(plain, inputs, torch.float64))


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_a_programs_outputs_and_operands_have_gradients_in_either_layout(kernels, layout):
    def fused(x, w, skip, r, **options):
        x, w, skip = (y.movedim(1, -1) if layout == "nhwc" else y for y in (x, w, skip))
        source = "y = silu(gate) * up * r[m] + skip[m, n]; total[n] = sum(y); squares[m] = sum(y * y); y"
        result = kernels.conv2d(x, w, layout=layout, epilogue=source, skip=skip, r=r, **options)
        return [result.out.movedim(-1, 1) if layout == "nhwc" else result.out, result.total, result.squares]

    def plain(x, w, skip, r, **options):
        gate, up = functional.conv2d(x, w, **options).chunk(2, 1)
        y = functional.silu(gate) * up * r[:, None] + skip
        return [y, y.sum((0, 2, 3)), y.square().sum(1)]

    inputs = inputs_for("plain", torch.float16) | {"skip": leaf(1, 12, 9, 10), "r": leaf(2, 9, 10)}
    del inputs["bias"]
    assert_close(gradients(fused, inputs, used=range(3)), gradients(plain, inputs, torch.float64, range(3)))


def test_compiled_with_dynamic_shapes_it_is_one_graph_and_passes_opcheck(kernels):
    inputs, compiled = (
        inputs_for("stem"),
        torch.compile(ours(kernels), fullgraph=True, dynamic=True, backend="aot_eager"),
    )
    assert_close(gradients(compiled, inputs), gradients(torchs, inputs, torch.float64))
    assert_opcheck_passes(lambda: ours(kernels)(**inputs))


@pytest.mark.parametrize("geometry", ["stem", "same", "line"])
def test_in_fp32_the_gradients_have_its_accuracy(kernels, geometry):
    inputs = inputs_for(geometry, torch.float32)
    got, expected = gradients(ours(kernels), inputs), gradients(torchs, inputs, torch.float64)
    assert all((got[name] - exact).norm() < 2e-6 * exact.norm() for name, exact in expected.items())


@pytest.mark.parametrize("geometry", ["plain", "shortcut", "depthwise", "wide", "tubes", "grouped volume"])
def test_a_bundle_with_backward_has_the_kernels_that_training_takes(device, tmp_path, geometry):
    op = f"conv{len(GEOMETRIES[geometry][1]) - 2}d"
    keys = f"op: {op}, depthwise: {geometry == 'depthwise'}, epilogue: 'tanh(acc + bias[n])', backward: true"
    (tmp_path / "tiles.yaml").write_text(f"kernels: [{{name: layer, dtype: bf16, {keys}}}]")
    library = library_of(tmp_path / "bundle", *loader.load(tmp_path / "tiles.yaml").designs)
    kernels = runtime.torch.wrap(stand_in.library(library, plans=True) if device == "cpu" else library)
    inputs = inputs_for(geometry)
    assert_close(gradients(ours(kernels), inputs), gradients(torchs, inputs, torch.float64))
    if device == "cpu":
        dx = "layer_dx" + {"depthwise": "_depthwise", "wide": "_turned"}.get(geometry, "")
        assert {"layer_step1", dx, "layer_dw"} <= {x.name for x in library.launched}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "same"}, "no padding='same'"),
        ({"stride": 2, "output_padding": 2}, "less than the stride"),
        ({"padding": 9}, "must not exceed the output"),
        ({"groups": 3}, "make 3 group"),
        ({"stride": 64}, "at most 1,024"),
        ({"epilogue": "acc + m"}, "a function of acc"),
    ],
)
def test_a_transposed_convolution_says_what_is_wrong(options, message):
    with pytest.raises(runtime.ArgumentError, match=message):
        stand_in.library().conv_transpose2d(torch.ones(1, 4, 4, 8), torch.ones(8, 3, 3, 8), **options)


def test_a_filters_gradient_checks_the_shape_of_the_outputs():
    x = torch.ones(1, 8, 8, 8, dtype=torch.float16)
    with pytest.raises(runtime.ArgumentError, match=r"this convolution gives \[1, 6, 6, 8\]"):
        stand_in.library().conv2d_filter_grad(x, x, 3)


@pytest.mark.gpu
def test_a_volumes_filter_can_be_packed():
    kernels, x, w = codegen.jit(), torch.randn(2, 5, 6, 7, 20).half().cuda(), torch.randn(24, 20, 3, 2, 3).cuda() / 16
    got = kernels.conv3d(x, packed := kernels.pack_filter(w, layout="oidhw", dtype="fp16"), padding=((2, 0), 0, 1))
    exact = functional.conv3d(functional.pad(x.double().movedim(-1, 1), (1, 1, 0, 0, 2, 0)), w.half().double())
    assert_close({"out": got.movedim(-1, 1)}, {"out": exact})
    with pytest.raises(runtime.ArgumentError, match="packed for conv3d"):
        kernels.conv2d(x[0], packed)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 4, 4, 4, 8), {"stride": (1, 2)}, "or three of them"),
        ((1, 4, 4, 4, 8), {"layout": "nhwc"}, "'ndhwc' or 'ncdhw'"),
        ((1, 2, 4, 4, 8), {}, "filter's depth is 3"),
        ((4, 4, 8), {}, r"must be \[N, D, H, W, C\]"),
        ((1, 4, 4, 4, 8), {"padding": (0, 2**14, 0)}, r"less than 2\^15"),
    ],
)
def test_a_convolution_of_volumes_says_what_is_wrong(shape, options, message):
    with torch.device("meta"), pytest.raises(runtime.ArgumentError, match=message):
        stand_in.library(plans=True).conv3d(torch.ones(shape), torch.ones(8, 3, 3, 3, 8), **options)
