"""Epilogue programs: what the language refuses, and how a call declares and takes their outputs."""

import re

import pytest

import codegen
import runtime
from runtime.epilogue import parse

from ..support import programs
from ..support.fake_gpu import Array

REFUSED = [
    ("y = h + 1\nh = acc\ny", "line 1, column 5: 'h' is used before it is set"),
    ("h = acc\n  h = h + 1\nh", "line 2, column 3: 'h' is assigned twice; the first is at line 1, column 1"),
    ("y[m, n] = acc; y[m] = sum(acc)", "line 1, column 16: 'y' is assigned twice"),
    ("y[m, n] = acc + y[m, n]", "line 1, column 17: 'y' is used before it is set. An output cannot also be an operand"),
    ("y[m, n] = acc; y[m, n] * 2", "line 1, column 16: 'y' is an output, and cannot also be an operand"),
    ("s[m] = sum(acc); acc / s[m]", "Use two calls"),
    ("s[m, n // 8] = sum(acc); acc / s[m, n // 16]", "only as it was written: s[m, n // 8]"),
    ("h = acc; s[m, n // 100] = max(h)", "column 10: no tile can hold blocks of 100 columns"),
    ("s[m, n // 256] = max(gate * up)", "The nearest that works is 128, in a tile whose N is a multiple of 256"),
    ("s[m, n // 96] = max(acc); rotate_half(acc, 128)", "column 27: the program's blocks and periods need 384 columns"),
    ("s[m, n // 1] = max(acc)", "The nearest that works is 2"),
    ("rotate_half(acc, 7)", "an even constant"),
    ("rotate_half(acc, 8, size=4)", "write rotate_pairs(x)"),
    ("s[m] = 2 * sum(acc)", "column 12: sum of one argument is a reduction"),
    ("s[m, n] = sum(acc)", "a reduction goes into"),
    ("s[m] = acc", "many elements would go to each place"),
    ("s[slot[m]] = acc", "many elements would go to each place"),
    ("h = acc", "has no output"),
    ("h = acc; h += 1; h", "assigned once"),
    ("out[m, n] = acc", "a last bare expression"),
    ("_x[m, n] = acc", "column 1: '_x' is reserved"),
    ("n = 3; acc", "cannot be assigned"),
    ("h = acc; h[m, n]", "is a local, and takes no index"),
    ("acc[2 * n] + acc", "must use either"),
    ("acc[n + 1]", "takes no index but in acc[2 * n]"),
    ("acc + x[n % 0]", "a positive whole constant"),
    ("acc + x[n + 4000000000]", "less than 2^31"),
    ("acc + x[n] + x[m, n % 2]", "Use two names"),
    ("h = acc y = h", "is not an expression"),
    (
        "\n".join(f"h{i} = acc" for i in range(40)),
        "line 33, column 1: the program has 40 statements, and the limit is 32",
    ),
    ("\n".join(f"h{i}[m, n] = acc" for i in range(9)), "line 9, column 1: the program has 9 outputs; the limit is 8"),
    ("acc #" + "x" * 20_000, "the limit is 16,000"),
    ("p0 = m; " + "".join(f"p{i + 1} = p{i} + p{i}; " for i in range(28)) + "acc + x[p28]", "over the limit of 128"),
]


@pytest.mark.parametrize(("source", "cause"), REFUSED, ids=[source[:24] for source, _ in REFUSED])
def test_a_fault_is_refused_with_its_line_and_column(source, cause):
    with pytest.raises(runtime.ArgumentError, match=r"^line \d+, column \d+: ") as caught:
        parse(source)
    assert cause in str(caught.value)


def test_layout_comments_and_line_endings_change_nothing():
    text = (
        "\r\n    h = (acc +\r\n\t residual[m, n])  # a; b */\r\n\r\n  carried[m,n]=h;ss[m] = sum(h*h)\rh * gamma[n];\n"
    )
    assert parse(text).text == programs.RESIDUAL


def test_a_new_word_still_names_an_operand():
    assert parse("sum[n] * rsqrt + rsqrt2 * acc + erf(acc) * floor[m]").arrays == ("sum", "floor")


def test_a_divisor_is_written_as_its_value():
    assert parse("y[m, n // --8] = sum(acc * x[m, n % +8])").text == "y[m, n // 8] = sum(acc * x[m, n % 8])"


def test_an_index_may_go_through_a_local():
    assert parse("p = pos[m] + 1; acc * c[p, n]").text == "p = pos[m] + 1; acc * c[pos[m] + 1, n]"


@pytest.fixture
def kernels(fake_gpu):
    return codegen.jit()


A, B = Array(2, 10, 64), Array(64, 300)
EVERY_KIND = "e[m, n] = acc; r[m] = sum(acc); c[n] = sum(acc); t[()] = sum(acc); b[m, n // 128] = max(acc); acc"


def described(result):
    return {name: (x.shape, x.dtype) for name, x in result._asdict().items()}


def test_outputs_keep_the_batch_axes_and_have_their_default_types(kernels):
    assert [*described(kernels.gemm(A, B, epilogue=EVERY_KIND, out_dtype="fp16")).items()] == [
        ("out", ((2, 10, 300), "fp16")),
        ("e", ((2, 10, 300), "fp16")),
        ("r", ((2, 10), "fp32")),
        ("c", ((2, 300), "fp32")),
        ("t", ((2,), "fp32")),
        ("b", ((2, 10, 3), "fp32")),
    ]


def test_a_convolutions_rows_are_its_pixels(kernels):
    result = kernels.conv2d(Array(2, 8, 5, 6), Array(256, 8, 1, 1), layout="nchw", epilogue=EVERY_KIND)
    assert [x.shape for x in result] == [(2, 256, 5, 6), (2, 256, 5, 6), (2, 5, 6), (256,), (), (2, 2, 5, 6)]


def test_out_and_out_dtype_go_by_name_and_a_result_can_be_given_again(kernels):
    given = Array(2, 10, dtype="bf16")
    result = kernels.gemm(A, B, epilogue=EVERY_KIND, out={"r": given}, out_dtype={"e": "fp32", "out": "e4m3"})
    assert (result.r is given, result.e.dtype, result.out.dtype) == (True, "fp32", "e4m3")
    assert kernels.gemm(A, B, epilogue=EVERY_KIND, out=result) == result


def test_batches_that_share_b_are_rows_of_one_product_unless_the_program_would_notice(kernels, fake_gpu):
    kernels.gemm(
        A, B, epilogue="s[m, n // 4] = sum(acc * c[pos[m], n])", c=Array(7, 300), pos=Array(2, 10, dtype="int64")
    )
    assert (fake_gpu.launches[-1]["m"], fake_gpu.launches[-1]["batches"]) == (20, 1)
    kernels.gemm(A, B, epilogue="acc * m")
    assert (fake_gpu.launches[-1]["m"], fake_gpu.launches[-1]["batches"]) == (10, 2)


def test_a_row_reduction_takes_no_second_kernel_and_a_loss_little_scratch(kernels, fake_gpu):
    arrays, target = (Array(8192, 4096), Array(128256, 4096).T), Array(8192, dtype="int64")
    kernels.gemm(*arrays, epilogue=programs.LOSS, target=target)
    assert len(fake_gpu.launches) == 1
    assert kernels.plan("gemm", *arrays, epilogue=programs.LOSS, target=target).scratch_bytes < 64e6


SHARED, SLOT = Array(2, 10, 300), Array(10, dtype="int32")


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (EVERY_KIND, {"out": {"out": SHARED, "e": SHARED}}, "e (at line 1, column 1 of the epilogue) overlaps out"),
        (EVERY_KIND, {"out": {"rr": Array(2, 10)}}, "out has 'rr', which is no output. Did you mean 'r'?"),
        (EVERY_KIND, {"out": {"r": Array(10)}}, "r has shape [10], and the result has [2, 10]"),
        (EVERY_KIND, {"out_dtype": {"x": "fp32"}}, "out_dtype has 'x'"),
        (EVERY_KIND, {"out_dtype": {"r": "int8"}}, "a reduction must be"),
        (EVERY_KIND, {"e": SHARED}, "'e' is an output, at line 1, column 1"),
        ("s[m] = sum(acc)", {"out": Array(2, 10)}, "there is no main output"),
        ("y[slot[m], n] = acc", {"slot": SLOT}, "the array must be given"),
        ("y[m, n - 1] = acc", {"out": {"y": Array(10, 300)}}, "every batch would write to the same places"),
        ("acc + c[p[m], n]", {"c": Array(5, 300), "p": Array(10)}, "p is bf16. In an index"),
        ("acc + c[p[m], n]", {"c": Array(300), "p": SLOT}, "c[p[m], n] needs 2 axes"),
        ("acc + c[m, n - 1]", {"c": SHARED, "out": SHARED}, "out overlaps c"),
        ("rotate_half(acc, 128)", {}, "its last period of 128 ends inside"),
    ],
)
def test_a_bad_call_is_refused_before_any_launch(kernels, fake_gpu, source, options, cause):
    with pytest.raises(runtime.Error, match=re.escape(cause)):
        kernels.gemm(A, B, epilogue=source, **options)
    assert fake_gpu.launches == []


def test_the_max_of_nothing_is_refused(kernels):
    with pytest.raises(runtime.ArgumentError, match="no elements to take the max of"):
        kernels.gemm(A, Array(64, 0), epilogue="top[m] = max(acc)")


@pytest.mark.parametrize("width", [24, 64, 80, 96, 128, 256])
@pytest.mark.parametrize("dtype", ["bf16", "fp32", "e4m3", "int8"])
@pytest.mark.parametrize("arch", ["sm_90a", "sm_90"])
def test_the_jit_finds_a_tile_for_every_usual_head_size(fake_gpu, arch, dtype, width):
    a, b = Array(99, 256, dtype=dtype), Array(4 * width, 256, dtype=dtype).T
    assert codegen.jit(arch=arch).plan("gemm", a, b, epilogue=f"rotate_half(acc, {width})").kernel


def test_torch_compiles_a_call_with_some_outputs_given():
    torch = pytest.importorskip("torch")
    wrapped, graphs = runtime.torch.wrap(codegen.jit()), []

    def step(a, b, slot, cache):
        source = "ss[m] = sum(acc); cache[slot[m], n] = acc; acc"
        return wrapped.gemm(a, b, epilogue=source, slot=slot, out={"cache": cache}, out_dtype={"ss": torch.float16})

    with torch._subclasses.FakeTensorMode():
        a, b, cache = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((9, 64), (64, 32), (20, 32)))
        compiled = torch.compile(step, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        result = compiled(a, b, torch.empty(9, dtype=torch.int64), cache)
    assert (result._fields, result.ss.dtype, result.out.shape) == (("out", "ss", "cache"), torch.float16, (9, 32))
    assert "gemm_into" in graphs[0].code
