"""Architectures: their rules, bundles that hold several, and which kernel a device gets."""

import json

import pytest

import codegen
import runtime
from codegen.errors import ConfigError, RuleError
from codegen.helpers import helper
from codegen.render import render
from runtime.compile import cache, toolchain
from runtime.core import archs
from runtime.core.driver import Device

from ..support.fake_gpu import Array, FakeGpu
from ..support.helpers import design, library_of


def kernel(keys, top=""):
    return f"{top}\nkernels: [{{name: it, {keys}}}]"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            "arch: sm_80, cluster: [2, 1]",
            r"cluster: kernels for sm_80 have no clusters.* nearest that works is \[1, 1\]",
        ),
        ("arch: sm_120, pingpong: true", "pingpong: kernels for sm_120 have one team"),
        ("arch: sm_86, tile: 128x256x64, stages: 3", "147,456 bytes.* sm_86 has 101,376. Use 2"),
        ("arch: sm_80, tile: 128x256x64, stages: 4", "196,608 bytes.* sm_80 has 166,912. Use 3"),
        ("arch: sm_89, tile: 128x128x128", "tile K is 128.* must be 32 or 64"),
        ("arch: sm_89, tile: 128x128x32, warps: [3, 1]", r"3 warps along M cover 48.* nearest that works is \[4, 1\]"),
        ("arch: sm_89, tile: 256x256x32, warps: [2, 4]", "needs 256 registers a thread for its accumulators"),
        (
            "arch: sm_80, tile: 128x256x64, warps: 8x1, cluster: 2x1",
            "Leave out cluster and warps, for sm_80's defaults",
        ),
        ("arch: sm_89, tile: 128x256x64, warps: 8x1, stages: 4", r"\[128, 192, 64\], with stages: auto"),
        ("arch: sm_75", r"'sm_75' is not known. Choose from: sm_90a \(H100, H200\), sm_80 \(A100\)"),
        ("arch: []", "arch: the list is empty"),
    ],
)
def test_what_an_architecture_lacks_is_refused_by_name(load, keys, message):
    with pytest.raises(ConfigError, match=message):
        load(kernel(f"op: gemm, dtype: bf16, {keys}"))


def test_fp8_needs_ada():
    with pytest.raises(RuleError, match="sm_86 cannot multiply fp8"):
        design(dtype="e4m3", arch="sm_86")
    assert design(dtype="e4m3", arch="sm_89").kernel.arch == "sm_89"


def test_warps_set_the_layout_of_the_tile(load, command):
    load(kernel("op: gemm, dtype: fp16, arch: sm_80, tile: 128x64x32, warps: [4, 2]"))
    (explained,) = json.loads(command("explain", "--json", "--shape", "4096x4096x4096").out)["kernels"]
    assert explained["layout"][5] == {"warps": [5, 6], "rows": [[32, 64]], "columns": [32, 64]}
    assert (explained["budget"]["threads"], explained["schedule"]["sms"]) == (256, 108)
    assert "warp 7" in command("explain", "--shape", "512x512x4096").out


def test_a_list_of_architectures_makes_each_kernel_for_each_that_can_have_it(load):
    config = load(kernel("op: gemm, dtype: e4m3", "arch: [sm_90a, sm_80, sm89]"))
    assert [(x.kernel.name, x.kernel.arch) for x in config.designs] == [("it_sm_90a", "sm_90a"), ("it_sm_89", "sm_89")]
    assert ["sm_80 cannot multiply fp8" in reason for reason in config.skipped] == [True]
    (own,) = load(kernel("op: gemm, dtype: fp16, arch: sm_86", "arch: [sm_90a, sm_80]")).designs
    assert (own.kernel.name, own.kernel.arch) == ("it", "sm_86")


@pytest.mark.parametrize(
    ("capability", "chosen", "helper"),
    [
        ((9, 0), "it_sm_90a", "sm_90a"),
        ((8, 0), "it_sm_80", "sm_80"),
        ((8, 9), "it_sm_86", None),
        ((12, 1), "it_sm_120", "sm_120"),
    ],
)
def test_a_device_gets_the_kernel_that_it_can_run(load, here, monkeypatch, capability, chosen, helper):
    """An A100's kernel needs more shared memory than an Ada card has."""
    gpu = FakeGpu(monkeypatch, capability)
    designs = load(kernel("op: gemm, dtype: bf16", "arch: [sm_90a, sm_80, sm_86, sm_120]")).designs
    library_of(here / "bundle", *designs)["it"](Array(64, 65), Array(64, 65).T)
    assert gpu.launches[-1]["kernel"] == chosen
    assert gpu.launches[0]["kernel"] in ([f"repack_{helper}"] if helper else ["repack_sm_80", "repack_sm_86"])


@pytest.mark.parametrize(("capability", "advice"), [((8, 9), "Emit it for sm_89 too"), ((7, 5), "sm_80 or later")])
def test_a_device_with_no_kernel_is_told_what_to_do(tmp_path, monkeypatch, capability, advice):
    FakeGpu(monkeypatch, capability)
    with pytest.raises(runtime.DeviceError, match=f"is for sm_90a, sm_80, and device 0 .*{advice}"):
        library_of(tmp_path, design("a"), design("b", arch="sm_80")).gemm(Array(8, 8), Array(8, 8))


@pytest.mark.parametrize(("capability", "arch"), [((8, 0), "sm_80"), ((8, 9), "sm_89"), ((11, 0), "sm_110")])
def test_the_jit_follows_the_device_even_where_it_is_not_listed(monkeypatch, capability, arch):
    gpu, jit = FakeGpu(monkeypatch, capability), codegen.jit()
    q, weights, indices = Array(1, 2, 300, 64), Array(4, 64, 64), Array(300, dtype="int32")
    jit.gemm(Array(300, 64, dtype="int8"), Array(64, 64, dtype="int8"))
    jit.attention(q, q, q)
    jit.conv2d(q, Array(8, 1, 1, 64))
    jit.moe_gemm(Array(300, 64), weights, indices)
    assert len(gpu.launches) == 6
    assert all(launch["kernel"].endswith(arch) for launch in gpu.launches)


def test_the_jit_says_what_a_device_lacks(monkeypatch):
    FakeGpu(monkeypatch, (8, 0))
    with pytest.raises(runtime.DeviceError, match="sm_80 cannot multiply fp8"):
        codegen.jit().gemm(Array(8, 16, dtype="e4m3"), Array(16, 8, dtype="e4m3"))
    with pytest.raises(runtime.DeviceError, match=r"is for sm_120, and device 0 \(Fake\) is sm_80"):
        codegen.jit(arch="sm_120").gemm(Array(8, 8), Array(8, 8))
    with pytest.raises(runtime.ArgumentError, match="arch: 'ampere' is not known"):
        codegen.jit(arch="ampere")


def test_blocks_share_an_sm_unless_there_is_a_limit(tmp_path, monkeypatch):
    gpu = FakeGpu(monkeypatch, (8, 0), sms=108)
    kernels = library_of(tmp_path, design(arch="sm_80", tile="128x128x32", schedule="data_parallel"))
    for sms in (None, 50):
        kernels.gemm(Array(4096, 64), Array(4096, 64).T, sms=sms)
    assert [launch["blocks"] for launch in gpu.launches] == [216, 50]


@pytest.mark.parametrize(
    ("arch", "tile", "capability", "runs"),
    [
        ("sm_80", "32x64x32", (8, 6), True),
        ("sm_80", "128x128x32", (8, 6), False),  # one block would fit, and it is planned for two
        ("sm_89", "32x64x32", (8, 6), False),
        ("sm_80", "32x64x32", (8, 7), False),
        ("sm_87", "32x64x32", (8, 9), False),
        ("sm_90", "32x64x32", (9, 0), True),
    ],
)
def test_a_kernel_runs_on_later_cards_of_its_generation_that_have_room(arch, tile, capability, runs):
    assert Device(0, "Fake", capability, 10, 1e6).runs(design(arch=arch, tile=tile).kernel) == runs


def test_entries_for_different_architectures_may_share_a_name(load, refusal):
    entry = "\n  - {{name: it, op: gemm, dtype: bf16, arch: {}}}"
    designs = load("kernels:" + entry.format("sm_90a, pingpong: true") + entry.format("[sm_80, sm_89]")).designs
    assert {(x.kernel.family, x.kernel.name) for x in designs} == {("it", f"it_sm_{x}") for x in ("90a", 80, 89)}
    assert "already a kernel's name" in refusal("kernels:" + entry.format("sm_80") + entry.format("[sm_89, sm_80]"))


def test_a_kernel_that_one_architecture_lacks_comes_with_advice(load, command):
    (reason,) = load(kernel("op: gemm, dtype: bf16, cluster: 2x1", "arch: [sm_90a, sm_80]")).skipped
    assert "cluster: skipped 'it_sm_80'" in reason
    assert "leave out cluster" in reason
    assert "have no clusters" in command("explain", "it_sm_80").err


@pytest.mark.parametrize(("m", "n", "k", "shares"), [(4096, 4096, 4096, False), (2304, 2048, 8192, True)])
def test_a_portable_kernel_shares_tiles_only_for_a_clear_gain(fake_gpu, tmp_path, m, n, k, shares):
    kernels = library_of(tmp_path, design(arch="sm_90", tile="128x256x32", warps="2x4", stages=3))
    assert (kernels.plan("gemm", Array(m, k), Array(n, k).T).schedule != "data_parallel") == shares


@pytest.mark.parametrize(("arch", "warned"), [("sm_90", True), ("[sm_90a, sm_90]", False), ("sm_80", False)])
def test_emit_says_when_hopper_would_get_only_portable_kernels(load, command, arch, warned):
    load(f"arch: {arch}\nkernels: [{{name: it, op: gemm, dtype: bf16}}]")
    status, _, error = command("emit")
    assert (status, "write arch: sm_90a" in error) == (0, warned)


@pytest.mark.parametrize("name", [x for x in toolchain.architectures() if archs.capability_of(x) >= archs.OLDEST])
def test_every_architecture_that_nvrtc_knows_can_be_named_and_compiles(load, name):
    (made,) = load(f"{{arch: {name}, kernels: [{{name: it, op: gemm, dtype: bf16}}]}}").designs
    assert made.kernel.arch == name
    assert cache.compile_cached(render(helper("repack", name))).cubin


@pytest.mark.parametrize(("spelling", "name"), [("sm_100a", "sm_100"), ("SM120f", "sm_120"), ("sm_90a", "sm_90a")])
def test_a_suffix_matters_only_on_hopper(load, spelling, name):
    assert load(f"{{arch: {spelling}, kernels: [{{name: it, op: gemm, dtype: bf16}}]}}").designs[0].kernel.arch == name
