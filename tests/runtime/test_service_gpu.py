"""What a long-running service relies on."""

import gc
import os

import pytest

from ..support.gpu import randn
from ..support.helpers import design, library_of, run_python

pytestmark = pytest.mark.gpu


def test_a_built_bundle_serves_with_no_compiler_and_nothing_writable(tmp_path):
    library_of(tmp_path / "sources", design("linear")).save(tmp_path / "built")
    source = """
        import os, sys, torch
        x = torch.ones(33, 65, device="cuda", dtype=torch.bfloat16)
        sys.modules.update(dict.fromkeys(["cuda.bindings.nvrtc", "cutlass_library", "codegen", "jinja2", "filelock"]))

        def forbid_writing(event, arguments):
            if event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
                raise SystemExit(f"wrote to {arguments[0]}")

        sys.addaudithook(forbid_writing)
        import runtime
        kernels = runtime.load(sys.argv[1], compile=False)
        kernels.preload()
        print(kernels.gemm(x, x.T).unique().item())
    """
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", "CUTLASS_CODEGEN_CACHE": str(tmp_path / "none")}
    assert run_python(source, tmp_path / "built", env=environment) == "65.0"


def test_a_hundred_thousand_calls_over_ten_thousand_shapes_leave_memory_flat(torch, tmp_path):
    kernels, x, w = library_of(tmp_path, design("linear")), randn(100, 1024), randn(800, 1024)

    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def serve(rows):
        for m in rows:
            for n in range(8, 801, 8):
                a, b = x[:m], w[:n].T
                for _ in range(10):
                    kernels.gemm(a, b)
        torch.cuda.synchronize()
        return resident(), torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    gc.collect()  # or an earlier test's tensors may go in the middle of this one
    host, allocated, reserved = serve(range(100, 75, -1))  # which fills the cache of plans twice over
    later = serve(range(75, 0, -1))
    assert later[0] - host < 8 << 20
    assert later[1] == allocated
    assert later[2] - reserved <= 32 << 20
