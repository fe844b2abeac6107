"""Convolution's geometries, layouts and edges, through the JIT, against torch in float64."""

import concurrent.futures
import math
import random

import pytest

from ..support.gpu import GUARD, poisoned, randn
from ..support.helpers import design, library_of

pytestmark = pytest.mark.gpu


def exact(x, w, stride=1, padding=((0, 0), (0, 0)), dilation=1, groups=1):
    import torch

    (top, bottom), (left, right) = padding
    x = torch.nn.functional.pad(x.permute(0, 3, 1, 2), (left, right, top, bottom))
    return torch.nn.functional.conv2d(x, w.permute(0, 3, 1, 2), None, stride, 0, dilation, groups).permute(0, 2, 3, 1)


def assert_convolves(got, x, w, finish=lambda acc: acc, **geometry):
    """Within the output's rounding, and the accumulation's."""
    x, w = x.double(), w.double()
    expected = finish(exact(x, w, **geometry))
    slack = exact(x.abs(), w.abs(), **geometry) * 2**-24 * (8 + math.sqrt(w[0].numel()))
    assert got.shape == expected.shape
    wrong = ~((got.double() - expected).abs() <= 2**-8 * expected.abs() + 2 * slack + 2**-22)
    assert not wrong.any(), f"{list(x.shape)} by {list(w.shape)}, {geometry}: {wrong.nonzero()[0].tolist()}"


def check(jit, x, w, sms=None, **geometry):
    out, buffer = poisoned(*exact(x.double(), w.double(), **geometry).shape)
    for filters in (w, jit.pack_filter(w, layout="ohwi")):
        jit.conv2d(x, filters, out=out.fill_(math.nan), sms=sms, **geometry)
        assert_convolves(out, x, w, **geometry)
        assert buffer.isnan().sum() == 2 * GUARD


def pad(amount):
    return (amount, amount), (amount, amount)


@pytest.mark.parametrize("seed", range(6))
def test_drawn_geometries_match_torch(jit, torch, seed):
    draw = random.Random(seed)
    for _ in range(20):
        groups, channels, filters = draw.choice([1, 1, 1, 2, 5]), draw.choice([1, 3, 4, 8, 20, 64, 64, 128]), 1
        if draw.random() < 0.2:
            groups, channels = draw.choice([3, 8, 40]), 1
        else:
            filters = draw.choice([1, 5, 24, 64, 136])
        taps, stride, dilation = ([draw.choice(x) for _ in "hw"] for x in ([1, 1, 2, 3, 3, 7], [1, 1, 2, 3], [1, 1, 2]))
        padding = tuple((draw.choice([0, 0, 1, 4]), draw.choice([0, 0, 1, 4])) for _ in "hw")
        sizes = [
            max(1, (r - 1) * d + 1 - sum(p)) + draw.choice([0, 5, 17])
            for r, d, p in zip(taps, dilation, padding, strict=True)
        ]
        x, w = randn(draw.randint(1, 4), *sizes, groups * channels), randn(groups * filters, *taps, channels)
        check(
            jit, x, w, draw.choice([None, None, 1, 7]), stride=stride, padding=padding, dilation=dilation, groups=groups
        )


@pytest.mark.parametrize(("channels", "stride"), [(1, 1), (4, 2), (12, 1), (32, 1)])
def test_a_patch_kernel_takes_any_image_padding_and_sm_limit(torch, arch, tmp_path, channels, stride):
    patch, draw = {"size": 3, "stride": stride, "channels": channels}, random.Random(channels)
    kernels = library_of(tmp_path, design(op="conv2d", arch=arch, patch=patch))
    for _ in range(20):
        groups, padding = (
            draw.choice([2, 3, 16, 41]),
            tuple((draw.choice([0, 1, 5]), draw.choice([0, 2])) for _ in "hw"),
        )
        sizes = [max(1, 3 - sum(p)) + draw.choice([0, 7, 40]) for p in padding]
        x, w = randn(draw.choice([1, 30]), *sizes, groups * channels), randn(groups * channels, 3, 3, channels)
        check(kernels, x, w, draw.choice([None, None, 1, 7]), stride=stride, padding=padding, groups=groups)


@pytest.mark.parametrize(("first", "pitch", "step"), [(0, 8, 1), (2, 10, 1), (1, 10, 1), (0, 9, 1), (0, 16, 2)])
def test_a_patch_kernel_takes_filters_whose_pairs_are_not_words(torch, tmp_path, first, pitch, step):
    kernels = library_of(tmp_path, design(op="conv2d", patch={"size": 3, "channels": 8}))
    x, w = randn(2, 11, 20, 40), poisoned(40, 3, 3, pitch)[0][..., first : first + 8 * step : step]
    out = kernels.conv2d(x, w.copy_(randn(40, 3, 3, 8)), padding=1, groups=5)
    assert_convolves(out, x, w, padding=pad(1), groups=5)


@pytest.mark.parametrize("channels", [1, 4, 12])
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_patch_kernel_keeps_an_infinity_within_its_group(torch, tmp_path, arch, channels, value):
    kernels = library_of(tmp_path, design(op="conv2d", arch=arch, patch={"size": 3, "channels": channels}))
    x, w = randn(2, 11, 20, 8 * channels), randn(8 * channels, 3, 3, channels)
    dirty, reached = x.clone(), torch.zeros(x.shape, dtype=torch.bool, device="cuda")
    dirty[1, 5, 16, 3 * channels] = value
    reached[1, 4:7, 15:18, 3 * channels : 4 * channels] = True
    out = kernels.conv2d(dirty, w, padding=1, groups=8)
    assert torch.equal(~out.isfinite(), reached)
    assert out.isnan().any() == math.isnan(value)
    assert_convolves(out.masked_fill(reached, 0), x, w, lambda acc: acc * ~reached, padding=pad(1), groups=8)


def test_dilation_gives_the_whole_output(jit, torch):
    out = jit.conv2d(randn(1, 9, 9, 8).fill_(1), randn(4, 3, 3, 8).fill_(1), dilation=2)
    assert out.shape == (1, 5, 5, 4)
    assert (out == 72).all()


@pytest.mark.parametrize("channels", [1, 3, 9, 64])
@pytest.mark.parametrize(
    ("sizes", "taps", "geometry"),
    [
        ((13, 20), (3, 2), {"stride": (2, 3), "padding": ((1, 1), (2, 2)), "dilation": (2, 3)}),
        ((20, 20), (7, 7), {}),
        ((30, 30), (3, 3), {"stride": 9}),
        ((4, 4), (3, 3), {"padding": pad(130), "stride": 8}),
        ((4, 4), (3, 3), {"padding": pad(127), "stride": 8}),
        ((143, 145), (3, 3), {"dilation": 70}),
        ((33, 35), (32, 32), {}),
    ],
    ids=str,
)
def test_at_and_beyond_what_tma_can_express(jit, torch, channels, sizes, taps, geometry):
    check(jit, randn(1, *sizes, channels), randn(5, *taps, channels), **geometry)


@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 1, pad(1)), (4, 1, ((1, 2),) * 2), (3, 2, ((0, 1),) * 2)])
def test_same_padding(jit, torch, size, stride, padding):
    x, w = randn(2, 10, 10, 8), randn(8, size, size, 8)
    assert_convolves(jit.conv2d(x, w, stride=stride, padding="same"), x, w, stride=stride, padding=padding)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (64, 1), (16, 16)])
@pytest.mark.parametrize("channels_last", [True, False])
def test_nchw_keeps_torchs_memory_format(jit, torch, channels, groups, channels_last):
    style = torch.channels_last if channels_last else torch.contiguous_format
    x, w = (x.contiguous(memory_format=style) for x in (randn(2, channels, 9, 11), randn(16, channels // groups, 3, 3)))
    options = {"layout": "nchw", "padding": 1, "groups": groups}
    for filters in (w, jit.pack_filter(w.float(), dtype=torch.bfloat16)):
        out = jit.conv2d(x, filters, **options)
        assert out.is_contiguous(memory_format=style)
        assert_convolves(*(y.permute(0, 2, 3, 1) for y in (out, x, w)), padding=pad(1), groups=groups)
    assert (jit.plan("conv2d", x, filters, **options).repacks == ()) == (channels_last and channels > 3)


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("kind", ["beside NaN", "misaligned", "cropped", "broadcast"])
@pytest.mark.parametrize("groups", [1, 64])
def test_awkward_views(jit, torch, which, kind, groups):
    arrays = [randn(2, 6, 7, 64), randn(64, 3, 3, 64 // groups), poisoned(2, 6, 7, 64)[0]]
    n, h, w, c = arrays[which].shape
    buffer = poisoned(n, h + (kind == "cropped"), w + (kind == "cropped"), 2 * c)[0]
    view = buffer[:, :h, :w, 1 : c + 1] if kind == "misaligned" else buffer[:, :h, :w, :c]
    arrays[which] = view.copy_(arrays[which])
    if kind == "broadcast" and which < 2:
        arrays[which] = view[:, :1].expand(n, h, w, c)
    jit.conv2d(*arrays[:2], out=arrays[2], padding=1, groups=groups)
    assert_convolves(arrays[2], *arrays[:2], padding=pad(1), groups=groups)
    assert (~buffer.isnan()).sum() == view.numel()


@pytest.mark.parametrize(("channels", "groups"), [(8, 1), (64, 1), (8, 8)])
def test_no_offset_is_32_bit(jit, torch, channels, groups):
    memory = torch.empty(2**31 + 2**27, dtype=torch.bfloat16, device="cuda")
    x = memory.as_strided((1, 17, 3, channels), (0, 2**27, channels, 1)).copy_(randn(1, 17, 3, channels))
    w, out = randn(8, 1, 3, channels // groups), memory.as_strided((1, 17, 1, 8), (0, 2**27, 8, 1), 1024)
    assert_convolves(jit.conv2d(x, w, groups=groups, out=out), x, w, groups=groups)


@pytest.mark.parametrize("groups", [1, 2, 128])
def test_a_folded_batch_norm_a_residual_in_place_and_a_mask(jit, torch, groups):
    x, w = randn(3, 9, 10, 128), randn(128, 3, 3, 128 // groups, scale=0.1)
    scale, shift, mask = randn(128, dtype="fp32"), randn(128, dtype="fp32"), randn(3, 1, 10)
    residual = randn(3, 9, 10, 128)
    formula, before = "relu6(acc * scale[n] + shift[n] + residual[m, n]) * mask[m]", residual.double()
    operands = {"scale": scale.clamp_(-1, 1), "shift": shift, "residual": residual, "mask": mask.clamp_(-1, 1)}
    jit.conv2d(x, w, padding=1, groups=groups, epilogue=formula, out=residual, **operands)

    def finish(acc):
        return (acc * scale + shift + before).clamp(0, 6) * mask[..., None]

    assert_convolves(residual, x, w, finish, padding=pad(1), groups=groups)


@pytest.mark.parametrize("options", [{"schedule": "stream_k"}, {"splits": 5}, {}], ids=str)
@pytest.mark.parametrize("channels", [512, 504])
def test_a_small_image_with_many_channels_shares_its_tiles(jit, torch, options, channels):
    x, w = randn(2, 7, 7, channels), randn(128, 3, 3, channels)
    assert jit.plan("conv2d", x, w, padding=1, **options).schedule != "data_parallel"
    out = jit.conv2d(x, w, padding=1, **options)
    assert_convolves(out, x, w, padding=pad(1))
    assert all(torch.equal(jit.conv2d(x, w, padding=1, **options), out) for _ in range(20))


def test_empty_problems(jit, torch):
    assert jit.conv2d(randn(0, 5, 5, 8), randn(4, 3, 3, 8)).shape == (0, 3, 3, 4)
    assert jit.conv2d(randn(1, 5, 5, 8), randn(0, 3, 3, 8)).shape == (1, 3, 3, 0)
    for x, w in [(randn(1, 2, 2, 0), randn(4, 3, 3, 0)), (randn(1, 0, 2, 8), randn(4, 3, 3, 8))]:
        assert (jit.conv2d(x, w, padding=2, out=poisoned(1, x.shape[1] + 2, 4, 4)[0]) == 0).all()


def test_threads_and_shapes_share_a_packed_filter(jit, torch):
    w, images = randn(16, 3, 3, 3), [randn(1, 8 + size, 20, 3) for size in range(8)]
    packed = jit.pack_filter(w, layout="ohwi")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda x: jit.conv2d(x, packed), images))
    for out, x in zip(outs, images, strict=True):
        assert_convolves(out, x, w)


def test_cupy_gets_a_channels_last_result(jit, torch):
    cupy = pytest.importorskip("cupy")
    x, w = randn(2, 9, 11, 8, dtype="fp16"), randn(16, 3, 3, 8, dtype="fp16")
    images, filters = (cupy.from_dlpack(y).transpose(0, 3, 1, 2) for y in (x, w))
    out = jit.conv2d(images, jit.pack_filter(filters), layout="nchw").transpose(0, 2, 3, 1)
    assert out.flags.c_contiguous
    assert_convolves(torch.from_dlpack(out), x, w)
