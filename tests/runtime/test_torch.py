"""The custom ops' schemas and fake results, which need no GPU."""

import pytest

import codegen
import runtime

torch = pytest.importorskip("torch")


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape):
    return empty(*shape, dtype=torch.int32)


# A function of the kernels and some tensors, those tensors for a size, and the shapes of the results.
CASES = {
    "gemm": (
        lambda k, x, w, b: k.gemm(x, w.T, epilogue="alpha * silu(gate + b[n]) * up", b=b, alpha=0.5),
        lambda n: (empty(2, n, 64), empty(48, 64), empty(24)),
        lambda n: [(2, n, 24)],
    ),
    "gemm_out": (
        lambda k, x, w, out: k.gemm(x, w.T, out=out) + out,
        lambda n: (empty(n, 64), empty(48, 64), empty(n, 48)),
        lambda n: [(n, 48)],
    ),
    "quantize": (
        lambda k, x, w: k.gemm(x, k.quantize(w.T)),
        lambda n: (empty(n, 256), empty(48, 256)),
        lambda n: [(n, 48)],
    ),
    "grouped_gemm": (
        lambda k, *x: k.grouped_gemm(*x),
        lambda n: (empty(n, 64), empty(3, 64, 32), indices(3)),
        lambda n: [(n, 32)],
    ),
    "moe_gemm": (
        lambda k, *x: k.moe_gemm(*x),
        lambda n: (empty(n, 64), empty(4, 64, 32), indices(n, 2)),
        lambda n: [(n, 2, 32)],
    ),
    "moe": (
        lambda k, *x: k.moe(*x),
        lambda n: (empty(n, 64), empty(4, 64, 32), empty(4, 16, 64), indices(n, 2), empty(n, 2)),
        lambda n: [(n, 64)],
    ),
    "conv2d": (
        lambda k, x, w: k.conv2d(x, k.pack_filter(w), stride=2, padding=((1, 0), 2), layout="nchw"),
        lambda n: (empty(2, n, 21, 16).permute(0, 3, 1, 2), empty(24, 16, 3, 3)),
        lambda n: [(2, 24, n // 2, 12)],
    ),
    "attention": (
        lambda k, *x: k.attention(*x, causal=True, window=(9, 0), out_layout="bshd", scale=0.1, return_lse=True),
        lambda n: (empty(2, 4, n, 64), empty(2, 2, n + 5, 64), empty(2, 2, n + 5, 64)),
        lambda n: [(2, n, 4, 64), (2, 4, n)],
    ),
    "packed_attention": (
        lambda k, x, at: k.attention(x, x, x, cu_seqlens_q=at, cu_seqlens_k=at, return_lse=True),
        lambda n: (empty(n, 2, 64), indices(3)),
        lambda n: [(n, 2, 64), (2, n)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_an_operation_is_one_graph_for_all_sizes(case):
    (function, inputs, shapes), graphs = CASES[case], []
    torch.compiler.reset()
    kernels = runtime.torch.wrap(codegen.jit())
    compiled = torch.compile(function, backend=lambda x, _: graphs.append(x) or x, fullgraph=True, dynamic=True)
    for size in (10, 13, 29):
        result = compiled(kernels, *inputs(size))
        assert [tuple(x.shape) for x in (result if isinstance(result, tuple) else [result])] == shapes(size)
    assert len(graphs) == 1


def test_a_schema_names_the_arrays_and_the_options():
    runtime.torch.wrap(codegen.jit())
    schema = str(torch.ops.cutlass_codegen.attention.default._schema)
    assert all(part in schema for part in ("Tensor q", "Tensor? page_table", "float? scale", "bool return_lse"))
