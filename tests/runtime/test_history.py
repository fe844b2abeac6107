"""A call's kernel, arguments and errors depend on the call alone, and never on the calls before it."""

import random

import numpy
import pytest

import codegen
import runtime
from runtime import tracing
from runtime.frameworks import framework_of
from runtime.planning import dispatch

from ..support import random_calls
from ..support.fake_gpu import Array, FakeGpu


class Untraced:
    """In place of `Traces`, this runs an operation's steps on plain integers every time."""

    def run(self, sizes):
        return None

    def add(self, function, sizes):
        return function(sizes)


@pytest.mark.parametrize("op", random_calls.OPERATIONS)
def test_traced_calls_are_those_that_plain_planning_gives_in_another_order(fake_gpu, monkeypatch, op):
    calls = [(kind, seed) for kind in range(8) for seed in range(12)]
    library = codegen.jit()
    traced = {call: random_calls.outcome(library, fake_gpu, op, *call) for call in calls}
    monkeypatch.setattr(dispatch, "Traces", Untraced)
    library = codegen.jit()
    assert {call: random_calls.outcome(library, fake_gpu, op, *call) for call in calls[::-1]} == traced
    assert sum(bool(launches) for launches, _ in traced.values() if isinstance(launches, list)) > len(calls) / 3


def arrays_of(op):
    if op == "gemm":
        return Array(64, 4096), Array(64, 4096).T
    return (Array(1, 2, 64, 64),) * 3 if op == "attention" else (Array(1, 9, 9, 64), Array(64, 3, 3, 64))


@pytest.mark.parametrize(
    ("op", "option", "right", "equal"),
    [
        ("gemm", "splits", 2, 2.0),
        ("gemm", "splits", 1, True),
        ("gemm", "sms", 1, True),
        ("gemm", "sms", 8, 8.0),
        ("conv2d", "splits", 2, 2.0),
        ("conv2d", "stride", 2, 2.0),
        ("conv2d", "padding", (1, 1), (1, True)),
        ("conv2d", "dilation", 1, True),
        ("conv2d", "groups", 1, 1.0),
        ("attention", "window", 4, 4.0),
        ("attention", "window", (1, 0), (True, False)),
    ],
)
def test_a_value_that_only_equals_a_right_one_is_refused_before_it_and_after_it(fake_gpu, op, option, right, equal):
    call, messages = getattr(codegen.jit(), op), []
    for _ in ("before", "after"):
        with pytest.raises(runtime.Error, match=option) as caught:
            call(*arrays_of(op), **{option: equal})
        messages.append(str(caught.value))
        call(*arrays_of(op), **{option: right})
    assert messages[0] == messages[1]


def test_an_integer_of_numpy_is_taken_the_first_time(fake_gpu):
    codegen.jit().gemm(*arrays_of("gemm"), splits=numpy.int64(3), sms=numpy.int32(100))
    assert fake_gpu.launches[-1]["splits"] == 3


GROWING = {
    "rows": lambda k, x: k.gemm(Array(x, 1024), Array(4096, 1024).T),
    "cache": lambda k, x: k.attention(Array(4, 8, 1, 128), *[Array(4, 2, x, 128)] * 2, causal=True),
    "prompt": lambda k, x: k.attention(Array(1, 8, x, 128), *[Array(1, 2, x, 128)] * 2, causal=True),
    "image": lambda k, x: k.conv2d(Array(2, 3 + x // 64, 3 + x % 64, 64), Array(64, 3, 3, 64), padding=1),
    "tokens": lambda k, x: k.grouped_gemm(Array(x, 512), Array(8, 512, 512), Array(8, dtype="int32")),
}


@pytest.mark.parametrize("size", GROWING)
def test_a_size_that_grows_is_seldom_planned_afresh(fake_gpu, monkeypatch, size):
    library, traced, add = codegen.jit(), [], tracing.Traces.add
    monkeypatch.setattr(tracing.Traces, "add", lambda *arguments: traced.append(1) or add(*arguments))
    for x in range(1, 4097, 3):
        GROWING[size](library, x)
    assert 1 <= len(traced) <= 30


def test_a_driver_that_hides_addresses_in_its_tensor_maps_sets_them_itself(monkeypatch):
    gpu, library = FakeGpu(monkeypatch, hidden=True), codegen.jit()
    for rows in (256, 256, 384):
        library.gemm(a := Array(rows, 64), Array(64, 64).T, schedule="stream_k")
        first, unsafe_bit, _, second = gpu.launches[-1]["a"]
        assert (first, second, unsafe_bit) == (a.address, a.address, 0)


def test_two_operations_never_share_a_kernel_by_its_name(fake_gpu):
    library, names = codegen.jit(), []
    x, w, indices = Array(4096, 512), Array(1, 512, 512), Array(1, dtype="int32")
    for op, arrays in {
        "gemm": (x, Array(512, 512).T),
        "conv2d": (Array(1, 64, 64, 512), Array(512, 1, 1, 512)),
        "grouped_gemm": (x, w, indices),
        "moe_gemm": (x, w, Array(4096, dtype="int32")),
    }.items():
        getattr(library, op)(*arrays)
        names.append(fake_gpu.launches[-1]["kernel"])
        assert library._store._catalog.kernel(names[-1]).op == op
    assert len(set(names)) == 4


def test_a_guessed_plan_launches_what_a_looked_up_one_does(fake_gpu, monkeypatch):
    """A loop of layers, in which now and then another call comes."""
    guessing, plain, draw, recognised = codegen.jit(), codegen.jit(), random.Random(0), []
    layers = [(Array(m, 64), Array(n, 64).T, epilogue) for m in (8, 9) for n in (16, 32) for epilogue in (None, "-acc")]

    def recogniser(adapter, values):
        def recognise(given):
            recognised.append(adapter_reads(given) == adapter_reads(values))
            return [x.address for x in given] if recognised[-1] else None

        return recognise

    def adapter_reads(values):
        return [(x.shape, x.strides) for x in values]

    def launches(library, calls):
        fake_gpu.reset()
        for a, b, epilogue in calls:
            library.gemm(a, b, epilogue=epilogue)
        return [*fake_gpu.launches]

    calls = [layer if draw.random() < 0.95 else draw.choice(layers) for layer in layers * 60]
    expected = launches(plain, calls)
    monkeypatch.setattr(type(framework_of(layers[0][0])), "recogniser", recogniser)
    assert launches(guessing, calls) == expected
    assert recognised.count(True) > len(calls) / 2
    assert False in recognised
