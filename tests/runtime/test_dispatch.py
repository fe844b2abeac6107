"""What a call launches, and what it refuses, against a recording driver."""

import re

import pytest

import codegen
import runtime
from codegen.config import loader
from runtime.planning import dispatch

from ..support.fake_gpu import Array, FakeGpu
from ..support.helpers import design, library_of

FULL = "alpha * acc + bias[n] + c[m, n]"


@pytest.fixture
def designs():
    return [
        design("big"),
        design("small", tile="64x32x128", cluster="1x1"),
        design("full", epilogue=FULL, operands={"bias": "fp32"}),
        design("gated", epilogue="silu(gate) * up"),
    ]


@pytest.fixture
def kernels(fake_gpu, tmp_path, designs):
    return library_of(tmp_path, *designs)


def weight(n, k, **options):
    return Array(n, k, **options).T


def full_operands(**changes):
    return {"alpha": 2, "bias": Array(32, dtype="fp32"), "c": Array(16, 32)} | changes


def test_the_cost_model_suits_the_kernel_to_the_shape(kernels):
    assert kernels.plan("gemm", Array(4096, 4096), weight(4096, 4096)).kernel == "big"
    assert kernels.plan("gemm", Array(8, 4096), weight(4096, 4096)).kernel == "small"


def test_a_cluster_shares_the_larger_operand(fake_gpu, tmp_path):
    designs = (design(f"shares_{name}", tile="128x128x64", cluster=x) for name, x in (("a", "1x2"), ("b", "2x1")))
    kernels = library_of(tmp_path, *designs)
    assert kernels.plan("gemm", Array(512, 4096), weight(4096, 4096)).kernel == "shares_b"
    assert kernels.plan("gemm", Array(4096, 4096), weight(512, 4096)).kernel == "shares_a"


def test_a_plan_compiles_and_launches_nothing(kernels, fake_gpu):
    report = kernels.plan("big", Array(100, 65), weight(64, 65))
    assert (report.kernel, report.repacks) == ("big", ("a", "b"))
    assert report.scratch_bytes >= (100 + 64) * 65 * 2
    assert fake_gpu.compiled == fake_gpu.launches == []


def test_a_lone_captured_kernel_starts_early_only_after_one_of_ours(kernels, fake_gpu):
    def call(stream, k=64):
        kernels["big"](Array(100, k), weight(64, k), stream=stream)

    first, second = fake_gpu.graphs[77], fake_gpu.graphs[78] = [], []
    for stream in (77, 78, 77, 78):
        call(stream)
    first.append("foreign")
    call(77)
    assert (first, second) == ([False, True, "foreign", False], [False, True])

    repacking = fake_gpu.graphs[77] = ["foreign"]
    call(77, k=65)
    assert {*repacking[1:]} == {True}

    later = fake_gpu.graphs[78] = ["foreign", "foreign"]
    call(78)
    assert later[-1] is False
    for stream in (0, 79):
        call(stream)
        assert fake_gpu.early


def test_a_cached_plan_takes_new_addresses_scalars_and_streams(kernels, fake_gpu):
    for alpha, stream in ((1.5, 0), (-3.0, 77)):
        a, operands = Array(16, 64), full_operands(alpha=alpha)
        out = kernels["full"](a, weight(32, 64), stream=stream, **operands)
        launch = fake_gpu.launches[-1]
        assert (launch["a_edge"][0], launch["d"][0], launch["x_c"]) == (a.address, out.address, operands["c"].address)
        assert (launch["x_alpha"], launch["stream"]) == (alpha, stream)
    assert fake_gpu.compiled == ["full"]


def test_the_unsafe_descriptor_bit_is_cleared_for_small_and_gappy_arrays(kernels, fake_gpu):
    for shape, strides, flags in [((128, 64), None, 0), ((4096, 64), None, 1 << 21), ((4096, 64), (128, 1), 0)]:
        for _ in ("encoded", "re-addressed"):
            kernels["big"](Array(*shape, strides=strides), weight(32, 64))
            assert fake_gpu.launches[-1]["a"][1] == flags


def test_batches_that_share_a_weight_become_rows(kernels, fake_gpu):
    assert kernels["big"](Array(3, 5, 7, 64), weight(32, 64)).shape == (3, 5, 7, 32)
    assert (fake_gpu.launches[-1]["m"], fake_gpu.launches[-1]["batches"]) == (105, 1)


def test_the_up_half_starts_after_the_gate_half(kernels, fake_gpu):
    b = weight(200, 64)
    assert kernels["gated"](Array(16, 64), b).shape == (16, 100)
    assert fake_gpu.launches[-1]["b_up_edge"][0] == b.address + 100 * 64 * 2


@pytest.mark.parametrize(("sms", "blocks"), [(None, 132), (1000, 132), (7, 6), (1, 2)])
def test_an_sm_limit_is_rounded_to_whole_clusters(kernels, fake_gpu, sms, blocks):
    kernels["big"](Array(8448, 64), weight(4096, 64), sms=sms)
    assert fake_gpu.launches[-1]["blocks"] == blocks


def test_an_epilogue_is_matched_by_its_tree(kernels):
    call = {"epilogue": "((alpha*acc) + bias[ n ]) + c[m,n]", "operands": full_operands()}
    assert kernels.plan("gemm", Array(16, 64), weight(32, 64), **call).kernel == "full"


def test_the_yaml_in_a_no_kernel_error_serves_the_call(kernels, tmp_path):
    a, b, call = (
        Array(16, 64, dtype="fp16"),
        Array(64, 32, dtype="fp16"),
        {"epilogue": "relu(acc + x[m])", "x": Array(16)},
    )
    with pytest.raises(runtime.NoKernelError) as caught:
        kernels.gemm(a, b, **call)
    (tmp_path / "more.yaml").write_text("kernels:" + str(caught.value).split("config:")[1])
    assert (
        library_of(tmp_path / "more", *loader.load(tmp_path / "more.yaml").designs).plan("gemm", a, b, **call).repacks
        == ()
    )


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, "disagree about K", {"b": weight(32, 65)}),
        (ValueError, "must be [..., M, K]", {"a": Array()}),
        (ValueError, "do not broadcast", {"a": Array(2, 16, 64), "b": Array(3, 64, 32)}),
        (ValueError, "b is on device 1", {"b": Array(64, 32, device=1)}),
        (ValueError, "bias[n] needs [32]", {"bias": Array(16, dtype="fp32")}),
        (ValueError, "c[m, n] needs [16, 32]", {"c": Array(32, 16)}),
        (ValueError, "the result has [16, 32]", {"out": Array(16, 33)}),
        (ValueError, "middle of an element", {"a": Array(16, 64, address=4097)}),
        (ValueError, "sms must be", {"sms": 0}),
        (ValueError, "schedule is 'fast'", {"schedule": "fast"}),
        (ValueError, "has the epilogue", {"epilogue": "alpha + acc + bias[n] + c[m, n]"}),
        (ValueError, "unknown function", {"epilogue": "eval(acc)"}),
        (TypeError, "takes bias as fp32, not bf16", {"bias": Array(32)}),
        (TypeError, "takes out as bf16, not fp32", {"out_dtype": "float32"}),
        (TypeError, "takes c as bf16, not int64", {"c": Array(16, 32, dtype="int64")}),
        (TypeError, "unexpected argument 'bais'", {"bais": 1}),
        (TypeError, "write alpha[()]", {"alpha": Array(1)}),
        (TypeError, "c must be an array", {"c": 1.0}),
        (TypeError, "not NoneType", {"c": None}),
        (TypeError, "must be an array, not a number", {"a": 3}),
        (TypeError, "both in operands=", {"operands": {"alpha": 1}}),
        (TypeError, "stream must be", {"stream": "main"}),
        (TypeError, "options must be", {"epilogue": ["acc"]}),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(kernels, fake_gpu, error, message, changes):
    call = {"a": Array(16, 64), "b": weight(32, 64), **full_operands()} | changes
    with pytest.raises(error, match=re.escape(message)) as caught:
        kernels["full"](call.pop("a"), call.pop("b"), **call)
    assert isinstance(caught.value, runtime.Error)
    assert fake_gpu.launches == []
    assert kernels["full"](Array(16, 64), weight(32, 64), **full_operands()).shape == (16, 32)


def test_overlap_is_checked_on_every_call_of_a_cached_plan(kernels):
    operands = full_operands()
    kernels["full"](Array(16, 64), weight(32, 64), out=operands["c"], **operands)
    with pytest.raises(runtime.ArgumentError, match="out overlaps c"):
        kernels["full"](
            Array(16, 64), weight(32, 64), out=Array(16, 32, address=operands["c"].address + 64), **operands
        )


def test_an_unknown_name_suggests_the_nearest(kernels):
    with pytest.raises(runtime.NoKernelError, match="Did you mean 'gated'"):
        kernels["gate"]
    assert list(kernels) == ["big", "small", "full", "gated"]


def test_a_repack_can_be_a_warning_or_an_error(fake_gpu, tmp_path, designs):
    with pytest.warns(runtime.RepackWarning, match="copy of b"):
        library_of(tmp_path, *designs, repack="warn").gemm(Array(16, 64), Array(64, 32))
    with pytest.raises(runtime.RepackError, match="copy of b"):
        runtime.load(tmp_path, repack="error").gemm(Array(16, 64), Array(64, 32))
    assert len(fake_gpu.launches) == 2


def test_the_plan_cache_is_bounded(kernels, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_PLANS", 8)
    for m in range(1, 30):
        kernels["big"](Array(m, 64), weight(32, 64))
    assert len(kernels._dispatcher._plans) == 8


def test_a_gpu_before_ampere_is_refused_by_name(monkeypatch, tmp_path, designs):
    FakeGpu(monkeypatch, capability=(7, 5))
    for library in (library_of(tmp_path, *designs), codegen.jit()):
        with pytest.raises(runtime.DeviceError, match="sm_75"):
            library.gemm(Array(16, 64), weight(32, 64))


def test_a_saved_jit_serves_the_same_calls_without_compiling(fake_gpu, tmp_path):
    def calls(library):
        library.gemm(Array(4096, 512), Array(512, 4096), epilogue="relu(acc)")
        library.gemm(Array(3000, 777), weight(3200, 777))
        return [launch["kernel"] for launch in fake_gpu.launches[-4:]]

    jit = codegen.jit()
    used = calls(jit)
    jit.save(tmp_path)
    assert sorted(fake_gpu.compiled) == sorted(set(used))
    assert calls(runtime.load(tmp_path, compile=False)) == used


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (14336, 4096), (1000, 776)])
def test_every_m_of_one_layer_compiles_at_most_eight_kernels(fake_gpu, n, k):
    jit, b = codegen.jit(), weight(n, k)
    assert 3 <= len({jit.plan("gemm", Array(m, k), b).kernel for m in range(1, 8193, 1 if n == k else 29)}) <= 8


def test_a_tile_that_is_too_small_to_count_a_huge_output_is_passed_over(fake_gpu):
    assert codegen.jit().plan("gemm", Array(16384, 8), weight(2**24, 8), epilogue="top[m] = max(acc)").kernel


def test_a_small_product_is_one_launch_whatever_its_strides(fake_gpu):
    codegen.jit().gemm(Array(3, 77), Array(77, 32))
    (launch,) = fake_gpu.launches
    assert (launch["a_stride"], launch["a_vector_k"], launch["b_stride"], launch["b_k_stride"]) == (154, 0, 2, 64)


def test_few_tiles_are_shared_along_k_unless_the_call_says_otherwise(kernels):
    a, b = Array(256, 65536), weight(256, 65536)
    assert kernels.plan("big", a, b).sms >= 32
    plain = kernels.plan("big", a, b, schedule="data_parallel")
    assert (plain.schedule, plain.sms, plain.scratch_bytes) == ("data_parallel", 2, 0)
    split = kernels.plan("big", a, b, splits=5)
    assert (split.schedule, split.sms) == ("split_k", 10)
    assert split.scratch_bytes >= 5 * 256 * 256 * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [({"splits": 0}, "from 1 to"), ({"schedule": "stream_k", "splits": 2}, "belongs to"), ({"splits": 2}, "only")],
)
def test_a_schedule_that_cannot_be_had_is_refused(fake_gpu, tmp_path, options, message):
    with pytest.raises(runtime.ArgumentError, match=message):
        library_of(tmp_path, design(schedule="data_parallel")).gemm(Array(16, 64), weight(32, 64), **options)


@pytest.mark.parametrize(("repack", "launches"), [("allow", 2), ("error", 1)])
def test_a_long_later_pair_is_copied_for_the_stages_only_if_that_is_allowed(fake_gpu, repack, launches):
    pairs = (Array(512, 512), Array(512, 64)), (Array(512, 512), Array(512, 64).T)
    codegen.jit(repack=repack).gemm(*pairs)
    assert len(fake_gpu.launches) == launches
    assert ("staged" in fake_gpu.launches[-1]["kernel"]) == (repack == "allow")
