"""Building and timing on a real Ray cluster, started on loopback."""

import os
import signal
import threading
import time

import pytest

from codegen.config import tuned
from codegen.errors import CheckError
from codegen.tune.workers import RayWorker


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """Its GPU is only a count, which is all that placing a worker needs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # read on import; it keeps Ray on loopback
        patch.setenv("CUTLASS_CODEGEN_CACHE", str(tmp_path_factory.mktemp("node")))
        ray = pytest.importorskip("ray")
        # That server asks the clouds' metadata addresses where it is, even with usage statistics off.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        options = {"num_cpus": 2, "num_gpus": 1, "include_dashboard": False, "object_store_memory": 100 << 20}
        yield ray.init("local", _node_ip_address="127.0.0.1", **options).address_info["gcs_address"]
        ray.shutdown()


def descendants(process):
    for task in os.listdir(f"/proc/{process}/task"):
        with open(f"/proc/{process}/task/{task}/children") as file:
            for child in file.read().split():
                yield from (int(child), *descendants(child))


def test_a_build_survives_a_worker_that_is_killed_midway(address, load, command, here):
    load("kernels: [{name: it, op: conv2d, dtype: fp16, depthwise: true}]")
    assert command("emit").status == 0
    killed, finished = [], threading.Event()

    def kill_a_compiler():
        while not killed and not finished.wait(0.05):
            try:
                for process in descendants(os.getpid()):
                    with open(f"/proc/{process}/cmdline") as file:
                        if "_compile_alike" in file.read():
                            os.kill(process, signal.SIGKILL)
                            return killed.append(process)
            except OSError:  # a process has just ended
                continue

    killer = threading.Thread(target=kill_a_compiler)
    killer.start()
    status, _, error = command("build", "--ray", address)
    finished.set()
    killer.join()
    assert (status, error, len(killed)) == (0, "", 1)
    assert len(list((here / "generated/cubin").glob("*.cubin"))) == 3


def test_a_hang_or_a_crash_costs_only_its_own_call(address):
    worker = RayWorker(address)
    for function, argument, text in ((time.sleep, 60, "stopped after 2 s"), (os._exit, 1, "it failed")):
        with pytest.raises(CheckError, match=text):
            worker.call(2, function, argument)
        assert worker.call(30, abs, -3) == 3
    worker.stop()


@pytest.mark.gpu
def test_tuning_compiles_and_times_on_the_cluster(address, load, command, here):
    load("tuning: tuned.json\nkernels: [{name: it, op: gemm, dtype: bf16, shapes: [{m: 16, n: 1024, k: 4096}]}]")
    assert command("tune", "--candidates", 1, "--ray", address).status == 0
    ((entry,),) = tuned.read(here / "tuned.json").values()
    assert 0 < entry.us <= entry.default_us
