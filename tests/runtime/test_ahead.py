"""`warming`, and `jit(background=True)`."""

import pickle
import textwrap
import threading
import time

import pytest

import codegen
import runtime
from codegen import build
from codegen.helpers import helper
from codegen.render import render
from runtime.compile import cache

from ..support.fake_gpu import Array
from ..support.helpers import run_python

W, EXPERTS = Array(1024, 512).T, Array(8, 512, 256)


@pytest.fixture
def gpu(fake_gpu, monkeypatch):
    monkeypatch.setattr(build, "compile_apart", lambda programs, _: [*map(cache.compile_cached, programs)])
    monkeypatch.setattr(cache, "lookup", lambda *_: None)
    return fake_gpu


def layer(kernels, tokens):
    kernels.moe_gemm(Array(tokens, 512), EXPERTS, Array(tokens, 2, dtype="int32"))
    kernels.attention(Array(1, 8, tokens, 64), *[Array(1, 2, 9000, 64)] * 2, causal=True)
    return kernels.gemm(Array(tokens, 512), W, epilogue="squares[m] = sum(acc * acc); acc")


def test_a_bundle_that_was_warmed_at_one_size_serves_the_whole_range(gpu, tmp_path):
    kernels = codegen.jit()
    with kernels.warming(rows=(1, 3000)):
        result = layer(kernels, 40)
        assert not gpu.compiled
    assert not gpu.launches
    assert {*gpu.cleared[-2:]} == {(result.squares.address, 0, 40 * 4), (result.out.address, 0, 40 * 1024 * 2)}
    count, _ = len(gpu.compiled), kernels.save(tmp_path / "bundle")
    for library in (kernels, runtime.load(tmp_path / "bundle", compile=False)):
        for tokens in (*range(1, 70), *range(70, 3000, 59), 3000):
            layer(library, tokens)
    assert len(gpu.compiled) == count


def test_a_narrow_range_takes_fewer_kernels(gpu):
    counts = []
    for rows in ((1, 1), (1, 8192)):
        with (kernels := codegen.jit()).warming(rows=rows):
            kernels.gemm(Array(1, 512), W)
        counts.append(len(gpu.compiled) - sum(counts))
    assert counts[0] + 3 < counts[1]


def test_other_threads_and_later_calls_run_as_usual(gpu):
    kernels = codegen.jit()
    with pytest.raises(KeyError), kernels.warming(rows=(1, 8)):  # noqa: PT012
        (thread := threading.Thread(target=kernels.gemm, args=(Array(8, 512), W))).start()
        thread.join()
        raise KeyError
    kernels.gemm(Array(8, 512), W)
    assert (len(gpu.launches), len(gpu.compiled)) == (2, 1)


@pytest.mark.parametrize("rows", [8192, (0, 8), (9, 8), (1, 2**40), (1.0, 8)])
def test_a_range_that_is_none_is_refused(rows):
    with pytest.raises(runtime.ArgumentError, match="the least and the most"), codegen.jit().warming(rows=rows):
        pass


def test_a_script_is_not_run_again_by_the_processes_that_compile_for_it(tmp_path):
    programs = [render(helper(op, "sm_80")) for op in ("combine", "mark_keys")]
    (tmp_path / "programs").write_bytes(pickle.dumps(programs))
    source = """
        import pathlib, pickle, sys
        from codegen.build import compile_apart
        folder = pathlib.Path(sys.argv[1])
        print([x.cubin[1:4] for x in compile_apart(pickle.loads((folder / "programs").read_bytes()), folder / "cache")])
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    runner = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    assert run_python(runner, tmp_path / "script.py", tmp_path) == "[b'ELF', b'ELF']"


@pytest.mark.parametrize("fails", [False, True])
def test_a_compiled_kernel_stands_in_until_the_better_one_is_ready(gpu, monkeypatch, fails):
    def launched(m):
        kernels.gemm(Array(m, 512), W)
        return gpu.launches[-1]["kernel"]

    def slowly(program, folder=None, quickly=cache.compile_cached):
        assert may_finish.wait(60)
        if fails:
            raise runtime.ToolchainError("no room")
        return quickly(program, folder)

    kernels, may_finish = pickle.loads(pickle.dumps(codegen.jit(background=True))), threading.Event()
    first, best = launched(256), kernels.plan("gemm", Array(8192, 512), W).kernel
    monkeypatch.setattr(cache, "compile_cached", slowly)
    assert {launched(m) for m in [8192] * 40 + [8191]} == {first} != {best}
    may_finish.set()
    while not kernels._dispatcher._forgotten:
        time.sleep(0.01)
    if fails:
        with pytest.raises(runtime.ToolchainError, match="no room"):
            launched(8192)
    else:
        assert {launched(m) for m in (8192, 8191, 8190)} == {best}


@pytest.mark.gpu
def test_a_model_that_was_warmed_on_an_unpadded_batch_serves_a_padded_one(torch, tmp_path):
    transformers = pytest.importorskip("transformers")
    import runtime.torch

    def on(kernels):
        torch.manual_seed(0)
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 1}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **sizes))
        runtime.torch.swap(model := model.to("cuda", torch.bfloat16).requires_grad_(False), kernels)
        model.set_attn_implementation(runtime.torch.register_attention(kernels))
        return model

    words, kernels = torch.randint(512, (3, 90), device="cuda"), codegen.jit()
    with kernels.warming(rows=(1, 512)):
        assert not on(kernels)(words[:1, :7]).logits.any()
    kernels.save(tmp_path / "bundle")
    model, mask = on(runtime.load(tmp_path / "bundle", compile=False)), torch.ones_like(words)
    mask[1, :30] = 0
    assert model.generate(words, attention_mask=mask, min_new_tokens=3, max_new_tokens=3).shape == (3, 93)


@pytest.mark.gpu
def test_results_are_right_while_a_better_kernel_compiles_and_afterwards(torch, tmp_path):
    kernels = codegen.jit(background=True, cache_dir=tmp_path)
    a, w = (torch.randint(-2, 3, (rows, 512), device="cuda").bfloat16() for rows in (8192, 1024))
    kernels.gemm(a[:256], w.T, out_dtype="fp32")
    exact, deadline, calls = a.double() @ w.double().T, time.monotonic() + 120, 0
    while not kernels._dispatcher._forgotten:
        assert torch.equal(kernels.gemm(a, w.T, out_dtype="fp32").double(), exact)
        assert time.monotonic() < deadline
        calls += 1
    assert calls > 1
    assert torch.equal(kernels.gemm(a, w.T, out_dtype="fp32").double(), exact)
