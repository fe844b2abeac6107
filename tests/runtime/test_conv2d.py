"""What a convolution launches, and what it refuses, against a recording driver."""

import re

import pytest

import codegen
import runtime
from codegen.config import loader
from codegen.product import catalog
from runtime.ops.conv2d.choose import Loader

from ..support.fake_gpu import Array
from ..support.helpers import design, library_of


@pytest.fixture
def jit(fake_gpu):
    return codegen.jit()


def convolve(call, x=(2, 9, 9, 8), w=(4, 3, 3, 8), **options):
    return call(*(Array(*y) if isinstance(y, tuple) else y for y in (x, w)), **options)


IMAGE = Array(2, 9, 9, 8)
PATCH = {"size": 3, "channels": 4}


@pytest.mark.parametrize(
    ("changes", "kind", "text"),
    [
        ({"x": (9, 8)}, ValueError, "must be [N, H, W, C]"),
        ({"w": (4, 8, 3), "layout": "nchw"}, ValueError, "must be [K, C, R, S]"),
        ({"w": (4, 8, 3, 3)}, ValueError, "x has 8 channels, and w has 3"),
        ({"w": Array(4, 3, 3, 8, dtype="fp32")}, TypeError, "pack_filter converts"),
        ({"w": (4, 10, 3, 8)}, ValueError, "the filter's height is 10"),
        ({"w": (4, 3, 0, 8)}, ValueError, "have a tap"),
        ({"dilation": (1, 5)}, ValueError, "the filter's width is 11"),
        ({"stride": 0}, ValueError, "stride must be a whole number from 1"),
        ({"stride": (1, 1, 1)}, ValueError, "stride must be"),
        ({"padding": -1}, ValueError, "padding must be a whole number from 0"),
        ({"padding": (1, 1, 1, 1)}, ValueError, "padding must be"),
        ({"padding": "full"}, ValueError, "padding must be"),
        ({"groups": 0}, ValueError, "groups must be"),
        ({"groups": 2, "w": (5, 3, 3, 4)}, ValueError, "5 filters"),
        ({"groups": 2, "w": (4, 3, 3, 4), "epilogue": "gate * up"}, ValueError, "in one group"),
        ({"layout": "chwn"}, ValueError, "layout must be"),
        ({"epilogue": "acc + bias[n]", "bias": Array(8)}, ValueError, "bias[n] needs [4]"),
        ({"epilogue": "acc + c[m, n]", "c": Array(98, 4)}, ValueError, "needs [2, 7, 7, 4]"),
        ({"epilogue": "acc * stride"}, ValueError, "'stride' is reserved"),
        ({"bias": Array(4)}, TypeError, "unexpected argument 'bias'"),
        ({"out": Array(2, 9, 9, 4)}, ValueError, "the result has [2, 7, 7, 4]"),
        ({"x": IMAGE, "w": (8, 1, 1, 8), "out": IMAGE}, ValueError, "out overlaps x"),
        (
            {"x": IMAGE, "w": (8, 1, 1, 8), "out": IMAGE, "epilogue": "acc + x[m, n]", "operands": {"x": IMAGE}},
            ValueError,
            "out overlaps x",
        ),
    ],
)
def test_a_bad_call_is_refused_before_any_launch(jit, fake_gpu, changes, kind, text):
    with pytest.raises(kind, match=re.escape(text)) as caught:
        convolve(jit.conv2d, **changes)
    assert isinstance(caught.value, runtime.Error)
    assert fake_gpu.launches == []
    assert convolve(jit.conv2d).shape == (2, 7, 7, 4)


@pytest.mark.parametrize(
    ("channels", "size", "options", "expected", "depth"),
    [
        (96, 1, {"stride": 2}, "im2col", 96),
        (128, 3, {"padding": [1, 1]}, "im2col", 9 * 128),
        (128, 3, {"stride": 9}, "gather", 9 * 128),
        (128, 3, {"padding": 129}, "gather", 9 * 128),
        (16, 3, {}, "gather", 9 * 16),
        (3, 7, {}, "gather", 49 * 4),
    ],
)
def test_the_loader_follows_the_geometry_and_taps_fold_into_k(jit, fake_gpu, channels, size, options, expected, depth):
    packed = jit.pack_filter(Array(64, channels, size, size, dtype="fp32"), dtype="bf16")
    fake_gpu.launches.clear()
    convolve(jit.conv2d, (2, 20, 20, channels), packed, **options)
    assert (Loader(fake_gpu.launches[-1]["loader"]).name.lower(), fake_gpu.launches[-1]["k"]) == (expected, depth)
    assert len(fake_gpu.launches) == 1 + (channels == 3)


@pytest.mark.parametrize(
    ("options", "text"),
    [({"dtype": "int8"}, "not int8"), ({"dtype": "fp16", "layout": "nchw"}, "letters o, i, h and w")],
)
def test_pack_filter_refuses_what_it_cannot_read(jit, options, text):
    with pytest.raises(runtime.Error, match=text):
        jit.pack_filter(Array(4, 8, 3, 3, dtype="fp32"), **options)


def test_depthwise_takes_the_direct_kernel_if_there_is_one(fake_gpu, tmp_path):
    general, direct = design("general", "conv2d"), design("direct", "conv2d", depthwise=True)
    both = library_of(tmp_path / "both", general, direct)
    for kernels in (library_of(tmp_path / "one", general), both):
        convolve(kernels.conv2d, w=(8, 3, 3, 1), groups=8)
    assert [x["kernel"] for x in fake_gpu.launches if "sm_90a" not in x["kernel"]] == ["general", "direct"]
    with pytest.raises(runtime.ArgumentError, match="'direct' is depthwise"):
        convolve(both["direct"])


@pytest.mark.parametrize("options", [{}, {"w": (8, 3, 3, 1), "groups": 8}])
def test_the_yaml_of_a_missing_kernel_serves_the_call(fake_gpu, tmp_path, options):
    options = {**options, "epilogue": "acc * r[m]", "r": Array(98, dtype="fp32"), "out_dtype": "fp32"}
    with pytest.raises(runtime.NoKernelError) as caught:
        convolve(library_of(tmp_path / "old", design()).conv2d, **options)
    (tmp_path / "tiles.yaml").write_text("kernels:" + str(caught.value).split("config:")[1])
    kernels = library_of(tmp_path / "new", *loader.load(tmp_path / "tiles.yaml").designs)
    assert convolve(kernels.conv2d, **options).dtype == "fp32"


def test_a_pointwise_kernel_takes_plain_products_and_leaves_the_rest(fake_gpu, tmp_path):
    kernels = library_of(tmp_path, design("general", "conv2d"), design("made", "conv2d", pointwise=True))
    for options in ({}, {"stride": 2}, {"padding": 1}):
        convolve(kernels.conv2d, w=(16, 1, 1, 8), **options)
    assert [x["kernel"] for x in fake_gpu.launches] == ["made", "general", "general"]
    convolve(kernels["general"], w=(16, 1, 1, 8))
    assert Loader(fake_gpu.launches[-1]["loader"]) is Loader.TILED
    with pytest.raises(ValueError, match="serves only 1x1 filters"):
        convolve(kernels["made"])


def test_a_patch_kernel_takes_its_own_geometry_and_leaves_the_rest_to_a_product(fake_gpu, tmp_path):
    kernels = library_of(tmp_path, design("general", "conv2d"), design("made", "conv2d", patch=PATCH))
    own = {"w": (8, 3, 3, 4), "groups": 2}
    others = [{"stride": 2}, {"dilation": 2}, {"stride": (1, 2)}, {"w": (8, 3, 1, 4)}, {"w": (4, 3, 3, 4)}]
    for changes in ({}, {"padding": (2, 0)}, *others, {"w": (4, 3, 3, 8), "groups": 1}):
        convolve(kernels.conv2d, **own | changes)
    assert [x["kernel"] for x in fake_gpu.launches if "sm_90a" not in x["kernel"]] == ["made"] * 2 + ["general"] * 6
    with pytest.raises(runtime.ArgumentError, match="'made' serves only 3x3 filters at stride 1"):
        convolve(kernels["made"], **own, stride=2)


def test_a_patch_kernel_reads_torchs_filters_as_they_lie(fake_gpu, tmp_path):
    kernels = library_of(tmp_path, design("made", "conv2d", patch=PATCH))
    convolve(kernels.conv2d, w=Array(8, 3, 3, 4, strides=(36, 3, 1, 9)), groups=2)
    (launch,) = fake_gpu.launches
    assert [launch[f"filter_{axis}step"] for axis in ("", "row_", "column_", "channel_")] == [36, 3, 1, 9]


@pytest.mark.parametrize(("height", "tile"), [(7, "112"), (8, "128"), (14, "112"), (64, "128")])
def test_of_several_patch_kernels_the_one_whose_lines_divide_the_image_is_chosen(fake_gpu, tmp_path, height, tile):
    designs = [design(f"m{m}", "conv2d", patch=PATCH, tile=[m, 32, 16]) for m in (112, 128)]
    convolve(library_of(tmp_path, *designs).conv2d, (256, height, 16, 160), (160, 3, 3, 4), groups=40, padding=1)
    (launch,) = fake_gpu.launches
    assert launch["kernel"] == f"m{tile}"
    assert launch["blocks"] % 5 == 0  # so that each keeps to one of the five tiles along the filters


@pytest.mark.parametrize(("channels", "filters"), [(72, 40), (88, 48), (104, 56), (96, 32), (144, 32)])
def test_pixels_that_straddle_sectors_are_cut_among_fewer_tiles(jit, channels, filters):
    plan = jit.plan("conv2d", Array(64, 56, 56, channels), Array(channels, 3, 3, 1), groups=channels, padding=1)
    assert f"x{filters}x16" in plan.kernel


def test_a_pointwise_layer_is_shortlisted_for_its_pixels_alignment(jit, monkeypatch):
    layers, real = [], catalog._shortlist
    monkeypatch.setattr(catalog, "_shortlist", lambda layer, *rest: layers.append(layer) or real(layer, *rest))
    jit.plan("conv2d", Array(64, 7, 7, 888), jit.pack_filter(Array(888, 888, 1, 1)))
    assert {layer.alignments[:2] for layer in layers} == {(16, 128)}
