"""What grouped products and other number formats launch, and what they refuse, against a recording driver."""

import dataclasses
import re

import pytest

import codegen
import runtime
from codegen.config import loader

from ..support.fake_gpu import Array
from ..support.helpers import design, library_of


@pytest.fixture
def jit(fake_gpu):
    return codegen.jit()


def ints(*shape):
    return Array(*shape, dtype="int32")


X, W, ENDS, EXPERTS = Array(10, 64), Array(4, 64, 32), ints(4), ints(10, 2)
LAYER = (X, W, Array(4, 16, 64), EXPERTS, Array(10, 2))
CALLS = {"grouped_gemm": (X, W, ENDS), "moe_gemm": (X, W, EXPERTS), "moe": LAYER, "gemm": (X, Array(64, 8))}


@pytest.mark.parametrize(
    ("op", "arrays", "options", "kind", "text"),
    [
        ("grouped_gemm", (X, W, ints(5)), {}, ValueError, "must be [4]"),
        ("grouped_gemm", (X, W, Array(4)), {}, TypeError, "ends must be int32 or int64"),
        ("grouped_gemm", (X, Array(4, 32, 64), ENDS), {}, ValueError, "pass their transpose"),
        ("grouped_gemm", (X, Array(64, 32), ENDS), {}, ValueError, "must be [E, K, N]"),
        ("grouped_gemm", (X, Array(5000, 64, 8), ints(5000)), {}, ValueError, "from 1 to 4,095"),
        ("grouped_gemm", (X, Array(4, 64, 32, dtype="fp16"), ENDS), {}, TypeError, "x is bf16 and w is fp16"),
        ("grouped_gemm", None, {"epilogue": "acc + b[e, n]", "b": Array(32)}, ValueError, "needs [4, 32]"),
        ("grouped_gemm", None, {"epilogue": "acc * (b[e] % 2)", "b": Array(4)}, TypeError, "must be int32 or int64"),
        ("moe_gemm", (X, W, ints(9)), {}, ValueError, "must be [10] or [10, top_k]"),
        ("moe_gemm", (X, Array(4, 64, 31), EXPERTS), {"epilogue": "gate * up"}, ValueError, "cannot halve"),
        ("moe_gemm", None, {"out": Array(10, 32)}, ValueError, "the result has [10, 2, 32]"),
        ("moe", (*LAYER[:4], Array(10)), {}, ValueError, "weights has shape [10]"),
        ("moe", None, {"activation": "relu(acc)"}, ValueError, "must be [4, 32, d]"),
        ("moe", None, {"activation": "gate * up * r[m]", "r": Array(10, 2)}, ValueError, "no fixed order"),
        ("gemm", None, {"precision": "tf32"}, ValueError, "for bf16 must be 'full'"),
        ("gemm", None, {"epilogue": "acc * s[e]", "s": Array(1)}, ValueError, "unknown index"),
        ("gemm", (Array(8, 8, dtype="int8"), Array(8, 8, dtype="e4m3")), {}, TypeError, "a is int8 and b is e4m3"),
    ],
)
def test_a_bad_call_is_refused_before_any_launch(jit, fake_gpu, op, arrays, options, kind, text):
    with pytest.raises(kind, match=re.escape(text)) as caught:
        getattr(jit, op)(*arrays or CALLS[op], **options)
    assert isinstance(caught.value, runtime.Error)
    assert fake_gpu.launches == []
    assert getattr(jit, op)(*CALLS[op]).shape[0] == 10


@pytest.mark.parametrize(("dropped", "height"), [((), 64), (("abreast",), 128)])
def test_a_kernel_that_was_stored_without_abreast_gets_its_clusters_tiles(fake_gpu, tmp_path, dropped, height):
    made = design("it", "grouped_gemm", tile="64x64x64", cluster="2x1")
    spec = {key: x for key, x in made.kernel.spec.items() if key not in dropped}
    kernels = library_of(tmp_path, dataclasses.replace(made, kernel=dataclasses.replace(made.kernel, spec=spec)))
    kernels.grouped_gemm(X, Array(4, 64, 32, strides=(2048, 1, 64)), ENDS)
    route, product = fake_gpu.launches
    assert route["height0"] == product["height"] == height


def test_a_layer_is_routed_once_and_its_tokens_are_never_copied(jit, fake_gpu):
    jit.moe(*LAYER)
    route, first, second, combine = fake_gpu.launches
    assert (first["sources"], first["a_data"], first["targets"]) == (route["order"], X.address, 0)
    assert (second["sources"], second["a_data"], second["targets"]) == (0, first["d_data"], route["order"])
    assert combine["results"] == second["d_data"]


@pytest.mark.parametrize("op", ["grouped_gemm", "moe_gemm"])
@pytest.mark.parametrize("dtype", ["bf16", "fp32", "e4m3", "int8"])
@pytest.mark.parametrize("strides", [(2048, 32, 1), (2048, 1, 64)], ids=["row", "col"])
@pytest.mark.parametrize("epilogue", [None, "gate * up"])
def test_weights_are_never_copied(jit, op, dtype, strides, epilogue):
    x, w = Array(10, 64, dtype=dtype), Array(4, 64, 32, dtype=dtype, strides=strides)
    assert jit.plan(op, x, w, CALLS[op][2], epilogue=epilogue).repacks == ()


@pytest.mark.parametrize("dtype", ["fp32", "e4m3", "int8"])
@pytest.mark.parametrize("rows", [1, 4096])
def test_a_dense_row_major_b_is_not_copied(jit, dtype, rows):
    assert jit.plan("gemm", Array(rows, 1024, dtype=dtype), Array(1024, 2048, dtype=dtype)).repacks == ()


@pytest.mark.parametrize(("dtype", "out"), [("fp32", "fp32"), ("e4m3", "bf16"), ("int8", "int32")])
def test_the_output_type_follows_the_inputs(jit, dtype, out):
    assert jit.gemm(Array(8, 64, dtype=dtype), Array(8, 64, dtype=dtype).T).dtype == out


def test_a_named_kernel_brings_its_precision_and_an_unnamed_call_never_loses_any(fake_gpu, tmp_path):
    kernels, x = library_of(tmp_path, design("rough", dtype="fp32", precision="tf32")), Array(64, 64, dtype="fp32")
    assert kernels.plan("rough", x, x.T).kernel == kernels.plan("gemm", x, x.T, precision="tf32").kernel == "rough"
    with pytest.raises(runtime.NoKernelError):
        kernels.gemm(x, x.T)


@pytest.mark.parametrize("op", ["grouped_gemm", "moe_gemm"])
def test_the_yaml_of_a_missing_kernel_serves_the_call(fake_gpu, tmp_path, op):
    arrays = Array(10, 64, dtype="fp32"), Array(4, 64, 32, dtype="fp32"), CALLS[op][2]
    options = {"precision": "tf32", "epilogue": "acc + b[e, n]", "b": Array(4, 32)}
    with pytest.raises(runtime.NoKernelError) as caught:
        getattr(library_of(tmp_path / "old", design()), op)(*arrays, **options)
    (tmp_path / "tiles.yaml").write_text("kernels:" + str(caught.value).split("config:")[1])
    kernels = library_of(tmp_path / "new", *loader.load(tmp_path / "tiles.yaml").designs)
    assert kernels.plan(op, *arrays, **options).repacks == ()


def test_a_saved_jit_serves_a_layer(jit, fake_gpu, tmp_path):
    jit.moe(*LAYER)
    jit.save(tmp_path)
    assert runtime.load(tmp_path, compile=False).moe(*LAYER).shape == X.shape
