"""Tiles that are shared along K: results, repeatability, and progress when SMs are scarce."""

import itertools

import pytest

from runtime.core.archs import HOPPER

from ..support.gpu import assert_matches, poisoned, randn
from ..support.helpers import design, library_of, run_python
from ..support.scarcity import SCARCITY

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120, method="thread")]
FULL = "gelu(acc + bias[n]) * scale[m] + beta * c[m, n]"
SCHEDULES = [{"schedule": "stream_k"}, {"splits": 2}, {"splits": 5}, {"splits": 37}, {"schedule": "auto"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, arch):
    return tmp_path_factory.mktemp("bundle")


@pytest.fixture(scope="module")
def kernels(folder, arch):
    keys = {"arch": arch, "tile": "128x128x64", "schedule": "stream_k"}
    plain = design("plain", dtype={"a": "bf16", "out": "fp32"}, cluster="1x1", **keys)
    full = design("full", pingpong=arch == HOPPER, epilogue=FULL, **keys)
    return library_of(folder, plain, full)


def filled(m, n, k, a=1):
    return randn(m, k).fill_(a), randn(k, n, order="col").fill_(1)


def problem(m, n, k):
    return randn(m, k), randn(k, n, order="col", scale=k**-0.5)


@pytest.mark.parametrize("options", SCHEDULES, ids=str)
def test_ones_give_k(kernels, options):
    shapes = [(128, 128, k) for k in (8, 64, 72, 8200)] + [(128, 128 * tiles, 4096) for tiles in (131, 132, 133)]
    for m, n, k in [*shapes, (16, 2560, 8192)]:
        out = kernels["plain"](*filled(m, n, k), out=poisoned(m, n, dtype="fp32")[0], **options)
        assert (out == k).all(), (m, n, k)


@pytest.mark.parametrize("options", SCHEDULES, ids=str)
def test_the_epilogue_runs_once_on_the_whole_sum_even_in_place(kernels, options):
    for m, n, k in [(100, 250, 9000), (700, 1001, 3000), (1500, 1600, 2500), (1100, 1200, 4000)]:
        (a, b), c = problem(m, n, k), randn(m, n)
        operands = {"bias": randn(n), "scale": randn(m), "beta": 0.5}
        out = c.clone()
        assert_matches(kernels["full"](a, b, c=out, out=out, **operands, **options), a, b, FULL, c=c, **operands)


@pytest.mark.parametrize("keys", [{"tile": "64x32x64", "cluster_k": 8}, {"tile": "128x96x64", "cluster_k": 3}], ids=str)
def test_a_cluster_along_k_sums_each_tile_once_and_repeats_its_bits(torch, tmp_path, keys):
    kernel = library_of(tmp_path, design(epilogue=FULL, **keys))["kernel"]
    for m, n, k in [(1, 8, 0), (20, 250, 72), (100, 250, 9000), (2500, 1600, 130), (1100, 1200, 4000)]:
        (a, b), operands = problem(m, n, k or 1), {"bias": randn(n), "scale": randn(m), "beta": 0.5, "c": randn(m, n)}
        a, b = a[:, :k], b[:k]
        for options in ({"schedule": "data_parallel"}, {"schedule": "data_parallel", "sms": 8}, {"splits": 3}):
            first = kernel(a, b, out=poisoned(m, n)[0], **operands, **options)
            assert_matches(first, a, b, FULL, **operands)
            assert all(torch.equal(kernel(a, b, **operands, **options), first) for _ in range(20))


@pytest.mark.parametrize("keys", [{"cluster": "2x2"}, {"cluster": "1x1", "pingpong": True}, {"cluster_k": 2}], ids=str)
def test_a_tall_product_keeps_b_in_its_stages_only_where_they_line_up(tmp_path, keys):
    kernel = library_of(tmp_path, design(tile="128x64x64", stages=6, **keys))["kernel"]
    for n, k, schedule in itertools.product(
        (40, 128, 136), (24, 128, 184, 256, 384, 448), ("data_parallel", "stream_k")
    ):
        a, b = problem(9000, n, k)
        assert_matches(kernel(a, b, out=poisoned(9000, n)[0], schedule=schedule, sms=8), a, b)
    a, b = randn(5, 900, 64), randn(5, 64, 40, order="col")
    assert_matches(kernel(a, b, sms=4), a, b)


def test_whole_waves_need_no_scratch(kernels, torch):
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    assert kernels.plan("plain", *filled(256, 128 * sms, 512)).scratch_bytes == 0
    assert kernels.plan("plain", *filled(256, 128 * 5, 512)).scratch_bytes > 0


@pytest.mark.parametrize("byte", [0, 0xFF, None])
def test_scratch_may_hold_anything(kernels, torch, byte):
    a, b = problem(300, 500, 9000)
    out = poisoned(300, 500, dtype="fp32")[0]
    size = kernels.plan("plain", a, b).scratch_bytes
    garbage = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
    if byte is not None:
        garbage.fill_(byte)
    del garbage  # the allocator hands this block to the call
    assert_matches(kernels["plain"](a, b, out=out), a, b)


def test_calls_interleaved_on_two_streams_do_not_mix(kernels, torch):
    inputs, streams = [filled(128, 128, 16384, a) for a in (1, 2)], [torch.cuda.Stream() for _ in range(2)]
    outputs = poisoned(2000, 128, 128, dtype="fp32")[0]
    torch.cuda.synchronize()
    for call in range(2000):
        with torch.cuda.stream(streams[call % 2]):
            kernels["plain"](*inputs[call % 2], out=outputs[call])
    torch.cuda.synchronize()
    assert (outputs[0::2] == 16384).all()
    assert (outputs[1::2] == 32768).all()


def test_graphs_own_their_scratch(kernels, torch):
    inputs = [problem(256, 384, 8192) for _ in range(3)]
    kernels["plain"](*inputs[0])
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in inputs], []
    for index, pair in enumerate(inputs):
        with torch.cuda.graph(graphs[index]):
            outputs.append(kernels["plain"](*pair))
    del graphs[0], outputs[0], inputs[0]
    larger = problem(1100, 1200, 16384)
    assert_matches(kernels["plain"](*larger), *larger)
    torch.cuda.empty_cache()
    canaries = [torch.full((size,), 7, device="cuda") for size in (1 << 12, 1 << 16, 1 << 20, 1 << 23) * 4]
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(20):
        for out in outputs:
            out.fill_(float("nan"))
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for out, pair in zip(outputs, inputs, strict=True):
            assert_matches(out, *pair)
    assert all((canary == 7).all() for canary in canaries)


@pytest.mark.parametrize("shape", [(256, 256, 16384), (1100, 1200, 4000), (1500, 1600, 2500)])
def test_every_run_gives_the_same_bits(kernels, torch, shape):
    a, b = problem(*shape)
    first = kernels["plain"](a, b)
    assert all(torch.equal(kernels["plain"](a, b), first) for _ in range(100))


def test_partial_sums_stay_in_fp32(kernels):
    a, b = filled(128, 256, 8192)
    b[:4096], b[4096:] = 32, -32
    zeros = {"bias": randn(256).zero_(), "scale": randn(128).fill_(1), "beta": 0, "c": randn(128, 256)}
    assert (kernels["plain"](a, b) == 0).all()
    assert (kernels["full"](a, b, **zeros) == 0).all()


@pytest.mark.parametrize("sms", [1, 7, 8])
def test_an_sm_limit_is_kept(kernels, sms):
    a, b = problem(384, 384, 4096)
    assert kernels.plan("plain", a, b, sms=sms).sms <= sms
    assert_matches(kernels["plain"](a, b, sms=sms), a, b)


@pytest.mark.parametrize("scarcity", SCARCITY)
def test_few_resident_blocks_finish_with_the_same_bits(kernels, folder, scarcity):
    source = """
        import sys, torch, runtime
        from tests.support.scarcity import SCARCITY
        from tests.templates.test_stream_k_gpu import FULL, assert_matches, problem, randn
        kernels = runtime.load(sys.argv[1])
        torch.zeros(1, device="cuda")
        stream, crowd = SCARCITY[sys.argv[2]]()
        for m, n, k in [(128, 128, 16384), (500, 640, 8192), (1000, 1024, 4096), (1100, 1200, 4000)]:
            (a, b), operands = problem(m, n, k), dict(bias=randn(n), scale=randn(m), beta=0.5, c=randn(m, n))
            for name, given in (("plain", dict()), ("full", operands)):
                alone = kernels[name](a, b, **given)
                out = torch.full_like(alone, float("nan"))
                torch.cuda.synchronize()
                crowd()
                kernels[name](a, b, out=out, stream=stream, **given)
                stream.synchronize()
                assert torch.equal(out, alone), (name, m, n, k)
                assert_matches(out, a, b, FULL if given else None, **given)
        print("finished")
    """
    assert run_python(source, folder, scarcity, timeout=90) == "finished"
