"""Streams, graphs, threads, and arrays of other libraries."""

import os
import types
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from cuda.bindings import driver as cuda

import codegen
import runtime

from ..support.dlpack import Exported
from ..support.gpu import assert_matches, poisoned, randn
from ..support.helpers import design, library_of, run_python

pytestmark = pytest.mark.gpu
SCALED = "alpha * acc * scale[()]"
SLOW_CYCLES = 500_000_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("bundle")


@pytest.fixture(scope="module")
def kernels(folder):
    library = library_of(folder, design("half", dtype="fp16"), design("scaled", epilogue=SCALED))
    library.preload()
    return library


def pair(m=72, n=40, k=33, dtype="fp16"):
    return randn(m, k, dtype=dtype), randn(k, n, dtype=dtype)


@pytest.mark.parametrize("explicit", [False, True])
def test_a_call_follows_a_torch_side_stream_without_waiting(kernels, torch, explicit):
    a, b = pair()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        side.wait_stream(torch.cuda.default_stream())
        kernels.gemm(a.fill_(1), b)
        torch.cuda._sleep(SLOW_CYCLES)
        a.fill_(2)
        out = None if explicit else kernels.gemm(a, b)
    out = kernels.gemm(a, b, stream=side) if explicit else out
    assert not side.query()
    side.synchronize()
    assert_matches(out, a, b)


@pytest.mark.parametrize("explicit", [False, True])
def test_a_call_follows_a_cupy_side_stream_without_waiting(kernels, torch, explicit):
    cupy = pytest.importorskip("cupy")
    side = cupy.cuda.Stream(non_blocking=True)
    with side:
        a, b = cupy.ones((70, 33), "float16"), cupy.ones((33, 9), "float16")
        a.fill(3)
        kernels.gemm(a, b)
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            torch.cuda._sleep(SLOW_CYCLES)
        a.fill(2)
        out = None if explicit else kernels.gemm(a, b)
    out = kernels.gemm(a, b, stream=side) if explicit else out
    assert not side.done
    side.synchronize()
    assert isinstance(out, cupy.ndarray)
    assert (out.get() == 66).all()


def test_flipped_cupy_arrays_work(kernels, torch):
    cupy = pytest.importorskip("cupy")
    a, b = pair(64, 64, 64)
    out = poisoned(64, 64, dtype="fp16")[0]
    kernels.gemm(cupy.asarray(a)[::-1, ::-1], cupy.asarray(b)[::-1], out=cupy.asarray(out)[::-1, ::-1])
    assert_matches(out.flip(0, 1), a.flip(0, 1), b.flip(0))


def test_libraries_can_be_mixed_in_one_call(kernels):
    cupy = pytest.importorskip("cupy")
    a, b = pair()
    assert_matches(kernels.gemm(a, cupy.asarray(b)), a, b)


def test_a_jax_array_that_is_still_being_computed_is_waited_for(kernels, folder):
    pytest.importorskip("jax")
    source = """
        import sys, jax, jax.numpy as jnp, runtime
        kernels = runtime.load(sys.argv[1])
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 2000, lambda i, x: x + 1, x) / 1000)
        b = jnp.ones((33, 9), jnp.float16)
        out = kernels.gemm(slow(jnp.zeros((4096, 33))).astype(jnp.float16), b)
        assert isinstance(out, jax.Array) and out.dtype == jnp.float16 and bool((out == 66).all())
        a = jnp.ones((4, 33), jnp.bfloat16)
        assert bool((kernels["scaled"](a, a.T, alpha=2, scale=a[0, 0]) == 66).all())
        out = jnp.ones((9, 9), jnp.float16)
        for call in (lambda: kernels.gemm(b.T, b, out=out), lambda: jax.jit(kernels.gemm)(b.T, b, out=out)):
            try:
                call()
            except runtime.Error as error:
                print(error)
    """
    printed = run_python(source, folder, env={**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    assert printed.splitlines() == ["out is read-only.", "inside jax.jit there is no out=."]


def test_calls_inside_jax_jit_give_the_eager_bits():
    pytest.importorskip("jax")
    source = """
        import jax, jax.numpy as jnp, numpy, codegen, runtime
        kernels, random = codegen.jit(), numpy.random.default_rng(0)
        normal = lambda *shape: jnp.asarray(random.normal(size=shape), jnp.bfloat16)

        def layer(x, w, bias, packed, scaled):
            y, ss = kernels.gemm(x, w, epilogue="y = t * acc + bias[n]; ss[m] = sum(y * y); y", t=2**-6, bias=bias)
            heads = y.reshape(1, -1, 4, 64)
            attended = kernels.attention(heads, heads, heads, layout="bshd", causal=True).reshape(y.shape)
            image = kernels.conv2d(y.reshape(2, 10, 10, 256), w[:144].reshape(16, 3, 3, 256), padding=1)
            narrow = kernels.gemm(kernels.to_scaled(x, block=(1, 128)), scaled.T)
            return y, ss, attended, image, kernels.gemm(x, packed), narrow

        w, jitted = normal(4096, 256), jax.jit(layer)
        weights = w, normal(256), kernels.quantize(w, bits=4), kernels.to_scaled(w.T, block=(128, 128))
        held = [normal(200, 4096) for _ in range(6)]  # so that each call has other addresses
        for x, results in [(x, jitted(x, *weights)) for x in held]:
            assert all((got == expected).all() for got, expected in zip(results, layer(x, *weights)))
        exact = numpy.float64(x) @ numpy.float64(w) / 64 + numpy.float64(weights[1])
        numpy.testing.assert_allclose(numpy.float64(results[0]), exact, rtol=2**-8, atol=1e-4)
        square, stack = w[:256] / 16, normal(3, 8, 256)
        scanned = jax.lax.scan(lambda x, _: (kernels.gemm(x, square), None), stack[0], length=2)[0]
        assert (scanned == kernels.gemm(kernels.gemm(stack[0], square), square)).all()
        assert (jax.vmap(lambda x: kernels.gemm(x, square))(stack)[2] == kernels.gemm(stack[2], square)).all()
        print("alike")
    """
    assert run_python(source, env={**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}) == "alike"


def test_dlpack_with_a_byte_offset_or_null_strides_works(kernels):
    a, b = pair()
    out = poisoned(72, 40, dtype="fp16")[0]
    kernels.gemm(Exported(a, byte_offset=6), Exported(b, null_strides=True), out=Exported(out, byte_offset=32))
    assert_matches(out, a, b)
    with pytest.raises(runtime.ArgumentError, match="out is read-only"):
        kernels.gemm(Exported(a), Exported(b), out=Exported(out, readonly=True))
    with pytest.raises(runtime.ArgumentTypeError, match="Pass out="):
        kernels.gemm(Exported(a), Exported(b))


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
def test_fp8_comes_by_dlpack(dtype):
    a, b = randn(72, 128, dtype=dtype), randn(128, 48, dtype=dtype, order="col")
    out = poisoned(72, 48)[0]
    codegen.jit().gemm(Exported(a), Exported(b), out=Exported(out), out_dtype="bf16")
    assert_matches(out, a, b)


@pytest.mark.parametrize("version", [0, 2])
def test_the_cuda_array_interface_may_be_older_than_streams(kernels, version):
    tensors = *pair(), poisoned(72, 40, dtype="fp16")[0]
    older = ({key: x for key, x in t.__cuda_array_interface__.items() if key != "stream"} for t in tensors)
    a, b, out = (types.SimpleNamespace(__cuda_array_interface__=x | {"version": version}) for x in older)
    kernels.gemm(a, b, out=out)
    assert_matches(tensors[2], *tensors[:2])


def test_the_cuda_array_interface_orders_us_after_its_stream(kernels, torch):
    a, b = pair()
    out, side = poisoned(72, 40, dtype="fp16")[0], torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW_CYCLES)
        a.fill_(2)
    extra = {"version": 3, "stream": side.cuda_stream}
    x, y, z = (types.SimpleNamespace(__cuda_array_interface__=t.__cuda_array_interface__ | extra) for t in (a, b, out))
    kernels.gemm(x, y, out=z)
    torch.cuda.synchronize()
    assert_matches(out, a, b)


def test_a_graph_rereads_arrays_and_device_scalars(kernels, torch):
    (a, b), scale = pair(dtype="bf16"), randn(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernels["scaled"](a, b, alpha=numpy.float32(3), scale=scale)
    kernels["scaled"](*pair(dtype="bf16"), alpha=5, scale=randn(1))  # patches the block that was captured
    a.copy_(randn(*a.shape))
    scale.fill_(-2)
    graph.replay()
    assert_matches(out, a, b, SCALED, alpha=3, scale=scale)


def test_in_a_graph_a_kernel_starts_early_only_after_one_of_ours(kernels, torch, monkeypatch):
    def launch(config, *rest, real=cuda.cuLaunchKernelEx):
        early.append(bool(config.numAttrs))
        return real(config, *rest)

    x = start = randn(256, 1024, dtype="fp16")
    rotate = torch.eye(1024, device="cuda", dtype=torch.float16).roll(1, 0).mT
    graph, early = torch.cuda.CUDAGraph(), []
    monkeypatch.setattr(cuda, "cuLaunchKernelEx", launch)
    with torch.cuda.graph(graph):
        for _ in range(3):
            x = kernels.gemm(kernels.gemm(-x, rotate), rotate)
    graph.replay()
    assert torch.equal(x, -start.roll(6, 1))
    assert early == [False, True] * 3


def test_each_call_in_a_chain_sees_the_result_of_the_last(kernels, torch):
    x = start = randn(2048, 1024, dtype="fp16")
    rotate = torch.eye(1024, device="cuda", dtype=torch.float16).roll(1, 0).mT
    for _ in range(200):
        x = kernels.gemm(x, rotate)
    assert torch.equal(x, start.roll(200, 1))


def test_threads_without_a_context_share_a_library(kernels, torch):
    def work(inputs):
        return [kernels.gemm(*inputs, out=inputs[0].new_empty(72, 40)) for _ in range(200)]

    problems = [pair() for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        for inputs, outputs in zip(problems, pool.map(work, problems), strict=True):
            assert_matches(outputs[0], *inputs)
            assert all(torch.equal(out, outputs[0]) for out in outputs)


def test_launching_after_a_fork_says_what_to_do(kernels, folder):
    source = """
        import os, sys, torch, runtime
        kernels, a = runtime.load(sys.argv[1]), torch.ones(8, 8, device="cuda").half()
        out = kernels.gemm(a, a)
        if os.fork() == 0:
            try:
                kernels.gemm(a, a, out=out, stream=0)
            except runtime.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "'spawn'" in run_python(source, folder)
