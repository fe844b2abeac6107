"""The tuner's search, its file and its workers. Invented times test the search's logic, never a kernel."""

import json
import math
import os
import signal
import time

import pytest

import runtime
from codegen.build import Outcome
from codegen.config import tuned
from codegen.errors import CheckError
from codegen.tune import trials
from codegen.tune.search import Search
from codegen.tune.subjects import subjects
from codegen.tune.workers import LocalWorker, Worker
from runtime.core.program import Binary

from ..support.fake_gpu import Array

CONFIG = """
tuning: tuned.json
kernels:
  - {name: it, op: gemm, dtype: bf16, cluster: [1, 1], pingpong: false, shapes: [{m: [100, 4000], n: 512, k: 4096}]}
"""
TIMES = {"it": 10.0, "it_64x64x64": 9.0, "it_64x96x64": 1.0, "it_64x128x64": 8.0}


class Scripted(Worker):
    """The quickest candidate is wrong. On the larger shape, nothing beats the default beyond noise."""

    def __init__(self, stop_at=None):
        self.calls, self._stop_at = 0, stop_at

    def stop(self):
        pass

    def _call(self, seconds, function, arguments):
        if function is trials.rank:
            estimates = {kernel.name: TIMES.get(kernel.name, 99) for kernel in arguments[1]}
            return trials.Ranking("Fake", (arguments[3]["m"], 512, 4096, 1), "it", estimates)
        if (calls := self.calls + 1) == self._stop_at:
            raise KeyboardInterrupt
        self.calls = calls
        if function is trials.verify:
            if arguments[0].kernel.name == "it_64x96x64":
                raise CheckError("it is wrong.")
            return None
        names = [built.kernel.name for built, _ in arguments[1]]
        return trials.Race(
            10.0, 11.0, [(TIMES[x] if arguments[3]["m"] == 100 else 9.95, x, {"splits": 3}) for x in names]
        )


def search(config, worker, budget=math.inf):
    def build(programs):
        return [Outcome(program, Binary(b"", 0, 0, False)) for program in programs]

    warnings = []
    run = Search([worker], [worker], build, config.tuning, 3, budget, 1, warnings.append)
    return [entry for _, entry in run.run(subjects(config, (), {}))], warnings


def test_the_quickest_right_kernel_is_recorded_emitted_and_chosen(load, command, fake_gpu):
    (small, large), warnings = search(load(CONFIG), Scripted())
    assert (small.keys, small.splits, large.keys, large.splits) == ({"tile": (64, 128, 64)}, 3, {}, None)
    assert warnings == ["'it_64x96x64' is left out: it is wrong."]
    assert command("emit").status == 0

    def plan(m, **options):
        report = runtime.load("generated").plan("it", Array(m, 4096), Array(512, 4096).T, **options)
        return report.kernel, report.sms

    assert plan(100) == ("it_64x128x64", 2 * 4 * 3)
    assert plan(110)[0] == "it_64x128x64"
    assert plan(110)[1] != 2 * 4 * 3
    assert plan(100, schedule="data_parallel")[1] <= 8
    assert plan(4000)[0] == "it"


def test_a_winner_is_timed_again_and_may_lose_but_the_default_never_loses_to_itself(load):
    class Lucky(Scripted):
        def _call(self, seconds, function, arguments):
            result = super()._call(seconds, function, arguments)
            again = function is trials.race and arguments[4] and len(arguments[1]) == 1
            return result._replace(times=[(10.5, *result.times[0][1:])]) if again else result

    entries, _ = search(load(CONFIG), Lucky())
    assert [(x.keys, x.us, x.default_us) for x in entries] == [({"tile": (64, 128, 64)}, 10.5, 10), ({}, 10, 10)]


def test_an_interrupted_run_repeats_nothing(load, here):
    whole, first, second = Scripted(), Scripted(stop_at=6), Scripted()
    search(load(CONFIG), whole)
    expected = (here / "tuned.json").read_text()
    (here / "tuned.json").unlink()
    with pytest.raises(KeyboardInterrupt):
        search(load(CONFIG), first)
    search(load(CONFIG), second)
    assert first.calls + second.calls == whole.calls
    assert (here / "tuned.json").read_text() == expected
    assert not (here / "tuned.json.partial").exists()


def test_a_spent_budget_starts_nothing(load):
    assert search(load(CONFIG), worker := Scripted(), budget=-1) == ([], [])
    assert worker.calls == 0


def test_a_sweep_is_its_own_candidates(load):
    config = load(CONFIG.replace("dtype: bf16", "sweep: {dtype: [bf16, fp16], tile: [64x64x64, 128x64x64]}"))
    found = {tuple(subject.candidates) for subject in subjects(config, (), {})}
    assert found == {(f"it_{x}_64x64x64", f"it_{x}_128x64x64") for x in ("bf16", "fp16")}


ENTRY = {
    "kernel": "it",
    "shape": {"m": 1},
    "keys": {"tile": [64, 64, 64]},
    "sizes": [1, 8, 8, 1],
    "us": 1,
    "default_us": 2,
}


def write(here, version=1, **changes):
    document = {"format": "cutlass-codegen tuning", "version": version, "gpus": {"Other": [ENTRY | changes]}}
    (here / "tuned.json").write_text(json.dumps(document))


def test_other_gpus_entries_are_kept(load, here):
    write(here)
    search(load(CONFIG), Scripted())
    assert {gpu: len(entries) for gpu, entries in tuned.read(here / "tuned.json").items()} == {"Fake": 2, "Other": 1}


@pytest.mark.parametrize(
    "change",
    [
        {"kernel": "gone"},
        {"keys": {"cluster": [2, 1]}},
        {"keys": {"tile": [100, 8, 8]}},
        {"keys": {"template": "x"}},
        {"splits": -1},
    ],
    ids=str,
)
def test_an_entry_that_no_longer_fits_is_skipped(load, here, change):
    write(here, **change)
    config = load(CONFIG)
    assert (len(config.designs), len(config.skipped)) == (1, 1)


@pytest.mark.parametrize(("change", "text"), [({"version": 2}, "format version 2"), ({"sizes": "x"}, "Other.0.sizes")])
def test_a_bad_file_is_refused(refusal, here, change, text):
    write(here, **change)
    assert text in refusal(CONFIG)


def test_a_hang_or_a_crash_costs_only_its_own_call():
    worker = LocalWorker()
    for function, argument, text in ((time.sleep, 60, "stopped after 1 s"), (os._exit, 1, "it failed")):
        with pytest.raises(CheckError, match=text):
            worker.call(1, function, argument)
        assert worker.call(30, abs, -3) == 3
    worker.stop()


def test_ctrl_c_leaves_a_worker_for_its_parent_to_stop(capfd):
    worker = LocalWorker()
    os.kill(process := worker.call(30, os.getpid), signal.SIGINT)
    worker.call(30, time.sleep, 0.2)
    assert worker.call(30, os.getpid) == process
    worker.stop()
    assert capfd.readouterr().err == ""


@pytest.mark.gpu
@pytest.mark.parametrize(
    "keys",
    [
        "op: gemm, dtype: bf16, shapes: [{m: 16, n: 1024, k: 4096}]",
        "op: gemm, dtype: {a: bf16, b: int4}, shapes: [{m: 16, n: 1024, k: 4096}]",
        "op: attention, dtype: bf16, head_dim: 64, causal: true, shapes: [{heads: 8, queries: 512, keys: 512}]",
        "op: conv2d, dtype: fp16, shapes: [{height: 28, width: 28, channels: 64, filters: 64, size: 3}]",
        "op: grouped_gemm, dtype: bf16, shapes: [{tokens: 256, experts: 8, k: 256, n: 512}]",
        "op: moe_gemm, dtype: bf16, shapes: [{tokens: 256, experts: 8, k: 256, n: 512}]",
        "op: gemm, dtype: bf16, shapes: [{m: 512, n: 1024, k: 1024}],"
        " epilogue: 'ss[m] = sum(acc * acc); y[slot[m], n - 8] = acc; rotate_half(acc, 64)'",
    ],
    ids=["gemm", "int4", "attention", "conv2d", "grouped_gemm", "moe_gemm", "program"],
)
def test_each_operation_is_tuned(load, command, here, keys):
    load(f"tuning: tuned.json\nkernels: [{{name: it, {keys}}}]")
    status, _, error = command("tune", "--candidates", 1)
    assert (status, error) == (0, "")
    ((entry,),) = tuned.read(here / "tuned.json").values()
    assert 0 < entry.us <= entry.default_us
    assert (here / "tuned.png").read_bytes().startswith(b"\x89PNG")
    assert [command(name).status for name in ("emit", "verify")] == [0, 0]


def test_a_candidate_must_agree_with_the_default_in_every_output():
    torch = pytest.importorskip("torch")
    default = {"out": torch.ones(2, 2), "ss": torch.tensor([1.0, 2.0]), "all": torch.tensor(3.0)}
    trials._compare(default, default)
    with pytest.raises(CheckError, match=r"at ss\[1\]"):
        trials._compare(default | {"ss": torch.tensor([1.0, 3.0])}, default)
