"""Every stated limit is a quick refusal, and work within them grows in step with the number of kernels."""

import itertools
import sys
import time
import tracemalloc

import pytest

from codegen.config.document import MAX_BYTES

from .configs import kernel, listed


def exploding_aliases():
    levels = [f"x-{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 10)}]" for i in range(1, 12)]
    return "\n".join(["x-0: &a0 [1]", *levels, kernel()])


def nested_aliases():
    return "\n".join(["x-0: &a0 [1]", *(f"x-{i}: &a{i} [*a{i - 1}]" for i in range(1, 600)), kernel()])


def swept(count):
    tiles = [[64, n, 32] for n in range(8, 8 * count + 1, 8)]
    return f"sweep: {{tile: {tiles[:25]}, stages: {list(range(2, 2 + count // 25))}}}"


HUNDRED = list(range(1, 101))
TOO_MUCH = {
    "file": (lambda: kernel() + "#" * MAX_BYTES, "limit of 8,388,608 bytes"),
    "circular alias": (lambda: "kernels: &all [*all]", "*all refers to itself"),
    "circular merge": (lambda: "kernels: [&k {<<: *k}]", "*k refers to itself"),
    "exploding aliases": (exploding_aliases, "limit of 2,000,000 values"),
    "nested aliases": (nested_aliases, "limit is 16 levels"),
    "nested lists": (lambda: kernel("tile: " + "[" * 600 + "]" * 600), "limit is 16 levels"),
    "nested epilogue": (lambda: kernel("epilogue: " + "(" * 600 + "acc" + ")" * 600), "limit of 128 terms"),
    "long epilogue": (lambda: kernel("epilogue: acc" + " + 1" * 5000), "limit is 16,000"),
    "long name": (lambda: kernel(name="k" * 300), "64 at most"),
    "sweep": (
        lambda: kernel(f"sweep: {{stages: {HUNDRED}, cluster: {[[1, n] for n in HUNDRED]}, tile: {HUNDRED}}}"),
        "1,000,000 kernels; the limit is 20,000",
    ),
    "list": (lambda: listed(100_000), "tiles.yaml:60002: this is kernel 20,001; the limit is 20,000"),
    "shapes": (lambda: kernel(f"shapes: [{{m: {HUNDRED}, n: {HUNDRED}, k: {HUNDRED}}}]"), "limit is 1,000"),
    "shapes of a sweep": (
        lambda: kernel(f"shapes: [{{m: {HUNDRED}, n: {HUNDRED[:10]}, k: 8}}]", swept(500)),
        "limit of 200,000 problems",
    ),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_a_limit_is_stated_in_a_quick_refusal(refusal, case):
    make, limit = TOO_MUCH[case]
    text = make()
    start = time.process_time()
    assert limit in refusal(text)
    assert time.process_time() - start < 3


@pytest.mark.parametrize("make", [listed, lambda count: kernel(swept(count))], ids=["list", "sweep"])
def test_ten_times_the_kernels_take_at_most_twelve_times_the_work_and_memory(command, here, make):
    """Work is counted in lines of Python, which a busy machine does not change."""

    def cost(count, out):
        (here / "tiles.yaml").write_text(make(count))
        lines, tracer = itertools.count(), sys.gettrace()

        def trace(*_):
            next(lines)
            return trace

        tracemalloc.start()
        sys.settrace(trace)
        try:
            finished = command("emit", "--out", out)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            sys.settrace(tracer)
            tracemalloc.stop()
        assert finished.out == f"Wrote {count} kernels to {out}.\n"
        return next(lines), peak

    (here / "tiles.yaml").write_text(make(25))
    command("emit", "--out", "warm")
    (few_lines, few_bytes), (many_lines, many_bytes) = cost(25, "few"), cost(250, "many")
    assert many_lines <= 12 * few_lines
    assert many_bytes <= 12 * few_bytes


@pytest.mark.parametrize("key", ["op", "dtype", "arch", "pingpong", "group_size", "tile", "schedule", "params"])
@pytest.mark.parametrize("letters", [5000, 10_000])
def test_aliases_of_a_long_text_are_never_written_out(refusal, key, letters):
    anchors = f"x-0: &a {'a' * letters}\nx-1: &b [{', '.join(['*a'] * 100)}]\nx-2: &c [{', '.join(['*b'] * 100)}]\n"
    keys = {"name": "it", "op": "gemm", "dtype": "bf16", key: "*c"}
    text = anchors + "kernels: [{" + ", ".join(f"{name}: {value}" for name, value in keys.items()) + "}]"
    assert peak_bytes(lambda: refusal(text)) < 10e6


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("illegal", ["stages: [300, 301]", "stages: [30, 31]", "cluster: [4x4, 8x2]"])
def test_a_sweep_of_illegal_members_costs_no_more_than_one_of_legal_members(load, refusal, illegal):
    def cost(read, axis):
        text, start = kernel(f"sweep: {{{axis}, splits: {[*range(1, 201)]}}}"), time.process_time()
        return peak_bytes(lambda: read(text)), time.process_time() - start

    (legal_bytes, legal_seconds), (spent_bytes, seconds) = cost(load, "stages: [2, 3]"), cost(refusal, illegal)
    assert spent_bytes <= 1.1 * legal_bytes
    assert seconds <= 1.5 * legal_seconds
