"""The edge cases of arrays, streams and scratch, for every operation."""

import itertools

import pytest

import runtime

from ..support.dlpack import Exported
from ..support.gpu import poisoned
from ..support.helpers import run_python
from ..support.operations import KINDS, WITH_EPILOGUES, assert_near, make_call
from ..support.scarcity import SCARCITY

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300, method="thread")]
every_kind = pytest.mark.parametrize("kind", KINDS)


def beside_nan(x, start, pitch):
    buffer = poisoned(*x.shape[:-1], pitch)[0]
    return buffer[..., start : start + x.shape[-1]].copy_(x), buffer


def far_apart(x):
    """Its first axis that has any length spans more than 2^31 elements."""
    axis = next(axis for axis, extent in enumerate(x.shape) if extent > 1)
    strides = list(x.contiguous().stride())
    strides[axis] = 2**31 // (x.shape[axis] - 1) // 64 * 64 + 64
    memory = x.new_empty((x.shape[axis] - 1) * strides[axis] + x.numel())
    return memory.as_strided(x.shape, strides).copy_(x), None


VIEWS = {
    "beside NaN": lambda x: beside_nan(x, 0, 2 * x.shape[-1]),
    "one element in": lambda x: beside_nan(x, 1, x.shape[-1] + 8),
    "odd pitch": lambda x: beside_nan(x, 0, x.shape[-1] + 1),
    "transposed": lambda x: (x.transpose(0, -1).contiguous().transpose(0, -1), None),
    "far apart": far_apart,
}


def floats(torch, call):
    return [index for index, x in enumerate(call.arrays) if isinstance(x, torch.Tensor) and x.is_floating_point()]


@every_kind
@pytest.mark.parametrize("view", VIEWS)
def test_each_array_may_be_any_view(jit, torch, kind, view):
    call = make_call(kind)
    exact = call.exact()
    for index in floats(torch, call):
        assert_near(call.replacing(index, VIEWS[view](call.arrays[index])[0])(jit), exact)
    out, buffer = VIEWS[view](poisoned(*exact.shape)[0])
    assert_near(call(jit, out=out), exact)
    assert buffer is None or (~buffer.isnan()).sum() == out.numel()
    del out
    torch.cuda.empty_cache()


@every_kind
def test_each_input_may_be_broadcast_or_tiny(jit, torch, kind):
    call, tiny = make_call(kind), make_call(kind, "tiny")
    assert_near(tiny(jit), tiny.exact())
    for index in floats(torch, call):
        for axis in range((x := call.arrays[index]).dim()):
            repeated = call.replacing(index, x.narrow(axis, 0, 1).expand(x.shape))
            assert_near(repeated(jit), repeated.exact())


@every_kind
def test_flipped_cupy_arrays_work(jit, torch, kind):
    cupy, call = pytest.importorskip("cupy"), make_call(kind)
    out = poisoned(*call.exact().shape)[0]

    def flipped(x):
        return cupy.from_dlpack(x)[..., ::-1]

    call.replacing(0, flipped(call.arrays[0].flip(-1)))(jit, out=flipped(out))
    assert_near(out.flip(-1), call.exact())


@pytest.mark.parametrize("kind", WITH_EPILOGUES)
def test_a_zero_beta_ignores_nan_and_out_may_be_c(jit, torch, kind):
    call, formula = make_call(kind), "acc + beta * c[m, n]"
    c = poisoned(*(exact := call.exact()).shape)[0]
    assert_near(call(jit, epilogue=formula, beta=0, c=c), exact)
    assert_near(call(jit, epilogue=formula, beta=2, c=c.fill_(3), out=c), exact + 6)


@every_kind
def test_bad_arrays_are_refused_and_dlpack_works(jit, torch, kind):
    call = make_call(kind)
    first, out = call.arrays[0], poisoned(*call.exact().shape)[0]
    memory = first.new_zeros(first.numel() + out.numel())
    overlapping = call.replacing(0, memory[: first.numel()].view(first.shape))
    for bad, target, message in [
        (overlapping, memory[8 : 8 + out.numel()].view(out.shape), "out overlaps"),
        (call.replacing(0, first.cpu()), out, "is on cpu"),
        (call.replacing(0, first.half()), out, "fp16"),
        (call.replacing(0, first[..., :-8]), out, "56"),
        (call, Exported(out, readonly=True), "out is read-only"),
    ]:
        with pytest.raises(runtime.Error, match=message):
            bad(jit, out=target)
    assert out.isnan().all()
    call.replacing(0, Exported(first, byte_offset=6, null_strides=True))(jit, out=Exported(out, byte_offset=32))
    assert_near(out, call.exact())


@every_kind
def test_a_call_follows_a_side_stream_without_waiting(jit, torch, kind):
    call, side = make_call(kind), torch.cuda.Stream()
    later = call.arrays[0].neg()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        call(jit)
        torch.cuda._sleep(200_000_000)
        call.arrays[0].copy_(later)
        out = call(jit)
    assert not side.query()
    side.synchronize()
    assert_near(out, call.exact())


@every_kind
def test_streams_and_graphs_share_no_scratch_and_give_the_same_bits(jit, torch, kind):
    calls, streams = [make_call(kind, "deep") for _ in range(2)], [torch.cuda.Stream() for _ in range(2)]
    alone = [call(jit) for call in calls]
    assert_near(alone[0], calls[0].exact())
    graphs, captured = [torch.cuda.CUDAGraph() for _ in range(3)], []
    for graph, call in zip(graphs, itertools.cycle(calls), strict=False):
        with torch.cuda.graph(graph):
            captured.append(call(jit))
    del graph, graphs[2], captured[2]
    torch.cuda.empty_cache()
    canaries = [torch.full((size,), 7, device="cuda") for size in (1 << 12, 1 << 16, 1 << 20) * 4]
    torch.cuda.synchronize()
    results = []
    for turn in range(100):
        with torch.cuda.stream(streams[turn % 2]):
            graphs[turn % 2].replay()
            results += [(turn % 2, calls[turn % 2](jit)), (turn % 2, captured[turn % 2].clone())]
    torch.cuda.synchronize()
    assert all(torch.equal(out, alone[which]) for which, out in results)
    assert all((canary == 7).all() for canary in canaries)


@every_kind
def test_an_sm_limit_is_kept(jit, torch, kind):
    call = make_call(kind, "deep")
    for sms in (1, 7, 8):
        assert jit.plan(call.method, *call.arrays, **call.options, sms=sms).sms <= sms
        assert_near(call(jit, sms=sms), call.exact())


@pytest.mark.parametrize("scarcity", SCARCITY)
def test_few_resident_blocks_finish_with_the_same_bits(arch, scarcity):
    source = """
        import sys, torch, codegen
        from tests.support.operations import KINDS, make_call
        from tests.support.scarcity import SCARCITY
        jit, calls = codegen.jit(arch=sys.argv[1]), [make_call(kind, "deep") for kind in KINDS]
        stream, crowd = SCARCITY[sys.argv[2]]()
        for call in calls:
            out = torch.full_like(alone := call(jit), float("nan"))
            torch.cuda.synchronize()
            crowd()
            call(jit, out=out, stream=stream)
            stream.synchronize()
            assert torch.equal(out, alone), call.method
        print("finished")
    """
    assert run_python(source, arch, scarcity, timeout=240) == "finished"
